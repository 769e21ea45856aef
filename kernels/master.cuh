// Half-precision weights with a master copy in f32. The host's `expect_master` states the rule.

DEVICE Pack<T> load_weights(Strip weights, Strip master, Place at) {
    Pack<T> values = weights.load(at.index, at.count);
    if (!master) return values;
    const Pack<T> exact = master.load(at.index, at.count);
    UNROLL for (int i = 0; i < PACK; i++) {
        const f32 value = f32(exact.at[i]);
        const f32 rounded =
            weights.dtype == F16 ? from_f16(to_f16(value)) : from_bf16(to_bf16(value));
        if (T(rounded) == values.at[i]) values.at[i] = exact.at[i];
    }
    return values;
}

DEVICE void store_weights(Strip weights, Strip master, Place at, Pack<T> values) {
    weights.store(at.index, at.count, values);
    if (master) master.store(at.index, at.count, values);
}
