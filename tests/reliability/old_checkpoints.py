"""How the results beside the stored checkpoints come about, which must not change."""

import functools

import numpy as np
from samples import ramp
from valid_calls import DATA

from pulsatrix.c import callback, check, ffi, lib

FOLDER = DATA / "format-1"
ROWS, STEPS = 2, 3
# The data of the fit that `mid_epoch` stopped in.
EPOCH = ramp(8, 2), ramp(8, 2)[::-1].copy()


def inputs_of(model):
    inputs = []
    for index in range(model.summarize().input_count):
        check(lib.px_model_input_shape(model.c, index, like := ffi.new("px_tensor *")))
        sample = list(like.shape[1 : like.rank])
        if like.dtype == lib.PX_DTYPE_I32:
            counting = np.arange(ROWS * int(np.prod(sample))).reshape(ROWS, *sample)
            inputs.append((counting + 2) % 5)
        else:
            inputs.append(
                np.sin(9 * ramp(ROWS, *([STEPS, sample[1]] if like.rank == 3 else sample)))
            )
    return tuple(inputs)


def targets_of(model, inputs):
    return ramp(*model.predict_all(inputs)[0].shape)


def results(model, optimizer):
    """The later losses depend on the optimizer's state, and on that of dropout."""
    inputs = inputs_of(model)
    outputs = {f"output {index}": own for index, own in enumerate(model.predict_all(inputs))}
    targets = targets_of(model, inputs)
    return outputs | {
        "losses": [model.train_step(optimizer, "mse", inputs, targets) for _ in range(3)]
    }


def _add(_, own):
    return lib.px_binary(own.device, lib.PX_BINARY_ADD, own.inputs, own.inputs + 1, own.outputs)


def _add_backward(_, own):
    gradient, total = own.output_gradients, lib.PX_REDUCE_SUM
    return lib.px_copy(gradient, own.input_gradients) or lib.px_reduce(
        own.device, total, gradient, 0, own.input_gradients + 1
    )


_CALLBACKS = [callback("px_op_callback", own) for own in [_add, _add_backward]]


@functools.cache
def register_op():
    sizes = {"struct_size": ffi.sizeof("px_op_definition"), "input_count": 2, "output_count": 1}
    definition = ffi.new("px_op_definition *", sizes)
    definition.forward, definition.backward = _CALLBACKS
    check(lib.px_op_register(b"test.shift", lib.PX_DEVICE_CPU, lib.PX_DTYPE_F32, definition))
    return "test.shift"
