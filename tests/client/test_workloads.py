"""Every sample, from its script to a built kernel, against NumPy."""

import pytest
import tvm

import tunery
from tests.support.oracles import ORACLES
from tests.support.samples import arguments_for, assert_close, paths, widened
from tunery_core.ir import symbols


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TUNERY_HOME", str(tmp_path_factory.mktemp("workloads")))
        return tunery.Client()


@pytest.mark.parametrize("path", paths("check", "edge"), ids=lambda path: path.stem)
@pytest.mark.every(12, rest=3)
def test_it_tunes_and_its_kernel_matches_numpy(client, path):
    func = tvm.script.from_source(path.read_text())
    result = client.tune(path, target="cpu", trials=3, shape={symbol.name: 16 for symbol in symbols(func)})
    assert result.rule != "cpu_general" or path.parent.name == "edge"
    kernel = result.build()
    for size in (16, 1, 53) if symbols(func) else [None]:
        arguments = arguments_for(func, dict.fromkeys(symbols(func), size))
        expected = ORACLES[path.stem](*widened(arguments))
        kernel(*arguments)
        assert_close(arguments[-1], expected)
