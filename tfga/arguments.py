"""Validating and normalizing the values of arguments."""

import numbers
from typing import Any

from tfga.errors import InputError


def validate_integer(name: str, value: Any, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < minimum:
        raise InputError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    return int(value)


def validate_boolean(name: str, value: Any) -> bool:
    if isinstance(value, str) or value not in (False, True):
        raise InputError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def is_bfloat16(name: str, dtype: Any) -> bool:
    """Validates a choice of precision. None stands for the default, float32 or wider."""
    if dtype not in (None, "float32", "bfloat16"):
        raise InputError(f"{name} must be 'float32' or 'bfloat16', not {dtype!r}.")
    return dtype == "bfloat16"


def normalize_integer_fields(options: Any, *names: str) -> None:
    """Validates the optional fields of a frozen dataclass, and converts NumPy integers."""
    for name in names:
        if (value := getattr(options, name)) is not None:
            label = f"{type(options).__name__}.{name}"
            object.__setattr__(options, name, validate_integer(label, value))
