"""What a fit reports: its history, its progress bar and the calls of the user's callback."""

import math
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TextIO

from pulsatrix._callbacks import status_of
from pulsatrix._convert import read
from pulsatrix.c import lib
from pulsatrix.types import FitProgress

_REDRAW_SECONDS = 0.1
_BAR_WIDTH = 10


@dataclass(frozen=True, kw_only=True)
class FitResult(FitProgress):
    """Where a fit stood when it ended, and how it got there."""

    history: dict[str, list[float]] = field(repr=False, hash=False)
    """The "loss", "learning_rate" and "seconds" after each epoch that this call finished. With
    validation data it also has the "validation_loss" and "validation_accuracy".
    """


class Reporter:
    """Receives every report of one fit, including those that only serve to handle signals."""

    def __init__(
        self, settings: Any, callback: Callable[[FitProgress], object] | None, show: bool | None
    ) -> None:
        self._callback, self._called_at = callback, 0.0
        self._batches, self._seconds = settings.progress_batches, settings.progress_seconds
        validation = ["validation_loss", "validation_accuracy"] * bool(settings.validation_inputs)
        names = ["loss", *validation, "learning_rate", "seconds"]
        self._history: dict[str, list[float]] = {name: [] for name in names}
        self._display = _display(show, settings.epochs)

    def __call__(self, now: Any) -> int:
        ends_epoch = now.epochs > len(self._history["loss"])
        if ends_epoch:
            for name, values in self._history.items():
                values.append(getattr(now, name))
        status = 0
        if self._callback is not None and self._is_due(now):
            self._called_at = now.seconds
            # The callback may print.
            self._display.erase()
            status = status_of(self._callback(read(FitProgress, now)))
        self._display.update(now, ends_epoch)
        return status

    def _is_due(self, now: Any) -> bool:
        return bool(
            now.rows_done == now.rows
            or now.stop_reason != lib.PX_STOPPED_NOT_YET
            or (self._batches and now.evaluations % self._batches == 0)
            or (self._seconds and now.seconds - self._called_at >= self._seconds)
        )

    def finish(self, result: Any) -> FitResult:
        self._display.finish(result)
        return read(FitResult, result, history=self._history)

    def close(self) -> None:
        self._display.close()


class _Silence:
    def update(self, now: Any, ends_epoch: bool) -> None: ...
    def erase(self) -> None: ...
    def finish(self, result: Any) -> None: ...
    def close(self) -> None: ...


class _Log(_Silence):
    """Writes a line for each epoch."""

    def __init__(self, stream: TextIO, epochs: int) -> None:
        self._stream, self._epochs = stream, epochs

    def update(self, now: Any, ends_epoch: bool) -> None:
        if ends_epoch:
            self._write(f"epoch {now.epochs}/{self._epochs}  {_scores(now)}\n")

    def _write(self, text: str) -> None:
        # A terminal that has gone away must not end the training.
        with suppress(OSError, ValueError):
            self._stream.write(text)
            self._stream.flush()


class _Bar(_Log):
    """Redraws one line of a terminal, which stays there when the fit ends."""

    _line = ""
    _is_shown = False
    _drawn_at = -math.inf

    def update(self, now: Any, ends_epoch: bool) -> None:
        if now.seconds - self._drawn_at >= _REDRAW_SECONDS:
            self._drawn_at = now.seconds
            self._draw(self._describe(now, is_last=False))
        elif not self._is_shown:
            self._draw(self._line)

    def erase(self) -> None:
        if self._is_shown:
            self._write(f"\r{' ' * len(self._line)}\r")
        self._is_shown = False

    def finish(self, result: Any) -> None:
        self._draw(self._describe(result, is_last=True))

    def close(self) -> None:
        if self._is_shown:
            self._write("\n")

    def _draw(self, line: str) -> None:
        columns = 80
        with suppress(OSError, ValueError):
            columns = os.get_terminal_size(self._stream.fileno()).columns or columns
        # A line that wraps could not be drawn over.
        line = line[: columns - 1]
        self._write(f"\r{line.ljust(len(self._line))}")
        self._line, self._is_shown = line, True

    def _describe(self, now: Any, is_last: bool) -> str:
        done = now.epochs + (now.rows_done / now.rows if now.rows_done < now.rows else 0)
        share = min(done / self._epochs, 1) if self._epochs else 1
        bar = ("#" * int(share * _BAR_WIDTH)).ljust(_BAR_WIDTH, "-")
        time = _clock(now.seconds)
        if share and not is_last:
            time = f"{_clock(now.seconds * (1 - share) / share)} left"
        return f"epoch {math.ceil(done)}/{self._epochs} [{bar}] {time}  {_scores(now)}"


def _display(show: bool | None, epochs: int) -> _Silence:
    stream, is_terminal = sys.stderr, False
    # It may be None, closed, or an object that can only write.
    with suppress(AttributeError, ValueError):
        is_terminal = stream.isatty()
    if stream is None or not (is_terminal if show is None else show):
        return _Silence()
    return (_Bar if is_terminal else _Log)(stream, epochs)


def _scores(now: Any) -> str:
    text = f"loss {now.loss:.4g}"
    if not math.isnan(now.validation_loss):
        text += f"  validation {now.validation_loss:.4g}"
    if not math.isnan(now.validation_accuracy):
        text += f" ({now.validation_accuracy:.1%})"
    return text


def _clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{rest:02}" if hours else f"{minutes}:{rest:02}"
