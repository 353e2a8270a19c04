# Rows are added to the places that `slots` names.
from tvm.script import tirx as T

ROWS = 4096
SLOTS = 4096
WIDTH = 4096


@T.prim_func(s_tir=True)
def index_add(rows: T.Buffer((ROWS, WIDTH), "float32"), slots: T.Buffer((ROWS,), "int64"), out: T.Buffer((SLOTS, WIDTH), "float32")):
    for r, c in T.grid(ROWS, WIDTH):
        with T.sblock("out"):
            row, column = T.axis.remap("SS", [r, c])
            out[slots[row], column] += rows[row, column]
