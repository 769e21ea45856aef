"""Makes tests/data/explanations.safetensors: two tiny networks with what Zennit, zennit-crp and
Captum explain of them, and what LXT explains of the tiny transformers. Run it as a module."""

import json
from collections import OrderedDict
from pathlib import Path
from typing import Any

from bench import attribution_peers, lxt_peer, zennit_peer

DATA = Path(__file__).resolve().parent.parent / "tests" / "data"
LOW, HIGH = -4.0, 5.0


def dense() -> Any:
    from torch import nn

    layers = OrderedDict(fc1=nn.Linear(6, 8), bn=nn.BatchNorm1d(8), relu=nn.ReLU())
    layers |= {"fc2": nn.Linear(8, 7), "tanh": nn.Tanh(), "fc3": nn.Linear(7, 3)}
    return nn.Sequential(layers)


def convolutional() -> Any:
    import torch
    from torch import nn
    from zennit.layer import Sum

    net = nn.Module()
    net.conv1, net.bn1 = nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4)
    net.relu1, net.pool = nn.ReLU(), nn.MaxPool2d(2)
    net.conv2, net.bn2 = nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4)
    net.sum, net.tanh = Sum(dim=0), nn.Tanh()
    net.conv3, net.relu3 = nn.Conv2d(4, 6, 3, padding=1, groups=2), nn.ReLU()
    net.average, net.fc = nn.AdaptiveAvgPool2d(1), nn.Linear(6, 3)

    def forward(x: Any) -> Any:
        x = net.pool(net.relu1(net.bn1(net.conv1(x))))
        x = net.tanh(net.sum(torch.stack([net.bn2(net.conv2(x)), x])))
        return net.fc(net.average(net.relu3(net.conv3(x))).flatten(1))

    net.forward = forward
    return net


def zennit_entries(model: Any, shape: tuple[int, ...]) -> dict[str, Any]:
    import torch

    entries = {name: value for name, value in model.state_dict().items() if value.ndim > 0}
    for name, value in entries.items():
        # Some gains are negative, so a fold that forgets their sign shows.
        value.uniform_(0.5, 2) if name.endswith("var") else value.normal_(0, 0.5)
    entries = {name: value.clone() for name, value in entries.items()}
    entries["x"] = torch.randn(shape)
    rules = {name: zennit_peer.composite(name, LOW, HIGH) for name in zennit_peer.COMPOSITES}
    for name in zennit_peer.RULES:
        rules[f"rule.{name}"] = zennit_peer.one_rule(name, LOW, HIGH)
        rules[f"unbiased.{name}"] = zennit_peer.one_rule(name, LOW, HIGH, zero_params="bias")
    model.double().eval()
    for name, composite in rules.items():
        entries[name] = zennit_peer.explain(model, composite, entries["x"].double()).float()
    return entries


def attribution_entries(cnn: Any, x: Any) -> dict[str, Any]:
    rules, conditions = zennit_peer.composite("epsilon_plus"), {"conv3": [1, 2, 4], "bn2": [0, 3]}
    return {
        "grad_cam": attribution_peers.grad_cam(cnn, cnn.relu3, x),
        "occlusion": attribution_peers.occlusion(cnn, x, patch=3, stride=2),
        "integrated_gradients": attribution_peers.integrated_gradients(cnn, x, steps=5),
        "conditions": attribution_peers.conditional(cnn, rules, x, conditions),
    }


def encoder_entries() -> dict[str, Any]:
    import torch

    texts = json.loads((DATA / "encoders" / "bert" / "expected.json").read_text())
    ids, images = [row[:9] for row in texts["input_ids"][:2]], torch.randn(2, 3, 12, 12)
    mask = [[1] * 9, [1, 1, 0, 1, 1, 1, 0, 1, 1]]
    bert = DATA / "encoders" / "bert", "bert", "attnlrp", ids, mask
    vit = DATA / "encoders" / "vit", images.numpy(), (1.0, 0.05)
    return {
        "bert/ids": torch.tensor(ids),
        "bert/mask": torch.tensor(mask),
        "bert/attnlrp": torch.from_numpy(lxt_peer.apart(lxt_peer.explain_tokens, *bert)),
        "vit/x": images,
        "vit/cp-lrp-gamma": torch.from_numpy(lxt_peer.apart(lxt_peer.explain_images, *vit)).float(),
    }


def main() -> None:
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)
    entries: dict[str, Any] = {}
    for prefix, model, shape in [
        ("dense", dense(), (2, 6)),
        ("cnn", convolutional(), (2, 2, 6, 6)),
    ]:
        entries |= {f"{prefix}/{name}": own for name, own in zennit_entries(model, shape).items()}
        if prefix == "cnn":
            maps = attribution_entries(model, entries["cnn/x"].double())
            entries |= {f"cnn/{name}": own.float().contiguous() for name, own in maps.items()}
    entries |= encoder_entries()
    for model_type in ("gpt2", "llama"):
        ids = json.loads((DATA / model_type / "expected.json").read_text())["ids"]
        for method in ("attnlrp", "cp-lrp"):
            found = lxt_peer.apart(
                lxt_peer.explain_tokens, DATA / model_type, model_type, method, [ids[:6], ids[6:12]]
            )
            entries[f"{model_type}/{method}"] = torch.from_numpy(found)
    save_file(entries, DATA / "explanations.safetensors")


if __name__ == "__main__":
    main()
