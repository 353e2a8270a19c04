"""The suite's own choice of cases, tried on small suites."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.samples import ROOT
from tests.support.sampling import seed_of

SUITE = """
def test_plain(): pass

@pytest.mark.thorough
def test_slow(): pass

@pytest.mark.every(3)
@pytest.mark.parametrize("n", range(6))
def test_sweep(n): pass

@pytest.mark.every(9)
@pytest.mark.parametrize("n", range(2))
def test_short_sweep(n): pass

@pytest.mark.seeds(one_in=12)
def test_property(seed): pass
"""


@pytest.fixture
def run(tmp_path):
    def run(suite, *options):
        (tmp_path / "test_it.py").write_text(f"import pytest\n{suite}")
        command = [sys.executable, "-m", "pytest", "-rp", "-p", "tests.support.sampling", "-p", "xdist"]
        command += ["--config-file", ROOT / "pyproject.toml", "--rootdir", tmp_path, "test_it.py", *options]
        command += [
            "--override-ini",
            f"pythonpath={ROOT}",
            "-p",
            "pytest_timeout",
            "--disable-plugin-autoload",
        ]
        variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        return subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)

    return run


def passed(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return sorted(re.findall(r"^PASSED \S*::test_(\S+)", done.stdout, re.MULTILINE))


def test_the_rest_is_what_the_quick_run_leaves_out_on_any_number_of_workers(run):
    quick, rest = passed(run(SUITE, "--numprocesses", "2")), passed(run(SUITE, "--rest"))
    assert sorted(quick + rest) == passed(run(SUITE, "--thorough"))
    assert [name.partition("[")[0] for name in quick] == [
        "plain",
        "property",
        "short_sweep",
        "sweep",
        "sweep",
    ]


@pytest.mark.thorough
def test_other_seeds_take_the_other_cases(run):
    taken = {name for seed in range(6) for name in passed(run(SUITE, "--seed", str(seed)))}
    assert taken >= {f"{name}[{n}]" for name in ("sweep", "property") for n in range(6)}


def test_the_rest_of_a_long_sweep_is_shared_out_among_commits(run):
    suite = '@pytest.mark.every(5, rest=2)\n@pytest.mark.parametrize("n", range(5))\ndef test_long(n): pass'
    each = [passed(run(suite, "--rest", "--seed", str(seed))) for seed in range(4)]
    assert {len(taken) for taken in each} == {2} and len(set().union(*each)) > 2


def test_the_header_names_the_seed_that_replays_a_run(run):
    first = run(SUITE)
    seed = re.search(r"^sample: --seed (\d+)", first.stdout, re.MULTILINE)[1]
    assert f"property[{seed}]" in passed(first)
    assert passed(run(SUITE, "--seed", seed)) == passed(first)


def test_the_seed_follows_the_files_until_there_is_a_commit(tmp_path):
    def git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
        subprocess.run(["git", *identity, *arguments], cwd=tmp_path, check=True, capture_output=True)
        return seed_of(tmp_path)

    def edit(text):
        (tmp_path / "core/a.py").write_text(text)
        return seed_of(tmp_path)

    (tmp_path / "core").mkdir()
    assert edit("a = 1") != edit("a = 2") == git("init")
    first = git("commit", "--allow-empty", "--message", "One")
    assert first == edit("a = 3") != git("commit", "--allow-empty", "--message", "Two")


@pytest.mark.parametrize(
    ("suite", "options", "cause"),
    [
        ('@pytest.mark.parametrize("n", [])\ndef test_it(n): pass', [], "Empty parameter set"),
        (SUITE, ["--cases", "0"], "with no case"),
        ('def test_it(): pytest.skip("too slow")', [], "may be skipped only"),
        ('@pytest.mark.skip("too slow")\ndef test_it(): pass', [], "may be skipped only"),
        ("@pytest.mark.xfail(run=False)\ndef test_it(): pass", [], "may be skipped only"),
        ('pytest.importorskip("no_such_module")', [], "may be skipped only"),
    ],
    ids=["no parameters", "no cases", "a skip", "a marked skip", "an expected failure", "a skipped module"],
)
def test_a_test_that_would_not_run_fails(run, suite, options, cause):
    done = run(suite, *options)
    assert done.returncode != 0 and cause in done.stdout + done.stderr


def test_a_test_may_be_skipped_for_lack_of_a_gpu(run):
    done = run('def test_it(): pytest.skip("it needs a GPU with TMA")')
    assert done.returncode == 0 and "1 skipped" in done.stdout
