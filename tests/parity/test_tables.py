"""`pulsatrix table` against scikit-learn's MLP, and files from pandas, NumPy and PyTorch."""

import io
import subprocess

import numpy as np
import pandas as pd
import pytest
import torch
from calling import expect_close, poisoned, wrap
from safetensors.torch import save_file
from sklearn import datasets
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.metrics import accuracy_score, r2_score
from sklearn.model_selection import KFold, StratifiedKFold
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from bench.workload import ROOT


def table(*arguments):
    command = [ROOT / "target" / "release" / "pulsatrix", "table", *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def peers(has_classes):
    """Its defaults, and the settings that help them; the best of these is the one to match."""
    if has_classes:
        return [MLPClassifier(random_state=0), MLPClassifier(random_state=0, max_iter=2000)]
    stopping = MLPRegressor(random_state=0, max_iter=2000, early_stopping=True)
    plain = [MLPRegressor(random_state=0), MLPRegressor(random_state=0, max_iter=2000), stopping]
    return plain + [TransformedTargetRegressor(own, transformer=StandardScaler()) for own in plain]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("name", ["breast_cancer", "wine", "diabetes"])
def test_the_defaults_keep_up_with_scikit_learn(name, tmp_path):
    has_classes = name != "diabetes"
    unscaled = {} if has_classes else {"scaled": False}
    frame = getattr(datasets, f"load_{name}")(as_frame=True, **unscaled).frame
    x, y = frame.drop(columns="target"), frame["target"]
    folds = (StratifiedKFold if has_classes else KFold)(5, shuffle=True, random_state=0)
    score = accuracy_score if has_classes else r2_score
    known, asked, model = (tmp_path / file for file in ("known.csv", "asked.csv", "model"))
    scores = []
    for training, test in folds.split(x, y):
        frame.iloc[training].to_csv(known)
        x.iloc[test].to_csv(asked, sep=";", decimal=",", index=False)
        table("train", known, "--target", "target", "--save", model)
        answers = [pd.read_csv(io.StringIO(table("predict", model, asked)))["predicted target"]]
        for peer in peers(has_classes):
            pipeline = make_pipeline(StandardScaler(), clone(peer))
            answers.append(pipeline.fit(x.iloc[training], y.iloc[training]).predict(x.iloc[test]))
        scores.append([score(y.iloc[test], answer) for answer in answers])
    ours, *theirs = np.mean(scores, axis=0)
    print(f"\n{name}: {ours:.4f}; scikit-learn {np.round(theirs, 4)}")
    assert ours >= max(theirs) - 0.02


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("code", ["<f2", ">f4", "<f8", "i1", ">i2", "<u2", ">u4", "<i8", "?"])
def test_numpy_reads_what_it_wrote_after_a_round_trip(px, tmp_path, code, order):
    values = np.random.default_rng(0).integers(-100, 100, (70, 40, 50)).astype(code)
    array, tensor = np.asarray(values, order=order), px.ffi.new("px_tensor *")
    np.save(tmp_path / "theirs.npy", array)
    px.check(px.lib.px_tensor_load(px.device, bytes(tmp_path / "theirs.npy"), px.null, tensor))
    px.check(px.lib.px_tensor_save(tensor, bytes(tmp_path / "ours.npy")))
    px.check(px.lib.px_buffer_free(tensor.buffer))
    np.testing.assert_array_equal(np.load(tmp_path / "ours.npy"), array)


def test_a_state_dict_gives_pytorchs_outputs(px, tmp_path):
    nn, lib = torch.nn, px.lib
    network = nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Linear(7, 3))
    x = torch.randn(9, 5)
    network(x)  # Moves the running statistics.
    save_file(network.state_dict(), tmp_path / "weights")

    model = px.create("px_model *", lib.px_model_create, px.device, px.null)
    node = px.create("px_node", lib.px_model_input, model, 1, [5])
    node = px.create("px_node", lib.px_model_dense, model, b"0", node, 7, lib.PX_UNARY_IDENTITY, 0)
    node = px.create("px_node", lib.px_model_batch_norm, model, b"1", node, 1e-5, 0.1)
    px.create("px_node", lib.px_model_dense, model, b"2", node, 3, lib.PX_UNARY_IDENTITY, 0)
    px.check(lib.px_model_load_weights(model, bytes(tmp_path / "weights"), px.null))
    expected = network.eval()(x)
    found = poisoned(expected)
    px.check(lib.px_model_predict(model, wrap(px, x), 1, wrap(px, found), 1))
    px.check(lib.px_model_free(model))
    expect_close(found, expected)
