"""Results that no worker made, for pages that only show them. The scripts are real; the figures are not."""

import functools
from dataclasses import replace

from tests.support import orders
from tunery_core.coverage import trial_message
from tunery_core.plans import Candidate
from tunery_core.races import Entrant, Races, Standings
from tunery_core.tuned_models import ModelRequest
from tunery_core.versions import tvm_version
from tunery_db import jobs
from tunery_db.records import Build, Outcome
from tunery_rules import RULES_VERSION

VERSIONS = {"tvm": tvm_version(), "rules": str(RULES_VERSION)}


@functools.cache
def matmul(size, dtype="float32", name="matmul"):
    buffers = ", ".join(f'{letter}: T.Buffer(({size}, {size}), "{dtype}")' for letter in "ABC")
    return f"""@T.prim_func(s_tir=True)
def {name}({buffers}):
    for i, j, k in T.grid({size}, {size}, {size}):
        with T.sblock("C"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            with T.init():
                C[vi, vj] = T.{dtype}(0)
            C[vi, vj] = C[vi, vj] + A[vi, vk] * B[vk, vj]
"""


def stock(
    db,
    workload,
    times,
    device=orders.DEVICE,
    text="text",
    error=None,
    sizes=(),
    coverage=1.0,
    final=None,
    hints=None,
    facts=None,
    **asked,
):
    """A job with a trial for each time; None is one that failed. The lowest wins, unless there is an `error`.

    `final` has other times for the final, by the trials' positions. With no `coverage` the result is a plan.
    `text` goes wherever a worker or a user could have put some.
    """
    versions = {"tvm_version": tvm_version(), "rules_version": RULES_VERSION}
    order = orders.order(workload=workload, sizes=sizes, device=device, retune=True, **versions, **asked)
    job = jobs.submit(db, order)
    worker = orders.ledger(db, text, device, emulates=device.emulated, **VERSIONS)
    task = worker.claim(job.id)
    hints = hints or [
        {"rule": text, "tile": [8 << n % 3, 4], f"{text}?": f"{text}{n}"} for n in range(len(times))
    ]
    for hint, ms in zip(hints, times, strict=True):
        passed = (
            Outcome("ok", trial_message(coverage, text)) if device.emulated else Outcome("ok", latency_ms=ms)
        )
        outcome = passed if ms else Outcome("crashed", text)
        worker.add_trial(task, Candidate(hint=hint, estimated_ms=ms), outcome, Build(facts=facts))
    if error:
        worker.fail(task, error)
        return jobs.get(db, job.id)
    final = final or {number: ms for number, ms in enumerate(times) if ms}
    entrants = [
        Entrant(hint=hints[n], ms=final[n], rounds_ms=[final[n]] * 3) for n in sorted(final, key=final.get)
    ]
    hint, least = entrants[0].hint, entrants[0].ms
    standings = Standings(entrants=entrants, contended=False)
    races = Races(final=standings, winner=hint, why="fastest", latency_ms=least, first=hints[min(final)])
    won = replace(orders.winner(least), hint=hint, script=f"{text} {least}", source=text, gain=races.gain)
    if device.emulated:
        checked = {"verified_on": coverage and "emulator", "coverage": coverage}
        won, races = replace(won, latency_ms=None, gain=None, estimated_ms=least, **checked), None
    worker.succeed(task, won, True, None, len(times), races)
    return jobs.get(db, job.id)


def model_of(name, *kernels, **fields):
    """The request for a model. A kernel is a job and its calls, or else the fields that differ."""
    first = next(kernel[0] for kernel in kernels if isinstance(kernel, tuple))
    described = [
        {"name": one[0].name, "calls": one[1], "job": one[0].id, "result": one[0].best and one[0].best.id}
        if isinstance(one, tuple)
        else {"calls": 1, **one}
        for one in kernels
    ]
    check = {"peer": "ONNX Runtime", "compared": "tuned", "inputs": "seeded"}
    usual = {"front_end": "onnx", "graph": "abcdef12", "status": "succeeded", "check": check, "trials": 1}
    placed = {"name": name, "device": first.device, "project": first.project, "kernels": described}
    return ModelRequest.checked(usual | placed | fields)
