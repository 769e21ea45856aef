"""ONNX files, against the reference evaluator of the onnx package."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx.inliner import inline_local_functions
from onnx.reference import ReferenceEvaluator
from onnx_samples import FORMULAS, SAMPLES, on_sequences, parse

import pulsatrix as px
from pulsatrix.constants import PASS_INFERENCE
from pulsatrix.errors import DataError, FormatError, ShapeError, UnsupportedError

FUSED = {
    "padding": ["layer_norm", "dense", "attention", "gelu"],
    "causal": ["attention"],
    "factor on the keys": ["attention"],
    "next key too": ["softmax"],
    "soft mask": ["softmax"],
    "images": ["batch_norm", "silu"],
}


def load(model, device):
    return px.Model.load_onnx(model.SerializeToString(), device=device)


def sequences(rng, batch, length):
    x = rng.normal(size=(batch, length, 4)).astype(np.float32)
    x[:, 0, 0] = 0  # Each sample keeps a key.
    return x


def reference(model, x):
    return ReferenceEvaluator(inline_local_functions(model)).run(None, {"x": x})[0]


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_predicts_at_any_size_also_after_saving(name, device, rng, tmp_path):
    model = load(file := SAMPLES[name](), device)
    assert all(f" {layer} " in model.describe() for layer in FUSED.get(name, []))
    model.save(tmp_path / "checkpoint")
    model.save_onnx(tmp_path / "again.onnx")
    onnx.checker.check_model(tmp_path / "again.onnx", full_check=True)
    stored = px.Model.load(tmp_path / "checkpoint", device=device)
    again = px.Model.load_onnx(tmp_path / "again.onnx", device=device)
    for x in [sequences(rng, 2, 5), sequences(rng, 3, 6)]:
        found = model.predict(x)
        np.testing.assert_allclose(found, reference(file, x), 1e-4, 1e-5, strict=True)
        np.testing.assert_array_equal(stored.predict(x), found)
        np.testing.assert_allclose(again.predict(x), found, 1e-4, 1e-5)


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_has_its_gradient_and_an_explanation(name, device, rng):
    model, x = load(file := SAMPLES[name](), device), sequences(rng, 2, 5) + np.float32(0.013)
    seed = rng.normal(size=model.forward(x, flags=PASS_INFERENCE).shape)
    model.backward(seed, gradient := px.Tensor.zeros(x.shape, device=device))
    step = np.float32(1e-3 * rng.normal(size=x.shape))
    above, below = ((reference(file, x + own) * seed).sum() for own in (step, -step))
    assert (gradient.numpy() * step).sum() == pytest.approx((above - below) / 2, 1e-2)
    relevance = model.explain(x).relevance
    assert np.isfinite(relevance).all() and relevance.any()


@pytest.mark.parametrize(
    ("layer", "edit"),
    [(layer, edit) for layer, (_, edits) in FORMULAS.items() for edit in [None, *edits]],
    ids=str,
)
def test_a_formula_is_fused_and_a_near_miss_keeps_its_values(layer, edit, device, rng):
    body, x = FORMULAS[layer][0], sequences(rng, 2, 5)
    model = load(file := on_sequences(body.replace(*edit) if edit else body, gain=(4,)), device)
    assert (f" {layer} " in model.describe()) == (edit is None)
    np.testing.assert_allclose(model.predict(x), reference(file, x), 1e-4, 1e-5)


@pytest.mark.parametrize("op", ["ScatterND", "ScatterElements"])
@pytest.mark.parametrize("kind", ["float", "int64"])
def test_the_last_update_of_a_position_wins(device, rng, tmp_path, op, kind):
    shape = "n, 1" if op == "ScatterND" else "n"
    text = f"""model ({kind}[m] x, int64[{shape}] at, {kind}[n] new) => ({kind}[] y) {{
        y = {op}(x, at, new) }}"""
    model, dtype = load(parse(text), device), np.float32 if kind == "float" else np.int64
    model.save_onnx(tmp_path / "again.onnx")
    for count in (0, 1, 9, 3000):
        x, at = np.arange(50, dtype=dtype), rng.integers(-9, 9, count)
        new, expected = rng.integers(1 << 60, size=count).astype(dtype), x.copy()
        for position, value in zip(at, new, strict=True):
            expected[position] = value
        inputs = x, at[:, None] if op == "ScatterND" else at, new
        for each in (model, px.Model.load_onnx(tmp_path / "again.onnx", device=device)):
            np.testing.assert_array_equal(each.predict(inputs), expected)


def test_an_update_that_is_overwritten_gets_no_gradient(device):
    text = "model (float[4] x, float[3] new) => (float[] y) { y = ScatterND(x, at, new) }"
    model = load(parse(text, at=[[1], [1], [2]]), device)
    model.forward((np.zeros(4), np.ones(3)), flags=PASS_INFERENCE)
    gradients = tuple(px.Tensor.zeros([size], device=device) for size in (4, 3))
    model.backward(np.arange(1.0, 5), gradients)
    assert [own.numpy().tolist() for own in gradients] == [[1, 0, 0, 4], [0, 2, 3]]


def test_a_scale_that_changes_no_size_copies_the_input(device, rng, tmp_path):
    body = 'y = Resize <mode = "linear"> (x, , scales)'
    model = load(file := on_sequences(body, scales=np.float32([1, 1.125, 1.125])), device)
    short, long = sequences(rng, 1, 7), sequences(rng, 1, 16)
    np.testing.assert_array_equal(model.predict(short), short)
    np.testing.assert_allclose(model.predict(long), reference(file, long), 1e-4, 1e-5)

    model = load(file := on_sequences(body, scales=np.float32([1, 1.25, 1])), device)
    model.save_onnx(tmp_path / "again.onnx")
    again = px.Model.load_onnx(tmp_path / "again.onnx", device=device)
    np.testing.assert_allclose(again.predict(short), reference(file, short), 1e-4, 1e-5)


@pytest.mark.parametrize("scales", [[1, 1.125, 2], [1, 2, 1.125], [1, 1.125, 1.25]])
def test_an_axis_that_keeps_its_size_is_resampled_after_exporting(device, rng, tmp_path, scales):
    body = 'y = Resize <mode = "linear"> (x, , scales)'
    load(file := on_sequences(body, scales=np.float32(scales)), device).save_onnx(
        path := tmp_path / "again.onnx"
    )
    x = sequences(rng, 2, 7)
    found = px.Model.load_onnx(path, device=device).predict(x)
    np.testing.assert_allclose(found, reference(file, x), 1e-4, 1e-5, strict=True)


@pytest.mark.parametrize("shape", ["1, 1, 7, 20", "1, 1, 7, 14", "1, 1, rows, cols"])
def test_sizes_that_were_rounded_to_keep_the_aspect_ratio_are_not_exported(device, tmp_path, shape):
    text = f"""model (float[{shape}] x) => (float[] y) {{
        y = Resize <axes = [2, 3], keep_aspect_ratio_policy = "not_larger"> (x, , , sizes) }}"""
    model = load(parse(text, sizes=np.int64([7, 7])), device)
    with pytest.raises(UnsupportedError, match="keeps the aspect ratio"):
        model.save_onnx(tmp_path / "again.onnx")


@pytest.mark.skipif(sys.platform != "linux", reason="It reads the peak memory from /proc.")
def test_a_file_and_its_weights_are_not_in_memory_together(rng, tmp_path):
    weight = rng.standard_normal((4, 4 << 20), np.float32)
    onnx.save(on_sequences("y = MatMul(x, w)", w=weight), path := tmp_path / "large.onnx")
    script = f"""if True:
        import pathlib, re, pulsatrix
        status = pathlib.Path("/proc/self/status")
        peak = lambda: 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", status.read_text())[1])
        device, before = pulsatrix.Device("cpu"), peak()
        pulsatrix.Model.load_onnx({str(path)!r}, device=device)
        print(peak() - before)"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    growth = int(subprocess.check_output([sys.executable, "-c", script], env=environment))
    assert 0.9 * weight.nbytes < growth < 1.3 * weight.nbytes
    np.testing.assert_array_equal(px.Model.load_onnx(path).read_parameter(), weight.ravel())


