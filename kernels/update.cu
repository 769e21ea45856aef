struct RequireFinite {
    const f64 *loss;
    const f64 *gradient_norm;
    u64 *passes;
    Fault *fault;
};

KERNEL(require_finite, RequireFinite) {
    if (threadIdx.x != 0) return;
    if (a.loss && *a.loss - *a.loss != 0) a.fault->raise(Fault::LOSS, bit_cast<u64>(*a.loss));
    if (*a.gradient_norm - *a.gradient_norm != 0)
        a.fault->raise(Fault::GRADIENT, bit_cast<u64>(*a.gradient_norm));
    if (a.passes && *(volatile u32 *)&a.fault->kind == Fault::NONE) ++*a.passes;
}

// The host's `Weighing`.
struct Weighing {
    f64 unit, total, latest, to_mean;
};

struct WeighGradient {
    const f64 *terms;
    Weighing *weighing;
    u64 is_first;
    const Fault *fault;
};

KERNEL(weigh_gradient, WeighGradient) {
    if (threadIdx.x != 0 || a.fault->kind != Fault::NONE) return;
    Weighing w = a.is_first ? Weighing{} : *a.weighing;
    if (a.terms && w.unit == 0) w.unit = *a.terms;
    w.latest = !a.terms ? 1.0 : *a.terms > 0 ? *a.terms / w.unit : 0.0;
    w.total += w.latest;
    w.to_mean = w.total > 0 ? 1 / w.total : 0.0;
    *a.weighing = w;
}

// The host's `Coefficients`, where the formula stands.
struct Coefficients {
    f64 max_norm, coupled_decay, weight_keep;
    f64 first_decay, first_gain, second_decay, second_gain, second_scale, epsilon, step;
};

struct Update {
    Shape shape;
    Operand weights, gradient, master, first, second;
    const Coefficients *coefficients;
    const f64 *gradient_norm, *gradient_scale;
    const Fault *fault;
};

KERNEL(update, Update) {
    if (a.fault->kind != Fault::NONE) return;
    const Coefficients c = *a.coefficients;
    const f64 scale = a.gradient_scale ? *a.gradient_scale : 1.0;
    const f64 clipping =
        c.max_norm > 0 ? lesser(c.max_norm / (*a.gradient_norm * scale + 1e-6), 1.0) : 1.0;
    const T factor = T(scale * clipping);
    for_packs(a.shape, [&](Place at) {
        const auto load = [&](const Operand &operand) {
            return operand.strip(a.shape, at.strip).load(at.index, at.count);
        };
        const auto store = [&](const Operand &operand, Pack<T> pack) {
            operand.strip(a.shape, at.strip).store(at.index, at.count, pack);
        };
        const Strip stored = a.weights.strip(a.shape, at.strip),
                    master = a.master.strip(a.shape, at.strip);
        // All loads come first, so that they are in flight together.
        const Pack<T> none = {}, weights = c.weight_keep == 0 ? none : load_weights(stored, master, at),
                      gradient = load(a.gradient);
        const Pack<T> first = a.first.address ? load(a.first) : none,
                      second = a.second.address ? load(a.second) : none;

        PACK_OF(slope, gradient.at[i] * factor + weights.at[i] * T(c.coupled_decay));
        PACK_OF(direction, first.at[i] * T(c.first_decay) + slope.at[i] * T(c.first_gain));
        if (a.first.address) {
            const T least = sizeof(T) == 4 ? T(0x1p-126) : T(0x1p-1022);
            UNROLL for (int i = 0; i < PACK; i++) {
                if (-least < direction.at[i] && direction.at[i] < least) direction.at[i] = 0;
            }
            store(a.first, direction);
        }
        if (a.second.address) {
            PACK_OF(square, second.at[i] * T(c.second_decay) +
                                slope.at[i] * T(c.second_gain) * slope.at[i]);
            store(a.second, square);
            UNROLL for (int i = 0; i < PACK; i++) direction.at[i] /=
                sqrt_of(square.at[i]) * T(c.second_scale) + T(c.epsilon);
        }
        PACK_OF(updated, weights.at[i] * T(c.weight_keep) + direction.at[i] * T(c.step));
        store_weights(stored, master, at, updated);
    });
}
