"""Makes the tiny models in tests/data, all or those named, and what transformers computes."""

import copy
import json
import shutil
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from safetensors.torch import save_file

DATA = Path(__file__).resolve().parent.parent / "tests" / "data"
ROWS, LENGTH, STEPS, NEW_TOKENS = 2, 6, 10, 8
LEARNING_RATE = 0.01
# Far above the usual 0.02, with which attention is nearly uniform and its mistakes vanish.
DEVIATION = 0.3
# A closer race between two tokens could be decided by rounding.
LEAST_MARGIN = 1e-3
VOCABULARY = 300
END, BEGIN = "<|end|>", "<|begin|>"
PROMPT = "The heron"
TEXTS = ["", PROMPT, " two  spaces\n\tand a tab ", "Цапля ждёт 鷺 🐦‍⬛", f"a{END}b", "a\0b"]

GPT2 = {"vocab_size": 23, "n_positions": 16, "n_embd": 8, "n_head": 2, "n_layer": 2}
LLAMA = {
    "vocab_size": 23,
    "max_position_embeddings": 32,
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
RECURRENT = {"vocab_size": 23, "hidden_size": 8, "num_hidden_layers": 2}
# Of the wavelengths of 6 channels (6, 29 and 135) one is kept, one mixed and one stretched.
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 8.0,
    "low_freq_factor": 0.5,
    "high_freq_factor": 2.0,
    "original_max_position_embeddings": 24,
}
# Of the four pairs of 8 channels, one is kept, two are mixed and one is stretched.
YARN_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 5.0,
    "factor": 2.0,
    "original_max_position_embeddings": 16,
}


@dataclass
class Variant:
    name: str
    options: dict[str, Any]
    stored: Any = torch.float32
    saving: dict[str, str] = field(default_factory=dict)
    has_head: bool = True


VARIANTS = [
    Variant("gpt2", GPT2 | {"vocab_size": VOCABULARY, "n_positions": 24, "n_embd": 16}),
    Variant(
        "llama",
        LLAMA
        | {
            "vocab_size": VOCABULARY,
            "max_position_embeddings": 320,
            "hidden_size": 16,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
        },
    ),
    Variant(
        "gpt2-options",
        GPT2
        | {
            "tie_word_embeddings": False,
            "activation_function": "relu",
            "n_inner": 10,
            "layer_norm_epsilon": 0.01,
            "scale_attn_by_inverse_layer_idx": True,
        },
        saving={"max_shard_size": "3KB"},
    ),
    Variant(
        "gpt2-headless",
        GPT2 | {"activation_function": "gelu", "scale_attn_weights": False},
        stored=torch.float16,
        has_head=False,
    ),
    Variant(
        "llama-options",
        LLAMA
        | {
            "tie_word_embeddings": True,
            "attention_bias": True,
            "mlp_bias": True,
            "head_dim": 6,
            "rms_norm_eps": 0.01,
            "pad_token_id": 5,
            "rope_parameters": LLAMA3_ROPE,
        },
        stored=torch.bfloat16,
        saving={"max_shard_size": "2KB"},
    ),
    Variant(
        "llama-linear",
        LLAMA
        | {
            "num_key_value_heads": 1,
            "hidden_act": "gelu",
            "pad_token_id": 5,
            "rope_parameters": {"rope_type": "linear", "rope_theta": 50.0, "factor": 3.0},
        },
    ),
    Variant("mistral", LLAMA | {"num_key_value_heads": 1, "head_dim": 6, "sliding_window": 3}),
    Variant(
        "qwen2",
        LLAMA
        | {
            "num_key_value_heads": 1,
            "tie_word_embeddings": True,
            "use_sliding_window": True,
            "sliding_window": 4,
            "max_window_layers": 1,
        },
    ),
    Variant(
        "qwen3", LLAMA | {"num_key_value_heads": 1, "head_dim": 8, "rope_parameters": YARN_ROPE}
    ),
    Variant("mamba", RECURRENT | {"vocab_size": VOCABULARY, "tie_word_embeddings": False}),
    Variant("rwkv", RECURRENT | {"vocab_size": VOCABULARY}),
    Variant(
        "mamba-options",
        RECURRENT
        | {
            "expand": 3,
            "state_size": 3,
            "conv_kernel": 2,
            "time_step_rank": 5,
            "use_bias": True,
            "use_conv_bias": False,
            "hidden_act": "gelu",
            "layer_norm_epsilon": 0.01,
        },
    ),
    Variant(
        "rwkv-options",
        RECURRENT
        | {
            "attention_hidden_size": 6,
            # The cache of transformers takes only one width.
            "use_cache": False,
            "intermediate_size": 10,
            "layer_norm_epsilon": 0.01,
            "context_length": 4,
            "tie_word_embeddings": True,
        },
    ),
]


