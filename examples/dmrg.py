"""The ground state of the spin-1/2 Heisenberg chain, by two-site DMRG on block tensors.

The total spin along z is conserved, so only the blocks that respect it are ever stored. Chains of up to 20
sites are checked against exact diagonalisation.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import tolva
from tolva import blocks
from tolva.blocks import Tensor

DOWN, UP = -1, 1
SPIN = {DOWN: 1, UP: 1}


def site_operator() -> Tensor:
    """W[left, out, in, right]. A bond's section is named by the spin that an open term has moved.

    Section 0 has three states: no term begun, an open Sz, and the term finished.
    """
    parts = {}
    for spin in SPIN:
        z = spin / 2
        parts[0, spin, spin, 0] = [[1, z, 0], [0, 0, z], [0, 0, 1]]
        parts[0, -spin, spin, -2 * spin] = [[0.5], [0], [0]]
        parts[2 * spin, -spin, spin, 0] = [[0, 0, 1]]
    return blocks.tensor({key: np.array(part, float)[:, None, None, :] for key, part in parts.items()})


def lowest_eigenpair(apply: Callable, start: Any, dot: Callable, steps: int) -> tuple[float, Any]:
    """Lanczos iteration. The vectors may be arrays or block tensors."""
    basis, diagonal, beside = [start / np.sqrt(dot(start, start))], [], []
    while True:
        vector = apply(basis[-1])
        diagonal.append(dot(basis[-1], vector))
        for earlier in basis:
            vector = vector - dot(earlier, vector) * earlier
        length = np.sqrt(dot(vector, vector))
        if len(basis) == steps or length < 1e-7:
            break
        beside.append(length)
        basis.append(vector / length)
    values, vectors = np.linalg.eigh(np.diag(diagonal) + np.diag(beside, -1))
    terms = [weight * vector for weight, vector in zip(vectors[:, 0], basis, strict=True)]
    return values[0], sum(terms[1:], terms[0])


def ground_state_of_pair(left: Tensor, right: Tensor, operator: Tensor, pair: Tensor) -> tuple[float, Tensor]:
    def apply(state: Tensor) -> Tensor:
        return tolva.einsum("awc,cstd,wusx,xvty,byd->auvb", left, state, operator, operator, right)

    return lowest_eigenpair(apply, pair, lambda x, y: float(tolva.einsum("astb,astb->", x, y)), steps=6)


def dmrg(sites: int, bond: int, sweeps: int) -> float:
    operator = site_operator()
    # It starts from alternating spins. `svd` finds the sections of every later bond by itself.
    state = [
        blocks.tensor({(0, UP if i % 2 else DOWN, 0): np.ones((1, 1, 1))}, [{}, SPIN, {}])
        for i in range(sites)
    ]
    # The environments of all that lies left of site i, and right of it.
    left = {0: blocks.tensor({(0, 0, 0): np.array([1.0, 0, 0]).reshape(1, 3, 1)})}
    right = {sites - 1: blocks.tensor({(0, 0, 0): np.array([0, 0, 1.0]).reshape(1, 3, 1)})}

    def grow_left(i: int) -> None:
        left[i + 1] = tolva.einsum("awc,aub,wusx,csd->bxd", left[i], state[i], operator, state[i])

    def grow_right(i: int) -> None:
        right[i - 1] = tolva.einsum("bxd,aub,wusx,csd->awc", right[i], state[i], operator, state[i])

    for i in range(sites - 1, 1, -1):
        grow_right(i)
    moves = [(i, True) for i in range(sites - 2)] + [(i, False) for i in range(sites - 2, 0, -1)]
    for sweep in range(sweeps):
        start, most_discarded = time.perf_counter(), 0
        for i, is_rightward in moves:
            pair = tolva.einsum("asc,ctb->astb", state[i], state[i + 1])
            energy, pair = ground_state_of_pair(left[i], right[i + 1], operator, pair)
            u, s, vh, discarded = blocks.svd(pair, left=2, max_rank=bond, cutoff=1e-14)
            most_discarded = max(most_discarded, discarded)
            if is_rightward:
                state[i], state[i + 1] = u, tolva.einsum("k,ktb->ktb", s, vh)
                grow_left(i)
            else:
                state[i], state[i + 1] = tolva.einsum("ask,k->ask", u, s), vh
                grow_right(i + 1)
        seconds = time.perf_counter() - start
        print(f"sweep {sweep}: energy {energy:.10f}, discarded {most_discarded:.1e}, {seconds:.2f} s")
    return energy


def exact_energy(sites: int) -> float:
    """Each bond's term is half of the swap of its spins, less a quarter."""

    def apply(state: np.ndarray) -> np.ndarray:
        return sum(state.swapaxes(i, i + 1) for i in range(sites - 1)) / 2 - (sites - 1) / 4 * state

    start = np.random.default_rng(0).standard_normal([2] * sites)
    return lowest_eigenpair(apply, start, np.vdot, steps=80)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, default=16)
    parser.add_argument("--bond", type=int, default=64, help="the most states that a bond keeps")
    parser.add_argument("--sweeps", type=int, default=4)
    arguments = parser.parse_args()
    if arguments.sites < 4 or arguments.bond < 1 or arguments.sweeps < 1:
        parser.error("there must be at least 4 sites, 1 state on a bond and 1 sweep")
    energy = dmrg(arguments.sites, arguments.bond, arguments.sweeps)
    if arguments.sites <= 20:
        exact = exact_energy(arguments.sites)
        print(f"exact energy {exact:.10f}, error {energy - exact:.1e}")


if __name__ == "__main__":
    main()
