// The forward pass for few queries, which is bound by reading the keys and values. A block takes a
// stretch of them for several rows, which are the queries of all heads that share them, and a
// second kernel merges the stretches. Those past `used_keys` cost nothing.

enum { STRETCH = BLOCK, ROWS = 4, LANE_CHANNELS = 8, RUNS = LANE_CHANNELS / SPAN };
// The keys whose loads a group has under way at once.
enum { AHEAD = SPAN };

// For one row and stretch: the largest score, the sum of the weights, and each channel's total.
DEVICE T *partial_of(const Attention &a, i64 row_number, i64 stretch) {
    return global<T>(a.workspace) +
           (row_number * divide_up(a.keys, STRETCH) + stretch) * (a.channels + 2);
}

struct Stretch {
    T scores[ROWS][STRETCH];
    bool present[STRETCH];
    T totals[BLOCK * LANE_CHANNELS];
};

// `a.width` neighbouring threads share a key.
DEVICE i32 own_channel(const Attention &a, i32 run) {
    return ((threadIdx.x & (a.width - 1)) + run * a.width) * SPAN;
}

// Gives each group its keys' or values' channels. All groups take the same number of turns.
template <class Visit>
DEVICE void for_keys(const Attention &a, const Stretch &stretch, Rows rows, i64 first, i32 count,
                     Visit visit) {
    const i32 groups = BLOCK / a.width, group = threadIdx.x / a.width;
    ROLLED for (i32 start = 0; start < count; start += AHEAD * groups) {
        Channels x[AHEAD][RUNS];
        UNROLL for (i32 i = 0; i < AHEAD * RUNS; i++) {
            const i32 key = start + i / RUNS * groups + group;
            x[i / RUNS][i % RUNS] = a.fetch(rows, first + key, own_channel(a, i % RUNS),
                                            key < count && stretch.present[key]);
        }
        UNROLL for (i32 turn = 0; turn < AHEAD; turn++) {
            if (start + turn * groups >= count) break;
            T channels[LANE_CHANNELS];
            UNROLL for (i32 run = 0; run < RUNS; run++) {
                const Channels wide = a.widen(x[turn][run]);
                UNROLL for (i32 i = 0; i < SPAN; i++) channels[run * SPAN + i] = wide.at[i];
            }
            visit(start + turn * groups + group, channels);
        }
    }
}

// The rows of a block. Each sees the keys of its stretch from `skipped` to `seen`.
struct Share {
    i64 sample, key_head, first_row, first_key;
    i32 rows, keys, skipped[ROWS], seen[ROWS];

    DEVICE i64 head(const Attention &a, i32 r) const {
        return key_head * a.group + u32(first_row + r) / u32(a.queries);
    }
    DEVICE i64 query(const Attention &a, i32 r) const {
        return u32(first_row + r) % u32(a.queries);
    }
    DEVICE T *partial(const Attention &a, i32 r) const {
        return partial_of(a, a.row_number(sample, key_head * a.group, first_row + r),
                          first_key / STRETCH);
    }
};

DEVICE void score_keys(const Attention &a, const Share &share, Stretch &stretch) {
    Channels q[ROWS][RUNS];
    UNROLL for (i32 r = 0; r < ROWS; r++) {
        const Rows rows = a.q.of(share.sample, share.head(a, r));
        UNROLL for (i32 run = 0; run < RUNS; run++) q[r][run] =
            a.widen(a.fetch(rows, share.query(a, r), own_channel(a, run), r < share.rows));
    }
    for_keys(a, stretch, a.k.of(share.sample, share.key_head), share.first_key, share.keys,
             [&](i32 key, const T *k) {
                 T dots[ROWS] = {};
                 UNROLL for (i32 i = 0; i < ROWS * LANE_CHANNELS; i++) dots[i % ROWS] +=
                     q[i % ROWS][i / ROWS / SPAN].at[i / ROWS % SPAN] * k[i / ROWS];
                 ROLLED for (u32 mask = a.width / 2; mask > 0; mask /= 2) {
                     UNROLL for (i32 r = 0; r < ROWS; r++) dots[r] += shuffle_xor(dots[r], mask);
                 }
                 if (own_channel(a, 0) != 0) return;
                 UNROLL for (i32 r = 0; r < ROWS; r++) stretch.scores[r][key] = dots[r];
             });
}

