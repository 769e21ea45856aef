"""Writes those checkpoints of the present format that tests/data lacks, with their results.

A file that is there stands for those that users have, and is never written again.
"""

import json
import os
import runpy
import tempfile
from pathlib import Path

import numpy as np
from old_checkpoints import inputs_of, results, targets_of
from samples import cpu
from valid_calls import DATA

import pulsatrix as px

FOLDER = DATA / "format-2"


def arranging(device):
    model = px.Model(device=device, seed=1)
    x = model.dense(model.typed_input(["batch", "length", 4], name="x"), 4, name="first")
    start = model.expand(model.custom_parameter([1, 4], 0, 1, name="start"), ["batch", 1, 4])
    x = model.reshape(model.concat([start, x[:, ::-1]], 1), [0, -1, 2, 2])
    x = model.transpose(x, [0, 3, 2, 1])
    for mode in ["constant", "reflect", "replicate", "circular"]:
        x = model.pad(x, [1, 0], mode=mode, value=0.25)
    model.name_node(x[:, 0, None, [1, 0, 1]], "picked")
    return model, px.Optimizer("adam", device=device, learning_rate=0.05)


def arithmetic(device):
    model = px.Model(device=device, seed=2, dtype="f64")
    x = model.dense(model.input([3]), 3)
    y = model.where(x > 0.1, x / (2 + x**2), 1 - x * np.array([1.0, 2, 3]))
    y = model.binary(y, x, "min") + model.binary(y, -x, "max") @ model.find_node("1.weight")
    for op in ["eq", "ne", "lt", "le", "ge"]:
        y = y + model.cast(model.compare(x, 0.3, op), "f64") * 0.1
    for op in ["sum", "mean", "prod", "min", "max", "argmin", "argmax"]:
        y = y + model.reduce(x, op, 1, keep_axes=True)
    for op in ["leaky_relu", "elu", "hard_sigmoid", "hard_swish", "sin", "cos"]:
        y = y + model.activation(x, op)
    model.clip(model.elu(model.leaky_relu(y, 0.2), 0.5), -np.inf, 9)
    return model, px.Optimizer("lbfgs", device=device, history_size=2)


def resizing(device):
    model = px.Model(device=device, seed=3)
    images = model.images(2, 4, 3)
    x = model.conv_transpose2d(images, 4, kernel=2, stride=2, output_padding=1, groups=2)
    x = model.resize(model.layer_norm_along(x, 1), "bicubic", size=(5, 4), align_corners=True)
    x = model.resize(model.resize(x, "nearest", scale=1.5), "bilinear", like=images)
    model.softmax_along(model.conv1d(model.reshape(x, [0, 0, -1]), 3, kernel=3, stride=2), 1)
    return model, px.Optimizer("sgd", device=device, learning_rate=0.5, momentum=0.9)


def partly_frozen(device):
    """With master copies, and an optimizer that has state for only some of the parameters."""
    model = px.Model(device=device, seed=4, dtype="f16")
    x = model.dense(model.dense(model.input([2]), 3), 3, name="middle")
    model.dense(model.batch_norm(x, eps=0.1), 2)
    model.freeze("middle")
    return model, px.Optimizer("adam", device=device, learning_rate=0.02, accumulation_steps=2)


def quantized(device):
    """In every format. The quantized layers get only zeros, which no version rounds otherwise."""
    model = px.Model(device=device, seed=5)
    x = model.sequences(4)
    zeros, parts = model.dense(x, 256) * 0, []
    for kind in ["q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "q4_k", "q5_k", "q6_k"]:
        parts.append(model.dense(zeros, 2, name=kind) + model.find_node(f"{kind}.weight")[1, -2:])
        model.quantize(kind)
    y = model.rope(model.concat(parts, 2) + model.dense(x, 16), 1, stretch=4, ramp_end=3)
    model.attention(y, y, y, heads=1, key_heads=1, causal=True, window=2)
    return model, px.Optimizer("adam", device=device, learning_rate=0.05)


def imported(sample):
    """With the layers that only ONNX files have."""

    def build(device):
        samples = runpy.run_path(str(DATA.parent / "python" / "onnx_samples.py"))["SAMPLES"]
        model = px.Model.load_onnx(samples[sample]().SerializeToString(), device=device)
        return model, px.Optimizer("adam", device=device, learning_rate=0.05)

    build.__name__ = f"onnx_{sample}"
    return build


def adapted(device):
    """A RoBERTa with an adapter that has dropout, groups, and the options of losses."""
    sizes = {
        "hidden_size": 4,
        "intermediate_size": 4,
        "vocab_size": 5,
        "max_position_embeddings": 5,
    }
    counts = {"num_attention_heads": 1, "num_hidden_layers": 1, "type_vocab_size": 1}
    Path("config.json").write_text(
        json.dumps({"model_type": "roberta", "initializer_range": 0.5} | sizes | counts)
    )
    flags = px.constants.PRETRAINED_FROM_SCRATCH
    model = px.Model.load_pretrained(".", device=device, flags=flags, classes=2, seed=6)
    model.add_lora(["value", "out_proj"], rank=2, alpha=3, dropout=0.25)
    model.set_labels(["no", "yes"])
    model.set_loss_options(reduction="sum")
    model.set_output_loss(0, "huber", 0.5, huber_delta=0.1)
    optimizer = px.Optimizer("adamw", device=device, learning_rate=0.02)
    optimizer.set_group("lora_B", 2, 0.5)
    return model, optimizer


if __name__ == "__main__":
    scratch = tempfile.TemporaryDirectory()
    os.chdir(scratch.name)
    imports = map(imported, ["causal", "images", "indices", "state", "branch"])
    for build in [arranging, arithmetic, resizing, partly_frozen, quantized, adapted, *imports]:
        if (path := FOLDER / f"{build.__name__}.safetensors").exists():
            continue
        model, optimizer = build(cpu())
        inputs = inputs_of(model)
        for _ in range(3):
            model.train_step(optimizer, "mse", inputs, targets_of(model, inputs))
        model.save(path, optimizer)
        # Of the model in memory, so that a fault in saving or loading is not recorded as right.
        found = results(model, optimizer).items()
        short = {name: [float(f"{value:.8g}") for value in np.ravel(own)] for name, own in found}
        path.with_suffix(".json").write_text(json.dumps(short) + "\n")
