"""Builds a Relax module and runs it in this process, on NumPy arrays."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import tvm
from tvm import relax

from tunery_backends.registry import HOST, backend_of
from tunery_core.tensors import Array
from tunery_models.gpu_kernels import without_gpu_kernels
from tunery_models.graph import Module
from tunery_models.interchange import with_sums_side_by_side

Outcome = TypeVar("Outcome")
# Takes the name of a function that has just run, and its operands.
Observer = Callable[[str, Sequence[Any]], None]


@dataclass(frozen=True)
class Effect:
    """An argument that stands for an `nn.Module`'s state, such as a cache. Each run gets it afresh."""

    MAKER = "_initialize_effect"
    number: int


class Executable:
    def __init__(self, mod: Module, target: Any, device: Any) -> None:
        self._device = device
        self._built = in_a_thread(lambda: tvm.compile(mod, target))

    def run(self, entry: str, arguments: Sequence[Any], after_each: Observer | None = None) -> list[Array]:
        def instrument(_: Any, name: str, before: bool, result: Any, *operands: Any) -> int:
            if not before and name == "vm.builtin.alloc_tensor":
                # A kernel may leave some of its output unwritten, and two runs must still agree.
                result.copyfrom(np.zeros(result.shape, str(result.dtype)))
            elif not before and after_each:
                after_each(name, operands)
            return relax.VMInstrumentReturnKind.NO_OP

        def call() -> list[Array]:
            machine = relax.VirtualMachine(self._built, self._device, memory_cfg="naive")
            operands = [self._argument(machine, value) for value in arguments]
            machine.set_instrument(instrument)
            return list(_arrays(machine[entry](*operands)))

        return in_a_thread(call)

    def _argument(self, machine: Any, value: Any) -> Any:
        if isinstance(value, Effect):
            return machine[Effect.MAKER]()[value.number]
        if type(value) is list:
            return [self._argument(machine, field) for field in value]
        return tvm.runtime.tensor(value, self._device) if isinstance(value, np.ndarray) else value


def local_target() -> Any:
    place = HOST.models.where_to_run(tvm.target.Target(HOST.target_kind))
    assert place is not None
    return place[0]


def on_this_cpu(mod: Module) -> Executable:
    """Whatever the module is meant for."""
    target, mod = local_target(), with_sums_side_by_side(without_gpu_kernels(mod))
    return Executable(HOST.models.marked(mod, dict(target.export())), target, tvm.cpu())


def as_tuned(tuned: Module) -> Executable | None:
    """Built for its own target. None for a GPU that isn't here, or for instructions that this CPU lacks."""
    target = tuned.attrs["target"]
    place = backend_of(dict(target.export())).models.where_to_run(target, tuned.functions.values())
    return None if place is None else Executable(tuned, *place)


def in_a_thread(work: Callable[[], Outcome]) -> Outcome:
    """TVM keeps a current target, a pass context and a pool of workers for each thread.

    A pool left in the caller's thread would pin it to one core, and hang the processes that it forks.
    """
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


def _arrays(value: Any) -> Iterator[Array]:
    if isinstance(value, tvm.runtime.Tensor):
        yield value.numpy()
    elif isinstance(value, tuple):
        yield np.array(value, np.int64)
    elif isinstance(value, int | float):
        yield np.asarray(value)
    elif isinstance(value, Sequence) and not isinstance(value, str):
        for field in value:
            yield from _arrays(field)
