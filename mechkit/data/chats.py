"""Chat messages, in the forms that data sets hold. A message is its words and its tool calls."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from mechkit.messages import MechkitError

Message = dict[str, Any]

# The key under which a chat's first message carries the definitions of its tools, so that they go
# wherever the messages go.
TOOLS = "available_tools"
SYSTEM_ROLES = ("system", "developer")

REASONING = ("reasoning_content", "reasoning", "thinking")
_SPEAKERS = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "ai": "assistant",
    "model": "assistant",
    "observation": "tool",
    "function_response": "tool",
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_OBJECTS = re.compile(r"""\s*\[\s*\{\s*["']""")
_MESSAGES = re.compile(
    r"""\s*\[\s*\{\s*["'](?:role|content|tool_calls|from["']\s*:\s*["']\w+["']\s*,\s*["']value)["']\s*:"""
)


def is_chat(value: Any) -> bool:
    """Whether `value` is a list of messages, with OpenAI's keys or with ShareGPT's."""
    listed = isinstance(value, list | tuple | np.ndarray) and len(value) > 0
    return listed and all(map(_is_message, value))


def read_chat(cell: Any) -> list[Message] | None:
    """The messages in a cell, which may hold them as JSON. None for a cell of any other kind."""
    if isinstance(cell, str) and _OBJECTS.match(cell):
        try:
            cell = json.loads(cell)
        except ValueError as error:
            if _MESSAGES.match(cell):
                raise MechkitError(
                    f"looks like chat messages but is not JSON: {error}. Write them with "
                    "json.dumps, or save the table as JSON Lines."
                ) from None
    return [_read_message(_plain(message)) for message in cell] if is_chat(cell) else None


def read_tools(cell: Any) -> list[dict[str, Any]]:
    """The definitions of tools in a cell. A cell of plain words, such as "hammer", holds none."""
    if isinstance(cell, str) and (_OBJECTS.match(cell) or cell.lstrip().startswith('{"')):
        cell = _parsed(cell, "the definitions of tools")
    tools = _plain([cell] if isinstance(cell, Mapping) else cell)
    if not isinstance(tools, list):
        return []
    if any(map(callable, tools)):
        from transformers.utils import get_json_schema

        tools = [get_json_schema(tool) if callable(tool) else tool for tool in tools]
    return tools if all(isinstance(tool, dict) for tool in tools) else []


def split_tools(messages: Sequence[Message]) -> tuple[list[Message], list[dict[str, Any]]]:
    """The messages and their tools apart, as a chat template or a server takes them."""
    bare = [{key: value for key, value in m.items() if key != TOOLS} for m in messages]
    return bare, [tool for message in messages for tool in message.get(TOOLS) or ()]


def with_system(messages: Sequence[Message], system: str | None) -> list[Message]:
    if system is None:
        return list(messages)
    if messages[0]["role"] == "system":
        raise MechkitError(
            'The row has a system prompt already, in its messages or in a column "system". '
            "Give only one."
        )
    return [{"role": "system", "content": system}, *messages]


def words_of(message: Message) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def calls_of(message: Message) -> list[dict[str, Any]]:
    return message.get("tool_calls") or []


def function_of(call: dict[str, Any]) -> dict[str, Any]:
    """The part of a call, or of a tool's definition, that has its name."""
    return call.get("function") or call


def with_function(call: dict[str, Any], **changes: Any) -> dict[str, Any]:
    if call.get("function"):
        return {**call, "function": {**call["function"], **changes}}
    return {**call, **changes}


def arguments_of(call: dict[str, Any]) -> Any:
    """OpenAI writes them as a string of JSON, which a model may have got wrong."""
    arguments = function_of(call).get("arguments") or {}
    try:
        return json.loads(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        return arguments


def message_text(message: Message) -> str:
    """All that a message says, in the marks that most open models write."""
    thoughts = [message[key] for key in REASONING if isinstance(message.get(key), str)]
    lines = [f"<think>{thought}</think>" for thought in thoughts[:1] if thought]
    lines.append(words_of(message))
    for call in calls_of(message):
        spelt = as_json({"name": function_of(call)["name"], "arguments": arguments_of(call)})
        lines.append(f"<tool_call>{spelt}</tool_call>")
    return "\n".join(filter(None, lines))


def with_words(message: Message, *, before: str = "", after: str = "") -> Message:
    """`message` with more words at either end."""
    content = message.get("content")
    if not before and not after:
        return message
    if not content or isinstance(content, str):
        return {**message, "content": before + (content or "") + after}
    parts = [dict(part) for part in content]
    parts[0]["text"] = before + parts[0]["text"]
    parts[-1]["text"] += after
    return {**message, "content": parts}


def map_strings(change: Callable[[str], str], value: Any) -> Any:
    """`value` with `change` applied to every string in it, however deep."""
    if isinstance(value, dict):
        return {map_strings(change, k): map_strings(change, item) for k, item in value.items()}
    if isinstance(value, list):
        return [map_strings(change, item) for item in value]
    return change(value) if isinstance(value, str) else value


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _is_message(message: Any) -> bool:
    if not isinstance(message, Mapping):
        return False
    if isinstance(message.get("role"), str):
        return not {"content", "tool_calls", "function_call"}.isdisjoint(message)
    return isinstance(message.get("from"), str) and isinstance(message.get("value"), str)


def _read_message(message: Message) -> Message:
    if not isinstance(message.get("role"), str):
        speaker, words = message.pop("from"), message.pop("value")
        message |= {"role": speaker, "content": words}
    role = message["role"].strip().lower()
    message["role"] = _SPEAKERS.get(role, role)
    if role == "function_call":  # ShareGPT's speaker for a message that is nothing but calls
        message |= {"role": "assistant", "content": "", "tool_calls": message.get("content")}
    elif message.get("function_call"):
        message["tool_calls"] = message.pop("function_call")
    if message.get("tool_calls"):
        message["tool_calls"] = _read_calls(message["tool_calls"])
    content = message.get("content")
    if isinstance(content, list):
        message["content"] = [_read_part(part) for part in content]
    elif not isinstance(content, str | None):
        raise MechkitError(
            f'has a message whose "content" is a {type(content).__name__}. Write it as text, '
            "with json.dumps if it is a tool's result."
        )
    return message


def _read_calls(calls: Any) -> list[dict[str, Any]]:
    calls = _parsed(calls, "tool calls") if isinstance(calls, str) else calls
    calls = calls if isinstance(calls, list) else [calls]
    for call in calls:
        function = function_of(call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise MechkitError(
                'has a tool call with no name. Write it as {"type": "function", "function": '
                '{"name": ..., "arguments": ...}}.'
            )
    return [call if call.get("function") else _wrapped(call) for call in calls]


def _wrapped(call: dict[str, Any]) -> dict[str, Any]:
    function = {"name": call["name"], "arguments": call.get("arguments") or {}}
    rest = {key: value for key, value in call.items() if key not in function}
    return {**rest, "type": "function", "function": function}


def _read_part(part: Any) -> dict[str, Any]:
    part = {"text": part} if isinstance(part, str) else part
    kind = part.get("type", "text") if isinstance(part, dict) else type(part).__name__
    if kind not in _TEXT_PARTS or not isinstance(part.get("text"), str):
        raise MechkitError(
            f'has a message with a part of the type "{kind}", and only text is read. Remove the '
            'part, or write a call in "tool_calls" and its result as a message of the role "tool".'
        )
    return {key: value for key, value in part.items() if value is not None} | {"type": "text"}


def _parsed(text: str, what: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise MechkitError(
            f"holds {what} that are not JSON: {error}. Write them with json.dumps."
        ) from None


def _plain(value: Any) -> Any:
    """A copy in dicts and lists. pandas reads the lists of a Parquet file as arrays."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [_plain(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value
