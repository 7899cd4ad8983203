"""Cutting a sequence of modules into consecutive segments."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from gpucode.stream.planning.problem import Parts, Problem


def greedy_segments(problem: Problem) -> Parts:
    """Cut the lightest edge of each stretch with twice the cap in state, in one scan."""
    cuts, start, state = [0], 0, 0
    for v in range(len(problem)):
        state += problem.states[v]
        if state >= 2 * problem.cap:
            cuts.append(min(range(start + 1, v + 1), key=lambda u: problem.edges[u - 1, u]))
            start, state = v + 1, 0
    return [list(range(a, b)) for a, b in pairwise([*cuts, len(problem)])]


def optimal_segments(problem: Problem, order: Sequence[int]) -> Parts:
    """The best partition into runs of a topological order, and so the optimum of a pipeline.

    Ties go to the fewest runs, then to the most even states, then to the longest runs first.
    """
    position = {v: j for j, v in enumerate(order)}
    # cost[k]: the best cut of order[:k], plus the edges from there into the open run order[k:].
    cost = np.zeros(len(order) + 1, problem.cost_dtype)
    # squares[k]: the sum of the squared states of that cut's runs.
    starts, squares, first = [], np.zeros(len(order) + 1), 0
    total = list(accumulate((problem.states[v] for v in order), initial=0))
    rounded_total = np.array(total, float)
    for j, v in enumerate(order):
        while total[j + 1] - total[first] > problem.cap:
            first += 1
        for u, weight in problem.before[v].items():
            cost[max(first, position[u] + 1) : j + 1] += weight * (len(order) + 1)
        window = cost[first : j + 1]
        ties = first + np.flatnonzero(window == window.min())[::-1]
        offers = squares[ties] + (rounded_total[j + 1] - rounded_total[ties]) ** 2
        starts.append(int(ties[offers.argmin()]))
        squares[j + 1] = offers.min()
        # Edges are scaled up so that counting the runs can only break ties.
        cost[j + 1] = cost[starts[j]] + 1

    parts, end = [], len(order)
    while end:
        parts.append(list(order[starts[end - 1] : end]))
        end = starts[end - 1]
    return parts[::-1]
