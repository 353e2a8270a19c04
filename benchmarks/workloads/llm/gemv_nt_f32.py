from tvm.script import tirx as T


@T.prim_func(s_tir=True)
def gemv_nt_f32(
    x: T.Buffer((1, 4096), "float32"),
    w: T.Buffer((14336, 4096), "float32"),
    y: T.Buffer((1, 14336), "float32"),
):
    for place in T.grid(1, 14336, 4096):
        with T.sblock("y"):
            i, j, k = T.axis.remap("SSR", place)
            with T.init():
                y[i, j] = T.float32(0)
            y[i, j] = y[i, j] + x[i, k] * w[j, k]
