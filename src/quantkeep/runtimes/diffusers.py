"""What plain diffusers makes of a model. Its ``quant_method`` chooses a quantizer, or none."""

from quantkeep.runtimes.served import Objection, Served

NAME, VERSION = "diffusers", "0.43"
METHODS = (
    *("bitsandbytes", "bitsandbytes_4bit", "bitsandbytes_8bit", "auto-round", "bfl", "gguf"),
    *("modelopt", "nunchaku_lite", "quanto", "sdnq", "torchao"),
)
"""``AUTO_QUANTIZER_MAPPING`` in ``quantizers/auto.py``."""


def format_of(served: Served) -> str | None:
    """Return ``None`` for a model of any other library."""
    if "_class_name" not in served.config:
        return None
    settings = served.quantization
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    return str(settings.get("quant_method") or "float").lower()


def objections(served: Served) -> list[Objection]:
    floats = "run `quantkeep dequantize`"
    if (method := format_of(served)) == "quantkeep":
        cause = "The weights are in quantkeep's layout."
        remedy = f"Call quantkeep.enable_huggingface_checkpointing() first, or {floats}."
        return [Objection(NAME, (), cause, remedy, silent=False)]
    if method == "float" and served.loose:
        cause = "These are codes or scales, and config.json has no quant_method to decode them by."
        is_cast = all(served.tensors[key].dtype.startswith(("F", "BF")) for key in served.loose)
        remedy = f"Restore its quantization_config, or {floats}."
        return [Objection(NAME, tuple(served.loose), cause, remedy, silent=is_cast)]
    if method != "float" and method not in METHODS:
        cause = f"There is no loader for the format {method!r}."
        remedy = f"Use quantkeep.load with portable=True, or {floats}."
        return [Objection(NAME, (), cause, remedy, silent=False)]
    return []
