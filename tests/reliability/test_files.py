"""Each system call of saving or loading fails in turn, or the process is killed at it."""

import functools
import gzip
import itertools
import json
import os
import shutil
import signal
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from faults import armed, fail_in_turn, kinds, watch
from samples import adapted, changing, cpu, digest, folder, load_table, network, ramp, save_tensor
from valid_calls import DATA, HEADER

import pulsatrix as px
from pulsatrix.c import check, ffi, lib
from pulsatrix.errors import FormatError, IoError

OUT = Path("out")


@pytest.fixture
def in_memory(monkeypatch):
    """The tests of folders make thousands of renames, each of which may wait for a disk."""
    with tempfile.TemporaryDirectory(
        dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    ) as path:
        monkeypatch.chdir(path)
        yield


def trained_optimizer(device):
    optimizer = px.Optimizer(device=device)
    network(device, hidden=20_000).train_step(optimizer, "mse", ramp(1, 4), ramp(1, 2))
    return optimizer


def checkpoint(device):
    model, optimizer = network(device, hidden=20_000), px.Optimizer(device=device)
    model.train_step(optimizer, "mse", ramp(1, 4), ramp(1, 2))
    return lambda: model.save(OUT / "file", optimizer)


def model_folder(device):
    model = px.Model.load_pretrained(DATA / "gpt2-headless", device=device)
    return lambda: model.save_pretrained(OUT)


def optimizer_file(device):
    optimizer = trained_optimizer(device)
    return lambda: optimizer.save(OUT / "file")


def encoder_folder(device):
    model = px.Model.load_pretrained(DATA / "encoders" / "sentences", device=device)
    return lambda: model.save_pretrained(OUT)


def adapter(device):
    model = adapted(px.Model.load_pretrained(DATA / "llama", device=device))
    return lambda: model.save_adapter(OUT)


def gguf_file(device):
    model, words = (
        px.Model.load_pretrained(DATA / "llama", device=device),
        px.Tokenizer(DATA / "llama"),
    )
    return lambda: model.save_gguf(OUT / "file", words)


def onnx_file(device):
    model = network(device, hidden=20_000)
    return lambda: model.save_onnx(OUT / "file")


def tokenizer(_):
    loaded = px.Tokenizer(DATA / "gpt2")
    return lambda: loaded.save(OUT)


def array(device):
    return lambda: save_tensor(device, ramp(200_000), OUT / "file")


def heat_map(device):
    return lambda: px.ops.heatmap_write(ramp(8, 8), None, OUT / "file", device=device)


def page(device):
    relevance = px.Tensor(ramp(300), device=device)
    return lambda: px.ops.token_heatmap_write(["a"] * 300, relevance, OUT / "file")


def report(device):
    model = network(device)
    return lambda: model.write_report(ramp(8, 4), OUT / "file")


def trace(device):
    check(lib.px_profile_start(device.c))
    for _ in range(20):
        network(device).predict(ramp(1, 4))
    check(lib.px_profile_stop(device.c, profile := ffi.new("px_profile **")))
    return lambda: check(lib.px_profile_write_trace(profile[0], bytes(OUT / "file")))


FILE_WRITERS = {
    "px_model_save": checkpoint,
    "px_optimizer_save": optimizer_file,
    "px_model_save_gguf": gguf_file,
    "px_model_save_onnx": onnx_file,
    "px_tensor_save": array,
    "px_heatmap_write": heat_map,
    "px_token_heatmap_write": page,
    "px_model_write_report": report,
    "px_profile_write_trace": trace,
}
SAVES = list(FILE_WRITERS.values())
# Each has its function, and the file without which its folder does not load.
FOLDER_WRITERS = {
    model_folder: ("px_model_save_pretrained", "config.json"),
    encoder_folder: ("px_model_save_pretrained", "config.json"),
    adapter: ("px_model_save_adapter", "adapter_config.json"),
    tokenizer: ("px_tokenizer_save", "tokenizer.json"),
}


def contents():
    return {path.name: path.read_bytes() for path in OUT.iterdir()}


def first_save(save):
    OUT.mkdir()
    save()
    return contents()


def make_old(new):
    shutil.rmtree(OUT)
    OUT.mkdir()
    for name in new:
        (OUT / name).write_bytes(b"old")


def has_unnamed_files():
    try:
        os.close(os.open(".", os.O_TMPFILE | os.O_WRONLY))
    except OSError:
        return False
    return True


@pytest.mark.parametrize("lacks_unnamed_files", [False, True])
@pytest.mark.parametrize("prepare", SAVES)
def test_a_failed_save_leaves_whole_files_and_no_others(prepare, lacks_unnamed_files):
    watch().lacks_unnamed_files = lacks_unnamed_files
    save = prepare(cpu())
    new = first_save(save)

    def inspect(has_failed):
        found = contents()
        assert found.keys() == new.keys()
        assert all(found[name] in (b"old", new[name]) for name in new)
        assert (found != new) == has_failed

    fail_in_turn(kinds.FAILED_CALL, lambda: make_old(new) or save, IoError, inspect=inspect)


