// The portable backward pass. One kernel sums over keys and one over queries, and each computes the
// weights again, so that every gradient has one writer.

// From the dot products of queries with keys and of dy with values, to the weights after dropout
// and the gradients of the scores.
template <class Lookup>
DEVICE void differentiate(const Attention &a, const Sight &sight, const Dropout &dropout,
                          Square &weights, Square &slopes, Lookup statistics_at) {
    UNROLL for (i32 i = 0; i < SPAN * SPAN; i++) {
        const i32 r = i / SPAN, c = i % SPAN;
        const Statistics query = statistics_at(r, c);
        const T weight = exp_of(sight.score(a, weights, r, c) - query.lse),
                slope = weight * (slopes.at[r][c] * dropout.factor(r, c) - query.expected);
        weights.at[r][c] = sight.sees(r, c) ? weight * dropout.factor(r, c) : T(0);
        slopes.at[r][c] = sight.sees(r, c) ? slope : T(0);
    }
}

RESIDENT_KERNEL(attention_query_gradients, Attention, PX_HEAD == 64 ? 2 : 1) {
    __shared__ Tiles tiles;
    for_tasks<false>(a, SIDE, PX_HEAD, [&](Task task) {
        const Masks masks(a, task.sample);
        const i64 end = masks.key_end(task.first + SIDE);
        const Source q{a.q.of(task.sample, task.head), task.first, present_queries(a, task.first)},
            dy{a.dy.of(task.sample, task.head), task.first, q.present};
        const Statistics *statistics = statistics_of(a, task.sample, task.head) + task.first;
        Totals dq;
        for (i64 key = masks.first_key(task.first) / SIDE * SIDE; key < end; key += SIDE) {
            if (is_padding(masks, key)) continue;
            const Source k{a.k.of(task.sample, task.key_head), key, present_keys(masks, key)},
                v{a.v.of(task.sample, task.key_head), key, k.present};
            Square weights = dot_products(a, tiles, q, k), slopes = dot_products(a, tiles, dy, v);
            const Sight sight = Sight::of_queries(masks, q, key);
            const Dropout dropout(
                a, a.row_number(task.sample, task.head, task.first) * a.keys + key, a.keys, 1);
            differentiate(a, sight, dropout, weights, slopes,
                          [&](i32 r, i32) { return statistics[own_row(r)]; });
            dq.add(a, tiles, task, slopes, sight.band, k);
        }
        UNROLL for (i32 r = 0; r < SPAN; r++) {
            dq.scale_row(r, T(a.scale));
            if (q.present >> r & 1) dq.write_row(a, a.dq, task, r);
        }
    });
}

KERNEL(attention_key_gradients, Attention) {
    __shared__ Tiles tiles;
    for_tasks<true>(a, SIDE, PX_HEAD, [&](Task task) {
        const Masks masks(a, task.sample);
        const Source k{a.k.of(task.sample, task.head), task.first, present_keys(masks, task.first)},
            v{a.v.of(task.sample, task.head), task.first, k.present};
        const i64 group = a.group, start = masks.first_query(task.first) / SIDE * SIDE;
        const i64 end = is_padding(masks, task.first) ? 0 : masks.query_end(task.first + SIDE);
        Totals dk, dv;
        for (i64 head = task.head * group; head < (task.head + 1) * group; head++) {
            for (i64 query = start; query < end; query += SIDE) {
                const Source q{a.q.of(task.sample, head), query, present_queries(a, query)},
                    dy{a.dy.of(task.sample, head), query, q.present};
                Square weights = dot_products(a, tiles, k, q),
                       slopes = a.dk ? dot_products(a, tiles, v, dy) : Square{};
                const Sight sight{
                    masks.by_keys(task.first, query), k.present,
                    bits_where([&](i32 c) { return query + own_column(c) < a.queries; })};
                const Dropout dropout(
                    a, a.row_number(task.sample, head, query) * a.keys + task.first, 1, a.keys);
                const Statistics *statistics = statistics_of(a, task.sample, head) + query;
                differentiate(a, sight, dropout, weights, slopes,
                              [&](i32, i32 c) { return statistics[own_column(c)]; });
                if (a.dv) dv.add(a, tiles, task, weights, sight.band, dy);
                if (a.dk) dk.add(a, tiles, task, slopes, sight.band, q);
            }
        }
        UNROLL for (i32 r = 0; r < SPAN; r++) {
            if (task.first + own_row(r) >= a.keys) continue;
            // A hidden key's weights of 0 may have met NaN.
            const bool is_present = k.present >> r & 1;
            dk.change_row(r, [&](T &total) { total = is_present ? total * T(a.scale) : T(0); });
            dv.change_row(r, [&](T &total) { total = is_present ? total : T(0); });
            if (a.dk) dk.write_row(a, a.dk, task, r);
            if (a.dv) dv.write_row(a, a.dv, task, r);
        }
    });
}
