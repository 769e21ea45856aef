// Each output's terms are cut into parts by their number alone. One kernel folds the parts, and
// where there are several a second folds their totals, both in a fixed order.

struct Reduce {
    // Of the outputs, and of where their terms start. Along rows each is a strip of one.
    Shape kept;
    Operand starts, out;
    // Of one output's terms. With `y`, they are products.
    Shape terms;
    Operand x, y;
    u64 op;
    u64 accumulates;
    u64 has_parts;
    u64 parts;
    u64 part_len; // In packs along rows, and in terms down columns.
    u64 width;
    // The address of a reducer for each part of each output, and the reducers between the outputs
    // and between the parts. Those that neighbouring threads write lie together.
    u64 partials, output_step, part_step;

    DEVICE u64 length() const { return terms.strips * terms.length(); }

    DEVICE Strip terms_of(u64 output, u64 strip) const {
        Strip found = x.strip(terms, strip);
        found.address += starts.strip(kept, output).address - starts.address;
        return found;
    }

    template <class R> DEVICE R &partial(u64 output, u64 part) const {
        return global<R>(partials)[output * output_step + part * part_step];
    }

    DEVICE u64 outputs() const { return kept.strips * kept.length(); }

    DEVICE Strip place_of(u64 output) const {
        Strip place = out.strip(kept, output / kept.length());
        place.address = place.locate(output % kept.length());
        return place;
    }

    template <class R> DEVICE void deliver(R total, u64 output, u64 part) const {
        if (has_parts)
            partial<R>(output, part) = total;
        else
            total.write(*this, place_of(output));
    }
};

enum ReduceOp { SUM, PROD, MIN, MAX, MEAN, ARGMIN, ARGMAX, NORM };

// A reducer is its running total. `merge` commutes.

struct Sum {
    T value;

    static DEVICE Sum neutral() { return {0}; }
    static DEVICE Sum of(T term, u64) { return {term}; }
    static DEVICE Sum merge(Sum a, Sum b) { return {plus(a.value, b.value)}; }

    DEVICE void write(const Reduce &a, Strip out) const {
        if (a.op == MEAN)
            out.set(0, f64(value) / f64(a.length()));
        else
            out.set(0, a.accumulates ? plus(value, out.get()) : value);
    }
};

struct Product {
    T value;

    static DEVICE Product neutral() { return {1}; }
    static DEVICE Product of(T term, u64) { return {term}; }
    static DEVICE Product merge(Product a, Product b) { return {times(a.value, b.value)}; }
    DEVICE void write(const Reduce &, Strip out) const { out.set(0, value); }
};

template <bool largest> struct Extreme {
    T value;
    i64 index;

    static DEVICE Extreme neutral() { return {0, -1}; }
    static DEVICE Extreme of(T term, u64 index) { return {term, i64(index)}; }

    DEVICE bool beats(Extreme other) const {
        return (largest ? value > other.value : value < other.value) ||
               (value != value && other.value == other.value);
    }

    static DEVICE Extreme merge(Extreme a, Extreme b) {
        if (a.index < 0 || b.index < 0) return a.index < 0 ? b : a;
        return a.beats(b) || (!b.beats(a) && a.index < b.index) ? a : b;
    }

    DEVICE void write(const Reduce &a, Strip out) const {
        if (a.op == ARGMIN || a.op == ARGMAX)
            out.set(0, index);
        else
            out.set(0, value);
    }
};

#if PX_FLOAT

// Squares in three ranges, each scaled so that it neither overflows nor vanishes (Blue 1978).
struct Norm {
    T small, medium, large;

    static DEVICE T edge() { return sizeof(T) == 4 ? T(0x1p32) : T(0x1p400); }
    static DEVICE T scale() { return sizeof(T) == 4 ? T(0x1p88) : T(0x1p600); }
    static DEVICE Norm neutral() { return {0, 0, 0}; }
    static DEVICE Norm merge(Norm a, Norm b) {
        return {a.small + b.small, a.medium + b.medium, a.large + b.large};
    }

    static DEVICE Norm of(T term, u64) {
        const bool is_large = fabs_of(term) > edge(), is_small = fabs_of(term) < 1 / edge();
        const T scaled = term * (is_large ? 1 / scale() : is_small ? scale() : T(1));
        const T square = scaled * scaled;
        return {is_small ? square : T(0), is_small || is_large ? T(0) : square,
                is_large ? square : T(0)};
    }

    DEVICE void write(const Reduce &, Strip out) const {
        const f64 s = scale();
        if (large > 0)
            out.set(0, sqrt(large + medium / s / s) * s);
        else
            out.set(0, medium == 0 ? sqrt(f64(small)) / s : sqrt(medium + small / s / s));
    }
};

#else

// The mean of integers, from a sum of 128 bits.
struct ExactMean {
    u64 low, high;

    static DEVICE ExactMean neutral() { return {0, 0}; }
    static DEVICE ExactMean of(T term, u64) {
        return {u64(term), T(-1) < 0 && i64(term) < 0 ? ~u64(0) : 0};
    }
    static DEVICE ExactMean merge(ExactMean a, ExactMean b) {
        return {a.low + b.low, a.high + b.high + (a.low + b.low < a.low)};
    }

