// The portable forward pass: a block takes a tile of queries past all the keys that they see.
RESIDENT_KERNEL(attention, Attention, PX_HEAD == 64 ? 2 : 1) {
    __shared__ Tiles tiles;
    for_tasks<false>(a, SIDE, PX_HEAD, [&](Task task) {
        const Masks masks(a, task.sample);
        const i64 end = masks.key_end(task.first + SIDE);
        const Source q{a.q.of(task.sample, task.head), task.first, present_queries(a, task.first)};
        Softmax softmax;
        Totals totals;
        for (i64 key = masks.first_key(task.first) / SIDE * SIDE; key < end; key += SIDE) {
            if (is_padding(masks, key)) continue;
            const u32 present = present_keys(masks, key);
            Square weights =
                dot_products(a, tiles, q, {a.k.of(task.sample, task.key_head), key, present});
            const Sight sight = Sight::of_queries(masks, q, key);
            UNROLL for (i32 r = 0; r < SPAN; r++)
                totals.scale_row(r, softmax.absorb(a, sight, weights, r));
            if (a.drops()) {
                const Dropout dropout(
                    a, a.row_number(task.sample, task.head, task.first) * a.keys + key, a.keys, 1);
                UNROLL for (i32 i = 0; i < SPAN * SPAN; i++) weights.at[i / SPAN][i % SPAN] *=
                    dropout.factor(i / SPAN, i % SPAN);
            }
            totals.add(a, tiles, task, weights, sight.band,
                       {a.v.of(task.sample, task.key_head), key, present});
        }

        UNROLL for (i32 r = 0; r < SPAN; r++) {
            const T sum = sum_lanes<LANES>(softmax.sums[r]);
            if (!(q.present >> r & 1)) continue;
            totals.scale_row(r, reciprocal_or_zero(sum));
            totals.write_row(a, a.y, task, r);
            if (a.lse && task.channel + own_channel() == 0)
                *global<T>(a.lse.of(task.sample, task.head).locate(task.first + own_row(r))) =
                    shift_for(softmax.largest[r]) + log_of(sum);
        }
    });
}
