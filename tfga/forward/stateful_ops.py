"""Which stateful ops a traced micro-batch may contain. Any other would let the split show."""

from collections.abc import Collection

from tfga.compat import graphs
from tfga.compat.graph_properties import PYTHON_OPS
from tfga.errors import InputError

_CONTROL_FLOW = "Case If StatefulPartitionedCall While"
_CHECKS_AND_LOGS = "Assert CheckNumerics CheckNumericsV2 DebugIdentityV2 PrintV2 Timestamp"
_READS = """HashTableV2 LookupTableExportV2 LookupTableFindV2 LookupTableSizeV2 ReadFile
    SentencepieceOp StatelessRandomGetAlg StatelessRandomGetKeyCounterAlg"""
_LOCAL_STORAGE = "Empty XlaOptimizationBarrier"
# Variable writes are advanced once per update, and the start-up check repeats the Python ops.
_VARIABLES = """AssignAddVariableOp AssignSubVariableOp AssignVariableOp ReadVariableOp
    VarIsInitializedOp VariableShape"""
_ALLOWED_OPS = PYTHON_OPS | set(
    f"{_CONTROL_FLOW} {_CHECKS_AND_LOGS} {_READS} {_LOCAL_STORAGE} {_VARIABLES}".split()
)
_ALLOWED_FAMILIES = ("Collective", "CudnnRNN", "Nccl", "Resource", "Stack", "TensorArray", "Write")


def list_unknown_stateful_ops(op_types: Collection[str]) -> list[str]:
    return [
        op_type
        for op_type in sorted(set(op_types) - _ALLOWED_OPS)
        if graphs.is_stateful(op_type) and not op_type.startswith(_ALLOWED_FAMILIES)
    ]


def check_stateful_ops(op_types: Collection[str]) -> None:
    if unknown := list_unknown_stateful_ops(op_types):
        raise InputError(
            f"The model or the loss runs the stateful op {unknown[0]}, which tfga cannot replay, "
            "so the update would depend on the split and on resuming. Draw random numbers with "
            "`tf.random` or `keras.random` outside any loaded SavedModel, keep state in "
            "variables, or move the op into the dataset."
        )
