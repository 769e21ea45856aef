"""Greedy tokens from GPT-2 in bf16 on a GPU, with the prompt's time included.

The Llama's row for GPUs uses the same trials.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench import gpt2, torch_device, torch_ways
from bench.abi import pulsatrix
from bench.arrays import Floats, empty
from bench.workload import Case, Settings, Trial, Workload, repeating

PROMPT_TOKENS, NEW_TOKENS, QUICK_TOKENS = 16, 64, 2


def new_tokens(settings: Settings) -> int:
    return QUICK_TOKENS if settings.quick else NEW_TOKENS


def prompt_tokens(vocabulary: int) -> NDArray[np.int64]:
    return np.random.default_rng(0).integers(vocabulary, size=(1, PROMPT_TOKENS))


def our_trial(settings: Settings, model: Any, vocabulary: int) -> Trial:
    px, prompt = pulsatrix(settings), prompt_tokens(vocabulary)
    lib = px.lib
    ids, made = px.ffi.new("int32_t[]", prompt[0].tolist()), px.ffi.new("int32_t[]", NEW_TOKENS)

    def generate() -> None:
        arguments = (ids, PROMPT_TOKENS, new_tokens(settings), px.null, made, px.null)
        px.check(lib.px_model_generate(model, *arguments))

    def result() -> Floats:
        logits = px.place(empty(1, PROMPT_TOKENS, vocabulary))
        px.check(lib.px_model_predict(model, px.place(prompt), 1, logits, 1))
        return px.read(logits)

    return Trial(repeating(generate, units=new_tokens(settings)), result)


def transformers_trial(settings: Settings, model: Any) -> Trial:
    import torch

    prompt = torch_device.place(settings, prompt_tokens(model.config.vocab_size))
    options = {"max_new_tokens": new_tokens(settings), "attention_mask": torch.ones_like(prompt)}

    def generate() -> Any:
        with torch.inference_mode():
            return model.generate(prompt, do_sample=False, **options)

    def logits() -> Any:
        with torch.inference_mode():
            return model(prompt).logits

    trial = torch_device.trial(settings, generate, logits)
    return replace(trial, run=repeating(generate, units=new_tokens(settings)))


def ours(settings: Settings, _: Case) -> Trial:
    px, sizes = pulsatrix(settings), gpt2.sizes(settings)
    model = gpt2.our_model(px, sizes, dtype=px.lib.PX_DTYPE_BF16)
    return our_trial(settings, model, sizes.vocab_size)


def transformers(settings: Settings, _: Case) -> Trial:
    import torch

    sizes = gpt2.sizes(settings)
    model = gpt2.transformers_model(sizes, torch_device.name(settings), torch.bfloat16)
    return transformers_trial(settings, model.eval())


def on_gpu(_: Settings) -> Workload:
    return Workload(
        name="gpt2-decode",
        description=f"GPT-2 124M in bf16, {NEW_TOKENS} greedy tokens after {PROMPT_TOKENS}",
        cases=(Case("a token", traffic_bytes=2 * gpt2.Sizes().multiplied_weights),),
        ours=ours,
        peers=(torch_ways.contender("transformers", transformers, ("transformers",)),),
        must=1,
        goal=1,
        # Rounding may change a token, so the prompt's logits are compared.
        tolerance=0.05,
        repeats=1,
    )
