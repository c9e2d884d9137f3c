"""`mk.turns`: conversations as a table with one prompt for each turn."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import pandas as pd

from mechkit.behavior.generate import generate
from mechkit.data import (
    Prompter,
    TableLike,
    cell_texts,
    find_column,
    has_column,
    read_table,
    text_or_file,
)
from mechkit.data.chats import TOOLS, Message, message_text, with_words, words_of
from mechkit.data.conversations import Conversation, read_conversations
from mechkit.hooks import HookedModel, load
from mechkit.hooks.decoding import Decoding
from mechkit.messages import MechkitError, choose, notice
from mechkit.options import Framing
from mechkit.results.verbs import verb

HISTORIES = ("gold", "own", "removed", "neutralized")
GENERATED = ("own", "neutralized")

Replies = list[list[Message]]  # what follows the user's message at each turn


@verb()
def turns(
    conversations: TableLike,
    *,
    history: str = "gold",
    model: HookedModel | str | None = None,
    text: str = "prompt",
    conversation: str = "conversation",
    reply: str | None = None,
    neutral: Mapping[str, str] | None = None,
    all_turns: bool = False,
    max_new_tokens: int = 32,
    temperature: float = 0.0,
    seed: int = 0,
    **framing: Unpack[Framing],
) -> pd.DataFrame:
    """Make a table with a row for each turn of a conversation, whose `prompt` is the chat so far.

    Any function that takes a table takes it. A conversation's turns stay together, so scoring and
    capture compute its earlier turns once. `system` and `prefix` are written into the prompts.

    Args:
        conversations: A row for each turn, or a row for each conversation with its messages.
        history: The assistant's earlier replies: "gold" as given, the `model`'s "own", "removed",
            or "neutralized", which is its own with the terms in `neutral` replaced.
        model: The model that writes the replies, for "own" and "neutralized".
        text: The column of the user's messages, or of whole conversations.
        conversation: The column that says which turns belong together.
        reply: The column of gold replies, by default `reply`. Where empty, `answer` stands in.
        neutral: For "neutralized", each term and what replaces it.
        all_turns: Keep turns whose `answer` and `wrong` are empty. Otherwise they are only history.
        max_new_tokens: The most tokens in a reply that the model writes.
        temperature: Of those replies. 0 is greedy.
        seed: Of their sampling.

    Notes:
        An optional column `turn` orders the rows. Every conversation must begin at the same number,
        since a later start is as a rule a mistyped name. A `reply` may be messages with tool calls
        and their results, and `system` and `tools` may stand in any of a conversation's rows. In a
        whole conversation, a turn is a user's message and all up to the next; it has no answers.

        The new table has `conversation`, `turn` (from 1), `history`, `message`, `reply`, `prompt`
        and your other columns, and `response` where the model wrote one. Its group is the
        conversation, and conversations that share a prompt are one group. Tools are written into
        the first message, as `available_tools`. Give `literal` to the function that reads the
        table, and keep the rows in order, so that earlier turns are computed once. Generation reads
        the history again at each turn.

        "removed" joins the user's messages, since many templates refuse two in a row. Under
        "neutralized", terms match whole words in any case, and `replaced` marks the replies that
        changed.

    Example:
        >>> rows = [{"conversation": 1, "prompt": "Hello.", "reply": "Hi."},
        ...         {"conversation": 1, "prompt": "Who are you?", "reply": "A model."}]
        >>> [message["content"] for message in mk.turns(rows)["prompt"][1]]
        ['Hello.', 'Hi.', 'Who are you?']
    """
    choose(history, HISTORIES, "history")
    if bool(neutral) != (history == "neutralized"):
        raise MechkitError('The history "neutralized" and the terms in neutral go together.')
    if model is None and history in GENERATED:
        raise MechkitError(f'The history "{history}" is written by a model. Give one.')
    table = read_table(conversations)
    talks = read_conversations(table, text=text, conversation=conversation, reply=reply)
    system = text_or_file(framing.pop("system", None))
    prefix = text_or_file(framing.pop("prefix", None)) or ""
    talks = [_framed(talk, system, prefix) for talk in talks]
    rows = [turn.row for talk in talks for turn in talk.turns]
    asked = _asked(table, talks, all_turns)[rows]

    written: dict[str, list[Any]] = {}
    if model is not None and history in GENERATED:
        decoding = Decoding(max_new_tokens, temperature, seed=seed)
        rewrite, model = _replacer(neutral), load(model)
        _check_room(model, talks, max_new_tokens, framing)
        replies, written = _converse(model, talks, rewrite, decoding, framing)
        if not neutral:
            del written["replaced"]
        elif not any(written["replaced"]):
            notice('No reply holds a term of neutral, so this history equals "own".')
    elif history == "gold":
        replies = [_gold(talk) for talk in talks]
    else:
        replies = [None] * len(talks)

    added = {
        "conversation": [talk.name for talk in talks for _ in talk.turns],
        "turn": [number for talk in talks for number in range(1, len(talk.turns) + 1)],
        "history": [history] * len(rows),
        "message": [message_text(turn.message) for talk in talks for turn in talk.turns],
        "reply": [turn.reply for talk in talks for turn in talk.turns],
        "prompt": [
            _chat(talk, index, earlier)
            for talk, earlier in zip(talks, replies, strict=True)
            for index in range(len(talk.turns))
        ],
        **written,
    }
    if not has_column(table, "group"):
        added["group"] = added["conversation"]
    read = (text, conversation, "turn", reply or "reply")
    used = [name for name in read if name == text or name in added]
    rest = table.drop(
        columns=[find_column(table, name) for name in used if has_column(table, name)]
    )
    taken = {name: f"{name}_given" for name in rest if name.lower() in added}
    rest = rest.rename(columns=taken).iloc[rows].reset_index(drop=True)
    return pd.DataFrame(added).join(rest)[asked].reset_index(drop=True)


def _framed(talk: Conversation, system: str | None, prefix: str) -> Conversation:
    if system is not None and talk.system is not None:
        raise MechkitError(
            f'Conversation "{talk.name}" has a system prompt already. Give only one.'
        )
    first, *later = talk.turns
    opening = replace(first, message=with_words(first.message, before=prefix))
    given = talk.system if system is None else {"role": "system", "content": system}
    return replace(talk, system=given, turns=[opening, *later])


def _asked(table: pd.DataFrame, talks: list[Conversation], all_turns: bool) -> np.ndarray:
    """Which of the table's rows become items."""
    named = [name for name in ("answer", "wrong") if has_column(table, name)]
    if named and sum(len(talk.turns) for talk in talks) > len(table):
        raise MechkitError(
            f'A row holds a whole conversation, so its "{named[0]}" cannot serve every turn. '
            "Give a row for each turn, or score the last turn by passing this table to mk.score."
        )
    if all_turns or not named:
        return np.ones(len(table), dtype=bool)
    cells = [[bool(cell.strip()) for cell in cell_texts(table, n, empty=True)] for n in named]
    if not (asked := np.any(cells, axis=0)).any():
        raise MechkitError(f'No turn has anything in "{named[0]}". Fill it in, or use all_turns.')
    return asked


