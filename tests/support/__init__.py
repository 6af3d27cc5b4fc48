"""Helpers that several test files share."""

import hashlib
import json
import os
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def run_python(*arguments, **environment):
    """Run a new interpreter that can import the tests, and return what it printed."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": path} | environment,
        capture_output=True,
        text=True,
        timeout=800,
    )
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-6000:]
    return result.stdout


def digest(tensor):
    """Identify a tensor by its class, dtype, shape and every bit, through any wrappers."""
    if hasattr(tensor, "__tensor_flatten__"):
        inside = [digest(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0]]
    elif tensor.is_meta:
        inside = "meta"
    else:
        with torch._C.DisableTorchFunctionSubclass():
            plain = tensor.dequantize() if tensor.is_quantized else tensor.detach()
            plain = plain.resolve_conj().resolve_neg().cpu()
            plain = torch.view_as_real(plain) if plain.itemsize == 16 else plain
            width = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[plain.itemsize]
            inside = hashlib.sha256(plain.view(width).numpy().tobytes()).hexdigest()[:16]
    return f"{type(tensor).__name__} {tensor.dtype} {list(tensor.shape)} {inside}"


def fingerprint(model):
    """Describe a model by torch's own accessors: classes, flags, order, ties and tensor bits."""
    lines, first = [], {}
    for path, module in model.named_modules(remove_duplicate=False):
        lines.append(f"{path}: {type(module).__name__} training={module.training}")
        options = {"prefix": path, "recurse": False, "remove_duplicate": False}
        for name, tensor in [*module.named_parameters(**options), *module.named_buffers(**options)]:
            tie = first.setdefault(id(tensor), name)
            lines.append(f"{name} is {tie}: grad={tensor.requires_grad} {digest(tensor)}")
    return lines


def files_of(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def header_size(path):
    with Path(path).open("rb") as file:
        return int.from_bytes(file.read(8), "little")


def edit_manifest(path, change):
    """Rewrite a single-file checkpoint's manifest with valid checksums, as any writer could."""
    # Not at the top: some processes import this package and must stay free of quantkeep.
    from quantkeep.container.header import encode_header, read_header

    path = Path(path)
    with path.open("rb") as file:
        header = read_header(file, path.stat().st_size, str(path))
    manifest = json.loads(header.seal.manifest)
    change(manifest)
    seal = replace(header.seal, manifest=json.dumps(manifest))
    data = path.read_bytes()[header.size :]
    path.unlink()
    path.write_bytes(encode_header(header.entries.items(), seal) + data)


def torchrun(ranks, *arguments, **environment):
    """Start real ranks that meet over loopback."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", f"--master-port={port}"]
    return subprocess.run(
        [sys.executable, *launch, "--master-addr=127.0.0.1", *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": LOOPBACK} | environment,
        capture_output=True,
        text=True,
        timeout=400,
    )
