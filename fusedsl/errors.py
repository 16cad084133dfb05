"""The exceptions and warnings of our own. Everything else raises what NumPy raises."""

import warnings
from typing import TypeVar

_Subject = TypeVar("_Subject")


class FusionError(RuntimeError):
    """`strict=True` met something that cannot be fused, or a schedule is illegal."""


class DeviceMismatchError(ValueError):
    """One operation got arrays that live on different devices."""


class FusionWarning(UserWarning):
    """The result is right, but it was reached by a slow path."""


def warn_once(subject: _Subject, warned_about: set[_Subject], message: str) -> None:
    """The warning points to the caller of the function that calls this."""
    if subject not in warned_about:
        warned_about.add(subject)
        warnings.warn(message, FusionWarning, stacklevel=3)
