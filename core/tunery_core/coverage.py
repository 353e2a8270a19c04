"""How far results were checked, in words."""

from collections.abc import Sequence

from tunery_core.wire import Result, percentage

# How the message of a trial begins that passed without running.
_ONLY_COMPILED = "compiled, but "


def sample_of(results: Sequence[Result]) -> str:
    """Ends a sentence that says where they were verified. It is empty if all of every output was."""
    shares = [result.coverage for result in results if result.coverage is not None and result.sampled]
    if not shares:
        return ""
    if len(results) == 1:
        return f" on a sample, {percentage(shares[0])} of the output"
    return f", {len(shares)} of them on a sample of {percentage(min(shares))} of the output or more"


def why_a_plan(result: Result) -> str:
    return f"was not checked in the emulator: {result.why_unchecked or 'it was too large'}"


def trial_message(coverage: float | None, why_unchecked: str | None) -> str | None:
    """Of one that passed in the emulator."""
    if coverage is None:
        return f"{_ONLY_COMPILED}not checked: {why_unchecked}"
    return f"checked on {percentage(coverage)} of the output" if coverage < 1 else None


def only_compiled(message: str | None) -> bool:
    """From the message of a trial that passed, which may quote its twin's."""
    return _ONLY_COMPILED in (message or "")
