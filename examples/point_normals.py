"""Estimates the normals of a million points on a torus.

A point's normal is the direction in which its neighbours spread least: the first eigenvector of their 3x3
covariance. Run with --device cuda to do the algebra on a GPU, through CuPy.
"""

import argparse
import importlib
import time

import numpy as np
from scipy.spatial import KDTree

import tolva
from tolva import linalg


def torus(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Random points, and their true normals."""
    around, across = np.random.default_rng(0).uniform(0, 2 * np.pi, (2, count))
    centre = np.stack([np.cos(around), np.sin(around), np.zeros(count)], axis=1)
    normals = centre * np.cos(across)[:, None] + np.outer(np.sin(across), [0, 0, 1])
    return (3 * centre + normals).astype(np.float32), normals


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=1_000_000)
    parser.add_argument("--neighbours", type=int, default=12)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    if not 3 <= options.neighbours <= options.points:
        parser.error("--neighbours must be from 3 to the number of points")
    xp = importlib.import_module("cupy" if options.device == "cuda" else "numpy")

    points, truth = torus(options.points)
    _, nearest = KDTree(points).query(points, options.neighbours, workers=-1)
    patches = xp.asarray(points)[xp.asarray(nearest)]
    patches -= patches.mean(axis=1, keepdims=True)
    covariances = tolva.einsum("pki,pkj->pij", patches, patches)

    float(linalg.eigh(covariances[:1]).eigenvalues[0, 0])  # On a GPU the first call compiles.
    start = time.perf_counter()
    spreads, directions = linalg.eigh(covariances)
    float(spreads[-1, 0])  # Waits for a GPU.
    seconds = time.perf_counter() - start

    cosines = abs((directions[:, :, 0] * xp.asarray(truth)).sum(axis=1))
    error = float(xp.degrees(xp.arccos(cosines.clip(max=1))).mean())
    print(f"{options.points:,} eigendecompositions in {seconds * 1e3:.1f} ms")
    print(f"mean error of the normals: {error:.3f} degrees")


if __name__ == "__main__":
    main()
