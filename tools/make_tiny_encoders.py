"""Makes the tiny encoders and the adapter in tests/data, and what their own libraries compute."""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import peft
import tokenizers
import torch
import transformers
from PIL import Image
from sentence_transformers import SentenceTransformer

DATA = Path(__file__).resolve().parent.parent / "tests" / "data"
FOLDER = DATA / "encoders"
TEXTS = ["The heron stands in the river.", "Héron!", "It waits, and waits", ""]
PAIRS = ["A fish", "The water is cold and the heron waits", "No", "Yes"]
STEPS, LEARNING_RATE, CLASSES, CONTEXT = 4, 0.003, 3, 40
# Far above the usual 0.02, with which attention is nearly uniform and its mistakes vanish.
DEVIATION = 0.3
SIZES = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 2}
TEXT_SIZES = SIZES | {"intermediate_size": 12, "max_position_embeddings": CONTEXT}
ROBERTA = TEXT_SIZES | {"max_position_embeddings": CONTEXT + 2, "type_vocab_size": 1}
DISTILBERT = {
    "dim": 8,
    "n_heads": 2,
    "n_layers": 2,
    "hidden_dim": 12,
    "max_position_embeddings": CONTEXT,
}
LABELS = {"id2label": {0: "heron", 1: "fish", 2: "river"}}
# The class in transformers, and its options.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "sentences": ("BertModel", TEXT_SIZES),
    "bert": ("BertForTokenClassification", TEXT_SIZES | LABELS),
    "distilbert": ("DistilBertForSequenceClassification", DISTILBERT | LABELS),
    "roberta": ("RobertaForSequenceClassification", ROBERTA | LABELS),
    "xlm-roberta": ("XLMRobertaForMaskedLM", ROBERTA),
    "vit": (
        "ViTForImageClassification",
        SIZES | LABELS | {"intermediate_size": 12, "image_size": 12, "patch_size": 4},
    ),
    "dinov2": ("Dinov2Model", SIZES | {"mlp_ratio": 2, "image_size": 16, "patch_size": 4}),
    "resnet": (
        "ResNetForImageClassification",
        LABELS | {"embedding_size": 4, "hidden_sizes": [8, 12], "depths": [1, 2]},
    ),
}
PROCESSORS: dict[str, dict[str, Any]] = {
    "vit": {"image_processor_type": "ViTImageProcessor", "size": {"height": 12, "width": 12}},
    "dinov2": {
        "image_processor_type": "BitImageProcessor",
        "size": {"shortest_edge": 15},
        "crop_size": {"height": 12, "width": 8},
    },
    "resnet": {
        "image_processor_type": "ConvNextImageProcessor",
        "size": {"shortest_edge": 20},
        "crop_pct": 0.875,
    },
}


def write_json(path: Path, value: object) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value) + "\n")


def rounded(tensor: Any) -> Any:
    return np.round(tensor.detach().double().numpy(), 6).tolist()


def randomize(parameters: Any) -> None:
    with torch.no_grad():
        for parameter in parameters:
            parameter.add_(DEVIATION * torch.randn_like(parameter))


def write_vocabulary(folder: Path, is_bert: bool) -> int:
    """Writes only the files that came before tokenizer.json, and returns the number of tokens."""
    if is_bert:
        words = sorted(
            set((DATA / "text.txt").read_text().lower().replace(".", " ").replace(",", " ").split())
        )
        letters = "abcdefghijklmnopqrstuvwxyz"
        pieces = [*letters, *(f"##{letter}" for letter in letters), ".", ","]
        tokens = list(
            dict.fromkeys(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *pieces, *words])
        )
        (folder / "vocab.txt").write_text("\n".join(tokens) + "\n")
    else:
        bpe, special = (
            tokenizers.ByteLevelBPETokenizer(),
            ["<s>", "<pad>", "</s>", "<unk>", "<mask>"],
        )
        bpe.train([str(DATA / "text.txt")], 300, show_progress=False, special_tokens=special)
        bpe.save_model(str(folder))
        tokens = list(bpe.get_vocab())
    name = "BertTokenizer" if is_bert else "RobertaTokenizer"
    write_json(
        folder / "tokenizer_config.json", {"tokenizer_class": name, "model_max_length": CONTEXT}
    )
    return len(tokens)


