"""Building and registering the device of ``stand_in.cpp``. It needs a C++ compiler."""

import ctypes
import hashlib
import subprocess
from pathlib import Path

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "standin"
SOURCE = Path(__file__).with_suffix(".cpp")


def _built(cache):
    key = hashlib.sha256(SOURCE.read_bytes() + torch.__version__.encode()).hexdigest()[:16]
    if not (library := cache / f"{key}.so").exists():
        root = Path(torch.__file__).parent
        command = ["c++", "-std=c++20", "-shared", "-fPIC", f"-I{root}/include", f"-L{root}/lib"]
        subprocess.run([*command, SOURCE, "-ltorch_cpu", "-lc10", "-o", library], check=True)
    return library


def register(cache):
    """Add the device to torch, and to ``torch.standin`` the meters that ``torch.cuda`` has."""
    _setup_privateuseone_for_python_backend(NAME)
    library, module = ctypes.CDLL(_built(cache)), getattr(torch, NAME)
    allocated, peak, module.transfers = (
        ctypes.c_int64.in_dll(library, name) for name in ("allocated", "peak", "transfers")
    )
    torch.compiler.set_stance("force_eager")  # bitsandbytes would compile its plain kernels.
    # CUDA has this for integers, which a mixture of experts relies on, and the CPU has not.
    torch.library.register_kernel(
        "aten::histc", NAME, lambda x, *rest: x.cpu().float().histc(*rest).to(x.device, x.dtype)
    )
    module.memory_allocated = lambda device: allocated.value
    module.max_memory_allocated = lambda device: peak.value
    module.reset_peak_memory_stats = lambda device: setattr(peak, "value", allocated.value)
