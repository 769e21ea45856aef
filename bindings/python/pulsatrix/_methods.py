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
        """Computes the matrix product `c = alpha * a b + beta * c`. `a` has shape (..., m, k),
        `b` has shape (..., k, n), and `c` has shape (..., m, n). The leading axes are batch
        axes, and broadcast. To transpose a matrix, pass a transposed view. If `beta` is 0,
        `c` is not read. If `alpha` is 0, `a` and `b` are not read.

        The tensors hold floats or integers. For integers, the dtype of `c` must represent
        `alpha` and `beta` exactly. `c` may be f32 if `a` and `b` are half precision, and i32
        if they are 8-bit integers.
        """
        call = Call(self.device)
        check(lib.px_blas_gemm(self.c, alpha, call.tensor(a), call.tensor(b), beta, call.tensor(c)))

    def dot(
        self, x: Operand | None, y: Operand | None = None, *, out: Operand | None = None
    ) -> Tensor:
        """Computes the dot product of `x` and `y`, which are float or integer tensors of the
        same shape. `out` is a single element of their dtype, or of a wider dtype of the same
        category. Floats are multiplied and summed in the precision in which the inputs'
        dtype is computed, whatever the dtype of `out`. The same holds for `Blas.nrm2`.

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
        """Computes the Euclidean norm of all elements of the float tensor `x`. The result is
        correct even if the squares overflow or underflow. `out` is a single element of the
        dtype of `x`, or of f32 or f64 if that is wider.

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
        """Computes `y += alpha * x`, for the dtypes that `Blas.gemm` accepts. Supports in-place
        operation.
        """
        call = Call(self.device)
        check(lib.px_blas_axpy(self.c, alpha, call.tensor(x), call.tensor(y)))

    def scal(self, alpha: float, x: Operand) -> None:
        """Computes `x *= alpha`. `x` holds floats, or integers whose dtype represents `alpha`
        exactly.
        """
        call = Call(self.device)
        check(lib.px_blas_scal(self.c, alpha, call.tensor(x)))


