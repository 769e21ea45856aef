// The forward pass on tensor cores.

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
            softmax.absorb(scale * LOG2_E, weights);
            if (ballot(softmax.factors[0] != 1 || softmax.factors[1] != 1)) softmax.rescale(totals);
            if (a.drops())
                Dropout<TILE_ROWS>(a, a.row_number(task.sample, task.head, first) * a.keys + key,
                                   a.keys, 1)
                    .apply(weights, 1);
            totals.add<TILE_ROWS>(weights, sight, v, 0);
        });
        softmax.finish(a, task, totals);
        totals.write(a, a.y.of(task.sample, task.head), first, end, false);
    });
}
