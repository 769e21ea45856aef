"""Quantized SmolLM2 against llama.cpp. `pytest -s` shows the figures that were measured."""

import ctypes
import pydoc_data.topics
import shutil
import sys

import numpy as np
import pytest
from downloads import download, skipping_without

import pulsatrix as px
from bench.workload import ROOT

sys.path.append(str(ROOT / "tests" / "python"))
from folders import add_pooling

sys.path.append(str(ROOT / "target" / "llama"))
with skipping_without("llama.cpp, which `make parity` builds,", ImportError):
    import llama_cpp

# Parts of Python's own reference, which is a real text that every machine has.
TEXT = " ".join(" ".join(pydoc_data.topics.topics[name] for name in ["objects", "naming"]).split())
LENGTH, WINDOWS = 256, 6
# Both sides round their activations, so its continuation must not be a close race.
PROMPT = "The days of the week are Monday, Tuesday,"
SAMPLES = [
    TEXT,
    "  two  spaces,\ttabs\r\nand a trailing one ",
    "It's 1234567.89, isn't it? I'LL see.",
    "Цапля 鷺が川に立っている。 왜가리 مالك الحزين बगुला 👩‍👩‍👧 🇳🇴 e\u0301",
    "<|im_start|>user\nHello<|im_end|><|endoftext|>",
]


@pytest.fixture(scope="module")
def folder():
    return str(download("HuggingFaceTB/SmolLM2-135M-Instruct", ["*.json", "model.safetensors"]))


@pytest.fixture(scope="module")
def floats(folder, tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "f32.gguf"
    px.Model.load_pretrained(folder).save_gguf(path, px.Tokenizer(folder))
    yield path
    for written in path.parent.iterdir():
        written.unlink()


@pytest.fixture(scope="module")
def ids(folder):
    return np.reshape(px.Tokenizer(folder).encode(TEXT)[: WINDOWS * LENGTH], (WINDOWS, LENGTH))


def log_softmax(logits):
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def ours(model, ids):
    return np.stack([log_softmax(model.feed(px.State(LENGTH), row[None])[0]) for row in ids])


def peer(path):
    return llama_cpp.Llama(
        str(path), n_ctx=LENGTH, n_threads=2, n_threads_batch=2, logits_all=True, verbose=False
    )


def theirs(path, ids):
    model, rows = peer(path), []
    for row in ids:
        model.reset()
        model.eval(row.tolist())
        rows.append(log_softmax(model.scores[: len(row)]))
    return np.stack(rows)


@pytest.fixture(scope="module")
def exact(folder, ids):
    return ours(px.Model.load_pretrained(folder), ids)


def perplexity(predicted, ids):
    return np.exp(-np.take_along_axis(predicted[:, :-1], ids[:, 1:, None], 2).mean())


def divergence(exact, predicted):
    return np.mean([(np.exp(a) * (a - b)).sum(-1) for a, b in zip(exact, predicted, strict=True)])


def quantized_by_peer(floats, kind):
    path, options = (
        floats.with_name(f"{kind}.gguf"),
        llama_cpp.llama_model_quantize_default_params(),
    )
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    assert not llama_cpp.llama_model_quantize(bytes(floats), bytes(path), ctypes.byref(options))
    return path


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q4_K_M"])
def test_its_files_run_here_as_there_and_ours_lose_no_more(folder, floats, ids, exact, kind):
    path = quantized_by_peer(floats, kind)
    found, expected = ours(px.Model.load_pretrained(path), ids), theirs(path, ids)
    own = ours(px.Model.load_pretrained(folder, quantization=kind[:4].lower()), ids)
    perplexities = [perplexity(each, ids) for each in (exact, found, expected, own)]
    divergences = [divergence(exact, each) for each in (found, expected, own)]
    print(kind, "f32, its file here, there, and ours:", perplexities, divergences)
    assert perplexities[1] == pytest.approx(perplexities[2], rel=0.01)
    assert divergences[2] <= (0.003 if kind == "Q8_0" else divergences[1])


@pytest.mark.parametrize("kind", ["none", "q8_0", "q4_0", "q4_k"])
def test_it_continues_our_files_as_we_do(folder, floats, kind):
    model, tokenizer = px.Model.load_pretrained(folder, quantization=kind), px.Tokenizer(folder)
    model.save_gguf(path := floats.with_name("ours.gguf"), tokenizer)
    prompt = tokenizer.encode(PROMPT)
    expected = peer(path).create_completion(prompt, max_tokens=10, temperature=0, repeat_penalty=1)
    assert tokenizer.decode(model.generate(prompt, 10).tokens) == expected["choices"][0]["text"]


@pytest.mark.parametrize("name", ["llama", "llama-options", "mistral", "qwen2", "qwen3"])
def test_it_runs_each_family_that_we_write(tmp_path, name):
    model = px.Model.load_pretrained(ROOT / "tests" / "data" / name)
    model.save_gguf(tmp_path / "model.gguf")
    tokens = [3, 1, 4] if name in ("mistral", "qwen2") else [3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8]
    loaded = llama_cpp.llama_model_load_from_file(
        bytes(tmp_path / "model.gguf"), llama_cpp.llama_model_default_params()
    )
    options = llama_cpp.llama_context_default_params()
    options.flash_attn_type, options.type_k, options.type_v = 0, 0, 0
    context = llama_cpp.llama_init_from_model(loaded, options)
    batch = (ctypes.c_int32 * len(tokens))(*tokens)
    assert not llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(batch, len(tokens)))
    expected = model.predict([tokens])[0, -1]
    found = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(context, -1), expected.shape)
    np.testing.assert_allclose(found, expected, 0, 1e-4)


def test_the_tokens_are_its_own(folder, floats):
    model, tokenizers = peer(floats), [px.Tokenizer(floats), px.Tokenizer(folder)]
    for text in SAMPLES:
        for parses in [False, True]:
            expected = model.tokenize(text.encode(), special=parses)
            assert [own.encode(text, parse_special=parses) for own in tokenizers] == [expected] * 2


def test_an_explanation_in_8_bits_is_that_in_floats(folder, ids):
    models = [px.Model.load_pretrained(folder, quantization=kind) for kind in ("none", "q8_0")]
    for tokens in (row[None, :48] for row in ids[:3]):
        target = models[0].predict(tokens)[:, -1].argmax(1)
        a, b = (np.ravel(own.explain(tokens, targets=target).relevance) for own in models)
        cosine = a @ b / np.linalg.norm(a) / np.linalg.norm(b)
        print("cosine", cosine)
        assert cosine >= 0.98


@pytest.mark.parametrize("mode", ["mean", "cls", "lasttoken"])
def test_llama_cpp_pools_a_written_embedding_model_alike(mode, tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "data" / "llama", tmp_path / "llama")
    model = px.Model.load_pretrained(add_pooling(folder, pooling_mode=mode))
    tokenizer, path, text = px.Tokenizer(folder), tmp_path / "model.gguf", "The heron stands"
    model.save_gguf(path, tokenizer)
    expected = llama_cpp.Llama(str(path), embedding=True, n_threads=1, verbose=False).embed(text)
    found = model.predict(tuple(tokenizer.encode_batch([text])[:2]))[0]
    # llama.cpp keeps its keys and values in f16.
    np.testing.assert_allclose(found, expected, 0, 5e-3 * np.abs(found).max())
