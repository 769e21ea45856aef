// A block takes WIDTH channels of one sample through all steps, a chunk at a time. It stages the
// chunk in shared memory; then, in passes of PASS_STATES, each thread takes a pack of one channel's
// states through it in registers. Steps, channels and states past the end are staged as zeros,
// which change nothing.

enum {
    WIDTH = 64,
    STEPS = 16,
    // The neighbouring threads that share a channel.
    LANES = BLOCK / WIDTH,
    PASS_STATES = LANES * PACK,
    // The steps that a thread stages.
    OWN_STEPS = STEPS / LANES,
    // The threads that add across channels by shuffles.
    TEAM = 32,
};

struct Mamba {
    u64 batch, length, channels, states;
    Grid x, z, a, b, c, d, initial_state;
    // Backward `out` is dx, and `final_state` its gradient.
    Grid out, dz, final_state, dinitial_state;
    Upstream upstream;
    u64 accumulates, needs_states;
    // [blocks][passes][BLOCK], [blocks][chunks][passes][BLOCK], and like the first.
    Run<f32, PACK> *carried, *saved;
    Run<f64, PACK> *totals;
    // [batch][blocks of a sample][length][2][states], and [batch][states + 1][channels].
    f32 *shares, *partials;
    Fault *fault;

    DEVICE u32 passes() const { return u32(divide_up(states, PASS_STATES)); }
    DEVICE u64 chunks() const { return divide_up(length, STEPS); }
    DEVICE u64 tasks() const { return batch * divide_up(channels, WIDTH); }
};

typedef Run<f32, PACK> States;

struct Staged {
    f32 delta[STEPS][WIDTH], u[STEPS][WIDTH];
    States b[STEPS][LANES], c[STEPS][LANES];
};

// What a thread staged, for when it stores the results of the same elements.
struct Own {
    f32 x[OWN_STEPS], z[OWN_STEPS];
};

struct Task {
    const Mamba &a;
    Staged &staged;
    u64 sample, first_channel;

    DEVICE Task(const Mamba &arguments, Staged &memory, u64 number)
        : a(arguments), staged(memory), sample(number / divide_up(a.channels, WIDTH)),
          first_channel(number % divide_up(a.channels, WIDTH) * WIDTH) {}

    // Where the thread stages and stores: neighbours take neighbouring channels.
    static DEVICE u32 own_column() { return threadIdx.x % WIDTH; }
    static DEVICE u32 own_step(u32 i) { return threadIdx.x / WIDTH + i * LANES; }
    DEVICE u64 own_channel() const { return first_channel + own_column(); }
    DEVICE bool owns(u64 step) const { return step < a.length && own_channel() < a.channels; }

    // Where it scans.
    static DEVICE u32 column() { return threadIdx.x / LANES; }
    static DEVICE u32 lane() { return threadIdx.x % LANES; }
    DEVICE u64 channel() const { return first_channel + column(); }
    DEVICE u64 state(u32 pass, u32 i) const { return pass * PASS_STATES + lane() * PACK + i; }
    DEVICE bool has(u32 pass, u32 i) const {
        return channel() < a.channels && state(pass, i) < a.states;
    }

    // Of this thread, in the scratch memory that has `sets` of states for each block.
    DEVICE u64 slot(u32 pass, u64 set = 0, u64 sets = 1) const {
        return ((blockIdx.x * sets + set) * a.passes() + pass) * BLOCK + threadIdx.x;
    }

    DEVICE States load_states(const Grid &grid, u32 pass) const {
        States states;
        UNROLL for (u32 i = 0; i < PACK; i++) states.at[i] =
            grid.get(sample, channel(), state(pass, i), has(pass, i));
        return states;
    }

    DEVICE void store_states(const Grid &grid, bool accumulates) const {
        ROLLED for (u32 pass = 0; grid && pass < a.passes(); pass++) {
            const States states = a.carried[slot(pass)];
            UNROLL for (u32 i = 0; i < PACK; i++) {
                if (has(pass, i))
                    grid.set(sample, channel(), state(pass, i), states.at[i], accumulates);
            }
        }
    }

