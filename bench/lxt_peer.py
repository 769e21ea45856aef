"""LXT's explanations. It patches transformers for the whole process and needs an older one, so
`patch` comes before any import of it, in a process that serves one method."""

import json
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import import_module
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from bench.workload import ROOT

FOLDER = ROOT / "target" / "lxt"


def _rules(model_type: str) -> Any:
    if str(FOLDER) not in sys.path:
        sys.path.insert(0, str(FOLDER))
    # An optional package, whose recent versions the older transformers would fail to import.
    sys.modules["kernels"] = None  # type: ignore[assignment]
    return import_module(f"lxt.efficient.models.{model_type}")


def patch(model_type: str, method: str) -> None:
    """`method` is attnlrp or cp-lrp."""
    rules = _rules(model_type)
    patches = getattr(rules, {"attnlrp": "attnLRP", "cp-lrp": "cp_LRP"}[method])
    import_module("lxt.efficient").monkey_patch(getattr(rules, f"modeling_{model_type}"), patches)


def relevance(model: Any, ids: Any) -> Any:
    """Of each token for the largest last logit. The head sees the last position alone."""
    embeddings = model.get_input_embeddings()(ids).requires_grad_()
    hidden = model.base_model(inputs_embeds=embeddings, use_cache=False).last_hidden_state
    model.lm_head(hidden[:, -1]).max(-1).values.sum().backward()
    return (embeddings * embeddings.grad).sum(-1).detach()


def classifier_relevance(model: Any, ids: Any, mask: Any) -> Any:
    """Of each token for the largest logit of a text, or of its last token."""
    embeddings = model.get_input_embeddings()(ids).requires_grad_()
    logits = model(inputs_embeds=embeddings, attention_mask=mask).logits
    (logits if logits.ndim == 2 else logits[:, -1]).max(-1).values.sum().backward()
    return (embeddings * embeddings.grad).sum(-1).detach()


def text_model(folder: Path, model_type: str) -> Any:
    import torch
    import transformers

    assert transformers.__file__.startswith(str(FOLDER)), "transformers was imported too early"
    kind = transformers.AutoModelForCausalLM
    if model_type == "bert":
        (name,) = json.loads((folder / "config.json").read_text())["architectures"]
        kind = getattr(_rules("bert"), name)
    return kind.from_pretrained(folder, torch_dtype=torch.float32).eval().requires_grad_(False)


def patch_vision_transformer() -> None:
    """LXT explains torchvision's, by CP-LRP with Zennit's gamma rule."""
    rules, efficient = _rules("vit_torch"), import_module("lxt.efficient")
    efficient.monkey_patch(rules.vision_transformer, rules.cp_LRP)
    efficient.monkey_patch_zennit()


def vision_transformer(folder: Path) -> Any:
    """The ViT of a transformers folder, as torchvision's."""
    import torch
    from safetensors.torch import load_file
    from torchvision.models import VisionTransformer

    config, stored = (
        json.loads((folder / "config.json").read_text()),
        load_file(folder / "model.safetensors"),
    )
    sizes = ("image_size", "patch_size", "num_hidden_layers", "num_attention_heads", "hidden_size")
    model = VisionTransformer(
        *(config[size] for size in (*sizes, "intermediate_size")),
        num_classes=len(stored["classifier.bias"]),
        norm_layer=partial(torch.nn.LayerNorm, eps=config["layer_norm_eps"]),
    )
    layers = {
        "conv_proj.": ["vit.embeddings.patch_embeddings.projection"],
        "encoder.ln.": ["vit.layernorm"],
        "heads.head.": ["classifier"],
    }
    of_block = {
        "ln_1.": ["layernorm_before"],
        "self_attention.in_proj_": [
            f"attention.attention.{own}" for own in ("query", "key", "value")
        ],
        "self_attention.out_proj.": ["attention.output.dense"],
        "ln_2.": ["layernorm_after"],
        "mlp.0.": ["intermediate.dense"],
        "mlp.3.": ["output.dense"],
    }
    for block, (name, parts) in product(range(config["num_hidden_layers"]), of_block.items()):
        sources = [f"vit.encoder.layer.{block}.{part}" for part in parts]
        layers[f"encoder.layers.encoder_layer_{block}.{name}"] = sources
    weights = {
        name + kind: torch.cat([stored[f"{source}.{kind}"] for source in sources])
        for (name, sources), kind in product(layers.items(), ("weight", "bias"))
    }
    weights["class_token"] = stored["vit.embeddings.cls_token"]
    weights["encoder.pos_embedding"] = stored["vit.embeddings.position_embeddings"]
    model.load_state_dict(weights)
    return model.eval().requires_grad_(False)


def gamma_rules(model: Any, conv: float, dense: float) -> Any:
    """Places Zennit's hooks, which last as long as the result does. The classifier gets none."""
    from zennit.composites import NameMapComposite
    from zennit.rules import Gamma

    layers = [name for name, _ in model.named_modules() if name.endswith(("mlp.0", "mlp.3"))]
    composite = NameMapComposite([(["conv_proj"], Gamma(conv)), (layers, Gamma(dense))])
    composite.register(model)
    return composite


def image_relevance(model: Any, images: Any) -> Any:
    images = images.detach().requires_grad_()
    model(images).max(-1).values.sum().backward()
    return (images * images.grad).detach()


def apart(function: Callable[..., Any], *arguments: object) -> Any:
    """Calls one of the functions below in a fresh process. Each returns a NumPy array."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def explain_tokens(folder: Path, model_type: str, method: str, ids: Any, mask: Any = None) -> Any:
    """Only a classifier takes a mask."""
    patch(model_type, method)
    import torch

    model = text_model(folder, model_type)
    if mask is None:
        return relevance(model, torch.tensor(ids)).numpy()
    return classifier_relevance(model, torch.tensor(ids), torch.tensor(mask)).numpy()


def explain_images(folder: Path, images: Any, gammas: tuple[float, float]) -> Any:
    """In f64."""
    patch_vision_transformer()
    import torch

    model = vision_transformer(folder).double()
    _hooks = gamma_rules(model, *gammas)
    return image_relevance(model, torch.tensor(images).double()).numpy()
