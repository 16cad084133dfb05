"""The exceptions and warnings of our own. Everything else raises what NumPy raises."""


class FusionError(RuntimeError):
    """`strict=True` met something that cannot be fused, or a schedule is illegal."""


class DeviceMismatchError(ValueError):
    """One operation got arrays that live on different devices."""


class FusionWarning(UserWarning):
    """The result is right, but it was reached by a slow path."""
