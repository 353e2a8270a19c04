"""A small Llama-like decoder with 4-bit weights, built by a dlight pipeline with one line of Tunery's.

python examples/llama.py              # writes the kernels that have no result to misses.py
tunery tune misses.py --target cpu --trials 8
python examples/llama.py              # builds with them, and generates
python examples/llama.py --compare    # and with dlight alone, which takes minutes to compile
"""

import math
import sys
from dataclasses import dataclass

import numpy as np
import tvm
from tvm import relax, te, tirx
from tvm.relax.frontend import nn
from tvm.relax.frontend.nn import op
from tvm.s_tir import dlight

import tunery

# A word holds eight weights, lowest bits first, and a scale serves 32. A code of 7 stands for 0.
PER_WORD, GROUP, ZERO = 8, 32, 7
# The tokens of one call, and those in the cache after it.
SIZES = {"tokens": [8, 64], "total": 128}


@dataclass(frozen=True)
class Config:
    vocabulary: int = 4096
    width: int = 512
    hidden: int = 1408
    layers: int = 4
    heads: int = 8
    kv_heads: int = 2
    dtype: str = "float32"


def dequantized(words, scales, row, k):
    code = (words[row, k // PER_WORD] >> (k % PER_WORD * 4).astype("uint32")) & tirx.const(15, "uint32")
    return (code.astype(scales.dtype) - tirx.const(ZERO, scales.dtype)) * scales[row, k // GROUP]


class Quantized(nn.Module):
    def __init__(self, rows, columns, dtype):
        self.words = nn.Parameter((rows, columns // PER_WORD), "uint32")
        self.scales = nn.Parameter((rows, columns // GROUP), dtype)

    def forward(self, x):
        def linear(x, words, scales):
            (tokens, columns), rows = x.shape, words.shape[0]
            w = te.compute((rows, columns), lambda n, k: dequantized(words, scales, n, k), "dequantize")
            k = te.reduce_axis((0, columns), "k")
            return te.compute((tokens, rows), lambda t, n: te.sum(x[t, k] * w[n, k], k), "matmul")

        return op.tensor_expr_op(linear, "dequantize_matmul", [x, self.words, self.scales])

    def rows(self, ids):
        def take(ids, words, scales):
            shape = (ids.shape[0], words.shape[1] * PER_WORD)
            return te.compute(shape, lambda t, k: dequantized(words, scales, ids[t], k), "take")

        return op.tensor_expr_op(take, "dequantize_take", [ids, self.words, self.scales])


def rope(x, total):
    """`x` has the last of `total` tokens."""
    tokens, _, depth = x.shape
    half = depth // 2

    def rotated(t, h, d):
        angle = (total - tokens + t).astype("float32") / te.power(
            1e4, (d % half * 2).astype("float32") / depth
        )
        other = tirx.if_then_else(d < half, -x[t, h, d + half], x[t, h, d - half])
        return te.cos(angle).astype(x.dtype) * x[t, h, d] + te.sin(angle).astype(x.dtype) * other

    return te.compute(x.shape, rotated, "rope")


def causal_scores(q, keys):
    (tokens, heads, depth), (total, kv_heads, _) = q.shape, keys.shape
    d, shape, group = te.reduce_axis((0, depth), "d"), (heads, tokens, total), heads // kv_heads
    dots = te.compute(shape, lambda h, t, s: te.sum(q[t, h, d] * keys[s, h // group, d], d), "dots")
    scale, hidden = tirx.const(1 / math.sqrt(int(depth)), q.dtype), tirx.min_value(q.dtype)
    return te.compute(
        shape, lambda h, t, s: tirx.Select(s <= total - tokens + t, dots[h, t, s] * scale, hidden), "scores"
    )


def weighted_values(weights, values):
    (heads, tokens, total), (_, kv_heads, depth) = weights.shape, values.shape
    s, group = te.reduce_axis((0, total), "s"), heads // kv_heads
    return te.compute(
        (tokens, heads, depth), lambda t, h, d: te.sum(weights[h, t, s] * values[s, h // group, d], s), "mix"
    )


class Layer(nn.Module):
    def __init__(self, c):
        self.heads, self.kv_heads, self.depth = c.heads, c.kv_heads, c.width // c.heads
        self.attention_norm = nn.RMSNorm(c.width, -1, bias=False, dtype=c.dtype)
        self.qkv = Quantized((c.heads + 2 * c.kv_heads) * self.depth, c.width, c.dtype)
        self.keys = nn.KVCache(256, [c.kv_heads, self.depth], c.dtype)
        self.values = nn.KVCache(256, [c.kv_heads, self.depth], c.dtype)
        self.out = Quantized(c.width, c.width, c.dtype)
        self.mlp_norm = nn.RMSNorm(c.width, -1, bias=False, dtype=c.dtype)
        self.gate_up = Quantized(2 * c.hidden, c.width, c.dtype)
        self.down = Quantized(c.width, c.hidden, c.dtype)

    def forward(self, x, total):
        qkv = op.reshape(self.qkv(self.attention_norm(x)), [x.shape[0], -1, self.depth])
        q, k, v = op.split(qkv, [self.heads, self.heads + self.kv_heads], axis=1)
        q, k = (op.tensor_expr_op(rope, "rope", [part, total]) for part in (q, k))
        self.keys.append(k)
        self.values.append(v)
        weights = op.softmax(op.tensor_expr_op(causal_scores, "scores", [q, self.keys.view(total)]))
        mixed = op.tensor_expr_op(weighted_values, "mix", [weights, self.values.view(total)])
        x = x + self.out(op.reshape(mixed, x.shape))
        gate, up = op.split(self.gate_up(self.mlp_norm(x)), 2, axis=1)
        return x + self.down(op.silu(gate) * up)


class Llama(nn.Module):
    def __init__(self, c):
        self.embedding = Quantized(c.vocabulary, c.width, c.dtype)
        self.layers = nn.ModuleList([Layer(c) for _ in range(c.layers)])
        self.norm = nn.RMSNorm(c.width, -1, bias=False, dtype=c.dtype)
        self.head = Quantized(c.vocabulary, c.width, c.dtype)

    def prefill(self, ids, total):
        """The logits that follow the last token."""
        x = self.embedding.rows(ids)
        for layer in self.layers:
            x = layer(x, total)
        last = op.tensor_expr_op(
            lambda x: te.compute((1, x.shape[1]), lambda _, k: x[x.shape[0] - 1, k]), "last_token", [x]
        )
        return self.head(self.norm(last))

    def decode(self, ids, total):
        return self.prefill(ids, total)


def exported(config):
    """The module, and random weights for it."""
    packed = {"$": {"param_mode": "packed", "effect_mode": "packed"}}
    spec = {
        name: {"ids": nn.spec.Tensor([tokens], "int32"), "total": int, **packed}
        for name, tokens in (("prefill", "tokens"), ("decode", 1))
    }
    mod, params = Llama(config).export_tvm(spec)
    rng = np.random.default_rng(0)

    def weight(name, param):
        if name.endswith("words"):
            return rng.integers(0, 2**32, param.shape, "uint32")
        size = 0.25 / math.sqrt(param.shape[1] * GROUP) if name.endswith("scales") else 1
        signs = rng.choice([-1, 1], param.shape)
        return (size * signs * rng.uniform(0.5, 1.5, param.shape)).astype(param.dtype)

    return mod, [weight(name, param) for name, param in params]


def scheduled(mod, target, *added):
    """An ordinary dlight pipeline. The `added` passes come before dlight's rules."""
    gpu, cpu = dlight.gpu, dlight.cpu
    rules = [gpu.Matmul(), gpu.GEMV(), gpu.Reduction(), gpu.GeneralReduction(), gpu.Fallback()]
    passes = [
        relax.transform.LegalizeOps(),
        relax.transform.AnnotateTIROpPattern(),
        relax.transform.FoldConstant(),
        relax.transform.FuseOps(),
        relax.transform.FuseTIR(),
        *added,
        dlight.ApplyDefaultSchedule(*rules if "gpu" in target.keys else [cpu.GEMV(), cpu.Reduction()]),
    ]
    with target:
        return tvm.transform.Sequential(passes)(mod.clone())


class Chat:
    """One sequence, with its cache."""

    def __init__(self, executable, weights):
        self.machine = relax.VirtualMachine(executable, tvm.cpu())
        self.weights = tvm.runtime.convert([tvm.runtime.tensor(weight) for weight in weights])
        self.reset()

    def reset(self):
        self.cache, self.total = self.machine["_initialize_effect"](), 0

    def logits(self, ids):
        self.total += len(ids)
        step = self.machine["prefill" if len(ids) > 1 else "decode"]
        ids, total = tvm.runtime.tensor(np.asarray(ids, "int32")), tvm.runtime.ShapeTuple([self.total])
        logits, self.cache = step(ids, total, self.cache, self.weights)
        return logits.numpy()[0]


def this_cpu():
    return tvm.target.Target({"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu()})


def generated(chat, tokens=8):
    """The logits after a prompt, and after each token that they pick."""
    logits = [chat.logits(np.arange(20))]
    while len(logits) < tokens:
        logits.append(chat.logits([logits[-1].argmax()]))
    return np.array(logits)


def main(config, compare):
    (mod, weights), target, reports = exported(config), this_cpu(), []
    added = tunery.apply_best(target, lower=False, shape=SIZES, misses="misses.py", report=reports.append)
    tuned = scheduled(mod, target, added)
    if misses := reports[0].misses:
        print(f"{len(misses)} kernels have no result; run `tunery tune misses.py --target cpu --trials 8`")
    # Any build would go on here. But LLVM takes minutes over dlight's matrix-vector products.
    if misses and not compare:
        return
    logits = generated(Chat(tvm.compile(tuned, target), weights))
    print("tokens:", *logits.argmax(1))
    if compare:
        plain = generated(Chat(tvm.compile(scheduled(mod, target), target), weights))
        np.testing.assert_allclose(logits, plain, atol=1e-4)
        print("The logits match those of dlight alone.")


if __name__ == "__main__":
    main(Config(), "--compare" in sys.argv)
