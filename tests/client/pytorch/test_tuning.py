"""The back end with real jobs: its options, the disk, and the team's server."""

import json
import os
import runpy
import socket
import subprocess
import sys
import threading
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.support import commands
from tests.support.samples import ROOT
from tunery.pytorch import FallbackWarning, dynamo
from tunery.pytorch.kernels import backend_for_pytorch
from tunery_db import models

# It doesn't import Tunery.
PROGRAM = """
import json, torch
torch.set_num_threads(2)
torch.manual_seed(0)
model, reports = torch.nn.Sequential(torch.nn.Linear(24, 40), torch.nn.Softmax(-1)), []
ours = torch.compile(model, backend="tunery", dynamic=True, options={"trials": 1, "report": reports.append})
with torch.no_grad():
    for rows in (5, 300):
        torch.testing.assert_close(ours(x := torch.randn(rows, 24)), model(x))
print(json.dumps([[report.trials, len(report.kernels), report.in_pytorch] for report in reports]))
"""


def in_a_process(**settings):
    command = [sys.executable, "-c", PROGRAM]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0 and "leaves a graph" not in done.stderr, done.stderr
    ((trials, kernels, left),) = json.loads(done.stdout)
    assert (kernels, left) == (2, {})
    return trials


def test_a_graph_is_tuned_once_and_then_comes_from_the_disk(compiled, reports, monkeypatch):
    model, x = nn.Sequential(nn.Linear(16, 24), nn.GELU()), torch.randn(5, 16)
    assert_close(compiled(model)(x), model(x))
    (kernel,) = reports[0].kernels
    assert (kernel.trials, kernel.share, kernel.name) == (1, 1, "fused_addmm_gelu0")
    stored = models.get(backend_for_pytorch().db, reports[0].id, None)
    assert (stored.name, stored.check.peer, stored.check.fault) == ("Sequential", "PyTorch", None)
    assert [(k.name, k.result) for k in stored.kernels] == [(kernel.name, kernel.result.id)]
    torch.compiler.reset()
    monkeypatch.delattr(dynamo, "traced")
    other = nn.Sequential(nn.Linear(16, 24), nn.GELU())
    assert_close(compiled(other, tune=False)(x), other(x))
    assert (reports[1].trials, reports[1].kernels[0].result.id) == (0, kernel.result.id)
    torch.compiler.reset()
    monkeypatch.setattr("tunery.pytorch.kernels.load", mock.Mock(side_effect=OSError("no room")))
    with pytest.warns(FallbackWarning, match="no room"):
        compiled(model)(x)
    (failed,) = models.list_models(backend_for_pytorch().db, 1, None).items
    assert (failed.status, failed.error) == ("failed", "no room")


def test_weights_may_begin_at_any_byte_as_in_a_mapped_file(compiled):
    model, x = nn.Linear(64, 48), torch.randn(9, 64)
    want, ours = model(x), compiled(model)
    for skipped in (1, 2, 4):
        memory = bytearray(skipped) + model.weight.numpy().tobytes()
        model.weight.data = torch.frombuffer(memory, dtype=torch.float32, offset=skipped).view(48, 64)
        assert model.weight.data_ptr() % 8 == skipped
        assert_close(ours(x), want)


@pytest.mark.thorough
def test_a_graph_from_the_disk_keeps_its_guards(compiled, reports):
    def function(x):
        return x[:, :6].cos() + 3

    for lengths in (9, 20), (9, 4):
        torch.compiler.reset()
        ours = compiled(function, dynamic=True)
        for length in lengths:
            assert_close(ours(x := torch.randn(1, length)), function(x))


@pytest.mark.thorough
def test_a_lookup_leaves_what_it_does_not_find_to_pytorch(compiled, reports):
    def known(x):
        return (x @ x).tanh()

    x = torch.randn(7, 7)
    compiled(known)(x)
    assert_close(compiled(lambda x: known(x).logsumexp(0), tune=False)(x), known(x).logsumexp(0))
    assert (reports[1].trials, len(reports[1].kernels)) == (0, 1)
    assert [("logsumexp" in name, "no result" in why) for name, why in reports[1].in_pytorch.items()] == [
        (True, True)
    ]


@pytest.mark.thorough
def test_a_growing_cache_compiles_once_and_is_tuned_at_several_sizes(compiled, reports):
    def step(q, keys):
        keys = torch.cat([keys, q], 2)
        return nn.functional.scaled_dot_product_attention(q, keys, keys), keys

    ours, keys = compiled(step), torch.randn(1, 2, 9, 16)
    torch._dynamo.mark_dynamic(keys, 2)
    for _ in range(200):
        q = torch.randn(1, 2, 1, 16)
        assert_close(got := ours(q, keys), step(q, keys))
        keys = got[1]
    (report,) = reports
    attention = next(kernel for kernel in report.kernels if "attention" in kernel.name)
    assert [[*result.shape.values()] for result in attention.results] == [[17], [129], [1025]]


@pytest.mark.thorough
def test_parallel_kernels_run_on_pytorchs_threads(compiled, reports):
    model, x = nn.Linear(512, 512), torch.randn(512, 512)
    want, ours = model(x), compiled(model, trials=4)
    ours(x)
    assert reports[0].kernels[0].result.hint["parallel"]
    found = []

    def in_a_new_thread():
        with torch.no_grad():
            torch.randn(2**20).exp()
            before = len(os.listdir("/proc/self/task")), os.sched_getaffinity(0)
            found.append((ours(x), before, (len(os.listdir("/proc/self/task")), os.sched_getaffinity(0))))

    (thread := threading.Thread(target=in_a_new_thread)).start()
    thread.join()
    ((got, before, after),) = found
    assert_close(got, want, rtol=1e-4, atol=1e-4)
    assert after[0] <= before[0] and after[1] == before[1]


@pytest.mark.thorough
def test_a_colleague_on_the_same_server_makes_no_trial(tmp_path):
    with commands.server(TUNERY_HOME=str(tmp_path / "server")) as url:
        trials = [in_a_process(TUNERY_SERVER=url, TUNERY_HOME=str(tmp_path / name)) for name in ("a", "b")]
    assert trials[0] and not trials[1]


@pytest.mark.thorough
def test_the_table_and_what_stays_in_pytorch_are_printed(compiled, capsys):
    compiled(lambda x: torch.special.digamma(x.sqrt() + 11), report=True)(torch.rand(9))
    shown = capsys.readouterr().err
    assert "sqrt add" in shown and "100.0%" in shown and "digamma stays in PyTorch" in shown


def test_an_unknown_option_is_refused():
    with pytest.raises(Exception, match="trails"):
        torch.compile(torch.sin, backend="tunery", options={"trails": 8})(torch.ones(3))


def test_without_its_server_a_model_still_runs(compiled, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("TUNERY_SERVER", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.warns(FallbackWarning, match="can't reach the server"):
            assert_close(compiled(lambda x: x * 13)(torch.ones(2)), torch.full((2,), 13.0))


@pytest.mark.thorough
def test_the_example(capsys):
    runpy.run_path(f"{ROOT}/examples/torch_compile.py")
    assert "matches" in capsys.readouterr().out
