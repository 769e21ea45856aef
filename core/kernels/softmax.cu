// A group of threads takes each row. In the backward pass `x` is the forward pass's output.
struct Softmax {
    Shape shape;
    Operand x, dy, out;
    u64 accumulates;
    u64 width;
};

KERNEL(softmax, Softmax) {
    for_groups(a.shape.strips, u32(a.width), [&](Group group) {
        const Strip x = a.x.strip(a.shape, group.task), out = a.out.strip(a.shape, group.task);
        const Exponentials row(group, a.shape, x);
        const T factor = row.reciprocal();
        group.for_packs(a.shape, [&](u64 index, u32 count) {
            out.store(index, count, row.scaled(x.load(index, count), factor));
        });
    });
}

KERNEL(softmax_backward, Softmax) {
    for_groups(a.shape.strips, u32(a.width), [&](Group group) {
        const Strip y = a.x.strip(a.shape, group.task), dy = a.dy.strip(a.shape, group.task);
        const auto weighted = [&](u64 index, u32 count, T shift) {
            const Pack<T> ys = y.load(index, count), dys = dy.load(index, count);
            PACK_OF(products, ys.at[i] * (dys.at[i] - shift));
            return products;
        };
        const T expected = group.sum_packs(
            a.shape, [&](u64 index, u32 count) { return weighted(index, count, 0); });
        const Strip dx = a.out.strip(a.shape, group.task);
        group.for_packs(a.shape, [&](u64 index, u32 count) {
            dx.write(a.accumulates, index, count, weighted(index, count, expected));
        });
    });
}

KERNEL(logsumexp, Softmax) {
    for_groups(a.shape.strips, u32(a.width), [&](Group group) {
        const Strip x = a.x.strip(a.shape, group.task);
        // Without a shift, an infinite largest value comes out as itself.
        T top = -infinity();
        group.for_packs(a.shape, [&](u64 index, u32 count) {
            top = largest_of(top, x.load(index, count), count);
        });
        top = largest_among(group, top);
        const T shift = top - top == 0 ? top : T(0);
        const T sum = group.sum_packs(a.shape, [&](u64 index, u32 count) {
            const Pack<T> xs = x.load(index, count);
            PACK_OF(terms, exp_of(xs.at[i] - shift));
            return terms;
        });
        if (group.active && group.lane == 0)
            a.out.strip(a.shape, group.task).set(0, shift + log_of(sum));
    });
}
