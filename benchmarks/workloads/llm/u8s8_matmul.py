from tvm.script import tirx as T


@T.prim_func(s_tir=True)
def u8s8_matmul(
    x: T.Buffer((512, 1024), "uint8"), w: T.Buffer((1024, 1024), "int8"), y: T.Buffer((512, 1024), "int32")
):
    for place in T.grid(512, 1024, 1024):
        with T.sblock("y"):
            i, j, k = T.axis.remap("SSR", place)
            with T.init():
                y[i, j] = 0
            y[i, j] = y[i, j] + T.Cast("int32", x[i, k]) * T.Cast("int32", w[k, j])
