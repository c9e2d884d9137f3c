"""The number formats of a cache. numpy has no bfloat16, so its bits travel as uint16."""

import h5py
import numpy as np
from numpy.typing import NDArray

SPARSE = "sparse"  # float32, of which only what is not zero is kept
STORED: dict[str, np.dtype] = {
    "float32": np.dtype("<f4"),
    "float16": np.dtype("<f2"),
    "bfloat16": np.dtype("<u2"),
    SPARSE: np.dtype("<f4"),
}


def pack(values: NDArray[np.float32], dtype: str) -> NDArray:
    """Narrow `values`. Whether that lost anything is for the caller to check, with `unpack`."""
    if dtype == "bfloat16":
        return (values.view(np.uint32) >> 16).astype(STORED[dtype])
    with np.errstate(over="ignore"):
        return values.astype(STORED[dtype], copy=False)


def unpack(stored: NDArray) -> NDArray[np.float32]:
    if stored.dtype == STORED["bfloat16"]:
        return np.left_shift(stored, 16, dtype=np.uint32).view(np.float32)
    return stored.astype(np.float32, copy=False)


def hdf5_type(dtype: str) -> h5py.h5t.TypeID:
    """HDF5 can describe any float, so plain h5py reads a bfloat16 dataset as numbers."""
    if dtype != "bfloat16":
        return h5py.h5t.py_create(STORED[dtype])
    upper_half = h5py.h5t.IEEE_F32LE.copy()
    upper_half.set_fields(15, 7, 8, 0, 7)  # the sign, 8 bits of exponent and 7 of mantissa
    upper_half.set_precision(16)
    upper_half.set_size(2)
    return upper_half
