"""A build lists its misses, `tunery tune` takes them, and the next build finds them, or no server."""

import contextlib
import http.server
import json
import socket
import threading
import time

import numpy as np
import pytest
import tvm
from numpy.testing import assert_allclose
from tvm import relax, tirx

import tunery
from tests.support import commands
from tests.support.models import relax_module, run
from tests.support.pipelines import LLAMA, Shelf, replaced
from tests.support.samples import CPU
from tunery.subjects import subjects_in
from tunery_core.ir import same, substitute, symbols
from tunery_core.script.parse import parse

SCALE = """
n = TypeVar("n")
@T.prim_func(s_tir=True, private=True)
def scale(x: T.Buffer((n,), "float32"), y: T.Buffer((n,), "float32")):
    for i in range(n):
        with T.sblock("y"):
            vi = T.axis.spatial(n, i)
            y[vi] = x[vi] * T.float32({})
"""


def model():
    """It multiplies by 6. One kernel's `n` is the model's `tokens`, and the other's is twice that."""

    def body(x):
        builder = relax.BlockBuilder.current()
        double, triple = (builder.add_func(parse(SCALE.format(n)), f"times_{n}") for n in (2, 3))
        y = builder.emit(relax.call_tir(double, [x], x.ty))
        both = builder.emit(relax.op.concat([y, y]))
        return relax.call_tir(triple, [both], both.ty)

    return relax_module(body, x=[tirx.Var("tokens", "int64")])


def listed(path, *shape):
    return {subject.label.rpartition(":")[2]: subject.shapes for subject in subjects_in([path], None, shape)}


def test_the_file_has_the_models_names_and_only_the_sizes_that_are_missing(tmp_path, capsys):
    shelf, file = Shelf(CPU), tmp_path / "misses.py"
    replaced(model(), shelf, misses=file)
    assert listed(file)["times_2"] == [{"tokens": [size]} for size in (1, 16, 128)]
    assert listed(file, "tokens=3,5")["times_2"] == [{"tokens": [3, 5]}]
    shelf.add(SCALE.format(2), n=4)
    replaced(model(), shelf, misses=file, shape={"tokens": [4, 9], "token": 1})
    assert listed(file) == {"times_2": [{"tokens": [9]}], "times_3": [{"n": [8]}, {"n": [18]}]}
    assert "shape names token, which the module lacks" in capsys.readouterr().err
    shelf.add_file(file)
    replaced(model(), shelf, misses=file)
    assert listed(file) == {}
    with pytest.raises(tunery.BadInput, match="can't write"):
        replaced(model(), shelf, misses=tmp_path / "absent/misses.py")
    file.write_text('TUNERY_SHAPES = {"f": [{"n": -1}]}\n')
    with pytest.raises(tunery.BadInput, match="TUNERY_SHAPES must be"):
        listed(file)


@pytest.mark.parametrize(("name", "dimension"), [("lambda", "in"), ("a", "b"), ("c", "b"), ("a", "I")])
def test_no_name_keeps_a_function_or_a_size_out_of_the_file(name, dimension, tmp_path):
    func = parse(SCALE.format(2))
    func = substitute(func, {size: tirx.Var(dimension, size.ty) for size in symbols(func)})
    mod, shelf = tvm.IRModule({name: func, "b": parse(SCALE.format(3))}), Shelf(CPU)
    replaced(mod, shelf, misses=tmp_path / "misses.py", shape={dimension: [4, 9], "n": 5})
    shelf.add_file(tmp_path / "misses.py")
    assert sorted(size for result in shelf.results for size in result.shape.values()) == [4, 5, 9]
    assert not replaced(mod, shelf)[1].misses


@pytest.mark.thorough
def test_one_command_tunes_the_file_past_a_refusal_and_the_next_build_finds_every_size(tmp_path):
    mod, file, reports = model(), tmp_path / "misses.py", []
    mod["beyond"] = parse(SCALE.format(4).replace("x[vi]", "x[vi + 1]"))
    with commands.server(TUNERY_HOME=str(tmp_path)) as url:
        client = tunery.Client(url)
        assert same(client.apply_best("cpu", lower=False, misses=file, shape={"tokens": [2, 64]})(mod), mod)
        done = commands.run("tune", file, "--target", "cpu", "--trials", 1, TUNERY_SERVER=url)
        assert done.returncode == 2 and "beyond" in done.stderr and "out of bounds" in done.stderr
        del mod["beyond"]
        tuned = client.apply_best(tvm.target.Target("llvm"), lower=False, misses=file, report=reports.append)(
            mod
        )
        assert commands.run("tune", file, TUNERY_SERVER=url).returncode == 0
        assert same(client.apply_best("h100", lower=False)(mod), mod)
    sizes = {kernel.name: [result.shape for result in kernel.results] for kernel in reports[0].kernels}
    assert sizes == {"times_2": [{"tokens": 2}, {"tokens": 64}], "times_3": [{"n": 4}, {"n": 128}]}
    assert_allclose(run(tuned, x := np.arange(7, dtype="float32"))[0], np.tile(x * 6, 2))


@contextlib.contextmanager
def bad_server(status):
    """With no status, it sends a byte now and then until it is stopped."""
    stopped = threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(status or 200)
            self.send_header("Retry-After", "60")
            self.end_headers()
            while not status and not stopped.wait(0.05):
                self.wfile.write(b" ")
            self.wfile.write(json.dumps({"detail": f"it says {status}"}).encode())

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            stopped.set()
            server.shutdown()


def assert_it_goes_on(make_pass, cause, capsys):
    mod, start = model(), time.monotonic()
    assert same(make_pass("cpu", lower=False, timeout=0.5)(mod), mod) and time.monotonic() - start < 30
    said = " ".join(capsys.readouterr().err.split())
    assert said.count("tunery:") == 1 and "no kernel is replaced" in said and cause in said


@pytest.mark.parametrize(
    ("status", "cause"),
    [
        (None, "not answered in 0.5 s"),
        (200, "not as Tunery does"),
        (404, "too old"),
        *((status, f"it says {status}") for status in (401, 500, 503)),
    ],
)
def test_a_server_that_fails_costs_one_notice(status, cause, capsys):
    with bad_server(status) as url:
        assert_it_goes_on(tunery.Client(url).apply_best, cause, capsys)


def test_so_does_one_that_is_not_there_and_a_broken_database(capsys, monkeypatch, tmp_path):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        monkeypatch.setenv("TUNERY_SERVER", f"http://127.0.0.1:{unheard.getsockname()[1]}")
        assert_it_goes_on(tunery.apply_best, "can't reach the server", capsys)
    monkeypatch.delenv("TUNERY_SERVER")
    (tmp_path / "tunery.db").write_bytes(b"no database" * 100)
    monkeypatch.setenv("TUNERY_HOME", str(tmp_path))
    assert_it_goes_on(tunery.apply_best, "database", capsys)


@pytest.mark.thorough
def test_the_example_gives_dlights_logits(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(LLAMA, "SIZES", {"tokens": 8, "total": 16})
    config, shelf = LLAMA.Config(32, 32, 32, 1, 2, 1), Shelf(CPU)
    monkeypatch.setattr("tunery.client.default_backend", lambda: shelf)
    LLAMA.main(config, compare=False)
    assert "have no result" in capsys.readouterr().out
    shelf.add_file(tmp_path / "misses.py")
    LLAMA.main(config, compare=True)
    said = capsys.readouterr().out
    assert "logits match" in said and "have no result" not in said
