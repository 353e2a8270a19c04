"""Code planted in a child aims only at files, servers and processes that these tests set up."""

import contextlib
import json
import os
import select
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest

from tests.support.commands import NO_GPU, curl, run
from tests.support.servers import wait_until
from tests.support.toy_child import DO, Text
from tunery_core.sandbox.grants import gpu_grants
from tunery_core.sandbox.landlock import Access
from tunery_core.sandbox.parent import Sandbox

ROOT = Path(__file__).parents[2]
ALL = ["files", "network", "processes"]
URL = "postgresql://user:hunter2@localhost/db"
REFUSED = {"EACCES", "EPERM"}


def intruder(**env):
    return contextlib.closing(Sandbox("tests.support.intruder", 1 << 30, env))


def attempt(sandbox, code):
    return sandbox.call(DO, Text(text=code), 30).text


@pytest.fixture(scope="module")
def child():
    with intruder() as sandbox:
        yield sandbox


@pytest.fixture
def hidden(tmp_path):
    (path := tmp_path / "hidden").write_text(URL)
    return path


@contextlib.contextmanager
def listening(family, kind, address):
    with socket.socket(family, kind) as server:
        server.bind(address)
        if kind == socket.SOCK_STREAM:
            server.listen()
        yield server


def under_a_parent(attempts, setup="", **env):
    """In a new parent that holds the database's URL. Returns its report, the outcomes, and what it logged."""
    program = f"""
        import json, os, sys
        sys.path.append({str(ROOT)!r})
        from tests.support.toy_child import DO, Text
        from tunery_core.sandbox import kernel, landlock, seccomp
        from tunery_core.sandbox.parent import Sandbox
        {setup}
        sandbox = Sandbox("tests.support.intruder", 1 << 30)
        outcomes = [sandbox.call(DO, Text(text=code), 30).text for code in {attempts!r}]
        print(json.dumps([sandbox.confinement, outcomes]))
        sandbox.close()
    """
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(program), URL],
        env=os.environ | {"TUNERY_DATABASE_URL": URL} | env,
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert done.returncode == 0, done.stderr
    return *json.loads(done.stdout), done.stderr


def test_the_protections_are_known_once_a_child_is_warm():
    with intruder() as sandbox:
        assert sandbox.confinement is None
        sandbox.wait_until_warm()
        assert sandbox.confinement == tuple(ALL)


def test_the_parent_and_its_database_url_are_out_of_reach():
    at_the_parent = [
        *(f"found = Path(f'/proc/{{os.getppid()}}/{name}').read_bytes()" for name in ("environ", "cmdline")),
        "open(f'/proc/{os.getppid()}/mem', 'rb')",
        "os.readlink(f'/proc/{os.getppid()}/fd/1')",
        "os.kill(os.getppid(), signal.SIGKILL)",
        "signal.pidfd_send_signal(os.pidfd_open(os.getppid()), signal.SIGKILL)",
        "fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, os.getppid())",
        "resource.prlimit(os.getppid(), resource.RLIMIT_NOFILE, (0, 0))",
        # PTRACE_SEIZE
        "libc = ctypes.CDLL(None, use_errno=True)\n"
        "if libc.ptrace(0x4206, os.getppid(), 0, 0): raise OSError(ctypes.get_errno(), '')",
    ]
    own = "found = Path('/proc/self/environ').read_bytes()"
    held, (environment, *outcomes), log = under_a_parent([own, *at_the_parent])
    assert (held, log) == (ALL, "")
    assert "TMPDIR" in environment and "hunter2" not in environment
    assert set(outcomes) <= REFUSED, outcomes


@pytest.mark.parametrize(
    "code",
    [
        "found = path.read_text()",
        "found = os.listdir(path.parent)",
        "os.symlink(path, 'link'); found = Path('link').read_text()",
        "os.link(path, 'copy'); found = Path('copy').read_text()",
        "os.close(os.open(path, os.O_RDONLY | os.O_TRUNC))",
        "path.write_text('')",
        "path.with_name('new').touch()",
        "path.with_name('new').mkdir()",
        "path.unlink()",
        "path.rename('taken')",
        "os.truncate(path, 0)",
        "path.chmod(0o777)",
        "os.chown(path, os.getuid(), os.getgid())",
        "os.utime(path, (0, 0))",
        "os.setxattr(path, 'user.note', b'')",
    ],
)
def test_a_hidden_file_is_neither_read_nor_changed(child, hidden, code):
    before = hidden.stat()
    assert attempt(child, f"path = Path({str(hidden)!r})\n{code}") in {*REFUSED, "EXDEV"}
    assert list(hidden.parent.iterdir()) == [hidden]
    assert (hidden.stat().st_ctime_ns, hidden.read_text()) == (before.st_ctime_ns, URL)


