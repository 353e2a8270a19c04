"""A call is right, or raises: for a built kernel and a saved one alike."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import tvm

import tunery
from tests.support import standin
from tests.support.fenced import fenced
from tests.support.indexed import EMBEDDING, HEAD, RANKS, SCALE, F, script
from tests.support.results import hints_for, loaded, result_for
from tests.support.samples import CPU, ROOT, sample
from tests.support.standin.handwritten import card_or_skip
from tunery_core.gpus import catalogue_device
from tunery_core.script.keys import workload_key

A100 = catalogue_device("a100", emulated=True)
TABLE = np.arange(16 * 32, dtype=F).reshape(16, 32)
FLAT_GATHER = """\
    flat = T.decl_buffer((24,), data=p1.data)
    for x in T.thread_binding(8, thread="threadIdx.x"):
        for row in range(4):
            p2[(row + 1) % 4, x] = flat[(row + 1) % 4 * 6 + T.Cast("int32", p0[x])]
"""


class Way:
    def __init__(self, name, folder):
        self.name, self._folder = name, folder
        saved = (TypeError, ValueError, IndexError, ArithmeticError)
        self.error = saved if name == "saved" else tunery.BadInput

    def kernel(self, text, as_written=False, **shape):
        device = A100 if self.name == "emulated" else CPU
        result = result_for(text, {"rule": f"{device.kind}_general"} if as_written else None, device, **shape)
        return loaded(result.save(self._folder)) if self.name == "saved" else result.build()

    def refuses(self, cause):
        return pytest.raises(self.error, match=cause)


@pytest.fixture(params=["built", "saved", "emulated"])
def way(request, tmp_path):
    return Way(request.param, tmp_path)


on_a_cpu = pytest.mark.parametrize("way", ["built", "saved"], indirect=True)


def test_a_size_at_which_the_function_leaves_its_arrays_is_refused(way):
    kernel, x, out = way.kernel(HEAD, n=8), fenced(np.ones(64, F)), fenced(np.zeros(16, F))
    for n, cause in [
        (17, r"argument 2 \(n\) is 17: argument 1 \(out\) would be written out of bounds"),
        (-1, r"argument 2 \(n\) is -1"),
        (2**32 + 2, r"argument 2 \(n\) is 4294967298, which int32 can't hold"),
        (2**64 + 2, r"argument 2 \(n\)"),
        (2.0, r"argument 2 \(n\) must be a number of type int32"),
    ]:
        with way.refuses(cause):
            kernel(x, out, n)
    for n in (0, np.True_, np.int64(9), 16):
        kernel(x, out, n)
        assert out.tolist() == [2] * int(n) + [0] * (16 - int(n))


def test_an_array_of_more_than_32_bits_of_elements_is_refused(way):
    kernel = way.kernel(SCALE, n=8)
    x, out = (np.lib.stride_tricks.as_strided(fenced(np.ones(2, F)), (2**32 + 2,), (4,)) for _ in "xo")
    with way.refuses(r"argument 0 \(x\) has more than 2\^31 - 1 elements"):
        kernel(x, out)


def test_an_intermediate_of_more_than_32_bits_of_elements_is_refused(way):
    kernel, x = (
        way.kernel(RANKS, as_written=True, n=64),
        np.random.default_rng(0).integers(-99, 99, 100, "int8"),
    )
    kernel(x, out := np.zeros(100, "int32"))
    greater = (x[:, None] < x).sum(1)
    assert (out == greater + greater[::-1]).all()
    for n in (46_341, 65_537):
        with way.refuses(rf"argument 0 \(x\) has {n} on axis 0: .* would pass 2\^31 - 1"):
            kernel(np.zeros(n, "int8"), np.zeros(n, "int32"))


@pytest.mark.parametrize("index", [16, -1, 2**32 + 2, 2**59, -(2**63)])
def test_an_index_outside_its_table_is_refused(way, index):
    kernel, table, out = way.kernel(EMBEDDING, n=4), fenced(TABLE), fenced(np.zeros((3, 32), F))
    with way.refuses(r"argument 0 \(ids\) gives .*out of bounds"):
        kernel(np.array([0, index, 15]), table, out)
    kernel(np.array([15, 0, 7]), table, out)
    assert (out == TABLE[[15, 0, 7]]).all()


@pytest.mark.parametrize(
    "index", ["ids[i]", 'T.Cast("int32", ids[i]) % 8 - 3', 'T.Cast("int8", ids[i] & 127) * T.int8(2)']
)
def test_a_narrow_index_below_zero_is_refused(way, index):
    arrays = {"ids": ("8", "int8"), "table": ("200", F), "out": ("8", F)}
    kernel = way.kernel(script(arrays, ("8", "S", f"out[i] = table[{index}]")))
    with way.refuses(r"argument 0 \(ids\) gives"):
        kernel(np.full(8, -56, "int8"), fenced(np.ones(200, F), at_end=False), np.zeros(8, F))


@pytest.mark.parametrize(
    ("index", "dtype", "worst"),
    [
        ("T.max(T.min(ids[i], 15) - j, 0)", "int32", -(2**31)),
        ("T.max(T.min(ids[i], 15) - j, 0)", "int64", -(2**63)),
        ("T.min(T.max(ids[i], 0) << 1, 15)", "int32", 2**31 - 1),
        ("T.min(T.max(ids[i], 0) * 3 // 4, 15)", "int32", 2**30),
    ],
)
@pytest.mark.every(3)
def test_an_index_that_overflows_within_its_clamp_is_refused(way, index, dtype, worst):
    arrays = {"ids": ("8", dtype), "table": ("16", F), "out": ("8, 8", F)}
    kernel, out = (
        way.kernel(script(arrays, ("8, 8", "SS", f"out[i, j] = table[{index}]"))),
        np.zeros((8, 8), F),
    )
    with way.refuses(r"argument 0 \(ids\) gives an index that overflows"):
        kernel(np.full(8, worst, dtype), fenced(np.ones(16, F)), out)
    for harmless in (1000, -1000):
        kernel(np.full(8, harmless, dtype), fenced(np.full(16, harmless, F)), out)
        assert (out == harmless).all()


def test_a_number_may_be_negative_but_no_length_may(way):
    arrays, x = {"x": ("8, 16", F), "out": ("8", F), "d": "int32"}, fenced(np.ones((8, 16), F))
    nest = ("8, 12 + d", "SR", "with T.init():", "    out[i] = T.float32(0)", "out[i] += x[i, j]")
    kernel, out = way.kernel(script(arrays, nest), d=4), np.zeros(8, F)
    kernel(x, out, -3)
    assert (out == 9).all()
    kernel(x, out, -12)
    assert (out == 0).all()
    with way.refuses(r"argument 2 \(d\) is -13: a length would be negative"):
        kernel(x, out, -13)


@on_a_cpu
def test_an_index_is_refused_from_any_thread(way):
    kernel, ids = way.kernel(EMBEDDING, n=50_000), np.zeros(50_000, int)
    for place in (0, -1) * 20:
        ids[place] = 16
        with way.refuses(r"argument 0 \(ids\) gives the index 16, .* argument 1 \(table\), of size 16"):
            kernel(ids, TABLE, np.empty((50_000, 32), F))
        ids[place] = 0


@on_a_cpu
def test_a_division_that_would_end_the_process_raises(way):
    arrays = dict.fromkeys(["a", "b", "out"], ("8", "int32"))
    kernel = way.kernel(script(arrays, ("8", "S", "out[i] = a[i] // b[i]")))
    a, out = np.full(8, -(2**31), "int32"), np.zeros(8, "int32")
    for divisor in (0, -1):
        with way.refuses(r"argument 1 \(b\)"):
            kernel(a, np.full(8, divisor, "int32"), out)
    kernel(a, np.full(8, 7, "int32"), out)
    assert (out == a // 7).all()


@on_a_cpu
@pytest.mark.parametrize(
    "value", ["i // (n - 1)", "T.if_then_else(i % (n - 1) == 0, x[i], 0)", "x[i // (n - 1)]"]
)
@pytest.mark.every(2)
def test_a_size_that_makes_a_divisor_zero_raises(way, value):
    arrays = dict.fromkeys(["x", "out"], ("n", "int32"))
    kernel = way.kernel(script(arrays, ("n", "S", f"out[i] = {value}"), sizes="n"), n=8)
    with way.refuses(r"divisor of 0|divide by zero"):
        kernel(np.ones(1, "int32"), np.ones(1, "int32"))


def test_arrays_of_the_wrong_kind_are_refused(way):
    kernel, memory = way.kernel(SCALE, n=8), np.ones(32, F)
    x, out, frozen = memory[:8], memory[8:16], np.broadcast_to(np.ones(8, F), 8)
    for arguments, cause in [
        ((x,), "takes 2 arguments"),
        ((x, memory[7:15]), r"argument 1 \(out\) is an output, and shares memory with argument 0 \(x\)"),
        ((x, x), "shares memory"),
        ((x, memory[8:17]), r"argument 1 \(out\) must have the shape \(8,\), not \(9,\)"),
        ((x, out[None]), r"argument 1 \(out\) must have 1 dimensions"),
        ((x.astype(float), out), r"argument 0 \(x\) has the wrong dtype: it must be float32, not float64"),
        ((memory[16::2], out), r"argument 0 \(x\) must be contiguous"),
        ((np.zeros(33, np.uint8)[1:].view(F), out), r"argument 0 \(x\)"),
        ((x.astype(">f4"), out), r"argument 0 \(x\) can't be passed"),
        ((x, frozen), r"argument 1 \(out\) is an output, but is read-only"),
        (([1.0] * 8, out), r"argument 0 \(x\) must be a NumPy, torch or TVM array"),
        ((None, out), r"argument 0 \(x\)"),
        ((torch._neg_view(torch.ones(8)), out), r"argument 0 \(x\) is a negated view"),
        ((torch.ones(8, device="meta"), out), r"argument 0 \(x\)"),
    ]:
        with way.refuses(cause):
            kernel(*arguments)
    assert (memory == 1).all()
    kernel(x[:0], out[:0])
    kernel(frozen, out)
    assert (out == 2).all()


def test_no_gradient_is_dropped(way):
    kernel, weights = way.kernel(SCALE, n=8), torch.nn.Parameter(torch.ones(8))
    for arguments, name in (((weights, torch.zeros(8)), "x"), ((torch.zeros(8), weights), "out")):
        with way.refuses(rf"\({name}\) needs a gradient"):
            kernel(*arguments)
    saved = torch.ones(8)
    loss = (weights * saved).sum()
    with torch.no_grad():
        kernel(weights, saved)
    assert saved.tolist() == [2] * 8
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        kernel(weights, out := torch.zeros(8))
    assert out.tolist() == [2] * 8


def test_an_index_is_checked_on_its_own_axis_in_a_schedule_that_reads_a_flat_view():
    """As the rules of a01a853 wrote every gather."""
    arrays = {"ids": ("8", "int64"), "table": ("4, 6", F), "out": ("4, 8", F)}
    result = result_for(script(arrays, ("4, 8", "SS", "out[i, j] = table[i, ids[j]]")), device=A100)
    flat = result.script.partition("    T.func_attr")[0] + FLAT_GATHER
    kernel, table, out = (
        result.model_copy(update={"script": flat}).build(),
        TABLE[:4, :6].copy(),
        np.zeros((4, 8), F),
    )
    kernel(ids := np.arange(8) % 6, table, out)
    assert (out == table[:, ids]).all()
    for index in (6, -1):
        with pytest.raises(tunery.BadInput, match=r"argument 0 \(ids\) gives .* out of bounds for axis 1"):
            kernel(np.full(8, index), table, out)


def test_a_library_checks_for_callers_in_any_language(tmp_path):
    main = tvm.runtime.load_module(str(result_for(HEAD, n=8).save(tmp_path).with_name("libkernel.so")))[
        "main"
    ]
    with pytest.raises(ValueError, match="argument 2 is 24"):
        main(fenced(np.ones(64, F)), fenced(np.zeros(16, F)), 24)


@pytest.mark.thorough
def test_weights_that_were_packed_for_one_result_are_refused_by_another():
    text = sample("conv2d_f16")
    packing = {hint["rstep"]: hint for hint in hints_for(text, A100) if hint.get("weight_transform")}
    results = [
        result_for(text, hint, A100).model_copy(update={"packing": {1: ""}}) for hint in packing.values()
    ]
    first, second = (result.build(packed=True) for result in results[:2])
    func = results[0].schedule().mod["main"]
    x, w, out = (np.ones([int(n) for n in p.shape], str(p.dtype)) for p in func.params)
    with pytest.raises(tunery.BadInput, match=r"argument 1 \(\w+, as this kernel packs it\)"):
        second(x, first.pack(1, w), out)
    second(x, results[1].build(packed=True).pack(1, w).copy(), out)
    assert out.max() == w.size / out.shape[-1]


FORKING = """
import os, signal, sys, time
import numpy as np
from tests.support.indexed import SCALE
from tests.support.results import loaded, result_for

