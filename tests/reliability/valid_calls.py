"""A call that succeeds, for each function of the header.

An argument follows from its type, unless a hint matches "function.parameter", without px_. The
first hint that does counts. A new function needs hints only where the usual values do not serve.
"""

import functools
import itertools
import json
import re
from pathlib import Path

import numpy as np

import pulsatrix as px
from pulsatrix.c import check, ffi, lib
from tools.codegen import header

HEADER = header.read()
DATA = header.ROOT / "tests" / "data"
TENSOR = "const px_tensor *"
HANDLES = re.findall(r"typedef struct (\w+) \1;", header.HEADER.read_text())

NORM = r"(add_)?(layer|rms|batch|group)_norm\w*"
IMAGE = r"(lrp_)?(conv2d|pool2d|im2col|col2im)\w*"
# A dtype unless it is f32, and a shape; by default f32 of (2, 2).
TENSORS = {
    r"linear\.\w+_scale|lrp_stabilized_divide\.gating": None,
    r".*\.loss|blas_(dot|nrm2)\.out": (),
    r".*\.blocks": ("u8", 544),
    r"quantize\w*\.d?x|dequantize\.out": (2, 32),
    r"compare\.out|where\.condition|gae\.(terminated|truncated)": ("bool", 2, 2),
    r"(top_k|resample)\.indices": ("i64", 2, 2),
    r"philox_fill\..*": ("u64", 2, 2),
    r"tanh_gaussian\w*\.d?actions": (2, 2),
    r".*\.(indices|tokens|positions|actions|lengths)|cross_entropy\w*\.targets": ("i64", 2),
    r".*\.(done|clipped)": ("bool", 2),
    r"field_solve\.via_pass": ("u8", 2, 2),
    r"field_solve\.out": ("i32", 1, 2, 2),
    r"field_solve\..*": ("u8", 1, 2, 2),
    r".*\.key_mask": ("bool", 1, 2),
    r".*\.lse": (1, 1, 2),
    r"attention\.weights|retnet\w*\.(scores|\w+_state)": (1, 1, 2, 2),
    r"(rope|attention\w*|retnet\w*)\..*": (1, 2, 1, 2),
    r"group_norm\w*\.(mean|rstd)": (2, 1),
    rf".*\.(d?bias|scale|row_\w+)|{NORM}\.(d?weight|mean|rstd|running_\w+)": (2,),
    r"(reduce|logsumexp|power_mean)\.out|power_mean\w*\.(dy|relevance)": (2,),
    r".*\.columns": (2, 2, 1),
    rf"{IMAGE}\..*": (2, 2, 1, 1),
    r"lstm\w*\.\w*gates": (2, 8),
    r"recurrent\w*\.d?weight_\w+": (8, 2),
    r"gru\w*\.\w*gates": (2, 6),
    r"recurrent\w*\.d?bias_\w+": (8,),
    r"recurrent\w*\.saved": (2, 1, 12),
    r"recurrent\w*\.(d|r_)?[xy]": (2, 1, 2),
    r"mamba\w*\.d?d|rwkv\w*\.d?[wu]": (2,),
    r"mamba\w*\.d?a|causal_conv1d\w*\.d?weight|rwkv\w*\.d?mu": (2, 2),
    r"(causal_conv1d|rwkv_token_shift)\w*\.\w+_state": (1, 1, 2),
    r"rwkv_token_shift\w*\.(d?y|relevance)": (2, 1, 2, 2),
    r"rwkv\w*\.(initial|final)_state": (1, 3, 2),
    r"(mamba|causal_conv1d|rwkv|model_feed)\w*\..*": (1, 2, 2),
    r"(dqn|policy|ppo)\w*\.(d?q|q_\w+|d?logits|gradient)": (2, 2),
    r"(dqn|policy|ppo)\w*\..*|.*\.d?log_probabilities|token_heatmap_write\..*": (2,),
    r"model_explain_reply\.inputs": ("i64", 1, 3),
    r"model_explain_reply\.relevance": (1, 3),
    r"model_(explain|score_explanation)\..*": (1, 2),
    r".*\.picture": ("u8", 2, 2, 3),
    r"model_evaluate_classes\.targets": ("i64", 2),
    r"model_prepare_picture\.out": (3, 8, 8),
}

