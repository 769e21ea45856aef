// The two products of attention on tensor cores, after FlashAttention-2 (Dao 2023). Each warp keeps
// 16 rows in registers, while tiles of the other side pass through shared memory. A head of fewer
// than PX_HEAD channels is filled up with zeros.
//
// Of every 16 x 8 block of a result, lane `l` has four elements: columns `2 (l % 4)` and the next,
// in row `l / 4` and in the eighth after it.

enum { WARP_ROWS = 16, BLOCK_ROWS = BLOCK / 32 * WARP_ROWS, TILE_ROWS = 4096 / PX_HEAD };
#define LOG2_E 1.4426950408889634f

DEVICE i32 lane() { return threadIdx.x % 32; }
DEVICE i32 warp_row() { return threadIdx.x / 32 * WARP_ROWS; }
DEVICE i32 own_row(i32 half) { return lane() / 4 + 8 * half; }
DEVICE i32 own_column() { return lane() % 4 * 2; }
DEVICE u32 ballot(bool vote) { return __ballot_sync(0xFFFFFFFFu, vote); }

// In memory, the lane's elements of a row's first block. Those of the next lie four pairs on.
DEVICE u32 *own_pairs(Rows rows, i32 first, i32 half) {
    return global<u32>(rows.locate(first + own_row(half))) + own_column() / 2;
}

DEVICE u64 low_bits(i32 count) {
    return count <= 0 ? 0 : count >= 64 ? ~u64(0) : (u64(1) << count) - 1;
}

// Sets the sign of each half that is NaN or infinite: adding 1 to an exponent of all ones carries.
DEVICE u32 exponent_carries(u32 pair) {
    return PX_BF16 ? (pair & 0x7F807F80u) + 0x00800080u : (pair & 0x7C007C00u) + 0x04000400u;
}
enum : u32 { SIGNS = 0x80008000u };

// Rows are padded so that the eight of one matrix lie in different banks.
struct alignas(16) Tile {
    enum { RUNS = PX_HEAD / 8 };
    u16 at[TILE_ROWS][PX_HEAD + 8];

    // Starts to copy the rows that have a bit in `present`; the others become 0.
    DEVICE void fetch(const Attention &a, Rows rows, i32 first, u64 present) {
        const i32 channel = threadIdx.x % RUNS * 8;
        const Rows own{rows.address + 2 * lesser(channel, a.channels - 8), rows.pitch, 0};
        UNROLL for (i32 turn = 0; turn < TILE_ROWS * RUNS / BLOCK; turn++) {
            const i32 row = threadIdx.x / RUNS + turn * (BLOCK / RUNS);
            const bool wanted = (present >> row & 1) && channel < a.channels;
            ptx_cp_async(&at[row][channel], own.locate(wanted ? first + row : 0), wanted ? 16 : 0);
        }
    }

    // For the whole warp.
    DEVICE bool is_finite(i32 first, i32 rows) const {
        u32 carries = 0;
        ROLLED for (i32 run = lane(); run < rows * RUNS; run += 32) {
            const Run<u32, 4> pairs = *(const Run<u32, 4> *)&at[first + run / RUNS][run % RUNS * 8];
            UNROLL for (i32 i = 0; i < 4; i++) carries |= exponent_carries(pairs.at[i]);
        }
        return ballot(carries & SIGNS) == 0;
    }
};

// A warp's rows by `columns`, in f32.
template <i32 columns> struct Block {
    f32 at[columns / 8][4] = {};

    // Visits the lane's elements, each with its half of the rows and its column after the lane's
    // own.
    template <class Visit> DEVICE void each(Visit visit) {
        UNROLL for (i32 i = 0; i < columns / 2; i++)
            visit(at[i / 4][i % 4], i % 4 / 2, i / 4 * 8 + i % 2);
    }
};

// Which of a warp's scores count.
template <i32 columns> struct Sight {
    Band band;
    u64 present;

    DEVICE u64 seen_by(i32 row) const {
        return present & (band.most == Band::WIDE ? ~u64(0) : low_bits(row + band.most + 1)) &
               (band.least == -Band::WIDE ? ~u64(0) : ~low_bits(row + band.least));
    }
    DEVICE bool is_on_diagonal() const {
        return band.most < columns - 1 || band.least > 1 - WARP_ROWS;
    }
    DEVICE bool is_blind() const { return band.most <= -WARP_ROWS || band.least >= columns; }

    DEVICE void hide(Block<columns> &block, f32 filler) const {
        if (!is_on_diagonal() && present == low_bits(columns)) return;
        const u64 seen[] = {seen_by(own_row(0)) >> own_column(),
                            seen_by(own_row(1)) >> own_column()};
        block.each(
            [&](f32 &x, i32 half, i32 column) { x = seen[half] >> column & 1 ? x : filler; });
    }
};