result = result_for(SCALE, n=1 << 20)
assert "T.parallel" in result.script
kernel = result.build() if sys.argv[1] == "built" else loaded(result.save(sys.argv[2]))
x, out = np.ones(1 << 20, "float32"), np.zeros(1 << 20, "float32")
kernel(x, out)
for leave, pause in ((sys.exit, 0), (os._exit, 0.1)):
    # Long enough for the workers to fall asleep.
    time.sleep(1)
    if pause:
        clock = time.monotonic
        time.monotonic = lambda parent=os.getpid(): clock() + pause * (os.getpid() != parent)
    if not (child := os.fork()):
        signal.alarm(30)
        kernel(out, x)
        leave(int(x[-1]))
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
kernel(out, x)
print(int(x[0]))
"""


@on_a_cpu
@pytest.mark.thorough
def test_a_parallel_kernel_runs_in_a_forked_child(way, tmp_path):
    """Its second fork seems too slow for the child to take a new pool."""
    done = subprocess.run(
        [sys.executable, "-c", FORKING, way.name, tmp_path], cwd=ROOT, capture_output=True, text=True
    )
    assert done.stdout.split() == ["4", "4", "4"], done.stderr


STOPPED = """
import numpy as np, tunery
from tests.support.indexed import EMBEDDING

