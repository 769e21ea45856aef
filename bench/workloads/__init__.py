"""One file for each workload. A file imports its peers inside the functions that use them, so that
a contender's process holds no other contender's library."""

from bench.workloads import call, gemm, lbfgs, mlp, rows

WORKLOADS = {module.WORKLOAD.name: module.WORKLOAD for module in (gemm, rows, call, mlp, lbfgs)}
