"""Printing, copying and pickling."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pulsatrix as px


def unpickled(value):
    return pickle.loads(pickle.dumps(value))


each_way = pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, unpickled])


class Named(px.Model):
    def __init__(self, names):
        super().__init__()
        self.names = names
        self.dense(self.input([2]), len(names))


def test_a_model_prints_its_layers(classifier, device):
    title, *rows = repr(classifier).splitlines()
    assert title == f"Model(dtype='f32', device={device!r})"
    assert rows == classifier.describe().splitlines()
    assert "hidden" in str(classifier)
    assert repr(px.Model()).startswith("Model(")
    classifier.close()
    assert "freed" in repr(classifier)


@each_way
def test_a_duplicate_of_a_model_has_its_own_weights(duplicate, classifier, quadrants):
    classifier.set_labels(["same", "different"])
    points, expected = quadrants[0], classifier.predict(quadrants[0])
    twin = duplicate(classifier)
    classifier.parameters()[:] = 0
    classifier.close()
    assert_array_equal(twin.predict(points), expected)
    assert twin.label(1) == "different"


@each_way
def test_a_duplicate_of_a_model_can_be_extended(duplicate):
    model = px.Model(dtype="f64", seed=3)
    with pytest.raises(px.errors.StateError, match="no input yet"):
        duplicate(model)
    hidden = model.dense(model.input([2]), 4)
    twin = duplicate(model)
    for each in (model, twin):
        each.dense(px.Node(hidden), 3)
    assert_array_equal(twin.predict([[1, 2]]), model.predict([[1, 2]]), strict=True)


@each_way
def test_training_goes_on_to_the_same_bits(duplicate, classifier, quadrants, device):
    adam = px.Optimizer(device=device, learning_rate=0.05)
    assert duplicate(adam).summarize() == adam.summarize()
    classifier.fit(adam, "cross_entropy", *quadrants, batch_size=8)
    model, optimizer = duplicate(classifier), duplicate(adam)
    for own, its in [(classifier, adam), (model, optimizer)]:
        own.fit(its, "cross_entropy", *quadrants, batch_size=8)
    assert_array_equal(model.parameters(), classifier.parameters())
    assert optimizer.summarize().steps == adam.summarize().steps == 16


@each_way
def test_a_subclass_keeps_its_attributes(duplicate):
    model = Named(["a", "b"])
    twin = duplicate(model)
    assert (type(twin), twin.names) == (Named, ["a", "b"])
    assert (twin.names is model.names) == (duplicate is copy.copy)
    model.itself = model
    twin = duplicate(model)
    assert twin.itself is (model if duplicate is copy.copy else twin)


@each_way
@pytest.mark.parametrize("dtype", ["f32", "bf16", "f8e4m3", "u64", "bool"])
def test_a_duplicate_of_a_tensor_has_its_own_elements(duplicate, device, dtype):
    view = px.Tensor(np.arange(12).reshape(3, 4), dtype, device=device).T[1:]
    twin, expected = duplicate(view), view.numpy()
    view[:] = 0
    assert (twin.dtype, twin.device.name) == (dtype, device.name)
    assert_array_equal(twin.numpy(), expected, strict=True)


@each_way
@pytest.mark.parametrize("path", ["gpt2", "gpt2/tokenizer.json"])
def test_a_tokenizer_outlives_its_original(duplicate, data, path):
    with px.Tokenizer(data / path) as tokenizer:
        twin, tokens = duplicate(tokenizer), tokenizer.encode("The heron waits")
    assert twin.encode("The heron waits") == tokens
    assert twin.decode(tokens) == "The heron waits"


def test_another_process_generates_the_same_text(data):
    model = px.Model.load_pretrained(data / "gpt2", quantization="q8_0")
    tokenizer = px.Tokenizer(data / "gpt2")
    code = """if True:
        import pickle, sys
        model, tokenizer = pickle.load(sys.stdin.buffer)
        print(model.generate(tokenizer.encode("The heron"), 6).tokens)
    """
    stored = pickle.dumps((model, tokenizer))
    printed = subprocess.check_output([sys.executable, "-c", code], input=stored, text=False)
    assert printed.decode().strip() == str(model.generate(tokenizer.encode("The heron"), 6).tokens)


def test_a_device_is_shared_by_copies_and_found_by_name_in_pickles(device):
    assert copy.copy(device) is copy.deepcopy(device) is device
    assert unpickled(device) is unpickled(device)
    assert unpickled(px.Device("cpu")) is px.default_device()


def test_a_state_is_copied_but_not_pickled(data):
    model, state = px.Model.load_pretrained(data / "gpt2"), px.State()
    model.feed(state, [[1, 2, 3]])
    twins = [copy.copy(state), copy.deepcopy(state)]
    state.reset()
    assert [twin.length() for twin in twins] == [3, 3]
    with pytest.raises(TypeError, match="State cannot be pickled"):
        pickle.dumps(state)


@each_way
def test_what_cannot_be_duplicated_says_so(duplicate, data, classifier):
    decoder = px.Decoder(px.Tokenizer(data / "gpt2"))
    for value in (px.Blas(), px.Profile(), px.StopFlag(), decoder):
        with pytest.raises(TypeError, match=f"{type(value).__name__} cannot be pickled or copied"):
            duplicate(value)
    classifier.close()
    with pytest.raises(px.errors.HandleError, match="freed"):
        duplicate(classifier)