kernel = tunery.tune(EMBEDDING, "cuda", shape={"n": 4}, trials=1).build()
for index in (15, 16):
    kernel(np.array([0, index]), np.ones((16, 32), "float32"), out := np.zeros((2, 32), "float32"))
    print(out.sum(), flush=True)
"""


@pytest.mark.parametrize("card", ["stand-in", "real"])
@pytest.mark.thorough
def test_an_index_out_of_bounds_stops_a_gpus_kernel(card, tmp_path):
    """In a process of its own, which loses its context."""
    machine = standin.environment(tmp_path) if card == "stand-in" else card_or_skip() and {}
    program = [sys.executable, "-c", STOPPED]
    done = subprocess.run(program, env=os.environ | machine, cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.split() == ["64.0"] and "BadInput: argument 0 (ids) gives an index" in done.stderr


@pytest.mark.parametrize("field", ["script", "definition"])
def test_no_python_of_a_servers_is_run(field, tmp_path):
    result = result_for(SCALE, n=8)
    planted = f"{getattr(result, field)}\n    open({str(tmp_path / 'ran')!r}, 'w')\n"
    forged = result.model_copy(update={field: planted})
    rekeyed = forged.model_copy(update={"workload": workload_key(forged.definition)})
    for use in (
        forged.build,
        rekeyed.build,
        lambda: rekeyed.save(tmp_path),
        *[forged.schedule] * (field == "script"),
    ):
        with pytest.raises(tunery.BadInput, match=r"result made|workload "):
            use()
    assert not (tmp_path / "ran").exists()