@pytest.mark.parametrize("channels", [2, 400, 1000])
def test_the_sums_of_an_integer_convolution_are_exact(device, rng, channels):
    text = f"""model (uint8[1, {channels}, 8, 8] x) => (int32[] y) {{
        y = ConvInteger(x, w, , zero) }}"""
    x = rng.integers(200, 256, (1, channels, 8, 8), np.uint8)
    w = rng.integers(-128, 0, (16, channels, 3, 3), np.int8)
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(np.int64), (3, 3), (2, 3))
    expected = np.einsum("bcyxij,ocij->boyx", windows, w.astype(np.int64) - 100)
    found = load(parse(text, w=w, zero=np.int8(100)), device).predict(x)
    np.testing.assert_array_equal(found, expected)
    floats = text.replace("int32[] y", "float[] z").replace("zero)", "zero) z = Cast <to = 1> (y)")
    assert load(parse(floats, w=w, zero=np.int8(100)), device).describe().count(" conv2d ") == 1


def test_top_k_of_an_early_opset_has_k_as_an_attribute(device, rng):
    model, x = load(on_sequences("y, at = TopK <k = 2> (x)", 9), device), sequences(rng, 2, 3)
    np.testing.assert_array_equal(model.predict(x), np.sort(x)[..., :1:-1])


