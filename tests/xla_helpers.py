"""Training under XLA and comparing the update with the full batch."""

from unittest import mock

import tensorflow as tf

import tfga
from tests import reference
from tests.reference import assert_all_close, compute_scalar_loss
from tfga.devices.cpu.policy import CpuPolicy


def create_xla_tuning(**options):
    return tfga.Tuning(jit_compile=True, **options)


def check_xla_update(
    create_model_and_optimizer, inputs, micro_batch_size, spec=None, **tuning_options
):
    """Compares one update under XLA with the full-batch update. Returns the graph's ops."""
    (model, optimizer), expected = create_model_and_optimizer(), create_model_and_optimizer()
    trainer = tfga.Trainer(
        model,
        optimizer,
        compute_scalar_loss,
        len(inputs),
        micro_batch_size,
        tuning=create_xla_tuning(**tuning_options),
    )
    spec = spec or tf.TensorSpec(inputs.shape[1:])
    with mock.patch.object(CpuPolicy, "rewrite_op", side_effect=CpuPolicy().rewrite_op) as spy:
        trainer.train(tf.data.Dataset.from_generator(lambda: iter(inputs), output_signature=spec))
    reference.apply_full_batch_update(*expected, compute_scalar_loss, inputs)
    assert trainer.choices.jit_compile
    assert_all_close(model, expected[0])
    return [call.args[0] for call in spy.call_args_list]
