// The forward pass for few queries, which is bound by reading the keys and values. A block takes a
// stretch of them for a few rows, which are queries of the heads that share them. If there are
// several stretches, a second kernel merges them. Those past `used_keys` cost nothing.

enum { STRETCH = BLOCK, MAX_ROWS = 4, LANE_CHANNELS = 8, RUNS = LANE_CHANNELS / SPAN };
// The keys whose loads a group has under way at once.
enum { AHEAD = SPAN };
enum { MAX_CHANNELS = 32 * LANE_CHANNELS, WARPS = BLOCK / PX_WARP };

struct Decoding : Attention {
    u32 block_rows, has_stretches;
};

// One row's softmax over some of the keys, with one channel's weighted sum of their values.
struct Partial {
    T largest, sum, total;
};

// Merges the partial results that `part_at` gives for 0 to `count`.
template <class Lookup> DEVICE Partial merged(i32 count, Lookup part_at) {
    Partial all{-infinity(), 0, 0};
    for (i32 i = 0; i < count; i++) all.largest = larger(all.largest, part_at(i).largest);
    for (i32 i = 0; i < count; i++) {
        const Partial part = part_at(i);
        const T factor = exp_of(part.largest - shift_for(all.largest));
        all.sum = mul_add(factor, part.sum, all.sum);
        all.total = mul_add(factor, part.total, all.total);
    }
    return all;
}

// For one row and stretch: the largest score, the sum of the weights, and each channel's total.
DEVICE T *partials_of(const Attention &a, i64 row_number, i64 stretch) {
    return global<T>(a.workspace) +
           (row_number * divide_up(a.keys, STRETCH) + stretch) * (a.channels + 2);
}

struct Query {
    i64 sample, head, position;

    DEVICE void store(const Attention &a, i32 channel, Partial all) const {
        store_float(a.y.of(sample, head).locate(position, channel), a.dtype,
                    all.total * reciprocal_or_zero(all.sum));
        if (a.lse && channel == 0)
            *global<T>(a.lse.of(sample, head).locate(position)) =
                shift_for(all.largest) + log_of(all.sum);
    }
};

// A thread's share of a key, a value or a query. `a.width` neighbouring threads have all of it.
struct Share {
    Channels runs[RUNS];

    static DEVICE i32 channel(const Attention &a, i32 i) {
        return (threadIdx.x % a.width + i / SPAN * a.width) * SPAN + i % SPAN;
    }
    DEVICE void fetch(const Attention &a, Rows rows, i64 row, bool wanted) {
        UNROLL for (i32 run = 0; run < RUNS; run++) runs[run] =
            a.fetch(rows, row, channel(a, run * SPAN), wanted);
    }
    DEVICE T at(const Attention &a, i32 i) const { return a.widen(runs[i / SPAN]).at[i % SPAN]; }
};

// One query, and its running softmax over the keys that a group of threads has taken.
struct Row {
    Query query;
    Share q;
    // It sees the keys of the stretch from `skipped` to `seen`.
    i32 skipped, seen;
    T largest = -infinity(), sum = 0, totals[LANE_CHANNELS] = {};

    DEVICE void rescale(T top) {
        const T factor = exp_of(largest - shift_for(top));
        largest = top;
        sum *= factor;
        UNROLL for (i32 i = 0; i < LANE_CHANNELS; i++) totals[i] *= factor;
    }

    // A key that is not present has the number -1.
    DEVICE void absorb(const Attention &a, const i32 (&keys)[AHEAD], const Share (&k)[AHEAD],
                       const Share (&v)[AHEAD]) {
        const auto sees = [&](i32 turn) { return keys[turn] >= skipped && keys[turn] < seen; };
        T scores[AHEAD], top = largest;
        UNROLL for (i32 turn = 0; turn < AHEAD; turn++) {
            T dot = 0;
            UNROLL for (i32 i = 0; i < LANE_CHANNELS; i++) dot =
                mul_add(q.at(a, i), k[turn].at(a, i), dot);
            for (u32 mask = a.width / 2; mask > 0; mask /= 2) dot += shuffle_xor(dot, mask);
            scores[turn] = sees(turn) ? dot * T(a.scale) : -infinity();
            top = larger(top, scores[turn]);
        }
        rescale(top);
        UNROLL for (i32 turn = 0; turn < AHEAD; turn++) {
            if (!sees(turn)) continue;
            const T weight = exp_of(scores[turn] - shift_for(top));
            sum += weight;
            UNROLL for (i32 i = 0; i < LANE_CHANNELS; i++) totals[i] =
                mul_add(weight, v[turn].at(a, i), totals[i]);
        }
    }

