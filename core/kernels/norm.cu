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

    DEVICE Normalizer saved(u64 row) const {
        return {x.strip(shape, row), centred ? mean.strip(shape, row).get() : T(0),
                rstd.strip(shape, row).get()};
    }
};

KERNEL(layer_norm, LayerNorm) {
    for_groups(a.shape.strips, u32(a.width), [&](Group group) {
        const Strip x = a.x.strip(a.shape, group.task), sum = a.sum.strip(a.shape, group.task),
                    addend = a.addend.strip(a.shape, group.task);
        // The first pass also adds the residual. Each thread reads back only what it wrote.
        const auto terms = [&](u64 index, u32 count) {
            const Pack<T> values = x.load(index, count);
            if (!addend) return values;
            const Pack<T> addends = addend.load(index, count);
            PACK_OF(sums, values.at[i] + addends.at[i]);
            sum.store(index, count, sums);
            return rounded_to(sum.dtype, sums);
        };
        const Normalizer row =
            Normalizer::measure(group, a.shape, addend ? sum : x, a.centred, a.eps, terms);
        const Strip out = a.out.strip(a.shape, group.task), weight = a.weight.strip(a.shape, 0),
                    bias = a.bias.strip(a.shape, 0);
        group.for_packs(a.shape, [&](u64 index, u32 count) {
            out.store(index, count, row.result(weight, bias, index, count));
        });
        if (!group.active || group.lane != 0) return;
        if (a.mean) a.mean.strip(a.shape, group.task).set(0, row.mean);
        if (a.rstd) a.rstd.strip(a.shape, group.task).set(0, row.rstd);
    });
}

KERNEL(layer_norm_backward, LayerNorm) {
    const T length = T(a.shape.length());
    for_groups(a.shape.strips, u32(a.width), [&](Group group) {
        const Normalizer row = a.saved(group.task);
        const Strip dy = a.dy.strip(a.shape, group.task), dx = a.out.strip(a.shape, group.task);
        const auto weighted = [&](u64 index, u32 count) {
            const Pack<T> gradient = dy.load(index, count),
                          weight = a.weight.strip(a.shape, 0).load_or(1, index, count);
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
            const Pack<T> x = a.saved(row).load(index, count),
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
