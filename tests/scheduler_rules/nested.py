"""Functions with blocks in blocks, or with loops written by hand, and the pattern of each."""

from tests.support.samples import buffer, function


def _of(body, **shapes):
    typed = {name: given if isinstance(given[-1], str) else (given,) for name, given in shapes.items()}
    return function(", ".join(buffer(name, *given) for name, given in typed.items()), body)


FLAT = {
    "expert": (
        "gemv",
        _of(
            """
for slot in range(3):
    with T.sblock("expert"):
        e = T.axis.spatial(3, slot)
        for i, j in T.grid(40, 64):
            with T.sblock("row"):
                n, k = T.axis.remap("SR", [i, j])
                with T.init():
                    y[e, n] = T.float32(0)
                y[e, n] += x[k] * w[picks[e], n, k]
""",
            x=(64,),
            w=(50, 40, 64),
            picks=((3,), "int32"),
            y=(3, 40),
        ),
    ),
    "dequantised expert": (
        "gemv",
        _of(
            """
for slot in range(2):
    with T.sblock("expert"):
        e = T.axis.spatial(2, slot)
        w = T.sblock_alloc_buffer((32, 64), "float32")
        for i, j in T.grid(32, 64):
            with T.sblock("decode"):
                n, k = T.axis.remap("SS", [i, j])
                code = (words[picks[e], n, k // 8] >> T.Cast("uint32", k % 8 * 4)) & T.uint32(15)
                w[n, k] = (T.Cast("float32", code) - T.float32(7)) * scales[picks[e], n, k // 32]
        for i, j in T.grid(32, 64):
            with T.sblock("row"):
                n, k = T.axis.remap("SR", [i, j])
                with T.init():
                    y[e, n] = T.float32(0)
                y[e, n] += x[e, k] * w[n, k]
""",
            x=(2, 64),
            words=((50, 32, 8), "uint32"),
            scales=(50, 32, 2),
            picks=((2,), "int32"),
            y=(2, 32),
        ),
    ),
    "three plain loops": (
        "gemm",
        _of(
            """
for i, j in T.grid(20, 24):
    c[i, j] = bias[j]
    for k in range(32):
        c[i, j] += a[i, k] * b[k, j]
    c[i, j] = T.max(c[i, j], T.float32(0))
""",
            a=(20, 32),
            b=(32, 24),
            bias=(24,),
            c=(20, 24),
        ),
    ),
    "a fill, and then sums with k outermost": (
        "gemm",
        _of(
            """
for i, j in T.grid(20, 24):
    with T.sblock("fill"):
        vi, vj = T.axis.remap("SS", [i, j])
        c[vi, vj] = T.float32(0)
for k, i, j in T.grid(32, 20, 24):
    with T.sblock("sum"):
        vk, vi, vj = T.axis.remap("RSS", [k, i, j])
        c[vi, vj] += a[vi, vk] * b[vk, vj]
""",
            a=(20, 32),
            b=(32, 24),
            c=(20, 24),
        ),
    ),
    "a product added to its output": (
        "gemm",
        _of(
            "for i, j, k in T.grid(20, 24, 32):\n    c[i, j] += a[i, k] * b[j, k]",
            a=(20, 32),
            b=(24, 32),
            c=(20, 24),
        ),
    ),
    "two products in one loop": (
        "gemm",
        _of(
            """
for i, j in T.grid(20, 24):
    gate: T.float32 = T.float32(0)
    up: T.float32 = T.float32(0)
    for k in range(32):
        gate += x[i, k] * g[j, k]
        up += x[i, k] * u[j, k]
    y[i, j] = gate * T.sigmoid(gate) * up
""",
            x=(20, 32),
            g=(24, 32),
            u=(24, 32),
            y=(20, 24),
        ),
    ),
    "softmax in its output, with scratch for all rows": (
        "chained_reduction",
        _of(
            """
held = T.sblock_alloc_buffer((2,))
for i in range(6):
    held[0] = x[i, 0]
    for j in range(1, 70):
        if x[i, j] > held[0]:
            held[0] = x[i, j]
    held[1] = T.float32(0)
    for j in range(70):
        y[i, j] = T.exp(x[i, j] - held[0])
        held[1] += y[i, j]
    for j in range(70):
        y[i, j] /= held[1]
""",
            x=(6, 70),
            y=(6, 70),
        ),
    ),
    "blocks that share a loop": (
        "reduction",
        _of(
            """
squares = T.sblock_alloc_buffer((6,))
for i in range(6):
    for k in range(70):
        with T.sblock("squares"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                squares[vi] = T.float32(0)
            squares[vi] += x[vi, vk] * x[vi, vk]
    for j in range(70):
        with T.sblock("y"):
            vi, vj = T.axis.remap("SS", [i, j])
            y[vi, vj] = x[vi, vj] * T.rsqrt(squares[vi] / T.float32(70))
""",
            x=(6, 70),
            y=(6, 70),
        ),
    ),
    "argmax by if": (
        "reduction",
        _of(
            """
for i in range(6):
    best: T.float32 = T.float32("-inf")
    y[i] = -1
    for k in range(70):
        if x[i, k] > best:
            best = x[i, k]
            y[i] = k
""",
            x=(6, 70),
            y=((6,), "int32"),
        ),
    ),
    "a sum behind two conditions": (
        "reduction",
        _of(
            """
for i in range(6):
    y[i] = T.float32(1)
    if i < 4:
        if keep[i] > 20:
            for k in range(70):
                if x[i, k] > T.float32(0):
                    y[i] += T.sqrt(x[i, k])
""",
            x=(4, 70),
            keep=((4,), "int32"),
            y=(6,),
        ),
    ),
    "a product of one term, whose block has no reduction": (
        "elementwise",
        _of(
            """
for i, j in T.grid(20, 24):
    with T.sblock("c"):
        vi, vj = T.axis.remap("SS", [i, j])
        vk = T.axis.spatial(1, 0)
        with T.init():
            c[vi, vj] = T.float32(0)
        c[vi, vj] += a[vi, vk] * b[vk, vj]
""",
            a=(20, 1),
            b=(1, 24),
            c=(20, 24),
        ),
    ),
    "a product of one term, which has no loop": (
        "gemv",
        _of(
            """
for j in range(24):
    with T.sblock("c"):
        vi = T.axis.spatial(1, 0)
        vj = T.axis.spatial(24, j)
        vk = T.axis.reduce(1, 0)
        with T.init():
            c[vi, vj] = T.float32(0)
        c[vi, vj] += a[vi, vk] * b[vk, vj]
""",
            a=(1, 1),
            b=(1, 24),
            c=(1, 24),
        ),
    ),
    "one loop for two iterators": (
        "reduction",
        _of(
            """
for both, k in T.grid(12, 70):
    with T.sblock("y"):
        vi = T.axis.spatial(3, both // 4)
        vj = T.axis.spatial(4, both % 4)
        vk = T.axis.reduce(70, k)
        with T.init():
            y[vi, vj] = T.float32(0)
        y[vi, vj] += x[vi, vj, vk]
""",
            x=(3, 4, 70),
            y=(3, 4),
        ),
    ),
    "experts that a sentinel skips": (
        "reduction",
        _of(
            """
for t in range(6):
    if picks[t] < 25:
        for i in range(40):
            y[t, i] = T.float32(0)
            for k in range(64):
                y[t, i] += x[k] * w[picks[t], i, k]
""",
            x=(64,),
            w=(25, 40, 64),
            picks=((6,), "int32"),
            y=(6, 40),
        ),
    ),
    "a softmax in place, which is two groups": (
        "general",
        _of(
            """
for i in range(6):
    top: T.float32 = x[i, 0]
    total: T.float32 = T.float32(0)
    for j in range(70):
        top = T.max(top, x[i, j])
    for j in range(70):
        x[i, j] = T.exp(x[i, j] - top)
        total += x[i, j]
    for j in range(70):
        x[i, j] /= total
""",
            x=(6, 70),
        ),
    ),
    "a residual that is added in place, and normalised": (
        "general",
        _of(
            """
for i in range(6):
    squares: T.float32 = T.float32(0)
    for j in range(70):
        residual[i, j] += x[i, j]
        squares += residual[i, j] * residual[i, j]
    for j in range(70):
        y[i, j] = residual[i, j] * T.rsqrt(squares)
""",
            x=(6, 70),
            residual=(6, 70),
            y=(6, 70),
        ),
    ),
    "attention row by row": (
        "attention",
        _of(
            """
for vh in range(2):
    for vi in range(24):
        s = T.alloc_buffer((40,))
        top: T.float32 = T.float32("-inf")
        for j in range(40):
            s[j] = T.float32(0)
            for d in range(16):
                s[j] += q[vh, vi, d] * k[vh, j, d]
            s[j] = s[j] * T.float32(0.25)
            top = T.max(top, s[j])
        total: T.float32 = T.float32(0)
        for j in range(40):
            s[j] = T.exp(s[j] - top)
            total += s[j]
        for d in range(16):
            o[vh, vi, d] = T.float32(0)
            for j in range(40):
                o[vh, vi, d] += s[j] / total * v[vh, j, d]
""",
            q=(2, 24, 16),
            k=(2, 40, 16),
            v=(2, 40, 16),
            o=(2, 24, 16),
        ),
    ),
}

