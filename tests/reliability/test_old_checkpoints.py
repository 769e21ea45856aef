"""Every later version opens the stored checkpoints, and goes on with their training."""

import json
import re

import numpy as np
import pytest
from old_checkpoints import EPOCH, FOLDER, inputs_of, register_op, results, targets_of
from samples import cpu, split_checkpoint

import pulsatrix as px
from pulsatrix.errors import FormatError

PATHS = sorted(FOLDER.parent.glob("format-*/*.safetensors"))


@pytest.mark.parametrize("simd", ["auto", "portable"])
@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_it_predicts_and_trains_as_it_did(path, simd):
    register_op()
    model, optimizer = px.Model.load_with_optimizer(path, device=px.Device("cpu", simd=simd))
    expected = json.loads(path.with_suffix(".json").read_text())
    # Another version or processor may round otherwise.
    tolerance = 2e-3 if "f16" in (model.summarize().precision, model.summarize().dtype) else 2e-5
    found = results(model, optimizer)
    assert found.keys() == expected.keys()
    for name, values in found.items():
        scale = np.abs(expected[name]).max()
        np.testing.assert_allclose(
            np.ravel(values), expected[name], 0, tolerance * scale, err_msg=name
        )


def test_it_keeps_its_metadata_and_its_folders_options():
    model = px.Model.load(FOLDER / "dense.safetensors", device=cpu())
    value, size = px.c.ffi.new("char[64]"), px.c.ffi.new("size_t *")
    px.c.check(px.c.lib.px_model_get_metadata(model.c, b"note", value, len(value), size))
    assert px.c.ffi.string(value).decode() == 'a "text" with ü'
    px.Model.load(FOLDER / "from_folder.safetensors", device=cpu()).save_pretrained("folder")
    assert px.Model.load_pretrained("folder", device=cpu()).input_shape() == (1, 4)


def objects_in(value):
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    for inner in value if isinstance(value, list) else []:
        yield from objects_in(inner)


@pytest.mark.parametrize(
    ("kind", "key"),
    [
        *((None, key) for key in ["kind", "method", "line_search", "curve", "pairing"]),
        *(("recurrent", key) for key in ["layer", "cell"]),
        *((kind, "op") for kind in ["unary", "binary", "compare", "reduce"]),
        ("pad", "mode"),
        ("resize", "interpolation"),
        ("pool", "op"),
        ("scan", "scan"),
    ],
)
def test_they_hold_every_choice_that_the_library_reads(kind, key):
    """The refusal of an unknown name lists the known ones. A new one needs a new checkpoint."""
    stored = set()
    for path in PATHS:
        text, write = split_checkpoint(path)
        description = json.loads(text)
        for own in objects_in(description):
            if key in own and kind in (None, own.get("kind")):
                stored.add(own[key])
                own[key] = "?"
        if description != json.loads(text):
            write(json.dumps(description), "unknown")
    with pytest.raises(FormatError, match="unknown variant") as refusal:
        px.Model.load("unknown", device=cpu())
    assert stored == set(re.findall(r"`(\w+)`", str(refusal.value)))


def test_a_stored_schema_reads_a_table_as_it_did(tmp_path):
    schema = (FOLDER / "schema.txt").read_text()
    path = tmp_path / "new.csv"
    path.write_text("bird,empty,colour,span\nheron,3,NA,\ncrow,4,grey,2\n")
    table = px.Table(path, schema=schema, missing="mean", with_targets=True, device=cpu())
    assert table.features.numpy().tolist() == [[1.25, 2, 3], [2, 1, 4]]
    assert table.targets.numpy().tolist() == [1, 0]


def test_a_parameter_that_was_frozen_throughout_starts_its_own_count_of_steps():
    """Format 1 has one count for all, so the migration tells such a parameter by its moments."""
    model, optimizer = px.Model.load_with_optimizer(FOLDER / "frozen.safetensors", device=cpu())
    model.freeze(frozen=False)
    before, inputs = model.parameters("first.weight").numpy().copy(), inputs_of(model)
    model.train_step(optimizer, "mse", inputs, targets_of(model, inputs))
    moved = np.abs(model.parameters("first.weight").numpy() - before)
    np.testing.assert_allclose(moved, optimizer.summarize().learning_rate, 1e-3)


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_it_trains_on_alike_after_it_is_saved_again(path):
    register_op()
    model, optimizer = px.Model.load_with_optimizer(path, device=cpu())
    model.save("again", optimizer)
    again = px.Model.load_with_optimizer("again", device=cpu())
    assert results(*again)["losses"] == results(model, optimizer)["losses"]


def test_an_unfinished_epoch_is_resumed():
    model, optimizer = px.Model.load_with_optimizer(FOLDER / "mid_epoch.safetensors", device=cpu())
    assert model.fit(optimizer, "mse", *EPOCH, batch_size=2).evaluations == 3
