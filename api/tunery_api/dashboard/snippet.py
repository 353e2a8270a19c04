"""A program that fetches a result from this server and runs it. Every text in it is a Python literal."""

from tunery_api.calls import Parameter, Profile
from tunery_api.dashboard.spelling import Written
from tunery_core.requests import asking_for
from tunery_core.wire import Result
from tunery_db.records import Slot

# Neither it nor one less is a zero to divide by.
_VALUE = 2
_FROM_ML_DTYPES = ("bfloat16", "float8_e4m3fn", "float8_e5m2")


def snippet(
    written: Written, slot: Slot, best: Result, profile: Profile | None, server: str, token: bool
) -> str:
    options = asking_for(slot.device) | {"shape": written.shape, "pack": slot.pack}
    keywords = ", ".join(f"{name}={value!r}" for name, value in options.items() if value)
    parameters = profile.parameters if profile and best.verified_on else []
    narrow = any(parameter.dtype in _FROM_ML_DTYPES for parameter in parameters)
    imports = (
        ["import os"] * token + ["import ml_dtypes"] * narrow + ["import numpy as np"] * bool(parameters)
    )
    lines = [
        *imports,
        "import tunery",
        "",
        "# Your own file, PrimFunc or IRModule finds the same result.",
        f"script = {_literal(written.script)}",
        "",
        f"client = tunery.Client({server!r}" + ", os.environ['TUNERY_TOKEN']" * token + ")",
        f"result = client.best(script, {keywords})",
        "kernel = result.build()" if best.verified_on else "print(result.source)  # A plan can't be built.",
    ]
    if parameters:
        names = [*written.parameters, *(f"p{at}" for at in range(len(written.parameters), len(parameters)))]
        each = zip(parameters, names, strict=False)
        lines += [
            "arguments = [",
            *(f"    {_argument(one)},  # {name}{', written' * one.written}" for one, name in each),
        ]
        lines += ["]", "kernel(*arguments)"]
    return "\n".join(lines) + "\n"


def _literal(script: str) -> str:
    plain = script.replace("\n", "").isprintable() and "'''" not in script and "\\" not in script
    return f"'''\n{script}'''" if plain else repr(script)


def _argument(parameter: Parameter) -> str:
    start, stop = parameter.allowed or (_VALUE, _VALUE + 1)
    kind = bool if parameter.dtype == "bool" else float if "float" in parameter.dtype else int
    value = kind(max(start, min(_VALUE, stop - 1)))
    if parameter.shape is None:
        return repr(value if parameter.size is None else parameter.size)
    dtype = f"ml_dtypes.{parameter.dtype}" if parameter.dtype in _FROM_ML_DTYPES else repr(parameter.dtype)
    return (
        f"np.full({parameter.shape!r}, {value!r}, {dtype})"
        if parameter.read
        else f"np.empty({parameter.shape!r}, {dtype})"
    )
