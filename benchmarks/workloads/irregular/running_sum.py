from tvm.script import tirx as T

ROWS = 8
LENGTH = 49152


@T.prim_func(s_tir=True)
def running_sum(x: T.Buffer((ROWS, LENGTH), "float32"), out: T.Buffer((ROWS, LENGTH), "float32")):
    for i, j in T.grid(ROWS, LENGTH):
        with T.sblock("out"):
            row, column = T.axis.remap("SS", [i, j])
            out[row, column] = T.if_then_else(column == 0, x[row, 0], out[row, column - 1] + x[row, column])
