struct Update {
    Shape shape;
    Operand weights, gradient, master, first, second;
    const f64 *gate;
    const Coefficients *coefficients;
    const f64 *gradient_norm, *gradient_scale;
    const Fault *fault;
};

KERNEL(update, Update) {
    if (a.fault->kind != Fault::NONE || *a.gate == 0) return;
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
        const Pack<T> none = {},
                      weights = c.weight_keep == 0 ? none : load_weights(stored, master, at),
                      gradient = load(a.gradient);
        const Pack<T> first = a.first ? load(a.first) : none,
                      second = a.second ? load(a.second) : none;

        PACK_OF(slope, mul_add(weights.at[i], T(c.coupled_decay), gradient.at[i] * factor));
        PACK_OF(direction, mul_add(first.at[i], T(c.first_decay), slope.at[i] * T(c.first_gain)));
        if (a.first) {
            const T least = sizeof(T) == 4 ? T(0x1p-126) : T(0x1p-1022);
            UNROLL for (int i = 0; i < PACK; i++) {
                if (-least < direction.at[i] && direction.at[i] < least) direction.at[i] = 0;
            }
            store(a.first, direction);
        }
        if (a.second) {
            PACK_OF(square, mul_add(second.at[i], T(c.second_decay),
                                    slope.at[i] * T(c.second_gain) * slope.at[i]));
            store(a.second, square);
            UNROLL for (int i = 0; i < PACK; i++) direction.at[i] /=
                mul_add(sqrt_of(square.at[i]), T(c.second_scale), T(c.epsilon));
        }
        PACK_OF(updated, mul_add(direction.at[i], T(c.step), weights.at[i] * T(c.weight_keep)));
        store_weights(stored, master, at, updated);
    });
}
