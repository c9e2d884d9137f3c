"""The one door to a model: every run, gradient and generation goes through `HookedModel`."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import groupby, islice
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.utils import get_total_norm

from mechkit.hooks.backends.architecture import Architecture
from mechkit.hooks.backends.checksums import digest
from mechkit.hooks.backends.traced import Traced
from mechkit.hooks.backends.wiring import evaluating, without_user_hooks
from mechkit.hooks.decoding import Decoding, Until, Watcher
from mechkit.hooks.engine import routes
from mechkit.hooks.engine.generation import Cached, decode, rerunning
from mechkit.hooks.engine.gradients import Objective, fitting, gradients
from mechkit.hooks.engine.memory import Memory
from mechkit.hooks.engine.planner import Budget, Job, chunks
from mechkit.hooks.engine.routes import Answers
from mechkit.hooks.engine.selfcheck import SelfCheck
from mechkit.hooks.engine.shortcuts import Shortcuts
from mechkit.hooks.engine.sizing import budget_for, while_decoding
from mechkit.hooks.engine.vocabulary import unembed
from mechkit.hooks.engine.watch import Watch
from mechkit.hooks.limits import checked, need_logits
from mechkit.hooks.request import Activation, Request
from mechkit.hooks.shape import ModelShape
from mechkit.messages import MechkitError
from mechkit.results.models import behave_alike, differences
from mechkit.runtime.kernels import quick_products
from mechkit.runtime.memory import batches_by_length, is_out_of_memory, reuse_freed_pages
from mechkit.runtime.progress import progress


class HookedModel(ModelShape):
    """A model and its tokenizer, as `mk.load` returns them. The model is left as it was found."""

    def __init__(
        self,
        architecture: Architecture,
        tokenizer: Any,
        *,
        name: str,
        revision: str | None,
        fast: bool,
    ) -> None:
        super().__init__(architecture, name)
        self.tokenizer, self.revision = tokenizer, revision
        self._memory = Memory()
        self._watch = Watch(architecture)
        self._shortcuts = Shortcuts(architecture, name, wanted=fast)
        reuse_freed_pages()
        self.refresh()

    def __repr__(self) -> str:
        where = f"{self.describe()['dtype']} on {self.device}"
        return f"<HookedModel {self.name}: {self.n_layers} layers, width {self.width}, {where}>"

    @property
    def fast(self) -> bool:
        """Whether shortcuts are taken, where they pass their self-check."""
        return self._shortcuts.wanted

    @fast.setter
    def fast(self, wanted: bool) -> None:
        self._shortcuts.wanted = wanted

    @property
    def epoch(self) -> int:
        """Moves on when the model may have changed. What was computed in another is out of date."""
        return self._watch.epoch

    def refresh(self) -> None:
        """Forget what was kept if the model has changed. Every verb begins with this."""
        if torch.get_default_dtype().itemsize < 4:
            raise MechkitError(
                "torch's default dtype is a half precision, which would round every metric. Call "
                "torch.set_default_dtype(torch.float32) first; the model keeps its own dtype."
            )
        with self.exclusively():
            watch, self._halvings = self._watch, 0
            epoch, build = watch.epoch, watch.build
            watch.look()
            self.fit_patterns(0)
            if watch.build != build:
                self._shortcuts.passed.clear()
            if watch.epoch != epoch:
                self._memory.clear()
                self._architecture.packed.clear()
                self._shortcuts.check = SelfCheck(self._architecture)

    def record(self, tokens: Sequence[int]) -> dict[str, Any]:
        """Plain data to save with a result, for `changes_since`. `tokens` is a prompt of it."""
        with self.exclusively():
            trial = self._watch.trial(tokens)
        return {"model": self.describe(), "tokens": list(tokens), "trial": trial}

    def changes_since(self, record: dict[str, Any]) -> list[str]:
        """The parts that differ from when `record` was made. With none, the result still holds."""
        if changed := differences(record["model"], self.describe()):
            return changed
        now = self.record(record["tokens"])
        return [] if behave_alike(record["trial"], now["trial"]) else ["behavior"]

    def describe(self) -> dict[str, Any]:
        """What a manifest records of the model. `differences` compares two of these."""
        return {
            "name": self.name,
            "revision": self.revision,
            **self._watch.identity,
            "tokenizer": self._tokenizer_checksum,
            "dtype": str(self.dtype).removeprefix("torch."),
            "device": self.device.type,
            "backend": self._architecture.backend,
            "remote": self._architecture.remote,
            "layers": self.n_layers,
            "fast": self.fast,
        }

    @cached_property
    def _tokenizer_checksum(self) -> str:
        return digest(self.tokenizer.get_vocab())

    def run(self, requests: Iterable[Request], *, remember: bool = False) -> Iterator[Answers]:
        """Answer each request, lazily and in order.

        Keep requests on the same tokens together: work is shared between neighbours. A start that
        all share is kept for later calls; with `remember`, so is every unedited token.
        """
        architecture = self._architecture
        with self.exclusively():
            fast, widths = self._shortcuts.allow("padded"), dict(architecture.widths)
        # Only prompts that are short enough for a pattern may share a chunk with one.
        kinds = groupby(
            map(self._checked, requests),
            lambda r: (self._shortcuts.must_run_alone(r), r.has_pattern, r.has_whole),
        )
        for (alone, *_), some in kinds:
            if alone or not fast:
                yield from map(self._alone, some)
                continue
            jobs = (Job.trimmed(r, self.n_layers, causal=self.causal) for r in some)
            for chunk in chunks(jobs, self._budget(), widths, architecture.vocab):
                with self.exclusively():
                    answered = self._chunk(chunk, remember)
                suspect = bool(get_total_norm([x for answers in answered for x in answers]).isnan())
                for job, answers in zip(chunk, answered, strict=True):
                    # A NaN spreads to whatever shares its row, so its source is found alone.
                    spoiled = suspect and any(value.sum().isnan() for value in answers)
                    yield self._alone(job.request) if spoiled else answers

    def can_resume(self, request: Request) -> bool:
        """Whether, under `remember`, a later run of these tokens computes only those it reads."""
        shortcuts = self._shortcuts
        fits = len(request.tokens) <= self._budget().kept_tokens
        if request.writes or not fits or shortcuts.must_run_alone(request):
            return False
        return shortcuts.allow("padded") and shortcuts.allow_sharing(request)

    def gradient(self, requests: Sequence[Request], objective: Objective) -> Iterator[Answers]:
        """For request i, the gradient of `objective(i, answers)` in the value of each `Shift`.

        The tokens and layers before the first write are kept, so a fit reruns only what follows.
        An objective may be a vector, whose gradients share one forward pass.
        """
        with self.exclusively():
            route = self._shortcuts.route_for(requests)
        first = 0
        while first < len(requests):
            size = (
                1
                if route == "plain"
                else fitting(
                    self._architecture, islice(requests, first, None), route, self._budget()
                )
            )
            found: list[Answers] = []
            with self.exclusively(), self._halving_on_overflow():
                batch = dict(enumerate(requests[first : first + size], first))
                found = self._gradients(batch, objective, route)
            first += len(found)
            yield from found

    def generate(
        self,
        requests: Sequence[Request],
        decoding: Decoding,
        watcher: Watcher | None = None,
        until: Until | None = None,
    ) -> list[tuple[int, ...]]:
        """Each request's response, with its stop token if it reached one."""
        need_logits(self._architecture, self.name)
        lengths = [len(self._checked(r).tokens) + decoding.max_new_tokens for r in requests]
        steady = max(lengths, default=0) <= self._architecture.steady_length
        steady &= not any(w.whole and w.generated for r in requests for w in r.writes)
        steady &= not any(r.has_pattern for r in requests)
        with self.exclusively():
            cached = steady and self._shortcuts.allow("cached")
        alone = any(request.may_pass_state for request in requests)
        read = watcher.read if watcher else None
        sizes = while_decoding(self._architecture, requests, decoding, cached=cached)
        responses: dict[int, tuple[int, ...]] = {}
        order = sorted(range(len(requests)), key=lambda row: requests[row].tokens)  # alike together
        while todo := [row for row in order if row not in responses]:
            tokens = 1 if alone else self._budget().kept_tokens
            with self._halving_on_overflow(), progress("Generating", len(todo)) as advance:
                for batch in batches_by_length([sizes[row] for row in todo], tokens):
                    rows = [todo[index] for index in batch]
                    chunk = [requests[row] for row in rows]
                    with self._running():
                        step = (
                            Cached(self._architecture, chunk, decoding.max_new_tokens, read)
                            if cached
                            else rerunning(self.run, chunk, read)
                        )
                        decoded = decode(step, rows, decoding, self.stop_tokens, watcher, until)
                    responses.update(zip(rows, decoded, strict=True))
                    advance(len(rows))
        return [responses[row] for row in range(len(requests))]

    @property
    def stop_tokens(self) -> set[int]:
        """The tokens that end a response."""
        preset = getattr(getattr(self.network, "generation_config", None), "eos_token_id", None)
        presets = preset if isinstance(preset, list) else [preset]
        return {token for token in (*presets, self.tokenizer.eos_token_id) if token is not None}

    def lens(self, residuals: Float[Tensor, "row width"]) -> Float[Tensor, "row vocab"]:
        """The logits that the model's own final norm and unembedding give to residuals."""
        need_logits(self._architecture, self.name)
        with self._running():
            architecture, residuals = self._architecture, torch.as_tensor(residuals, device="cpu")
            if isinstance(architecture, Traced) and architecture.remote:
                return architecture.lens(residuals)
            with quick_products(self.device, architecture.packed):
                return unembed(architecture, "resid_post", residuals).cpu()

    @contextmanager
    def weights(self) -> Iterator[Architecture]:
        """The parts, for the functions of `hooks.linear`, which run one of them at a time."""
        need_logits(self._architecture, self.name)
        if self._architecture.remote is True or any(
            w.is_inference() for w in self.network.parameters()
        ):
            raise MechkitError(
                f"This needs the weights of {self.name} here, and with gradients. Load it without "
                "remote=True, and outside torch.inference_mode()."
            )
        with self._running(), without_user_hooks(self.network):
            yield self._architecture

    @contextmanager
    def _running(self) -> Iterator[None]:
        with self.exclusively(), evaluating(self.network), torch.no_grad():
            yield

    def _gradients(
        self, batch: dict[int, Request], objective: Objective, route: str
    ) -> list[Answers]:
        if any(weight.is_inference() for weight in self.network.parameters()):
            raise MechkitError(
                f"{self.name} was loaded inside torch.inference_mode(), so its weights can give "
                'no gradient. Load it outside, or use method="exact".'
            )
        batch = {index: self._checked(request) for index, request in batch.items()}
        with torch.inference_mode(False), self._running():
            return gradients(
                self._architecture, batch, objective, route, self._budget(), self._memory
            )

    def _alone(self, request: Request) -> Answers:
        with self._running():
            answers = routes.plain(self._architecture, request)
        for read, value in zip(request.reads, answers, strict=True):
            if not isinstance(read, Activation) and value.isnan().any():
                text = self.tokenizer.decode(request.tokens[-12:])
                raise MechkitError(
                    f"The model gave NaN on the prompt that ends {text!r}. "
                    "Use float32 or bfloat16, or lower the strength of any edit."
                )
        return answers

    def _chunk(self, jobs: list[Job], remember: bool) -> list[Answers]:
        architecture, budget = self._architecture, self._budget()
        share = self._shortcuts.allow_sharing(jobs[0].request)
        with self._halving_on_overflow(), self._running():
            if share:
                return routes.packed(
                    architecture,
                    jobs,
                    budget,
                    self._memory,
                    remember=remember,
                    in_place=self._shortcuts.allow_in_place,
                    at_heads=self._shortcuts.allow_at_heads,
                )
            return routes.padded(architecture, jobs, budget)
        smaller = chunks(jobs, self._budget(), architecture.widths, architecture.vocab)
        return [answers for chunk in smaller for answers in self._chunk(chunk, False)]

    @contextmanager
    def _halving_on_overflow(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            if max((budget := self._budget()).batch_tokens, budget.kept_tokens) == 1:
                self._halvings = 0
                raise MechkitError(
                    "One prompt alone runs out of memory. Shorten it, or use bfloat16."
                ) from None
            self._halvings += 1
            self._memory.clear()

    def _budget(self) -> Budget:
        budget = budget_for(self._architecture)
        for _ in range(self._halvings):
            budget = budget.halved()
        return budget

    def _checked(self, request: Request) -> Request:
        if not request.has_pattern:
            return checked(self._architecture, self.name, request)
        with self.exclusively():
            return checked(self._architecture, self.name, request)
