"""Generating on lasting states and in batches, and the options of sampling."""

import json
import random
import shutil
import threading

import conversations
import numpy as np
import pytest
from conversations import PROMPT, SAMPLINGS

import pulsatrix as px
from pulsatrix import errors
from pulsatrix.c import check, ffi, lib

REPLIES = json.loads((conversations.DATA / "chats.json").read_text())["replies"]
# Nothing ends a reply early, and every one comes with its log-probabilities.
PLAIN = {"end_tokens": [], "log_probabilities": True}


def own_model(device, kind):
    """The heads of "wide" take the CPU's kernel for decoding. "hybrid" has recurrent layers too."""
    model = px.Model(device=device, seed=3)
    x = model.embedding(model.tokens(2000), 23, 64)
    for heads, window in [(2, 0), (1, 5)]:
        qkv = model.dense(model.rms_norm(x), 3 * 64)
        x = x + model.attention(qkv, None, None, heads, heads, causal=True, window=window)
        if kind == "hybrid":
            x = x + model.recurrent(x, "lstm", 64)
    model.dense(x, 23)
    return model


@pytest.fixture(params=["gpt2", "llama", "mistral", "mamba", "rwkv", "wide", "hybrid"])
def kind(request):
    return request.param


@pytest.fixture
def model(device, data, kind):
    if kind in ["wide", "hybrid"]:
        return own_model(device, kind)
    return px.Model.load_pretrained(data / kind, device=device)


@pytest.fixture
def llama(device, data):
    return px.Model.load_pretrained(data / "llama", device=device)


@pytest.fixture
def state(device):
    return px.State(device=device)


def tokens(count, seed):
    return random.Random(seed).choices(range(2, 23), k=count)


def expect_same(reply, expected):
    assert (reply.tokens, reply.stop_reason) == (expected.tokens, expected.stop_reason)
    np.testing.assert_allclose(reply.log_probabilities, expected.log_probabilities, atol=2e-5)


def expect_fresh(model, state, prompt, count=3):
    """Continues on the state, and compares with reading the prompt from its start."""
    reply = model.generate(prompt, count, state=state, **PLAIN)
    expect_same(reply, model.generate(prompt, count, **PLAIN))
    assert state.length() == len(prompt) + count
    return reply


def test_log_probabilities_are_those_of_a_whole_pass(model):
    reply = model.generate(prompt := tokens(5, 0), 6, **PLAIN)
    logits = model.predict([prompt + reply.tokens[:-1]])[0, -6:].astype(np.float64)
    expected = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    np.testing.assert_allclose(reply.log_probabilities, expected.max(1), atol=2e-5)
    assert reply.tokens == expected.argmax(1).tolist()
    assert reply.log_probability == pytest.approx(expected.max(1).sum(), abs=1e-4)


def test_a_new_turn_computes_only_its_own_tokens(model, state, kind):
    first = tokens(4, 0)
    second = first + expect_fresh(model, state, first).tokens + tokens(3, 1)
    # The last token of a reply has not been through the model yet.
    reply = expect_fresh(model, state, second)
    assert reply.reused_token_count == 4 + 2
    assert expect_fresh(model, state, second).reused_token_count == len(second) - 1

    # A recurrent state goes back to the start of the reply, or of the one before.
    recurs = kind in ["mamba", "rwkv", "hybrid"]
    edited = [*second, reply.tokens[0], 1, *tokens(2, 2)]
    assert expect_fresh(model, state, edited).reused_token_count == (9 if recurs else 11)
    asked_anew = [*second[:8], 1]
    assert expect_fresh(model, state, asked_anew).reused_token_count == (3 if recurs else 8)
    assert expect_fresh(model, state, [1, 2]).reused_token_count == 0


def test_appending_rewinding_and_cloning(model, state):
    prompt, appending = tokens(4, 0), PLAIN | {"append": True}
    whole = model.generate(prompt, 8, temperature=1, **PLAIN).tokens
    assert model.generate(prompt[:2], 0, state=state).tokens == []
    reply = model.generate(prompt[2:], 3, state=state, temperature=1, **appending)
    assert (reply.tokens, reply.reused_token_count) == (whole[:3], 2)
    copy = state.clone()
    assert model.generate([], 5, state=state, temperature=1, **appending).tokens == whole[3:]
    for length in [9, 5, 2]:
        state.rewind(length)
        assert state.lengths() == [length]
        expected = model.generate((prompt + whole)[:length], 2, **PLAIN)
        expect_same(model.generate([], 2, state=state, **appending), expected)
    assert model.generate([], 5, state=copy, temperature=1, **appending).tokens == whole[3:]
    with pytest.raises(errors.ArgumentError, match="only 4 positions"):
        state.rewind(5)
    with pytest.raises(errors.ArgumentError, match="needs a state"):
        model.generate(prompt, 1, append=True)


