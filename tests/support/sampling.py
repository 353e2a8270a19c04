"""A pytest plugin: which cases a run takes, and that none goes missing in silence.

The commit seeds every sample, so one commit always gets the same cases, and the next gets others.
"""

import argparse
import math
import random
import shutil
import subprocess
import zlib
from collections import defaultdict
from pathlib import Path

import pytest

_EXCUSE = "needs a GPU"


def _positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} would leave tests with no case")
    return int(text)


def pytest_addoption(parser):
    parser.addoption("--seed", type=int, help="seeds every sample of cases; by default, the commit does")
    parser.addoption("--cases", type=_positive, default=8, help="how many cases the property tests draw")
    parser.addoption("--thorough", action="store_true", help="also what `thorough` and `every` leave out")
    parser.addoption("--rest", action="store_true", help="only what `thorough` and `every` leave out")


def seed_of(root: Path) -> int:
    """From the commit. A tree without one, such as an unpacked archive, goes by its Python files."""
    if (root / ".git").exists() and shutil.which("git"):
        head = subprocess.run(["git", "rev-parse", "HEAD"], cwd=root, capture_output=True, text=True)
        if head.returncode == 0:
            return int(head.stdout[:8], 16)
    return zlib.crc32(b"".join(path.read_bytes() for path in sorted(root.glob("[a-z]*/**/*.py"))))


def pytest_configure(config):
    config.addinivalue_line("markers", "thorough: only with --thorough or --rest")
    config.addinivalue_line(
        "markers", "every(n, rest=1): every n-th of its cases; with --rest, so many of the others"
    )
    config.addinivalue_line("markers", "seeds(one_in=1): takes a `seed`, for one in so many of --cases")
    if hasattr(config, "workerinput"):
        config.option.seed = config.workerinput["seed"]
    elif config.option.seed is None:
        config.option.seed = seed_of(config.rootpath)


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    # A worker that started after a commit would otherwise collect other tests than the rest did.
    node.workerinput["seed"] = node.config.option.seed


def pytest_report_header(config):
    return f"sample: --seed {config.option.seed} --cases {config.option.cases}"


def pytest_terminal_summary(terminalreporter, exitstatus, config):
    if exitstatus == pytest.ExitCode.TESTS_FAILED:
        terminalreporter.write_line(f"To draw the same cases again, add --seed {config.option.seed}")


def rng_for(config, purpose: str) -> random.Random:
    return random.Random(f"{config.option.seed} {purpose}")


def pytest_generate_tests(metafunc):
    if mark := metafunc.definition.get_closest_marker("seeds"):
        first, cases = metafunc.config.option.seed, metafunc.config.option.cases
        # Consecutive, since a test may take its operators in turn by the seed's remainder.
        metafunc.parametrize("seed", range(first, first + math.ceil(cases / mark.kwargs.get("one_in", 1))))


def _taken(config, items):
    """By a quick run, or with --rest by the run after it."""
    rest, taken, sweeps = config.option.rest, set(), defaultdict(list)
    for item in items:
        if (is_slow := bool(item.get_closest_marker("thorough"))) or not (
            mark := item.get_closest_marker("every")
        ):
            taken.update([item] * (is_slow == rest))
        else:
            sweeps[item.nodeid.partition("[")[0], mark.args[0], mark.kwargs.get("rest", 1)].append(item)
    for (name, step, rest_step), cases in sweeps.items():
        rng = rng_for(config, name)
        quick = cases[rng.randrange(min(step, len(cases))) :: step]
        others = [case for case in cases if case not in quick]
        taken.update(others[rng.randrange(rest_step) :: rest_step] if rest else quick)
    return taken


# Before -k and -m, which then choose among the same cases as a whole run has.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if not config.option.thorough:
        taken = _taken(config, items)
        config.hook.pytest_deselected(items=[item for item in items if item not in taken])
        items[:] = [item for item in items if item in taken]


def _fail_if_skipped(report):
    if report.skipped:
        reason = vars(report).pop("wasxfail") if hasattr(report, "wasxfail") else report.longrepr[-1]
        if _EXCUSE not in reason:
            report.outcome = "failed"
            report.longrepr = f'{reason}\nA test may be skipped only because it "{_EXCUSE}".'
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_skipped((yield))
