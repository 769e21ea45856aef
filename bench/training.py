"""A step of AdamW under cross entropy, for any model."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench import torch_device
from bench.abi import Pulsatrix
from bench.arrays import Floats
from bench.workload import Case, Settings, Trial, repeating

RATE, WEIGHT_DECAY = 1e-4, 0.01
# The losses of so many steps are compared, and so the updates between them.
COMPARED_STEPS = 3


def precision(px: Pulsatrix, case: Case) -> int:
    """In bf16 both sides keep f32 weights, and multiply a copy of them."""
    return int(px.lib.PX_PRECISION_BF16 if case.arithmetic == "bf16" else px.lib.PX_PRECISION_FULL)


def autocast(settings: Settings, case: Case) -> Any:
    import torch

    kind = torch_device.name(settings).split(":")[0]
    return torch.autocast(kind, torch.bfloat16, enabled=case.arithmetic == "bf16")


def our_trial(
    px: Pulsatrix,
    model: Any,
    inputs: NDArray[Any] | tuple[NDArray[Any], ...],
    targets: NDArray[Any],
) -> Trial:
    lib, fields = px.lib, {"learning_rate": RATE, "weight_decay": WEIGHT_DECAY}
    adamw = px.options("px_optimizer_options", lib.PX_OPTIMIZER_ADAMW, **fields)
    optimizer = px.create("px_optimizer *", lib.px_optimizer_create, px.device, adamw)
    placed = [px.place(own) for own in (inputs if isinstance(inputs, tuple) else [inputs])]
    batch = (
        px.ffi.new("px_tensor[]", [own[0] for own in placed]),
        len(placed),
        px.place(targets),
        1,
    )

    def step(loss: Any, _kept_alive: object = placed) -> int:
        return int(
            lib.px_model_train_step(model, optimizer, lib.PX_LOSS_CROSS_ENTROPY, *batch, loss)
        )

    def result() -> Floats:
        return np.array([px.create("double", step) for _ in range(COMPARED_STEPS)], np.float32)

    return Trial(repeating(lambda: px.check(step(px.null))), result, wait=px.wait)


def pytorch_trial(
    settings: Settings, case: Case, parameters: Iterable[Any], batch_loss: Callable[[], Any]
) -> Trial:
    import torch

    optimizer = torch.optim.AdamW(parameters, RATE, weight_decay=WEIGHT_DECAY, fused=True)

    def step() -> Any:
        optimizer.zero_grad()
        with autocast(settings, case):
            loss = batch_loss()
        loss.backward()
        optimizer.step()
        return loss.detach()

    def result() -> Any:
        return torch.stack([step() for _ in range(COMPARED_STEPS)])

    return torch_device.trial(settings, step, result)


def next_token_loss(logits: Any, targets: Any) -> Any:
    import torch

    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
