"""Networks built by hand from the general layers, against the same in PyTorch."""

import itertools
import subprocess
import sys

import numpy as np
import pytest
import timm
import torch
from downloads import download
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional
from zennit.attribution import Gradient
from zennit.composites import EpsilonGammaBox, EpsilonPlus

import pulsatrix
from bench.workload import ROOT


class UNet(nn.Module):
    """One level goes up by a transposed convolution, and the other by interpolation."""

    def __init__(self):
        super().__init__()
        sizes = {"down1": (3, 6), "down2": (6, 12), "bottom": (12, 12), "up2": (20, 6)}
        for name, (inputs, outputs) in (sizes | {"up1": (12, 6)}).items():
            self.add_module(name, nn.Conv2d(inputs, outputs, 3, padding=1))
        self.norm, self.grow = nn.BatchNorm2d(12), nn.ConvTranspose2d(12, 8, 2, 2)
        self.head = nn.Conv2d(6, 4, 1)

    def forward(self, x):
        first = self.down1(x).relu()
        second = self.norm(self.down2(functional.max_pool2d(first, 2))).relu()
        x = self.grow(self.bottom(functional.max_pool2d(second, 2)).relu())
        x = functional.leaky_relu(self.up2(torch.cat([second, x], 1)), 0.1)
        x = functional.interpolate(x, first.shape[2:], mode="bilinear")
        return self.head(self.up1(torch.cat([first, x], 1)).relu())


def build_unet(model):
    def conv(name, x, outputs, activation="relu"):
        return model.conv2d(x, outputs, name=name, kernel=3, padding=1, activation=activation)

    first = conv("down1", model.images(3, 16, 16), 6)
    x = conv("down2", model.pool2d(first, "max", kernel=2, stride=2), 12, "identity")
    second = model.activation(model.batch_norm(x, name="norm"), "relu")
    x = conv("bottom", model.pool2d(second, "max", kernel=2, stride=2), 12)
    x = model.conv_transpose2d(x, 8, name="grow", kernel=2, stride=2)
    x = model.leaky_relu(conv("up2", model.concat([second, x], 1), 6, "identity"), 0.1)
    x = model.resize(x, "bilinear", like=first)
    model.conv2d(conv("up1", model.concat([first, x], 1), 6), 4, name="head", kernel=1)


