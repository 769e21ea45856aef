"""A missing, foreign or damaged file gets one line with the cause, and nothing is written."""

import shutil
from pathlib import Path

import pytest
from command import DATA, ENCODERS, PARCELS, PICTURE, refusal, run

PRICE = DATA / "format-1" / "table" / "price.safetensors"
SAVING = "--save", "kept.safetensors", "--force"
# Each names the bad file as "bad".
OF_MODELS = [
    ["info", "bad"],
    ["run", "bad", "--image", PICTURE, "-o", "kept.npy"],
    ["bench", "bad", "--trace", "kept.json"],
    ["explain", "bad", "--image", PICTURE, "-o", "kept.html"],
    ["embed", "bad", "--text", "a", "-o", "kept.npy"],
    ["generate", "bad", "--prompt", "a"],
    ["chat", "bad"],
    ["finetune", "bad", "--data", DATA / "text.txt", *SAVING],
    ["convert", "bad", "kept.safetensors", "--force"],
    ["table", "predict", "bad", PARCELS],
    ["table", "explain", "bad", PARCELS],
]
OF_DATA = [
    ["run", ENCODERS / "vit", "--image", "bad", "-o", "kept.npy"],
    ["run", ENCODERS / "vit", "--input", "bad", "-o", "kept.npy"],
    ["run", ENCODERS / "vit", "--image", PICTURE, "--labels", "bad"],
    ["run", DATA / "gpt2", "--text", "a", "--tokenizer", "bad"],
    ["run", DATA / "gpt2", "--text", "a", "--adapter", "bad"],
    ["bench", ENCODERS / "vit", "--image", "bad"],
    ["explain", ENCODERS / "vit", "--image", "bad", "-o", "kept.html"],
    ["embed", ENCODERS / "sentences", "--lines", "bad", "-o", "kept.npy"],
    ["finetune", DATA / "gpt2", "--data", "bad", *SAVING],
    ["table", "train", "bad", "--target", "y", "--save", "kept.safetensors"],
    ["table", "predict", PRICE, "bad"],
]


def name(line):
    return " ".join(own for own in line if isinstance(own, str))


@pytest.fixture(autouse=True)
def earlier_results(in_an_empty_folder):
    for ending in ("npy", "json", "html"):
        Path(f"kept.{ending}").write_text("earlier")
    shutil.copy(PRICE, "kept.safetensors")


@pytest.mark.parametrize("line", OF_MODELS + OF_DATA, ids=name)
def test_a_missing_file(line):
    message = refusal(*line)
    assert "bad" in message and "No such file" in message


@pytest.mark.parametrize("line", OF_MODELS + OF_DATA, ids=name)
def test_a_foreign_file(line):
    Path("bad").write_bytes(b"%PDF-1.7\n" + bytes(range(256)))
    message = refusal(*line)
    assert "bad" in message and ("a PDF" in message or "--adapter" in line)


@pytest.mark.parametrize("ending", ["gguf", "onnx", "safetensors"])
def test_a_truncated_model(ending):
    run("convert", DATA / "llama", f"whole.{ending}")
    Path("bad").write_bytes(Path(f"whole.{ending}").read_bytes()[:-999])
    for line in OF_MODELS:
        assert "bad" in refusal(*line)


@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_damaged_folder(file):
    path = Path(shutil.copytree(DATA / "gpt2", "bad"), file)
    path.write_bytes(path.read_bytes()[:-99])
    assert file in refusal("generate", "bad", "--prompt", "a")


def test_a_model_of_another_kind():
    assert "takes no pictures" in refusal("run", DATA / "gpt2", "--image", PICTURE)
    assert "takes no text" in refusal("embed", ENCODERS / "vit", "--text", "a")
    assert "not a language model" in refusal("generate", ENCODERS / "bert", "--prompt", "a")
    dense = DATA / "format-1" / "dense.safetensors"
    assert "not a checkpoint of `table train`" in refusal("table", "predict", dense, PARCELS)
