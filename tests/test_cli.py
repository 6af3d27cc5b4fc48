import json

import pytest
import safetensors.torch
import torch
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import quantkeep as qk
from quantkeep.cli.main import main
from tests.architectures import LLAMA
from tests.support import run_python


@pytest.fixture
def model():
    model = LLAMA.build()
    quantize_(model.model, Int8WeightOnlyConfig())
    qk.save(model, "saved", max_shard_size="200KB", extra={"moment": torch.zeros(25)})
    return model


def test_inspect_reports_schemes_sizes_ties_and_totals(model):
    report = qk.inspect("saved")
    layers = {layer.name: layer for layer in report.layers}
    assert list(layers) == list(model.state_dict())
    weight, up = (
        model.model.layers[0].mlp.up_proj.weight,
        layers["model.layers.0.mlp.up_proj.weight"],
    )
    assert (up.scheme, up.shape, up.nbytes) == ("int8 per-row", (256, 128), qk.storage_size(weight))
    assert up.bits_per_weight == 8 * up.nbytes / weight.numel()
    assert layers["lm_head.weight"].tied_to == "model.embed_tokens.weight"
    assert report.weights == model.num_parameters()
    assert report.nbytes == sum(map(qk.storage_size, model.parameters()))
    assert report.other_bytes == 100


def test_the_commands_never_import_torch(model):
    code = """
import sys
from quantkeep.cli.main import main
assert main(["inspect", "saved"]) == main(["verify", "saved"]) == 0
assert not {"torch", "numpy"} & set(sys.modules)
"""
    output = run_python("-c", code)
    for expected in (
        "int8 per-row",
        "256x128",
        "tied to",
        "14 quantized",
        "every checksum matches",
    ):
        assert expected in output


def test_another_tools_file(capsys):
    safetensors.torch.save_file({"w\x1b[2J": torch.zeros(2, 3).half()}, "other.safetensors")
    assert main(["verify", "other.safetensors"]) == main(["inspect", "other.safetensors"]) == 0
    output = capsys.readouterr().out
    assert "only the structure could be checked" in output
    assert "w\\x1b[2J" in output
    main(["inspect", "other.safetensors", "--json"])
    (layer,) = json.loads(capsys.readouterr().out)["layers"]
    assert (layer["scheme"], layer["shape"], layer["bits_per_weight"]) == ("float16", [2, 3], 16)


def test_exit_statuses(capsys):
    assert main(["verify", "absent"]) == 1
    assert capsys.readouterr() == ("", "quantkeep: absent does not exist. Check the path.\n")
    with pytest.raises(SystemExit) as caught:
        main(["verify"])
    assert caught.value.code == 2
