"""Models, files and calls that several tests need."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
from valid_calls import DATA

import pulsatrix as px
from pulsatrix.c import callback, check, ffi, lib

_kept = []


def cpu():
    return px.Device("cpu", threads=1)


def new_options(name, fields):
    options = ffi.new(f"{name} *")
    check(getattr(lib, f"{name}_init")(options, ffi.sizeof(name)))
    for field, value in fields.items():
        setattr(options, field, value)
    return options


def lending_device(blocks, may_allocate):
    """A CPU whose allocator keeps its live blocks in that dict."""

    def allocate(_user, _kind, size, alignment, out):
        if not may_allocate():
            return lib.PX_ERROR_OUT_OF_MEMORY
        block = ffi.new("char[]", size + alignment)
        out[0] = block + -int(ffi.cast("uintptr_t", block)) % alignment
        blocks[out[0]] = block
        return lib.PX_OK

    def deallocate(_user, _kind, data, _size):
        del blocks[data]

    callbacks = {
        "allocate": callback("px_allocate_callback", allocate),
        "deallocate": ffi.callback("px_deallocate_callback", deallocate),
    }
    _kept.append(callbacks)
    device = cpu()
    device._create(lib.px_device_open, b"cpu", new_options("px_device_options", callbacks))
    return device


def digest(values):
    return hashlib.sha256(np.asarray(values).tobytes()).digest()


def ramp(*shape):
    return np.linspace(-1, 1, np.prod(shape), dtype=np.float32).reshape(shape)


def network(device, inputs=4, hidden=4, **options):
    model = px.Model(device=device, **options)
    model.dense(model.dense(model.input([inputs]), hidden, activation="tanh"), 2)
    return model


def folder(name, to="folder", **config):
    """A copy of one in tests/data, with these options changed."""
    path = Path(shutil.copytree(DATA / name, to, dirs_exist_ok=True)) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return path.parent


def adapted(model, rank=1):
    """Gives a Llama an adapter whose weights all differ."""
    model.add_lora(["q_proj", "up_proj"], rank=rank)
    model.parameters()[:] = ramp(*model.parameters().shape)
    return model


def changing(model, change):
    """Gives a function that changes a copy of the model, which a failure must leave as it was."""

    def state(own):
        values = np.empty(own.summarize().weight_count, np.float32)
        out = px.from_dlpack(values, device=own.device)
        check(lib.px_model_read_parameter(own.c, ffi.NULL, out.c))
        return own.describe(), digest(values)

    before = state(model)

    def change_copy():
        copy = model.clone()
        try:
            change(copy)
        except px.Error:
            assert state(copy) == before
            raise
        return state(copy)

    return change_copy


def load_table(device, path, **fields):
    """Gives a digest of its features."""
    options = new_options("px_table_options", fields)
    features, table = ffi.new("px_tensor *"), ffi.new("px_table **")
    check(lib.px_table_load(device.c, str(path).encode(), options, features, ffi.NULL, table))
    values = np.empty(tuple(features.shape[0:2]), np.float32)
    check(lib.px_tensor_read(features, ffi.from_buffer(values), values.nbytes))
    check(lib.px_buffer_free(features.buffer))
    check(lib.px_table_free(table[0]))
    return digest(values)


def save_tensor(device, values, path):
    px.ops.tensor_save(px.from_dlpack(values, device=device), path)


def safetensors(head, data=b""):
    return len(head).to_bytes(8, "little") + head + data


def split_checkpoint(path):
    """Its description, and a function that writes it again with another."""
    content = Path(path).read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    head = json.loads(content[8:end])

    def write(description, to):
        text = json.dumps(head | {"__metadata__": {"pulsatrix": description}}).encode()
        Path(to).write_bytes(safetensors(text, content[end:]))

    return head["__metadata__"]["pulsatrix"], write
