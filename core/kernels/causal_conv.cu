// The causal convolution and the token shift. Both see the initial state and the input as one
// extended sequence, of which step t of the output reads t to t + kernel - 1.

enum { RUN = 8, PART_STEPS = 64 };

struct CausalConv {
    u64 batch, length, channels, kernel, filters, is_mixes, accumulates;
    // The weight is (kernel, channels), or (mixes, channels).
    Grid x, weight, bias, initial_state;
    // Backward these are dx and dfinal_state.
    Grid out, final_state, dinitial_state;
    Upstream upstream;
    u64 y_filter_stride, dy_filter_stride;
    // [batch][parts][rows][channels], with a row for each mix, or for each tap and the bias.
    f32 *partials;

    DEVICE u64 past() const { return kernel - 1; }

    DEVICE f32 extended(u64 sample, u64 position, u64 channel) const {
        return position < past()
                   ? initial_state.get(sample, position, channel)
                   : x.get(sample, position - past(), channel, position - past() < length);
    }

    DEVICE f32 tap(u64 filter, u64 index, u64 channel) const {
        const f32 value = weight.get(0, is_mixes ? filter : index, channel);
        return is_mixes && index == 0 ? 1 - value : value;
    }

    DEVICE Upstream upstream_of(u64 filter) const {
        return {upstream.dy.moved(filter * dy_filter_stride),
                upstream.y.moved(filter * y_filter_stride), upstream.eps};
    }

    // A thread for each (sample, row, channel).
    template <class Visit> DEVICE void for_rows(u64 rows, Visit visit) const {
        for (u64 task = thread_number(); task < batch * rows * channels; task += thread_count())
            visit(task / channels / rows, task / channels % rows, task % channels);
    }
};

// A thread takes a run of steps, whose inputs it finds in cache for all taps but the first.
KERNEL(causal_conv, CausalConv) {
    a.for_rows(divide_up(a.length, RUN), [&](u64 sample, u64 run, u64 channel) {
        ROLLED for (u64 filter = 0; filter < a.filters; filter++) {
            const f32 bias = a.bias.get(0, 0, channel);
            f32 sums[RUN];
            UNROLL for (u32 i = 0; i < RUN; i++) sums[i] = bias;
            ROLLED for (u64 tap = 0; tap < a.kernel; tap++) {
                const f32 weight = a.tap(filter, tap, channel);
                UNROLL for (u32 i = 0; i < RUN; i++) sums[i] =
                    fmaf(a.extended(sample, run * RUN + i + tap, channel), weight, sums[i]);
            }
            const Grid y = a.out.moved(filter * a.y_filter_stride);
            UNROLL for (u32 i = 0; i < RUN; i++) {
                if (run * RUN + i < a.length) y.set(sample, run * RUN + i, channel, sums[i]);
            }
        }
    });
}

// In this order a row of the initial state is read before it is replaced.
KERNEL(causal_conv_state, CausalConv) {
    a.for_rows(1, [&](u64 sample, u64, u64 channel) {
        ROLLED for (u64 row = 0; row < a.past(); row++)
            a.final_state.set(sample, row, channel, a.extended(sample, a.length + row, channel));
    });
}

// A thread takes a run of the extended sequence.
KERNEL(causal_conv_backward, CausalConv) {
    const u64 positions = a.length + a.past();
    a.for_rows(divide_up(positions, RUN), [&](u64 sample, u64 run, u64 channel) {
        const u64 first = run * RUN;
        f32 sums[RUN];
        // A step before the first wraps around, and so is past the last.
        UNROLL for (u32 i = 0; i < RUN; i++) sums[i] = a.final_state.get(
            sample, first + i - a.length, channel, first + i - a.length < a.past());
        ROLLED for (u64 filter = 0; filter < a.filters; filter++) {
            const Upstream upstream = a.upstream_of(filter);
            ROLLED for (u64 tap = 0; tap < a.kernel; tap++) {
                const f32 weight = a.tap(filter, tap, channel);
                UNROLL for (u32 i = 0; i < RUN; i++) {
                    const u64 step = first + i - tap;
                    sums[i] += upstream.get(sample, step, channel, step < a.length) * weight;
                }
            }
        }
        UNROLL for (u32 i = 0; i < RUN; i++) {
            const u64 step = first + i - a.past();
            if (first + i < a.past()) {
                a.dinitial_state.set(sample, first + i, channel, sums[i], a.accumulates);
            } else if (step < a.length) {
                const f32 x = a.x.get(sample, step, channel, bool(a.upstream.y));
                a.out.set(sample, step, channel, a.upstream.result(sums[i], x), a.accumulates);
            }
        }
    });
}

// A thread sums one tap's gradient over a part of the steps; the host then sums the parts.
KERNEL(causal_conv_taps, CausalConv) {
    const u64 parts = divide_up(a.length, PART_STEPS), rows = a.is_mixes ? a.filters : a.kernel + 1;
    a.for_rows(parts * rows, [&](u64 sample, u64 index, u64 channel) {
        const u64 first = index / rows * PART_STEPS, row = index % rows;
        const Grid dy = a.upstream_of(a.is_mixes ? row : 0).dy;
        f32 sum = 0;
        _Pragma("unroll 4") for (u64 step = first; step < lesser(first + PART_STEPS, a.length);
                                 step++) {
            f32 factor = a.extended(sample, step + (a.is_mixes ? 1 : row), channel);
            if (a.is_mixes)
                factor -= a.extended(sample, step, channel);
            else if (row == a.kernel)
                factor = 1;
            sum += dy.get(sample, step, channel) * factor;
        }
        a.partials[(sample * parts * rows + index) * a.channels + channel] = sum;
    });
}
