"""An epoch of the dense network."""

from dataclasses import replace
from functools import partial

from bench import dense_net, fashion_mnist, torch_ways
from bench.dense_net import NETWORK
from bench.epoch import BATCH, ours, pytorch, training_rows
from bench.torch_ways import COMPILED, EAGER, ONEDNN, Way
from bench.workload import Case, Contender, Settings, Workload


def peers(*ways: Way) -> tuple[Contender, ...]:
    return torch_ways.contenders("PyTorch", partial(pytorch, NETWORK), ways)


WORKLOAD = Workload(
    name="mlp",
    description=f"An epoch of Adam on Fashion-MNIST, batch {BATCH}, with layers of 784-128-10",
    cases=(Case("an epoch", flops=dense_net.FLOPS_PER_PASS),),
    ours=partial(ours, NETWORK),
    peers=peers(EAGER, ONEDNN, COMPILED),
    must=2.5,
    goal=3.5,
    tolerance=1e-3,
    outcome_tolerance=0.03,
    repeats=1,
    needs_data=True,
    slow_peer_reason=(
        "A step is so small that PyTorch spends more time on its calls, from Python and autograd, "
        "than in its products."
    ),
    headline="A small dense network, training; f32",
)


def on_gpu(settings: Settings) -> Workload:
    rows = training_rows(settings)
    flops = dense_net.FLOPS_PER_PASS * rows / fashion_mnist.TRAINING_ROWS
    return replace(
        WORKLOAD,
        description=f"{WORKLOAD.description}; {rows} rows, for which a smaller set is repeated",
        cases=(Case("an epoch", flops),),
        peers=peers(EAGER, COMPILED),
        must=3,
        goal=10,
    )
