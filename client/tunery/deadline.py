"""Gives up on a server that is slow to answer."""

import concurrent.futures
import contextlib
import threading
from collections.abc import Callable
from typing import TypeVar

from tunery_core.errors import Unavailable

Answer = TypeVar("Answer")


def within(seconds: float, ask: Callable[[], Answer]) -> Answer:
    """A socket's timeout is for each read, and a server may trickle. The thread holds up no exit."""
    answer = concurrent.futures.Future[Answer]()

    def run() -> None:
        try:
            answer.set_result(ask())
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    with contextlib.suppress(TimeoutError):
        return answer.result(seconds)
    raise Unavailable(f"the server has not answered in {seconds:g} s")