# Each would give another result if its statements ran one after the other.
AS_WRITTEN = {
    "a running sum": _of(
        """
for i in range(6):
    total: T.float32 = T.float32(0)
    for j in range(70):
        total += x[i, j]
        y[i, j] = total
""",
        x=(6, 70),
        y=(6, 70),
    ),
    "scratch that one row leaves to the next": _of(
        """
last = T.sblock_alloc_buffer((70,))
for j in range(70):
    last[j] = T.float32(0)
for i in range(6):
    for j in range(70):
        y[i, j] = x[i, j] - last[j]
    for j in range(70):
        last[j] = x[i, j]
""",
        x=(6, 70),
        y=(6, 70),
    ),
    "scratch that the next row stores over": _of(
        """
row = T.sblock_alloc_buffer((6,))
for i in range(6):
    for j in range(6):
        row[j] = x[i, j]
    row[i] = x[i, 0] + T.float32(1)
for j in range(6):
    y[j] = row[j]
""",
        x=(6, 6),
        y=(6,),
    ),
    "a step that reads what it may just have stored": _of(
        """
for i in range(1, 6):
    y[i] = y[i - 1] + x[i]
    z[i] = y[5 - i]
""",
        x=(6,),
        y=(6,),
        z=(6,),
    ),
    "a swap": _of("for i in range(70):\n    held = x[i]\n    x[i] = y[i]\n    y[i] = held", x=(70,), y=(70,)),
    "a store that only its condition keeps in bounds": _of(
        "for i in range(72):\n    if i < 70:\n        y[i] = x[i]", x=(70,), y=(70,)
    ),
    "an overwrite of a part": _of(
        "for i in range(70):\n    y[i] = x[i]\nfor i in range(30):\n    y[i] = T.float32(0)", x=(70,), y=(70,)
    ),
    "an argmax whose ties go to the last": _of(
        """
for i in range(6):
    best: T.float32 = T.float32("-inf")
    y[i] = -1
    for k in range(70):
        if x[i, k] >= best:
            best = x[i, k]
            y[i] = k
""",
        x=(6, 70),
        y=((6,), "int32"),
    ),
}
