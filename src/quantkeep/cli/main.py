"""Running a command: its output, its errors and its exit status."""

import os
import signal
import sys
import warnings
from argparse import Namespace
from collections.abc import Sequence
from typing import Any, NamedTuple

import quantkeep
from quantkeep.cli import render
from quantkeep.cli.arguments import build_parser


class _Result(NamedTuple):
    text: str
    is_summary: bool = True
    """Whether ``--quiet`` leaves it out."""
    status: int = 0


def run() -> int:
    """The program itself, which also takes a polite kill as it takes Ctrl-C."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    return main()


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", quantkeep.QuantkeepWarning)
            warnings.showwarning = _show_warning
            result = _COMMANDS[arguments.command](arguments)
    except quantkeep.QuantkeepError as error:
        _tell(str(error))
        return 2 if isinstance(error, quantkeep.UsageError) else 1
    except KeyboardInterrupt:
        _tell("interrupted")
        return 130
    if not (arguments.quiet and result.is_summary):
        _print(result.text)
    return result.status


def _print(text: str) -> None:
    try:
        print(text, flush=True)
    except BrokenPipeError:
        # The reader has seen enough. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _tell(message: str) -> None:
    print(f"quantkeep: {render.printable(message)}", file=sys.stderr)


def _show_warning(message: object, *where: object, **more: object) -> None:
    _tell(f"warning: {message}")


def _options(arguments: Namespace) -> dict[str, Any]:
    options = {"revision": arguments.revision, "progress": not arguments.quiet}
    if "to" in arguments:
        names = ("to", "allow_lossy", "runtime", "tokenizer", "base")
        options |= {name: getattr(arguments, name) for name in names if name in arguments}
    if "dtype" in arguments:
        from quantkeep.tensors.memory import DTYPE_BY_NAME

        options["dtype"] = DTYPE_BY_NAME.get(arguments.dtype)
    return options


def _inspect(arguments: Namespace) -> _Result:
    report = quantkeep.inspect(arguments.path, revision=arguments.revision)
    text = render.as_json(report) if arguments.json else render.inspection(report, arguments.all)
    return _Result(text, is_summary=False)


def _verify(arguments: Namespace) -> _Result:
    return _Result(render.verification(quantkeep.verify(arguments.path, **_options(arguments))))


def _check(arguments: Namespace) -> _Result:
    report = quantkeep.check(arguments.path, runtime=arguments.runtime, revision=arguments.revision)
    text = render.as_json(report) if arguments.json else render.verdicts(report)
    objects = bool(report.objections)
    return _Result(text, is_summary=not (arguments.json or objects), status=int(objects))


def _diff(arguments: Namespace) -> _Result:
    from quantkeep.cli import plot

    if arguments.plot:
        plot.require_drawable(arguments.plot)
    report = quantkeep.diff(
        arguments.a,
        arguments.b,
        text=arguments.text,
        window=arguments.window,
        progress=not arguments.quiet,
    )
    if arguments.plot:
        plot.draw(report, arguments.plot)
    text = render.as_json(report) if arguments.json else render.comparison(report, arguments.all)
    is_asked_for = arguments.json or report.outputs
    return _Result(text, is_summary=not is_asked_for, status=int(not report.equal))


def _quantize(arguments: Namespace) -> _Result:
    from quantkeep.api.converting import quantize_checkpoint

    report = quantize_checkpoint(
        arguments.src,
        arguments.dst,
        arguments.scheme,
        group_size=arguments.group_size,
        exclude=arguments.exclude,
        include=arguments.include,
        activations=arguments.activations,
        include_head=arguments.include_head,
        **_options(arguments),
    )
    return _Result(render.conversion(arguments.dst, "quantized", report), not report.losses)


def _dequantize(arguments: Namespace) -> _Result:
    options, lossy = _options(arguments), not arguments.strict
    report = quantkeep.convert(
        arguments.src, arguments.dst, to="float", allow_lossy=lossy, **options
    )
    return _Result(render.conversion(arguments.dst, "dequantized", report))


def _convert(arguments: Namespace) -> _Result:
    report = quantkeep.convert(arguments.src, arguments.dst, **_options(arguments))
    return _Result(render.conversion(arguments.dst, "converted", report), not report.losses)


_COMMANDS = {
    "inspect": _inspect,
    "verify": _verify,
    "check": _check,
    "diff": _diff,
    "quantize": _quantize,
    "dequantize": _dequantize,
    "convert": _convert,
    "env": lambda arguments: _Result(render.environment(), is_summary=False),
}
