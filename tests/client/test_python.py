import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import tvm
import tvm_ffi
from tvm.s_tir import Schedule, Trace

import tunery
from tests.support import commands
from tests.support.samples import WORKLOADS, sample, workload
from tests.support.servers import free_port

ADD_RELU, DYNAMIC = sample("add_relu"), sample("matmul_f16_dynamic")


@pytest.fixture(scope="module")
def shared_home(tmp_path_factory):
    return str(tmp_path_factory.mktemp("python"))


@pytest.fixture(autouse=True)
def home(shared_home, monkeypatch):
    monkeypatch.setenv("TUNERY_HOME", shared_home)
    # Where there is a GPU, `auto` would mean it.
    monkeypatch.setattr("tunery_backends.cuda.local_cards", list)


@pytest.fixture
def result():
    return tunery.tune(ADD_RELU, target="cpu", trials=2)


def arrays():
    rng = np.random.default_rng(0)
    return (
        rng.standard_normal((33, 1000), np.float32),
        rng.standard_normal(1000, np.float32),
        np.empty((33, 1000), np.float32),
    )


@pytest.mark.thorough
def test_every_form_of_a_function_is_one_workload(result):
    func = tvm.script.from_source(ADD_RELU)
    for form in (func, tvm.IRModule({"f": func}), WORKLOADS / "check/add_relu.py"):
        assert tunery.best(form, target="cpu") == tunery.tune(form, trials=2) == result
    assert tunery.best(sample("sum_all")) is None


def test_a_results_hint_is_accepted_as_returned(result):
    again = tunery.tune(ADD_RELU, hints=[result.hint])
    assert (again.hint, again.script) == (result.hint, result.script)


def test_the_trace_replays_in_stock_tvm_to_the_stored_schedule():
    script = sample("matmul_f32")
    hint = {"rule": "cpu_contraction", "block": [32, 32], "step": [2, 8], "rstep": 32, "vectorize": 4}
    result = tunery.tune(script, hints=[hint])
    replayed = Schedule(tvm.script.from_source(workload(script).script))
    Trace.apply_json_to_schedule(result.trace, replayed)
    assert tvm_ffi.structural_equal(replayed.mod, result.schedule().mod)


def test_a_schedule_that_a_pass_changed_has_no_trace():
    hint = {"rule": "cpu_reduction", "vectorize": 4, "inline_exp": True}
    assert tunery.tune(sample("softmax"), hints=[hint]).trace is None


def test_a_kernel_takes_tvm_arrays_and_any_alignment(result):
    kernel, (a, b, out) = result.build(), arrays()
    tensors = [tvm.runtime.tensor(array) for array in (a, b, out)]
    kernel(*tensors)
    shifted = np.empty(out.size + 1, np.float32)[1:].reshape(out.shape)
    a.flags.writeable = False
    kernel(a, b, shifted)
    for got in (tensors[-1].numpy(), shifted):
        np.testing.assert_array_equal(got, np.maximum(a + b, 0))


def test_wrong_arguments_get_a_clear_error(result):
    kernel, (a, b, out) = result.build(), arrays()
    frozen = out.copy()
    frozen.flags.writeable = False
    kernel(a, b, out)
    for arguments, cause in [
        ((a, b), "takes 3 arguments"),
        ((a[:5], b, out), r"shape \(33, 1000\)"),
        ((a, b[None], out), "1 dimensions"),
        ((a.astype(np.float64), b, out), "must be float32"),
        ((np.asfortranarray(a), b, out), "contiguous"),
        ((a, b.tolist(), out), r"argument 1 \(B\) must be a NumPy, torch or TVM array"),
        ((a, b, frozen), "read-only"),
        ((a, b, a), "shares memory"),
    ]:
        with pytest.raises(tunery.BadInput, match=cause):
            kernel(*arguments)


def test_an_output_may_touch_an_input_but_not_overlap_it(result):
    kernel, (a, b, out) = result.build(), arrays()
    memory = np.ones(2 * out.size + b.size, np.float32)
    between = memory[out.size :][: b.size]
    for start in (0, out.size + b.size):
        kernel(a, between, memory[start:][: out.size].reshape(out.shape))
    for start in (1, out.size + b.size - 1):
        with pytest.raises(tunery.BadInput, match="shares memory with argument 1"):
            kernel(a, between, memory[start:][: out.size].reshape(out.shape))


@pytest.mark.thorough
def test_several_sizes_build_one_kernel_for_every_size():
    results = tunery.tune(DYNAMIC, trials=1, shape={"m": [1, 64]})
    assert [result.shape for result in results] == [{"m": 1}, {"m": 64}]
    kernel, b = results.build(), np.eye(128, dtype=np.float16)
    for m in (1, 2, 50, 300):
        a, out = (
            np.random.default_rng(m).standard_normal((m, 128)).astype(np.float16),
            np.empty((m, 128), np.float16),
        )
        kernel(a, b, out)
        np.testing.assert_array_equal(out, a)


def test_errors_derive_from_error():
    with pytest.raises(tunery.BadInput) as refusal:
        tunery.tune(sample("reads_past_the_end"))
    assert refusal.value.line == 12 and isinstance(refusal.value, tunery.Error)
    with pytest.raises(tunery.BadInput, match="pass Path"):
        tunery.tune("kernel.py")
    with pytest.raises(tunery.TuningFailed, match="has no reduction"):
        tunery.tune(ADD_RELU, hints=[{"rule": "cpu_reduction", "vectorize": 4}])
    with pytest.raises(tunery.Unavailable, match="can't reach the server"):
        tunery.Client(f"http://127.0.0.1:{free_port()}").best(ADD_RELU)


def test_a_model_in_the_wrong_place_is_told_where_to_go():
    for model in ("model.onnx", Path("model.ONNX"), onnx.ModelProto()):
        for call in (tunery.tune, tunery.best, tunery.tune_module):
            with pytest.raises(tunery.BadInput, match="from_onnx"):
                call(model, "cpu")
    with pytest.raises(tunery.BadInput, match=r"apply_best\(target\)\(mod\)"):
        tunery.apply_best(tvm.IRModule())


@pytest.mark.thorough
def test_asking_a_server_imports_no_tvm(tmp_path):
    program = (
        "import sys, pathlib, tunery\n"
        "client, path = tunery.Client(sys.argv[1]), pathlib.Path(sys.argv[2])\n"
        "assert client.tune(path, trials=1) == client.best(path)\n"
        "print(sorted({'tvm', 'tvm_ffi', 'sqlalchemy'} & set(sys.modules)))"
    )
    with commands.server(TUNERY_HOME=str(tmp_path)) as url:
        command = [sys.executable, "-c", program, url, WORKLOADS / "check/sum_rows.py"]
        assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "[]\n"
