"""A caller's own inputs, which travel and are stored as `numpy.savez` writes them.

They lie in the database while their job runs: any worker may take any task, and SQL is all that they share.
"""

import io
import zipfile
from collections.abc import Mapping
from typing import IO

import numpy as np

from tunery_core import limits
from tunery_core.errors import BadInput, TooLarge
from tunery_core.tensors import Array

# What the header of each array in a file may take.
_HEADER_BYTES = 1024
# NumPy saves these as bytes of no type, and float8_e5m2 under a name that it can't read back.
_UNTYPED = {np.dtype("V2"): "bfloat16", np.dtype("V1"): "float8_e4m3fn"}
_E5M2, _FIRST_FIELD_BYTES = b"'descr': '<f1'", 32


def check_size(size: int) -> None:
    if size > limits.INPUT_BYTES:
        raise TooLarge(f"the inputs take {size / 2**20:.1f} MiB; the limit is {limits.INPUT_BYTES >> 20} MiB")


def arrays_in(file: IO[bytes]) -> dict[str, Array]:
    try:
        with zipfile.ZipFile(file) as archive:
            check_size(sum(max(0, member.file_size - _HEADER_BYTES) for member in archive.infolist()))
            arrays = {name.removesuffix(".npy"): _array(archive.read(name)) for name in archive.namelist()}
    except TooLarge:
        raise
    except Exception as error:
        raise BadInput(f"the inputs are not a file of arrays from `numpy.savez`: {error}") from None
    check_size(sum(array.nbytes for array in arrays.values()))
    return arrays


def _array(saved: bytes) -> Array:
    is_e5m2 = _E5M2 in saved[:_FIRST_FIELD_BYTES]
    readable = saved.replace(_E5M2, b"'descr': '|V1'", 1) if is_e5m2 else saved
    array: Array = np.lib.format.read_array(io.BytesIO(readable), allow_pickle=False)
    return array.view("float8_e5m2" if is_e5m2 else _UNTYPED.get(array.dtype, array.dtype))


def as_file(arrays: Mapping[str, Array]) -> bytes:
    check_size(sum(array.nbytes for array in arrays.values()))
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            if array.dtype.hasobject:
                raise BadInput(f"the input {name} is neither an array of numbers nor a number")
            with archive.open(f"{name}.npy", "w") as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
    return file.getvalue()
