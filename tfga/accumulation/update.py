"""Reduce, normalize and apply: the update that all three interfaces make."""

import contextlib
import functools
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tfga.accumulation.buffer_keys import (
    PRIMARY_TERM,
    UNNORMALIZED_TERM,
    GradientCountsKey,
    GradientKey,
    WeightKey,
)
from tfga.accumulation.buffers import AccumulationBuffers, WindowTotals
from tfga.accumulation.numerics import widen_bfloat16
from tfga.accumulation.seeding import RandomState
from tfga.arguments import is_bfloat16
from tfga.compat import graphs, optimizers
from tfga.compat.coordination import get_worker_count
from tfga.compat.optimizers import Optimizer
from tfga.compat.variables import (
    Variable,
    get_device,
    get_replica_component,
    get_replica_index,
    get_variable_name,
    get_variable_strategy,
    run_outside_graph_and_strategy,
)
from tfga.devices.policy import InPlaceUpdate
from tfga.distribute.tracing import run_if, trace_on_device
from tfga.errors import InputError

INVALID_WEIGHT = "`weight` counts examples or tokens, so it cannot be negative or NaN."

# Takes the variables and the window's gradients, and returns those to apply.
GradientTransform = Callable[[Sequence[Variable], list[Any]], list[Any]]


class UpdateReport(NamedTuple):
    totals: WindowTotals
    gradient_norm: Any
    learning_rate: Any  # None for an optimizer with several.


def check_no_nested_accumulation(optimizer: Optimizer) -> None:
    inner = optimizers.unwrap_loss_scaling(optimizer)
    for name in ("gradient_accumulation_steps", "accumulate_steps"):
        if getattr(inner, name, None):
            raise InputError(
                f"The optimizer has its own `{name}`, so gradients would be accumulated twice. "
                "Pass one without."
            )


