"""A workload in its sender's own words, for a program or a form that they will go on with."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tunery_api.dashboard.visit import Visit
from tunery_core.errors import BadInput
from tunery_core.script.functions import functions_of
from tunery_core.shapes import Sizes
from tunery_core.wire import Workload
from tunery_db.records import Projects
from tunery_db.spellings import spellings_of


@dataclass(frozen=True)
class Written:
    script: str
    shape: dict[str, int]
    parameters: Sequence[str] = ()


def as_written(visit: Visit, workload: Workload, sizes: Sizes, projects: Projects) -> Written:
    """With the name and the symbols that its pages show. Failing that, it is the canonical script."""
    shape = dict(zip(workload.symbols, sizes, strict=False))
    with visit.db.read() as connection:
        stored = spellings_of(connection, workload.key, projects)
    for script in _candidates(workload, stored):
        with contextlib.suppress(BadInput):
            function = functions_of(script)[0]
            if function.name == workload.name and function.dimensions >= set(workload.symbols):
                read = visit.service.reader.read(script, shape).workload
                if (read.key, read.symbols) == (workload.key, workload.symbols):
                    return Written(script, shape, function.parameters)
    return Written(workload.script, {f"n{position}": size for position, size in enumerate(sizes)})


def _candidates(workload: Workload, stored: Sequence[str]) -> Iterator[str]:
    # A stored one has a blank line for each that its file had around it.
    yield from (re.sub(r"\n{3,}", "\n\n", script).strip("\n") + "\n" for script in stored)
    names = {f"n{position}": symbol for position, symbol in enumerate(workload.symbols)} | {
        "main": workload.name
    }
    if all(name.isidentifier() for name in names.values()):
        yield re.sub(r"\w+", lambda word: names.get(word[0], word[0]), workload.script)
