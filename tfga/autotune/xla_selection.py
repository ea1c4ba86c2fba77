"""Whether micro-batches run under XLA, and in how many lanes.

Timing decides where the choice leaves the result unchanged, and fixed rules decide elsewhere.
"""

import enum
import math

from tfga.accumulation.buffer_keys import MomentsKey
from tfga.autotune.benchmark import BenchmarkRunner
from tfga.compat import graphs
from tfga.compat.graph_properties import GraphProperties
from tfga.data.examples import ExampleBatch
from tfga.devices.policy import DevicePolicy
from tfga.engine.computation import Computation, TracedPass
from tfga.engine.spec import Choices, Tuning, XlaConfig

# What compiling one shape costs, roughly, and what may be spent when a run's length is unknown.
_SECONDS_PER_OP, _SECONDS_PER_SHAPE, _FREE_SECONDS = 0.001, 0.4, 10.0
# Unequal lengths round up to several shapes, and so take more padding.
_PADDED_SHAPE_COUNT, _PADDED_WORK = 12, 1.05


class XlaRule(enum.Enum):
    USE = enum.auto()
    AVOID = enum.auto()
    MEASURE = enum.auto()


def may_select_by_time(computation: Computation) -> bool:
    """Only where the micro-batch size and XLA leave the result unchanged, up to rounding."""
    must_repeat = computation.backward.function.graph.is_random or graphs.is_determinism_enabled()
    return computation.policy.selects_by_time and not must_repeat


def supports_xla(policy: DevicePolicy, graph: GraphProperties, communicates: bool) -> bool:
    return graph.suits_xla and policy.allows_xla(graph) and not communicates


def select_by_rules(computation: Computation, sample: ExampleBatch, previous: Choices) -> XlaRule:
    spec, policy, function = computation.spec, computation.policy, computation.backward.function
    graph, buffers = function.graph, function.buffers
    shapes = computation.example_spec.measure_shapes(sample)
    has_few_shapes = shapes is None or (spec.sorts_by_length and shapes.has_one_length)
    first_pass = computation.objective.first_pass
    has_few_shapes &= first_pass is None or first_pass.has_fixed_shapes
    is_supported = supports_xla(policy, graph, function.communicates) and has_few_shapes
    if not spec.cluster.is_true_on_all(is_supported):
        return XlaRule.AVOID
    for requested in (spec.tuning.jit_compile, previous.jit_compile):
        if requested is not None:
            return XlaRule.USE if requested else XlaRule.AVOID
    is_memory_short = bool(
        spec.tuning.memory_budget_mb or buffers.uses_stochastic_rounding or computation.recomputes
    )
    if graphs.is_determinism_enabled() or policy.avoids_xla(
        graph, buffers.byte_count, shapes is not None, is_memory_short
    ):
        return XlaRule.AVOID
    return XlaRule.MEASURE if may_select_by_time(computation) else XlaRule.USE


def may_compile_inference(
    policy: DevicePolicy,
    graph: GraphProperties,
    weight_bytes: int,
    tuning: Tuning,
    jit_compile: bool | None,
) -> bool:
    """Unless `jit_compile` is set, timing decides, so XLA must not change the result."""
    if jit_compile is not None:
        return jit_compile
    # XLA skips roundings to half precision, which moves a loss by up to 1%.
    must_repeat = graph.is_random or graph.has_half_precision or graphs.is_determinism_enabled()
    is_memory_short = bool(tuning.memory_budget_mb or tuning.recompute)
    is_avoided = policy.avoids_xla(graph, weight_bytes, False, is_memory_short)
    return policy.selects_by_time and not must_repeat and not is_avoided


def select_lane_count(
    computation: Computation, traced: TracedPass, xla: XlaConfig, previous: Choices
) -> int:
    """For a loss that is a sum over independent examples."""
    spec, policy, function = computation.spec, computation.policy, traced.function
    buffers = function.buffers
    has_batch_statistics = any(isinstance(key, MomentsKey) for key in buffers.variables)
    has_state = has_batch_statistics or computation.context.state_variables
    if has_state or function.other_buffers or buffers.uses_stochastic_rounding:
        return 1
    if requested := spec.tuning.lanes or previous.lanes:
        return math.gcd(requested, xla.micro_batch_size)
    byte_count = max(buffers.byte_count, computation.context.weight_bytes)
    count = policy.get_max_lane_count(byte_count, spec.cluster.local_replica_count)
    count = min(spec.cluster.all_gather_object(math.gcd(count, xla.micro_batch_size)))
    if count == 1 or xla.max_round_count == 1 or graphs.is_determinism_enabled():
        return 1
    # The sparse buffers are among the memory-bound ones, and are known without another trace.
    if not policy.benefits_from_lanes(buffers.sparse_byte_count, byte_count):
        return 1
    executor = traced.get_xla_executor(xla._replace(lane_count=count))
    return count if policy.benefits_from_lanes(executor.memory_bound_bytes, byte_count) else 1


def amortizes_compilation(
    graph: GraphProperties, run_seconds: float, is_padded: bool = False, is_final: bool = True
) -> bool:
    """Whether a run of at least `run_seconds` or, if `is_final`, just that, repays compiling."""
    seconds = _SECONDS_PER_SHAPE + _SECONDS_PER_OP * graph.op_count
    seconds *= _PADDED_SHAPE_COUNT if is_padded else 1
    return run_seconds >= 4 * seconds or (not is_final and seconds <= _FREE_SECONDS)


def is_faster_with_xla(computation: Computation, runner: BenchmarkRunner, xla: XlaConfig) -> bool:
    without, under_xla = runner.measure_seconds_per_round(
        xla.micro_batch_size, xla.max_round_count, [None, xla]
    )
    return under_xla * (_PADDED_WORK if computation.example_spec.is_padded else 1) < without
