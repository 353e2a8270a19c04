"""`auto` takes the CPU where there is no GPU, and never in silence in place of one that doesn't work."""

import subprocess

import pytest

from tests.support import commands, standin
from tests.support.samples import WORKLOADS
from tests.support.standin.processes import python
from tunery_core.cuda import presence

TINY = WORKLOADS / "edge/gemv_tiny.py"
CAUSE = "the NVIDIA driver is for CUDA 12.4, and Tunery needs 13 or later. Mend that, or pass the target cpu"
AUTO = """
    from tunery_core.errors import BadInput
    from tunery_backends.targets import local_devices
    try:
        print(local_devices("auto", 1, None)[0].kind)
    except BadInput as error:
        print(error)
"""
WITHOUT_BINDINGS = '\n    import sys; sys.modules["cuda.bindings"] = None'


@pytest.fixture
def old_driver(tmp_path):
    return standin.environment(tmp_path / "driver", version=12040) | {"CUDA_VISIBLE_DEVICES": "0"}


def driver_that_starts_with(status, folder):
    source = f"""
        int cuInit(unsigned flags) {{ return {status}; }}
        int cuGetProcAddress_v2(const char *name, void **entry) {{
          *entry = __builtin_strcmp(name, "cuInit") ? 0 : cuInit;
          return 0;
        }}
    """
    command = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=source, text=True, check=True)
    return {"LD_LIBRARY_PATH": str(folder)}


@pytest.mark.parametrize("command", [["worker"], ["tune", TINY]], ids=["worker", "tune"])
def test_an_old_driver_is_an_error(old_driver, command):
    done = commands.run(*command, **old_driver)
    assert done.returncode == 2 and CAUSE in " ".join(done.stderr.split())


@pytest.mark.thorough
def test_a_server_with_an_old_driver_says_so_and_serves_only_those_who_ask_for_the_cpu(old_driver):
    ready = rf"(?s){CAUSE}.*listening on (\S+)"
    with commands.daemon("serve", "--port", "0", ready=ready, **old_driver) as url:
        status, refusal = commands.curl(f"{url}/v1/jobs", "--data-binary", f"@{TINY}")
        assert status == 422 and CAUSE in refusal["detail"]
        assert commands.curl(f"{url}/v1/jobs?target=cpu&trials=1", "--data-binary", f"@{TINY}")[0] == 202


@pytest.mark.parametrize(
    ("status", "setup", "expected"),
    [
        (100, "", "cpu"),
        (100, WITHOUT_BINDINGS, "cpu"),
        (34, "", "cpu"),
        (803, "", "did not start: CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"),
    ],
    ids=["no GPU", "no GPU and no extra", "the toolkit's stub", "fails to start"],
)
def test_the_driver_tells_no_gpu_from_an_unusable_one(tmp_path, status, setup, expected):
    printed = python(setup + AUTO, driver_that_starts_with(status, tmp_path))
    assert printed == "cpu" if expected == "cpu" else expected in printed and "target cpu" in printed


def test_a_plain_install_takes_the_cpu_and_says_why(tmp_path):
    logged = "\n    import logging; logging.basicConfig(stream=sys.stdout)"
    printed = python(WITHOUT_BINDINGS + logged + AUTO, driver_that_starts_with(0, tmp_path))
    assert "install Tunery with its cuda extra" in printed and printed.endswith("\ncpu")


def test_a_gpu_that_is_hidden_is_none(tmp_path):
    assert python(AUTO, driver_that_starts_with(803, tmp_path) | {"CUDA_VISIBLE_DEVICES": ""}) == "cpu"


def test_a_card_whose_driver_is_not_found_is_still_there(tmp_path, monkeypatch):
    def missing(name):
        raise OSError(f"{name} is missing")

    monkeypatch.setattr(presence.ctypes, "CDLL", missing)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (tmp_path / "nvidiactl").touch()
    assert not presence.has_gpu(tmp_path)
    (tmp_path / "nvidia3").touch()
    assert presence.has_gpu(tmp_path)