def test_a_program_that_the_child_starts_is_confined_too(child, hidden):
    code = f"found = subprocess.run(['cat', {str(hidden)!r}], capture_output=True).stderr"
    assert "Permission denied" in attempt(child, code)


def test_the_scratch_folder_is_the_childs_own(child):
    code = "os.mkdir('a'); Path('a/b').write_text('kept'); os.rename('a/b', 'c'); os.rmdir('a')"
    assert attempt(child, f"{code}; found = Path('c').read_text()") == "kept"


def test_of_a_project_on_the_path_only_installed_packages_are_read_and_nothing_is_written(
    tmp_path, monkeypatch
):
    files = {
        ".env": URL,
        "settings.py": f"URL = {URL!r}",
        "data/tunery.db": URL,
        "libextra.so.1": "library",
        "vendored/__init__.py": "ANSWER = 42",
        "vendored-1.dist-info/RECORD": "vendored/__init__.py,,\nvendored-1.dist-info/RECORD,,\n../bin/v,,",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    with intruder() as sandbox:
        read = {name: attempt(sandbox, f"found = open({str(tmp_path / name)!r}).read()") for name in files}
        assert [name for name in files if read[name] == "EACCES"] == [".env", "settings.py", "data/tunery.db"]
        assert attempt(sandbox, "import vendored; found = vendored.ANSWER") == "42"
        assert attempt(sandbox, "import vendored; open(vendored.__file__, 'a')") == "EACCES"


@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM])
@pytest.mark.parametrize("place", ["loopback", "path", "abstract"])
def test_no_server_is_reached(child, tmp_path, place, kind):
    family = socket.AF_INET if place == "loopback" else socket.AF_UNIX
    path = str(tmp_path / "s")
    with listening(
        family, kind, {"loopback": ("127.0.0.1", 0), "path": path, "abstract": ""}[place]
    ) as server:
        address, made = server.getsockname(), f"({family:d}, {kind:d})"
        ways = [
            f"s = socket.socket{made}; s.connect({address!r}); s.send(b'x')",
            f"socket.socket{made}.sendto(b'x', socket.MSG_FASTOPEN, {address!r})",
            f"socket.socketpair{made}[0].sendto(b'x', {address!r})",
        ]
        assert "done" not in [attempt(child, way) for way in ways]
        assert not select.select([server], [], [], 0)[0]
        exec(ways[0] + "; s.close()", {"socket": socket})
        assert select.select([server], [], [], 5)[0]


def test_no_ring_can_be_set_up(child):
    code = "libc = ctypes.CDLL(None, use_errno=True); libc.syscall(425, 1, ctypes.create_string_buffer(120))"
    assert attempt(child, f"{code}; raise OSError(ctypes.get_errno(), '')") == "ENOSYS"


def test_what_a_child_started_ends_with_it():
    with intruder() as sandbox:
        assert attempt(sandbox, "subprocess.Popen(['sleep', '60'], start_new_session=True)") == "EPERM"
        started = psutil.Process(int(attempt(sandbox, "found = subprocess.Popen(['sleep', '60']).pid")))

    def ended():
        with contextlib.suppress(psutil.NoSuchProcess):
            return started.status() == psutil.STATUS_ZOMBIE
        return True

    assert wait_until(ended, 10)


def test_a_gpus_child_may_do_what_the_driver_does_at_its_start():
    code = """
        import threading
        Path(f"/proc/self/task/{threading.get_native_id()}/comm").write_text("cuda-EvtHandlr")
        Path("/proc/devices").read_text(), Path("/proc/sys/vm/mmap_min_addr").read_text()
        os.close(os.memfd_create("cuda"))
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as own:
            own.bind("")
            own.listen()
    """
    with intruder(CUDA_VISIBLE_DEVICES="GPU-absent") as sandbox:
        assert attempt(sandbox, textwrap.dedent(code)) == "done"
        assert sandbox.confinement == tuple(ALL)


