"""Each system call of saving or loading fails in turn, or the process is killed at it."""

import gzip
import itertools
import os
import shutil
import signal
from pathlib import Path

import pytest
from faults import armed, fail_in_turn, kinds, watch
from samples import cpu, digest, folder, load_table, network, ramp, save_tensor
from valid_calls import DATA

import pulsatrix as px
from pulsatrix.c import check, ffi, lib
from pulsatrix.errors import FormatError, IoError

OUT = Path("out")


def checkpoint(device):
    model, optimizer = network(device, hidden=20_000), px.Optimizer(device=device)
    model.train_step(optimizer, "mse", ramp(1, 4), ramp(1, 2))
    return lambda: model.save(OUT / "file", optimizer)


def model_folder(device):
    model = px.Model.load_pretrained(DATA / "gpt2-headless", device=device)
    return lambda: model.save_pretrained(OUT)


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


SAVES = [checkpoint, gguf_file, onnx_file, array, heat_map, page, report, trace]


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
    """What any reader finds under each name, through links too."""
    return {path.name: path.read_bytes() for path in OUT.iterdir() if path.is_file()}


def replacing(prepare):
    """Returns a save, a function that restores the earlier folder, and the files on either side."""
    save = prepare(cpu())

    def restore():
        shutil.rmtree(OUT, ignore_errors=True)
        shutil.copytree(DATA / "llama-options", OUT)
        for name in ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]:
            (OUT / name).write_text("{}")
        # As in a download cache.
        (OUT / "config.json").rename("shared")
        (OUT / "config.json").symlink_to("../shared")
        return save

    restore()
    old = model_files()
    save()
    assert old.keys() - model_files().keys(), "no file had to be removed"
    return save, restore, old, model_files()


@pytest.fixture(params=["with links", "without links"])
def has_links(request):
    watch().lacks_links = request.param == "without links"
    yield not watch().lacks_links
    watch().lacks_links = False


@pytest.mark.parametrize("prepare", [model_folder, tokenizer])
def test_a_failed_save_leaves_a_folder_as_it_was(prepare, has_links):
    _, restore, old, new = replacing(prepare)

    def inspect(has_failed):
        assert model_files() == (old if has_failed else new)
        assert {path.name for path in OUT.iterdir()} == model_files().keys()

    fail_in_turn(kinds.FAILED_CALL, restore, IoError, inspect=inspect)


@pytest.mark.parametrize(
    ("prepare", "key"), [(model_folder, "config.json"), (tokenizer, "tokenizer.json")]
)
def test_a_killed_save_leaves_the_old_folder_or_the_new(prepare, key, has_links):
    save, restore, old, new = replacing(prepare)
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
            assert contents() == new
    assert outcomes.count(False) > 4 and outcomes.count(True) > has_links


def loading(device):
    network(device, hidden=20_000).save("checkpoint")
    save_tensor(device, ramp(200_000), "array")
    table = "a,b\n" + "".join(f"{row},{row * row % 1009}\n" for row in range(9000))
    Path("table").write_bytes(gzip.compress(table.encode()))
    weights = folder("gpt2") / "model.safetensors"
    return {
        "checkpoint": lambda: digest(px.Model.load("checkpoint", device=device).parameters()),
        "array": lambda: digest(px.ops.tensor_load("array", device=device)),
        "table": lambda: load_table(device, "table"),
        str(weights): lambda: digest(
            px.Model.load_pretrained("folder", device=device).parameters()
        ),
        "folder/tokenizer.json": lambda: px.Tokenizer("folder").encode("The heron"),
    }


PATHS = ["checkpoint", "array", "table", "folder/model.safetensors", "folder/tokenizer.json"]


@pytest.mark.parametrize("path", PATHS)
def test_a_failed_read_is_not_blamed_on_the_file(path):
    load = loading(cpu())[path]
    fail_in_turn(kinds.FAILED_CALL, lambda: load, IoError)


@pytest.mark.parametrize("path", PATHS)
def test_a_file_may_be_shortened_while_it_is_read(path):
    load, content = loading(cpu())[path], Path(path).read_bytes()
    fail_in_turn(
        kinds.SHORTENED_FILE, lambda: Path(path).write_bytes(content) and load, FormatError, path
    )
