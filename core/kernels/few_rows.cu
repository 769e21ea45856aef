// Dense layers for a few rows of `x`, which are bound by reading the weights. One launch may also
// do the norm before them and the small ops after them, each rounded as it would be on its own.
//
// A block takes a tile of sixteen outputs at a time. Each thread takes four of them through every
// 64th stretch of the row, and the threads' sums are added in a fixed order. A tile has two halves
// of eight neighbours, so that an output meets the one with which it is gated or turned.

enum { MAX_PARTS = 3, MAX_ROWS = 4 };
enum { TILE = 16, HALF = TILE / 2, OWN = 4, QUARTETS = TILE / OWN, SLICES = BLOCK / QUARTETS };

// One weight, and what becomes of its outputs.
struct Part {
    enum Pairing { UNTURNED, HALVES, NEIGHBOURS };
    // The dense weight counts if the format is DENSE.
    Quantized quantized;
    // `out` always has its dtype, but is absent if nothing reads it. `copy` has another dtype.
    Matrix dense, bias, preactivation, out, copy;
    // The last of those two is also copied to a row of this table of (rows, heads, channels).
    u64 table;
    u32 outputs, tiles;
    u16 activation, pairing;
    u32 has_table;
};

struct FewRows {
    Part parts[MAX_PARTS];
    // With a `norm_width`, the factor is the norm of `x`, which may also be written to
    // `normalized`.
    Matrix x, normalized, norm_weight, norm_bias;
    // It is added to the first part.
    Matrix addend;
    f64 eps;
    u32 rows, depth;
    // With `is_gated`, the first part becomes its SiLU times the second.
    u8 part_count, band_rows, is_gated, is_centred;
    // With `rounds_x`, all weights are quantized, and the factor is rounded to integers.
    u16 norm_width, rounds_x;
    // Of the heads. Each row has a position and an index into the tables, whose strides are bytes.
    u64 channels;
    const i64 *positions, *indices;
    u64 table_rows, table_pitch, head_pitch;
    Fault *fault;
    f64 turns[MAX_PAIRS];
};

DEVICE void normalize(const FewRows &a) {
    const Shape shape{{a.depth}, a.rows, 1, PACK, true};
    ROLLED for (u32 first = 0; first < a.rows; first += BLOCK / a.norm_width) {
        const u32 own = first + threadIdx.x / a.norm_width, row = lesser(own, a.rows - 1);
        const Group group{row, own == row, a.norm_width, threadIdx.x % a.norm_width};
        const Strip x = a.x.row(row);
        const Normalizer normalizer =
            Normalizer::measure(group, shape, x, a.is_centred, a.eps,
                                [&](u64 index, u32 count) { return x.load(index, count); });
        group.for_packs(shape, [&](u64 index, u32 count) {
            const Pack<T> y =
                normalizer.result(a.norm_weight.row(0), a.norm_bias.row(0), index, count);
            if (a.normalized && blockIdx.x == 0) a.normalized.row(row).store(index, count, y);
            *(Run<T, PACK> *)stage().at(row * a.depth + u32(index)) =
                bit_cast<Run<T, PACK>>(rounded_to(a.x.dtype, y));
        });
    }
    __syncthreads();
}

DEVICE Step factor_at(const FewRows &a, u32 row, u32 column) {
    return a.norm_width ? *(const Step *)stage().at(row * a.depth + column)
                        : load_step(a.x.row(row), column);
}

// The integers take the place of the normalized rows, so all are made before any is stored.
DEVICE void round_to_integers(const FewRows &a) {
    enum { TURNS = (STAGED_INTEGERS / Integers::COUNT + BLOCK - 1) / BLOCK };
    const auto for_own = [&](auto visit) {
        UNROLL_IF_FIXED for (u32 turn = 0; turn < TURNS; turn++) {
            const u32 position = (turn * BLOCK + threadIdx.x) * Integers::COUNT;
            if (position < a.rows * a.depth) visit(turn, position);
        }
        __syncthreads();
    };
    Integers own[TURNS];
    for_own([&](u32 turn, u32 position) {
        const u32 row = a.band_rows == 1 ? 0 : position / a.depth,
                  column = position - row * a.depth;
        own[turn] = Integers::of(factor_at(a, row, column), factor_at(a, row, column + STEP));
    });
    for_own([&](u32 turn, u32 position) { stage().store(position, own[turn]); });
}

