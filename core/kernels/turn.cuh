// The rotation of one pair of channels in a rotary embedding.

enum { MAX_PAIRS = 64 };

DEVICE void sincospi_of(f32 x, f32 *sine, f32 *cosine) { sincospif(x, sine, cosine); }
DEVICE void sincospi_of(f64 x, f64 *sine, f64 *cosine) { sincospi(x, sine, cosine); }

// Each multiply-add is spelled out, so that every kernel rounds alike.
struct Turn {
    T sine = 0, cosine = 1;

    Turn() = default;
    // `turns` is the number of whole turns from one position to the next.
    DEVICE Turn(f64 position, f64 turns) {
        sincospi_of(T(2 * mul_add(position, turns, -rint(position * turns))), &sine, &cosine);
    }

    DEVICE void apply(T &x, T &y) const {
        const T turned = mul_add(x, cosine, -(y * sine));
        y = mul_add(x, sine, y * cosine);
        x = turned;
    }
};
