"""Holds replies until their jobs end. However many wait, they cost one query a tick."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from fastapi.concurrency import run_in_threadpool

from tunery_core.errors import Unavailable
from tunery_db import jobs
from tunery_db.database import Database

_TICK_SECONDS = 0.2
_LOOK_UP_SECONDS = 2


class Watch:
    """`closing` says that the server is shutting down, which ends every wait."""

    def __init__(self, db: Database, closing: Callable[[], bool]) -> None:
        self._db, self.closing = db, closing
        self._waiting: dict[asyncio.Event, set[str]] = {}

    async def wait(self, among: set[str], seconds: float, has_left: Callable[[], Awaitable[bool]]) -> None:
        ended = asyncio.Event()
        self._waiting[ended] = among
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    while not ended.is_set() and not await has_left():
                        with contextlib.suppress(TimeoutError):
                            await asyncio.wait_for(ended.wait(), _LOOK_UP_SECONDS)
        finally:
            del self._waiting[ended]

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            waiting = dict(self._waiting)
            flying = set() if self.closing() else set[str]().union(*waiting.values())
            # They go on waiting while the database is away.
            with contextlib.suppress(Unavailable):
                flying = flying and await run_in_threadpool(jobs.in_flight, self._db, flying)
            for ended, among in waiting.items():
                if among.isdisjoint(flying):
                    ended.set()
