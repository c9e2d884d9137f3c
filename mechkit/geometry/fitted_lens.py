"""A lens that carries each layer's residual to the last layer's, before that is read."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from mechkit.data import Prompter
from mechkit.data.ids import token_id
from mechkit.data.neutral import neutral_sentences
from mechkit.geometry.profiles import by_layer
from mechkit.messages import MechkitError, counted
from mechkit.results import Chart, Direction, Result, text_table
from mechkit.results.models import differences, model_name

if TYPE_CHECKING:
    from mechkit.hooks import HookedModel

SHARE_OF_NORM = 0.25  # a direction's length, so that the usual strengths of mk.steer suit it


@dataclass(frozen=True, kw_only=True, eq=False)
class FittedLens(Result):
    """A Jacobian lens or a tuned one. `table` has a row for each of its layers.

    Of one that was fitted here, `agreement` is the cosine between the lenses of the corpus's two
    halves, and `beyond_logit_lens` the same for what they add to the logit lens.
    """

    kind: ClassVar[str] = "fitted_lens"
    method: str  # jacobian or tuned
    matrices: np.ndarray  # [layer, width, width]; with `ids`, [layer, token, width]
    depth: int | None  # the model's number of layers, if that is known
    model: dict[str, Any]  # empty where only `names` are known
    names: list[str] = field(default_factory=list)  # that a file gives its model
    biases: np.ndarray | None = None
    ids: list[int] | None = None  # the only tokens that it was fitted for
    _model: Any = None

    @property
    def layers(self) -> list[int]:
        """Those whose `resid_post` it reads."""
        return self.table["layer"].tolist()

    @property
    def title(self) -> str:
        return f"{self.method.capitalize()} lens"

    def matrix(self, layer: int) -> np.ndarray:
        """`[width, width]`: the last layer's residual by this layer's."""
        if self.ids is not None:
            raise MechkitError(
                "This lens was fitted for some tokens alone. Use .direction(token, layer), or fit "
                "it without tokens."
            )
        if self.depth and layer in (-1, self.depth - 1):
            return np.eye(self.matrices.shape[-1], dtype=np.float32)
        return self.matrices[self._index(layer)].astype(np.float32)

    def carried(self, vectors: np.ndarray, layer: int, *, bias: bool = True) -> np.ndarray:
        """Where it takes a layer's vectors `[..., width]`. A difference of two has no `bias`."""
        if layer not in self.layers:  # the last, which `check` has vouched for
            return vectors
        moved = vectors @ self.matrix(layer).T
        return (
            moved + self.biases[self._index(layer)] if bias and self.biases is not None else moved
        )

    def direction(self, token: str | int, layer: int, *, model: Any = None) -> Direction:
        """The direction of a layer's residual that this lens reads as the token, for `mk.steer`.

        It is a quarter as long as the residual. A lens that was opened from a file needs `model`.
        """
        return token_direction(model or self._model, self, token, layer)

    def check(self, model: "HookedModel") -> None:
        """Refuse a model that it was not made for."""
        described = model.describe()
        if self.model:
            fits = not {"weights", "processing"} & set(differences(self.model, described))
        elif self.names:
            fits = _short(model.name) in map(_short, self.names) and not described["processing"]
        else:
            raise MechkitError(
                "This lens's file does not say which model it is for. Say so: load_lens(..., "
                "model=)."
            )
        deep_enough = max(self.layers) < model.n_layers - 1 and self.depth in (None, model.n_layers)
        if not (fits and deep_enough and self.matrices.shape[-1] == model.width):
            raise MechkitError(
                f"This lens is for {self._whose}, and {model.name} has other weights, an adapter "
                "or processed weights. Fit one for it or, if it is that model under another name, "
                "give load_lens model= and force=True."
            )

    def _index(self, layer: int) -> int:
        if (number := layer + (self.depth or 0) * (layer < 0)) not in self.layers:
            raise MechkitError(
                f"This lens has no layer {layer}. It has {', '.join(map(str, self.layers))}."
            )
        return self.layers.index(number)

    @property
    def _whose(self) -> str:
        return self.names[0] if self.names and not self.model else model_name(self.model)

    def _summary(self) -> str:
        return f"{self._caption()}\n{text_table(self.table, rows=len(self.table))}"

    def chart(self) -> Chart:
        halves = [name for name in ("agreement", "beyond_logit_lens") if name in self.table]
        panel = by_layer(
            self.table, "cosine between halves" if halves else "norm", halves or ["norm"]
        )
        return Chart([panel], self.title, self._caption())

    def _caption(self) -> str:
        texts = f", from {counted(count, 'text')}" if (count := self.manifest.get("texts")) else ""
        some = f", for {counted(len(self.ids), 'token')}" if self.ids else ""
        advice = (
            " Where the corpus's halves disagree, fit it on more."
            if "agreement" in self.table
            else ""
        )
        return f"{self.title} of {self._whose}{texts}{some}.{advice}"


def token_direction(
    model: Any, fitted: FittedLens | None, token: str | int, layer: int
) -> Direction:
    """What a lens, or with None the logit lens, reads as `token` in a layer's `resid_post`."""
    from mechkit.hooks import linear, load
    from mechkit.hooks.request import Activation, Request

    if model is None:
        raise MechkitError("A saved lens has no model. Give it: .direction(token, layer, model=).")
    model = load(model)
    ((site, layer),), number = model.cells("resid_post", [layer]), token_id(model.tokenizer, token)
    with model.weights() as architecture:
        vector = linear.readouts(architecture, [number])[0].numpy()
    if fitted:
        fitted.check(model)
    if fitted and layer < model.n_layers - 1:
        if fitted.ids is None:
            vector = vector @ fitted.matrix(layer)
        elif number in fitted.ids:
            vector = fitted.matrices[fitted._index(layer), fitted.ids.index(number)]
        else:
            raise MechkitError(f"This lens was not fitted for {token!r}. Add it to tokens.")
    tokens = Prompter(model.tokenizer).encode(neutral_sentences()[0]).tokens
    read = Activation(site, (layer,), tuple(range(1, len(tokens))))
    ((residuals,),) = model.run([Request(tokens, reads=(read,))])
    length = SHARE_OF_NORM * float(residuals.norm(dim=-1).median())
    method = f"{fitted.title.lower() if fitted else 'logit lens'} of {token!r}"
    scaled = vector * length / (np.linalg.norm(vector) or 1)
    return Direction.of(scaled, layer=layer, model=model.describe(), method=method)


def _short(name: str) -> str:
    """A hub's name without its owner, since gpt2 and openai-community/gpt2 are one model."""
    return name.rstrip("/").rpartition("/")[2].casefold()
