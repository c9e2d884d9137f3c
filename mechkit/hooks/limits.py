"""What a model cannot be asked, refused before it is run."""

from collections.abc import Iterable

from mechkit.data import Prompt
from mechkit.hooks.backends.architecture import Architecture
from mechkit.hooks.request import Activation, Request
from mechkit.hooks.sites import IN_SOME_LAYERS
from mechkit.messages import MechkitError


def check_context(
    name: str, context: int | None, prompts: Iterable[Prompt], new_tokens: int = 0
) -> int:
    """Refuse a prompt that would run past the context. Returns the most that any needs."""
    longest = 0
    for row, prompt in enumerate(prompts):
        length = len(prompt.tokens) + max([new_tokens, *(len(a) - 1 for a in prompt.answers)])
        if context and length > context:
            raise MechkitError(
                f"Row {row + 1} needs {length:,} tokens, and the context of {name} holds "
                f"{context:,}. Shorten it or leave it out."
            )
        longest = max(longest, length)
    return longest


def need_logits(architecture: Architecture, name: str) -> None:
    if architecture.unembedding is None or not architecture.causal:
        raise MechkitError(
            f"{name} does not predict the next token. Use it for capture and probes."
        )


def checked(architecture: Architecture, name: str, request: Request) -> Request:
    """`request`, if the model has its tokens, sites, layers and positions."""
    length = len(request.tokens)
    if not 0 < length <= (architecture.context or length):
        raise MechkitError(f"A prompt of {length:,} tokens does not fit {name}'s context.")
    if (highest := max(request.tokens)) >= architecture.vocab:
        raise MechkitError(
            f"A prompt has the token id {highest:,}, which {name} lacks. Use its own tokenizer."
        )
    layers = [write.layer for write in request.writes]
    positions = [p for write in request.writes if not write.generated for p in write.positions]
    for write in request.writes:
        architecture.width(write.site)
        if write.site in architecture.read_only:
            raise MechkitError(
                f'"{write.site}" of {name} is seen only after it is used, so an edit would be '
                'lost. Capture it, or edit the site "head".'
            )
    for read in request.reads:
        positions += read.positions
        if isinstance(read, Activation):
            architecture.width(read.site)
            layers += read.layers
        else:
            need_logits(architecture, name)
    if length > architecture.pattern_keys and request.has_pattern:
        raise MechkitError(
            f'The site "pattern" was laid out for {architecture.pattern_keys:,} tokens, and a '
            "prompt "
            f"has {length:,}."
        )
    for what, values, count in (
        ("position", positions, length),
        ("layer", layers, architecture.n_layers),
    ):
        if values and not 0 <= min(values) <= max(values) < count:
            raise MechkitError(f"A request names a {what} outside 0 to {count - 1}.")
    for write in request.writes:
        if write.site in IN_SOME_LAYERS:
            architecture.width(write.site, [write.layer])
    for read in request.reads:
        if isinstance(read, Activation) and read.site in IN_SOME_LAYERS:
            architecture.width(read.site, read.layers)
    return request
