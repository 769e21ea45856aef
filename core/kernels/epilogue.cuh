// What becomes of a product's sums, with one rounding to the result's dtype.
struct Epilogue {
    enum Kind { NONE, ACTIVATE, DERIVE_FROM_INPUT, DERIVE_FROM_OUTPUT };
    u64 alpha, beta; // The bits of an f64 for floats, or else of an integer.
    const f32 *left_scale, *right_scale;
    u16 kind, op;
    // Whether beta is not 0, and whether alpha is not 1 or there is a scale.
    u16 accumulates, is_scaled;

    static DEVICE T number(u64 bits) { return PX_FLOAT ? T(bit_cast<f64>(bits)) : T(bits); }

    DEVICE T factor() const {
        if (!PX_FLOAT || (!left_scale && !right_scale)) return number(alpha);
        return T(bit_cast<f64>(alpha) * (left_scale ? *left_scale : 1) *
                 (right_scale ? *right_scale : 1));
    }

    DEVICE void finish(Strip out, Strip companion, Strip bias, u64 index, u32 count,
                       Pack<T> sums) const {
        const T scale = is_scaled ? factor() : T(1);
        PACK_OF(values, times(scale, sums.at[i]));
        if (accumulates) {
            const Pack<T> old = out.load(index, count);
            UNROLL for (int i = 0; i < PACK; i++) values.at[i] =
                plus(values.at[i], times(number(beta), old.at[i]));
        }
#if PX_FLOAT
        if (bias) {
            const Pack<T> biases = bias.load(index, count);
            UNROLL for (int i = 0; i < PACK; i++) values.at[i] += biases.at[i];
        }
        if (kind == ACTIVATE) {
            if (companion) companion.store(index, count, values);
            values = activate(op, values);
        } else if (kind != NONE) {
            values = derive(op, kind == DERIVE_FROM_OUTPUT, companion.load(index, count), values);
        }
#endif
        out.store(index, count, values);
    }
};
