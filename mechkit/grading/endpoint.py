"""Responses from an OpenAI-compatible server. It shows no activations: behaviour only."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from mechkit.behavior.generate import Generations, as_stop_strings
from mechkit.data import TableLike, Words, check_repeats, has_column, read_table, row_words
from mechkit.data.chats import as_json, split_tools, with_system
from mechkit.data.prompts import check_open
from mechkit.data.text_files import text_or_file
from mechkit.data.texts import as_messages
from mechkit.grading.chat_client import PLAIN_SAMPLING, ChatClient, Refusal
from mechkit.messages import MechkitError, notice
from mechkit.results import new_manifest
from mechkit.runtime.files import replace_file
from mechkit.runtime.progress import progress

CACHE_FORMAT = 1
OPEN_FIELDS = ("reasoning_effort", "effort", "verbosity", "stop", "generation_config")


@dataclass(frozen=True)
class Endpoint:
    """A chat model behind an OpenAI-compatible server, to generate with or to use as a judge.

    Args:
        base_url: The server's address, such as `http://127.0.0.1:8000/v1`.
        model: The model's name on that server.
        key_env: The environment variable that holds the key. Without it no key is sent, so one
            service's key never reaches another.
        cache: A folder in which each answer is kept as it arrives. A run that failed or was
            stopped then asks only for what it lacks.
        extra_body: Fields of a request that only this server knows.
        workers: How many requests are in flight at once.
        timeout: Of a request, in seconds.

    Notes:
        It needs the extra `api`. Keys are never stored, and of `extra_body` the manifest keeps only
        numbers and hashes. `OPENAI_ORG_ID`, `OPENAI_PROJECT_ID` and `OPENAI_CUSTOM_HEADERS` go only
        with a key, and only to the server of `OPENAI_BASE_URL`, or else OpenAI's. Empty the cache
        if the model behind the name changes. A call may ask for 1,000,000 responses.

        - Tool calls follow a reply's words, each as `<tool_call>{"name": ..., "arguments":
          ...}</tool_call>`. The columns `system` and `tools` are sent with their row.
        - A reply that ends in `content_filter` or an unknown way is not `finished`, and is not
          cached. One that ends in an error stops the run. A 429 is retried for over a minute.
        - A server that wants `max_completion_tokens` gets that, and thinking counts toward it. A
          refused `seed` is left out, as is a refused temperature or `top_p` of 1. Greedy decoding
          sends neither `seed` nor `top_p`.
        - vLLM is told to use no `top_k`, `min_p` or repetition penalty. Another server's sampling
          defaults, and vLLM's behind a gateway, are yours to switch off in `extra_body`.
        - If no two repeats differ, a notice says that the temperature may be ignored. `transformers
          serve` needs `extra_body={"generation_config": '{"do_sample": true}'}`.

    Example:
        >>> served = mk.Endpoint("http://127.0.0.1:8000/v1", "my-model", cache="answers")
        >>> served.model  # nothing is sent until it is asked, as by served.generate(["Hello"])
        'my-model'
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
        stop_strings: str | Sequence[str] = (),
        seed: int = 0,
        template_args: Mapping[str, Any] | None = None,
    ) -> Generations:
        """Ask each row's text as a user turn. The table has the shape that `mk.generate` gives."""
        if max_new_tokens < 1:
            raise MechkitError("max_new_tokens must be at least 1.")
        table, system = read_table(prompts), text_or_file(system)
        check_repeats(len(table), repeats)
        if taken := [
            name for name in ("repeat", "response", "finished") if has_column(table, name)
        ]:
            raise MechkitError(f'Generating adds a column "{taken[0]}". Rename the table\'s own.')
        settings: dict[str, Any] = {
            "max_tokens": max_new_tokens,
            "temperature": temperature,
            "top_p": top_p,
        }
        if ends := as_stop_strings(stop_strings):
            settings["stop"] = ends
        extra = {"chat_template_kwargs": dict(template_args)} if template_args else {}
        settings["extra_body"] = {**extra, **(self.extra_body or {})}
        # One request a repeat, since some servers ignore `n`.
        conversations = [
            _conversation(c, system) for c in row_words(table, text) for _ in range(repeats)
        ]
        requests = [
            {"model": self.model, **conversation, "seed": _seed(seed, i), **settings}
            for i, conversation in enumerate(conversations)
        ]
        answers = self._answers(requests)
        asked = list(map(as_json, conversations))  # equal rows are repeats too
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
                "revision": ", ".join(sorted({answer["revision"] for answer in answers} - {""})),
                "base_url": self.base_url,
                "extra_body": _on_record(self.extra_body or {}),
            },
            text=text,
            framing={"system": system, "chat": True, "template_args": dict(template_args or {})},
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_p=top_p,
            repeats=repeats,
            seed=seed,
            interrupted=_interruptions(answers),
        )
        return Generations(table=rows, manifest=manifest, tokens=(), text=text)

    def _key(self) -> str:
        return os.environ.get(self.key_env, "").strip() if self.key_env else ""

    def _answers(self, requests: list[dict[str, Any]]) -> list[dict[str, Any]]:
        client, answers = ChatClient(self.base_url, self._key(), self.timeout), []
        pool = ThreadPoolExecutor(self.workers)
        try:
            with progress("Asking", len(requests)) as advance:
                for answer in pool.map(lambda request: self._answer(client, request), requests):
                    answers.append(answer)
                    advance(1)
        except Refusal as error:
            where = f'request {len(answers) + 1} of {len(requests)} for "{self.model}"'
            raise type(error)(f"{self.base_url} failed on {where}: {error}") from None
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            client.close()
        return answers

    def _answer(self, client: ChatClient, request: dict[str, Any]) -> dict[str, Any]:
        given = request["extra_body"]
        unset = {name: value for name, value in PLAIN_SAMPLING.items() if name not in given}
        for_vllm = request | {"extra_body": given | unset}
        if (self.cache is not None and self._file(for_vllm).exists()) or client.is_vllm():
            request = for_vllm
        if self.cache is None:
            return client.ask(request)
        file = self._file(request)
        if not file.exists():
            answer = client.ask(request)
            if "interrupted" not in answer:
                replace_file(file, json.dumps(answer).encode())
            return answer
        try:
            kept = json.loads(file.read_bytes())
            return {name: kept[name] for name in ("response", "finished", "revision")}
        except (ValueError, LookupError, TypeError):
            raise MechkitError(f"{file} is damaged. Delete it, and it is asked again.") from None

    def _file(self, request: dict[str, Any]) -> Path:
        """Named for what is asked, and not for the fields that this server happens to take."""
        digest = hashlib.sha256(json.dumps([self.base_url, request]).encode()).hexdigest()
        return Path(self.cache or "", f"v{CACHE_FORMAT}-{digest}.json")


def _interruptions(answers: list[dict[str, Any]]) -> dict[str, list[int]]:
    """The rows, from 1, that ended neither by themselves nor at the budget, by their reason."""
    rows: dict[str, list[int]] = {}
    for row, answer in enumerate(answers, start=1):
        if "interrupted" in answer:
            rows.setdefault(answer["interrupted"], []).append(row)
    for reason, numbers in rows.items():
        notice(
            f'{len(numbers):,} response(s), first in row {numbers[0]}, ended in "{reason}". '
            "They count as not finished, and are not cached."
        )
    return rows


def _on_record(value: Any, key: str = "") -> Any:
    """`extra_body` for a manifest. Text may be a gateway's key, so only its hash is kept."""
    if isinstance(value, Mapping):
        return {name: _on_record(item, name) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_on_record(item, key) for item in value]
    if isinstance(value, str) and key not in OPEN_FIELDS:
        return f"sha256:{hashlib.sha256(value.encode()).hexdigest()[:12]}"
    return value


def _conversation(content: Words, system: str | None) -> dict[str, Any]:
    """A request's messages, and its tools if it has any."""
    check_open(content)
    messages, tools = split_tools(with_system(as_messages(content), system))
    return {"messages": messages, "tools": tools} if tools else {"messages": messages}


def _seed(seed: int, request: int) -> int:
    """A seed of its own for each request: with one seed, every repeat would be the same."""
    return int.from_bytes(hashlib.sha256(f"{seed} {request}".encode()).digest()[:4]) >> 1
