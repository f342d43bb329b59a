"""Greedy merging of groups of rows, under a probabilistic PCA model with a common noise variance.

A group of N rows with the scatter matrix S, in units of that variance, costs

    tr(S) / 2 − N ln N − (N/2) Σ max(g(λ) − g(edge), 0),    g(λ) = λ − 1 − ln λ

nats, where λ are the leading eigenvalues of S/N, and the edge is the largest that noise would give.
Without such eigenvalues, this is Ward's method. With them, pieces of one subspace merge cheaply.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mixtura._utils.dtypes import FloatArray, IntArray
from mixtura.model.factors import sum_squares

MAX_GROUP_RANK = 10
PARTNER_COUNT = 6  # of each group, whose merge costs are computed


class Groups(NamedTuple):
    """Summaries of groups of rows in r dimensions."""

    counts: FloatArray  # (m,)
    means: FloatArray  # (m, r)
    traces: FloatArray  # (m,) of the scatter matrices
    roots: FloatArray  # (m, q, r) the leading eigenvectors of those, times √eigenvalue


def _truncate_roots(roots: FloatArray, rank: int) -> FloatArray:
    """Return `rank` orthogonal rows with the leading eigenpairs of `roots`ᵀ `roots`."""
    truncated = np.zeros((rank, roots.shape[1]))
    if len(roots) > roots.shape[1]:
        values, vectors = np.linalg.eigh(roots.T @ roots)
        truncated[:] = (vectors * np.sqrt(np.abs(values))).T[::-1][:rank]
    elif rank:
        vectors = np.linalg.eigh(roots @ roots.T).eigenvectors.T[::-1][:rank]
        truncated[: len(vectors)] = vectors @ roots
    return truncated


def _summarize_groups(coordinates: FloatArray, labels: IntArray) -> tuple[Groups, float]:
    """Return the groups with the consecutive `labels` in units of their noise, and its variance."""
    n, r = coordinates.shape
    rank = min(MAX_GROUP_RANK, r // 2)
    counts = np.bincount(labels)
    members = np.split(coordinates[labels.argsort(kind="stable")], counts.cumsum()[:-1])
    means = np.array([rows.mean(0, np.float64) for rows in members])
    centered = [rows - mean for rows, mean in zip(members, means, strict=True)]
    traces = np.array([sum_squares(rows).sum() for rows in centered])
    roots = np.array([_truncate_roots(rows, rank) for rows in centered])
    # The noise is what remains after the eigenvalues above its edge.
    eigenvalues = sum_squares(roots)
    edges = np.square(np.sqrt(counts) + np.sqrt(r))[:, None]
    min_variance = 1e-9 * float(sum_squares(coordinates).mean()) + 1e-300
    variance = max(traces.sum() / max((n - len(counts)) * r, 1), min_variance)
    for _ in range(3):
        is_signal = eigenvalues > variance * edges
        ranks = is_signal.sum(1)
        freedom = (np.maximum(counts - 1 - ranks, 0) * (r - ranks)).sum()
        if freedom:
            variance = max((traces.sum() - eigenvalues[is_signal].sum()) / freedom, min_variance)
    scale = variance**-0.5
    groups = Groups(counts.astype(np.float64), means * scale, traces / variance, roots * scale)
    return groups, variance


def _compute_costs(
    counts: FloatArray, traces: FloatArray, eigenvalues: FloatArray, r: int
) -> FloatArray:
    """Return the cost of each group, given the (m, q) leading `eigenvalues` of its scatter."""
    edges = np.square(1 + np.sqrt(r / counts))[:, None]
    variances = np.maximum(eigenvalues / counts[:, None], edges)
    gains = (variances - edges - np.log(variances / edges)).sum(1)
    costs: FloatArray = traces / 2 - counts * (np.log(counts) + gains / 2)
    return costs


def compute_partition_cost(coordinates: FloatArray, labels: IntArray) -> float:
    """Return the cost of the groups with the consecutive `labels`, at their own noise variance."""
    groups, variance = _summarize_groups(coordinates, labels)
    costs = _compute_costs(
        groups.counts, groups.traces, sum_squares(groups.roots), coordinates.shape[1]
    )
    return float(costs.sum() + coordinates.size * np.log(variance) / 2)


def _combine_groups(groups: Groups, first: IntArray, second: IntArray) -> Groups:
    """Return the unions of the groups at `first` and `second`, with 2q + 1 oblique roots."""
    counts = groups.counts[first] + groups.counts[second]
    fractions = (groups.counts[second] / counts)[:, None]
    offsets = groups.means[second] - groups.means[first]
    between = offsets * np.sqrt(groups.counts[first, None] * fractions)
    return Groups(
        counts,
        groups.means[first] + fractions * offsets,
        groups.traces[first] + groups.traces[second] + sum_squares(between),
        np.concatenate([groups.roots[first], groups.roots[second], between[:, None]], axis=1),
    )


def _find_partners(groups: Groups, index: int, others: IntArray) -> IntArray:
    """Return the `PARTNER_COUNT` groups among `others` that best fit group `index`."""
    if len(others) <= PARTNER_COUNT:
        return others
    unions = _combine_groups(groups, np.full(len(others), index), others)
    rank = groups.roots.shape[1]
    gram = unions.roots @ unions.roots.mT
    lengths = np.einsum("mqq->mq", gram)
    # The squared length of each root, less the part along the roots of the other group.
    explained = np.square(gram) / (lengths + unions.counts[:, None] + 1e-300)[:, :, None]
    first, second = explained[:, :rank], explained[:, rank:-1]
    between = lengths[:, -1] - np.maximum(first[..., -1].sum(1), second[..., -1].sum(1))
    own_fit = lengths[:, rank:-1].sum(1) - first[..., rank:-1].sum((1, 2))
    other_fit = lengths[:, :rank].sum(1) - second[..., :rank].sum((1, 2))
    losses = between + np.minimum(own_fit, other_fit)
    smaller_counts = np.minimum(groups.counts[index], groups.counts[others])
    return others[np.argsort(losses / smaller_counts, kind="stable")[:PARTNER_COUNT]]


def generate_merged_partitions(coordinates: FloatArray, labels: IntArray) -> Iterator[IntArray]:
    """Yield the (n,) `labels` of the (n, r) `coordinates`, and then each partition after a merge.

    The labels of each partition are consecutive, and the last partition has one group.
    """
    labels = np.unique(labels, return_inverse=True)[1]
    yield labels
    groups, _ = _summarize_groups(coordinates, labels)
    m, rank, r = groups.roots.shape
    costs = _compute_costs(groups.counts, groups.traces, sum_squares(groups.roots), r)
    losses = np.full((m, m), np.inf)
    parents = np.arange(m)

    def update_losses(indices: list[int]) -> None:
        """Compute the losses from merging each group at `indices` with its partners."""
        active = np.flatnonzero(parents == np.arange(m))
        pairs = {
            (min(index, partner), max(index, partner))
            for index in indices
            for partner in _find_partners(groups, index, active[active != index]).tolist()
        }
        first, second = np.array(sorted(pairs)).T
        unions = _combine_groups(groups, first, second)
        eigenvalues = np.linalg.eigvalsh(unions.roots @ unions.roots.mT)[:, rank + 1 :]
        union_costs = _compute_costs(unions.counts, unions.traces, eigenvalues, r)
        losses[first, second] = union_costs - costs[first] - costs[second]

    changed = list(range(m))
    for _ in range(m - 1):
        update_losses(changed)
        kept, removed = divmod(int(losses.argmin()), m)
        union = _combine_groups(groups, np.array([kept]), np.array([removed]))
        union = union._replace(roots=_truncate_roots(union.roots[0], rank)[None])
        for values, union_values in zip(groups, union, strict=True):
            values[kept] = union_values[0]
        costs[kept] = _compute_costs(union.counts, union.traces, sum_squares(union.roots), r)[0]
        losses[[kept, removed]] = losses[:, [kept, removed]] = np.inf
        parents[parents == removed] = kept
        changed = [kept]
        yield np.unique(parents, return_inverse=True)[1][labels]
