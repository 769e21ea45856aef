"""GPT-2 with the same random weights in every contender, so that nothing is downloaded."""

import json
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.abi import Pulsatrix
from bench.arrays import Floats, normal
from bench.workload import Settings

# Weights are made in pieces, which add nothing to a contender's peak memory.
PIECE_ROWS = 4096


@dataclass(frozen=True)
class Sizes:
    """Under the names of config.json."""

    vocab_size: int = 50257
    n_positions: int = 1024
    n_embd: int = 768
    n_layer: int = 12
    n_head: int = 12

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Dense weights are (outputs, inputs)."""
        width = self.n_embd
        layers = {
            "ln_1": (width,),
            "attn.c_attn": (3 * width, width),
            "attn.c_proj": (width, width),
            "ln_2": (width,),
            "mlp.c_fc": (4 * width, width),
            "mlp.c_proj": (width, 4 * width),
        }
        biased = {f"h.{n}.{name}": layers[name] for n in range(self.n_layer) for name in layers}
        biased["ln_f"] = (width,)
        tables = {"wte": (self.vocab_size, width), "wpe": (self.n_positions, width)}
        shapes = {f"{name}.weight": shape for name, shape in (tables | biased).items()}
        shapes |= {f"{name}.bias": shape[:1] for name, shape in biased.items()}
        return {f"transformer.{name}": shape for name, shape in shapes.items()}

    @property
    def multiplied_weights(self) -> int:
        """Those that each token meets in a product."""
        return (12 * self.n_layer * self.n_embd + self.vocab_size) * self.n_embd

    def config(self) -> dict[str, Any]:
        dropouts = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
        return vars(self) | dropouts | {"bos_token_id": None, "eos_token_id": None}

    def tokens(self, *shape: int) -> NDArray[np.int64]:
        return np.random.default_rng(0).integers(self.vocab_size, size=shape)


def sizes(settings: Settings) -> Sizes:
    return Sizes(64, 128, 32, 1, 2) if settings.quick else Sizes()


def weights(sizes: Sizes) -> Iterator[tuple[str, int, Floats]]:
    """Each piece, with its parameter's name and its first row."""
    for number, (name, (rows, *rest)) in enumerate(sizes.shapes().items()):
        for start in range(0, rows, PIECE_ROWS):
            shape = (min(PIECE_ROWS, rows - start), *rest)
            piece = normal(*shape, seed=number << 32 | start, deviation=0.02)
            yield name, start, piece + np.float32(".ln_" in name and name.endswith("weight"))


def our_model(px: Pulsatrix, sizes: Sizes, **options: int) -> Any:
    lib = px.lib
    with tempfile.TemporaryDirectory() as folder:
        config = sizes.config() | {"model_type": "gpt2"}
        (Path(folder) / "config.json").write_text(json.dumps(config))
        model = px.load_pretrained(Path(folder), flags=lib.PX_PRETRAINED_FROM_SCRATCH, **options)
    rows = px.ffi.new("px_tensor *")
    for name, start, piece in weights(sizes):
        px.check(lib.px_model_parameters(model, name.encode(), rows, px.null))
        px.check(lib.px_view_slice(rows, 0, start, len(piece), rows))
        px.check(lib.px_copy(px.place(piece), rows))
    return model


def pytorch_parameters(sizes: Sizes, device: str) -> dict[str, Any]:
    import torch

    parameters = {name: torch.empty(shape, device=device) for name, shape in sizes.shapes().items()}
    for name, start, piece in weights(sizes):
        parameters[name][start : start + len(piece)] = torch.from_numpy(piece)
    return {name: values.requires_grad_() for name, values in parameters.items()}


def pytorch_logits(sizes: Sizes, parameters: dict[str, Any], tokens: Any) -> Any:
    """With PyTorch's fused attention and GELU, which is faster than transformers' own GPT-2."""
    from torch.nn import functional

    def own(layer: str) -> tuple[Any, Any]:
        return parameters[f"transformer.{layer}.weight"], parameters[f"transformer.{layer}.bias"]

    def norm(x: Any, layer: str) -> Any:
        return functional.layer_norm(x, (sizes.n_embd,), *own(layer))

    table, positions = (parameters[f"transformer.{name}.weight"] for name in ("wte", "wpe"))
    x = functional.embedding(tokens, table) + positions[: tokens.shape[1]]
    for block in (f"h.{n}" for n in range(sizes.n_layer)):
        qkv = functional.linear(norm(x, f"{block}.ln_1"), *own(f"{block}.attn.c_attn"))
        q, k, v = qkv.unflatten(2, (3 * sizes.n_head, -1)).transpose(1, 2).chunk(3, 1)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + functional.linear(mixed.transpose(1, 2).flatten(2), *own(f"{block}.attn.c_proj"))
        inner = functional.linear(norm(x, f"{block}.ln_2"), *own(f"{block}.mlp.c_fc"))
        inner = functional.gelu(inner, approximate="tanh")
        x = x + functional.linear(inner, *own(f"{block}.mlp.c_proj"))
    return functional.linear(norm(x, "ln_f"), table)


def transformers_model(sizes: Sizes, device: str, dtype: Any) -> Any:
    import torch
    import transformers

    config = transformers.GPT2Config(**sizes.config())
    older = transformers.__version__.startswith("4.")  # LXT needs one.
    model = transformers.AutoModelForCausalLM.from_config(
        config, **{"torch_dtype" if older else "dtype": dtype}
    )
    parameters = dict(model.named_parameters())
    for name, start, piece in weights(sizes):
        values = parameters[name].detach()
        rows = values.T if ".c_" in name and values.ndim == 2 else values
        rows[start : start + len(piece)] = torch.from_numpy(piece)
    return model.to(device)
