"""The names that gin files can use without an `import`."""

import inspect
from types import ModuleType
from typing import Any

import gin

from tfga import api
from tfga.compat.keras2 import keras_adapter
from tfga.tasks import classes, contrastive, corpus, mnist, sampling, tiny_lm
from tfga.tasks.pretrained import image_classifier, language_model, presets, text_classifier

# By gin module and name. Users' configs and each saved `config.gin` contain both, so neither
# changes when the Python object is renamed or moved. The tasks' names are long, so that a user's
# `model` or `loss_fn` is not ambiguous.
GIN_NAMES: dict[str, dict[str, Any]] = {
    "tfga": {
        "CoupledLoss": api.CoupledLoss,
        "Saving": api.Saving,
        "Trainer": api.Trainer,
        "Tuning": api.Tuning,
        "Validation": api.Validation,
        "batch_steps": api.batch_steps,
        "batch_warmup": api.batch_warmup,
    },
    "tfga.tasks.classes": {
        "class_loss": classes.class_loss,
    },
    "tfga.tasks.contrastive": {
        "encode_halves": contrastive.encode_halves,
        "halves_corpus": contrastive.halves_corpus,
        "halves_encoder": contrastive.halves_encoder,
        "halves_loss": contrastive.halves_loss,
    },
    "tfga.tasks.mnist": {
        "image_cnn": mnist.image_cnn,
        "image_corpus": mnist.image_corpus,
        "image_mlp": mnist.image_mlp,
    },
    "tfga.tasks.pretrained": {
        "augment_hub_image": image_classifier.augment_hub_image,
        "hub_classifier": text_classifier.hub_classifier,
        "hub_classifier_corpus": text_classifier.hub_classifier_corpus,
        "hub_classifier_loss": text_classifier.hub_classifier_loss,
        "hub_image_classifier": image_classifier.hub_image_classifier,
        "hub_image_corpus": image_classifier.hub_image_corpus,
        "hub_lm": language_model.hub_lm,
        "hub_lm_corpus": language_model.hub_lm_corpus,
        "hub_lm_loss": language_model.hub_lm_loss,
        "save_corpus_labels": classes.save_corpus_labels,
        "save_hub_preset": presets.save_hub_preset,
    },
    "tfga.tasks.sampling": {
        "count_updates": sampling.count_updates,
        "count_warmup_updates": sampling.count_warmup_updates,
        "get_prediction_settings": corpus.get_prediction_settings,
        "held_out_examples": sampling.held_out_examples,
        "shuffled_epochs": sampling.shuffled_epochs,
    },
    "tfga.tasks.tiny_lm": {
        "byte_corpus": tiny_lm.byte_corpus,
        "byte_transformer": tiny_lm.byte_transformer,
        "next_byte_loss": tiny_lm.next_byte_loss,
        "print_byte_sample": tiny_lm.print_byte_sample,
    },
}


def _register_classes(module: ModuleType, prefix: str) -> None:
    for name, cls in inspect.getmembers(module, inspect.isclass):
        if hasattr(cls, "get_config") and not name.startswith("_"):
            gin.register(name, module=prefix)(cls)


def register_configurables() -> None:
    for module, configurables in GIN_NAMES.items():
        for name, configurable in configurables.items():
            gin.register(name, module=module)(configurable)
    for prefix, optimizer_module in keras_adapter.list_optimizer_modules().items():
        _register_classes(optimizer_module, prefix)
