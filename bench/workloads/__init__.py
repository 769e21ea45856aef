"""One file for each workload. A file imports its peers inside the functions that use them, so that
a contender's process holds no other contender's library."""

from bench.workload import Settings, Workload
from bench.workloads import call, gemm, lbfgs, mlp, rows

WORKLOADS = {module.WORKLOAD.name: module.WORKLOAD for module in (gemm, rows, call, mlp, lbfgs)}


def gpu_workloads(settings: Settings) -> dict[str, Workload]:
    """The same work at the sizes and with the targets of an H100."""
    return {module.WORKLOAD.name: module.on_gpu(settings) for module in (gemm, rows, mlp)}
