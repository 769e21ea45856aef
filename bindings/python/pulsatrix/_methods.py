# Generated from include/pulsatrix.h; `make header` renews it.
"""The methods that follow C closely."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Unpack

from pulsatrix import _results
from pulsatrix._call import Call
from pulsatrix._convert import constant, file_path, new_result, node_number, read, scalar, text
from pulsatrix._device import Child
from pulsatrix._handle import Handle
from pulsatrix._tensor import Tensor
from pulsatrix.c import check, ffi, lib
from pulsatrix.types import (
    AttentionOptions,
    Cell,
    Dtype,
    Evaluation,
    FilePath,
    LogicOp,
    LoraOptions,
    Loss,
    LossOptions,
    MambaOptions,
    ModelSummary,
    Node,
    Operand,
    Operands,
    OptimizerSummary,
    PoolOp,
    Precision,
    Quantization,
    RecurrentOptions,
    ResizeMode,
    ResizeOptions,
    RlLossOptions,
    RopeOptions,
    RwkvOptions,
    TNorm,
    UnaryOp,
    WindowOptions,
    WriteMode,
)

if TYPE_CHECKING:
    from pulsatrix import Model, Optimizer


class BlasMethods(Child):
    def gemm(self, alpha: float, a: Operand, b: Operand, beta: float, c: Operand) -> None:
        """`c = alpha * a b + beta * c`, for `a` of (..., m, k), `b` of (..., k, n) and `c` of
        (..., m, n). Leading axes are a batch and broadcast; a transpose is a view. With
        `beta` 0, `c` is not read, and with `alpha` 0, `a` and `b` are not.

        Takes floats and integers, for which `alpha` and `beta` must be values of `c`'s
        dtype. `c` may be f32 for half factors and i32 for 8-bit ones.
        """
        call = Call(self.device)
        check(lib.px_blas_gemm(self.c, alpha, call.tensor(a), call.tensor(b), beta, call.tensor(c)))

    def dot(
        self, x: Operand | None, y: Operand | None = None, *, out: Operand | None = None
    ) -> Tensor:
        """The sum of the products of two float or integer tensors of one shape. `out` is a
        single element of their dtype, or of a wider one of the same sort. Floats are
        multiplied and summed as precisely as their own dtype is computed, whatever that of
        `out`; so too in `Blas.nrm2`.

        Returns `out`, which is allocated if it is not given.
        """
        call = Call(self.device)
        if out is None:
            x = call.required("x", x)
            out = call.zeros(_results.Like((), x.dtype))
        out = call.required("out", out)
        check(lib.px_blas_dot(self.c, call.tensor(x), call.tensor(y), call.tensor(out)))
        return out

    def nrm2(self, x: Operand, *, out: Operand | None = None) -> Tensor:
        """The Euclidean norm of all of a float tensor, even where its squares overflow or
        vanish. `out` is a single element of its dtype, or f32 or f64 if that is wider.

        Returns `out`, which is allocated if it is not given.
        """
        call = Call(self.device)
        if out is None:
            x = call.required("x", x)
            out = call.zeros(_results.Like((), x.dtype))
        out = call.required("out", out)
        check(lib.px_blas_nrm2(self.c, call.tensor(x), call.tensor(out)))
        return out

    def axpy(self, alpha: float, x: Operand | None = None, y: Operand | None = None) -> None:
        """`y += alpha * x`, with the dtypes of `Blas.gemm`. In place."""
        call = Call(self.device)
        check(lib.px_blas_axpy(self.c, alpha, call.tensor(x), call.tensor(y)))

    def scal(self, alpha: float, x: Operand) -> None:
        """`x *= alpha`, for floats, or for integers whose dtype holds `alpha`."""
        call = Call(self.device)
        check(lib.px_blas_scal(self.c, alpha, call.tensor(x)))


class ModelMethods(Child):
    def quantize(self, quantization: Quantization) -> None:
        """Quantizes the weights of the model's dense layers and its tables of tokens. A
        language model gets the mix of formats that llama.cpp would give it, with more bits
        where they matter most. A matrix whose rows are not a multiple of 32 weights stays as
        it is, and so does one that is quantized already.

        Quantized weights are frozen, and `Model.read_parameter` gives their values.
        Gradients and relevance pass through them. The gradient is cleared, and views from
        `Model.parameters` no longer belong to the model. After an error the model is as it
        was.
        """
        check(lib.px_model_quantize(self.c, constant("px_quantization", quantization)))

    def set_precision(self, precision: Precision) -> None:
        """Changes how the model computes from now on. It ends a forward pass that awaits its
        backward pass.
        """
        check(lib.px_model_set_precision(self.c, constant("px_precision", precision)))

    def copy_parameters(self, source: Model) -> None:
        """Gives this model the parameters of `source`, which has the same shapes on any device,
        in any dtype and perhaps in a fit. No prediction or step of either sees half of the
        copy.
        """
        check(lib.px_model_copy_parameters(self.c, source.c))

    def polyak_blend(self, source: Model, tau: float) -> None:
        """`ops.polyak_blend` on all parameters, running statistics and frozen ones included: it
        moves a target network toward `source`, which has the same shapes on the same device.
        No prediction or step of either sees half of it.
        """
        check(lib.px_model_polyak_blend(self.c, source.c, tau))

    def set_rl_loss_options(self, **options: Unpack[RlLossOptions]) -> None:
        """Sets the options of "dqn", "policy_gradient" and "ppo". A call without options
        restores the defaults. Clones and checkpoints keep them, and a change between steps
        compiles no plan.
        """
        call = Call(self.device)
        check(lib.px_model_set_rl_loss_options(self.c, call.options("px_rl_loss_options", options)))

    def summarize(self) -> ModelSummary:
        """Counts what the model has so far."""
        result = new_result("px_model_summary")
        check(lib.px_model_summarize(self.c, result))
        return read(ModelSummary, result)

    def freeze(self, name: str | None = None, *, frozen: bool = True) -> None:
        """With `frozen` True, the model's steps leave a parameter alone; False undoes that.
        `name` is that of a parameter, of a layer, or None for all. A frozen parameter's
        gradient is 0, and takes neither time nor memory. An optimizer only has state for the
        parameters that it has trained.
        """
        check(lib.px_model_freeze(self.c, text(name), frozen))

    def input(self, shape: Sequence[int]) -> Node:
        """Adds an input, given the shape of one sample. Calls pass the inputs in the order in
        which they were added, each with the batch as an extra first axis, in any dtype,
        which is cast.
        """
        result = ffi.new("px_node *")
        check(lib.px_model_input(self.c, len(shape), list(shape), result))
        return Node(result[0], self)

    def dense(
        self,
        input: Node,
        units: int,
        *,
        name: str | None = None,
        activation: UnaryOp = "identity",
        flags: int = 0,
    ) -> Node:
        """Adds `ops.linear` over the last axis, with the parameters "name.weight" and
        "name.bias"; a name of None becomes a number. Weights start normal with deviation `1
        / sqrt(inputs)`, times `sqrt(2)` for relu, and biases at 0. `flags` is 0 or
        `constants.LAYER_NO_BIAS`.
        """
        result = ffi.new("px_node *")
        check(
            lib.px_model_dense(
                self.c,
                text(name),
                node_number(input),
                units,
                constant("px_unary_op", activation),
                flags,
                result,
            )
        )
        return Node(result[0], self)

    def layer_norm(
        self, input: Node, *, name: str | None = None, eps: float = 1e-5, flags: int = 0
    ) -> Node:
        """Adds `ops.layer_norm` over the last axis, with "name.weight" starting at 1 and
        "name.bias" at 0. `name` and `flags` are as for `Model.dense`.
        """
        result = ffi.new("px_node *")
        check(lib.px_model_layer_norm(self.c, text(name), node_number(input), eps, flags, result))
        return Node(result[0], self)

    def layer_norm_along(
        self, input: Node, axis: int, *, name: str | None = None, eps: float = 1e-5, flags: int = 0
    ) -> Node:
        """Adds `Model.layer_norm` along any one axis, such as axis 1 for the channels of
        images.
        """
        result = ffi.new("px_node *")
        check(
            lib.px_model_layer_norm_along(
                self.c, text(name), node_number(input), axis, eps, flags, result
            )
        )
        return Node(result[0], self)

    def rms_norm(self, input: Node, *, name: str | None = None, eps: float = 1e-5) -> Node:
        """Adds `ops.rms_norm` over the last axis, with "name.weight" starting at 1."""
        result = ffi.new("px_node *")
        check(lib.px_model_rms_norm(self.c, text(name), node_number(input), eps, result))
        return Node(result[0], self)

    def activation(self, input: Node, op: UnaryOp) -> Node:
        """Adds `ops.unary`, which keeps the shape."""
        result = ffi.new("px_node *")
        check(
            lib.px_model_activation(self.c, node_number(input), constant("px_unary_op", op), result)
        )
        return Node(result[0], self)

    def leaky_relu(self, input: Node, slope: float) -> Node:
        """Adds a leaky ReLU, which multiplies the elements below 0 by `slope`."""
        result = ffi.new("px_node *")
        check(lib.px_model_leaky_relu(self.c, node_number(input), slope, result))
        return Node(result[0], self)

    def elu(self, input: Node, alpha: float) -> Node:
        """Adds an ELU, which replaces each `x` below 0 by `alpha * (exp(x) - 1)`."""
        result = ffi.new("px_node *")
        check(lib.px_model_elu(self.c, node_number(input), alpha, result))
        return Node(result[0], self)

    def clip(self, input: Node, low: float, high: float) -> Node:
        """Adds a layer that limits floats to the range from `low` to `high`, either of which
        may be infinite. The gradient passes within the range and on its bounds.
        """
        result = ffi.new("px_node *")
        check(lib.px_model_clip(self.c, node_number(input), low, high, result))
        return Node(result[0], self)

    def add(self, a: Node, b: Node) -> Node:
        """Adds the sum of two nodes of one shape: a residual connection, or branches that meet.
        `Model.binary` also broadcasts.
        """
        result = ffi.new("px_node *")
        check(lib.px_model_add(self.c, node_number(a), node_number(b), result))
        return Node(result[0], self)

    def multiply(self, a: Node, b: Node) -> Node:
        """Adds the elementwise product of two nodes of one shape: a gate."""
        result = ffi.new("px_node *")
        check(lib.px_model_multiply(self.c, node_number(a), node_number(b), result))
        return Node(result[0], self)

    def softmax(self, input: Node) -> Node:
        """Adds `ops.softmax` over the last axis. "cross_entropy" has its own, and takes logits."""
        result = ffi.new("px_node *")
        check(lib.px_model_softmax(self.c, node_number(input), result))
        return Node(result[0], self)

    def softmax_along(self, input: Node, axis: int) -> Node:
        """Adds `ops.softmax` along any one axis, such as axis 1 for the channels of images."""
        result = ffi.new("px_node *")
        check(lib.px_model_softmax_along(self.c, node_number(input), axis, result))
        return Node(result[0], self)

    def logsumexp(self, input: Node) -> Node:
        """Adds `ops.logsumexp` over the last axis, which is kept as 1."""
        result = ffi.new("px_node *")
        check(lib.px_model_logsumexp(self.c, node_number(input), result))
        return Node(result[0], self)

    def dropout(self, input: Node, rate: float) -> Node:
        """Adds `ops.dropout`, with a new mask in each training pass. Predictions, evaluations
        and L-BFGS pass the input on unchanged.
        """
        result = ffi.new("px_node *")
        check(lib.px_model_dropout(self.c, node_number(input), rate, result))
        return Node(result[0], self)

    def custom_parameter(
        self, shape: Sequence[int], mean: float, deviation: float, *, name: str | None = None
    ) -> Node:
        """Adds a parameter of your own, which starts normal with that mean and deviation. It
        has no batch axis, and is an operand like any other, of `Model.binary`,
        `Model.matmul` or `Model.custom` for example. Layers that read the same node share
        it. A name of None becomes the node's number.
        """
        result = ffi.new("px_node *")
        check(
            lib.px_model_custom_parameter(
                self.c, text(name), len(shape), list(shape), mean, deviation, result
            )
        )
        return Node(result[0], self)

    def custom(self, op: str, inputs: Sequence[Node]) -> Node:
        """Adds a registered op as a layer. Its inputs are any nodes, its parameters among them.
        The op must also be registered wherever the model is loaded.
        """
        call = Call(self.device)
        result = ffi.new("px_node *")
        check(lib.px_model_custom(self.c, text(op), *call.nodes(inputs), result))
        return Node(result[0], self)

    def set_outputs(self, outputs: Sequence[Node]) -> None:
        """Chooses up to 64 outputs, instead of the node that was added last. A loss applies to
        the first.
        """
        call = Call(self.device)
        check(lib.px_model_set_outputs(self.c, *call.nodes(outputs)))

    def unsqueeze(self, input: Node, axis: int) -> Node:
        """Adds a layer that inserts an axis of 1, which has that position in the result."""
        result = ffi.new("px_node *")
        check(lib.px_model_unsqueeze(self.c, node_number(input), axis, result))
        return Node(result[0], self)

    def transpose(self, input: Node, axes: Sequence[int]) -> Node:
        """Adds a layer that reorders the axes, as NumPy's `transpose` does: axis `i` of the
        result is axis `axes[i]` of the input. `axes` lists each of the input's axes once,
        the batch included.
        """
        call = Call(self.device)
        result = ffi.new("px_node *")
        check(lib.px_model_transpose(self.c, node_number(input), *call.axes(axes), result))
        return Node(result[0], self)

    def slice(self, input: Node, axis: int, start: int, end: int, step: int) -> Node:
        """Adds a layer that keeps the positions `start:end:step` of an axis, as in Python. A
        negative bound counts from the end, and one beyond the axis stops at its end:
        `sys.maxsize` reaches the last position, and with a negative step `-sys.maxsize`
        reaches the first.
        """
        result = ffi.new("px_node *")
        check(lib.px_model_slice(self.c, node_number(input), axis, start, end, step, result))
        return Node(result[0], self)

    def select(self, input: Node, axis: int, index: int) -> Node:
        """Adds a layer that keeps one position of an axis, and drops the axis. A negative index
        counts from the end.
        """
        result = ffi.new("px_node *")
        check(lib.px_model_select(self.c, node_number(input), axis, index, result))
        return Node(result[0], self)

    def cast(self, input: Node, dtype: Dtype) -> Node:
        """Adds a layer that converts the elements as `ops.copy` does. A node of the model's own
        dtype is computed in the model's precision. No gradient passes between floats and
        integers.
        """
        result = ffi.new("px_node *")
        check(lib.px_model_cast(self.c, node_number(input), constant("px_dtype", dtype), result))
        return Node(result[0], self)

    def constant(self, value: Operand) -> Node:
        """Adds a constant, which is a copy of a tensor on any device. It has no batch axis of
        its own. Floats get the model's dtype, and other elements keep theirs. It is never
        trained, and checkpoints store it.
        """
        call = Call(self.device)
        result = ffi.new("px_node *")
        check(lib.px_model_constant(self.c, call.tensor(value), result))
        return Node(result[0], self)

    def scalar(self, value: float) -> Node:
        """Adds a constant of rank 0. One from a float has the model's dtype, and one from an
        integer is i64 or u64.
        """
        result = ffi.new("px_node *")
        check(lib.px_model_scalar(self.c, scalar(value), result))
        return Node(result[0], self)

    def tokens(self, max_length: int) -> Node:
        """Adds an input of integers, for token ids or a key mask. Calls pass it as (batch,
        length), with any length from 1 to `max_length`. Its gradient is 0.
        """
        result = ffi.new("px_node *")
        check(lib.px_model_tokens(self.c, max_length, result))
        return Node(result[0], self)

    def embedding(
        self,
        tokens: Node,
        vocabulary: int,
        channels: int,
        *,
        name: str | None = None,
        position_name: str | None = None,
    ) -> Node:
        """Adds `ops.encoder`, which gives (batch, length, channels). Its tables start normal
        with deviation 0.02: "name.weight" of (vocabulary, channels) and, unless
        `position_name` is None, one of (max_length, channels) under that name.
        """
        result = ffi.new("px_node *")
        check(
            lib.px_model_embedding(
                self.c,
                text(name),
                text(position_name),
                node_number(tokens),
                vocabulary,
                channels,
                result,
            )
        )
        return Node(result[0], self)

    def tied_dense(self, input: Node, weight: str) -> Node:
        """Adds `ops.linear` without a bias, whose weight is a parameter that the model already
        has, such as an embedding's table. The gradients of both uses add up.
        """
        result = ffi.new("px_node *")
        check(lib.px_model_tied_dense(self.c, node_number(input), text(weight), result))
        return Node(result[0], self)

    def swiglu(self, gate: Node, up: Node) -> Node:
        """Adds `ops.swiglu` of two nodes of one shape."""
        result = ffi.new("px_node *")
        check(lib.px_model_swiglu(self.c, node_number(gate), node_number(up), result))
        return Node(result[0], self)

    def rope(self, input: Node, heads: int, **options: Unpack[RopeOptions]) -> Node:
        """Adds `ops.rope` to (batch, length, heads * channels)."""
        call = Call(self.device)
        result = ffi.new("px_node *")
        check(
            lib.px_model_rope(
                self.c, node_number(input), heads, call.options("px_rope_options", options), result
            )
        )
        return Node(result[0], self)

    def attention(
        self,
        q: Node,
        k: Node | None,
        v: Node | None,
        heads: int,
        key_heads: int,
        *,
        key_mask: Node | None = None,
        **options: Unpack[AttentionOptions],
    ) -> Node:
        """Adds `ops.attention`, without projections. `q` and the result are (batch, queries,
        heads * channels), and `k` and `v` (batch, keys, key_heads * channels). If those two
        are None, `q` holds all three side by side. `key_mask` is None, or integers or bool
        of (batch, keys). Dropout acts in training only.
        """
        call = Call(self.device)
        result = ffi.new("px_node *")
        check(
            lib.px_model_attention(
                self.c,
                node_number(q),
                node_number(k),
                node_number(v),
                node_number(key_mask),
                heads,
                key_heads,
                call.options("px_attention_options", options),
                result,
            )
        )
        return Node(result[0], self)

    def images(self, channels: int, height: int, width: int) -> Node:
        """Adds an input of (batch, channels, height, width). Unlike `Model.input` it takes any
        height and width that the later layers can; those given are the usual ones, with
        which they are built.
        """
        result = ffi.new("px_node *")
        check(lib.px_model_images(self.c, channels, height, width, result))
        return Node(result[0], self)

    def conv2d(
        self,
        input: Node,
        outputs: int,
        *,
        name: str | None = None,
        groups: int = 1,
        activation: UnaryOp = "identity",
        flags: int = 0,
        **window: Unpack[WindowOptions],
    ) -> Node:
        """Adds `ops.conv2d` and an activation. The option `kernel` is required. `name`, `flags`
        and the parameters' start are as for `Model.dense`, with all that one output reads as
        its inputs.
        """
        call = Call(self.device)
        result = ffi.new("px_node *")
        check(
            lib.px_model_conv2d(
                self.c,
                text(name),
                node_number(input),
                outputs,
                call.options("px_window_options", window),
                groups,
                constant("px_unary_op", activation),
                flags,
                result,
            )
        )
        return Node(result[0], self)

    def conv1d(
        self,
        input: Node,
        outputs: int,
        *,
        name: str | None = None,
        groups: int = 1,
        activation: UnaryOp = "identity",
        flags: int = 0,
        **window: Unpack[WindowOptions],
    ) -> Node:
        """Adds a convolution along the last axis of (batch, channels, length), and an
        activation. It is `Model.conv2d` with the first entry of each of the window's fields,
        and its weight is (outputs, channels / groups, kernel).
        """
        call = Call(self.device)
        result = ffi.new("px_node *")
        check(
            lib.px_model_conv1d(
                self.c,
                text(name),
                node_number(input),
                outputs,
                call.options("px_window_options", window),
                groups,
                constant("px_unary_op", activation),
                flags,
                result,
            )
        )
        return Node(result[0], self)

    def conv_transpose2d(
        self,
        input: Node,
        outputs: int,
        *,
        name: str | None = None,
        output_padding: int = 0,
        groups: int = 1,
        activation: UnaryOp = "identity",
        flags: int = 0,
        **window: Unpack[WindowOptions],
    ) -> Node:
        """Adds a transposed convolution, which enlarges images by its stride, and an
        activation. Its weight is (channels, outputs / groups, kernel height, kernel width).
        Along each axis the result has `(size - 1) * stride - 2 * padding + dilation *
        (kernel - 1) + output_padding + 1` pixels, and `output_padding` is less than the
        stride. The rest is as for `Model.conv2d`.
        """
        call = Call(self.device)
        result = ffi.new("px_node *")
        check(
            lib.px_model_conv_transpose2d(
                self.c,
                text(name),
                node_number(input),
                outputs,
                call.options("px_window_options", window),
                output_padding,
                groups,
                constant("px_unary_op", activation),
                flags,
                result,
            )
        )
        return Node(result[0], self)

    def resize(
        self, input: Node, mode: ResizeMode = "nearest", **options: Unpack[ResizeOptions]
    ) -> Node:
        """Adds a layer that resizes floats of (batch, channels, height, width) or (batch,
        channels, length), as PyTorch's `interpolate` does without antialiasing.
        """
        call = Call(self.device)
        result = ffi.new("px_node *")
        check(
            lib.px_model_resize(
                self.c,
                node_number(input),
                constant("px_resize_mode", mode),
                call.options("px_resize_options", options),
                result,
            )
        )
        return Node(result[0], self)

    def pool2d(
        self, input: Node, op: PoolOp, *, flags: int = 0, **window: Unpack[WindowOptions]
    ) -> Node:
        """Adds `ops.pool2d` to images of (batch, channels, height, width), with its options and
        `flags`.
        """
        call = Call(self.device)
        result = ffi.new("px_node *")
        check(
            lib.px_model_pool2d(
                self.c,
                node_number(input),
                constant("px_pool_op", op),
                call.options("px_window_options", window),
                flags,
                result,
            )
        )
        return Node(result[0], self)

    def batch_norm(
        self, input: Node, *, name: str | None = None, eps: float = 1e-5, momentum: float = 0.1
    ) -> Node:
        """Adds `ops.batch_norm`, with "name.weight" and "name.bias". "name.running_mean" and
        "name.running_var" count among the parameters, and are always frozen. A training pass
        takes the batch's statistics and moves the running ones, once its step has succeeded.
        L-BFGS sets them to those of its batch. Predictions, passes with
        `constants.PASS_INFERENCE` and a layer whose weight is frozen use the running
        statistics. A pass does not move them if none of its results depends on the layer.
        """
        result = ffi.new("px_node *")
        check(
            lib.px_model_batch_norm(self.c, text(name), node_number(input), eps, momentum, result)
        )
        return Node(result[0], self)

    def group_norm(
        self, input: Node, groups: int, *, name: str | None = None, eps: float = 1e-5
    ) -> Node:
        """Adds `ops.group_norm`, with "name.weight" starting at 1 and "name.bias" at 0."""
        result = ffi.new("px_node *")
        check(lib.px_model_group_norm(self.c, text(name), node_number(input), groups, eps, result))
        return Node(result[0], self)

    def flatten(self, input: Node) -> Node:
        """Makes each sample one row, in row-major order."""
        result = ffi.new("px_node *")
        check(lib.px_model_flatten(self.c, node_number(input), result))
        return Node(result[0], self)

    def sequences(self, channels: int) -> Node:
        """Adds an input of float sequences. Calls pass it as (batch, length, channels), with
        any length.
        """
        result = ffi.new("px_node *")
        check(lib.px_model_sequences(self.c, channels, result))
        return Node(result[0], self)

    def lengths(self) -> Node:
        """Adds an input of each sample's length. Calls pass it as integers of (batch), from 0
        to the length of the sequences; any other raises `DataError`. Its gradient and its
        relevance are 0.
        """
        result = ffi.new("px_node *")
        check(lib.px_model_lengths(self.c, result))
        return Node(result[0], self)

    def recurrent(
        self,
        input: Node,
        cell: Cell,
        hidden: int,
        *,
        name: str | None = None,
        **options: Unpack[RecurrentOptions],
    ) -> Node:
        """Adds PyTorch's RNN, LSTM or GRU from a state of zeros; see `ops.recurrent_forward`.
        It takes (batch, length, channels) and gives (batch, length, directions * hidden).
        The parameters are "name.weight_ih_l0", "name.weight_hh_l0", "name.bias_ih_l0" and
        "name.bias_hh_l0", with each layer's number, and "_reverse" after it for the second
        direction. All start normal with deviation `1 / sqrt(3 hidden)`. `Model.feed` takes
        it unless it is bidirectional or has lengths.
        """
        call = Call(self.device)
        result = ffi.new("px_node *")
        check(
            lib.px_model_recurrent(
                self.c,
                text(name),
                node_number(input),
                constant("px_cell", cell),
                hidden,
                call.options("px_recurrent_options", options),
                result,
            )
        )
        return Node(result[0], self)

    def last_step(
        self, input: Node, *, lengths: Node | None = None, bidirectional: bool = False
    ) -> Node:
        """Adds each sample's last step: (batch, channels) of (batch, length, channels), and
        zeros for a sample without steps. `lengths` is None or from `Model.lengths`. With
        `bidirectional` True, the second half of the channels comes from the first step,
        where the second direction ends.
        """
        result = ffi.new("px_node *")
        check(
            lib.px_model_last_step(
                self.c, node_number(input), node_number(lengths), bidirectional, result
            )
        )
        return Node(result[0], self)

    def retention(
        self, q: Node, k: Node, v: Node, heads: int, *, decays: Sequence[float] = ()
    ) -> Node:
        """Adds `ops.retnet_forward`, without projections. `q` and `k` are (batch, length, heads
        * key channels), and `v` and the result (batch, length, heads * value channels).
        `decays` is as there.
        """
        call = Call(self.device)
        result = ffi.new("px_node *")
        check(
            lib.px_model_retention(
                self.c,
                node_number(q),
                node_number(k),
                node_number(v),
                heads,
                *call.reals(decays),
                result,
            )
        )
        return Node(result[0], self)

    def retnet_block(
        self, input: Node, heads: int, *, name: str | None = None, decays: Sequence[float] = ()
    ) -> Node:
        """Adds a block of RetNet, which keeps its input's shape (batch, length, channels):
        gated retention with rotary positions, and then an MLP, each after an RMS norm and
        with a residual sum. A head has an even number of the channels, up to 256. `decays`
        is as in `ops.retnet_forward`. The parameters are "name.PART.weight" for
        retention_norm, q_proj, k_proj, v_proj, head_norm, g_proj, out_proj, mlp_norm,
        up_proj and down_proj.
        """
        call = Call(self.device)
        result = ffi.new("px_node *")
        check(
            lib.px_model_retnet_block(
                self.c, text(name), node_number(input), heads, *call.reals(decays), result
            )
        )
        return Node(result[0], self)

    def causal_conv1d(
        self, input: Node, kernel: int, *, name: str | None = None, flags: int = 0
    ) -> Node:
        """Adds `ops.causal_conv1d` to (batch, length, channels), with "name.weight" of
        (channels, 1, kernel) and "name.bias". `name` and `flags` are as for `Model.dense`.
        Not for a model of f64.
        """
        result = ffi.new("px_node *")
        check(
            lib.px_model_causal_conv1d(
                self.c, text(name), node_number(input), kernel, flags, result
            )
        )
        return Node(result[0], self)

    def mamba_block(
        self, input: Node, *, name: str | None = None, **options: Unpack[MambaOptions]
    ) -> Node:
        """Adds a block of Mamba, which keeps the shape (batch, length, channels): an RMS norm,
        a projection, the causal convolution with SiLU, the selective scan, a SiLU gate and a
        projection back, all added to the input. Its parameters are "name.norm.weight" and
        "name.mixer.*", as in transformers; a name of None becomes a number. Not for a model
        of f64.
        """
        call = Call(self.device)
        result = ffi.new("px_node *")
        check(
            lib.px_model_mamba_block(
                self.c,
                text(name),
                node_number(input),
                call.options("px_mamba_options", options),
                result,
            )
        )
        return Node(result[0], self)

    def rwkv_block(
        self, input: Node, *, name: str | None = None, **options: Unpack[RwkvOptions]
    ) -> Node:
        """Adds a block of RWKV-4, which keeps the shape (batch, length, channels): time mixing
        and then channel mixing, each after a layer norm and added to its input. Its
        parameters are "name.ln1.*", "name.attention.*", "name.ln2.*" and
        "name.feed_forward.*", as in transformers; a name of None becomes a number. Not for a
        model of f64.
        """
        call = Call(self.device)
        result = ffi.new("px_node *")
        check(
            lib.px_model_rwkv_block(
                self.c,
                text(name),
                node_number(input),
                call.options("px_rwkv_options", options),
                result,
            )
        )
        return Node(result[0], self)

    def logic(self, a: Node, b: Node | None, op: LogicOp, norm: TNorm) -> Node:
        """Adds `ops.logic` on two nodes of one shape; `b` is None for "not". An explanation
        takes `ops.logic_lrp` with its stabilizer. The model's dtype is not f64.
        """
        result = ffi.new("px_node *")
        check(
            lib.px_model_logic(
                self.c,
                node_number(a),
                node_number(b),
                constant("px_logic_op", op),
                constant("px_t_norm", norm),
                result,
            )
        )
        return Node(result[0], self)

    def power_mean(self, input: Node, axis: int, p: float) -> Node:
        """Adds `ops.power_mean` over an axis, which is kept as 1. Axis 0 is the batch, and is
        refused. An explanation takes `ops.power_mean_lrp`. The model's dtype is not f64.
        """
        result = ffi.new("px_node *")
        check(lib.px_model_power_mean(self.c, node_number(input), axis, p, result))
        return Node(result[0], self)

    def find_node(self, name: str) -> Node:
        """Finds a node by its name, so that further layers can read it, or an explanation can
        be asked for it. A layer's name gives the node that its builder returned, and a
        parameter's name the parameter. A model from a folder has the names of its modules,
        such as "model.norm", "layer4" or "global_pool". An unknown name raises
        `NotFoundError`.
        """
        result = ffi.new("px_node *")
        check(lib.px_model_find_node(self.c, text(name), result))
        return Node(result[0], self)

    def name_node(self, node: Node, name: str) -> None:
        """Gives a node a name of 1 to 255 bytes that no other has been given. Messages,
        `Model.describe` and `Model.find_node` then use it, and checkpoints keep it.
        """
        check(lib.px_model_name_node(self.c, node_number(node), text(name)))

    def evaluate(self, loss: Loss, inputs: Operands, targets: Operands) -> Evaluation:
        """Scores the model on any number of rows, without changing it. It takes a limited
        number at a time, unless the loss normalizes advantages over all of them.
        """
        call = Call(self.device)
        result = new_result("px_evaluation")
        check(
            lib.px_model_evaluate(
                self.c,
                constant("px_loss", loss),
                *call.tensors(inputs),
                *call.tensors(targets),
                result,
            )
        )
        return read(Evaluation, result)

    def loss_and_gradient(
        self,
        loss: Loss,
        inputs: Operands,
        targets: Operands,
        *,
        flags: int = 0,
        mode: WriteMode = "overwrite",
    ) -> float:
        """Computes a batch's loss, and its gradient into the model's (see `Model.parameters`).
        `flags` is 0 or `constants.PASS_INFERENCE`. Returns the loss.
        """
        call = Call(self.device)
        result = ffi.new("double *")
        check(
            lib.px_model_loss_and_gradient(
                self.c,
                constant("px_loss", loss),
                *call.tensors(inputs),
                *call.tensors(targets),
                flags,
                constant("px_write_mode", mode),
                result,
            )
        )
        return float(result[0])

    def backward(
        self,
        output_gradients: Operands,
        input_gradients: Operands = (),
        *,
        mode: WriteMode = "overwrite",
    ) -> None:
        """Takes the gradient of any loss with respect to each output of the last
        `Model.forward`, and computes the model's gradient, to which `mode` applies. If
        `input_gradients` are given, it overwrites them with the gradient of each input.
        Raises `StateError` if no forward pass awaits it, or the model has been updated or
        frozen since. In the precision f16, a pass that overflows is repeated with a smaller
        loss scale, as it is in `Model.loss_and_gradient`.
        """
        call = Call(self.device)
        check(
            lib.px_model_backward(
                self.c,
                *call.tensors(output_gradients),
                constant("px_write_mode", mode),
                *call.tensors(input_gradients),
            )
        )

    def set_recomputation(self, recomputes: bool) -> None:
        """Sets whether the model's steps compute most activations a second time in the backward
        pass, instead of keeping them. That saves memory and costs one more forward pass; the
        results keep their bits. Default: False. It does not apply to `Model.forward`. Clones
        keep the setting, and checkpoints do not.
        """
        check(lib.px_model_set_recomputation(self.c, recomputes))

    def update(self, optimizer: Optimizer) -> None:
        """`Optimizer.step` on the model's gradient and those of its parameters that are not
        frozen.
        """
        check(lib.px_model_update(self.c, optimizer.c))

    def train_step(
        self, optimizer: Optimizer, loss: Loss, inputs: Operands, targets: Operands
    ) -> float:
        """Computes a batch's gradient and updates the model; for L-BFGS, one iteration on that
        batch. Returns the loss before the update. A loss or gradient that is not finite
        raises `DataError`, and changes neither the weights nor the running statistics. If
        all parameters are frozen, it raises `StateError`.
        """
        call = Call(self.device)
        result = ffi.new("double *")
        check(
            lib.px_model_train_step(
                self.c,
                optimizer.c,
                constant("px_loss", loss),
                *call.tensors(inputs),
                *call.tensors(targets),
                result,
            )
        )
        return float(result[0])

    def set_loss_options(self, **options: Unpack[LossOptions]) -> None:
        """Sets the options of the loss on the model's first output, for training and for
        evaluation. A call without options restores the defaults. The arrays are copied.
        Clones and checkpoints keep the options.
        """
        call = Call(self.device)
        check(lib.px_model_set_loss_options(self.c, call.options("px_loss_options", options)))

    def set_output_loss(
        self, index: int, loss: Loss, weight: float, **options: Unpack[LossOptions]
    ) -> None:
        """Gives the output at `index` a loss with its own options, for "per_output", which adds
        these losses up with their weights. A `weight` of 0 removes the output's loss, which
        then takes no targets. The losses of reinforcement learning raise `UnsupportedError`.
        Clones and checkpoints keep the losses.
        """
        call = Call(self.device)
        check(
            lib.px_model_set_output_loss(
                self.c,
                index,
                constant("px_loss", loss),
                weight,
                call.options("px_loss_options", options),
            )
        )

    def set_metadata(self, key: str, value: str | None) -> None:
        """Keeps a UTF-8 text of the caller's under a key, or forgets it if `value` is None.
        Clones and checkpoints keep it too. There may be 4096, of 16 MiB in all. It may be
        set at any time, also from a fit's callback.
        """
        check(lib.px_model_set_metadata(self.c, text(key), text(value)))

    def save_pretrained(self, path: FilePath) -> None:
        """Writes a model that came from `Model.load_pretrained`, also by way of clones and
        checkpoints, to a folder that transformers or timm loads: model.safetensors,
        config.json, and the options for generation, pictures or sentence-transformers that
        the model has. The folder is made if need be. The files replace all files of the
        model that it held, in one step; its other files stay. Quantized weights are written
        as f32.
        """
        check(lib.px_model_save_pretrained(self.c, file_path(path)))

    def save_onnx(self, path: FilePath) -> None:
        """Writes the model as an ONNX file of opset 20, in which it predicts as it does here.
        Variable axes stay variable. Weights of a half type, and quantized ones, are written
        as f32. A layer that ONNX cannot express, such as a custom op, raises
        `UnsupportedError`, and the message names it. Whatever happens, the path then holds
        its old content or all of the new.
        """
        check(lib.px_model_save_onnx(self.c, file_path(path)))

    def class_count(self) -> int:
        """Gives the number of classes of the model's first output: the size of its last axis,
        or for images their channels.
        """
        result = ffi.new("size_t *")
        check(lib.px_model_class_count(self.c, result))
        return int(result[0])

    def set_labels(self, labels: Sequence[str]) -> None:
        """Names the classes of the model's first output, with one UTF-8 label for each. Clones,
        checkpoints and saved folders keep them. An empty array removes the labels that were
        set before.
        """
        call = Call(self.device)
        check(lib.px_model_set_labels(self.c, *call.texts(labels)))

    def add_lora(self, targets: Sequence[str], **options: Unpack[LoraOptions]) -> None:
        """Gives a low-rank adapter (LoRA) to each dense layer whose name ends in one of
        `targets`, such as "q_proj" or "attention.self.query". The target "all-linear"
        selects every dense layer but the last. A target that selects none raises
        `NotFoundError`. The weights may be quantized.

        Each layer gains the parameters "lora_A.weight" and "lora_B.weight" under its name. B
        starts at 0, so the model computes what it did before. All other parameters are
        frozen, except for a new head from `classes` of `PretrainedOptions`, which is trained
        whole and gets no adapter. The model's gradient is cleared, and it needs a new
        optimizer. After an error the model is as it was.
        """
        call = Call(self.device)
        check(
            lib.px_model_add_lora(
                self.c, *call.texts(targets), call.options("px_lora_options", options)
            )
        )

    def save_adapter(self, path: FilePath) -> None:
        """Writes the model's adapter to a folder that peft loads: adapter_config.json and
        adapter_model.safetensors. A new head, and any other parameter that is not frozen, is
        stored whole beside it. The folder is made if need be, and both files are replaced in
        one step.
        """
        check(lib.px_model_save_adapter(self.c, file_path(path)))

    def load_adapter(self, path: FilePath) -> None:
        """Loads a LoRA adapter from a folder of peft, along with the layers that it stores
        whole, such as a head. Those and the adapter can then be trained further, and the
        rest is frozen. If the model already has an adapter with the same layers and ranks,
        the new one replaces it; any other raises `StateError`. Variants such as DoRA raise
        `UnsupportedError`. After an error the model is as it was.
        """
        check(lib.px_model_load_adapter(self.c, file_path(path)))

    def merge_adapter(self) -> None:
        """Adds the adapter to the weights and removes it, so that the model runs at its former
        speed and can be saved as a folder. An adapted weight that was quantized becomes
        floats, because rounding would lose most of the change; `Model.quantize` quantizes it
        again. Frozen parameters stay frozen. The gradient is cleared, and views from
        `Model.parameters` no longer belong to the model.
        """
        check(lib.px_model_merge_adapter(self.c))

    def prepare_picture(self, picture: Operand | None, *, out: Operand | None = None) -> Tensor:
        """Resizes, crops and normalizes a picture as the model's folder says: its
        preprocessor_config.json, or for a model from timm its config.json. `picture` is as
        `ops.picture_load` gives it, and `out` is floats of `Model.input_shape`, with or
        without the batch of one. Both are on the model's device. It synchronizes.

        Returns `out`, which is allocated if it is not given.
        """
        call = Call(self.device)
        if out is None:
            out = call.zeros(_results.model_input(self.c))
        out = call.required("out", out)
        check(lib.px_model_prepare_picture(self.c, call.tensor(picture), call.tensor(out)))
        return out


class OptimizerMethods(Child):
    def step(self, gradient: Operand | None, parameters: Operand | None = None) -> None:
        """Updates float `parameters`, of any shape, from their gradient in one pass; with
        accumulation, only every so many calls. A gradient that is not finite raises
        `DataError` and changes nothing. Parameters of a half type get a master copy in f32,
        in which small updates add up. L-BFGS raises `UnsupportedError`. For a model,
        `Model.update` also heeds what is frozen.
        """
        call = Call(self.device)
        check(lib.px_optimizer_step(self.c, call.tensor(gradient), call.tensor(parameters)))

    def end_epoch(self) -> None:
        """Counts an epoch for `decay_epochs`, in a loop of the caller's own. A fit does this
        itself, and a minimization for each iteration.
        """
        check(lib.px_optimizer_end_epoch(self.c))

    def set_learning_rate(self, learning_rate: float) -> None:
        """Replaces `learning_rate`, to which the schedules still apply. A fit's callback may
        call it.
        """
        check(lib.px_optimizer_set_learning_rate(self.c, learning_rate))

    def set_group(self, pattern: str, rate_factor: float, weight_decay: float) -> None:
        """Gives the model's parameters that `pattern` names their own learning rate and weight
        decay. Their rate is the optimizer's, with its schedules, times `rate_factor`. The
        pattern must match whole parts of a name between its dots, and `*` stands for any
        text: "bias", "classifier", "encoder.layer.0" and "*norm*" are patterns. Where
        several match, the one that was set last counts. There may be 1024 groups.

        A pattern that matches no parameter makes the next step or fit fail with
        `NotFoundError`, before anything changes. Groups need the names of a model, so
        `Optimizer.step` and `Optimizer.minimize` refuse them, and so does L-BFGS.
        Checkpoints keep them.
        """
        check(lib.px_optimizer_set_group(self.c, text(pattern), rate_factor, weight_decay))

    def clear_groups(self) -> None:
        """Removes all groups, so that every parameter has the optimizer's own rate and weight
        decay again.
        """
        check(lib.px_optimizer_clear_groups(self.c))

    def reset(self) -> None:
        """Forgets all state and counts, so that the optimizer can serve other parameters or
        objectives. Its options and groups stay.
        """
        check(lib.px_optimizer_reset(self.c))

    def summarize(self) -> OptimizerSummary:
        """Reports how far the optimizer has come, counting all calls, and those before a
        checkpoint too.
        """
        result = new_result("px_optimizer_summary")
        check(lib.px_optimizer_summarize(self.c, result))
        return read(OptimizerSummary, result)

    def save(self, path: FilePath) -> None:
        """Writes an optimizer alone to a safetensors file: its options, groups, counts and
        moments. The path then holds its old content or all of the new.
        """
        check(lib.px_optimizer_save(self.c, file_path(path)))


class StateMethods(Child):
    def reset(self) -> None:
        """Forgets all pieces, and keeps the memory for new sequences."""
        check(lib.px_state_reset(self.c))

    def rewind(self, length: int) -> None:
        """Cuts each longer sequence to its first `length` positions. Recurrent layers then
        compute the tokens since the start of an earlier reply again, with the next call.
        They cannot go back within what `Model.feed` gave them, except to 0: that raises
        `UnsupportedError`, and `State.clone` serves instead.
        """
        check(lib.px_state_rewind(self.c, length))

    def length(self) -> int:
        """Gives the number of positions of the state's longest sequence, generated tokens
        included.
        """
        result = ffi.new("int64_t *")
        check(lib.px_state_length(self.c, result))
        return int(result[0])


class TokenizerMethods(Handle):
    def save(self, path: FilePath) -> None:
        """Writes tokenizer.json into a folder, which is made if need be. If it came from a
        folder or from GGUF, the files that transformers reads with it are written too. They
        replace all files of the tokenizer that the folder held, in one step.
        """
        check(lib.px_tokenizer_save(self.c, file_path(path)))
