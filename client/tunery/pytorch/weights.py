"""What is worked out from weights is kept until they change, however they are written.

A tensor's version misses writes through `.data`. But PyTorch ends a storage's copy-on-write state whenever it
hands out a pointer to write through. So a storage that is still in that state is unchanged, and any other is
told by a fingerprint of its bytes.
"""

import contextlib
import ctypes
import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import xxhash

_is_untouched, _address = torch._C._is_cow_tensor, torch.Tensor.const_data_ptr
# An attribute of a storage: when it was last put into that state.
_STAMP = "_tunery_stamp"
_TURN = threading.RLock()


class _Clock:
    now = 0


def can_watch(tensor: Any) -> bool:
    """Not memory that NumPy, a file or another process has too, nor a GPU's, which a CUDA graph may write."""
    if tensor.device.type != "cpu" or not tensor.untyped_storage().resizable():
        return False
    was_untouched, can = _is_untouched(tensor), _stamped(tensor) is not None
    if not was_untouched:
        # This takes the mark off again.
        tensor.data_ptr()
    return can


def _stamped(tensor: Any) -> int | None:
    storage = tensor.untyped_storage()
    with _TURN:
        if _is_untouched(tensor) and hasattr(storage, _STAMP):
            return int(getattr(storage, _STAMP))
        # A storage that NumPy has seen can't be resized, and can be written at any time.
        if storage.resizable():
            with contextlib.suppress(RuntimeError):
                # The clone goes at once, so a write will copy nothing.
                torch._lazy_clone(tensor.detach())
                _Clock.now += 1
                setattr(storage, _STAMP, _Clock.now)
                return _Clock.now
    return None


def addresses_of(tensor: Any) -> range:
    """From its first byte to its last."""
    span = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return range(start := _address(tensor), start + (span * tensor.itemsize if tensor.numel() else 0))


def _fingerprint(tensor: Any) -> int:
    own = addresses_of(tensor)
    return xxhash.xxh3_128_intdigest((ctypes.c_char * len(own)).from_address(own.start))


@dataclass(frozen=True)
class Derived:
    # The positions of the weights that it follows from.
    sources: Collection[int]
    # Takes the weights.
    make: Callable[[Sequence[Any]], Any]


@dataclass(frozen=True)
class _State:
    addresses: list[int]
    stamps: list[int | None]
    fingerprints: list[int]
    values: list[Any]
    # Until the clock moves, no storage has been put into the copy-on-write state anew.
    time: int


class Folded:
    """Call it with the weights, to get the derived values. One graph may serve several layers' weights."""

    def __init__(self, derived: Sequence[Derived]) -> None:
        self._derived = derived
        # By the address of the first weight.
        self._states: dict[int, _State] = {}

    def __call__(self, *weights: Any) -> list[Any]:
        addresses = list(map(_address, weights))
        state = self._states.get(addresses[0] if addresses else 0)
        if (
            state
            and state.time == _Clock.now
            and state.addresses == addresses
            and all(map(_is_untouched, weights))
        ):
            return state.values
        with _TURN:
            return self._renewed(weights, addresses, state)

    def forget(self) -> None:
        self._states.clear()

    def _renewed(self, weights: Sequence[Any], addresses: list[int], old: _State | None) -> list[Any]:
        fingerprints, changed = [], set()
        for at, weight in enumerate(weights):
            stamp = getattr(weight.untyped_storage(), _STAMP, None) if _is_untouched(weight) else None
            is_known = old and stamp and (old.stamps[at], old.addresses[at]) == (stamp, addresses[at])
            fingerprints.append(old.fingerprints[at] if old and is_known else _fingerprint(weight))
            if not old or old.fingerprints[at] != fingerprints[at]:
                changed.add(at)
        values = [
            old.values[at] if old and changed.isdisjoint(own.sources) else own.make(weights)
            for at, own in enumerate(self._derived)
        ]
        stamps, key = list(map(_stamped, weights)), addresses[0] if addresses else 0
        if weights and key not in self._states:
            weakref.finalize(weights[0].untyped_storage(), _drop, weakref.ref(self), key)
        self._states[key] = _State(addresses, stamps, fingerprints, values, _Clock.now)
        return values


def _drop(folded: "weakref.ref[Folded]", key: int) -> None:
    if own := folded():
        own._states.pop(key, None)
