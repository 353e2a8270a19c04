"""`apply_best(lower=False)`: what it puts in a function's place, and what it leaves alone."""

import re

import numpy as np
import pytest
import tvm
import tvm_ffi
from numpy.testing import assert_allclose, assert_array_equal
from tvm import relax, tirx
from tvm.relax import op

import tunery
from tests.support.models import relax_module, run
from tests.support.pipelines import Shelf, replaced
from tests.support.samples import CPU
from tunery_backends import calling
from tunery_core.ir import same
from tunery_core.script.parse import parse

RNG = np.random.default_rng(0)
SUMS = """
rows = TypeVar("rows")
depth = TypeVar("depth")
@T.prim_func(s_tir=True)
def sums(x: T.Buffer((rows, depth)), gain: T.float32, skip: T.int64, y: T.Buffer((rows,))):
    for i, k in T.grid(rows, depth - skip):
        with T.sblock("y"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                y[vi] = T.float32(0)
            y[vi] = y[vi] + x[vi, vk + skip] * gain
"""
FILL = """
m = TypeVar("m")
n = TypeVar("n")
@T.prim_func(s_tir=True)
def fill(y: T.Buffer((m, n), "float32")):
    for i, j in T.grid(m, n):
        with T.sblock("y"):
            vi, vj = T.axis.remap("SS", [i, j])
            y[vi, vj] = T.float32(12345)
"""
AXPY = """
@T.prim_func(s_tir=True)
def axpy(x: T.Buffer((64,), "float32"), y: T.Buffer((64,), "float32")):
    for i in range(64):
        with T.sblock("y"):
            vi = T.axis.spatial(64, i)
            y[vi] = x[vi] * x[vi] + T.float32(-1)
"""
SHIFT = """
@T.prim_func(s_tir=True)
def shift(xs: T.handle, ys: T.handle, by: T.int32):
    T.func_attr({"tirx.is_scheduled": True})
    n, x_offset, y_offset = T.int32(), T.int64(), T.int32()
    x = T.match_buffer(xs, (n,), elem_offset=x_offset)
    y = T.match_buffer(ys, (n,), elem_offset=y_offset)
    assert by != 0, "not by 0"
    for i in T.serial(n):
        y[i] = x[i] + T.Cast("float32", by)
"""


def tensors(*arrays):
    return [tvm.runtime.tensor(x) if isinstance(x, np.ndarray) else x for x in arrays]


def test_only_the_body_of_a_function_that_has_a_result_changes():
    shelf, func = Shelf(CPU), parse(SUMS).with_attrs({"global_symbol": "outside", "theirs": [1, "a"]})
    native = parse(AXPY.replace("x[vi] * x[vi]", 'T.call_pure_extern("float32", "cbrtf", x[vi])'))
    mod = relax_module(op.exp, x=[3]).with_attr("system", "theirs")
    mod.update(tvm.IRModule({"sums": func, "private": func.without_attr("global_symbol")}))
    mod.update(tvm.IRModule({"axpy": parse(AXPY), "native": native.with_attr("global_symbol", "native")}))
    shelf.add(SUMS, rows=8, depth=64, skip=2)
    before, (after, report) = mod.script(), replaced(mod, shelf)

    assert mod.script() == before and dict(after.attrs) == dict(mod.attrs)
    assert all(after[name].same_as(mod[name]) for name in ("main", "axpy", "native"))
    assert set(after.get_global_vars()) == set(mod.get_global_vars())
    assert list(after["sums"].params) == list(func.params) and after["sums"].attrs["tirx.is_scheduled"]
    assert all(same(after["sums"].attrs[name], value) for name, value in func.attrs.items())
    assert "global_symbol" not in after["private"].attrs and not same(after["private"].body, func.body)
    problems = {kernel.name: kernel.problem for kernel in report.misses}
    assert problems.keys() == {"axpy", "native"} and "call_pure_extern" in problems["native"]

    again, second = replaced(after, shelf)
    assert same(again, after) and {kernel.name for kernel in second.kernels} == {"axpy", "native"}


