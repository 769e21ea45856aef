// The two products of portable attention, on square tiles in shared memory. The block is a grid of
// 16 x 16 threads, and each has SPAN x SPAN elements of a result in registers.

enum { LANES = 16, SIDE = LANES * SPAN };

struct Square {
    T at[SPAN][SPAN];
};

// The thread's rows of any tile, its columns of scores, and its first channel.
DEVICE i32 own_row(i32 r) { return threadIdx.x / LANES + r * LANES; }
DEVICE i32 own_column(i32 c) { return threadIdx.x % LANES + c * LANES; }
DEVICE i32 own_channel() { return threadIdx.x % LANES * SPAN; }

// Rows are padded so that reading down a column spreads over the banks.
struct alignas(16) Tile {
    T at[SIDE][SIDE + SPAN];

    DEVICE Channels &run(i32 row, i32 column) { return *(Channels *)&at[row][column]; }
};

struct Tiles {
    Tile left, right;
};

// A bit for each of the thread's rows or columns.
template <class Test> DEVICE u32 bits_where(Test test) {
    u32 bits = 0;
    ROLLED for (i32 i = 0; i < SPAN; i++) bits |= u32(test(i)) << i;
    return bits;
}

// For rows that are not in runs. `rows` begins at the thread's first element.
OUTLINED void place_strided(Tile &tile, Rows rows, u32 present, u32 dtype, i32 count) {
    ROLLED for (i32 r = 0; r < SPAN; r++) tile.run(own_row(r), own_channel()) =
        load_strided(rows.locate(r * LANES), rows.step, dtype, present >> r & 1 ? count : 0);
}

// SIDE rows of an operand. Those that are not present count as 0.
struct Source {
    Rows rows;
    i64 first;
    u32 present;
};

// A thread's part of a tile, on its way from memory while the block still reads the tile before.
struct Arrival {
    Rows rows;
    u32 present;
    i32 count;
    Channels raw[SPAN] = {};

    DEVICE Arrival(const Attention &a, const Source &source, i32 channel)
        : rows(source.rows), count(a.channels - channel - own_channel()) {
        rows.address = rows.locate(source.first + own_row(0), channel + own_channel());
        present = count > 0 ? source.present : 0;
        UNROLL for (i32 r = 0; r < SPAN; r++) {
            if (a.in_runs && (present >> r & 1)) raw[r] = a.fetch_run(rows.locate(r * LANES));
        }
    }

    DEVICE void place(const Attention &a, Tile &tile) const {
        if (!a.in_runs) return place_strided(tile, rows, present, a.dtype, count);
        UNROLL for (i32 r = 0; r < SPAN; r++) tile.run(own_row(r), own_channel()) = a.widen(raw[r]);
    }
};

DEVICE u32 present_queries(const Attention &a, i64 first) {
    return bits_where([&](i32 r) { return first + own_row(r) < a.queries; });
}

DEVICE u32 present_keys(const Masks &masks, i64 first) {
    return bits_where([&](i32 r) { return masks.has_key(first + own_row(r)); });
}

// Whether the key mask hides a whole tile. The lanes of each row see all of it, so the whole block
// gets the same answer.
DEVICE bool is_padding(const Masks &masks, i64 first) {
    if (!masks.a.key_mask) return false;
    const u32 present = bits_where([&](i32 c) { return masks.has_key(first + own_column(c)); });
    return sum_lanes<LANES>(T(present)) == 0;
}

DEVICE bool is_on_diagonal(Band band) { return band.most < SIDE - 1 || band.least > 1 - SIDE; }

// Which of a thread's scores count.
struct Sight {
    Band band;
    u32 seen = 0;

    DEVICE Sight(Band band, u32 rows, u32 columns) : band(band) {
        UNROLL for (i32 r = 0; r < SPAN; r++) seen |= (rows >> r & 1 ? columns : 0) << r * SPAN;
        if (!is_on_diagonal(band)) return;
        ROLLED for (i32 i = 0; i < SPAN * SPAN; i++) seen &=
            ~(u32(!band.sees(own_row(i / SPAN), own_column(i % SPAN))) << i);
    }

    static DEVICE Sight of_queries(const Masks &masks, const Source &queries, i64 key) {
        return {masks.by_queries(queries.first, key), queries.present,
                bits_where([&](i32 c) { return masks.has_key(key + own_column(c)); })};
    }

    DEVICE bool sees(i32 r, i32 c) const { return seen >> (r * SPAN + c) & 1; }

    DEVICE T score(const Attention &a, const Square &dots, i32 r, i32 c) const {
        return sees(r, c) ? dots.at[r][c] * T(a.scale) : -infinity();
    }
};

// The factors of dropout on a thread's weights, whose numbers lie `row_step` and `column_step`
// apart.
struct Dropout {
    u32 kept;
    T scale;

    DEVICE Dropout(const Attention &a, u64 first, u64 row_step, u64 column_step)
        : kept(a.kept_bits(SPAN * SPAN,
                           [&](u32 i) {
                               return first + own_row(i / SPAN) * row_step +
                                      own_column(i % SPAN) * column_step;
                           })),
          scale(T(a.keep_scale)) {}

    DEVICE T factor(i32 r, i32 c) const { return kept >> (r * SPAN + c) & 1 ? scale : T(0); }
};

