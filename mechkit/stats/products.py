"""The matrix products of resampling, which must not slow the model's next pass.

After a product on several threads, numpy's OpenBLAS keeps them spinning for about a tenth of a
second, on the cores that torch needs. These products are too small to gain from them.
"""

from functools import cache
from threading import Lock

import numpy as np
from threadpoolctl import ThreadpoolController

_ONE_AT_A_TIME = Lock()  # the limit is the whole process's, and each call restores what it found


def weighted_sums(weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    """`[draw, ...]`, from `weights[draw, group]` and `values[group, ...]`."""
    with _ONE_AT_A_TIME, _openblas().limit(limits=1):
        return np.tensordot(weights.astype(float), values, axes=1)


@cache
def _openblas() -> ThreadpoolController:
    return ThreadpoolController().select(internal_api="openblas")
