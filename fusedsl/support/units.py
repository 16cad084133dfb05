"""Bytes and seconds, as people read them."""

_BYTES = ("B", "KiB", "MiB", "GiB", "TiB")


def shown_bytes(count: float) -> str:
    power = min(len(_BYTES) - 1, max(0, int(count).bit_length() - 1) // 10)
    return f"{_three_digits(count / 1024**power)} {_BYTES[power]}"


def shown_seconds(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{_three_digits(seconds * scale)} {unit}"


def _three_digits(number: float) -> str:
    return f"{number:.0f}" if number >= 100 else f"{number:.3g}"
