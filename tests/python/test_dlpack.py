"""Against NumPy. tests/parity has PyTorch."""

import sys
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pulsatrix as px
from pulsatrix import errors


@pytest.fixture
def device():
    return px.Device("cpu")


class BeforeVersions:
    """Speaks the protocol as it was before DLPack 1.0."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack__(self, stream=None):
        return self.tensor.__dlpack__(stream=stream)

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()


@pytest.mark.parametrize("code", ["f4", "f8", "f2", "i1", "u1", "i4", "i8", "u8", "?"])
@pytest.mark.parametrize("speak", [lambda tensor: tensor, BeforeVersions])
def test_both_ways_without_a_copy(code, speak):
    array = np.arange(24).reshape(4, 6).astype(code)[1:, ::2].T
    tensor = px.from_dlpack(speak(array))
    assert_array_equal(tensor.numpy(), array, strict=True)
    back = np.from_dlpack(speak(tensor))
    assert (back.ctypes.data, back.strides) == (array.ctypes.data, array.strides)
    assert back.dtype == array.dtype
    tensor[0, 0] = 0
    assert not array[0, 0]


def test_scalars_and_empty_tensors():
    for array in (np.array(2.5), np.zeros((0, 3))):
        assert_array_equal(np.from_dlpack(px.from_dlpack(array)), array, strict=True)


@pytest.mark.parametrize("speak", [lambda tensor: tensor, BeforeVersions])
def test_an_import_lives_until_its_last_export_goes(speak):
    array = np.ones(3)
    alive = weakref.ref(array)
    export = np.from_dlpack(px.from_dlpack(speak(array))[1:])
    del array
    assert alive() is not None
    del export
    assert alive() is None


def test_an_export_is_freed_whether_it_is_used_refused_or_dropped(device):
    used = np.from_dlpack(px.Tensor.zeros([10], device=device))
    dropped = px.Tensor.zeros([100], device=device).__dlpack__(max_version=(1, 0))
    assert device.memory_stats().bytes_in_use == 440
    with pytest.raises((RuntimeError, BufferError), match="dtype"):
        np.from_dlpack(px.Tensor.zeros([3], "bf16", device=device))
    del used, dropped
    assert device.memory_stats().bytes_in_use == 0


def test_a_refused_import_is_still_freed():
    for array, error in [(np.int16([1]), errors.DtypeError), (np.ones(3)[::-1], errors.ShapeError)]:
        references = sys.getrefcount(array)
        with pytest.raises(error):
            px.from_dlpack(array)
        assert sys.getrefcount(array) == references


def test_read_only_stays_so():
    array = np.ones(3)
    array.flags.writeable = False
    tensor = px.from_dlpack(array)
    with pytest.raises(errors.ArgumentError, match="read-only"):
        tensor[:] = 0
    assert not np.from_dlpack(tensor).flags.writeable
    with pytest.raises(BufferError, match="read-only"):
        tensor.__dlpack__()
    copy = np.from_dlpack(tensor, copy=True)
    assert copy.flags.writeable
    assert not np.shares_memory(copy, array)
    with pytest.raises(BufferError, match="cannot export from"):
        tensor.__dlpack__(dl_device=(2, 0))


def test_a_parameter_can_be_changed_through_numpy_and_outlives_its_model(classifier):
    bias = np.from_dlpack(classifier.parameters("output.bias"))
    bias += [100, 0]
    assert classifier.predict([[0, 0]]).tolist() == [[100, 0]]
    classifier.close()
    assert bias.tolist() == [100, 0]
