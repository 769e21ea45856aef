enum Way { FORWARD, GRADIENT, RELEVANCE };

// One value for each operand.
struct Both {
    T a, b;
};

struct Logic {
    enum Connective { AND, OR, NOT };
    enum Norm { PRODUCT, LUKASIEWICZ, GODEL };
    Shape shape;
    Operand a, b, flow, first, second;
    u64 connective, norm, way, accumulates;
    f64 eps;

    DEVICE Pack<T> load(const Operand &operand, Place at) const {
        return operand.address ? operand.strip(shape, at.strip).load(at.index, at.count)
                               : Pack<T>{};
    }

    DEVICE T truth(T a, T b) const {
        const bool is_and = connective == AND;
        if (connective == NOT) return 1 - a;
        if (norm == PRODUCT) return is_and ? a * b : a + b - a * b;
        if (norm == GODEL) return is_and ? lesser(a, b) : greater(a, b);
        return is_and ? greater(a + b - 1, T(0)) : lesser(a + b, T(1));
    }

    // Unless `b` alone decides, it is `a`.
    DEVICE Both winner(T a, T b) const {
        return (connective == AND ? b < a : a < b) ? Both{0, 1} : Both{1, 0};
    }

    DEVICE Both slopes(T a, T b) const {
        if (connective == NOT) return {-1, 0};
        if (norm == PRODUCT) return connective == AND ? Both{b, a} : Both{1 - b, 1 - a};
        if (norm == GODEL) return a == b ? Both{0.5, 0.5} : winner(a, b);
        const T passes = connective == AND ? a + b > 1 : a + b < 1;
        return {passes, passes};
    }

    // Of the result's relevance.
    DEVICE Both fractions(T a, T b) const {
        if (connective == NOT) return {1, 0};
        if (norm == GODEL) return winner(a, b);
        T whole = a + b;
        if (norm == PRODUCT) {
            const T product = a * b;
            whole = connective == AND ? 2 * product : whole - product;
            a = connective == AND ? product : a - product / 2;
            b = connective == AND ? product : b - product / 2;
        } else if (connective == AND && whole <= 1) {
            return {0, 0};
        }
        const T divisor = whole + T(whole < 0 ? -eps : eps);
        return divisor == 0 ? Both{0, 0} : Both{a / divisor, b / divisor};
    }
};

KERNEL(logic, Logic) {
    for_packs(a.shape, [&](Place at) {
        const Pack<T> x = a.load(a.a, at), y = a.load(a.b, at);
        PACK_OF(truths, a.truth(x.at[i], y.at[i]));
        a.first.strip(a.shape, at.strip).store(at.index, at.count, truths);
    });
}

KERNEL(logic_backward, Logic) {
    for_packs(a.shape, [&](Place at) {
        const Pack<T> flow = a.load(a.flow, at);
        Pack<T> x = a.load(a.a, at), y = a.load(a.b, at);
        UNROLL for (u32 i = 0; i < PACK; i++) {
            const Both factors =
                a.way == RELEVANCE ? a.fractions(x.at[i], y.at[i]) : a.slopes(x.at[i], y.at[i]);
            x.at[i] = factors.a == 0 ? T(0) : flow.at[i] * factors.a;
            y.at[i] = factors.b == 0 ? T(0) : flow.at[i] * factors.b;
        }
        if (a.first.address)
            a.first.strip(a.shape, at.strip).write(a.accumulates, at.index, at.count, x);
        if (a.second.address)
            a.second.strip(a.shape, at.strip).write(a.accumulates, at.index, at.count, y);
    });
}

struct PowerMean {
    Shape shape;
    Operand x, flow, out;
    f64 p;
    u64 way, accumulates, width;
};

// Even 0 to the power of 0 is 1.
DEVICE T raised(T base, f64 exponent) {
    return T(exponent) == 0 ? T(1) : exp_of(log_of(base) * T(exponent));
}

KERNEL(power_mean, PowerMean) {
    const T sign = a.p < 0 ? -1 : 1, count = T(a.shape.length());
    for_groups(a.shape.strips, u32(a.width), [&](Group group) {
        const Strip x = a.x.strip(a.shape, group.task), out = a.out.strip(a.shape, group.task);
        T top = -infinity();
        group.for_packs(a.shape, [&](u64 index, u32 count) {
            const Pack<T> pack = x.load(index, count);
            UNROLL for (u32 i = 0; i < PACK; i++) {
                if (i < count) top = fmax_of(top, sign * pack.at[i]);
            }
        });
        top = group.fold(top, [](T a, T b) { return fmax_of(a, b); });
        // A negative element then has a negative ratio, and no logarithm.
        const T extreme = fabs_of(fmax_of(sign * top, T(0)));
        // The ratio of equal values is 1, be they 0 or infinite.
        const auto powers = [&](u64 index, u32 count, f64 exponent) {
            const Pack<T> pack = x.load(index, count);
            PACK_OF(terms, pack.at[i] == extreme ? T(1) : raised(pack.at[i] / extreme, exponent));
            return terms;
        };
        const T sum = group.sum_packs(
            a.shape, [&](u64 index, u32 count) { return powers(index, count, a.p); });
        if (a.way == FORWARD) {
            if (group.active && group.lane == 0) out.set(0, raised(sum / count, 1 / a.p) * extreme);
            return;
        }
        const T flow = a.flow.strip(a.shape, group.task).get();
        const T factor =
            a.way == RELEVANCE ? flow / sum : raised(sum / count, (1 - a.p) / a.p) / count * flow;
        group.for_packs(a.shape, [&](u64 index, u32 count) {
            const Pack<T> terms = powers(index, count, a.way == RELEVANCE ? a.p : a.p - 1);
            PACK_OF(shares, terms.at[i] * factor);
            out.write(a.accumulates, index, count, shares);
        });
    });
}
