"""The pretrained workloads in Transformers, with its length grouping and Accelerate."""

import numpy as np
import torch
import transformers
from transformers.trainer_pt_utils import get_length_grouped_indices

from benchmark import pytorch, workloads

_IGNORED_LABEL = -100


def _group_by_length(workload: workloads.Workload) -> list[tuple[np.ndarray, ...]]:
    """As its `Trainer` does, which sorts runs of up to 50 whole batches."""
    size, batch_size = workload.micro_batch_size, workload.micro_batch_size * workload.steps
    columns = workloads.generate_examples(workload, workload.updates_per_epoch * batch_size)
    torch.manual_seed(0)
    order = get_length_grouped_indices([len(row) for row in columns[0]], batch_size, 50)
    return workloads.stack_micro_batches([[rows[i] for i in order] for rows in columns], size)


def create_transformers_loop(workload: workloads.Workload):
    name = workloads.PRESETS[workload.architecture].removeprefix("hf://")
    if workload.predicts_tokens:
        model = transformers.AutoModelForCausalLM.from_pretrained(name)
    else:
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            name, num_labels=workloads.CLASS_COUNT
        )

    def compute_loss(model, tokens, labels):
        inputs = {"input_ids": tokens, "attention_mask": tokens > 0}
        if not workload.predicts_tokens:
            return model(**inputs, labels=labels).loss
        labels = labels.masked_fill(labels == 0, _IGNORED_LABEL)
        return model(**inputs, labels=labels, shift_labels=labels, use_cache=False).loss

    batches = [tuple(map(pytorch.convert_to_tensor, x)) for x in _group_by_length(workload)]
    return pytorch.create_loop(workload, model.train(), compute_loss, batches)
