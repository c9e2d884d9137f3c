"""From a row's text to the exact tokens that the model sees, and the positions among them."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypedDict

import pandas as pd
from jinja2 import TemplateError

from mechkit._messages import MechkitError, choose, notice
from mechkit.data.positions import parse_positions
from mechkit.data.tables import find_column
from mechkit.data.texts import Content, cell_texts

_SENTINEL = "\ue000"  # a private-use character, which shows where a template puts a message
_ROLES = {"system", "developer", "user", "assistant", "tool"}


class Framing(TypedDict, total=False):
    """How a row's text becomes a prompt. Every verb that takes text takes these keywords."""

    system: str | Path | None  # a system prompt or its file; implies `chat`
    prefix: str | Path | None  # text, or a file of text, that goes before the row's own
    chat: bool  # apply the tokenizer's chat template
    bos: bool | None  # force a BOS on or off; by default, whatever the tokenizer does
    answer_sep: str | None  # what joins a prompt and its answer
    template_args: Mapping[str, Any] | None  # passed on to the chat template


@dataclass(frozen=True)
class Prompt:
    """A prompt's tokens, the tokens of each answer that may follow, and its named stretches."""

    tokens: tuple[int, ...]
    answers: tuple[tuple[int, ...], ...] = ()
    marks: Mapping[str, range] = field(default_factory=dict)

    @cached_property
    def stem(self) -> tuple[int, ...]:
        """The prompt and the start that its answers share: all that precedes the decision."""
        if len(self.answers) < 2:
            return self.tokens
        return self.tokens + shared_start([answer[:-1] for answer in self.answers])

    def extended(self, response: Sequence[int]) -> "Prompt":
        """This prompt followed by a generated response; `last` stays where it was."""
        end = len(self.tokens)
        marks = {**self.marks, "response": range(end, end + len(response))}
        return Prompt(self.tokens + tuple(response), marks=marks)

    def positions(self, at: str | int) -> tuple[int, ...]:
        """The token indices that a position's name stands for."""
        at = str(at)
        response = self.marks.get("response")
        end = len(self.tokens) if response is None else response.start
        if at in ("all", "mean"):
            return tuple(range(end))
        if at == "last":
            return (end - 1,)
        if at == "decision":
            if len(self.answers) < 2:
                raise MechkitError('"decision" is where two answers first differ. Give answers.')
            return (len(self.stem) - 1,)
        if at in ("first_generated", "response", "response_mean"):
            if not response:
                raise MechkitError(f'"{at}" needs a generated response, and there is none.')
            return (response[0],) if at == "first_generated" else tuple(response)
        if at.lstrip("-").isdigit():
            if not -end <= int(at) < end:
                raise MechkitError(f"Position {at} is outside a prompt of {end} tokens.")
            return (int(at) % end,)
        return (self.marks[choose(at, self.marks, "position")][-1],)


def shared_start(sequences: Sequence[Sequence[int]]) -> tuple[int, ...]:
    """The longest run of tokens with which all of `sequences` begin."""
    first, last = min(map(tuple, sequences)), max(map(tuple, sequences))
    if first == last[: len(first)]:
        return first
    return first[: next(i for i, token in enumerate(first) if token != last[i])]


