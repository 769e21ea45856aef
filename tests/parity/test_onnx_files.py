"""Imported models against ONNX Runtime and PyTorch, and exported ones against ONNX Runtime."""

import sys

import numpy as np
import onnx
import onnx_models
import onnxruntime
import pytest
import timm
import torch
import transformers
from huggingface_hub import hf_hub_download
from skl2onnx import to_onnx
from sklearn.datasets import load_digits
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, normalize

import pulsatrix as px
from bench.workload import ROOT
from pulsatrix.constants import PASS_INFERENCE

sys.path.append(str(ROOT / "tests" / "python"))
from random_graphs import ALL, Graph

# The older exporter has no torch.diff, with which transformers looks for packed sequences.
NEEDS_DYNAMO = {"gpt2-unmasked", "whisper-decoder"}
CASES = [
    (name, exporter)
    for name in onnx_models.BUILDERS
    for exporter in ("script-14", "dynamo")
    if exporter == "dynamo" or name not in NEEDS_DYNAMO
]
# The others add a bias for each pair of positions, which the kernel does not take.
FUSED_ATTENTION = ("bert", "roberta", "gpt2", "llama", "vit", "torch", "whisper", "wav2vec2", "seg")


def runtime(path, inputs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(str(path), options)
    dtypes = {"tensor(float)": np.float32, "tensor(int32)": np.int32}
    pairs = zip(session.get_inputs(), inputs, strict=True)
    return session.run(None, {own.name: np.asarray(x, dtypes.get(own.type)) for own, x in pairs})


def expect_close(found, expected, tolerance=1e-4, least_scale=0):
    assert found.shape == expected.shape
    scale = max(np.abs(expected).max(initial=0), least_scale)
    np.testing.assert_allclose(found, expected, 0, tolerance * scale)


def layers(model):
    lines = model.describe().splitlines()
    start, end = lines[0].index("Layer"), lines[0].index("Reads")
    return " ".join(
        line[start:end] if line[start - 1] == " " else line for line in lines[1:-2]
    ).split()


def check_export(model, inputs, path, tolerance=1e-4, least_scale=0):
    model.save_onnx(path)
    onnx.checker.check_model(path, full_check=True)
    for found, expected in zip(runtime(path, inputs), model.predict_all(inputs), strict=True):
        expect_close(found, expected, tolerance, least_scale)


@pytest.fixture(scope="module", params=CASES, ids="-".join)
def exported(request, tmp_path_factory):
    name, exporter = request.param
    module, make, axes = onnx_models.build(name)
    path = tmp_path_factory.mktemp("onnx") / "model.onnx"
    onnx_models.export(module, make(0), axes, path, exporter)
    return name, module, path, px.Model.load_onnx(path), tuple(own.numpy() for own in make(1))


def test_outputs_equal_the_runtimes_at_another_size(exported):
    _, _, path, model, inputs = exported
    expect_close(model.predict(inputs), runtime(path, inputs)[0])


def test_fused_layers_are_found(exported):
    name, _, _, model, _ = exported
    found = layers(model)
    assert ("attention" in found) == name.startswith(FUSED_ATTENTION)
    # wav2vec2 divides one weight by its norm.
    spelled = {"t5": {"softmax"}, "swin": {"softmax"}, "wav2vec2": {"sqrt"}}.get(name, set())
    assert {"erf", "sqrt", "softmax"} & set(found) <= spelled


@pytest.mark.parametrize(
    "method", ["auto", "grad_cam", "integrated_gradients", "smooth_grad", "occlusion"]
)
def test_every_method_explains_it(exported, method):
    name, _, _, model, inputs = exported
    if method == "grad_cam" and name.startswith(("lstm", "gru")):
        with pytest.raises(px.errors.UnsupportedError, match="set feature_map"):
            model.explain(inputs, method=method)
        return
    options = {"steps": 1, "removal_steps": 1, "patch": -(-max(inputs[0].shape[1:]) // 2)}
    options |= {"pixel": (1, 1)} if len(model.output_shape()) == 4 else {}
    relevance = model.explain(inputs, method=method, **options).relevance
    # Grad-CAM keeps only what speaks for the class, which in a random model may be nothing.
    assert np.isfinite(relevance).all() and (relevance.any() or method == "grad_cam")
    assert np.isfinite(model.score_explanation(inputs, relevance, **options)[0].gain)


def test_gradients_equal_pytorchs(exported):
    _, module, _, model, inputs = exported
    given = [torch.tensor(own, requires_grad=own.dtype.kind == "f") for own in inputs]
    output = module(*given)
    seed = torch.randn_like(output)
    module.zero_grad()
    output.backward(seed)
    model.forward(inputs, flags=PASS_INFERENCE)
    gradients = tuple(px.Tensor.zeros(own.shape) for own in inputs)
    model.backward(seed.numpy(), gradients)
    pairs = [(own, tensor.grad) for own, tensor in zip(gradients, given, strict=True)]
    # An exporter folds batch norm into the weights of convolutions, which then mean something else.
    for name, own in module.named_parameters():
        if name in model.parameter_names() and np.array_equal(model.read_parameter(name), own.data):
            pairs.append((model.gradient(name), own.grad))
    pairs = [(own.numpy(), expected.numpy()) for own, expected in pairs if expected is not None]
    assert pairs
    # Some gradients are 0 but for rounding, such as that of the keys' bias.
    least_scale = 1e-3 * max(np.abs(expected).max() for _, expected in pairs)
    for found, expected in pairs:
        expect_close(found, expected, 2e-3, least_scale)


def test_the_default_explanation_works(exported):
    _, _, _, model, inputs = exported
    output = model.predict(inputs)
    options = {} if output.ndim in (2, 3) else {"output_seed": np.ones_like(output)}
    relevance = model.explain(inputs, **options).relevance
    assert relevance.shape == inputs[0].shape and np.isfinite(relevance).all() and relevance.any()


def test_a_checkpoint_and_an_export_hold_the_same_model(exported, tmp_path):
    _, _, _, model, inputs = exported
    model.save(tmp_path / "checkpoint")
    expected = model.predict(inputs)
    np.testing.assert_array_equal(px.Model.load(tmp_path / "checkpoint").predict(inputs), expected)
    check_export(model, inputs, tmp_path / "again.onnx")
    expect_close(px.Model.load_onnx(tmp_path / "again.onnx").predict(inputs), expected)


def sentences():
    tokenizer = transformers.AutoTokenizer.from_pretrained("Xenova/all-MiniLM-L6-v2")
    texts = ["A cat sleeps.", "The library loads the model that its user already has.", "Yes"]
    encoded = tokenizer(texts, padding=True, return_tensors="np")
    return tuple(encoded[key] for key in ("input_ids", "attention_mask", "token_type_ids"))


def test_the_published_sentence_encoder():
    path, inputs = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), sentences()
    expect_close(px.Model.load_onnx(path).predict(inputs), runtime(path, inputs)[0], 1e-5)


def test_its_quantized_file_is_as_near_to_the_floats_as_in_the_runtime():
    """The runtime has one scale for all of a layer's input, and the kernel one for every 32."""
    files = ["onnx/model.onnx", "onnx/model_quantized.onnx"]
    paths, inputs = [hf_hub_download("Xenova/all-MiniLM-L6-v2", own) for own in files], sentences()
    floats, theirs = (runtime(path, inputs)[0] for path in paths)
    model = px.Model.load_onnx(paths[1])
    assert layers(model).count("q8_0") == 39
    states = (floats, theirs, model.predict(inputs))
    floats, theirs, ours = (normalize((own * inputs[1][..., None]).sum(1)) for own in states)
    their_cosines = (theirs * floats).sum(1)
    assert ((ours * floats).sum(1) >= their_cosines).all()
    assert ((ours * theirs).sum(1) >= their_cosines).all()
    assert model.explain(inputs).relevance[1].all()


@pytest.mark.filterwarnings("ignore:Stochastic Optimizer")
@pytest.mark.parametrize("classes", [2, 10])
def test_a_network_of_scikit_learn(classes, tmp_path):
    x, y = load_digits(n_class=classes, return_X_y=True)
    x, path = x.astype(np.float32), tmp_path / "model.onnx"
    network = MLPClassifier((16,), max_iter=20, random_state=0)
    pipeline = make_pipeline(StandardScaler(), network).fit(x, y + 5)
    onnx.save(to_onnx(pipeline, x[:1]), path)
    model = px.Model.load_onnx(path)
    (labels, probabilities), (expected, tables) = model.predict_all(x), runtime(path, [x])
    np.testing.assert_array_equal(labels, expected, strict=True)
    expect_close(probabilities, np.array([list(table.values()) for table in tables]))
    assert model.explain(x[:3]).relevance.any(axis=1).all()


@pytest.mark.parametrize("exporter", ["script-17", "dynamo"])
@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "openai-community/gpt2"])
def test_an_import_explains_as_the_folder_does(name, exporter, tmp_path):
    if "gpt2" in name:
        whole = transformers.GPT2LMHeadModel.from_pretrained(name)
        module = onnx_models.Named(whole, "input_ids", "attention_mask", use_cache=False)
        inputs = [torch.tensor([[464, 3139, 286, 4881, 318]] * 2), torch.ones(2, 5, dtype=int)]
        axes = [onnx_models.TEXT] * 2
    else:
        module = timm.create_model(f"hf-hub:{name}", pretrained=True)
        inputs, axes = [torch.randn(2, 3, 224, 224)], [onnx_models.BATCH]
    onnx_models.export(module.eval(), inputs, axes, tmp_path / "model.onnx", exporter)
    inputs = tuple(own.numpy() for own in inputs)
    folder = px.Model.load_pretrained(
        hf_hub_download(name, "config.json").removesuffix("config.json")
    )
    found = px.Model.load_onnx(tmp_path / "model.onnx").explain(inputs).relevance
    expect_close(found, folder.explain(inputs[0]).relevance, 1e-3)


@pytest.mark.parametrize("seed", range(60))
def test_the_export_of_a_random_graph(seed, tmp_path):
    graph = Graph(px.Model(), seed, ALL)
    for inputs in graph.batches:
        check_export(graph.model, inputs, tmp_path / "model.onnx", least_scale=1)


@pytest.mark.parametrize("name", ["gpt2", "llama", "mamba", "rwkv"])
def test_the_export_of_a_language_model(name, tmp_path):
    model = px.Model.load_pretrained(ROOT / "tests" / "data" / name)
    check_export(model, (np.arange(14, dtype=np.int32).reshape(2, 7),), tmp_path / "model.onnx")
