"""A Relax module's kernels on a GPU. `stock_build` has TVM's own build compile them as a trial does."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import tvm
from tvm import relax, tirx

from tunery_backends.cuda import stock_build
from tunery_backends.cuda.shipping import capability_of, export_machine_code, gpu_sources
from tunery_backends.interface import LINK_OPTIONS
from tunery_core.cuda.accumulation import with_cuda_fma
from tunery_core.cuda.lowering import harmful_passes, mended, with_stop
from tunery_core.gpus import arch_of
from tunery_core.ir import rewrite
from tunery_core.nodes import PrimFunc, Stmt
from tunery_core.wire import Json, Result

_UNWRAPPED = (
    "a tuned kernel was not compiled as it was verified; run tunery.apply_best on the module "
    "in the process that builds it, and build it with TVM's default TIR pipeline"
)


def for_model(func: PrimFunc, result: Result) -> PrimFunc:
    func = mended(func, arch_of(result.target))
    body = rewrite(with_cuda_fma(func.body), tirx.SeqStmt, _with_workspaces_held)
    return func.with_body(body).with_attr(stock_build.OPTIONS, json.dumps(result.pass_config))


def build_options(func: PrimFunc, result: Result) -> object:
    return result.pass_config, harmful_passes(func)


def among_others(func: PrimFunc, results: Sequence[Result], in_model: bool) -> PrimFunc:
    wrap_build()
    target = stock_build.widest(result.target for result in results)
    return with_stop(func, _UNWRAPPED).with_attr(stock_build.TUNED_FOR, json.dumps(target))


def wrap_build() -> None:
    export_machine_code()
    stock_build.wrap_build()


def unscheduled(func: PrimFunc) -> PrimFunc:
    """It gets its mends once TVM's build has given it a schedule."""
    return func


def marked(mod: Any, target: Json | None) -> Any:
    wrap_build()
    return mod.with_attr(stock_build.MARK, True)


def where_to_run(target: Any, functions: Iterable[Any] = ()) -> tuple[Any, Any] | None:
    cards = (card for card in map(tvm.cuda, range(32)) if card.exist)
    return next(
        ((target, card) for card in cards if card.compute_version == capability_of(target.attrs)), None
    )


def export(tuned: Any, path: Path) -> str:
    built = relax.build(marked(tuned, None), tuned.attrs["target"]).mod
    built.export_library(str(path), options=LINK_OPTIONS)
    return "".join(gpu_sources(built))


def _with_workspaces_held(body: Stmt) -> Stmt:
    """TVM would let one take another's place while a kernel still reads that through a view.

    A mention at the end, which makes no code, keeps each one in use until then.
    """
    workspaces = [
        s.buffer for s in body.seq if isinstance(s, tirx.AllocBuffer) and s.buffer.scope() == "global"
    ]
    return tirx.SeqStmt([*body.seq, *(tirx.Evaluate(w.data) for w in workspaces)]) if workspaces else body
