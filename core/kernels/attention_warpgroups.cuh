// The products of attention on Hopper's asynchronous tensor cores, after FlashAttention-3 (Shah et
// al. 2024). A block keeps 128 rows, 64 in each of its two warpgroups, while tiles of the other
// side pass through a ring of stages in shared memory. Each tile takes two kinds of products: the
// dot products with the block's rows, and the sums of its rows under the resulting weights. A
// warp's results have the same layout as those of mma.
//
// A weight of 0 would not hide NaN or infinity in a tile on the causal diagonal. Such values are
// therefore replaced by 0 on arrival, and added at the end to the rows that see them.

enum { GROUP_ROWS = 64, PANELS = PX_HEAD / 64 };

DEVICE i32 warpgroup() { return ptx_uniform(threadIdx.x / (BLOCK / 2)); }

// Left to itself, the compiler converts an f64 argument anew for every tile.
DEVICE f32 computed_once(f32 value) { return bit_cast<f32>(ptx_uniform(bit_cast<i32>(value))); }

DEVICE Masks uniform_masks(const Attention &a, i32 sample) {
    Masks masks(a, sample);
    masks.keys = ptx_uniform(masks.keys);
    masks.lead = ptx_uniform(masks.lead);
    return masks;
}

DEVICE u32 low_word_bits(i32 count) { return ~u32(~u64(0) << lesser(greater(count, 0), 32)); }

// Has a bit for each row of a tile that exists and is not masked.
template <i32 rows> struct Presence {
    u32 words[rows / 32];

    static DEVICE Presence of_first(i32 count) {
        Presence present;
        UNROLL for (i32 i = 0; i < rows / 32; i++) present.words[i] = low_word_bits(count - 32 * i);
        return present;
    }

    static DEVICE Presence of_keys(const Masks &masks, i32 first) {
        if (!masks.a.key_mask) return of_first(masks.keys - first);
        bool has[rows / 32];
        UNROLL for (i32 i = 0; i < rows / 32; i++) has[i] = masks.has_key(first + 32 * i + lane());
        Presence present;
        UNROLL for (i32 i = 0; i < rows / 32; i++) present.words[i] = ballot(has[i]);
        return present;
    }

    DEVICE bool has_all() const {
        u32 all = ~0u;
        UNROLL for (u32 word : words) all &= word;
        return all == ~0u;
    }

    DEVICE bool has_any() const {
        u32 any = 0;
        UNROLL for (u32 word : words) any |= word;
        return any != 0;
    }

    // Replaces the hidden elements of a warp's blocks, whose columns are the tile's rows. Row `r`
    // sees the columns up to `r + lead` if it is a query, and those from there on if it is a key.
    template <bool of_keys, class... Blocks>
    DEVICE void hide(i32 lead, f32 filler, Blocks &...blocks) const {
        if ((of_keys ? lead <= 1 - WARP_ROWS : lead >= rows - 1) && has_all()) return;
        u32 seen[2][rows / 32];
        UNROLL for (i32 i = 0; i < rows / 16; i++) {
            const i32 half = i % 2, word = i / 2, edge = own_row(half) + lead - 32 * word;
            const u32 band = of_keys ? ~low_word_bits(edge) : low_word_bits(edge + 1);
            seen[half][word] = (words[word] & band) >> own_column();
        }
        const auto replace = [&](f32 &x, i32 half, i32 column) {
            x = seen[half][column / 32] >> column % 32 & 1 ? x : filler;
        };
        (blocks.each(replace), ...);
    }
};

// Shared memory

// Eight channels.
typedef Run<u32, 4> Pairs;

// The address of the first run that this thread copies of the rows from `first` on.
DEVICE u64 own_run(Rows rows, i32 first) {
    return rows.locate(first + threadIdx.x / 8) + threadIdx.x % 8 * sizeof(Pairs);
}

// Asks the L2 cache for BLOCK_ROWS rows.
DEVICE void prefetch_rows(const Attention &a, Rows rows, i32 first, i32 end) {
    const i32 row = first + threadIdx.x / 2;
    UNROLL for (i32 panel = 0; panel < PANELS; panel++) {
        const i32 channel = panel * 64 + threadIdx.x % 2 * 32;
        if (row < end && channel < a.channels) ptx_prefetch_l2(rows.locate(row) + 2 * channel);
    }
}

