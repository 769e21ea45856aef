"""Tables, batches, weights and profiles."""

import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pulsatrix as px
from pulsatrix import errors

POINTS, LABELS = px.Spec([64, 2], "f64"), px.Spec([64], "u8")


@pytest.fixture
def birds(tmp_path):
    path = tmp_path / "birds.csv"
    path.write_text("ring;span;colour;bird\n7;1,5;grey;heron\n8;;black;crow\n9;0,5;black;crow\n")
    return path


def test_a_table_gives_tensors_columns_and_a_schema(birds, device, tmp_path):
    table = px.Table(birds, target="bird", ignored=["ring"], missing="mean", device=device)
    assert_array_equal(table.features, [[1.5, 1], [1, 0], [0.5, 0]])
    assert_array_equal(table.targets, [1, 0, 0])
    assert table.columns == (
        px.Column(name="span", classes=(), typical=1, filled=1, unknown=0, is_date=False),
        px.Column(
            name="colour", classes=("black", "grey"), typical=0, filled=0, unknown=0, is_date=False
        ),
    )
    assert (len(table), table.target.classes) == (3, ("crow", "heron"))

    (tmp_path / "new.csv").write_text("colour,bird,span\ngrey,heron,2\n")
    new = px.Table(tmp_path / "new.csv", schema=table.schema)
    assert (new.features.numpy().tolist(), new.targets) == ([[2, 1]], None)
    scored = px.Table(tmp_path / "new.csv", schema=table.schema, with_targets=True)
    assert_array_equal(scored.targets, [1])


def test_a_tables_options_and_errors(birds):
    marks = {"separator": ";", "decimal_mark": ","}
    table = px.Table(
        birds, columns=["span", "ring"], class_columns=["ring"], missing="drop", **marks
    )
    assert (table.dropped_rows, table.columns[1].classes, table.target) == (1, ("7", "9"), None)
    with pytest.raises(errors.DataError, match="span"):
        px.Table(birds)
    with pytest.raises(errors.ArgumentError, match="one character"):
        px.Table(birds, separator=";;")
    with pytest.raises(TypeError, match="list of strings"):
        px.Table(birds, ignored="ring")


@pytest.mark.parametrize(
    ("cell", "moment"),
    [
        ("2024-02-29", "2024-02-29"),
        ("2024/2/9", "2024-02-09"),
        ("1969-12-31T18:00:00Z", "1969-12-31T18:00"),
        ("2024-02-29 06:30:00.25+02:00", "2024-02-29T06:30"),
        ("3.4.2025", "2025-04-03"),
        ("03.04.25", "2025-04-03"),
        ("13/04/2025 1:30 PM", "2025-04-13T13:30"),
        ("4/13/99", "1999-04-13"),
        ("3 April 2025", "2025-04-03"),
        ("03-Apr-25", "2025-04-03"),
        ("April 3, 2025", "2025-04-03"),
    ],
)
def test_dates_become_days_since_1970(cell, moment, tmp_path):
    (path := tmp_path / "table").write_text(f'when,x\n"{cell}",1\n')
    table = px.Table(path, dates="detect", dtype="f64")
    expected = (np.datetime64(moment) - np.datetime64("1970-01-01")) / np.timedelta64(1, "D")
    assert table.features.numpy()[0, 0] == pytest.approx(expected, abs=1e-9)
    assert [own.is_date for own in table.columns] == [True, False]


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (["03/04/2025"], "the day or the month first"),
        (["13/04/2025", "04/13/2025"], "line 3"),
        (["2023-02-27", "2023-02-28", "2023-02-29"], "is not a date"),
    ],
)
def test_a_date_that_is_unclear_or_impossible_is_refused(cells, cause, tmp_path):
    (path := tmp_path / "table").write_text("when,x\n" + "".join(f"{own},1\n" for own in cells))
    with pytest.raises(errors.DataError, match=cause):
        px.Table(path, dates="detect")


def test_long_labels_are_read_whole(tmp_path):
    texts = tuple("café " * 50_000 + ending for ending in "ab")
    (path := tmp_path / "table").write_text("text,x\n" + "".join(f'"{own}",1\n' for own in texts))
    assert px.Table(path, class_columns=["text"]).columns[0].classes == texts


def test_a_label_that_the_schema_lacks(tmp_path):
    (path := tmp_path / "table").write_text("kind,x\na,1\nb,2\n")
    schema = px.Table(path).schema
    path.write_text("kind,x\nc,1\nb,2\n")
    with pytest.raises(errors.DataError, match="not among"):
        px.Table(path, schema=schema)
    table = px.Table(path, schema=schema, allow_unknown_labels=True)
    assert (table.features.numpy()[:, 0].tolist(), table.columns[0].unknown) == ([-1, 1], 1)