// Which of a lane's weights dropout keeps. Their numbers lie `row_step` and `column_step` apart.
template <i32 columns> struct Dropout {
    u32 kept = ~0u;

    Dropout() = default;
    DEVICE Dropout(const Attention &a, u64 first, u64 row_step, u64 column_step)
        : kept(a.kept_bits(columns / 2, [&](u32 i) {
              return first + own_row(i % 4 / 2) * row_step +
                     (own_column() + i / 4 * 8 + i % 2) * column_step;
          })) {}

    DEVICE void apply(Block<columns> &block, f32 scale) const {
        block.each([&](f32 &x, i32 half, i32 column) {
            x *= kept >> (column / 8 * 4 + half * 2 + column % 2) & 1 ? scale : 0;
        });
    }
};

// A warp's rows by `columns`, in the half type, as the left factor of a product.
template <i32 columns> struct Factor {
    u32 at[columns / 16][4];

    Factor() = default;
    DEVICE Factor(const Block<columns> &block) {
        UNROLL for (i32 i = 0; i < columns / 4; i++) at[i / 4][i % 4] =
            ptx_cvt_pair(block.at[i / 2][i % 2 * 2 + 1], block.at[i / 2][i % 2 * 2]);
    }

    DEVICE Factor(const Attention &a, Rows rows, i32 first, i32 end) {
        UNROLL for (i32 half = 0; half < 2; half++) {
            const u32 *pairs = own_pairs(rows, first, half);
            const i32 channels = first + own_row(half) < end ? a.channels : 0;
            UNROLL for (i32 block = 0; block < columns / 8; block++)
                at[block / 2][block % 2 * 2 + half] = 8 * block < channels ? pairs[4 * block] : 0;
        }
    }
};

// Of each of the warp's rows with `columns` rows of a tile.
template <i32 columns>
DEVICE Block<columns> dot_products(const Factor<PX_HEAD> &rows, const Tile &tile, i32 first) {
    Block<columns> dots;
    const u16 *own = &tile.at[first + lane() % 8 + lane() / 16 * 8][lane() / 8 % 2 * 8];
    UNROLL for (i32 step = 0; step < PX_HEAD / 16; step++) {
        UNROLL for (i32 pair = 0; pair < columns / 16; pair++) {
            u32 right[4];
            ptx_ldmatrix(right, own + 16 * (pair * (PX_HEAD + 8) + step));
            ptx_mma(dots.at[2 * pair], rows.at[step], right[0], right[1]);
            ptx_mma(dots.at[2 * pair + 1], rows.at[step], right[2], right[3]);
        }
    }
    return dots;
}

struct Totals : Block<PX_HEAD> {
    // Adds each row's weighted sum of `columns` rows of a tile.
    template <i32 columns>
    DEVICE void add(Factor<columns> weights, const Sight<columns> &sight, const Tile &tile,
                    i32 first) {
        const u16 *own = &tile.at[first + lane() % 16][lane() / 16 * 8];
        if (sight.is_on_diagonal() && !tile.is_finite(first, columns))
            return add_row_by_row(weights, sight, own);
        UNROLL for (i32 step = 0; step < columns / 16; step++) {
            UNROLL for (i32 pair = 0; pair < PX_HEAD / 16; pair++) {
                u32 right[4];
                ptx_ldmatrix_trans(right, own + 16 * (step * (PX_HEAD + 8) + pair));
                ptx_mma(at[2 * pair], weights.at[step], right[0], right[1]);
                ptx_mma(at[2 * pair + 1], weights.at[step], right[2], right[3]);
            }
        }
    }

    // The same products once for each row, with zeros for what it does not see, so that it gets the
    // bits that it would get beside finite values.
    template <i32 columns>
    DEVICE void add_row_by_row(Factor<columns> weights, const Sight<columns> &sight,
                               const u16 *own) {
        ROLLED for (i32 step = 0; step < columns / 16; step++) {
            ROLLED for (i32 row = 0; row < WARP_ROWS; row++) {
                const u32 seen = u32(sight.seen_by(row) >> (16 * step + own_column()));
                const auto mask = [](u32 bits) {
                    return (bits & 1 ? 0xFFFFu : 0) | (bits & 2 ? 0xFFFF0000u : 0);
                };
                UNROLL for (i32 pair = 0; pair < PX_HEAD / 16; pair++) {
                    u32 right[4];
                    ptx_ldmatrix_trans(right, own + 16 * (step * (PX_HEAD + 8) + pair));
                    UNROLL for (i32 side = 0; side < 2; side++) {
                        f32(&totals)[4] = at[2 * pair + side];
                        f32 sums[] = {totals[0], totals[1], totals[2], totals[3]};
                        ptx_mma(sums, weights.at[0], right[2 * side] & mask(seen),
                                right[2 * side + 1] & mask(seen >> 8));
                        UNROLL for (i32 i = 0; i < 4; i++) totals[i] =
                            own_row(i / 2) == row ? sums[i] : totals[i];
                    }
                }
            }
            // Registers have no index, so the steps move up through the first place.
            UNROLL for (i32 i = 4; i < columns / 4; i++) weights.at[i / 4 - 1][i % 4] =
                weights.at[i / 4][i % 4];
        }
    }

