"""How the vendors' libraries are found and used, as the emulator counts it."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import pulsatrix as px


@pytest.fixture
def cuda(device, counted):
    if device.kind != "cuda":
        pytest.skip("this is about NVIDIA's libraries")
    return device


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("inputs", [16, 15])
def test_no_address_changes_a_products_algorithm(cuda, counted, rng, dtype, inputs):
    shapes = [(5, inputs), (8, inputs), (8,), (5, 8)]
    values = [rng.integers(-4, 4, size=shape).astype(np.float32) for shape in shapes]

    def multiply(offset):
        operands = []
        for own in values:
            memory = px.Tensor.zeros([own.size + offset], dtype, device=cuda)
            operands.append(memory[offset:].reshape(*own.shape))
            operands[-1][:] = own
        px.ops.linear(*operands[:3], out=operands[3])
        found = np.empty((5, 8), np.float32)
        px.ops.copy(operands[3], result := px.Tensor(found, device=cuda))
        assert (result.numpy() == values[0] @ values[1].T + values[2]).all()

    assert counted(lambda: multiply(0), "heuristics", "fused_products") == [1, 1]
    for offset in (1, 2, 8, 64):
        costs = counted(lambda own=offset: multiply(own), "heuristics", "fused_products")
        assert costs == [0, 1]


def test_a_large_product_gets_aligned_pitches(device, counted, rng):
    a, b, c = (rng.integers(-4, 4, size=(65, 65)).astype(np.float32) for _ in range(3))
    operands = [px.Tensor(own, device=device) for own in (a, b, c)]

    def multiply():
        px.Blas(device=device).gemm(1, operands[0], operands[1].transpose(), 2, operands[2])

    assert counted(multiply, "vendor_products", "misaligned_products") == [1, 0]
    assert (operands[2].numpy() == a @ b.T + 2 * c).all()


def convolutional(device, precision):
    model = px.Model(device=device, seed=2)
    window = {"kernel": (3, 3), "padding": (1, 1)}
    x = model.conv2d(model.images(3, 6, 5), 8, activation="tanh", **window)
    y = model.batch_norm(model.conv2d(x, 8, groups=2, flags=px.constants.LAYER_NO_BIAS, **window))
    y = model.activation(model.add(x, y), "tanh")
    y = model.batch_norm(model.conv2d(y, 8, kernel=(1, 1), flags=px.constants.LAYER_NO_BIAS))
    model.dense(model.flatten(model.conv2d(y, 4, kernel=(2, 3), stride=(2, 1), dilation=(2, 1))), 3)
    model.set_precision(precision)
    return model


def results(model):
    """The prediction, and the gradient of two passes together."""
    x = np.random.default_rng(0).normal(size=(4, 3, 6, 5)).astype(np.float32)
    prediction = np.array(model.predict(x))
    for mode in ("overwrite", "accumulate"):
        model.loss_and_gradient("cross_entropy", x, [0, 1, 2, 0], mode=mode)
    return prediction, np.array(model.gradient())


def expect_close_to_cpu(found, precision):
    # A few roundings of the half type, whose unit is 2^-8 or 2^-11.
    bound = {"bf16": 4 * 2**-8, "f16": 4 * 2**-11}.get(precision, 1e-5)
    for own, exact in zip(found, results(convolutional(px.Device("cpu"), "full")), strict=True):
        assert np.linalg.norm(own - exact) < bound * np.linalg.norm(exact)


@pytest.mark.parametrize("precision", ["full", "tf32", "bf16", "f16"])
def test_convolutions_take_tensor_cores_through_cudnn(cuda, counted, precision):
    found, model = [], convolutional(cuda, precision)
    (calls,) = counted(lambda: found.extend(results(model)), "vendor_convolutions")
    # Three layers are not pointwise. A pass needs no gradient of the first one's input.
    assert calls >= 3 + 2 * 8 if precision != "full" else calls == 0
    expect_close_to_cpu(found, precision)


@pytest.mark.parametrize("cause", ["no-engine", "other-cudnn", "own-gemm"])
def test_without_cudnn_the_built_in_kernels_serve(cuda, counted, monkeypatch, cause):
    monkeypatch.setenv("EMULATOR_FAULT", cause)
    device = px.Device(cuda.name, flags=px.constants.OPEN_OWN_GEMM * (cause == "own-gemm"))
    found, model = [], convolutional(device, "bf16")
    assert counted(lambda: found.extend(results(model)), "vendor_convolutions") == [0]
    expect_close_to_cpu(found, "bf16")


def test_the_package_finds_nvidias_wheels(cuda, tmp_path):
    emulator = Path(os.environ["LD_LIBRARY_PATH"]) / "libemulator.so"
    wheels = ["cuda_nvrtc/lib/libnvrtc.so.12", "cublas/lib/libcublasLt.so.12"]
    for name in ("driver/libcuda.so.1", *(f"nvidia/{wheel}" for wheel in wheels)):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).symlink_to(emulator)

    def opens(*folders):
        path = os.pathsep.join(map(str, (*folders, Path(px.__file__).parent.parent)))
        settings = os.environ | {"LD_LIBRARY_PATH": str(tmp_path / "driver"), "PYTHONPATH": path}
        program = "import pulsatrix as px; print(px.Device().name)"
        command = [sys.executable, "-c", program]
        return subprocess.check_output(command, env=settings, text=True).strip()

    assert (opens(), opens(tmp_path)) == ("cpu", "cuda:0")


@pytest.mark.parametrize("name", ["libcuda.so.1", "libnvrtc.so.12", "libcublasLt.so.12"])
def test_a_stub_of_the_toolkit_does_not_hide_the_real_library(cuda, tmp_path, name):
    """The toolkit's folder `stubs` has libraries that only serve for linking, without a version."""
    folder = os.environ["LD_LIBRARY_PATH"]
    link = ["cc", "-shared", "-xc", os.devnull, f"-L{folder}", "-Wl,--no-as-needed", "-o"]
    subprocess.run([*link, (tmp_path / name).with_suffix("")], check=True)
    # The emulator itself would win merely because it has been loaded as the driver.
    subprocess.run([*link, tmp_path / name, "-lemulator"], check=True)
    settings = os.environ | {"LD_LIBRARY_PATH": f"{tmp_path}:{folder}"}
    program = "import pulsatrix as px; px.Device('cuda:0')"
    subprocess.run([sys.executable, "-c", program], env=settings, check=True)
