"""Model folders and tokenizers as other tools save them, and saving over another one."""

import json
import shutil

import numpy as np
import pytest

import pulsatrix as px
from pulsatrix.c import ffi, lib
from pulsatrix.errors import DataError, ShapeError, UnsupportedError


@pytest.fixture
def folder(data, tmp_path):
    def copy(name, **options):
        path = shutil.copytree(data / name, tmp_path / name, dirs_exist_ok=True)
        change(path / "config.json", **options)
        return path

    return copy


@pytest.fixture
def logged():
    messages = []
    sink = ffi.callback("px_log_callback", lambda _, __, text: messages.append(ffi.string(text)))
    lib.px_set_log_callback(sink, ffi.NULL)
    yield messages
    lib.px_set_log_callback(ffi.NULL, ffi.NULL)


def change(path, **options):
    path.write_text(json.dumps(json.loads(path.read_text()) | options))


def names(path):
    return {file.name for file in path.iterdir()}


def logits(path, device, length=5):
    return px.Model.load_pretrained(path, device=device).predict([np.arange(length) % 7])


def test_an_option_that_transformers_never_reads_is_ignored_and_logged(
    data, device, folder, logged
):
    path = folder("llama", max_sequence_length=16, sliding_window=4096)
    np.testing.assert_array_equal(logits(path, device), logits(data / "llama", device))
    assert [text for text in logged if b"ignored" in text] == [
        b"config.json: the option max_sequence_length is ignored"
    ]


@pytest.mark.parametrize(
    "spelling",
    [
        {"rope_parameters": {"rope_type": "linear", "factor": 2}},
        {"rope_scaling": {"type": "linear", "factor": 2}, "rope_parameters": None},
        {"rope_scaling": {"rope_type": "linear", "type": "default", "factor": 2.0}},
    ],
)
def test_linear_rope_stretches_the_context(device, folder, spelling):
    rope = {"rope_type": "linear", "factor": 2}
    expected = logits(folder("llama", max_position_embeddings=32, rope_parameters=rope), device, 24)
    path = folder("llama", max_position_embeddings=16, **spelling)
    np.testing.assert_array_equal(logits(path, device, 24), expected)
    with pytest.raises(ShapeError, match="context of 32"):
        logits(path, device, 33)


def test_a_stored_head_with_other_values_is_not_tied(data, device, folder, tmp_path):
    expected, path = logits(data / "llama", device), folder("llama", tie_word_embeddings=True)
    px.Model.load_pretrained(path, device=device).save_pretrained(tmp_path / "saved")
    for own in [path, tmp_path / "saved"]:
        np.testing.assert_array_equal(logits(own, device), expected)


def small_resnet(path, **options):
    arguments = {"layers": [1, 1, 1, 1], "channels": [4, 4, 4, 4], "num_classes": 7, "in_chans": 3}
    path.mkdir(exist_ok=True)
    config = {"architecture": "resnet18", "num_classes": 7, "model_args": arguments}
    (path / "config.json").write_text(json.dumps(config | options))
    return path


def from_scratch(path, device, **options):
    return px.Model.load_pretrained(
        path, device=device, flags=lib.PX_PRETRAINED_FROM_SCRATCH, **options
    )


def test_a_new_head_replaces_every_count_of_classes(device, tmp_path):
    path = small_resnet(tmp_path, pretrained_cfg={"num_classes": 7, "label_names": list("abcdefg")})
    from_scratch(path, device, classes=2).save_pretrained(path)
    assert px.Model.load_pretrained(path, device=device).output_shape() == (1, 2)
    assert json.loads((path / "config.json").read_text())["pretrained_cfg"] == {"num_classes": 2}


def test_a_flat_config_gives_the_mean_and_the_deviation(device, tmp_path):
    path = small_resnet(tmp_path, input_size=[3, 8, 8], mean=[0.5, 0, 1], std=[0.25, 1, 2])
    out = px.Tensor.zeros([3, 8, 8], device=device)
    from_scratch(path, device).prepare_picture(np.full((9, 9, 3), 255, np.uint8), out=out)
    assert out.numpy()[:, 0, 0].tolist() == [2, 1, 0]


def test_an_argument_of_timms_model_is_followed_or_refused(device, tmp_path):
    with pytest.raises(UnsupportedError, match=r"model_args\.output_stride is 8"):
        from_scratch(small_resnet(tmp_path, model_args={"output_stride": 8}), device)


def test_saving_a_model_leaves_no_file_of_the_old_one(data, device, folder):
    path = folder("gpt2-options")
    (path / "pytorch_model.bin").write_text("the old weights")
    users = {"expected.json", "logits.safetensors"}
    px.Model.load_pretrained(data / "llama", device=device).save_pretrained(path)
    assert names(path) == users | {"config.json", "generation_config.json", "model.safetensors"}
    assert not any(file.is_symlink() for file in path.iterdir())
    np.testing.assert_array_equal(logits(path, device), logits(data / "llama", device))

    from_scratch(small_resnet(path.parent / "resnet"), device).save_pretrained(path)
    assert names(path) == users | {"config.json", "model.safetensors"}


def test_saving_a_tokenizer_leaves_no_file_of_the_old_one(data, folder):
    path = folder("llama")
    before = names(path)
    for name in ["special_tokens_map.json", "chat_template.jinja", "merges.txt"]:
        (path / name).write_text("{}")
    own = names(path)
    for source in [path, path / "tokenizer.json"]:
        px.Tokenizer(source).save(path)
        assert names(path) == own
    px.Tokenizer(data / "gpt2" / "tokenizer.json").save(path)
    assert names(path) == before - {"tokenizer_config.json"}


def test_files_that_belong_to_no_model_are_the_users_own(data, device, tmp_path):
    for name in ["vocab.txt", "pytorch_model.bin"]:
        (tmp_path / name).write_text("mine")
    px.Model.load_pretrained(data / "gpt2", device=device).save_pretrained(tmp_path)
    px.Tokenizer(data / "gpt2").save(tmp_path)
    assert names(tmp_path) >= {"vocab.txt", "pytorch_model.bin"}


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_text_that_spells_a_control_token_stays_text(data, name):
    tokenizer = px.Tokenizer(data / name)
    added = json.loads((data / name / "tokenizer.json").read_text())["added_tokens"]
    controls = {token["id"]: token["content"] for token in added if token["special"]}
    assert controls
    for number, spelling in controls.items():
        text = f"a{spelling}b"
        ids = tokenizer.encode(text, special=False)
        assert not controls.keys() & ids and tokenizer.decode(ids) == text
        assert number in tokenizer.encode(text, special=False, parse_special=True)


def test_a_control_token_among_the_ordinary_pieces_stays_text_too(tmp_path):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    pieces = [["</s>", 0], *([piece, -5] for piece in "</s>a")]
    description = {
        "added_tokens": [{"id": 0, "content": "</s>", "special": True, **flags}],
        "model": {"type": "Unigram", "unk_id": None, "vocab": pieces},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(description))
    assert px.Tokenizer(tmp_path).encode("a</s>") == [5, 1, 2, 3, 4]


def test_an_id_past_the_vocabulary_has_no_text(data):
    tokenizer = px.Tokenizer(data / "gpt2")
    assert tokenizer.decode([*tokenizer.encode("Hello"), 50_300]) == "Hello"


def test_a_run_that_the_regular_expressions_give_up_on_is_an_error(data):
    tokenizer = px.Tokenizer(data / "gpt2")
    with pytest.raises(DataError, match="at byte 3"):
        tokenizer.encode("The" + "\n" * 1_000_000 + "heron stands")
