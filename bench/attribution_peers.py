"""The maps of Captum and of zennit-crp, each for every sample's largest output."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any
from unittest import mock

from bench import zennit_peer
from bench.workload import ROOT

# Behind the peers' own packages.
sys.path.append(str(ROOT / "target" / "explanations"))


def grad_cam(model: Any, layer: Any, x: Any) -> Any:
    """Enlarged to the input's shape, and shared among its channels."""
    from captum.attr import LayerAttribution, LayerGradCam

    coarse = LayerGradCam(model, layer).attribute(x, model(x).argmax(1), relu_attributions=True)
    fine = LayerAttribution.interpolate(coarse.detach(), tuple(x.shape[2:]), "bilinear")
    return fine.expand_as(x) / x.shape[1]


def occlusion(model: Any, x: Any, patch: int, stride: int) -> Any:
    from captum.attr import Occlusion

    window, strides = ((x.shape[1], size, size) for size in (patch, stride))
    return Occlusion(model).attribute(x, window, strides, target=model(x).argmax(1)).detach()


def integrated_gradients(model: Any, x: Any, steps: int) -> Any:
    """Captum's trapezoid rule divides by the number of points, which is undone here."""
    from captum.attr import IntegratedGradients

    options = {"target": model(x).argmax(1), "n_steps": steps + 1, "method": "riemann_trapezoid"}
    return IntegratedGradients(model).attribute(x, **options).detach() * (steps + 1) / steps


def smooth_grad(model: Any, x: Any, noise: Any) -> Any:
    """`noise` is (samples, copies, ...), and takes the place of Captum's own draws."""
    from captum.attr import NoiseTunnel, Saliency

    options = {"nt_samples": noise.shape[1], "target": model(x).argmax(1), "abs": False}
    with mock.patch("torch.normal", return_value=noise.flatten(0, 1)):
        return NoiseTunnel(Saliency(model)).attribute(x, "smoothgrad", **options).detach()


def conditional(model: Any, rules: Any, x: Any, conditions: Mapping[str, Sequence[int]]) -> Any:
    """`conditions` has the channels that pass, by module, from the last to the first."""
    from crp.attribution import CondAttribution

    x = x.detach().requires_grad_()
    each = [{"y": [int(top)], **conditions} for top in model(x).argmax(1)]
    fold = model.register_forward_pre_hook(lambda own, _: zennit_peer.finish_folding(own))
    CondAttribution(model)(x, each, rules)
    fold.remove()
    return x.grad
