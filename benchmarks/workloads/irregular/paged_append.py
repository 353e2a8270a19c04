# New keys and values go into a cache with pages of 16 tokens. A position of -1 is padding.
from tvm.script import tirx as T

TOKENS = 2048
PAGES = 512
HEADS = 8
WIDTH = 128


@T.prim_func(s_tir=True)
def paged_append(keys: T.Buffer((TOKENS, HEADS, WIDTH), "float16"), values: T.Buffer((TOKENS, HEADS, WIDTH), "float16"), positions: T.Buffer((TOKENS,), "int32"), cache: T.Buffer((PAGES, 2, HEADS, 16, WIDTH), "float16")):
    for t, h, c in T.grid(TOKENS, HEADS, WIDTH):
        with T.sblock("cache"):
            token, head, column = T.axis.remap("SSS", [t, h, c])
            if positions[token] >= 0:
                cache[positions[token] // 16, 0, head, positions[token] % 16, column] = keys[token, head, column]
                cache[positions[token] // 16, 1, head, positions[token] % 16, column] = values[token, head, column]
