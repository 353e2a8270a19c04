"""Writes docs/generated from the code: python -m docs.tools.generate"""

import inspect
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, get_args

import typer
from fastapi import FastAPI
from fastapi.routing import APIRoute
from pydantic import BaseModel

import tunery
import tunery.pytorch
from docs.tools.fields import docstring, fields_table, table
from tunery.cli import app
from tunery.packed import PackedKernel
from tunery.pytorch.options import Options
from tunery_api import openapi
from tunery_api.routes import ROUTERS, admin
from tunery_core import plans, races, tuned_models, upkeep, wire
from tunery_core.gpus import catalogue
from tunery_core.settings import Settings
from tunery_rules import BUILT_IN, registry

FOLDER = Path(__file__).parents[1] / "generated"
_HEADER = "<!-- Generated from the code by `make docs`. Edit the docstrings and comments, not this file. -->"
_REPLIES = (
    *(wire.Job, wire.Result, wire.Trial, wire.Batch, plans.Explanation, wire.Worker),
    *(races.Races, tuned_models.Model, wire.Lookup, upkeep.Change, upkeep.Stale, upkeep.Withdrawal),
)


def commands() -> Iterator[str]:
    yield "# Commands"
    yield "`tunery COMMAND --help` prints the same. `tunery --version` prints Tunery's version and TVM's."
    yield from _commands(typer.main.get_command(app), "tunery")


def _commands(group: Any, prefix: str) -> Iterator[str]:
    for name, command in sorted(group.commands.items()):
        path = f"{prefix} {name}"
        if hasattr(command, "commands"):
            yield from _commands(command, path)
            continue
        context = typer.Context(command)
        usage = re.sub("[{}]", "", " ".join([path, *command.collect_usage_pieces(context)]))
        yield from (f"## {path}", f"`{usage}`", command.help)
        records = filter(None, (param.get_help_record(context) for param in command.params))
        if rows := [(f"`{_plain(spelling)}`", " ".join(meaning.split())) for spelling, meaning in records]:
            yield table(["argument", "meaning"], rows)


def _plain(spelling: str) -> str:
    """Typer writes a type after each name, which an argument doesn't need."""
    return spelling if spelling.startswith("-") else spelling.split()[0]


def hints() -> Iterator[str]:
    yield "# Rules and their hints"
    yield "A hint is a JSON object: `rule`, that rule's fields, and perhaps `groups`."
    rules, parts = registry.rules(), dict[type, None]()
    for name in BUILT_IN:
        hint = rules[name].hint
        yield from (f"## {name}", docstring(hint), fields_table(hint))
        kinds = (kind for f in hint.model_fields.values() for kind in (f.annotation, *get_args(f.annotation)))
        parts |= {kind: None for kind in kinds if inspect.isclass(kind) and issubclass(kind, BaseModel)}
    for part in parts:
        yield from (f"## {part.__name__}", docstring(part), fields_table(part))


def python() -> Iterator[str]:
    yield "# Python"
    yield "Importing `tunery` and asking a server import no TVM."
    for name in ("tune", "best", "explain", "tune_module", "apply_best"):
        yield from _callable(f"## tunery.{name}", getattr(tunery.Client, name))
    for function in (tunery.save_module, tunery.pin, tunery.Client):
        yield from _callable(f"## tunery.{function.__name__}", function)
    for cls in (tunery.Result, tunery.ResultSet, PackedKernel):
        yield from (f"## {cls.__name__}", docstring(cls))
        for name, method in vars(cls).items():
            if inspect.isfunction(method) and method.__doc__ and not name.startswith("_"):
                yield from _callable(f"### {cls.__name__}.{name}", method)
    for report in (tunery.ModelReport, tunery.KernelReport, tunery.pytorch.GraphReport):
        derived = inspect.getmembers(report, lambda member: isinstance(member, property))
        rows = "".join(f"\n| `{name}` | | {docstring(member)} |" for name, member in derived)
        yield from (f"## {report.__name__}", docstring(report), fields_table(report, defaults=False) + rows)
    yield from ("## Options of torch.compile", fields_table(Options), "## Errors")
    errors = [error for name in tunery.__all__ if _is_error(error := getattr(tunery, name))]
    yield table(["error", "meaning"], ((f"`tunery.{error.__name__}`", docstring(error)) for error in errors))