def write_sentence_modules(folder: Path) -> None:
    modules = [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize")]
    listed = [
        {
            "idx": index,
            "name": str(index),
            "path": path,
            "type": f"sentence_transformers.models.{kind}",
        }
        for index, (path, kind) in enumerate(modules)
    ]
    write_json(folder / "modules.json", listed)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 24})
    write_json(
        folder / "1_Pooling" / "config.json",
        {"word_embedding_dimension": 8, "pooling_mode_mean_tokens": True},
    )


def losses(model: Any, inputs: dict[str, Any], targets: Any) -> list[float]:
    optimizer = torch.optim.AdamW(
        [own for own in model.parameters() if own.requires_grad], LEARNING_RATE, eps=1e-4
    )
    found = []
    for _ in range(STEPS):
        loss = torch.nn.functional.cross_entropy(
            model(**inputs).logits.flatten(0, -2), targets.flatten()
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        found.append(round(loss.item(), 6))
    return found


def make(name: str) -> None:
    (kind, options), folder = MODELS[name], FOLDER / name
    folder.mkdir()
    torch.manual_seed(0)
    model_class, expected = getattr(transformers, kind), {}
    if name not in PROCESSORS:
        options = options | {"vocab_size": write_vocabulary(folder, "roberta" not in name)}
    model = model_class(model_class.config_class(**options)).eval()
    randomize(model.parameters())
    model.save_pretrained(folder)

    if name in PROCESSORS:
        write_json(folder / "preprocessor_config.json", PROCESSORS[name])
        processor = transformers.AutoImageProcessor.from_pretrained(folder)
        picture = Image.open(FOLDER / "picture.png")
        pictures = [picture, picture.transpose(Image.Transpose.TRANSPOSE)]
        inputs = dict(processor(pictures, return_tensors="pt"))
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        pairs = PAIRS if name in ("bert", "roberta") else None
        inputs = dict(
            tokenizer(
                TEXTS, pairs, padding=True, truncation=True, max_length=24, return_tensors="pt"
            )
        )
        if name == "distilbert":
            inputs.pop("token_type_ids", None)
        expected = {"texts": TEXTS, "pairs": pairs or []} | {
            key: own.tolist() for key, own in inputs.items()
        }

    if name == "sentences":
        write_sentence_modules(folder)
        output = SentenceTransformer(str(folder), device="cpu").encode(
            TEXTS, convert_to_tensor=True
        )
    else:
        output = (model.roberta if name == "xlm-roberta" else model)(**inputs)[0]
    expected["output"] = rounded(output)
    if "id2label" in options:
        targets = torch.randint(CLASSES, output.shape[:-1])
        if name == "bert":
            targets[inputs["attention_mask"] == 0] = -100
        # Only batch norm differs in training here, and dropout stays off.
        trained = model.train(name == "resnet")
        expected |= {"targets": targets.tolist(), "losses": losses(trained, inputs, targets)}
    write_json(folder / "expected.json", expected)


def make_adapter() -> None:
    """For the tiny DistilBERT, with its head, two ranks and two scales."""
    torch.manual_seed(0)
    folder, base = (
        FOLDER / "adapter",
        json.loads((FOLDER / "distilbert" / "expected.json").read_text()),
    )
    model = transformers.AutoModelForSequenceClassification.from_pretrained(FOLDER / "distilbert")
    patterns = {"rank_pattern": {"lin1": 3}, "alpha_pattern": {"v_lin": 1}, "use_rslora": True}
    config = peft.LoraConfig(
        task_type="SEQ_CLS",
        r=2,
        lora_alpha=4,
        target_modules=["q_lin", "v_lin", "lin1"],
        **patterns,
    )
    model = peft.get_peft_model(model, config).eval()
    randomize(own for own in model.parameters() if own.requires_grad)
    model.peft_config["default"].base_model_name_or_path = None
    model.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink()
    saved = json.loads((folder / "adapter_config.json").read_text())
    write_json(folder / "adapter_config.json", saved | {"base_model_name_or_path": "distilbert"})
    inputs = {key: torch.tensor(base[key]) for key in ("input_ids", "attention_mask")}
    expected = {"output": rounded(model(**inputs).logits)}
    write_json(
        folder / "expected.json",
        expected | {"losses": losses(model, inputs, torch.tensor(base["targets"]))},
    )


def main() -> None:
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir()
    pixels = np.random.default_rng(0).integers(256, size=(26, 37, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(FOLDER / "picture.png")
    for name in MODELS:
        make(name)
    make_adapter()


if __name__ == "__main__":
    main()
