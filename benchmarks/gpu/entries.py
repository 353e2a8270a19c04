"""Turns a workload's script into entries: it plans, schedules and compiles all that the GPU will run."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.gpu.calls import Verdict
from benchmarks.gpu.candidates import Candidates
from benchmarks.gpu.dlight import RULE_LISTS, by_dlight
from benchmarks.gpu.manifest import ATTENTIONS, Contestant, Entry, Stored
from tunery_backends.cuda.runner import CudaRunner
from tunery_core.cuda.program import CudaModule
from tunery_core.devices import Device
from tunery_core.errors import summarize
from tunery_core.ir import itemsize, symbols
from tunery_core.nodes import PrimFunc
from tunery_core.script.parse import parse
from tunery_core.script.read import read
from tunery_core.script.source import decode, prepare
from tunery_rules.analysis.attention import whole_attention
from tunery_rules.analysis.function import Analysis, analyze
from tunery_worker.verify.inputs import PLAIN_KINDS, Recipe, make_inputs
from tunery_worker.verify.judge import Checklist
from tunery_worker.verify.verifier import checks_for

Calls = list[list[Any]]


def entries(path: Path, device: Device, sizes: Sequence[int], top: int, folder: Path) -> Iterator[Entry]:
    """One for each of `sizes` if the function has symbolic dimensions, which all take that size."""
    source = prepare(decode(path.read_bytes()))
    written = parse(source.text, source.namespace)
    names = [symbol.name for symbol in symbols(written)]
    for shape in [dict.fromkeys(names, size) for size in sizes] if names else [{}]:
        workload, by_position = read(source, shape)
        analysis = analyze(parse(workload.script), by_position)
        checklist, reference = checks_for(analysis, device, CudaRunner.register_scope)
        calls = [call for _, recipe in checklist.recipes for call in _calls(recipe)]
        store = functools.partial(Stored.save, folder, calls=calls)
        ours = Candidates(analysis, device, store)
        yield Entry(
            name=path.stem,
            shape=shape,
            pattern=analysis.pattern,
            for_tensor_cores=ours.for_tensor_cores,
            flops=analysis.flops,
            bytes=analysis.bytes,
            checklist=checklist,
            reference=Stored.save(folder, reference, list(_reference_calls(checklist))),
            contestants=[
                *ours.contestants(top),
                *_dlight([written, analysis.func], device, store),
                Contestant(side="eager"),
                Contestant(side="compile"),
                *([Contestant(side="triton")] if ours.for_tensor_cores else []),
                *(Contestant(side=side) for side in ATTENTIONS if _is_half_attention(analysis)),
                Contestant(side="copy"),
            ],
        )


def _is_half_attention(analysis: Analysis) -> bool:
    attention = whole_attention(analysis)
    return attention is not None and itemsize(attention.k) == 2


def _calls(recipe: Recipe) -> Calls:
    """Every list of arguments that the judge may make, as far as launches depend on them."""
    if any(param.shape is None and param.size is None for param in recipe.parameters):
        return [list(make_inputs(recipe, kind)) for kind in (*PLAIN_KINDS, *recipe.hazards)]
    return [[p.size if p.shape is None else np.broadcast_to(0, p.shape) for p in recipe.parameters]]


def _reference_calls(checklist: Checklist) -> Iterator[list[Any]]:
    for sizes, recipe in checklist.recipes:
        for call, piece in itertools.product(_calls(recipe), dict(checklist.slices).get(sizes, [None])):
            given, numbers = (piece.windowed(call), piece.numbers) if piece else (call, ())
            yield [*given, *numbers, *(given[position] for position in checklist.signature.bounded)]


def _dlight(
    spellings: list[PrimFunc], device: Device, store: Callable[[CudaModule], Stored]
) -> list[Contestant]:
    """It fails on some spellings of a function only, so the next is tried if a list of rules fails."""
    found, seen = [], set[str]()
    for rules in RULE_LISTS:
        known: dict[str, Any] = {"side": "dlight", "hint": {"rules": list(rules)}}
        faults = []
        for func in spellings:
            try:
                if module := by_dlight(func, device, rules, seen):
                    found.append(Contestant(**known, module=store(module)))
                break
            except Exception as error:
                faults.append(Verdict(status="build_error", message=summarize(error)))
        else:
            if all(faults[0] != earlier.verdict for earlier in found):
                found.append(Contestant(**known, verdict=faults[0]))
    return found
