"""The workloads' models in Keras, for any backend."""

import keras

from benchmark.workloads import (
    CLASS_COUNT,
    PRESETS,
    WORD_VOCABULARY_SIZES,
    Workload,
    get_dense_widths,
)


def create_loss(workload: Workload):
    ignored = 0 if workload.predicts_tokens and workload.is_padded else None
    return keras.losses.SparseCategoricalCrossentropy(True, ignore_class=ignored)


def _load_pretrained_model(architecture: str):
    import keras_hub

    if architecture == "roberta":
        model = keras_hub.models.TextClassifier.from_preset(
            PRESETS[architecture], num_classes=CLASS_COUNT
        )
    else:
        model = keras_hub.models.CausalLM.from_preset(PRESETS[architecture])
    tokens = keras.Input([None], dtype="int32")
    mask = keras.ops.cast(tokens > 0, "int32")
    return keras.Model(tokens, model({"token_ids": tokens, "padding_mask": mask}))


class PositionEmbedding(keras.layers.Layer):
    def __init__(self, length: int, width: int) -> None:
        super().__init__()
        self.table = self.add_weight((length, width), "random_normal")

    def call(self, inputs):
        return inputs + self.table[: keras.ops.shape(inputs)[1]]


def _build_language_model(workload: Workload):
    """GPT-2, with its tied output projection, or a BERT encoder with a classifier."""
    layers, width, is_causal = keras.layers, workload.width, workload.architecture == "gpt2"
    tokens = keras.Input([None if workload.is_padded else workload.length], dtype="int32")
    mask = None if is_causal else keras.ops.expand_dims(tokens > 0, 1)
    embedding = layers.ReversibleEmbedding(WORD_VOCABULARY_SIZES[workload.architecture], width)
    x = layers.Dropout(workload.dropout)(
        PositionEmbedding(workload.length, width)(embedding(tokens))
    )

    def apply_attention(x):
        attention = layers.MultiHeadAttention(width // 64, 64, dropout=workload.dropout)
        return attention(x, x, attention_mask=mask, use_causal_mask=is_causal)

    def feed_forward(x):
        return layers.Dense(width)(layers.Dense(4 * width, "gelu")(x))

    for sublayer in [apply_attention, feed_forward] * workload.depth:
        normalize, drop = layers.LayerNormalization(), layers.Dropout(workload.dropout)
        x = x + drop(sublayer(normalize(x))) if is_causal else normalize(x + drop(sublayer(x)))
    if is_causal:
        return keras.Model(tokens, embedding(layers.LayerNormalization()(x), reverse=True))
    return keras.Model(tokens, layers.Dense(CLASS_COUNT)(x[:, 0]))


def build_model(workload: Workload, shape: tuple[int | None, ...]):
    layers, architecture, width = keras.layers, workload.architecture, workload.width
    keras.utils.set_random_seed(0)
    if workload.is_mixed_precision:
        keras.mixed_precision.set_global_policy("mixed_bfloat16")
    if architecture == "resnet":
        images = keras.Input(shape, dtype="uint8")
        resnet = keras.applications.ResNet50(
            weights=None, input_shape=shape, classifier_activation=None
        )
        return keras.Model(images, resnet(layers.Rescaling(1 / 255)(images)))
    if architecture in WORD_VOCABULARY_SIZES:
        return _build_language_model(workload)
    if architecture in PRESETS:
        return _load_pretrained_model(architecture)

    def apply_dropout(x):
        return layers.Dropout(workload.dropout)(x) if workload.dropout else x

    inputs = x = keras.Input(
        (None,) if workload.is_padded else shape,
        dtype="int32" if architecture in ("transformer", "embedding", "text") else None,
    )
    if architecture == "cnn":
        for level in range(workload.depth):
            if workload.has_batch_norm:
                x = layers.Conv2D(width << level, 3, use_bias=False)(x)
                x = layers.ReLU()(layers.BatchNormalization()(x))
            else:
                x = layers.Conv2D(width << level, 3, activation="relu")(x)
            x = layers.MaxPooling2D()(x)
        x = apply_dropout(layers.Flatten()(x))
    elif architecture == "embedding":
        x = layers.GlobalAveragePooling1D()(layers.Embedding(workload.length, width)(x))
        x = apply_dropout(x)
    elif architecture in ("transformer", "text"):
        embedding_class = layers.ReversibleEmbedding if workload.is_tied else layers.Embedding
        embedding = embedding_class(workload.vocabulary_size, width)
        x = embedding(x)
        for _ in range(workload.depth):
            normed = layers.LayerNormalization()(x)
            x += layers.MultiHeadAttention(4, width // 4, dropout=workload.dropout)(
                normed, normed, use_causal_mask=architecture == "text"
            )
            hidden = layers.Dense(4 * width, "gelu")(layers.LayerNormalization()(x))
            hidden = layers.Dense(width)(hidden)
            x += apply_dropout(hidden)
        if workload.is_tied:
            return keras.Model(inputs, embedding(x, reverse=True))
        if architecture == "text":
            return keras.Model(inputs, layers.Dense(workload.vocabulary_size)(x))
        x = layers.GlobalAveragePooling1D()(x)
    else:
        for units in get_dense_widths(workload):
            x = apply_dropout(layers.Dense(units, "relu")(x))
    return keras.Model(inputs, layers.Dense(CLASS_COUNT)(x))
