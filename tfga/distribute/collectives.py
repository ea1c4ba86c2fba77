"""Reducing and broadcasting replica-local variables, in place and with few copies in flight."""

import collections
import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from tfga.compat.coordination import get_replica_id
from tfga.compat.devices import Communication
from tfga.compat.graphs import write_rows
from tfga.distribute.ring import Ring

# Transfers overlap, but each holds several copies of its message.
_MESSAGES_IN_FLIGHT = 3


class Transfer(NamedTuple):
    """The calling replica's component of a variable, and the dtype to send it in.

    Attributes:
        owner: the replica that takes the sum or has the value, if it is only one.
    """

    component: tf.Variable
    dtype: tf.DType
    owner: int = 0


class Channel(NamedTuple):
    """Smaller variables share a message, and larger ones take several."""

    communication: Communication
    message_bytes: int


def all_reduce_in_place(transfers: Sequence[Transfer], channel: Channel) -> None:
    """Replaces each component with the sum over all replicas, which list them in one order."""
    options = tf.distribute.experimental.CommunicationOptions(implementation=channel.communication)
    context = tf.distribute.get_replica_context()
    _stream_variables(
        transfers, channel, lambda x: context.all_reduce("SUM", x, options), _assign_component
    )


def reduce_to_owners(transfers: Sequence[Transfer], channel: Channel) -> list[tf.Operation]:
    """Gives each owner the sum. Returns ops that some op with an effect must depend on."""
    return _pass_around_ring(transfers, channel, is_reduction=True)


def broadcast_from_owners(transfers: Sequence[Transfer], channel: Channel) -> list[tf.Operation]:
    """Gives all replicas the owner's value. Returns ops as `reduce_to_owners` does."""
    return _pass_around_ring(transfers, channel, is_reduction=False)


def _pass_around_ring(
    transfers: Sequence[Transfer], channel: Channel, is_reduction: bool
) -> list[tf.Operation]:
    ring, replica_id, last_ops = Ring(), get_replica_id(tf.distribute.get_strategy()), []
    for owner in sorted({transfer.owner for transfer in transfers}):
        first_id = owner + 1 if is_reduction else owner
        last_ops += _stream_variables(
            [transfer for transfer in transfers if transfer.owner == owner],
            channel,
            functools.partial(ring.pass_value, first_id=first_id, is_reduction=is_reduction),
            _assign_component if (owner == replica_id) == is_reduction else None,
        )
    return last_ops


def _assign_component(component: tf.Variable, value: tf.Tensor) -> tf.Operation:
    return component.assign(value, read_value=False)


def _stream_variables(
    transfers: Sequence[Transfer],
    channel: Channel,
    exchange: Callable[[tf.Tensor], tf.Tensor],
    store: Callable[[tf.Variable, tf.Tensor], tf.Operation] | None,
) -> list[tf.Operation]:
    """Stores `exchange(message)` for the values. Each message waits for an earlier one."""
    in_flight: collections.deque[tf.Operation] = collections.deque(maxlen=_MESSAGES_IN_FLIGHT)

    def wait_for_capacity() -> contextlib.AbstractContextManager[None]:
        return tf.control_dependencies([in_flight[0]] if len(in_flight) == in_flight.maxlen else [])

    for pack in _create_packs(transfers, channel.message_bytes):
        components, dtype = [transfer.component for transfer in pack], pack[0].dtype
        with wait_for_capacity():
            values = [tf.reshape(tf.cast(x.value(), dtype), [-1]) for x in components]
        flat = result = tf.concat(values, 0)
        size, step = flat.shape[0], channel.message_bytes // dtype.size
        if len(pack) > 1 or size is None or size <= step:
            result = exchange(flat)
            in_flight.append(result)
        else:
            for start in range(0, size, step):
                with wait_for_capacity():
                    message = flat[start : start + step]
                received = tf.ensure_shape(exchange(message), message.shape)
                # The first of these copies the variable, and the others write into that copy.
                result = write_rows(result, start, received) if store else received
                in_flight.append(result)
        if store:
            parts = [result]
            if len(pack) > 1:
                parts = tf.split(parts[0], [tf.size(value) for value in values])
            stored = [
                store(x, tf.cast(tf.reshape(part, _get_shape(x)), x.dtype))
                for x, part in zip(components, parts, strict=True)
            ]
            in_flight[-1] = result if tf.executing_eagerly() else tf.group(stored)
    return list(in_flight)


def _get_shape(component: tf.Variable) -> tf.TensorShape | tf.Tensor:
    return component.shape if component.shape.is_fully_defined() else tf.shape(component)


def _create_packs(transfers: Sequence[Transfer], pack_bytes: int) -> list[list[Transfer]]:
    packs: list[list[Transfer]] = []
    open_packs: dict[tf.DType, list[Transfer]] = {}
    byte_counts: dict[tf.DType, int] = {}
    for transfer in transfers:
        dtype = transfer.dtype
        byte_count = (transfer.component.shape.num_elements() or 0) * dtype.size
        if byte_count >= pack_bytes:  # Alone, it needs no copy.
            packs.append([transfer])
            continue
        if byte_counts.get(dtype, pack_bytes) >= pack_bytes:
            open_packs[dtype], byte_counts[dtype] = [], 0
            packs.append(open_packs[dtype])
        open_packs[dtype].append(transfer)
        byte_counts[dtype] += byte_count
    return packs
