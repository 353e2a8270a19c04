"""Machine code that is the same at every build.

NVRTC orders some of its work by addresses, so now and then it gives a source other, equivalent instructions.

Here it runs in a program whose heap is at a fixed address, since containers forbid turning off ASLR.
"""

import functools
import logging
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from tvm.support import cc

from tunery_core.cuda import nvrtc

_PROGRAM = Path(__file__).with_name("repeatable.c")


@functools.lru_cache(128)
def repeatable_cubin(source: str, arch: str) -> bytes:
    try:
        return _compiled_apart(source, arch)
    except (OSError, RuntimeError, ValueError, subprocess.CalledProcessError) as error:
        # If the source is at fault, this says why.
        cubin = nvrtc.compile_source(source, arch).cubin
        cause = " ".join(str(error).split())[-200:]
        logging.getLogger("tunery").warning("GPU code may differ between builds: %s", cause)
        return cubin


def _compiled_apart(source: str, arch: str) -> bytes:
    if cc.get_cc() is None:
        raise OSError("there is no C compiler; install g++")
    folders = nvrtc.header_folders()
    from cuda.pathfinder import load_nvidia_dynamic_lib

    library = Path(load_nvidia_dynamic_lib("nvrtc").abs_path).resolve()
    builtins = max(library.parent.glob("libnvrtc-builtins.so*"))
    with TemporaryDirectory() as folder:
        program = Path(folder, _PROGRAM.stem)
        # The linker would set its mode afterwards, which a worker's child may not do.
        program.touch(0o700)
        # g++ would take it for C++.
        cc.create_executable(str(program), ["-xc", str(_PROGRAM)], ["-fno-builtin", "-rdynamic", "-ldl"])
        Path(folder, nvrtc.TENSOR_MAP_FILE).write_bytes(nvrtc.TENSOR_MAP)
        # The length of a path would move all that is allocated after it.
        for name, target in folders.items():
            Path(folder, name).symlink_to(target)
        command = [str(program), str(library), str(builtins), *nvrtc.options_for(arch, [".", *folders])]
        text = nvrtc.lean(source).encode()
        return subprocess.run(command, input=text, cwd=folder, env={}, capture_output=True, check=True).stdout
