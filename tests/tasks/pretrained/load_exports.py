"""Loads each export of a run without tfga, and saves its outputs for some inputs.

Arguments: `model_dir`, the task's class, the preset that the run started from, a JSON list of
inputs, and the `.npz` file to write.
"""

import json
import pathlib
import sys

if __name__ == "__main__":
    sys.modules["tfga"] = None  # Importing it now fails.
    import keras
    import keras_hub
    import numpy as np

    model_dir, task = pathlib.Path(sys.argv[1]), getattr(keras_hub.models, sys.argv[2])
    models = {"keras": keras.models.load_model(model_dir / "model.keras")}
    keras.config.set_dtype_policy(models["keras"].dtype_policy)
    models["preset"] = task.from_preset(str(model_dir / "preset"))
    if (model_dir / "adapter.lora.h5").exists():
        has_head = (model_dir / "head.weights.h5").exists()
        options = {"num_classes": models["keras"].num_classes} if has_head else {}
        models["adapter"] = model = task.from_preset(sys.argv[3], **options)
        model.backbone.load_lora_weights(model_dir / "adapter.lora.h5")
        if has_head:
            model.load_task_weights(model_dir / "head.weights.h5")
    inputs, outputs = json.loads(sys.argv[4]), {}
    for name, model in models.items():
        if task is keras_hub.models.CausalLM:
            tokens = np.array([model.preprocessor.tokenizer(inputs)[0]])
            features = {"token_ids": tokens, "padding_mask": np.ones_like(tokens)}
            outputs["tokens"] = tokens[0]
        else:
            features = model.preprocessor(
                inputs if isinstance(inputs[0], str) else np.uint8(inputs)
            )
        outputs[name] = keras.ops.cast(model(features), "float32")
    np.savez(sys.argv[5], **outputs)
