# Rows go to the places that `slots` names. The last of several for one place wins.
from tvm.script import tirx as T

ROWS = 4096
SLOTS = 4096
WIDTH = 4096


@T.prim_func(s_tir=True)
def index_copy(rows: T.Buffer((ROWS, WIDTH), "float16"), slots: T.Buffer((ROWS,), "int64"), out: T.Buffer((SLOTS, WIDTH), "float16")):
    for r, c in T.grid(ROWS, WIDTH):
        with T.sblock("out"):
            row, column = T.axis.remap("SS", [r, c])
            out[slots[row], column] = rows[row, column]
