# Each element is added to a column of its own row.
from tvm.script import tirx as T

ROWS = 256
COUNT = 4096
WIDTH = 32000


@T.prim_func(s_tir=True)
def scatter_add(values: T.Buffer((ROWS, COUNT), "float32"), columns: T.Buffer((ROWS, COUNT), "int64"), out: T.Buffer((ROWS, WIDTH), "float32")):
    for r, n in T.grid(ROWS, COUNT):
        with T.sblock("out"):
            row, number = T.axis.remap("SS", [r, n])
            out[row, columns[row, number]] += values[row, number]
