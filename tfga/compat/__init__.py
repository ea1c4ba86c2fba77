"""Every private name of Keras and TensorFlow that tfga relies on."""
