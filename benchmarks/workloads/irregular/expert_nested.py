# The chosen experts' projections of one token, as a GEMV inside a block for each.
from tvm.script import tirx as T

EXPERTS = 8
ROWS = 1408
DEPTH = 2048


@T.prim_func(s_tir=True)
def expert_nested(token: T.Buffer((DEPTH,), "float32"), weights: T.Buffer((EXPERTS, ROWS, DEPTH), "float32"), picks: T.Buffer((2,), "int32"), out: T.Buffer((2, ROWS), "float32")):
    for pick in range(2):
        with T.sblock("pick"):
            p = T.axis.spatial(2, pick)
            for row, term in T.grid(ROWS, DEPTH):
                with T.sblock("projection"):
                    r, t = T.axis.remap("SR", [row, term])
                    with T.init():
                        out[p, r] = T.float32(0)
                    out[p, r] += token[t] * weights[picks[p], r, t]
