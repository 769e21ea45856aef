// The factor on a loss's gradient, if there is one.
struct LossScale {
    const f32 *factor;

    DEVICE f64 value() const { return factor ? *factor : 1; }
};

// NaN is passed over.
DEVICE T largest_of(T top, Pack<T> pack, u32 count) {
    UNROLL for (u32 i = 0; i < PACK; i++) top = i < count ? fmax_of(top, pack.at[i]) : top;
    return top;
}

DEVICE T largest_among(Group group, T top) {
    return group.fold(top, [](T a, T b) { return fmax_of(a, b); });
}

// A row's largest value and its sum of e^(x - largest), which softmax and cross entropy share. Both
// come from one pass, because the rows of a vocabulary do not all fit the cache.
struct Exponentials {
    T largest;
    T sum;

    DEVICE Exponentials(Group group, const Shape &shape, Strip x) {
        T top = -infinity();
        Total total;
        group.for_packs(shape, [&](u64 index, u32 count) {
            const Pack<T> pack = x.load(index, count);
            const T next = largest_of(top, pack, count);
            largest = shift_for(next);
            const T fading = exp_of(top - largest);
            total.sum *= fading;
            total.lost *= fading;
            total.add(scaled(pack, 1), count);
            top = next;
        });
        largest = shift_for(largest_among(group, top));
        sum = group.sum(total.value() * exp_of(top - largest));
    }

    // The terms of a row of only -inf are then 0.
    static DEVICE T shift_for(T top) { return top == -infinity() ? T(0) : top; }

    DEVICE Pack<T> scaled(Pack<T> x, T factor) const {
        PACK_OF(terms, exp_of(x.at[i] - largest) * factor);
        return terms;
    }

    DEVICE T reciprocal() const { return sum == 0 ? T(0) : 1 / sum; }
    DEVICE Pack<T> probabilities(Pack<T> x) const { return scaled(x, reciprocal()); }
};
