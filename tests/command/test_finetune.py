import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from command import COMMAND, DATA, ENCODERS, PICTURE, refusal, results, run

import pulsatrix as px

BERT = ENCODERS / "distilbert"


@pytest.fixture
def reviews():
    rows = [f"{'the ' * (i % 4)}{word},{word}s\n" for i in range(30) for word in ("cat", "dog")]
    Path("reviews.csv").write_text("text,label\n" + "".join(rows))
    return "--data", "reviews.csv", "--lr", "0.01"


def best_label(*flags):
    return results("run", *flags)[0]["classes"][0]["label"]


def test_a_text_classifier(reviews):
    (found,) = results("finetune", BERT, *reviews, "--save", "tuned", "--save-adapter", "adapter")
    assert (found["accuracy"], found["baseline"]) == (1, 0.5)
    assert [best_label("tuned", "--text", word) for word in ("cat", "dog")] == ["cats", "dogs"]
    assert Path("adapter/adapter_config.json").exists()
    assert "--force" in refusal("finetune", BERT, *reviews, "--save", "tuned")
    assert "overwrite" in refusal("finetune", "tuned", *reviews, "--save", "tuned/", "--force")


def test_the_adapter_alone_gives_the_tuned_model(reviews):
    run("finetune", BERT, *reviews, "--save", "tuned", "--save-adapter", "adapter", "--epochs", "2")
    (merged,) = results("run", "tuned", "--text", "cat")
    (adapted,) = results("run", BERT, "--adapter", "adapter", "--text", "cat")
    assert adapted["classes"][0]["label"] == merged["classes"][0]["label"]
    assert adapted["outputs"][0]["values"] == pytest.approx(
        merged["outputs"][0]["values"], abs=1e-4
    )


@pytest.mark.parametrize("name", ["vit", "resnet"])
def test_a_picture_classifier(name):
    for label, source in {"noise": PICTURE, "orange": DATA / "orange.jpg"}.items():
        Path("pictures", label).mkdir(parents=True)
        Path("pictures", label, ".DS_Store").write_text("no picture")
        for index in range(20):
            shutil.copy(source, f"pictures/{label}/{index}{source.suffix}")
    flags = "--data", "pictures", "--lr", "0.01", "--patience", "0", "--save", "tuned"
    assert results("finetune", ENCODERS / name, *flags)[0]["accuracy"] == 1
    assert best_label("tuned", "--image", DATA / "orange.jpg") == "orange"


def test_a_language_model_from_gguf():
    Path("text.txt").write_text("the cat sat on the mat. " * 200)
    run("convert", DATA / "llama", "base.gguf")
    flags = "--data", "text.txt", "--rank", "0", "--lr", "0.01", "--max-length", "16"
    assert results("finetune", "base.gguf", *flags, "--save", "tuned.gguf")[0]["accuracy"] > 0.9
    assert (
        run("generate", "tuned.gguf", "--prompt", "the cat", "--tokens", "9").stdout[:7]
        == " sat on"
    )


def test_one_layer_of_an_onnx_model_on_arrays():
    model = px.Model(seed=1)
    model.dense(model.dense(model.input([2]), 32, activation="relu", name="body"), 2, name="head")
    model.save_onnx("base.onnx")
    x = np.random.default_rng(0).normal(size=(300, 2))
    np.save("x.npy", x)
    np.save("y.npy", (x[:, 0] > 0).astype(np.int64))
    flags = "--data", "x.npy", "--targets", "y.npy", "--train", "head", "--lr", "0.05"
    assert results("finetune", "base.onnx", *flags, "--save", "tuned.onnx")[0]["accuracy"] > 0.9
    tuned = px.Model.load_onnx("tuned.onnx")
    for name, is_same in {"body.weight": True, "head.weight": False}.items():
        assert np.array_equal(tuned.read_parameter(name), model.read_parameter(name)) == is_same


def test_a_run_that_ctrl_c_stopped_resumes_to_the_same_bits(reviews):
    flags = ["finetune", BERT, *reviews, "--epochs", "300", "--patience", "300"]
    run(*flags, "--save", "whole")
    with subprocess.Popen([COMMAND, *flags, "--save", "tuned"], stderr=subprocess.PIPE) as child:
        next(line for line in child.stderr if line.startswith(b"epoch 1:"))
        child.send_signal(signal.SIGINT)
        assert b"--resume" in child.stderr.read()
    assert child.returncode == 130
    assert results("run", "tuned.interrupted.safetensors", "--tokenizer", BERT, "--text", "cat")
    assert "--resume" in refusal(*flags, "--save", "tuned")
    run(*flags, "--save", "tuned", "--resume")
    assert (
        Path("tuned/model.safetensors").read_bytes() == Path("whole/model.safetensors").read_bytes()
    )
    assert not Path("tuned.interrupted.safetensors").exists()


def test_an_adapter_makes_a_classifier_of_a_model_of_embeddings(reviews):
    run("finetune", ENCODERS / "sentences", *reviews, "--save-adapter", "adapter", "--epochs", "1")
    flags = ENCODERS / "sentences", "--adapter", "adapter", "--text", "cat"
    assert best_label(*flags) in ("cats", "dogs")
    assert results("explain", *flags)[0]["label"] == best_label(*flags)


def test_rows_without_a_text_are_dropped_and_onnx_is_said_to_lose_the_labels(reviews):
    with Path("reviews.csv").open("a") as file:
        file.write(",cats\nthe dog,\n")
    notes = run("finetune", BERT, *reviews, "--save", "tuned.onnx", "--epochs", "1").stderr
    assert "dropped 2 rows" in notes and '["cats", "dogs"]' in notes


def test_data_that_cannot_be_learned_from(reviews):
    with Path("reviews.csv").open("a") as file:
        file.write("cat " * 300_000 + ",cats\n")
    message = refusal("finetune", BERT, *reviews, "--save", "tuned")
    assert "line 62" in message and "a text may have at most 1048576 bytes; shorten it" in message
    Path("chats.jsonl").write_text('{"text": "the cat sat"}\n' * 99)
    assert "is JSON" in refusal("finetune", DATA / "llama", "--data", "chats.jsonl", "--save", "m")