// Rows in wgmma's layout with the 128-byte swizzle. A panel holds 64 channels of every row, and a
// row's eight runs are permuted by the low bits of its number.
template <i32 rows> struct alignas(1024) Swizzled {
    // A block copies 32 rows of a panel at a time.
    enum {
        ROW_BYTES = 128,
        PANEL_BYTES = rows * ROW_BYTES,
        BANDS = rows / 32,
        COPIES = PANELS * BANDS
    };
    Pairs runs[PANELS * rows * 8];

    DEVICE Pairs &at(u32 row, u32 run) {
        return runs[(run / 8 * rows + row) * 8 + (run ^ row) % 8];
    }
    DEVICE Pairs &own(i32 copy) { return (&at(threadIdx.x / 8, threadIdx.x % 8))[copy * BLOCK]; }

    static DEVICE u64 source(u64 run, u32 pitch, i32 copy) {
        return (copy % BANDS ? ptx_mad_wide(pitch, copy % BANDS * 32, run) : run) +
               copy / BANDS * ROW_BYTES;
    }

    // Starts to copy rows that all exist and have PX_HEAD channels. `run` comes from `own_run`.
    DEVICE void fetch_whole(u64 run, u32 pitch) {
        UNROLL for (i32 copy = 0; copy < COPIES; copy++)
            ptx_cp_async(&own(copy), source(run, pitch, copy), 16);
    }

    // Absent rows and channels are not read, and become 0.
    DEVICE void fetch(const Attention &a, u64 run, u32 pitch, const Presence<rows> &present) {
        UNROLL for (i32 copy = 0; copy < COPIES; copy++) {
            const i32 channel = copy / BANDS * 64 + threadIdx.x % 8 * 8;
            const bool wanted =
                (present.words[copy % BANDS] >> threadIdx.x / 8 & 1) && channel < a.channels;
            ptx_cp_async(&own(copy), source(run, pitch, copy), wanted ? 16 : 0);
        }
    }

    DEVICE void fetch(const Attention &a, Rows from, i32 first, i32 end) {
        const u64 run = own_run(from, first);
        if (first + rows <= end && a.channels == PX_HEAD) return fetch_whole(run, from.pitch);
        fetch(a, run, from.pitch, Presence<rows>::of_first(end - first));
    }

    // Replaces NaN and infinity by 0 in this thread's copies, and returns whether there was any.
    DEVICE bool clean() {
        u32 carries = 0;
        UNROLL for (i32 copy = 0; copy < COPIES; copy++) {
            const Pairs pairs = own(copy);
            UNROLL for (u32 pair : pairs.at) carries |= exponent_carries(pair);
        }
        if (!(carries & SIGNS)) return false;
        ROLLED for (i32 i = 0; i < 4 * COPIES; i++) {
            u32 &pair = own(i / 4).at[i % 4];
            pair &= ~(((exponent_carries(pair) & SIGNS) >> 15) * 0xFFFF);
        }
        return true;
    }

    // Loads the warp's own rows.
    DEVICE void load(Factor<PX_HEAD> &factor) {
        UNROLL for (i32 step = 0; step < PX_HEAD / 16; step++)
            ptx_ldmatrix(factor.at[step], &at(warp_row() + lane() % 16, 2 * step + lane() / 16));
    }

    // Writes the warp's own rows to global memory by way of this tile, so as to fill whole lines.
    DEVICE void write(const Attention &a, const Totals &totals, Rows to, i32 first, i32 end) {
        if (a.accumulates) return totals.write(a, to, first, end, true);
        ptx_sync_warp();
        UNROLL for (i32 i = 0; i < PX_HEAD / 4; i++) {
            const f32 *pair = &totals.at[i / 2][i % 2 * 2];
            at(warp_row() + own_row(i % 2), i / 2).at[lane() % 4] = ptx_cvt_pair(pair[1], pair[0]);
        }
        ptx_sync_warp();
        UNROLL for (i32 i = 0; i < 4 * PANELS; i++) {
            const i32 row = i % 4 * 4 + lane() / 8, run = i / 4 * 8 + lane() % 8;
            const Pairs pairs = at(warp_row() + row, run);
            if (first + row < end && 8 * run < a.channels)
                global<Pairs>(to.locate(first + row))[run] = pairs;
        }
    }
};

