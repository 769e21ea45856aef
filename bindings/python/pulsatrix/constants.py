# Generated from include/pulsatrix.h; `make header` renews it.
"""Flags and limits."""

from typing import Final

VERSION_MAJOR: Final = 0
"""The version of this header. A library serves programs that were built for its major version
and for a minor version up to its own.
"""
VERSION_MINOR: Final = 1
VERSION_PATCH: Final = 0
OPEN_ADOPT_STREAM: Final = 1
"""A flag of `DeviceOptions`: a GPU works on the caller's `stream`, and in its context."""
OPEN_OWN_GEMM: Final = 2
"""A flag of `DeviceOptions`: a GPU does without cuBLASLt, cuDNN or hipBLAS, at a cost in speed."""
DEVICE_MEMORY_MARGIN: Final = 268435456
"""What `c.lib.px_device_has_free_memory` keeps in reserve: 256 MiB."""
BUFFER_READ_ONLY: Final = 1
"""A flag of `c.lib.px_buffer_wrap`: the buffer is refused as an output."""
MAX_RANK: Final = 8
TENSOR_STRIDED: Final = 1
"""A flag of the C struct in `Tensor.c`: `strides` holds. Without it the elements are
contiguous, in row-major order.
"""
ALL_AXES: Final = 2147483647
"""An axis for `ops.reduce`: all of them, as one in row-major order."""
ROPE_INVERSE: Final = 1
"""A flag of `ops.rope`: it turns the other way, which is also its backward pass."""
POOLING_ROUND_UP: Final = 1
"""A flag of pooling: the number of positions is rounded up, as by PyTorch's ceil_mode."""
POOLING_SKIP_PADDING: Final = 2
"""A flag of pooling: an average is over the image's own elements only."""
DECODER_END: Final = 1
"""A flag of `Decoder.push`: these are the last tokens, so nothing is held back. Later tokens
begin a new text.
"""
IGNORE_INDEX: Final = -100
"""The class that models leave out of the cross entropy, as in PyTorch."""
LRP_MATRIX_PRODUCT: Final = 1
"""A flag of `ops.lrp_bilinear`: `a` is (..., m, k) and `b` (..., k, n), with the same leading
axes.
"""
FIELD_INF: Final = 536870911
"""`(2**31 - 1) // 4`: the cost of a cell from which no target can be reached for less."""
MODEL_NO_FUSION: Final = 1
"""A flag of `ModelOptions`: no kernel does the work of several layers. That is slower, but a
profile then shows each layer's own ops. Clones keep the flag, and checkpoints do not.
"""
LAYER_NO_BIAS: Final = 1
"""A flag of layers that have a bias by default."""
PASS_INFERENCE: Final = 1
"""A flag of passes that compute gradients: layers act as in a prediction, so dropout is off and
batch norm takes its running statistics.
"""
GENERATE_IGNORE_END: Final = 1
"""A flag of `GenerateOptions`: no token ends the text."""
GENERATE_APPEND: Final = 2
"""A flag of `GenerateOptions`: the prompt follows the tokens that the state has, and may be
empty.
"""
CLASS_TOP: Final = -1
"""In `ExplainOptions`, the class with the largest output; as a contrast, the largest but the
target.
"""
CLASS_NONE: Final = -2
"""As a contrast, none."""
HEATMAP_SHOW_IMAGES: Final = 1
"""A flag of `HeatmapOptions`: each image also stands plain, to the left of its map."""
TABLE_NO_HEADER: Final = -1
"""A `header_line` of `TableOptions`. The columns are then "column1", "column2" and so on."""
WEIGHTS_ALLOW_MISSING: Final = 1
"""A flag of `WeightsOptions`: a parameter that the file lacks keeps its values."""
WEIGHTS_ALLOW_UNEXPECTED: Final = 2
"""A flag of `WeightsOptions`: an entry that no parameter has the name of is passed over."""
PRETRAINED_FROM_SCRATCH: Final = 1
"""A flag of `PretrainedOptions`: no weights are read, and the model starts from random ones."""
PRETRAINED_NO_DROPOUT: Final = 2
"""A flag of `PretrainedOptions`: all dropout rates are 0."""
PRETRAINED_IGNORE_UNKNOWN: Final = 4
"""A flag of `PretrainedOptions`: an option of config.json that transformers or timm would
follow, but that is not implemented here, is ignored instead of refused. The results may then
differ from theirs.
"""
PRETRAINED_MAP_WEIGHTS: Final = 8
"""A flag of `PretrainedOptions`: the weights are mapped instead of read, which spares a copy.
The system then ends the process if something shortens a file during the call.
"""
PRETRAINED_KEEP_MAPPED: Final = 16
"""A flag of `PretrainedOptions`: on the CPU, a weight that is stored in the model's dtype and
layout stays in its mapped file. Loading then copies nothing, and processes share the memory.
Training never changes the file. Nothing else may rewrite it in place while the model lives:
the system ends a process whose mapped file is shortened. Replacing or deleting the file, as
saving does, is safe.
"""
PRETRAINED_CLASSIFY_TOKENS: Final = 32
"""A flag of `PretrainedOptions`: the new head of `classes` classifies each token of a text, as
for named entities, and not the whole text.
"""
TOKENIZER_NO_SPECIAL: Final = 1
"""A flag of `Tokenizer.encode`, which then adds no special tokens, such as one that begins a
text; and of `Tokenizer.decode`, which leaves them out.
"""
TOKENIZER_PARSE_SPECIAL: Final = 2
"""A flag of `Tokenizer.encode`: text that spells a control token, such as "<|im_end|>", becomes
that token. Pass it only for text that you wrote yourself, such as the frame of a chat.
"""
NO_NODE: Final = 4294967295
"""Stands for an optional node that is absent."""
