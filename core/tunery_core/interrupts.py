"""Has Ctrl-C end a piece of work as KeyboardInterrupt, and never in the middle of its last step."""

import contextlib
import signal
import threading
from collections.abc import Iterator


class Interrupts:
    def __init__(self) -> None:
        self.came = False
        self._held = False

    def hold(self) -> None:
        """From here on, one waits until the work is done."""
        self._held = True
        if self.came:
            raise KeyboardInterrupt

    def handle(self, *_: object) -> None:
        self.came = True
        if not self._held:
            raise KeyboardInterrupt


@contextlib.contextmanager
def interrupts() -> Iterator[Interrupts]:
    """TVM turns the exception into one of its own, or drops it; and an interrupted linker just fails."""
    noted, on_main_thread = Interrupts(), threading.current_thread() is threading.main_thread()
    stops = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if on_main_thread else ()
    taken = [stop for stop in stops if signal.getsignal(stop) is signal.default_int_handler]
    try:
        for stop in taken:
            signal.signal(stop, noted.handle)
        yield noted
    finally:
        for stop in taken:
            signal.signal(stop, signal.default_int_handler)
        if noted.came:
            raise KeyboardInterrupt from None