class OptimizerUpdater:
    """Turns a window into one optimizer step. Every replica makes the same calls.

    After the all-reduce each replica holds the whole gradient, so the rest is local: dividing,
    clipping and stepping compile into one XLA function that works in place.

    Args:
        is_monitored: for a compiled loop, whose micro-batches all give gradients to the same
            variables. `apply` then returns a report.
        checks_norm: whether the report has the gradient's norm and the learning rate, and a
            gradient that is not finite is skipped.
        get_transform: returns what the current trace of the step does to its gradients.
    """

    def __init__(
        self,
        buffers: AccumulationBuffers,
        optimizer: Optimizer,
        variables: Sequence[Variable],
        wire_dtype: Any = None,
        is_monitored: bool = False,
        checks_norm: bool = False,
        get_transform: Callable[[], GradientTransform | None] = lambda: None,
    ) -> None:
        check_no_nested_accumulation(optimizer)
        optimizers.build_optimizer(optimizer, variables)
        if buffers.strategy.num_replicas_in_sync > 1:
            for variable in [*variables, *optimizers.list_state_variables(optimizer)]:
                if get_variable_strategy(variable) is not buffers.strategy:
                    raise InputError(
                        f"{get_variable_name(variable)} is not mirrored. Create the model and the "
                        "optimizer inside `strategy.scope()`."
                    )
        self._buffers, self._optimizer, self._variables = buffers, optimizer, list(variables)
        buffers.trained_variables = self._variables
        self._sends_bfloat16 = is_bfloat16("wire_dtype", wire_dtype)
        self._is_monitored, self._checks_norm = is_monitored, checks_norm
        self._get_transform = get_transform
        # An optimizer's own random draws must be equal on all replicas, or their weights diverge.
        self._random_state = None
        if not optimizers.is_built_in(optimizer):
            self._random_state = RandomState(
                buffers.strategy,
                get_device(buffers.micro_batch_count),
                uses_global_seed=get_worker_count(buffers.strategy) == 1,
            )
        self._functions: dict[Hashable, Callable[[], Any]] = {}
        self._traced_version: Hashable = None

    @property
    def version(self) -> Hashable:
        """Changes when a trace of the update goes out of date."""
        buffers = self._buffers
        counts = len(buffers.variables), len(buffers.indices_with_gradients)
        return buffers.generation, counts, optimizers.get_settings(self._optimizer)

    def is_for(self, optimizer: Optimizer, variables: Sequence[Variable]) -> bool:
        return optimizer is self._optimizer and [*map(id, variables)] == [*map(id, self._variables)]

    def apply(self) -> UpdateReport | None:
        """All-reduces, steps unless the window's weight is 0, and clears the buffers."""
        buffers, replica = self._buffers, get_replica_index()
        if not self._is_monitored:
            self._create_missing_buffers()
        self._reduce_buffers(replica)
        weights = list(buffers.get_term_weights(replica).values())
        should_step = tf.reduce_any([weight > 0 for weight in weights])
        if not self._is_monitored and not graphs.is_inside_xla():  # A report shows it too.
            is_valid = tf.reduce_all([weight >= 0 for weight in weights])
            tf.raw_ops.Assert(condition=is_valid, data=[INVALID_WEIGHT])
        norm = rate = None
        if self._checks_norm:
            norm, rate = self._get_function(self._compute_norm_and_rate, replica)()
            if not optimizers.scales_loss(self._optimizer):  # A loss scale must see overflow.
                should_step &= tf.math.is_finite(norm)
        report = UpdateReport(buffers.read_totals(), norm, rate) if self._is_monitored else None
        run_if(should_step, lambda: self._step_variables_with_gradients(replica))
        self._broadcast_weights(replica)
        buffers.clear(replica)
        return report

    def _reduce_buffers(self, replica: int) -> None:
        self._buffers.all_reduce(self._sends_bfloat16)

    def _select_reduced(self, replica: int, indices: Collection[int]) -> list[int]:
        """The variables whose gradient the replica has, after the reduction."""
        return sorted(indices)

    def _get_gradient_norms(self, replica: int) -> Sequence[tf.Tensor]:
        """By variable, what the optimizer gets for a gradient that the replica does not have."""
        return ()

    def _restrict_step(
        self, replica: int, view: Optimizer
    ) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def _broadcast_weights(self, replica: int) -> None:
        """Every replica has stepped every variable."""

    def _create_missing_buffers(self) -> None:
        """`apply` may be traced before the calls that accumulate."""
        buffers = self._buffers
        buffers.create_gradient_buffers(
            self._variables, (buffers.list_terms() or [PRIMARY_TERM])[0]
        )
        buffers.get_or_create(GradientCountsKey(), [len(self._variables)], tf.float32)
        for term in buffers.list_terms():
            buffers.get_or_create(WeightKey(term), [2], tf.float32)

    def _step_variables_with_gradients(self, replica: int) -> None:
        counts = self._buffers.get(GradientCountsKey(), replica)

        def step_eagerly(*_: Any) -> None:
            indices = set(tf.where(counts > 0)[:, 0].numpy().tolist())
            run_outside_graph_and_strategy(lambda: self._step(replica, indices, False, None))

        if tf.executing_eagerly():
            return step_eagerly()
        all_indices = range(len(self._variables))
        indices = self._buffers.indices_with_gradients or set(all_indices)
        step = functools.partial(self._step_compiled, replica, indices)
        if self._is_monitored or graphs.is_inside_xla():
            return step()
        # If the variables with gradients at run time differ from `indices` at trace time, the
        # update is applied eagerly. Its arguments order it among the variables' other uses.
        is_as_traced = tf.reduce_all(tf.equal(counts > 0, [i in indices for i in all_indices]))
        state = optimizers.list_state_variables(self._optimizer)
        used = [*self._buffers.variables.values(), *self._variables, *state]
        components = [get_replica_component(variable, replica) for variable in used]
        # One op cannot take the variables of several devices.
        handles = [
            component.handle for component in components if component.device == counts.device
        ]
        return run_if(is_as_traced, step, lambda: tf.py_function(step_eagerly, handles, []))

    def _get_in_place_update(self) -> InPlaceUpdate | None:
        update = self._buffers.get_in_place_update()
        return update if update and update.supports(self._optimizer) else None

    def _get_factors(self, replica: int) -> dict[str, tf.Tensor]:
        """What makes each term a mean. XLA repeats a product, but would store a quotient."""
        return {
            term: 1 / tf.where(weight > 0, weight, 1)
            for term, weight in self._buffers.get_term_weights(replica).items()
            if term != UNNORMALIZED_TERM
        }

    def _compute_gradient(
        self, replica: int, factors: dict[str, Any], terms: list[str], index: int
    ) -> tf.Tensor:
        """The sum of a variable's terms, each multiplied by its factor if it has one."""
        parts = []
        for term in terms:
            if (key := GradientKey(term, index)) in self._buffers.variables:
                total = widen_bfloat16(self._buffers.get(key, replica).value())
                parts.append(
                    total * tf.cast(factors[term], total.dtype) if term in factors else total
                )
        return sum(parts[1:], parts[0])

    def _get_replica_view(self, replica: int) -> tuple[Optimizer, list[Variable]]:
        if self._buffers.strategy is tf.distribute.get_strategy():
            return self._optimizer, self._variables
        return optimizers.create_replica_view(self._optimizer, self._variables, replica)

    def _compute_norms(self, replica: int, indices: Sequence[int]) -> tf.Tensor:
        """A float64 vector. Each variable adds few ops, since compiling them takes time."""
        factors, terms = self._get_factors(replica), self._buffers.list_terms()
        # The norm of a single term is divided instead of its entries.
        norm_factor = factors.pop(PRIMARY_TERM) if terms == [PRIMARY_TERM] else 1.0
        gradients = [self._compute_gradient(replica, factors, terms, index) for index in indices]
        half_squares = [tf.cast(tf.nn.l2_loss(gradient), tf.float64) for gradient in gradients]
        stacked = tf.convert_to_tensor(half_squares, tf.float64)
        return tf.sqrt(2 * stacked) * tf.cast(norm_factor, tf.float64)

    def _compute_global_norm(self, replica: int) -> tf.Tensor:
        norms = self._compute_norms(replica, sorted(self._buffers.indices_with_gradients))
        return tf.cast(tf.sqrt(tf.reduce_sum(norms * norms)), tf.float32)

    def _compute_norm_and_rate(self, replica: int) -> tuple[tf.Tensor, tf.Tensor | None]:
        optimizer, _ = self._get_replica_view(replica)
        norm = self._compute_global_norm(replica)
        scale = optimizers.get_loss_scale(optimizer)
        return norm if scale is None else norm / scale, optimizers.get_learning_rate(optimizer)

    def _normalize_buffers(
        self, replica: int, indices: Collection[int], in_place: InPlaceUpdate | None
    ) -> None:
        factor = self._get_factors(replica)[PRIMARY_TERM]
        for index in self._select_reduced(replica, indices):
            self._buffers.multiply(GradientKey(PRIMARY_TERM, index), replica, factor, in_place)

    def _step(
        self,
        replica: int,
        indices: Collection[int],
        is_normalized: bool,
        in_place: InPlaceUpdate | None,
    ) -> None:
        buffers = self._buffers
        with tf.device(buffers.get(GradientCountsKey(), replica).device):
            optimizer, variables = self._get_replica_view(replica)
            factors = {} if is_normalized else self._get_factors(replica)
            compute_gradient = functools.partial(
                self._compute_gradient, replica, factors, buffers.list_terms()
            )
            means = {i: compute_gradient(i) for i in self._select_reduced(replica, indices)}
            values = dict(enumerate(self._get_gradient_norms(replica))) | means
            gradients = [
                tf.cast(values[index], variable.dtype) if index in indices else None
                for index, variable in enumerate(variables)
            ]
            if transform := self._get_transform():
                gradients = transform(self._variables, gradients)
            # First, since the full batch's forward pass would have written its state by now.
            buffers.run_update_hooks(replica)
            with contextlib.ExitStack() as stack:
                stack.enter_context(self._restrict_step(replica, optimizer))
                if in_place:
                    stack.enter_context(in_place.patch_step(optimizer))
                if self._random_state:
                    # Negative, so that it equals no micro-batch's position.
                    position = -1 - tf.cast(tf.identity(optimizer.iterations), tf.int64)
                    stack.enter_context(self._random_state.seed_random_ops(position, replica))
                if indices:
                    optimizers.apply_gradients(optimizer, gradients, variables)
            if in_place and not is_normalized:  # Or a global norm would keep all the means at once.
                for index, mean in means.items():
                    graphs.recompute_for_each_consumer(
                        mean, functools.partial(compute_gradient, index)
                    )

    def _step_compiled(self, replica: int, indices: Collection[int]) -> None:
        buffers, in_place = self._buffers, self._get_in_place_update()
        # To take norms and then scale by them, XLA would hold a copy of all the means.
        normalizes_first = (
            bool(in_place or optimizers.clips_by_norm(self._optimizer))
            and buffers.list_terms() == [PRIMARY_TERM]
            and not buffers.uses_stochastic_rounding
        )
        if normalizes_first:
            self._get_function(self._normalize_buffers, replica, indices, in_place)()
        self._get_function(self._step, replica, indices, normalizes_first, in_place)()

    def _get_function(self, method: Callable[..., Any], replica: int, *args: Any) -> Any:
        """`method`, traced once for each version."""
        if self._traced_version != (version := self.version):
            # Outdated traces would keep discarded buffers alive.
            self._functions, self._traced_version = {}, version
        is_sequential = self._get_in_place_update() is not None
        key = method.__name__, replica, is_sequential
        if key not in self._functions:
            device = get_replica_component(self._buffers.micro_batch_count, replica).device
            traced = trace_on_device(lambda: method(replica, *args), device, is_sequential)
            self._check_variables_are_local(traced.graph)
            self._functions[key] = traced
        return self._functions[key]

    def _check_variables_are_local(self, graph: tf.Graph) -> None:
        is_distributed = self._buffers.strategy.num_replicas_in_sync > 1
        if is_distributed and self._random_state and not graphs.is_on_one_device(graph):
            raise InputError(
                f"{type(self._optimizer).__name__} uses a variable that it does not hold in an "
                "attribute, a list or a dict, so each replica cannot step its own copy. Create it "
                "with `add_variable`."
            )