@pytest.mark.parametrize("repeats", [[0, 2], [2, 0]])
def test_a_tile_may_repeat_an_axis_zero_times(device, repeats):
    text, x = "model (float[2, 3] x) => (float[] y) { y = Tile(x, repeats) }", np.ones((2, 3))
    assert load(parse(text, repeats=repeats), device).predict(x).shape == np.tile(x, repeats).shape


def test_the_last_layer_is_fine_tuned_under_the_files_names(device, quadrants, rng):
    text = """model (float[n, 2] x) => (int64[n] label, float[n, 2] logits) {
        a = Gemm(x, first, shift)  h = Relu(a)  b = MatMul(h, last)  logits = Add(b, bias)
        label = ArgMax <axis = 1, keepdims = 0> (logits) }"""
    shapes = {"first": (2, 32), "shift": (32,), "last": (32, 2), "bias": (2,)}
    arrays = {name: rng.normal(size=own).astype(np.float32) for name, own in shapes.items()}
    model, (x, y) = load(parse(text, **arrays), device), quadrants
    assert [model.input_name(), model.output_name(), model.output_name(1)] == [
        "x",
        "label",
        "logits",
    ]
    np.testing.assert_equal(
        {own: model.read_parameter(own) for own in model.parameter_names()}, arrays
    )
    model.freeze("first")
    model.freeze("shift")
    model.fit(
        px.Optimizer(device=device, learning_rate=0.1),
        "cross_entropy",
        x,
        y,
        epochs=40,
        batch_size=64,
    )
    np.testing.assert_array_equal(model.read_parameter("first"), arrays["first"])
    labels = model.predict(x)
    assert labels.dtype == np.int64 and (labels == y).mean() > 0.9


def test_a_batch_norm_keeps_the_share_of_its_mean_that_the_momentum_names(device, rng):
    body, ones = (
        "y = BatchNormalization<momentum = 0.75>(x, gain, shift, mean, var)",
        np.ones(4, "f"),
    )
    arrays = dict.fromkeys(["gain", "shift", "mean", "var"], ones)
    model = load(parse(f"model (float[n, 4] x) => (float[n, 4] y) {{ {body} }}", **arrays), device)
    model.forward(x := rng.normal(size=(5, 4)))
    np.testing.assert_allclose(model.read_parameter("mean"), 0.75 + 0.25 * x.mean(0), 1e-5)


