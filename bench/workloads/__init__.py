"""One file for each kind of work. A file imports its peers inside the functions that use them, so
that a contender's process holds no other contender's library."""

from bench.workload import Settings, Workload
from bench.workloads import (
    act,
    attention,
    bert_train,
    cnn,
    field,
    gemm,
    gpt2_decode,
    gpt2_train,
    llm_1b,
    llm_batch,
    llm_generate,
    llm_train,
    lora,
    lrp_encoders,
    lrp_gpt2,
    lrp_resnet,
    mamba,
    mlp,
    onnx,
    recurrent,
    resnet,
    resnet_train,
    rows,
    shapes,
    table,
)

_FULL_RUN = (
    *resnet.WORKLOADS,
    *onnx.WORKLOADS,
    *llm_generate.WORKLOADS,
    llm_batch.WORKLOAD,
    *llm_1b.WORKLOADS,
    *(llm_train.WORKLOAD, llm_train.BF16_WORKLOAD),
    *(lora.WORKLOAD, bert_train.WORKLOAD),
    *(resnet_train.WORKLOAD, resnet_train.BF16_WORKLOAD),
    *(module.WORKLOAD for module in (gpt2_train, mlp, cnn, lrp_resnet, lrp_gpt2)),
    *lrp_encoders.WORKLOADS,
    *(gemm.WORKLOAD, gemm.BF16_WORKLOAD, rows.WORKLOAD, attention.WORKLOAD),
    *recurrent.WORKLOADS,
    *(module.WORKLOAD for module in (table, act, mamba, field)),
    field.MAZE_WORKLOAD,
)
WORKLOADS = {workload.name: workload for workload in _FULL_RUN}
# They look for shapes at which speed falls off a cliff, and run only when they are named.
ON_REQUEST = {workload.name: workload for workload in (shapes.GEMM_WORKLOAD, shapes.ROWS_WORKLOAD)}


def gpu_workloads(settings: Settings) -> dict[str, Workload]:
    """The same work at the sizes and with the targets of an H100."""
    models = (gpt2_train, resnet_train, gpt2_decode, llm_1b)
    modules = (gemm, rows, mlp, *models, attention, mamba, field)
    workloads = (module.on_gpu(settings) for module in modules)
    return {workload.name: workload for workload in workloads}
