"""Results for chosen hints, made without a job."""

import runpy

import tunery
from tests.support.samples import CPU, analysis_of, workload
from tunery_core.ir import roles
from tunery_core.script.functions import functions_of
from tunery_core.script.parse import scheduled_script
from tunery_core.versions import tvm_version
from tunery_rules import planning


def hints_for(script, device=CPU, **shape):
    return [c.hint for c in planning.plan(analysis_of(script, **shape), device, pack=True).candidates]


def result_for(script, hint=None, device=CPU, **shape):
    """Without a hint, the first-ranked one."""
    analysis, read = analysis_of(script, **shape), workload(script, **shape)
    hint = hint or planning.plan(analysis, device).candidates[0].hint
    func = analysis.func
    return tunery.Result(
        **dict.fromkeys(["latency_ms", "estimated_ms", "trace"]),
        id="made",
        workload=read.key,
        device=device.name,
        shape={name: shape[name] for name in read.symbols},
        rule=hint["rule"],
        hint=hint,
        verified_on="emulator" if device.emulated else "device",
        script=scheduled_script(planning.schedule(analysis, device, hint).mod["main"]),
        definition=read.script,
        outputs=[position for position, param in enumerate(func.params) if param in roles(func)[1]],
        target=device.target,
        pass_config={},
        source="",
        tvm_version=tvm_version(),
        parameters=functions_of(script)[0].parameters,
    )


def files_in(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def loaded(loader):
    return runpy.run_path(str(loader))["kernel"]
