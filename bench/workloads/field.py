"""Distance fields on a board of four layers, and on mazes of the same size."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bench.abi import pulsatrix
from bench.arrays import Floats
from bench.workload import Case, Contender, Settings, Trial, Workload, repeating

LAYERS, SIDE, GPU_SIDE, QUICK_SIDE = 4, 1024, 4096, 40
STEP, DIAG, VIA = 10, 14, 50
BOARD, ROWS, COLUMNS = Case("board"), Case("winding along rows"), Case("winding along columns")


class Board(NamedTuple):
    passable: NDArray[np.uint8]
    vias: NDArray[np.uint8]
    targets: NDArray[np.uint8]


def with_rectangles(side: int) -> Board:
    """22% of the cells are blocked, and 5% of the places have a via. The target is central."""
    random = np.random.default_rng(0)
    passable = np.ones((LAYERS, side, side), np.uint8)
    for layer in passable:
        blocked = 0
        while blocked < 0.22 * layer.size:
            (y, x), (height, width) = random.integers(side, size=2), random.integers(2, 48, 2)
            blocked += int(np.sum(rectangle := layer[y : y + height, x : x + width]))
            rectangle[:] = 0
    targets = np.zeros_like(passable)
    targets[0, side // 2, side // 2] = passable[0, side // 2, side // 2] = 1
    return Board(passable, (random.random((side, side)) < 0.05).astype(np.uint8), targets)


def serpentine(side: int, *, along_rows: bool) -> Board:
    """Each layer is one corridor. The target is at one end, and the only via at the other."""
    layer, vias = np.ones((side, side), np.uint8), np.zeros((side, side), np.uint8)
    layer[1::2] = 0
    layer[1::4, -1] = layer[3::4, 0] = vias[-1, 0] = 1
    passable = np.stack([layer if along_rows else layer.T] * LAYERS)
    targets = np.zeros_like(passable)
    targets[0, 0, 0] = 1
    return Board(np.ascontiguousarray(passable), vias if along_rows else vias.T.copy(), targets)


def board_of(settings: Settings, case: Case) -> Board:
    side = QUICK_SIDE if settings.quick else GPU_SIDE if settings.on_gpu else SIDE
    return with_rectangles(side) if case == BOARD else serpentine(side, along_rows=case == ROWS)


def through_abi(settings: Settings, board: Board) -> Trial:
    px, costs = pulsatrix(settings), np.zeros(board.passable.shape, np.int32)
    *inputs, out = (px.place(array) for array in (*board, costs))

    def solve() -> None:
        px.check(px.lib.px_field_solve(px.device, *inputs, STEP, DIAG, VIA, out, px.null))

    def result() -> Floats:
        solve()
        px.check(px.lib.px_copy(out, px.wrap(costs)) if px.on_gpu else px.lib.PX_OK)
        return np.where(costs == px.lib.PX_FIELD_INF, -1, costs).astype(np.float32)

    return Trial(repeating(solve), result, wait=px.wait)


def ours(settings: Settings, case: Case) -> Trial:
    return through_abi(settings, board_of(settings, case))


def ours_on_the_cpu(settings: Settings, case: Case) -> Trial:
    return through_abi(replace(settings, device="cpu"), board_of(settings, case))


def graph_of(board: Board, step: int, diag: int, via: int) -> Any:
    """An edge leads from each cell to those from which one move reaches it."""
    from scipy.sparse import coo_array

    passable, count = board.passable != 0, board.passable.size
    cells = np.arange(count, dtype=np.int32).reshape(passable.shape)
    edges = []
    near, far, whole = slice(None, -1), slice(1, None), slice(None)
    sides = [(near, far), (far, near), (whole, whole)]
    for from_rows, to_rows in sides:
        for from_columns, to_columns in sides[: 2 if from_rows == whole else 3]:
            start, end = (whole, from_rows, from_columns), (whole, to_rows, to_columns)
            is_open = passable[start] & passable[end]
            cost = step if whole in (from_rows, from_columns) else diag
            edges.append((cells[start][is_open], cells[end][is_open], cost))
    for layer, other in np.argwhere(~np.eye(len(passable), dtype=bool)):
        is_open = (
            (board.vias != 0) & (passable[layer] | (board.targets[layer] != 0)) & passable[other]
        )
        edges.append((cells[layer][is_open], cells[other][is_open], via))
    starts, ends = (np.concatenate([edge[side] for edge in edges]) for side in (0, 1))
    weights = np.concatenate([np.full(len(start), float(cost)) for start, _, cost in edges])
    return coo_array((weights, (starts, ends)), shape=(count, count)).tocsr()


def by_dijkstra(graph: Any, targets: NDArray[np.uint8]) -> NDArray[np.float64]:
    from scipy.sparse.csgraph import dijkstra

    costs = dijkstra(graph, indices=np.flatnonzero(targets), min_only=True)
    return np.asarray(costs).reshape(targets.shape)


def scipy(settings: Settings, case: Case) -> Trial:
    board = board_of(settings, case)
    graph = graph_of(board, STEP, DIAG, VIA)

    def solve() -> NDArray[np.float64]:
        return by_dijkstra(graph, board.targets)

    return Trial(repeating(solve), lambda: np.nan_to_num(solve(), posinf=-1).astype(np.float32))


WORKLOAD = Workload(
    name="field",
    description=f"Distances to a target on a board of {LAYERS} x {SIDE} x {SIDE} cells",
    cases=(BOARD,),
    ours=ours,
    peers=(Contender("SciPy", scipy, ("scipy.sparse.csgraph",)),),
    must=8,
    goal=25,
    tolerance=0,
    is_vectorized=False,
    caveat="The peer is Dijkstra's search on a general graph, which is built before the timing.",
)
MAZE_WORKLOAD = replace(
    WORKLOAD,
    name="field-maze",
    description="Distances in winding corridors of that size, which are our worst case",
    cases=(ROWS, COLUMNS),
    must=1,
    must_in_each_case=1,
    goal=1,
)


def on_gpu(_: Settings) -> Workload:
    return replace(
        WORKLOAD,
        description=f"a board of {LAYERS} x {GPU_SIDE} x {GPU_SIDE} cells",
        peers=(Contender("our CPU path", ours_on_the_cpu),),
        must=10,
        goal=50,
        caveat="",
    )
