"""Run all the benchmarks, or those named: ``python -m benchmarks files``.

Some take a multiple of their usual size, as in ``sharing:10``.
"""

import importlib
import sys
import tempfile
from pathlib import Path

SCALED = ("durable", "background", "sharing", "owning", "stores")

for section in sys.argv[1:] or [
    "files",
    *(f"{name}:{scale}" for scale in (1, 10) for name in SCALED),
    "restore",
    "convert",
    "to_gguf",
    *(f"{name}:{scale}" for name in ("dequantize", "quantize", "plans") for scale in (1, 10)),
    "ranks",
    "start",
    "faults",
    "races",
]:
    name, *scale = section.split(":")
    # The system's temporary folder is often in memory, where fsync costs nothing.
    with tempfile.TemporaryDirectory(prefix=".bench-", dir=".") as folder:
        importlib.import_module(f"benchmarks.{name}").main(Path(folder).resolve(), *map(int, scale))
