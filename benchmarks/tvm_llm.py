"""TVM's own kernels for language models, tuned on a real call's inputs, beside their stock builds.

Both are timed in turns on one thread, through their own checks of a call. Their results must match.
"""

import argparse
import dataclasses
import functools
import os
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
import tvm

import tunery
from benchmarks.tuner import race, use_threads
from benchmarks.tvm_llm_kernels import Call, Model, calls
from tunery_core.devices import local_cpu

# The heads of Llama 3.2 1B.
LLAMA = Model(query_heads=32, heads=8, width=64, batch=4, context=512, tokens=32, dtype="float16")
# An angle of some hundred radians loses digits, even in float32.
_TOLERANCES = {"float32": 5e-4, "float16": 5e-3}


def stock_build(call: Call) -> Any:
    """For this CPU's instructions, as Tunery's kernels are."""
    return tvm.tirx.build(call.func.with_attr("global_symbol", "main"), local_cpu(1).target)["main"]


def compare(call: Call, kernel: Callable[..., Any], stock: Callable[..., Any], dtype: str) -> None:
    got, expected = call.copies(), call.copies()
    kernel(*got)
    stock(*expected)
    for position in call.outputs:
        arrays = (side[position].numpy().astype("float64") for side in (got, expected))
        np.testing.assert_allclose(*arrays, rtol=_TOLERANCES[dtype], atol=_TOLERANCES[dtype], equal_nan=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(calls(LLAMA))}")
    parser.add_argument("--dtype", choices=list(_TOLERANCES), default=LLAMA.dtype)
    parser.add_argument("--trials", type=int, default=8)
    options = parser.parse_args()
    made = calls(dataclasses.replace(LLAMA, dtype=options.dtype))
    if unknown := set(options.names) - set(made):
        parser.error(f"there is no kernel {min(unknown)}")
    use_threads(1)
    print("| kernel | rule | stock, ms | Tunery, ms | speed |\n| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as home:
        os.environ["TUNERY_HOME"] = home
        for name in options.names or made:
            call = made[name]()
            result = tunery.tune(
                call.func, "cpu", shape=call.shape, inputs=call.arguments, trials=options.trials
            )
            assert isinstance(result, tunery.Result)
            stock, kernel = stock_build(call), result.build()
            compare(call, kernel, stock, options.dtype)
            theirs, ours = race([functools.partial(run, *call.copies()) for run in (stock, kernel)])
            print(f"| {name} | {result.rule} | {theirs:.4f} | {ours:.4f} | {theirs / ours:.2f} |", flush=True)


if __name__ == "__main__":
    main()
