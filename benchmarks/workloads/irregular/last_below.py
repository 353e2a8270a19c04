# The last column of each row that lies below the row's limit.
from tvm.script import tirx as T

ROWS = 16
WIDTH = 128256


@T.prim_func(s_tir=True)
def last_below(rising: T.Buffer((ROWS, WIDTH), "float32"), limits: T.Buffer((ROWS,), "float32"), found: T.Buffer((ROWS,), "int32")):
    for r, c in T.grid(ROWS, WIDTH):
        with T.sblock("found"):
            row, column = T.axis.remap("SS", [r, c])
            if rising[row, column] < limits[row]:
                found[row] = column
