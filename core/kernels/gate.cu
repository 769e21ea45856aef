// In the backward pass `out` is the gate's gradient.
struct Swiglu {
    Shape shape;
    Operand gate, up, dy, out, dup;
    u64 accumulates;

    DEVICE Pack<T> load(const Operand &operand, Place at) const {
        return operand.strip(shape, at.strip).load(at.index, at.count);
    }
};

KERNEL(swiglu, Swiglu) {
    for_packs(a.shape, [&](Place at) {
        const Pack<T> gate = a.load(a.gate, at), up = a.load(a.up, at), silu = activate(SILU, gate);
        PACK_OF(products, silu.at[i] * up.at[i]);
        a.out.strip(a.shape, at.strip).store(at.index, at.count, products);
    });
}

KERNEL(swiglu_backward, Swiglu) {
    for_packs(a.shape, [&](Place at) {
        const Pack<T> gate = a.load(a.gate, at), up = a.load(a.up, at), dy = a.load(a.dy, at);
        const Pack<T> silu = activate(SILU, gate), slopes = derive(SILU, false, gate, dy);
        PACK_OF(dgate, slopes.at[i] * up.at[i]);
        PACK_OF(dup, silu.at[i] * dy.at[i]);
        if (a.out) a.out.strip(a.shape, at.strip).write(a.accumulates, at.index, at.count, dgate);
        if (a.dup) a.dup.strip(a.shape, at.strip).write(a.accumulates, at.index, at.count, dup);
    });
}
