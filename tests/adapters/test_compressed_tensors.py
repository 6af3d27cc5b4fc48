import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, QuantizationStatus

import quantkeep as qk
from quantkeep.errors import ModelMismatchError, QuantkeepError, UnsupportedError, UntrustedError
from tests.adapters.test_hqq import replacing
from tests.cases.compressed_tensors import compressed, frozen
from tests.support import edit_manifest, fingerprint
from tests.support.architectures import LLAMA, MLP


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def test_a_restored_model_compresses_as_the_original_does(path):
    model = frozen("W4A16")(LLAMA.build(), None)
    qk.save(model, path, durable=False)
    restored = qk.load(path, LLAMA.build(seed=1))
    assert QuantizationConfig.from_pretrained(restored) == QuantizationConfig.from_pretrained(model)
    for each in (model, restored):
        ModelCompressor.from_pretrained_model(each).compress_model(each)
    assert fingerprint(restored) == fingerprint(model)


def test_the_first_forward_decompresses_and_the_model_can_be_loaded_into_again(path):
    model = compressed("W4A16")(MLP.build(), None)
    qk.save(model, path, durable=False)
    expected, restored = MLP.run(model), MLP.build(seed=1)
    for _ in range(2):
        restored = qk.load(path, restored)
        assert restored[0].quantization_status == QuantizationStatus.COMPRESSED
        assert torch.equal(MLP.run(restored), expected)
        assert restored[0].quantization_status == QuantizationStatus.DECOMPRESSED
        assert not restored._forward_pre_hooks


def test_a_forward_of_the_users_own_is_refused(path):
    model = frozen("W8A8")(MLP.build(), None)
    model[0].forward = lambda x: x
    with pytest.raises(UnsupportedError, match="forward replaced"):
        qk.save(model, path)


def test_a_weight_shape_that_contradicts_the_layer_is_refused(path):
    model = compressed("W4A16")(MLP.build(), None)
    model[0].weight_shape.data[1] = 120
    qk.save(model, path, durable=False)
    with pytest.raises(QuantkeepError, match="weight_shape"):
        qk.load(path, MLP.build())


@pytest.mark.parametrize("name", ['"quantization_status"', '"num_bits"', '"COMPRESSED"'])
def test_names_outside_the_tables_are_refused(path, name):
    qk.save(compressed("FP8")(MLP.build(), None), path, durable=False)
    edit_manifest(path, replacing(name, '"forward"'))
    with pytest.raises(UntrustedError, match="forward"):
        qk.load(path, MLP.build())


def test_a_failed_load_leaves_the_skeleton_unchanged(path):
    qk.save(compressed("W4A16")(MLP.build(), None), path, durable=False)
    skeleton = MLP.build(seed=1)
    skeleton[3] = torch.nn.Linear(256, 8)
    before, output = fingerprint(skeleton), MLP.run(skeleton)
    with pytest.raises(ModelMismatchError):
        qk.load(path, skeleton)
    assert fingerprint(skeleton) == before
    assert torch.equal(MLP.run(skeleton), output)
    assert not hasattr(skeleton[0], "quantization_scheme")
