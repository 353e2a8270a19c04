from tvm.script import tirx as T

ROWS = 8
LENGTH = 49152
K = 64


@T.prim_func(s_tir=True)
def top_k(
    x: T.Buffer((ROWS, LENGTH), "float32"),
    values: T.Buffer((ROWS, K), "float32"),
    indices: T.Buffer((ROWS, K), "int64"),
):
    for i in range(ROWS):
        with T.sblock("row"):
            row = T.axis.spatial(ROWS, i)
            for rank in range(K):
                values[row, rank] = T.min_value("float32")
                indices[row, rank] = T.int64(-1)
            for j in range(LENGTH):
                if x[row, j] > values[row, K - 1]:
                    for step in range(K):
                        rank: T.let = K - 1 - step
                        if x[row, j] > values[row, rank]:
                            if step > 0:
                                values[row, rank + 1] = values[row, rank]
                                indices[row, rank + 1] = indices[row, rank]
                            values[row, rank] = x[row, j]
                            indices[row, rank] = T.Cast("int64", j)
