"""Export each saved state, and run it in plain transformers, as if no quantizer were installed."""

import contextlib
import io
import json
import sys
import traceback
from pathlib import Path

QUANTIZERS = ("torchao", "optimum", "modelopt", "bitsandbytes", "hqq", "compressed_tensors", "peft")
QUANTIZERS += ("auto_round", "llmcompressor")


def export(folder):
    import torch
    import transformers

    from quantkeep.cli.main import main
    from tests.support.architectures import LLAMA, T5

    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        status = main(["dequantize", str(folder / "saved"), str(folder / "export")])
    result = {"status": status, "stderr": stderr.getvalue()}
    if status == 0 and (folder / "output.pt").exists():
        config = json.loads((folder / "export" / "config.json").read_text())
        cls = getattr(transformers, config["architectures"][0])
        model, notes = cls.from_pretrained(folder / "export", output_loading_info=True)
        result["problems"] = [str(note) for note in notes.values() if note]
        result["problems"] += [key for key in config if "quant" in key]
        expected = torch.load(folder / "output.pt", weights_only=True).float()
        found = (T5 if model.config.is_encoder_decoder else LLAMA).run(model).float()
        result["error_ratio"] = ((found - expected).norm() / expected.norm()).item()
    return result


if __name__ == "__main__":
    sys.modules.update(dict.fromkeys(QUANTIZERS))
    root, results = Path(sys.argv[1]), {}
    for folder in root.iterdir():
        try:
            results[folder.name] = export(folder)
        except Exception:
            results[folder.name] = {"error": traceback.format_exc(-6)}
    (root / "exported.json").write_text(json.dumps(results))
