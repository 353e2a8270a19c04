"""Every error that Tunery raises on purpose."""


class Error(Exception):
    """The base of all of Tunery's errors."""


class BadInput(Error):
    """A script or an option was refused. `line` is the line of the script, where there is one."""

    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(cause, line)
        self.cause = cause
        self.line = line

    def __str__(self) -> str:
        return self.cause if self.line is None else f"line {self.line}: {self.cause}"


class TooLarge(BadInput):
    """A script or a request is past its size limit."""


class NotFound(Error):
    """There is no such job, workload or result."""


class Denied(Error):
    """The server wants a token, or one with another role."""


class UnknownCaller(Denied):
    """There is no token, or it is not a valid one."""


class Unavailable(Error):
    """A server, the database or the queue could not be reached."""


class TooBusy(Unavailable):
    """A request came too soon after others. It may be sent again in `seconds`."""

    def __init__(self, cause: str, seconds: float = 1) -> None:
        super().__init__(cause)
        self.seconds = seconds


class WrongResult(Error):
    """A kernel computed something other than its function."""


class TuningFailed(Error):
    """A job ended without a result."""


def summarize(error: Exception) -> str:
    """One readable line. TVM's schedule errors print the whole module before their message."""
    text = str(error).rpartition("Error message: ")[2].partition("Stack trace:")[0]
    prefix = "" if isinstance(error, Error) else f"{type(error).__name__}: "
    return (prefix + " ".join(text.split()))[:600]
