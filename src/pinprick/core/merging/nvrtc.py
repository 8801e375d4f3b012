"""Compiling and launching kernels through NVRTC, which comes with torch's CUDA builds and needs no toolkit."""

import ctypes
import math
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import UntypedStorage

from pinprick.core.merging.formulas import HELPERS

Launcher = Callable[[int, list[UntypedStorage]], None]  # Takes the number of threads, and the kernel's memory.

_THREADS = 256
_HALVES = """
__device__ float widen(unsigned short h) { float f; asm("cvt.f32.f16 %0, %1;" : "=f"(f) : "h"(h)); return f; }
__device__ unsigned short narrow(float f) {
    unsigned short h; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(f)); return h;
}
"""

_loaded: dict[torch.device, dict[str, Launcher]] = {}


def compiled(sources: list[str], device: torch.device) -> dict[str, Launcher]:
    """A launcher for each source. A process compiles each once, and NVRTC keeps a cache of its own on disk."""
    known = _loaded.setdefault(device, {})
    if new := [source for source in dict.fromkeys(sources) if source not in known]:
        driver = import_module("cuda.bindings.driver")
        module = _checked(driver.cuModuleLoadData(binary(new, torch.cuda.get_device_capability(device))))
        for at, source in enumerate(new):
            known[source] = partial(_launch, driver, _checked(driver.cuModuleGetFunction(module, b"merged%d" % at)))
    return known


def binary(sources: list[str], capability: tuple[int, int]) -> bytes:
    nvrtc = import_module("cuda.bindings.nvrtc")
    kernels = (f'extern "C" __global__ void merged{at}{source}\n' for at, source in enumerate(sources))
    program = _checked(nvrtc.nvrtcCreateProgram("".join([_HALVES, HELPERS, *kernels]).encode(), b"step.cu", 0, [], []))
    try:
        # Separate kernels round a product before they add to it, so merged ones must too.
        options = [b"--gpu-architecture=sm_%d%d" % capability, b"--fmad=false"]
        _checked(nvrtc.nvrtcCompileProgram(program, len(options), options))
        code = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, code))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return bytes(code)


def _launch(driver: Any, function: Any, threads: int, memory: list[UntypedStorage]) -> None:
    values = (threads, *(piece.data_ptr() for piece in memory))
    if any(address % 16 for address in values[1:]):
        raise NotImplementedError("A tensor's memory is not aligned as torch's own is.")
    types = (ctypes.c_uint, *[ctypes.c_void_p] * len(memory))
    grid, block, stream = (math.ceil(threads / _THREADS), 1, 1), (_THREADS, 1, 1), torch.cuda.current_stream()
    _checked(driver.cuLaunchKernel(function, *grid, *block, 0, stream.cuda_stream, (values, types), 0))


def _checked(answer: tuple[Any, ...]) -> Any:
    if answer[0]:
        raise RuntimeError(f"CUDA answered {answer[0].name}.")
    return answer[-1]
