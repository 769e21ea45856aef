// A group of threads takes each row of actions.

// An absent operand reads as zeros, and takes no writes.
DEVICE Pack<T> load_or_zeros(const Operand &operand, const Shape &shape, u64 row, u64 index,
                             u32 count) {
    return operand.address ? operand.strip(shape, row).load(index, count) : Pack<T>{};
}

DEVICE T get_or_zero(const Operand &operand, const Shape &shape, u64 row, u64 index = 0) {
    return operand.address ? operand.strip(shape, row).get(index) : T(0);
}

DEVICE void set_if_given(const Operand &operand, const Shape &shape, u64 row, T value) {
    if (operand.address) operand.strip(shape, row).set(0, value);
}

// As the losses and the sampler both round it, so that an unchanged policy has ratios of 1.
DEVICE T log_probability(const Exponentials &exponentials, T logit) {
    return (logit - exponentials.largest) - log_of(exponentials.sum);
}

struct ActionLoss {
    enum Objective { DQN, POLICY_GRADIENT, PPO };
    Shape shape;
    Operand scores, actions, signals, weights, old_log_probabilities;
    Operand row_losses, entropies, ratios, clipped, gradient;
    u64 objective;
    f64 huber_delta, lower, upper, entropy_bonus, deviation_floor;
    f64 row_share; // Of each row's term in the gradient.
    LossScale gradient_scale;
    u64 width;
    // Null, or the sums of the signals' distances from the first one and of their squares.
    const f64 *moments;
    f64 *partials;
    Fault *fault;

    DEVICE f64 signal(u64 row) const { return signals.strip(shape, row).get(); }

    DEVICE T advantage(u64 row) const {
        if (!moments) return T(signal(row));
        const f64 rows = f64(shape.strips), mean = moments[0] / rows;
        const f64 variance = greater((moments[1] - moments[0] * mean) / (rows - 1), 0.0);
        return T((signal(row) - signal(0) - mean) / (sqrt(variance) + deviation_floor));
    }

    // One that is out of range raises the fault, and becomes 0.
    DEVICE u64 action(u64 row) const {
        const u64 action = actions.strip(shape, row).get<u64>();
        if (action < shape.length()) return action;
        fault->raise(Fault::Kind(Fault::DQN_ACTION + objective), action, shape.length(),
                     actions.dtype == U64);
        return 0;
    }

    DEVICE void record(u64 row, f64 loss) const {
        set_if_given(row_losses, shape, row, T(loss));
        partials[row] = loss / f64(shape.strips);
    }
};

// Two partial sums for each block.
KERNEL(signal_moments, ActionLoss) {
    const f64 first = a.signal(0);
    f64 sum = 0, squares = 0;
    for (u64 row = thread_number(); row < a.shape.strips; row += thread_count()) {
        const f64 distance = a.signal(row) - first;
        sum += distance;
        squares += distance * distance;
    }
    const Group block{0, true, BLOCK, threadIdx.x};
    sum = block.sum(sum);
    squares = block.sum(squares);
    if (threadIdx.x != 0) return;
    a.partials[blockIdx.x] = sum;
    a.partials[gridDim.x + blockIdx.x] = squares;
}

// The thread whose pack holds the action does the row's work, so the gradient can replace `q`.
KERNEL(dqn_loss, ActionLoss) {
    for_packs(a.shape, [&](Place at) {
        const u64 row = at.strip, action = a.action(row);
        T slope = 0;
        if (action - at.index < PACK) {
            const f64 weight = a.weights.address ? get_or_zero(a.weights, a.shape, row) : 1;
            const f64 error = a.scores.strip(a.shape, row).get(action) - a.signal(row);
            const f64 bounded = lesser(greater(error, -a.huber_delta), a.huber_delta);
            const bool squares = a.huber_delta == 0;
            a.record(row, weight * (squares ? error * error : bounded * (error - 0.5 * bounded)));
            slope = T(weight * (squares ? 2 * error : bounded) * a.row_share *
                      a.gradient_scale.value());
        }
        PACK_OF(slopes, at.index + i == action ? slope : T(0));
        if (a.gradient.address) a.gradient.strip(a.shape, row).store(at.index, at.count, slopes);
    });
}

