"""Run all the benchmarks, or those named: ``python -m benchmarks files``."""

import importlib
import sys
import tempfile
from pathlib import Path

for name in sys.argv[1:] or [
    "files",
    "restore",
    "dequantize",
    "convert",
    "quantize",
    "ranks",
    "start",
    "faults",
    "races",
]:
    # The system's temporary folder is often in memory, where fsync costs nothing.
    with tempfile.TemporaryDirectory(prefix=".bench-", dir=".") as folder:
        importlib.import_module(f"benchmarks.{name}").main(Path(folder).resolve())
