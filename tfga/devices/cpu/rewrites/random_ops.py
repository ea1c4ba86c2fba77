"""Random numbers. The generator that XLA selects can take 40 times as long as ThreeFry."""

import tensorflow as tf

from tfga.compat.graphs import add_barrier


def rewrite_random_op(op: tf.Operation) -> tf.Tensor | None:
    shape, key, counter, algorithm = op.inputs
    if tf.get_static_value(algorithm) != tf.random.Algorithm.AUTO_SELECT.value:
        return None
    raw_op, dtype = getattr(tf.raw_ops, op.type), op.outputs[0].dtype
    threefry = tf.random.Algorithm.THREEFRY.value
    return add_barrier(raw_op(shape=shape, key=key, counter=counter, alg=threefry, dtype=dtype))
