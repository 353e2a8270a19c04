"""Locks that are made from Python, with no job: the file, and lookups in it."""

import re
import socket

import numpy as np
import pytest
import tvm
from tvm import relax, te, topi

import tunery
from tests.support.commands import run
from tests.support.models import relax_module
from tests.support.models import run as run_module
from tests.support.results import files_in, hints_for, loaded, result_for
from tests.support.samples import CPU, WORKLOADS, buffer, function, sample
from tunery.pins.file import read_lock
from tunery_backends.cuda.repeatable import repeatable_cubin
from tunery_backends.registry import backend_of
from tunery_core.cuda.nvrtc import compile_source
from tunery_core.gpus import catalogue_device
from tunery_core.packing import packs_of
from tunery_core.script.parse import parse
from tunery_core.wire import Result
from tunery_models.checking.check import lower_source
from tunery_models.kernels import kernels_of
from tunery_models.relax_source import RelaxSource

H100 = catalogue_device("h100", emulated=True)
DOUBLE = 'm = TypeVar("m")\n' + function(
    f"{buffer('A', '(m, 8)')}, {buffer('B', '(m, 8)')}",
    """
for i, j in T.grid(m, 8):
    with T.sblock("B"):
        vi, vj = T.axis.remap("SS", [i, j])
        B[vi, vj] = A[vi, vj] * T.float32(2)""",
)


def made(name, script, hint=None, device=CPU, **shape):
    own = {"id": name, "pass_config": backend_of(device.target).compiler.PASS_CONFIG}
    return result_for(script, hint, device, **shape).model_copy(update=own)


@pytest.fixture(scope="module")
def results():
    return {
        "double": tunery.ResultSet(made(f"double{m}", DOUBLE, m=m) for m in (64, 2)),
        "sums": tunery.ResultSet([made("sums", sample("sum_rows"))]),
    }


@pytest.fixture
def lock(results, tmp_path):
    tunery.pin(results, tmp_path / "tunery.lock")
    return tmp_path / "tunery.lock"


def test_a_lock_holds_scripts_as_lines_and_a_new_result_changes_only_its_own(results, lock):
    before, (sums,) = lock.read_text(), results["sums"]
    assert sums.script in before and sums.definition in before
    assert read_lock(lock).results[-1].model_dump() == sums.model_dump()
    tunery.pin({"sums": sums, "double": results["double"][::-1]}, lock)
    assert lock.read_text() == before
    other = made("other", sample("sum_rows"), hints_for(sample("sum_rows"))[-1])
    tunery.pin([results, other], lock)
    assert lock.read_text().partition('name = "sums"')[0] == before.partition('name = "sums"')[0]
    assert [result.id for result in read_lock(lock).results] == ["double2", "double64", "other"]


@pytest.mark.parametrize(
    "text", ["a'''b\nc", "end \nx", "x\n'", '"\\\t\x7f\u2028é😀', "\n<<<<<<<a\r\n", "'\""]
)
def test_any_text_comes_back_as_it_was(results, lock, text):
    odd = results["sums"][0].model_copy(update={"owner": text, "hint": {text: None}})
    tunery.pin(odd, lock)
    assert read_lock(lock).results[0].model_dump() == odd.model_dump()


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: re.sub(r"[ \t]+\n", "\n", text).rstrip().encode(),
        lambda text: text.replace("\n", " \n").encode(),
    ],
)
def test_a_lock_means_the_same_however_it_was_saved(results, lock, saved):
    before = read_lock(lock)
    lock.write_bytes(saved(lock.read_text()))
    assert read_lock(lock) == before
    tunery.pin(results, lock)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (r"T.float32\(2.0\)", "T.float32(3.0)", "the pin of double at result double2 has been changed"),
        ('"m": 2', '"m": 3', "has been changed"),
        ("\nchecksum", "\n<<<<<<< HEAD\nchecksum", "merge conflict at line 10"),
        ("checksum = .*", "", "has no checksum"),
        ('name = "sums"', 'name = "../sums"', "name: files are named after it"),
        ('name = "sums"', 'name = "Double"', "double is in it 2 times"),
        ("tunery_lock = 1", "tunery_lock = 2", "has the format 2"),
        (r"(?s)\[\[functions.results.*", "[end]", "double had 2 pins, and has 0"),
        (r"(?s)T.sblock.*", "", "is damaged"),
        (r"(?s)\[\[functions.*", "functions = 3\n[end]", "is damaged"),
        (r"(?s)\[\[functions.*", "[end]", "no result"),
    ],
)
def test_a_damaged_lock_is_refused_and_pinning_again_mends_it(results, lock, old, new, cause):
    whole = lock.read_text()
    lock.write_text(re.sub(old, new, whole, count=1))
    with pytest.raises(tunery.BadInput, match=cause):
        tunery.apply_best("cpu", lower=False, pins=lock)
    tunery.pin(results, lock)
    assert lock.read_text() == whole