def build_vit(model, width=24, heads=3, depth=2, patches=16):
    """timm's VisionTransformer. Its attention is spelled out, to try the general layers."""
    x = model.conv2d(model.input([3, 16, 16]), width, name="patch_embed.proj", kernel=4, stride=4)
    x = model.transpose(model.reshape(x, [0, 0, -1]), [0, 2, 1])
    token = model.custom_parameter([1, 1, width], 0, 0.02, name="cls_token")
    x = model.concat([model.expand(token, ["batch", 1, width]), x], 1)
    x = x + model.custom_parameter([1, patches + 1, width], 0, 0.02, name="pos_embed")
    for block in (f"blocks.{number}" for number in range(depth)):
        y = model.layer_norm(x, name=f"{block}.norm1", eps=1e-6)
        y = model.reshape(model.dense(y, 3 * width, name=f"{block}.attn.qkv"), [0, 0, 3, heads, -1])
        y = model.transpose(y, [2, 0, 3, 1, 4])
        scores = y[0] @ model.transpose(y[1], [0, 1, 3, 2]) / (width // heads) ** 0.5
        y = model.reshape(model.transpose(model.softmax(scores) @ y[2], [0, 2, 1, 3]), [0, 0, -1])
        x = x + model.dense(y, width, name=f"{block}.attn.proj")
        y = model.layer_norm(x, name=f"{block}.norm2", eps=1e-6)
        y = model.dense(y, 4 * width, name=f"{block}.mlp.fc1", activation="gelu")
        x = x + model.dense(y, width, name=f"{block}.mlp.fc2")
    model.dense(model.layer_norm(x, name="norm", eps=1e-6)[:, 0], 4, name="head")


def vit():
    sizes = {"img_size": 16, "patch_size": 4, "embed_dim": 24, "depth": 2, "num_heads": 3}
    return timm.models.VisionTransformer(num_classes=4, **sizes)


def twin_of(network, build, folder, dtype="f64"):
    weights = {name: own for name, own in network.state_dict().items() if own.is_floating_point()}
    save_file(weights, folder / "weights")
    model = pulsatrix.Model(dtype=dtype)
    build(model)
    model.load_weights(folder / "weights")
    return model


@pytest.mark.parametrize(("dtype", "tolerance"), [("f64", 1e-10), ("f32", 2e-5)])
@pytest.mark.parametrize(
    ("make", "build", "size"),
    [(UNet, build_unet, (16, 16)), (UNet, build_unet, (25, 12)), (vit, build_vit, (16, 16))],
)
def test_outputs_gradients_and_training(tmp_path, make, build, size, dtype, tolerance):
    network, x = make().double(), torch.randn(5, 3, *size, dtype=torch.float64)
    model = twin_of(network, build, tmp_path, dtype)

    def expect_close(found, expected):
        expected = expected.detach().numpy()
        np.testing.assert_allclose(found, expected, 0, tolerance * max(np.abs(expected).max(), 0.1))

    logits = network.eval()(x)
    expect_close(model.predict(x), logits)
    labels = torch.randint(4, logits[:, 0].shape)
    theirs = torch.optim.SGD(network.train().parameters(), 0.05, momentum=0.9)
    ours = pulsatrix.Optimizer("sgd", learning_rate=0.05, momentum=0.9)
    for _ in range(3):
        theirs.zero_grad()
        (loss := functional.cross_entropy(network(x), labels)).backward()
        expect_close(model.loss_and_gradient("cross_entropy", x, labels), loss)
        for name, parameter in network.named_parameters():
            expect_close(model.gradient(name).numpy(), parameter.grad)
        theirs.step()
        model.update(ours)
    expect_close(model.predict(x), network.eval()(x))


RESIZES = [{"size": (4, 23)}, {"size": (1, 7)}, {"scale": 2}, {"scale": 0.6}, {"scale": 2.7}]
MODES = [("nearest", None), *itertools.product(["bilinear", "bicubic"], [False, True])]


@pytest.mark.parametrize(("mode", "aligned"), MODES)
@pytest.mark.parametrize("options", RESIZES)
def test_resize(options, mode, aligned):
    x, model = torch.randn(2, 3, 11, 7, dtype=torch.float64), pulsatrix.Model(dtype="f64")
    model.resize(model.images(3, 8, 8), mode, align_corners=bool(aligned), **options)
    size, scale = options.get("size"), options.get("scale")
    y = functional.interpolate(x.requires_grad_(), size, scale, mode, aligned)
    np.testing.assert_allclose(model.forward(x.detach()), y.detach(), 0, 1e-12)
    dy, dx = torch.randn_like(y), np.empty(x.shape)
    model.backward(dy, dx)
    np.testing.assert_allclose(dx, torch.autograd.grad(y, x, dy)[0], 0, 1e-12)


@pytest.mark.parametrize(
    ("composite", "options"),
    [
        (EpsilonPlus(), {"method": "epsilon_plus"}),
        (EpsilonGammaBox(-5, 6), {"method": "epsilon_gamma_box", "low": -5, "high": 6}),
    ],
)
@pytest.mark.parametrize("kind", ["conv1d", "conv_transpose2d"])
def test_the_rules_of_the_other_convolutions_equal_zennit(tmp_path, kind, composite, options):
    layer, sample = (nn.Conv1d, [2, 19]) if kind == "conv1d" else (nn.ConvTranspose2d, [2, 4, 3])
    stages = [layer(2, 6, 3, 2, 1), nn.ReLU(), layer(6, 4, 2, groups=2), nn.ReLU()]
    network, x = nn.Sequential(*stages).double(), torch.randn(3, *sample, dtype=torch.float64)

    def build(model):
        add = getattr(model, kind)
        y = add(model.input(sample), 6, name="0", kernel=3, stride=2, padding=1, activation="relu")
        add(y, 4, name="2", kernel=2, groups=2, activation="relu")

    model, weights = twin_of(network, build, tmp_path), torch.rand_like(network(x))
    with Gradient(network, composite) as attributor:
        _, expected = attributor(x, lambda y: y * weights)
    found = model.explain(x.detach(), output_seed=weights, **options).relevance
    assert np.linalg.norm(found - expected.detach().numpy()) < 1e-4 * expected.norm().item()


TRAIN_ONE_NORM = """
import re, sys
import numpy as np
import pulsatrix as px

def peak():
    return 1024 * int(re.search(r"VmHWM:(.*)kB", open("/proc/self/status").read())[1])

before, tokens = peak(), np.arange(9)[None]
model = px.Model.load_pretrained(sys.argv[1])
model.freeze()
model.freeze("model.layers.0.input_layernorm", frozen=False)
optimizer = px.Optimizer("adamw", learning_rate=1e-4)
batch = tokens[:, :-1], tokens[:, 1:]
losses = [model.train_step(optimizer, "cross_entropy", *batch) for _ in range(3)]
assert losses[2] < losses[0]
print((peak() - before) / (4 * model.summarize().weight_count))
"""


def test_training_one_norm_of_smollm2_takes_little_more_than_its_weights():
    """By the resident memory of a process of its own. `pytest -s` shows the ratio."""
    folder = download("HuggingFaceTB/SmolLM2-135M-Instruct", ["*.json", "model.safetensors"])
    command = [sys.executable, "-c", TRAIN_ONE_NORM, folder]
    ratio = float(subprocess.check_output(command, cwd=ROOT / "bindings" / "python"))
    print(f"the peak is {ratio:.3f} times the weights")
    assert 1 < ratio < 1.15
