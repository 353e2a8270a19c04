"""A tensor map in the driver's own encoding, which a kernel takes by value.

A script makes its maps by TVM's own host call, and the launcher encodes the same from a `TensorMap` operand.
So one script serves stock TVM, the launcher and the emulator.
"""

import ctypes
import functools
from ctypes import c_int, c_uint32, c_uint64, c_void_p
from typing import Any

from tunery_core.cuda.driver import LIBRARY, DeviceError, api, check
from tunery_core.cuda.program import L2_PROMOTION_BYTES, SWIZZLE_BYTES, TENSOR_MAP_BYTES, TensorMap

_ENCODE = "cuTensorMapEncodeTiled"
# The release of CUDA whose signature of it is used here.
_RELEASE = 12000
_NO_INTERLEAVE = _FILL_WITH_ZEROS = 0


class EncodedMap:
    """The encoding stays at `address`. It holds the buffer's own, so it is made again when that moves."""

    def __init__(self, described: TensorMap) -> None:
        self.buffer = described.buffer
        self._storage = ctypes.create_string_buffer(2 * TENSOR_MAP_BYTES)
        self.address = ctypes.addressof(self._storage) + -ctypes.addressof(self._storage) % TENSOR_MAP_BYTES
        self._pointer: int | None = None
        # From cuda-bindings 13.2 on, an enum has its members only as attributes.
        dtype = getattr(api().CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{described.dtype.upper()}")
        rank = len(described.extents)
        self._kind = int(dtype), rank
        self._layout = (
            (c_uint64 * rank)(*described.extents),
            (c_uint64 * rank)(*described.strides),
            (c_uint32 * rank)(*described.box),
            (c_uint32 * rank)(*[1] * rank),
            _NO_INTERLEAVE,
            SWIZZLE_BYTES.index(described.swizzle_bytes),
            L2_PROMOTION_BYTES.index(described.l2_promotion_bytes),
            _FILL_WITH_ZEROS,
        )

    def point_to(self, pointer: int) -> None:
        if pointer != self._pointer:
            # A refused call may leave half an encoding.
            self._pointer = None
            check(_ENCODE, _encoder()(self.address, *self._kind, pointer, *self._layout))
            self._pointer = pointer


@functools.cache
def _encoder() -> Any:
    """The driver needs its output at a multiple of 64 bytes, and the bindings put it at one of 16."""
    entry = c_void_p()
    status = ctypes.CDLL(LIBRARY).cuGetProcAddress_v2(
        _ENCODE.encode(), ctypes.byref(entry), _RELEASE, c_uint64(0), None
    )
    check("cuGetProcAddress", status)
    if entry.value is None:
        raise DeviceError(f"the NVIDIA driver has no {_ENCODE}")
    return ctypes.CFUNCTYPE(c_int, c_void_p, c_int, c_uint32, *[c_void_p] * 5, *[c_int] * 4)(entry.value)