def test_a_lock_that_is_cut_at_any_line_is_refused(lock):
    lines = lock.read_text().splitlines(keepends=True)
    for kept in range(len(lines)):
        lock.write_text("".join(lines[:kept]))
        with pytest.raises(tunery.BadInput, match=r"cut short|damaged|no lock file"):
            read_lock(lock)


def test_a_script_is_screened_though_its_checksum_is_right(results, lock, monkeypatch):
    (sums,) = results["sums"]
    with monkeypatch.context() as lenient:
        lenient.setattr("tunery.pins.lock.screen", lambda *_: None)
        tunery.pin(sums.model_copy(update={"script": f"print(1)\n{sums.script}"}), lock)
    with pytest.raises(tunery.BadInput, match=r"its script has `print\(1\)`"):
        tunery.apply_best("cpu", lower=False, pins=lock)


def test_pins_of_another_tvm_are_refused(lock, monkeypatch):
    monkeypatch.setattr("tunery.pins.lock.tvm_version", lambda: "0.99")
    with pytest.raises(tunery.BadInput, match=r"was verified with TVM 0\.\S+, and this is 0\.99"):
        tunery.apply_best("cpu", lower=False, pins=lock)


def test_what_cannot_be_pinned_leaves_the_old_file(results, lock, tmp_path):
    before, plan = lock.read_bytes(), results["sums"][0].model_copy(update={"verified_on": None})
    for found, cause in (
        (plan, "is a plan"),
        ({"f": None}, "f has no result"),
        ([], "no result"),
        ("f", "not str"),
    ):
        with pytest.raises(tunery.BadInput, match=cause):
            tunery.pin(found, lock)
    assert lock.read_bytes() == before
    (script := tmp_path / "kernel.py").write_text(DOUBLE)
    for other in script, tmp_path:
        with pytest.raises(tunery.BadInput, match="is no lock file"):
            tunery.pin(results, other)
    assert script.read_text() == DOUBLE and len(list(tmp_path.iterdir())) == 2


def test_a_pipeline_takes_its_kernels_from_the_lock_alone(lock, home, capsys):
    reports, mod = [], tvm.IRModule({"main": parse(DOUBLE), "other": parse(sample("transpose"))})
    replaced = tunery.apply_best("cpu", lower=False, pins=str(lock), report=reports.append)(mod)
    rows = {kernel.name: kernel for kernel in reports[0].kernels}
    assert [result.id for result in rows["main"].results] == ["double2", "double64"]
    assert rows["other"].problem == f"it has no pin in {lock}"
    x, out = np.arange(40, dtype="float32").reshape(5, 8), tvm.runtime.empty((5, 8))
    tvm.compile(replaced["main"], "llvm")(tvm.runtime.tensor(x), out)
    np.testing.assert_array_equal(out.numpy(), x * 2)
    assert not home.exists() and capsys.readouterr().err == ""


def test_a_lowered_model_takes_them_too_and_its_report_makes_the_same_lock(tmp_path, home):
    mod, lock, reports = relax_module(relax.op.exp, x=[4, 24]), tmp_path / "a.lock", []
    (kernel,) = kernels_of(lower_source(RelaxSource(mod, "main"))[1], {})
    tunery.pin({kernel.name: Result(**dict(made("exp", kernel.script)))}, lock)
    tuned = tunery.apply_best(pins=lock, report=reports.append)(mod)
    assert reports[0].kernels[0].result.id == "exp" and not home.exists()
    x = np.linspace(-1, 1, 96, dtype="float32").reshape(4, 24)
    np.testing.assert_allclose(run_module(tuned, x)[0], np.exp(x), rtol=1e-6)
    tunery.pin(reports, tmp_path / "b.lock")
    assert (tmp_path / "b.lock").read_bytes() == lock.read_bytes()


def test_a_target_means_one_of_the_locks_devices(results, lock):
    def used(target, **options):
        reports, mod = [], tvm.IRModule({"main": parse(sample("sum_rows"))})
        tunery.apply_best(target, lower=False, pins=lock, report=reports.append, **options)(mod)
        return reports[0].kernels[0].result.id

    (sums,) = results["sums"]
    elsewhere = sums.model_copy(update={"id": "far", "device": f"other-{CPU.isa}-64t"})
    tunery.pin([sums, elsewhere, made("gpu", sample("sum_rows"), device=H100)], lock)
    assert (used(CPU.name), used({"kind": "llvm", "num-cores": 64})) == ("sums", "far")
    assert used("h100", emulate=True) == used({"kind": "cuda", "arch": "sm_90"}, emulate=True) == "gpu"
    for target, cause in (
        ("cpu", "several devices"),
        ("h100", "no pin for the target h100, only for .*emulated"),
    ):
        with pytest.raises(tunery.BadInput, match=cause):
            used(target)


