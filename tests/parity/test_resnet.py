"""ResNets from timm's folders, and the pictures that they take."""

import json
import subprocess
from pathlib import Path

import downloads
import numpy as np
import pytest
import timm
import torch
from calling import call
from PIL import Image, ImageOps
from safetensors.torch import save_file

from bench.workload import ROOT


def download(name):
    return str(downloads.download(name, ["config.json", "model.safetensors"]))


@pytest.fixture(scope="module")
def resnet18():
    return download("timm/resnet18.a1_in1k")


@pytest.fixture
def load(px):
    models = []

    def load(folder, **fields):
        options, path = px.options("px_pretrained_options", **fields), str(folder).encode()
        function = px.lib.px_model_load_pretrained
        models.append(px.create("px_model *", function, px.device, path, options))
        return models[-1]

    yield load
    for model in models:
        call(px, "model_free", model)


def theirs(folder):
    return timm.create_model(f"local-dir:{folder}", pretrained=True).eval()


def predict(px, model, images, classes=1000):
    logits = torch.full((len(images), classes), torch.nan)
    call(px, "model_predict", model, images, 1, logits, 1)
    return logits


def parameter(px, model, name, like, gradient=False):
    view, values = px.ffi.new("px_tensor *"), torch.empty_like(like.detach())
    call(
        px, "model_parameters", model, name.encode(), *((None, view) if gradient else (view, None))
    )
    call(px, "copy", view, values)
    return values


def expect_logits(px, model, reference, images):
    with torch.no_grad():
        expected = reference(images)
    found = predict(px, model, images, expected.shape[1])
    print(f"largest difference {(found - expected).abs().max():.2g}")
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"])
def test_published_logits(px, load, name):
    folder = download(name)
    model, reference = load(folder), theirs(folder)
    for shape in ((2, 3, 224, 224), (1, 3, 97, 130)):
        expect_logits(px, model, reference, torch.randn(shape))


def test_resnet34_logits(px, load, tmp_path):
    reference = timm.create_model("resnet34", num_classes=7, zero_init_last=False)
    for _ in range(30):  # Until the running statistics fit the activations.
        reference(torch.randn(4, 3, 64, 64))
    save_file(reference.state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"architecture": "resnet34", "num_classes": 7}')
    expect_logits(px, load(tmp_path), reference.eval(), torch.randn(2, 3, 64, 64))


def error_of_a_step(px, model, reference):
    """Checks the loss and the running statistics, and gives the largest error of a gradient."""
    images, labels = torch.randn(4, 3, 96, 96), torch.tensor([1, 50, 999, 7])
    expected = torch.nn.functional.cross_entropy(reference(images.double()), labels)
    expected.backward()
    loss, kind = px.ffi.new("double *"), px.lib.PX_LOSS_CROSS_ENTROPY
    call(px, "model_loss_and_gradient", model, kind, images, 1, labels, 1, 0, 0, loss)
    assert loss[0] == pytest.approx(expected.item(), rel=1e-5)
    for name, values in reference.named_buffers():
        if values.is_floating_point():
            found = parameter(px, model, name, values)
            torch.testing.assert_close(found, values, rtol=1e-4, atol=1e-5)
    errors = [
        (parameter(px, model, name, values, gradient=True) - values.grad).norm()
        / values.grad.norm()
        for name, values in reference.named_parameters()
    ]
    return torch.stack(errors).max().item()


def test_a_training_step_in_f64(px, load, resnet18):
    model = load(resnet18, dtype=px.lib.PX_DTYPE_F64)
    assert error_of_a_step(px, model, theirs(resnet18).double().train()) <= 1e-9


# For about half of all batches, rounding to f32 puts the input of some ReLU on the other side of 0,
# in PyTorch as here. That moves the gradients by up to 2%. A fault would show in every batch.
def test_a_training_step_in_f32(px, load, resnet18):
    steps = (
        error_of_a_step(px, load(resnet18), theirs(resnet18).double().train()) for _ in range(8)
    )
    assert any(error <= 1e-4 for error in steps)


def test_timm_loads_a_model_with_a_new_head(px, load, resnet18, tmp_path):
    model, original = load(resnet18, classes=3), theirs(resnet18)
    call(px, "model_save_pretrained", model, str(tmp_path).encode())
    saved = theirs(tmp_path)
    assert saved.fc.weight.shape == (3, 512)
    assert saved.fc.weight.std() > 0
    assert torch.equal(saved.layer4[1].conv2.weight, original.layer4[1].conv2.weight)
    expect_logits(px, model, saved, torch.randn(1, 3, 64, 64))


