"""AttnLRP on GPT-2, for the largest logit after a prompt."""

from functools import partial

from bench import gpt2, lxt_peer, torch_device, torch_ways
from bench.abi import pulsatrix
from bench.arrays import empty
from bench.torch_ways import EAGER, ONEDNN, Way
from bench.workload import Case, Contender, Settings, Trial, Workload, repeating

TOKENS = 64


def ours(settings: Settings, _: Case) -> Trial:
    px, sizes = pulsatrix(settings), gpt2.sizes(settings)
    lib, model, relevance = px.lib, gpt2.our_model(px, sizes), empty(1, TOKENS)
    tokens, out = px.place(sizes.tokens(1, TOKENS)), px.place(relevance)
    options = px.options("px_explain_options", method=lib.PX_EXPLAIN_ATTN_LRP)
    arguments = (model, tokens, 1, options, out, 1, px.null, 0)
    explain = repeating(lambda: px.check(lib.px_model_explain(*arguments)))
    return px.writing_to(relevance, out, explain)


def set_up(way: Way) -> None:
    torch_ways.set_up(way)
    lxt_peer.patch("gpt2", "attnlrp")
    if way.onednn:
        from torch.nn import functional
        from transformers.pytorch_utils import Conv1D

        # GPT-2's dense layers are a class of their own, which does not call `linear`.
        Conv1D.forward = lambda layer, x: functional.linear(x, layer.weight.T, layer.bias)


def lxt(settings: Settings, _: Case) -> Trial:
    import torch

    sizes = gpt2.sizes(settings)
    model = gpt2.transformers_model(sizes, "cpu", torch.float32).eval().requires_grad_(False)
    tokens = torch.from_numpy(sizes.tokens(1, TOKENS))
    return torch_device.trial(settings, lambda: lxt_peer.relevance(model, tokens))


def case(sizes: gpt2.Sizes) -> Case:
    # After the last attention, only the last position matters.
    tail = sizes.vocab_size * sizes.n_embd + 9 * sizes.n_embd**2
    return Case("a prompt", flops=4 * (TOKENS * (sizes.multiplied_weights - tail) + tail))


WORKLOAD = Workload(
    name="lrp-gpt2",
    description=f"AttnLRP on GPT-2 124M, for the largest logit after {TOKENS} tokens",
    cases=(case(gpt2.Sizes()),),
    ours=ours,
    peers=tuple(
        Contender(f"LXT, {way}", lxt, ("torch",), setup=partial(set_up, way))
        for way in (EAGER, ONEDNN)
    ),
    must=2,
    goal=3.5,
    tolerance=1e-3,
    slow_peer_reason=(
        "Three quarters of LXT's time go to PyTorch's products, which have only 64 rows and so "
        "gain little from each weight that they read."
    ),
    headline="GPT-2, explaining; f32",
)
