// A group of threads takes each row, and reads it again from cache for each pass.
struct LayerNorm {
    Shape shape;
    // `addend` is the residual, and in the backward pass the bypass.
    Operand x, dy, out, weight, bias, mean, rstd, addend, sum;
    f64 eps;
    u64 centred;
    u64 accumulates;
    u64 width;
    // For the parameters' gradients: [parts][2][length] sums, each over `part_rows` rows.
    T *partials;
    u64 part_rows;

    DEVICE Pack<T> load_or(const Operand &vector, u64 index, u32 count, T absent) const {
        PACK_OF(repeated, absent);
        return vector ? vector.strip(shape, 0).load(index, count) : repeated;
    }
};

struct Normalizer {
    Strip x;
    T mean, rstd;

    static DEVICE Normalizer saved(const LayerNorm &a, u64 row) {
        return {a.x.strip(a.shape, row), a.centred ? a.mean.strip(a.shape, row).get() : T(0),
                a.rstd.strip(a.shape, row).get()};
    }

    DEVICE Pack<T> load(u64 index, u32 count) const {
        const Pack<T> values = x.load(index, count);
        PACK_OF(normalized, (values.at[i] - mean) * rstd);
        return normalized;
    }
};

KERNEL(layer_norm, LayerNorm) {
    const T length = T(a.shape.length());
    for_groups(a.shape.strips, u32(a.width), [&](Group group) {
        Normalizer row{a.x.strip(a.shape, group.task), 0, 1};
        const Strip addend = a.addend.strip(a.shape, group.task),
                    sum = a.sum.strip(a.shape, group.task);
        const auto terms = [&](u64 index, u32 count) {
            const Pack<T> x = row.x.load(index, count);
            if (!addend) return x;
            const Pack<T> y = addend.load(index, count);
            PACK_OF(sums, x.at[i] + y.at[i]);
            sum.store(index, count, sums);
            return rounded_to(sum.dtype, sums);
        };
        const auto squares_of = [](Pack<T> x) {
            PACK_OF(squares, x.at[i] * x.at[i]);
            return squares;
        };
        // The first pass also adds the residual. Each thread reads back only what it wrote.
        const T first_sum = group.sum_packs(a.shape, [&](u64 index, u32 count) {
            return a.centred ? terms(index, count) : squares_of(terms(index, count));
        });
        if (addend) row.x = sum;
        T squares = first_sum;
        if (a.centred) {
            row.mean = first_sum / length;
            squares = group.sum_packs(
                a.shape, [&](u64 index, u32 count) { return squares_of(row.load(index, count)); });
        }
        row.rstd = 1 / sqrt_of(squares / length + T(a.eps));

        const Strip out = a.out.strip(a.shape, group.task);
        group.for_packs(a.shape, [&](u64 index, u32 count) {
            const Pack<T> x = row.load(index, count);
            const Pack<T> weight = a.load_or(a.weight, index, count, 1),
                          bias = a.load_or(a.bias, index, count, 0);
            PACK_OF(y, mul_add(x.at[i], weight.at[i], bias.at[i]));
            out.store(index, count, y);
        });
        if (!group.active || group.lane != 0) return;
        if (a.mean) a.mean.strip(a.shape, group.task).set(0, row.mean);
        if (a.rstd) a.rstd.strip(a.shape, group.task).set(0, row.rstd);
    });
}

KERNEL(layer_norm_backward, LayerNorm) {
    const T length = T(a.shape.length());
    for_groups(a.shape.strips, u32(a.width), [&](Group group) {
        const Normalizer row = Normalizer::saved(a, group.task);
        const Strip dy = a.dy.strip(a.shape, group.task), dx = a.out.strip(a.shape, group.task);
        const auto weighted = [&](u64 index, u32 count) {
            const Pack<T> gradient = dy.load(index, count),
                          weight = a.load_or(a.weight, index, count, 1);
            PACK_OF(products, gradient.at[i] * weight.at[i]);
            return products;
        };
        Total shifts, tilts;
        group.for_packs(a.shape, [&](u64 index, u32 count) {
            const Pack<T> g = weighted(index, count), x = row.load(index, count);
            PACK_OF(products, g.at[i] * x.at[i]);
            shifts.add(g, count);
            tilts.add(products, count);
        });
        const T shift = a.centred ? group.sum(shifts.value()) / length : T(0);
        const T tilt = group.sum(tilts.value()) / length;
        const Strip bypass = a.addend.strip(a.shape, group.task);
        group.for_packs(a.shape, [&](u64 index, u32 count) {
            const Pack<T> g = weighted(index, count), x = row.load(index, count);
            PACK_OF(gradient, mul_add(x.at[i], -tilt, g.at[i] - shift) * row.rstd);
            if (bypass) {
                const Pack<T> passed = bypass.load(index, count);
                UNROLL for (int i = 0; i < PACK; i++) gradient.at[i] += passed.at[i];
            }
            dx.write(a.accumulates, index, count, gradient);
        });
    });
}

// A thread sums a pack of columns over one part of the rows; the host then sums the parts.
KERNEL(layer_norm_parameters, LayerNorm) {
    const u64 packs = a.shape.packs_per_strip(), length = a.shape.length();
    ROLLED for (u64 task = thread_number(); task < packs * divide_up(a.shape.strips, a.part_rows);
                task += thread_count()) {
        const u64 part = task / packs, index = task % packs * PACK;
        const u32 count = a.shape.count_from(index);
        Pack<T> dweight = {}, dbias = {};
        ROLLED for (u64 row = part * a.part_rows;
                    row < lesser(a.shape.strips, (part + 1) * a.part_rows); row++) {
            const Pack<T> x = Normalizer::saved(a, row).load(index, count),
                          dy = a.dy.strip(a.shape, row).load(index, count);
            UNROLL for (int i = 0; i < PACK; i++) {
                dweight.at[i] = mul_add(dy.at[i], x.at[i], dweight.at[i]);
                dbias.at[i] += dy.at[i];
            }
        }
        const Strip sums{u64(a.partials + 2 * part * length), 1,
                         sizeof(T) == 4 ? u32(F32) : u32(F64)};
        sums.store(index, count, dweight);
        sums.store(length + index, count, dbias);
    }
}