// Tells wgmma where a `Swizzled<rows>` is. The fields count units of 16 bytes: the start at bit 0,
// the distance between panels at bit 16, and that between groups of eight rows at bit 32. Bit 62
// selects the swizzle.
template <i32 rows> struct Descriptor {
    enum { ROW_BYTES = Swizzled<rows>::ROW_BYTES, PANEL_BYTES = Swizzled<rows>::PANEL_BYTES };
    u32 start;

    DEVICE u64 after(u32 bytes) const {
        return u64(start + bytes / 16 + (PANEL_BYTES / 16 << 16)) | u64(8 * ROW_BYTES / 16) << 32 |
               u64(1) << 62;
    }
    DEVICE u64 sixteen_channels(i32 step) const {
        return after(step / 4 * PANEL_BYTES + step % 4 * 32);
    }
    DEVICE u64 sixteen_rows(i32 step) const { return after(step * 16 * ROW_BYTES); }
};

// The choices that a kernel can make for speed.
enum Option {
    // The sums of one tile run while the weights of the next are computed.
    OVERLAP = 1,
    // The first warpgroup runs half a tile behind, so that the two take turns on the tensor cores.
    STAGGER = 2,
    // The block's own rows are kept in registers, which halves the traffic of the dot products.
    IN_REGISTERS = 4,
    // The next task's first rows are requested from the L2 cache one task ahead.
    PREFETCH = 8
};

// A tile has `columns` rows, and a multiprocessor has the registers for `blocks` blocks.
template <i32 columns, i32 blocks, u32 options> struct Plan {
    static constexpr bool has(Option option) { return options & option; }
    enum {
        COLUMNS = columns,
        BLOCKS = blocks,
        // While one tile is in use, the next is complete and the one after it is arriving.
        AHEAD = 2,
        IN_USE = 1 + has(OVERLAP) + has(STAGGER),
        FOR_RESULTS = (BLOCK_ROWS / 2 + COLUMNS - 1) / COLUMNS,
        STAGES = AHEAD + (IN_USE > FOR_RESULTS ? IN_USE : FOR_RESULTS)
    };
};

// All of a block's shared memory. A stage holds keys and values, or queries and dy, and a note.
template <class Plan, i32 own_tiles, class Note> struct Shared : Plan {
    typedef Swizzled<Plan::COLUMNS> Stage[2];
    // The first stages receive the next task's tiles while the results are written.
    struct BetweenTasks {
        Stage arriving[Plan::AHEAD];
        Swizzled<BLOCK_ROWS> results;
    };

    Swizzled<BLOCK_ROWS> own[own_tiles];
    union {
        Stage stages[Plan::STAGES];
        BetweenTasks between_tasks;
    };
    Note notes[Plan::STAGES];
    // Whether any of the block's tasks so far has replaced NaN or infinity.
    u32 has_cleaned;
};

// Gives the descriptors of a block's tiles.
template <class Shared> struct Descriptors {
    Shared &shared;
    u32 start;

    DEVICE Descriptors(Shared &shared) : shared(shared), start(ptx_shared_address(shared) / 16) {}

    DEVICE u32 start_of(const void *part) const {
        return start + u32((const u8 *)part - (const u8 *)&shared) / 16;
    }
    DEVICE Descriptor<BLOCK_ROWS> of_own(i32 which) const {
        return {start_of(&shared.own[which]) + warpgroup() * GROUP_ROWS * 8};
    }
    DEVICE Descriptor<Shared::COLUMNS> of_tile(i32 stage, i32 which) const {
        return {start_of(&shared.stages[0][which]) + stage * u32(sizeof shared.stages[0] / 16)};
    }
};

// Products

// The compiler does not know that wgmma uses its registers until the wait. They must be pinned
// after that wait, and after they are written for the next wgmma.
template <i32 columns> DEVICE void pin(Block<columns> &block) {
    block.each([](f32 &x, i32, i32) { ptx_pin(x); });
}
template <i32 columns> DEVICE void pin(Factor<columns> &factor) {
    UNROLL for (i32 i = 0; i < columns / 4; i++) ptx_pin(factor.at[i / 4][i % 4]);
}
template <class... Registers> DEVICE void pin_all(Registers &...registers) {
    (pin(registers), ...);
}

