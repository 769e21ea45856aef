"""Model folders and tokenizers as other tools save them, and saving over another one."""

import json
import shutil

import numpy as np
import pytest
from folders import change

import pulsatrix as px
from pulsatrix.c import ffi, lib
from pulsatrix.errors import DataError, NotFoundError, ShapeError, UnsupportedError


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


@pytest.mark.parametrize(
    ("weights", "magnitude"),
    [
        ({"mscale": 3, "mscale_all_dim": 0.5}, (1 + 0.3 * np.log(2)) / (1 + 0.05 * np.log(2))),
        ({"mscale": 3}, 1 + 0.1 * np.log(2)),
    ],
)
def test_yarns_mscale_multiplies_queries_and_keys(data, device, folder, weights, magnitude):
    rope = json.loads((data / "qwen3" / "config.json").read_text())["rope_parameters"]
    plain = folder("qwen3", rope_parameters=rope | {"attention_factor": 1})
    model = px.Model.load_pretrained(plain, device=device)
    for name in model.parameter_names():
        if name.endswith(("q_norm.weight", "k_norm.weight")):
            model.parameters(name)[:] = model.read_parameter(name) * magnitude
    found = logits(folder("qwen3", rope_parameters=rope | weights), device)
    np.testing.assert_allclose(found, model.predict([np.arange(5)]), 1e-5, 1e-5)


def test_max_window_layers_stands_for_layer_types(device, folder):
    found = []
    for first in range(3):
        kinds = ["full_attention"] * first + ["sliding_attention"] * (2 - first)
        expected = logits(folder("qwen2", layer_types=kinds), device, 9)
        found.append(logits(folder("qwen2", layer_types=None, max_window_layers=first), device, 9))
        np.testing.assert_array_equal(found[-1], expected)
    assert not np.allclose(found[0], found[1]) and not np.allclose(found[1], found[2])


def test_a_folder_without_a_head_says_so(device, folder):
    with pytest.raises(NotFoundError, match="the folder has no head"):
        logits(folder("qwen2", tie_word_embeddings=False, architectures=["Qwen2Model"]), device)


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


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("bert", {"do_lower_case": False}),
        ("bert", {"strip_accents": False}),
        ("bert", {"tokenize_chinese_chars": False}),
        ("roberta", {"add_prefix_space": True}),
    ],
)
def test_a_tokenizers_options_override_its_file(folder, tmp_path, name, options):
    """Without tokenizer.json, the tokenizer is built from the options alone."""
    path, text, saved = folder(f"encoders/{name}"), "The héron 鷺川", tmp_path / "saved"
    px.Tokenizer(path).save(saved)
    before = px.Tokenizer(saved).encode(text)
    for own in (path, saved):
        change(own / "tokenizer_config.json", **options)
    assert px.Tokenizer(saved).encode(text) == px.Tokenizer(path).encode(text) != before
    change(saved / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    assert px.Tokenizer(saved).encode(text) == before


@pytest.mark.parametrize("file", ["tokenizer_config.json", "tokenizer.json"])
def test_a_text_may_be_truncated_on_the_left(data, tmp_path, file):
    px.Tokenizer(data / "encoders" / "bert").save(tmp_path)
    rule = {"direction": "Left", "max_length": 9, "strategy": "LongestFirst", "stride": 0}
    options = {"truncation": rule} if file == "tokenizer.json" else {"truncation_side": "left"}
    change(tmp_path / file, **options)
    tokenizer, text = px.Tokenizer(tmp_path), "the heron stands in the river"
    ids, batch = tokenizer.encode(text), tokenizer.encode_batch([text], max_length=5, truncate=True)
    assert batch.ids.tolist() == [ids[:1] + ids[-4:]] and len(ids) > 5


def test_an_id_past_the_vocabulary_has_no_text(data):
    tokenizer = px.Tokenizer(data / "gpt2")
    assert tokenizer.decode([*tokenizer.encode("Hello"), 50_300]) == "Hello"


def test_a_run_that_the_regular_expressions_give_up_on_is_an_error(data):
    tokenizer = px.Tokenizer(data / "gpt2")
    with pytest.raises(DataError, match="at byte 3"):
        tokenizer.encode("The" + "\n" * 1_000_000 + "heron stands")
