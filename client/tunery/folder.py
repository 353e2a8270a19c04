"""Puts all of a kernel's files or none into a folder, without harming any other."""

import contextlib
import fcntl
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from pydantic import ValidationError

from tunery_backends.shipping.manifest import Manifest, loader_of
from tunery_core.errors import BadInput, Error
from tunery_core.interrupts import interrupts

_STAGING = re.compile(r"\.tunery-\w{8}")
_FORWARDER = """\
# A save was cut off. Until it is run again, this loads its complete files from where it made them.
from pathlib import Path
from runpy import run_path

loader = Path(__file__).with_name({staging!r}) / {loader!r}
globals().update(run_path(str(loader), run_name=__name__), __file__=__file__)
"""


def check_folder(folder: Path) -> None:
    """Before tuning, so that nobody waits for files that can't be written."""
    if not any(map(shutil.which, ("g++", "gcc", "clang++", "clang", "c++", "cc"))):
        raise BadInput("writing a shared library needs a linker; install g++")
    with _staging(folder):
        pass


@contextlib.contextmanager
def replacing(folder: Path, name: str) -> Iterator[Path]:
    """Yields a folder to fill, with the manifest too. Its files then replace the old ones."""
    with interrupts() as interrupt, _staging(folder) as staging:
        yield staging
        manifest, old = f"{name}.json", _files_of(folder, name)
        new = {file.name for file in staging.iterdir()}
        if taken := sorted(file for file in new - old if os.path.lexists(folder / file)):
            raise BadInput(
                f"{folder / taken[0]} exists and is not this kernel's; move it, or use another folder"
            )
        moves = _prepared_moves(staging, name, Manifest(files=sorted(new | old), results=[]))
        interrupt.hold()
        for source, target in moves[:-1]:
            source.replace(folder / target)
            if target == loader_of(folder, name).name:
                # Python trusts a cached loader whose source has the same size, and the same time to a second.
                for cached in folder.glob(f"__pycache__/load_{name}.*.pyc"):
                    cached.unlink(missing_ok=True)
        for file in old - new:
            (folder / file).unlink()
        moves[-1][0].replace(folder / manifest)


def _prepared_moves(staging: Path, name: str, journal: Manifest) -> list[tuple[Path, str]]:
    """After any number of these renames, the loader runs either the old files alone or the new ones alone.

    First the manifest claims both sets, so that a later save may replace them. Then the loader is pointed
    to `staging`, while copies of its files take their places.
    """
    manifest, loader = f"{name}.json", loader_of(staging, name).name
    files = sorted(
        (file.name for file in staging.iterdir()), key=lambda file: (file == manifest, file == loader)
    )
    (copies := staging / "copies").mkdir()
    (copies / "journal").write_text(journal.model_dump_json(), "utf-8")
    (copies / "forwarder").write_text(_FORWARDER.format(staging=staging.name, loader=loader), "utf-8")
    moves = [(copies / "journal", manifest), (copies / "forwarder", loader)]
    moves += [(Path(shutil.copy(staging / file, copies)), file) for file in files]
    for source, _ in moves:
        with source.open("rb") as written:
            os.fsync(written.fileno())
    return moves


def _files_of(folder: Path, name: str) -> set[str]:
    try:
        listed = Manifest.model_validate_json((folder / f"{name}.json").read_bytes()).files
    except (OSError, ValidationError):
        return set()
    own = re.compile(rf"(lib|load_)?{name}\..+")
    return {
        file.name
        for file in folder.iterdir()
        if file.name in listed and own.fullmatch(file.name) and not file.is_dir()
    }


@contextlib.contextmanager
def _staging(folder: Path) -> Iterator[Path]:
    """Saves to one folder take turns, so any other staging folder there is a leftover."""
    staging = folder / f".tunery-{secrets.token_hex(4)}"
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.callback(os.close, lock := os.open(folder, os.O_RDONLY))
            # A network file system may have no lock for a folder.
            with contextlib.suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_EX)
            stack.callback(_clear_leftovers, folder)
            _clear_leftovers(folder)
            staging.mkdir()
        except (OSError, ValueError) as error:
            why = (
                "it is no folder" if isinstance(error, FileExistsError) else getattr(error, "strerror", error)
            )
            raise BadInput(f"can't write to {folder}: {why}") from None
        try:
            yield staging
        except OSError as error:
            raise Error(f"can't write to {folder}: {error.strerror}") from None


def _clear_leftovers(folder: Path) -> None:
    for staging in (path for path in folder.iterdir() if _STAGING.fullmatch(path.name)):
        loaders = (folder / made.name for made in staging.glob("load_*.py"))
        if not any(loader.is_file() and staging.name.encode() in loader.read_bytes() for loader in loaders):
            shutil.rmtree(staging, ignore_errors=True)
