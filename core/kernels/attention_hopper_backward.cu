// The backward pass on Hopper. The kernel for dq runs first, and leaves each query's statistics for
// the kernel for dk and dv. Both compute the weights again, so that every gradient has one writer.

#if PX_HEAD == 64
typedef Plan<64, 2, 0> QueryPlan;
typedef Plan<64, 1, OVERLAP | STAGGER | IN_REGISTERS | PREFETCH> KeyPlan;
#else
typedef Plan<64, 1, PREFETCH> QueryPlan;
typedef Plan<64, 1, PREFETCH> KeyPlan;
#endif

// What a query's statistics are made from, besides dy. Four lanes share the runs of its row of y.
struct Saved {
    f32 lse;
    Pairs y[PX_HEAD / 32];

    DEVICE void fetch(const Attention &a, const Task &task, i32 query) {
        lse = *global<f32>(a.lse.of(task.sample, task.head).locate(query));
        const Pairs *runs = global<Pairs>(a.y.of(task.sample, task.head).locate(query));
        UNROLL for (i32 i = 0; i < PX_HEAD / 32; i++) {
            const i32 run = 4 * i + lane() % 4;
            y[i] = 8 * run < a.channels ? runs[run] : Pairs{};
        }
    }

    // The dot products of eight rows of y and dy lie on the diagonal of a matrix product.
    DEVICE Statistics statistics(Swizzled<BLOCK_ROWS> &dy, i32 row) const {
        f32 dots[4] = {};
        UNROLL for (i32 i = 0; i < PX_HEAD / 32; i++) {
            const Pairs run = dy.at(row, 4 * i + lane() % 4);
            ptx_mma(dots, {run.at[0], 0, run.at[1], 0}, y[i].at[0], y[i].at[1]);
            ptx_mma(dots, {run.at[2], 0, run.at[3], 0}, y[i].at[2], y[i].at[3]);
        }
        const i32 place = own_row(0) - own_column();
        return {lse == -infinity() ? infinity() : lse, sum_lanes<4>(place == 0   ? dots[0]
                                                                    : place == 1 ? dots[1]
                                                                                 : 0)};
    }
};

RESIDENT_KERNEL(attention_query_gradients, Attention, QueryPlan::BLOCKS) {
    enum { COLUMNS = QueryPlan::COLUMNS };
    typedef Shared<QueryPlan, 2, Presence<COLUMNS>> Memory;
    typedef KeyWalk<Memory, false> Walk;
    __shared__ Memory shared;
    const Descriptors<Memory> descriptors(shared);
    const f32 scale = computed_once(f32(a.scale));
    const i32 end = i32(a.queries);
    Saved saved[2];
    const auto fetch_own = [&](const Task &task) {
        shared.own[0].fetch(a, a.q.of(task.sample, task.head), task.first, end);
        shared.own[1].fetch(a, a.dy.of(task.sample, task.head), task.first, end);
        UNROLL for (i32 half = 0; half < 2; half++) saved[half].fetch(
            a, task, lesser(task.first + warp_row() + own_row(half), end - 1));
    };
    for_own_tasks<Walk>(a, shared, fetch_own, [&](Walk &walk, auto move_on) {
        const Task task = walk.task;
        const i32 first = task.first + warp_row();
        Statistics statistics[2];
        UNROLL for (i32 half = 0; half < 2; half++) {
            statistics[half] = saved[half].statistics(shared.own[1], warp_row() + own_row(half));
            if (own_column() == 0 && first + own_row(half) < end)
                statistics_of(a, task.sample, task.head)[first + own_row(half)] = statistics[half];
        }

        const OwnRows<Memory> q(descriptors, 0), dy(descriptors, 1);
        Block<COLUMNS> scores, slopes;
        Factor<COLUMNS> narrow_slopes;
        Totals dq;
        const auto dots = [&](i32 stage) {
            q.start_dots(scores, descriptors.of_tile(stage, 0));
            dy.start_dots(slopes, descriptors.of_tile(stage, 1));
        };
        const auto weigh = [&](i32 tile, i32 stage) {
            pin_all(scores, slopes);
            slopes.each([&](f32 &slope, i32 half, i32 column) {
                const f32 score = scores.at[column / 8][2 * half + column % 2];
                slope = weight_of(score, scale, statistics[half].lse) *
                        (slope - statistics[half].expected);
            });
            walk.hide(tile, stage, 0, slopes);
            pin(slopes);
        };
        const auto narrow = [&] {
            pin(slopes);
            narrow_slopes = slopes;
            pin_all(narrow_slopes, dq);
        };
        const auto sums = [&](i32 stage) {
            start_sums(dq, narrow_slopes, descriptors.of_tile(stage, 0));
        };
        for_tiles<QueryPlan>(walk, dots, weigh, narrow, sums);
        pin(dq);

        // Otherwise the old values would occupy registers throughout, in case no task follows.
        saved[0] = saved[1] = {};
        move_on();
        if (!a.dq) return;
        walk.restore(task, dq);
        dq.each([&](f32 &total, i32, i32) { total *= scale; });
        shared.between_tasks.results.write(a, dq, a.dq.of(task.sample, task.head), first, end);
    });
}

