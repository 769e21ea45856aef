"""One explanation of a classifier with the shapes of BERT-base, and of ViT-B/16."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bench import files, lxt_peer, resnets, torch_device, torch_ways
from bench.abi import pulsatrix
from bench.arrays import empty
from bench.torch_ways import EAGER, ONEDNN, Way
from bench.workload import Case, Contender, Settings, Trial, Workload, repeating

WIDTH, INNER, BLOCKS, VOCABULARY = 768, 3072, 12, 30522
TOKENS, PATCHES, GAMMAS = 128, 196, (1.0, 0.05)


def folder(family: str) -> Path:
    def write(path: Path) -> None:
        import torch
        import transformers

        torch.manual_seed(0)
        transformers.logging.disable_progress_bar()
        if family == "bert":
            model = transformers.BertForSequenceClassification(transformers.BertConfig())
        else:
            model = transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=1000))
        model.save_pretrained(path)

    return files.generated(f"{family}-base", write)


def text() -> tuple[Any, ...]:
    """The ids, a mask without padding, and the token types."""
    ids = np.random.default_rng(0).integers(1, VOCABULARY, (1, TOKENS))
    return ids, np.ones_like(ids), np.zeros_like(ids)


def ours(settings: Settings, _: Case, family: str) -> Trial:
    px = pulsatrix(settings)
    lib, inputs = px.lib, text() if family == "bert" else (resnets.images(1),)
    model = px.load_pretrained(folder(family))
    relevance = empty(*inputs[0].shape)
    given, out = [px.place(own) for own in inputs], px.place(relevance)
    array, first_input = (
        px.ffi.new("px_tensor[]", [own[0] for own in given]),
        px.ffi.new("px_node *"),
    )
    px.check(
        lib.px_model_find_node(
            model, b"input_ids" if family == "bert" else b"pixel_values", first_input
        )
    )
    method = lib.PX_EXPLAIN_ATTN_LRP if family == "bert" else lib.PX_EXPLAIN_CP_LRP_GAMMA
    options = px.options(
        "px_explain_options",
        method=method,
        nodes=first_input,
        conv_gamma=GAMMAS[0],
        dense_gamma=GAMMAS[1],
    )

    def explain(_kept: object = (given, first_input)) -> None:
        px.check(lib.px_model_explain(model, array, len(given), options, out, 1, px.null, 0))

    return px.writing_to(relevance, out, repeating(explain))


def set_up(family: str, way: Way) -> None:
    torch_ways.set_up(way)
    if family == "bert":
        lxt_peer.patch("bert", "attnlrp")
    else:
        lxt_peer.patch_vision_transformer()


def lxt_bert(settings: Settings, _: Case, way: Way) -> Trial:
    import torch

    model = lxt_peer.text_model(folder("bert"), "bert")
    ids, mask, _types = map(torch.from_numpy, text())
    return torch_device.trial(settings, lambda: lxt_peer.classifier_relevance(model, ids, mask))


def lxt_vit(settings: Settings, _: Case, way: Way) -> Trial:
    import torch

    model, image = lxt_peer.vision_transformer(folder("vit")), torch.from_numpy(resnets.images(1))
    hooks = lxt_peer.gamma_rules(model, *GAMMAS)

    def explain(_kept: object = hooks) -> Any:
        return lxt_peer.image_relevance(model, image)

    return torch_device.trial(settings, explain)


def peers(family: str, prepare: Any) -> tuple[Contender, ...]:
    return tuple(
        Contender(
            f"LXT, {way}", partial(prepare, way=way), ("torch",), setup=partial(set_up, family, way)
        )
        for way in (EAGER, ONEDNN)
    )


def products(length: int, of_each_position: int, of_the_first: int) -> int:
    """Multiplications. In the last block, much is needed for the first position alone."""
    return length * BLOCKS * of_each_position + (length * (BLOCKS - 1) + 1) * of_the_first


# Each weight is passed once forward and once backward. Attention takes two products forward, and
# four backward.
BERT = products(TOKENS, 4 * WIDTH**2, 4 * WIDTH * (WIDTH + INNER) + 6 * WIDTH * TOKENS)
# The gamma rule passes a weight three times after the prediction.
# No relevance goes to queries and keys.
VIT = 4 * PATCHES * WIDTH**2 + products(
    PATCHES + 1, 3 * WIDTH**2, WIDTH * (3 * WIDTH + 8 * INNER + 3 * (PATCHES + 1))
)

WORKLOADS = (
    Workload(
        name="lrp-bert",
        description=(
            f"AttnLRP on a classifier of BERT-base, for a text of {TOKENS} tokens. As in "
            "`bert-train`, the peer computes all of the last block, which is 7% more arithmetic"
        ),
        cases=(Case("a text", flops=2 * BERT),),
        ours=partial(ours, family="bert"),
        peers=peers("bert", lxt_bert),
        must=2,
        goal=3.5,
        tolerance=1e-3,
        write_files=partial(folder, "bert"),
    ),
    Workload(
        name="lrp-vit",
        description=(
            "CP-LRP with the gamma rule on ViT-B/16, for one image. LXT places its hooks before "
            "the timing, and it too computes all of the last block"
        ),
        cases=(Case("an image", flops=2 * VIT),),
        ours=partial(ours, family="vit"),
        peers=peers("vit", lxt_vit),
        must=2,
        goal=3.5,
        tolerance=1e-3,
        slow_peer_reason=(
            "Zennit's gamma rule, which LXT uses, takes ten products for a layer after the "
            "prediction, where the limit counts three."
        ),
        write_files=partial(folder, "vit"),
        headline="ViT, explaining; f32",
    ),
)
