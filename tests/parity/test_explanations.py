"""Explanations against Zennit, zennit-crp, Captum and LXT. `pytest -s` shows the errors."""

import json
import subprocess

import numpy as np
import pytest
import timm
import torch
from calling import call, constant, poisoned
from downloads import download
from transformers import AutoTokenizer

import pulsatrix
from bench import attribution_peers, dense_net, lxt_peer, real_samples, zennit_peer
from bench.workload import ROOT
from bench.workloads import cnn

LOW, HIGH = -5.0, 6.0
PROMPT = "The heron stands in the river and waits. At last it catches a"


def load(px, folder, dtype):
    function, path = px.lib.px_model_load_pretrained, str(folder).encode()
    options = px.options("px_pretrained_options", dtype=constant(px, f"dtype_{dtype}"))
    return px.create("px_model *", function, px.device, path, options)


@pytest.fixture(scope="module", params=["dense", "cnn", "resnet18-f32", "resnet18-f64"])
def networks(request, px):
    """Ours, the same in PyTorch and f64, and a batch."""
    torch.manual_seed(0)
    if request.param.startswith("resnet18"):
        folder = download("timm/resnet18.a1_in1k")
        ours, x = load(px, folder, request.param[-3:]), torch.randn(2, 3, 224, 224)
        theirs = timm.create_model(f"local-dir:{folder}", pretrained=True)
        zennit_peer.with_summing_blocks(theirs)
    else:
        network = dense_net.NETWORK if request.param == "dense" else cnn.NETWORK
        ours, theirs = network.our_model(px), network.pytorch_model()
        x = torch.randn(4, *network.sample_shape)
    yield ours, theirs.double().eval(), x
    call(px, "model_free", ours)


def explain(px, model, x, **fields):
    relevance, options = poisoned(x), px.options("px_explain_options", **fields)
    call(px, "model_explain", model, x, 1, options, relevance, 1, None, 0)
    return relevance


def expect_same_maps(found, expected):
    errors = (found - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)
    print(f"error over the map's norm: {errors.max():.2g}")
    assert errors.max() <= 1e-3


@pytest.mark.parametrize("name", zennit_peer.COMPOSITES)
def test_composites(px, networks, name):
    ours, theirs, x = networks
    found = explain(px, ours, x, method=constant(px, f"explain_{name}"), low=LOW, high=HIGH)
    composite = zennit_peer.composite(name, LOW, HIGH)
    expect_same_maps(found, zennit_peer.explain(theirs, composite, x.double()))


@pytest.mark.parametrize("name", zennit_peer.RULES)
def test_one_rule_everywhere(request, px, networks, name):
    if name in ("z_box", "flat") and "resnet18-f32" in request.node.name:
        # Meant for inputs, these give relevance to sums near 0 too. Dividing by those needs f64.
        pytest.skip("ill-conditioned in f32")
    ours, theirs, x = networks
    rule = px.options("px_lrp_options", rule=constant(px, f"lrp_rule_{name}"), low=LOW, high=HIGH)
    layers, rules = px.ffi.new("char *[]", [px.null]), px.ffi.new("px_lrp_options *[]", [rule])
    fields = {"method": px.lib.PX_EXPLAIN_EPSILON, "layers": layers, "rules": rules}
    found = explain(px, ours, x, rule_count=1, **fields)
    composite = zennit_peer.one_rule(name, LOW, HIGH)
    expect_same_maps(found, zennit_peer.explain(theirs, composite, x.double()))


@pytest.mark.parametrize("method", ["attnlrp", "cp-lrp"])
@pytest.mark.parametrize(
    ("name", "model_type"),
    [("openai-community/gpt2", "gpt2"), ("HuggingFaceTB/SmolLM2-135M-Instruct", "llama")],
)
def test_language_models(name, model_type, method):
    folder = download(name)
    command = ["explain", "--model", folder, "--prompt", PROMPT, "--rule", method, "--json"]
    output = subprocess.run([ROOT / "build" / "lm", *command], check=True, capture_output=True)
    result = json.loads(output.stdout.splitlines()[-1])
    assert result["tokens"] == AutoTokenizer.from_pretrained(folder).encode(PROMPT)
    expected = lxt_peer.apart(
        lxt_peer.explain_tokens, folder, model_type, method, [result["tokens"]]
    )
    expect_same_maps(torch.tensor([result["relevance"]]), torch.from_numpy(expected))


