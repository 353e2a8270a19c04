"""The Python that loads a kernel's libraries. Whatever a server said goes in by `repr`."""

import ast
import inspect
from collections.abc import Sequence

from tvm import ir, tirx

from tunery_backends import calling
from tunery_backends.guard.arguments import size_places
from tunery_backends.registry import backend_of
from tunery_backends.verified import Verified
from tunery_core.coverage import sample_of
from tunery_core.ir import dtype_of, substitute
from tunery_core.nodes import Var
from tunery_core.wire import Json, Result

_LOAD = """

def load(name):
    path = Path(__file__).with_name(name).resolve()
    if bytes(path) + b" (deleted)" not in Path("/proc/self/maps").read_bytes():
        return load_module(str(path))
    # It was saved again since this process loaded it, and by its own name we would get the old code.
    with TemporaryDirectory() as folder:
        return load_module(copy(path, folder))

"""
_IMPORTS = "from pathlib import Path\nfrom shutil import copy\nfrom tempfile import TemporaryDirectory\n"
_CALL = """
def _checked(library):
    return checked(load(library)["main"], {names!r}, {written!r}, threaded={threaded!r})

"""
_ONE = """
kernel = _checked({library!r})
"""
_SEVERAL = """
_LIBRARIES = {libraries!r}
_KERNELS = {{tuned: _checked(library) for tuned, library in _LIBRARIES.items()}}
kernel = nearest(_KERNELS, {places!r})
"""


def loader_text(results: Sequence[Result], functions: Sequence[Verified], libraries: Sequence[str]) -> str:
    first, threaded = functions[0], any(function.threaded for function in functions)
    # One size's kernel may call an instruction that another's doesn't.
    widest = max((result.target for result in results), key=lambda target: len(target.get("mattr", ())))
    text = f"{_header(results, first)}\n{loading(results[0].device, widest)}"
    text += _CALL.format(names=first.names, written=first.guard.written, threaded=threaded)
    if len(results) == 1:
        return text + _ONE.format(library=libraries[0])
    return text + _SEVERAL.format(
        libraries={tuple(r.shape.values()): library for r, library in zip(results, libraries, strict=True)},
        places=list(size_places(first.guard.params).values()),
    )


def _header(results: Sequence[Result], verified: Verified) -> str:
    result, params, given = results[0], verified.guard.params, dict(enumerate(verified.names))
    names = {
        symbol: tirx.Var(name, dtype_of(symbol))
        for symbol, name in zip(size_places(params), result.shape, strict=True)
    }

    def described(position: int, param: Var) -> str:
        if not tirx.is_buffer_var(param):
            return f"{dtype_of(param)}, a number"
        extents = (substitute(extent, names) for extent in param.shape)
        shape = ", ".join(e.name if isinstance(e, ir.Var) else str(e).split("\n")[-1] for e in extents)
        return f"{dtype_of(param)}[{shape}]" + ", an output" * (position in verified.guard.written)

    checked = f"EMULATED: verified in an emulator only{sample_of(results)}, and never run or timed on"
    lines = [
        f"{checked if result.verified_on == 'emulator' else 'Verified on'} {result.device}.",
        f"Needs the runtime of TVM {result.tvm_version}. `kernel` takes, and writes in place:",
        *(f"  {given.get(p, f'p{p}')}: {described(p, param)}" for p, param in enumerate(params)),
    ]
    return "".join(f"# {ascii(line)[1:-1]}\n" for line in lines)


def loading(device: str, target: Json) -> str:
    """Defines all that `calling` has, checks the machine, and defines `load`."""
    source = inspect.getsource(calling)
    after_docstring = "".join(source.splitlines(keepends=True)[ast.parse(source).body[1].lineno - 1 :])
    check = backend_of(target).shipping.machine_check(
        target, f"this kernel was tuned for {device}, and needs"
    )
    return f"{after_docstring}\n\n{_IMPORTS}{check}{_LOAD}"
