"""One prompt and its reply, however they were given, and their tokens."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from mechkit.behavior.answers import check_vocabulary
from mechkit.data import Answer, Content, Prompt, Prompter, TokenIds, text_or_file
from mechkit.data.chats import calls_of, message_text, with_system
from mechkit.data.ids import as_ids
from mechkit.data.prompts import check_open
from mechkit.data.spelling import Speller
from mechkit.data.task import Task
from mechkit.data.texts import as_messages, row_texts
from mechkit.explaining.logs import read_source
from mechkit.hooks import HookedModel
from mechkit.hooks.decoding import Decoding
from mechkit.hooks.request import Request
from mechkit.messages import MechkitError


def read_prompt(source: Any, options: dict[str, Any]) -> tuple[Content, dict[str, Any]]:
    """A prompt, with any system prompt as its first message; and the rest of its framing."""
    framing = {k: v for k, v in options.items() if k not in ("sample", "epoch")}
    if isinstance(source, Task):
        if len(source.table) != 1:
            raise MechkitError(f"This takes one prompt, and the task has {len(source.table):,}.")
        content, framing = source.contents[0], source.framing | framing
    else:
        given = read_source(source, options.get("sample"), options.get("epoch", 1))
        if not isinstance(given, str | list | tuple) and not as_ids(given):
            raise MechkitError(
                "The prompt is a text, a list of messages, a file of either, or an Inspect log or "
                f"sample. This is a {type(given).__name__}."
            )
        try:
            (content,) = row_texts(pd.DataFrame({"prompt": [given]}, dtype=object), "prompt")
        except MechkitError as error:
            said = str(error).replace('Row 1 of "prompt"', "The prompt")
            raise MechkitError("The prompt is empty." if given == "" else said) from None
    if not isinstance(content, TokenIds) and (framing.get("chat") or framing.get("system")):
        content = with_system(as_messages(content), text_or_file(framing.pop("system", None)))
    return content, framing


def without_reply(content: Content) -> tuple[Content, dict[str, Any] | None]:
    """A chat that ends with the assistant's message, as what came before and that message."""
    last = content[-1]
    if isinstance(last, dict) and last["role"] == "assistant" and len(content) > 1:
        return content[:-1], last  # type: ignore[return-value]
    return content, None


@dataclass(frozen=True, eq=False)
class Transcript:
    """A prompt and the reply to it. The reply keeps its tokens when the prompt is changed."""

    prompter: Prompter
    content: Content
    response: Answer

    @classmethod
    def of(
        cls,
        model: HookedModel,
        content: Content,
        framing: dict[str, Any],
        response: str | None,
        max_new_tokens: int,
    ) -> "Transcript":
        """With no `response`, it is the chat's last message or else the model's greedy one."""
        prompter, reply = Prompter(model.tokenizer, **framing), None
        if response is None:
            content, reply = without_reply(content)
        check_open(content)
        prompter.note_control_tokens([content])
        said: Answer
        if response is not None:
            said = response
        elif reply is None:
            said = _written(model, prompter.encode(content), max_new_tokens)
        else:
            said = (
                _called(model, prompter, content, reply) if calls_of(reply) else message_text(reply)
            )
        if not said:
            raise MechkitError(
                "The reply is empty, so there is nothing to explain. Give a response."
            )
        made = cls(prompter, content, said)
        model.check_fits([made.prompt])
        check_vocabulary(model, [made.prompt])
        return made

    @cached_property
    def prompt(self) -> Prompt:
        return self.prompter.encode(self.content, answers=[self.response])

    @property
    def reply(self) -> tuple[int, ...]:
        return self.prompt.answers[0]

    @cached_property
    def spelled(self) -> list[str]:
        """The text of each of the reply's tokens."""
        return Speller(self.prompter.tokenizer)(self.reply)

    def tokens_with(self, content: Content) -> tuple[int, ...]:
        """What the reply would follow, were the prompt this. A model needs some token before it."""
        return self.prompter.encode(content or "\n", answers=[self.response]).tokens


def _written(model: HookedModel, prompt: Prompt, max_new_tokens: int) -> TokenIds:
    model.check_fits([prompt], max_new_tokens)
    (tokens,) = model.generate([Request(prompt.tokens)], Decoding(max_new_tokens))
    return TokenIds(token for token in tokens if token not in model.stop_tokens)


def _called(model: HookedModel, prompter: Prompter, before: Any, reply: dict[str, Any]) -> TokenIds:
    """A reply with tool calls, as this model's own template writes it."""
    asked, whole = (prompter.encode(messages).tokens for messages in (before, [*before, reply]))
    if whole[: len(asked)] != asked:
        raise MechkitError(
            f"{prompter.template.name} writes the prompt in another way once a tool call follows "
            "it. Leave out the last message, and give the call's text as the response."
        )
    tokens = whole[len(asked) :]
    ends = (index for index, token in enumerate(tokens) if token in model.stop_tokens)
    return TokenIds(tokens[: next(ends, None)])