typedef Shared<KeyPlan, 2, Run<Statistics, KeyPlan::COLUMNS>> KeyMemory;
static_assert(STATISTICS_TILE % KeyPlan::COLUMNS == 0, "a tile's statistics are copied whole");

// The tiles of queries and dy that see a block's keys. Each position is visited for all heads of a
// group before the next, so that the tiles on the diagonal come first.
struct QueryWalk {
    enum { COLUMNS = KeyPlan::COLUMNS, OF_KEYS = true };
    const Attention &a;
    KeyMemory &shared;
    Task task;
    i32 count, begin, end;
    // The first tile that the causal mask does not cut, and the first that lacks queries.
    i32 diagonal_end, first_partial;
    // The first tile's first query, and how far after it the warp's first key comes into sight.
    i32 origin, lead;
    // The next tile to fetch: its first query, its head within the group, and that head's rows.
    i32 query, member;
    u64 q, dy, statistics;

    DEVICE QueryWalk(const Attention &a, KeyMemory &shared) : a(a), shared(shared) {}

    static DEVICE i32 rounded_down(i32 position) { return u32(position) / COLUMNS * COLUMNS; }
    // The first query of the first tile that sees all of a task's keys.
    static DEVICE i32 after_diagonal(const Masks &masks, const Task &of) {
        return rounded_down(masks.first_query(of.first + BLOCK_ROWS - 1) + COLUMNS - 1);
    }
    DEVICE i32 tiles_before(i32 position) const {
        return i32(u32(greater(position - origin, 0)) / COLUMNS) * i32(a.group);
    }

    DEVICE void start(const Task &next) {
        task = next;
        const Masks masks = uniform_masks(a, task.sample);
        const i32 head = task.head * i32(a.group), first = task.first + warpgroup() * GROUP_ROWS;
        query = origin = rounded_down(masks.first_query(task.first));
        lead = task.first + warp_row() - masks.lead - origin;
        member = 0;
        q = own_run(a.q.of(task.sample, head), 0);
        dy = own_run(a.dy.of(task.sample, head), 0);
        statistics = u64(statistics_of(a, task.sample, head) + 2 * threadIdx.x);
        const bool has_keys = Presence<BLOCK_ROWS>::of_keys(masks, task.first).has_any();
        end = count = ptx_uniform(has_keys ? tiles_before(i32(a.queries) + COLUMNS - 1) : 0);
        begin = first < masks.keys ? lesser(count, tiles_before(masks.first_query(first))) : count;
        diagonal_end = lesser(count, tiles_before(after_diagonal(masks, task)));
        first_partial = tiles_before(i32(a.queries));
    }

    DEVICE void fetch(i32 tile, i32 stage) {
        auto &[queries, gradients] = shared.stages[stage];
        const u32 q_pitch = u32(a.q.pitch), dy_pitch = u32(a.dy.pitch);
        const u64 q_run = ptx_mad_wide(query, q_pitch, q),
                  dy_run = ptx_mad_wide(query, dy_pitch, dy);
        if (tile < first_partial && a.channels == PX_HEAD) {
            queries.fetch_whole(q_run, q_pitch);
            gradients.fetch_whole(dy_run, dy_pitch);
        } else {
            const auto present = Presence<COLUMNS>::of_first(i32(a.queries) - query);
            queries.fetch(a, q_run, q_pitch, present);
            gradients.fetch(a, dy_run, dy_pitch, present);
        }
        if (threadIdx.x < COLUMNS / 2)
            ptx_cp_async(&shared.notes[stage].at[2 * threadIdx.x],
                         ptx_mad_wide(query, sizeof(Statistics), statistics), 16);
        if (i32(a.group) > 1) {
            const i32 heads = member + 1 < i32(a.group) ? 1 : -member;
            member += heads;
            q += heads * a.q.head_stride;
            dy += heads * a.dy.head_stride;
            statistics += heads * (u64(statistics_of(a, 0, 1)) - a.workspace);
        }
        if (member == 0) query += COLUMNS;
    }

    DEVICE void inspect(i32 tile, i32 stage) {
        if (tile >= diagonal_end) return;
        UNROLL for (auto &rows : shared.stages[stage]) {
            if (rows.clean()) shared.has_cleaned = true;
        }
    }

