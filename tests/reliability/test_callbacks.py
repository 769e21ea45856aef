"""Callbacks that call back in, from one thread and from several."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from samples import cpu, digest, lending_device, network, new_options, ramp
from valid_calls import DATA, HEADER, Call, unused_op_name

import pulsatrix as px
from pulsatrix.c import callback, check, ffi, lib
from pulsatrix.errors import BusyError

X, Y = ramp(2, 2), ramp(2, 2)
_kept = []


def calling_model(device, inside):
    """Its one layer is the identity, which runs `inside` on the way."""

    def forward(_, operands):
        inside()
        return lib.px_copy(operands.inputs, operands.outputs)

    sizes = {"struct_size": ffi.sizeof("px_op_definition"), "input_count": 1, "output_count": 1}
    name, definition = unused_op_name(), ffi.new("px_op_definition *", sizes)
    _kept.append(callback("px_op_callback", forward))
    definition.forward = _kept[-1]
    check(lib.px_op_register(name.encode(), lib.PX_DEVICE_CPU, lib.PX_DTYPE_F32, definition))
    model = px.Model(device=device)
    model.dense(model.custom(name, [model.input([2])]), 2, name="layer")
    return model


def outcome(action):
    try:
        action()
    except BusyError:
        return "busy"
    return "done"


def together(*actions):
    with ThreadPoolExecutor(len(actions)) as pool:
        return sorted(pool.map(outcome, actions))


def hook(c_type, inside):
    """A callback that runs `inside`, and succeeds."""
    _kept.append(callback(c_type, lambda *arguments: inside(*arguments) or lib.PX_OK))
    return _kept[-1]


def in_custom_op(inside):
    model = calling_model(cpu(), inside)
    return model, lambda optimizer: model.train_step(optimizer, "mse", X, Y)


def in_allocator(inside):
    model = network(lending_device({}, lambda: inside() or True), 2)
    x, y = (px.from_dlpack(own, device=model.device) for own in (X, Y))
    return model, lambda optimizer: model.train_step(optimizer, "mse", x, y)


def in_collective(inside):
    """As if the other rank gave only zeros."""
    model, options = network(cpu(), 2), new_options("px_collective_options", {"rank_count": 2})
    hooks = [
        hook("px_all_reduce_callback", lambda *_: inside()),
        hook("px_broadcast_callback", lambda *_: None),
    ]
    check(
        lib.px_collective_create(
            *hooks, ffi.NULL, ffi.NULL, options, out := ffi.new("px_collective **")
        )
    )
    return model, lambda _: lib.px_model_set_collective(model.c, out[0])


def in_weights_report(inside):
    model, other = network(cpu(), 2), network(cpu(), 2)
    other.dense(0, 2)
    other.save("other")
    options = new_options("px_weights_options", {"flags": lib.PX_WEIGHTS_ALLOW_UNEXPECTED})
    options.report = hook("px_name_callback", lambda *_: inside())
    return model, lambda _: check(lib.px_model_load_weights(model.c, b"other", options))


def in_objective(inside):
    def minimize(optimizer):
        function = hook(
            "px_objective_callback", lambda _u, _x, loss, _g: loss.__setitem__(0, 0) or inside()
        )
        check(
            lib.px_optimizer_minimize(optimizer.c, function, ffi.NULL, ffi.NULL, start.c, ffi.NULL)
        )

    model = network(cpu(), 2)
    start = px.Tensor(X, device=model.device)
    return model, minimize


def in_progress(inside):
    model = network(cpu(), 2)
    return model, lambda optimizer: model.fit(
        optimizer, "mse", X, Y, epochs=2, progress=lambda _: inside()
    )


def fit_rows(model, optimizer, rows, inside):
    """Each batch is the first row of X."""

    def read(_, batch):
        ffi.memmove(batch.inputs[0], X, X[0].nbytes)
        ffi.memmove(batch.targets[0], Y, Y[0].nbytes)
        inside(batch.position)

    like = ffi.new("px_tensor *", {"rank": 2, "shape": [rows, 2]})
    data = (like, 1, like, 1, hook("px_batch_callback", read), ffi.NULL)
    options = new_options("px_fit_options", {"batch_size": 1})
    check(lib.px_model_fit_batches(model.c, optimizer.c, lib.PX_LOSS_MSE, *data, options, ffi.NULL))


def in_batch(inside):
    model = network(cpu(), 2)
    return model, lambda optimizer: fit_rows(
        model, optimizer, 3, lambda row: (row == 1 and inside()) or None
    )


def in_token(inside):
    model = px.Model.load_pretrained(DATA / "gpt2", device=cpu())
    return model, lambda _: model.generate([1], 3, on_token=lambda _: inside())


def in_release(inside):
    model, out = network(cpu(), 2), ffi.new("px_buffer **")
    _kept.append(ffi.callback("px_release_callback", lambda _: inside()))
    check(
        lib.px_buffer_wrap(
            model.device.c, 0, ffi.from_buffer(X), X.nbytes, 0, _kept[-1], ffi.NULL, out
        )
    )
    return model, lambda _: check(lib.px_buffer_free(out[0]))


# What each finds in use. In a fit, the model and the optimizer can only be read.
SITES = {
    in_custom_op: {"model", "optimizer"},
    in_allocator: {"model", "optimizer"},
    in_collective: {"model"},
    in_weights_report: set(),
    in_objective: {"optimizer"},
    in_progress: set(),
    in_batch: set(),
    in_token: set(),
    in_release: set(),
}


# Their callbacks can add layers, which the call then cannot go on with.
LEAVE_THE_MODEL_FREE = {in_weights_report: "layers were added", in_token: "has 2 inputs"}


def changes_graph(function):
    rebuilding = ("px_model_set_outputs", "px_model_quantize")
    return "px_node *" in function.variables[-1].type or function.name in rebuilding


@pytest.mark.parametrize("site", LEAVE_THE_MODEL_FREE)
def test_a_call_fails_cleanly_if_its_callback_changes_the_graph(site):
    def grow():
        model.dense(model.input([2]), 2)

    model, run = site(grow)
    with pytest.raises(px.Error, match=LEAVE_THE_MODEL_FREE[site]):
        run(None)


@pytest.mark.parametrize("site", SITES)
def test_a_callback_may_call_every_function_on_the_objects_in_use(site):
    calls, statuses = [], {}

    def call_everything():
        due, calls[:] = list(calls), []
        statuses.update((name, getattr(lib, name)(*arguments)) for name, arguments, _ in due)

    model, run = site(call_everything)
    device, optimizer = model.device, px.Optimizer(device=model.device)
    in_use = {"px_model *": model.c, "px_optimizer *": optimizer.c, "px_device *": device.c}

    def prepare(function):
        call = None if function.name.endswith("_free") else Call(function, device)
        arguments = [in_use.get(own.type) or call.arguments[own.name] for own in function.variables]
        return function.name, arguments, call

    functions = [
        function
        for function in HEADER.functions.values()
        if any(own.type in in_use for own in function.variables)
        and "picture" not in function.name
        and not (site in LEAVE_THE_MODEL_FREE and changes_graph(function))
    ]
    # Freeing comes last, and the call that is running outlives it.
    calls += [*map(prepare, sorted(functions, key=lambda own: own.name.endswith("_free")))]
    run(optimizer)
    assert len(statuses) == len(functions) and lib.PX_ERROR_INTERNAL not in statuses.values()
    assert statuses["px_softmax"] == statuses["px_model_free"] == lib.PX_OK
    for kind in ["model", "optimizer"]:
        expected = lib.PX_ERROR_BUSY if kind in SITES[site] else lib.PX_OK
        assert statuses[f"px_{kind}_summarize"] == expected, kind
    if SITES[site] or site in (in_progress, in_batch):
        assert statuses["px_model_train_step"] == lib.PX_ERROR_BUSY


@pytest.mark.parametrize("count", [2, 3])
def test_of_a_ring_of_callbacks_just_one_is_refused(count):
    all_inside, device = threading.Barrier(count), cpu()

    def use_next(index):
        all_inside.wait()
        models[(index + 1) % count].summarize()

    models = [calling_model(device, lambda index=index: use_next(index)) for index in range(count)]
    predictions = [lambda model=model: model.predict(X) for model in models]
    assert together(*predictions) == ["busy"] + ["done"] * (count - 1)


def test_an_objective_and_a_step_want_each_others_objects():
    both_inside, device = threading.Barrier(2), cpu()
    optimizer, model = px.Optimizer(device=device), network(device, 2)
    other = calling_model(device, lambda: (both_inside.wait(), optimizer.summarize()))

    def objective(point):
        both_inside.wait()
        other.summarize()
        return 0, np.zeros_like(point)

    def minimize():
        optimizer.minimize(objective, X.copy(), max_iterations=0)

    assert together(minimize, lambda: other.predict(X)) == ["busy", "done"]
    optimizer.reset()
    model.fit(optimizer, "mse", X, Y)


def test_threads_take_turns_on_a_model_that_calls_back():
    model = calling_model(cpu(), lambda: threading.Event().wait(0.15))
    assert together(*[lambda: model.predict(X)] * 3) == ["done"] * 3


def test_a_slow_callback_is_waited_for():
    """The objective sleeps for longer than any time limit that a library would set."""
    optimizer, waiting = px.Optimizer("gd", device=cpu()), []

    with ThreadPoolExecutor(1) as pool:

        def objective(point):
            if not waiting:
                waiting.append(pool.submit(optimizer.summarize))
                time.sleep(11)
            return float(point[0] ** 2), 2 * point

        optimizer.minimize(objective, np.ones(1), max_iterations=3)
        assert waiting[0].result().steps == 3


@pytest.mark.parametrize("overlaps", [True, False])
def test_a_batch_callback_finds_the_model_as_the_step_before_leaves_it(overlaps):
    """Whether that step runs on another thread meanwhile, or calls back too and so cannot."""
    device, rows = cpu(), 90
    original = network(device, 2) if overlaps else calling_model(device, lambda: None)

    def start():
        return original.clone(), px.Optimizer("sgd", device=device)

    def look(model, optimizer, row):
        """Each is the first call in its turn, so any of them could come before the step."""
        if row % 3 == 0:
            return digest(model.predict(X))
        if row % 3 == 1:
            return optimizer.summarize().steps
        model.save("file")
        return Path("file").read_bytes()

    (model, optimizer), expected = start(), []
    for row in range(rows):
        expected.append(look(model, optimizer, row))
        model.train_step(optimizer, "mse", X[:1], Y[:1])

    (model, optimizer), seen = start(), []
    fit_rows(model, optimizer, rows, lambda row: seen.append(look(model, optimizer, row)))
    assert [row for row in range(rows) if seen[row] != expected[row]] == []