NUMBERS = {
    r".*\.quantization": lib.PX_QUANTIZATION_Q8_0,
    r"model_set_output_loss\.loss": lib.PX_LOSS_BCE_WITH_LOGITS,
    r"quantized_bytes\.cols": 32,
    r"rnn_cell\w*\.activation": lib.PX_UNARY_TANH,
    r"recurrent\w*\.cell": lib.PX_CELL_LSTM,
    r"token_heatmap_write\.token_count": 2,
    r"model_(transpose\.axis_count|(reshape|expand)\.rank)": 3,
    r"model_pad\.pad_count|model_(set_labels\.label|evaluate_classes\.class)_count": 2,
    r"model_label\.index": 1,
    r"model_generate_batch\.token_count": 2,
    r"state_rewind\.length": 0,
    r"model_(select\.index|conv_transpose2d\.output_padding)": 0,
    r"model_matmul\.b": lambda call: call.unfinished.custom_parameter([4], 0, 1),
    r"model_(gather\.indices|where\.condition)": lambda call: call.unfinished.scalar(1),
    r"model_load_onnx_bytes\.bytes": lambda call: len(onnx_bytes(call)),
    r"model_describe\.capacity": 1024,
    r"onnx_supported_ops\.capacity": 2048,
    r".*\.((second_)?axis|groups|\w*heads|\w*count)": 1,
    r"table_class_name\.index": 3,
    r".*\.rank|.*\.p": 2,
    r"view_slice\.start": 0,
    r".*\.(\w*bytes|max_tokens)": 16,
    r".*\.capacity": 256,
    r".*\.major": lib.PX_VERSION_MAJOR,
    r"model_(conv\w*2d|pool2d|(batch|group)_norm|flatten)\.input": lambda call: call.images,
    r"model_(conv1d|layer_norm_along)\.input": lambda call: call.unfinished.input([2, 4]),
    r"model_embedding\.tokens": lambda call: call.tokens,
    r"model_\w+\.(key_mask|lengths)": lib.PX_NO_NODE,
}

TEXTS = {
    r"device_find\..*": lambda call: call.device.describe().name,
    r"device\w*\.name": "cpu",
    r"tokenizer_encode\.text": "The heron stands",
    r"op_supported\.name": "softmax",
    r"op_register\.name": lambda call: unused_op_name(),
    r"op_\w+\.name|model_custom\.op": lambda call: call.custom_op,
    r"model_(parameters|read_parameter|freeze|find_node)\.name": "layer.weight",
    r"model_tied_dense\.weight": "layer.weight",
    r"optimizer_load\.path": lambda call: written(
        "x.safetensors", px.Optimizer(device=call.device).save
    ),
    r"model_load_adapter\.path": lambda call: written("adapter", call.adapted().save_adapter),
    r"tensor_\w+\.name": None,
    r"tensor_(load|map)\.path": lambda call: written("x.npy", lambda path: np.save(path, [1.0])),
    r"model_load(_weights)?\.path": lambda call: written("x.safetensors", call.dense().save),
    r"(model_load_pretrained|tokenizer_load)\.path": DATA / "gpt2",
    r"model_load_onnx\.path": lambda call: written("x.onnx", call.dense().save_onnx),
    r"text_load\.path": lambda call: written("x.txt", lambda path: Path(path).write_text("owl")),
    r"text_load\.encoding": "utf-8",
    r"picture_load\.path": DATA / "orange.jpg",
    r"table_load\.path": header.ROOT / "data" / "tables" / "parcels.csv",
}

# The first entries of an array; None is NULL.
ARRAYS = {
    r"model_load_onnx_bytes\.data": lambda call: onnx_bytes(call),
    r"model_transpose\.axes": [0, 2, 1],
    r"model_(reshape|expand)\.shape": [0, 0, 4],
    r"model_(reshape|expand)\.axis_names": None,
}

# For the fields of options, as "struct.field".
FIELDS = {
    r"window_options\.kernel": [1, 1],
    r"op_definition\.\w+_count": 1,
    r"op_definition\.forward": lambda call: callback("px_op_callback", lib.PX_OK),
    # So that a fit of any number of epochs ends.
    r"fit_options\.progress": lambda call: callback("px_fit_callback", lib.PX_STOP),
    r"chat_options\.chat_template": lambda call: call.keep(ffi.new("char[]", b"{{ messages }}")),
    r"table_options\.target": lambda call: call.keep(ffi.new("char[]", b"vehicle")),
}

