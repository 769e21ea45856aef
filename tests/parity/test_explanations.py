"""Explanations against Zennit and LXT. `pytest -s` shows the errors that were measured."""

import json
import subprocess
from pathlib import Path

import pytest
import timm
import torch
from calling import call, constant, poisoned
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from bench import dense_net, lxt_peer, zennit_peer
from bench.workload import ROOT
from bench.workloads import cnn

LOW, HIGH = -5.0, 6.0
PROMPT = "The heron stands in the river and waits. At last it catches a"


def download(name):
    try:
        return Path(snapshot_download(name, allow_patterns=["*.json", "model.safetensors"]))
    except OSError as error:
        pytest.skip(f"{name} is neither cached nor within reach: {error}")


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
