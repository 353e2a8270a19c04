# RoPE in place: a column turns with the one that is half a head further on.
from tvm.script import tirx as T

TOKENS = 2048
HEADS = 32
HALF = 64


@T.prim_func(s_tir=True)
def rotate_halves(cosines: T.Buffer((TOKENS, HALF), "float32"), sines: T.Buffer((TOKENS, HALF), "float32"), x: T.Buffer((TOKENS, HEADS, 2 * HALF), "float32")):
    for t, h, c in T.grid(TOKENS, HEADS, HALF):
        with T.sblock("x"):
            token, head, column = T.axis.remap("SSS", [t, h, c])
            real = x[token, head, column]
            imaginary = x[token, head, HALF + column]
            x[token, head, column] = real * cosines[token, column] - imaginary * sines[token, column]
            x[token, head, HALF + column] = imaginary * cosines[token, column] + real * sines[token, column]
