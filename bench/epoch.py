"""An epoch of Adam on Fashion-MNIST, shuffling included, for any network."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from bench import fashion_mnist, torch_device
from bench.abi import Pulsatrix, pulsatrix
from bench.arrays import Floats, empty
from bench.torch_ways import Way
from bench.workload import Case, Settings, Trial, repeating

BATCH = 128
RATE = 1e-3
# Each contender shuffles in its own way, so the logits are compared after some batches in order.
COMPARED_ROWS = 10 * BATCH


@dataclass(frozen=True)
class Network:
    """Both list their parameters in one order, which is that of `first_weights`."""

    sample_shape: tuple[int, ...]
    # Adds the layers to a model, given its input.
    our_layers: Callable[[Pulsatrix, Any, int], None]
    pytorch_layers: Callable[[], Any]
    first_weights: Callable[[], Floats]

    def our_model(self, px: Pulsatrix) -> Any:
        lib, shape = px.lib, self.sample_shape
        model = px.create("px_model *", lib.px_model_create, px.device, px.null)
        self.our_layers(
            px, model, px.create("px_node", lib.px_model_input, model, len(shape), shape)
        )
        weights = px.ffi.new("px_tensor *")
        px.check(lib.px_model_parameters(model, px.null, weights, px.null))
        px.write(weights, self.first_weights())
        return model

    def pytorch_model(self) -> Any:
        import torch

        model = self.pytorch_layers()
        parameters = list(model.parameters())
        parts = torch.from_numpy(self.first_weights()).split([each.numel() for each in parameters])
        with torch.no_grad():
            for parameter, part in zip(parameters, parts, strict=True):
                parameter.copy_(part.view_as(parameter))
        return model


def training_rows(settings: Settings) -> int:
    return COMPARED_ROWS if settings.quick else fashion_mnist.TRAINING_ROWS


def load(network: Network, settings: Settings) -> list[fashion_mnist.Split]:
    train = fashion_mnist.load(settings.data, "train", training_rows(settings))
    splits = train, fashion_mnist.load(settings.data, "t10k")
    return [replace(each, images=each.images.reshape(-1, *network.sample_shape)) for each in splits]


def ours(network: Network, settings: Settings, _: Case) -> Trial:
    px = pulsatrix(settings)
    lib = px.lib
    train, test = load(network, settings)
    images, labels = px.place(train.images), px.place(train.labels)
    test_images, test_labels = px.place(test.images), px.place(test.labels)
    model = network.our_model(px)
    adam = px.options("px_optimizer_options", lib.PX_OPTIMIZER_ADAM, learning_rate=RATE)
    optimizer = px.create("px_optimizer *", lib.px_optimizer_create, px.device, adam)
    loss = lib.PX_LOSS_CROSS_ENTROPY
    options = px.options("px_fit_options", batch_size=BATCH)

    def epoch() -> None:
        px.check(lib.px_model_fit(model, optimizer, loss, images, 1, labels, 1, options, px.null))

    def result() -> Floats:
        for start in range(0, COMPARED_ROWS, BATCH):
            x, y = (px.place(rows[start : start + BATCH]) for rows in (train.images, train.labels))
            px.check(lib.px_model_train_step(model, optimizer, loss, x, 1, y, 1, px.null))
        logits = px.place(empty(BATCH, fashion_mnist.CLASSES))
        px.check(lib.px_model_predict(model, px.place(test.images[:BATCH]), 1, logits, 1))
        return px.read(logits)

    def outcome() -> dict[str, float]:
        score = px.results("px_evaluation")
        px.check(lib.px_model_evaluate(model, loss, test_images, 1, test_labels, 1, score))
        return {"test accuracy": score.accuracy}

    return Trial(repeating(epoch), result, outcome, px.wait)


def pytorch(
    network: Network,
    settings: Settings,
    _: Case,
    way: Way,
) -> Trial:
    import torch

    train, test = load(network, settings)
    images, labels, test_images, test_labels = map(
        partial(torch_device.place, settings),
        (train.images, train.labels, test.images, test.labels),
    )
    torch.manual_seed(0)
    model = network.pytorch_model().to(images.device)
    if way.channels_last:
        model = model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters(), lr=RATE, fused=True)

    def batch_loss(rows: Any) -> Any:
        logits = model(images.index_select(0, rows))
        return torch.nn.functional.cross_entropy(logits, labels.index_select(0, rows))

    loss = torch.compile(batch_loss, fullgraph=True, dynamic=False) if way.compiled else batch_loss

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
            # In the pieces that we take, so that scoring does not set the peak memory.
            classes = torch.cat([model(rows).argmax(1) for rows in test_images.split(1024)])
        correct = classes == test_labels
        return {"test accuracy": correct.float().mean().item()}

    return torch_device.trial(settings, epoch, result, outcome)
