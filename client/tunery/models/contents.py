"""What a tuned module says of itself, so that it can be saved with nothing else at hand."""

import json
from collections.abc import Mapping
from typing import Any

import tvm

from tunery.models.report import ModelReport
from tunery_core.errors import BadInput
from tunery_core.wire import Frozen, Result
from tunery_models.graph import Module
from tunery_models.source import Source

_ATTRIBUTE = "tunery.contents"
# The module has their code already.
_WITHOUT_CODE = {"script": "", "source": "", "definition": None, "trace": None, "packing": None}


class Contents(Frozen):
    entry: str
    kernels: int
    scheduled: int
    results: list[Result]
    # Values of its symbolic dimensions that it was tuned for.
    sizes: dict[str, int]
    # By position, the one value that an input may have.
    fixed: dict[int, Any]


def with_contents(tuned: Module, report: ModelReport, source: Source, sizes: Mapping[str, int]) -> Module:
    results = {result.id: result for kernel in report.kernels for result in kernel.results}
    contents = Contents(
        entry=source.entry,
        kernels=len(report.kernels),
        scheduled=len(report.kernels) - len(report.misses),
        results=[results[key].model_copy(update=_WITHOUT_CODE) for key in sorted(results)],
        sizes=dict(sizes),
        fixed={source.names.index(name): value.tolist() for name, value in source.fixed.items()},
    )
    return tuned.with_attr(_ATTRIBUTE, json.dumps(contents.model_dump()))


def contents_of(tuned: Any) -> Contents:
    if not isinstance(tuned, tvm.IRModule) or _ATTRIBUTE not in tuned.attrs:
        raise BadInput("expected a module that `tune_module` or `apply_best` has lowered and returned")
    return Contents.model_validate(json.loads(str(tuned.attrs[_ATTRIBUTE])))
