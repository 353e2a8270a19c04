"""The stand-in's entry points. Like a real card, it runs queued work later: when the host waits for it."""

import collections
import ctypes
import itertools
import json
import math
import os
import re
import sys
import threading
import time
import traceback
import uuid
from ctypes import POINTER, c_char_p, c_float, c_int, c_uint, c_uint64, c_void_p
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from cuda.bindings.driver import CUdevice_attribute, CUfunction_attribute, CUresult, CUtensorMapDataType

from tunery_core.cuda.program import SWIZZLE_BYTES, CudaModule, Launch, Program, Scalar, TensorMap

_SCALARS = {
    "bool": "bool",
    "signed char": "int8",
    "uchar": "uint8",
    "short": "int16",
    "ushort": "uint16",
    "int": "int32",
    "uint": "uint32",
    "long long": "int64",
    "half": "float16",
    "nv_bfloat16": "bfloat16",
    "float": "float32",
    "double": "float64",
}
_SHARED_UNASKED = 48 << 10
_GLOBAL, _THREAD_LOCAL, _RELAXED = range(3)
_ENTRIES = {}


class Refused(Exception):
    def __init__(self, status, detail=""):
        self.status, self.detail = getattr(CUresult, f"CUDA_ERROR_{status}"), detail


def entry(*types, needs="context", in_capture="allowed"):
    """Serves a method as the entry point of its name. It `needs` nothing, "init", or a working "context".

    While a graph is captured it is "allowed", "unsafe" (for a thread in relaxed mode only) or "forbidden".
    """

    def register(method):
        def serve(*arguments):
            with driver.lock:
                try:
                    driver.require(needs)
                    driver.captures.permit(method.__name__, in_capture)
                    method(driver, *arguments)
                except Refused as refused:
                    driver.details[refused.status] = refused.detail
                    return refused.status
                except Exception as error:
                    traceback.print_exc()
                    driver.details[CUresult.CUDA_ERROR_UNKNOWN] = repr(error)
                    return CUresult.CUDA_ERROR_UNKNOWN
            return 0

        _ENTRIES[method.__name__] = ctypes.CFUNCTYPE(c_int, *types)(serve)
        return method

    return register


def put(address, kind, value):
    kind.from_address(address).value = value


@dataclass
class Function:
    name: str
    source: str
    module: int
    # None for a pointer.
    dtypes: list
    static_shared_bytes: int
    dynamic_shared_allowed: int


@dataclass
class Capture:
    thread: int
    mode: int
    # What each replay runs.
    nodes: list
    spoiled: bool = False


class Captures:
    """By the rules that cuda.h gives at cuThreadExchangeStreamCaptureMode."""

    def __init__(self):
        self.by_stream = {}
        self.modes = collections.defaultdict(lambda: _GLOBAL)

    def permit(self, name, kind):
        thread = threading.get_ident()

        def objects(capture):
            if kind != "unsafe":
                return kind == "forbidden"
            if _RELAXED in (self.modes[thread], capture.mode):
                return False
            return capture.thread == thread or self.modes[thread] == capture.mode == _GLOBAL

        self.spoil(name, list(filter(objects, self.by_stream.values())))

    def spoil(self, name, captures):
        for capture in captures:
            capture.spoiled = True
        if captures:
            raise Refused("STREAM_CAPTURE_UNSUPPORTED", f"{name} while a stream is captured")


