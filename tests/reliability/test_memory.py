"""Each large allocation fails in turn. The sizes make every one large that the data decides."""

import gzip
import itertools
import json
import struct
from pathlib import Path

import numpy as np
import pytest
from faults import armed, fail_in_turn, kinds, resources, struck, watch
from samples import (
    adapted,
    changing,
    cpu,
    digest,
    folder,
    lending_device,
    load_table,
    network,
    ramp,
    safetensors,
    save_tensor,
)
from valid_calls import DATA

import pulsatrix as px
from pulsatrix.c import check, ffi, lib
from pulsatrix.errors import OutOfMemoryError

MANY = 20_000


def fit(method, precision="full", rows=MANY, hidden=4, **more):
    def prepare(device):
        model = network(device, hidden=hidden, precision=precision)
        optimizer, data = px.Optimizer(method, device=device), (ramp(rows, 4), ramp(rows, 2))
        options = {"batch_size": rows // 2 + 1, "validation": data} | more
        return lambda: model.fit(optimizer, "mse", *data, **options).validation_loss

    return prepare


def explain(**options):
    def prepare(device):
        model = network(device)
        return lambda: digest(model.explain(ramp(MANY // 2, 4), **options).relevance)

    return prepare


def convolve(device):
    model = px.Model(device=device)
    maps = model.batch_norm(model.conv2d(model.images(3, 8, 8), 8, kernel=3, activation="relu"))
    model.dense(model.flatten(model.pool2d(maps, "global_average")), 2)
    return lambda: model.loss_and_gradient("mse", ramp(2, 3, 64, 64), ramp(2, 2))


def sequence_model(device):
    model = px.Model(device=device)
    steps = model.recurrent(model.sequences(2), "lstm", 2)
    model.retnet_block(model.rwkv_block(model.mamba_block(steps, states=1)), 1)
    return model


def feed(device):
    model, state = sequence_model(device), px.State(device=device)
    return lambda: digest(model.feed(state, ramp(1, MANY // 2, 2)))


def train_sequences(device):
    model, x = sequence_model(device), ramp(1, MANY // 2, 2)
    return lambda: model.loss_and_gradient("mse", x, x)


def explain_sequences(device):
    model = sequence_model(device)
    return lambda: digest(model.explain(ramp(1, MANY // 2, 2)).relevance)


def train_tokens(device):
    path = folder("llama", num_hidden_layers=1)
    model = px.Model.load_pretrained(path, device=device, flags=lib.PX_PRETRAINED_FROM_SCRATCH)
    tokens = np.arange(4 * 300).reshape(4, 300) % 100
    return lambda: model.loss_and_gradient("cross_entropy", tokens, tokens)


def field(device):
    free, target = np.ones((2, 300, 300), np.uint8), np.zeros((2, 300, 300), np.uint8)
    target[:, ::2], distances = 1, np.zeros(free.shape, np.int32)
    views = [px.from_dlpack(own, device=device) for own in (free, free[0], target, distances)]
    *inputs, out = (view.c for view in views)

    def solve():
        check(lib.px_field_solve(device.c, *inputs, 2, 3, 5, out, ffi.NULL))
        return digest(distances), len(views)

    return solve


def generate(device):
    path = folder("gpt2", vocab_size=MANY, n_embd=4, n_head=1, n_layer=1, n_positions=MANY)
    model = px.Model.load_pretrained(path, device=device, flags=lib.PX_PRETRAINED_FROM_SCRATCH)
    return lambda: model.generate([1, 2], MANY, temperature=1, on_token=lambda _: px.STOP).tokens


def converse(device):
    path = folder("gpt2", n_embd=64, n_head=1, n_layer=1, n_positions=1000)
    model = px.Model.load_pretrained(path, device=device, flags=lib.PX_PRETRAINED_FROM_SCRATCH)
    state = px.State(device=device)

    def two_turns():
        turns = [[[1] * length, [2] * 200] for length in [3, 400]]
        replies = [model.generate_batch(prompts, 2, state=state) for prompts in turns]
        return [own.tokens for turn in replies for own in turn], state.clone().lengths()

    return two_turns


def clone(device):
    model = network(device, hidden=MANY)
    return lambda: digest(model.clone().parameters())


def top_k(device):
    x, values = px.Tensor(ramp(1, 5 * MANY), device=device), np.zeros((1, MANY), np.float32)
    out, none = px.from_dlpack(values, device=device), ffi.NULL
    return lambda: check(lib.px_top_k(device.c, x.c, MANY, 1, out.c, none)) or digest(values)


def checkpoint(device):
    model, optimizer = network(device, hidden=MANY), px.Optimizer("lbfgs", device=device)
    model.train_step(optimizer, "mse", ramp(1, 4), ramp(1, 2))

    def save_and_load():
        model.save("model", optimizer)
        model.load_with_optimizer("model", device=device)
        check(lib.px_model_load_weights(model.c, b"model", ffi.NULL))
        return digest(model.parameters())

    return save_and_load


def arrays(device):
    idx = b"\0\0\x08\1" + (5 * MANY).to_bytes(4, "big") + bytes(5 * MANY)
    Path("idx").write_bytes(gzip.compress(idx))

    def save_and_load():
        save_tensor(device, ramp(MANY), "npy")
        return [digest(px.ops.tensor_load(path, device=device)) for path in ["npy", "idx"]]

    return save_and_load


def table_of_numbers(device):
    Path("table").write_text("a,b\n" + "1.5,2\n" * MANY, "utf-16")
    return lambda: load_table(device, "table")


def token_heat_map(device):
    relevance = px.Tensor(ramp(MANY), device=device)
    return lambda: px.ops.token_heatmap_write(["a"] * MANY, relevance, "page")


def wide_llama(device, **config):
    sizes = {"num_hidden_layers": 1, "hidden_size": 32, "head_dim": 8, "intermediate_size": 2048}
    path = folder("llama", **sizes | config)
    return px.Model.load_pretrained(path, device=device, flags=lib.PX_PRETRAINED_FROM_SCRATCH)


def quantize(device):
    return changing(wide_llama(device), lambda own: own.quantize("q8_0"))


def quantized_products(device):
    model, x = px.Model(device=device), ramp(80, 1024)
    model.dense(model.dense(model.input([1024]), 128, name="wide"), 256)
    model.quantize("q4_0")
    model.add_lora(["wide"], rank=1)
    return lambda: (digest(model.predict(x)), model.loss_and_gradient("mse", x, ramp(80, 256)))


def add_adapter(device):
    return changing(wide_llama(device), lambda own: own.add_lora(["up_proj"], rank=16))


def merge_adapter(device):
    model = wide_llama(device)
    model.quantize("q8_0")
    model.add_lora(["up_proj"], rank=16)
    return changing(model, px.Model.merge_adapter)


def evaluate_classes(device):
    model, classes = px.Model(device=device), np.arange(200)
    model.dense(model.input([4]), 200)
    return lambda: digest(model.evaluate_classes(ramp(200, 4), classes).confusion)


def explain_reply(device):
    model, tokens = wide_llama(device), np.arange(12)[None]
    return lambda: digest(model.explain_reply(tokens, 10).relevance)


def fit_by_length(device):
    model, optimizer = px.Model(device=device), px.Optimizer(device=device)
    model.dense(model.embedding(model.tokens(2), 2, 1), 2)
    tokens = np.ones((MANY // 2, 2), np.int64)
    targets = np.where(np.arange(MANY).reshape(-1, 2) % 4 == 3, lib.PX_IGNORE_INDEX, 0)
    options = {"batch_size": MANY // 4, "group_by_length": True}
    return lambda: model.fit(optimizer, "cross_entropy", tokens, targets, **options).loss


def imported_model(device):
    model, x = px.Model(device=device), ramp(1, 3, 64, 64)
    maps = model.conv2d(model.images(3, 64, 64), 8, kernel=3, activation="relu")
    model.dense(model.flatten(model.pool2d(maps, "max", kernel=2)), 4)
    model.save_onnx("model.onnx")
    imported = px.Model.load_onnx("model.onnx", device=device)
    return lambda: digest(imported.predict(x))


def adapter_folder(device):
    model = wide_llama(device)
    source, load = adapted(model.clone(), 16), changing(model, lambda own: own.load_adapter("out"))
    return lambda: source.save_adapter("out") or load()


def weights_file(device):
    network(device, hidden=MANY, seed=1).save("file")
    return changing(network(device, hidden=MANY), lambda own: own.load_weights("file"))


def optimizer_file(device):
    optimizer = px.Optimizer(device=device)
    network(device, hidden=MANY).train_step(optimizer, "mse", ramp(1, 4), ramp(1, 2))
    return lambda: optimizer.save("file") or px.Optimizer.load("file", device=device).close()


def model_folder(device):
    model = wide_llama(device)

    def save_and_load():
        model.save_pretrained("out")
        return digest(px.Model.load_pretrained("out", device=device).parameters())

    return save_and_load


def gguf_file(device):
    model = wide_llama(device)
    model.quantize("q8_0")

    def save_and_load():
        model.save_gguf("file")
        return digest(px.Model.load_pretrained("file", device=device).predict(np.array([[1]])))

    return save_and_load


def mapped_array(device):
    save_tensor(device, ramp(MANY), "npy")
    return lambda: digest(px.ops.tensor_map("npy", device=device))


def text_file(_):
    Path("text").write_text("ä" * 5 * MANY, "cp1252")
    return lambda: px.read_text("text")


IN_OUR_HANDS = {
    "patience": fit("adam", rows=2, hidden=MANY, epochs=2, patience=1),
    "recomputation": fit("adam", recompute=True),
    "adam": fit("adam"),
    "lbfgs": fit("lbfgs", rows=2, hidden=MANY),
    "f16": fit("adamw", "f16", rows=2, hidden=MANY),
    "relevance": explain(),
    "integrated": explain(method="integrated_gradients", steps=1),
    "smooth": explain(method="smooth_grad", steps=1),
    "occlusion": explain(method="occlusion", patch=2),
    "search": explain(method="most_faithful", steps=1, removal_steps=2),
} | {own.__name__: own for own in [convolve, feed, generate, converse, clone, top_k, field]}
IN_OUR_HANDS |= {own.__name__: own for own in [train_sequences, explain_sequences, train_tokens]}
IN_OUR_HANDS |= {own.__name__: own for own in [quantize, quantized_products, imported_model]}
IN_OUR_HANDS |= {own.__name__: own for own in [add_adapter, merge_adapter, fit_by_length]}
IN_OUR_HANDS |= {own.__name__: own for own in [evaluate_classes, explain_reply]}


def picture(device):
    noise = px.Tensor(np.random.default_rng(0).normal(size=(300, 300)), device=device)

    def draw_and_load():
        px.ops.heatmap_write(noise, None, "png")
        return digest(px.ops.picture_load("png", device=device))

    return draw_and_load


def reading(content, device):
    Path("picture").write_bytes(content)
    return lambda: digest(px.ops.picture_load("picture", device=device))


def bmp(device):
    pixels = bytes(3 * 300 * 300)
    head = struct.pack("<2sI4xIIiiHH24x", b"BM", 54 + len(pixels), 54, 40, 300, 300, 1, 24)
    return reading(head + pixels, device)


def webp(device):
    """A lossless picture of one color. Its five codes have one symbol each, and so take no bits."""
    codes = sum(0b101 << 11 * index for index in range(5))
    data = b"\x2f" + (299 | 299 << 14 | codes << 35).to_bytes(15, "little")
    head = struct.pack("<4sI8sI", b"RIFF", 12 + len(data), b"WEBPVP8L", len(data))
    return reading(head + data, device)


def jpeg(device):
    """A gray picture. Each of its two tables has only the symbol 0, which takes one bit."""

    def segment(marker, body):
        return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body

    segments = [
        segment(0xDB, b"\0" + b"\1" * 64),
        segment(0xC0, struct.pack(">BHHB", 8, 320, 320, 1) + b"\1\x11\0"),
        *(segment(0xC4, bytes([table, 1]) + bytes(16)) for table in [0x00, 0x10]),
        segment(0xDA, b"\1\1\0\0\x3f\0"),
    ]
    return reading(b"\xff\xd8" + b"".join(segments) + bytes(40 * 40 // 4) + b"\xff\xd9", device)


def trace(device):
    model, x = network(device), ramp(1, 4)

    def record_and_write():
        check(lib.px_profile_start(device.c))
        try:
            for _ in range(1000):
                model.predict(x)
        finally:
            check(lib.px_profile_stop(device.c, out := ffi.new("px_profile **")))
            profile = ffi.gc(out[0], lib.px_profile_free)
        check(lib.px_profile_write_trace(profile, b"trace"))

    return record_and_write


def large_tokenizer(size=4000):
    path = folder("llama", "words") / "tokenizer.json"
    description = json.loads(path.read_text())
    vocabulary = description["model"]["vocab"]
    vocabulary |= {f"word{index}": index for index in range(len(vocabulary), size)}
    path.write_text(json.dumps(description))
    return px.Tokenizer(path.parent)


def tokenizer_folder(_):
    tokenizer = large_tokenizer()
    return lambda: tokenizer.save("out") or px.Tokenizer("out").encode("The heron")


def gguf_tokenizer(device):
    tokenizer = large_tokenizer()
    model = wide_llama(device, vocab_size=4000, hidden_size=4, intermediate_size=4)
    return lambda: model.save_gguf("file", tokenizer) or px.Tokenizer("file").encode("The heron")


def chat(_):
    tokenizer, messages = px.Tokenizer(DATA / "gpt2"), [{"role": "user", "content": "a " * 50}] * 99
    template = "{% for own in messages %}{{ own | tojson }}{% endfor %}"
    return lambda: tokenizer.encode_chat(messages, chat_template=template)


def encode_batch(_):
    tokenizer, texts = px.Tokenizer(DATA / "gpt2"), ["a " * 20, *["a"] * 1000]
    return lambda: digest(tokenizer.encode_batch(texts)[0])


def report(device):
    model, x = px.Model(device=device), px.Tensor(ramp(1, 3, 200, 200), device=device)
    model.dense(model.flatten(model.conv2d(model.images(3, 200, 200), 1, kernel=20, stride=20)), 2)
    return lambda: model.write_report(x, "page", methods=["grad_cam"], removal_steps=1)


def tokenize(_):
    text = (DATA / "text.txt").read_text() * 20

    def round_trip():
        tokenizer = px.Tokenizer(DATA / "gpt2")
        return tokenizer.decode(tokenizer.encode(text))

    return round_trip


def table_of_labels(device):
    Path("table").write_text("name\n" + "".join(f"label{index}\n" for index in range(MANY)))
    return lambda: load_table(device, "table")


def wide_table(device):
    Path("table").write_text(",".join(f"x{index}" for index in range(MANY)) + "\n" + "1," * MANY)
    return lambda: load_table(device, "table")


def long_cells(device):
    Path("table").write_text("ä" * 50 * MANY + ",b\n1,2\n3," + " " * 50 * MANY + "4\n", "cp1252")
    return lambda: load_table(device, "table")


def many_keys(device):
    model = network(device)
    for key in range(3000):
        model.set_metadata(str(key), "")
    model.set_metadata("last", "x" * 5 * MANY)
    return lambda: model.clone().save("model")


def many_nodes(device):
    def build_and_use():
        model, x = px.Model(device=device), ramp(1, 2)
        node = model.input([2])
        for _ in range(1000):
            node = model.layer_norm(model.dense(node, 2, activation="tanh"))
        model.clone().save("model")
        model = px.Model.load("model", device=device)
        return model.loss_and_gradient("mse", 0 * x, x), digest(model.explain(x).relevance)

    return build_and_use


def onnx_file(device):
    model = px.Model(device=device)
    node = model.dense(model.input([MANY]), 2)
    for _ in range(300):
        node = model.layer_norm(model.dense(node, 2, activation="tanh"))

    def save_and_load():
        model.save_onnx("model.onnx")
        return digest(px.Model.load_onnx("model.onnx", device=device).parameters())

    return save_and_load


def long_config(device):
    path = folder("gpt2-options", _notes=[{"a": 1}] * MANY)
    return lambda: digest(px.Model.load_pretrained(path, device=device).parameters())


def long_header(device):
    entry = {"dtype": "U8", "shape": [0], "data_offsets": [0, 0]}
    Path("file").write_bytes(safetensors(json.dumps(dict.fromkeys(range(5000), entry)).encode()))
    return lambda: px.ops.tensor_load("file", "0", device=device).shape


def metadata(device):
    model = network(device)

    def set_and_save():
        check(lib.px_model_set_metadata(model.c, b"key", b'"' * 10 * MANY))
        model.clone().save("model")
        return digest(px.Model.load("model", device=device).parameters())

    return set_and_save


FILES = [checkpoint, arrays, table_of_numbers, token_heat_map, trace, mapped_array, text_file]
FILES += [adapter_folder, weights_file, optimizer_file, model_folder, gguf_file]
# They go through crates that abort for want of memory, so the library asks for it ahead.
IN_OTHER_HANDS = [
    picture,
    bmp,
    webp,
    jpeg,
    report,
    tokenize,
    tokenizer_folder,
    gguf_tokenizer,
    chat,
    encode_batch,
    table_of_labels,
    wide_table,
    long_cells,
    many_keys,
    many_nodes,
    onnx_file,
    long_config,
    long_header,
    metadata,
]


@pytest.mark.parametrize("name", IN_OUR_HANDS)
def test_any_allocation_may_fail(name):
    fail_in_turn(kinds.ANY_ALLOCATION, lambda: IN_OUR_HANDS[name](cpu()), OutOfMemoryError)


@pytest.mark.parametrize("prepare", FILES)
def test_any_allocation_for_a_file_may_fail(prepare):
    fail_in_turn(kinds.ANY_ALLOCATION, lambda: prepare(cpu()), OutOfMemoryError)


@pytest.mark.parametrize("prepare", IN_OTHER_HANDS)
def test_memory_may_run_out_at_any_point(prepare):
    fail_in_turn(kinds.PEAK_ALLOCATION, lambda: prepare(cpu()), OutOfMemoryError)


@pytest.mark.parametrize("method", ["adam", "lbfgs"])
def test_the_hosts_allocator_may_refuse_a_block_of_any_size(method):
    blocks, countdown = {}, 0

    def may_allocate():
        nonlocal countdown
        countdown -= 1
        return countdown != 0

    device = lending_device(blocks, may_allocate)

    def train():
        model, optimizer = network(device), px.Optimizer(method, device=device)
        model.fit(optimizer, "mse", ramp(8, 4), ramp(8, 2), batch_size=3)
        model.save("model", optimizer)
        return digest(px.Model.load_with_optimizer("model", device=device)[0].predict(ramp(1, 4)))

    expected = train()
    for refused in itertools.count(1):
        countdown = refused
        try:
            assert train() == expected
        except OutOfMemoryError:
            assert countdown <= 0
        else:
            assert countdown > 0, "a refusal went unreported"
            break
        assert not blocks
    assert refused > 10


def test_a_freed_tokenizer_leaves_nothing_in_the_threads_that_used_it():
    use = tokenize(None)
    watch()
    use()
    before = resources()
    for _ in range(20):
        use()
    assert resources() == before


def test_threads_may_fail_to_start():
    values = ramp(400, 400)
    expected = network(cpu(), 400).predict(values)
    for countdown in [1, 2]:
        model = network(px.Device("cpu", threads=3), 400)
        with armed(kinds.FAILED_CALL, countdown):
            assert np.array_equal(model.predict(values), expected)
        assert struck() == "pthread_create"