KERNEL(policy_loss, ActionLoss) {
    const T bonus = T(a.entropy_bonus), share = T(a.row_share * a.gradient_scale.value()),
            lower = T(a.lower), upper = T(a.upper);
    for_groups(a.shape.strips, u32(a.width), [&](Group group) {
        const u64 row = group.task;
        const Strip logits = a.scores.strip(a.shape, row);
        const u64 action = a.action(row);
        // Read before the folds, after which another thread may overwrite it in place.
        const T chosen = group.active ? logits.get(action) : T(0);
        const Exponentials exponentials(group, a.shape, logits);
        // A probability times its shifted logit, to which a masked action adds 0.
        const auto weighed = [&](T p, T x) {
            return p == 0 ? T(0) : p * (x - exponentials.largest);
        };
        T centre = 0;
        if (bonus > 0 || a.entropies.address) {
            centre = group.sum_packs(a.shape, [&](u64 index, u32 count) {
                const Pack<T> x = logits.load(index, count), p = exponentials.probabilities(x);
                PACK_OF(terms, weighed(p.at[i], x.at[i]));
                return terms;
            });
        }

        const T advantage = a.advantage(row), entropy = log_of(exponentials.sum) - centre;
        T gain = log_probability(exponentials, chosen), slope = 1, ratio = 0;
        bool is_past = false;
        if (a.objective == ActionLoss::PPO) {
            ratio = exp_of(gain - get_or_zero(a.old_log_probabilities, a.shape, row));
            is_past = advantage < 0 ? ratio < lower : ratio > upper;
            gain = !is_past ? ratio : advantage < 0 ? lower : upper;
            slope = is_past ? T(0) : ratio == lower || ratio == upper ? ratio / 2 : ratio;
        }
        slope *= -advantage * share;
        if (a.gradient.address) {
            const T factor = -slope - bonus * share * centre;
            group.for_packs(a.shape, [&](u64 index, u32 count) {
                const Pack<T> x = logits.load(index, count), p = exponentials.probabilities(x);
                PACK_OF(slopes, p.at[i] * factor + bonus * share * weighed(p.at[i], x.at[i]) +
                                    (index + i == action ? slope : T(0)));
                a.gradient.strip(a.shape, row).store(index, count, slopes);
            });
        }
        if (!group.active || group.lane != 0) return;
        a.record(row, -f64(advantage) * gain - bonus * entropy);
        set_if_given(a.entropies, a.shape, row, entropy);
        set_if_given(a.ratios, a.shape, row, ratio);
        set_if_given(a.clipped, a.shape, row, is_past && advantage != 0);
    });
}

struct DqnTarget {
    Shape shape;
    Operand q_select, q_eval, rewards, done, out;
    f64 gamma;
    u64 width;
};

struct Candidate {
    T value;
    u64 index;
};

// The first NaN, or else the first of the largest.
DEVICE Candidate better(Candidate a, Candidate b) {
    const bool ties = a.value == b.value || (a.value != a.value && b.value != b.value);
    return (ties ? a.index < b.index : a.value > b.value || a.value != a.value) ? a : b;
}

KERNEL(dqn_target, DqnTarget) {
    for_groups(a.shape.strips, u32(a.width), [&](Group group) {
        const u64 row = group.task;
        const Strip scores = a.q_select.strip(a.shape, row);
        Candidate best{-infinity(), ~u64(0)};
        group.for_packs(a.shape, [&](u64 index, u32 count) {
            const Pack<T> x = scores.load(index, count);
            UNROLL for (u32 i = 0; i < PACK; i++) {
                if (i < count) best = better(best, {x.at[i], index + i});
            }
        });
        best = group.fold(best, [](Candidate a, Candidate b) { return better(a, b); });
        if (!group.active || group.lane != 0) return;
        const T future = T(a.gamma) * a.q_eval.strip(a.shape, row).get(best.index);
        const bool goes_on = get_or_zero(a.done, a.shape, row) == 0;
        const T reward = a.rewards.strip(a.shape, row).get();
        a.out.strip(a.shape, row).set(0, reward + (goes_on ? future : T(0)));
    });
}

