import gzip
import hashlib
import json
import re
from pathlib import Path

import httpx
import pytest

import tunery
from tests.exchange.conftest import TOKEN
from tests.support.samples import (
    CPU,
    analysis_of,
    arguments_for,
    assert_close,
    buffer,
    function,
    paths,
    sample,
)
from tunery_core import limits
from tunery_core.dump.entries import JobEntry, StoredResult
from tunery_core.errors import BadInput
from tunery_core.gpus import catalogue_device
from tunery_core.script.keys import workload_key
from tunery_core.script.parse import scheduled_script
from tunery_core.upkeep import TokenRequest
from tunery_core.versions import tvm_version
from tunery_core.wire import JobRequest, LookupRequest
from tunery_rules import planning

FORMAT_1 = Path(__file__).with_name("fixtures") / "format-1.jsonl.gz"
DOUBLE = function(
    f"{buffer('A', (256,))}, {buffer('B', (256,))}",
    """
for i in range(256):
    with T.sblock("double"):
        vi = T.axis.remap("S", [i])
        B[vi] = A[vi] * T.float32(2)
""",
)


def lines_of(path):
    return gzip.decompress(path.read_bytes()).splitlines(keepends=True)


def edited(kind, change):
    """The fixture with its last entry of a kind changed, and a checksum to match."""
    header, *lines, _ = lines_of(FORMAT_1)
    entries = [json.loads(line) for line in lines]
    change([entry for entry in entries if entry["kind"] == kind and entry.get("result", True)][-1])
    body = "".join(json.dumps(entry) + "\n" for entry in entries).encode()
    end = {"kind": "end", "entries": len(entries), "sha256": hashlib.sha256(body).hexdigest()}
    return header + body + json.dumps(end).encode()


def with_script(change):
    def edit(workload):
        workload["script"] = change(workload["script"])
        workload["key"] = workload_key(workload["script"])

    return edited("workload", edit)


DAMAGE = {
    "empty": (lambda: b"", "not written by"),
    "another file": (lambda: b"SQLite format 3\0", "not written by"),
    "a later format": (lambda: b'{"format": "tunery dump", "version": 2}\n', "format 2.*upgrade"),
    "cut in the stream": (lambda: FORMAT_1.read_bytes()[:-40], "cut short"),
    "cut in a line": (lambda: b"".join(lines_of(FORMAT_1)[:-1])[:-40], "cut short at line"),
    "cut after a line": (lambda: b"".join(lines_of(FORMAT_1)[:-2]), "cut short"),
    "a flipped bit": (lambda: FORMAT_1.read_bytes()[:-8] + b"\0" * 8, "damaged"),
    "a changed figure": (
        lambda: b"".join(lines_of(FORMAT_1)).replace(b'"trials":', b'"trials":1'),
        "checksum",
    ),
    "two dumps": (lambda: FORMAT_1.read_bytes() * 2, "after its end"),
    "a wrong key": (lambda: edited("workload", lambda entry: entry.update(key="a" * 64)), "key of workload"),
    "not canonical": (lambda: with_script(lambda text: "print(1)\n" + text), "key of workload"),
    "Python in a workload": (
        lambda: with_script(lambda text: text + "    print(1)\n"),
        "print is not allowed",
    ),
    "Python in a result": (
        lambda: edited(
            "job", lambda job: job["result"].update(script="import os\n" + job["result"]["script"])
        ),
        "has `import os`",
    ),
    "a claim": (
        lambda: edited("job", lambda job: job["result"].update(verified_on=None, latency_ms=0.0)),
        "verified and timed",
    ),
    "a missing workload": (
        lambda: edited("job", lambda job: job.update(workload="a" * 64)),
        "no entry before",
    ),
    "a missing device": (
        lambda: edited("device", lambda entry: entry["device"].update(name="a")),
        "no entry before",
    ),
    "a missing job": (lambda: edited("trial", lambda trial: trial.update(job="a")), "no entry before"),
    "a NUL": (lambda: edited("trial", lambda trial: trial.update(message="\0")), "NUL"),
}


@pytest.mark.parametrize("case", DAMAGE)
def test_a_damaged_or_doctored_file_is_refused_whole(laptop, tmp_path, case):
    content, cause = DAMAGE[case]
    (tmp_path / "bad").write_bytes(content())
    laptop.run("token", "create", "anyone", "--role", "read")
    laptop.run("dump", tmp_path / "before")
    status, _, error = laptop.run("load", tmp_path / "bad")
    assert status == 2 and "nothing is loaded" in error and re.search(cause, error), error
    laptop.run("dump", tmp_path / "after")
    assert (tmp_path / "after").read_bytes() == (tmp_path / "before").read_bytes()