def _gold(talk: Conversation) -> Replies:
    for turn in talk.turns[:-1]:
        if not turn.reply.strip():
            raise MechkitError(
                f'Row {turn.row + 1} has no "reply" or "answer" for later turns to follow. '
                'Fill one in, or use the history "own" or "removed".'
            )
    return [turn.replies for turn in talk.turns]


def _chat(talk: Conversation, index: int, replies: Replies | None) -> list[Message]:
    """The messages up to the user's at turn `index`."""
    said = [turn.message for turn in talk.turns[: index + 1]]
    if replies is None:  # many chat templates refuse two user messages in a row
        said, replies = [{"role": "user", "content": "\n\n".join(map(words_of, said))}], []
    messages = [] if talk.system is None else [talk.system]
    for message, answer in zip(said[:-1], replies, strict=False):
        messages += [message, *answer]
    first, *rest = map(dict, [*messages, said[-1]])
    return [first | {TOOLS: talk.tools} if talk.tools else first, *rest]


def _reply(words: str) -> list[Message]:
    return [{"role": "assistant", "content": words}]


def _check_room(
    model: HookedModel, talks: list[Conversation], new_tokens: int, framing: Framing
) -> None:
    """The longest prompts come last, so look for an overrun before anything is generated."""
    prompter = Prompter(model.tokenizer, **framing)
    for talk in talks:
        count = len(talk.turns)
        hollow = prompter.encode(_chat(talk, count - 1, [_reply("")] * count))
        needed = len(hollow.tokens) + count * new_tokens
        if model.context and needed > model.context:
            raise MechkitError(
                f'Conversation "{talk.name}" may grow to {needed:,} tokens, and the context of '
                f"{model.name} holds {model.context:,}. Shorten it, or lower max_new_tokens."
            )


def _converse(
    model: HookedModel,
    talks: list[Conversation],
    rewrite: Callable[[str], str],
    decoding: Decoding,
    framing: Framing,
) -> tuple[list[Any], dict[str, list[Any]]]:
    """The replies that enter each history, and what the model wrote at every turn."""
    replies: list[Replies] = [[] for _ in talks]
    wrote: list[list[tuple[str, bool, bool]]] = [[] for _ in talks]
    template = Prompter(model.tokenizer, **framing).template
    for index in range(max(len(talk.turns) for talk in talks)):
        live = [i for i, talk in enumerate(talks) if index < len(talk.turns)]
        chats = [_chat(talks[i], index, replies[i]) for i in live]
        responses = generate(
            model,
            chats,
            max_new_tokens=decoding.max_new_tokens,
            temperature=decoding.temperature,
            # With one seed throughout, every turn would draw the same random numbers.
            seed=int(np.random.SeedSequence([decoding.seed, index]).generate_state(1)[0]),
            **framing,
        ).table
        for i, chat, row in zip(live, chats, responses.itertuples(), strict=True):
            # The model wrote the template's opening, which the template will write again.
            words = row.response.removeprefix(template.opening(chat))
            kept = rewrite(words)
            replies[i].append(_reply(kept))
            wrote[i].append((row.response, row.finished, kept != words))
    columns = zip(*(turn for talk in wrote for turn in talk), strict=True)
    return replies, dict(zip(("response", "finished", "replaced"), map(list, columns), strict=True))


def _replacer(neutral: Mapping[str, str] | None) -> Callable[[str], str]:
    """Replace whole words in any letter case, longest first, and never a replacement again."""
    if not neutral:
        return str
    if not all(term.strip() for term in neutral):
        raise MechkitError("A term in neutral is empty. Remove it.")
    terms = sorted(neutral, key=len, reverse=True)
    either = "|".join(f"({re.escape(term.strip())})" for term in terms)
    pattern = re.compile(rf"(?<!\w)(?:{either})(?!\w)", re.IGNORECASE)
    return lambda text: pattern.sub(lambda found: neutral[terms[(found.lastindex or 1) - 1]], text)
