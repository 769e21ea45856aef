"""An epoch of Adam on Fashion-MNIST, shuffling included."""

from dataclasses import replace
from functools import partial
from typing import Any

from bench import dense_net, fashion_mnist, torch_device
from bench.abi import pulsatrix
from bench.arrays import Floats, empty
from bench.workload import Case, Contender, Settings, Trial, Workload, repeating

BATCH = 128
RATE = 1e-3
# Each contender shuffles in its own way, so the logits are compared after some batches in order.
COMPARED_ROWS = 10 * BATCH


def training_rows(settings: Settings) -> int:
    return COMPARED_ROWS if settings.quick else fashion_mnist.TRAINING_ROWS


def load(settings: Settings) -> tuple[fashion_mnist.Split, fashion_mnist.Split]:
    train = fashion_mnist.load(settings.data, "train", training_rows(settings))
    return train, fashion_mnist.load(settings.data, "t10k")


def ours(settings: Settings, _: Case) -> Trial:
    px = pulsatrix(settings)
    lib = px.lib
    train, test = load(settings)
    images, labels = px.place(train.images), px.place(train.labels)
    test_images, test_labels = px.place(test.images), px.place(test.labels)
    model = dense_net.our_model(px)
    adam = px.options("px_optimizer_options", lib.PX_OPTIMIZER_ADAM, learning_rate=RATE)
    optimizer = px.create("px_optimizer *", lib.px_optimizer_create, px.device, adam)
    loss = lib.PX_LOSS_CROSS_ENTROPY
    options = px.options("px_fit_options", batch_size=BATCH)

    def epoch() -> None:
        px.check(lib.px_model_fit(model, optimizer, loss, images, 1, labels, options, px.null))

    def result() -> Floats:
        for start in range(0, COMPARED_ROWS, BATCH):
            x, y = (px.place(rows[start : start + BATCH]) for rows in (train.images, train.labels))
            px.check(lib.px_model_train_step(model, optimizer, loss, x, 1, y, px.null))
        logits = px.place(empty(BATCH, fashion_mnist.CLASSES))
        px.check(lib.px_model_predict(model, px.place(test.images[:BATCH]), 1, logits, 1))
        return px.read(logits)

    def outcome() -> dict[str, float]:
        score = px.results("px_evaluation")
        px.check(lib.px_model_evaluate(model, loss, test_images, 1, test_labels, score))
        return {"test accuracy": score.accuracy}

    return Trial(repeating(epoch), result, outcome, px.wait)


def pytorch(settings: Settings, _: Case, *, compiled: bool = False) -> Trial:
    import torch

    train, test = load(settings)
    images, labels, test_images, test_labels = map(
        partial(torch_device.place, settings),
        (train.images, train.labels, test.images, test.labels),
    )
    torch.manual_seed(0)
    model = dense_net.pytorch_model().to(images.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=RATE, fused=True)

    def batch_loss(rows: Any) -> Any:
        logits = model(images.index_select(0, rows))
        return torch.nn.functional.cross_entropy(logits, labels.index_select(0, rows))

    loss = torch.compile(batch_loss, fullgraph=True, dynamic=False) if compiled else batch_loss

    def train_on(order: Any) -> None:
        for rows in order.split(BATCH):
            optimizer.zero_grad()
            loss(rows).backward()
            optimizer.step()

    def epoch() -> None:
        train_on(torch.randperm(len(labels), device=labels.device))

    def result() -> Any:
        train_on(torch.arange(COMPARED_ROWS, device=labels.device))
        return model(test_images[:BATCH])

    def outcome() -> dict[str, float]:
        with torch.no_grad():
            correct = model(test_images).argmax(1) == test_labels
        return {"test accuracy": correct.float().mean().item()}

    return torch_device.trial(settings, epoch, result, outcome)


WORKLOAD = Workload(
    name="mlp",
    description=f"Fashion-MNIST, 784-128-10, cross entropy, Adam, batch {BATCH}",
    cases=(Case("an epoch", flops=dense_net.FLOPS_PER_PASS),),
    ours=ours,
    peers=(
        Contender("PyTorch", pytorch, ("torch",)),
        Contender("torch.compile", partial(pytorch, compiled=True), ("torch",), eager=False),
    ),
    must=2.2,
    goal=3.5,
    tolerance=1e-3,
    outcome_tolerance=0.03,
    repeats=1,
    needs_data=True,
)


def on_gpu(settings: Settings) -> Workload:
    rows = training_rows(settings)
    flops = dense_net.FLOPS_PER_PASS * rows / fashion_mnist.TRAINING_ROWS
    return replace(
        WORKLOAD,
        description=f"{WORKLOAD.description}; {rows} rows, for which a smaller set is repeated",
        cases=(Case("an epoch", flops),),
        must=3,
        goal=10,
    )
