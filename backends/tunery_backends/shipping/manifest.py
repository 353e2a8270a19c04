"""What a kernel's files are called, and the file that lists them. It imports no TVM."""

import re
from collections.abc import Sequence
from pathlib import Path

from tunery_core.wire import Frozen, Json, Result

_LONG = {"script", "definition", "source", "trace", "packing"}


class Manifest(Frozen):
    """`NAME.json`. `files` are all that belong to the kernel, and all that saving it again may replace."""

    files: list[str]
    results: list[Json]


def plain_name(text: str) -> str:
    """Fit for a file on any system, and for `import`."""
    return re.sub(r"\W+", "_", text, flags=re.ASCII).strip("_")[:80].rstrip("_") or "kernel"


def loader_of(folder: Path, name: str) -> Path:
    return folder / f"load_{name}.py"


def write_manifest(results: Sequence[Result], folder: Path, name: str) -> None:
    """`folder` holds the kernel's other files, and nothing else."""
    path = folder / f"{name}.json"
    files = sorted(file.name for file in [path, *folder.iterdir()])
    listed = Manifest(files=files, results=[result.model_dump(exclude=_LONG) for result in results])
    path.write_text(listed.model_dump_json(indent=2) + "\n", "utf-8")
