"""A chat template, and what it does to messages. That is found by trying it, not by reading it."""

import re
from collections.abc import Mapping, Sequence
from difflib import SequenceMatcher
from itertools import combinations
from typing import Any

from jinja2 import TemplateError

from mechkit.messages import MechkitError, notice

Message = dict[str, Any]

_SENTINEL = "\ue000"  # a private-use character, which shows where a template puts a message


class ChatTemplate:
    """A tokenizer's chat template, with its arguments."""

    def __init__(self, tokenizer: Any, arguments: Mapping[str, Any]) -> None:
        self.tokenizer, self.arguments = tokenizer, arguments
        owner = tokenizer.name_or_path
        self.name = f"The chat template of {owner}" if owner else "The chat template"
        # What it wrote around placeholders, for a manifest: for a user alone, and after a system.
        self.rendered: dict[str, str | None] = {}
        self._skipped: dict[tuple[str, ...], list[int]] = {}
        self._openings: dict[tuple[str, ...], str] = {}

    def render(self, messages: Sequence[Message]) -> str:
        """The text up to where the assistant goes on."""
        if not self.tokenizer.chat_template:
            raise MechkitError("This model has no chat template. Use a prefix, or a chat model.")
        begun = messages[-1]["role"] == "assistant"
        try:
            text = self._apply(messages, opened=not begun, continued=begun)
        except (TemplateError, TypeError, ValueError) as error:
            if isinstance(error, ValueError) and begun:
                raise MechkitError(
                    f"{self.name} rewrites the reply that is begun, as many do with <think>, so it "
                    "cannot be continued. Write the reply as the template would, or give the "
                    "whole prompt as raw text."
                ) from None
            raise MechkitError(f"{self.name} refuses these messages: {error}") from None
        self._record("user")
        if messages[0]["role"] == "system":
            self._record("system", "user")
        return text

    def skipped(self, messages: Sequence[Message]) -> list[str]:
        """The roles of the messages whose words the template leaves out."""
        roles = tuple(message["role"] for message in messages)
        if roles not in self._skipped:
            tags = [f"{_SENTINEL}{index}{_SENTINEL}" for index in range(len(messages))]
            text = self.render([_ending(*both) for both in zip(messages, tags, strict=True)])
            # A template that prints JSON escapes the tag.
            text = text.replace(_SENTINEL.encode("unicode_escape").decode(), _SENTINEL)
            self._skipped[roles] = [index for index, tag in enumerate(tags) if tag not in text]
        return [roles[i] for i in self._skipped[roles] if messages[i]["content"].strip()]

    def opening(self, messages: Sequence[Message]) -> str:
        """What a finished exchange holds between the prompt and the words of the reply."""
        # Some templates take their switches from the system prompt.
        key = tuple(m["content"] if m["role"] == "system" else m["role"] for m in messages)
        if key not in self._openings:
            prompt = self.render(messages)
            exchange = self._attempt([*messages, {"role": "assistant", "content": _SENTINEL}])
            before, found, _ = (exchange or "").rpartition(_SENTINEL)
            self._openings[key] = (
                before[len(prompt) :] if found and before.startswith(prompt) else ""
            )
        return self._openings[key]

    def end_of(self, role: str, text: str, messages: Sequence[Message]) -> int | None:
        """Where in `text` the words of `role`'s last message end."""
        for index in reversed(range(len(messages))):
            if messages[index]["role"] == role:
                marked = _ending(messages[index], _SENTINEL)
                rendered = self.render([*messages[:index], marked, *messages[index + 1 :]])
                before, found, _ = rendered.rpartition(_SENTINEL)
                if found and text.startswith(before):
                    return len(before)
        return None

    def _record(self, *roles: str) -> None:
        if roles[0] not in self.rendered:
            messages = [{"role": role, "content": f"{{{role}}}"} for role in roles]
            self.rendered[roles[0]] = self._attempt(messages, opened=True)

    def _attempt(self, messages: Sequence[Message], *, opened: bool = False) -> str | None:
        """For messages that the user did not give, and that a template is free to refuse."""
        try:
            return self._apply(messages, opened=opened, continued=False)
        except (TemplateError, TypeError, ValueError):
            return None

    def _apply(self, messages: Sequence[Message], *, opened: bool, continued: bool) -> str:
        return self.tokenizer.apply_chat_template(
            list(messages),
            tokenize=False,
            add_generation_prompt=opened,
            continue_final_message=continued,
            **self.arguments,
        )


def framing_difference(
    one: Mapping[str, Any] | None, other: Mapping[str, Any] | None
) -> str | None:
    """A message if the chat template wrote other text, such as another date, in two runs.

    Each argument is a manifest's "framing". The user's own system prompt and prefix do not count.
    Raw text, and a manifest with no rendering on record, differ from nothing.
    """
    ours, theirs = ((framing or {}).get("rendered") or {} for framing in (one, other))
    shape = "system" if ours.get("system") and theirs.get("system") else "user"
    if not (ours.get(shape) and theirs.get(shape)) or ours[shape] == theirs[shape]:
        return None
    a, b = (re.findall(r"\s+|\w+|.", own[shape]) for own in (ours, theirs))
    changes = [op for op in SequenceMatcher(None, a, b).get_opcodes() if op[0] != "equal"]
    _, first_a, _, first_b, _ = changes[0]
    here, there = ("".join(own[max(0, i - 6) : i + 10]) for own, i in ((a, first_a), (b, first_b)))
    return (
        f"The chat template wrote {here!r} in one run and {there!r} in the other, which moves "
        "every number. Run both alike. Many templates take a fixed date, as in "
        'template_args={"date_string": "1 Jan 2026"}.'
    )


def tell_framings(*manifests: Mapping[str, Any]) -> None:
    """Give notice if the captures that are about to be compared differ in that way."""
    framings = [manifest.get("framing") for manifest in manifests]
    if found := [said for pair in combinations(framings, 2) if (said := framing_difference(*pair))]:
        notice(found[0])


def _ending(message: Message, tag: str) -> Message:
    return {**message, "content": message["content"].rstrip() + tag}
