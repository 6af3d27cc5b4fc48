from dataclasses import dataclass

import diffusers
import peft
import pytest
import torch
import transformers
from diffusers.quantizers import DiffusersAutoQuantizer
from torchao.core.config import AOBaseConfig
from transformers.quantizers.auto import AutoHfQuantizer
from transformers.trainer_utils import validate_quantization_for_training

import quantkeep as qk
from quantkeep.adapters.pretrained import MODEL_ATTRIBUTES, TORCHAO_TYPES
from tests.adapters.test_bitsandbytes import swapping
from tests.cases import bitsandbytes
from tests.cases.pretrained import CASES, DIT
from tests.support import edit_manifest, files_of, fingerprint
from tests.support.architectures import LLAMA, tokens

BY_NAME = {case.name: case for case in CASES}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def restored(model, path, skeleton=None):
    qk.save(model, path, durable=False)
    return qk.load(path, skeleton)


def marks(model):
    listed = getattr(model.config, "quantization_config", None)
    found = {name: vars(model).get(name) for name in MODEL_ATTRIBUTES}
    quantizer = found.pop("hf_quantizer")
    return found | {
        "classes": (type(quantizer), type(quantizer.quantization_config)),
        "settings": vars(quantizer.quantization_config),
        "config": listed and listed.to_dict(),
        "skipped": set(getattr(quantizer, "modules_to_not_convert", None) or ()),
        "pre_quantized": quantizer.pre_quantized,
        "trainable": quantizer.is_trainable,
        "_is_quantized": getattr(model.config, "_is_quantized", None),
    }


@pytest.mark.parametrize("name", BY_NAME)
def test_the_quantizer_comes_back_and_saves_to_the_same_bytes(name, tmp_path):
    model = BY_NAME[name].build()
    again = restored(model, tmp_path / "first")
    assert marks(again) == marks(model)
    if name != "diffusers_gguf":  # from_single_file leaves the config alone.
        assert again.config.quantization_config is again.hf_quantizer.quantization_config
    qk.save(again, tmp_path / "second", durable=False)
    assert files_of(tmp_path / "second") == files_of(tmp_path / "first")


@pytest.mark.parametrize("name", ["torchao_int8", "bitsandbytes_nf4", "bitsandbytes_int8"])
def test_peft_and_the_trainer_treat_it_as_the_original(name, path):
    model = BY_NAME[name].build()
    results = []
    for each in (restored(model, path), model):
        with pytest.raises(ValueError, match="purely quantized"):
            validate_quantization_for_training(each)
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
        tuned = peft.get_peft_model(peft.prepare_model_for_kbit_training(each), config)
        validate_quantization_for_training(tuned)
        tuned.train()(tokens(), labels=tokens()).loss.backward()
        gradients = [p.grad.tolist() for p in tuned.parameters() if p.requires_grad]
        results.append(([type(module) for module in tuned.modules()], gradients))
    assert results[0] == results[1]


@pytest.mark.parametrize(
    "name", ["torchao_int8", "bitsandbytes_nf4_gpt2", "bitsandbytes_int8", "diffusers_torchao"]
)
def test_save_pretrained_works_on_the_restored_model(name, path, tmp_path):
    case = BY_NAME[name]
    model = case.build()
    restored(model, path).save_pretrained(tmp_path / "own")
    again = type(model).from_pretrained(tmp_path / "own", dtype=torch.float32)
    with torch.no_grad():
        assert torch.equal(case.architecture.run(again), case.architecture.run(model))


def test_dequantize_works_on_the_restored_model(path):
    model = BY_NAME["bitsandbytes_nf4"].build()
    assert fingerprint(restored(model, path).dequantize()) == fingerprint(model.dequantize())
    assert not hasattr(restored(model, path), "is_loaded_in_4bit")


def test_a_config_that_a_float_model_shares_is_left_alone(path):
    other = LLAMA.build()
    model = restored(BY_NAME["quanto_int8"].build(), path, type(other)(other.config))
    assert not hasattr(other.config, "quantization_config")
    assert model.model.layers[0].self_attn.config is model.config


def test_a_head_that_was_untied_stays_so(path):
    model = BY_NAME["torchao_int8"].build()
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight * 2)
    model.config.tie_word_embeddings = False
    again = restored(model, path, LLAMA.build())
    again.tie_weights()
    assert torch.equal(again.lm_head.weight, model.lm_head.weight)


