"""Asks the database, if it is in reach, whether a lock's results still stand."""

import os
from collections.abc import Callable
from pathlib import Path

from tunery import display
from tunery.backend import Backend
from tunery.deadline import within
from tunery.pins.lock import Lock
from tunery_core import limits
from tunery_core.errors import BadInput, Denied, Error
from tunery_core.settings import load_settings
from tunery_core.wire import ResultIds, Unserved

_SECONDS = 10


def check_standing(lock: Lock, path: Path, backend: Callable[[], Backend]) -> bool:
    """Raises if a pin is withdrawn or set aside. Returns False if the database didn't answer."""
    names = {result.id: library.name for library in lock.libraries for result in library.results}
    ids = list(names)

    def ask() -> list[Unserved]:
        opened = backend()
        if opened.works_itself and not _has_database():
            return []
        parts = (ids[start : start + limits.PAGE_SIZE] for start in range(0, len(ids), limits.PAGE_SIZE))
        return [opened.why_unserved(ResultIds(ids=part)) for part in parts]

    try:
        replies = within(_SECONDS, ask)
    except Error as error:
        # Whatever refuses the token or the password is in reach. A home that is shut may hold nothing.
        if isinstance(error, Denied | BadInput) or (not getattr(error, "may_pass", True) and _has_database()):
            raise type(error)(f"the pins of {path} can't be checked: {error}") from None
        display.err.print(f"tunery: the pins of {path} were not checked for withdrawals: {error}")
        return False
    if reasons := {result: why for reply in replies for result, why in reply.reasons.items()}:
        lines = [
            f"  {names[result]}, result {result}: {reasons[result]}" for result in ids if result in reasons
        ]
        heading = (
            f"{path} has {display.counted(len(lines), 'pin')} withdrawn or set aside; tune and pin again"
        )
        raise Error("\n".join([heading, *lines]))
    if unknown := sum(len(reply.unknown) for reply in replies):
        display.err.print(
            f"tunery: the database lacks {unknown} of the {len(ids)} pins of {path}, so those are not checked"
        )
    return True


def _has_database() -> bool:
    """One that was named, or the default's file."""
    settings = load_settings()
    return bool(settings.database_url) or os.path.exists(settings.database.removeprefix("sqlite:///"))
