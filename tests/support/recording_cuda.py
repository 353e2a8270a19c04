"""Stand-ins for the two libraries under TVM's CUDA runtime. They run nothing, and record the launches.

Run as a program, it calls a saved kernel in a process of its own, since TVM loads its runtime once.
"""

import ctypes
import importlib.util
import json
import os
import pickle
import runpy
import subprocess
import sys
from pathlib import Path

_ARGUMENTS = 12
STREAM = 77


def build(folder):
    """Each function that TVM's runtime imports calls `hook`, with its name and its arguments."""
    runtime = Path(importlib.util.find_spec("tvm").origin).with_name("lib") / "libtvm_runtime_cuda.so"
    symbols = subprocess.run(["nm", "-D", "-u", "-j", runtime], capture_output=True, text=True, check=True)
    names = [name.partition("@")[0] for name in symbols.stdout.split() if name.startswith("cu")]
    values = ", ".join(f"a{n}" for n in range(_ARGUMENTS))
    taken = values.replace("a", "long a")
    stubs = "".join(
        f'long {name}({taken}) {{ return hook("{name}", (long[]){{{values}}}); }}\n' for name in names
    )
    (folder / "stubs.c").write_text(f"long (*hook)(const char *, long *);\n{stubs}")
    for library, source in (("libcudart.so.13", folder / "stubs.c"), ("libcuda.so.1", os.devnull)):
        options = ["-shared", "-fPIC", f"-Wl,-soname,{library},--default-symver", "-o", folder / library]
        subprocess.run(["gcc", *options, "-x", "c", source], check=True)
    return folder


def record(libraries, calls):
    """A call has a `loader`, an `arch`, a `cubin`, `arguments`, and by kernel the `widths` of its operands.

    An argument is a number, or a shape and a dtype. Returns for each call its launches, or its error.
    """
    variables = os.environ | {"LD_LIBRARY_PATH": str(libraries), "TVM_USE_RUNTIME_LIB": "1"}
    done = subprocess.run(
        [sys.executable, "-I", __file__], input=pickle.dumps(calls), env=variables, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(done.stdout)


class _Card:
    def __init__(self):
        self.call, self.launches, self.kernels, self.sizes = None, [], [], {}

    def hook(self, name, arguments):
        return getattr(self, name.decode(), lambda *_: 0)(*arguments[:_ARGUMENTS]) or 0

    def cudaGetDeviceCount(self, count, *_):
        _int(count).value = 1

    def cudaGetDevice(self, device, *_):
        _int(device).value = 0

    def cudaDeviceGetAttribute(self, value, attribute, *_):
        _int(value).value = dict(zip((75, 76), divmod(self.call["arch"], 10), strict=True)).get(
            attribute & 255, 1
        )

    def cudaMalloc(self, pointer, size, *_):
        _long(pointer).value = address = (len(self.sizes) + 1) << 32
        self.sizes[address] = size

    def cuModuleLoadData(self, module, image, *_):
        _long(module).value = 1
        # Any error will do, where the code is not the verified one.
        return int(ctypes.string_at(image, len(self.call["cubin"])) != self.call["cubin"])

    def cuModuleGetFunction(self, function, module, name, *_):
        self.kernels.append(ctypes.string_at(name).decode())
        _long(function).value = len(self.kernels)

    def cuTensorMapEncodeTiled(self, tensor_map, dtype, rank, address, *_):
        _long(tensor_map).value = address

    def cuLaunchKernelEx(self, config, function, operands, *_):
        kernel = self.kernels[function - 1]
        places = (ctypes.c_uint64 * len(self.call["widths"][kernel])).from_address(operands)
        data = map(ctypes.string_at, places, self.call["widths"][kernel])
        self.launches.append(
            {
                "kernel": kernel,
                "sizes": (ctypes.c_uint32 * 7).from_address(config)[:],
                "stream": _long(config + 32).value,
                "operands": [int.from_bytes(value, "little") for value in data],
            }
        )


_int, _long = ctypes.c_int32.from_address, ctypes.c_uint64.from_address


def _main():
    card = _Card()
    hook = ctypes.CFUNCTYPE(ctypes.c_long, ctypes.c_char_p, ctypes.POINTER(ctypes.c_long))(card.hook)
    stubs = ctypes.CDLL("libcudart.so.13", ctypes.RTLD_GLOBAL)
    ctypes.c_void_p.in_dll(stubs, "hook").value = ctypes.cast(hook, ctypes.c_void_p).value
    import tvm_ffi
    from tvm import runtime

    seen = []
    for call in pickle.load(sys.stdin.buffer):
        card.call, card.launches = call, []
        try:
            kernel, given = runpy.run_path(call["loader"])["kernel"], call["arguments"]
            values = [runtime.empty(*a, runtime.cuda()) if isinstance(a, tuple) else a for a in given]
            with tvm_ffi.use_raw_stream(runtime.cuda(), call.get("stream", STREAM)):
                kernel(*values)
        except (ImportError, ValueError, TypeError) as error:
            seen.append({"error": str(error)})
            continue
        pointers = [value.data_ptr() if isinstance(value, tvm_ffi.Tensor) else None for value in values]
        seen.append({"launches": card.launches, "pointers": pointers, "allocated": list(card.sizes.items())})
    print(json.dumps(seen), flush=True)
    # The hook is gone by the time that TVM frees its workspaces.
    os._exit(0)


if __name__ == "__main__":
    _main()