def photographs(model):
    paths = [own for own in real_samples.photographs() if own.stem in ("chelsea", "coffee")]
    return np.concatenate([real_samples.prepared(model, path) for path in paths])


@pytest.fixture(scope="module")
def resnet():
    """Ours in f32, the same in PyTorch and f64, and two photographs."""
    folder = download("timm/resnet18.a1_in1k")
    ours = pulsatrix.Model.load_pretrained(folder)
    theirs = timm.create_model(f"local-dir:{folder}", pretrained=True)
    theirs = zennit_peer.with_summing_blocks(theirs).double().eval()
    return ours, theirs, torch.from_numpy(photographs(ours)).double()


def explained(model, x, **options):
    return torch.from_numpy(model.explain(x.numpy(), **options).relevance)


def test_grad_cam(resnet):
    ours, theirs, x = resnet
    expected = attribution_peers.grad_cam(theirs, theirs.layer4, x)
    expect_same_maps(explained(ours, x, method="grad_cam"), expected)


def test_occlusion(resnet):
    ours, theirs, x = resnet
    found = explained(ours, x, method="occlusion", patch=80, stride=60)
    expect_same_maps(found, attribution_peers.occlusion(theirs, x, 80, 60))


def test_integrated_gradients_and_smooth_grad(resnet):
    """In f64, since a ReLU that rounding has switched changes a gradient too much."""
    (_, theirs, x), noise = resnet, np.zeros((4, *resnet[2].shape))
    ours = pulsatrix.Model.load_pretrained(download("timm/resnet18.a1_in1k"), dtype="f64")
    found = explained(ours, x, method="integrated_gradients", steps=4)
    expect_same_maps(found, attribution_peers.integrated_gradients(theirs, x, 4))

    for copy, out in enumerate(noise):
        pulsatrix.ops.random_normal(0, 0x80000010, copy, 0, 0.0, 0.15, out=out)
    noise *= np.ptp(x.numpy(), axis=(1, 2, 3), keepdims=True)
    expected = attribution_peers.smooth_grad(theirs, x, torch.from_numpy(noise).transpose(0, 1))
    expect_same_maps(explained(ours, x, method="smooth_grad", steps=4), expected)


@pytest.mark.parametrize("name", ["epsilon_plus_flat", "epsilon_gamma_box"])
def test_conditions(resnet, name):
    ours, theirs, x = resnet
    layers = {"layer4.1.bn2": range(0, 512, 7), "layer3.0.conv1": [3, 50, 51, 200]}
    conditions = {ours.find_node(layer): channels for layer, channels in layers.items()}
    found = explained(ours, x, method=name, low=LOW, high=HIGH, conditions=conditions)
    rules = zennit_peer.composite(name, LOW, HIGH)
    lists = {layer: list(channels) for layer, channels in layers.items()}
    expect_same_maps(found, attribution_peers.conditional(theirs, rules, x, lists))


def test_bert():
    folder = download("dslim/bert-base-NER")
    texts = [real_samples.texts()[1], "Ada Lovelace was born in London"]
    inputs = tuple(pulsatrix.Tokenizer(folder).encode_batch(texts))
    found = pulsatrix.Model.load_pretrained(folder).explain(inputs).relevance
    arguments = folder, "bert", "attnlrp", inputs[0].tolist(), inputs[1].tolist()
    expected = lxt_peer.apart(lxt_peer.explain_tokens, *arguments)
    expect_same_maps(torch.from_numpy(found), torch.from_numpy(expected))


def test_vit():
    folder = download("google/vit-base-patch16-224")
    model = pulsatrix.Model.load_pretrained(folder)
    x = photographs(model)
    expected = lxt_peer.apart(lxt_peer.explain_images, folder, x, (1.0, 0.05))
    expect_same_maps(torch.from_numpy(model.explain(x).relevance), torch.from_numpy(expected))
