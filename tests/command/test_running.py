"""Each subcommand gives what the Python package gives for the same model."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from command import DATA, ENCODERS, PICTURE, attempt, refusal, results, run

import pulsatrix as px

TEXT = "the cat sat"
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


def softmax(logits):
    powers = np.exp(logits - logits.max(), dtype=np.float64)
    return powers / powers.sum()


def with_picture(name):
    model = px.Model.load_pretrained(ENCODERS / name)
    return model, model.prepare_picture(px.ops.picture_load(PICTURE))


def with_texts(name, texts):
    model = px.Model.load_pretrained(ENCODERS / name)
    encoded = px.Tokenizer(ENCODERS / name).encode_batch(texts, truncate=True)
    return model, tuple(encoded)[: model.summarize().input_count]


@pytest.fixture
def chatty():
    folder = Path(shutil.copytree(DATA / "llama", "chatty"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def test_devices():
    cpu, *others = results("devices")
    assert cpu["id"] == "cpu" and cpu["threads"] >= 1
    assert all(own.get("id") or own["reason"] for own in others)
    assert "threads with" in run("devices").stdout


@pytest.mark.parametrize(
    ("name", "kind"),
    [("m.gguf", "GGUF"), ("m.onnx", "ONNX"), ("m.safetensors", "checkpoint"), ("m", "folder")],
)
def test_every_format_is_written_known_by_its_content_and_run(name, kind):
    np.save("ids.npy", [3, 1, 4])
    expected = px.Model.load_pretrained(DATA / "llama").predict([[3, 1, 4]])
    assert kind in run("convert", DATA / "llama", name).stdout
    Path(name).rename("renamed")
    (info,) = results("info", "renamed", "--layers")
    assert kind in info["format"] and info["outputs"][0]["shape"][2] == expected.shape[2]
    assert info["layers"].count("\n") > 10
    run("run", "renamed", "--input", "ids.npy", "--output", "out.npy")
    np.testing.assert_allclose(np.load("out.npy"), expected, atol=1e-4)


def test_convert_replaces_only_when_forced_and_never_its_input():
    run("convert", DATA / "llama", "m.gguf")
    assert "--force" in refusal("convert", DATA / "llama", "m.gguf")
    assert "overwrite an input" in refusal("convert", "m.gguf", "./m.gguf", "--force")
    run("convert", "m.gguf", "m", "--quantize", "q4_k")
    assert "overwrite an input" in refusal("convert", "m", "m/model.safetensors", "--force")
    assert "give its folder" in refusal("info", "m/model.safetensors")
    size = Path("m.gguf").stat().st_size
    run("convert", DATA / "llama", "m.gguf", "--force", "--dtype", "f16")
    assert Path("m.gguf").stat().st_size < size


def test_the_classes_of_a_picture():
    model, picture = with_picture("vit")
    expected = softmax(model.predict(picture)[0])
    Path("labels").write_text("".join(f"kind {i}\r\n" for i in range(len(expected))))
    flags = "run", ENCODERS / "vit", "--image", PICTURE, "--labels", "labels", "--top", "2"
    (found,) = results(*flags)
    best = np.argsort(-expected)[:2]
    assert [own["label"] for own in found["classes"]] == [f"kind {i}" for i in best]
    assert [own["probability"] for own in found["classes"]] == pytest.approx(expected[best])
    assert run(*flags).stdout.startswith(f"{100 * expected.max():5.1f}%  kind {best[0]}\n")


@pytest.mark.parametrize(
    ("choice", "mean", "deviation"),
    [
        ("imagenet", [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]),
        ("unit", 0, 255),
        ("signed", 127.5, 127.5),
        ("bytes", 0, 1),
    ],
)
def test_a_model_without_a_folder_must_be_told_its_pixels(choice, mean, deviation):
    pixels = px.ops.picture_load(PICTURE).numpy()
    side, model = min(pixels.shape[:2]), px.Model()
    model.flatten(model.input([3, side, side]))
    model.save("m.safetensors")
    assert "--normalize" in refusal("run", "m.safetensors", "--image", PICTURE)
    run("run", "m.safetensors", "--image", PICTURE, "--normalize", choice, "-o", "out.npy")
    top, left = ((own - side) // 2 for own in pixels.shape[:2])
    expected = (pixels[top : top + side, left : left + side] - np.array(mean)) / deviation
    np.testing.assert_allclose(
        np.load("out.npy")[0], expected.transpose(2, 0, 1).ravel(), atol=1e-5
    )


def test_texts_through_a_folder_and_through_its_onnx_file():
    model, inputs = with_texts("distilbert", [TEXT])
    folder = Path(shutil.copytree(ENCODERS / "distilbert", "copy"))
    (folder / "onnx").mkdir()
    model.save_onnx(folder / "onnx" / "model.onnx")
    for path in (folder, folder / "onnx" / "model.onnx"):
        first, second = results("run", path, "--text", TEXT, "--text", "a dog")
        assert first["outputs"][0]["values"] == pytest.approx(
            model.predict(inputs).ravel(), abs=1e-5
        )
        assert second["input"] == "a dog"


def test_each_class_of_a_multi_label_model_has_its_own_probability():
    config = Path(shutil.copytree(ENCODERS / "distilbert", "m"), "config.json")
    options = json.loads(config.read_text()) | {"problem_type": "multi_label_classification"}
    config.write_text(json.dumps(options))
    (found,) = results("run", "m", "--text", TEXT)
    expected = 1 / (1 + np.exp(-np.sort(found["outputs"][0]["values"])[::-1]))
    assert [own["probability"] for own in found["classes"]] == pytest.approx(expected)


def test_a_target_may_be_one_of_the_names_of_a_class():
    Path("labels").write_text("dog\ntabby, tabby cat\nfox\n")
    flags = "--text", TEXT, "--labels", "labels", "--target", "tabby"
    assert results("explain", ENCODERS / "distilbert", *flags)[0]["class"] == 1


def test_embeddings_and_search():
    texts = ["a dog ran far away from the house", TEXT, "a dog"]
    model, inputs = with_texts("sentences", texts)
    expected = model.predict(inputs)
    Path("lines").write_text("\n\n".join(texts), "utf-16")
    flags = "embed", ENCODERS / "sentences", "--lines", "lines"
    run(*flags, "--output", "vectors.npy")
    np.testing.assert_allclose(np.load("vectors.npy"), expected, atol=1e-5)
    best, *_ = results(*flags, "--query", TEXT)
    assert (best["line"], best["input"], best["cosine"]) == (3, TEXT, pytest.approx(1))


def test_pooling_leaves_out_the_padding():
    model, inputs = with_texts("bert", [TEXT])
    flags = "embed", ENCODERS / "bert", "--text", TEXT, "--text", TEXT * 3
    tokens = model.predict(inputs)[0]
    assert tokens.ndim == 2
    for pooling, expected in {
        "mean": tokens.mean(0),
        "first": tokens[0],
        "last": tokens[-1],
    }.items():
        found = results(*flags, "--pooling", pooling)[0]["embedding"]
        assert found == pytest.approx(expected, abs=1e-5)


def test_the_explanation_of_a_picture():
    model, picture = with_picture("resnet")
    expected = model.explain(picture, method="grad_cam", target=1).relevance
    flags = "explain", ENCODERS / "resnet", "--image", PICTURE, "--method", "grad-cam"
    (found,) = results(*flags, "--target", "1", "-o", "map.npy", "-o", "map.png", "-o", "why.html")
    np.testing.assert_array_equal(np.load("map.npy"), expected)
    assert (found["class"], found["method"]) == (1, "grad-cam")
    assert found["gain"] == model.score_explanation(picture, expected, target=1)[0].gain
    assert px.ops.picture_load("map.png").shape[2] == 3
    page = Path("why.html").read_text()
    assert PICTURE.name in page and str(PICTURE.parent) not in page


def test_the_explanations_of_texts():
    model, inputs = with_texts("distilbert", [TEXT])
    (found,) = results("explain", ENCODERS / "distilbert", "--text", TEXT, "-o", "why.html")
    assert found["relevance"] == pytest.approx(model.explain(inputs).relevance[0])
    assert len(found["tokens"]) == len(found["relevance"])
    flags = "explain", ENCODERS / "sentences", "--text", TEXT
    assert results(*flags, "--similar-to", TEXT)[0]["score"] == pytest.approx(1)
    assert "--similar-to" in refusal(*flags)
    first, second = results("explain", DATA / "gpt2", "--text", TEXT, "--reply", "2")
    assert second["tokens"] == [*first["tokens"], first["token"]] and any(second["relevance"])


def test_generate_uses_the_template_if_there_is_one(chatty):
    model, tokenizer = px.Model.load_pretrained(chatty), px.Tokenizer(chatty)
    asked = tokenizer.encode_chat([{"role": "user", "content": TEXT}])
    cases = [(DATA / "llama",), (chatty, "--raw"), (chatty,)]
    for flags, prompt in zip(cases, [tokenizer.encode(TEXT)] * 2 + [asked], strict=True):
        (found,) = results("generate", *flags, "--prompt", TEXT, "--tokens", "6")
        assert found["tokens"] == model.generate(prompt, 6).tokens
    assert run("generate", chatty, "--prompt", TEXT, "--tokens", "6").stdout == found["text"] + "\n"


def test_chat_keeps_the_conversation(chatty):
    model, tokenizer = px.Model.load_pretrained(chatty), px.Tokenizer(chatty)
    first, second = results("chat", chatty, "--tokens", "2", stdin="a\r\n\nb\n")
    turns = ("user", "a"), ("assistant", first["text"]), ("user", "b")
    prompt = tokenizer.encode_chat([{"role": role, "content": text} for role, text in turns])
    assert second["prompt_tokens"] == len(prompt)
    assert second["tokens"] == model.generate(prompt, 2).tokens
    assert "no chat template" in refusal("chat", DATA / "llama")


def test_bench():
    flags = "--seconds", "0", "--trace", "trace.json"
    (found,) = results("bench", ENCODERS / "resnet", "--batch", "3", *flags)
    assert found["shape"][0] == 3 and found["seconds"] > 0
    assert any("conv" in row["op"] for row in found["profile"])
    assert json.loads(Path("trace.json").read_text())
    assert results("bench", ENCODERS / "bert", "--length", "7", *flags)[0]["shape"] == [1, 7]
    assert results("bench", DATA / "gpt2", "--tokens", "4", *flags)[0]["tokens_per_second"] > 0


def test_a_label_cannot_command_the_terminal():
    model, _ = with_picture("vit")
    model.set_labels([f"\x1b]0;\x9b{i}\n" for i in range(model.class_count())])
    model.save_pretrained("m")
    printed = run("run", "m", "--image", PICTURE, "--top", "1").stdout
    assert printed[:-1].isprintable()
    assert results("run", "m", "--image", PICTURE)[0]["classes"][0]["label"][:5] == "\x1b]0;\x9b"


@pytest.mark.parametrize("line", [[], ["run", "m"], ["table"], ["finetune", "m", "--data", "d"]])
def test_wrong_usage(line):
    done = attempt(*line)
    assert done.returncode == 2 and "Usage: pulsatrix" in done.stderr


@pytest.mark.parametrize("name", ["m.onnx", "m.safetensors"])
def test_converted_embeddings_are_not_taken_for_classes(name):
    run("convert", ENCODERS / "sentences", name)
    flags = name, "--tokenizer", ENCODERS / "sentences", "--text", TEXT
    assert results("run", *flags)[0]["classes"] == []
    assert "--similar-to" in refusal("explain", *flags)


def test_embed_says_when_its_vectors_are_logits():
    for model in (ENCODERS / "distilbert", DATA / "llama"):
        assert "logits" in run("embed", model, "--text", TEXT).stderr
    assert run("embed", ENCODERS / "sentences", "--text", TEXT).stderr == ""


def test_an_output_for_each_token_needs_a_position_to_explain():
    flags = ENCODERS / "bert", "--text", TEXT
    assert "--position" in refusal("explain", *flags)
    tags = [own["label"] for own in results("run", *flags)[0]["classes"]]
    found = [results("explain", *flags, "--position", at)[0] for at in range(len(tags))]
    assert [own["label"] for own in found] == tags
    assert len({own["score"] for own in found}) == len(tags)
    assert "not classes" in refusal("explain", ENCODERS / "dinov2", "--image", PICTURE)


def test_an_onnx_file_that_cannot_generate_says_what_can():
    run("convert", DATA / "llama", "m.onnx")
    flags = "--tokenizer", DATA / "llama", "--prompt", TEXT
    assert "folder or a GGUF file" in refusal("generate", "m.onnx", *flags)


def test_bench_gives_a_model_of_any_size_a_usual_picture():
    run("convert", ENCODERS / "resnet", "m.onnx")
    assert results("bench", "m.onnx", "--seconds", "0")[0]["shape"] == [1, 3, 224, 224]


def test_a_text_that_is_too_long():
    message = refusal("run", ENCODERS / "distilbert", "--text", "cat " * 999)
    assert message.endswith(": shorten it")