def scene(width, height):
    """Smooth, so that JPEG's decoders differ only by rounding."""
    coarse = np.random.default_rng(0).integers(256, size=(6, 7, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def decoded(px, path):
    view = px.ffi.new("px_tensor *")
    call(px, "picture_load", px.device, str(path).encode(), view)
    pixels = np.empty(tuple(view.shape[0 : view.rank]), np.uint8)
    call(px, "tensor_read", view, px.ffi.from_buffer(pixels.data), pixels.nbytes)
    return view, pixels


@pytest.mark.parametrize(
    ("file", "mode", "options"),
    [("a.png", mode, {}) for mode in ("RGB", "RGBA", "L", "LA", "P", "1")]
    + [("a.bmp", mode, {}) for mode in ("RGB", "RGBA", "L", "P", "1")]
    + [("a.webp", mode, {"lossless": own}) for mode in ("RGB", "RGBA") for own in (False, True)]
    + [("a.jpg", mode, {}) for mode in ("RGB", "L", "CMYK")]
    + [("a.jpg", "RGB", {"progressive": True}), ("a.jpg", "RGB", {"subsampling": 0})],
)
def test_pictures_decode_as_in_pillow(px, tmp_path, file, mode, options):
    scene(203, 117).convert(mode).save(tmp_path / file, **options)
    view, found = decoded(px, tmp_path / file)
    call(px, "buffer_free", view.buffer)
    difference = np.abs(found.astype(int) - np.array(Image.open(tmp_path / file).convert("RGB")))
    # JPEG leaves the rounding and the upsampling of colour to the decoder.
    assert difference.max() == 0 if file != "a.jpg" else difference.mean() < 1


@pytest.mark.parametrize("file", ["a.png", "a.jpg", "a.webp"])
@pytest.mark.parametrize("orientation", range(10))
def test_pictures_are_turned_as_in_pillow(px, tmp_path, file, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    scene(203, 117).save(tmp_path / file, exif=exif)
    view, found = decoded(px, tmp_path / file)
    call(px, "buffer_free", view.buffer)
    expected = np.array(ImageOps.exif_transpose(Image.open(tmp_path / file)))
    assert found.shape == expected.shape and np.abs(found.astype(int) - expected).mean() < 1


@pytest.mark.parametrize("size", [(640, 427), (301, 900), (50, 61), (235, 235)])
@pytest.mark.parametrize(
    "changes",
    [{}, {"interpolation": "bilinear", "crop_mode": "squash"}, {"input_size": [3, 96, 160]}],
)
def test_pictures_are_prepared_as_by_timm(px, load, resnet18, tmp_path, size, changes):
    config = json.loads((Path(resnet18) / "config.json").read_text())
    config["pretrained_cfg"] |= changes
    (tmp_path / "config.json").write_text(json.dumps(config))
    noise = np.random.default_rng(0).integers(256, size=(size[1], size[0], 3), dtype=np.uint8)
    Image.fromarray(noise).save(tmp_path / "a.png")
    data = timm.data.resolve_data_config(pretrained_cfg=config["pretrained_cfg"])
    expected = timm.data.create_transform(**data)(Image.fromarray(noise))

    model = load(tmp_path, flags=px.lib.PX_PRETRAINED_FROM_SCRATCH)
    (view, _), found = decoded(px, tmp_path / "a.png"), torch.empty_like(expected)
    call(px, "model_prepare_picture", model, view, found)
    call(px, "buffer_free", view.buffer)
    # Pillow's weights are fixed-point, so a rare byte rounds the other way in either pass.
    levels = (found - expected).abs() * 255 * torch.tensor(data["std"]).view(3, 1, 1)
    assert levels.max() < 2.01
    assert levels.mean() < 0.01


def test_the_example_classify(resnet18, tmp_path):
    subprocess.run(["make", "--silent", "examples"], cwd=ROOT, check=True)
    scene(400, 300).save(tmp_path / "a.png")
    reference = theirs(resnet18)
    prepare = timm.data.create_transform(**timm.data.resolve_data_config(model=reference))
    expected = reference(prepare(scene(400, 300))[None])[0].softmax(0).topk(5)
    command = [ROOT / "build/classify", "--model", resnet18, "--image", tmp_path / "a.png"]
    found = json.loads(subprocess.check_output([*command, "--json"], text=True).splitlines()[-1])
    assert found["classes"] == expected.indices.tolist()
    assert found["probabilities"] == pytest.approx(expected.values.tolist(), rel=1e-2)
