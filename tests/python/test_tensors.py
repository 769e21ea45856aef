import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pulsatrix as px
from pulsatrix import errors

CUBE = np.arange(60, dtype=np.float32).reshape(3, 4, 5)


@pytest.mark.parametrize("code", ["f4", "f8", "f2", "i1", "u1", "i4", "i8", "u8", "?"])
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_an_array_comes_back_as_it_was(device, code, shape):
    array = (np.arange(np.prod(shape)).reshape(shape) + 1).astype(code)
    tensor = px.Tensor(array, device=device)
    assert tensor.shape == shape
    assert_array_equal(tensor.numpy(), array, strict=True)
    assert_array_equal(np.asarray(tensor), array, strict=True)


def test_arrays_that_cannot_be_viewed_are_copied(device):
    record = np.zeros(3, [("tag", "u1"), ("value", "f4")])
    record["value"] = [1, 2, 3]
    odd = [CUBE[::-1], CUBE.astype(">f4"), record["value"], np.uint32([2**32 - 1]), np.int16([-5])]
    for array in [*odd, [[1.5, 2]], 7, np.float32(3), np.broadcast_to(np.float32(2), (2, 3))]:
        assert_array_equal(px.Tensor(array, device=device).numpy(), array)
    for unfit in [np.complex64([1]), ["a"], None, np.longdouble([1])]:
        with pytest.raises(errors.DtypeError, match="no tensor can hold"):
            px.Tensor(unfit, device=device)


def test_dtypes_that_numpy_lacks_are_read_as_f32(device):
    assert px.Tensor([1 + 2**-9, 3], "bf16", device=device).numpy().tolist() == [1, 3]
    assert px.Tensor([1000.0], "f8e4m3", device=device).numpy().tolist() == [448]
    with pytest.raises(ValueError, match="'float32' is not a px_dtype, expected one of f32, f64"):
        px.Tensor.zeros([1], "float32")


def test_indexing_agrees_with_numpy(device, rng):
    tensor = px.Tensor(CUBE, device=device)

    def any_index(extent):
        if rng.random() < 0.3:
            return rng.integers(-extent, extent)
        start, stop = rng.choice([None, *range(-7, 8)], 2)
        return slice(start, stop, rng.choice([None, 1, 2, 3, 10**30]))

    for _ in range(200):
        key = tuple(map(any_index, CUBE.shape[: rng.integers(4)]))
        assert_array_equal(tensor[key].numpy(), CUBE[key], strict=True)
    assert_array_equal(tensor.transpose()[1:, 2].numpy(), CUBE.swapaxes(1, 2)[1:, 2])
    assert_array_equal(tensor[1].reshape(-1, 2).numpy(), CUBE[1].reshape(-1, 2))
    assert (tensor.reshape((6, -1)).shape, tensor[0, 0, :1].reshape(()).shape) == ((6, 10), ())
    assert [row.shape for row in tensor] == [(4, 5)] * len(tensor)
    for key in [3, -4, (0, 0, 0, 0)]:
        with pytest.raises(IndexError):
            tensor[key]
    with pytest.raises(errors.ShapeError):
        tensor.reshape(-1, 7)


def test_assignment_casts_and_broadcasts(device):
    tensor, expected = px.Tensor(CUBE, device=device), CUBE.copy()
    for each in (tensor, expected):
        each[0, ::2] = 7
        each[1] = [1, 2, 3, 4, 5]
        each[2, 0] = each[0, 1]
    assert_array_equal(tensor.numpy(), expected)


def test_memory_goes_with_the_last_view(device):
    view = px.Tensor.zeros([100], device=device)[10:20]
    assert device.memory_stats().bytes_in_use == 400
    del view
    assert device.memory_stats().bytes_in_use == 0


def test_truth_and_membership_follow_the_values(device):
    zero, pair = px.Tensor([0.0], device=device), px.Tensor([1.0, 2.0], device=device)
    assert (bool(zero), bool(pair[1]), 2.0 in pair, 3.0 in pair) == (False, True, True, False)
    with pytest.raises(ValueError, match="ambiguous"):
        bool(pair)


def test_a_list_keeps_all_bits_of_its_u64(device):
    tensor = px.Tensor([2**63 + 1, 1], "u64", device=device)
    assert tensor.numpy().tolist() == [2**63 + 1, 1]
    tensor[:] = [3, 2**64 - 1]
    assert tensor.numpy().tolist() == [3, 2**64 - 1]


def test_the_shared_cpu_stays_open():
    px.default_device().close()
    assert px.Tensor([1.0]).numpy().tolist() == [1.0]
