"""Seeing a cloud of points from outside."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.spatial import KDTree

from fastatlas.topology.persistence import Floats, Integers

_FLAT = 0.15  # a cloud is flat when its third axis is under this share of its second
_ROUND = 0.85  # and round when its second is over this share of its first
_NEIGHBOURS = 12  # on the page, among which something in front of a point is looked for
_HIDING_DEPTH = 0.15  # the share of the cloud's depth at which a point counts as hidden


def _camera(turn: float, elevation: float) -> Floats:
    """[3, 3], whose columns point across, up and toward the viewer."""
    across, away = np.array([[np.cos(turn), np.sin(turn), 0], [-np.sin(turn), np.cos(turn), 0]])
    top = np.array([0, 0, 1])
    sin, cos = np.sin(np.radians(elevation)), np.cos(np.radians(elevation))
    return np.column_stack([across, away * sin + top * cos, top * sin - away * cos])


def _area(polygon: Floats) -> float:
    x, y = polygon[:, 0], polygon[:, 1]
    return float(abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2)


def view(points: Floats, loops: Sequence[Integers], elevation: float) -> Floats:
    """The points [N, D] as [N, 3]: across, up and toward a viewer above the two leading principal axes.

    A flat cloud is seen face on. A round one is turned so that none of `loops` is seen edge on.
    """
    points = points - points.mean(0)
    if points.shape[1] > 2:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            axes = torch.svd_lowrank(torch.from_numpy(points), min(12, *points.shape), niter=5)[2]
        points = points @ axes[:, :3].numpy()
    points = np.pad(points, ((0, 0), (0, 3 - points.shape[1])))
    first, second, third = points.std(0)
    if third <= _FLAT * second:
        return np.pad(points[:, :2], ((0, 0), (0, 1)))
    turns = np.linspace(0, 2 * np.pi, 24 if second > _ROUND * first else 1, endpoint=False)
    cameras = [_camera(turn, elevation) for turn in turns]
    openness = [min((_area(points[loop] @ camera) for loop in loops), default=0) for camera in cameras]
    return points @ cameras[int(np.argmax(openness))]


def visibility(seen: Floats) -> Floats:
    """[N] for a `view`: 1 for a point with nothing in front of it, and toward 0 for a hidden one."""
    page, depth = seen[:, :2], seen[:, 2]
    if not depth.any():
        return np.ones(len(seen))
    around = KDTree(page).query(page, k=min(len(seen), _NEIGHBOURS))[1]
    behind = depth[np.asarray(around)].max(1) - depth
    return np.asarray(np.exp(-np.square(behind / (_HIDING_DEPTH * np.ptp(depth)))))
