"""Access to private attributes, which a release of Keras or TensorFlow may remove."""

from typing import Any

import keras
import tensorflow as tf


def get_private_attribute(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError:
        raise RuntimeError(
            f"tfga relies on `{name}` of {getattr(owner, '__name__', type(owner).__name__)}, which "
            f"Keras {keras.__version__} with TensorFlow {tf.__version__} lacks. "
            "Upgrade tfga, or install the versions that its README lists."
        ) from None
