"""A transcript from a file: a text, a list of messages, or a sample of an Inspect log."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mechkit.data.chats import TOOLS, Message
from mechkit.data.text_files import read_text, text_or_file
from mechkit.messages import MechkitError, suggest


def read_source(source: Any, sample: str | int | None = None, epoch: int = 1) -> Any:
    """The text or messages in a file or in an Inspect sample. Anything else is itself."""
    if hasattr(source, "messages") and hasattr(source, "events"):
        return _messages_of(source)
    named = isinstance(source, Path) or (
        isinstance(source, str)
        and re.fullmatch(r".+\.(eval|jsonl?)", source, re.IGNORECASE)
        and (" " not in source or (len(source) < 250 and Path(source).is_file()))
    )
    path = Path(source).expanduser() if named else Path()
    suffix = path.suffix.lower()
    held = _parsed(path) if suffix in (".json", ".jsonl") else source
    if suffix == ".eval" or (isinstance(held, Mapping) and "eval" in held):
        return _messages_of(_read_sample(path, sample, epoch))
    if sample is not None:
        raise MechkitError("sample chooses from an Inspect log. Give the log's file as the prompt.")
    if isinstance(held, Mapping) and isinstance(held.get("messages"), list):
        return _with_tools(held["messages"], held.get("tools"))
    return (
        held if held is not source or not isinstance(source, str | Path) else text_or_file(source)
    )


def _parsed(path: Path) -> Any:
    text = read_text(path)
    try:
        if path.suffix.lower() == ".json":
            return json.loads(text)
        lines = [json.loads(line) for line in text.split("\n") if line.strip()]
    except ValueError as error:
        raise MechkitError(f"{path} is not JSON: {error}. Write it with json.dump.") from None
    if len(lines) == 1 and "role" not in lines[0]:
        return lines[0]
    if not all(isinstance(line, Mapping) and "messages" not in line for line in lines):
        raise MechkitError(
            f"{path} holds {len(lines):,} transcripts. Save one in a file of its own."
        )
    return lines


def _with_tools(messages: list[Message], tools: Any) -> list[Message]:
    return [{**messages[0], TOOLS: tools}, *messages[1:]] if tools and messages else messages


def _read_sample(path: Path, sample: str | int | None, epoch: int) -> Any:
    try:
        from inspect_ai import log
    except ImportError:
        raise MechkitError(
            "An Inspect log is read by inspect_ai. Install mechkit with its extra [inspect]."
        ) from None
    try:
        ids = {str(one.id): one.id for one in log.read_eval_log_sample_summaries(str(path))}
    except Exception as error:  # its readers raise whatever their libraries do
        raise MechkitError(f"Cannot read {path} as an Inspect log: {error!s:.200}") from None
    name = next(iter(ids)) if sample is None and len(ids) == 1 else str(sample)
    if name not in ids:
        lacks = "Say which sample of" if sample is None else f'There is no sample "{name}" in'
        raise MechkitError(f"{lacks} {path}, with sample=. {suggest(name, ids)}")
    try:
        return log.read_eval_log_sample(str(path), ids[name], epoch, resolve_attachments=True)
    except IndexError:
        raise MechkitError(
            f'Sample "{name}" of {path} has no epoch {epoch}. Give another.'
        ) from None


def _messages_of(sample: Any) -> list[Message]:
    """With the tools that were offered when its last reply was written."""
    replies = [message.id for message in sample.messages if message.role == "assistant"]
    calls = [event for event in sample.events if event.event == "model" and event.output.choices]
    offered = [event.tools for event in calls if [event.output.message.id] == replies[-1:]]
    fields = {"name", "description", "parameters"}
    tools = [
        {"type": "function", "function": tool.model_dump(include=fields, exclude_none=True)}
        for tool in (offered[-1] if offered else ())
    ]
    return _with_tools(list(map(_message, sample.messages)), tools)


def _message(given: Any) -> Message:
    parts = [] if isinstance(given.content, str) else given.content
    if others := {part.type for part in parts} - {"text", "reasoning"}:
        raise MechkitError(
            f'This sample holds a part of the type "{min(others)}", and only text is read.'
        )
    message: Message = {"role": given.role, "content": given.text}
    if thoughts := [p.reasoning for p in parts if p.type == "reasoning" and not p.redacted]:
        message["reasoning_content"] = "\n".join(thoughts)
    if calls := getattr(given, "tool_calls", None):
        message["tool_calls"] = [
            {"id": call.id, "name": call.function, "arguments": call.arguments} for call in calls
        ]
    if given.role == "tool":
        message |= {"tool_call_id": given.tool_call_id, "name": given.function}
        if given.error:  # as Inspect shows it to the model
            message["content"] = f"Error: {given.error.message}"
    return message
