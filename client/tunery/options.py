"""The arguments and options of `tune`, `best`, `pin` and `explain`."""

from pathlib import Path
from typing import Annotated

import typer

from tunery_core import limits

File = Annotated[Path, typer.Argument(metavar="FILE", help="A TVMScript file, with one PrimFunc or several.")]
Files = Annotated[list[Path], typer.Argument(metavar="FILE", help="TVMScript files, or one ONNX model.")]
FilesOrModels = Annotated[list[Path], typer.Argument(metavar="FILE", help="TVMScript files and ONNX models.")]
Functions = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="Only this function of a module; may be repeated.")
]
Target = Annotated[
    str, typer.Option(help="auto, cpu, cuda, a GPU such as h100, a device's name, or a TVM tag or dict.")
]
Shape = Annotated[
    list[str] | None, typer.Option(metavar="SIZES", help="Sizes of symbolic dimensions, such as m=1,16,256.")
]
TunedShape = Annotated[
    list[str] | None,
    typer.Option(
        metavar="SIZES",
        help="Sizes of symbolic dimensions, such as m=1,16,256. For a model also image=1x3x224x224.",
    ),
]
Trials = Annotated[
    int | None,
    typer.Option(
        help=f"The most candidates to try, counting stored ones.  [default: {limits.DEFAULT_TRIALS}; "
        f"{limits.DEFAULT_EMULATED_TRIALS} with --emulate]"
    ),
]
Seconds = Annotated[
    float | None,
    typer.Option(
        help="Begin no trial after this long, if any has succeeded. Alone, it lifts the limit on trials."
    ),
]
Hints = Annotated[
    list[str] | None, typer.Option(metavar="JSON", help="Try exactly this hint; may be repeated.")
]
Inputs = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", help="Your own arrays, by name, from numpy.savez. The others are generated."
    ),
]
ModelInputs = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Your own arrays for a model's check, from numpy.savez.")
]
Emulate = Annotated[
    bool, typer.Option("--emulate", help="For a GPU that isn't here: checked on the CPU, and never timed.")
]
Pack = Annotated[bool, typer.Option("--pack", help="Allow kernels that want constant operands packed.")]
Project = Annotated[
    str | None, typer.Option(metavar="NAME", help="The jobs' project.  [default: TUNERY_PROJECT, or default]")
]
Retune = Annotated[
    bool, typer.Option("--retune", help="Search afresh. The standing best still enters the final.")
]
NoWait = Annotated[
    bool,
    typer.Option("--no-wait", help="Queue the job, and return. With no server, `tunery jobs ID` runs it."),
]
KeepGoing = Annotated[
    bool, typer.Option("--keep-going", help="Name the functions that are refused, go on, and exit with 2.")
]
Output = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="Write each kernel's script, source, shared library and loader here."),
]
