"""What a plan and a training step ask of a GPU, as the emulator counts it."""

import json

import numpy as np
import pytest

import pulsatrix as px
from pulsatrix.c import check, ffi, lib

PRECISIONS = ["full", "tf32", "bf16", "f16"]


@pytest.fixture
def gpt2(tmp_path, data):
    """Makes a GPT-2 with an odd vocabulary, as the real one has."""
    config = json.loads((data / "gpt2" / "config.json").read_text()) | {"vocab_size": 301}
    (tmp_path / "config.json").write_text(json.dumps(config))

    def load(device, precision):
        flags = px.constants.PRETRAINED_FROM_SCRATCH | px.constants.PRETRAINED_NO_DROPOUT
        return px.Model.load_pretrained(tmp_path, device=device, flags=flags, precision=precision)

    return load


def tokens_on(device):
    return px.Tensor(np.arange(30, dtype=np.int32).reshape(2, 15) * 10, device=device)


def step_without_loss(model, optimizer, x, y):
    loss = lib.PX_LOSS_CROSS_ENTROPY
    check(lib.px_model_train_step(model.c, optimizer.c, loss, x.c, 1, y.c, 1, ffi.NULL))


def distance(found, expected):
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_gpt2_gives_the_vendor_only_aligned_products(device, counted, gpt2, precision):
    model, tokens = gpt2(device, precision), tokens_on(device)
    names = ("vendor_products", "misaligned_products", "fused_products", "gelu_products")
    costs = counted(lambda: model.loss_and_gradient("cross_entropy", tokens, tokens), *names)
    is_cuda, is_half = device.kind == "cuda", precision in ("bf16", "f16")
    # Each of two blocks has four dense layers with a bias and one GELU, and then comes the head.
    # In f32, products as small as these take the library's own kernel.
    assert costs == [count * is_half for count in (3 * 9, 0, 8 * is_cuda, 2 * 2 * is_cuda)]

    cpu = px.Device("cpu")
    exact = gpt2(cpu, "full")
    exact.loss_and_gradient("cross_entropy", tokens_on(cpu), tokens_on(cpu))
    # A few roundings of the half type, whose unit is 2^-8 or 2^-11.
    bound = {"bf16": 4 * 2**-8, "f16": 4 * 2**-11}.get(precision, 1e-5)
    assert distance(model.gradient(), exact.gradient()) < bound


def test_a_large_product_of_odd_sizes_is_cut_at_whole_accesses(device, counted, rng):
    def gradient(device):
        model = px.Model(device=device, seed=1)
        model.dense(model.dense(model.input([8]), 520), 1027)
        model.set_precision("bf16")
        model.loss_and_gradient("cross_entropy", x, y)
        return model.gradient()

    x, y, found = rng.normal(size=(512, 8)).astype(np.float32), rng.integers(1027, size=512), []
    # The first layer has two products, and each of the second's three is cut in two.
    assert counted(lambda: found.append(gradient(device)), "vendor_products") == [2 + 3 * 2]
    assert distance(found[0], gradient(px.Device("cpu"))) < 2**-8


@pytest.mark.parametrize("precision", ["full", "tf32"])
def test_a_deep_product_in_f32_goes_to_the_vendor_aligned(device, counted, rng, precision):
    def gradient(device):
        model = px.Model(device=device, seed=1)
        model.dense(model.input([1025]), 65)
        model.set_precision(precision)
        model.loss_and_gradient("cross_entropy", x, y)
        return model.gradient()

    x, y, found = rng.normal(size=(1025, 1025)).astype(np.float32), rng.integers(65, size=1025), []
    names = ("vendor_products", "misaligned_products")
    assert counted(lambda: found.append(gradient(device)), *names) == [2, 0]
    assert distance(found[0], gradient(px.Device("cpu"))) < 1e-5


def test_odd_parameters_leave_the_working_copy_aligned(device, counted):
    model = px.Model(device=device)
    x = model.input([8])
    model.set_outputs([model.dense(x, 3), model.dense(x, 8), model.dense(x, 5)])
    # Fewer rows would not go to the vendor's library.
    expected = model.predict_all(np.ones((5, 8), np.float32))
    model.set_precision("bf16")
    found = []
    names = ("vendor_products", "misaligned_products", "launches")
    x = px.Tensor(np.ones((5, 8), np.float32), device=device)
    model.predict_all(x)
    with px.Profile(device):
        costs = counted(lambda: found.extend(model.predict_all(x)), *names)
    # The launches convert the input and three outputs, and on HIP add three biases.
    assert costs == [3, 0, 4 + 3 * (device.kind == "hip")]
    assert all(distance(*pair) < 2**-6 for pair in zip(found, expected, strict=True))


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("accumulation_steps", [1, 2])
def test_a_warm_step_is_one_graph_and_never_waits(
    device, counted, gpt2, precision, accumulation_steps
):
    model, tokens = gpt2(device, precision), tokens_on(device)
    options = {
        "warmup_steps": 100,
        "max_gradient_norm": 1,
        "accumulation_steps": accumulation_steps,
    }
    optimizer = px.Optimizer("adamw", device=device, **options)

    def steps(count):
        for _ in range(count):
            step_without_loss(model, optimizer, tokens, tokens)

    steps(6)
    names = ("graph_launches", "launches", "synchronizations", "waits_beside_work", "allocations")
    assert counted(lambda: steps(4), *names) == [4, 0, 0, 0, 0]
    taken = 10 - model.summarize().skipped_steps
    assert optimizer.summarize().steps == taken // accumulation_steps > 0


