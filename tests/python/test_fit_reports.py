"""The history and the progress bar of a fit."""

import io
import pickle
import re

import pytest

import pulsatrix as px


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def screen(self):
        """The lines as they look after each carriage return has been followed."""
        lines = []
        for line in self.getvalue().split("\n"):
            shown = ""
            for piece in line.split("\r"):
                shown = piece + shown[len(piece) :]
            lines.append(shown.rstrip())
        return lines


@pytest.fixture
def fit(classifier, quadrants, device, monkeypatch):
    def run(stderr=None, **options):
        adam = px.Optimizer(device=device, learning_rate=0.05)
        if stderr is not None:
            monkeypatch.setattr("sys.stderr", stderr)
        return classifier.fit(adam, "cross_entropy", *quadrants, batch_size=24, **options)

    return run


@pytest.mark.parametrize("options", [{}, {"progress_batches": 1}, {"drop_last": True}])
def test_the_history_has_an_entry_for_each_epoch(fit, quadrants, options):
    seen = []
    result = fit(epochs=5, validation=quadrants, progress=seen.append, **options)
    ends = [now for now in seen if now.rows_done == now.rows]
    names = ["loss", "validation_loss", "validation_accuracy", "learning_rate", "seconds"]
    assert result.history == {name: [getattr(now, name) for now in ends] for name in names}
    assert (len(ends), result.history["loss"][-1]) == (5, result.loss)
    assert isinstance(result, px.types.FitProgress)
    assert pickle.loads(pickle.dumps(result)) == result


def test_the_history_needs_no_callback_and_leaves_out_an_unfinished_epoch(fit):
    history = fit(epochs=3).history
    assert {name: len(own) for name, own in history.items()} == dict.fromkeys(
        ["loss", "learning_rate", "seconds"], 3
    )
    stopped = fit(
        epochs=3, progress_batches=4, progress=lambda now: now.evaluations > 3 and px.STOP
    )
    assert (stopped.epochs, len(stopped.history["loss"])) == (1, 1)


def test_the_history_ends_where_a_fit_stops_by_itself(fit, classifier, quadrants, device):
    points, labels = quadrants
    result = fit(epochs=1000, validation=(points, 1 - labels), patience=2)
    assert (result.stop_reason, len(result.history["loss"])) == ("patience", result.epochs)
    lbfgs = px.Optimizer("lbfgs", device=device)
    result = classifier.fit(lbfgs, "cross_entropy", *quadrants, epochs=1000)
    assert 0 < len(result.history["loss"]) == result.epochs < 1000


def test_a_terminal_gets_one_line_that_is_redrawn(fit, quadrants, monkeypatch):
    monkeypatch.setattr("pulsatrix._fitting._REDRAW_SECONDS", 0)
    result = fit(terminal := Terminal(), epochs=4, validation=quadrants)
    assert re.search(r"\repoch 2/4 \[#####-----\] \d:\d\d left  loss", terminal.getvalue())
    scores = f"loss {result.loss:.4g}  validation {result.validation_loss:.4g}"
    line, end = terminal.screen()
    assert line.startswith("epoch 4/4 [##########] 0:0")
    assert (line.endswith(f"{scores} ({result.validation_accuracy:.1%})"), end) == (True, "")


def test_what_a_callback_prints_stays_above_the_bar(fit):
    terminal = Terminal()
    fit(terminal, epochs=3, progress=lambda now: print("at", now.epochs, file=terminal))
    *printed, bar, _ = terminal.screen()
    assert (printed, bar[:9]) == (["at 1", "at 2", "at 3"], "epoch 3/3")


def test_an_exception_leaves_the_cursor_on_a_clean_line(fit):
    with pytest.raises(ZeroDivisionError):
        fit(terminal := Terminal(), epochs=3, progress=lambda now: 1 / (2 - now.epochs))
    assert terminal.screen()[-1] == ""


def test_progress_is_quiet_elsewhere_and_can_be_turned_off_or_on(fit):
    fit(file := io.StringIO(), epochs=2)
    fit(terminal := Terminal(), epochs=2, show_progress=False)
    assert file.getvalue() == terminal.getvalue() == ""
    first, second = fit(file, epochs=2, show_progress=True).history["loss"]
    assert file.getvalue() == f"epoch 1/2  loss {first:.4g}\nepoch 2/2  loss {second:.4g}\n"


def test_a_stream_that_fails_does_not_end_the_fit(fit):
    (terminal := Terminal()).close()
    assert fit(terminal, epochs=2).epochs == 2
