// The statistics of one row of a layer norm or an RMS norm.
struct Normalizer {
    Strip x;
    T mean, rstd;

    DEVICE Pack<T> load(u64 index, u32 count) const {
        const Pack<T> values = x.load(index, count);
        PACK_OF(normalized, (values.at[i] - mean) * rstd);
        return normalized;
    }

    // `first_load` gives the row's packs for the first pass, and may write them to `x` as it does.
    template <class Load>
    static DEVICE Normalizer measure(Group group, const Shape &shape, Strip x, bool centred,
                                     f64 eps, Load first_load) {
        const auto squares_of = [](Pack<T> values) {
            PACK_OF(squares, values.at[i] * values.at[i]);
            return squares;
        };
        const T length = T(shape.length());
        T sum = group.sum_packs(shape, [&](u64 index, u32 count) {
            return centred ? first_load(index, count) : squares_of(first_load(index, count));
        });
        Normalizer row{x, 0, 1};
        if (centred) {
            row.mean = sum / length;
            sum = group.sum_packs(
                shape, [&](u64 index, u32 count) { return squares_of(row.load(index, count)); });
        }
        row.rstd = 1 / sqrt_of(sum / length + T(eps));
        return row;
    }

    // The weight and the bias may be absent.
    DEVICE Pack<T> result(Strip weight, Strip bias, u64 index, u32 count) const {
        const Pack<T> values = load(index, count), factors = weight.load_or(1, index, count),
                      offsets = bias.load_or(0, index, count);
        PACK_OF(y, mul_add(values.at[i], factors.at[i], offsets.at[i]));
        return y;
    }
};
