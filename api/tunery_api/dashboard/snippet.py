"""A program that fetches a result from this server and runs it. Every text in it is a Python literal."""

from tunery_api.calls import Parameter, Profile
from tunery_core.devices import EMULATED
from tunery_core.wire import Result, Workload
from tunery_db.records import Slot

_FROM_ML_DTYPES = ("bfloat16", "float8_e4m3fn", "float8_e5m2")


def snippet(
    workload: Workload, slot: Slot, best: Result, profile: Profile | None, server: str, token: bool
) -> str:
    options: dict[str, object] = {"target": slot.device.removesuffix(EMULATED)}
    options["shape"] = {f"n{position}": size for position, size in enumerate(slot.sizes)}
    options |= {"emulate": slot.device.endswith(EMULATED), "pack": slot.pack}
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
        f"script = {_literal(workload.script)}",
        "",
        f"client = tunery.Client({server!r}" + ", os.environ['TUNERY_TOKEN']" * token + ")",
        f"result = client.best(script, {keywords})",
        "kernel = result.build()" if best.verified_on else "print(result.source)  # A plan can't be built.",
        *(f"p{position} = {_argument(parameter)}" for position, parameter in enumerate(parameters)),
    ]
    if parameters:
        lines.append(f"kernel({', '.join(f'p{position}' for position in range(len(parameters)))})")
    return "\n".join(lines) + "\n"


def _literal(script: str) -> str:
    plain = script.replace("\n", "").isprintable() and "'" not in script and "\\" not in script
    return f"'''\n{script}'''" if plain else repr(script)


def _argument(parameter: Parameter) -> str:
    if parameter.shape is None:
        return repr(
            parameter.size if parameter.size is not None else 1.0 if "float" in parameter.dtype else 1
        )
    dtype = f"ml_dtypes.{parameter.dtype}" if parameter.dtype in _FROM_ML_DTYPES else repr(parameter.dtype)
    return f"np.zeros({parameter.shape!r}, {dtype})" + "  # written in place" * parameter.written