CHANGE_THE_DEVICE = {"device_free", "profile_start", "profile_stop"}
# These need a GPU.
UNAVAILABLE = re.compile(r"px_nccl_\w+")

_op_numbers = itertools.count()


def unused_op_name():
    return f"sweep.{next(_op_numbers)}"


def onnx_bytes(call):
    return Path(written("x.onnx", call.dense().save_onnx)).read_bytes()


def written(path, write):
    write(path)
    return path


@functools.cache
def callback(c_type, status):
    if c_type == "px_objective_callback":
        return ffi.callback(c_type, lambda _user, _at, loss, _: loss.__setitem__(0, 0) or status)
    returns_nothing = ffi.typeof(c_type).result.kind == "void"
    return ffi.callback(c_type, lambda *_: None if returns_nothing else status)


@functools.cache
def resnet(device):
    config = {"architecture": "resnet18", "pretrained_cfg": {"input_size": [3, 8, 8]}}
    Path("config.json").write_text(json.dumps(config))
    return px.Model.load_pretrained(".", device=device, flags=lib.PX_PRETRAINED_FROM_SCRATCH)


def pointee(c_type):
    return c_type.removeprefix("const ").removesuffix("*").strip()


class Call:
    """Fresh arguments, by name. All tensors lie in `memory`."""

    TENSOR_BYTES = 1024

    def __init__(self, function, device):
        self.function, self.device, self.kept = function, device, []
        self.name = function.name.removeprefix("px_")
        self.memory = np.zeros((len(function.variables) + 1, self.TENSOR_BYTES), np.uint8)
        self.buffer = self.keep(px.from_dlpack(self.memory, device=device)).c.buffer
        self.rows = enumerate(self.memory)
        self.arguments = {own.name: self.argument(own) for own in function.variables}

    def run(self, **changes):
        return getattr(lib, self.function.name)(*(self.arguments | changes).values())

    def keep(self, value):
        self.kept.append(value)
        return value

    def hint(self, hints, place, default):
        matches = (value for pattern, value in hints.items() if re.fullmatch(pattern, place))
        value = next(matches, default)
        return value(self) if callable(value) else value

    def argument(self, parameter):
        c_type, place = parameter.type, f"{self.name}.{parameter.name}"
        target = pointee(c_type)
        if c_type == TENSOR:
            return self.tensor(
                self.hint(TENSORS, place, (2, 2)), -0.5 if place[-2:] == ".a" else 0.5
            )
        if target in HANDLES:
            return getattr(self, f"new_{target.removeprefix('px_')}")()
        if c_type == "const char *":
            text = self.hint(TEXTS, place, parameter.name)
            return ffi.NULL if text is None else str(text).encode()
        if c_type.endswith("_callback"):
            return callback(c_type, lib.PX_OK)
        if target in HEADER.structs and c_type.endswith("*"):
            return self.struct(target)
        if c_type.endswith("*"):
            return self.array(c_type, self.hint(ARRAYS, place, []))
        if c_type == "px_scalar":
            return lib.px_scalar_f64(1)
        if parameter.name == "size":
            return ffi.sizeof(self.function.name.removesuffix("_init"))
        usual = {"double": 0.5, "int64_t": 2, "px_node": lambda call: call.sequences}
        return self.hint(NUMBERS, place, usual.get(c_type, 0))

    def tensor(self, spec, value=0.5):
        if spec is None:
            return ffi.NULL
        dtype, *shape = spec if spec and isinstance(spec[0], str) else ("f32", *spec)
        index, row = next(self.rows)
        if dtype == "f32":
            row.view(np.float32)[:] = value
        fields = {
            "buffer": self.buffer,
            "offset": index * self.TENSOR_BYTES,
            "dtype": getattr(lib, f"PX_DTYPE_{dtype.upper()}"),
            "rank": len(shape),
            "shape": shape,
        }
        return ffi.new("px_tensor *", fields)

    def struct(self, name):
        struct, fields = ffi.new(f"{name} *"), HEADER.structs[name].variables
        if init := HEADER.functions.get(f"{name}_init"):
            given = {f"{name} *": struct, "size_t": ffi.sizeof(name)}
            check(getattr(lib, init.name)(*(given.get(own.type, 0) for own in init.variables)))
        elif fields[0].name == "struct_size":
            struct.struct_size = ffi.sizeof(name)
        for field in fields:
            if (value := self.hint(FIELDS, f"{name[3:]}.{field.name}", None)) is not None:
                setattr(struct, field.name, value)
        return struct

    def array(self, c_type, entries):
        if entries is None:
            return ffi.NULL
        if c_type == "DLManagedTensorVersioned *":
            export = ffi.new("struct DLManagedTensorVersioned **")
            check(lib.px_tensor_to_dlpack(self.tensor((2, 2)), export))
            return export[0]
        element = re.sub(r"^void$", "char", pointee(c_type).removesuffix("const"))
        element = element.replace("DLManaged", "struct DLManaged")
        filling = {"const int64_t *": 2, "const double *": 0.5}.get(c_type)
        if c_type == "const char *const *":
            filling = self.keep(
                ffi.new("char[]", b"layer" if self.name == "model_add_lora" else b"token")
            )
        return ffi.new(
            f"{element}[2048]", entries or (None if filling is None else [filling] * 1024)
        )

    def new_device(self):
        if self.name not in CHANGE_THE_DEVICE:
            return self.device.c
        device = self.keep(px.Device("cpu")).c
        if self.name == "profile_stop":
            check(lib.px_profile_start(device))
        return device

    def new_buffer(self):
        return self.buffer

    def new_blas(self):
        return self.keep(px.Blas(device=self.device)).c

    def new_optimizer(self):
        return self.keep(px.Optimizer(device=self.device)).c

    def new_state(self):
        return self.keep(px.State(device=self.device)).c

    def new_tokenizer(self):
        return self.keep(px.Tokenizer(DATA / "gpt2")).c

    def new_decoder(self):
        return self.keep(px.Decoder(px.Tokenizer(DATA / "gpt2"))).c

    def new_table(self):
        return self.made_by("px_table_load", "px_table **")

    def new_collective(self):
        return self.made_by("px_collective_create", "px_collective **")

    def new_profile(self):
        device = self.keep(px.Device("cpu", threads=1))
        check(lib.px_profile_start(device.c))
        px.Tensor([1.0], device=device)[0] = 2
        check(lib.px_profile_stop(device.c, out := ffi.new("px_profile **")))
        return out[0]

    def made_by(self, name, c_type):
        function = HEADER.functions[name]
        call = self.keep(Call(function, self.device))
        check(call.run())
        return next(call.arguments[own.name][0] for own in function.variables if own.type == c_type)

    def new_model(self):
        if re.fullmatch(r"model_(generate\w*|continue|save_pretrained|explain_reply)", self.name):
            return self.keep(px.Model.load_pretrained(DATA / "gpt2", device=self.device)).c
        if self.name == "model_save_gguf":
            return self.keep(px.Model.load_pretrained(DATA / "llama", device=self.device)).c
        if self.name == "model_quantize":
            model = self.keep(px.Model(device=self.device))
            model.dense(model.input([32]), 2)
            return model.c
        if re.fullmatch("model_(save|merge)_adapter", self.name):
            return self.adapted().c
        if self.name == "model_prepare_picture":
            return resnet(self.device).c
        makes_node = any(own.type == "px_node *" for own in self.function.variables)
        if makes_node or self.name == "model_set_outputs":
            return self.unfinished.c
        if self.name == "model_feed":
            model = self.keep(px.Model(device=self.device))
            model.dense(model.sequences(2), 2)
            return model.c
        model = self.dense()
        if self.name == "model_update":
            model.loss_and_gradient("mse", np.ones((2, 2)), np.ones((2, 2)))
        model.forward(np.ones((2, 2)))
        return model.c

    def dense(self):
        model = self.keep(px.Model(device=self.device))
        model.dense(model.input([2]), 2, name="layer")
        check(lib.px_model_set_metadata(model.c, b"key", b"value"))
        return model

    def adapted(self):
        model = self.dense()
        model.add_lora(["layer"], rank=1)
        return model

    @functools.cached_property
    def unfinished(self):
        """Its node 0 is sequences."""
        model = px.Model(device=self.device)
        model.dense(model.sequences(4), 2, name="layer")
        return model

    sequences = 0
    tokens = functools.cached_property(lambda self: self.unfinished.tokens(4))
    images = functools.cached_property(lambda self: self.unfinished.images(2, 4, 4))

    @functools.cached_property
    def custom_op(self):
        name, definition = unused_op_name(), self.struct("px_op_definition")
        check(lib.px_op_register(name.encode(), lib.PX_DEVICE_CPU, lib.PX_DTYPE_F32, definition))
        return name