def test_the_marks_of_another_quantizer_are_removed(path):
    model = BY_NAME["bitsandbytes_int8"].build()
    assert marks(restored(model, path, BY_NAME["bitsandbytes_nf4"].build())) == marks(model)


def test_every_torchao_config_in_the_table_needs_no_trust(path):
    model = BY_NAME["torchao_int8"].build()
    current = TORCHAO_TYPES.keys() - {"Int4WeightOnlyOpaqueTensorConfig"}  # Older stacks have it.
    for cls in (TORCHAO_TYPES[name].cls.resolve() for name in sorted(current)):
        if issubclass(cls, AOBaseConfig):
            model.config.quantization_config.quant_type = cls()
            assert restored(model, path).config.quantization_config.quant_type == cls()


@pytest.mark.parametrize(
    ("linear", "option"), [(bitsandbytes.FP4, "load_in_4bit"), (bitsandbytes.INT8, "load_in_8bit")]
)
@pytest.mark.usefixtures("without_repacking")
def test_diffusers_bitsandbytes(linear, option, path):
    """Its from_pretrained demands a GPU, so this takes the same steps without it."""
    model = bitsandbytes.quantized(linear)(DIT.build(), DIT.run)
    config = diffusers.BitsAndBytesConfig(**{option: True})
    quantizer = DiffusersAutoQuantizer.from_config(config, pre_quantized=False)
    quantizer.preprocess_model(template := DIT.build(), device_map=None)
    quantizer.postprocess_model(template)
    vars(model).update({k: v for k, v in vars(template).items() if k in MODEL_ATTRIBUTES})
    model.hf_quantizer = quantizer
    model.register_to_config(quantization_config=config)

    again = restored(model, path)
    assert marks(again) == marks(model)
    with torch.no_grad():
        assert torch.equal(DIT.run(again), DIT.run(model))
    if option == "load_in_8bit":  # Dequantizing 4 bits demands a GPU too.
        plain = restored(again.dequantize(), path)
        assert fingerprint(plain) == fingerprint(again)
        assert "quantization_config" not in plain.config


def test_another_quantizer_is_refused_by_name(path):
    model = LLAMA.build()
    model.hf_quantizer = AutoHfQuantizer.from_config(transformers.FineGrainedFP8Config())
    with pytest.raises(qk.UnsupportedError, match="FineGrainedFP8HfQuantizer"):
        qk.save(model, path)
    model = DIT.build()
    model.hf_quantizer = DiffusersAutoQuantizer.from_config(diffusers.BFLQuantizationConfig())
    with pytest.raises(qk.UnsupportedError, match="BFLQuantizer"):
        qk.save(model, path)
    assert not path.exists()


def test_unknown_settings_are_refused_by_name(path):
    @dataclass
    class Custom(AOBaseConfig):
        pass

    model = BY_NAME["torchao_int8"].build()
    model.config.quantization_config.quant_type = Custom()
    with pytest.raises(qk.UnsupportedError, match="Custom"):
        qk.save(model, path)
    model.config.quantization_config.novelty = 1
    with pytest.raises(qk.UnsupportedError, match="novelty"):
        qk.save(model, path)


@pytest.mark.parametrize(
    "old",
    [
        "Int8WeightOnlyConfig",
        "group_size",
        "untie_embedding_weights",
        "offload_to_cpu",
        "is_quantized",
    ],
)
def test_a_name_outside_the_tables_is_refused(old, path):
    qk.save(BY_NAME["torchao_int8"].build(), path, durable=False)
    edit_manifest(path, swapping(old, "forward"))
    with pytest.raises(qk.UntrustedError, match="forward"):
        qk.load(path, LLAMA.build())


def test_a_failed_load_leaves_no_marks(path):
    qk.save(BY_NAME["bitsandbytes_nf4"].build(), path, durable=False)
    skeleton = LLAMA.build(seed=1)
    # This is found only after every adapter has finished.
    skeleton.cache = torch.empty(1, device="meta")
    before, config = fingerprint(skeleton), skeleton.config
    with pytest.raises(qk.ModelMismatchError, match="cache"):
        qk.load(path, skeleton)
    assert fingerprint(skeleton) == before
    assert skeleton.config is config
    assert not hasattr(config, "quantization_config")
    assert not vars(skeleton).keys() & set(MODEL_ATTRIBUTES)
