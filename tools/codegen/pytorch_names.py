"""What PyTorch calls each op. tests/parity looks the names up."""

_TORCH = """neg abs square sqrt exp relu sigmoid tanh erf add sub mul div eq ne lt le gt ge sum prod
    mean argmin argmax transpose softmax logsumexp sin cos pow where"""
_FUNCTIONAL = """silu softplus gelu linear layer_norm rms_norm conv2d batch_norm group_norm
    cross_entropy dropout leaky_relu elu"""
_NAMES = {
    **{name: f"torch.{name}" for name in _TORCH.split()},
    **{name: f"F.{name}" for name in _FUNCTIONAL.split()},
    "mse_loss": 'F.mse_loss(reduction="sum") / (2 * batch)',
    "identity": "torch.clone",
    "ln": "torch.log",
    "hard_sigmoid": "F.hardsigmoid",
    "hard_swish": "F.hardswish",
    "gelu_tanh": 'F.gelu(approximate="tanh")',
    "binary.min": "torch.minimum",
    "binary.max": "torch.maximum",
    "binary_scalar.min": "torch.clamp_max",
    "binary_scalar.max": "torch.clamp_min",
    "reduce.min": "torch.amin",
    "reduce.max": "torch.amax",
    "copy": "torch.Tensor.copy_",
    "fill": "torch.Tensor.fill_",
    "gather_rows": "torch.index_select",
    "scatter_add_rows": "torch.Tensor.index_add_",
    "encoder": "F.embedding",
    "top_k": "torch.topk",
    "blas_gemm": "torch.baddbmm",
    "blas_dot": "torch.dot",
    "blas_nrm2": "torch.linalg.vector_norm",
    "blas_axpy": "torch.Tensor.add_",
    "blas_scal": "torch.Tensor.mul_",
    "attention": "F.scaled_dot_product_attention",
    "im2col": "F.unfold",
    "col2im_add": "F.fold",
    "pool2d": "F.max_pool2d, F.avg_pool2d",
    "causal_conv1d": "F.conv1d",
    "rnn_cell": "torch.nn.RNNCell",
    "lstm_cell": "torch.nn.LSTMCell",
    "gru_cell": "torch.nn.GRUCell",
    "recurrent_forward": "torch.nn.RNN, torch.nn.LSTM, torch.nn.GRU",
    "bce_with_logits": "F.binary_cross_entropy_with_logits",
    "random_uniform": "torch.rand",
    "random_normal": "torch.normal",
    "sample_categorical": "torch.multinomial",
    "polyak_blend": "torch.Tensor.lerp_",
    "optimizer_step": "torch.optim.Optimizer.step",
}


def pytorch_name(op: str) -> str | None:
    function, _, constant = op.partition(".")
    if function.endswith("_backward"):
        return None
    return _NAMES.get(op) or _NAMES.get(constant or function)