    DEVICE void write(const Reduce &a, Strip out) const {
        const bool negative = i64(high) < 0;
        const ExactMean magnitude = negative ? merge({~low, ~high}, {1, 0}) : *this;
        // Long division. The quotient fits 64 bits, so the high word is already a remainder.
        u64 remainder = magnitude.high, quotient = 0;
        for (int bit = 63; bit >= 0; bit--) {
            remainder = remainder << 1 | (magnitude.low >> bit & 1);
            quotient = quotient << 1 | u64(remainder >= a.length());
            if (remainder >= a.length()) remainder -= a.length();
        }
        out.set(0, negative ? 0 - quotient : quotient);
    }
};

#endif

template <class Visit> DEVICE void with_reducer(u64 op, Visit visit) {
#define IS(number) (OCCURS(PX_FIXED_OPS, number) && op == (number))
    if (IS(PROD))
        visit(Product::neutral());
    else if (IS(MIN) || IS(ARGMIN))
        visit(Extreme<false>::neutral());
    else if (IS(MAX) || IS(ARGMAX))
        visit(Extreme<true>::neutral());
#if PX_FLOAT
    else if (IS(NORM))
        visit(Norm::neutral());
#else
    else if (IS(MEAN))
        visit(ExactMean::neutral());
#endif
    else if (IS(SUM) || IS(MEAN))
        visit(Sum::neutral());
#undef IS
}

template <class R> DEVICE R fold_totals(Group group, R total) {
    return group.fold(total, [](R a, R b) { return R::merge(a, b); });
}

// For terms that lie next to each other: a group of threads runs along one part.
KERNEL(reduce_rows, Reduce) {
    with_reducer(a.op, [&](auto neutral) {
        typedef decltype(neutral) R;
        for_groups(a.kept.strips * a.parts, u32(a.width), [&](Group group) {
            const u64 output = group.task / a.parts, part = group.task % a.parts;
            const u64 end = group.active ? lesser(a.terms.strips * a.terms.packs_per_strip(),
                                                  (part + 1) * a.part_len)
                                         : 0;
            const Strip first = a.terms_of(output, 0);
            R total = neutral;
            FOUR_AT_ONCE_IF_FIXED for (u64 pack = part * a.part_len + group.lane; pack < end;
                                       pack += group.width) {
                const Place at(a.terms, pack);
                Pack<T> terms =
                    (at.strip == 0 ? first : a.terms_of(output, at.strip)).load(at.index, at.count);
                if (a.y) {
                    const Pack<T> y = a.y.strip(a.terms, at.strip).load(at.index, at.count);
                    UNROLL for (int i = 0; i < PACK; i++) terms.at[i] = times(terms.at[i], y.at[i]);
                }
                R folded = R::of(terms.at[0], at.strip * a.terms.length() + at.index);
                UNROLL for (u32 i = 1; i < PACK; i++) {
                    if (i < at.count)
                        folded = R::merge(
                            folded, R::of(terms.at[i], at.strip * a.terms.length() + at.index + i));
                }
                total = R::merge(total, folded);
            }
            total = fold_totals(group, total);
            if (group.active && group.lane == 0) a.deliver(total, output, part);
        });
    });
}

// For outputs that lie next to each other: neighbouring threads take neighbouring packs of them.
KERNEL(reduce_columns, Reduce) {
    enum { LANES = 32, SLICES = BLOCK / LANES };
    with_reducer(a.op, [&](auto neutral) {
        typedef decltype(neutral) R;
        __shared__ R shared[SLICES][LANES];
        const u32 lane = threadIdx.x % LANES, slice = threadIdx.x / LANES;
        const u64 packs = a.kept.strips * a.kept.packs_per_strip(), bands = divide_up(packs, LANES);
        ROLLED for (u64 task = blockIdx.x; task < bands * a.parts; task += gridDim.x) {
            const u64 pack = task % bands * LANES + lane, part = task / bands;
            const u64 end = pack < packs ? lesser(a.length(), (part + 1) * a.part_len) : 0;
            const Place at(a.kept, pack);
            const Strip first = a.starts.strip(a.kept, at.strip);
            R totals[PACK];
            UNROLL for (u32 i = 0; i < PACK; i++) totals[i] = neutral;
            FOUR_AT_ONCE_IF_FIXED for (u64 index = part * a.part_len + slice; index < end;
                                       index += SLICES) {
                Strip row = first;
                row.address += index * a.x.strides[0] * size_of(row.dtype);
                const Pack<T> terms = row.load(at.index, at.count);
                UNROLL for (u32 i = 0; i < PACK; i++) totals[i] =
                    R::merge(totals[i], R::of(terms.at[i], index));
            }
            // Slice `i` adds up the totals of the pack's element `i`.
            R total = neutral;
            UNROLL for (u32 i = 0; i < PACK; i++) {
                shared[slice][lane] = totals[i];
                __syncthreads();
                if (slice == i) {
                    ROLLED for (u32 other = 0; other < SLICES; other++) total =
                        R::merge(total, shared[other][lane]);
                }
                __syncthreads();
            }
            if (pack < packs && slice < at.count)
                a.deliver(total, at.strip * a.kept.length() + at.index + slice, part);
        }
    });
}

KERNEL(reduce_parts, Reduce) {
    with_reducer(a.op, [&](auto neutral) {
        typedef decltype(neutral) R;
        for_groups(a.outputs(), u32(a.width), [&](Group group) {
            R total = neutral;
            for (u64 part = group.lane; part < a.parts; part += group.width)
                total = R::merge(total, a.partial<R>(group.task, part));
            total = fold_totals(group, total);
            if (group.active && group.lane == 0) total.write(a, a.place_of(group.task));
        });
    });
}