    DEVICE Own stage(u64 first) const {
        Own own;
        UNROLL for (u32 i = 0; i < OWN_STEPS; i++) {
            const u64 step = first + own_step(i);
            own.x[i] = a.x.get(sample, step, own_channel(), owns(step));
            own.z[i] = a.z.get(sample, step, own_channel(), owns(step));
        }
        UNROLL for (u32 i = 0; i < OWN_STEPS; i++) {
            const f32 softplus = greater(own.z[i], 0.0f) + log1pf(decay(own.z[i]));
            const f32 delta = owns(first + own_step(i)) ? softplus : 0;
            staged.delta[own_step(i)][own_column()] = delta;
            staged.u[own_step(i)][own_column()] = delta * own.x[i];
        }
        return own;
    }

    // Returns the thread's `a`, once all that the pass reads is staged. The block must have left
    // the pass before.
    DEVICE States begin_pass(u64 first, u32 pass) const {
        const u32 t = threadIdx.x / PASS_STATES, index = threadIdx.x % PASS_STATES;
        const u64 n = pass * PASS_STATES + index;
        const bool there = first + t < a.length && n < a.states;
        staged.b[t][index / PACK].at[index % PACK] = a.b.get(sample, first + t, n, there);
        staged.c[t][index / PACK].at[index % PACK] = a.c.get(sample, first + t, n, there);
        const States rates = load_states(a.a, pass);
        UNROLL for (u32 i = 0; i < PACK; i++) {
            if (rates.at[i] > 0) a.fault->raise(Fault::GROWING_MAMBA);
        }
        __syncthreads();
        return rates;
    }

    DEVICE f32 decay_at(u32 t, f32 rate) const {
        return exp2f(staged.delta[t][column()] * (rate * 1.4426950408889634f));
    }

    DEVICE void advance(u32 t, const States &rates, States &h) const {
        const States b = staged.b[t][lane()];
        UNROLL for (u32 i = 0; i < PACK; i++) h.at[i] =
            fmaf(decay_at(t, rates.at[i]), h.at[i], b.at[i] * staged.u[t][column()]);
    }
};

KERNEL(mamba, Mamba) {
    __shared__ Staged staged;
    __shared__ Run<f32, LANES> parts[STEPS][WIDTH];
    for (u64 number = blockIdx.x; number < a.tasks(); number += gridDim.x) {
        const Task task(a, staged, number);
        const f32 skip = a.d.get(0, 0, task.own_channel(), task.owns(0));
        ROLLED for (u64 first = 0; first < a.length; first += STEPS) {
            const Own own = task.stage(first);
            f32 y[STEPS] = {};
            ROLLED for (u32 pass = 0; pass < a.passes(); pass++) {
                States h =
                    first ? a.carried[task.slot(pass)] : task.load_states(a.initial_state, pass);
                const States rates = task.begin_pass(first, pass);
                UNROLL for (u32 t = 0; t < STEPS; t++) {
                    task.advance(t, rates, h);
                    const States c = staged.c[t][task.lane()];
                    UNROLL for (u32 i = 0; i < PACK; i++) y[t] = fmaf(h.at[i], c.at[i], y[t]);
                    parts[t][task.column()].at[task.lane()] = y[t];
                }
                a.carried[task.slot(pass)] = h;
                __syncthreads();
            }
            UNROLL for (u32 i = 0; i < OWN_STEPS; i++) {
                const u64 step = first + task.own_step(i);
                const Run<f32, LANES> part = parts[task.own_step(i)][task.own_column()];
                const f32 sum = (part.at[0] + part.at[1]) + (part.at[2] + part.at[3]);
                if (task.owns(step))
                    a.out.set(task.sample, step, task.own_channel(),
                              a.d ? fmaf(own.x[i], skip, sum) : sum);
            }
        }
        task.store_states(a.final_state, false);
    }
}