def test_feeding_can_give_the_last_logits_alone(model, state):
    rows = np.array([tokens(7, 0), tokens(7, 1)])
    expected = model.predict(rows)
    for start, end in [(0, 4), (4, 5)]:
        found = model.feed(state, rows[:, start:end].astype(np.int32), last_only=True)
        np.testing.assert_allclose(found, expected[:, end - 1], atol=2e-5, strict=True)
    with pytest.raises(errors.ShapeError):
        model.feed(state, rows[:, :0], last_only=True)
    np.testing.assert_allclose(model.feed(state, rows[:, 5:]), expected[:, 5:], atol=2e-5)


def test_feeding_and_generating_share_a_state(model, state, kind):
    prompt, more = tokens(4, 0), tokens(3, 1)
    so_far = prompt + model.generate(prompt, 2, state=state, **PLAIN).tokens + more
    np.testing.assert_allclose(
        model.feed(state, [more]), model.predict([so_far])[:, -3:], atol=2e-5
    )
    with pytest.raises(errors.ArgumentError, match="cannot be empty"):
        model.generate([], 1, state=state, append=True)
    reply = model.generate([3], 2, state=state, append=True, **PLAIN)
    expect_same(reply, model.generate([*so_far, 3], 2, **PLAIN))
    if kind in ["mamba", "rwkv", "hybrid"]:
        with pytest.raises(errors.UnsupportedError, match="clone the state"):
            state.rewind(7)
        assert state.length() == 12
    else:
        state.rewind(7)
        expected = model.predict([so_far])[:, -2:]
        np.testing.assert_allclose(model.feed(state, [more[1:]]), expected, atol=2e-5)
    expect_fresh(model, state, so_far)


def test_a_changed_model_is_never_served_from_the_cache(llama, state, device):
    prompt, name = tokens(6, 0), "model.layers.0.self_attn.v_proj.weight"
    expect_fresh(llama, state, prompt)
    llama.train_step(px.Optimizer(device=device), "cross_entropy", [prompt], [prompt])
    assert expect_fresh(llama, state, prompt).reused_token_count == 0
    assert expect_fresh(llama, state, prompt).reused_token_count == 5
    other = llama.clone()
    assert expect_fresh(other, state, prompt).reused_token_count == 0
    view = other.parameters(name)
    expect_fresh(other, state, prompt)
    view[0] = 2
    assert expect_fresh(other, state, prompt).reused_token_count == 0


def test_a_cache_that_two_models_have_appended_to_is_not_reused(llama, state, device):
    prompt, other = tokens(6, 0), llama.clone()
    other.train_step(px.Optimizer(device=device), "cross_entropy", [prompt], [prompt])
    for model in (llama, other):
        model.generate(prompt, 1, state=state, append=True, **PLAIN)
    assert expect_fresh(other, state, prompt).reused_token_count == 0


def test_a_full_context_loses_nothing(llama, device):
    state, prompt = px.State(10, device=device), tokens(7, 0)
    reply = llama.generate(prompt, 99, state=state, **PLAIN)
    assert (len(reply.tokens), reply.stop_reason, state.length()) == (4, "context", 11)
    with pytest.raises(errors.ShapeError, match=r"11 tokens, more .* state's max_length of 10"):
        llama.generate(prompt + reply.tokens, 1, state=state)
    with pytest.raises(errors.ShapeError, match="more than the model's context of 320"):
        llama.generate(tokens(321, 1), 1, state=state)
    assert state.length() == 11
    assert expect_fresh(llama, state, prompt).reused_token_count == 6


def test_a_cache_grows_within_a_reply_and_between_turns(device, state):
    model = own_model(device, "wide")
    prompt = tokens(120, 0)
    prompt += model.generate(prompt, 140, state=state, temperature=1, **PLAIN).tokens
    prompt += tokens(260, 1)
    reply = model.generate(prompt, 1, state=state, **PLAIN)
    logits = model.predict([prompt])[0, -1].astype(np.float64)
    assert reply.reused_token_count == 259
    assert reply.log_probability == pytest.approx(logits.max() - np.log(np.exp(logits).sum()), 1e-4)


