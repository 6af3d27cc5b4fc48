import json
import os
import pty
import re
import shlex
import signal
import subprocess
import sys
import termios

import pytest
import safetensors.torch
import torch
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import quantkeep as qk
from quantkeep.cli.arguments import build_parser
from quantkeep.cli.main import main
from tests.support import run_python
from tests.support.architectures import LLAMA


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


def test_inspect_folds_repeated_layers(model, capsys):
    main(["inspect", "saved"])
    assert "model.layers.*.mlp.up_proj.weight (x2)" in capsys.readouterr().out
    main(["inspect", "saved", "--all"])
    assert "model.layers.1.mlp.up_proj.weight " in capsys.readouterr().out


@pytest.mark.parametrize("name", ["inspect", "verify", "diff", "quantize", "dequantize", "convert"])
def test_help_has_examples_that_parse(name, capsys):
    with pytest.raises(SystemExit):
        main([name, "--help"])
    examples = re.findall(r"^  quantkeep (.*)", capsys.readouterr().out, re.MULTILINE)
    assert {build_parser().parse_args(shlex.split(line)).command for line in examples} == {name}


def test_quiet_leaves_only_what_was_asked_for(model, capsys):
    assert (
        main(["-q", "verify", "saved"]) == main(["dequantize", "saved", "floats", "--quiet"]) == 0
    )
    assert capsys.readouterr() == ("", "")


def test_progress_is_drawn_only_on_a_terminal(model):
    command = [sys.executable, "-m", "quantkeep", "verify", "saved"]
    assert subprocess.run(command, capture_output=True, check=True).stderr == b""
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    subprocess.run(command, stderr=terminal, stdout=subprocess.DEVNULL, check=True)
    assert re.search(rb"Verifying.*/\d+k \[00:00<.*B/s", os.read(screen, 4096))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_nothing_half_written(model, number):
    code = f"""
import os, signal, sys
from quantkeep.cli.main import run
signal.signal(signal.SIGINT, signal.default_int_handler)
def on_writing(event, arguments):
    if event == "open" and str(arguments[0]).endswith("config.json.quantkeep-new"):
        signal.raise_signal({int(number)})
sys.addaudithook(on_writing)
sys.argv[1:] = ["dequantize", "saved", "floats"]
print(run())
"""
    assert run_python("-c", code) == "130\n"
    assert os.listdir() == ["saved"]