def train_tokenizer(text: str, begins_texts: bool) -> Any:
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=[END, BEGIN],
        initial_alphabet=byte_level.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([text], trainer)
    if begins_texts:
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            single=f"{BEGIN} $A", special_tokens=[(BEGIN, 1)]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=END, bos_token=BEGIN
    )


def save_model(variant: Variant, folder: Path) -> None:
    model_type = variant.name.partition("-")[0]
    options = {"eos_token_id": 0, "bos_token_id": 1} | variant.options
    config = transformers.AutoConfig.for_model(model_type, **options)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        is_gain = parameter.ndim == 1 and name.endswith(".weight")
        torch.nn.init.normal_(parameter, float(is_gain), DEVIATION)
    saved = model if variant.has_head else model.base_model
    saved.to(variant.stored).save_pretrained(folder, **variant.saving)


def load(folder: Path, dtype: Any = torch.float32, **options: Any) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **options).eval()


def batch(ids: list[int], start: int) -> Any:
    return torch.tensor(ids[start : start + ROWS * LENGTH]).view(ROWS, LENGTH)


def continuation(model: Any, prompt: list[int]) -> list[int]:
    ids = list(prompt)
    for _ in range(NEW_TOKENS):
        best = model(torch.tensor([ids])).logits[0, -1].topk(2)
        assert best.values[0] - best.values[1] > LEAST_MARGIN
        ids.append(int(best.indices[0]))
    return ids[len(prompt) :]


def losses(model: Any, ids: list[int]) -> list[float]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE)
    found = []
    for start in range(0, STEPS * ROWS * LENGTH, ROWS * LENGTH):
        logits, targets = model(batch(ids, start), use_cache=False).logits, batch(ids, start + 1)
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        found.append(round(loss.item(), 6))
    return found


def save_older_config(folder: Path, inputs: Any, logits: Any) -> None:
    config = json.loads((folder / "config.json").read_text())
    rope = config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"], config["torch_dtype"] = rope.pop("rope_theta"), config.pop("dtype")
    if rope["rope_type"] == "linear":
        rope["type"] = rope.pop("rope_type")
    (folder / "older_config.json").write_text(json.dumps(config, indent=2) + "\n")
    older = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(config)
    assert torch.equal(load(folder, config=older)(inputs).logits, logits)


def make(variant: Variant, text: str) -> None:
    folder = DATA / variant.name
    shutil.rmtree(folder, ignore_errors=True)
    torch.manual_seed(0)
    save_model(copy.deepcopy(variant), folder)

    count, vocabulary = STEPS * ROWS * LENGTH + 1, variant.options["vocab_size"]
    ids = torch.randint(vocabulary, (count,)).tolist()
    prompt, encodings = ids[:4], {}
    if vocabulary == VOCABULARY:
        train_tokenizer(text, begins_texts=variant.name == "llama").save_pretrained(folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        ids, prompt = tokenizer.encode(text)[:count], tokenizer.encode(PROMPT)
        encodings = {sample: tokenizer.encode(sample) for sample in TEXTS}

    model, inputs = load(folder), batch(ids, 0)
    logits = model(inputs).logits.detach()
    save_file({"logits": logits}, folder / "logits.safetensors")
    if "rope_parameters" in variant.options:
        save_older_config(folder, inputs, logits)

    def error(dtype: Any) -> float:
        difference = load(folder, dtype)(inputs).logits - logits
        return float(f"{difference.square().mean().sqrt().item():.3g}")

    expected = {
        "ids": ids,
        "prompt": prompt,
        "tokens": continuation(model, prompt),
        "bf16_error": error(torch.bfloat16),
        "f16_error": error(torch.float16),
        "losses": losses(model, ids),
        "encodings": encodings,
    }
    # One line for each entry, which CTest can match without a parser.
    lines = [f'  "{name}": {json.dumps(value)}' for name, value in expected.items()]
    (folder / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main() -> None:
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    for variant in VARIANTS:
        if variant.name in sys.argv[1:] or len(sys.argv) == 1:
            make(variant, (DATA / "text.txt").read_text())


if __name__ == "__main__":
    main()