class Prompter:
    """Tokenizes texts under one `Framing`."""

    def __init__(self, tokenizer: Any, **framing: Any) -> None:
        for keyword in framing:
            choose(keyword, Framing.__annotations__, "option")
        self.tokenizer = tokenizer
        self.system = text_or_file(framing.get("system"))
        self.prefix = text_or_file(framing.get("prefix")) or ""
        self.chat = bool(framing.get("chat")) or self.system is not None
        self.bos: bool | None = framing.get("bos")
        self.answer_sep: str | None = framing.get("answer_sep")
        self.template_args = dict(framing.get("template_args") or {})
        if self.bos and tokenizer.bos_token_id is None:
            raise MechkitError("This tokenizer has no BOS token. Leave out bos.")
        added = tokenizer("a", return_special_tokens_mask=True)
        ids, special = added["input_ids"], added["special_tokens_mask"]
        self._lead = tuple(ids[: special.index(0)])
        self._trail = tuple(ids[len(ids) - special[::-1].index(0) :])
        self._said: set[str] = set()

    def describe(self) -> dict[str, Any]:
        """The framing, for a manifest."""
        template = str(self.tokenizer.chat_template or "").encode()
        return {
            "system": self.system,
            "prefix": self.prefix,
            "chat": self.chat,
            "chat_template_sha256": hashlib.sha256(template).hexdigest() if template else None,
            "template_args": self.template_args,
            "bos": self.bos,
            "answer_sep": self.answer_sep,
        }

    def encode_rows(
        self,
        table: pd.DataFrame,
        contents: Sequence[Content],
        *,
        answers: Sequence[Sequence[str]] | None = None,
        at: Sequence[str | int] = (),
    ) -> list[Prompt]:
        """A prompt for each row; `answers[i]` are row i's. A mistake is reported with its row."""
        names = parse_positions(at) if len(at) else []
        columns = [name.removeprefix("span:") for name in names if name.startswith("span:")]
        cells = {column: cell_texts(table, find_column(table, column)) for column in columns}
        if answers and all(answer.strip().isdigit() for row in answers for answer in row):
            self._say(
                "Every answer is a number. They are scored as text, never as token ids; "
                "if they are ids, decode them with the tokenizer that made them."
            )
        prompts = []
        for index, content in enumerate(contents):
            row = {column: cells[column][index] for column in columns}
            try:
                own = answers[index] if answers else ()
                prompts.append(self.encode(content, answers=own, at=names, row=row))
            except MechkitError as error:
                raise MechkitError(f"Row {index + 1}: {error}") from None
        return prompts

    def encode(
        self,
        content: Content,
        *,
        answers: Sequence[str] = (),
        at: Sequence[str | int] = (),
        row: Mapping[str, Any] | None = None,
    ) -> Prompt:
        """Tokenize one text, and find the positions `at`. `row` holds the text of its spans."""
        names = parse_positions(at) if len(at) else []
        messages = self._messages(content)
        text = self._render(messages) if messages else f"{self.prefix}{content}"
        marked = [name for name in names if name.endswith("_end") or name.startswith("span:")]
        # After a reply that is already begun, an answer goes on as it would in raw text.
        opens_reply = bool(messages) and messages[-1]["role"] != "assistant"
        encoded = self.tokenizer(
            [text, *(self._join(text, answer, opens_reply) for answer in answers)],
            add_special_tokens=False,
            return_attention_mask=False,
            return_offsets_mapping=bool(marked),
            verbose=False,
        )
        own, *joined = encoded["input_ids"]
        kept = len(shared_start([own, *(ids[:-1] for ids in joined)]))
        if kept < len(own):
            self._say(
                "A prompt's last characters and its answer merge into one token, "
                "so that token is scored as part of the answer."
            )
        lead, dropped = self._opening(own, bool(messages))
        trail = () if messages or answers else self._trail
        prompt = Prompt(
            (*lead, *own[dropped:kept], *trail), tuple(tuple(ids[kept:]) for ids in joined)
        )
        if not prompt.tokens:
            raise MechkitError("The prompt has no tokens. Give it some text.")
        if len(set(prompt.answers)) < len(answers):
            raise MechkitError(f"Two of the answers {list(answers)} are the same. Change one.")
        marks = {}
        for name, (begin, end) in self._find(marked, text, messages, row or {}).items():
            offsets = encoded["offset_mapping"][0][dropped:kept]
            inside = [i for i, (a, b) in enumerate(offsets, len(lead)) if a < end and b > begin]
            if not inside:
                raise MechkitError(f'No token of the prompt lies at "{name}".')
            marks[name] = range(inside[0], inside[-1] + 1)
        prompt = replace(prompt, marks=marks)
        for name in set(names) - {"first_generated", "response", "response_mean"}:
            prompt.positions(name)
        return prompt

    def _messages(self, content: Content) -> list[dict[str, Any]]:
        """The conversation that `content` stands for; empty for raw text."""
        if isinstance(content, str):
            if not self.chat:
                return []
            content = [{"role": "user", "content": content}]
        messages = [dict(message) for message in content]
        for role in sorted({message["role"] for message in messages} - _ROLES):
            self._say(
                f'A message has the role "{role}", which a chat template may drop or print as it '
                "is. The usual roles are system, user and assistant."
            )
        for first in [message for message in messages if message["role"] == "user"][:1]:
            first["content"] = self.prefix + first["content"]
        if self.system is None:
            return messages
        if messages[0]["role"] == "system":
            raise MechkitError("The messages have a system prompt already. Give only one.")
        return [{"role": "system", "content": self.system}, *messages]

    def _render(self, messages: list[dict[str, Any]]) -> str:
        if not self.tokenizer.chat_template:
            raise MechkitError("This model has no chat template. Use a prefix, or a chat model.")
        prefilled = messages[-1]["role"] == "assistant"
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=not prefilled,
                continue_final_message=prefilled,
                **self.template_args,
            )
        except TemplateError as error:
            raise MechkitError(f"The chat template refuses these messages: {error}") from None

    def _join(self, text: str, answer: str, opens_reply: bool) -> str:
        if not answer:
            raise MechkitError("An answer is empty. Fill it in.")
        if self.answer_sep is not None:
            return text + self.answer_sep + answer
        spaced = opens_reply or text[-1:].isspace() or answer[0].isspace()
        return text + answer if spaced else f"{text} {answer}"

    def _opening(self, own: Sequence[int], chat: bool) -> tuple[tuple[int, ...], int]:
        """The special tokens to put before `own`, and how many of its own to drop."""
        bos = self.tokenizer.bos_token_id
        written = list(own[:1]) == [bos]
        if self.bos is False:
            return tuple(t for t in self._lead if t != bos and not chat), int(written)
        lead = () if chat or written else self._lead
        return ((bos, *lead) if self.bos and not written and bos not in lead else lead), 0

    def _find(
        self, names: list[str], text: str, messages: list[dict[str, Any]], row: Mapping[str, Any]
    ) -> dict[str, tuple[int, int]]:
        """Where each named position lies in `text`, in characters."""
        found = {}
        phrases = {n: str(row[n[5:]]).strip() for n in names if n.startswith("span:")}
        if "" in phrases.values():
            raise MechkitError("A span is empty. Fill it in.")
        for name in names:
            if name not in phrases:
                end = self._end_of(name.removesuffix("_end"), text, messages)
                found[name] = (end - 1, end)
        # A span is the row's own text, so it is sought after the system prompt or prefix.
        own = 0 if messages else len(self.prefix)
        if phrases and messages and messages[0]["role"] == "system":
            own = self._end_of("system", text, messages)
        last = self._end_of(messages[-1]["role"], text, messages) if phrases and messages else None
        for phrase, wanted in Counter(phrases.values()).items():
            places = _occurrences(phrase, text[:last], own) or _occurrences(phrase, text, 0)
            if len(places) < wanted:
                raise MechkitError(
                    f'The span "{phrase}" is not in the prompt{" often enough" if places else ""}. '
                    "Spell it exactly as the prompt does."
                )
            if len(places) > wanted:
                self._say("A span occurs more than once in its prompt; the last one is used.")
            sharing = [name for name in phrases if phrases[name] == phrase]
            found.update(zip(sharing, places[-wanted:], strict=True))
        return found

    def _end_of(self, role: str, text: str, messages: list[dict[str, Any]]) -> int:
        """Where the words of `role`'s last message end. In raw text the prefix is the system's."""
        if not messages and (end := len((self.prefix if role == "system" else text).rstrip())):
            return end
        for index in reversed(range(len(messages))):
            if messages[index]["role"] == role:
                marked = {**messages[index]}
                marked["content"] = marked["content"].rstrip() + _SENTINEL
                rendered = self._render([*messages[:index], marked, *messages[index + 1 :]])
                before, found, _ = rendered.rpartition(_SENTINEL)
                if found and text.startswith(before):
                    return len(before)
        raise MechkitError(f'"{role}_end" needs a {role} message, and this prompt shows none.')

    def _say(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            notice(message)


def _occurrences(phrase: str, text: str, start: int) -> list[tuple[int, int]]:
    """Where `phrase` stands as whole words, or failing that, anywhere."""
    literal = re.escape(phrase)
    whole = re.compile(rf"(?<!\w){literal}(?!\w)").finditer(text, start)
    return [m.span() for m in list(whole) or re.compile(literal).finditer(text, start)]


def _names_a_file(text: str) -> bool:
    """With a space in it, such as "Read notes.txt", it is a name only if the file is there."""
    if not re.fullmatch(r".+\.(txt|md|xml)", text, re.IGNORECASE):
        return False
    return " " not in text or os.path.isfile(text)  # noqa: PTH113 - Path.is_file raises if too long


def text_or_file(value: str | Path | None) -> str | None:
    """A path, or a string that can only be a file's name, is read; other text is itself."""
    if value is None or (isinstance(value, str) and not _names_a_file(value)):
        return value
    try:
        return Path(value).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise MechkitError(f"Cannot read {value} as UTF-8 text: {error}.") from None