def test_the_step_that_names_a_draft_is_among_the_failed_calls():
    """A system call that bypasses the C library would escape these tests."""
    if not has_unnamed_files():
        pytest.skip("the file system has no unnamed files")
    watch().lacks_unnamed_files = False
    save = heat_map(cpu())
    first_save(save)
    calls = fail_in_turn(kinds.FAILED_CALL, lambda: save, IoError)
    assert calls >= {"open", "write", "fsync", "linkat", "rename"}


def killed(save, countdown):
    """Saves in a child, and says whether that was killed at so late a system call."""
    if (child := os.fork()) == 0:
        with armed(kinds.KILL, countdown):
            save()
        os._exit(0)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return code != 0


@pytest.mark.parametrize("prepare", SAVES)
def test_a_killed_save_leaves_whole_files(prepare):
    save = prepare(cpu())
    new = first_save(save)
    for countdown in itertools.count(1):
        make_old(new)
        was_killed, found = killed(save, countdown), contents()
        assert all(found.pop(name) in (b"old", new[name]) for name in new)
        # Between getting a name and getting its place, a whole draft may be left.
        assert all(draft in new.values() for draft in found.values()) or not has_unnamed_files()
        if not was_killed:
            break
    assert contents() == new and countdown > 4


def model_files():
    """What any reader finds under each name, through links too, and where modules.json leads."""
    files = {path.name: path.read_bytes() for path in OUT.iterdir() if path.is_file()}
    if modules := json.loads(files.get("modules.json", "[]")):
        files["the pooling"] = (OUT / modules[1]["path"] / "config.json").read_bytes()
    return files


def strays():
    """The subfolders of a sentence encoder are expected, but no other, and no broken link."""
    others = (path for path in OUT.iterdir() if not path.is_file())
    return [path for path in others if not path.name.startswith("1_Pooling")]


OLD_FILES = {
    adapter: {"adapter_config.json": "{}", "adapter_model.safetensors": "{}"},
    encoder_folder: {"modules.json": '[{}, {"path": "1_Pooling"}]', "1_Pooling/config.json": "{}"},
}


def replacing(prepare):
    """Returns a save, a function that restores the earlier folder, and the files on either side."""
    save = prepare(cpu())

    def restore():
        shutil.rmtree(OUT, ignore_errors=True)
        shutil.copytree(DATA / "llama-options", OUT)
        for name in ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]:
            (OUT / name).write_text("{}")
        for name, text in OLD_FILES.get(prepare, {}).items():
            (OUT / name).parent.mkdir(exist_ok=True)
            (OUT / name).write_text(text)
        # As in a download cache.
        (OUT / "config.json").rename("blob")
        (OUT / "config.json").symlink_to("../blob")
        return save

    restore()
    old = model_files()
    save()
    assert prepare is adapter or old.keys() - model_files().keys(), "no file had to be removed"
    return save, restore, old, model_files()


@pytest.fixture(params=["with links", "without links"])
def has_links(request):
    watch().lacks_links = request.param == "without links"
    yield not watch().lacks_links
    watch().lacks_links = False


@pytest.mark.usefixtures("in_memory")
@pytest.mark.parametrize("prepare", FOLDER_WRITERS)
def test_a_failed_save_leaves_a_folder_as_it_was(prepare, has_links):
    _, restore, old, new = replacing(prepare)

    def inspect(has_failed):
        assert model_files() == (old if has_failed else new)
        assert not strays()

    fail_in_turn(kinds.FAILED_CALL, restore, IoError, inspect=inspect)


@pytest.mark.usefixtures("in_memory")
@pytest.mark.parametrize("prepare", FOLDER_WRITERS)
def test_a_killed_save_leaves_the_old_folder_or_the_new(prepare, has_links):
    save, restore, old, new = replacing(prepare)
    _, key = FOLDER_WRITERS[prepare]
    outcomes = []
    for countdown in itertools.count(1):
        restore()
        was_killed, found = killed(save, countdown), model_files()
        assert found in (old, new) or (not has_links and key not in found)
        outcomes.append(found == new)
        if not was_killed:
            break
        if found in (old, new):
            save()
            assert model_files() == new and not strays()
    assert outcomes.count(False) > 4 and outcomes.count(True) > has_links


# Each function below writes a file, and returns its path and a function that reads it.


def parameters(load, path, device):
    return lambda: digest(load(path, device=device).parameters())


def read_checkpoint(device):
    network(device, hidden=20_000).save("file")
    return "file", parameters(px.Model.load, "file", device)


def read_optimizer(device):
    trained_optimizer(device).save("file")
    return "file", lambda: px.Optimizer.load("file", device=device).close()