@pytest.mark.parametrize("batch_size", [2, 32])
def test_a_batch_equals_its_sequences_one_by_one(model, batch_size):
    prompts = [tokens(length, length) for length in [3, 9, 1, 6, 4]]
    prompts.append([*prompts[1][:7], 1])
    drawn = model.generate_batch(prompts, 8, temperature=1, end_tokens=[])
    options = PLAIN | {"temperature": 1, "end_tokens": [drawn[0].tokens[2], drawn[2].tokens[0]]}
    replies = model.generate_batch(prompts, 8, batch_size=batch_size, **options)
    assert len({len(reply.tokens) for reply in replies}) > 1
    for prompt, reply in zip(prompts, replies, strict=True):
        expect_same(reply, model.generate(prompt, 8, **options))


def test_sequences_of_a_batch_may_lie_in_different_blocks_of_keys(device):
    model, prompts = (
        own_model(device, "wide"),
        [tokens(length, 0)[::-1] for length in [2, 255, 300]],
    )
    for prompt, reply in zip(prompts, model.generate_batch(prompts, 3, **PLAIN), strict=True):
        expect_same(reply, model.generate(prompt, 3, **PLAIN))


def test_a_state_keeps_a_length_for_each_sequence(model, state):
    prompts = [tokens(length, length) for length in [5, 2, 3]]
    options = PLAIN | {"end_tokens": model.generate(prompts[0], 1).tokens}
    for turn in range(2):
        replies = model.generate_batch(prompts, 3, state=state, **options)
        for prompt, reply in zip(prompts, replies, strict=True):
            expect_same(reply, model.generate(prompt, 3, **options))
            assert turn == 0 or reply.reused_token_count == len(prompt) - 2
            prompt += reply.tokens
        assert state.lengths() == [len(prompt) for prompt in prompts]
        prompts = [[*prompt, 7] for prompt in prompts]
    for prompt, logits in zip(prompts, model.feed(state, [[7, 1, 2, 3]] * 3), strict=True):
        np.testing.assert_allclose(logits, model.predict([[*prompt, 1, 2, 3]])[0, -4:], atol=2e-5)
    with pytest.raises(errors.StateError, match="batch size, 3"):
        model.generate([1], 1, state=state)


def test_equal_prompts_are_read_once_and_differ_by_their_seeds(llama):
    replies = llama.generate_batch([PROMPT] * 2, 6, seeds=[4, 5], temperature=1, **PLAIN)
    assert [reply.reused_token_count for reply in replies] == [0, 5]
    assert replies[0].tokens != replies[1].tokens
    expect_same(replies[1], llama.generate(PROMPT, 6, seed=5, temperature=1, **PLAIN))
    assert llama.generate_batch([], 5) == []
    with pytest.raises(errors.DataError, match=r"prompt 1: .* id 300"):
        llama.generate_batch([[1], [300]], 1)
    with pytest.raises(errors.ArgumentError, match="seed_count is 1"):
        llama.generate_batch([[1], [2]], 1, seeds=[1])


def test_the_arrays_of_the_c_functions(llama, state):
    expected = [llama.generate(prompt, 3).tokens for prompt in [[4, 5], [6]]]
    made, nothing = ffi.new("int32_t[6]"), ffi.NULL
    batch = llama.c, nothing, [4, 5, 6], 3
    check(lib.px_model_generate_batch(*batch, [2, 1], 2, 3, nothing, made, nothing))
    assert list(made) == expected[0] + expected[1]
    check(lib.px_model_continue(llama.c, state.c, [6], 1, 3, nothing, made, nothing))
    assert list(made[0:3]) == expected[1]
    for lengths in [[2, 2], [1, 1], [4, 3]]:
        with pytest.raises(errors.ArgumentError, match="do not add up"):
            check(lib.px_model_generate_batch(*batch, lengths, 2, 3, nothing, made, nothing))


@pytest.mark.parametrize("name", SAMPLINGS)
def test_each_option_gives_the_distribution_of_transformers(llama, name):
    """A drawn reply cannot be the same, so there each step starts from that of transformers."""
    expected, options = REPLIES[name], SAMPLINGS[name] | {"top_log_probabilities": 300}
    if "temperature" not in options:
        reply = llama.generate(PROMPT, 8, **options)
        assert reply.tokens == expected["tokens"]
        np.testing.assert_allclose(
            reply.log_probabilities, expected["log_probabilities"], atol=2e-5
        )
    for step, token in enumerate(expected["tokens"]):
        reply = llama.generate(PROMPT + expected["tokens"][:step], 1, **options)
        top = reply.top_log_probabilities[0]
        assert top[token] == pytest.approx(expected["log_probabilities"][step], abs=2e-5)
        assert top[reply.tokens[0]] == reply.log_probability
    np.testing.assert_allclose(list(top.items())[:16], expected["top"], atol=2e-5)


