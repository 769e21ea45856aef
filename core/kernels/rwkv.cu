// A thread takes one channel of one sample through all steps, with its state in registers. It loads
// a chunk of steps at a time, so that it waits for memory only once in each.

enum { STEPS = 8 };

#define LOWEST (-0x1.fffffep127f)

struct Rwkv {
    u64 batch, length, channels;
    Grid r, k, v, w, u, initial_state;
    // Backward `out` is dv, and `final_state` its gradient.
    Grid out, dr, dk, final_state, dinitial_state;
    Upstream upstream;
    u64 accumulates;
    // [batch][chunks][3][channels], and [batch][2][channels].
    f32 *saved, *partials;
    Fault *fault;
};

struct State {
    f32 numerator, denominator, exponent;
};

// The weights of the state and of v.
struct Weights {
    f32 past, present;
};

struct Chunk {
    f32 at[STEPS];
};

struct Lane {
    const Rwkv &a;
    u64 sample, channel;
    f32 w, u;

    DEVICE Lane(const Rwkv &arguments, u64 task)
        : a(arguments), sample(task / a.channels), channel(task % a.channels),
          w(a.w.get(0, 0, channel)), u(a.u.get(0, 0, channel)) {
        if (w < 0) a.fault->raise(Fault::GROWING_RWKV);
    }

    // Where nothing has been seen, the exponent must not outweigh any key.
    DEVICE State start() const {
        const f32 denominator = a.initial_state.get(sample, 1, channel);
        return {a.initial_state.get(sample, 0, channel), denominator,
                denominator == 0 ? LOWEST : a.initial_state.get(sample, 2, channel)};
    }

    DEVICE Chunk load(const Grid &grid, u64 first) const {
        Chunk chunk;
        UNROLL for (u32 t = 0; t < STEPS; t++) chunk.at[t] =
            grid.get(sample, first + t, channel, first + t < a.length);
        return chunk;
    }

    // In the output.
    DEVICE Weights read(const State &state, f32 k) const {
        const f32 lead = (state.exponent - k) - u, smaller = decay(lead);
        const f32 past = lead < 0 ? smaller : 1, present = lead < 0 ? 1 : smaller;
        const f32 scale = 1 / fmaf(state.denominator, past, present);
        return {past * scale, present * scale};
    }

    // The weight of the past makes up for the rounding of the new exponent.
    DEVICE Weights advance(State &state, f32 k, f32 v) const {
        const f32 next = greater(greater(state.exponent - w, k), LOWEST);
        const Weights kept = {expf(lesser((state.exponent - next) - w, 1.0f)), expf(k - next)};
        state = {fmaf(state.numerator, kept.past, kept.present * v),
                 fmaf(state.denominator, kept.past, kept.present), next};
        return kept;
    }
};

KERNEL(rwkv, Rwkv) {
    for (u64 task = thread_number(); task < a.batch * a.channels; task += thread_count()) {
        const Lane lane(a, task);
        State state = lane.start();
        ROLLED for (u64 first = 0; first < a.length; first += STEPS) {
            const Chunk r = lane.load(a.r, first), k = lane.load(a.k, first),
                        v = lane.load(a.v, first);
            UNROLL for (u32 t = 0; t < STEPS; t++) {
                if (first + t >= a.length) break;
                const Weights read = lane.read(state, k.at[t]);
                const f32 wkv = fmaf(state.numerator, read.past, read.present * v.at[t]);
                a.out.set(lane.sample, first + t, lane.channel, a.r ? wkv * sigmoid(r.at[t]) : wkv);
                lane.advance(state, k.at[t], v.at[t]);
            }
        }
        a.final_state.set(lane.sample, 0, lane.channel, state.numerator);
        a.final_state.set(lane.sample, 1, lane.channel, state.denominator);
        a.final_state.set(lane.sample, 2, lane.channel,
                          state.denominator == 0 ? 0 : state.exponent);
    }
}

// A pass forward saves the state at the start of each chunk, which the pass back computes again.
KERNEL(rwkv_backward, Rwkv) {
    const u64 chunks = divide_up(a.length, STEPS), channels = a.channels;
    for (u64 task = thread_number(); task < a.batch * channels; task += thread_count()) {
        const Lane lane(a, task);
        const u64 sample = lane.sample, channel = lane.channel;
        const auto saved = [&](u64 chunk, u32 row) -> f32 & {
            return a.saved[((sample * chunks + chunk) * 3 + row) * channels + channel];
        };
        State state = lane.start();
        ROLLED for (u64 chunk = 0;; chunk++) {
            saved(chunk, 0) = state.numerator;
            saved(chunk, 1) = state.denominator;
            saved(chunk, 2) = state.exponent;
            if (chunk + 1 == chunks) break;
            const Chunk k = lane.load(a.k, chunk * STEPS), v = lane.load(a.v, chunk * STEPS);
            UNROLL for (u32 t = 0; t < STEPS; t++) lane.advance(state, k.at[t], v.at[t]);
        }

        f32 dnumerator = a.final_state.get(sample, 0, channel),
            ddenominator = a.final_state.get(sample, 1, channel);
        f64 dw = 0, du = 0;
        ROLLED for (u64 chunk = chunks; chunk-- > 0;) {
            const u64 first = chunk * STEPS;
            const Chunk r = lane.load(a.r, first), k = lane.load(a.k, first),
                        v = lane.load(a.v, first);
            Chunk dy;
            State before[STEPS];
            Weights kept[STEPS];
            state = {saved(chunk, 0), saved(chunk, 1), saved(chunk, 2)};
            UNROLL for (u32 t = 0; t < STEPS; t++) {
                dy.at[t] = a.upstream.get(sample, first + t, channel, first + t < a.length);
                before[t] = state;
                kept[t] = lane.advance(state, k.at[t], v.at[t]);
            }
            f32 chunk_dw = 0, chunk_du = 0;
            UNROLL for (i32 t = STEPS - 1; t >= 0; t--) {
                const u64 step = first + t;
                if (step >= a.length) continue;
                const Weights read = lane.read(before[t], k.at[t]);
                const f32 wkv = fmaf(before[t].numerator, read.past, read.present * v.at[t]);
                const f32 closing = decay(r.at[t]);
                const f32 dwkv = a.r ? dy.at[t] * sigmoid_from(r.at[t], closing) : dy.at[t];
                const f32 dbonus = dwkv * read.present * (v.at[t] - wkv);
                const f32 dv = dnumerator * kept[t].present + dwkv * read.present;
                const f32 dk = (dnumerator * v.at[t] + ddenominator) * kept[t].present + dbonus;
                a.dr.set(sample, step, channel, dy.at[t] * wkv * sigmoid_slope(closing),
                         a.accumulates);
                a.dk.set(sample, step, channel, dk, a.accumulates);
                a.out.set(sample, step, channel, a.upstream.result(dv, v.at[t]), a.accumulates);

                dnumerator *= kept[t].past;
                ddenominator *= kept[t].past;
                chunk_dw -= dnumerator * before[t].numerator + ddenominator * before[t].denominator;
                chunk_du += dbonus;
                dnumerator += dwkv * read.past;
                ddenominator -= dwkv * read.past * wkv;
            }
            dw += chunk_dw;
            du += chunk_du;
        }
        a.dinitial_state.set(sample, 0, channel, dnumerator, a.accumulates);
        a.dinitial_state.set(sample, 1, channel, ddenominator, a.accumulates);
        a.partials[2 * sample * channels + channel] = f32(dw);
        a.partials[(2 * sample + 1) * channels + channel] = f32(du);
    }
}