    DEVICE void write(const Attention &a, Rows rows, i32 first, i32 end, bool accumulates) const {
        UNROLL for (i32 half = 0; half < 2; half++) {
            if (first + own_row(half) >= end) continue;
            u32 *pairs = own_pairs(rows, first, half);
            UNROLL for (i32 block = 0; block < PX_HEAD / 8; block++) {
                if (8 * block >= a.channels) continue;
                const u32 old = accumulates ? pairs[4 * block] : 0, dtype = PX_BF16 ? BF16 : F16;
                pairs[4 * block] =
                    ptx_cvt_pair(at[block][2 * half + 1] + from_half(u16(old >> 16), dtype),
                                 at[block][2 * half] + from_half(u16(old), dtype));
            }
        }
    }
};

// The running softmax of a lane's two rows, before the scale. Each lane has its part of the sums.
struct Softmax {
    f32 largest[2] = {-infinity(), -infinity()}, sums[2] = {}, factors[2] = {};

    // Turns dot products into weights.
    template <i32 columns> DEVICE void absorb(f32 rate, Block<columns> &dots) {
        f32 top[] = {largest[0], largest[1]}, shifts[2];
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
    }

    // Brings the totals to the scale of the latest weights.
    DEVICE void rescale(Totals &totals) const {
        totals.each([&](f32 &total, i32 half, i32) { total *= factors[half]; });
    }

    // Divides the totals by the sums of the weights, and writes the log-sum-exp.
    DEVICE void finish(const Attention &a, const Task &task, Totals &totals) {
        UNROLL for (i32 half = 0; half < 2; half++) {
            const i32 query = task.first + warp_row() + own_row(half);
            const f32 sum = sum_lanes<4>(sums[half]);
            factors[half] = reciprocal_or_zero(sum) * f32(a.keep_scale);
            if (a.lse && own_column() == 0 && query < i32(a.queries))
                *global<f32>(a.lse.of(task.sample, task.head).locate(query)) =
                    __fmul_rn(shift_for(largest[half]), f32(a.scale)) + log_of(sum);
        }
        rescale(totals);
    }
};

// For the backward pass. It rounds like the forward pass, so that no score exceeds the log-sum-exp.
DEVICE f32 weight_of(f32 dot, f32 scale, f32 lse) {
    return ptx_ex2((__fmul_rn(dot, scale) - lse) * LOG2_E);
}

DEVICE u64 present_keys(const Masks &masks, i32 first) {
    if (!masks.a.key_mask) return low_bits(lesser(masks.keys - first, i32(TILE_ROWS)));
    u64 present = 0;
    UNROLL for (i32 key = 0; key < TILE_ROWS; key += 32) present |=
        u64(ballot(masks.has_key(first + key + lane()))) << key;
    return present;
}

// Visits the tiles of keys and values that a block's queries see, while the next ones arrive.
template <class Visit>
DEVICE void for_key_tiles(const Attention &a, const Masks &masks, const Task &task, Visit visit) {
    __shared__ Tile keys[2], values[2];
    const Rows k = a.k.of(task.sample, task.key_head), v = a.v.of(task.sample, task.key_head);
    const i32 end = masks.key_end(task.first + BLOCK_ROWS);
    const bool has_queries = task.first + warp_row() < i32(a.queries);
    u64 arriving = 0;
    ROLLED for (i32 key = -TILE_ROWS, turn = 0; key < end; key += TILE_ROWS, turn ^= 1) {
        const u64 present = arriving;
        const i32 next = key + TILE_ROWS;
        arriving = next < end ? present_keys(masks, next) : 0;
        ptx_cp_async_wait_all();
        __syncthreads();
        if (arriving) {
            keys[turn ^ 1].fetch(a, k, next, arriving);
            values[turn ^ 1].fetch(a, v, next, arriving);
        }
        if (present && has_queries) visit(key, present, keys[turn], values[turn]);
    }
}
