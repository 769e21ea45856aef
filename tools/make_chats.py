"""Writes tests/data/chats.json: what transformers makes of tests/python/conversations.py."""

import json
import runpy
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

TESTS = Path(__file__).parents[1] / "tests"
SAMPLES = runpy.run_path(str(TESTS / "python" / "conversations.py"))
NEW_TOKENS, TOP = 8, 16


def encodings(style: str) -> dict[str, list[int]]:
    with tempfile.TemporaryDirectory() as folder:
        tokenizer: Any = AutoTokenizer.from_pretrained(SAMPLES["write_folder"](Path(folder), style))
    return {
        name: tokenizer.apply_chat_template(
            messages, return_dict=False, **{"add_generation_prompt": True} | options
        )
        for name, (messages, options) in SAMPLES["CASES"].items()
    }


def reply(options: dict[str, float]) -> dict[str, Any]:
    """A reply, the log-probability of each token, and the most likely tokens at its end."""
    model: Any = AutoModelForCausalLM.from_pretrained(TESTS / "data" / "llama")
    torch.manual_seed(0)
    sampling = {"do_sample": True, "top_k": 0} if "temperature" in options else {}
    made = model.generate(
        torch.tensor([SAMPLES["PROMPT"]]),
        max_new_tokens=NEW_TOKENS,
        output_scores=True,
        return_dict_in_generate=True,
        **sampling | options,
    )
    tokens, scores = made.sequences[0, -NEW_TOKENS:], torch.cat(made.scores).log_softmax(-1)
    best = scores[-1].topk(min(TOP, int(scores[-1].isfinite().sum())))
    return {
        "tokens": tokens.tolist(),
        "log_probabilities": scores.gather(1, tokens[:, None])[:, 0].tolist(),
        "top": list(zip(best.indices.tolist(), best.values.tolist(), strict=True)),
    }


if __name__ == "__main__":
    results = {style: encodings(style) for style in SAMPLES["STYLES"]}
    replies = {name: reply(options) for name, options in SAMPLES["SAMPLINGS"].items()}
    (TESTS / "data" / "chats.json").write_text(json.dumps(results | {"replies": replies}) + "\n")
