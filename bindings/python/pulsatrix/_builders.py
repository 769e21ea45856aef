"""The general layers that take Python's own values: numbers, arrays, and shapes with names."""

import numbers
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from pulsatrix._call import Call
from pulsatrix._convert import constant, fetch_text, name_of, text
from pulsatrix._methods import ModelMethods
from pulsatrix._node import FLOATS, Node
from pulsatrix._tensor import Tensor, shape_of
from pulsatrix.c import check, ffi, lib
from pulsatrix.errors import ArgumentError
from pulsatrix.types import BinaryOp, CompareOp, Dtype, Operand, PadMode, ReduceOp

Term: TypeAlias = Node | Operand
"""A node, or a number or array that becomes a constant."""
Size: TypeAlias = int | str | tuple[str, int]
"""A number, the name of a variable axis, or that name with the axis's usual size."""


class Builders(ModelMethods):
    def typed_input(
        self, shape: Sequence[Size], dtype: Dtype | None = None, *, name: str | None = None
    ) -> Node:
        """An input of its whole shape, such as `["batch", "length", 64]`, in the model's dtype
        unless another is given. Axes with one name must have one size in a call.
        """
        call, code = Call(self.device), constant("px_dtype", dtype or self.summarize().dtype)
        return self._add(lib.px_model_typed_input, text(name), code, *_sizes(call, shape))

    def reshape(self, input: Node, shape: Sequence[Size]) -> Node:
        """The shape includes the batch. 0 keeps the size at that position, -1 takes the rest, and
        a name stands for that axis of the model's inputs.
        """
        call = Call(self.device)
        return self._add(lib.px_model_reshape, input, *_sizes(call, shape))

    def expand(self, input: Node, shape: Sequence[Size]) -> Node:
        """Broadcasts the input to a shape, in which -1 keeps a size."""
        call = Call(self.device)
        return self._add(lib.px_model_expand, input, *_sizes(call, shape))

    def concat(self, inputs: Sequence[Term], axis: int) -> Node:
        """Joins nodes along an axis."""
        nodes = self._terms(*inputs)
        return self._add(lib.px_model_concat, nodes, len(nodes), axis)

    def pad(
        self, input: Node, pads: Sequence[int], *, mode: PadMode = "constant", value: float = 0.0
    ) -> Node:
        """As in PyTorch, `pads` begins with the last axis: left, right, top, bottom."""
        code = constant("px_pad_mode", mode)
        return self._add(lib.px_model_pad, input, list(pads), len(pads), code, value)

    def gather(self, input: Term, indices: Term, axis: int = 0) -> Node:
        """Picks positions of an axis, as NumPy's `take` does."""
        return self._add(lib.px_model_gather, *self._terms(input), *self._terms(indices), axis)

    def binary(self, a: Term, b: Term, op: BinaryOp) -> Node:
        """Adds `a op b`. The operands broadcast, and their dtypes are promoted as in PyTorch."""
        return self._add(lib.px_model_binary, *self._terms(a, b), constant("px_binary_op", op))

    def compare(self, a: Term, b: Term, op: CompareOp) -> Node:
        """Adds a comparison, whose operands broadcast. The result is bool."""
        return self._add(lib.px_model_compare, *self._terms(a, b), constant("px_compare_op", op))

    def where(self, condition: Term, a: Term, b: Term) -> Node:
        """`a` where the condition holds, and `b` elsewhere. All three broadcast."""
        return self._add(lib.px_model_where, *self._terms(condition), *self._terms(a, b))

    def matmul(self, a: Term, b: Term) -> Node:
        """The matrix product, as NumPy's `matmul` has it."""
        return self._add(lib.px_model_matmul, *self._terms(a, b))

    def reduce(
        self,
        input: Node,
        op: ReduceOp,
        axes: int | Sequence[int] = (),
        *,
        keep_axes: bool = False,
    ) -> Node:
        """Reduces some axes, or by default all, the batch included."""
        listed = list(axes) if isinstance(axes, Sequence) else [axes]
        code = constant("px_reduce_op", op)
        return self._add(lib.px_model_reduce, input, code, listed, len(listed), keep_axes)

    def node_shape(self, node: Node) -> tuple[int | None, ...]:
        """With the batch. A variable axis is None."""
        return tuple(None if size < 0 else size for size in shape_of(self._node_type(node)))

    def node_dtype(self, node: Node) -> Dtype:
        dtype: Dtype = name_of("px_dtype", self._node_type(node).dtype)
        return dtype

    def describe(self) -> str:
        """A table of the layers, with their names, output shapes and parameter counts."""
        return fetch_text(lib.px_model_describe, self.c)

    def _node_type(self, node: Node) -> Any:
        out = ffi.new("px_tensor *")
        check(lib.px_model_node_shape(self.c, node, out))
        return out

    def _add(self, function: Any, *arguments: object) -> Node:
        out = ffi.new("px_node *")
        check(function(self.c, *arguments, out))
        return Node(out[0], self)

    def _terms(self, *terms: Term) -> list[Node]:
        """An integer beside floats becomes a float, which the kernels take as a plain number."""
        nodes = [term for term in terms if isinstance(term, Node)]
        for node in nodes:
            if node._model is not None and node._model() is not self:
                raise ArgumentError(
                    f"{node!r} belongs to another model; look it up here with find_node"
                )
        has_floats = any(self.node_dtype(node) in FLOATS for node in nodes)

        def node_of(term: Any) -> Node:
            if isinstance(term, Node):
                return term
            if isinstance(term, numbers.Real):
                return self.scalar(float(term) if has_floats else term)  # type: ignore[arg-type]
            return self.constant(term)

        return [node_of(term) for term in terms]

    def _result_dtype(self) -> Dtype:
        return "f64" if self.summarize().dtype == "f64" else "f32"

    def _shapes(self, inputs: tuple[Any, int], nodes: Any, count: int) -> Any:
        out = ffi.new("px_tensor[]", count)
        check(lib.px_model_infer_shapes(self.c, *inputs, nodes, count, out))
        return out

    def _allocate(
        self, likes: Iterable[Any], *, keeps_integers: bool = False
    ) -> tuple[Tensor, ...]:
        """Tensors of the shapes of these px_tensor, for results."""
        floats = self._result_dtype()

        def allocate(like: Any) -> Tensor:
            own = name_of("px_dtype", like.dtype)
            dtype = own if keeps_integers and own not in FLOATS else floats
            return Tensor.zeros(shape_of(like), dtype, device=self.device)

        return tuple(map(allocate, likes))


def _sizes(call: Call, shape: Sequence[Size]) -> tuple[int, list[int], Any]:
    """The rank, the sizes and the axes' names."""
    pairs = [
        (size, 0) if isinstance(size, str) else size if isinstance(size, tuple) else (None, size)
        for size in shape
    ]
    return len(pairs), [size for _, size in pairs], call.texts([name for name, _ in pairs])[0]
