// One unit of each cell at one step, as in src/cpu/recurrent/formulas.rs.

enum { RNN_TANH, RNN_RELU, LSTM, GRU, MAX_SUMS = 4 };

#define EACH_BELOW(index, count)                                                                   \
    UNROLL for (u32 index = 0; index < MAX_SUMS; index++) if (index < (count))

struct Sums {
    T at[MAX_SUMS];
};

// What reaches the sums, and the state past them.
struct Reached {
    Sums sums;
    T state;
};

struct Cell {
    u32 kind;
    u32 is_relevance;
    f64 eps;

    DEVICE u32 gates() const { return kind == LSTM ? 4 : kind == GRU ? 3 : 1; }
    DEVICE u32 sums() const { return kind >= LSTM ? 4 : 1; }

    // Relevance passes the candidate alone, which the sums that `retreat` gives then start with.
    DEVICE u32 passed_gates() const { return is_relevance ? 1 : gates(); }

    DEVICE Sums add(const Sums &input, const Sums &hidden) const {
        Sums all;
        UNROLL for (u32 gate = 0; gate < MAX_SUMS; gate++) all.at[gate] =
            input.at[gate] + hidden.at[gate];
        if (kind == GRU) all.at[2] = input.at[2], all.at[3] = hidden.at[2];
        return all;
    }

    // Of what `retreat` gives, the part for a passed gate's hidden term.
    DEVICE T of_hidden(const Sums &reached, u32 gate) const {
        return kind == GRU && (is_relevance || gate == 2) ? reached.at[3] : reached.at[gate];
    }

    DEVICE T activated(T sum) const { return kind == RNN_RELU ? greater(sum, T(0)) : tanh_of(sum); }

    DEVICE void advance(const Sums &s, T &h, T &c) const {
        if (kind == LSTM) {
            c = sigmoid(s.at[1]) * c + sigmoid(s.at[0]) * tanh_of(s.at[2]);
            h = sigmoid(s.at[3]) * tanh_of(c);
        } else if (kind == GRU) {
            const T n = tanh_of(s.at[2] + sigmoid(s.at[0]) * s.at[3]);
            h = n + sigmoid(s.at[1]) * (h - n);
        } else {
            h = activated(s.at[0]);
        }
    }

    DEVICE T over(T relevance, T sum) const {
        const T divisor = sum + T(sum >= 0 ? eps : -eps);
        return divisor == 0 ? T(0) : relevance / divisor;
    }

    // `state` is an LSTM's c, or else h.
    DEVICE Reached retreat(const Sums &s, T state, T dh, T dc) const {
        const auto tanh_slope = [](T y) { return (1 - y) * (1 + y); };
        if (kind == LSTM) {
            const T i = sigmoid(s.at[0]), f = sigmoid(s.at[1]), g = tanh_of(s.at[2]);
            const T c = f * state + i * g;
            if (is_relevance) {
                const T share = over(dh + dc, c);
                return {{{over(i * g * share, s.at[2])}}, f * state * share};
            }
            const T o = sigmoid(s.at[3]), squashed = tanh_of(c);
            dc += dh * o * tanh_slope(squashed);
            return {{{dc * g * (i * (1 - i)), dc * state * (f * (1 - f)), dc * i * tanh_slope(g),
                      dh * squashed * (o * (1 - o))}},
                    dc * f};
        }
        if (kind == GRU) {
            const T r = sigmoid(s.at[0]), z = sigmoid(s.at[1]);
            const T sum = s.at[2] + r * s.at[3], n = tanh_of(sum);
            if (is_relevance) {
                const T added = n - z * n, share = over(dh, z * state + added);
                const T of_input = over(added * share, sum);
                return {{{of_input, 0, 0, of_input * r}}, z * state * share};
            }
            const T dsum = (dh - dh * z) * tanh_slope(n);
            return {{{dsum * s.at[3] * (r * (1 - r)), dh * (state - n) * (z * (1 - z)), dsum,
                      dsum * r}},
                    dh * z};
        }
        if (is_relevance) return {{{over(dh, s.at[0])}}, 0};
        const T h = activated(s.at[0]);
        return {{{kind == RNN_TANH ? dh * tanh_slope(h) : h <= 0 ? T(0) : dh}}, 0};
    }
};
