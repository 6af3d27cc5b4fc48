"""The rules of ``GPTQModel.load``. It takes experts apart, which transformers does not."""

import re
from collections.abc import Iterator

from quantkeep.formats.patterns import Patterns
from quantkeep.runtimes.names import floats_in_blocks, module_names
from quantkeep.runtimes.served import Fault, Finding, Runtime, Served

_TAKEN_FOR_PACKED = Fault(
    "These are floats, and it wants packed layers in their place.",
    "Exclude them in the config's `dynamic`, as `quantkeep convert` does.",
)
_MIXTRAL = Fault(
    "It calls these experts' layers gate_proj, up_proj and down_proj, and finds none so named.",
    "Serve the model with vLLM or SGLang.",
)


def _zero_points(served: Served) -> Iterator[Finding]:
    settings = served.quantization
    version = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    is_its_own = "gptqmodel:" in str(settings.get("meta"))
    if version == "gptq" and settings.get("sym") is False and not is_its_own:
        cause = "It takes asymmetric files of GPTQ's first version only if it wrote them."
        yield Fault(cause, "Run `quantkeep convert --to gptq`, which writes the second."), ()


def _missing(served: Served) -> Iterator[Finding]:
    """Only for GPTQ does it check that each packed layer was filled."""
    silent = served.format == "awq"
    keys = filter(re.compile(r"\.experts\.\d+\.w\d\.qweight$").search, served.tensors)
    if served.model_type == "mixtral":
        yield from ((_MIXTRAL.silent_if(silent), [key.rpartition(".")[0]]) for key in keys)
    dynamic = served.quantization.get("dynamic")
    stated = dynamic if isinstance(dynamic, dict) else ()
    skipped = Patterns(key[2:] for key in stated if key.startswith("-:"))
    for path in floats_in_blocks(served):
        if all(skipped.first(name) is None for name in module_names(served.architecture, path)):
            yield _TAKEN_FOR_PACKED.silent_if(silent), [path]


RUNTIME = Runtime(
    "gptqmodel", "7.7.0", {"gptq": [_zero_points, _missing], "awq": [_missing]}, needs_tokens=True
)
