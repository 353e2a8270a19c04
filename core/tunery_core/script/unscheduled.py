"""Refuses a function that is scheduled or lowered, and says what to send instead."""

import ast
import re

from tunery_core.errors import BadInput
from tunery_core.script.allowlist import callee
from tunery_core.script.dialect import is_sequence_mark

_SCHEDULED = {"parallel", "vectorized", "unroll", "launch_thread", "env_thread"}
_COOPERATING = re.compile(r"tvm_storage_sync|tvm_thread_allreduce|tvm_warp_|tvm_\w*mma|ptx|cuda\.")
_LOWERED = {"allocate", "allocate_const", "realize", "attr", "decl_buffer", "buffer_decl", "ramp", "Ramp"}
_UNSCHEDULED = (
    "send it as it was before, with plain serial loops: the module that was given to the Schedule, "
    "or a model before dlight or MetaSchedule ran"
)


def check_unscheduled(function: ast.FunctionDef, namespace: str) -> None:
    """Before the allow-list, which would name whatever a schedule happens to use first."""
    calls = [node for node in ast.walk(function) if isinstance(node, ast.Call)]
    calls.sort(key=lambda call: call.lineno)
    is_bound = any(callee(call, namespace) == "thread_binding" for call in calls)
    for call in calls:
        if (name := callee(call, namespace)) and _COOPERATING.match(name):
            raise needs_threads(
                f"{namespace}.{name} is a barrier, or another step that threads take together", call.lineno
            )
        for scope in (keyword.value for keyword in call.keywords if is_bound and keyword.arg == "scope"):
            if isinstance(scope, ast.Constant):
                check_scope(str(scope.value), call.lineno)
    by_hand = _parallel_by_hand(function, namespace)
    # A kernel that is written by hand unrolls its short loops, and its threads load vectors.
    signs = _SCHEDULED - {"unroll"} if serial_notice(function, namespace) else _SCHEDULED
    signs = signs - {"vectorized"} if is_bound else signs
    for call in calls:
        if (name := callee(call, namespace)) in signs and call not in by_hand:
            raise BadInput(
                f"{namespace}.{name} shows that the function is already scheduled; {_UNSCHEDULED}",
                call.lineno,
            )
    for call in calls:
        name = callee(call, namespace)
        if name in _LOWERED and not is_sequence_mark(call, namespace):
            raise BadInput(
                f"{namespace}.{name} shows that the function is already lowered; send it with its blocks, "
                "as `te.create_prim_func` or `relax.transform.LegalizeOps` makes it",
                call.lineno,
            )
        if name == "block" and call.args and isinstance(call.args[0], ast.List):
            raise BadInput(
                f"a block with a list of extents is from before TVM 0.8; write loops around "
                f'`with {namespace}.block("name"):`, and bind them with {namespace}.axis.remap',
                call.lineno,
            )


def serial_notice(function: ast.FunctionDef, namespace: str) -> str | None:
    """What to tell the sender of a function whose marks of a schedule are set aside."""
    calls = [(callee(node, namespace), node) for node in ast.walk(function) if isinstance(node, ast.Call)]
    marks = {
        "its attribute is_scheduled": any(n == "func_attr" and _says_scheduled(call) for n, call in calls),
        "its thread bindings": any(name == "thread_binding" for name, _ in calls),
        "its parallel loops": bool(_parallel_by_hand(function, namespace)),
    }
    found = " and ".join(mark for mark, is_there in marks.items() if is_there)
    return f"it is read as the serial function that it means, without {found}" if found else None


def check_scope(scope: str, line: int | None) -> None:
    """Of a buffer in a function with thread bindings."""
    if scope not in ("", "global", "local"):
        raise needs_threads(f"it keeps a buffer in {scope[:40]} memory", line)


def needs_threads(cause: str, line: int | None) -> BadInput:
    return BadInput(
        f"the function is already scheduled, and relies on its threads: {cause}; {_UNSCHEDULED}", line
    )


def _parallel_by_hand(function: ast.FunctionDef, namespace: str) -> list[ast.expr]:
    """The parallel loops in an innermost block, as in TOPI's scans. No schedule can have made those."""
    blocks = (node for node in ast.walk(function) if isinstance(node, ast.With))
    loops = (node for block in blocks for node in ast.walk(block) if isinstance(node, ast.For))
    return [
        loop.iter
        for loop in loops
        if callee(loop.iter, namespace) == "parallel"
        and not any(isinstance(node, ast.With) for node in ast.walk(loop))
    ]


def _says_scheduled(call: ast.Call) -> bool:
    return any(
        isinstance(name, ast.Constant)
        and name.value in ("tir.is_scheduled", "tirx.is_scheduled")
        and any(isinstance(node, ast.Constant) and node.value for node in ast.walk(value))
        for attributes in call.args
        if isinstance(attributes, ast.Dict)
        for name, value in zip(attributes.keys, attributes.values, strict=True)
    )
