"""A merge into ``AffineQuantizedTensor``, which the pinned torchao no longer has."""

import peft
import pytest
import torch
from torchao import quantization as ao

import quantkeep as qk
from tests.support import digest
from tests.support.architectures import MLP


def adapted(model):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(target_modules="0", init_lora_weights=False))


@pytest.mark.parametrize(
    "config", [ao.Int8WeightOnlyConfig, ao.Int8DynamicActivationInt8WeightConfig]
)
def test_the_result_is_what_torchao_makes_of_the_merged_floats(config):
    ao.quantize_(base := MLP.build(), config())
    (twin := MLP.build()).load_state_dict(dict(qk.dequantized_state_dict(base)))
    ao.quantize_(twin := adapted(twin).merge_and_unload(), config())
    qk.merge_adapters(model := adapted(base))
    assert "AffineQuantizedTensor" in digest(model[0].weight)
    assert digest(model[0].weight) == digest(twin[0].weight)