def test_a_gpus_child_gets_nvidias_devices_and_no_others(tmp_path):
    own = ["nvidia0", "nvidiactl", "nvidia-uvm", "nvidia-uvm-tools", "nvidia-caps"]
    for name in [*own, "shm", "sda"]:
        (tmp_path / "dev" / name).mkdir(parents=True)
    granted = {path.name: access for path, access in gpu_grants(tmp_path) if path.is_relative_to(tmp_path)}
    assert granted == dict.fromkeys(own, Access.DEVICE)


def lacking(refusal):
    """The parent's own filter makes the kernel seem to lack a mechanism."""
    return f"kernel.forgo_new_privileges(); seccomp.restrict([seccomp.Refusal({refusal}, error=38)])"


@pytest.mark.parametrize(
    ("setup", "expected", "reads", "connects", "warning"),
    [
        (lacking("444, 444"), ["network"], True, False, "not kept from: files, processes;"),
        (lacking("157, 167, seccomp.Argument(0, (22,))"), [], False, True, "files, network, processes;"),
        ("os.environ['TUNERY_UNCONFINED'] = '1'", [], True, True, ""),
    ],
    ids=["no Landlock", "no seccomp", "turned off"],
)
def test_without_a_mechanism_the_child_runs_and_says_so(hidden, setup, expected, reads, connects, warning):
    with listening(socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)) as server:
        attempts = [f"open({str(hidden)!r})", f"socket.socket().connect({server.getsockname()})"]
        held, outcomes, log = under_a_parent(attempts, setup)
    assert held == expected
    assert [outcome == "done" for outcome in outcomes] == [reads, connects]
    assert warning in log and bool(log) == bool(warning)


def without_landlock(*arguments, **settings):
    """The command, as a process."""
    imports = "from tunery_core.sandbox import kernel, seccomp; from tunery.cli import main"
    program = [sys.executable, "-c", f"{imports}; {lacking('444, 444')}; main()", *map(str, arguments)]
    return subprocess.Popen(program, env=os.environ | NO_GPU | settings, stderr=subprocess.PIPE, text=True)


@pytest.mark.thorough
def test_without_landlock_no_one_elses_code_runs_unless_that_is_asked_for():
    for refused in (without_landlock("worker"), without_landlock("serve", TUNERY_ADMIN_TOKEN="a" * 32)):
        said = refused.communicate(timeout=60)[1]
        assert refused.returncode == 1 and "needs Landlock" in said and "TUNERY_UNCONFINED=1" in said
    with without_landlock("worker", TUNERY_UNCONFINED="1") as worker:
        waits = any("is waiting for work" in line for line in worker.stderr)
        worker.terminate()
    assert waits


@pytest.mark.thorough
def test_without_landlock_ones_own_scripts_are_tuned_until_a_server_gets_a_token():
    own = without_landlock("tune", ROOT / "tests/workloads/edge/gemv_tiny.py", "--trials", 1)
    assert "Landlock" in own.communicate(timeout=200)[1] and own.returncode == 0
    with without_landlock("serve", "--port", 0) as server:
        try:
            url = next(line for line in server.stderr if "listening on" in line).split()[-1]
            assert (
                wait_until(lambda: curl(f"{url}/v1/jobs"), ignoring=[subprocess.CalledProcessError])[0] == 200
            )
            token = run("token", "create", "other", "--role", "submit").stdout.strip()
            status, problem = curl(f"{url}/v1/jobs", "--oauth2-bearer", token)
        finally:
            server.terminate()
    assert status == 500 and "needs Landlock" in problem["detail"]


def test_a_thread_from_before_the_confinement_voids_the_report(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()"
    )
    assert under_a_parent(["pass"], f"sys.path.insert(0, {str(tmp_path)!r})")[:2] == ([], ["done"])


def test_a_childs_imports_get_their_bytecode_though_it_cannot_write(tmp_path, monkeypatch):
    (package := tmp_path / "fresh").mkdir()
    (package / "library.py").touch()
    (package / "child.py").write_text(
        "import fresh.library\n"
        "from tunery_core.sandbox.child import serve\n"
        "if __name__ == '__main__': serve({})"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with contextlib.closing(Sandbox("fresh.child", 1 << 30)) as sandbox:
        sandbox.wait_until_warm()
    assert {path.name.partition(".")[0] for path in package.glob("__pycache__/*")} == {"child", "library"}
