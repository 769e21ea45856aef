struct Random {
    Shape shape;
    Operand x, out;
    u32 key[2];
    u64 item;
    const u64 *item_offset;
    u64 first;
    // The bits of a uniform's significand, or the threshold of dropout.
    u64 parameter;
    f64 mean;
    f64 scale;

    // Philox4x32-10 (Salmon et al. 2011), for element `i` of a pack.
    DEVICE u64 draw(Place at, u32 i) const {
        const u64 index = first + at.strip * shape.length() + at.index + i;
        const u64 stream = item + (item_offset ? *item_offset : 0);
        u32 w0 = u32(index), w1 = u32(index >> 32), w2 = u32(stream), w3 = u32(stream >> 32);
        UNROLL for (u32 round = 0; round < 10; round++) {
            const u64 p0 = u64(w0) * 0xD2511F53u, p1 = u64(w2) * 0xCD9E8D57u;
            w0 = u32(p1 >> 32) ^ w1 ^ (key[0] + round * 0x9E3779B9u);
            w2 = u32(p0 >> 32) ^ w3 ^ (key[1] + round * 0xBB67AE85u);
            w1 = u32(p1);
            w3 = u32(p0);
        }
        return u64(w0) << 32 | w1;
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
