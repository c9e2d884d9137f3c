"""Requests to an OpenAI-compatible server, and what its replies and refusals mean."""

import json
import os
import re
from typing import Any
from urllib.parse import urlsplit

from mechkit.messages import MechkitError

RETRIES_WHEN_LIMITED = 12  # over a minute at the client's own pace, and most limits are by minute
OPENAI = "https://api.openai.com/v1"

# Why a reply ended, in the words of OpenAI, vLLM, TGI, Mistral and their gateways.
FINISHED = ("", "stop", "eos", "eos_token", "end_turn", "stop_sequence")
CUT_OFF = ("length", "max_tokens", "model_length")
FAILED = ("error", "abort")

ADVICE = {
    400: "It refuses the request as it is written. Change what it names.",
    401: "Name the variable that holds its key with key_env.",
    403: "Check that your key may use this model.",
    404: "Check the model's name, and that the URL ends in /v1.",
    429: "You are over its rate limit or your quota. Lower workers, or try later.",
}


class Refusal(MechkitError):
    """The server gave no reply to a request."""


class FixedTemperature(Refusal):
    """The model samples at a temperature of 1 only, as some that reason do."""


class ChatClient:
    """Asks one server. `key` is empty where none is to be sent."""

    def __init__(self, base_url: str, key: str, timeout: float) -> None:
        try:
            import openai
        except ImportError:
            raise MechkitError(
                "An endpoint needs its client: pip install 'mechkit[api]'."
            ) from None
        self._openai, self._key = openai, key
        self._client = openai.OpenAI(base_url=base_url, api_key=key or "none", timeout=timeout)
        self._headers: dict[str, Any] = {}
        if not (key and _environment_is_for(base_url)):
            self._headers = dict.fromkeys(_headers_from_environment(), openai.Omit())
            self._headers["Authorization"] = f"Bearer {key or 'none'}"
        self._refused: set[str] = set()  # fields that this server has said it does not take

    def close(self) -> None:
        self._client.close()

    def ask(self, request: dict[str, Any]) -> dict[str, Any]:
        """The `response`, whether it `finished`, the `revision`, and what `interrupted` it."""
        refused = set(self._refused)
        try:
            return self._read(self._send(_without(request, refused)))
        except (self._openai.OpenAIError, json.JSONDecodeError) as error:
            status, said = getattr(error, "status_code", 0), str(error)
        if status == 400 and "output limit was reached" in said:  # it was still reasoning
            return {"response": "", "finished": False, "revision": ""}
        unsupported = _unsupported(said) if status == 400 else set()
        # Leaving out a temperature or top_p of 1 changes nothing.
        spare = {name for name in unsupported if name == "max_tokens" or request[name] == 1}
        if spare - refused:
            self._refused |= spare
            return self.ask(request)
        if "temperature" in unsupported:
            raise FixedTemperature(self._quoted(said, "Give temperature=1."))
        raise Refusal(self._quoted(said, ADVICE.get(status, "Check that it is running.")))

    def _send(self, request: dict[str, Any]) -> Any:
        try:
            return self._client.chat.completions.create(**request, extra_headers=self._headers)
        except self._openai.RateLimitError as error:
            if error.code == "insufficient_quota":
                raise
        # Only here, so that a server that is down is still reported at once.
        patient = self._client.with_options(max_retries=RETRIES_WHEN_LIMITED)
        return patient.chat.completions.create(**request, extra_headers=self._headers)

    def _read(self, reply: Any) -> dict[str, Any]:
        choice = next(iter(getattr(reply, "choices", None) or ()), None)
        reason = str(getattr(choice, "finish_reason", None) or "").lower()
        error = getattr(reply, "error", None) or getattr(choice, "error", None)
        if error or reason in FAILED:
            said = f'The reply ended in "{error or reason}"'
            raise Refusal(self._quoted(said, "Try again, or see the server's log."))
        if (message := getattr(choice, "message", None)) is None and reason in FINISHED:
            raise Refusal("It gave no chat completion. Does its URL end in /v1?")
        if getattr(message, "tool_calls", None) and reason in FINISHED:
            reason = "tool_calls"
        # Servers that split thinking off do so under either name. Raw outputs keep it.
        thought = getattr(message, "reasoning_content", None) or getattr(message, "reasoning", None)
        said = getattr(message, "content", None) or getattr(message, "refusal", None) or ""
        if isinstance(said, list):  # in parts, of which some are thinking
            said = "".join(part["text"] for part in said if part.get("type") == "text")
        return {
            "response": f"<think>{thought}</think>{said}" if thought else said,
            "finished": reason in FINISHED,
            "revision": " ".join(filter(None, [reply.model, reply.system_fingerprint])),
            **({} if reason in (*FINISHED, *CUT_OFF) else {"interrupted": reason}),
        }

    def _quoted(self, said: str, advice: str) -> str:
        # A server may quote the key that it refuses.
        said = said.replace(self._key, "[key]") if self._key else said
        return f"{said[:500].rstrip('.')}. {advice}"


def _unsupported(complaint: str) -> set[str]:
    """The fields of a request that a server says its model does not take."""
    fields = {"max_tokens"} if "max_completion_tokens" in complaint else set()
    if re.search("unsupported|not support", complaint, re.IGNORECASE):
        fields |= {name for name in ("temperature", "top_p") if name in complaint}
    return fields


def _without(request: dict[str, Any], refused: set[str]) -> dict[str, Any]:
    sent = {name: value for name, value in request.items() if name not in refused}
    if "max_tokens" in refused:
        sent["max_completion_tokens"] = request["max_tokens"]
    return sent


def _environment_is_for(base_url: str) -> bool:
    """Whether this is the server that the OPENAI_ variables were set for."""
    theirs = os.environ.get("OPENAI_BASE_URL") or OPENAI
    return urlsplit(base_url)[:2] == urlsplit(theirs)[:2]


def _headers_from_environment() -> list[str]:
    """The headers that the client would add by itself, whatever the server."""
    lines = os.environ.get("OPENAI_CUSTOM_HEADERS", "").split("\n")
    custom = [line.partition(":")[0].strip() for line in lines if ":" in line]
    return ["OpenAI-Organization", "OpenAI-Project", *custom]