// The code of a weight goes straight into a float's mantissa, on top of a power of two that the
// offset then takes away again.
DEVICE Step weights_of(const Unpacked &group, u32 first, bool has_whole_bytes) {
    const f32 power = has_whole_bytes ? 0x1p15f : 0x1p7f, scale = group.scales[2 * first / GROUP],
              offset = mul_add(-scale, power + group.zero, group.offset);
    Step step;
    UNROLL for (u32 i = 0; i < STEP; i++) {
        const u32 places = has_whole_bytes ? 0x7404 | i % 4 << 4 : 0x7044 | i % 4 << 8;
        const u32 bits = __byte_perm(group.codes[(first + i) / 4], bit_cast<u32>(power), places);
        step.at[i] = mul_add(bit_cast<f32>(bits), scale, offset);
    }
    return step;
}

// A thread's outputs, for each row of a band.
struct Sums {
    f32 at[MAX_ROWS][OWN] = {};

    // Rows past the last repeat it, so that the loop has no branch.
    template <class Visit> DEVICE void for_rows(const FewRows &a, u32 first_row, Visit visit) {
        UNROLL for (u32 r = 0; r < MAX_ROWS; r++) {
            if (r < a.band_rows)
                visit(at[r], a.band_rows == 1 ? 0 : lesser(first_row + r, a.rows - 1));
        }
    }

    DEVICE void add(const FewRows &a, u32 first_row, u32 column, const Step (&weights)[OWN]) {
        for_rows(a, first_row, [&](f32(&sums)[OWN], u32 row) {
            const Step x = factor_at(a, row, column);
            UNROLL for (u32 i = 0; i < STEP * OWN; i++) sums[i % OWN] =
                mul_add(weights[i % OWN].at[i / OWN], x.at[i / OWN], sums[i % OWN]);
        });
    }

    // Multiplies the codes of one half of a group by the factor's integers.
    DEVICE void add_codes(const FewRows &a, u32 first_row, u32 column, const Quantized &weight,
                          const Unpacked (&groups)[OWN], u32 half) {
        for_rows(a, first_row, [&](f32(&sums)[OWN], u32 row) {
            const Integers x = stage().load(row * a.depth + column + half * Integers::COUNT);
            UNROLL for (u32 own = 0; own < OWN; own++) {
                const Unpacked &group = groups[own];
                i32 dot = -i32(group.zero) * x.summary.sum;
                UNROLL for (u32 i = 0; i < Integers::COUNT / 2; i++) dot =
                    add_products(dot, x.pairs.at[i], group.codes[half * QUADS / 2 + i / 2], i % 2);
                f32 sum = group.scales[half] * f32(dot);
                if (weight.halves > 1) sum = mul_add(group.offset, f32(x.summary.sum), sum);
                sums[own] = mul_add(sum, x.summary.scale, sums[own]);
            }
        });
    }
};

// Each half has a part, and the outputs of that from `first` on.
struct Tile {
    Part front, back;
    u32 first[2];

    DEVICE Tile(const FewRows &a, const Part &part, u32 number) : front(part), back(part) {
        if (a.is_gated) back = a.parts[1];
        const u32 channels = part.pairing == Part::HALVES ? u32(a.channels) : u32(TILE),
                  per_head = channels / TILE;
        first[0] =
            a.is_gated ? number * HALF : number / per_head * channels + number % per_head * HALF;
        first[1] = a.is_gated ? first[0] : first[0] + channels / 2;
    }

    DEVICE u32 output(u32 place) const {
        return first[0] + place / HALF * (first[1] - first[0]) + place % HALF;
    }

    // Each half's number and part.
    template <class Visit> DEVICE void for_halves(Visit visit) const {
        visit(0, front);
        visit(1, back);
    }

    // The two parts' weights differ only in their addresses.
    DEVICE Quantized quantized(u32 place) const {
        Quantized weight = front.quantized;
        if (place >= HALF) weight.address = back.quantized.address;
        return weight;
    }