@pytest.mark.parametrize(
    ("variable", "address"),
    [
        ("TUNERY_SERVER", "http://127.0.0.1:{}"),
        ("TUNERY_DATABASE_URL", "postgresql://me@127.0.0.1:{}/tunery"),
    ],
)
def test_a_database_that_is_down_stops_no_build(lock, monkeypatch, capsys, variable, address):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv(variable, address.format(closed.getsockname()[1]))
        tunery.apply_best("cpu", lower=False, pins=lock)(tvm.IRModule({"main": parse(DOUBLE)}))
    notice, outcome = capsys.readouterr().err.splitlines()
    assert "were not checked" in notice and "replaced 1 of 1" in outcome


def test_a_home_that_cannot_be_entered_stops_no_build(lock, home, monkeypatch, capsys):
    """As in a container that runs under another account. Only a long name shuts root out."""
    monkeypatch.setenv("TUNERY_HOME", str(home.with_name("x" * 300)))
    tunery.apply_best("cpu", lower=False, pins=lock)
    assert "were not checked" in capsys.readouterr().err


def test_without_a_c_compiler_gpu_code_is_still_made(monkeypatch, caplog):
    for variable in "PATH", "CC", "CXX":
        monkeypatch.setenv(variable, "")
    source = 'extern "C" __global__ void one(float* a) { a[0] = 1; }'
    assert repeatable_cubin.__wrapped__(source, "sm_80") == compile_source(source, "sm_80").cubin
    assert "may differ between builds: there is no C compiler" in caplog.text


@pytest.mark.thorough
def test_a_build_has_the_bytes_that_saving_has_and_makes_no_database(results, tmp_path, home):
    packable = (WORKLOADS / "check/gemv_int4.py").read_text()
    packable = packable.replace("T.func_attr({", 'T.func_attr({"layout_free_buffers": [1], ')
    kernels = results | {"softmax": tunery.ResultSet([made("softmax", sample("softmax"), device=H100)])}
    for name, device in ("packed", CPU), ("packed_gpu", H100):
        each = (made(name, packable, hint, device) for hint in hints_for(packable, device))
        kernels[name] = tunery.ResultSet([next(one for one in each if packs_of(parse(one.script)))])
    tunery.pin(kernels, tmp_path / "tunery.lock")
    for name, own in kernels.items():
        own.save(tmp_path / "saved", name)
    done = run("build", tmp_path / "tunery.lock", "--output", tmp_path / "a longer/name", PYTHONHASHSEED="7")
    assert (done.returncode, done.stderr) == (0, "") and not home.exists()
    assert files_in(tmp_path / "a longer/name") == files_in(tmp_path / "saved")
    x, out = np.ones((3, 8), "float32"), np.zeros((3, 8), "float32")
    loaded(tmp_path / "a longer/name/load_double.py")(x, out)
    np.testing.assert_array_equal(out, x * 2)


def test_the_checks_of_several_loop_nests_come_in_one_order(lock):
    sizes = [(te.var(f"m{n}"), te.var(f"n{n}")) for n in range(4)]
    inputs = [te.placeholder(shape, name=f"x{n}") for n, shape in enumerate(sizes)]
    script = te.create_prim_func([*inputs, *map(topi.negative, inputs)]).script()
    tunery.pin(made("four", script, **{size.name: 8 for shape in sizes for size in shape}), lock)
    built = [tunery.apply_best(lower=False, pins=lock)(tvm.IRModule({"f": parse(script)})) for _ in range(4)]
    (text,) = {mod.script() for mod in built}
    assert '"tunery.results": "four"' in text


@pytest.mark.thorough
def test_a_kernel_on_which_nvrtc_wavers_gets_the_same_code_each_time(tmp_path, caplog):
    """On its own heap, NVRTC 13.0 gives this one other instructions once in twenty times."""
    script = (WORKLOADS / "check/llm/attention_decode_f32.py").read_text()
    made("attention", script, device=H100, n=32).save(tmp_path)
    source = (tmp_path / "kernel.cu").read_text()
    (cubin,) = {repeatable_cubin.__wrapped__(source, "sm_90a") for _ in range(30)}
    assert cubin in (tmp_path / "libkernel.so").read_bytes() and not caplog.records
