"""Published models against transformers. `pytest -s` shows the errors that were measured."""

import contextlib
import os
from pathlib import Path

import pytest
import torch
from calling import call, constant
from downloads import download
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

MODELS = ["openai-community/gpt2", "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
FILES = [
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
]
STORY = (Path(__file__).parents[1] / "data" / "text.txt").read_text()
PROMPTS = ["The heron stands in the river and", "Цапля стоит в реке 🐦"]
TEXTS = [
    STORY,
    *PROMPTS,
    "",
    "  two  spaces,\ttabs\r\nand a trailing one ",
    "It's 1234567.89, isn't it? I'LL see.",
    "鷺が川に立っている。 왜가리 مالك الحزين बगुला",
    "👩‍👩‍👧 🇳🇴 👍🏽 e\u0301 \u00a0\u200b\0",
    "<|im_start|>user\nHello<|im_end|><|endoftext|>",
]


@pytest.fixture(scope="module", params=MODELS)
def folder(request):
    return download(request.param, FILES)


def load_peer(folder, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).eval()


@pytest.fixture(scope="module")
def peer(folder):
    return load_peer(folder).requires_grad_(False)


@pytest.fixture(scope="module")
def peer_tokenizer(folder):
    return AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def story(peer_tokenizer):
    return torch.tensor(peer_tokenizer.encode(STORY))


@contextlib.contextmanager
def owned(px, kind, function, *arguments):
    handle = px.create(f"px_{kind} *", getattr(px.lib, f"px_{function}"), *arguments)
    try:
        yield handle
    finally:
        call(px, f"{kind}_free", handle)


def load(px, folder, **fields):
    options = px.options("px_pretrained_options", flags=px.lib.PX_PRETRAINED_NO_DROPOUT, **fields)
    return owned(px, "model", "model_load_pretrained", px.device, os.fsencode(folder), options)


@pytest.fixture(scope="module")
def tokenizer(px, folder):
    with owned(px, "tokenizer", "tokenizer_load", os.fsencode(folder)) as tokenizer:
        yield tokenizer


def predict(px, model, ids, like):
    logits = torch.full_like(like, torch.nan)
    call(px, "model_predict", model, ids, 1, logits, 1)
    return logits


def largest_error(found, expected):
    return (found - expected).abs().max().item()


def root_mean_square_error(found, expected):
    return (found - expected).square().mean().sqrt().item()


def report(folder, what):
    print(f"\n{folder.parents[1].name}: {what}")


@pytest.mark.parametrize("text", TEXTS, ids=range(len(TEXTS)))
def test_token_ids(px, tokenizer, peer_tokenizer, text):
    data, expected = text.encode(), peer_tokenizer.encode(text)
    ids, decoded, count = map(px.ffi.new, ("int32_t[1024]", "char[1024]", "size_t *"))
    plain = peer_tokenizer.encode(text, split_special_tokens=True)
    for flags, wanted in [(0, plain), (px.lib.PX_TOKENIZER_PARSE_SPECIAL, expected)]:
        call(px, "tokenizer_encode", tokenizer, data, len(data), flags, ids, len(ids), count)
        assert list(ids[0 : count[0]]) == wanted
    call(px, "tokenizer_decode", tokenizer, ids, count[0], 0, decoded, len(decoded), count)
    assert px.ffi.unpack(decoded, count[0]).decode() == peer_tokenizer.decode(expected)


def test_greedy_continuations(px, folder, peer, peer_tokenizer):
    prompts = [peer_tokenizer.encode(prompt) for prompt in PROMPTS]
    if peer_tokenizer.chat_template:
        # Its answer ends with the end token.
        chat = [{"role": "user", "content": "What is the capital of France?"}]
        encoded = peer_tokenizer.apply_chat_template(chat, add_generation_prompt=True)
        prompts.append(encoded["input_ids"])
    tokens, result = px.ffi.new("int32_t[24]"), px.results("px_generation")
    with load(px, folder) as model:
        for prompt in prompts:
            ids = torch.tensor([prompt])
            mask = torch.ones_like(ids)
            text = peer.generate(ids, attention_mask=mask, max_new_tokens=24, do_sample=False)
            call(px, "model_generate", model, prompt, len(prompt), 24, None, tokens, result)
            assert list(tokens[0 : result.token_count]) == text[0, len(prompt) :].tolist()


def test_logits(px, folder, peer, story):
    ids = story[:96].view(2, 48)
    expected = peer(ids).logits
    with load(px, folder) as model:
        error = largest_error(predict(px, model, ids, expected), expected)
    report(folder, f"f32 logits differ by {error:.2g}")
    assert error <= 1e-3


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("f16", torch.float16)])
def test_half_precision(px, folder, peer, story, name, dtype):
    ids = story[None, :32]
    exact = peer(ids).logits
    with torch.no_grad():
        theirs = load_peer(folder, dtype)(ids).logits.float()
    for field in ("dtype", "precision"):
        with load(px, folder, **{field: constant(px, f"{field}_{name}")}) as model:
            ours = predict(px, model, ids, exact)
        for measure in (largest_error, root_mean_square_error):
            error, allowed = measure(ours, exact), measure(theirs, exact)
            report(folder, f"{field} {name}, {measure.__name__} {error:.2g}, PyTorch {allowed:.2g}")
            assert error <= 2 * allowed


def test_ten_steps_and_the_saved_folder(px, folder, tokenizer, peer_tokenizer, story, tmp_path):
    peer, loss = load_peer(folder), px.ffi.new("double *")
    theirs = torch.optim.AdamW(peer.parameters(), lr=1e-4, fused=True)
    options = px.options("px_optimizer_options", px.lib.PX_OPTIMIZER_ADAMW, learning_rate=1e-4)
    with (
        load(px, folder) as model,
        owned(px, "optimizer", "optimizer_create", px.device, options) as ours,
    ):
        errors = []
        for start in range(0, 80, 8):
            ids, targets = (story[at : at + 16].view(2, 8) for at in (start, start + 1))
            kind = px.lib.PX_LOSS_CROSS_ENTROPY
            call(px, "model_train_step", model, ours, kind, ids, 1, targets, 1, loss)
            expected = functional.cross_entropy(peer(ids).logits.flatten(0, 1), targets.flatten())
            theirs.zero_grad()
            expected.backward()
            theirs.step()
            errors.append(abs(loss[0] - expected.item()))
        report(folder, f"ten losses differ by {max(errors):.2g}")
        assert all(error <= 1e-3 for error in errors)

        call(px, "model_save_pretrained", model, os.fsencode(tmp_path))
        call(px, "tokenizer_save", tokenizer, os.fsencode(tmp_path))
        saved, findings = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
        assert not any(findings.values()), findings
        expected = saved(ids).logits.detach()
        assert largest_error(predict(px, model, ids, expected), expected) <= 1e-3
    (tmp_path / "model.safetensors").unlink()
    saved_tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    assert saved_tokenizer(TEXTS)["input_ids"] == peer_tokenizer(TEXTS)["input_ids"]
    assert saved_tokenizer.chat_template == peer_tokenizer.chat_template
    assert saved_tokenizer.special_tokens_map == peer_tokenizer.special_tokens_map
