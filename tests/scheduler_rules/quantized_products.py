"""Quantised products in many spellings, each with NumPy's own answer."""

import numpy as np
from tvm import te, tirx

from tests.scheduler_rules.tensor_products import script_of
from tunery_core.evaluate import shape_of
from tunery_core.ir import dtype_of, numpy_dtype

SIZES = [1, 2, 5, 13, 16, 33, 70]


def arguments_of(analysis, sizes=None, seed=0):
    """Integers take their whole range, and floats are eighths, so that few sums round."""
    rng, arguments = np.random.default_rng(seed), []
    for param in analysis.func.params:
        shape, dtype = shape_of(param, sizes or analysis.sizes), numpy_dtype(dtype_of(param))
        whole = rng.integers(2**32, size=shape) if dtype.kind in "iu" else rng.integers(-16, 17, shape) / 8
        arguments.append(np.asarray(whole).astype(dtype))
    return arguments


def integers(
    m, n, k, dtypes=("uint8", "int8"), flip=False, zeros=(None, None), batch=1, free=(), scaled=False
):
    """A zero point is None, a number, "one" for the tensor, or "each" for a row or a column."""
    a = te.placeholder((batch, m, k), dtypes[0], "a")
    b = te.placeholder((batch, n, k) if flip else (batch, k, n), dtypes[1], "b")
    za, zb = te.placeholder((m,), dtypes[0], "za"), te.placeholder((n,), dtypes[1], "zb")
    scale, r = te.placeholder((n,), "float32", "scale"), te.reduce_axis((0, k))

    def less(value, zero, points, at):
        value = value.astype("int32")
        if isinstance(zero, str):
            return value - points[at if zero == "each" else 0].astype("int32")
        return value - zero if zero else value

    def element(h, i, j):
        weight = b[h, j, r] if flip else b[h, r, j]
        return te.sum(less(a[h, i, r], zeros[0], za, i) * less(weight, zeros[1], zb, j), r)

    def oracle(a, b, za, zb, scale, _):
        def zero(kind, points):
            return {"each": points, "one": points[:1]}.get(kind, np.array([kind or 0]))

        total = (a - zero(zeros[0], za)[:, None]) @ ((b.swapaxes(1, 2) if flip else b) - zero(zeros[1], zb))
        return np.maximum(total * scale, 0) if scaled else total

    out = total = te.compute((batch, m, n), element, "total")
    if scaled:
        out = te.compute(
            total.shape, lambda *at: tirx.max(total(*at).astype("float32") * scale[at[2]], 0), "out"
        )
    return script_of([a, b, za, zb, scale], out, list(free)), oracle


