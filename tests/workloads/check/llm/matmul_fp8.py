# A linear layer in 8-bit floats, with a scale for each token and for each output feature.
@T.prim_func(s_tir=True)
def main(
    x: T.Buffer((128, 256), "float8_e4m3fn"),
    weight: T.Buffer((128, 256), "float8_e4m3fn"),
    x_scale: T.Buffer((128,), "float32"),
    weight_scale: T.Buffer((128,), "float32"),
    y: T.Buffer((128, 128), "bfloat16"),
):
    dot = T.sblock_alloc_buffer((128, 128), "float32")
    for token, feature, depth in T.grid(128, 128, 256):
        with T.sblock("dot"):
            m, n, k = T.axis.remap("SSR", [token, feature, depth])
            with T.init():
                dot[m, n] = T.float32(0)
            dot[m, n] += T.Cast("float32", x[m, k]) * T.Cast("float32", weight[n, k])
    for token, feature in T.grid(128, 128):
        with T.sblock("y"):
            m, n = T.axis.remap("SS", [token, feature])
            y[m, n] = T.Cast("bfloat16", dot[m, n] * x_scale[m] * weight_scale[n])
