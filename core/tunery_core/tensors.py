"""NumPy arrays, and TVM tensors of them with no copy. With this imported, NumPy knows ml_dtypes' names."""

import functools
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Argument = Array | int | float
# NumPy's DLPack knows none of these.
_FOREIGN = tuple(map(np.dtype, (ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2)))


def as_tensor(array: Array) -> Any:
    if array.dtype in _FOREIGN:
        return as_tensor(array.view(f"u{array.itemsize}"))._create_view(array.shape, array.dtype.name)
    # Left to ask for itself, TVM asks for a version of DLPack that can't carry a read-only array.
    return _ffi().from_dlpack(array.__dlpack__(max_version=(1, 0)))


@functools.cache
def _ffi() -> Any:
    # Imported here, since running and checking a GPU kernel needs no TVM.
    import tvm.runtime  # noqa: F401
    import tvm_ffi

    return tvm_ffi
