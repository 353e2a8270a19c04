"""What a program's export took for granted of its dynamic sizes. It is right for no others."""

import math
from typing import Any

import sympy
import torch
from torch.export.graph_signature import InputKind

# Export gives this as the least value of any size, and its programs take 0 and 1 all the same.
_ANY_SIZE = 2


def guards_of(exported: Any) -> list[Any]:
    """As SymPy's conditions."""
    guards = []
    for size, bounds in exported.range_constraints.items():
        guards += [sympy.Ge(size, bounds.lower)] if bounds.lower > _ANY_SIZE else []
        guards += [sympy.Le(size, bounds.upper)] if math.isfinite(bounds.upper) else []
    nodes = exported.graph.find_nodes(op="placeholder")
    specs = zip(nodes, exported.graph_signature.input_specs, strict=True)
    inputs = [node.meta.get("val") for node, spec in specs if spec.kind == InputKind.USER_INPUT]
    sizes = [n for x in inputs for n in getattr(x, "shape", ()) if isinstance(n, torch.SymInt)]
    if sizes:
        # A loaded program has its guards only as code. Run on the symbolic sizes, that records them again.
        if check := getattr(exported.module(), "_guards_fn", None):
            check(*inputs)
        known = sizes[0].node.shape_env
        guards += [known.simplify(guard.expr) for guard in known.guards]
    return [guard for guard in dict.fromkeys(guards) if guard.free_symbols]
