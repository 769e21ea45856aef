"""Text and image encoders, against what transformers computed from the tiny stored ones."""

import json
import shutil

import numpy as np
import pytest
from encoders import FOLDER, expected_of, inputs_of, load, train

import pulsatrix as px
from pulsatrix import constants, errors

TEXT = ["sentences", "bert", "distilbert", "roberta", "xlm-roberta"]
CLASSIFIERS = ["bert", "distilbert", "roberta", "vit", "resnet"]


@pytest.mark.parametrize("name", [*TEXT, "vit", "dinov2", "resnet"])
def test_the_output_is_that_of_transformers_also_after_saving(device, name, tmp_path):
    model, expected = load(name, device), expected_of(name)
    inputs = inputs_of(name, model)
    output = model.predict(inputs)
    np.testing.assert_allclose(output, expected["output"], 2e-5, 2e-5)
    model.save_pretrained(tmp_path)
    again = px.Model.load_pretrained(tmp_path, device=device)
    assert np.array_equal(again.predict(inputs_of(name, again)), output)


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_training_follows_pytorch(device, name):
    model, expected = load(name, device), expected_of(name)
    found = train(model, inputs_of(name, model), expected["targets"])
    np.testing.assert_allclose(found, expected["losses"], 1e-4)


@pytest.mark.parametrize("name", TEXT)
def test_a_vocabulary_alone_encodes_as_in_transformers(name, tmp_path):
    expected = expected_of(name)
    px.Tokenizer(FOLDER / name).save(tmp_path)
    for folder in (FOLDER / name, tmp_path):
        batch = px.Tokenizer(folder).encode_batch(
            expected["texts"], expected["pairs"], max_length=24, truncate=True
        )
        for found, key in zip(
            batch, ["input_ids", "attention_mask", "token_type_ids"], strict=True
        ):
            assert found.tolist() == expected.get(key, np.zeros_like(found).tolist())


def test_padding_goes_where_it_is_asked_for():
    tokenizer, texts = px.Tokenizer(FOLDER / "roberta"), ["The heron stands", "No"]
    rows = [tokenizer.encode(text) for text in texts]
    batch = tokenizer.encode_batch(texts, max_length=12, pad_to_max_length=True, pad_left=True)
    assert batch.ids.tolist() == [[1] * (12 - len(row)) + row for row in rows]
    assert batch.mask.tolist() == (batch.ids != 1).tolist()
    assert tokenizer.encode_batch([]).ids.shape == (0, 0)


def test_a_text_past_the_context_is_named_or_cut():
    tokenizer, texts = px.Tokenizer(FOLDER / "sentences"), ["short", "the heron " * 30]
    with pytest.raises(
        errors.DataError, match=r'text 1: "the heron .* 62 tokens, more than the context of 40'
    ):
        tokenizer.encode_batch(texts)
    assert tokenizer.encode_batch(texts, truncate=True).ids.shape == (2, 24)
    with pytest.raises(errors.ArgumentError, match="no room"):
        tokenizer.encode_batch(texts, truncate=True, max_length=2)
    with pytest.raises(errors.ArgumentError, match="2 texts and 1 pairs"):
        tokenizer.encode_batch(texts, ["one"])


def test_blocks_of_masked_keys_change_no_result(device):
    model = px.Model(device=device)
    x, mask = model.sequences(4), model.typed_input(["batch", "length"], "i32", name="mask")
    model.attention(x, x, x, heads=1, key_heads=1, causal=False, key_mask=mask)
    values, used = np.random.default_rng(0).normal(size=(1, 300, 4)), 5
    padded = values, (np.arange(300) < used)[None].astype(np.int32)
    seed = np.ones((1, 300, 4)) * padded[1][..., None]
    results = []
    for length in (300, used):
        output = model.forward(tuple(own[:, :length] for own in padded))
        gradients = tuple(px.Tensor.zeros(own[:, :length].shape, device=device) for own in padded)
        model.backward(seed[:, :length], gradients)
        results.append((output[:, :used], gradients[0].numpy()[:, :used]))
    np.testing.assert_allclose(*results, 1e-5, 1e-6)


@pytest.mark.parametrize("name", ["sentences", "xlm-roberta", "distilbert", "dinov2"])
def test_a_new_head_has_labels_that_a_folder_keeps(device, name, tmp_path):
    model = load(name, device, classes=2)
    inputs = inputs_of(name, model)
    assert model.predict(inputs).shape == (len(inputs[0]), 2)
    assert (model.class_count(), model.label(1)) == (2, "LABEL_1")
    model.set_labels(["no", "oui, é"])
    model.save_pretrained(tmp_path)
    again = px.Model.load_pretrained(tmp_path, device=device)
    assert again.label(1) == model.clone().label(1) == "oui, é"
    assert np.array_equal(again.predict(inputs), model.predict(inputs))


def test_a_new_head_may_classify_each_token(device):
    model = px.Model.load_pretrained(
        FOLDER / "roberta", device=device, classes=5, flags=constants.PRETRAINED_CLASSIFY_TOKENS
    )
    inputs = inputs_of("roberta", model)
    assert model.predict(inputs).shape == (*inputs[0].shape, 5)


def test_labels_outside_the_classes_are_named(device):
    model = load("distilbert", device)
    assert [model.label(index) for index in range(3)] == ["heron", "fish", "river"]
    with pytest.raises(errors.ArgumentError, match="the class is 3, but the model has 3"):
        model.label(3)
    with pytest.raises(errors.ArgumentError, match="2 labels"):
        model.set_labels(["a", "b"])
    with pytest.raises(errors.DataError, match="7"):
        model.evaluate("cross_entropy", inputs_of("distilbert", model), [0, 1, 7, 2])


@pytest.mark.parametrize(
    "option",
    [
        {"position_embedding_type": "relative_key"},
        {"is_decoder": True},
        {"architectures": ["BertForQuestionAnswering"]},
    ],
)
def test_what_is_not_implemented_is_named(device, option, tmp_path):
    folder = shutil.copytree(FOLDER / "bert", tmp_path / "bert")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | option))
    with pytest.raises(errors.UnsupportedError, match=next(iter(option))):
        px.Model.load_pretrained(folder, device=device)
