"""Runs a page of the manual as its reader would, block by block.

`sh` goes to bash. A block whose first line is a comment with a file's name is saved as that file, and any
other `python` is run. `text` is the output of the block before it.
"""

import html
import os
import re
import shlex
import subprocess
import sys
from functools import partial
from pathlib import Path

import httpx

from tests.support import commands
from tests.support.samples import ROOT
from tests.support.servers import wait_until

# What differs between machines and runs: hints, rules, and any word with a digit, with its unit.
_VARYING = re.compile(r"\{.*\}|cpu_\w+|[^\s,]*\d[^\s,]*(?: (?:[num]?s|trials?)\b)?")

_LINKED = ("examples", ".venv")


def blocks_of(page):
    return re.findall(r"^```(\w*)\n(.*?)^```$", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def follow(page, folder, clicks=(), **settings):
    """In a folder that looks like the checkout. Returns the output of each block that ran.

    That of `tunery serve` is the dashboard's page after `clicks`, which are the texts of links.
    """
    for name in _LINKED:
        (folder / name).symlink_to(ROOT / name)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    variables = os.environ | commands.NO_GPU | {"PATH": path, "COLUMNS": "110"} | settings
    outputs = []
    for language, text in blocks_of(page):
        if named := re.match(r"# ([\w/]+\.\w+)\n", text):
            file = folder / named[1]
            assert not file.exists(), f"{page} would overwrite {named[1]}"
            file.parent.mkdir(exist_ok=True)
            file.write_text(text)
        elif language == "text":
            _assert_alike(text, outputs[-1])
        elif text.startswith("tunery serve"):
            with commands.daemon(*shlex.split(text, comments=True)[1:], ready=r"listening on (\S+)") as url:
                outputs.append(_browse(url, clicks))
        else:
            command = [*{"sh": ["bash", "-ec"], "python": [sys.executable, "-c"]}[language], text]
            # The Makefile works on the checkout itself.
            place = ROOT if text.startswith("make ") else folder
            done = subprocess.run(
                command, cwd=place, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
            )
            assert done.returncode == 0, f"{text}\n{done.stdout}"
            outputs.append(done.stdout)
    return outputs


def _browse(url, clicks):
    with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:

        def link(path, text):
            return re.search(rf'href="([^"]+)"[^>]*>{text}</a>', client.get(path).raise_for_status().text)

        path = "/"
        for text in clicks:
            # A server that has just started is still listing its results.
            path = html.unescape(wait_until(partial(link, path, text))[1])
        return client.get(path).raise_for_status().text


def _assert_alike(shown, output):
    printed = set(map(_outline, output.splitlines()))
    for line in shown.splitlines():
        assert line.strip() in ("", "...") or _outline(line) in printed, f"{line}\nis not in\n{output}"


def _outline(line):
    return _VARYING.sub("_", " ".join(line.replace("(busy)", "").split()))
