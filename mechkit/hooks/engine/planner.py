"""What must be computed for a stream of requests, and in which batches. No tensors here."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from mechkit.data import shared_start
from mechkit.hooks.request import Activation, Distribution, Request, Write

REQUESTS_IN_A_CHUNK = 8192
# How much of a block's work comes before a site, as far as a run can skip it.
_BEFORE = {
    **dict.fromkeys(
        ("head", "attn_out", "resid_mid", "mlp_in", "neuron", "router", "mlp_out"), 0.25
    ),
    **dict.fromkeys(("resid_post", "final_norm"), 1),
}


@dataclass(frozen=True)
class Job:
    """A request without the work that cannot change its answer."""

    request: Request
    tokens: tuple[int, ...]  # up to the last one read
    writes: tuple[Write, ...]  # those that some read can see
    depth: int  # how many layers are run
    first_edit: int = 0  # tokens before this are as in the unedited run
    first_layer: float = 0  # and so are the layers below this; with a fraction, its attention too

    @classmethod
    def whole(cls, request: Request, n_layers: int) -> "Job":
        return cls(request, request.tokens, request.writes, n_layers)

    @classmethod
    def trimmed(cls, request: Request, n_layers: int, *, causal: bool) -> "Job":
        reads = request.reads
        depth = max(max(r.layers) + 1 if isinstance(r, Activation) else n_layers for r in reads)
        length = max(max(r.positions) for r in reads) + 1
        if not causal or request.has_whole:
            length = len(request.tokens)
        writes = tuple(
            w
            for w in request.writes
            if w.layer < depth and min(w.positions, default=length) < length
        )
        first_edit = min((min(w.positions) for w in writes), default=length)
        layers = [w.layer + _BEFORE.get(w.site, 0) for w in writes]
        layers += [layer for w in writes for _, layer in w.reads]
        layers += [
            min(r.layers)
            for r in reads
            if isinstance(r, Activation) and max(r.positions) >= first_edit
        ]
        first_layer = min(*layers, depth - 1) if writes else 0
        return cls(request, request.tokens[:length], writes, depth, first_edit, first_layer)


@dataclass(frozen=True)
class Budget:
    """How much may be in flight at once."""

    batch_tokens: int  # in one forward pass
    kept_tokens: int  # whose keys, values and residuals may be held
    read_floats: int  # in the answers of one chunk

    def halved(self) -> "Budget":
        return Budget(*(max(1, limit // 2) for limit in vars(self).values()))


def chunks(
    jobs: Iterable[Job], budget: Budget, widths: Mapping[str, int], vocab: int
) -> Iterator[list[Job]]:
    """Cut a stream into runs of jobs that are planned together, so that memory stays bounded."""
    chunk: list[Job] = []
    seen: set[tuple[int, ...]] = set()
    unedited = edited = floats = 0
    for job in jobs:
        if job.tokens not in seen:
            seen.add(job.tokens)
            shared = shared_start([chunk[-1].tokens, job.tokens]) if chunk else ()
            unedited += len(job.tokens) - len(shared)
        edited += len(job.tokens) - job.first_edit if job.writes else 0
        floats += _floats_read(job.request, widths, vocab)
        chunk.append(job)
        if (
            len(chunk) >= REQUESTS_IN_A_CHUNK
            or unedited >= budget.kept_tokens
            or edited >= 16 * budget.batch_tokens
            or floats >= budget.read_floats
        ):
            yield chunk
            chunk, seen = [], set()
            unedited = edited = floats = 0
    if chunk:
        yield chunk


def _floats_read(request: Request, widths: Mapping[str, int], vocab: int) -> int:
    total = 0
    for read in request.reads:
        if isinstance(read, Activation):
            width = max(widths[read.site], read.width)
            total += len(read.layers) * (1 if read.mean else len(read.positions)) * width
        else:
            each = vocab if isinstance(read, Distribution) else widths["resid_post"]
            total += len(read.positions) * each
    return total
