"""Programs and libraries on disk. The folder is a cache: it may be deleted at any time."""

import contextlib
import functools
import hashlib
import os
import pickle
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

import tunery
import tunery_backends
import tunery_core
import tunery_models
import tunery_rules
from tunery_core.private import shut_others_out
from tunery_core.settings import load_settings
from tunery_core.versions import tvm_version


def path_for(*key: object, suffix: str) -> Path:
    """`key` is told by its `repr`. Another version of the code has other files."""
    digest = hashlib.sha256(repr((_code(), key)).encode()).hexdigest()
    return _folder(load_settings().home) / f"{digest[:40]}{suffix}"


@contextlib.contextmanager
def writing(path: Path) -> Iterator[Path]:
    """Other processes see the file whole, or not at all."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        yield (draft := Path(folder, path.name))
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(path)


def recalled(path: Path) -> Any:
    try:
        return pickle.loads(path.read_bytes())
    except (OSError, EOFError, pickle.UnpicklingError):
        return None


def keep(path: Path, value: object) -> None:
    with contextlib.suppress(OSError, pickle.PicklingError), writing(path) as draft:
        draft.write_bytes(pickle.dumps(value))


def remembered(path: Path, make: Callable[[], Any]) -> Any:
    if (value := recalled(path)) is None:
        keep(path, value := make())
    return value


@functools.cache
def _folder(home: Path) -> Path:
    """Its files are code, so it must be this user's alone. In a home that others share, each has one."""
    folder = home.expanduser().resolve() / f"pytorch-{os.getuid()}"
    with contextlib.suppress(OSError):
        folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        folder.mkdir(0o700, exist_ok=True)
        shut_others_out(folder)
        if folder.stat().st_uid == os.getuid() and os.access(folder, os.W_OK):
            return folder
    return Path(_for_this_process().name)


@functools.cache
def _for_this_process() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="tunery-")


@functools.cache
def _code() -> str:
    digest = hashlib.sha256(f"{torch.__version__} {tvm_version()}".encode())
    for package in (tunery, tunery_backends, tunery_core, tunery_models, tunery_rules):
        for file in sorted(Path(str(package.__file__)).parent.rglob("*.py")):
            digest.update(file.read_bytes())
    return digest.hexdigest()
