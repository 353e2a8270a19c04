"""One sentence for the top of a page: what ran, where, on how much of the output, and what was timed."""

from collections.abc import Sequence
from typing import Literal

from tunery_core.devices import EMULATED
from tunery_core.tuned_models import Model, ModelCheck
from tunery_core.wire import Result, percentage
from tunery_db.views.history import TrialLine


def of_result(result: Result, loaded: bool) -> str:
    if result.verified_on is None:
        why = result.why_unchecked or "it is too large for the emulator"
        return (
            f"This is only a plan: it was compiled for {result.device.removesuffix(EMULATED)} but never ran, "
            f"so none of its output was compared and nothing was timed ({why})."
        )
    share = percentage(result.coverage or 1) if result.sampled else "all"
    compared = f"{share} of its output matched the reference"
    if result.verified_on == "emulator":
        told = f"ran in the emulator and never on a GPU, {compared}, and nothing was timed."
    else:
        busy = ", while other programs used the machine" * result.contended
        told = f"ran on {result.device}, {compared}, and it was timed there{busy}."
    return f"By the word of a dump, which was not checked here, it {told}" if loaded else f"The winner {told}"


def of_trials(device: str, trials: Sequence[TrialLine]) -> str:
    """Where there is no winner."""
    passed = [trial for trial in trials if trial.status == "ok"]
    if not passed:
        return "No trial has passed, so nothing is checked and nothing is timed."
    if not device.endswith(EMULATED):
        return (
            f"Each trial that passed ran on {device}, matched the reference on all of its output, and was "
            "timed on its own; none stands as a winner, which takes further checks."
        )
    if all(trial.is_unchecked for trial in passed):
        return "The trials were only compiled: none ran, no output was compared, and nothing was timed."
    return (
        "Each trial that passed ran in the emulator and never on a GPU, and matched the reference on all of "
        "its output unless it says otherwise; nothing was timed, and none stands as a winner."
    )


def of_model(model: Model, point: int) -> str:
    kernels = [kernel for kernel in model.kernels if kernel.point == point]
    tuned = [kernel for kernel in kernels if kernel.verified_on]
    least = min((kernel.coverage or 1 for kernel in tuned), default=1)
    compared = (
        f"matched their references on {'all' if least == 1 else percentage(least) + ' or more'} of the output"
    )
    some = f"{len(tuned)} of {len(kernels)} kernels"
    if not tuned:
        each = "No kernel has a checked result, and none is timed"
    elif model.device.endswith(EMULATED):
        each = f"{some} ran in the emulator and never on a GPU, and {compared}; nothing was timed"
    else:
        each = f"{some} ran on {model.device}, {compared}, and were timed one by one"
    return f"{each}; {_of_whole(model.check)}."


def standing_of(model: Model, point: int) -> Literal["device", "emulator"] | None:
    """The check of a result that its sentence is coloured like. Only the whole model's makes it green."""
    places = {kernel.verified_on for kernel in model.kernels if kernel.point == point and kernel.result}
    if not places or None in places or (model.check and model.check.fault):
        return None
    return (
        "device" if places == {"device"} and model.check and model.check.compared == "tuned" else "emulator"
    )


def _of_whole(check: ModelCheck | None) -> str:
    if check is None:
        return "the whole model has not been compared with its source"
    if check.fault:
        return f"the whole model failed its check against {check.peer}"
    inputs = "its sender's inputs" if check.inputs == "given" else "seeded inputs"
    if check.compared == "graph":
        return f"the model's graph matched {check.peer} on {inputs}, but has not run with these kernels"
    return f"the whole tuned model matched {check.peer} on {inputs}, and was not timed"
