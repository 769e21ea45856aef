// Weighted sums along one axis. Neighbours along any other axis share their taps, so a thread then
// reads each tap as a whole pack.

struct Resample {
    Shape shape;
    // The inputs are at their first position or tap, and have the output's shape.
    Operand out, x, indices, weights;
    u64 extent, taps;
    u64 x_step, index_step, weight_step; // In bytes.

    // The sums of `count` elements from `index` on, with the taps of the first.
    DEVICE Pack<T> sums(u64 strip, u64 index, u32 count) const {
        PACK_OF(total, T(0));
        const Strip first = x.strip(shape, strip);
        Strip index_at = indices.strip(shape, strip), weight_at = weights.strip(shape, strip);
        ROLLED for (u64 tap = 0; tap < taps; tap++) {
            const u64 position = u64(index_at.get<i64>(index));
            if (position >= extent) break;
            Strip source = first;
            source.address += position * x_step;
            const Pack<T> values = source.load(index, count);
            const T weight = weight_at.get(index);
            UNROLL for (u32 i = 0; i < PACK; i++) total.at[i] =
                mul_add(weight, values.at[i], total.at[i]);
            index_at.address += index_step;
            weight_at.address += weight_step;
        }
        return total;
    }
};

KERNEL(resample, Resample) {
    const bool shares_taps = a.indices.access == REPEATED && a.weights.access == REPEATED;
    for_packs(a.shape, [&](Place at) {
        const Strip out = a.out.strip(a.shape, at.strip);
        if (shares_taps) return out.store(at.index, at.count, a.sums(at.strip, at.index, at.count));
        ROLLED for (u64 index = at.index; index < at.index + at.count; index++) {
            out.set(index, a.sums(at.strip, index, 1).at[0]);
        }
    });
}
