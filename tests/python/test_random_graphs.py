"""Seeded random graphs over all layers, against NumPy in f64, at two sizes of their inputs."""

import os

import numpy as np
import pytest
from random_graphs import ALL, CONSERVING, Graph

import pulsatrix as px
from pulsatrix.constants import MODEL_NO_FUSION, PASS_INFERENCE

SEEDS = range(int(os.environ.get("PULSATRIX_TEST_GRAPHS", 20)))
STEP = 1e-6


def expect_close(found, expected, tolerance, graph):
    scale = max(np.abs(expected).max(initial=0), 1)
    message = graph.model.describe()
    np.testing.assert_allclose(found, expected, 0, tolerance * scale, err_msg=message, strict=False)


def slope(score, array, direction):
    """Of `score()` along a direction in one of the arrays that it reads, by central differences."""
    middle = array.copy()
    array[...] = middle + STEP * direction
    above = score()
    array[...] = middle - STEP * direction
    below = score()
    array[...] = middle
    return (above - below) / (2 * STEP)


def check_gradients(graph, inputs, is_training, tolerance):
    model = graph.model
    outputs = model.forward_all(inputs, flags=0 if is_training else PASS_INFERENCE)
    seeds = tuple(graph.normal(*own.shape) for own in outputs)
    gradients = tuple(px.Tensor.zeros(own.shape, "f64", device=model.device) for own in inputs)
    model.backward(seeds, gradients)

    def score():
        pairs = zip(graph.evaluate(inputs, is_training), seeds, strict=True)
        return sum((output * seed).sum() for output, seed in pairs)

    pairs = [
        (own, model.gradient(name))
        for name, own in graph.parameters.items()
        if "running" not in name
    ]
    for array, gradient in [*pairs, *zip(inputs[:2], gradients, strict=False)]:
        direction = graph.normal(*array.shape)
        terms = gradient.numpy().reshape(array.shape) * direction
        expected = slope(score, array, direction)
        error = abs(terms.sum() - expected)
        assert error <= tolerance * max(np.abs(terms).sum(), 1), model.describe()


@pytest.mark.parametrize("flags", [0, MODEL_NO_FUSION], ids=["fused", "unfused"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("f64", 1e-6), ("f32", 2e-4)])
@pytest.mark.parametrize("seed", SEEDS)
def test_outputs_and_gradients_equal_the_reference(device, seed, dtype, tolerance, flags):
    graph = Graph(px.Model(device=device, dtype=dtype, flags=flags), seed, ALL)
    for inputs in graph.batches:
        pairs = zip(graph.model.predict_all(inputs), graph.evaluate(inputs), strict=True)
        for found, expected in pairs:
            assert found.shape == expected.shape
            expect_close(found, expected, 1e-11 if dtype == "f64" else 5e-5, graph)
    # The second pass moves the running statistics, so it comes last.
    for inputs, is_training in zip(graph.batches, [False, True], strict=True):
        check_gradients(graph, inputs, is_training, tolerance)


def test_the_seeds_try_every_recipe():
    graphs = [Graph(px.Model(), seed, ALL) for seed in SEEDS]
    assert {recipe for graph in graphs for recipe in graph.kept} == set(ALL)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_checkpoint_and_a_clone_give_the_same_bits(device, seed, tmp_path):
    graph = Graph(px.Model(device=device), seed, ALL)
    graph.model.save(tmp_path / "model")
    for copy in [px.Model.load(tmp_path / "model", device=device), graph.model.clone()]:
        assert copy.describe() == graph.model.describe()
        found, expected = (own.predict_all(graph.batches[0]) for own in (copy, graph.model))
        np.testing.assert_equal(found, expected)


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 0.04), ("f16", 0.005)])
@pytest.mark.parametrize("seed", SEEDS[:10])
def test_half_precision_stays_near_the_full_one(device, seed, precision, tolerance):
    """Rounding can flip a comparison, so the worst tenth of the nonzero elements is left out."""
    results = []
    for own in ["full", precision]:
        graph = Graph(px.Model(device=device, precision=own), seed, ALL, size=8)
        outputs = graph.model.forward_all(graph.batches[0])
        gradients = [px.Tensor.zeros(own.shape, device=device) for own in graph.batches[0]]
        graph.model.backward(tuple(graph.normal(*own.shape) for own in outputs), tuple(gradients))
        results.append([*outputs, *(own.numpy() for own in [*gradients, graph.model.gradient()])])
    for full, half in zip(*results, strict=True):
        is_nonzero = (full != 0) | (half != 0)
        errors, sizes = (np.sort(np.abs(own)[is_nonzero]) for own in (full - half, full))
        kept = len(errors) - len(errors) // 10
        assert np.isfinite(errors).all()
        assert np.linalg.norm(errors[:kept]) <= tolerance * np.linalg.norm(sizes[:kept])


def explained_outputs(graph):
    """The values that have a row for each sample."""
    has_rows = [
        value
        for value in graph.values[3:]
        if value.kind == "f" and [own.shape[:1] for own in value.samples] == [(2,), (3,)]
    ]
    return has_rows[-3:]


@pytest.mark.parametrize("method", ["epsilon", "attn_lrp", "cp_lrp"])
@pytest.mark.parametrize("seed", SEEDS)
def test_relevance_is_conserved_without_biases(device, seed, method):
    graph = Graph(px.Model(device=device, dtype="f64"), seed, CONSERVING)
    options = {"method": method, "eps": 1e-13, "stabilizer": 1e-13}
    for value in explained_outputs(graph) or graph.values[:1]:
        for inputs, sample in zip(graph.batches, value.samples, strict=True):
            weights = graph.normal(*sample.shape)
            maps = graph.model.explain(
                inputs, output=value.node, output_seed=weights, **options
            ).maps
            scale = np.abs(weights * sample).sum() + sum(np.abs(own).sum() for own in maps)
            error = abs(sum(own.sum() for own in maps) - (weights * sample).sum())
            assert error <= 1e-6 * max(scale, 1), f"{value.node}\n{graph.model.describe()}"


@pytest.mark.parametrize("method", ["auto", "epsilon_gamma_box", "epsilon_alpha2_beta1", "cp_lrp"])
@pytest.mark.parametrize("seed", SEEDS)
def test_every_graph_is_explained_alike_fused_and_unfused(device, seed, method):
    results = []
    for flags in [0, MODEL_NO_FUSION]:
        graph = Graph(px.Model(device=device, flags=flags), seed, ALL)
        value = (explained_outputs(graph) or graph.values[:1])[-1]
        options = {"output": value.node, "output_seed": np.ones(value.samples[0].shape)}
        options |= {"method": method, "eps": 0.01, "stabilizer": 0.01, "low": -4, "high": 4}
        results.append(graph.model.explain(graph.batches[0], **options).maps)
    for fused, unfused in zip(*results, strict=True):
        assert np.isfinite(fused).all()
        expect_close(fused, unfused, 1e-3, graph)
