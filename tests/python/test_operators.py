"""The operators, indexing and text of tensors, with NumPy as the reference."""

import itertools
import operator
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pulsatrix as px
from pulsatrix import errors

CODES = ["f2", "f4", "f8", "i1", "u1", "i4", "i8", "u8", "?"]
ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"]
COMPARISONS = ["eq", "ne", "lt", "le", "gt", "ge"]
CUBE = np.arange(60, dtype=np.float32).reshape(3, 4, 5)


def expect_the_same(device, function, *operands):
    """The result with tensors in place of the arrays is NumPy's, and so is a refusal."""
    own = [px.Tensor(x, device=device) if isinstance(x, np.ndarray) else x for x in operands]
    with np.errstate(all="ignore"):
        try:
            expected = np.asarray(function(*(x.copy() if np.ndim(x) else x for x in operands)))
        except (TypeError, ValueError, OverflowError) as error:
            kinds = (TypeError, ValueError, OverflowError)
            with pytest.raises(next(kind for kind in kinds if isinstance(error, kind))):
                function(*own)
            return
        found = function(*own)
    assert (type(found), found.device) == (px.Tensor, device)
    expected = expected.astype("i4") if expected.dtype == "i2" else expected
    if expected.dtype.kind == "f":
        assert_allclose(found.numpy(), expected, 8 * np.finfo(expected.dtype).eps, strict=True)
    else:
        assert_array_equal(found.numpy(), expected, strict=True)


@pytest.mark.parametrize("name", ARITHMETIC + COMPARISONS)
def test_two_tensors_broadcast_and_promote(device, name):
    for left, right in itertools.product(CODES, CODES):
        a, b = np.array([[-3], [0], [2], [5]]).astype(left), np.array([1, 2, 3]).astype(right)
        # NumPy's result is int16, which tensors lack, and would overflow.
        if (name, left, right) == ("pow", "u1", "i1"):
            a = a[1:]
        expect_the_same(device, getattr(operator, f"__{name}__"), a, b)


@pytest.mark.parametrize("name", ARITHMETIC + COMPARISONS)
def test_a_number_takes_the_dtype_of_the_tensor(device, name):
    function = getattr(operator, f"__{name}__")
    for code, number in itertools.product(CODES, [True, 3, -2, 1.5]):
        x = np.array([1, 3, 4]).astype(code)
        expect_the_same(device, function, x, number)
        expect_the_same(device, function, number, x)


@pytest.mark.parametrize("name", ARITHMETIC)
def test_in_place_operators_keep_the_dtype(device, name):
    function = getattr(operator, f"__i{name}__")
    for code in CODES:
        x = np.array([[1, 3, 4], [2, 2, 1]]).astype(code)
        for other in [2, 0.5, *(np.array([1, 2, 1]).astype(own) for own in CODES)]:
            expect_the_same(device, function, x, other)


def test_in_place_operators_write_through_views_that_may_overlap(device):
    tensor, expected = px.Tensor(CUBE, device=device), CUBE.copy()
    for each in (tensor, expected):
        row = each[1]
        row *= 2
        each[1:] += each[:-1]
        each -= each[0, 0]
        each[:, ::-2] /= 4
        square = each[0, :, :4]
        square @= square.T
    assert_allclose(tensor.numpy(), expected, 1e-6)
    with pytest.raises(errors.ShapeError, match="to store in place"):
        tensor[0] += tensor
    with pytest.raises(errors.DtypeError, match="in place in i64"):
        operator.itruediv(px.Tensor([1], device=device), 2)


@pytest.mark.parametrize("function", [operator.neg, abs, operator.invert])
def test_unary_operators(device, function):
    for code in CODES:
        expect_the_same(device, function, np.array([-128, -1, 0, 7]).astype(code))


def test_matrix_products(device, rng):
    shapes = [(), (3,), (2, 3), (3, 4), (5, 2, 3), (4, 1, 3, 2), (2, 3, 3), (0, 3), (3, 0)]
    for left, right, code in itertools.product(shapes, shapes, ["f4", "i8", "?"]):
        a, b = (np.asarray(rng.integers(0, 4, shape), code) for shape in (left, right))
        expect_the_same(device, operator.matmul, a, b)
    assert ([[1, 2]] @ px.Tensor([3.0, 4.0], device=device)).tolist() == [11]


def test_numbers_outside_the_range_of_a_dtype(device):
    for code, number in itertools.product(["i1", "u1", "i8", "u8"], [-(2**70), -1, 300, 2**63]):
        x = np.array([0, np.iinfo(code).max], code)
        for function in (operator.lt, operator.eq, operator.add):
            expect_the_same(device, function, x, number)
    assert (px.Tensor([2**62 + 1], device=device) + 2).item() == 2**62 + 3
    assert (px.Tensor([1.0], device=device) * 2**70).item() == 2.0**70


def test_large_integers_of_both_signs_compare_exactly(device):
    signed = np.array([[-1], [2**62], [2**62 + 1], [2**63 - 1]])
    unsigned = np.array([0, 2**62 + 1, 2**63, 2**64 - 1], "u8")
    for name in COMPARISONS:
        expect_the_same(device, getattr(operator, name), signed, unsigned)
        expect_the_same(device, getattr(operator, name), unsigned, signed)


