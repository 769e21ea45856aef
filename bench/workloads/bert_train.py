"""A step of AdamW on a classifier with the shapes of DistilBERT."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench import files, torch_ways, training
from bench.abi import pulsatrix
from bench.torch_ways import FOR_TRANSFORMERS, Way
from bench.workload import Case, Settings, Trial, Workload

ROWS, LENGTH, VOCABULARY, WIDTH, INNER, BLOCKS = 16, 128, 30522, 768, 3072, 6
# What each position costs in a block. We compute only the first position's queries and their
# results in the last block, because the classifier reads no other. The peer computes all.
KEYS_AND_VALUES, THE_REST = 2 * WIDTH**2, 2 * WIDTH * (WIDTH + INNER + LENGTH)
FORWARD_FLOPS = 2 * (LENGTH * BLOCKS * KEYS_AND_VALUES + (LENGTH * (BLOCKS - 1) + 1) * THE_REST)
STEP = Case("a step", flops=3 * ROWS * FORWARD_FLOPS)


def folder() -> Path:
    def write(path: Path) -> None:
        import torch
        import transformers

        torch.manual_seed(0)
        transformers.logging.disable_progress_bar()
        # Without dropout, both sides compute the same losses.
        rates = dict.fromkeys(("dropout", "attention_dropout", "seq_classif_dropout"), 0.0)
        sizes = {"vocab_size": VOCABULARY, "dim": WIDTH, "hidden_dim": INNER, "n_layers": BLOCKS}
        config = transformers.DistilBertConfig(**sizes, **rates)
        transformers.DistilBertForSequenceClassification(config).save_pretrained(path)

    return files.generated("distilbert", write)


def batch() -> tuple[NDArray[np.int64], ...]:
    """The ids, a mask without padding, and the classes."""
    random = np.random.default_rng(0)
    ids = random.integers(1, VOCABULARY, (ROWS, LENGTH))
    return ids, np.ones_like(ids), random.integers(2, size=ROWS)


def ours(settings: Settings, case: Case) -> Trial:
    px, (ids, mask, classes) = pulsatrix(settings), batch()
    return training.our_trial(px, px.load_pretrained(folder()), (ids, mask), classes)


def transformers(settings: Settings, case: Case, way: Way) -> Trial:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder())
    ids, mask, classes = map(torch.from_numpy, batch())
    if way.compiled:
        # The blocks are alike and share one compilation.
        for block in model.distilbert.transformer.layer:
            block.compile(fullgraph=True)

    def batch_loss() -> Any:
        return torch.nn.functional.cross_entropy(model(ids, mask).logits, classes)

    return training.pytorch_trial(settings, case, model.train().parameters(), batch_loss)


WORKLOAD = Workload(
    name="bert-train",
    description=(
        f"A step of AdamW on DistilBERT, batch {ROWS}, length {LENGTH}, no dropout. In the last "
        "block we compute only the position that the classifier reads. The peer computes all, "
        "which is 16% more arithmetic than the limit counts"
    ),
    cases=(STEP,),
    ours=ours,
    peers=torch_ways.contenders("transformers", transformers, FOR_TRANSFORMERS, ("transformers",)),
    must=1.4,
    goal=1.8,
    repeats=1,
    write_files=folder,
)