class Driver:
    def __init__(self, settings):
        self.version = settings["version"]
        self.cards = _visible(settings["cards"])
        self.lock = threading.RLock()
        self.started = False
        self.stacks = collections.defaultdict(list)
        self.memory, self.modules, self.functions, self.events, self.maps = {}, {}, {}, {}, {}
        # Far from any mapping, so that the host can't use a device pointer by mistake.
        self.handles = itertools.count(1 << 56, 1 << 36)
        self.queue = collections.deque()
        self.captures, self.graphs = Captures(), {}
        self.draining = False
        self.fault = None
        self.details, self.texts = {}, {}
        # What the card has run: kernels by name, and "event".
        self.log = collections.deque(maxlen=10_000)

    @property
    def stack(self):
        return self.stacks[threading.get_ident()]

    @property
    def card(self):
        return self.cards[self.stack[-1] - 1]

    def require(self, needs):
        if needs and not self.started:
            raise Refused("NOT_INITIALIZED")
        if needs == "context" and not self.stack:
            raise Refused("INVALID_CONTEXT")
        if needs == "context" and self.fault:
            raise self.fault

    def drain(self):
        # A finalizer may call in while a kernel is being emulated.
        if self.draining:
            return
        self.draining = True
        try:
            while self.queue:
                self.queue.popleft()()
        except Refused as fault:
            self.fault = fault
            self.queue.clear()
            raise
        finally:
            self.draining = False

    def submit(self, stream, work):
        capture = self.captures.by_stream.get(stream)
        if capture and capture.spoiled:
            raise Refused("STREAM_CAPTURE_INVALIDATED")
        (capture.nodes if capture else self.queue).append(work)

    def span(self, pointer, size=0):
        """From the pointer to the end of its allocation."""
        start = pointer >> 36 << 36
        if start not in self.memory or pointer - start + size > self.memory[start].size:
            raise Refused("INVALID_VALUE", f"no allocation holds {size} bytes at {pointer:#x}")
        return self.memory[start][pointer - start :]

    def known(self, table, handle):
        if handle not in table:
            raise Refused("INVALID_HANDLE")
        return table[handle]

    def new(self, table, out, value):
        table[handle := next(self.handles)] = value
        put(out, c_uint64, handle)

    @entry(c_uint, needs=None)
    def cuInit(self, _flags):
        if not self.cards:
            raise Refused("NO_DEVICE")
        self.started = True

    @entry(c_void_p, needs=None)
    def cuDriverGetVersion(self, out):
        put(out, c_int, self.version)

    @entry(c_int, c_void_p, needs=None)
    def cuGetErrorString(self, status, out):
        text = f"stand-in: {self.details.get(status) or 'refused'}".encode()
        put(out, c_char_p, self.texts.setdefault(text, text))

    @entry(c_void_p, needs="init")
    def cuDeviceGetCount(self, out):
        put(out, c_int, len(self.cards))

    @entry(c_void_p, c_int, needs="init")
    def cuDeviceGet(self, out, ordinal):
        if not 0 <= ordinal < len(self.cards):
            raise Refused("INVALID_DEVICE")
        put(out, c_int, ordinal)

    @entry(c_void_p, c_int, c_int, needs="init")
    def cuDeviceGetName(self, out, size, device):
        put(out, ctypes.c_char * size, f"Stand-in {self.cards[device]['model']}".encode())

    @entry(c_void_p, c_int, needs="init")
    def cuDeviceGetUuid(self, out, device):
        ctypes.memmove(out, uuid.UUID(self.cards[device]["uuid"]).bytes, 16)

    @entry(c_void_p, c_int, needs="init")
    def cuDeviceTotalMem(self, out, device):
        put(out, c_uint64, self.cards[device]["memory_bytes"])

    @entry(c_void_p, c_int, c_int, needs="init")
    def cuDeviceGetAttribute(self, out, attribute, device):
        card = self.cards[device]
        values = {
            "COMPUTE_CAPABILITY_MAJOR": card["arch"] // 10,
            "COMPUTE_CAPABILITY_MINOR": card["arch"] % 10,
            "MULTIPROCESSOR_COUNT": card["multiprocessors"],
            "MAX_THREADS_PER_MULTIPROCESSOR": card["threads_per_multiprocessor"],
            "MAX_BLOCKS_PER_MULTIPROCESSOR": card["blocks_per_multiprocessor"],
            "MAX_REGISTERS_PER_MULTIPROCESSOR": 65536,
            "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": card["shared_bytes_per_multiprocessor"],
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": card["shared_bytes_per_block"],
            "L2_CACHE_SIZE": card["l2_bytes"],
            "CLOCK_RATE": card["clock_khz"],
            "MEMORY_CLOCK_RATE": card["memory_clock_khz"],
            "GLOBAL_MEMORY_BUS_WIDTH": card["bus_bits"],
        }
        put(out, c_int, values[CUdevice_attribute(attribute).name.removeprefix("CU_DEVICE_ATTRIBUTE_")])

    @entry(c_void_p, c_int, needs="init")
    def cuDevicePrimaryCtxRetain(self, out, device):
        put(out, c_uint64, device + 1)

    @entry(c_uint64, needs="init")
    def cuCtxPushCurrent(self, context):
        self.stack.append(context)

    @entry(c_void_p, needs="init")
    def cuCtxPopCurrent(self, out):
        put(out, c_uint64, self.stack.pop())

    @entry(in_capture="forbidden")
    def cuCtxSynchronize(self):
        self.drain()

    @entry(c_uint64)
    def cuStreamSynchronize(self, stream):
        if capture := self.captures.by_stream.get(stream):
            self.captures.spoil("cuStreamSynchronize", [capture])
        self.drain()

    @entry(c_void_p, c_uint)
    def cuStreamCreate(self, out, _flags):
        put(out, c_uint64, next(self.handles))

    @entry(POINTER(c_int), needs="init")
    def cuThreadExchangeStreamCaptureMode(self, mode):
        modes, thread = self.captures.modes, threading.get_ident()
        mode[0], modes[thread] = modes[thread], mode[0]

    @entry(c_uint64, c_int)
    def cuStreamBeginCapture(self, stream, mode):
        if not stream or stream in self.captures.by_stream:
            raise Refused("ILLEGAL_STATE" if stream else "STREAM_CAPTURE_UNSUPPORTED")
        self.captures.by_stream[stream] = Capture(threading.get_ident(), mode, [])

    @entry(c_uint64, c_void_p)
    def cuStreamIsCapturing(self, stream, out):
        capture = self.captures.by_stream.get(stream)
        put(out, c_int, 1 + capture.spoiled if capture else 0)

    @entry(c_uint64, c_void_p)
    def cuStreamEndCapture(self, stream, out):
        capture = self.captures.by_stream.pop(stream)
        if capture.spoiled:
            raise Refused("STREAM_CAPTURE_INVALIDATED")
        self.new(self.graphs, out, capture.nodes)

    @entry(c_void_p, c_uint64, c_uint64)
    def cuGraphInstantiateWithFlags(self, out, graph, _flags):
        self.new(self.graphs, out, self.known(self.graphs, graph))

    @entry(c_uint64, c_uint64)
    def cuGraphLaunch(self, graph, stream):
        for node in self.known(self.graphs, graph):
            self.submit(stream, node)

    @entry(c_void_p, c_uint64, c_uint64)
    def cuMemAllocAsync(self, out, size, stream):
        """The address is fixed at once. It has memory from here in the stream until it is freed."""
        pointer = next(self.handles)

        def allocate():
            if pointer in self.memory:
                raise Refused("INVALID_VALUE", "the graph's last run did not free what it allocated")
            self.memory[pointer] = _fresh(size)

        self.submit(stream, allocate)
        put(out, c_uint64, pointer)

    @entry(c_uint64, c_uint64)
    def cuMemFreeAsync(self, pointer, stream):
        self.submit(stream, lambda: self.memory.pop(pointer))

    @entry(c_void_p, c_uint64, in_capture="unsafe")
    def cuMemAlloc(self, out, size):
        if not size:
            raise Refused("INVALID_VALUE")
        # Over a copy, since a finalizer may free memory at any moment.
        if size + sum(held.size for held in self.memory.copy().values()) > self.card["memory_bytes"]:
            raise Refused("OUT_OF_MEMORY")
        self.new(self.memory, out, _fresh(size))

    @entry(c_uint64, in_capture="unsafe")
    def cuMemFree(self, pointer):
        self.known(self.memory, pointer)
        self.drain()
        del self.memory[pointer]

    @entry(c_uint64, ctypes.c_ubyte, c_uint64)
    def cuMemsetD8(self, pointer, byte, size):
        target = self.span(pointer, size)[:size]
        self.queue.append(lambda: target.fill(byte))

    @entry(c_uint64, c_void_p, c_uint64, in_capture="unsafe")
    def cuMemcpyHtoD(self, pointer, host, size):
        self.drain()
        ctypes.memmove(self.span(pointer, size).ctypes.data, host, size)

    @entry(c_void_p, c_uint64, c_uint64, in_capture="unsafe")
    def cuMemcpyDtoH(self, host, pointer, size):
        self.drain()
        ctypes.memmove(host, self.span(pointer, size).ctypes.data, size)

    @entry(c_uint64, c_uint64, c_uint64, c_uint64)
    def cuMemcpyDtoDAsync(self, to, origin, size, stream):
        target, values = self.span(to, size)[:size], self.span(origin, size)[:size]
        self.submit(stream, lambda: np.copyto(target, values))

    @entry(c_void_p, c_void_p, in_capture="unsafe")
    def cuModuleLoadData(self, out, image):
        module = _module_at(image)
        # The second byte of the ELF header's flags.
        arch = module.binary.cubin[0x31]
        if arch // 10 != self.card["arch"] // 10 or arch > self.card["arch"]:
            raise Refused("NO_BINARY_FOR_GPU", f"the code is for sm_{arch}")
        self.new(self.modules, out, (module.source, module.binary.resources, {}))

    @entry(c_uint64, in_capture="forbidden")
    def cuModuleUnload(self, module):
        self.known(self.modules, module)
        del self.modules[module]
        self.functions = {handle: f for handle, f in self.functions.copy().items() if f.module != module}

    @entry(c_void_p, c_uint64, c_char_p, in_capture="unsafe")
    def cuModuleGetFunction(self, out, module, name):
        (source, resources, handles), name = self.known(self.modules, module), name.decode()
        if not re.search(rf"\b{name}\s*\(", source):
            raise Refused("NOT_FOUND")
        if name not in handles:
            static = resources[name].shared_bytes if name in resources else 0
            handles[name] = next(self.handles)
            self.functions[handles[name]] = Function(
                name, source, module, _parameters(source, name), static, _SHARED_UNASKED - static
            )
        put(out, c_uint64, handles[name])

    @entry(c_uint64, c_int, c_int)
    def cuFuncSetAttribute(self, handle, attribute, value):
        function = self.known(self.functions, handle)
        assert attribute == CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        if function.static_shared_bytes + value > self.card["shared_bytes_per_block"]:
            raise Refused("INVALID_VALUE", "more shared memory than a block can have")
        function.dynamic_shared_allowed = value

    @entry(c_void_p, c_int, c_uint, c_uint64, *[POINTER(c_uint64)] * 2, *[POINTER(c_uint)] * 2, *[c_int] * 4)
    def cuTensorMapEncodeTiled(self, out, dtype, rank, pointer, extents, strides, box, steps, *options):
        from tunery_emulator.tensor_maps import map_problem

        interleave, swizzle, _promotion, fill = options
        assert (set(steps[:rank]), interleave, fill) == ({1}, 0, 0)
        if out % 64:
            raise Refused("INVALID_VALUE", "the encoding's own address is no multiple of 64 B")
        described = TensorMap(
            buffer=0,
            dtype=CUtensorMapDataType(dtype).name.rpartition("_")[2].lower(),
            extents=extents[:rank],
            strides=strides[: rank - 1],
            box=box[:rank],
            swizzle_bytes=SWIZZLE_BYTES[swizzle],
        )
        if problem := map_problem(described) or (pointer % 16 and "is at no multiple of 16 B"):
            raise Refused("INVALID_VALUE", f"the tensor map {problem}")
        self.new(self.maps, out, (pointer, described))

    @entry(c_uint64, *[c_uint] * 7, c_uint64, POINTER(c_void_p), c_void_p)
    def cuLaunchKernel(self, handle, *rest):
        function, arch = self.known(self.functions, handle), self.card["arch"]
        grid, block, (shared_bytes, stream, places, _extra) = rest[:3], rest[3:6], rest[6:]
        if not 0 < math.prod(block) <= 1024 or block[2] > 64 or not min(grid) or max(grid[1:]) > 65535:
            raise Refused("INVALID_VALUE", f"a grid of {grid} with blocks of {block}")
        if shared_bytes > function.dynamic_shared_allowed:
            raise Refused("INVALID_VALUE", "more dynamic shared memory than the function asked for")
        pointers, operands = [], []
        for position, dtype in enumerate(function.dtypes):
            if dtype and "CUtensorMap" in dtype:
                if places[position] % 128:
                    raise Refused("INVALID_VALUE", "a CUtensorMap operand is at no multiple of 128 B")
                pointer, described = self.known(self.maps, c_uint64.from_address(places[position]).value)
                operands.append(described.model_copy(update={"buffer": len(pointers)}))
                pointers.append(pointer)
            elif dtype:
                value = np.frombuffer(ctypes.string_at(places[position], np.dtype(dtype).itemsize), dtype)
                operands.append(Scalar(dtype=dtype, value=value.item()))
            else:
                operands.append(len(pointers))
                pointers.append(c_uint64.from_address(places[position]).value)
        launch = Launch(
            kernel=function.name, grid=grid, block=block, dynamic_shared_bytes=shared_bytes, operands=operands
        )
        self.submit(
            stream, lambda: self.run(self.known(self.functions, handle).source, launch, pointers, arch)
        )

    def reach(self, pointer, pointers):
        """Up to the next operand in the same allocation, since the emulator's buffers can't overlap."""
        try:
            return self.span(pointer)[: min((p - pointer for p in pointers if p > pointer), default=None)]
        except Refused:
            # A wild pointer is a fault only once the kernel uses it.
            return np.empty(0, np.uint8)

    def run(self, source, launch, pointers, arch):
        from tunery_emulator import KernelFault, Unsupported, emulate

        self.log.append(launch.kernel)
        arrays = [self.reach(pointer, pointers) for pointer in pointers]
        try:
            emulate(source, Program(launches=(launch,)), arrays, arch)
        except KernelFault as fault:
            raise Refused("ASSERT" if fault.kind == "assertion" else "ILLEGAL_ADDRESS", str(fault)) from None
        except Unsupported as fault:
            raise Refused("ILLEGAL_INSTRUCTION", str(fault)) from None

    @entry(c_void_p, c_uint)
    def cuEventCreate(self, out, _flags):
        self.new(self.events, out, {})

    @entry(c_uint64)
    def cuEventDestroy(self, event):
        self.known(self.events, event)
        del self.events[event]

    @entry(c_uint64, c_uint64)
    def cuEventRecord(self, event, _stream):
        self.known(self.events, event)
        state = self.events[event] = {"at": None}

        def stamp():
            self.log.append("event")
            state["at"] = time.perf_counter()

        self.queue.append(stamp)

    @entry(c_uint64)
    def cuEventQuery(self, event):
        if self.known(self.events, event).get("at", 0) is None:
            raise Refused("NOT_READY")

    @entry(c_void_p, c_uint64, c_uint64)
    def cuEventElapsedTime(self, out, *events):
        start, end = (self.known(self.events, event) for event in events)
        if not start or not end:
            raise Refused("INVALID_HANDLE", "the event was never recorded")
        if None in (start["at"], end["at"]):
            raise Refused("NOT_READY")
        put(out, c_float, 1e3 * (end["at"] - start["at"]))