def grouped(
    m,
    n,
    k,
    width=32,
    bits=4,
    word="uint8",
    flip=True,
    order="low",
    zero="middle",
    form="float",
    dtype="float32",
    free=(),
):
    """`zero` is "middle", "packed", "float" or "table".

    `form` is "float" activations, "dequantized" bytes, or "two sums" of bytes.
    """
    per, groups = 8 * np.dtype(word).itemsize // bits, -(-k // width)
    length, pairs = -(-k // per), 8 // bits
    x = te.placeholder((m, k), dtype if form == "float" else "int8", "x")
    w = te.placeholder((n, length) if flip else (length, n), word, "w")
    scale = te.placeholder((n, groups) if flip else (groups, n), dtype, "scale")
    shapes = {"packed": (n, -(-groups // pairs)), "table": (1 << bits,)}
    points = te.placeholder(shapes.get(zero, (n, groups)), "uint8" if zero == "packed" else dtype, "points")
    unit = te.placeholder((m, groups), dtype, "unit")

    def field(value, place):
        shifted = value >> (place * bits).astype(value.dtype)
        return (
            shifted & tirx.const((1 << bits) - 1, value.dtype)
            if bits < 8 * np.dtype(str(value.dtype)).itemsize
            else value
        )

    def centred(j, r, g, dtype):
        code = field(
            w[j, r // per] if flip else w[r // per, j], r % per if order == "low" else per - 1 - r % per
        )
        if zero == "table":
            return points[code.astype("int32")]
        if zero == "middle":
            return code.astype(dtype) - tirx.const(1 << bits - 1, dtype)
        return code.astype(dtype) - (
            field(points[j, g // pairs], g % pairs) if zero == "packed" else points[j, g]
        ).astype(dtype)

    def scale_of(j, g):
        return scale[j, g] if flip else scale[g, j]

    if form == "two sums":
        s, g = te.reduce_axis((0, width)), te.reduce_axis((0, groups))
        dots = te.compute(
            (m, n, groups),
            lambda i, j, g: te.sum(
                x[i, g * width + s].astype("int32") * centred(j, g * width + s, g, "int32"), s
            ),
            "dots",
        )
        out = te.compute(
            (m, n),
            lambda i, j: te.sum(
                dots[i, j, g].astype("float32")
                * unit[i, g].astype("float32")
                * scale_of(j, g).astype("float32"),
                g,
            ),
            "out",
        )
    else:
        r = te.reduce_axis((0, k))
        weights = te.compute(
            (n, k), lambda j, r: centred(j, r, r // width, dtype) * scale_of(j, r // width), "weights"
        )
        a = (
            x
            if form == "float"
            else te.compute((m, k), lambda i, r: x[i, r].astype(dtype) * unit[i, r // width], "a")
        )
        out = te.compute(
            (m, n), lambda i, j: te.sum(a[i, r].astype("float32") * weights[j, r].astype("float32"), r), "out"
        )

    def fields(array, count):
        return (array[:, :, None] >> bits * np.arange(count)) & (1 << bits) - 1

    def oracle(x, w, scale, points, unit, _):
        w, scale = (w, scale) if flip else (w.T, scale.T)
        codes = fields(w, per)[:, :, :: 1 if order == "low" else -1].reshape(len(w), -1)[:, :k]
        group = np.arange(k) // width
        points = fields(points, pairs).reshape(len(w), -1) if zero == "packed" else points
        centre = 1 << bits - 1 if zero == "middle" else 0 if zero == "table" else points[:, group]
        weights = ((points[codes] if zero == "table" else codes) - centre) * scale[:, group]
        return (x if form == "float" else x * unit[:, group]) @ weights.T

    return script_of([x, w, scale, points, unit], out, list(free)), oracle


def convolution(side, channels, outputs, stride, free=()):
    """3 by 3, channels last, and padded with the input's zero point."""
    x, w = (
        te.placeholder((1, side, side, channels), "uint8", "x"),
        te.placeholder((3, 3, channels, outputs), "int8", "w"),
    )
    zero, count = te.placeholder((1,), "uint8", "zero"), (side - 1) // stride + 1

    def padded(b, i, j, c):
        return tirx.if_then_else(tirx.all(i > 0, i <= side, j > 0, j <= side), x[b, i - 1, j - 1, c], zero[0])

    image = te.compute((1, side + 2, side + 2, channels), padded, "image")
    u, v, c = (te.reduce_axis((0, extent)) for extent in (3, 3, channels))

    def element(b, i, j, o):
        pixel = image[b, i * stride + u, j * stride + v, c].astype("int32") - zero[0].astype("int32")
        return te.sum(pixel * w[u, v, c, o].astype("int32"), [u, v, c])

    def oracle(x, w, zero, _):
        windows = np.lib.stride_tricks.sliding_window_view(
            np.pad(x[0] - zero, ((1, 1), (1, 1), (0, 0))), (3, 3), (0, 1)
        )
        return np.einsum("ijcuv,uvco->ijo", windows[::stride, ::stride], w)

    return script_of([x, w, zero], te.compute((1, count, count, outputs), element, "out"), list(free)), oracle


def random_product(rng, shape):
    """Its rows, or its columns, may be symbolic: `shape` then gets their number."""
    m, n = rng.choice(SIZES), rng.choice(SIZES[1:])
    if rng.random() < 0.3:
        shape["m"], m = m, te.var("m", "int32")
    elif rng.random() < 0.15:
        shape["n"], n = n, te.var("n", "int32")
    free, kind = rng.choice([(), (1,), (1, 2, 3), (1, 2, 3)]), rng.random()
    if kind < 0.1:
        shape.clear()
        return convolution(
            rng.choice([3, 6]), rng.choice([3, 8, 20]), rng.choice(SIZES[1:]), rng.choice([1, 2]), free[:1]
        )
    if kind < 0.4:
        dtypes = [rng.choice(["uint8", "int8"]) for _ in "ab"]
        zeros = [rng.choice([None, None, 7, "one", "each"]) for _ in "ab"]
        k = rng.choice([2, 7, 16, 64, 133])
        return integers(
            m, n, k, dtypes, rng.random() < 0.5, zeros, rng.choice([1, 2]), free, rng.random() < 0.4
        )
    form, width = (
        rng.choice(["float", "float", "dequantized", "two sums"]),
        rng.choice([8, 16, 20, 32, 64, 128]),
    )
    k = width * rng.choice([2, 3, 18, 33]) - (0 if form == "two sums" else rng.choice([0, 0, 3, width // 2]))
    zero = rng.choice(["middle", "packed", *["float", "table"] * (form == "float")])
    word, order = (
        rng.choice(["uint8", "uint8", "uint32", "int32", "uint16"]),
        rng.choice(["low", "low", "high"]),
    )
    bits, dtype = (
        rng.choice([1, 2, 4, 4, 8]),
        rng.choice(["float32", "float16", "float32" if zero == "float" else "bfloat16"]),
    )
    # In 16 bits the script rounds a scaled byte, and NumPy would not.
    dtype = "float32" if bits == 8 or form == "dequantized" else dtype
    return grouped(m, n, k, width, bits, word, rng.random() < 0.7, order, zero, form, dtype, free)
