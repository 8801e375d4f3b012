"""A GPU as far as a CPU can play one: graphs that replay operators on fixed tensors, and kernels built by `c++`."""

import ctypes
import shutil
import subprocess
import tempfile
from contextlib import nullcontext
from functools import partial
from unittest.mock import MagicMock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pinprick.core import graphs, onednn
from pinprick.core.merging import formulas, nvrtc

WAITS = {"_local_scalar_dense", "nonzero", "masked_select", "equal"}

_CUDA = """
#define __device__ static
extern "C" float fmaf(float, float, float), powf(float, float), sqrtf(float), expf(float), expm1f(float), logf(float),
    cosf(float), floorf(float), ceilf(float), fabsf(float), rintf(float);
static struct { unsigned x; } blockIdx, blockDim, threadIdx;
static float widen(unsigned short h) { return __builtin_bit_cast(_Float16, h); }
static unsigned short narrow(float f) { return __builtin_bit_cast(unsigned short, (_Float16)f); }
template <class... P> void launch(void (*kernel)(unsigned, P...), unsigned threads, void** memory, P... given) {
    ((given = (P)*memory++), ...);
    for (threadIdx.x = 0; threadIdx.x <= threads; threadIdx.x++) kernel(threads, given...);
}
template <class... P> void run(void (*kernel)(unsigned, P...), unsigned n, void** m) { launch(kernel, n, m, P()...); }
"""
_built = {}


class Graph(TorchDispatchMode):
    captures = 0
    capturing = None

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if name in WAITS:
            raise RuntimeError("operation not permitted when stream is capturing")
        result = func(*args, **(kwargs or {}))
        if not func.is_view and name not in ("_unsafe_view", "empty", "set_"):
            self.calls.append((func, args, kwargs or {}, result))
        return result

    def capture_begin(self, pool=None, capture_error_mode=None):
        Graph.captures, Graph.capturing, self.calls = Graph.captures + 1, self, []
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        Graph.capturing = None

    def pool(self):
        return None

    def replay(self):
        for func, args, kwargs, recorded in self.calls:
            for old, new in zip(tree_leaves(recorded), tree_leaves(func(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old is not new:
                    old.data.copy_(new)


def compiled(sources, device):
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    if new := [source for source in dict.fromkeys(sources) if source not in _built]:
        kernels = (
            f'static void k{at}{source}\nextern "C" void run{at}(unsigned n, void** m) {{ run(k{at}, n, m); }}\n'
            for at, source in enumerate(new)
        )
        with tempfile.TemporaryDirectory() as folder:
            command = ["c++", "-std=c++17", "-w", "-shared", "-fPIC", "-x", "c++", "-", "-o", f"{folder}/kernels.so"]
            subprocess.run(command, input="".join([_CUDA, formulas.HELPERS, *kernels]), text=True, check=True)
            library = ctypes.CDLL(command[-1])
        _built.update({source: partial(_launch, library[f"run{at}"]) for at, source in enumerate(new)})
    return _built


def _launch(function, threads, memory):
    if Graph.capturing is not None:
        Graph.capturing.calls.append((partial(_launch, function), (threads, memory), {}, None))
    function(threads, (ctypes.c_void_p * len(memory))(*(piece.data_ptr() for piece in memory)))


def install(monkeypatch):
    """Take no shortcut that only a CPU may take. Returns a function that switches the graphs on too."""
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(onednn, "supported", lambda device, dtype: False)
    for name in ("Stream", "current_stream", "get_sync_debug_mode", "set_sync_debug_mode"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(nvrtc, "compiled", compiled)
    return lambda: monkeypatch.setattr(graphs, "offered", lambda device: True)
