"""The tensor product of an equivariant network, with its Clebsch-Gordan coefficients as a block tensor.

Each edge of a graph has two vectors of features, which hold one irreducible representation of the rotations
for each degree l. Only degrees that form a triangle couple, so the other blocks are not stored. The result is
checked against the dot and cross products, and against e3nn if that is installed.
"""

import argparse
import importlib.util
import itertools
from math import factorial, prod, sqrt

import numpy as np

import tolva
from tolva import blocks


def coefficient(l1: int, m1: int, l2: int, m2: int, l3: int) -> float:
    """<l1 m1 l2 m2 | l3 m1+m2>, by Racah's sum."""
    triangle = prod(map(factorial, (l1 + l2 - l3, l1 + l3 - l2, l2 + l3 - l1))) / factorial(l1 + l2 + l3 + 1)
    states = prod(factorial(n + m) * factorial(n - m) for n, m in ((l1, m1), (l2, m2), (l3, m1 + m2)))
    total = 0.0
    for k in range(l1 + l2 - l3 + 1):
        counts = k, l1 + l2 - l3 - k, l1 - m1 - k, l2 + m2 - k, l3 - l2 + m1 + k, l3 - l1 - m2 + k
        if min(counts) >= 0:
            total += (-1) ** k / prod(map(factorial, counts))
    return sqrt((2 * l3 + 1) * triangle * states) * total


def real_harmonics(degree: int) -> np.ndarray:
    """Each row gives a real spherical harmonic as a sum of the complex ones."""
    rows = np.eye(2 * degree + 1, dtype=complex)
    for m in range(1, degree + 1):
        both = [degree - m, degree + m]
        rows[np.ix_(both, both)] = np.array([[1j, -1j * (-1) ** m], [1, (-1) ** m]]) / sqrt(2)
    return rows


def coupling(l1: int, l2: int, l3: int) -> np.ndarray:
    table = np.zeros((2 * l1 + 1, 2 * l2 + 1, 2 * l3 + 1))
    for m1, m2 in itertools.product(range(-l1, l1 + 1), range(-l2, l2 + 1)):
        if abs(m1 + m2) <= l3:
            table[l1 + m1, l2 + m2, l3 + m1 + m2] = coefficient(l1, m1, l2, m2, l3)
    bases = real_harmonics(l1), real_harmonics(l2), real_harmonics(l3).conj()
    # Between real harmonics it is real or imaginary, by the parity of the degrees.
    return (tolva.einsum("abc,ia,jb,kc->ijk", table, *bases) * 1j ** (l1 + l2 - l3)).real


def coefficients(most: int) -> blocks.Tensor:
    """A section of the result is named by its degree, and by the two that it comes from."""
    degrees = itertools.product(range(most + 1), repeat=3)
    return blocks.tensor(
        {
            (l1, l2, (l3, l1, l2)): coupling(l1, l2, l3)
            for l1, l2, l3 in degrees
            if abs(l1 - l2) <= l3 <= l1 + l2
        }
    )


def distance(result: np.ndarray, expected: np.ndarray) -> float:
    """Conventions differ in the sign of each coupling."""
    return min(np.abs(result - sign * expected).max() for sign in (1, -1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--edges", type=int, default=10_000)
    parser.add_argument("--degree", type=int, choices=range(1, 9), default=3, help="the highest l")
    arguments = parser.parse_args()
    x, y = np.random.default_rng(0).standard_normal((2, arguments.edges, (arguments.degree + 1) ** 2))

    # The dense features are cut by degree. The edges are one section, named 0.
    product = tolva.einsum("ei,ej,ijk->ek", x, y, coefficients(arguments.degree)).blocks

    def part(features: np.ndarray, degree: int) -> np.ndarray:
        return features[:, degree**2 : (degree + 1) ** 2]

    dot = np.sum(part(x, 1) * part(y, 1), axis=1, keepdims=True) / sqrt(3)
    cross = np.cross(part(x, 1), part(y, 1)) / sqrt(2)
    error = max(distance(product[0, (0, 1, 1)], dot), distance(product[0, (1, 1, 1)], cross))
    print(f"{len(product)} couplings. Against the dot and cross products: error {error:.1e}")
    if importlib.util.find_spec("e3nn"):
        import torch
        from e3nn import o3

        errors = []
        for (_, (l3, l1, l2)), block in product.items():
            table = o3.wigner_3j(l1, l2, l3, dtype=torch.float64).numpy() * sqrt(2 * l3 + 1)
            errors.append(distance(block, np.einsum("ei,ej,ijk->ek", part(x, l1), part(y, l2), table)))
        print(f"Against e3nn: error {max(errors):.1e}")


if __name__ == "__main__":
    main()