    DEVICE Strip dense_row(u32 place) const {
        Matrix weight = front.dense;
        if (place >= HALF) weight.address = back.dense.address;
        return weight.row(lesser(output(place), front.outputs - 1));
    }

    // Asks the second-level cache for the weights.
    DEVICE void prefetch(const FewRows &a) const {
#if defined(__CUDA_ARCH__) && PX_OVERLAPS
        const u32 place = threadIdx.x;
        const bool is_dense = front.quantized.format == DENSE;
        const bool starts_panel = place == 0 || (place == HALF && first[1] != first[0] + HALF);
        if (is_dense ? front.dense.access != ALIGNED || place >= TILE
                     : !front.quantized.is_aligned || !starts_panel)
            return;
        const u64 address =
            is_dense ? dense_row(place).address : quantized(place).panel_of(output(place));
        const u32 bytes =
            is_dense ? a.depth * size_of(front.dense.dtype) : u32(front.quantized.panel_bytes);
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" : : "l"(address), "r"(bytes));
#endif
    }

    DEVICE Sums multiply(const FewRows &a, u32 first_row) const {
        const u32 place = threadIdx.x % QUARTETS * OWN, slice = threadIdx.x / QUARTETS;
        Sums sums;
        Step weights[OWN];
        if (front.quantized.format == DENSE) {
            _Pragma("unroll 2") for (u32 column = slice * STEP; column < a.depth;
                                     column += SLICES * STEP) {
                UNROLL for (u32 i = 0; i < OWN; i++) weights[i] =
                    load_step(dense_row(place + i), column);
                sums.add(a, first_row, column, weights);
            }
            return sums;
        }
        const Quantized weight = quantized(place);
        ROLLED for (u32 group = slice; group < a.depth / GROUP; group += SLICES) {
            Unpacked groups[OWN];
            weight.unpack(output(place), group, groups);
            if (a.rounds_x) {
                UNROLL for (u32 half = 0; half < 2; half++)
                    sums.add_codes(a, first_row, group * GROUP, weight, groups, half);
                continue;
            }
            UNROLL for (u32 start = 0; start < GROUP; start += STEP) {
                UNROLL for (u32 i = 0; i < OWN; i++) weights[i] =
                    weights_of(groups[i], start, weight.format == Q8_0);
                sums.add(a, first_row, group * GROUP + start, weights);
            }
        }
        return sums;
    }
};

DEVICE T activated(u32 op, T value) {
    PACK_OF(pack, value);
    return activate(op, pack).at[0];
}

DEVICE T rounded(u32 dtype, T value) {
    PACK_OF(pack, value);
    return rounded_to(dtype, pack).at[0];
}

// Two outputs of one row, which one thread finishes. What they need is loaded before the product.
struct Pair {
    bool is_wanted;
    u32 row, places[2];
    T biases[2] = {}, addends[2] = {};
    i64 position = 0;
    u64 index = 0;

    DEVICE Pair(const FewRows &a, const Tile &tile, u32 first_row) {
        const u32 own = threadIdx.x % HALF;
        const bool are_neighbours = tile.front.pairing == Part::NEIGHBOURS;
        row = first_row + threadIdx.x / HALF;
        is_wanted = threadIdx.x / HALF < a.band_rows && row < a.rows;
        places[0] = are_neighbours ? 2 * own : own;
        places[1] = are_neighbours ? 2 * own + 1 : own + HALF;
        if (!is_wanted) return;
        tile.for_halves([&](u32 side, const Part &part) {
            const u32 output = lesser(tile.output(places[side]), part.outputs - 1);
            if (part.bias) biases[side] = part.bias.row(0).get(output);
            if (a.addend) addends[side] = a.addend.row(row).get(output);
        });
        if (tile.front.pairing) position = a.positions[row];
        if (tile.front.has_table || tile.back.has_table) index = a.indices[row];
    }

