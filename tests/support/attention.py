"""Attention as plain loops in many spellings, with inputs and with NumPy's answer."""

from dataclasses import dataclass

import numpy as np

from tests.support.samples import function
from tunery_core.ir import numpy_dtype

LOWEST = -3.4028234663852886e38
PAGE = 8


def _block(name, axes, line, reduced=None, start=None):
    """`axes` and `reduced` map each iterator to its extent."""
    loops = axes | (reduced or {})
    kinds = "S" * len(axes) + "R" * len(reduced or {})
    names, outer = ", ".join(loops), ", ".join(f"{axis}_" for axis in loops)
    init = f"        with T.init():\n            {line.partition(' = ')[0]} = {start}\n" if reduced else ""
    return (
        f"for {outer} in T.grid({', '.join(map(str, loops.values()))}):\n"
        f'    with T.sblock("{name}"):\n        {names} = T.axis.remap("{kinds}", [{outer}])\n{init}'
        f"        {line}\n"
    )


@dataclass(frozen=True)
class Case:
    batch: int = 1
    kv_heads: int = 2
    group: int = 2
    queries: int = 70
    keys: int = 70
    depth: int = 32
    width: int = 32
    dtype: str = "float32"
    # "heads" first, "tokens" first, keys "turned", or "paged".
    layout: str = "heads"
    # Any of "causal", "early" (the first rows see nothing), "window", "lengths", "boolean" and "bias".
    masks: tuple = ("causal",)
    hidden: float = LOWEST
    additive: bool = False
    cap: float = 0
    scale: float = 0.25
    # The weights are a "quotient", times a "reciprocal", or "deferred": the result is divided.
    spelling: str = "quotient"
    rounds_weights: bool = True
    symbolic: bool = False
    window: int = 19

    @property
    def shape(self):
        return {"n": self.keys} if self.symbolic else {}

    def _shapes(self, keys):
        b, g, h, m, pages = (
            self.batch,
            self.kv_heads,
            self.kv_heads * self.group,
            self.queries,
            -(-self.keys // PAGE),
        )
        d, w = self.depth, self.width
        q, k, v, out = {
            "heads": [(b, h, m, d), (b, g, keys, d), (b, g, keys, w), (b, h, m, w)],
            "tokens": [(b, m, h, d), (b, keys, g, d), (b, keys, g, w), (b, m, h, w)],
            "turned": [(b, h, m, d), (b, g, d, keys), (b, g, keys, w), (b, h, m, w)],
            "paged": [(b, h, m, d), (b * pages + 3, PAGE, g, d), (b * pages + 3, PAGE, g, w), (b, h, m, w)],
        }[self.layout]
        found = {"Q": (q, self.dtype), "K": (k, self.dtype), "V": (v, self.dtype)}
        extra = {
            "lengths": ((b,), "int32"),
            "boolean": ((b, keys), "bool"),
            "bias": ((h, m, keys), "float32"),
        }
        found |= {"table": ((b, pages), "int32")} if self.layout == "paged" else {}
        return (
            found | {name: extra[name] for name in extra if name in self.masks} | {"out": (out, self.dtype)}
        )

    @property
    def script(self):
        n, g, kv = "n" if self.symbolic else self.keys, self.group, f"h // {self.group}"
        rows = {"b": self.batch, "h": self.kv_heads * g, "i": self.queries}
        scores, outputs, row, at = rows | {"j": n}, rows | {"c": self.width}, "[b, h, i]", "[b, h, i, j]"
        page = f"table[b, j // {PAGE}], j % {PAGE}, {kv}"
        q, k, v, out = {
            "heads": ("b, h, i, d", f"b, {kv}, j, d", f"b, {kv}, j, c", "b, h, i, c"),
            "tokens": ("b, i, h, d", f"b, j, {kv}, d", f"b, j, {kv}, c", "b, i, h, c"),
            "turned": ("b, h, i, d", f"b, {kv}, d, j", f"b, {kv}, j, c", "b, h, i, c"),
            "paged": ("b, h, i, d", f"{page}, d", f"{page}, c", "b, h, i, c"),
        }[self.layout]
        # TVM compares only integers of one width, and a symbolic length has 64 bits.
        i, length = (f'T.Cast("int64", {x})' if self.symbolic else x for x in ("i", "lengths[b]"))
        place = f"{i} + ({n} - {self.queries})"
        hidden = f"T.float32({self.hidden})".replace("-inf", '"-inf"')
        tests = {"causal": f"j <= {place}", "early": f"j < {i} - 2", "window": f"{place} - j < {self.window}"}
        tests |= {"lengths": f"j < {length}", "boolean": "boolean[b, j]"}
        score = f"dots{at} * T.float32({self.scale})"
        score = f"T.float32({self.cap}) * T.tanh({score} / T.float32({self.cap}))" if self.cap else score
        score += " + bias[h, i, j]" * ("bias" in self.masks)
        if seen := " and ".join(tests[mask] for mask in self.masks if mask in tests):
            added = f"{score} + T.if_then_else({seen}, T.float32(0), {hidden})"
            score = added if self.additive else f"T.Select({seen}, {score}, {hidden})"
        weight = {"quotient": f"powers{at} / total{row}", "deferred": f"powers{at}"}
        weight = weight.get(self.spelling, f"powers{at} * (T.float32(1) / total{row})")
        weight = f'T.Cast("float32", T.Cast("{self.dtype}", {weight}))' if self.rounds_weights else weight
        result = "mixed[b, h, i, c]" + f" / total{row}" * (self.spelling == "deferred")
        held = {
            "dots": scores,
            "scores": scores,
            "top": rows,
            "powers": scores,
            "total": rows,
            "mixed": outputs,
        }
        body = "".join(f"{x} = T.sblock_alloc_buffer({_text(axes.values())})\n" for x, axes in held.items())
        zero, product = "T.float32(0)", f'T.Cast("float32", Q[{q}]) * T.Cast("float32", K[{k}])'
        body += _block("dots", scores, f"dots{at} = dots{at} + {product}", {"d": self.depth}, zero)
        body += _block("scores", scores, f"scores{at} = {score}")
        body += _block(
            "top", rows, f"top{row} = T.max(top{row}, scores{at})", {"j": n}, f"T.float32({LOWEST})"
        )
        body += _block("powers", scores, f"powers{at} = T.exp(scores{at} - top{row})")
        body += _block("total", rows, f"total{row} = total{row} + powers{at}", {"j": n}, zero)
        mixing = f'mixed[b, h, i, c] = mixed[b, h, i, c] + ({weight}) * T.Cast("float32", V[{v}])'
        body += _block("mixed", outputs, mixing, {"j": n}, zero)
        body += _block("out", outputs, f'out[{out}] = T.Cast("{self.dtype}", {result})')
        parameters = (
            f'{x}: T.Buffer({_text(shape)}, "{dtype}")' for x, (shape, dtype) in self._shapes(n).items()
        )
        return 'n = TypeVar("n")\n' * self.symbolic + function(", ".join(parameters), body)

    def arguments(self, rng):
        """By name. The output is NaN, the pages are shuffled, and the first sequence may be empty."""
        shapes = self._shapes(self.keys)
        found = {
            x: rng.standard_normal(shape).astype(numpy_dtype(dtype)) for x, (shape, dtype) in shapes.items()
        }
        if "table" in found:
            pages = rng.permutation(len(found["K"]))[: found["table"].size]
            found["table"] = pages.reshape(found["table"].shape).astype("int32")
        if "lengths" in found:
            found["lengths"] = rng.integers(1, self.keys + 1, self.batch, "int32")
            found["lengths"][0] *= rng.random() < 0.7
        if "boolean" in found:
            found["boolean"] = (rng.random((self.batch, self.keys)) < 0.7) & (
                np.arange(self.keys) > rng.integers(-4, 4)
            )
        found["out"][...] = np.nan
        return found

    def expected(self, given):
        q, k, v = (given[name].astype(np.float64) for name in "QKV")
        if self.layout == "paged":
            k, v = (x[given["table"]].reshape(self.batch, -1, *x.shape[2:])[:, : self.keys] for x in (k, v))
        q = q.swapaxes(1, 2) if self.layout == "tokens" else q
        k, v = (x.swapaxes(1, 2) if self.layout in ("tokens", "paged") else x for x in (k, v))
        k = k if self.layout == "turned" else k.swapaxes(2, 3)
        scores = q @ k.repeat(self.group, 1) * self.scale
        scores = self.cap * np.tanh(scores / self.cap) if self.cap else scores
        scores = scores + given.get("bias", 0)
        i, j = np.arange(self.queries)[:, None], np.arange(self.keys)
        behind = i + self.keys - self.queries - j
        tests = {"causal": behind >= 0, "early": j < i - 2, "window": behind < self.window}
        tests |= {"lengths": j < given["lengths"][:, None, None, None]} if "lengths" in given else {}
        tests |= {"boolean": given["boolean"][:, None, None]} if "boolean" in given else {}
        seen = np.ones_like(scores, bool)
        for mask in set(self.masks) & tests.keys():
            seen &= tests[mask]
        scores = np.where(seen, scores, self.hidden + scores * self.additive)
        with np.errstate(invalid="ignore"):
            powers = np.exp(scores - np.maximum(scores.max(-1, keepdims=True), LOWEST))
            out = powers / powers.sum(-1, keepdims=True) @ v.repeat(self.group, 1)
        return out.swapaxes(1, 2) if self.layout == "tokens" else out

    def check(self, given):
        """The error is that of rounding the weights and the result, or else of float32."""
        step = {"float16": 2**-10, "bfloat16": 2**-7}.get(self.dtype, 0)
        # Beside a mask of -1e4, a score keeps only three decimals.
        coarse = 2e-3 * (self.additive and self.hidden == -1e4)
        tolerance = {"rtol": step + 1e-5, "atol": 2e-5 + coarse + 1.5 * step * self.rounds_weights}
        np.testing.assert_allclose(given["out"].astype(np.float64), self.expected(given), **tolerance)


def _text(extents):
    return f"({', '.join(map(str, extents))},)"


def random_case(rng, dtypes):
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    queries, depth = pick(1, 1, 3, 17, 40, 64, 70, 130), pick(32, 32, 64, 64, 80, 96, 128, 256, 24, 20)
    keys = pick(2, 31, 64, 97, 128, 200, 261) if queries < 5 else queries + pick(0, 0, 5, 58, 130)
    masks = pick((), ("causal",), ("causal",), ("causal", "window"), ("window",), ("early",), ("lengths",))
    layout = pick("heads", "heads", "tokens", "turned", "paged")
    masks += ("lengths",) * (layout == "paged" and "lengths" not in masks) + pick(
        (), (), ("boolean",), ("bias",)
    )
    small = queries * depth > 5000
    return Case(
        batch=1 if small else pick(1, 2, 3),
        kv_heads=pick(1, 2),
        group=pick(1, 2) if small else pick(1, 2, 3, 4, 8),
        queries=queries,
        keys=keys,
        depth=depth,
        width=pick(depth, depth, depth, 48),
        dtype=pick(*dtypes),
        layout=layout,
        masks=masks,
        hidden=pick(LOWEST, LOWEST, -np.inf, -1e4),
        additive=pick(False, False, True),
        cap=pick(0, 0, 0, 2.5),
        scale=pick(depth**-0.5, 0.25),
        spelling=pick("quotient", "reciprocal", "deferred"),
        rounds_weights=pick(True, True, False),
        symbolic=layout != "paged" and pick(False, False, True),
        window=pick(7, 40, 100),
    )
