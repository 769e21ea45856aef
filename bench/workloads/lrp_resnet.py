"""The relevance of one image's pixels in the ResNet-18 of `resnet`."""

from functools import partial
from typing import Any

from bench import resnets, torch_device, torch_ways, zennit_peer
from bench.abi import pulsatrix
from bench.arrays import empty
from bench.torch_ways import EAGER, Way
from bench.workload import Case, Settings, Trial, Workload, repeating

ARCHITECTURE = "resnet18"


def ours(settings: Settings, _: Case) -> Trial:
    px = pulsatrix(settings)
    lib, model, relevance = (
        px.lib,
        resnets.our_model(px, ARCHITECTURE),
        empty(1, *resnets.IMAGE_SHAPE),
    )
    image, out = px.place(resnets.images(1)), px.place(relevance)
    options = px.options("px_explain_options", method=lib.PX_EXPLAIN_EPSILON_PLUS_FLAT)
    arguments = (model, image, 1, options, out, 1, px.null, 0)
    explain = repeating(lambda: px.check(lib.px_model_explain(*arguments)))
    return px.writing_to(relevance, out, explain)


def zennit(settings: Settings, _: Case, way: Way) -> Trial:
    import torch

    model, image = resnets.timm_model(ARCHITECTURE), torch.from_numpy(resnets.images(1))
    if way.channels_last:
        model, image = (each.to(memory_format=torch.channels_last) for each in (model, image))
    # Once, so that folding the batch norms and placing the hooks is not timed.
    composite = zennit_peer.composite("epsilon_plus_flat")
    composite.register(zennit_peer.with_summing_blocks(model))
    zennit_peer.finish_folding(model)

    def explain(_hooks: object = composite) -> Any:
        return zennit_peer.relevance(model, image)

    return torch_device.trial(settings, explain)


WORKLOAD = Workload(
    name="lrp-resnet",
    description=(
        "The relevance of one image's pixels in ResNet-18, by epsilon-plus-flat. Zennit folds its "
        "norms and places its hooks before the timing"
    ),
    # The prediction, a modified forward pass and a backward pass.
    cases=(Case("an image", flops=6 * resnets.PRODUCTS[ARCHITECTURE]),),
    ours=ours,
    peers=torch_ways.contenders(
        "Zennit", zennit, (EAGER, Way(channels_last=True)), ("timm", "zennit.composites")
    ),
    must=2.5,
    goal=4,
    tolerance=1e-3,
    slow_peer_reason=(
        "Zennit runs each convolution three times forward and three times backward, which is "
        "twice the arithmetic that the limit counts."
    ),
    write_files=partial(resnets.folder, ARCHITECTURE),
    headline="ResNet-18, explaining; f32",
)
