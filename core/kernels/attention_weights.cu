// The weights themselves, for a caller who asks. One sweep over the keys finds each row's largest
// score and sum, which the log-sum-exp holds less exactly, and a second writes.
KERNEL(attention_weights, Attention) {
    __shared__ Tiles tiles;
    for_tasks<false>(a, SIDE, a.channels, [&](Task task) {
        const Masks masks(a, task.sample);
        const Rows k = a.k.of(task.sample, task.key_head),
                   out = a.weights.of(task.sample, task.head);
        const Source q{a.q.of(task.sample, task.head), task.first, present_queries(a, task.first)};
        const i64 end = masks.key_end(task.first + SIDE);
        Softmax softmax;
        for (i64 key = 0; key < end; key += SIDE) {
            Square dots = dot_products(a, tiles, q, {k, key, present_keys(masks, key)});
            const Sight sight = Sight::of_queries(masks, q, key);
            UNROLL for (i32 r = 0; r < SPAN; r++) softmax.absorb(a, sight, dots, r);
        }
        T shares[SPAN];
        UNROLL for (i32 r = 0; r < SPAN; r++) shares[r] =
            reciprocal_or_zero(sum_lanes<LANES>(softmax.sums[r]));

        for (i64 key = 0; key < a.keys; key += SIDE) {
            const Square dots = key < end
                                    ? dot_products(a, tiles, q, {k, key, present_keys(masks, key)})
                                    : Square{};
            const Sight sight = Sight::of_queries(masks, q, key);
            const Dropout dropout(
                a, a.row_number(task.sample, task.head, task.first) * a.keys + key, a.keys, 1);
            UNROLL for (i32 r = 0; r < SPAN; r++) {
                Channels weights;
                UNROLL for (i32 c = 0; c < SPAN; c++) {
                    const T term =
                        exp_of(sight.score(a, dots, r, c) - shift_for(softmax.largest[r]));
                    weights.at[c] = sight.sees(r, c) ? term * shares[r] * dropout.factor(r, c) : 0;
                }
                const i32 columns = i32(lesser(a.keys - key, i64(SIDE))) - own_column(0);
                if (q.present >> r & 1)
                    store_strided(out.locate(task.first + own_row(r), key + own_column(0)),
                                  LANES * out.step, a.weights_dtype, (columns + LANES - 1) / LANES,
                                  false, weights);
            }
        }
    });
}
