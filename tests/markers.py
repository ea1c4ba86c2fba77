"""Markers that select a test's topologies and Keras version."""

import pytest

from tests.reference import IS_KERAS_3

on = pytest.mark.on
distributed = pytest.mark.distributed
requires_keras_3 = pytest.mark.skipif(not IS_KERAS_3, reason="needs Keras 3")
