struct Random {
    Shape shape;
    Operand x, out;
    Stream stream;
    u64 first;
    // The bits of a uniform's significand, or the threshold of dropout.
    u64 parameter;
    f64 mean;
    f64 scale;

    // For element `i` of a pack.
    DEVICE u64 draw(Place at, u32 i) const {
        return stream.draw(first + at.strip * shape.length() + at.index + i);
    }

    // Stores what `convert` makes of each element's draw.
    template <class Convert> DEVICE void fill(Convert convert) const {
        for_packs(shape, [&](Place at) {
            Pack<decltype(convert(u64(0)))> pack;
            UNROLL for (u32 i = 0; i < PACK; i++) pack.at[i] = convert(draw(at, i));
            out.strip(shape, at.strip).store(at.index, at.count, pack);
        });
    }
};

KERNEL(random_bits, Random) {
    a.fill([](u64 draw) { return draw; });
}

KERNEL(random_uniform, Random) {
    a.fill([&](u64 draw) { return T(draw >> (64 - a.parameter)) * T(a.scale); });
}

// Box-Muller in f64, as on the CPU, so that both round to the same weights.
KERNEL(random_normal, Random) {
    a.fill([&](u64 draw) {
        const f64 radius = (f64(u32(draw >> 32)) + 0.5) * 0x1p-32,
                  turn = (f64(u32(draw)) + 0.5) * 0x1p-32;
        return a.mean + a.scale * (sqrt(-2 * log(radius)) * cospi(2 * turn));
    });
}

KERNEL(dropout, Random) {
    for_packs(a.shape, [&](Place at) {
        const Pack<T> x = a.x.strip(a.shape, at.strip).load(at.index, at.count);
        PACK_OF(kept, x.at[i] * (a.draw(at, i) >> 32 >= a.parameter ? T(a.scale) : T(0)));
        a.out.strip(a.shape, at.strip).store(at.index, at.count, kept);
    });
}
