// Distance fields in tiles. A round relaxes the tiles on its list, each in shared memory, and lists
// those beside a change for the next. Costs only fall, so a neighbour's cell may be read at any
// time.

enum { TILE = BLOCK / 4, SIDE = TILE + 2, MAX_SWEEPS = 8 };
// As in src/ops/field.rs.
constexpr u32 FAR = 0x7FFFFFFF / 4, BLOCKED = 0x80000000;

template <class V> struct Cells {
    V *first;
    u64 strides[3];

    DEVICE V &at(u64 layer, u64 y, u64 x) const {
        return first[layer * strides[0] + y * strides[1] + x * strides[2]];
    }
};

struct Progress {
    // The lengths of this round's list, of the next one, and of the one after, by turns.
    u32 counts[3];
    u32 rounds;
};

struct Field {
    Cells<const u8> pass, vias, target;
    Cells<i32> out;
    Cells<u32> costs;
    u64 layers, height, width;
    u32 step, diag, via, round;
    Progress *progress;
    // For each tile: the latest round that has it listed, and then two lists.
    u32 *tiles;

    DEVICE u32 across() const { return u32(divide_up(width, TILE)); }
    DEVICE u32 down() const { return u32(divide_up(height, TILE)); }
    DEVICE u32 tile_count() const { return u32(layers) * down() * across(); }
    DEVICE u32 *list(u32 of_round) const { return tiles + u64(1 + of_round % 2) * tile_count(); }
    DEVICE bool has_via(u64 y, u64 x) const { return vias.first && vias.at(0, y, x); }

    template <class Visit> DEVICE void for_cells(Visit visit) const {
        for (u64 cell = thread_number(); cell < layers * height * width; cell += thread_count())
            visit(cell / width / height, cell / width % height, cell % width);
    }

    DEVICE void wake(u32 layer, u32 row, u32 column) const {
        if (row >= down() || column >= across()) return;
        const u32 tile = (layer * down() + row) * across() + column, next = round + 1;
        if (atomicExch(&tiles[tile], next) != next)
            list(next)[atomicAdd(&progress->counts[next % 3], 1u)] = tile;
    }
};

// A blocked target stays blocked, and acts on its vias here.
KERNEL(field_load, Field) {
    if (thread_number() == 0) *a.progress = {{a.tile_count(), 0, 0}, 0};
    for (u64 tile = thread_number(); tile < a.tile_count(); tile += thread_count()) {
        a.tiles[tile] = 0;
        a.list(0)[tile] = u32(tile);
    }
    a.for_cells([&](u64 layer, u64 y, u64 x) {
        u32 cost = a.target.at(layer, y, x) ? 0 : FAR;
        for (u64 other = a.has_via(y, x) ? 0 : a.layers; other < a.layers; other++)
            if (a.target.at(other, y, x)) cost = lesser(cost, a.via);
        a.costs.at(layer, y, x) = a.pass.at(layer, y, x) ? cost : BLOCKED;
    });
}

KERNEL(field_store, Field) {
    a.for_cells([&](u64 layer, u64 y, u64 x) {
        const u32 cost = lesser(a.costs.at(layer, y, x), FAR);
        a.out.at(layer, y, x) = a.target.at(layer, y, x) ? 0 : i32(cost);
    });
}

// With its ring of neighbours. The pitch is odd, so that a column is spread over the banks.
struct Tile {
    enum { PITCH = SIDE + 1 };
    i32 cells[SIDE * PITCH];
    u32 has_changed;
    // Of the 3 x 3 tiles around this one. The middle stands for its other layers.
    u32 wakes[9];

