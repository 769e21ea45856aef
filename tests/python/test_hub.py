"""Models that are named as on Hugging Face, with a mock of huggingface_hub."""

import fnmatch
import itertools
import json
import shutil
import sys
from pathlib import Path

import pytest
from numpy.testing import assert_array_equal

import pulsatrix as px
from pulsatrix import errors
from pulsatrix._hub import resolve

UNREAD = ["README.md", "pytorch_model.bin", "other.safetensors", "onnx/model.onnx", "vocab.txt"]


class Hub:
    """Serves the folders under `remote`, and copies what is asked for to `cache`."""

    def __init__(self, root):
        self.remote, self.cache, self.requests = root / "remote", root / "cache", []

    def publish(self, name, source):
        folder = shutil.copytree(source, self.remote / name)
        for file in UNREAD:
            (folder / file).parent.mkdir(exist_ok=True)
            (folder / file).touch()
        return folder

    def snapshot_download(self, repo_id, *, allow_patterns):
        self.requests.append(repo_id)
        if not (self.remote / repo_id).is_dir():
            raise RuntimeError("404 Repository Not Found")
        for file in files_in(self.remote / repo_id):
            if any(fnmatch.fnmatchcase(file, pattern) for pattern in allow_patterns):
                (self.cache / repo_id / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(self.remote / repo_id / file, self.cache / repo_id / file)
        return str(self.cache / repo_id)


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "huggingface_hub", mock := Hub(tmp_path))
    return mock


@pytest.fixture
def gpt2(data, tmp_path):
    px.Model.load_pretrained(data / "gpt2").save_pretrained(tmp_path / "source")
    px.Tokenizer(data / "gpt2/tokenizer.json").save(tmp_path / "source")
    return tmp_path / "source"


def expect_model_of(name, folder):
    found, expected = (px.Model.load_pretrained(path) for path in (name, folder))
    assert_array_equal(found.read_parameter(), expected.read_parameter())
    assert found.describe() == expected.describe()


@pytest.mark.parametrize("name", ["birds/Heron-1.5B", "heron"])
def test_only_the_files_that_are_read_are_downloaded(hub, gpt2, name):
    hub.publish(name, gpt2)
    assert px.Tokenizer(name).encode("The heron") == px.Tokenizer(gpt2).encode("The heron")
    assert files_in(hub.cache / name) == {"tokenizer.json"}
    px.Model.load_pretrained(name, flags=px.constants.PRETRAINED_FROM_SCRATCH)
    assert files_in(hub.cache / name) == files_in(gpt2) - {"model.safetensors"}
    expect_model_of(name, gpt2)
    assert files_in(hub.cache / name) == files_in(gpt2)


def test_an_adapter_beside_the_weights_is_downloaded_and_applied(hub, gpt2):
    folder, adapted = hub.publish("birds/heron", gpt2), px.Model.load_pretrained(gpt2)
    adapted.add_lora(["attn.c_proj"], rank=2)
    adapted.save_adapter(folder)
    expect_model_of("birds/heron", folder)
    assert px.Model.load_pretrained("birds/heron").read_parameter().size == (
        adapted.read_parameter().size
    )


def test_an_index_names_the_shards(hub, gpt2):
    folder = hub.publish("birds/heron", gpt2)
    (folder / "model.safetensors").rename(folder / "part[1].safetensors")
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"any": "part[1].safetensors"}}))
    expect_model_of("birds/heron", gpt2)
    assert not files_in(hub.cache / "birds/heron") & set(UNREAD)
    for damaged in ["{", "[1]", '{"weight_map": 1}']:
        index.write_text(damaged)
        with pytest.raises(errors.FormatError, match=r"birds/heron: .* damaged"):
            px.Model.load_pretrained("birds/heron")


def test_the_modules_of_sentence_transformers_name_the_pooling(hub, data):
    source = next((data / "encoders").glob("*/modules.json")).parent
    hub.publish("birds/sentences", source)
    batch = px.Tokenizer("birds/sentences").encode_batch(["the heron " * 30], truncate=True)
    assert batch.ids.shape == (1, 24)
    expect_model_of("birds/sentences", source)
    assert "1_Pooling/config.json" in files_in(hub.cache / "birds/sentences")


def test_a_vocabulary_stands_in_for_a_missing_tokenizer_file(hub):
    (folder := hub.remote / "birds/bert").mkdir(parents=True)
    (folder / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nheron\n")
    assert px.Tokenizer("birds/bert").encode("heron") == [2, 5, 3]


def test_a_gguf_file_is_named_after_its_model(hub, data):
    (folder := hub.remote / "birds/llama").mkdir(parents=True)
    px.Model.load_pretrained(data / "llama").save_gguf(folder / "small.gguf")
    pieces = {f"large-0000{piece}-of-00002.gguf" for piece in (1, 2)}
    for piece in pieces:
        (folder / piece).touch()
    expect_model_of("birds/llama/small.gguf", folder / "small.gguf")
    assert files_in(hub.cache / "birds/llama") == {"small.gguf"}
    resolve("birds/llama/large-00001-of-00002.gguf")
    assert files_in(hub.cache / "birds/llama") == {"small.gguf", *pieces}
    with pytest.raises(errors.IoError, match=r"has no file huge\.gguf"):
        px.Model.load_pretrained("birds/llama/huge.gguf")


def test_a_local_path_wins_and_what_is_no_name_stays_a_path(hub, gpt2):
    shutil.copytree(gpt2, "birds/heron")
    expect_model_of("birds/heron", gpt2)
    paths = ["./heron", "../a/b", "/a/b", "a/b/c", "a/", "a b", "~/a", "a/b.gguf", Path("a/b")]
    for path, load in itertools.product(paths, [px.Tokenizer, px.Model.load_pretrained]):
        with pytest.raises(errors.IoError):
            load(path)
    assert hub.requests == []


def test_a_failure_names_the_model_and_the_cause(hub, monkeypatch):
    with pytest.raises(errors.IoError, match=r"birds/dodo: .* Hugging Face failed: 404"):
        px.Model.load_pretrained("birds/dodo")
    (hub.remote / "birds/empty").mkdir(parents=True)
    with pytest.raises(errors.IoError, match=r"birds/empty .* has no tokenizer"):
        px.Tokenizer("birds/empty")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    for load in (px.Model.load_pretrained, px.Tokenizer):
        with pytest.raises(errors.IoError, match=r"no such file .*`pip install huggingface_hub"):
            load("birds/dodo")