def _fresh(size):
    block = np.full(size + 256, 0x5A, np.uint8)
    return block[-block.ctypes.data % 256 :][:size]


def _visible(cards):
    if (names := os.getenv("CUDA_VISIBLE_DEVICES")) is None:
        return cards
    by_name = {str(ordinal): card for ordinal, card in enumerate(cards)}
    by_name |= {f"{'MIG' if 'MIG' in card['model'] else 'GPU'}-{card['uuid']}": card for card in cards}
    return [by_name[name] for name in itertools.takewhile(by_name.__contains__, names.split(","))]


def _module_at(image):
    """The emulator needs the source, which a cubin lacks. Whoever loads one has its CudaModule in hand."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        for value in frame.f_locals.values():
            if isinstance(value, CudaModule) and ctypes.cast(value.binary.cubin, c_void_p).value == image:
                if not value.binary.cubin.startswith(b"\x7fELF"):
                    raise Refused("INVALID_IMAGE")
                return value
    raise Refused("INVALID_IMAGE", "no caller holds a CudaModule with this cubin")


def _parameters(source, name):
    declared = re.search(rf"\b{name}\s*\(([^)]*)\)", source)[1].split(",")
    types = [
        text.strip().rpartition(" ")[0] if "*" not in text else None for text in declared if text.strip()
    ]
    return [kind and _SCALARS.get(kind, kind.removesuffix("_t")) for kind in types]


@ctypes.CFUNCTYPE(c_void_p, c_char_p)
def _lookup(name):
    return ctypes.cast(_ENTRIES.get(name.decode()), c_void_p).value


def attach(folder):
    global driver
    driver = Driver(json.loads(Path(folder, "standin.json").read_text()))
    hook = c_void_p.in_dll(ctypes.CDLL(os.path.join(folder, "libcuda.so.1")), "standin_lookup")
    hook.value = ctypes.cast(_lookup, c_void_p).value
