// An optimizer's bookkeeping, on one thread. src/ops/step.rs explains these structs and ops.

struct GroupSchedule {
    f64 missed, rate_factor, weight_decay;
};

struct Schedule {
    enum Rule { GD, SGD, ADAM, ADAMW };
    f64 rule, learning_rate, min_learning_rate, warmup_steps, cosine_steps, decay;
    f64 accumulation_steps, momentum, beta1, beta2, eps, max_norm;

    DEVICE f64 rate(f64 steps) const {
        if (steps < warmup_steps) return learning_rate * (steps + 1) / warmup_steps * decay;
        if (cosine_steps == 0) return learning_rate * decay;
        const f64 wave = cospi(lesser(steps - warmup_steps, cosine_steps) / cosine_steps);
        return (min_learning_rate + (learning_rate - min_learning_rate) * 0.5 * (1 + wave)) * decay;
    }

    DEVICE Coefficients coefficients(f64 rate, f64 steps, const GroupSchedule &group) const {
        rate *= group.rate_factor;
        steps -= group.missed;
        Coefficients c = {max_norm, group.weight_decay, 1, momentum, 1, 0, 0, 0, 0, -rate};
        if (i32(rule) == GD) {
            c.first_gain = -rate;
            c.step = 1;
        } else if (i32(rule) != SGD) {
            c.first_decay = beta1;
            c.first_gain = 1 - beta1;
            c.second_decay = beta2;
            c.second_gain = 1 - beta2;
            c.second_scale = 1 / sqrt(1 - pow(beta2, steps + 1));
            c.epsilon = eps;
            c.step = -rate / (1 - pow(beta1, steps + 1));
        }
        if (i32(rule) == ADAMW) {
            c.coupled_decay = 0;
            c.weight_keep = 1 - rate * group.weight_decay;
        }
        return c;
    }
};

struct Position {
    f64 steps, accumulated, gradients, rate, is_taken, is_due;
};

struct Weighing {
    f64 unit, total, latest, to_mean;

    DEVICE void add(const f64 *terms) {
        if (terms && unit == 0) unit = *terms;
        latest = !terms ? 1.0 : *terms > 0 ? *terms / unit : 0.0;
        total += latest;
        to_mean = total > 0 ? 1 / total : 0.0;
    }
};

struct Scaling {
    f64 exponent, good_steps, skipped_steps;
};

struct Advance {
    const f64 *loss, *terms, *gradient_norm;
    Scaling *scaling;
    f32 *factors;
    u64 has_overflowed;
    f64 least_exponent, most_exponent, steps_before_growth;
    const Schedule *schedule;
    u64 groups;
    Position *position;
    Weighing *weighing;
    Coefficients *coefficients;
    Fault *fault;

    DEVICE void rescale(bool overflowed) const {
        Scaling &own = *scaling;
        own.good_steps = overflowed ? 0 : own.good_steps + 1;
        if (overflowed) {
            own.exponent--;
            own.skipped_steps++;
        } else if (own.good_steps >= steps_before_growth) {
            own.exponent = lesser(own.exponent + 1, most_exponent);
            own.good_steps = 0;
        }
        factors[0] = bit_cast<f32>(u32(127 + i32(own.exponent)) << 23);
        factors[1] = bit_cast<f32>(u32(127 - i32(own.exponent)) << 23);
    }
};

DEVICE bool is_finite(f64 number) { return number - number == 0; }

KERNEL(advance, Advance) {
    if (threadIdx.x != 0 || a.fault->kind != Fault::NONE) return;
    if (a.loss && !is_finite(*a.loss)) return a.fault->raise(Fault::LOSS, bit_cast<u64>(*a.loss));
    const f64 norm = *a.gradient_norm;
    const bool overflowed = !is_finite(norm) || a.has_overflowed;
    const bool skips = overflowed && a.scaling && a.scaling->exponent > a.least_exponent;
    if (!skips && !is_finite(norm)) return a.fault->raise(Fault::GRADIENT, bit_cast<u64>(norm));
    if (skips || (a.scaling && !overflowed)) a.rescale(overflowed);

    const Schedule &schedule = *a.schedule;
    Position &position = *a.position;
    position.gradients++;
    position.rate = schedule.rate(position.steps);
    position.is_taken = !skips;
    position.is_due = !skips && position.accumulated + 1 >= schedule.accumulation_steps;
    if (skips) return;
    if (a.weighing) {
        if (position.accumulated == 0) *a.weighing = {};
        a.weighing->add(a.terms);
        a.coefficients[0] = {0, 0, lesser(position.accumulated, 1.0), 0, 1, 0, 0, 0, 0, 1};
    }
    const GroupSchedule *groups = (const GroupSchedule *)(a.schedule + 1);
    ROLLED for (u64 group = 0; group < a.groups; group++) a.coefficients[1 + group] =
        schedule.coefficients(position.rate, position.steps, groups[group]);
    position.steps += position.is_due;
    position.accumulated = position.is_due != 0 ? 0 : position.accumulated + 1;
}

struct RequireFiniteSum {
    const f64 *gradient_norm;
    Position *position;
    Fault *fault;
};

KERNEL(require_finite_sum, RequireFiniteSum) {
    if (threadIdx.x != 0 || a.fault->kind != Fault::NONE) return;
    if (a.position->is_due == 0 || is_finite(*a.gradient_norm)) return;
    a.position->steps--;
    a.fault->raise(Fault::GRADIENT, bit_cast<u64>(*a.gradient_norm));
}