// Of two values, a thread keeps the sum of one across itself and its partner, who keeps the
// other's.
DEVICE f32 trade(f32 low, f32 high, u32 mask) {
    const bool is_high = threadIdx.x & mask;
    return (is_high ? high : low) + shuffle_xor(is_high ? low : high, mask);
}

// The sum across a team's channels of one of a thread's values: bits 2 and 3 of its number select
// the state of the pack, and bit 4 selects `dc`.
DEVICE f32 sum_across_channels(const States &db, const States &dc) {
    f32 fours[PACK];
    UNROLL for (u32 i = 0; i < PACK; i++) fours[i] = trade(db.at[i], dc.at[i], 16);
    const f32 even = trade(fours[0], fours[2], 8), odd = trade(fours[1], fours[3], 8);
    return trade(even, odd, 4);
}

struct Gradients {
    f32 dy[STEPS][WIDTH];
    // Of u and of delta.
    f32 sums[STEPS][WIDTH][2];
    f32 shares[STEPS][BLOCK];
};

// One pass back through a chunk. With `whole`, `h` has the states at its start; without, only the
// gradient of u is found.
template <bool whole>
DEVICE States reverse(const Task &task, Gradients &gradients, const States &rates, States h,
                      States &dh) {
    const u32 column = task.column(), lane = task.lane();
    States before[STEPS], drates = {};
    UNROLL for (u32 t = 0; whole && t < STEPS; t++) {
        before[t] = h;
        task.advance(t, rates, h);
    }
    UNROLL for (i32 t = STEPS - 1; t >= 0; t--) {
        const f32 dy = gradients.dy[t][column], u = task.staged.u[t][column];
        const States b = task.staged.b[t][lane], c = task.staged.c[t][lane];
        States db, dc;
        f32 du = 0, ddelta = 0;
        UNROLL for (u32 i = 0; i < PACK; i++) {
            dh.at[i] += c.at[i] * dy;
            db.at[i] = dh.at[i] * u;
            dc.at[i] = h.at[i] * dy;
            du += dh.at[i] * b.at[i];
            dh.at[i] *= task.decay_at(t, rates.at[i]);
            if (!whole) continue;
            h.at[i] = before[t].at[i];
            drates.at[i] += dh.at[i] * h.at[i] * task.staged.delta[t][column];
            ddelta += dh.at[i] * h.at[i] * rates.at[i];
        }
        const f32 half = trade(du, ddelta, 1), sum = half + shuffle_xor(half, 2);
        if (lane < 2) gradients.sums[t][column][lane] += sum;
        if (whole) gradients.shares[t][threadIdx.x] = sum_across_channels(db, dc);
    }
    return drates;
}

// Adds up what the teams found for `db` and `dc`.
DEVICE void store_shares(const Task &task, const Gradients &gradients, u64 number, u64 first,
                         u32 pass) {
    const Mamba &a = task.a;
    ROLLED for (u32 index = threadIdx.x; index < STEPS * TEAM; index += BLOCK) {
        const u32 t = index / TEAM, member = index % TEAM;
        const u64 n = task.state(pass, member / LANES % PACK), step = first + t;
        f32 sum = 0;
        UNROLL for (u32 team = 0; team < BLOCK; team += TEAM) sum +=
            gradients.shares[t][team + member];
        if (step < a.length && n < a.states)
            a.shares[((number * a.length + step) * 2 + member / 16) * a.states + n] = sum;
    }
}

// Leaves the states at the start of each chunk in `saved`.
DEVICE void save_states(const Task &task) {
    const Mamba &a = task.a;
    ROLLED for (u32 pass = 0; pass < a.passes(); pass++) {
        a.saved[task.slot(pass, 0, a.chunks())] = task.load_states(a.initial_state, pass);
        a.totals[task.slot(pass)] = {};
    }
    ROLLED for (u64 chunk = 0; chunk + 1 < a.chunks(); chunk++) {
        task.stage(chunk * STEPS);
        ROLLED for (u32 pass = 0; pass < a.passes(); pass++) {
            States h = a.saved[task.slot(pass, chunk, a.chunks())];
            const States rates = task.begin_pass(chunk * STEPS, pass);
            _Pragma("unroll 4") for (u32 t = 0; t < STEPS; t++) task.advance(t, rates, h);
            a.saved[task.slot(pass, chunk + 1, a.chunks())] = h;
            __syncthreads();
        }
    }
}

