"""A conversation with SmolLM2, against transformers."""

import pytest
import torch
from downloads import download
from transformers import AutoModelForCausalLM, AutoTokenizer

import pulsatrix as px

SYSTEM = {"role": "system", "content": "Answer in one sentence."}
QUESTIONS = [
    "What is the capital of France?",
    "And of Japan? Write it in 漢字.",
    "Add an emoji 🐦.",
]


@pytest.fixture(scope="module")
def folder():
    return download("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="module")
def ours(folder):
    return px.Model.load_pretrained(folder, dtype="f32"), px.Tokenizer(folder)


@pytest.fixture(scope="module")
def peer(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model.eval(), AutoTokenizer.from_pretrained(folder)


def ban(_tokens, logits):
    logits[..., :1000:3] = -torch.inf
    return logits


@pytest.mark.parametrize(
    ("opening", "options"),
    [
        ([], {}),
        ([SYSTEM], {"repetition_penalty": 1.3}),
        ([SYSTEM], {"stop_strings": ["l of", "\n"]}),
        ([], {"on_logits": ban}),
    ],
)
def test_three_turns_on_a_state(ours, peer, opening, options):
    (model, tokenizer), (peer_model, peer_tokenizer) = ours, peer
    messages, state, earlier = list(opening), px.State(), 0
    peer_options = {name: value for name, value in options.items() if name != "on_logits"}
    peer_options["logits_processor"] = [ban] * ("on_logits" in options)
    for question in QUESTIONS:
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.encode_chat(messages)
        assert prompt == peer_tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False
        )
        reply = model.generate(
            prompt, 24, tokenizer=tokenizer, state=state, log_probabilities=True, **options
        )
        made = peer_model.generate(
            torch.tensor([prompt]),
            max_new_tokens=24,
            do_sample=False,
            output_scores=True,
            return_dict_in_generate=True,
            tokenizer=peer_tokenizer,
            **peer_options,
        )
        # In f32 its sum over the vocabulary would be the larger error.
        wide = [own.double() for own in made.scores]
        scores = peer_model.compute_transition_scores(made.sequences, wide, None, True)
        assert reply.tokens == made.sequences[0, len(prompt) :].tolist()
        assert reply.log_probabilities == pytest.approx(scores[0].tolist(), abs=2e-4)
        assert peer_tokenizer.decode(reply.tokens, skip_special_tokens=True).startswith(reply.text)
        assert reply.reused_token_count >= earlier - 1
        messages.append({"role": "assistant", "content": reply.text})
        earlier = len(prompt)


def test_a_batch_and_a_gguf_file(ours, tmp_path):
    (model, tokenizer), path = ours, tmp_path / "chat.gguf"
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = [tokenizer.encode_chat(chat) for chat in chats]
    replies = model.generate_batch(prompts, 32, tokenizer=tokenizer)
    assert [own.tokens for own in replies] == [model.generate(own, 32).tokens for own in prompts]
    assert ("Paris" in replies[0].text, replies[0].stop_reason) == (True, "end_token")

    model.save_gguf(path, tokenizer=tokenizer)
    model, tokenizer = px.Model.load_pretrained(path), px.Tokenizer(path)
    assert [tokenizer.encode_chat(chat) for chat in chats] == prompts
    assert "".join(model.stream(prompts[0], 32, tokenizer)) == replies[0].text