// A warpgroup's own rows of one operand.
template <class Shared> struct OwnRows {
    enum { COLUMNS = Shared::COLUMNS };
    Descriptor<BLOCK_ROWS> descriptor;
    Factor<PX_HEAD> factor;

    DEVICE OwnRows(const Descriptors<Shared> &descriptors, i32 which)
        : descriptor(descriptors.of_own(which)) {
        if constexpr (Shared::has(IN_REGISTERS)) {
            descriptors.shared.own[which].load(factor);
            pin(factor);
        }
    }

    // Starts the dot products of each row with each row of a tile.
    DEVICE void start_dots(Block<COLUMNS> &dots, Descriptor<COLUMNS> tile) const {
        UNROLL for (i32 step = 0; step < PX_HEAD / 16; step++) {
            const u64 right = tile.sixteen_channels(step);
            if constexpr (Shared::has(IN_REGISTERS))
                ptx_wgmma<false>(dots.at, factor.at[step], right, step > 0);
            else
                ptx_wgmma<false>(dots.at, descriptor.sixteen_channels(step), right, step > 0);
        }
    }
};

// Starts to add each row's weighted sum of a tile's rows.
template <i32 columns>
DEVICE void start_sums(Totals &totals, const Factor<columns> &weights, Descriptor<columns> tile) {
    UNROLL for (i32 step = 0; step < columns / 16; step++)
        ptx_wgmma<true>(totals.at, weights.at[step], tile.sixteen_rows(step), true);
}

// Adds what `clean` has removed from a row in global memory to those of the lane's rows that see
// it.
DEVICE void add_removed(const Attention &a, Totals &totals, const bool (&sees)[2], u64 row) {
    UNROLL for (i32 block = 0; block < PX_HEAD / 8; block++) {
        const u32 pair =
            8 * block < a.channels ? global<u32>(row)[4 * block + own_column() / 2] : 0;
        UNROLL for (i32 i = 0; i < 4; i++) {
            if (sees[i / 2] && exponent_carries(pair) >> (i % 2 * 16 + 15) & 1)
                totals.at[block][i] += from_halves(PX_BF16 ? BF16 : F16, pair, i % 2);
        }
    }
}

// The loops
//
// A walk lists a task's tiles. It has `count` of them, of which this warpgroup sees those from
// `begin` to `end`. Its `fetch` starts to copy the next tile, and `inspect` cleans one on arrival.

template <class Walk> DEVICE void fetch_tile(Walk &walk, i32 tile, i32 stage) {
    if (tile < walk.count) walk.fetch(tile, stage);
    ptx_cp_async_commit();
}

// After this and a barrier, wgmma may read the tile.
template <i32 pending, class Walk> DEVICE void await_tile(Walk &walk, i32 tile, i32 stage) {
    ptx_cp_async_wait<pending>();
    walk.inspect(tile, stage);
    ptx_fence_proxy_async();
}

// Takes each tile through four steps. `dots` and `sums` start products. `weigh` turns the dot
// products into weights in place, and `narrow` converts those once no sums are running.
template <class Plan, class Walk, class Dots, class Weigh, class Narrow, class Sums>
DEVICE void for_tiles(Walk &walk, Dots dots, Weigh weigh, Narrow narrow, Sums sums) {
    // There is one barrier for each tile. A late warpgroup reaches it with its products running.
    const bool is_late = Plan::has(STAGGER) && warpgroup() == 0;
    i32 tile = 0, stage = 0, previous = 0;
    const auto stage_after = [&](i32 steps) {
        if ((Plan::STAGES & (Plan::STAGES - 1)) == 0) return (stage + steps) & (Plan::STAGES - 1);
        return stage + steps - (stage + steps >= Plan::STAGES ? Plan::STAGES : 0);
    };
    // The fence may wait for all earlier copies, so it comes just before the new ones.
    const auto supply = [&] {
        await_tile<Plan::AHEAD - 2>(walk, tile + 1, stage_after(1));
        if (is_late) ptx_barrier();
        fetch_tile(walk, tile + Plan::AHEAD, stage_after(Plan::AHEAD));
    };
    const auto meet = [&] {
        if (!is_late) ptx_barrier();
    };
    const auto advance = [&] {
        previous = stage;
        stage = stage_after(1);
        tile++;
    };
    const auto skip_to = [&](i32 end) {
        ROLLED for (; tile < end; advance()) {
            supply();
            meet();
        }
    };
    const auto weigh_alone = [&] {
        ptx_wgmma_fence();
        dots(stage);
        ptx_wgmma_commit();
        supply();
        ptx_wgmma_wait<0>();
        weigh(tile, stage);
    };
    const auto sum_alone = [&](i32 of_stage) {
        ptx_wgmma_fence();
        sums(of_stage);
        ptx_wgmma_commit();
        ptx_wgmma_wait<0>();
    };
    const auto finish_previous = [&] {
        ptx_wgmma_wait<0>();
        narrow();
        meet();
    };

    skip_to(walk.begin);
    if constexpr (!Plan::has(OVERLAP)) {
        ROLLED for (; tile < walk.end; advance()) {
            weigh_alone();
            narrow();
            sum_alone(stage);
            meet();
        }
    } else if (tile < walk.end) {
        weigh_alone();
        // The wait for the sums opens the loop. At its end, ptxas would move it above the weights.
        ROLLED for (advance(); tile < walk.end; advance()) {
            finish_previous();
            ptx_wgmma_fence();
            dots(stage);
            ptx_wgmma_commit();
            sums(previous);
            ptx_wgmma_commit();
            supply();
            ptx_wgmma_wait<1>();
            weigh(tile, stage);
        }
        finish_previous();
        sum_alone(previous);
    }
    skip_to(walk.count);
}

