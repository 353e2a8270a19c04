from tvm.script import tirx as T


@T.prim_func(s_tir=True)
def w4a32_decode(
    x: T.Buffer((1, 2048), "float32"),
    w: T.Buffer((8192, 1024), "uint8"),
    scale: T.Buffer((8192, 64), "float32"),
    y: T.Buffer((1, 8192), "float32"),
):
    for place in T.grid(1, 8192, 2048):
        with T.sblock("y"):
            i, j, k = T.axis.remap("SSR", place)
            with T.init():
                y[i, j] = T.float32(0)
            y[i, j] = y[i, j] + x[i, k] * (
                (T.Cast("float32", w[j, k // 2] >> T.Cast("uint8", k % 2 * 4) & T.uint8(15)) - T.float32(8))
                * scale[j, k // 32]
            )