// Each row has its own threads.
DEVICE void weigh_keys(const Attention &a, const Share &share, Stretch &stretch) {
    enum { WIDTH = BLOCK / ROWS, EACH = STRETCH / WIDTH };
    const i32 r = threadIdx.x / WIDTH;
    const Group group{0, true, WIDTH, threadIdx.x % WIDTH};
    i32 skipped = 0, seen = 0;
    UNROLL for (i32 row = 0; row < ROWS; row++) {
        skipped = row == r ? share.skipped[row] : skipped;
        seen = row == r ? share.seen[row] : seen;
    }
    T scores[EACH], largest = -infinity(), sum = 0;
    UNROLL for (i32 i = 0; i < EACH; i++) {
        const i32 key = group.lane + i * WIDTH;
        scores[i] = key >= skipped && key < seen && stretch.present[key]
                        ? stretch.scores[r][key] * T(a.scale)
                        : -infinity();
        largest = larger(largest, scores[i]);
    }
    largest = group.fold(largest, [](T x, T y) { return larger(x, y); });
    UNROLL for (i32 i = 0; i < EACH; i++) sum += stretch.scores[r][group.lane + i * WIDTH] =
        exp_of(scores[i] - shift_for(largest));
    sum = group.sum(sum);
    if (group.lane != 0 || r >= share.rows) return;
    share.partial(a, r)[0] = largest;
    share.partial(a, r)[1] = sum;
}

DEVICE void add_values(const Attention &a, const Share &share, Stretch &stretch) {
    T totals[ROWS][LANE_CHANNELS] = {};
    for_keys(a, stretch, a.v.of(share.sample, share.key_head), share.first_key, share.keys,
             [&](i32 key, const T *v) {
                 UNROLL for (i32 r = 0; r < ROWS; r++) {
                     if (key < share.skipped[r] || key >= share.seen[r]) continue;
                     const T weight = stretch.scores[r][key];
                     UNROLL for (i32 i = 0; i < LANE_CHANNELS; i++) totals[r][i] += weight * v[i];
                 }
             });
    const u32 pitch = a.width * LANE_CHANNELS;
    UNROLL for (i32 r = 0; r < ROWS; r++) {
        if (r >= share.rows) break;
        __syncthreads();
        UNROLL for (i32 i = 0; i < LANE_CHANNELS; i++)
            stretch.totals[threadIdx.x / a.width * pitch + own_channel(a, i / SPAN) + i % SPAN] =
            totals[r][i];
        __syncthreads();
        if (i32(threadIdx.x) >= a.channels) continue;
        T total = 0;
        ROLLED for (u32 at = threadIdx.x; at < BLOCK * LANE_CHANNELS; at += pitch) total +=
            stretch.totals[at];
        share.partial(a, r)[2 + threadIdx.x] = total;
    }
}

KERNEL(attention_stretches, Attention) {
    __shared__ Stretch stretch;
    const u64 rows = a.group * a.queries, parts = divide_up(rows, ROWS),
              per_stretch = a.batch * a.key_heads * parts;
    for (u64 task = blockIdx.x; task < per_stretch * divide_up(a.keys, STRETCH);
         task += gridDim.x) {
        const u64 head = task % per_stretch / parts;
        Share share{i64(head / a.key_heads), i64(head % a.key_heads), i64(task % parts * ROWS),
                    i64(task / per_stretch * STRETCH)};
        const Masks masks(a, share.sample);
        if (share.first_key >= masks.keys) continue;
        share.rows = i32(lesser(rows - share.first_row, u64(ROWS)));
        share.keys = i32(lesser(masks.keys - share.first_key, i64(STRETCH)));
        UNROLL for (i32 r = 0; r < ROWS; r++) share.seen[r] =
            r < share.rows ? Band::clamped(masks.key_end(share.query(a, r) + 1) - share.first_key)
                           : 0;
        UNROLL for (i32 r = 0; r < ROWS; r++) share.skipped[r] =
            Band::clamped(masks.first_key(share.query(a, r)) - share.first_key);

        const i64 own_key = share.first_key + threadIdx.x;
        stretch.present[threadIdx.x] = own_key >= masks.first_key(0) && masks.has_key(own_key);
        __syncthreads();
        score_keys(a, share, stretch);
        __syncthreads();
        weigh_keys(a, share, stretch);
        __syncthreads();
        add_values(a, share, stretch);
    }
}

// A thread for each element of the output.
KERNEL(attention_merge, Attention) {
    const i64 pitch = a.channels + 2;
    for (u64 task = thread_number(); task < u64(a.batch * a.heads * a.queries * a.channels);
         task += thread_count()) {
        const i64 row = task / a.channels, channel = task % a.channels, query = row % a.queries,
                  head = row / a.queries % a.heads, sample = row / a.queries / a.heads;
        const i64 stretches = divide_up(Masks(a, sample).keys, STRETCH);
        const T *partials = partial_of(a, row, 0);
        T largest = -infinity(), sum = 0, total = 0;
        for (i64 i = 0; i < stretches; i++) largest = larger(largest, partials[i * pitch]);
        for (i64 i = 0; i < stretches; i++) {
            const T factor = exp_of(partials[i * pitch] - shift_for(largest));
            sum += factor * partials[i * pitch + 1];
            total += factor * partials[i * pitch + 2 + channel];
        }
        store_float(a.y.of(sample, head).locate(query, channel), a.dtype,
                    total * reciprocal_or_zero(sum));
        if (a.lse && channel == 0)
            *global<T>(a.lse.of(sample, head).locate(query)) = shift_for(largest) + log_of(sum);
    }
}
