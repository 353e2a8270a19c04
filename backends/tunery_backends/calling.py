"""What a call from Python needs beyond a kernel's native checks.

A saved loader holds this text too, so it imports nothing of Tunery's, and of TVM only the runtime.
"""

import ctypes
import functools
import math
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tvm_ffi

Call = Callable[..., Any]
# Makes the exception to raise, from Python's own kind for it and the message.
Refusal = Callable[[type[Exception], str], Exception]

_KINDS = (TypeError, ValueError, IndexError, ZeroDivisionError, OverflowError)
# TVM's idle threads spin for longer than this before they sleep.
_SPIN_SECONDS = 0.02


def checked(
    run: Call,
    names: Sequence[str],
    written: Sequence[int],
    threaded: bool,
    refusal: Refusal = lambda kind, message: kind(message),
) -> Call:
    """`run` has the native checks, and `written` are the positions of its outputs."""
    callers, thread = threads_with_a_pool() if threaded else None, threading.get_ident
    # Whether each is one of torch's. A small kernel runs for less time than a few `isinstance` take.
    is_torch: dict[type, bool] = {}
    torch: Any = None
    note_writes: Any = None
    last_written = max(written)

    def refused(kind: type[Exception], message: str) -> Exception:
        known = {str(position): f" ({name})" for position, name in enumerate(names)}
        return refusal(
            kind, re.sub(r"argument (\d+)", lambda found: found[0] + known.get(found[1], ""), message)
        )

    def learn(kind: type) -> None:
        nonlocal torch, note_writes
        torch = sys.modules.get("torch")
        if found := torch is not None and issubclass(kind, torch.Tensor):
            note_writes = torch.autograd.graph.increment_version
        is_torch[kind] = found

    def why_unfit(arguments: Sequence[Any], tensor: Any) -> Exception:
        name = f"argument {[argument is tensor for argument in arguments].index(True)}"
        if tensor.is_neg():
            # DLPack would hand over its memory, and drop its sign.
            return refused(ValueError, f"{name} is a negated view; pass its `resolve_neg()`")
        advice = "pass its `detach()`, or call under `torch.no_grad()`"
        return refused(ValueError, f"{name} needs a gradient, and a kernel has none; {advice}")

    def passable(position: int, argument: Any) -> Any:
        if isinstance(argument, np.ndarray) and position in written and not argument.flags.writeable:
            raise refused(ValueError, f"argument {position} is an output, but is read-only")
        try:
            return as_argument(argument)
        except (BufferError, RuntimeError, *_KINDS) as error:
            cause = str(error).partition("\n")[0]
            raise refused(TypeError, f"argument {position} can't be passed to a kernel: {cause}") from None

    def kernel(*arguments: Any) -> None:
        try:
            for argument in arguments:
                if is_torch[type(argument)] and (
                    argument.is_neg() or (argument.requires_grad and torch.is_grad_enabled())
                ):
                    raise why_unfit(arguments, argument)
        except KeyError:
            learn(type(argument))
            return kernel(*arguments)
        # With too few arguments, the native checks refuse the call.
        if note_writes is not None and len(arguments) > last_written:
            for position in written:
                if is_torch[type(arguments[position])]:
                    note_writes((arguments[position],))
        if callers is not None:
            callers.add(thread())
        try:
            run(*arguments)
        except Exception as error:
            values = [passable(position, argument) for position, argument in enumerate(arguments)]
            pairs = list(zip(values, arguments, strict=True))
            # TVM can't take these as they are, so nothing has run yet.
            if any(value is not given and _needs_help(given) for value, given in pairs):
                return kernel(*(value if _needs_help(given) else given for value, given in pairs))
            if cause := re.search(
                r"(argument \d+ |the (kernel takes|function gives) |an intermediate ).*", str(error)
            ):
                raise refused(
                    next((k for k in _KINDS if isinstance(error, k)), IndexError), cause[0]
                ) from None
            raise

    return kernel


