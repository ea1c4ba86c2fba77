"""Finding out which loss a `train_step` gives each optimizer, without running either."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfga.accumulation.update import GradientTransform
from tfga.compat import graphs, layers, optimizers
from tfga.compat.optimizers import Optimizer
from tfga.compat.patching import patch_method
from tfga.compat.subgraphs import (
    copy_expressions,
    find_descendants,
    get_op_index,
    is_copyable,
    mark_position,
    observe_tapes,
)
from tfga.compat.variables import (
    Variable,
    get_distributed_variable,
    get_replica_component,
    get_variable_name,
    unwrap_variable,
)
from tfga.errors import InputError

_REMEDY = (
    "Give each optimizer the result of one `tape.gradient` call, changed by pure functions of "
    "it alone."
)


class _GradientCall(NamedTuple):
    """`stand_ins` are what the step got as the gradients, by the `id` of their variable."""

    loss: tf.Tensor
    stop_gradients: list[tf.Tensor]
    stand_ins: dict[int, tf.Tensor]


class Application(NamedTuple):
    """One call of an optimizer's `apply`.

    Attributes:
        stop_gradients: tensors that were computed outside the tape.
        transform: what the step does between the gradient and `apply`, such as clipping. It takes
            the variables and their gradients, and returns the new gradients.
    """

    optimizer: Optimizer
    variables: list[Variable]
    loss: Any = None
    stop_gradients: Sequence[tf.Tensor] = ()
    transform: GradientTransform | None = None


def list_optimizers(model: keras.Model) -> list[Optimizer]:
    """Those that the model or a layer holds in an attribute, a list or a dict."""
    held: list[Any] = []
    for value in (value for layer in layers.list_layers(model) for value in vars(layer).values()):
        value = list(value.values()) if isinstance(value, dict) else value
        held += value if isinstance(value, list | tuple) else [value]
    return list({id(x): x for x in held if isinstance(x, keras.optimizers.Optimizer)}.values())


def _get_variable_id(variable: Variable) -> int:
    return id(get_distributed_variable(unwrap_variable(variable)))


class GradientRecorder:
    """Intercepts the tapes and the optimizers of one traced step."""

    def __init__(self, model: keras.Model) -> None:
        self._model, self._graph = model, tf.compat.v1.get_default_graph()
        self._toggles: dict[tf.GradientTape, list[int]] = {}
        self._calls: list[_GradientCall] = []
        self._applied_at: list[int] = []
        self.applications: list[Application] = []

    @contextlib.contextmanager
    def intercept_calls(self) -> Iterator[None]:
        def record_toggle(tape: tf.GradientTape) -> None:
            if tf.compat.v1.get_default_graph() is self._graph:
                self._toggles.setdefault(tape, []).append(mark_position())

        with contextlib.ExitStack() as stack:
            stack.enter_context(observe_tapes(record_toggle))
            stack.enter_context(patch_method(tf.GradientTape, "gradient", self._record_gradient))
            for optimizer in list_optimizers(self._model):
                hooks: dict[str, Callable[..., Any]] = {
                    "apply": functools.partial(self._record_apply, optimizer),
                    "apply_gradients": functools.partial(self._record_pairs, optimizer),
                    "scale_loss": lambda _, loss: loss,  # The engine scales each term.
                }
                for name, hook in hooks.items():
                    stack.enter_context(patch_method(optimizer, name, hook))
            yield

    def _record_gradient(
        self, original: Any, tape: tf.GradientTape, target: Any, sources: Any, *args: Any, **kw: Any
    ) -> Any:
        variables = tf.nest.flatten(sources)
        is_by_variables = all(isinstance(x, tf.Variable | keras.Variable) for x in variables)
        if not is_by_variables or tf.compat.v1.get_default_graph() is not self._graph:
            return original(tape, target, sources, *args, **kw)  # As for a gradient penalty.
        if (args and args[0] is not None) or kw.get("output_gradients") is not None:
            raise InputError(f"`train_step` passes `output_gradients` to its tape. {_REMEDY}")
        losses = [tf.reduce_sum(x) if x.shape.rank != 0 else x for x in tf.nest.flatten(target)]
        stand_ins = [tf.identity(tf.zeros(x.shape, x.dtype)) for x in variables]
        by_id = dict(zip(map(_get_variable_id, variables), stand_ins, strict=True))
        loss = sum(losses[1:], losses[0])
        self._calls.append(_GradientCall(loss, self._find_unrecorded_inputs(tape), by_id))
        return tf.nest.pack_sequence_as(sources, stand_ins)

    def _find_unrecorded_inputs(self, tape: tf.GradientTape) -> list[tf.Tensor]:
        """What enters the tape's ops from others, and so gets no gradient."""
        toggles, ops = self._toggles.get(tape, []), self._graph.get_operations()
        recorded = {op for op in ops if sum(get_op_index(op) > x for x in toggles) % 2}
        return [
            tensor
            for op in recorded
            for tensor in op.inputs
            if tensor.op not in recorded and tensor.dtype.is_floating
        ]

    def _record_pairs(self, optimizer: Optimizer, _: Any, grads_and_vars: Any) -> Any:
        """Skips an override of `apply_gradients`, which gets the whole window's gradient later."""
        self._record_apply(optimizer, None, *zip(*grads_and_vars, strict=True))
        return optimizer.iterations

    def _record_apply(
        self, optimizer: Optimizer, _: Any, grads: Any, trainable_variables: Any = None
    ) -> None:
        if any(optimizer is application.optimizer for application in self.applications):
            raise InputError(f"`train_step` applies {optimizer.name!r} twice. {_REMEDY}")
        variables = trainable_variables or optimizers.get_built_variables(optimizer)
        pairs = [(v, tf.convert_to_tensor(g)) for v, g in zip(variables, grads) if g is not None]  # noqa: B905
        if not pairs or tf.compat.v1.get_default_graph() is not self._graph:
            raise InputError(f"`train_step` gives {optimizer.name!r} no gradient. {_REMEDY}")
        gradients = {_get_variable_id(variable): gradient for variable, gradient in pairs}
        call = self._find_source(optimizer, gradients)
        is_unchanged = all(call.stand_ins[key] is value for key, value in gradients.items())
        transform = (
            None if is_unchanged else functools.partial(_transform_gradients, call, gradients)
        )
        variables = [variable for variable, _ in pairs]
        self.applications.append(
            Application(optimizer, variables, call.loss, call.stop_gradients, transform)
        )
        self._applied_at.append(mark_position())

    def _find_source(self, optimizer: Optimizer, gradients: dict[int, tf.Tensor]) -> _GradientCall:
        for call in self._calls:
            stand_ins = {x.op for key, x in call.stand_ins.items() if key in gradients}
            if gradients.keys() <= call.stand_ins.keys() and self._is_pure(gradients, stand_ins):
                return call
        raise InputError(
            f"`train_step` gives {optimizer.name!r} gradients that cannot be summed. {_REMEDY}"
        )

    def _is_pure(self, gradients: dict[int, tf.Tensor], leaves: set[tf.Operation]) -> bool:
        """Whether the gradients are computed from `leaves` and constants alone."""
        others = {x.op for call in self._calls for x in call.stand_ins.values()} - leaves
        pending, visited = [gradient.op for gradient in gradients.values()], set(leaves)
        while pending:
            if (op := pending.pop()) not in visited:
                if op in others or not is_copyable(op):
                    return False
                visited.add(op)
                pending += [tensor.op for tensor in op.inputs]
        return True

    def check_weights_are_not_used_again(self) -> None:
        """Whatever follows an update would need that update to cover the whole batch first."""
        placeholders = {id(handle): inner for handle, inner in self._graph.captures}
        for application, applied_at in zip(self.applications, self._applied_at, strict=True):
            for variable in application.variables:
                handle = placeholders.get(id(get_replica_component(variable).handle))
                uses = () if handle is None else handle.consumers()
                if any(get_op_index(op) > applied_at for op in uses):
                    raise InputError(
                        f"`train_step` uses {get_variable_name(variable)}, which "
                        f"{application.optimizer.name!r} has just updated. Compute all losses and "
                        "metrics before the first `apply`. Clip weights with a constraint, and "
                        "average them with `use_ema` or in a callback's `on_train_batch_end`."
                    )

    def check_stand_ins_are_unused(
        self, metric_results: Sequence[tf.Tensor], recorded: Sequence[tf.Tensor]
    ) -> None:
        """The step's gradients and `metric_results` stand in for values of the whole batch.

        Args:
            recorded: the tensors that its metrics and logs are computed from.
        """
        gradients = [x for call in self._calls for x in call.stand_ins.values()]
        used = {x.op for x in [*recorded, *(application.loss for application in self.applications)]}
        for stand_ins, message in [
            (gradients, f"uses its gradients for more than an optimizer that it holds. {_REMEDY}"),
            (
                metric_results,
                "uses a metric's result for more than its logs. Keep that state in a "
                "variable of the model.",
            ),
        ]:
            users = find_descendants(stand_ins) | {x.op for x in stand_ins}
            if users & used or any(graphs.is_stateful(op.type) for op in users):
                raise InputError(f"The model's step {message}")


def _transform_gradients(
    call: _GradientCall,
    outputs: dict[int, tf.Tensor],
    variables: Sequence[Variable],
    gradients: list[Any],
) -> list[Any]:
    keys = list(map(_get_variable_id, variables))
    actual = {key: x for key, x in zip(keys, gradients, strict=True) if x is not None}
    leaves = {call.stand_ins[key].ref(): gradient for key, gradient in actual.items()}
    results = copy_expressions([outputs[key] for key in actual], leaves)
    return list(map(dict(zip(actual, results, strict=True)).get, keys))