def test_a_laptops_results_answer_elsewhere(laptop, destination, tmp_path):
    (tmp_path / "double.py").write_text(DOUBLE)
    job = json.loads(
        laptop.run("tune", tmp_path / "double.py", "--target", "cpu", "--trials", 1, "--json")[1]
    )
    assert laptop.run("dump", tmp_path / "laptop.gz")[0] == 0
    status, shown, _ = destination.run("load", tmp_path / "laptop.gz")
    assert status == 0 and "best" in shown

    (found,) = destination.backend.lookup(LookupRequest(scripts=[DOUBLE], target=job["device"]))
    assert found.model_dump(mode="json") == job["best"]
    given, doubled = arguments_for(analysis_of(DOUBLE).func)
    tunery.Result.model_validate(dict(found)).build()(given, doubled)
    assert_close(doubled, 2.0 * given)
    assert destination.backend.submit(JobRequest(script=DOUBLE, target=job["device"], trials=1)).cached

    secret = destination.backend.create_token(TokenRequest(name="someone", role="read")).secret
    destination.run("dump", tmp_path / "once")
    assert "nothing new" in destination.run("load", tmp_path / "laptop.gz")[1]
    destination.run("dump", tmp_path / "twice")
    backup = (tmp_path / "twice").read_text()
    assert backup == (tmp_path / "once").read_text()
    assert secret not in backup and hashlib.sha256(secret.encode()).hexdigest() not in backup


def test_a_dump_of_the_first_format_loads_however_it_was_saved(destination, tmp_path):
    pasted = b"\xef\xbb\xbf" + b"".join(lines_of(FORMAT_1)).replace(b"\n", b"\r\n") + b"\r\n"
    (tmp_path / "pasted").write_bytes(pasted)
    assert destination.run("load", tmp_path / "pasted")[1].startswith("loaded 2 workloads, 4 jobs")
    assert "nothing new" in destination.run("load", FORMAT_1)[1]
    destination.run("dump", tmp_path / "again.gz")
    again = [json.loads(line) for line in lines_of(tmp_path / "again.gz")]
    for entry in map(json.loads, lines_of(FORMAT_1)[1:-1]):
        if result := entry.get("result"):
            result |= {"coverage": 1 if result["verified_on"] else None, "why_unchecked": None}
            result |= dict.fromkeys(["cleared", "set_aside", "gain"])
            result |= {"checks_version": 1, "contended": False}
        if entry["kind"] == "device":
            entry["device"] |= {"costs": None, "dot_product": False}
        assert any(entry.items() <= found.items() for found in again)


@pytest.mark.thorough
def test_a_lookup_whose_reply_is_too_large_is_asked_in_parts(new_team, tmp_path):
    def enlarge(job):
        job["result"]["id"], job["sizes"] = "large", [24]
        job["tvm_version"], job["result"]["source"] = tvm_version(), "/" * (limits.LOOKUP_REPLY_BYTES // 10)

    (tmp_path / "large").write_bytes(edited("job", enlarge))
    entries = map(json.loads, lines_of(FORMAT_1))
    script = next(entry["script"] for entry in entries if entry.get("name") == "row_squares")
    request = LookupRequest(scripts=[script] * 10, target="a100", emulate=True, shape={"n0": 24})
    assert new_team.run("load", tmp_path / "large")[0] == 0
    reply = httpx.post(
        f"{new_team.settings['TUNERY_SERVER']}/v1/lookup",
        json=request.model_dump(),
        headers={"Authorization": f"Bearer {TOKEN}"},
        trust_env=False,
    )
    assert reply.status_code == 413 and "9 scripts at a time" in reply.text
    assert [found.id for found in new_team.backend.lookup(request)] == ["large"] * 10


def test_a_dump_replaces_only_a_dump(laptop, tmp_path):
    (tmp_path / "mine.py").write_text(DOUBLE)
    for path in (tmp_path / "mine.py", tmp_path, tmp_path / "nowhere/dump"):
        assert laptop.run("dump", path)[0] == 2
    assert [laptop.run("dump", tmp_path / "dump")[0] for _ in range(2)] == [0, 0]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["dump", "mine.py"]
    assert (tmp_path / "mine.py").read_text() == DOUBLE


def screen(script, kind="llvm"):
    result = StoredResult.model_construct(id="r", script=script, packing=None, target={"kind": kind})
    JobEntry.model_construct(result=result).screen()


@pytest.mark.parametrize(
    "line",
    [
        "print(1)",
        "range = eval",
        "T.utils.os.system('x')",
        "x = T.utils\n    x.os.system('x')",
        "x = T",
        "A.__class__",
        "[x for x in A]",
        "T.alloc_buffer(('print(1)',))",
        "T.meta_var({'a': 1})",
        "T.call_extern('int32', 'abort')",
        "T.call_intrin('int32', 'tirx.call_extern', 'abort')",
        "T.call_packed('f')",
        "T.sblock_attr({'pragma_import_llvm': 'x'})",
        "def inner(): pass",
    ],
)
def test_a_results_script_may_not_run_python_or_foreign_code(line):
    screen(DOUBLE)
    with pytest.raises(BadInput, match="its script has"):
        screen(f"{DOUBLE}\n    {line}\n")


@pytest.mark.thorough
@pytest.mark.parametrize("path", paths("check"), ids=lambda path: path.stem)
@pytest.mark.parametrize("gpu", [None, "h100"])
def test_every_rules_scripts_pass_the_screen(path, gpu):
    analysis = analysis_of(sample(path.stem), **{"m": 16} if "dynamic" in path.stem else {})
    device = catalogue_device(gpu) if gpu else CPU
    leaders = {
        c.hint["rule"]: c.hint for c in reversed(planning.plan(analysis, device, pack=True).candidates)
    }
    assert leaders
    for hint in leaders.values():
        screen(scheduled_script(planning.schedule(analysis, device, hint).mod["main"]), device.target["kind"])
