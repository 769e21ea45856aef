"""The pooling of sentence-transformers, against NumPy on the hidden states."""

import json
import shutil

import gguf
import numpy as np
import pytest
from encoders import FOLDER, inputs_of
from folders import add_pooling, change
from gguf_files import tensors, write

import pulsatrix as px
from pulsatrix import errors

GENERAL = "config_sentence_transformers.json"
# Each mode with the flag of older folders, and its formula on the states of one text.
MODES = {
    "cls": ("cls_token", lambda x: x[0]),
    "max": ("max_tokens", lambda x: x.max(0)),
    "mean": ("mean_tokens", lambda x: x.mean(0)),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda x: x.sum(0) / len(x) ** 0.5),
    "lasttoken": ("lasttoken", lambda x: x[-1]),
}
ROWS = [[3, 1, 4, 1, 5, 9, 2], [6, 5], [8]]


@pytest.fixture
def sentences(tmp_path):
    return shutil.copytree(FOLDER / "sentences", tmp_path / "sentences")


def padded(left=False):
    mask = np.arange(7) < np.array([[len(row)] for row in ROWS])
    mask, ids = mask[:, ::-1] if left else mask, np.full(mask.shape, 7)
    ids[mask] = np.concatenate(ROWS)
    return ids, mask.astype(np.int32)


def pooled_states(path, mode, device):
    """From the language model, one text at a time."""
    model = px.Model.load_pretrained(path, device=device)
    model.set_outputs([model.find_node("model.norm")])
    return np.stack([MODES[mode][1](model.predict([row])[0]) for row in ROWS])


@pytest.mark.parametrize("is_older", [False, True])
@pytest.mark.parametrize("modes", [*([mode] for mode in MODES), list(MODES)], ids="+".join)
def test_each_pooling_mode_follows_its_formula(device, sentences, modes, is_older):
    flags = {f"pooling_mode_{flag}": mode in modes for mode, (flag, _) in MODES.items()}
    add_pooling(sentences, **(flags if is_older else {"pooling_mode": modes}))
    model = px.Model.load_pretrained(sentences, device=device)
    inputs = inputs_of("sentences", model)
    found = model.predict(inputs)
    model.set_outputs([model.find_node("last_hidden_state")])
    texts = [x[mask == 1] for x, mask in zip(model.predict(inputs), inputs[1], strict=True)]
    assert len(set(map(len, texts))) > 1
    expected = [np.concatenate([MODES[mode][1](x) for mode in modes]) for x in texts]
    np.testing.assert_allclose(found, expected, 1e-5, 1e-6)


@pytest.mark.parametrize("mode", ["lasttoken", "mean", "cls"])
@pytest.mark.parametrize("name", ["llama", "mistral", "qwen2", "qwen3"])
def test_a_decoder_embeds_texts_that_are_padded_on_either_side(data, device, tmp_path, name, mode):
    folder = add_pooling(shutil.copytree(data / name, tmp_path / name), True, pooling_mode=mode)
    model = px.Model.load_pretrained(folder, device=device)
    expected = pooled_states(data / name, mode, device)
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    for left in (False, True):
        np.testing.assert_allclose(model.predict(padded(left)), expected, 0, 1e-5)
    assert np.isfinite(model.explain(padded(True), target=0).relevance).all()


def test_a_decoders_pooling_is_kept_by_each_format(data, device, tmp_path):
    folder = shutil.copytree(data / "qwen3", tmp_path / "qwen3")
    add_pooling(folder, True, pooling_mode="lasttoken")
    model, saved = px.Model.load_pretrained(folder, device=device), tmp_path / "saved"
    model.save_pretrained(saved)
    model.save_gguf(tmp_path / "model.gguf")
    model.save_onnx(tmp_path / "model.onnx")
    assert json.loads((saved / "config.json").read_text())["architectures"] == ["Qwen3Model"]
    field = gguf.GGUFReader(tmp_path / "model.gguf").fields["qwen3.pooling_type"]
    assert field.contents() == gguf.PoolingType.LAST
    for again in [
        px.Model.load_pretrained(saved, device=device),
        px.Model.load_pretrained(tmp_path / "model.gguf", device=device),
        px.Model.load_onnx(tmp_path / "model.onnx", device=device),
    ]:
        np.testing.assert_allclose(again.predict(padded()), model.predict(padded()), 0, 1e-5)

    px.Model.load_pretrained(data / "qwen3").save_pretrained(saved)
    assert px.Model.load_pretrained(saved).predict(ROWS[:1]).shape == (1, 7, 23)
    with pytest.raises(errors.UnsupportedError, match="this pooling mode"):
        px.Model.load_pretrained(add_pooling(folder, pooling_mode="max")).save_gguf(saved / "max")


@pytest.mark.parametrize(
    ("kind", "mode"), [("MEAN", "mean"), ("CLS", "cls"), ("LAST", "lasttoken")]
)
def test_a_gguf_file_may_name_its_pooling(device, rng, tmp_path, kind, mode):
    entries, kind = tensors(rng, "F32"), gguf.PoolingType[kind]
    path = write(tmp_path / "pooled.gguf", entries, edit=lambda own: own.add_pooling_type(kind))
    expected = pooled_states(write(tmp_path / "plain.gguf", entries), mode, device)
    found = px.Model.load_pretrained(path, device=device).predict(padded())
    np.testing.assert_allclose(found, expected, 0, 1e-4)


@pytest.mark.parametrize("size", [3, 99])
def test_truncate_dim_cuts_the_normalized_embedding(device, sentences, size):
    whole = px.Model.load_pretrained(sentences, device=device)
    inputs = inputs_of("sentences", whole)
    change(sentences / GENERAL, truncate_dim=size)
    found = px.Model.load_pretrained(sentences, device=device).predict(inputs)
    np.testing.assert_array_equal(found, whole.predict(inputs)[:, :size])
    whole.save_pretrained(sentences)
    assert px.Model.load_pretrained(sentences).predict(inputs).shape[1] == 8


def test_texts_get_the_default_prompt_and_are_lowered(sentences):
    def ids(text):
        return px.Tokenizer(sentences).encode_batch([text]).ids.tolist()

    change(sentences / "tokenizer_config.json", do_lower_case=False)
    lowered, prompted = ids("the heron"), ids("no the heron")
    assert ids("The Heron") != lowered
    change(sentences / "sentence_bert_config.json", do_lower_case=True)
    change(sentences / GENERAL, prompts={"query": "No "})
    assert ids("The Heron") == lowered
    change(sentences / GENERAL, default_prompt_name="query")
    assert ids("The Heron") == prompted


def test_a_pooling_that_is_not_implemented_is_named(data, sentences, tmp_path):
    px.Model.load_pretrained(add_pooling(sentences, pooling_mode="mean", include_prompt=False))
    change(sentences / GENERAL, prompts={"query": "No "})
    with pytest.raises(errors.UnsupportedError, match="include_prompt is false"):
        px.Model.load_pretrained(sentences)
    change(sentences / "sentence_bert_config.json", modality_config={"text": {}, "message": {}})
    with pytest.raises(errors.UnsupportedError, match="through the chat template"):
        px.Model.load_pretrained(sentences)
    folder = add_pooling(shutil.copytree(data / "gpt2", tmp_path / "gpt2"), pooling_mode="mean")
    with pytest.raises(errors.UnsupportedError, match=r"pooling .* not implemented for gpt2"):
        px.Model.load_pretrained(folder)
