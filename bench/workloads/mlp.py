"""An epoch of Adam on Fashion-MNIST, shuffling included."""

from functools import partial
from typing import Any

from bench import dense_net, fashion_mnist
from bench.abi import pulsatrix
from bench.arrays import Floats, empty
from bench.workload import Case, Contender, Settings, Trial, Workload, repeating

BATCH = 128
RATE = 1e-3
# Each contender shuffles in its own way, so the logits are compared after some batches in order.
COMPARED_ROWS = 10 * BATCH


def ours(settings: Settings, _: Case) -> Trial:
    px = pulsatrix(settings)
    lib = px.lib
    train, test = (fashion_mnist.load(settings.data, split) for split in ("train", "t10k"))
    images, labels = px.wrap(train.images), px.wrap(train.labels)
    test_images, test_labels = px.wrap(test.images), px.wrap(test.labels)
    model = dense_net.our_model(px)
    adam = px.options("px_optimizer_options", lib.PX_OPTIMIZER_ADAM, learning_rate=RATE)
    optimizer = px.create("px_optimizer *", lib.px_optimizer_create, px.device, adam)
    loss = lib.PX_LOSS_CROSS_ENTROPY
    options = px.options("px_fit_options", batch_size=BATCH)

    def epoch() -> None:
        px.check(lib.px_model_fit(model, optimizer, loss, images, 1, labels, options, px.null))

    def result() -> Floats:
        for start in range(0, COMPARED_ROWS, BATCH):
            x, y = (px.wrap(rows[start : start + BATCH]) for rows in (train.images, train.labels))
            px.check(lib.px_model_train_step(model, optimizer, loss, x, 1, y, px.null))
        logits = empty(BATCH, fashion_mnist.CLASSES)
        px.check(lib.px_model_predict(model, px.wrap(test.images[:BATCH]), 1, px.wrap(logits), 1))
        return logits

    def outcome() -> dict[str, float]:
        score = px.results("px_evaluation")
        px.check(lib.px_model_evaluate(model, loss, test_images, 1, test_labels, score))
        return {"test accuracy": score.accuracy}

    return Trial(repeating(epoch), result, outcome)


def pytorch(settings: Settings, _: Case, *, compiled: bool = False) -> Trial:
    import torch

    train, test = (fashion_mnist.load(settings.data, split) for split in ("train", "t10k"))
    images, labels, test_images, test_labels = map(
        torch.from_numpy, (train.images, train.labels, test.images, test.labels)
    )
    torch.manual_seed(0)
    model = dense_net.pytorch_model()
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

    def result() -> Floats:
        train_on(torch.arange(COMPARED_ROWS))
        logits: Floats = model(test_images[:BATCH]).detach().numpy()
        return logits

    def outcome() -> dict[str, float]:
        with torch.no_grad():
            correct = model(test_images).argmax(1) == test_labels
        return {"test accuracy": correct.float().mean().item()}

    return Trial(repeating(lambda: train_on(torch.randperm(len(labels)))), result, outcome)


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
