"""Sentence-transformers under the switch, which is turned on before that library is imported."""

import pytest
import torch
import transformers
from optimum import quanto
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import quantkeep as qk
from tests.support.texts import tokenizer

TEXTS = ["a short one", "and the other"]


def with_quanto(model):
    quanto.quantize(model, weights="qint8")
    quanto.freeze(model)


QUANTIZERS = {
    "torchao": lambda model: quantize_(model, Int8WeightOnlyConfig()),
    "quanto": with_quanto,
    "built-in": lambda model: qk.quantize(model, "int4"),
    "floats": lambda model: None,
}


@pytest.fixture(autouse=True)
def _switch():
    qk.enable_huggingface_checkpointing()
    yield
    qk.disable_huggingface_checkpointing()


@pytest.mark.parametrize("name", QUANTIZERS)
def test_a_dense_head_comes_back(name):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.base.modules import Dense

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    (words := tokenizer()).save_pretrained("body")
    config = transformers.BertConfig(vocab_size=len(words), num_hidden_layers=1, **sizes)
    transformers.BertModel(config).save_pretrained("body")
    model = SentenceTransformer("body", device="cpu")
    model.tokenizer.pad_token = model.tokenizer.convert_ids_to_tokens(0)
    model.append(Dense(32, 16))
    QUANTIZERS[name](model)
    model.save("out", create_model_card=False)
    again = SentenceTransformer("out", device="cpu")
    for ours, theirs in zip(again[-1].parameters(), model[-1].parameters(), strict=True):
        assert type(ours) is type(theirs)
    assert torch.equal(*(x.encode(TEXTS, convert_to_tensor=True) for x in (again, model)))
