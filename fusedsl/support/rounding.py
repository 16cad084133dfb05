"""Arithmetic on counts and sizes that are plain integers."""


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def next_power_of_two(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def clamp(number: int, low: int, high: int) -> int:
    return min(max(number, low), high)
