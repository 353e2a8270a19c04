from tvm.script import tirx as T

LENGTH, COLUMNS = 1024, 1024


@T.prim_func(s_tir=True)
def running_sum_columns(
    x: T.Buffer((LENGTH, COLUMNS), "float32"), out: T.Buffer((LENGTH, COLUMNS), "float32")
):
    total = T.sblock_alloc_buffer((1,), "float32")
    for column in range(COLUMNS):
        total[0] = T.float32(0)
        for row in range(LENGTH):
            total[0] = total[0] + x[row, column]
            out[row, column] = total[0]
