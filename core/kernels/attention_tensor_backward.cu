// The backward pass on tensor cores. One kernel sums over keys and one over queries, and each
// computes the weights again, so that every gradient has one writer.

// The rows of a tile that a warp takes at a time, for which its registers have room.
enum { KEY_SLICE = 32, QUERY_SLICE = TILE_ROWS / 2 };

// From the dot products of queries with keys and of dy with values, to the weights after dropout,
// without its scale, and the gradients of the scores.
template <i32 columns, class Draw, class Lookup>
DEVICE void differentiate(const Attention &a, const Sight<columns> &sight, Block<columns> &weights,
                          Block<columns> &slopes, Draw draw_dropout, Lookup statistics_at) {
    Dropout<columns> dropout;
    if (a.drops()) (dropout = draw_dropout()).apply(slopes, f32(a.keep_scale));
    weights.each([&](f32 &weight, i32 half, i32 column) {
        const Statistics query = statistics_at(half, column);
        weight = weight_of(weight, f32(a.scale), query.lse);
        f32 &slope = slopes.at[column / 8][2 * half + column % 2];
        slope = weight * (slope - query.expected);
    });
    if (a.drops()) dropout.apply(weights, 1);
    sight.hide(weights, 0);
    sight.hide(slopes, 0);
}

RESIDENT_KERNEL(attention_query_gradients, Attention, PX_HEAD == 64 ? 2 : 1) {
    for_tasks<false>(a, BLOCK_ROWS, PX_HEAD, [&](Task task) {
        const Masks masks(a, task.sample);
        const i32 first = task.first + warp_row(), end = i32(a.queries);
        const Factor<PX_HEAD> q(a, a.q.of(task.sample, task.head), first, end),
            dy(a, a.dy.of(task.sample, task.head), first, end);
        Statistics statistics[2];
        UNROLL for (i32 half = 0; half < 2; half++) statistics[half] =
            statistics_of(a, task.sample, task.head)[lesser(first + own_row(half), end - 1)];
        Totals dq;
        for_key_tiles(a, masks, task, [&](i32 key, u64 present, const Tile &k, const Tile &v) {
            ROLLED for (i32 slice = 0; slice < TILE_ROWS; slice += KEY_SLICE) {
                const Sight<KEY_SLICE> sight{masks.by_queries(first, key + slice),
                                             present >> slice & low_bits(KEY_SLICE)};
                if (sight.is_blind()) continue;
                Block<KEY_SLICE> weights = dot_products<KEY_SLICE>(q, k, slice),
                                 slopes = dot_products<KEY_SLICE>(dy, v, slice);
                const auto draw = [&] {
                    const i64 row = a.row_number(task.sample, task.head, first);
                    return Dropout<KEY_SLICE>(a, row * a.keys + key + slice, a.keys, 1);
                };
                differentiate(a, sight, weights, slopes, draw,
                              [&](i32 half, i32) { return statistics[half]; });
                dq.add<KEY_SLICE>(slopes, sight, k, slice);
            }
        });
        dq.each([&](f32 &total, i32, i32) { total *= f32(a.scale); });
        dq.write(a, a.dq.of(task.sample, task.head), first, end, a.accumulates);
    });
}

struct QueryTile {
    Tile q, dy;
    alignas(16) Statistics statistics[TILE_ROWS];

    static DEVICE u64 present(const Attention &a, i32 first) {
        return low_bits(lesser(i32(a.queries) - first, i32(TILE_ROWS)));
    }

    DEVICE void fetch(const Attention &a, i32 sample, i32 head, i32 first) {
        q.fetch(a, a.q.of(sample, head), first, present(a, first));
        dy.fetch(a, a.dy.of(sample, head), first, present(a, first));
        if (threadIdx.x < TILE_ROWS / 2)
            ptx_cp_async(&statistics[2 * threadIdx.x],
                         u64(statistics_of(a, sample, head) + first + 2 * threadIdx.x), 16);
    }
};

// Visits the tiles of queries that see a block's keys, head by head, while the next ones arrive.
template <class Visit>
DEVICE void for_query_tiles(const Attention &a, const Masks &masks, const Task &task, Visit visit) {
    __shared__ QueryTile tiles[2];
    const i32 start = masks.first_query(task.first) / TILE_ROWS * TILE_ROWS,
              head_end = i32((task.head + 1) * a.group);
    if (start >= a.queries) return;
    ROLLED for (i32 head = i32(task.head * a.group), query = start - TILE_ROWS, turn = 0;
                head < head_end; turn ^= 1) {
        const bool is_last = query + TILE_ROWS >= i32(a.queries);
        const i32 next_head = head + is_last, next = is_last ? start : query + TILE_ROWS;
        ptx_cp_async_wait_all();
        __syncthreads();
        if (next_head < head_end) tiles[turn ^ 1].fetch(a, task.sample, next_head, next);
        if (query >= start) visit(head, query, tiles[turn]);
        head = next_head;
        query = next;
    }
}

KERNEL(attention_key_gradients, Attention) {
    for_tasks<true>(a, BLOCK_ROWS, PX_HEAD, [&](Task task) {
        const Masks masks(a, task.sample);
        const i32 first = task.first + warp_row(), end = i32(a.keys);
        const Factor<PX_HEAD> k(a, a.k.of(task.sample, task.head), first, end),
            v(a, a.v.of(task.sample, task.head), first, end);
        const u32 own_keys = ballot(lane() < WARP_ROWS && masks.has_key(first + lane()));
        Totals dk, dv;
        for_query_tiles(a, masks, task, [&](i32 head, i32 query, const QueryTile &tile) {
            ROLLED for (i32 slice = 0; slice < TILE_ROWS && own_keys; slice += QUERY_SLICE) {
                const Sight<QUERY_SLICE> sight{masks.by_keys(first, query + slice),
                                               QueryTile::present(a, query + slice) &
                                                   low_bits(QUERY_SLICE)};
                if (sight.is_blind()) continue;
                Block<QUERY_SLICE> weights = dot_products<QUERY_SLICE>(k, tile.q, slice),
                                   slopes = dot_products<QUERY_SLICE>(v, tile.dy, slice);
                const auto draw = [&] {
                    const i64 row = a.row_number(task.sample, head, query + slice);
                    return Dropout<QUERY_SLICE>(a, row * a.keys + first, 1, a.keys);
                };
                differentiate(a, sight, weights, slopes, draw, [&](i32, i32 column) {
                    return tile.statistics[slice + own_column() + column];
                });
                const Factor<QUERY_SLICE> narrow_slopes(slopes);
                dv.add<QUERY_SLICE>(weights, sight, tile.dy, slice);
                dk.add(narrow_slopes, sight, tile.q, slice);
            }
        });

        // A hidden key's rows have been computed like the others, and touch no other row.
        const auto finish = [&](Totals &totals, const Heads &out, f64 scale) {
            totals.each([&](f32 &total, i32 half, i32) {
                total = own_keys >> own_row(half) & 1 ? total * f32(scale) : 0;
            });
            if (out) totals.write(a, out.of(task.sample, task.head), first, end, a.accumulates);
        };
        finish(dk, a.dk, a.scale);
        finish(dv, a.dv, a.keep_scale);
    });
}
