"""Models. Their layers are in `_builders` and `_methods`, which follows C closely."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, Unpack

import numpy as np
from numpy.typing import NDArray

from pulsatrix._batches import Batch, Specs, declare, filler
from pulsatrix._call import Call
from pulsatrix._callbacks import calling_back
from pulsatrix._convert import (
    constant,
    fetch_text,
    file_path,
    new_options,
    new_result,
    string,
    text,
)
from pulsatrix._device import Device, default_device
from pulsatrix._explaining import Explaining
from pulsatrix._fitting import FitResult, Reporter
from pulsatrix._generation import Generating
from pulsatrix._hub import Part, resolve
from pulsatrix._objects import State
from pulsatrix._optimizer import Optimizer
from pulsatrix._pickling import Picklable
from pulsatrix._tensor import Tensor, borrow, shape_of
from pulsatrix._tokenizer import Tokenizer
from pulsatrix.c import check, ffi, lib
from pulsatrix.errors import Error, ShapeError
from pulsatrix.types import (
    FilePath,
    FitOptions,
    FitProgress,
    Loss,
    ModelOptions,
    Operand,
    Operands,
    PretrainedOptions,
    WeightsOptions,
)

Array = NDArray[Any]
# How often a fit comes back to Python, which is when Ctrl-C takes effect.
_SIGNAL_SECONDS = 0.2


@dataclass(frozen=True, kw_only=True)
class Mismatches:
    missing: list[str]
    """The parameters that the file lacks."""
    unexpected: list[str]
    """The file's entries that no parameter has the name of."""


@dataclass(frozen=True, kw_only=True)
class ClassScores:
    confusion: Array
    """Counts, with a row for each true class and a column for each predicted one."""
    precision: Array
    recall: Array
    f1: Array


