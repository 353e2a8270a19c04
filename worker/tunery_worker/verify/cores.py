"""Runs a reference on all of the worker's cores, where its kernels have only one."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import tvm_ffi

# Several workers may share the cores.
_MOST_THREADS = 8
# TVM's number for threads that may each run on any of the given cores.
_ANY_CORE = -3


def reference_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def reference_threads() -> int:
    return min(len(reference_cores()), _MOST_THREADS)


class OnAllCores:
    """Stands for a module. TVM has a pool and a workspace for each calling thread, and these end with it."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._caller = ThreadPoolExecutor(1, "tunery-reference", _configure_pool)

    def __getitem__(self, name: str) -> Callable[..., Any]:
        return functools.partial(self._call, self._module[name])

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._caller.submit(function, *arguments).result()


def _configure_pool() -> None:
    configure = tvm_ffi.get_global_func("runtime.config_threadpool")
    configure(_ANY_CORE, reference_threads(), list(map(str, reference_cores())))