// Strips run along time. A block takes `lines` neighbouring ones, and its threads a stretch each.
struct Gae {
    Shape shape;
    Operand rewards, values, next_values, terminated, truncated, advantages, returns;
    f64 gamma, decay;
    u64 lines;
};

// What a stretch of steps makes of the advantage after it.
struct Affine {
    T decay, offset;

    // A selection, not a product: what lies past the end of an episode may be anything.
    DEVICE T of(T later) const { return offset + (decay == 0 ? T(0) : decay * later); }
};

KERNEL(gae, Gae) {
    __shared__ Affine stretches[BLOCK];
    const u32 lines = u32(a.lines);
    const u64 steps = a.shape.length(), length = divide_up(steps, BLOCK / lines);
    const u64 start = lesser(threadIdx.x / lines * length, steps);
    for (u64 first = u64(blockIdx.x) * lines; first < a.shape.strips;
         first += u64(gridDim.x) * lines) {
        const u64 line = lesser(first + threadIdx.x % lines, a.shape.strips - 1);
        const u64 end = line == first + threadIdx.x % lines ? lesser(start + length, steps) : start;
        const auto strip = [&](const Operand &operand) {
            return operand.address ? operand.strip(a.shape, line) : Strip{};
        };
        const Strip rewards = strip(a.rewards), values = strip(a.values),
                    next_values = strip(a.next_values), terminated = strip(a.terminated),
                    truncated = strip(a.truncated), advantages = strip(a.advantages),
                    returns = strip(a.returns);
        const auto step_at = [&](u64 step) {
            const bool goes_on = read(terminated, step) == 0;
            const T future = goes_on ? T(a.gamma) * read(next_values, step) : T(0);
            return Affine{goes_on && read(truncated, step) == 0 ? T(a.decay) : T(0),
                          rewards.get(step) + future - read(values, step)};
        };

        Affine own{1, 0};
        for (u64 step = end; start > 0 && step-- > start;) {
            const Affine earlier = step_at(step);
            own = {earlier.decay * own.decay, earlier.of(own.offset)};
        }
        __syncthreads();
        stretches[threadIdx.x] = own;
        __syncthreads();
        T later = 0;
        for (u32 other = BLOCK - lines + threadIdx.x % lines; other > threadIdx.x; other -= lines)
            later = stretches[other].of(later);
        for (u64 step = end; step-- > start;) {
            later = step_at(step).of(later);
            write(advantages, step, later);
            write(returns, step, later + read(values, step));
        }
    }
}

struct Sample {
    Shape shape;
    Operand logits, actions, log_probabilities;
    Stream stream;
    u64 first;
    u64 width;
    Fault *fault;
};

