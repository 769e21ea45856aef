"""The examples in C, on files that CTest cannot easily make."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import pulsatrix as px

BUILD = Path(__file__).parents[2] / "build"

pytestmark = pytest.mark.skipif(
    "CI" not in os.environ and not (BUILD / "lm").exists(), reason="needs `make examples`"
)


def run(program, *arguments):
    """Decoding fails unless the output is valid UTF-8."""
    done = subprocess.run([BUILD / program, *map(str, arguments)], capture_output=True, check=False)
    return (done.stdout + done.stderr).decode()


@pytest.fixture
def reciting(data, tmp_path):
    """A Llama that has learned a row of owls, with a tokenizer that spells them in bytes."""
    folder = shutil.copytree(data / "llama", tmp_path / "llama")
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"a": 256}
    description = {
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": True},
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
    }
    (folder / "tokenizer.json").write_text(json.dumps(description))
    (tmp_path / "owls").write_text("a" + 20 * "🦉", encoding="utf-16")
    training = ["--text", tmp_path / "owls", "--steps", 60, "--lr", 0.01, "--save", folder]
    assert "saved" in run("lm", "train", "--model", folder, *training)
    return folder


def test_lm_prints_whole_characters_only(reciting):
    for tokens in range(3, 11):
        arguments = ["--model", reciting, "--prompt", "a🦉", "--tokens", tokens, "--json"]
        shown, results = run("lm", "generate", *arguments).splitlines()
        owls = tokens // 4 * "🦉"
        assert (shown, json.loads(results)["text"]) == ("a🦉" + owls, owls)


def test_the_command_prints_whole_characters_only(reciting):
    command = Path(os.environ["PULSATRIX_LIBRARY"]).with_name("pulsatrix")
    for tokens in range(3, 11):
        line = [command, "generate", reciting, "--prompt", "a🦉", "--tokens", str(tokens)]
        assert subprocess.check_output(line, encoding="utf-8") == tokens // 4 * "🦉" + "\n"


@pytest.mark.parametrize("codec", ["utf-8-sig", "utf-16", "cp1251"])
def test_classify_reads_labels_as_editors_save_them(data, tmp_path, codec):
    arguments = {"layers": [1, 1, 1, 1], "channels": [4, 4, 4, 4], "num_classes": 3}
    config = {"architecture": "resnet18", "input_size": [3, 8, 8], "model_args": arguments}
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = px.c.lib.PX_PRETRAINED_FROM_SCRATCH
    px.Model.load_pretrained(tmp_path, device=px.Device("cpu"), flags=flags).save_pretrained(
        tmp_path
    )

    def classify(labels):
        (tmp_path / "labels").write_bytes("\r\n".join(labels).encode(codec))
        files = ["--image", data / "orange.jpg", "--labels", tmp_path / "labels"]
        return run("classify", "--model", tmp_path, *files)

    labels = ["сова", "филин", "неясыть"]
    lines = sorted(line.partition("class ")[2] for line in classify([*labels, "", ""]).splitlines())
    assert lines == [f"{number}: {label}" for number, label in enumerate(labels)]
    assert "4 labels, but the model has 3 classes" in classify(["фон", *labels])


def test_onnx_fine_tunes_the_last_layer_and_draws_maps(tmp_path):
    model = px.Model()
    features = model.conv2d(model.images(1, 28, 28), 8, kernel=4, stride=4, name="stem")
    model.dense(model.flatten(model.activation(features, "relu")), 10, name="head")
    model.save_onnx(tmp_path / "model.onnx")
    files = ["--model", tmp_path / "model.onnx", "--out", tmp_path / "maps.png"]
    shown = run(
        "onnx", *files, "--data", BUILD.parent / "data" / "fashion-mnist", "--layer", "head"
    )
    before, after = map(float, re.findall(r"accuracy ([\d.]+)", shown))
    assert before < 0.3 and after > 0.6
    assert px.ops.picture_load(tmp_path / "maps.png").numpy().std() > 10


def test_classify_names_the_classes_of_the_folder(data):
    folder = data / "encoders"
    lines = run(
        "classify", "--model", folder / "vit", "--image", folder / "picture.png"
    ).splitlines()
    logits = json.loads((folder / "vit" / "expected.json").read_text())["output"][0]
    order = sorted(zip(logits, ["heron", "fish", "river"], strict=True), reverse=True)
    assert [line.split(": ")[1] for line in lines] == [label for _, label in order]


def test_embed_ranks_lines_as_sentence_transformers_does(data, tmp_path):
    folder = data / "encoders" / "sentences"
    expected = json.loads((folder / "expected.json").read_text())
    texts, embeddings = expected["texts"][:3], np.array(expected["output"][:3])
    (tmp_path / "lines").write_bytes("\r\n\r\n".join(texts).encode("utf-16"))
    arguments = ["--lines", tmp_path / "lines", "--query", texts[1], "--json"]
    results = json.loads(run("embed", "--model", folder, *arguments).splitlines()[-1])
    scores = embeddings @ embeddings[1]
    assert results["lines"] == (2 * np.argsort(-scores) + 1).tolist()
    assert results["scores"] == pytest.approx(sorted(scores, reverse=True), abs=1e-5)
    assert "use a folder of sentence-transformers" in run(
        "embed", "--model", folder.with_name("bert"), *arguments
    )


def test_finetune_learns_a_table_of_texts_and_stops_early(data, tmp_path):
    """One held-out row has the wrong label, so the validation loss turns upward."""
    words = {"bird": "heron", "place": "river"}
    rows = [
        f'"{word}, {word} {filler}",{label}'
        for filler in "abcdefghijklmnopqrst"
        for label, word in words.items()
    ]
    rows[8] = '"river, river e",bird'
    (tmp_path / "rows.csv").write_text("\n".join(["Text,Label", *rows]))
    model = ["--model", data / "encoders" / "distilbert", "--data", tmp_path / "rows.csv"]
    saving = ["--save", tmp_path / "model", "--save-adapter", tmp_path / "adapter"]
    shown = run("finetune", *model, *saving, "--lr", 0.03, "--batch-size", 4, "--balance", "--json")
    assert "stopped early" in shown
    assert json.loads(shown.splitlines()[-1])["accuracy"] == 7 / 8

    cpu, batch = px.Device("cpu"), px.Tokenizer(tmp_path / "model").encode_batch(["river, river z"])
    merged = px.Model.load_pretrained(tmp_path / "model", device=cpu)
    adapted = px.Model.load_pretrained(model[1], device=cpu, classes=2)
    adapted.load_adapter(tmp_path / "adapter")
    assert merged.label(int(merged.predict(batch[:2]).argmax())) == "place"
    np.testing.assert_allclose(adapted.predict(batch[:2]), merged.predict(batch[:2]), 0, 1e-4)
    assert "sentence" in run("finetune", *model, "--text", "sentence")
