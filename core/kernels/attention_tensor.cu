// The forward pass on tensor cores.

// The running softmax of a lane's two rows, before the scale. Each lane has its part of the sums.
struct Softmax {
    f32 largest[2] = {-infinity(), -infinity()}, sums[2] = {};

    // Turns dot products into weights, and brings the totals to the same scale.
    DEVICE void absorb(f32 rate, Block<TILE_ROWS> &dots, Totals &totals) {
        f32 top[] = {largest[0], largest[1]}, shifts[2], factors[2];
        dots.each([&](f32 dot, i32 half, i32) { top[half] = larger(top[half], dot); });
        UNROLL for (i32 half = 0; half < 2; half++) {
            top[half] = largest_of_lanes<4>(top[half]);
            shifts[half] = shift_for(top[half]);
            factors[half] = ptx_ex2((largest[half] - shifts[half]) * rate);
            largest[half] = top[half];
            sums[half] *= factors[half];
        }
        dots.each([&](f32 &dot, i32 half, i32) {
            sums[half] += dot = ptx_ex2((dot - shifts[half]) * rate);
        });
        if (ballot(factors[0] != 1 || factors[1] != 1))
            totals.each([&](f32 &total, i32 half, i32) { total *= factors[half]; });
    }
};

RESIDENT_KERNEL(attention, Attention, PX_HEAD == 64 ? 2 : 1) {
    const f32 scale = f32(a.scale);
    for_tasks<false>(a, BLOCK_ROWS, PX_HEAD, [&](Task task) {
        const Masks masks(a, task.sample);
        const i32 first = task.first + warp_row(), end = i32(a.queries);
        const Factor<PX_HEAD> q(a, a.q.of(task.sample, task.head), first, end);
        Softmax softmax;
        Totals totals;
        for_key_tiles(a, masks, task, [&](i32 key, u64 present, const Tile &k, const Tile &v) {
            const Sight<TILE_ROWS> sight{masks.by_queries(first, key), present};
            if (sight.is_blind()) return;
            Block<TILE_ROWS> weights = dot_products<TILE_ROWS>(q, k, 0);
            sight.hide(weights, -infinity());
            softmax.absorb(scale * LOG2_E, weights, totals);
            if (a.drops())
                Dropout<TILE_ROWS>(a, a.row_number(task.sample, task.head, first) * a.keys + key,
                                   a.keys, 1)
                    .apply(weights, 1);
            totals.add<TILE_ROWS>(weights, sight, v, 0);
        });

        f32 shares[2];
        UNROLL for (i32 half = 0; half < 2; half++) {
            const f32 sum = sum_lanes<4>(softmax.sums[half]);
            shares[half] = reciprocal_or_zero(sum) * f32(a.keep_scale);
            if (a.lse && own_column() == 0 && first + own_row(half) < end)
                *global<f32>(a.lse.of(task.sample, task.head).locate(first + own_row(half))) =
                    __fmul_rn(shift_for(softmax.largest[half]), scale) + log_of(sum);
        }
        totals.each([&](f32 &total, i32 half, i32) { total *= shares[half]; });
        totals.write(a, a.y.of(task.sample, task.head), first, end, false);
    });
}