class Model(Picklable, Explaining, Generating):
    """A graph of layers and its parameters. Several inputs or targets are passed as a tuple."""

    _c_type = "px_model"

    def __init__(self, *, device: Device | None = None, **options: Unpack[ModelOptions]) -> None:
        self.device = device or default_device()
        self._create(lib.px_model_create, self.device.c, new_options("px_model_options", options))

    def __repr__(self) -> str:
        """The table of `describe`, under a line with the dtype and the device."""
        try:
            dtype, layers = self.summarize().dtype, self.describe().rstrip()
        except Error as error:
            return f"<{type(self).__name__} that cannot be described: {error}>"
        return f"{type(self).__name__}(dtype={dtype!r}, device={self.device!r})\n{layers}"

    def _copy_handle(self, source: Self) -> None:
        self._create(lib.px_model_clone, source.c, self.device.c)

    def _save_handle(self, folder: Path) -> None:
        check(lib.px_model_save(self.c, ffi.NULL, file_path(folder / "model")))

    def _load_handle(self, folder: Path) -> None:
        out = ffi.new("px_model **")
        check(lib.px_model_load(self.device.c, file_path(folder / "model"), out, ffi.NULL))
        self._own(out[0])

    @classmethod
    def load(cls, path: FilePath, *, device: Device | None = None) -> Self:
        """The model of a checkpoint."""
        return cls._load(path, device, ffi.NULL)

    @classmethod
    def load_with_optimizer(
        cls, path: FilePath, *, device: Device | None = None
    ) -> tuple[Self, Optimizer | None]:
        out = ffi.new("px_optimizer **")
        model = cls._load(path, device, out)
        if out[0] == ffi.NULL:
            return model, None
        optimizer = Optimizer._on(model.device)
        optimizer._own(out[0])
        return model, optimizer

    @classmethod
    def _load(cls, path: FilePath, device: Device | None, optimizer: Any) -> Self:
        model, out = cls._on(device), ffi.new("px_model **")
        check(lib.px_model_load(model.device.c, file_path(path), out, optimizer))
        model._own(out[0])
        return model

    @classmethod
    def load_pretrained(
        cls, path: FilePath, *, device: Device | None = None, **options: Unpack[PretrainedOptions]
    ) -> Self:
        """Loads a folder in Hugging Face's format, or a GGUF file.

        A string that is no existing path may name a model on Hugging Face, such as
        "HuggingFaceTB/SmolLM2-135M", or a file of one, as "owner/model/file.gguf". It is downloaded
        with `huggingface_hub`, which must be installed.
        """
        model, settings = cls._on(device), new_options("px_pretrained_options", options)
        from_scratch = settings.flags & lib.PX_PRETRAINED_FROM_SCRATCH
        parts: list[Part] = ["config"] if from_scratch else ["config", "weights"]
        local = file_path(resolve(path, parts))
        model._create(lib.px_model_load_pretrained, model.device.c, local, settings)
        return model

    @classmethod
    def load_onnx(cls, source: FilePath | bytes, *, device: Device | None = None) -> Self:
        """The model of an ONNX file, given its path, or its content as bytes."""
        model = cls._on(device)
        if isinstance(source, bytes):
            model._create(lib.px_model_load_onnx_bytes, model.device.c, source, len(source))
        else:
            model._create(lib.px_model_load_onnx, model.device.c, file_path(source))
        return model

    def save(self, path: FilePath, optimizer: Optimizer | None = None) -> None:
        """Writes a checkpoint, which replaces the file atomically."""
        check(lib.px_model_save(self.c, optimizer.c if optimizer else ffi.NULL, file_path(path)))

    def save_gguf(self, path: FilePath, tokenizer: Tokenizer | None = None) -> None:
        """Writes a file that llama.cpp runs. Without a tokenizer it has no vocabulary."""
        words = tokenizer.c if tokenizer else ffi.NULL
        check(lib.px_model_save_gguf(self.c, words, file_path(path)))

    def load_weights(self, path: FilePath, **options: Unpack[WeightsOptions]) -> Mismatches:
        """Sets the parameters, by name, from a PyTorch state dict in safetensors.

        A name on one side only is a NotFoundError, unless `flags` allow it.
        """
        call, found = Call(self.device), Mismatches(missing=[], unexpected=[])
        settings = call.struct("px_weights_options", options)

        def note(name: Any, mismatch: int) -> int:
            names = found.missing if mismatch == lib.PX_NAME_MISSING else found.unexpected
            names.append(string(name))
            return 0

        with calling_back("px_name_callback", note) as settings.report:
            check(lib.px_model_load_weights(self.c, file_path(path), settings))
        return found

    def get_metadata(self, key: str) -> str:
        """What `set_metadata` stored, or a NotFoundError."""
        return fetch_text(lib.px_model_get_metadata, self.c, text(key))

    def label(self, index: int) -> str:
        """The name of a class, from `set_labels` or from the model's folder."""
        return fetch_text(lib.px_model_label, self.c, index)

    def evaluate_classes(self, inputs: Operands, targets: Operand) -> ClassScores:
        """The confusion matrix, and the precision, recall and F1 score of each class."""
        call, count = Call(self.device), max(self.class_count(), 2)
        confusion, scores = np.zeros((count, count), np.int64), np.zeros((3, count))
        results = (
            ffi.from_buffer("int64_t[]", confusion),
            *(ffi.from_buffer("double[]", row) for row in scores),
        )
        data = *call.tensors(inputs), call.tensor(targets)
        check(lib.px_model_evaluate_classes(self.c, *data, count, *results))
        return ClassScores(confusion=confusion, precision=scores[0], recall=scores[1], f1=scores[2])

    def clone(self, *, device: Device | None = None) -> Self:
        """Returns an independent copy, on this device or on another."""
        model = self._on(device or self.device)
        model._create(lib.px_model_clone, self.c, model.device.c)
        return model

    def parameters(self, name: str | None = None) -> Tensor:
        """A view of one parameter, such as "hidden.weight", or of all as a flat vector."""
        out = ffi.new("px_tensor *")
        check(lib.px_model_parameters(self.c, text(name), out, ffi.NULL))
        return borrow(out, self.device, self)

    def gradient(self, name: str | None = None) -> Tensor:
        """A view of one parameter's gradient, or of all gradients as a flat vector."""
        out = ffi.new("px_tensor *")
        check(lib.px_model_parameters(self.c, text(name), ffi.NULL, out))
        return borrow(out, self.device, self)

    def read_parameter(self, name: str | None = None) -> Array:
        """A copy of one parameter, or of all as a flat vector. Unlike a view, it costs later calls
        nothing.
        """
        summary = self.summarize()
        shape = shape_of(self._node_type(self.find_node(name))) if name else [summary.weight_count]
        out = Tensor.zeros(
            [max(size, 0) for size in shape], "f64" if summary.dtype == "f64" else "f32"
        )
        check(lib.px_model_read_parameter(self.c, text(name), out.c))
        return out.numpy()

    def parameter_names(self) -> list[str]:
        """In the order of the flat vector."""
        names, out = [], ffi.new("const char **")
        for index in range(self.summarize().parameter_count):
            check(lib.px_model_parameter_name(self.c, index, out))
            names.append(string(out[0]))
        return names

    def input_name(self, index: int = 0) -> str:
        return fetch_text(lib.px_model_input_name, self.c, index)

    def output_name(self, index: int = 0) -> str:
        return fetch_text(lib.px_model_output_name, self.c, index)

    def input_shape(self, index: int = 0) -> tuple[int, ...]:
        """For a batch of one."""
        return self._port_shape(lib.px_model_input_shape, index)

    def output_shape(self, index: int = 0) -> tuple[int, ...]:
        """For a batch of one."""
        return self._port_shape(lib.px_model_output_shape, index)

    def _port_shape(self, function: Any, index: int) -> tuple[int, ...]:
        out = ffi.new("px_tensor *")
        check(function(self.c, index, out))
        return shape_of(out)

    def predict(self, inputs: Operands) -> Array:
        """The first output. Floats come in f64 from a model of f64, and otherwise in f32."""
        return self.predict_all(inputs)[0]

    def predict_all(self, inputs: Operands) -> tuple[Array, ...]:
        return self._outputs(inputs, lambda x, y: lib.px_model_predict(self.c, *x, *y))

    def forward(self, inputs: Operands, *, flags: int = 0) -> Array:
        """Like `predict`, but in training, and keeps what one `backward` needs."""
        return self.forward_all(inputs, flags=flags)[0]

    def forward_all(self, inputs: Operands, *, flags: int = 0) -> tuple[Array, ...]:
        return self._outputs(inputs, lambda x, y: lib.px_model_forward(self.c, *x, flags, *y))

    def feed(self, state: State, inputs: Operands, *, last_only: bool = False) -> Array:
        """Like `predict`, for the next piece of each sequence.

        With `last_only`, a language model computes only the logits of the last position, and
        returns them as (batch, vocabulary).
        """
        if not last_only:
            return self.feed_all(state, inputs)[0]
        call = Call(self.device)
        given = call.tensors(inputs)
        shape = shape_of(self._shapes(given, ffi.NULL, self.summarize().output_count)[0])
        if len(shape) != 3:
            raise ShapeError(f"last_only needs a language model, but the output has shape {shape}")
        out = Tensor.zeros((shape[0], shape[2]), self._result_dtype(), device=self.device)
        check(lib.px_model_feed(self.c, state.c, *given, *call.tensors(out)))
        return out.numpy()

    def feed_all(self, state: State, inputs: Operands) -> tuple[Array, ...]:
        return self._outputs(inputs, lambda x, y: lib.px_model_feed(self.c, state.c, *x, *y))

    def _outputs(self, inputs: Operands, run: Callable[[Any, Any], int]) -> tuple[Array, ...]:
        call = Call(self.device)
        given = call.tensors(inputs)
        likes = self._shapes(given, ffi.NULL, self.summarize().output_count)
        outputs = self._allocate(likes, keeps_integers=True)
        check(run(given, call.tensors(outputs)))
        return tuple(output.numpy() for output in outputs)

    def fit(
        self,
        optimizer: Optimizer,
        loss: Loss,
        inputs: Operands,
        targets: Operands,
        *,
        validation: tuple[Operands, Operands] | None = None,
        progress: Callable[[FitProgress], object] | None = None,
        show_progress: bool | None = None,
        **options: Unpack[FitOptions],
    ) -> FitResult:
        """Trains on all rows. `validation` is inputs and targets to evaluate after each epoch.

        `progress` runs after each epoch, or as often as the options say, and may return STOP.
        Ctrl-C, like an exception in `progress`, ends the fit between two steps. The optimizer keeps
        the position, so the next fit goes on from there.

        A progress bar is shown if standard error is a terminal, unless `show_progress` is False.
        With True, any other standard error gets a line for each epoch. The result has the final
        figures, and those of each epoch in `history`.
        """
        call = Call(self.device)
        data = constant("px_loss", loss), *call.tensors(inputs), *call.tensors(targets)
        return self._fit(
            lib.px_model_fit, (optimizer.c, *data), validation, progress, show_progress, options
        )

    def fit_batches(
        self,
        optimizer: Optimizer,
        loss: Loss,
        inputs: Specs,
        targets: Specs,
        read: Callable[[Batch], object],
        *,
        validation: tuple[Operands, Operands] | None = None,
        progress: Callable[[FitProgress], object] | None = None,
        show_progress: bool | None = None,
        **options: Unpack[FitOptions],
    ) -> FitResult:
        """Like `fit`, to the same bits, on data that need not be in memory.

        `read` returns a batch's inputs and targets as arrays, or STOP. The step before it runs
        meanwhile.
        """
        data = constant("px_loss", loss), *declare(inputs), *declare(targets)
        with calling_back("px_batch_callback", filler(read, inputs, targets)) as function:
            arguments = optimizer.c, *data, function, ffi.NULL
            return self._fit(
                lib.px_model_fit_batches, arguments, validation, progress, show_progress, options
            )

    def _fit(
        self,
        function: Any,
        arguments: tuple[Any, ...],
        validation: tuple[Operands, Operands] | None,
        progress: Callable[[FitProgress], object] | None,
        show_progress: bool | None,
        options: FitOptions,
    ) -> FitResult:
        """`arguments` are those between the model and the options."""
        call, result = Call(self.device), new_result("px_fit_progress")
        settings = call.struct("px_fit_options", options)
        if validation is not None:
            _optimizer, _loss, _inputs, input_count, _targets, target_count, *_ = arguments
            inputs, targets = validation
            settings.validation_inputs = call.as_many("validation inputs", inputs, input_count)
            settings.validation_targets = call.as_many("validation targets", targets, target_count)
        reporter = Reporter(settings, progress, show_progress)
        settings.progress_seconds = min(
            settings.progress_seconds or _SIGNAL_SECONDS, _SIGNAL_SECONDS
        )
        with closing(reporter), calling_back("px_fit_callback", reporter) as settings.progress:
            check(function(self.c, *arguments, settings, result))
            return reporter.finish(result)