@pytest.mark.parametrize("options", [{}, {"temperature": 1}, {"temperature": 1, "top_k": 9}])
def test_looking_on_changes_no_draw(llama, options):
    expected = llama.generate(PROMPT, 12, **options).tokens
    for more in [{"top_log_probabilities": 3}, {"on_logits": lambda *_: None}]:
        assert llama.generate(PROMPT, 12, **options, **more).tokens == expected


def test_a_callback_may_edit_the_logits(llama):
    def count_up(so_far, logits):
        logits[np.arange(len(logits)) != so_far[-1] + 1] = -np.inf
        return px.STOP if so_far[-1] == 20 else None

    reply = llama.generate(PROMPT, 9, on_logits=count_up, temperature=2, **PLAIN)
    assert (reply.tokens, reply.stop_reason, reply.log_probability) == ([18, 19, 20], "callback", 0)
    for value in [-np.inf, np.nan]:
        with pytest.raises(errors.DataError, match="not finite"):
            llama.generate(PROMPT, 1, on_logits=lambda _, logits, own=value: logits.fill(own))
    for name, value in [("min_p", 1.5), ("repetition_penalty", 0), ("batch_size", 0)]:
        with pytest.raises(errors.ArgumentError, match=f"{name} is {value}"):
            llama.generate(PROMPT, 1, **{name: value})


def saying(ids):
    """Makes a model go on with these tokens, of which the prompt is the beginning."""

    def force(so_far, logits):
        logits[ids[len(so_far)]] += 1000

    return force


@pytest.mark.parametrize("style", ["qwen", "mistral"])
def test_the_text_of_a_reply(device, tmp_path, style):
    tokenizer, model = (
        px.Tokenizer(conversations.write_folder(tmp_path, style)),
        px.Model(device=device),
    )
    model.dense(model.embedding(model.tokens(99), 400, 4), 400)
    text = "鷺 the 🐦 heron 川に\nUser: no"
    ids = tokenizer.encode(text, special=False)
    # The prompt ends anywhere: before a space, and within a character.
    for cut in range(1, 18):
        options = {"on_logits": saying(ids), "end_tokens": []}
        pieces = list(model.stream(ids[:cut], len(ids) - cut, tokenizer, **options))
        begun = tokenizer.decode(ids[:cut]).rstrip("\ufffd")
        assert begun + "".join(pieces) == text
        assert len(pieces) > 3
        reply = model.generate(
            ids[:cut], 99, tokenizer=tokenizer, stop_strings="\nUser:", **options
        )
        assert (begun + reply.text, reply.stop_reason) == (text.split("\n")[0], "string")
        assert tokenizer.decode(ids[:cut] + reply.tokens).endswith("\nUser:")
    with pytest.raises(errors.ArgumentError, match="needs the option tokenizer"):
        model.generate(ids, 1, stop_strings=["a"])


def test_closing_a_stream_ends_its_generation(device, data, state):
    model, tokenizer = (
        px.Model.load_pretrained(data / "mamba", device=device),
        px.Tokenizer(data / "mamba"),
    )
    pieces = model.stream([5], 2**40, tokenizer, state=state, end_tokens=[], temperature=1)
    assert next(pieces)
    pieces.close()
    assert 1 < state.length() < 2**40
    with pytest.raises(errors.DataError, match="id 999"):
        list(model.stream([999], 1, tokenizer))


@pytest.mark.parametrize("name", ["llama", "mamba"])
def test_another_thread_stops_a_long_prompt(device, data, tmp_path, state, name):
    """The prompt would take hours to read."""
    folder = shutil.copytree(data / name, tmp_path / name)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 2**22}))
    model, stop = px.Model.load_pretrained(folder, device=device), px.StopFlag()
    prompt = tokens(1000, 0) * 2000
    threading.Timer(0.5, stop.set).start()
    reply = model.generate(prompt, 2**40, state=state, stop=stop, end_tokens=[])
    assert (reply.tokens, reply.stop_reason) == ([], "request")
    expect_fresh(model, state, prompt[:20])


def test_a_stop_between_tokens_loses_nothing(model, state):
    stop, prompts = px.StopFlag(), [tokens(3, 0), tokens(4, 1)]
    seen = []

    def on_token(token):
        seen.append(token)
        if len(seen) == 4:
            stop.set()

    replies = model.generate_batch(prompts, 9, state=state, stop=stop, on_token=on_token, **PLAIN)
    assert [(len(reply.tokens), reply.stop_reason) for reply in replies] == [(2, "request")] * 2
    rests = model.generate_batch([[], []], 3, state=state, append=True, **PLAIN)
    for prompt, reply, rest in zip(prompts, replies, rests, strict=True):
        assert reply.tokens + rest.tokens == model.generate(prompt, 5, **PLAIN).tokens
