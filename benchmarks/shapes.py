"""Workloads whose shapes need schedules of their own on a GPU."""

from workloads import Workload, rows_of, softmax


def unit_vectors(xp, points):
    return points / xp.sqrt(xp.sum(points * points, axis=-1, keepdims=True))


def box_blur(xp, image):
    down, along = image.shape[0] - 2, image.shape[1] - 2
    return sum(image[i : i + down, j : j + along] for i in range(3) for j in range(3)) / 9


def wave_step_periodic(xp, now, before):
    around = sum(xp.roll(now, shift, axis) for shift in (1, -1) for axis in (0, 1, 2))
    return 2 * now - before + 0.1 * (around - 6 * now)


def join_features(xp, left, right):
    return xp.concatenate([left * left, right + 1], axis=1)


def running_energy(xp, x):
    return xp.cumsum((x * x).reshape(-1), axis=0)


def fifth_power(xp, x):
    return xp.exp(-(xp.abs(x) ** 1.7)) * x**5


SHAPES = {
    "softmax_vocabulary": Workload(softmax, rows_of((128000,))),
    "unit_vectors": Workload(unit_vectors, rows_of((3,))),
    "box_blur": Workload(box_blur, rows_of((4096,))),
    "wave_step_periodic": Workload(wave_step_periodic, rows_of((64, 512), matrices=2)),
    "join_features": Workload(join_features, rows_of((384,), matrices=2)),
    "running_energy": Workload(running_energy, rows_of((1024,))),
    "powers_double": Workload(fifth_power, rows_of((1024,), dtype="float64")),
}
