// Half-precision weights with a master copy in f32. The host's `expect_master` states the rule.

DEVICE Pack<T> load_weights(Strip weights, Strip master, Place at) {
    Pack<T> values = weights.load(at.index, at.count);
    if (!master) return values;
    const Pack<T> exact = master.load(at.index, at.count);
    const Pack<T> rounded = rounded_to(weights.dtype, exact);
    UNROLL for (int i = 0; i < PACK; i++) {
        if (rounded.at[i] == values.at[i]) values.at[i] = exact.at[i];
    }
    return values;
}

DEVICE void store_weights(Strip weights, Strip master, Place at, Pack<T> values) {
    weights.store(at.index, at.count, values);
    if (master) master.store(at.index, at.count, values);
}
