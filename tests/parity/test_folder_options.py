"""Options of tiny folders whose meaning only peft, transformers or sentence-transformers define."""

import shutil
import sys

import numpy as np
import peft
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer

import pulsatrix as px
from bench.workload import ROOT

sys.path.append(str(ROOT / "tests" / "python"))
from folders import add_pooling, change

DATA = ROOT / "tests" / "data"
IDS = torch.tensor([[3, 1, 4, 1, 5]])
TEXTS = ["The héron 鷺川 stands in the River", "No"]
GENERAL = "config_sentence_transformers.json"


def language_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def expect_same_logits(ours, theirs):
    expected = theirs.eval()(input_ids=IDS).logits.detach().numpy()
    np.testing.assert_allclose(ours.predict(IDS.numpy()), expected, 2e-5, 2e-5)


@pytest.mark.parametrize("name", ["qwen2", "gpt2"])
def test_peft_loads_an_adapter_that_has_trained_a_tied_table(name, tmp_path):
    ours = px.Model.load_pretrained(DATA / name)
    ours.add_lora(["all-linear"], rank=2)
    ours.freeze(ours.parameter_names()[0], frozen=False)
    ours.train_step(px.Optimizer("adam", learning_rate=0.1), "cross_entropy", IDS, IDS)
    ours.save_adapter(tmp_path)
    expect_same_logits(ours, peft.PeftModel.from_pretrained(language_model(DATA / name), tmp_path))


@pytest.mark.parametrize(
    "options",
    [
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"alpha_pattern": {"^q_proj": 64, "^model.layers.1.self_attn.v_proj": 1}},
    ],
)
def test_an_adapter_beside_the_weights_is_applied_as_peft_applies_it(options, tmp_path):
    folder = shutil.copytree(DATA / "qwen2", tmp_path / "both")
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], **options)
    theirs = peft.get_peft_model(language_model(folder), config)
    with torch.no_grad():
        for parameter in filter(lambda own: own.requires_grad, theirs.parameters()):
            parameter += 0.1 * torch.randn_like(parameter)
    theirs.save_pretrained(folder)
    expect_same_logits(px.Model.load_pretrained(folder), theirs)


def test_peft_loads_the_adapter_of_a_decoder_that_embeds_texts(tmp_path):
    folder = shutil.copytree(DATA / "qwen3", tmp_path / "qwen3")
    ours = px.Model.load_pretrained(add_pooling(folder, pooling_mode="lasttoken"))
    inputs = IDS, torch.ones_like(IDS)
    ours.add_lora(["v_proj"], rank=2)
    ours.train_step(px.Optimizer("adam", learning_rate=0.1), "mse", inputs, torch.ones(1, 8))
    ours.save_adapter(tmp_path)
    theirs = peft.PeftModel.from_pretrained(
        transformers.AutoModel.from_pretrained(folder), tmp_path
    )
    expected = theirs(IDS).last_hidden_state[:, -1].detach().numpy()
    np.testing.assert_allclose(ours.predict(inputs), expected, 2e-5, 2e-5)


@pytest.mark.parametrize(
    ("name", "mode", "files"),
    [
        ("llama", "lasttoken", {"tokenizer_config.json": {"padding_side": "left"}}),
        ("llama", "mean", {"sentence_bert_config.json": {"do_lower_case": True}}),
        ("encoders/sentences", "cls", {GENERAL: {"truncate_dim": 3}}),
        (
            "encoders/sentences",
            "max",
            {GENERAL: {"prompts": {"a": "No "}, "default_prompt_name": "a"}},
        ),
    ],
)
def test_sentence_transformers_gives_the_same_embeddings_also_after_saving(
    name, mode, files, tmp_path
):
    folder = shutil.copytree(DATA / name, tmp_path / "folder")
    add_pooling(folder, True, pooling_mode=mode, embedding_dimension=8)
    change(folder / "sentence_bert_config.json", max_seq_length=12)
    if name == "llama":
        change(folder / "tokenizer_config.json", pad_token="<|end|>")
    for file, options in files.items():
        change(folder / file, **options)
    model, tokenizer = px.Model.load_pretrained(folder), px.Tokenizer(folder)
    inputs = tokenizer.encode_batch(TEXTS, truncate=True)[: model.summarize().input_count]
    model.save_pretrained(tmp_path / "saved")
    tokenizer.save(tmp_path / "saved")
    for own in (folder, tmp_path / "saved"):
        expected = SentenceTransformer(str(own), device="cpu").encode(TEXTS)
        np.testing.assert_allclose(model.predict(tuple(inputs)), expected, 0, 2e-5)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("bert", {"do_lower_case": False}),
        ("bert", {"strip_accents": False, "tokenize_chinese_chars": False}),
        ("bert", {"do_lower_case": False, "tokenizer_class": "PreTrainedTokenizerFast"}),
        ("bert", {"truncation_side": "left"}),
        ("roberta", {"add_prefix_space": True}),
    ],
)
def test_a_tokenizers_options_act_as_in_transformers(name, options, tmp_path):
    px.Tokenizer(DATA / "encoders" / name).save(tmp_path)
    change(tmp_path / "tokenizer_config.json", **options)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    found = px.Tokenizer(tmp_path).encode_batch(TEXTS[:1], max_length=9, truncate=True)
    assert found.ids.tolist() == theirs(TEXTS[:1], max_length=9, truncation=True).input_ids