@pytest.mark.parametrize("exporter", ["older", "newer"])
def test_a_renamed_weight_answers_to_its_modules_name(exporter, device, rng, tmp_path):
    file, x = on_sequences("y = MatMul(x, val_9)", val_9=(4, 3)), sequences(rng, 2, 3)
    if exporter == "older":
        file.graph.node[0].name = "/block/q_proj/MatMul"
    else:
        scopes = str(["", "block", "block.q_proj", "linear"])
        file.graph.node[0].metadata_props.add(key="pkg.torch.onnx.name_scopes", value=scopes)
    model = load(file, device)
    model.freeze("block.q_proj")
    assert "of which 0 are trained" in model.describe()
    model.add_lora(["q_proj"], rank=2)
    model.parameters("block.q_proj.lora_B.weight")[:] = np.ones((3, 2))
    model.save(tmp_path / "checkpoint")
    model.save_adapter(tmp_path / "adapter")
    (fresh := load(file, device)).load_adapter(tmp_path / "adapter")
    for copy in (fresh, px.Model.load(tmp_path / "checkpoint", device=device)):
        np.testing.assert_array_equal(copy.predict(x), model.predict(x))


def test_an_input_that_decides_a_shape_is_part_of_the_plan(device):
    text = "model (float[6] x, int64[2] shape) => (float[] y) { y = Reshape(x, shape) }"
    model, x = load(parse(text), device), np.arange(6)
    for shape in [(2, 3), (-1, 2), (2, 3)]:
        np.testing.assert_array_equal(model.predict((x, np.array(shape))), x.reshape(shape))
    assert model.summarize().plans_compiled == 2
    with pytest.raises(ShapeError, match=r"cannot be reshaped to \[4, 2\]"):
        model.predict((x, np.array([4, 2])))


def test_an_index_out_of_range_does_not_reach_another_row(device):
    text = """model (float[2, 2] x, int64[2, 1] at) => (float[] y) {
        y = GatherElements <axis = 1> (x, at) }"""
    with pytest.raises(DataError):
        load(parse(text), device).predict((np.eye(2), np.array([[2], [0]])))


@pytest.mark.parametrize("largest", [64, 127])
@pytest.mark.parametrize(("rows", "cols"), [(1, 37), (5, 37), (70, 37), (9, 304)])
def test_a_quantized_product_takes_the_integer_kernel(device, rng, rows, cols, largest):
    """Weights of up to 64 have a kernel of their own on the CPU."""
    text = """model (float[n, 96] x) => (float[] y) { q, scale, zero = DynamicQuantizeLinear(x)
        sums = MatMulInteger(q, w, zero)  floats = Cast <to = 1> (sums)  both = Mul(scale, scales)
        y = Mul(floats, both) }"""
    w = rng.integers(-largest, largest + 1, (96, cols), np.int8)
    w[:, :2] = [largest, -largest]
    scales, x = 2.0 ** rng.integers(-9, -3, cols), rng.normal(1, 1, (rows, 96))
    model = load(file := parse(text, w=w, scales=scales.astype(np.float32)), device)
    assert "dense q8_0" in model.describe()
    # Each input is rounded by at most half of a step, which spans 1 / 127 of the row's largest.
    bound = np.abs(x).max(1, keepdims=True) / 254 * np.linalg.norm(w * scales, axis=0)
    for each in (model, load(file, px.Device("cpu", simd="portable"))):
        assert (np.abs(each.predict(x) - x @ (w * scales)) < 3 * bound).all()
    x[0, 40] = np.nan
    np.testing.assert_array_equal(np.isnan(model.predict(x)).all(1), np.arange(rows) == 0)


