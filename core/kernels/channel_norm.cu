// Both passes go the same way: sum each channel over chunks of pixels, combine those sums in f64
// into a few coefficients for each channel, and apply them. A set is the channels of one owner
// that share their statistics.

// The most pixels that a thread has in one chunk.
enum { THREAD_PIXELS = 16 };

struct Sums {
    T first, second;
};

struct ChannelNorm {
    enum Statistics { BATCH, RUNNING, GROUPS };
    enum Coefficient { MEAN, ON_X, OFFSET, ON_DY, COEFFICIENTS };
    Chunks chunks;
    Cells cells;
    Images x, dy, residual, out;
    // With these two, the sums first make `dy` as the backward pass of a ReLU.
    Images relu_saved, relu_gradient;
    Images weight, bias, mean, rstd, running_mean, running_variance, dweight, dbias;
    // [owners][channels][chunks], so that those of a set lie together.
    Sums *sums;
    // [owners][COEFFICIENTS][channels in whole packs]
    T *coefficients;
    Divisor set_channels, owner_sets;
    u64 statistics, chunk_count, width, accumulates, rectifies;
    f64 eps, momentum;
    u64 pack;

    DEVICE Sums *sums_of(u64 owner, u64 channel) const {
        return sums + (owner * chunks.channels + channel) * chunk_count;
    }

    DEVICE void store_sums(const Chunk &chunk, Pack<T> first, Pack<T> second) const {
        if (!chunk.leads()) return;
        UNROLL for (u32 i = 0; i < PACK; i++) if (i < chunk.count)
            sums_of(chunk.owner, chunk.channel + i)[chunk.number] = {first.at[i], second.at[i]};
    }

    DEVICE T *coefficient(u64 owner, Coefficient which, u64 channel) const {
        return coefficients + (owner * COEFFICIENTS + which) * cells.packs.value * PACK + channel;
    }

    DEVICE f64 weight_of(u64 channel) const { return weight ? value_of(weight, 0, channel) : 1; }

    static DEVICE f64 value_of(const Images &values, u64 owner, u64 index) {
        return values.channels_of(owner).get<f64>(index);
    }
};

// A set, and the group of threads that combines its sums.
struct Set {
    Group group;
    u64 owner, index, first_channel;
    f64 elements;

    DEVICE Set(const ChannelNorm &a, Group group) : group(group), owner(group.task) {
        index = a.owner_sets.take(owner);
        first_channel = index * a.set_channels.value;
        elements = f64(a.chunks.owner_pixels * a.set_channels.value);
    }

    // Of `term(sums, channel, chunk)`.
    template <class Term> DEVICE f64 sum(const ChannelNorm &a, Term term) const {
        const Sums *sums = a.sums_of(owner, first_channel);
        f64 total = 0;
        ROLLED for (u64 i = group.lane; i < a.set_channels.value * a.chunk_count;
                    i += group.width) {
            u64 channel = i;
            const u64 chunk = a.chunks.per_owner.take(channel);
            total += term(sums[i], first_channel + channel, chunk);
        }
        return group.sum(total);
    }

    template <class Visit> DEVICE void for_channels(const ChannelNorm &a, Visit visit) const {
        if (!group.active) return;
        ROLLED for (u64 i = group.lane; i < a.set_channels.value; i += group.width)
            visit(first_channel + i);
    }
};

template <class Visit> DEVICE void for_sets(const ChannelNorm &a, Visit visit) {
    for_groups(a.chunks.owners * a.owner_sets.value, u32(a.width),
               [&](Group group) { visit(Set(a, group)); });
}

