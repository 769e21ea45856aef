"""The node tests that the onnx package generates. Each must pass, unless refused.txt lists it.

PULSATRIX_TEST_DEVICE names the device, and with PULSATRIX_TEST_SAMPLE=n only every n-th test runs.
PULSATRIX_WRITE_REFUSED=1 renews the list.
"""

import os
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

import pulsatrix as px
from pulsatrix import errors

SAMPLE = int(os.environ.get("PULSATRIX_TEST_SAMPLE", 1))
REFUSALS = (errors.UnsupportedError, errors.FormatError, errors.ShapeError)
REFUSED = Path(__file__).with_name("refused.txt")


def as_array(value):
    is_proto = isinstance(value, onnx.TensorProto)
    array = onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def check(content, data_sets, rtol, atol, device):
    model = px.Model.load_onnx(content, device=device)
    kinds = [own.type.tensor_type.elem_type for own in onnx.load_from_string(content).graph.output]
    for inputs, outputs in data_sets:
        results = model.predict_all(tuple(map(as_array, inputs)))
        for found, expected, kind in zip(results, map(as_array, outputs), kinds, strict=True):
            assert found.shape == expected.shape
            if expected.dtype.kind != "f":
                np.testing.assert_array_equal(found, expected, strict=True)
                continue
            # The package's own runner allows as much for bf16.
            own = max(rtol, 2**-6) if kind == onnx.TensorProto.BFLOAT16 else rtol
            np.testing.assert_allclose(found, expected.astype(np.float64), own, atol)


def test_each_node_test_passes_or_is_refused():
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)[::SAMPLE]
    device = px.Device(os.environ.get("PULSATRIX_TEST_DEVICE", "cpu"))
    refused, wrong = set(), []
    for case in cases:
        try:
            check(case.model.SerializeToString(), case.data_sets, case.rtol, case.atol, device)
        except REFUSALS:
            refused.add(case.name)
        except AssertionError:
            wrong.append(case.name)
    print(f"{len(cases) - len(refused) - len(wrong)} of {len(cases)} node tests pass on {device}")
    assert not wrong
    if "PULSATRIX_WRITE_REFUSED" in os.environ:
        assert SAMPLE == 1, "the list needs all tests"
        REFUSED.write_text("".join(f"{name}\n" for name in sorted(refused)))
    listed = set(REFUSED.read_text().split()) & {case.name for case in cases}
    assert not refused - listed, "these used to pass"
    assert not listed - refused, "these pass now: renew the list with PULSATRIX_WRITE_REFUSED=1"
