"""TVM's parser, with nothing in scope but TVMScript."""

import re
from typing import Any, Self, TypeVar

import tvm
from tvm import ir, s_tir, tirx
from tvm.script.parser import tirx as tvmscript

from tunery_core.errors import BadInput
from tunery_core.ir import rewritten, sources
from tunery_core.nodes import PrimFunc, Stmt
from tunery_core.script.keys import workload_key
from tunery_core.script.screen import screen
from tunery_core.wire import Result


class _Decorator:
    """Of a decorator in text, the parser wants only this token: it reads the options from the syntax."""

    dispatch_token = tvmscript.prim_func.dispatch_token

    def __call__(self, **options: object) -> Self:
        return self


class _Namespace:
    # TVM's own looks up the source of every caller, for closures, which takes longer than parsing.
    prim_func = _Decorator()

    def __getattr__(self, name: str) -> Any:
        return getattr(tvmscript, name)


def scheduled_script(func: PrimFunc) -> str:
    func = rewritten(func, s_tir.SBlock, _with_printable_regions)
    return str(func.with_attr("global_symbol", "main").script())


def _with_printable_regions(block: Stmt) -> Stmt:
    """TVM infers regions in terms of the block's own scratch arrays, and can't parse those back."""
    own, regions = set(block.alloc_buffers), [*block.reads, *block.writes]
    if not own or own.isdisjoint(sources([list(part.region) for part in regions])):
        return block

    def widened(part: Any) -> Any:
        spans = zip(part.region, part.source.shape, strict=True)
        return tirx.BufferRegion(
            part.source, [ir.Range(n) if own & sources(span) else span for span, n in spans]
        )

    reads, writes = list(map(widened, block.reads)), list(map(widened, block.writes))
    rest = block.init, block.alloc_buffers, block.match_buffers, block.annotations
    return s_tir.SBlock(block.iter_vars, reads, writes, block.name_hint, block.body, *rest)


def scheduled_function(result: Result) -> PrimFunc:
    """A server or a dump may have sent any text."""
    screen(f"result {result.id}", result.script, result.target)
    return parse(result.script)


def canonical_function(key: str, script: str) -> PrimFunc:
    """Of a workload that a server has sent."""
    if workload_key(script) != key:
        raise BadInput(f"the script of workload {key[:80]} is not the one that its key stands for")
    screen(f"workload {key}", script, {})
    return parse(script)


def parse(text: str, namespace: str = "T", checked: bool = True) -> PrimFunc:
    """For text that passed the allow-list, or that is canonical."""
    # `T.float64(x)` passes through float32 in TVM's parser, and fails where x is beyond that.
    text = re.sub(
        rf"\b{namespace}\.float64\((-?\d+\.[\d.e+-]*|-?\d+e[+-]?\d+)\)",
        rf'{namespace}.FloatImm("float64", \1)',
        text,
    )
    try:
        names = {namespace: _Namespace(), "TypeVar": TypeVar}
        return tvm.script.from_source(text, names, check_well_formed=checked)
    except IndentationError:
        # A canonical script gives each loop of a grid its own level, and Python reads no more than 100.
        raise BadInput("the script is nested too deeply, counting each loop of a `T.grid`") from None
    except tvm.error.DiagnosticError as error:
        cause, _, place = str(error).removeprefix("error: ").rpartition("\n --> ")
        line = re.match(r"<str>:(\d+)", place)
        cause = re.sub(r"^.*Traceback: ", "", " ".join(cause.split()))
        # TVM keeps only an error's text, and a MemoryError has none.
        cause = cause or "a number or a tuple in it is too large to work out"
        raise BadInput(f"TVM can't read this: {cause[:400]}", int(line[1]) if line else None) from None