    // A quarter of the block goes down, one up, one right and one left, a thread for each line.
    DEVICE void sweep(u32 step, u32 diag) {
        const u32 direction = threadIdx.x / TILE, line = threadIdx.x % TILE + 1;
        const i32 along = direction < 2 ? PITCH : 1, aside = PITCH + 1 - along;
        const i32 forward = direction % 2 ? -along : along;
        i32 at = i32(line) * aside + (direction % 2 ? TILE : 1) * along;
        ROLLED for (u32 turn = 0; turn < TILE; turn++, at += forward) {
            const i32 *before = &cells[at - forward];
            const u32 slanted = lesser(u32(before[-aside]), u32(before[aside])) + diag;
            const i32 offer = i32(lesser(lesser(u32(*before) + step, slanted), FAR));
            if (offer < cells[at]) {
                atomicMin(&cells[at], offer);
                has_changed = 1;
            }
            __syncthreads();
        }
    }

    // Whether any thread has set the flag, which is then cleared.
    DEVICE bool take_change() {
        __syncthreads();
        const bool found = has_changed;
        __syncthreads();
        if (threadIdx.x == 0) has_changed = 0;
        __syncthreads();
        return found;
    }
};

DEVICE void relax(const Field &a, Tile &tile, u32 layer, u32 row, u32 column) {
    const u64 top = u64(row) * TILE, left = u64(column) * TILE;
    if (threadIdx.x < 9) tile.wakes[threadIdx.x] = 0;
    for (u32 index = threadIdx.x; index < SIDE * SIDE; index += BLOCK) {
        const u64 y = top + index / SIDE - 1, x = left + index % SIDE - 1;
        u32 cost = y < a.height && x < a.width ? a.costs.at(layer, y, x) : BLOCKED;
        if (cost != BLOCKED && a.has_via(y, x)) {
            for (u64 other = 0; other < a.layers; other++)
                cost = lesser(cost, a.costs.at(other, y, x) + a.via);
        }
        tile.cells[index / SIDE * Tile::PITCH + index % SIDE] = i32(cost);
        if (cost < FAR) tile.has_changed = 1;
    }

    bool is_open = tile.take_change();
    for (u32 sweeps = 0; is_open && sweeps < MAX_SWEEPS; sweeps++) {
        tile.sweep(a.step, a.diag);
        is_open = tile.take_change();
    }

    for (u32 index = threadIdx.x; index < TILE * TILE; index += BLOCK) {
        const u32 down = index / TILE, across = index % TILE;
        const u64 y = top + down, x = left + across;
        const u32 cost = u32(tile.cells[(down + 1) * Tile::PITCH + across + 1]);
        if (y >= a.height || x >= a.width || cost == a.costs.at(layer, y, x)) continue;
        a.costs.at(layer, y, x) = cost;
        const u32 vertical = down == 0 ? 0 : down + 1 < TILE ? 3 : 6;
        const u32 horizontal = across == 0 ? 0 : across + 1 < TILE ? 1 : 2;
        if (vertical != 3) tile.wakes[vertical + 1] = tile.wakes[vertical + horizontal] = 1;
        if (horizontal != 1) tile.wakes[3 + horizontal] = 1;
        if (a.has_via(y, x)) tile.wakes[4] = 1;
    }
    __syncthreads();
    if (threadIdx.x < 9 && threadIdx.x != 4 && tile.wakes[threadIdx.x])
        a.wake(layer, row + threadIdx.x / 3 - 1, column + threadIdx.x % 3 - 1);
    for (u32 other = threadIdx.x; other < a.layers; other += BLOCK)
        if (other == layer ? is_open : tile.wakes[4] != 0) a.wake(other, row, column);
    __syncthreads();
}

KERNEL(field_round, Field) {
    __shared__ Tile tile;
    const u32 count = a.progress->counts[a.round % 3];
    if (thread_number() == 0) {
        a.progress->counts[(a.round + 2) % 3] = 0;
        if (count > 0) a.progress->rounds = a.round + 1;
    }
    if (blockIdx.x >= count) return;
    if (threadIdx.x == 0) tile.has_changed = 0;
    __syncthreads();
    for (u32 entry = blockIdx.x; entry < count; entry += gridDim.x) {
        const u32 number = a.list(a.round)[entry], line = number / a.across();
        relax(a, tile, line / a.down(), line % a.down(), number % a.across());
    }
}
