"""The commands and their flags."""

import argparse
from pathlib import Path
from typing import Any

import quantkeep
from quantkeep.runtimes import RUNTIMES
from quantkeep.writers import TARGETS

_SOURCE = "a folder, a file, a URL or a hub id"
_EXAMPLES = {
    "inspect": ["checkpoint/", "model.gguf --json"],
    "verify": ["checkpoint/"],
    "diff": ["float/ quantized/ --plot error.png", "float/ quantized/ --text sample.txt"],
    "check": ["served/", "served/ --runtime vllm --json"],
    "quantize": [
        "float/ quantized/ --scheme int4 --group-size 32 --exclude '*.down_proj'",
        "float/ served/ --scheme fp8 --activations dynamic --to compressed-tensors",
    ],
    "dequantize": ["checkpoint/ float/ --dtype bfloat16"],
    "convert": [
        "gptq/ served/ --to compressed-tensors",
        "trained/ model.gguf",
        "adapter/ merged/ --base owner/model --to mlx",
        "pipeline/ fp8.safetensors --to comfy-fp8 --allow-lossy",
    ],
    "env": [""],
}
_STATUSES = "exit status: 0 for success, 1 for a bad checkpoint or a difference, 2 for a wrong call"


def _help(summary: str, *names: str) -> dict[str, Any]:
    calls = [f"  quantkeep {name} {rest}".rstrip() for name in names for rest in _EXAMPLES[name]]
    return {
        "description": summary,
        "epilog": "\n".join(["examples:", *calls, "", _STATUSES]),
        "formatter_class": argparse.RawDescriptionHelpFormatter,
        "allow_abbrev": False,
    }


def _add_quiet(parser: argparse.ArgumentParser, default: object) -> None:
    text = "print no progress and no summary"
    parser.add_argument("-q", "--quiet", action="store_true", default=default, help=text)


def build_parser() -> argparse.ArgumentParser:
    summary = "Work with checkpoints of quantized PyTorch models."
    parser = argparse.ArgumentParser(prog="quantkeep", **_help(summary, *_EXAMPLES))
    parser.add_argument("--version", action="version", version=f"%(prog)s {quantkeep.__version__}")
    _add_quiet(parser, False)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, summary: str, *paths: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, **_help(summary, name))
        for path in paths:
            text = "a folder, a .safetensors or .gguf file, or a URL" if path == "DST" else _SOURCE
            added.add_argument(path.lower(), metavar=path, help=text)
        if name not in ("diff", "env"):
            added.add_argument("--revision", help="the branch, tag or commit of a hub id")
        _add_quiet(added, argparse.SUPPRESS)
        return added

    inspect = command("inspect", "list each layer's scheme, shape and size", "PATH")
    command("verify", "check the structure and every stored byte", "PATH")
    check = command("check", "say whether the serving runtimes will get it right", "PATH")
    check.add_argument("--runtime", choices=list(RUNTIMES), help="default: all that take it")
    check.add_argument("--json", action="store_true", help="print the whole report as JSON")
    diff = command("diff", "compare two checkpoints by their dequantized values", "A", "B")
    quantize = command("quantize", "round a float checkpoint to a scheme", "SRC", "DST")
    dequantize = command("dequantize", "write a float checkpoint that any tool opens", "SRC", "DST")
    convert = command("convert", "write another format without requantizing", "SRC", "DST")
    command("env", "list the installed libraries, and whether each is supported")

    for table in (inspect, diff):
        table.add_argument("--json", action="store_true", help="print the whole report as JSON")
        table.add_argument("--all", action="store_true", help="give every layer a line")
    diff.add_argument("--plot", metavar="FILE", help="draw the error by layer, as PNG, SVG or PDF")
    diff.add_argument(
        "--text", type=Path, metavar="FILE", help="run both on this text, and compare predictions"
    )
    diff.add_argument(
        "--window", type=int, metavar="N", help="the tokens of the text run at once; default: 512"
    )
    quantize.add_argument(
        "--scheme", required=True, help="int8, int4, fp8, nf4, mxfp4, nvfp4, q4_0 or q8_0"
    )
    quantize.add_argument(
        "--group-size", type=int, metavar="N", help="the inputs that share a scale, or -1 for all"
    )
    quantize.add_argument(
        "--exclude", action="append", metavar="GLOB", help="layers to leave as floats; repeatable"
    )
    quantize.add_argument(
        "--include", action="append", metavar="GLOB", help="routers, towers or a VAE to take too"
    )
    quantize.add_argument("--include-head", action="store_true", help="take the output head too")
    quantize.add_argument(
        "--activations", choices=["dynamic"], help="round each token's inputs too, for fp8 and int8"
    )
    convert.add_argument("--base", metavar="MODEL", help="merge SRC, a LoRA, into this model")
    for writer, usual in ((quantize, ", and else quantkeep"), (convert, "")):
        writer.add_argument(
            "--to", choices=list(TARGETS), help=f"default: gguf for a DST that ends in .gguf{usual}"
        )
        writer.add_argument(
            "--tokenizer", metavar="PATH", help="a folder or hub id to take the tokenizer from"
        )
        writer.add_argument(
            "--allow-lossy", action="store_true", help="go on where a layer cannot be kept exactly"
        )
        writer.add_argument(
            "--runtime", choices=list(RUNTIMES), help="the only one that must get the result right"
        )
    dequantize.add_argument(
        "--strict", action="store_true", help="fail where activation scales would be lost"
    )
    for writer in (dequantize, convert):
        writer.add_argument(
            "--dtype", choices=["bfloat16", "float16", "float32"], help="default: the float model's"
        )
    return parser