// The tasks of a block. With fewer blocks than tasks, each takes pairs from both ends of a head,
// because all such pairs have the same work under a causal mask.
template <bool of_keys> struct Schedule {
    const Attention &a;
    u32 number = blockIdx.x;
    bool is_second = false;

    DEVICE u32 tiles() const {
        return (u32(of_keys ? a.keys : a.queries) + BLOCK_ROWS - 1) / BLOCK_ROWS;
    }
    DEVICE u32 heads() const { return u32(of_keys ? a.key_heads : a.heads); }
    DEVICE bool is_paired() const { return gridDim.x < u32(a.batch) * heads() * tiles(); }
    DEVICE u32 per_head() const { return is_paired() ? (tiles() + 1) / 2 : tiles(); }

    DEVICE Task task() const {
        const u32 rank = number % per_head(), head = number / per_head() % heads();
        return {Count(number / per_head() / heads()), Count(head),
                Count(of_keys ? head : head / u32(a.group)),
                Count(of_keys != is_second ? rank : tiles() - 1 - rank) * BLOCK_ROWS, 0};
    }

    // Returns whether there is another task.
    DEVICE bool advance() {
        is_second = is_paired() && !is_second && 2 * (number % per_head()) + 1 < tiles();
        if (!is_second) number += gridDim.x;
        return number < u32(a.batch) * heads() * per_head();
    }

    DEVICE void prefetch_next() const {
        Schedule later = *this;
        if (!later.advance()) return;
        const Task next = later.task();
        const i32 head = of_keys ? next.head * i32(a.group) : next.head,
                  key = of_keys ? next.first : 0;
        const auto of_queries = [&](const Heads &operand) {
            prefetch_rows(a, operand.of(next.sample, head), next.first, i32(a.queries));
        };
        of_queries(a.q);
        if (a.dy) of_queries(a.dy);
        if (a.dy && !of_keys) of_queries(a.y);
        prefetch_rows(a, a.k.of(next.sample, next.key_head), key, i32(a.keys));
        prefetch_rows(a, a.v.of(next.sample, next.key_head), key, i32(a.keys));
    }
};

// `fetch_own` starts to copy a task's own rows. `compute` gets the walk and a function, which it
// must call before it writes its results. That moves the walk on and starts the next task's copies.
template <class Walk, class Shared, class FetchOwn, class Compute>
DEVICE void for_own_tasks(const Attention &a, Shared &shared, FetchOwn fetch_own, Compute compute) {
    Schedule<Walk::OF_KEYS> schedule{a};
    Walk walk(a, shared);
    const auto start = [&] {
        const Task task = schedule.task();
        fetch_own(task);
        walk.start(task);
        ROLLED for (i32 tile = 0; tile < Shared::AHEAD; tile++) fetch_tile(walk, tile, tile);
    };
    if (threadIdx.x == 0) shared.has_cleaned = false;
    start();
    ptx_barrier();
    ROLLED for (bool has_task = true; has_task;) {
        if (Shared::has(PREFETCH)) schedule.prefetch_next();
        await_tile<Shared::AHEAD - 1>(walk, 0, 0);
        ptx_barrier();
        compute(walk, [&] {
            ptx_barrier();
            has_task = schedule.advance();
            if (has_task) start();
        });
    }
}

