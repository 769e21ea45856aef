// out = times * slope(v) * v / stab(divisor) with v = x * factor - offset; 0 where the gate is
// shut.
struct Apportion {
    Shape shape;
    Operand out, x, factor, offset, divisor, times, gating;
    f64 above, below, eps, at_zero, gate_sign;
    u64 accumulates;

    DEVICE Pack<T> load(const Operand &operand, Place at) const {
        return operand.strip(shape, at.strip).load(at.index, at.count);
    }
};

KERNEL(apportion, Apportion) {
    for_packs(a.shape, [&](Place at) {
        Pack<T> values = a.load(a.x, at);
        const auto step = [&](const Operand &operand, auto formula) {
            if (!operand) return;
            const Pack<T> others = a.load(operand, at);
            UNROLL for (u32 i = 0; i < PACK; i++) values.at[i] =
                formula(values.at[i], others.at[i]);
        };
        step(a.factor, [](T value, T factor) { return value * factor; });
        step(a.offset, [](T value, T offset) { return value - offset; });
        UNROLL for (T &value : values.at) value *= T(value < 0 ? a.below : a.above);
        step(a.divisor, [&](T value, T z) {
            const T divisor = z + T(z < 0 ? -a.eps : a.eps);
            return divisor == 0 ? T(a.at_zero) : value / divisor;
        });
        step(a.times, [](T value, T times) { return value * times; });
        step(a.gating,
             [&](T value, T gating) { return gating * T(a.gate_sign) <= 0 ? T(0) : value; });
        a.out.strip(a.shape, at.strip).write(a.accumulates, at.index, at.count, values);
    });
}