def read_array(device):
    save_tensor(device, ramp(200_000), "file")
    return "file", lambda: digest(px.ops.tensor_load("file", device=device))


def map_array(device):
    save_tensor(device, ramp(200_000), "file")
    return "file", lambda: digest(px.ops.tensor_map("file", device=device))


def read_table(device):
    table = "a,b\n" + "".join(f"{row},{row * row % 1009}\n" for row in range(9000))
    Path("file").write_bytes(gzip.compress(table.encode()))
    return "file", lambda: load_table(device, "file")


def read_text(_):
    Path("file").write_text("owl " * 5000)
    return "file", lambda: px.read_text("file")


def read_picture(device):
    noise = np.random.default_rng(0).normal(size=(100, 100))
    px.ops.heatmap_write(noise, None, "file", device=device)
    return "file", lambda: digest(px.ops.picture_load("file", device=device))


def read_folder(device):
    path = folder("gpt2")
    return path / "model.safetensors", parameters(px.Model.load_pretrained, path, device)


def read_shards(device):
    path = folder("gpt2-options")
    largest = max(path.glob("model-*"), key=lambda own: own.stat().st_size)
    return largest, parameters(px.Model.load_pretrained, path, device)


def read_encoder(device):
    path = folder("encoders/sentences")
    model = functools.partial(px.Model.load_pretrained, path, device=device)
    return path / "model.safetensors", lambda: model().describe()


def read_tokenizer(_):
    return folder("gpt2") / "tokenizer.json", lambda: px.Tokenizer("folder").encode("The heron")


def read_vocabulary(_):
    path = folder("encoders/roberta")
    return path / "vocab.json", lambda: px.Tokenizer(path).encode("The heron")


def read_gguf(device):
    first_save(gguf_file(device))
    return OUT / "file", parameters(px.Model.load_pretrained, OUT / "file", device)


def read_gguf_tokenizer(device):
    first_save(gguf_file(device))
    return OUT / "file", lambda: px.Tokenizer(OUT / "file").encode("The heron")


def read_onnx(device):
    network(device, hidden=20_000).save_onnx("file")
    return "file", parameters(px.Model.load_onnx, "file", device)


def read_external_data(device):
    path, load = read_onnx(device)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights")
    return "weights", load


def read_weights(device):
    network(device, hidden=20_000, seed=1).save("file")
    return "file", changing(network(device, hidden=20_000), lambda own: own.load_weights("file"))


def read_adapter(device, has_adapter=False):
    model = px.Model.load_pretrained(DATA / "llama", device=device)
    adapted(model.clone(), rank=16).save_adapter(OUT)
    if has_adapter:
        model.add_lora(["q_proj", "up_proj"], rank=16)
    return OUT / "adapter_model.safetensors", changing(model, lambda own: own.load_adapter(OUT))


def replace_adapter(device):
    return read_adapter(device, has_adapter=True)


READERS = {
    "px_model_load": [read_checkpoint],
    "px_optimizer_load": [read_optimizer],
    "px_tensor_load": [read_array],
    "px_tensor_map": [map_array],
    "px_table_load": [read_table],
    "px_text_load": [read_text],
    "px_picture_load": [read_picture],
    "px_model_load_pretrained": [read_folder, read_shards, read_encoder, read_gguf],
    "px_tokenizer_load": [read_tokenizer, read_vocabulary, read_gguf_tokenizer],
    "px_model_load_onnx": [read_onnx, read_external_data],
    "px_model_load_weights": [read_weights],
    "px_model_load_adapter": [read_adapter, replace_adapter],
}
LOADS = list(itertools.chain(*READERS.values()))
# A mapped file must not be shortened, a shorter text is valid, and the last is too small.
NEVER_TOO_SHORT = [map_array, read_text, read_vocabulary]


def test_every_function_that_takes_a_path_is_tried():
    with_path = {
        name
        for name, function in HEADER.functions.items()
        if any(own.name == "path" for own in function.variables)
    }
    tried = {*FILE_WRITERS, *(name for name, _ in FOLDER_WRITERS.values()), *READERS}
    # It only remembers its path.
    assert with_path - tried == {"px_backend_add_library_folder"}


@pytest.mark.parametrize("prepare", LOADS)
def test_a_failed_read_is_not_blamed_on_the_file(prepare):
    _, load = prepare(cpu())
    fail_in_turn(kinds.FAILED_CALL, lambda: load, IoError)


@pytest.mark.parametrize("prepare", [own for own in LOADS if own not in NEVER_TOO_SHORT])
def test_a_file_may_be_shortened_while_it_is_read(prepare):
    path, load = prepare(cpu())
    content = Path(path).read_bytes()
    fail_in_turn(
        kinds.SHORTENED_FILE, lambda: Path(path).write_bytes(content) and load, FormatError, path
    )