// The tiles of keys and values that a block's queries see. The forward pass sums the values, and
// the backward pass the keys.
template <class Shared, bool sums_values> struct KeyWalk {
    enum { COLUMNS = Shared::COLUMNS, OF_KEYS = false };
    const Attention &a;
    Shared &shared;
    Task task;
    i32 count, begin = 0, end;
    // The first tile that may lack keys or channels, and the first that the causal mask cuts.
    i32 first_partial, first_diagonal;
    // The last key that the block's first query sees.
    i32 last_key;
    u64 k, v;

    DEVICE KeyWalk(const Attention &a, Shared &shared) : a(a), shared(shared) {}

    static DEVICE i32 whole_tiles(i32 keys) { return u32(greater(keys, 0)) / COLUMNS; }
    static DEVICE i32 tiles_for(i32 keys) { return whole_tiles(keys + COLUMNS - 1); }

    DEVICE void start(const Task &next) {
        task = next;
        k = own_run(a.k.of(task.sample, task.key_head), 0);
        v = own_run(a.v.of(task.sample, task.key_head), 0);
        const Masks masks = uniform_masks(a, task.sample);
        count = sums_values || a.dq ? tiles_for(masks.key_end(task.first + BLOCK_ROWS)) : 0;
        if (a.key_mask) {
            // Padding at the end takes no time.
            ROLLED while (count > 0 &&
                          !Presence<COLUMNS>::of_keys(masks, (count - 1) * COLUMNS).has_any())
                count--;
            count = ptx_uniform(count);
        }
        const i32 first = task.first + warpgroup() * GROUP_ROWS;
        end = first < i32(a.queries) ? lesser(count, tiles_for(masks.key_end(first + GROUP_ROWS)))
                                     : 0;
        first_partial = a.key_mask || a.channels != PX_HEAD ? 0 : whole_tiles(masks.keys);
        last_key = task.first + masks.lead;
        first_diagonal = whole_tiles(last_key + 1);
    }

    DEVICE void fetch(i32 tile, i32 stage) {
        auto &[keys, values] = shared.stages[stage];
        const u32 k_pitch = u32(a.k.pitch), v_pitch = u32(a.v.pitch);
        const u64 k_run = ptx_mad_wide(tile * COLUMNS, k_pitch, k),
                  v_run = ptx_mad_wide(tile * COLUMNS, v_pitch, v);
        if (tile < first_partial) {
            keys.fetch_whole(k_run, k_pitch);
            return values.fetch_whole(v_run, v_pitch);
        }
        const auto present = Presence<COLUMNS>::of_keys(Masks(a, task.sample), tile * COLUMNS);
        keys.fetch(a, k_run, k_pitch, present);
        values.fetch(a, v_run, v_pitch, present);
        if (threadIdx.x == 0) shared.notes[stage] = present;
    }

    DEVICE void inspect(i32 tile, i32 stage) {
        if (tile >= first_diagonal && tile < count && shared.stages[stage][sums_values].clean())
            shared.has_cleaned = true;
    }

    DEVICE void hide(i32 tile, i32 stage, f32 filler, Block<COLUMNS> &block) const {
        if (tile < lesser(first_partial, first_diagonal)) return;
        const auto present =
            tile < first_partial ? Presence<COLUMNS>::of_first(COLUMNS) : shared.notes[stage];
        present.template hide<false>(last_key + warp_row() - tile * COLUMNS, filler, block);
    }

    // Makes up for `inspect` in a finished task.
    DEVICE void restore(const Task &done, Totals &totals) const {
        if (!shared.has_cleaned) return;
        const Masks masks(a, done.sample);
        const Rows rows = (sums_values ? a.v : a.k).of(done.sample, done.key_head);
        const i32 first = done.first + warp_row(), last = first + own_row(0) + masks.lead;
        ROLLED for (i32 key = whole_tiles(done.first + masks.lead + 1) * COLUMNS;
                    key < masks.key_end(first + WARP_ROWS); key++) {
            if (!masks.has_key(key)) continue;
            const bool sees[] = {key <= last, key <= last + 8};
            if (sums_values) {
                add_removed(a, totals, sees, rows.locate(key));
                continue;
            }
            // A key that was cleaned has given wrong weights, which spoil every channel.
            const u32 *pairs = global<u32>(rows.locate(key));
            u32 carries = 0;
            ROLLED for (i32 pair = 0; pair < a.channels / 2; pair++) carries |=
                exponent_carries(pairs[pair]);
            totals.each([&](f32 &total, i32 half, i32) {
                if (sees[half] && carries & SIGNS) total = bit_cast<f32>(0x7FC00000u);
            });
        }
    }
};
