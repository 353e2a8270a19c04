"""What tuning returns. TVM is imported only when a result is built or scheduled."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

from pydantic import Field

from tunery.folder import replacing
from tunery_backends.shipping.manifest import loader_of, plain_name
from tunery_core import wire
from tunery_core.interrupts import interrupts

if TYPE_CHECKING:
    from tunery.packed import PackedKernel


class Result(wire.Result):
    """A winning schedule. It has each field of the REST API's `Result`."""

    # What the caller's script calls the parameters, for a kernel's errors.
    parameters: list[str] = Field(default=[], repr=False, exclude=True)

    @classmethod
    def of(cls, found: wire.Result, parameters: Iterable[str] = ()) -> "Result":
        return cls.model_validate(dict(found) | {"parameters": list(parameters)})

    @overload
    def build(self, *, packed: Literal[True]) -> "PackedKernel": ...

    @overload
    def build(self, *, packed: bool = False) -> Callable[..., None]: ...

    def build(self, *, packed: bool = False) -> Callable[..., None]:
        """Compiles the very module that was verified.

        Call it with NumPy, torch or TVM arrays in the function's parameter order, and numbers for scalars; it
        writes in place. It takes the original layouts; with `packed`, what its `pack(position, array)` makes
        of them. An emulated result runs in the emulator, and a plan is refused.

        If neither `TVM_NUM_THREADS` nor `OMP_NUM_THREADS` is set, it sets the first to the number of
        physical cores.
        """
        from tunery.kernel import build
        from tunery.packed import PackedKernel

        return PackedKernel(self) if packed else build(self)

    def save(self, folder: str | os.PathLike[str], name: str = "kernel") -> Path:
        """Writes the script, the source and a library. Returns the path of a loader that needs no Tunery.

        `name` is cut down to ASCII letters, digits and `_`. A save is all or nothing: after a kill the loader
        runs the old kernel or the new one, perhaps from a hidden folder `.tunery-...`, which the next save
        clears.
        """
        return ResultSet([self]).save(folder, name)

    def schedule(self) -> Any:
        """The scheduled module, as a `tvm.s_tir.Schedule`."""
        from tvm.s_tir import Schedule

        from tunery_core.script.parse import scheduled_function

        return Schedule(scheduled_function(self))


class ResultSet(tuple[Result, ...]):
    """One function's results at several shapes."""

    def __new__(cls, results: Iterable[Result]) -> "ResultSet":
        return super().__new__(cls, results)

    def build(self) -> Callable[..., None]:
        """One kernel for every size, which runs the result tuned for the nearest."""
        from tunery.kernel import build_set

        return build_set(self)

    def save(self, folder: str | os.PathLike[str], name: str = "kernel") -> Path:
        """As `Result.save`, with a library for each size and a loader that picks the nearest."""
        # TVM's imports pass over some errors.
        with interrupts():
            from tunery_backends.shipping.files import check_results, write_files

        check_results(self)
        name = plain_name(name)
        with replacing(Path(folder), name) as staging:
            write_files(self, self[0].parameters, staging, name)
        return loader_of(Path(folder), name)