    DEVICE void finish(const FewRows &a, const f64 *turns, const Tile &tile, T (&y)[2]) const {
        tile.for_halves([&](u32 side, const Part &part) {
            const u32 output = tile.output(places[side]);
            if (part.bias) y[side] += biases[side];
            if (part.preactivation && output < part.outputs)
                part.preactivation.row(row).set(output, y[side]);
            y[side] = rounded(part.out.dtype, activated(part.activation, y[side]));
            if (a.addend) y[side] += addends[side];
        });
        if (a.is_gated) y[0] = activated(SILU, y[0]) * y[1];
        if (tile.front.pairing) {
            const u32 channel = tile.output(places[0]) % u32(a.channels),
                      pair = tile.front.pairing == Part::HALVES ? channel : channel / 2;
            Turn(f64(position), turns[pair]).apply(y[0], y[1]);
        }
        tile.for_halves([&](u32 side, const Part &part) {
            const u32 output = tile.output(places[side]);
            if (output >= part.outputs) return;
            y[side] = rounded(part.out.dtype, y[side]);
            if (part.out) part.out.row(row).set(output, y[side]);
            if (part.copy) part.copy.row(row).set(output, y[side]);
            if (!part.has_table) return;
            if (index >= a.table_rows) return a.fault->raise(Fault::TABLE_ROW, index, a.table_rows);
            const u32 head = output / u32(a.channels),
                      dtype = part.copy ? part.copy.dtype : part.out.dtype;
            Strip{part.table + index * a.table_pitch + head * a.head_pitch, 1, dtype}.set(
                output - head * u32(a.channels), y[side]);
        });
    }
};

DEVICE void compute(const FewRows &a, const f64 *turns, const Tile &tile, u32 first_row) {
    __shared__ f32 partials[MAX_ROWS][BLOCK / PX_WARP][TILE];
    const Pair pair(a, tile, first_row);
    Sums sums = tile.multiply(a, first_row);
    __syncthreads();
    UNROLL for (u32 i = 0; i < MAX_ROWS * OWN; i++) {
        if (i / OWN >= a.band_rows) break;
        f32 sum = sums.at[i / OWN][i % OWN];
        UNROLL for (u32 mask = QUARTETS; mask < PX_WARP; mask *= 2) sum += shuffle_xor(sum, mask);
        if (threadIdx.x % PX_WARP < QUARTETS)
            partials[i / OWN][threadIdx.x / PX_WARP][threadIdx.x % QUARTETS * OWN + i % OWN] = sum;
    }
    __syncthreads();
    if (!pair.is_wanted) return;
    T y[2] = {};
    UNROLL for (u32 i = 0; i < 2 * BLOCK / PX_WARP; i++) y[i % 2] +=
        partials[threadIdx.x / HALF][i / 2][pair.places[i % 2]];
    pair.finish(a, turns, tile, y);
}

// Visits the tile of that number among those of all parts, if there is one.
template <class Visit> DEVICE void with_tile(const FewRows &a, u32 number, Visit visit) {
    const auto try_part = [&](u32 index, const Part &part) {
        if (index < (a.is_gated ? 1 : a.part_count) && number < part.tiles)
            visit(Tile(a, part, number));
        // A number that was within this part wraps around, and is then beyond all others.
        number -= part.tiles;
    };
#ifdef PX_FIXED_WORDS
    try_part(0, a.parts[0]);
    try_part(1, a.parts[1]);
    try_part(2, a.parts[2]);
#else
    ROLLED for (u32 index = 0; index < MAX_PARTS; index++) try_part(index, a.parts[index]);
#endif
}

PREFETCHING_KERNEL(multiply_few_rows, FewRows, 3) {
    const auto prefetch = [&](const Tile &tile) { tile.prefetch(a); };
    with_tile(a, blockIdx.x, prefetch);
    wait_for_previous_kernel();
    if (a.norm_width) normalize(a);
    if (a.rounds_x) round_to_integers(a);
    const u32 tiles = a.parts[0].tiles + a.parts[1].tiles + a.parts[2].tiles;
    ROLLED for (u32 number = blockIdx.x; number < tiles; number += gridDim.x) {
        with_tile(a, number + gridDim.x, prefetch);
        with_tile(a, number, [&](const Tile &tile) {
            ROLLED for (u32 row = 0; row < a.rows; row += a.band_rows)
                compute(a, given.turns, tile, row);
        });
    }
}
