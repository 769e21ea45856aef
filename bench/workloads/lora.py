"""The step of `llm_train` with a low-rank adapter, and all other weights frozen."""

import json
from pathlib import Path

import numpy as np

from bench import files, llm, torch_ways, training
from bench.abi import pulsatrix
from bench.arrays import Floats, normal
from bench.torch_ways import FOR_TRANSFORMERS, Way
from bench.workload import Case, Settings, Trial, Workload
from bench.workloads.llm_train import LENGTH, ROWS, batch, load_peer, peer_trial

RANK, ALPHA, TARGETS = 8, 16, ("q_proj", "v_proj")
ADAPTER_WEIGHTS = llm.BLOCKS * RANK * sum(sum(llm.MATRICES[f"self_attn.{own}"]) for own in TARGETS)
# Backward, a frozen layer costs what it does forward. Attention and the adapters cost twice that.
FROZEN_FLOPS = 2 * llm.forward_flops(LENGTH, predicted=LENGTH) + llm.attention_flops(LENGTH)
STEP = Case("a step", flops=ROWS * (FROZEN_FLOPS + 6 * LENGTH * ADAPTER_WEIGHTS))


def folder() -> Path:
    """The adapter from which both sides start."""

    def write(path: Path) -> None:
        from safetensors.numpy import save_file

        weights: dict[str, Floats] = {}
        for block in range(llm.BLOCKS):
            for target in TARGETS:
                layer = f"base_model.model.model.layers.{block}.self_attn.{target}"
                outputs, inputs = llm.MATRICES[f"self_attn.{target}"]
                start = normal(RANK, inputs, seed=len(weights), deviation=inputs**-0.5)
                weights[f"{layer}.lora_A.weight"] = start
                weights[f"{layer}.lora_B.weight"] = np.zeros((outputs, RANK), np.float32)
        config = {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA, "target_modules": TARGETS}
        path.mkdir()
        (path / "adapter_config.json").write_text(json.dumps(config))
        save_file(weights, path / "adapter_model.safetensors", {"format": "pt"})

    llm.folder()
    return files.generated("lora", write)


def ours(settings: Settings, case: Case) -> Trial:
    px = pulsatrix(settings)
    model = llm.our_model(px)
    px.check(px.lib.px_model_load_adapter(model, bytes(folder())))
    return training.our_trial(px, model, *batch())


def peft(settings: Settings, case: Case, way: Way) -> Trial:
    import peft

    adapted = peft.PeftModel.from_pretrained(load_peer(), folder(), is_trainable=True)
    return peer_trial(settings, case, way, adapted.get_base_model())


WORKLOAD = Workload(
    name="lora",
    description=f"The step of `llm-train` with rank {RANK} on queries and values; f32",
    cases=(STEP,),
    ours=ours,
    peers=torch_ways.contenders("peft", peft, FOR_TRANSFORMERS, ("transformers", "peft")),
    must=1.5,
    goal=2,
    repeats=1,
    write_files=folder,
)