def as_argument(given: Any) -> Any:
    """An array as a TVM tensor of the same memory, and a number as Python's own."""
    if isinstance(given, np.ndarray):
        if _is_foreign(given):
            from tvm.runtime import Tensor

            bits = as_argument(given.view(f"u{given.itemsize}"))
            return Tensor._create_view(bits, given.shape, given.dtype.name)
        # Left to ask for itself, TVM asks for a version of DLPack that can't carry a read-only array.
        return tvm_ffi.from_dlpack(given.__dlpack__(max_version=(1, 0)))
    if hasattr(given, "__dlpack__"):
        return tvm_ffi.from_dlpack(given.detach() if getattr(given, "requires_grad", False) else given)
    number = given.item() if isinstance(given, np.generic) else given
    if isinstance(number, int) and not -(2**63) <= number < 2**63:
        raise OverflowError(f"{number} needs more than 64 bits with its sign")
    return number


def _is_foreign(array: Any) -> bool:
    """NumPy's DLPack knows none of these."""
    return array.dtype.name in ("bfloat16", "float8_e4m3fn", "float8_e5m2")


def _needs_help(given: Any) -> bool:
    if isinstance(given, np.ndarray):
        return not given.flags.writeable or _is_foreign(given)
    return isinstance(given, np.generic) and not isinstance(given, np.number)


def remoteness(
    tuned: Sequence[Any], sizes: Sequence[Any], most: Call = max, least: Call = min, real: Call = float
) -> Any:
    """The product of the sizes' ratios, each 1 or more. A PrimFunc works it out with TVM's calls."""
    pairs = ((most(a, 1), most(b, 1)) for a, b in zip(tuned, sizes, strict=True))
    return math.prod(real(most(a, b)) / real(least(a, b)) for a, b in pairs)


def nearest(kernels: Mapping[tuple[int, ...], Call], places: Sequence[tuple[int, int | None]]) -> Call:
    """Runs the kernel tuned for the nearest sizes, by ratio. `places` are where a call shows them."""

    @functools.lru_cache(256)
    def chosen(*sizes: int) -> tuple[int, ...]:
        return min(kernels, key=lambda tuned: remoteness(tuned, sizes))

    def kernel(*arguments: Any) -> None:
        try:
            tuned = chosen(
                *[arguments[p] if axis is None else arguments[p].shape[axis] for p, axis in places]
            )
        except (AttributeError, *_KINDS):
            # Any of them will say what is wrong with the arguments.
            tuned = next(iter(kernels))
        kernels[tuned](*arguments)

    return kernel


def threads_with_a_pool() -> set[int]:
    """Whoever runs a parallel kernel adds its thread, and may then fork.

    TVM gives each calling thread a pool of workers. A forked child has the pool and none of them, and would
    wait for them for ever. It can take a new pool only if they were not asleep, so they are replaced first.
    """
    from tvm import runtime

    if hasattr(runtime, "_threads_with_a_pool"):
        return runtime._threads_with_a_pool
    callers: set[int] = set()
    renewed_at: dict[int, float] = {}
    library = ctypes.CDLL(None)

    def renew_pool() -> None:
        if threading.get_ident() in callers:
            renewed_at[threading.get_ident()] = time.monotonic()
            library._ZN3tvm7runtime9threading15ResetThreadPoolEv()

    def before() -> None:
        if renewed_at.get(threading.get_ident()) != math.inf:
            renew_pool()

    def in_child() -> None:
        thread, spins = threading.get_ident(), "TVM_THREAD_POOL_SPIN_COUNT" not in os.environ
        if thread in callers and spins and 0 <= time.monotonic() - renewed_at[thread] < _SPIN_SECONDS:
            renew_pool()
        elif thread in callers:
            # With one thread, TVM leaves the pool alone.
            library._ZN3tvm7runtime9threading17SetMaxConcurrencyEi(1)
            renewed_at[thread] = math.inf

    os.register_at_fork(before=before, after_in_child=in_child)
    # One for the process, however many loaders hold this text.
    vars(runtime)["_threads_with_a_pool"] = callers
    return callers
