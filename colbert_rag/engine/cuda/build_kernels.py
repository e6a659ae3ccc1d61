"""Triton kernels for k-means. Residual codes are nearest-centroid labels too."""

import triton
import triton.language as tl

FIXED_POINT_UNIT = tl.constexpr(2**24)


@triton.jit(do_not_specialize=["point_count"])
def assign_centroids(
    points: tl.tensor,
    order: tl.tensor,
    range_starts: tl.tensor,
    range_ends: tl.tensor,
    centroids: tl.tensor,
    half_norms: tl.tensor,
    labels: tl.tensor,
    point_count: int,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Find each point's nearest centroid within its own range. Grid: [point_count / BLOCK].

    Args:
        points: float32 [point_count, DIM].
        order: int64 [point_count]: a permutation in which the ranges ascend, so that a block spans few centroids.
        range_starts, range_ends: int32 [point_count], in the order of `order`.
        centroids: float16 [centroids, DIM].
        half_norms: float32 [centroids]: half of each squared norm.
        labels: int32 [point_count], written in the order of `points`.
    """
    slots = tl.minimum(tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), point_count - 1)
    rows, starts, ends = tl.load(order + slots), tl.load(range_starts + slots), tl.load(range_ends + slots)
    block_end = tl.max(ends)
    best_scores, best_labels = tl.full([BLOCK], float("-inf"), tl.float32), starts
    for first_column in range(tl.min(starts), block_end, BLOCK):
        columns = first_column + tl.arange(0, BLOCK)
        clamped = tl.minimum(columns, block_end - 1).to(tl.int64)
        scores = tl.zeros([BLOCK, BLOCK], tl.float32)
        for first_dim in range(0, DIM, BLOCK_DIM):
            dims = (first_dim + tl.arange(0, BLOCK_DIM))[None, :]
            block = tl.load(points + rows[:, None] * DIM + dims, dims < DIM, 0.0).to(tl.float16)
            scores = tl.dot(
                block, tl.trans(tl.load(centroids + clamped[:, None] * DIM + dims, dims < DIM, 0.0)), scores
            )
        in_range = (columns[None, :] >= starts[:, None]) & (columns[None, :] < ends[:, None])
        scores = tl.where(in_range, scores - tl.load(half_norms + clamped)[None, :], float("-inf"))
        tile_scores, tile_labels = tl.max(scores, 1, return_indices=True)
        best_labels = tl.where(tile_scores > best_scores, first_column + tile_labels, best_labels)
        best_scores = tl.maximum(best_scores, tile_scores)
    tl.store(labels + rows, best_labels)


@triton.jit(do_not_specialize=["point_count"])
def accumulate_points(
    points: tl.tensor, labels: tl.tensor, sums: tl.tensor, point_count: int, DIM: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Add each point to its centroid's sum. Grid: [point_count * DIM / BLOCK].

    The sums are integers, so that they do not depend on the order of the atomic additions.

    Args:
        points: float32 [point_count, DIM].
        labels: int32 [point_count].
        sums: int64 [centroids, DIM], in units of 1 / FIXED_POINT_UNIT.
    """
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets // DIM < point_count
    targets = tl.load(labels + offsets // DIM, mask, 0).to(tl.int64) * DIM + offsets % DIM
    values = tl.load(points + offsets, mask, 0.0) * FIXED_POINT_UNIT
    tl.atomic_add(sums + targets, values.to(tl.int64), mask, sem="relaxed")
