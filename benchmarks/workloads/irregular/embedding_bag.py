# Each bag is the sum of the rows that a stretch of `words` names.
from tvm.script import tirx as T

ROWS = 100000
WIDTH = 128
BAGS = 2048
WORDS = 65536


@T.prim_func(s_tir=True)
def embedding_bag(weights: T.Buffer((ROWS, WIDTH), "float32"), words: T.Buffer((WORDS,), "int32"), starts: T.Buffer((BAGS + 1,), "int32"), sums: T.Buffer((BAGS, WIDTH), "float32")):
    for b, c in T.grid(BAGS, WIDTH):
        with T.sblock("sums"):
            bag, column = T.axis.remap("SS", [b, c])
            sums[bag, column] = T.float32(0)
            for word in range(starts[bag], starts[bag + 1]):
                sums[bag, column] += weights[words[word], column]
