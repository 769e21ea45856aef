"""A language model makes several sequences at once."""

from functools import partial
from typing import Any

import numpy as np

from bench import llama_peer, llm
from bench.abi import pulsatrix
from bench.arrays import Floats, empty
from bench.workload import Case, Settings, Trial, Workload, repeating
from bench.workloads.llm_generate import Q8, following, write_files

SEQUENCES, NEW_TOKENS = 8, 64
# The logits that follow so many given tokens are compared, since rounding may change a choice.
COMPARED_TOKENS = 16


def ours(settings: Settings, _: Case) -> Trial:
    px = pulsatrix(settings)
    lib, model = px.lib, px.load_pretrained(llama_peer.gguf_file(Q8.gguf_kind))
    tokens, last = llm.tokens(SEQUENCES, COMPARED_TOKENS), empty(SEQUENCES, llm.VOCABULARY)
    prompts = tokens[:, 0].tolist(), SEQUENCES, [1] * SEQUENCES, SEQUENCES
    made = px.ffi.new("int32_t[]", SEQUENCES * NEW_TOKENS)

    def generate(count: int, **more: Any) -> None:
        options = px.options("px_generate_options", flags=lib.PX_GENERATE_IGNORE_END, **more)
        px.check(
            lib.px_model_generate_batch(model, px.null, *prompts, count, options, made, px.null)
        )

    def result() -> Floats:
        generate(COMPARED_TOKENS, on_logits=following(px, tokens, last))
        return last

    return Trial(repeating(partial(generate, NEW_TOKENS), units=NEW_TOKENS), result)


def llama_cpp(settings: Settings, _: Case, *, flash_attention: bool) -> Trial:
    path, tokens = llama_peer.gguf_file(Q8.gguf_kind), llm.tokens(SEQUENCES, COMPARED_TOKENS)
    model = llama_peer.Llama(
        path, settings.threads, NEW_TOKENS, flash_attention=flash_attention, sequences=SEQUENCES
    )

    def generate() -> None:
        model.forget()
        latest = tokens[:, 0]
        for position in range(NEW_TOKENS):
            latest = model.step(latest.tolist(), position).argmax(1)

    def result() -> Floats:
        model.forget()
        return [np.array(model.step(own, at)) for at, own in enumerate(tokens.T.tolist())][-1]

    return Trial(repeating(generate, units=NEW_TOKENS), result)


WORKLOAD = Workload(
    name="llm-batch",
    description=(
        f"SmolLM2-135M makes {NEW_TOKENS} greedy tokens of each of {SEQUENCES} sequences; "
        f"the time of one step for all; {Q8.gguf_kind}"
    ),
    cases=(
        Case(
            "a step",
            SEQUENCES * llm.forward_flops(1, predicted=1),
            Q8.bytes_each[0] * (llm.BLOCK_WEIGHTS + llm.HEAD_WEIGHTS),
            arithmetic=Q8.arithmetic,
        ),
    ),
    ours=ours,
    peers=llama_peer.contenders(llama_cpp),
    must=1.1,
    goal=1.5,
    tolerance=Q8.tolerance,
    repeats=1,
    slow_peer_reason=llama_peer.RESCALES_OFTEN,
    write_files=partial(write_files, Q8.gguf_kind),
    headline=f"SmolLM2-135M, {SEQUENCES} sequences at once; {Q8.gguf_kind}",
)
