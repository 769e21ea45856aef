# Generated from include/pulsatrix.h; `make header` renews it.
"""Flags and limits."""

from typing import Final

VERSION_MAJOR: Final = 0
"""The version of this header. A library is compatible with programs that were built for the
same major version and for the same or an earlier minor version.
"""
VERSION_MINOR: Final = 2
VERSION_PATCH: Final = 0
OPEN_ADOPT_STREAM: Final = 1
"""A flag of `DeviceOptions`: a GPU device runs on the caller's `stream`, and in that stream's
context.
"""
OPEN_OWN_GEMM: Final = 2
"""A flag of `DeviceOptions`: a GPU device uses the built-in kernels instead of cuBLASLt, cuDNN
or hipBLAS, which is slower.
"""
DEVICE_MEMORY_MARGIN: Final = 268435456
"""The safety margin of `c.lib.px_device_has_free_memory`: 256 MiB."""
BUFFER_READ_ONLY: Final = 1
"""A flag of `c.lib.px_buffer_wrap`: the buffer cannot be used as an output."""
MAX_RANK: Final = 8
"""The maximum number of axes of a tensor."""
TENSOR_STRIDED: Final = 1
"""A flag of the C struct in `Tensor.c`: the field `strides` is valid. Without this flag the
elements are contiguous, in row-major order.
"""
ALL_AXES: Final = 2147483647
"""An `axis` of `ops.reduce` that reduces all axes, as if the tensor were flattened in row-major
order.
"""
ROPE_INVERSE: Final = 1
"""A flag of `ops.rope`: rotates in the opposite direction, which also computes the backward
pass.
"""
POOLING_ROUND_UP: Final = 1
"""A pooling flag: the output size is rounded up, as with PyTorch's ceil_mode."""
POOLING_SKIP_PADDING: Final = 2
"""A pooling flag: the padding does not count toward an average."""
DECODER_END: Final = 1
"""A flag of `Decoder.push`: these are the last tokens, so no text is held back. Later tokens
begin a new text.
"""
IGNORE_INDEX: Final = -100
"""The target class that a model's cross entropy ignores, as in PyTorch."""
LRP_MATRIX_PRODUCT: Final = 1
"""A flag of `ops.lrp_bilinear`: the product is a matrix product. `a` has shape (..., m, k), and
`b` has shape (..., k, n) with the same leading axes.
"""
FIELD_INF: Final = 536870911
"""The cost of a cell that cannot reach any target at a lower cost. It equals `(2**31 - 1) //
4`.
"""
MODEL_NO_FUSION: Final = 1
"""A flag of `ModelOptions`: turns off the fusion of several layers into one kernel. The model
runs more slowly, but a profile then shows the ops of each layer. Clones keep the flag, but
checkpoints do not.
"""
LAYER_NO_BIAS: Final = 1
"""A flag of layers that have a bias by default: the layer is created without the bias."""
PASS_INFERENCE: Final = 1
"""A flag of passes that compute gradients: layers behave as in a prediction, so dropout is off
and batch norm uses its running statistics.
"""
GENERATE_IGNORE_END: Final = 1
"""A flag of `GenerateOptions`: generation does not stop at end-of-text tokens."""
GENERATE_APPEND: Final = 2
"""A flag of `GenerateOptions`: the prompt is appended to the tokens in the state, and may be
empty.
"""
CLASS_TOP: Final = -1
"""A `target` of `ExplainOptions` that selects the class with the largest output. As a
`contrast`, it selects the class with the largest output other than the target.
"""
CLASS_NONE: Final = -2
"""A `contrast` of `ExplainOptions` that means no contrast class."""
HEATMAP_SHOW_IMAGES: Final = 1
"""A flag of `HeatmapOptions`: each original image is also shown, to the left of its heat map."""
TABLE_NO_HEADER: Final = -1
"""A `header_line` of `TableOptions` for a file without a header. The columns are then named
"column1", "column2" and so on.
"""
WEIGHTS_ALLOW_MISSING: Final = 1
"""A flag of `WeightsOptions`: a parameter that is missing from the file keeps its values."""
WEIGHTS_ALLOW_UNEXPECTED: Final = 2
"""A flag of `WeightsOptions`: an entry of the file that matches no parameter is skipped."""
PRETRAINED_FROM_SCRATCH: Final = 1
"""A flag of `PretrainedOptions`: no weights are read, and the model is initialized randomly."""
PRETRAINED_NO_DROPOUT: Final = 2
"""A flag of `PretrainedOptions`: all dropout rates are 0."""
PRETRAINED_IGNORE_UNKNOWN: Final = 4
"""A flag of `PretrainedOptions`: a setting in config.json that transformers or timm would
apply, but that this library does not implement, is ignored instead of being an error. The
results may then differ from those of transformers or timm.
"""
PRETRAINED_MAP_WEIGHTS: Final = 8
"""A flag of `PretrainedOptions`: the weight files are memory-mapped instead of read, which
saves a copy. If a file is truncated during the call, the operating system terminates the
process.
"""
PRETRAINED_KEEP_MAPPED: Final = 16
"""A flag of `PretrainedOptions`: on the CPU, a weight that is stored in the model's dtype and
layout stays in its memory-mapped file. Loading then copies nothing, and processes share the
memory. Training never changes the file. Nothing else may rewrite the file in place while the
model exists, because the operating system terminates a process whose mapped file is
truncated. Replacing the file, as saving does, or deleting it is safe.
"""
PRETRAINED_CLASSIFY_TOKENS: Final = 32
"""A flag of `PretrainedOptions`: the new head from `classes` classifies each token instead of
the whole text, as in named entity recognition.
"""
TOKENIZER_NO_SPECIAL: Final = 1
"""A flag of `Tokenizer.encode` and `Tokenizer.decode`. Encoding then adds no special tokens,
such as a beginning-of-text token, and decoding skips special tokens.
"""
TOKENIZER_PARSE_SPECIAL: Final = 2
"""A flag of `Tokenizer.encode`: text that spells a control token, such as "<|im_end|>", is
encoded as that token. Use it only for text that you wrote yourself, such as the markup
around chat messages.
"""
NO_NODE: Final = 4294967295
"""Marks an optional node as absent."""