def test_dtypes_that_numpy_lacks(device):
    x = px.Tensor([1.5, -2.0], "bf16", device=device)
    others = [2, 0.5, x, *(px.Tensor([2], own, device=device) for own in ("u8", "f16", "f64"))]
    assert [(x * other).dtype for other in others] == ["bf16"] * 4 + ["f32", "f64"]
    assert ((1 - x).tolist(), (x // 1).tolist(), (x % 1).dtype) == ([-0.5, 3], [1, -2], "bf16")
    with pytest.raises(errors.DtypeError, match="cast it first"):
        px.Tensor(x, "f8e4m3") + 1


def test_other_kinds_of_operands(device):
    x = px.Tensor([1.0, 2.0], "f32", device=device)
    for other in ([1, 2], (1.0, 2.0), np.array([2, 1], "f4")[::-1]):
        assert (x + other).tolist() == [2, 4]
    assert ((x * np.float32(2)).dtype, (x * np.float64(2)).dtype) == ("f32", "f64")
    assert (+x is not x, (+x).tolist()) == (True, [1, 2])
    array = same = np.zeros(2)
    array += x
    assert (array is same, array.tolist(), type(array * x)) == (True, [1, 2], np.ndarray)
    assert (operator.eq(x, None), x != "text", {x: 1}[x]) == (False, True, 1)
    for other in ("text", None, Fraction(1, 2)):
        with pytest.raises(TypeError):
            operator.sub(x, other)
    with pytest.raises(errors.ShapeError, match=r"\(2,\) and \(3,\) do not broadcast"):
        operator.add(x, [1, 2, 3])
    model = px.Model(device=device)
    assert isinstance(x * model.input([2]), px.Node)


def any_key(rng):
    choices = [
        lambda: int(rng.integers(-4, 4)),
        lambda: slice(*rng.choice([None, *range(-6, 7)], 2), rng.choice([None, 2, -1, -2])),
        lambda: slice(None),
        lambda: rng.choice([None, ..., True]),
        lambda: rng.integers(-3, 4, rng.choice([0, 1, 2])).tolist(),
        lambda: rng.integers(-3, 3, (2, 1)),
        lambda: rng.random(rng.choice([3, 4])) < 0.5,
    ]
    return tuple(rng.choice(choices)() for _ in range(rng.integers(5)))


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_any_key_reads_and_assigns_as_in_numpy(device, rng, dtype):
    for _ in range(1000):
        key, tensor, array = any_key(rng), px.Tensor(CUBE, dtype, device=device), CUBE.copy()
        try:
            expected = array[key]
        except IndexError:
            with pytest.raises(IndexError):
                tensor[key]
            continue
        assert tensor[key].dtype == dtype
        assert_array_equal(tensor[key].numpy(), expected, strict=True)
        value = -rng.integers(100, size=expected.shape[rng.integers(3) :])
        array[key] = value
        tensor[key] = px.Tensor(value, device=device) if rng.random() < 0.5 else value
        assert_array_equal(tensor.numpy(), array)


def test_tensors_are_keys_and_values(device):
    tensor, expected = px.Tensor(CUBE, device=device), CUBE.copy()
    for each, wrap in [(tensor, lambda x: px.Tensor(x, device=device)), (expected, np.array)]:
        each[each > 50] = -1
        each[wrap([2, 0])] = each[wrap([0, 1])]
        each[wrap(1), : wrap(2)] += 1
        each[1:] = each[:-1]
        each[..., ::-1] = each
        each[0, 0] = each[:1, 1:2]
    assert_array_equal(tensor.numpy(), expected)


def test_keys_and_values_that_do_not_fit(device):
    tensor = px.Tensor(CUBE, device=device)
    for key in [1.5, "a", [0.5], [3], np.uint64([2**63]), (..., ...), 2**70, tensor]:
        with pytest.raises(IndexError):
            tensor[key]
    with pytest.raises(ValueError, match="step cannot be zero"):
        tensor[::0]
    with pytest.raises(errors.ShapeError, match="more than 8 axes"):
        tensor[(None,) * 6]
    with pytest.raises(errors.ShapeError, match=r"\(2,\) does not broadcast to \(4, 5\)"):
        tensor[0] = [1, 2]
    assert_array_equal(tensor.numpy(), CUBE)
    locked = px.from_dlpack(np.broadcast_to(CUBE, CUBE.shape))
    for key in (0, [0]):
        with pytest.raises(ValueError, match="read-only"):
            locked[key] = 1


def test_length_iteration_and_numbers(device):
    tensor = px.Tensor(CUBE, device=device)
    assert (len(tensor), tensor.ndim, tensor.size, tensor.T.shape) == (3, 3, 60, (5, 4, 3))
    assert [row.tolist() for row in reversed(tensor)] == CUBE[::-1].tolist()
    assert_array_equal(sum(tensor).numpy(), CUBE.sum(0))
    one = tensor[0, 1, 2] / 2
    assert (float(one), int(one), one.item(), f"{one:.2f}") == (3.5, 3, 3.5, "3.50")
    for function in (len, iter, range):
        with pytest.raises(TypeError):
            function(one)
    with pytest.raises(errors.ShapeError, match="not a single number"):
        float(tensor)


def test_the_text_shows_the_values():
    assert repr(px.Tensor([[1, 2], [3, 4]])) == "Tensor([[1, 2],\n        [3, 4]], dtype='i64')"
    assert f"{px.Tensor(1.5, 'bf16')}" == "Tensor(1.5, dtype='bf16')"
    assert repr(px.Tensor.zeros([0, 3])) == "Tensor([], shape=(0, 3), dtype='f32')"
    large = np.arange(8400).reshape(7, 2, 600)
    values = np.array2string(large, separator=", ", prefix="Tensor(")
    assert repr(px.Tensor(large)) == f"Tensor({values}, shape=(7, 2, 600), dtype='i64')"
    huge = px.from_dlpack(np.broadcast_to(np.int32(1), (10**12,)))
    assert repr(huge).startswith("Tensor([1, 1, 1, ..., 1, 1, 1], shape=(1000000000000,)")


def test_the_text_of_a_view_that_has_ended_says_so(classifier):
    view = classifier.parameters()
    classifier.close()
    assert "cannot be read" in repr(view)
