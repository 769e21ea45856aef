"""The tiny GPT-2, against what transformers gave."""

import json

import numpy as np
import pytest

import pulsatrix as px


@pytest.fixture
def expected(data):
    return json.loads((data / "gpt2" / "expected.json").read_text())


def test_the_tokenizer(data, expected):
    tokenizer = px.Tokenizer(data / "gpt2")
    for text, tokens in expected["encodings"].items():
        assert tokenizer.encode(text, parse_special=True) == tokens
        assert tokenizer.decode(np.array(tokens, np.int64)) == text
    assert (
        tokenizer.decode(tokenizer.encode("a<|end|>b", parse_special=True), special=False) == "ab"
    )


def test_generating(device, data, expected):
    model = px.Model.load_pretrained(data / "gpt2", device=device)
    prompt, tokens, seen = expected["prompt"], expected["tokens"], []
    assert model.generate(np.array(prompt), 8, on_token=seen.append).tokens == tokens == seen
    assert model.predict([prompt])[0, -1].argmax() == tokens[0]
    assert model.explain([prompt]).relevance.shape == (1, len(prompt))

    ended = model.generate(prompt, 2**60, end_tokens=[tokens[2]])
    assert (ended.tokens, ended.stop_reason) == (tokens[:3], "end_token")
    assert model.generate(prompt, 99, end_tokens=[]).stop_reason == "context"
    assert model.generate(prompt, 8, on_token=lambda _: px.STOP).tokens == tokens[:1]
    assert model.generate(prompt, 8, temperature=50, seed=1).tokens != tokens
    with pytest.raises(ZeroDivisionError):
        model.generate(prompt, 8, on_token=lambda _: 1 / 0)


@pytest.mark.parametrize(("whole_words", "expected"), [(False, [3, 2]), (True, [4])])
def test_a_word_of_the_vocabulary_may_skip_the_merges(tmp_path, whole_words, expected):
    vocabulary = {"a": 0, "b": 1, "c": 2, "ab": 3, "abc": 4}
    model = {"type": "BPE", "vocab": vocabulary, "merges": [["a", "b"]]}
    path = tmp_path / "tokenizer.json"
    path.write_text(json.dumps({"model": {**model, "ignore_merges": whole_words}}))
    assert list(px.Tokenizer(path).encode("abc")) == expected