@pytest.mark.thorough
def test_it_is_right_at_every_size_or_raises_also_after_being_saved_and_narrowed():
    shelf = Shelf(CPU)
    shelf.add(SUMS, rows=1, depth=512, skip=0)
    shelf.add(SUMS, rows=64, depth=8, skip=2)
    mod, _ = replaced(tvm.IRModule({"sums": parse(SUMS)}), shelf)
    loaded = tvm.ir.load_json(tvm.ir.save_json(mod))
    for own in loaded, tirx.transform.ForceNarrowIndexToInt32()(mod):
        kernel = tirx.build(own, "llvm")["sums"]
        for rows, depth, skip in (1, 700, 0), (67, 9, 4), (3, 5, 5), (0, 4, 1), (2, 0, 0):
            x = RNG.standard_normal((rows, depth), "float32")
            arguments = tensors(x, 1.5, skip, np.ones(rows, "float32"))
            kernel(*arguments)
            assert_allclose(arguments[-1].numpy(), x[:, skip:].sum(1) * 1.5, atol=1e-4)
    kernel, (x, y) = tirx.build(loaded, "llvm")["sums"], tensors(np.ones((2, 4), "f"), np.ones(2, "f"))
    for skip, cause in (-1, "out of bounds"), (5, "negative"), (2**32 + 1, r"past 2\^31"):
        with pytest.raises(ValueError, match=cause):
            kernel(x, 1.0, skip, y)


def test_it_picks_the_size_that_a_saved_loader_picks():
    shelf, tuned = Shelf(CPU), [(1, 4), (4, 64), (9, 4), (16, 16), (64, 4)]
    for number, (m, n) in enumerate(tuned):
        shelf.add(FILL, m=m, n=n)
        # Each says which it is. The first and the last are one script.
        script = shelf.results[0].script.replace("12345", "0")
        script = shelf.results[-1].script.replace("12345", str(number)) if number % 4 else script
        shelf.results[-1] = shelf.results[-1].model_copy(update={"script": script})
    mod, report = replaced(tvm.IRModule({"fill": parse(FILL)}), shelf)
    assert [tuple(result.shape.values()) for result in report.kernels[0].results] == tuned
    kernel, picks = tirx.build(mod, "llvm")["fill"], []
    kernels = {sizes: lambda _, n=number: picks.append(n % 4) for number, sizes in enumerate(tuned)}
    loader = calling.nearest(kernels, [(0, 0), (0, 1)])
    for shape in ((m, n) for m in (1, 2, 3, 6, 8, 12, 24, 32, 200) for n in (1, 4, 8, 16, 32, 100)):
        (y,) = tensors(np.full(shape, -1, "float32"))
        kernel(y), loader(y)
        assert_array_equal(y.numpy(), picks[-1])
    assert set(picks) == {0, 1, 2, 3}


def test_for_plain_llvm_it_keeps_its_instructions_and_its_neighbours_keep_theirs(tmp_path):
    def body(x):
        builder = relax.BlockBuilder.current()
        scripts = {"axpy": AXPY, "other": AXPY.replace("x[vi] * x[vi]", "x[vi] * x[0]")}
        kernels = (builder.add_func(parse(s).without_attr("global_symbol"), n) for n, s in scripts.items())
        return relax.Tuple([relax.call_tir(kernel, [x], x.ty) for kernel in kernels])

    def outputs(library):
        return [out.numpy() for out in relax.VirtualMachine(library, tvm.cpu())["main"](*tensors(x))]

    # Its square less 1 shows whether the product was rounded.
    shelf, mod, x = Shelf(CPU), relax_module(body, x=[64]), np.full(64, 1 + 2**-13, "float32")
    shelf.add(AXPY)
    shelf.results[0].build()(x, verified := np.zeros_like(x))
    plain, built = outputs(tvm.compile(mod, "llvm")), tvm.compile(replaced(mod, shelf)[0], "llvm")
    assert (verified != plain[0]).all() == (CPU.isa in ("avx2", "avx512"))
    built.export_library(str(tmp_path / "both.so"))
    for library in built, tvm.runtime.load_module(str(tmp_path / "both.so")):
        assert_array_equal(outputs(library), [verified, plain[1]])


def test_a_relax_function_that_is_compiled_finds_it():
    def body(x):
        kernel = relax.BlockBuilder.current().add_func(parse(AXPY).without_attr("global_symbol"), "axpy")
        return relax.call_tir(kernel, [x], x.ty)

    shelf, x = Shelf(CPU), np.arange(64, dtype="float32")
    shelf.add(AXPY)
    built = relax.build(replaced(relax_module(body, x=[64]), shelf)[0], "llvm", exec_mode="compiled")
    assert_array_equal(relax.VirtualMachine(built, tvm.cpu())["main"](*tensors(x)).numpy(), x * x - 1)