def _is_error(value: object) -> bool:
    return inspect.isclass(value) and issubclass(value, Exception)


def _callable(heading: str, function: Callable[..., Any]) -> Iterator[str]:
    parameters = inspect.signature(function).parameters.values()
    bare = [one.replace(annotation=one.empty) for one in parameters if one.name != "self"]
    yield from (heading, f"`{function.__name__}{inspect.Signature(bare)}`", docstring(function))


def rest() -> Iterator[str]:
    server = FastAPI(generate_unique_id_function=lambda route: route.name)
    for_admins = {route.name for route in admin.router.routes if isinstance(route, APIRoute)}
    for router in ROUTERS:
        server.include_router(router)
    openapi.complete(document := server.openapi())
    yield "# REST routes and objects"
    yield "[The reference](../reference.md#rest) has the conventions, and a server's `/docs` every schema."
    rows = []
    for path, operations in sorted(document["paths"].items()):
        for method, route in operations.items():
            query = [f"`{one['name']}`" for one in route.get("parameters", ()) if one["in"] == "query"]
            body = _named_in(route.get("requestBody"))
            takes = ", ".join(query)
            if body:
                takes = f"`{{{', '.join(document['components']['schemas'][body]['properties'])}}}`"
            reply = _named_in(next(iter(route["responses"].values())))
            does = "For admins. " * (route["operationId"] in for_admins)
            does += " ".join(route.get("description", "").split())
            rows.append((f"`{method.upper()} {path}`", takes, reply, does))
    yield from ("## Routes", table(["route", "query, or JSON body", "reply", "notes"], rows))
    yield from ("## JobRequest", fields_table(wire.JobRequest))
    for reply_class in _REPLIES:
        yield from (f"## {reply_class.__name__}", docstring(reply_class), fields_table(reply_class, False))


def _named_in(part: object) -> str:
    found = re.search(r"#/components/schemas/(\w+)", json.dumps(part))
    name = found[1] if found else ""
    return re.sub(r"^Page_(\w+)_$", r"Page of \1", re.sub(r"Annotated_\w+", "Entry_", name))


def settings() -> Iterator[str]:
    def variable(field: str) -> str:
        return str(Settings.model_fields[field].validation_alias or f"TUNERY_{field.upper()}")

    yield from ("# Settings and GPUs", "## Environment variables", fields_table(Settings, named=variable))
    yield "`CUDA_VISIBLE_DEVICES` limits the GPUs, and `TUNERY_UNCONFINED=1` turns confinement off."
    yield "## The GPU catalogue"
    yield "Rates are published peaks, dense and with float32 sums. They only feed the estimates."
    heads = ("multiprocessors", "shared KiB per block", "L2 MiB", "GB/s", "fp32 TFLOPS", "fp16 tensor TFLOPS")
    rows = []
    for name, gpu in catalogue().items():
        sizes = gpu.multiprocessors, gpu.shared_bytes_per_block / 2**10, gpu.l2_bytes / 2**20
        figures = (*sizes, gpu.bandwidth_gbs, gpu.fp32_tflops, gpu.tensor_tflops)
        rows.append([f"`{name}`", gpu.model, f"sm_{gpu.arch}", *(f"{figure:g}" for figure in figures)])
    yield table(["target", "model", "arch", *heads], rows)


def pages() -> dict[Path, str]:
    return {
        FOLDER / f"{page.__name__}.md": "\n\n".join([_HEADER, *filter(None, page())]) + "\n"
        for page in (commands, hints, python, rest, settings)
    }


if __name__ == "__main__":
    for file, text in pages().items():
        file.write_text(text)