def test_steps_that_overflow_leave_the_same_trace_as_on_the_cpu(device, counted):
    def train(device):
        model = px.Model(device=device, seed=1)
        model.dense(model.batch_norm(model.dense(model.input([2]), 8), name="norm"), 2)
        model.set_precision("f16")
        options = {"warmup_steps": 5, "cosine_steps": 20, "accumulation_steps": 3}
        optimizer = px.Optimizer("adam", device=device, learning_rate=0.01, **options)
        x, y = np.array([[1, 2], [3, -1]], np.float32), np.array([0, 1], np.int32)
        result = model.fit(optimizer, "mse", x, 30 * np.eye(2, dtype=np.float32)[y], epochs=25)
        counts = model.summarize().skipped_steps, optimizer.summarize().steps
        return counts, result.learning_rate, np.array(model.parameters("norm.running_mean"))

    found, expected = train(device), train(px.Device("cpu"))
    skipped, steps = expected[0]
    assert found[0] == expected[0] and skipped > 2 and steps == (25 - skipped) // 3
    assert found[1] == pytest.approx(expected[1], rel=1e-12)
    assert distance(found[2], expected[2]) < 0.01


def test_batches_from_the_host_do_not_wait(device, counted, rng):
    def synchronizations(batches):
        model = px.Model(device=device)
        model.dense(model.input([100]), 2)
        x, y = rng.normal(size=(8, 100)).astype(np.float32), np.zeros(8, np.int32)
        specs = px.Spec([8 * batches, 100]), px.Spec([8 * batches], "i32")
        fit = (px.Optimizer(device=device), "cross_entropy", *specs, lambda _: (x, y))
        return counted(lambda: model.fit_batches(*fit, batch_size=8), "synchronizations")

    synchronizations(3)
    assert synchronizations(12) == synchronizations(3)


def test_the_host_waits_only_when_it_is_a_buffer_ahead(device, counted):
    # The first upload sets the size of both buffers to 1 MiB, which holds three of these.
    rows = px.Tensor.zeros([10, 80_000], device=device)
    values = np.zeros(80_000, np.float32)

    def upload():
        for row in range(10):
            values[:] = row + 1
            target = rows[row]
            check(lib.px_tensor_write(target.c, ffi.from_buffer(values), values.nbytes))

    assert counted(upload, "synchronizations", "waits_beside_work") == [0, 2]
    assert (rows.numpy() == np.arange(1, 11)[:, None]).all()


@pytest.mark.parametrize("precision", ["full", "bf16"])
def test_an_elementwise_chain_is_one_kernel_with_the_same_bits(device, counted, rng, precision):
    model = px.Model(device=device)
    x = model.input([24])
    gate = model.activation(model.multiply(model.activation(x, "tanh"), x), "sigmoid")
    model.activation(model.add(gate, x), "gelu")
    model.set_precision(precision)
    values = rng.normal(size=(5, 24)).astype(np.float32)
    x, found = px.Tensor(values, device=device), []
    model.predict(x)
    # A profile times each op by itself.
    with px.Profile(device):
        (unfused,) = counted(lambda: found.append(np.array(model.predict(x))), "launches")
    (fused,) = counted(lambda: found.append(np.array(model.predict(x))), "launches")
    assert unfused - fused == 4
    assert found[0].tobytes() == found[1].tobytes()
    sums = 1 / (1 + np.exp(-np.tanh(values) * values)) + values
    expected = np.empty_like(sums)
    px.ops.unary("gelu", sums, out=expected)
    assert distance(found[1], expected) < (1e-6 if precision == "full" else 2**-6)


def test_a_value_that_is_read_later_leaves_its_chain(device, counted, rng):
    """`first` is still needed after the softmax has ended the chain that made it."""
    model = px.Model(device=device)
    first = model.activation(model.input([24]), "tanh")
    model.add(model.softmax(model.activation(first, "exp")), first)
    values = rng.normal(size=(5, 24)).astype(np.float32)
    terms = np.exp(np.exp(np.tanh(values)))
    expected = terms / terms.sum(1, keepdims=True) + np.tanh(values)
    assert distance(model.predict(values), expected) < 1e-6