// Each thread sums a stretch of the row, and the one in whose stretch the draw falls searches it.
KERNEL(sample_categorical, Sample) {
    __shared__ T stretches[BLOCK];
    for_groups(a.shape.strips, u32(a.width), [&](Group group) {
        const u64 row = group.task, length = divide_up(a.shape.length(), group.width);
        const u64 start = group.lane * length, end = lesser(start + length, a.shape.length());
        const Strip logits = a.logits.strip(a.shape, row);
        const Exponentials exponentials(group, a.shape, logits);
        const auto term = [&](u64 index) {
            return exp_of(logits.get(index) - exponentials.largest);
        };
        T own = 0;
        for (u64 index = start; index < end; index++) own += term(index);
        __syncthreads();
        stretches[threadIdx.x] = own;
        __syncthreads();
        f64 before = 0, total = 0;
        for (u32 lane = 0; lane < group.width; lane++) {
            if (lane == group.lane) before = total;
            total += stretches[threadIdx.x - group.lane + lane];
        }
        if (!group.active) return;
        const f64 threshold = f64(a.stream.draw(a.first + row) >> 40) * 0x1p-24 * total;
        u64 action = 0;
        if (!(total > 0)) {
            if (group.lane != 0) return;
            a.fault->raise(Fault::NO_DISTRIBUTION, row);
        } else if (threshold < before || threshold >= before + own) {
            return;
        }
        for (u64 index = start; index < end && before <= threshold; index++) {
            const T weight = term(index);
            if (weight > 0) action = index;
            before += weight;
        }
        a.actions.strip(a.shape, row).set(0, action);
        set_if_given(a.log_probabilities, a.shape, row,
                     log_probability(exponentials, logits.get(action)));
    });
}

// The backward pass reads `actions` and `log_probabilities` as their gradients. The slope of tanh u
// is 4 e / (1 + e)^2 for e = exp(-2 |u|), which stays accurate where 1 - tanh(u)^2 has become 0.
struct TanhGaussian {
    Shape shape;
    Operand mean, log_std, noise, actions, log_probabilities, dmean, dlog_std;
    u64 accumulates;
    u64 width;

    DEVICE Pack<T> load(const Operand &operand, u64 row, u64 index, u32 count) const {
        return load_or_zeros(operand, shape, row, index, count);
    }

    DEVICE T offset(T scale, T draw) const { return noise.address ? exp_of(scale) * draw : 0; }
};

KERNEL(tanh_gaussian, TanhGaussian) {
    // ln(2 pi) / 2 + ln 4.
    const T constant = T(2.3052328943245634);
    for_groups(a.shape.strips, u32(a.width), [&](Group group) {
        const u64 row = group.task;
        const T total = group.sum_packs(a.shape, [&](u64 index, u32 count) {
            const Pack<T> mean = a.load(a.mean, row, index, count),
                          log_std = a.load(a.log_std, row, index, count),
                          noise = a.load(a.noise, row, index, count);
            PACK_OF(u, mean.at[i] + a.offset(log_std.at[i], noise.at[i]));
            PACK_OF(actions, tanh_of(u.at[i]));
            if (a.actions.address) a.actions.strip(a.shape, row).store(index, count, actions);
            PACK_OF(terms, 2 * (fabs_of(u.at[i]) + log1p_of(decay(2 * u.at[i]))) -
                               noise.at[i] * (noise.at[i] / 2) - log_std.at[i] - constant);
            return terms;
        });
        if (group.active && group.lane == 0) set_if_given(a.log_probabilities, a.shape, row, total);
    });
}

KERNEL(tanh_gaussian_backward, TanhGaussian) {
    for_packs(a.shape, [&](Place at) {
        const auto load = [&](const Operand &operand) {
            return a.load(operand, at.strip, at.index, at.count);
        };
        const Pack<T> mean = load(a.mean), log_std = load(a.log_std), noise = load(a.noise),
                      dactions = load(a.actions);
        const T weight = get_or_zero(a.log_probabilities, a.shape, at.strip);
        PACK_OF(offsets, a.offset(log_std.at[i], noise.at[i]));
        PACK_OF(u, mean.at[i] + offsets.at[i]);
        PACK_OF(du, dactions.at[i] * (4 * sigmoid_slope(decay(2 * u.at[i]))) +
                        weight * (2 * tanh_of(u.at[i])));
        PACK_OF(dlog_std, du.at[i] * offsets.at[i] - weight);
        if (a.dmean.address)
            a.dmean.strip(a.shape, at.strip).write(a.accumulates, at.index, at.count, du);
        if (a.dlog_std.address)
            a.dlog_std.strip(a.shape, at.strip).write(a.accumulates, at.index, at.count, dlog_std);
    });
}