    // Merges the groups of the block. Each thread gets the channel of its own number.
    DEVICE Partial gather(const Attention &a) {
        __shared__ T warps[WARPS][2 + MAX_CHANNELS];
        T top = largest, *own = warps[threadIdx.x / PX_WARP];
        for (u32 mask = a.width; mask < PX_WARP; mask *= 2)
            top = larger(top, shuffle_xor(top, mask));
        rescale(top);
        for (u32 mask = a.width; mask < PX_WARP; mask *= 2) {
            sum += shuffle_xor(sum, mask);
            UNROLL for (i32 i = 0; i < LANE_CHANNELS; i++) totals[i] +=
                shuffle_xor(totals[i], mask);
        }
        __syncthreads();
        if (threadIdx.x % PX_WARP < a.width) {
            UNROLL for (i32 i = 0; i < LANE_CHANNELS; i++) own[2 + Share::channel(a, i)] =
                totals[i];
        }
        if (threadIdx.x % PX_WARP == 0) own[0] = largest, own[1] = sum;
        __syncthreads();
        if (i32(threadIdx.x) >= a.channels) return {};
        return merged(WARPS, [&](i32 warp) {
            return Partial{warps[warp][0], warps[warp][1], warps[warp][2 + threadIdx.x]};
        });
    }
};

// Takes the rows from `first_row` on, of those that share a key head.
DEVICE void attend(const Decoding &a, i64 sample, i64 key_head, u32 first_row, i64 stretch) {
    const Masks masks(a, sample);
    const i64 first = stretch * STRETCH;
    if (a.has_stretches && first >= masks.keys) return;
    const u32 queries = u32(a.queries), end = u32(a.group) * queries;
    Row rows[MAX_ROWS];
    UNROLL for (u32 r = 0; r < MAX_ROWS; r++) {
        if (r >= a.block_rows) break;
        const u32 row = lesser(first_row + r, end - 1);
        const Query query =
            rows[r].query = {sample, key_head * a.group + row / queries, row % queries};
        rows[r].q.fetch(a, a.q.of(sample, query.head), query.position, true);
        rows[r].skipped = greater(Band::clamped(masks.first_key(query.position) - first), 0);
        rows[r].seen = Band::clamped(masks.key_end(query.position + 1) - first);
    }

    const i32 count = Band::clamped(masks.keys - first), groups = BLOCK / a.width;
    ROLLED for (i32 start = 0; start < count; start += AHEAD * groups) {
        i32 keys[AHEAD];
        Share k[AHEAD], v[AHEAD];
        UNROLL for (i32 turn = 0; turn < AHEAD; turn++) {
            const i32 key = start + turn * groups + threadIdx.x / a.width;
            const bool is_present =
                key < count && first + key >= masks.first_key(0) && masks.has_key(first + key);
            keys[turn] = is_present ? key : -1;
            k[turn].fetch(a, a.k.of(sample, key_head), first + key, is_present);
            v[turn].fetch(a, a.v.of(sample, key_head), first + key, is_present);
        }
        UNROLL for (u32 r = 0; r < MAX_ROWS; r++) if (r < a.block_rows) rows[r].absorb(a, keys, k,
                                                                                       v);
    }

    UNROLL for (u32 r = 0; r < MAX_ROWS; r++) {
        if (r >= a.block_rows || first_row + r >= end) break;
        const Partial all = rows[r].gather(a);
        const Query query = rows[r].query;
        if (i32(threadIdx.x) >= a.channels) continue;
        if (!a.has_stretches) {
            query.store(a, threadIdx.x, all);
            continue;
        }
        T *partials = partials_of(a, a.row_number(sample, query.head, query.position), stretch);
        partials[2 + threadIdx.x] = all.total;
        if (threadIdx.x == 0) partials[0] = all.largest, partials[1] = all.sum;
    }
}

// The host sends only as many tasks as there can be blocks.
KERNEL(attention_stretches, Decoding) {
    const u32 parts = u32(divide_up(u32(a.group * a.queries), a.block_rows)),
              heads = u32(a.batch * a.key_heads), head = blockIdx.x / parts % heads;
    attend(a, head / u32(a.key_heads), head % u32(a.key_heads), blockIdx.x % parts * a.block_rows,
           blockIdx.x / parts / heads);
}

// A thread for each element of the output.
KERNEL(attention_merge, Decoding) {
    const u32 row = u32(thread_number()) / a.channels, channel = u32(thread_number()) % a.channels,
              head = row / u32(a.queries);
    const Query query{head / u32(a.heads), head % u32(a.heads), row % u32(a.queries)};
    if (query.sample >= a.batch) return;
    const T *partials = partials_of(a, row, 0);
    const i32 stretches = i32(divide_up(Masks(a, query.sample).keys, STRETCH));
    query.store(a, channel, merged(stretches, [&](i32 stretch) {
                    const T *own = partials + stretch * (a.channels + 2);
                    return Partial{own[0], own[1], own[2 + channel]};
                }));
}
