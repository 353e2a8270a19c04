"""The text of whatever a caller hands in as a function, and the sizes that each function in it takes."""

import os
from pathlib import Path
from typing import Any

from tunery_core.errors import BadInput
from tunery_core.script.functions import FILE_BYTES, check_file_size
from tunery_core.script.source import text_of

ONNX_ADVICE = (
    "this is an ONNX model; run `tunery tune` on its file, which compares it with ONNX Runtime. "
    "`tune_module` takes what `tvm.relax.frontend.onnx.from_onnx` makes of it, but can't check that import"
)


def is_onnx(given: object) -> bool:
    """A loaded model, or its file's name."""
    if isinstance(given, str | os.PathLike):
        return "\n" not in str(given) and str(given).lower().endswith(".onnx")
    return type(given).__name__ == "ModelProto"


def script_of(func: Any) -> str:
    if is_onnx(func):
        raise BadInput(ONNX_ADVICE)
    if isinstance(func, os.PathLike):
        return read_file(Path(func))
    if isinstance(func, str):
        if "\n" not in func and func.endswith((".py", ".md")):
            raise BadInput(f"a string is taken as the script itself; for a file, pass Path({func!r})")
        return func
    if callable(getattr(func, "script", None)):
        return str(func.script())
    raise BadInput(f"expected a PrimFunc, an IRModule, script text or a Path, not {type(func).__name__}")


def read_file(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(FILE_BYTES + 1)
    except OSError as error:
        raise BadInput(f"can't read {path}: {error.strerror}") from None
    check_file_size(len(data))
    return text_of(data)
