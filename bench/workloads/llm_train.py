"""A step of AdamW on the language model of `llm`."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench import llm, torch_ways, training
from bench.abi import pulsatrix
from bench.torch_ways import COMPILED, EAGER, Way
from bench.workload import BF16_TOLERANCE, Case, Contender, Settings, Trial, Workload

ROWS, LENGTH = 4, 128
STEP = Case("a step", flops=3 * ROWS * llm.forward_flops(LENGTH, predicted=LENGTH))


def batch() -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    tokens = llm.tokens(ROWS, LENGTH + 1)
    return tokens[:, :-1].copy(), tokens[:, 1:].copy()


def ours(settings: Settings, case: Case) -> Trial:
    px = pulsatrix(settings)
    model = llm.our_model(px, precision=training.precision(px, case))
    return training.our_trial(px, model, *batch())


def load_peer() -> Any:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(llm.folder(), dtype=torch.float32)


def transformers(settings: Settings, case: Case, way: Way) -> Trial:
    return peer_trial(settings, case, way, load_peer())


def peer_trial(settings: Settings, case: Case, way: Way, model: Any) -> Trial:
    import torch

    inputs, targets = map(torch.from_numpy, batch())

    def head_loss(hidden: Any) -> Any:
        return training.next_token_loss(model.lm_head(hidden), targets)

    loss = torch.compile(head_loss, fullgraph=True) if way.compiled else head_loss
    if way.compiled:
        # The blocks are alike and share one compilation, which saves minutes.
        for block in model.model.layers:
            block.compile(fullgraph=True)

    def batch_loss() -> Any:
        return loss(model.model(inputs, use_cache=False).last_hidden_state)

    trained = [own for own in model.train().parameters() if own.requires_grad]
    return training.pytorch_trial(settings, case, trained, batch_loss)


def peers(*ways: Way) -> tuple[Contender, ...]:
    return torch_ways.contenders("transformers", transformers, ways, ("transformers",))


WORK = f"A step of AdamW on SmolLM2-135M, batch {ROWS}, length {LENGTH}"

WORKLOAD = Workload(
    name="llm-train",
    description=f"{WORK}; f32",
    cases=(STEP,),
    ours=ours,
    peers=peers(*torch_ways.FOR_TRANSFORMERS),
    must=1.5,
    goal=2,
    repeats=1,
    write_files=llm.folder,
    headline="SmolLM2-135M, training; f32",
)
BF16_WORKLOAD = replace(
    WORKLOAD,
    name="llm-train-bf16",
    description=f"{WORK}; bf16 with f32 weights",
    cases=(replace(STEP, arithmetic="bf16"),),
    peers=peers(EAGER, COMPILED),
    tolerance=BF16_TOLERANCE,
    needs_bf16_instructions=True,
    headline="SmolLM2-135M, training; bf16",
)
