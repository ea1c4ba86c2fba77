"""The step of a compiled Keras model as an `Objective`, for `fit` and for `Trainer`."""