// A chunk's mean, and its sum of squares about that. Each thread keeps its pixels in registers,
// since the chunks of all running blocks would not fit the cache.
KERNEL(channel_moments, ChannelNorm) {
    a.chunks.for_each([&](const Chunk &chunk) {
        const u32 step = BLOCK / chunk.width, first = threadIdx.x / chunk.width,
                  length = u32(chunk.end - chunk.first),
                  turns = chunk.count > 0 ? (length + step - 1 - first) / step : 0;
        const auto for_own = [&](auto visit) {
            UNROLL_IF_FIXED for (u32 turn = 0; turn < THREAD_PIXELS; turn++) {
                if (turn < turns) visit(turn, chunk.first + first + u64(turn) * step);
            }
        };
        Fetched own[THREAD_PIXELS] = {};
        Pack<T> sums = {}, squares = {};
        for_own([&](u32 turn, u64 pixel) {
            own[turn] =
                a.x.fetch(a.x.offset(a.chunks.pixels.at(pixel), chunk.channel), chunk.count);
        });
        UNROLL_IF_FIXED for (u32 turn = 0; turn < THREAD_PIXELS; turn++) {
            const Pack<T> x = a.x.decode(own[turn]);
            UNROLL for (int i = 0; i < PACK; i++) sums.at[i] += x.at[i];
        }
        sums = chunk.fold(sums);
        PACK_OF(means, sums.at[i] / T(chunk.end - chunk.first));
        for_own([&](u32 turn, u64) {
            const Pack<T> x = a.x.decode(own[turn]);
            UNROLL for (int i = 0; i < PACK; i++) squares.at[i] =
                mul_add(x.at[i] - means.at[i], x.at[i] - means.at[i], squares.at[i]);
        });
        a.store_sums(chunk, means, chunk.fold(squares));
    });
}

DEVICE void move_towards(const ChannelNorm &a, const Images &running, u64 channel, f64 value) {
    if (!running) return;
    const Strip values = running.channels_of(0);
    values.set(channel, values.get<f64>(channel) * (1 - a.momentum) + value * a.momentum);
}

KERNEL(channel_statistics, ChannelNorm) {
    for_sets(a, [&](const Set &set) {
        const bool leads = set.group.active && set.group.lane == 0;
        f64 mean, variance;
        if (a.statistics == ChannelNorm::RUNNING) {
            mean = a.value_of(a.running_mean, 0, set.index);
            variance = a.value_of(a.running_variance, 0, set.index);
        } else {
            mean = set.sum(a, [&](Sums sums, u64, u64 chunk) {
                return sums.first * f64(a.chunks.length_of(chunk));
            }) / set.elements;
            const f64 squares = set.sum(a, [&](Sums sums, u64, u64 chunk) {
                const f64 shift = sums.first - mean;
                return sums.second + f64(a.chunks.length_of(chunk)) * shift * shift;
            });
            variance = squares / set.elements;
            if (leads && a.statistics == ChannelNorm::BATCH && squares - squares == 0) {
                move_towards(a, a.running_mean, set.index, mean);
                move_towards(a, a.running_variance, set.index, squares / (set.elements - 1));
            }
        }
        const f64 rstd = 1 / sqrt(variance + a.eps);
        if (leads && a.mean) a.mean.channels_of(set.owner).set(set.index, mean);
        if (leads && a.rstd) a.rstd.channels_of(set.owner).set(set.index, rstd);
        set.for_channels(a, [&](u64 channel) {
            *a.coefficient(set.owner, a.MEAN, channel) = T(mean);
            *a.coefficient(set.owner, a.ON_X, channel) = T(rstd * a.weight_of(channel));
            *a.coefficient(set.owner, a.OFFSET, channel) =
                a.bias ? T(a.value_of(a.bias, 0, channel)) : T(0);
        });
    });
}

// Of `dy`, and of `dy` times `x` less the mean.
KERNEL(channel_gradient_sums, ChannelNorm) {
    a.chunks.for_each([&](const Chunk &chunk) {
        PACK_OF(means, i < chunk.count ? T(a.value_of(a.mean, chunk.owner,
                                                      a.set_channels.quotient(chunk.channel + i)))
                                       : T(0));
        Pack<T> plain = {}, centred = {};
        a.chunks.for_pixels(chunk, [&](Pixel pixel) {
            const auto load = [&](const Images &images) {
                return images.load(pixel, chunk.channel, chunk.count);
            };
            const Pack<T> x = load(a.x), dy = a.relu_saved ? derive(RELU, true, load(a.relu_saved),
                                                                    load(a.relu_gradient))
                                                           : load(a.dy);
            if (a.relu_saved) a.dy.store(pixel, chunk.channel, chunk.count, dy);
            UNROLL for (int i = 0; i < PACK; i++) {
                plain.at[i] += dy.at[i];
                centred.at[i] = mul_add(dy.at[i], x.at[i] - means.at[i], centred.at[i]);
            }
        });
        plain = chunk.fold(plain);
        a.store_sums(chunk, plain, chunk.fold(centred));
    });
}