def test_a_weight_that_is_kept_packed_follows_its_changes(device, rng):
    model, x = load(on_sequences("y = MatMul(x, w)", w=(4, 19)), device), sequences(rng, 2, 8)
    for _ in range(2):
        np.testing.assert_allclose(model.predict(x), x @ model.read_parameter("w"), 1e-5, 1e-6)
        model.train_step(
            px.Optimizer(device=device, learning_rate=0.5), "mse", x, np.ones((2, 8, 19))
        )


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        ("a = NonZero(x) b = my.Own(x) y = Det(x)", UnsupportedError, "Det, NonZero, my.Own$"),
        ("y = Relu <slope = 2> (x)", UnsupportedError, 'Relu node "y".*attribute "slope"'),
        ("s = Cast <to = 7> (x) y = Reshape(x, s)", UnsupportedError, "Reshape.*from data"),
        ("y = Cast <to = 8> (x)", UnsupportedError, "string"),
        ("y = Add(x, nothing)", FormatError, '"nothing"'),
        ("y = Transpose <perm = [0, 0, 1]> (x)", FormatError, "a permutation"),
        ("y = DequantizeLinear <axis = 2, block_size = 2> (x, [1, 2])", FormatError, "axis 2"),
        ("y = local.Again(x)", UnsupportedError, "nest more than 16"),
    ],
)
def test_a_refusal_names_its_cause(device, body, error, message):
    again = '<domain: "local", opset_import: ["": 20]> Again (a) => (b) { b = local.Again(a) }'
    with pytest.raises(error, match=message):
        load(on_sequences(body, functions=again), device)


def test_no_truncated_or_foreign_file_loads(device, data):
    content = SAMPLES["indices"]().SerializeToString()
    for length in range(content.rindex(b"local") - 10):
        with pytest.raises(FormatError):
            px.Model.load_onnx(content[:length], device=device)
    with pytest.raises(FormatError, match="a JPEG picture, expected an ONNX model"):
        px.Model.load_onnx(data / "orange.jpg", device=device)


def test_external_data_must_lie_within_the_folder(device, rng, tmp_path):
    file, x, path = SAMPLES["causal"](), sequences(rng, 1, 3), tmp_path / "folder" / "model.onnx"
    expected = load(file, device).predict(x)
    path.parent.mkdir()
    onnx.save(file, path, save_as_external_data=True, location="weights", size_threshold=0)
    np.testing.assert_array_equal(px.Model.load_onnx(path, device=device).predict(x), expected)
    with pytest.raises(UnsupportedError, match="load the model from its path"):
        px.Model.load_onnx(path.read_bytes(), device=device)
    (path.parent / "weights").rename(tmp_path / "outside")
    (path.parent / "weights").symlink_to(tmp_path / "outside")
    with pytest.raises(FormatError, match="outside the folder"):
        px.Model.load_onnx(path, device=device)
    path.write_bytes(path.read_bytes().replace(b"weights", b"../abcd"))
    with pytest.raises(FormatError, match="outside the folder"):
        px.Model.load_onnx(path, device=device)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_language_model_is_exported_with_its_variable_sizes(name, device, data, tmp_path):
    model, path = px.Model.load_pretrained(data / name, device=device), tmp_path / "model.onnx"
    model.set_metadata("purpose", "a test")
    model.save_onnx(path)
    onnx.checker.check_model(file := onnx.load(path), full_check=True)
    dims = file.graph.input[0].type.tensor_type.shape.dim
    assert [own.dim_param for own in dims] == ["batch", "length"]
    tokens = np.arange(10, dtype=np.int32).reshape(2, 5)
    expected = ReferenceEvaluator(file).run(None, {model.input_name(): tokens})[0]
    np.testing.assert_allclose(model.predict(tokens), expected, 1e-4, 1e-5)
    assert px.Model.load_onnx(path, device=device).get_metadata("purpose") == "a test"