class ModelMethods(Child):
    def quantize(self, quantization: Quantization) -> None:
        """Quantizes the weights of the model's dense layers and token embeddings. A language
        model gets the mix of formats that llama.cpp would choose, with more bits where they
        matter most. A matrix is left unchanged if its row length is not a multiple of 32, or
        if it is already quantized.

        Quantized weights are frozen, and `Model.read_parameter` returns their values.
        Gradients and relevance pass through them. The call clears the model's gradient, and
        detaches earlier views from `Model.parameters` from the model. If the call fails, the
        model is unchanged.
        """
        check(lib.px_model_quantize(self.c, constant("px_quantization", quantization)))

    def set_precision(self, precision: Precision) -> None:
        """Sets the precision in which the model computes from now on. A forward pass that is
        waiting for its backward pass is discarded.
        """
        check(lib.px_model_set_precision(self.c, constant("px_precision", precision)))

    def copy_parameters(self, source: Model) -> None:
        """Copies the parameters of `source` into the model. `source` must have the same
        parameter shapes, but may be on any device, have any dtype, and be in the middle of a
        fit. The copy is atomic with respect to the predictions and training steps of both
        models.
        """
        check(lib.px_model_copy_parameters(self.c, source.c))

    def polyak_blend(self, source: Model, tau: float) -> None:
        """Moves the parameters of the model, typically a target network, toward those of
        `source` by applying `ops.polyak_blend` with `tau`. Running statistics and frozen
        parameters are included. `source` must have the same parameter shapes, and be on the
        same device. The update is atomic with respect to the predictions and training steps
        of both models.
        """
        check(lib.px_model_polyak_blend(self.c, source.c, tau))

    def set_rl_loss_options(self, **options: Unpack[RlLossOptions]) -> None:
        """Sets the options of "dqn", "policy_gradient" and "ppo". A call without options
        restores the defaults. Clones and checkpoints keep the options, and changing them
        between steps does not compile a new plan.
        """
        call = Call(self.device)
        check(lib.px_model_set_rl_loss_options(self.c, call.options("px_rl_loss_options", options)))

    def summarize(self) -> ModelSummary:
        """Returns the model's current sizes and counters."""
        result = new_result("px_model_summary")
        check(lib.px_model_summarize(self.c, result))
        return read(ModelSummary, result)

    def freeze(self, name: str | None = None, *, frozen: bool = True) -> None:
        """Freezes or unfreezes parameters. If `frozen` is True, training steps leave them
        unchanged, and if `frozen` is False, they are trained again. `name` is the name of a
        parameter or of a layer, or None for all parameters. A frozen parameter's gradient is
        0, and takes no time or memory. An optimizer keeps state only for the parameters that
        it has trained.
        """
        check(lib.px_model_freeze(self.c, text(name), frozen))

    def input(self, shape: Sequence[int]) -> Node:
        """Adds an input to the model. `shape` is the shape of one sample. Calls pass the inputs
        in the order in which they were added, each with the batch as an additional first
        axis. The data may have any dtype, and is cast.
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
        """Adds a dense layer, which applies `ops.linear` over the last axis of `input` and has
        `units` outputs. Its parameters are "name.weight" and "name.bias". If `name` is None,
        the layer is named with a number. The weights are initialized from a normal
        distribution with standard deviation `1 / sqrt(inputs)`, times `sqrt(2)` for relu,
        and the biases to 0. `flags` is 0 or `constants.LAYER_NO_BIAS`.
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
        """Adds a layer that applies `ops.layer_norm` over the last axis of `input`.
        "name.weight" is initialized to 1, and "name.bias" to 0. `name` and `flags` work as
        in `Model.dense`.
        """
        result = ffi.new("px_node *")
        check(lib.px_model_layer_norm(self.c, text(name), node_number(input), eps, flags, result))
        return Node(result[0], self)

    def layer_norm_along(
        self, input: Node, axis: int, *, name: str | None = None, eps: float = 1e-5, flags: int = 0
    ) -> Node:
        """Adds a layer like `Model.layer_norm` that normalizes along any one `axis`, such as
        axis 1 for the channels of images.
        """
        result = ffi.new("px_node *")
        check(
            lib.px_model_layer_norm_along(
                self.c, text(name), node_number(input), axis, eps, flags, result
            )
        )
        return Node(result[0], self)

    def rms_norm(self, input: Node, *, name: str | None = None, eps: float = 1e-5) -> Node:
        """Adds a layer that applies `ops.rms_norm` over the last axis of `input`. "name.weight"
        is initialized to 1.
        """
        result = ffi.new("px_node *")
        check(lib.px_model_rms_norm(self.c, text(name), node_number(input), eps, result))
        return Node(result[0], self)

    def activation(self, input: Node, op: UnaryOp) -> Node:
        """Adds a layer that applies the `ops.unary` function `op` to `input`. The result has
        the shape of `input`.
        """
        result = ffi.new("px_node *")
        check(
            lib.px_model_activation(self.c, node_number(input), constant("px_unary_op", op), result)
        )
        return Node(result[0], self)

    def leaky_relu(self, input: Node, slope: float) -> Node:
        """Adds a leaky ReLU layer, which multiplies the negative elements of `input` by
        `slope`.
        """
        result = ffi.new("px_node *")
        check(lib.px_model_leaky_relu(self.c, node_number(input), slope, result))
        return Node(result[0], self)

    def elu(self, input: Node, alpha: float) -> Node:
        """Adds an ELU layer, which replaces each negative element `x` of `input` with `alpha *
        (exp(x) - 1)`.
        """
        result = ffi.new("px_node *")
        check(lib.px_model_elu(self.c, node_number(input), alpha, result))
        return Node(result[0], self)

    def clip(self, input: Node, low: float, high: float) -> Node:
        """Adds a layer that clamps the floats of `input` to the range from `low` to `high`,
        either of which may be infinite. The gradient passes through inside the range and on
        its bounds.
        """
        result = ffi.new("px_node *")
        check(lib.px_model_clip(self.c, node_number(input), low, high, result))
        return Node(result[0], self)

    def add(self, a: Node, b: Node) -> Node:
        """Adds a layer that sums the nodes `a` and `b`, as in a residual connection or where
        branches merge. The nodes must have the same shape. Use `Model.binary` for
        broadcasting.
        """
        result = ffi.new("px_node *")
        check(lib.px_model_add(self.c, node_number(a), node_number(b), result))
        return Node(result[0], self)

    def multiply(self, a: Node, b: Node) -> Node:
        """Adds a layer that multiplies the nodes `a` and `b` elementwise, as in a gate. The
        nodes must have the same shape.
        """
        result = ffi.new("px_node *")
        check(lib.px_model_multiply(self.c, node_number(a), node_number(b), result))
        return Node(result[0], self)

    def softmax(self, input: Node) -> Node:
        """Adds a layer that applies `ops.softmax` over the last axis of `input`.
        "cross_entropy" takes logits and includes the softmax, so it does not need this
        layer.
        """
        result = ffi.new("px_node *")
        check(lib.px_model_softmax(self.c, node_number(input), result))
        return Node(result[0], self)

    def softmax_along(self, input: Node, axis: int) -> Node:
        """Adds a layer that applies `ops.softmax` along any one `axis`, such as axis 1 for the
        channels of images.
        """
        result = ffi.new("px_node *")
        check(lib.px_model_softmax_along(self.c, node_number(input), axis, result))
        return Node(result[0], self)

    def logsumexp(self, input: Node) -> Node:
        """Adds a layer that applies `ops.logsumexp` over the last axis of `input`. The result
        keeps that axis with size 1.
        """
        result = ffi.new("px_node *")
        check(lib.px_model_logsumexp(self.c, node_number(input), result))
        return Node(result[0], self)

    def dropout(self, input: Node, rate: float) -> Node:
        """Adds a layer that applies `ops.dropout` with `rate`, with a new mask in each training
        pass. In predictions, in evaluations and under L-BFGS, the layer passes its input
        through unchanged.
        """
        result = ffi.new("px_node *")
        check(lib.px_model_dropout(self.c, node_number(input), rate, result))
        return Node(result[0], self)

    def custom_parameter(
        self, shape: Sequence[int], mean: float, deviation: float, *, name: str | None = None
    ) -> Node:
        """Adds a trainable parameter of the given `shape`, initialized from a normal
        distribution with `mean` and the standard deviation `deviation`. The parameter has no
        batch axis. Its node can be an operand of any layer, such as `Model.binary`,
        `Model.matmul` or `Model.custom`, and layers that use the same node share the
        parameter. If `name` is None, the node's number is the name.
        """
        result = ffi.new("px_node *")
        check(
            lib.px_model_custom_parameter(
                self.c, text(name), len(shape), list(shape), mean, deviation, result
            )
        )
        return Node(result[0], self)

    def custom(self, op: str, inputs: Sequence[Node]) -> Node:
        """Adds a layer that runs the registered custom op `op`. `inputs` may be any nodes, and
        include the layer's parameters. The op must also be registered in every process that
        loads the model.
        """
        call = Call(self.device)
        result = ffi.new("px_node *")
        check(lib.px_model_custom(self.c, text(op), *call.nodes(inputs), result))
        return Node(result[0], self)

    def set_outputs(self, outputs: Sequence[Node]) -> None:
        """Sets the model's outputs to the nodes in `outputs`, of which there may be up to 64.
        By default, the only output is the node that was added last. A loss applies to the
        first output that holds floats, except for "per_output".
        """
        call = Call(self.device)
        check(lib.px_model_set_outputs(self.c, *call.nodes(outputs)))

    def unsqueeze(self, input: Node, axis: int) -> Node:
        """Adds a layer that inserts an axis of size 1 into `input`. `axis` is the new axis's
        position in the result.
        """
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
        """Adds a layer that selects the positions `start:end:step` along `axis`, as a Python
        slice does. A negative bound counts from the end, and a bound outside the axis is
        clamped to it. So an `end` of `sys.maxsize` includes the last position, and with a
        negative step an `end` of `-sys.maxsize` includes the first.
        """
        result = ffi.new("px_node *")
        check(lib.px_model_slice(self.c, node_number(input), axis, start, end, step, result))
        return Node(result[0], self)

    def select(self, input: Node, axis: int, index: int) -> Node:
        """Adds a layer that selects position `index` along `axis`, and removes that axis. A
        negative index counts from the end.
        """
        result = ffi.new("px_node *")
        check(lib.px_model_select(self.c, node_number(input), axis, index, result))
        return Node(result[0], self)

    def cast(self, input: Node, dtype: Dtype) -> Node:
        """Adds a layer that casts `input` to `dtype`, by the rules of `ops.copy`. A node that
        has the model's dtype is computed in the model's precision. No gradient passes
        through a cast between floats and integers.
        """
        result = ffi.new("px_node *")
        check(lib.px_model_cast(self.c, node_number(input), constant("px_dtype", dtype), result))
        return Node(result[0], self)

    def constant(self, value: Operand) -> Node:
        """Adds a constant node that holds a copy of `value`, which may be on any device. No
        batch axis is added. Floats are cast to the model's dtype, and other dtypes are kept.
        The constant is never trained, and is stored in checkpoints.
        """
        call = Call(self.device)
        result = ffi.new("px_node *")
        check(lib.px_model_constant(self.c, call.tensor(value), result))
        return Node(result[0], self)

    def scalar(self, value: float) -> Node:
        """Adds a constant node of rank 0. A float gets the model's dtype, and an integer
        becomes i64 or u64.
        """
        result = ffi.new("px_node *")
        check(lib.px_model_scalar(self.c, scalar(value), result))
        return Node(result[0], self)

    def tokens(self, max_length: int) -> Node:
        """Adds an integer input, for token ids or a key mask. Calls pass it with shape (batch,
        length), where the length is from 1 to `max_length`. Its gradient is 0.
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
        """Adds an embedding layer, which applies `ops.encoder` to `tokens` and has a result of
        shape (batch, length, channels). The token table is "name.weight", with shape
        (vocabulary, channels). Unless `position_name` is None, the layer also has a position
        table under that name, with shape (max_length, channels). Both are initialized from a
        normal distribution with standard deviation 0.02.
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
        """Adds a dense layer with tied weights, which applies `ops.linear` without a bias.
        `weight` is the name of an existing parameter, such as an embedding table. The
        gradients from both uses of the parameter are summed.
        """
        result = ffi.new("px_node *")
        check(lib.px_model_tied_dense(self.c, node_number(input), text(weight), result))
        return Node(result[0], self)

    def swiglu(self, gate: Node, up: Node) -> Node:
        """Adds a layer that applies `ops.swiglu` to the nodes `gate` and `up`, which have the
        same shape.
        """
        result = ffi.new("px_node *")
        check(lib.px_model_swiglu(self.c, node_number(gate), node_number(up), result))
        return Node(result[0], self)

    def rope(self, input: Node, heads: int, **options: Unpack[RopeOptions]) -> Node:
        """Adds a layer that applies `ops.rope` to `input`, which has shape (batch, length,
        heads * channels).
        """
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
        """Adds a layer that applies `ops.attention`, without any projections. `q` and the
        result have shape (batch, queries, heads * channels). `k` and `v` have shape (batch,
        keys, key_heads * channels). If both are None, `q` holds the queries, keys and
        values, concatenated along its last axis. `key_mask` is None, or an integer or bool
        node of shape (batch, keys). Dropout is applied only in training.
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
        """Adds an image input of shape (batch, channels, height, width). Unlike `Model.input`,
        it accepts any height and width that the later layers can handle. `height` and
        `width` are the typical sizes, for which those layers are built.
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
        """Adds a layer that applies `ops.conv2d` with `outputs` output channels, followed by
        `activation`. The option `kernel` is required. `name`, `flags` and the initialization
        work as in `Model.dense`, where the number of inputs is the number of elements that
        one output reads.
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
        """Adds a 1D convolution along the last axis of `input`, which has shape (batch,
        channels, length), followed by `activation`. It works like `Model.conv2d`, but uses
        only the first entry of each of the window's fields. The weight has shape (outputs,
        channels / groups, kernel).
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
        """Adds a transposed convolution, which upsamples images by its stride, followed by
        `activation`. The weight has shape (channels, outputs / groups, kernel height, kernel
        width). Along each axis, the result has `(size - 1) * stride - 2 * padding + dilation
        * (kernel - 1) + output_padding + 1` pixels. `output_padding` must be less than the
        stride. The other arguments work as in `Model.conv2d`.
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
        """Adds a layer that resizes the float node `input`, as PyTorch's `interpolate` does
        without antialiasing. `input` has shape (batch, channels, height, width) or (batch,
        channels, length).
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
        """Adds a layer that applies `ops.pool2d` to `input`, which has shape (batch, channels,
        height, width). The options and `flags` have the same meaning as in that function.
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
        """Adds a layer that applies `ops.batch_norm`, with the parameters "name.weight" and
        "name.bias". The running statistics "name.running_mean" and "name.running_var" also
        count as parameters, and are always frozen.

        A training pass normalizes with the batch's statistics, and updates the running
        statistics once its step has succeeded. L-BFGS sets the running statistics to those
        of its batch. Predictions, passes with `constants.PASS_INFERENCE`, and a layer whose
        weight is frozen normalize with the running statistics. A pass does not update them
        if none of its results depends on the layer.
        """
        result = ffi.new("px_node *")
        check(
            lib.px_model_batch_norm(self.c, text(name), node_number(input), eps, momentum, result)
        )
        return Node(result[0], self)

    def group_norm(
        self, input: Node, groups: int, *, name: str | None = None, eps: float = 1e-5
    ) -> Node:
        """Adds a layer that applies `ops.group_norm` with `groups` groups. "name.weight" is
        initialized to 1, and "name.bias" to 0.
        """
        result = ffi.new("px_node *")
        check(lib.px_model_group_norm(self.c, text(name), node_number(input), groups, eps, result))
        return Node(result[0], self)

    def flatten(self, input: Node) -> Node:
        """Adds a layer that flattens each sample of `input` into one row, in row-major order."""
        result = ffi.new("px_node *")
        check(lib.px_model_flatten(self.c, node_number(input), result))
        return Node(result[0], self)

    def sequences(self, channels: int) -> Node:
        """Adds an input of float sequences. Calls pass it with shape (batch, length, channels),
        and may use any length.
        """
        result = ffi.new("px_node *")
        check(lib.px_model_sequences(self.c, channels, result))
        return Node(result[0], self)

    def lengths(self) -> Node:
        """Adds an input that holds the length of each sample. Calls pass it as an integer
        tensor of shape (batch). A call raises `DataError` if a length is negative or exceeds
        the length of the sequences. The input's gradient and relevance are 0.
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
        """Adds an RNN, LSTM or GRU as PyTorch defines it, with an initial state of zeros. See
        `ops.recurrent_forward` for the computation. `input` has shape (batch, length,
        channels), and the result has shape (batch, length, directions * hidden).

        The parameters of the first layer are "name.weight_ih_l0", "name.weight_hh_l0",
        "name.bias_ih_l0" and "name.bias_hh_l0". Other layers have their own number in place
        of the 0, and the second direction appends "_reverse". All are initialized from a
        normal distribution with standard deviation `1 / sqrt(3 hidden)`. `Model.feed`
        supports the layer unless it is bidirectional or has lengths.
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
        """Adds a layer that selects the last step of each sample. `input` has shape (batch,
        length, channels), and the result has shape (batch, channels). A sample of length 0
        gives zeros. `lengths` is None or a node from `Model.lengths`. If `bidirectional` is
        True, the second half of the channels comes from the first step, where the reverse
        direction ends.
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
        """Adds a layer that applies `ops.retnet_forward`, without any projections. `q` and `k`
        have shape (batch, length, heads * key channels). `v` and the result have shape
        (batch, length, heads * value channels). `decays` works as in `ops.retnet_forward`.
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
        """Adds a RetNet block, whose input and result have shape (batch, length, channels). The
        block applies gated retention with rotary positions and then an MLP, each with an RMS
        norm before it and a residual connection around it. The number of channels per head
        must be even and at most 256. `decays` works as in `ops.retnet_forward`. The
        parameters are named "name.PART.weight", where PART is retention_norm, q_proj,
        k_proj, v_proj, head_norm, g_proj, out_proj, mlp_norm, up_proj or down_proj.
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
        """Adds a layer that applies `ops.causal_conv1d` to `input`, which has shape (batch,
        length, channels). Its parameters are "name.weight", of shape (channels, 1, kernel),
        and "name.bias". `name` and `flags` work as in `Model.dense`. The model's dtype must
        not be f64.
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
        """Adds a Mamba block, whose input and result have shape (batch, length, channels). The
        block applies an RMS norm, a projection, the causal convolution with SiLU, the
        selective scan, a SiLU gate and an output projection, and adds the result to its
        input. Its parameters are "name.norm.weight" and "name.mixer.*", as in transformers.
        If `name` is None, the block is named with a number. The model's dtype must not be
        f64.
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
        """Adds an RWKV-4 block, whose input and result have shape (batch, length, channels).
        The block applies time mixing and then channel mixing, each with a layer norm before
        it and a residual connection around it. Its parameters are "name.ln1.*",
        "name.attention.*", "name.ln2.*" and "name.feed_forward.*", as in transformers. If
        `name` is None, the block is named with a number. The model's dtype must not be f64.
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
        """Adds a layer that applies `ops.logic` to the nodes `a` and `b`, which have the same
        shape. `b` is None for "not". Explanations use `ops.logic_lrp` for this layer, with
        the stabilizer from their options. The model's dtype must not be f64.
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
        """Adds a layer that applies `ops.power_mean` along `axis`, which the result keeps with
        size 1. `axis` must not be 0, the batch axis. Explanations use `ops.power_mean_lrp`
        for this layer. The model's dtype must not be f64.
        """
        result = ffi.new("px_node *")
        check(lib.px_model_power_mean(self.c, node_number(input), axis, p, result))
        return Node(result[0], self)

    def find_node(self, name: str) -> Node:
        """Finds a node by its `name`, so that you can use it as the input of further layers or
        in an explanation. A layer's name gives the node that was returned when the layer was
        added, and a parameter's name gives the parameter's node. A model that was loaded
        from a folder also has the names of its modules, such as "model.norm", "layer4" or
        "global_pool". Raises `NotFoundError` if no node has that name.
        """
        result = ffi.new("px_node *")
        check(lib.px_model_find_node(self.c, text(name), result))
        return Node(result[0], self)

    def name_node(self, node: Node, name: str) -> None:
        """Gives `node` a `name` of 1 to 255 bytes, which must not have been given to another
        node. Error messages, `Model.describe` and `Model.find_node` then use the name, and
        checkpoints keep it.
        """
        check(lib.px_model_name_node(self.c, node_number(node), text(name)))

    def evaluate(self, loss: Loss, inputs: Operands, targets: Operands) -> Evaluation:
        """Computes the model's loss and accuracy on `inputs` and `targets`, without changing
        the model. The data may have any number of rows. They are processed in batches of
        limited size, unless the loss normalizes advantages over all rows.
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
        """Computes the loss on a batch, and its gradient with respect to the model's
        parameters. The gradient is stored in the model according to `mode`, and
        `Model.parameters` gives access to it. `flags` is 0 or `constants.PASS_INFERENCE`.
        Returns the loss.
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
        """Runs the backward pass for the last call of `Model.forward`. `output_gradients` holds
        the gradient of any loss with respect to each output. The gradient of the parameters
        is stored in the model according to `mode`. Unless `input_gradients` is empty, the
        call also overwrites its tensors with the gradient of each input. With f16 precision,
        a pass that overflows is repeated with a smaller loss scale, as in
        `Model.loss_and_gradient`.

        Raises `StateError` if no forward pass is pending, or if the model has been updated
        or frozen since that pass.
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

    def set_recompute(self, recompute: bool) -> None:
        """Sets whether training steps recompute most activations in the backward pass instead
        of keeping them, which is also known as gradient checkpointing. This saves memory at
        the cost of one more forward pass, and the results are bit-identical. It is off by
        default, and does not apply to `Model.forward`. Clones keep the setting, but
        checkpoints do not.
        """
        check(lib.px_model_set_recompute(self.c, recompute))

    def update(self, optimizer: Optimizer) -> None:
        """Updates the model's parameters from its stored gradient, as `Optimizer.step` does
        with `optimizer`. Frozen parameters are left unchanged.
        """
        check(lib.px_model_update(self.c, optimizer.c))

    def train_step(
        self, optimizer: Optimizer, loss: Loss, inputs: Operands, targets: Operands
    ) -> float:
        """Runs one training step: it computes the gradient on a batch, and updates the model
        with `optimizer`. With L-BFGS, the step is one iteration on that batch. Returns the
        loss before the update.

        Raises `DataError` if the loss or the gradient is not finite, and then changes
        neither the weights nor the running statistics. Raises `StateError` if all parameters
        are frozen.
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
        """Sets the options of the loss on the model's first output that holds floats, for
        training and for evaluation. A call without options restores the defaults. The arrays
        in the options are copied. Clones and checkpoints keep the options.
        """
        call = Call(self.device)
        check(lib.px_model_set_loss_options(self.c, call.options("px_loss_options", options)))

    def set_output_loss(
        self, index: int, loss: Loss, weight: float, **options: Unpack[LossOptions]
    ) -> None:
        """Sets the `loss`, its `weight` and its options for the output at `index`. "per_output"
        is the weighted sum of these losses. A `weight` of 0 removes the output's loss, so
        that the output takes no targets. Clones and checkpoints keep the losses. Raises
        `UnsupportedError` for the reinforcement learning losses.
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
        """Stores the UTF-8 text `value` in the model under `key`. A `value` of None removes the
        entry. Clones and checkpoints keep the metadata. A model can hold up to 4096 entries,
        with 16 MiB in total. You may set metadata at any time, including from a fit's
        callback.
        """
        check(lib.px_model_set_metadata(self.c, text(key), text(value)))

    def save_pretrained(self, path: FilePath) -> None:
        """Writes the model to the folder `path`, in a form that transformers or timm can load.
        The model must come from `Model.load_pretrained`, either directly or through clones
        and checkpoints. The folder receives model.safetensors, config.json, and any settings
        that the model has for generation, image preprocessing or sentence-transformers.
        Quantized weights are written as f32. The folder is created if necessary. All model
        files that it held are replaced in one step, and its other files are kept. Raises
        `StateError` if the folder contains an adapter.
        """
        check(lib.px_model_save_pretrained(self.c, file_path(path)))

    def save_onnx(self, path: FilePath) -> None:
        """Writes the model to an ONNX file of opset 20, which computes the same predictions.
        Variable axes stay variable. Half-precision and quantized weights are written as f32.
        The file is replaced atomically: whatever happens, `path` holds either its old
        content or all of the new. Raises `UnsupportedError` if ONNX cannot express a layer,
        such as a custom op, and the message names that layer.
        """
        check(lib.px_model_save_onnx(self.c, file_path(path)))

    def class_count(self) -> int:
        """Returns the number of classes of the model's first output that holds floats. That is
        the size of its last axis, or the number of channels if the output consists of
        images.
        """
        result = ffi.new("size_t *")
        check(lib.px_model_class_count(self.c, result))
        return int(result[0])

    def set_labels(self, labels: Sequence[str]) -> None:
        """Sets the names of the classes of the model's first output that holds floats. `labels`
        has one UTF-8 string for each class, or is empty to remove the labels that were set
        before. Clones, checkpoints and saved folders keep the labels.
        """
        call = Call(self.device)
        check(lib.px_model_set_labels(self.c, *call.texts(labels)))

    def add_lora(self, targets: Sequence[str], **options: Unpack[LoraOptions]) -> None:
        """Adds a low-rank adapter (LoRA) to each dense layer whose name ends in one of
        `targets`, such as "q_proj" or "attention.self.query". The target "all-linear"
        selects every dense layer except the last. The layers' weights may be quantized.
        Raises `NotFoundError` if a target matches no layer.

        Each selected layer gains the parameters "lora_A.weight" and "lora_B.weight" under
        its name. B is initialized to 0, so the model's outputs do not change at first. All
        other parameters are frozen, except for a new head from `classes` of
        `PretrainedOptions`, which is trained in full and gets no adapter. The call clears
        the model's gradient, and the model needs a new optimizer afterwards. If the call
        fails, the model is unchanged.
        """
        call = Call(self.device)
        check(
            lib.px_model_add_lora(
                self.c, *call.texts(targets), call.options("px_lora_options", options)
            )
        )

    def save_adapter(self, path: FilePath) -> None:
        """Writes the model's adapter to the folder `path`, as the files adapter_config.json and
        adapter_model.safetensors, which peft can load. A new head, and any other parameter
        that is not frozen, is stored in full along with the adapter. The folder is created
        if necessary, and both files are replaced in one step.
        """
        check(lib.px_model_save_adapter(self.c, file_path(path)))

    def load_adapter(self, path: FilePath) -> None:
        """Loads a LoRA adapter from the peft folder `path`, along with the layers that the
        folder stores in full, such as a head. The adapter and those layers can then be
        trained further, and all other parameters are frozen. If the model already has an
        adapter with the same layers and ranks, the new adapter replaces it, and the layers
        that only the old one stored get their base values back.

        Raises `StateError` if the model has a different adapter, and `UnsupportedError` for
        variants such as DoRA. If the call fails, the model is unchanged.
        """
        check(lib.px_model_load_adapter(self.c, file_path(path)))

    def merge_adapter(self) -> None:
        """Merges the adapter into the weights and removes it, so that the model runs at its
        original speed and can be saved as a folder. An adapted weight that was quantized is
        converted to floats, because rounding would lose most of the adapter's change.
        `Model.quantize` can quantize it again. Frozen parameters stay frozen. The call
        clears the model's gradient, and detaches earlier views from `Model.parameters` from
        the model.
        """
        check(lib.px_model_merge_adapter(self.c))

    def prepare_picture(self, picture: Operand | None, *, out: Operand | None = None) -> Tensor:
        """Resizes, crops and normalizes `picture` as the model's folder specifies in
        preprocessor_config.json, or for a timm model in config.json. `picture` is an image
        as `ops.picture_load` returns it. `out` is a float tensor with the shape from
        `Model.input_shape`, with or without the batch axis of size 1. Both are on the
        model's device. The call synchronizes the device.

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
        """Updates `parameters`, a float tensor of any shape, from `gradient` in one pass. With
        gradient accumulation, only one call in `accumulation_steps` applies an update.
        Half-precision parameters get an f32 master copy, so that small updates are not lost.
        For a model, use `Model.update`, which also respects frozen parameters.

        Raises `DataError`, and changes nothing, if the gradient is not finite. Raises
        `UnsupportedError` for L-BFGS.
        """
        call = Call(self.device)
        check(lib.px_optimizer_step(self.c, call.tensor(gradient), call.tensor(parameters)))

    def end_epoch(self) -> None:
        """Counts one epoch for the `decay_epochs` schedule. Call it in your own training loop.
        A fit counts its epochs automatically, and a minimization counts each iteration as an
        epoch.
        """
        check(lib.px_optimizer_end_epoch(self.c))

    def set_learning_rate(self, learning_rate: float) -> None:
        """Sets the base learning rate to `learning_rate`. The schedules still apply on top of
        it. A fit's callback may call this function.
        """
        check(lib.px_optimizer_set_learning_rate(self.c, learning_rate))

    def set_group(self, pattern: str, rate_factor: float, weight_decay: float) -> None:
        """Defines a parameter group: the model's parameters that match `pattern` get their own
        learning rate and `weight_decay`. Their learning rate is the optimizer's scheduled
        rate times `rate_factor`. The pattern must match whole dot-separated parts of a name,
        and `*` matches any text. Examples are "bias", "classifier", "encoder.layer.0" and
        "*norm*". If several patterns match a parameter, the one that was set last applies.
        An optimizer can have up to 1024 groups.

        If a pattern matches no parameter, the next step or fit raises `NotFoundError` before
        it changes anything. Groups rely on a model's parameter names, so `Optimizer.step`
        and `Optimizer.minimize` reject them. L-BFGS rejects them too. Checkpoints keep the
        groups.
        """
        check(lib.px_optimizer_set_group(self.c, text(pattern), rate_factor, weight_decay))

    def clear_groups(self) -> None:
        """Removes all parameter groups, so that every parameter uses the optimizer's learning
        rate and weight decay again.
        """
        check(lib.px_optimizer_clear_groups(self.c))

    def reset(self) -> None:
        """Clears the optimizer's state and counters, so that it can be used with other
        parameters or objectives. Its options and parameter groups are kept.
        """
        check(lib.px_optimizer_reset(self.c))

    def summarize(self) -> OptimizerSummary:
        """Returns the optimizer's progress. The counters cover all calls, including those made
        before the optimizer was saved and loaded.
        """
        result = new_result("px_optimizer_summary")
        check(lib.px_optimizer_summarize(self.c, result))
        return read(OptimizerSummary, result)

    def save(self, path: FilePath) -> None:
        """Writes an optimizer, without its model, to a safetensors file. The file holds the
        options, parameter groups, counters and moments, and is replaced atomically.
        """
        check(lib.px_optimizer_save(self.c, file_path(path)))


class StateMethods(Child):
    def reset(self) -> None:
        """Clears all sequences from the state, and keeps its memory for new sequences."""
        check(lib.px_state_reset(self.c))

    def rewind(self, length: int) -> None:
        """Truncates each sequence in the state to at most its first `length` positions. In the
        next call, recurrent layers then recompute the tokens since the start of an earlier
        reply. Recurrent layers cannot be rewound into input from `Model.feed`, except to
        position 0. In that case the call raises `UnsupportedError`, so use `State.clone`
        instead.
        """
        check(lib.px_state_rewind(self.c, length))

    def length(self) -> int:
        """Returns the length of the longest sequence in the state, including generated tokens."""
        result = ffi.new("int64_t *")
        check(lib.px_state_length(self.c, result))
        return int(result[0])


class TokenizerMethods(Handle):
    def save(self, path: FilePath) -> None:
        """Writes the tokenizer as tokenizer.json to the folder `path`, which is created if
        necessary. If the tokenizer was loaded from a folder or a GGUF file, the accompanying
        files that transformers reads are written too. All tokenizer files that the folder
        held are replaced in one step.
        """
        check(lib.px_tokenizer_save(self.c, file_path(path)))
