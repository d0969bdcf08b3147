"""Rotations as unit quaternions, in the ports' order: w, x, y, z."""

import math
from typing import TypeAlias

Vector: TypeAlias = tuple[float, ...]


def product(a: Vector, b: Vector) -> Vector:
    return (
        a[0] * b[0] - a[1] * b[1] - a[2] * b[2] - a[3] * b[3],
        a[0] * b[1] + a[1] * b[0] + a[2] * b[3] - a[3] * b[2],
        a[0] * b[2] - a[1] * b[3] + a[2] * b[0] + a[3] * b[1],
        a[0] * b[3] + a[1] * b[2] - a[2] * b[1] + a[3] * b[0],
    )


def inverse(rotation: Vector) -> Vector:
    w, x, y, z = rotation
    return (w, -x, -y, -z)


def rotate(rotation: Vector, vector: Vector) -> Vector:
    return product(product(rotation, (0.0, *vector)), inverse(rotation))[1:]


def from_rpy(roll: float, pitch: float, yaw: float) -> Vector:
    """As in URDF: about the fixed axes x, then y, then z."""
    about_x = (math.cos(roll / 2), math.sin(roll / 2), 0.0, 0.0)
    about_y = (math.cos(pitch / 2), 0.0, math.sin(pitch / 2), 0.0)
    about_z = (math.cos(yaw / 2), 0.0, 0.0, math.sin(yaw / 2))
    return product(about_z, product(about_y, about_x))