    DEVICE void hide(i32 tile, Block<COLUMNS> &weights, Block<COLUMNS> &slopes) const {
        if (tile >= diagonal_end && tile < first_partial) return;
        const i32 passed = (i32(a.group) > 1 ? u32(tile) / u32(a.group) : tile) * COLUMNS;
        const auto present = Presence<COLUMNS>::of_first(i32(a.queries) - origin - passed);
        present.hide<true>(lead - passed, 0, weights, slopes);
    }

    // Makes up for `inspect` in a finished task's sums of `source`. A value that was cleaned also
    // reaches the weights and their gradients, but does that through the query's statistics.
    DEVICE void restore(const Task &done, const Heads &source, Totals &totals) const {
        if (!shared.has_cleaned) return;
        const Masks masks(a, done.sample);
        const i32 first = done.first + warp_row(), earliest = first + own_row(0) - masks.lead,
                  stop = lesser(after_diagonal(masks, done), i32(a.queries));
        ROLLED for (i32 i = 0; i < i32(a.group); i++) {
            const Rows rows = source.of(done.sample, done.head * i32(a.group) + i);
            ROLLED for (i32 row = masks.first_query(first); row < stop; row++)
                add_removed(a, totals, {row >= earliest, row >= earliest + 8}, rows.locate(row));
        }
    }
};

RESIDENT_KERNEL(attention_key_gradients, Attention, KeyPlan::BLOCKS) {
    enum { COLUMNS = KeyPlan::COLUMNS };
    __shared__ KeyMemory shared;
    const Descriptors<KeyMemory> descriptors(shared);
    const f32 scale = computed_once(f32(a.scale));
    const i32 end = i32(a.keys);
    const auto fetch_own = [&](const Task &task) {
        shared.own[0].fetch(a, a.k.of(task.sample, task.head), task.first, end);
        shared.own[1].fetch(a, a.v.of(task.sample, task.head), task.first, end);
    };
    for_own_tasks<QueryWalk>(a, shared, fetch_own, [&](QueryWalk &walk, auto move_on) {
        const OwnRows<KeyMemory> k(descriptors, 0), v(descriptors, 1);
        Block<COLUMNS> weights, slopes;
        Factor<COLUMNS> narrow_weights, narrow_slopes;
        Totals dk, dv;
        const auto dots = [&](i32 stage) {
            k.start_dots(weights, descriptors.of_tile(stage, 0));
            v.start_dots(slopes, descriptors.of_tile(stage, 1));
        };
        const auto weigh = [&](i32 tile, i32 stage) {
            pin_all(weights, slopes);
            typedef Run<Statistics, 2> Neighbours;
            const Neighbours *own = (const Neighbours *)&shared.notes[stage] + own_column() / 2;
            UNROLL for (i32 block = 0; block < COLUMNS / 8; block++) {
                const Neighbours queries = own[4 * block];
                UNROLL for (i32 i = 0; i < 4; i++) {
                    f32 &weight = weights.at[block][i], &slope = slopes.at[block][i];
                    weight = weight_of(weight, scale, queries.at[i % 2].lse);
                    slope = weight * (slope - queries.at[i % 2].expected);
                }
            }
            walk.hide(tile, weights, slopes);
            pin_all(weights, slopes);
        };
        const auto narrow = [&] {
            pin_all(weights, slopes);
            narrow_weights = weights;
            narrow_slopes = slopes;
            pin_all(narrow_weights, narrow_slopes, dk, dv);
        };
        const auto sums = [&](i32 stage) {
            start_sums(dv, narrow_weights, descriptors.of_tile(stage, 1));
            start_sums(dk, narrow_slopes, descriptors.of_tile(stage, 0));
        };
        for_tiles<KeyPlan>(walk, dots, weigh, narrow, sums);
        pin_all(dk, dv);

        const Task task = walk.task;
        move_on();
        const Masks masks(a, task.sample);
        const i32 first = task.first + warp_row();
        const bool has_key[] = {masks.has_key(first + own_row(0)),
                                masks.has_key(first + own_row(1))};
        // A hidden key's rows have been computed like the others, and touch no other row.
        const auto finish = [&](Totals &totals, const Heads &source, const Heads &out, f32 factor) {
            if (!out) return;
            walk.restore(task, source, totals);
            totals.each(
                [&](f32 &total, i32 half, i32) { total = has_key[half] ? total * factor : 0; });
            shared.between_tasks.results.write(a, totals, out.of(task.sample, task.head), first,
                                               end);
        };
        finish(dk, a.q, a.dk, scale);
        finish(dv, a.dy, a.dv, 1);
    });
}
