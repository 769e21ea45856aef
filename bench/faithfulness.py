"""Prints the manual's table of how faithful each method is: `make faithfulness`."""

import argparse
from typing import Any

import numpy as np

from bench import real_samples
from bench.real_samples import Subject
from pulsatrix.types import ExplainMethod

REMOVAL_STEPS = 8
METHODS: dict[str, ExplainMethod | None] = {
    "The default": "auto",
    "Grad-CAM": "grad_cam",
    "Integrated gradients": "integrated_gradients",
    "SmoothGrad": "smooth_grad",
    "Occlusion": "occlusion",
    "Input times gradient": "input_times_gradient",
    "A random order": None,
}


def gains(subject: Subject, method: ExplainMethod | None) -> list[float]:
    """Returns each sample's gain with the method's default options. For None the map is noise."""
    model, random, found = subject.model, np.random.default_rng(0), []
    for inputs in subject.samples:
        if method is None:
            relevance = random.normal(size=inputs[0].shape)
        else:
            relevance = model.explain(inputs, method=method).relevance
        found.append(
            model.score_explanation(inputs, relevance, removal_steps=REMOVAL_STEPS)[0].gain
        )
    return found


def likeness_with_random_head(subject: Subject) -> list[float]:
    """For each sample, how the default's map of a class correlates with its map once the last
    layer has random weights. The sign is dropped, since a map that is only negated says the same.
    """
    model, other, found = subject.model, subject.model.clone(), []
    weight = model.read_parameter(subject.head)
    random = np.random.default_rng(0).normal(0, weight.std(), weight.shape)
    other.parameters(subject.head)[:] = random.astype(np.float32)

    def positions(relevance: Any) -> Any:
        return (relevance.sum(1) if relevance.ndim == 4 else relevance).ravel()

    for inputs in subject.samples:
        why = model.explain(inputs)
        changed = other.explain(inputs, target=why.samples[0].target).relevance
        found.append(abs(np.corrcoef(positions(why.relevance), positions(changed))[0, 1]))
    return found


def mean_and_error(values: list[float]) -> str:
    return f"{np.mean(values):.2f} ± {np.std(values, ddof=1) / np.sqrt(len(values)):.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=real_samples.MODELS)
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=list(METHODS))
    arguments = parser.parse_args()
    columns = [*arguments.methods, "Correlation after randomizing"]
    print(f"| Model | {' | '.join(columns)} |\n{'| --- ' * (1 + len(columns))}|")
    for title in arguments.models or real_samples.MODELS:
        subject = real_samples.subject(title)
        cells = [gains(subject, METHODS[name]) for name in arguments.methods]
        cells.append(likeness_with_random_head(subject))
        print(f"| {title} | {' | '.join(map(mean_and_error, cells))} |", flush=True)


if __name__ == "__main__":
    main()
