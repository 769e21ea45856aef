"""Where a fit starts in its data, and how it ends an epoch."""

import itertools

import numpy as np
import pytest

import pulsatrix as px
from pulsatrix.errors import DataError, ShapeError

ROWS, BATCH = 64, 8


def table(seed, rows=ROWS):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(rows, 2)).astype(np.float32), rng.integers(2, size=rows, dtype=np.int32)


def fit_tensors(model, optimizer, data, **options):
    return model.fit(optimizer, "cross_entropy", *data, **options)


def fit_callback(model, optimizer, data, read=None, **options):
    specs = px.Spec(data[0].shape), px.Spec(data[1].shape, "i32")
    read = read or (lambda batch: (data[0][batch.rows], data[1][batch.rows]))
    return model.fit_batches(optimizer, "cross_entropy", *specs, read, **options)


def stopping_after(batches):
    def progress(now):
        return px.STOP if now.evaluations == batches else None

    return {"progress": progress, "progress_batches": 1, "batch_size": BATCH}


@pytest.mark.parametrize("fit", [fit_tensors, fit_callback])
@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize(("seed", "batches"), [(1, 1), (2, 8)])
def test_only_the_same_data_resumes(device, classifier, tmp_path, fit, shuffle, seed, batches):
    optimizer = px.Optimizer(device=device)
    fit(classifier, optimizer, table(1), shuffle=shuffle, **stopping_after(7))
    classifier.save(tmp_path / "checkpoint", optimizer)
    model, optimizer = px.Model.load_with_optimizer(tmp_path / "checkpoint", device=device)
    result = fit(model, optimizer, table(seed), shuffle=shuffle, batch_size=BATCH)
    assert (result.evaluations, result.epochs) == (batches, 1)


def test_one_other_value_or_another_order_starts_the_epoch_afresh(device, classifier):
    x, y = table(1)
    other = x.copy()
    other[37, 1] += 1
    for data, shuffle in [((other, y), True), ((x, y), False)]:
        optimizer = px.Optimizer(device=device)
        fit_tensors(classifier, optimizer, (x, y), **stopping_after(7))
        result = fit_tensors(classifier, optimizer, data, shuffle=shuffle, batch_size=BATCH)
        assert result.evaluations == 8


@pytest.mark.parametrize("shuffle", [True, False])
def test_a_callback_that_never_repeats_a_batch_keeps_its_position(device, classifier, shuffle):
    optimizer, seeds = px.Optimizer(device=device), itertools.count()
    options = {"read": lambda _: table(next(seeds), BATCH), "shuffle": shuffle}
    fit_callback(classifier, optimizer, table(1), **options, **stopping_after(5))
    result = fit_callback(classifier, optimizer, table(1), batch_size=BATCH, **options)
    assert result.evaluations == 3


def test_a_fit_resumes_at_the_batch_that_failed(device, classifier):
    """A GPU reports the fault only at the end of the epoch."""
    (x, y), optimizer, asked = table(1), px.Optimizer(device=device), []
    y[2 * BATCH] = 7

    def read(batch):
        asked.append(batch.position)
        return x[batch.rows], y[batch.rows]

    with pytest.raises(DataError):
        fit_callback(classifier, optimizer, (x, y), read, batch_size=BATCH, shuffle=False)
    assert (optimizer.summarize().steps, optimizer.summarize().epochs) == (2, 0)
    y[2 * BATCH] = 1
    asked.clear()
    fit_callback(classifier, optimizer, (x, y), read, batch_size=BATCH, shuffle=False)
    assert asked == list(range(2 * BATCH, ROWS, BATCH))


def normed(device):
    model = px.Model(device=device, seed=1)
    model.dense(model.batch_norm(model.input([2])), 2)
    return model


@pytest.mark.parametrize(
    ("rows", "batch_size", "sizes"), [(129, 128, [65, 64]), (7, 3, [3, 2, 2]), (5, 2, [2, 2])]
)
def test_batch_norm_gets_no_last_batch_of_one_row(device, rows, batch_size, sizes):
    (x, y), asked = table(1, rows), []

    def read(batch):
        asked.append(list(batch.rows))
        return x[batch.rows], y[batch.rows]

    models, options = [normed(device), normed(device)], {"batch_size": batch_size, "shuffle": False}
    fit_callback(models[0], px.Optimizer(device=device), (x, y), read, **options)
    assert [len(batch) for batch in asked] == sizes
    assert list(itertools.chain(*asked)) == list(range(sum(sizes)))

    optimizer = px.Optimizer(device=device)
    fit_tensors(models[1], optimizer, (x, y), **stopping_after(len(sizes) - 1) | options)
    assert fit_tensors(models[1], optimizer, (x, y), **options).evaluations == 1
    np.testing.assert_array_equal(*(model.parameters().numpy() for model in models))


def test_batch_norm_gets_no_single_row_after_resuming_with_another_batch_size(device):
    model, optimizer, data, sizes = normed(device), px.Optimizer(device=device), table(1, 15), []

    def read(batch):
        sizes.append(len(batch.rows))
        return data[0][batch.rows], data[1][batch.rows]

    fit_callback(model, optimizer, data, read, **stopping_after(1))
    sizes.clear()
    fit_callback(model, optimizer, data, read, batch_size=3)
    assert sizes == [3, 2, 2]


def test_batches_of_one_row_are_refused_with_the_cause(device):
    with pytest.raises(ShapeError, match="batch norm needs at least 2 values"):
        fit_tensors(normed(device), px.Optimizer(device=device), table(1), batch_size=1)
