"""Responses from an OpenAI-compatible server. It shows no activations: behaviour only."""

import hashlib
import json
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from mechkit._messages import MechkitError, notice, progress
from mechkit.behavior.generations import Generations
from mechkit.data import Content, TableLike, has_column, read_table, row_texts
from mechkit.data.prompts import text_or_file
from mechkit.results import new_manifest
from mechkit.results.files import replace_file

CACHE_FORMAT = 1


@dataclass(frozen=True)
class Endpoint:
    """A chat model behind `base_url`, such as `http://127.0.0.1:8000/v1`.

    `key_env` names the environment variable that holds the key. Without it no key is sent, so
    one service's key never reaches another. With a `cache` folder each answer is kept as it
    arrives, and a run that failed or was stopped asks only for what it lacks.
    """

    base_url: str
    model: str
    _: KW_ONLY
    key_env: str | None = None
    cache: str | Path | None = None
    extra_body: Mapping[str, Any] | None = None  # fields of a request that only this server knows
    workers: int = 4
    timeout: float = 600.0

    def __post_init__(self) -> None:
        try:
            url = urlsplit(self.base_url or "")
        except ValueError:
            url = urlsplit("")
        # The URL goes into manifests, and for the same reason is left out of this message.
        if (
            url.scheme not in ("http", "https")
            or not url.hostname
            or "@" in url.netloc
            or url.query
        ):
            raise MechkitError(
                "base_url must look like http://127.0.0.1:8000/v1, with no password or query. "
                "Put a key in an environment variable, and name that with key_env."
            )
        if self.key_env is not None and not self._key():
            raise MechkitError("key_env names no environment variable that is set. Set it.")
        if self.workers < 1:
            raise MechkitError(f"workers must be at least 1, not {self.workers}.")

    def generate(
        self,
        prompts: TableLike,
        *,
        text: str = "prompt",
        system: str | Path | None = None,
        max_new_tokens: int = 32,
        temperature: float = 0.0,
        top_p: float = 1.0,
        repeats: int = 1,
        seed: int = 0,
        template_args: Mapping[str, Any] | None = None,
    ) -> Generations:
        """Ask each row's text as a user turn. The table has the shape that `mk.generate` gives."""
        if min(max_new_tokens, repeats) < 1:
            raise MechkitError("max_new_tokens and repeats must each be at least 1.")
        table, system = read_table(prompts), text_or_file(system)
        if taken := [
            name for name in ("repeat", "response", "finished") if has_column(table, name)
        ]:
            raise MechkitError(f'Generating adds a column "{taken[0]}". Rename the table\'s own.')
        settings: dict[str, Any] = {
            "max_tokens": max_new_tokens,
            "temperature": temperature,
            "top_p": top_p,
        }
        extra = {"chat_template_kwargs": dict(template_args)} if template_args else {}
        settings["extra_body"] = {**extra, **(self.extra_body or {})}
        # One request a repeat, since some servers ignore `n`.
        conversations = [
            _messages(c, system) for c in row_texts(table, text) for _ in range(repeats)
        ]
        requests = [
            {"model": self.model, "messages": messages, "seed": _seed(seed, i), **settings}
            for i, messages in enumerate(conversations)
        ]
        answers = self._answers(requests)
        asked = list(map(json.dumps, conversations))  # equal rows are repeats too
        said = {(text, answer["response"]) for text, answer in zip(asked, answers, strict=True)}
        if temperature and len(said) == len(set(asked)) < len(asked):
            notice(
                "No two repeats differ, so the server may be ignoring the temperature. "
                """`transformers serve` samples with extra_body={"generation_config": """
                """'{"do_sample": true}'}."""
            )
        rows = table.loc[table.index.repeat(repeats)].reset_index(drop=True)
        rows = rows.assign(
            repeat=list(range(repeats)) * len(table),
            response=[answer["response"] for answer in answers],
            finished=[answer["finished"] for answer in answers],
        )
        manifest = new_manifest(
            "generate",
            model={
                "name": self.model,
                "revision": ", ".join(sorted({answer["revision"] for answer in answers})),
                "base_url": self.base_url,
                "extra_body": dict(self.extra_body or {}),
            },
            text=text,
            framing={"system": system, "chat": True, "template_args": dict(template_args or {})},
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_p=top_p,
            repeats=repeats,
            seed=seed,
        )
        return Generations(table=rows, manifest=manifest, tokens=())

    def _key(self) -> str:
        return os.environ.get(self.key_env, "").strip() if self.key_env else ""

    def _answers(self, requests: list[dict[str, Any]]) -> list[dict[str, Any]]:
        try:
            import openai
        except ImportError:
            raise MechkitError(
                "An endpoint needs its client: pip install 'mechkit[api]'."
            ) from None

        key, answers = self._key() or "none", []
        client = openai.OpenAI(base_url=self.base_url, api_key=key, timeout=self.timeout)
        pool = ThreadPoolExecutor(self.workers)
        try:
            with progress("Asking", len(requests)) as advance:
                for answer in pool.map(lambda request: self._answer(client, request), requests):
                    answers.append(answer)
                    advance(1)
        except (openai.OpenAIError, json.JSONDecodeError) as error:
            # A server may quote the key that it refuses.
            cause = (str(error).replace(key, "[key]") if self.key_env else str(error))[:500]
            raise MechkitError(
                f"{self.base_url} failed on request {len(answers) + 1} of {len(requests)}: "
                f'{cause.rstrip(".")}. Check that it is running, serves "{self.model}" and takes '
                "your key."
            ) from None
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            client.close()
        return answers

    def _answer(self, client: Any, request: dict[str, Any]) -> dict[str, Any]:
        if self.cache is None:
            return self._ask(client, request)
        digest = hashlib.sha256(json.dumps([self.base_url, request]).encode()).hexdigest()
        file = Path(self.cache, f"v{CACHE_FORMAT}-{digest}.json")
        if not file.exists():
            replace_file(file, json.dumps(self._ask(client, request)).encode())
        try:
            return json.loads(file.read_bytes())
        except ValueError:
            raise MechkitError(f"{file} is damaged. Delete it, and it is asked again.") from None

    def _ask(self, client: Any, request: dict[str, Any]) -> dict[str, Any]:
        reply = client.chat.completions.create(**request)
        if not getattr(reply, "choices", None):
            raise MechkitError(f"{self.base_url} gave no chat completion. Does its URL end in /v1?")
        message = reply.choices[0].message
        # Servers that split thinking off do so under either name. Raw outputs keep it.
        thought = getattr(message, "reasoning_content", None) or getattr(message, "reasoning", None)
        said = message.content or message.refusal or ""
        return {
            "response": f"<think>{thought}</think>{said}" if thought else said,
            "finished": reply.choices[0].finish_reason != "length",
            "revision": " ".join(filter(None, [reply.model, reply.system_fingerprint])),
        }


def _messages(content: Content, system: str | None) -> list[dict[str, Any]]:
    messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
    if system is not None and messages[0]["role"] == "system":
        raise MechkitError("The messages have a system prompt already. Give only one.")
    return messages if system is None else [{"role": "system", "content": system}, *messages]


def _seed(seed: int, request: int) -> int:
    """A seed of its own for each request: with one seed, every repeat would be the same."""
    return int.from_bytes(hashlib.sha256(f"{seed} {request}".encode()).digest()[:4]) >> 1