@pytest.mark.parametrize("narrowed", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_an_output_that_shares_memory_is_refused(narrowed):
    shelf, (whole,) = Shelf(CPU), tensors(np.arange(40, dtype="float32"))
    shelf.add(SHIFT, n=16)
    mod, _ = replaced(tvm.IRModule({"shift": parse(SHIFT)}), shelf)
    kernel = tirx.build(tirx.transform.ForceNarrowIndexToInt32()(mod) if narrowed else mod, "llvm")["shift"]

    def shift(size, *starts):
        kernel(*(whole._create_view([size], "float32", 4 * start) for start in starts), 1)

    for starts in (0, 0), (0, 19), (19, 0):
        with pytest.raises(ValueError, match="argument 1 is an output, and shares memory with argument 0"):
            shift(20, *starts)
    shift(0, 3, 3), shift(20, 0, 20), shift(20, 20, 0)
    assert_array_equal(whole.numpy(), [*range(2, 22), *range(1, 21)])


@pytest.mark.parametrize("thread", ["", 'thread_binding(n, thread="threadIdx.x")'])
def test_a_runtimes_kernel_takes_views_and_an_assertion_stays(thread):
    script = SHIFT.replace("serial(n)", thread or "serial(n)")
    shelf, mod = Shelf(CPU), tvm.IRModule({"shift": parse(script)})
    shelf.add(script, n=16)
    kernel, (x, y) = (
        tirx.build(replaced(mod, shelf)[0], "llvm")["shift"],
        tensors(np.arange(40, dtype="f"), np.zeros(40, "f")),
    )
    view = tvm.runtime.Tensor._create_view
    kernel(view(x, [33], "float32", 12), view(y, [33], "float32", 4), 2)
    assert_array_equal(y.numpy(), [0, *range(5, 38), *[0] * 6])
    with pytest.raises(Exception, match="not by 0"):
        kernel(x, y, 0)


def test_in_a_model_a_reshape_stays_a_view_and_an_index_is_checked(tmp_path):
    def body(x, picks):
        return op.exp(op.reshape(relax.BlockBuilder.current().emit(op.take(x, picks, 0)), [-1]))

    picks = relax.TensorType([tirx.Var("tokens", "int64")], "int32")
    lowering = [relax.transform.LegalizeOps(), relax.transform.AnnotateTIROpPattern()]
    mod, shelf = tvm.transform.Sequential(lowering)(relax_module(body, x=[9, 4], picks=picks)), Shelf(CPU)
    replaced(mod, shelf, misses=tmp_path / "misses.py", shape={"tokens": 5})
    shelf.add_file(tmp_path / "misses.py")
    mod, report = replaced(mod, shelf)
    assert {kernel.name for kernel in report.kernels if kernel.result} == {"take", "tir_exp"}
    # Nor does a later fusion take them apart.
    mod, x = relax.get_pipeline("zero")(mod), RNG.standard_normal((9, 4), "float32")
    assert_allclose(run(mod, x, np.int32([8, 0, 3]))[0], np.exp(x[[8, 0, 3]]).ravel(), rtol=1e-6)
    with pytest.raises(IndexError, match="-3"):
        run(mod, x, np.int32([-3]))
    with pytest.raises(IndexError):
        run(tirx.transform.ForceNarrowIndexToInt32()(mod), x, np.int32([9]))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"script": "import os"}, "no scheduled function"),
        ({"tvm_version": "0.1"}, "verified with TVM 0.1"),
        ({"verified_on": None, "why_unchecked": "it is large"}, "only a plan"),
    ],
)
def test_a_result_that_cant_be_used_leaves_its_function_alone(change, cause):
    shelf, mod = Shelf(CPU), tvm.IRModule({"axpy": parse(AXPY)})
    shelf.add(AXPY)
    shelf.results[0] = shelf.results[0].model_copy(update=change)
    after, report = replaced(mod, shelf)
    assert tvm_ffi.structural_equal(after, mod) and re.search(cause, report.misses[0].problem)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"lower": True, "misses": "misses.py"}, "misses is for lower=False"),
        ({"inputs": []}, "inputs are for"),
        ({"misses": True}, "misses must be the path"),
        ({"report": True}, "report must be a function"),
        ({"timeout": 0}, "timeout"),
        ({"shape": {"n": [-1]}}, "shape.n"),
        ({"shape": [1]}, "shape must be a dict"),
    ],
)
def test_bad_options_are_named(options, cause):
    with pytest.raises(tunery.BadInput, match=cause):
        tunery.apply_best("cpu", **{"lower": False} | options)
