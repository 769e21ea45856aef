"""Writes those checkpoints of tests/data/format-1 that are not there yet, with their results.

A file that is there stands for those that users have, and is never written again. Run this
with version 0.1 of the library, the last that writes format 1.
"""

import json
import os
import tempfile

import numpy as np
from old_checkpoints import EPOCH, FOLDER, inputs_of, register_op, results, targets_of
from samples import cpu, folder

import pulsatrix as px
from pulsatrix.c import lib
from pulsatrix.types import UnaryOp


def dense(device):
    model = px.Model(device=device, seed=1, dtype="f64")
    x = model.dense(model.input([3]), 3, name="first")
    model.freeze("first.bias")
    total = model.add(model.layer_norm(x), model.rms_norm(x, eps=0.01))
    positive = model.softmax(model.multiply(total, model.dropout(x, 0.25)))
    for op in UnaryOp.__args__:
        total = model.add(total, model.activation(positive if op in ("sqrt", "ln") else x, op))
    model.set_outputs([model.tied_dense(total, "first.weight"), model.logsumexp(total)])
    model.set_metadata("note", 'a "text" with ü')
    return model, px.Optimizer("lbfgs", device=device, history_size=2, line_search="strong_wolfe")


def rules(device):
    model = px.Model(device=device, seed=2)
    x = model.input([2])
    a, b = (model.dense(x, 2, activation="sigmoid") for _ in range(2))
    for norm in ["product", "lukasiewicz", "godel"]:
        a = model.logic(
            model.logic(a, b, "or", norm), model.logic(b, None, "not", norm), "and", norm
        )
    shifted = model.custom(
        register_op(), [model.add(a, b), model.custom_parameter([2], 1, 0.1, name="shift")]
    )
    model.power_mean(shifted, 1, 3)
    model.set_rl_loss_options(huber_delta=2)
    return model, px.Optimizer("gd", device=device, learning_rate=0.1, momentum=0.5)


def images(device):
    model = px.Model(device=device, seed=3)
    x = model.conv2d(
        model.images(2, 9, 8), 4, kernel=(3, 2), padding=(1, 0), dilation=(1, 2), groups=2
    )
    x = model.pool2d(model.batch_norm(x), "max", kernel=2, stride=2, flags=lib.PX_POOLING_ROUND_UP)
    x = model.pool2d(x, "average", kernel=2, padding=1, flags=lib.PX_POOLING_SKIP_PADDING)
    model.flatten(model.pool2d(model.group_norm(x, 2), "global_average"))
    return model, px.Optimizer("sgd", device=device, momentum=0.9, accumulation_steps=2)


def tokens(device):
    model = px.Model(device=device, seed=4)
    ids = model.tokens(4)
    x = model.dense(model.embedding(ids, 5, 4, position_name="positions"), 4)
    q, k = model.rope(x, 2), model.rope(model.dense(x, 2), 1, pairing="neighbours", theta=50)
    x = model.attention(q, k, model.dense(x, 2), 2, 1, key_mask=ids, causal=True, dropout=0.1)
    model.swiglu(x, q)
    schedule = {"warmup_steps": 2, "cosine_steps": 9, "max_gradient_norm": 0.5}
    return model, px.Optimizer("adamw", device=device, learning_rate=0.05, **schedule)


def cells(device):
    model = px.Model(device=device, seed=5)
    x, lengths = model.sequences(2), model.lengths()
    for cell in ["rnn_relu", "rnn_tanh", "gru"]:
        x = model.add(x, model.recurrent(x, cell, 2))
    x = model.recurrent(x, "lstm", 1, bidirectional=True, lengths=lengths)
    model.last_step(x, lengths=lengths, bidirectional=True)
    return model, px.Optimizer("adam", device=device, learning_rate=0.05)


def scans(device):
    model = px.Model(device=device, seed=6)
    x = model.mamba_block(model.sequences(3), inner_channels=2, states=2, kernel=2)
    x = model.rwkv_block(x, attention_channels=2, hidden_channels=2)
    x = model.activation(x, "tanh")
    model.retention(x, x, x, 1, decays=[0.75])
    return model, px.Optimizer("sgd", device=device, learning_rate=0.02)


def half(device):
    model = px.Model(device=device, seed=7, precision="f16")
    model.dense(model.input([2]), 2)
    return model, px.Optimizer(
        "adam", device=device, learning_rate=0.05, decay_epochs=1, decay_factor=0.5
    )


def frozen(device):
    model = px.Model(device=device, seed=8)
    model.dense(model.dense(model.input([2]), 2, name="first"), 2)
    model.freeze("first")
    return model, px.Optimizer("adam", device=device)


def mid_epoch(device):
    model, optimizer = px.Model(device=device, seed=9), px.Optimizer("adam", device=device)
    model.dense(model.input([2]), 2)
    model.fit(
        optimizer, "mse", *EPOCH, batch_size=2, progress=lambda _: px.STOP, progress_batches=1
    )
    return model, optimizer


def from_folder(device):
    path = folder(
        "gpt2",
        "tiny",
        n_embd=4,
        n_head=1,
        n_layer=1,
        vocab_size=5,
        n_positions=4,
    )
    model = px.Model.load_pretrained(path, device=device, flags=lib.PX_PRETRAINED_FROM_SCRATCH)
    return model, px.Optimizer("lbfgs", device=device, history_size=1)


if __name__ == "__main__":
    scratch = tempfile.TemporaryDirectory()
    os.chdir(scratch.name)
    for build in [dense, rules, images, tokens, cells, scans, half, frozen, mid_epoch, from_folder]:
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