def test_batches_give_the_bits_of_a_fit(classifier, quadrants, device):
    (points, labels), whole, asked = quadrants, classifier.clone(), []
    options = {"epochs": 2, "batch_size": 24, "validation": quadrants}
    expected = whole.fit(px.Optimizer(device=device), "cross_entropy", *quadrants, **options)

    def read(batch):
        asked.append(batch)
        return points[batch.rows], labels[batch.rows]

    adam = px.Optimizer(device=device)
    found = classifier.fit_batches(adam, "cross_entropy", POINTS, LABELS, read, **options)
    assert_array_equal(classifier.parameters(), whole.parameters())
    assert found.validation_loss == expected.validation_loss
    assert [(each.epoch, each.position) for each in asked[2:4]] == [(0, 48), (1, 0)]
    assert sorted(np.concatenate([each.rows for each in asked[:3]])) == list(range(64))


def test_a_batch_that_does_not_fit_is_refused(classifier, quadrants, device):
    (points, labels), before = quadrants, classifier.parameters().numpy()

    def fit(answer, inputs=POINTS):
        adam = px.Optimizer(device=device)
        return classifier.fit_batches(adam, "cross_entropy", inputs, LABELS, lambda _: answer)

    with pytest.raises(errors.ShapeError, match=r"inputs have shape \(1, 2\), expected \(64, 2\)"):
        fit((points[:1], labels))
    for unfit in (labels + 0.5, labels + 256):
        with pytest.raises(errors.DtypeError, match="that u8 cannot hold"):
            fit((points, unfit))
    with pytest.raises(errors.ArgumentError, match="2 inputs, expected 1"):
        fit(((points, points), labels))
    with pytest.raises(errors.DtypeError, match="NumPy lacks"):
        fit(None, px.Spec([64, 2], "bf16"))
    assert fit(px.STOP).stop_reason == "callback"
    assert_array_equal(classifier.parameters(), before)


def test_weights_load_by_name_and_metadata_is_kept(classifier, device, tmp_path):
    classifier.set_metadata("unit", "µm")
    classifier.save(tmp_path / "weights")
    assert px.Model.load(tmp_path / "weights").get_metadata("unit") == "µm"

    model = px.Model(device=device, seed=2)
    model.dense(model.dense(model.input([2]), 16, name="hidden"), 3, name="head")
    with pytest.raises(errors.NotFoundError, match=r"head\.weight"):
        model.load_weights(tmp_path / "weights")
    flags = px.constants.WEIGHTS_ALLOW_MISSING | px.constants.WEIGHTS_ALLOW_UNEXPECTED
    names = model.load_weights(tmp_path / "weights", flags=flags)
    assert sorted(names.missing) == ["head.bias", "head.weight"]
    assert sorted(names.unexpected) == ["output.bias", "output.weight"]
    assert_array_equal(model.parameters("hidden.weight"), classifier.parameters("hidden.weight"))
    with pytest.raises(LookupError, match="unit"):
        model.get_metadata("unit")


@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (2, 3, 1, 4, 5, 2)])
def test_an_array_of_many_axes_may_be_in_fortran_order(device, rng, tmp_path, shape):
    np.save(tmp_path / "array.npy", array := np.asfortranarray(rng.normal(size=shape)))
    assert_array_equal(px.ops.tensor_load(tmp_path / "array.npy", device=device).numpy(), array)


def test_a_mapped_file_trains(classifier, quadrants, device, tmp_path):
    np.save(tmp_path / "points.npy", quadrants[0])
    points, whole = px.ops.tensor_map(tmp_path / "points.npy", device=device), classifier.clone()
    classifier.fit(px.Optimizer(device=device), "cross_entropy", points, quadrants[1])
    whole.fit(px.Optimizer(device=device), "cross_entropy", *quadrants)
    assert_array_equal(classifier.parameters(), whole.parameters())


def test_a_profile_covers_its_block(device, tmp_path):
    x = px.Tensor.zeros([4], device=device)
    with pytest.raises(errors.StateError, match="until its"), px.Profile(device) as early:
        early.rows()
    with px.Profile(device) as profile:
        px.ops.softmax(x, -1, out=x)
        px.ops.softmax(x, -1, out=x)
    px.ops.softmax(x, -1, out=x)
    (row,) = profile.rows()
    assert (row.calls, row.bytes) == (2, 64)
    assert row.op in str(profile)
    profile.write_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["name"] for event in events].count(row.op) == 2
