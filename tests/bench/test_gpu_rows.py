"""The benchmark's rows for GPUs, as far as they can be checked without one."""

import json
import re
from dataclasses import replace
from pathlib import Path

import gguf

import pulsatrix as px
from bench import llama_1b, llm
from bench.workload import ROOT, Settings
from bench.workloads import gpu_workloads
from pulsatrix.constants import PRETRAINED_FROM_SCRATCH


def test_the_kit_runs_every_row():
    script = (ROOT / "tools" / "run_gpu_kit.sh").read_text()
    lists = re.findall(r"^ +bench ([\w-]+) |for workload in (.*);", script, re.MULTILINE)
    names = [name for one, several in lists for name in (one or several).split()]
    assert sorted(names) == sorted(gpu_workloads(Settings(Path(), Path(), 1, 1, "cuda:0")))


def test_quantizing_the_llama_gives_the_formats_whose_bytes_set_the_limit(tmp_path):
    sizes = replace(llama_1b.SIZES, vocabulary=16, width=256, inner=256)
    (tmp_path / "config.json").write_text(json.dumps(llm.config(sizes)))
    model = px.Model.load_pretrained(tmp_path, flags=PRETRAINED_FROM_SCRATCH, quantization="q4_k")
    model.save_gguf(tmp_path / "model.gguf")
    tensors = gguf.GGUFReader(tmp_path / "model.gguf").tensors
    found = {own.name: own.tensor_type.name for own in tensors if len(own.shape) == 2}
    assert found == {f"{name}.weight": kind for name, (kind, *_) in llama_1b.MATRICES.items()}
