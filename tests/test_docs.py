"""The docs' examples run as they are written."""

import re

import pytest

from tests.support.oracles import ORACLES
from tests.support.samples import (
    CPU,
    ROOT,
    analysis_of,
    arguments_for,
    assert_close,
    call,
    compiled,
    sample,
    widened,
)
from tunery_rules import planning, registry


def python_in(page, heading=""):
    text = (ROOT / page).read_text()
    return re.search(r"```python\n(.*?)```", text[text.index(heading) :], re.DOTALL)[1]


@pytest.mark.thorough
def test_the_readmes_example(monkeypatch):
    monkeypatch.chdir(ROOT)
    names = {}
    exec(python_in("README.md", "## Tune a kernel"), names)
    assert names["result"].rule in ("cpu_panels", "cpu_contraction")


@pytest.mark.thorough
def test_the_readmes_pytorch_model(capsys):
    exec(python_in("README.md", "## Compile a PyTorch model"), {})
    shown = capsys.readouterr()
    assert "[64, 1024]" in shown.out and "Tunery tuned a graph of 1 kernel " in shown.err


def test_the_example_of_a_new_rule(monkeypatch):
    names = {}
    exec(python_in("docs/rules.md"), names)
    monkeypatch.setitem(registry.rules(), "cpu_unroll", names["RULE"])
    analysis = analysis_of(sample("sum_rows"))
    arguments = arguments_for(analysis.func)
    hints = [c.hint for c in planning.plan(analysis, CPU).candidates if c.hint["rule"] == "cpu_unroll"]
    call(compiled(analysis, hints[0]), arguments)
    assert_close(arguments[-1], ORACLES["sum_rows"](*widened(arguments)))


def test_the_worked_examples_of_the_passes(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    page = (ROOT / "docs/tensor-cores.md").read_text()
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, {})
    assert capsys.readouterr().out == re.search(r"```text\n(.*?)```", page, re.DOTALL)[1]
