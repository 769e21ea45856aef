"""The nodes of a model's graph, with their operators and indexing."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Sequence
from types import EllipsisType
from typing import TYPE_CHECKING, Any, NoReturn, SupportsIndex, TypeAlias, cast

import numpy as np

from pulsatrix.errors import ArgumentError, ShapeError

if TYPE_CHECKING:
    from pulsatrix._builders import Term
    from pulsatrix._model import Model
    from pulsatrix.types import Dtype

FLOATS = ("f16", "bf16", "f32", "f64")
_FAR = 2**63 - 1

Index: TypeAlias = "SupportsIndex | slice | Sequence[Any] | EllipsisType | None"


class Node:
    """A value in a model's graph. Arithmetic, `@`, `<`, `>` and indexing add layers to the model.

    `int(node)` is its number, and `==` compares those. A node does not keep its model alive.
    """

    __slots__ = ("_model", "_number")
    # With these, an array on the left leaves the operation to the node, and nothing iterates it.
    __array_ufunc__ = None
    __iter__ = None

    def __init__(self, number: SupportsIndex, model: object = None) -> None:
        self._number = operator.index(number)
        self._model = None if model is None else weakref.ref(model)

    @property
    def model(self) -> Model:
        model = self._model and self._model()
        if model is None:
            raise ArgumentError(f"{self!r} has no model: it is a bare number, or its model is gone")
        return cast("Model", model)

    @property
    def shape(self) -> tuple[int | None, ...]:
        """With the batch. A variable axis is None."""
        return self.model.node_shape(self)

    @property
    def dtype(self) -> Dtype:
        return self.model.node_dtype(self)

    def __index__(self) -> int:
        return self._number

    __int__ = __index__

    def __eq__(self, other: object) -> bool:
        return self._number == int(other) if isinstance(other, Node | int) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._number)

    def __reduce__(self) -> tuple[type[Node], tuple[int]]:
        return Node, (self._number,)

    def __repr__(self) -> str:
        return f"Node({self._number})"

    def __bool__(self) -> NoReturn:
        raise TypeError("a node has no value yet, so it is neither true nor false; use Model.where")

    def __add__(self, other: Term) -> Node:
        return self.model.binary(self, other, "add")

    def __radd__(self, other: Term) -> Node:
        return self.model.binary(other, self, "add")

    def __sub__(self, other: Term) -> Node:
        return self.model.binary(self, other, "sub")

    def __rsub__(self, other: Term) -> Node:
        return self.model.binary(other, self, "sub")

    def __mul__(self, other: Term) -> Node:
        return self.model.binary(self, other, "mul")

    def __rmul__(self, other: Term) -> Node:
        return self.model.binary(other, self, "mul")

    def __truediv__(self, other: Term) -> Node:
        return self.model.binary(self._as_floats(), other, "div")

    def __rtruediv__(self, other: Term) -> Node:
        return self.model.binary(other, self._as_floats(), "div")

    def __pow__(self, other: Term) -> Node:
        return self.model.binary(self, other, "pow")

    def __rpow__(self, other: Term) -> Node:
        return self.model.binary(other, self, "pow")

    def __matmul__(self, other: Term) -> Node:
        return self.model.matmul(self, other)

    def __rmatmul__(self, other: Term) -> Node:
        return self.model.matmul(other, self)

    def __neg__(self) -> Node:
        return self.model.activation(self, "neg")

    def __abs__(self) -> Node:
        return self.model.activation(self, "abs")

    def __lt__(self, other: Term) -> Node:
        return self.model.compare(self, other, "lt")

    def __le__(self, other: Term) -> Node:
        return self.model.compare(self, other, "le")

    def __gt__(self, other: Term) -> Node:
        return self.model.compare(self, other, "gt")

    def __ge__(self, other: Term) -> Node:
        return self.model.compare(self, other, "ge")

    def _as_floats(self) -> Node:
        return self if self.dtype in FLOATS else self.model.cast(self, self.model.summarize().dtype)

    def __getitem__(self, key: Index | tuple[Index, ...]) -> Node:
        """As in PyTorch: integers, slices, None, `...`, and at most one node or list of indices."""
        indices = list(key) if isinstance(key, tuple) else [key]
        ellipses = [at for at, index in enumerate(indices) if index is ...]
        used = sum(index is not None for index in indices) - len(ellipses)
        if len(ellipses) > 1 or sum(map(_is_gather, indices)) > 1:
            raise ArgumentError("an index may have at most one ellipsis and one node or list")
        rank = len(self.shape)
        if used > rank:
            raise ShapeError(f"there are {used} indices, but the node has shape {self.shape}")
        for at in ellipses:
            indices[at : at + 1] = [slice(None)] * (rank - used)
        node, axis = self, 0
        for index in indices:
            axes_after = len(node.shape) - axis - (index is not None)
            node = node._at(axis, index)
            axis = len(node.shape) - axes_after
        return node

    def _at(self, axis: int, index: Any) -> Node:
        if index is None:
            return self.model.unsqueeze(self, axis)
        if _is_gather(index):
            return self.model.gather(self, index, axis)
        if isinstance(index, bool):
            raise TypeError("an index is a bool, expected an integer")
        if not isinstance(index, slice):
            return self.model.select(self, axis, operator.index(index))
        if index == slice(None):
            return self
        step = _bound(index.step, 1)
        first, last = (0, _FAR) if step > 0 else (_FAR, -_FAR)
        bounds = _bound(index.start, first), _bound(index.stop, last)
        return self.model.slice(self, axis, *bounds, step)


def _is_gather(index: Any) -> bool:
    return isinstance(index, Node) or np.ndim(index) > 0


def _bound(value: SupportsIndex | None, default: int) -> int:
    if isinstance(value, Node):
        raise TypeError("the bounds of a slice must be numbers, not nodes")
    return default if value is None else max(-_FAR, min(operator.index(value), _FAR))