// Of each row of `left` with each row of `right`.
DEVICE Square dot_products(const Attention &a, Tiles &tiles, const Source &left,
                           const Source &right) {
    Square dots = {};
    ROLLED for (i32 channel = 0; channel < a.channels; channel += SIDE) {
        const Arrival lefts(a, left, channel), rights(a, right, channel);
        __syncthreads();
        lefts.place(a, tiles.left);
        rights.place(a, tiles.right);
        __syncthreads();
        ROLLED for (i32 k = 0; k < lesser(a.channels - channel, i32(SIDE)); k += SPAN) {
            Channels x[SPAN];
            UNROLL for (i32 r = 0; r < SPAN; r++) x[r] = tiles.left.run(own_row(r), k);
            UNROLL for (i32 c = 0; c < SPAN; c++) {
                const Channels y = tiles.right.run(own_column(c), k);
                UNROLL for (i32 i = 0; i < SPAN * SPAN; i++) dots.at[i % SPAN][c] +=
                    x[i % SPAN].at[i / SPAN] * y.at[i / SPAN];
            }
        }
    }
    return dots;
}

template <bool on_diagonal> DEVICE Square multiply_tiles(Tiles &tiles, Band band) {
    Square sums = {};
    ROLLED for (i32 k = 0; k < SIDE; k += SPAN) {
        Channels weights[SPAN];
        UNROLL for (i32 r = 0; r < SPAN; r++) weights[r] = tiles.left.run(own_row(r), k);
        UNROLL for (i32 j = 0; j < SPAN; j++) {
            const Channels x = tiles.right.run(k + j, own_channel());
            UNROLL for (i32 r = 0; r < SPAN; r++) {
                if (on_diagonal && !band.sees(own_row(r), k + j)) continue;
                UNROLL for (i32 i = 0; i < SPAN; i++) sums.at[r][i] += weights[r].at[j] * x.at[i];
            }
        }
    }
    return sums;
}

// The running softmax of a thread's rows. Each lane has its own part of the sums.
struct Softmax {
    T largest[SPAN], sums[SPAN];

    DEVICE Softmax() {
        UNROLL for (i32 r = 0; r < SPAN; r++) largest[r] = -infinity(), sums[r] = 0;
    }

    // Turns a row of dot products into weights, and returns the factor on the earlier weights.
    DEVICE T absorb(const Attention &a, const Sight &sight, Square &dots, i32 r) {
        T top = largest[r], sum = 0;
        UNROLL for (i32 c = 0; c < SPAN; c++) top =
            larger(top, dots.at[r][c] = sight.score(a, dots, r, c));
        top = largest_of_lanes<LANES>(top);
        UNROLL for (i32 c = 0; c < SPAN; c++) sum += dots.at[r][c] =
            exp_of(dots.at[r][c] - shift_for(top));
        const T factor = exp_of(largest[r] - shift_for(top));
        largest[r] = top;
        sums[r] = sums[r] * factor + sum;
        return factor;
    }
};

#ifdef PX_HEAD
// PX_HEAD channels of a tile's rows. A wider head is shared out over blocks.
struct Totals {
    enum { PARTS = PX_HEAD / SIDE };
    Square parts[PARTS] = {};

    // Adds each row's weighted sum of the rows of `source`.
    DEVICE void add(const Attention &a, Tiles &tiles, const Task &task, const Square &weights,
                    Band band, const Source &source) {
        __syncthreads();
        UNROLL for (i32 i = 0; i < SPAN * SPAN; i++)
            tiles.left.at[own_row(i / SPAN)][own_column(i % SPAN)] = weights.at[i / SPAN][i % SPAN];
        // The parts rotate through the first place, so that one copy of the loop serves them all.
        ROLLED for (i32 part = 0; part < PARTS; part++) {
            if (part > 0) __syncthreads();
            Arrival(a, source, task.channel + part * SIDE).place(a, tiles.right);
            __syncthreads();
            Square sums = is_on_diagonal(band) ? multiply_tiles<true>(tiles, band)
                                               : multiply_tiles<false>(tiles, band);
            UNROLL for (i32 i = 0; i < SPAN * SPAN; i++) sums.at[i / SPAN][i % SPAN] +=
                parts[0].at[i / SPAN][i % SPAN];
            UNROLL for (i32 i = 1; i < PARTS; i++) parts[i - 1] = parts[i];
            parts[PARTS - 1] = sums;
        }
    }

    template <class Change> DEVICE void change_row(i32 r, Change change) {
        UNROLL for (i32 i = 0; i < PARTS * SPAN; i++) change(parts[i / SPAN].at[r][i % SPAN]);
    }

    DEVICE void scale_row(i32 r, T factor) {
        change_row(r, [&](T &total) { total *= factor; });
    }

    DEVICE void write_row(const Attention &a, const Heads &out, const Task &task, i32 r) const {
        const Rows rows = out.of(task.sample, task.head);
        UNROLL for (i32 part = 0; part < PARTS; part++) {
            const i32 channel = task.channel + part * SIDE + own_channel();
            Channels run;
            UNROLL for (i32 i = 0; i < SPAN; i++) run.at[i] = parts[part].at[r][i];
            store_strided(rows.locate(task.first + own_row(r), channel), rows.step, a.dtype,
                          a.channels - channel, a.accumulates, run);
        }
    }
};
#endif
