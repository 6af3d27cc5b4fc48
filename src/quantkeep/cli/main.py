"""Arguments, exit statuses and error output."""

import argparse
import dataclasses
import json
import os
import sys
import warnings
from collections.abc import Callable, Sequence

import quantkeep
from quantkeep.cli import render

_EXAMPLES = """examples:
  quantkeep inspect checkpoint/
  quantkeep inspect model.safetensors --json
  quantkeep verify checkpoint/
  quantkeep dequantize checkpoint/ float/ --dtype bfloat16
  quantkeep convert gptq/ served/ --to compressed-tensors

exit status: 0 for success, 1 for a bad checkpoint, 2 for a wrong call"""


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", quantkeep.QuantkeepWarning)
            warnings.showwarning = _show_warning
            print(arguments.run(arguments), flush=True)
    except quantkeep.QuantkeepError as error:
        print(f"quantkeep: {render.printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, quantkeep.UsageError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader has seen enough. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _show_warning(message: object, *where: object, **more: object) -> None:
    print(f"quantkeep: warning: {render.printable(str(message))}", file=sys.stderr)


def _dequantize(arguments: argparse.Namespace) -> str:
    from quantkeep.api.converting import export_checkpoint
    from quantkeep.tensors.memory import DTYPE_BY_NAME

    report = export_checkpoint(
        arguments.path,
        arguments.destination,
        dtype=DTYPE_BY_NAME.get(arguments.dtype),
        strict=arguments.strict,
        revision=arguments.revision,
        progress=True,
    )
    return render.conversion(arguments.destination, report)


def _convert(arguments: argparse.Namespace) -> str:
    from quantkeep.tensors.memory import DTYPE_BY_NAME

    report = quantkeep.convert(
        arguments.path,
        arguments.destination,
        to=arguments.to,
        dtype=DTYPE_BY_NAME.get(arguments.dtype),
        allow_lossy=arguments.allow_lossy,
        revision=arguments.revision,
        progress=True,
    )
    return render.conversion(arguments.destination, report)


def _inspect(arguments: argparse.Namespace) -> str:
    report = quantkeep.inspect(arguments.path, revision=arguments.revision)
    if arguments.json:
        return json.dumps(dataclasses.asdict(report), indent=2)
    return render.inspection(report)


def _verify(arguments: argparse.Namespace) -> str:
    return render.verification(
        quantkeep.verify(arguments.path, revision=arguments.revision, progress=True)
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="quantkeep",
        description="Work with checkpoints of quantized PyTorch models.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {quantkeep.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(
        name: str, run: Callable[[argparse.Namespace], str], summary: str
    ) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        added.add_argument("path", metavar="PATH", help="a folder, a .safetensors file or a hub id")
        added.add_argument("--revision", help="the branch, tag or commit of a hub id")
        added.set_defaults(run=run)
        return added

    inspect = command("inspect", _inspect, "list each layer's scheme, shape and size")
    inspect.add_argument("--json", action="store_true", help="print the report as JSON")
    command("verify", _verify, "check the structure and every stored byte")
    dequantize = command("dequantize", _dequantize, "write a float checkpoint that any tool opens")
    convert = command("convert", _convert, "write another format without requantizing")
    for writer in (dequantize, convert):
        writer.add_argument("destination", metavar="DST", help="a folder or a .safetensors file")
        writer.add_argument(
            "--dtype", choices=["bfloat16", "float16", "float32"], help="default: the float model's"
        )
    dequantize.add_argument(
        "--strict", action="store_true", help="fail where activation scales would be lost"
    )
    convert.add_argument(
        "--to", required=True, choices=["float", "compressed-tensors", "quantkeep"]
    )
    convert.add_argument(
        "--allow-lossy", action="store_true", help="go on where a layer cannot be kept exactly"
    )
    return parser