// `dskip` is the sum over the steps that the thread stores.
DEVICE void store_partials(const Task &task, f32 (&sums)[BLOCK], f32 dskip) {
    const Mamba &a = task.a;
    f32 *const rows = a.partials + task.sample * (a.states + 1) * a.channels;
    ROLLED for (u32 pass = 0; a.needs_states && pass < a.passes(); pass++) {
        UNROLL for (u32 i = 0; i < PACK; i++) {
            if (task.has(pass, i))
                rows[task.state(pass, i) * a.channels + task.channel()] =
                    f32(a.totals[task.slot(pass)].at[i]);
        }
    }
    __syncthreads();
    sums[threadIdx.x] = dskip;
    __syncthreads();
    if (threadIdx.x >= WIDTH || !task.owns(0)) return;
    UNROLL for (u32 other = WIDTH; other < BLOCK; other += WIDTH) dskip +=
        sums[threadIdx.x + other];
    rows[a.states * a.channels + task.own_channel()] = dskip;
}

RESIDENT_KERNEL(mamba_backward, Mamba, 2) {
    __shared__ Staged staged;
    __shared__ Gradients gradients;
    for (u64 number = blockIdx.x; number < a.tasks(); number += gridDim.x) {
        const Task task(a, staged, number);
        const u64 sample = task.sample, channel = task.own_channel(), chunks = a.chunks();
        const u32 column = task.own_column();
        const f32 skip = a.d.get(0, 0, channel, task.owns(0));
        if (a.needs_states) save_states(task);
        f64 dskip = 0;
        ROLLED for (u64 chunk = chunks; chunk-- > 0;) {
            const u64 first = chunk * STEPS;
            UNROLL for (u32 i = 0; i < OWN_STEPS; i++) {
                const u32 t = task.own_step(i);
                gradients.dy[t][column] =
                    a.upstream.get(sample, first + t, channel, task.owns(first + t));
                gradients.sums[t][column][0] = gradients.sums[t][column][1] = 0;
            }
            const Own own = task.stage(first);
            ROLLED for (u32 pass = 0; pass < a.passes(); pass++) {
                States dh = chunk + 1 < chunks ? a.carried[task.slot(pass)]
                                               : task.load_states(a.final_state, pass);
                const States h = a.needs_states ? a.saved[task.slot(pass, chunk, chunks)] : dh;
                const States rates = task.begin_pass(first, pass);
                if (a.needs_states) {
                    const States drates = reverse<true>(task, gradients, rates, h, dh);
                    UNROLL for (u32 i = 0; i < PACK; i++) a.totals[task.slot(pass)].at[i] +=
                        drates.at[i];
                } else {
                    reverse<false>(task, gradients, rates, h, dh);
                }
                a.carried[task.slot(pass)] = dh;
                __syncthreads();
                if (a.needs_states) store_shares(task, gradients, number, first, pass);
            }
            f32 chunk_dskip = 0;
            UNROLL for (u32 i = 0; i < OWN_STEPS; i++) {
                const u32 t = task.own_step(i);
                if (!task.owns(first + t)) continue;
                const f32 dy = gradients.dy[t][column], du = gradients.sums[t][column][0];
                const f32 dx = du * staged.delta[t][column] + (a.d ? dy * skip : 0);
                const f32 ddelta = gradients.sums[t][column][1] + du * own.x[i];
                a.out.set(sample, first + t, channel, a.upstream.result(dx, own.x[i]),
                          a.accumulates);
                a.dz.set(sample, first + t, channel, ddelta * sigmoid(own.z[i]), a.accumulates);
                chunk_dskip += dy * own.x[i];
            }
            dskip += chunk_dskip;
        }
        task.store_states(a.dinitial_state, a.accumulates);
        store_partials(task, gradients.shares[0], f32(dskip));
    }
}
