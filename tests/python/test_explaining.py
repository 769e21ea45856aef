"""The methods of explaining against their formulas in NumPy, and the choice among them."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pulsatrix as px
from pulsatrix.errors import ArgumentError, DataError, ShapeError, UnsupportedError

NO_BIAS = px.constants.LAYER_NO_BIAS
METHODS = [
    *("cp_lrp_gamma", "grad_cam", "smooth_grad", "occlusion", "integrated_gradients"),
    "input_times_gradient",
]
FEW = {"steps": 4, "removal_steps": 3}


def cnn(device, dtype="f64", channels_last=False):
    """The model, and its last feature map."""
    model = px.Model(device=device, dtype=dtype, seed=3)
    if channels_last:
        x = model.transpose(model.typed_input(["batch", 7, 6, 2]), [0, 3, 1, 2])
    else:
        x = model.images(2, 7, 6)
    x = model.conv2d(x, 4, kernel=3, padding=1, activation="tanh", name="first")
    features = model.conv2d(x, 5, kernel=3, stride=2, padding=1, activation="relu", name="second")
    pooled = model.pool2d(features, "global_average")
    model.dense(model.flatten(model.conv2d(pooled, 4, kernel=1, name="head")), 3, name="fc")
    return model, features


def encoder(device, data, name):
    return px.Model.load_pretrained(data / "encoders" / name, device=device, dtype="f64")


@pytest.fixture
def images(rng):
    return rng.normal(size=(2, 2, 7, 6))


def chosen(model, inputs, samples):
    return model.predict(inputs)[np.arange(len(samples)), [own.target for own in samples]]


def enlarged(x, axis, size):
    centres = (np.arange(size) + 0.5) * x.shape[axis] / size - 0.5
    return np.apply_along_axis(lambda row: np.interp(centres, np.arange(len(row)), row), axis, x)


def activations(model, node, inputs):
    copy = model.clone()
    copy.set_outputs([px.Node(int(node))])
    return copy.predict(inputs)


def test_grad_cam_weighs_the_last_feature_map(device, images):
    model, features = cnn(device)
    gradient = model.explain(images, method="gradient", nodes=[features]).relevance
    weights = gradient.mean((2, 3), keepdims=True)
    for sign in (1, -1):
        coarse = (sign * weights * activations(model, features, images)).sum(1, keepdims=True)
        expected = enlarged(enlarged(np.maximum(coarse, 0), 2, 7), 3, 6).repeat(2, 1) / 2
        seed = sign * np.eye(3)[model.predict(images).argmax(1)]
        why = model.explain(images, method="grad_cam", output_seed=seed)
        assert_allclose(why.relevance, expected, atol=1e-12)
        assert why.samples[0].feature_map == features
    assert model.explain(images, method="grad_cam").relevance.max() > 0

    first = model.explain(images, method="grad_cam", feature_map=model.find_node("first"))
    assert first.samples[0].feature_map == model.find_node("first")
    with pytest.raises(ShapeError, match=r"\"fc\".*channels and positions"):
        model.explain(images, method="grad_cam", feature_map=model.find_node("fc"))


def test_grad_cam_lays_the_tokens_of_a_vision_transformer_out_as_patches(device, data, rng):
    model, x = encoder(device, data, "vit"), rng.normal(size=(1, 3, 8, 12))
    features = model.find_node("vit.encoder.layer.1.layernorm_before")
    gradient = model.explain(x, method="gradient", nodes=[features]).relevance
    coarse = (gradient.mean(1, keepdims=True) * activations(model, features, x)).sum(2)
    patches = np.maximum(coarse[:, 1:], 0).reshape(1, 1, 2, 3)
    why = model.explain(x, method="grad_cam")
    assert why.samples[0].feature_map == features and patches.max() > 0
    assert_allclose(why.relevance.sum(1), enlarged(enlarged(patches, 2, 8), 3, 12)[0], atol=1e-12)


def test_smooth_grad_is_the_mean_gradient_at_noisy_copies(device, images):
    model, _ = cnn(device)
    why = model.explain(images, method="smooth_grad", steps=3, noise=0.2, seed=7)
    targets, gradients = [own.target for own in why.samples], []
    for copy in range(3):
        noise = np.zeros(images.shape)
        px.ops.random_normal(7, 0x80000010, copy, 0, 0.0, 0.2, out=noise)
        noisy = images + noise * np.ptp(images, axis=(1, 2, 3), keepdims=True)
        gradients.append(model.explain(noisy, method="gradient", targets=targets).relevance)
    assert_allclose(why.relevance, np.mean(gradients, 0), atol=1e-12)
    assert_allclose([own.score for own in why.samples], model.predict(images).max(1))


def test_smooth_grad_of_tokens_adds_the_noise_to_their_embeddings(device):
    model, tokens = px.Model(device=device, dtype="f64"), np.array([[1, 2, 0], [2, 2, 1]])
    embedded = model.embedding(model.tokens(3), 3, 4, name="table")
    model.reduce(embedded * embedded, "sum", [1])
    own, noise = model.read_parameter("table.weight")[tokens], np.zeros((2, 3, 4))
    px.ops.random_normal(0, 0x80000010, 0, 0, 0.0, 0.15, out=noise)
    gradient = 2 * (own + noise * np.ptp(own, axis=(1, 2), keepdims=True))
    why = model.explain(tokens, method="smooth_grad", steps=1, target=1)
    assert_allclose(why.relevance, (gradient * own)[..., 1], atol=1e-12)


@pytest.mark.parametrize(("patch", "stride"), [(0, 0), (3, 0), (4, 3), (9, 1)])
def test_occlusion_is_the_mean_fall_over_the_windows(device, images, rng, patch, stride):
    (model, _), baseline = cnn(device), rng.normal(size=images.shape)
    why = model.explain(images, method="occlusion", patch=patch, stride=stride, baselines=baseline)
    side, falls, counts = patch or 1, np.zeros(images.shape), np.zeros(images.shape)
    step, whole = stride or side, chosen(model, images, why.samples)
    starts = (range(0, max(size - side, 0) + step, step) for size in images.shape[2:])
    for top, left in itertools.product(*starts):
        window, occluded = np.s_[..., top : top + side, left : left + side], images.copy()
        occluded[window] = baseline[window]
        falls[window] += (whole - chosen(model, occluded, why.samples))[:, None, None, None]
        counts[window] += 1
    assert_allclose(why.relevance, falls / counts, atol=1e-12)
    assert_allclose([own.relevance for own in why.samples], why.relevance.sum((1, 2, 3)))


def test_an_occluded_token_loses_its_embedding_or_becomes_the_baseline(device, data):
    model = encoder(device, data, "distilbert")
    ids, mask = np.array([[2, 101, 77, 96, 3]]), np.ones((1, 5), np.int64)
    table = model.parameters("distilbert.embeddings.word_embeddings.weight")
    table[4] = np.zeros(table.shape[1])
    for token, baselines in [(4, None), (9, (np.full_like(ids, 9), mask))]:
        why = model.explain((ids, mask), method="occlusion", baselines=baselines, target=1)
        replaced = np.where(np.eye(5, dtype=bool), token, ids)
        falls = (
            model.predict((ids, mask))[0, 1] - model.predict((replaced, mask.repeat(5, 0)))[:, 1]
        )
        assert_allclose(why.relevance[0], falls, atol=1e-12)
        assert np.abs(falls).min() > 0 and not why.maps[1].any()


@pytest.mark.parametrize("method", METHODS)
def test_images_may_have_their_channels_last(device, images, method):
    (first, _), (last, _) = cnn(device), cnn(device, channels_last=True)
    options, moved = {"method": method, "patch": 2, "noise": 0, **FEW}, images.transpose(0, 2, 3, 1)
    expected, found = first.explain(images, **options), last.explain(moved, **options)
    assert_allclose(found.relevance, expected.relevance.transpose(0, 2, 3, 1), atol=1e-10)
    assert_allclose(
        [own.gain for own in last.score_explanation(moved, found.relevance, **options)],
        [own.gain for own in first.score_explanation(images, expected.relevance, **options)],
    )


@pytest.mark.parametrize("method", METHODS)
def test_bytes_are_explained_like_the_floats_that_they_become(device, rng, method):
    pixels, maps = rng.integers(1, 256, (2, 1, 4, 4)).astype(np.uint8), []
    for dtype in ("u8", "f64"):
        model = px.Model(device=device, dtype="f64")
        x = model.cast(model.typed_input(["batch", 1, 4, 4], dtype), "f64") / 255
        model.dense(model.flatten(model.conv2d(x, 3, kernel=2, activation="tanh")), 2)
        maps.append(model.explain(pixels, method=method, **FEW).relevance)
    # The gradient of an integer stands for nothing, so it comes times the value.
    assert_allclose(maps[0], maps[1] * (pixels if method == "smooth_grad" else 1), atol=1e-9)
    assert maps[0].any()


@pytest.mark.parametrize("name", ["bert", "distilbert", "roberta", "sentences"])
def test_every_method_explains_every_text_encoder(device, data, name):
    model = encoder(device, data, name)
    ids = np.array([[2, 11, 17, 16, 3]])
    inputs = (ids, np.ones_like(ids), np.zeros_like(ids))[: model.summarize().input_count]
    for method in [*METHODS, "auto", "most_faithful"]:
        relevance = model.explain(inputs, method=method, **FEW).relevance
        assert np.isfinite(relevance).all() and (relevance.any() or method == "grad_cam")
    (sample,) = model.explain(inputs, method="integrated_gradients", steps=256).samples
    assert sample.relevance == pytest.approx(sample.score, rel=0.02)


@pytest.mark.parametrize("removal_steps", [2, 5, 16])
@pytest.mark.parametrize("method", ["auto", "grad_cam", "integrated_gradients", "occlusion"])
def test_padding_changes_neither_a_map_nor_its_gain(device, data, method, removal_steps):
    model = encoder(device, data, "distilbert")
    ids = np.array([[2, 11, 17, 3, 0, 0, 0], [2, 16, 11, 12, 17, 16, 3]])
    batch, alone = (ids, (ids > 0).astype(int)), (ids[:1, :4], np.ones((1, 4), int))
    largest = 0
    for target, contrast in [(0, 1), (1, 0)]:
        options = {"target": target, "contrast": contrast, "removal_steps": removal_steps}
        found, expected = (
            model.explain(inputs, method=method, steps=2, **options).relevance
            for inputs in (batch, alone)
        )
        assert_allclose(found[0], np.pad(expected[0], (0, 3)), atol=1e-12)
        gain = model.score_explanation(alone, expected, **options)[0].gain
        assert model.score_explanation(batch, found, **options)[0].gain == pytest.approx(gain)
        largest = max(largest, np.abs(expected).max())
    assert largest > 1e-6


@pytest.mark.parametrize(("patch", "steps"), [(1, 16), (3, 4), (3, 100), (7, 2)])
def test_faithfulness_is_the_area_between_the_curves(device, images, rng, patch, steps):
    (model, _), relevance = cnn(device), rng.normal(size=images.shape)
    options = {"patch": patch, "removal_steps": steps, "target": 1, "contrast": 2}
    results = model.score_explanation(images, relevance, **options)
    for image, own, result in zip(images, relevance, results, strict=True):
        corners = itertools.product(range(0, 7, patch), range(0, 6, patch))
        windows = [np.s_[:, top : top + patch, left : left + patch] for top, left in corners]
        windows.sort(key=lambda window, own=own: -own[window].sum())
        counts = np.floor(np.linspace(0, len(windows), min(steps, len(windows)) + 1) + 0.5)
        areas = []
        for order in (windows, windows[::-1]):
            removed = np.array([image] * len(counts))
            for copy, count in zip(removed, counts, strict=True):
                for window in order[: int(count)]:
                    copy[window] = 0
            curve = model.predict(removed) @ [0, 1, -1]
            areas.append(np.trapezoid(curve, counts / len(windows)))
        found = [result.most_relevant_first, result.least_relevant_first, result.gain]
        assert_allclose(found, [*areas, areas[1] - areas[0]], atol=1e-12)
        assert_allclose([result.score, result.baseline_score], curve[[0, -1]], atol=1e-12)


def test_no_order_is_more_faithful_than_that_of_a_sums_terms(device):
    model, x = px.Model(device=device), np.array([[3.0, -1.0, 2.0, 0.5]])
    model.dense(model.input([4]), 1, name="sum", flags=NO_BIAS)
    model.parameters("sum.weight")[:] = [[1, 1, 1, 1]]
    gains = [
        model.score_explanation(x, [order])[0].gain
        for order in itertools.permutations([0.0, 1.0, 2.0, 3.0])
    ]
    assert model.score_explanation(x, model.explain(x).relevance)[0].gain == max(gains) == 3.375
    assert sum(gains) == 0


@pytest.mark.parametrize("avoid_lrp", [False, True])
def test_the_search_returns_the_most_faithful_map_with_its_recipe(device, images, avoid_lrp):
    (model, _), options = cnn(device), {"patch": 2, **FEW}
    best = model.explain(images, method="most_faithful", avoid_lrp=avoid_lrp, **options)
    recipe = {key: getattr(best.samples[0], key) for key in ("method", "conv_gamma", "dense_gamma")}
    assert_array_equal(model.explain(images, **recipe, **options).relevance, best.relevance)

    def gains(relevance):
        return [own.gain for own in model.score_explanation(images, relevance, **options)]

    assert [own.gain for own in best.samples] == gains(best.relevance)
    rivals = [
        {"method": own} for own in ("grad_cam", "input_times_gradient", "integrated_gradients")
    ]
    if avoid_lrp:
        assert {"method": recipe["method"]} in rivals
    else:
        rivals += [{}, {"method": "epsilon_plus_flat"}]
        rivals += [{"method": "cp_lrp_gamma", "conv_gamma": 0.25}]
    totals = [sum(gains(model.explain(images, **own, **options).relevance)) for own in rivals]
    assert sum(gains(best.relevance)) >= max(totals) > min(totals)


def test_the_default_follows_the_layers_that_lead_to_the_output(device, data, images, rng):
    def default(model, inputs, **options):
        return model.explain(inputs, steps=1, **options).samples[0].method

    (model, features), vit = cnn(device), encoder(device, data, "vit")
    gpt2, picture = px.Model.load_pretrained(data / "gpt2", device=device), np.ones((1, 3, 12, 12))
    assert default(model, images) == default(vit, picture) == "cp_lrp_gamma"
    assert default(model, images, avoid_lrp=True) == "grad_cam"
    assert default(model, images, avoid_lrp=True, nodes=[features]) == "integrated_gradients"
    assert default(model, images, rules={"first": {"rule": "flat"}}) == "epsilon_plus_flat"
    assert default(gpt2, [[1, 2]]) == "attn_lrp"
    assert default(gpt2, [[1, 2]], avoid_lrp=True) == "integrated_gradients"
    beside = model.dense(model.flatten(px.Node(0, model)[:, :, :2, :2]), 2)
    assert default(model, images, output=beside) == "epsilon"

    spelled = px.Model(device=device)
    x = spelled.dense(spelled.input([3, 4]), 4)
    spelled.flatten(spelled.softmax(x @ spelled.transpose(x, [0, 2, 1])) @ x)
    assert default(spelled, rng.normal(size=(1, 3, 4))) == "attn_lrp"
    with pytest.raises(ArgumentError, match="avoid_lrp is set, but the method is CP-LRP"):
        gpt2.explain([[1, 2]], method="cp_lrp", avoid_lrp=True)


@pytest.mark.parametrize("gate_first", [False, True])
def test_squeeze_and_excitation_passes_relevance_to_what_it_gates(device, images, gate_first):
    model = px.Model(device=device, dtype="f64")
    x = model.conv2d(model.images(2, 7, 6), 3, kernel=1, activation="hard_swish", flags=NO_BIAS)
    gate = model.conv2d(model.pool2d(x, "global_average"), 3, kernel=1, activation="hard_sigmoid")
    gated = gate * x if gate_first else x * gate
    model.dense(model.flatten(model.pool2d(gated, "global_average")), 2, flags=NO_BIAS)
    why = model.explain(images, nodes=[gate, x], stabilizer=0)
    assert not why.maps[0].any()
    assert_allclose([own.conserved for own in why.samples], 1)


@pytest.mark.parametrize("method", ["epsilon_plus", "cp_lrp_gamma", "input_times_gradient"])
def test_conditions_split_what_passes_through_a_layer(device, images, method):
    model = px.Model(device=device, dtype="f64")
    stream = model.conv2d(model.images(2, 7, 6), 3, kernel=1, activation="tanh")
    first = model.conv2d(stream, 3, kernel=3, padding=1, activation="tanh")
    second, beside = (model.conv2d(x, 3, kernel=1, activation="tanh") for x in (first, stream))
    model.dense(model.flatten(model.pool2d(second + beside, "global_average")), 2)

    def through(conditions, **options):
        return model.explain(images, method=method, conditions=conditions, **options).relevance

    every = range(3)
    assert_allclose(through({first: every}) + through({beside: every}), through({}), atol=1e-12)
    pairs = [through({first: [one], second: [other]}) for one in every for other in every]
    assert_allclose(sum(pairs), through({second: every}), atol=1e-12)
    assert all(own.any() for own in pairs)
    at_layer = through({}, nodes=[first]) * np.array([1, 0, 1])[:, None, None]
    assert_allclose(through({first: [2, 0]}, nodes=[first]), at_layer, atol=1e-12)
    for conditions, words in [
        ({first: [3]}, "channel is 3, out of range for 3"),
        ({first: [-1]}, "channel is -1"),
        ({first: []}, "no channel"),
        ({first: [0], beside: [0]}, "lies on no path"),
        ({px.Node(999): [0]}, "node 999"),
        ({px.Node(1): [0]}, "depends on the inputs"),
    ]:
        with pytest.raises(ArgumentError, match=words):
            through(conditions)


def test_a_condition_on_a_sequence_or_an_input_takes_the_last_axis(device, rng):
    model, x = px.Model(device=device, dtype="f64"), rng.normal(size=(2, 3, 4))
    steps = model.input([3, 4])
    hidden = model.dense(steps, 5, activation="tanh")
    model.dense(model.flatten(hidden), 2)
    for node, width in [(steps, 4), (hidden, 5)]:
        found = model.explain(x, conditions={node: [1]}, nodes=[node]).relevance
        assert_array_equal(found, model.explain(x, nodes=[node]).relevance * np.eye(width)[1])


def cosines(a, b):
    return (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


def test_a_similarity_is_the_cosine_with_another_embedding(device, rng):
    model, x = px.Model(device=device, dtype="f64"), rng.normal(size=(2, 5))
    hidden = model.dense(model.input([5]), 9, activation="relu", flags=NO_BIAS)
    model.dense(hidden, 4, flags=NO_BIAS)
    for other in (model.predict(x)[::-1].copy(), rng.normal(size=(1, 4))):
        expected = cosines(model.predict(x), other)
        for method in ("epsilon", "attn_lrp"):
            why = model.explain(x, method=method, similar_to=other, eps=0, stabilizer=0)
            assert_allclose([own.score for own in why.samples], expected)
            assert_allclose(why.relevance.sum(1), expected)
        falls, slopes = np.zeros(x.shape), np.zeros(x.shape)
        for column, unit in enumerate(np.eye(5)):
            falls[:, column] = expected - cosines(model.predict(x * (1 - unit)), other)
            slopes[:, column] = (cosines(model.predict(x + 1e-7 * unit), other) - expected) / 1e-7
        for method, values in [("occlusion", falls), ("gradient", slopes)]:
            found = model.explain(x, method=method, similar_to=other).relevance
            assert_allclose(found, values, atol=1e-5)
        (first, _) = model.score_explanation(x, falls, similar_to=other)
        assert (first.score, first.baseline_score) == (pytest.approx(expected[0]), 0)


@pytest.mark.parametrize("method", METHODS)
def test_a_pixel_is_explained_like_a_seed_that_picks_it(device, images, method):
    model = px.Model(device=device, dtype="f64")
    x = model.conv2d(model.images(2, 7, 6), 4, kernel=3, padding=1, activation="tanh")
    model.conv2d(x, 3, kernel=3, padding=1)
    scores, seed = model.predict(images)[:, :, 5, 2], np.zeros((2, 3, 7, 6))
    seed[:, :, 5, 2] = np.eye(3)[scores.argmax(1)]
    why = model.explain(images, method=method, pixel=(5, 2), **FEW)
    expected = model.explain(images, method=method, output_seed=seed, **FEW).relevance
    assert [own.target for own in why.samples] == list(scores.argmax(1)) and expected.any()
    assert_allclose(why.relevance, expected, atol=1e-12)
    for pixel in [(7, 0), (0, 6), (-2, 0)]:
        with pytest.raises(ArgumentError, match=r"out of range for images of \[7, 6\]"):
            model.explain(images, method=method, pixel=pixel)


@pytest.mark.parametrize("method", ["auto", "integrated_gradients", "occlusion"])
def test_each_token_of_a_reply_is_explained_by_those_before_it(device, data, method):
    model, prompt = px.Model.load_pretrained(data / "gpt2", device=device), [5, 9, 2]
    tokens = prompt + model.generate(prompt, 2, end_tokens=[]).tokens + [7]
    why = model.explain_reply([tokens], 3, method=method, **FEW)
    assert [own.target for own in why.samples] == tokens[3:]
    for row, length in zip(why.relevance, range(3, 6), strict=True):
        alone = model.explain([tokens[:length]], method=method, target=tokens[length], **FEW)
        assert_array_equal(row, np.pad(alone.relevance[0], (0, 6 - length)))
    for length, options in [(0, {}), (6, {}), (3, {"target": 1}), (3, {"position": 0})]:
        with pytest.raises(ArgumentError, match=r"prompt_length|are the targets"):
            model.explain_reply([tokens], length, **options)
    with pytest.raises(ShapeError, match=r"expected \[1, length\]"):
        model.explain_reply([tokens, tokens], 3)


@pytest.mark.parametrize(("activation", "slope"), [("tanh", 1), ("silu", 0.5)])
def test_an_activation_at_zero_passes_on_the_terms_that_cancel(device, activation, slope):
    model = px.Model(device=device, dtype="f64")
    model.dense(model.input([2]), 1, activation=activation, name="layer")
    model.parameters("layer.weight")[:], model.parameters("layer.bias")[:] = [[2, -3]], 0
    found = model.explain([[3.0, 2.0]], method="attn_lrp", output_seed=[[1.0]]).relevance
    np.testing.assert_allclose(found, [[6 * slope, -6 * slope]], 1e-5)


def test_negative_padding_takes_its_share_under_z_plus(device):
    model = px.Model(device=device, dtype="f64")
    model.dense(
        model.pad(model.activation(model.input([2]), "relu"), [0, 1], value=-1), 1, name="l"
    )
    model.parameters("l.weight")[:], model.parameters("l.bias")[:] = [[2, -1, -4]], 0
    options = {"method": "epsilon", "rules": {None: {"rule": "z_plus"}}, "output_seed": [[1.0]]}
    # The terms are 6, -1 and 4, and the positive ones share their sum.
    np.testing.assert_allclose(model.explain([[3.0, 1.0]], **options).relevance, [[5.4, 0]], 1e-5)


def test_cp_lrp_holds_the_weights_of_a_spelled_out_attention(device, rng):
    model = px.Model(device=device, dtype="f64")
    model.matmul(model.softmax(model.input([3, 3])), model.input([3, 3]))
    scores, values, seed = rng.normal(size=(3, 1, 3, 3))
    maps = model.explain((scores, values), method="cp_lrp", output_seed=seed).maps
    weights = np.exp(scores[0]) / np.exp(scores[0]).sum(1, keepdims=True)
    np.testing.assert_allclose(maps, [0 * scores, values * (weights.T @ seed)], 1e-4)


def test_a_layer_keeps_all_positions_if_one_of_its_readers_mixes_them(device, rng):
    model, x = px.Model(device=device, dtype="f64"), rng.normal(size=(1, 4, 3))
    hidden = model.dense(model.sequences(3), 3, name="first")
    model.dense(2 * hidden + hidden[:, ::-1], 1, name="head")
    slopes = model.read_parameter("head.weight") @ model.read_parameter("first.weight")
    found = model.explain(x, method="gradient", position=3).relevance
    np.testing.assert_allclose(found[0], [[1], [0], [0], [2]] * slopes, 1e-12)


@pytest.mark.parametrize("method", [*METHODS, "most_faithful"])
def test_an_empty_batch_and_a_half_type(device, images, method):
    model, _ = cnn(device, "bf16")
    assert model.explain(images[:0], method=method, **FEW).samples == ()
    assert model.score_explanation(images[:0], images[:0]) == ()
    assert np.isfinite(model.explain(images, method=method, patch=3, **FEW).relevance).all()


def test_what_does_not_fit_is_refused(device, images, classifier):
    model, features = cnn(device)
    for error, words, options in [
        (ArgumentError, "noise is -1", {"method": "smooth_grad", "noise": -1}),
        (ArgumentError, "steps is 0", {"method": "smooth_grad", "steps": 0}),
        (ArgumentError, "patch is -1", {"patch": -1}),
        (ArgumentError, "leave gaps", {"method": "occlusion", "patch": 2, "stride": 3}),
        (ArgumentError, "is not an input", {"method": "occlusion", "nodes": [features]}),
        (ArgumentError, "no conditions", {"method": "occlusion", "conditions": {features: [0]}}),
        (ArgumentError, "removal_steps is 0", {"method": "most_faithful", "removal_steps": 0}),
        (ArgumentError, "gamma is -1", {"dense_gamma": -1}),
        (ArgumentError, "combined with a target", {"similar_to": np.ones((1, 3)), "target": 0}),
        (ShapeError, "1 or 2 embeddings", {"similar_to": np.ones((3, 3))}),
        (ShapeError, r"samples of shape \[4\]", {"similar_to": np.ones((1, 4))}),
        (ShapeError, "pixel is set", {"pixel": (0, 0)}),
        (ShapeError, "a baseline", {"method": "occlusion", "baselines": images[:1]}),
    ]:
        with pytest.raises(error, match=words):
            model.explain(images, **options)
    for rules in [{"fc": "gamma"}, {features: {"rule": "gamma"}}]:
        with pytest.raises(TypeError, match="names of layers to options"):
            model.explain(images, rules=rules)
    with pytest.raises(UnsupportedError, match="set feature_map"):
        classifier.explain([[1.0, 2.0]], method="grad_cam")
    with pytest.raises(DataError, match="not finite"):
        model.score_explanation(images, images * np.nan)
    with pytest.raises(ShapeError, match="relevance"):
        model.score_explanation(images, images[:1])
    with pytest.raises(ArgumentError, match="is not an input"):
        model.score_explanation(images, images, nodes=[features])
