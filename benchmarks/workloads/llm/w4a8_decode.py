from tvm.script import tirx as T


@T.prim_func(s_tir=True)
def w4a8_decode(
    x: T.Buffer((1, 2048), "float32"),
    w: T.Buffer((8192, 1024), "uint8"),
    scale: T.Buffer((8192, 64), "float32"),
    y: T.Buffer((1, 8192), "float32"),
):
    largest = T.sblock_alloc_buffer((1, 64))
    unit = T.sblock_alloc_buffer((1, 64))
    rounded = T.sblock_alloc_buffer((1, 2048), "int8")
    sums = T.sblock_alloc_buffer((1, 8192, 64), "int32")
    for place in T.grid(1, 64, 32):
        with T.sblock("largest"):
            i, g, k = T.axis.remap("SSR", place)
            with T.init():
                largest[i, g] = T.float32(1e-30)
            largest[i, g] = T.max(largest[i, g], T.fabs(x[i, g * 32 + k]))
    for place in T.grid(1, 64):
        with T.sblock("unit"):
            i, g = T.axis.remap("SS", place)
            unit[i, g] = largest[i, g] / T.float32(127)
    for place in T.grid(1, 2048):
        with T.sblock("rounded"):
            i, k = T.axis.remap("SS", place)
            rounded[i, k] = T.Cast("int8", T.round(x[i, k] / unit[i, k // 32]))
    for place in T.grid(1, 8192, 64, 32):
        with T.sblock("sums"):
            i, j, g, k = T.axis.remap("SSSR", place)
            with T.init():
                sums[i, j, g] = 0
            sums[i, j, g] = sums[i, j, g] + T.Cast("int32", rounded[i, g * 32 + k]) * (
                T.Cast("int32", w[j, g * 16 + k // 2] >> T.Cast("uint8", k % 2 * 4) & T.uint8(15)) - 8
            )
    for place in T.grid(1, 8192, 64):
        with T.sblock("y"):
            i, j, g = T.axis.remap("SSR", place)
            with T.init():
                y[i, j] = T.float32(0)
            y[i, j] = y[i, j] + T.Cast("float32", sums[i, j, g]) * unit[i, g] * scale[j, g]
