"""The functions behind the stored files. Pickles name them and tuning files hash them: change none."""

import numpy as np

from fusedsl import fuse


def scaled(x, factor=2.0):
    return x * factor + 1


@fuse
def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def standardise(x):
    return (x - x.mean(0)) / x.std(0)


def turned(x):
    return x + x.T


def running(x):
    return np.cumsum(x * x, -1)


def smoothed(x):
    return (x[2:, 1:-1] + x[:-2, 1:-1] + x[1:-1, 2:] + x[1:-1, :-2]) ** 3


def joined(x):
    return np.concatenate([np.roll(x, 1, 1) - x, np.abs(x) ** 2.5], 1)


class Layer:
    gain = 3.0

    @fuse
    def apply(self, x):
        return np.tanh(x) * self.gain


TUNED = [scaled, softmax.__wrapped__, standardise, turned, running, smoothed, joined]
SHAPE = (96, 96)
