"""A keras-hub task under `prepare`."""

import keras
import keras_hub

import tfga
from tests.compiled_models import assert_same_logs
from tests.reference import assert_all_close


def test_a_prepared_task_with_its_preprocessor_matches_stock_fit():
    texts = [" ".join(["the cat sat"] * (1 + n % 3)) + f" {n}" for n in range(9)]
    preprocessor = keras_hub.models.CausalLMPreprocessor.from_preset(
        "hf://distilbert/distilgpt2", sequence_length=32
    )

    def fit_model(prepare):
        keras.utils.set_random_seed(1)
        size = preprocessor.tokenizer.vocabulary_size()
        backbone = keras_hub.models.GPT2Backbone(size, 1, 2, 8, 16, 0.0, 32)
        model = keras_hub.models.GPT2CausalLM(backbone, preprocessor)
        model.compile(keras.optimizers.SGD(0.5))
        history = prepare(model).fit(texts, None, 8, epochs=2, verbose=0, validation_data=(texts,))
        return model, history.history

    model, history = fit_model(lambda model: tfga.prepare(model, 3))
    expected, expected_history = fit_model(lambda model: model)
    assert_all_close(model, expected)
    assert_same_logs([history], [expected_history])
    assert model.train_function.runner.computation.example_spec.padding