DEVICE void store_parameter(const ChannelNorm &a, const Images &out, u64 channel, f64 gradient) {
    if (!out) return;
    const Strip values = out.channels_of(0);
    values.set(channel, a.accumulates ? values.get<f64>(channel) + gradient : gradient);
}

KERNEL(channel_parameters, ChannelNorm) {
    for_groups(a.chunks.channels, u32(a.width), [&](Group group) {
        const u64 channel = group.task, set = a.set_channels.quotient(channel);
        f64 dweight = 0, dbias = 0;
        ROLLED for (u64 i = group.lane; i < a.chunks.owners * a.chunk_count; i += group.width) {
            u64 owner = i;
            const u64 chunk = a.chunks.per_owner.take(owner);
            const Sums sums = a.sums_of(owner, channel)[chunk];
            dweight += sums.second * a.value_of(a.rstd, owner, set);
            dbias += sums.first;
        }
        dweight = group.sum(dweight);
        dbias = group.sum(dbias);
        if (!group.active || group.lane != 0) return;
        store_parameter(a, a.dweight, channel, dweight);
        store_parameter(a, a.dbias, channel, dbias);
    });
}

KERNEL(channel_slopes, ChannelNorm) {
    for_sets(a, [&](const Set &set) {
        const f64 mean = a.value_of(a.mean, set.owner, set.index),
                  rstd = a.value_of(a.rstd, set.owner, set.index);
        f64 shift = 0, tilt = 0;
        if (a.statistics != ChannelNorm::RUNNING) {
            shift = set.sum(
                a, [&](Sums sums, u64 channel, u64) { return sums.first * a.weight_of(channel); });
            tilt = set.sum(
                a, [&](Sums sums, u64 channel, u64) { return sums.second * a.weight_of(channel); });
        }
        set.for_channels(a, [&](u64 channel) {
            *a.coefficient(set.owner, a.MEAN, channel) = T(mean);
            *a.coefficient(set.owner, a.ON_X, channel) =
                T(-tilt / set.elements * rstd * rstd * rstd);
            *a.coefficient(set.owner, a.OFFSET, channel) = T(-shift / set.elements * rstd);
            *a.coefficient(set.owner, a.ON_DY, channel) = T(rstd * a.weight_of(channel));
        });
    });
}

// `x` is absent from a gradient whose statistics are constants, so that its NaN does not show.
KERNEL(channel_apply, ChannelNorm) {
    a.cells.for_each([&](Pixel pixel, u64 channel, u32 count) {
        const u64 owner = a.statistics == ChannelNorm::GROUPS ? pixel.sample : 0;
        const auto coefficients = [&](ChannelNorm::Coefficient which) {
            return load_aligned(a.coefficient(owner, which, channel));
        };
        Pack<T> values = {};
        if (a.x) {
            const Pack<T> x = a.x.load(pixel, channel, count), mean = coefficients(a.MEAN),
                          on_x = coefficients(a.ON_X), offset = coefficients(a.OFFSET);
            UNROLL for (int i = 0; i < PACK; i++) values.at[i] =
                mul_add(x.at[i] - mean.at[i], on_x.at[i], offset.at[i]);
        }
        if (a.dy) {
            const Pack<T> dy = a.dy.load(pixel, channel, count), on_dy = coefficients(a.ON_DY);
            UNROLL for (int i = 0; i < PACK; i++) values.at[i] =
                mul_add(dy.at[i], on_dy.at[i], values.at[i]);
        }
        if (a.residual) {
            const Pack<T> residual = a.residual.load(pixel, channel, count);
            UNROLL for (int i = 0; i < PACK; i++) values.at[i] += residual.at[i];
        }
        if (a.rectifies) {
            UNROLL for (int i = 0; i < PACK; i++) if (values.at[i] < 0) values.at[i] = 0;
        }
        a.out.store_gradient(a.accumulates, pixel, channel, count, values);
    });
}
