"""The tiny encoders of tests/data, and the inputs for which their results are stored."""

import json
from pathlib import Path

import numpy as np

import pulsatrix as px
from pulsatrix import constants, ops

FOLDER = Path(__file__).parent.parent / "data" / "encoders"


def load(name, device, **options):
    flags = constants.PRETRAINED_NO_DROPOUT
    return px.Model.load_pretrained(FOLDER / name, device=device, flags=flags, **options)


def expected_of(name):
    return json.loads((FOLDER / name / "expected.json").read_text())


def inputs_of(name, model):
    """From the raw texts, or from the picture's file."""
    expected = expected_of(name)
    if "texts" in expected:
        tokenizer = px.Tokenizer(FOLDER / name)
        batch = tokenizer.encode_batch(
            expected["texts"], expected["pairs"], max_length=24, truncate=True
        )
        return tuple(batch[: model.summarize().input_count])
    picture = ops.picture_load(FOLDER / "picture.png", device=model.device).numpy()
    prepared = px.Tensor.zeros(model.input_shape(), device=model.device)

    def prepare(pixels):
        model.prepare_picture(np.ascontiguousarray(pixels), out=prepared)
        return prepared.numpy().copy()

    return (np.concatenate([prepare(picture), prepare(picture.transpose(1, 0, 2))]),)


def train(model, inputs, targets):
    optimizer = px.Optimizer("adamw", device=model.device, learning_rate=0.003, eps=1e-4)
    return [model.train_step(optimizer, "cross_entropy", inputs, targets) for _ in range(4)]
