"""Published encoders against transformers, from raw text or a picture's file to the output."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from downloads import download
from PIL import Image
from sentence_transformers import SentenceTransformer

import pulsatrix as px
from bench.workload import ROOT

STORY = (ROOT / "tests" / "data" / "text.txt").read_text()
TEXTS = [
    STORY,
    "Clara lives in São Paulo and works for Nestlé.",
    "",
    "鷺が川に 🐦  isn't\tit 12.5?",
    STORY * 9,
]
PAIRS = ["Where is the heron?", STORY * 9, "Nothing", "", STORY * 8]
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TEXT_MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": "AutoModel",
    SST2: "AutoModelForSequenceClassification",
    "dslim/bert-base-NER": "AutoModelForTokenClassification",
    "FacebookAI/roberta-base": "AutoModel",
    "FacebookAI/xlm-roberta-base": "AutoModel",
}
IMAGE_MODELS = {
    "google/vit-base-patch16-224": "AutoModelForImageClassification",
    "facebook/dinov2-small": "AutoModel",
    "microsoft/resnet-50": "AutoModelForImageClassification",
}


def assert_close(ours, theirs, tolerance=1e-4):
    theirs = np.asarray(theirs)
    np.testing.assert_allclose(ours, theirs, 0, tolerance * np.abs(theirs).max())


def assert_same_labels(model, peer):
    if hasattr(peer, "classifier"):
        assert {
            index: model.label(index) for index in range(model.class_count())
        } == peer.config.id2label


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_tokenizers(name, tmp_path):
    folder = download(name)
    peer, folders = transformers.AutoTokenizer.from_pretrained(folder), [folder]
    if any(folder.glob("vocab.*")):
        ignored = shutil.ignore_patterns("tokenizer.json", "*.safetensors", "onnx", "openvino")
        folders.append(shutil.copytree(folder, tmp_path / "plain", ignore=ignored))
    for tokenizer in map(px.Tokenizer, folders):
        for pairs, length in [([], 512), (PAIRS, 512), (PAIRS, 16), (PAIRS, 33)]:
            options = {"padding": True, "truncation": True, "max_length": length}
            expected = peer(TEXTS, pairs or None, return_token_type_ids=True, **options)
            batch = tokenizer.encode_batch(TEXTS, pairs, truncate=True, max_length=length)
            keys = "input_ids", "attention_mask", "token_type_ids"
            assert [own.tolist() for own in batch] == [expected[key] for key in keys]


@pytest.mark.parametrize("name", TEXT_MODELS)
@torch.no_grad()
def test_texts(name, tmp_path):
    folder, texts = download(name), TEXTS[:4]
    model = px.Model.load_pretrained(folder)
    batch = px.Tokenizer(folder).encode_batch(texts, truncate=True)
    output = model.predict(tuple(batch[: model.summarize().input_count]))
    model.save_pretrained(tmp_path)
    px.Tokenizer(folder).save(tmp_path)
    for source in (folder, tmp_path):
        if name.startswith("sentence-transformers"):
            assert_close(output, SentenceTransformer(str(source), device="cpu").encode(texts))
            continue
        peer = getattr(transformers, TEXT_MODELS[name]).from_pretrained(source)
        inputs = transformers.AutoTokenizer.from_pretrained(source)(
            texts, padding=True, return_tensors="pt"
        )
        assert_close(output, peer(**inputs)[0])
        assert_same_labels(model, peer)


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    """Two photographs of scikit-learn, one of them upright."""
    from sklearn.datasets import load_sample_images

    folder, (temple, flower) = tmp_path_factory.mktemp("pictures"), load_sample_images().images
    Image.fromarray(temple).save(folder / "temple.png")
    Image.fromarray(flower[:, 101:402]).save(folder / "flower.png")
    return sorted(folder.iterdir())


@pytest.mark.parametrize("name", IMAGE_MODELS)
@torch.no_grad()
def test_pictures(name, pictures, tmp_path):
    folder = download(name)
    model = px.Model.load_pretrained(folder)
    inputs = np.zeros((len(pictures), *model.input_shape()[1:]), np.float32)
    for path, row in zip(pictures, inputs, strict=True):
        model.prepare_picture(px.ops.picture_load(path), out=row)
    output = model.predict(inputs)
    model.save_pretrained(tmp_path)
    for source in (folder, tmp_path):
        processor = transformers.AutoImageProcessor.from_pretrained(source)
        expected = processor([Image.open(path) for path in pictures], return_tensors="pt")
        peer = getattr(transformers, IMAGE_MODELS[name]).from_pretrained(source)
        assert_close(inputs, expected.pixel_values, 1e-6)
        assert_close(output, peer(**expected)[0])
        assert_same_labels(model, peer)
    for sides in [(98, 154), (518, 518) if "dino" in name else (160, 256)]:
        other = torch.randn(1, 3, *sides)
        options = {"interpolate_pos_encoding": True} if "vit" in name else {}
        assert_close(model.predict(other), peer(other, **options)[0])
