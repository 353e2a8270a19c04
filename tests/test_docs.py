"""The manual runs as it is written, says what the code does, and has no broken link."""

import re
import shlex
import subprocess
import sys
import sysconfig

import pytest
import typer

from docs.tools import generate
from docs.tools.fields import docstring, meanings
from tests.support import manual
from tests.support.samples import ROOT
from tunery.cli import app
from tunery_rules import BUILT_IN, registry

PAGES = ["README.md", "CHANGELOG.md", *sorted(str(p.relative_to(ROOT)) for p in ROOT.glob("docs/**/*.md"))]


@pytest.mark.thorough
def test_the_readme(tmp_path):
    # `make test` is this very run, so here it only finds some tests.
    settings = {"ARGS": "--collect-only tests/test_install.py", "MAKEFLAGS": ""}
    made, tuned, compiled = manual.follow("README.md", tmp_path, **settings)
    assert re.search(r"Winner .*cpu_reduction.*\nTunery +[\d.]+ ms.*\nNumPy +[\d.]+ ms", made)
    assert "test_tunery_works_once_installed" in made
    assert re.search("cpu_panels|cpu_contraction", tuned) and "Tunery tuned a graph of 1 kernel " in compiled


@pytest.mark.thorough
def test_the_tutorial_of_a_kernel(tmp_path):
    _, tuned, _, dashboard, *_ = manual.follow("docs/tutorials/kernel.md", tmp_path, ["Results", "dense"])
    assert re.search("cpu_panels|cpu_contraction", tuned) and "<h2>Why it won</h2>" in dashboard


@pytest.mark.thorough
def test_the_tutorial_of_a_model(tmp_path):
    compiled, *_ = manual.follow("docs/tutorials/model.md", tmp_path)
    assert "PyTorch" not in compiled and (tmp_path / "shipped/libencoder.so").is_file()


@pytest.mark.thorough
def test_the_tutorial_of_a_plugin(tmp_path):
    # Apart from the tests' environment; and on one thread, since a busy machine makes a threaded kernel lose.
    site = sysconfig.get_path("purelib", vars={"base": tmp_path})
    settings = {"PIP_PREFIX": str(tmp_path), "PYTHONPATH": site, "TVM_NUM_THREADS": "1"}
    before, _, after = manual.follow("docs/tutorials/plugin.md", tmp_path, **settings)
    assert '"rule": "cpu_general"' in before and '"rule": "cpu_interleave"' in after


def test_the_example_of_the_passes(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    (_, example), (_, output) = manual.blocks_of("docs/reference/plugins.md")
    exec(example, {})
    assert capsys.readouterr().out == output


def test_the_site_builds_with_no_broken_link(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "changelog.html").is_file()


def test_the_generated_pages_are_current():
    stale = [file.name for file, text in generate.pages().items() if file.read_text() != text]
    assert not stale, "run `make docs`"


@pytest.mark.parametrize("name", BUILT_IN)
def test_each_rule_and_field_is_explained(name):
    hint = registry.rules()[name].hint
    assert docstring(hint) and set(hint.model_fields) <= set(meanings(hint))


def test_the_files_that_the_manual_names_exist():
    folders = "|".join(entry.name for entry in ROOT.iterdir() if entry.is_dir() and entry.name != "dist")
    for page in PAGES:
        text = (ROOT / page).read_text()
        named = re.findall(rf"[`@ ]((?:{folders})/[\w/.-]*\w)", text)
        linked = [(ROOT / page).parent / to for to in re.findall(r"\]\((?!http)([^)#]+)", text)]
        missing = [to for to in (*named, *linked) if not (ROOT / to).exists() and "NAME" not in str(to)]
        assert not missing, page


def test_the_commands_that_the_manual_shows_have_those_options():
    texts = "\n".join((ROOT / page).read_text() for page in PAGES if "generated" not in page)
    for line in re.findall(r"(?:^|`|\()tunery ([a-z][^`\n#|&)]*)", texts, re.MULTILINE):
        command, words = typer.main.get_command(app), shlex.split(line)
        while hasattr(command, "commands") and words:
            command = command.commands[words.pop(0)]
        options = {option for param in command.params for option in param.opts}
        assert {word for word in words if word.startswith("--")} <= options, line
