// These write partial losses in f64, already scaled so that no sum overflows; the host sums them.

struct Pointwise {
    Shape shape;
    Operand prediction, target, gradient;
    u64 is_bce;
    f64 scale;
    LossScale gradient_scale;
    f64 *partials; // One for each block.
};

KERNEL(pointwise_loss, Pointwise) {
    const T scale = T(a.scale), slope_scale = T(a.scale * a.gradient_scale.value());
    f64 total = 0;
    for_packs(a.shape, [&](Place at) {
        const Pack<T> xs = a.prediction.strip(a.shape, at.strip).load(at.index, at.count);
        const Pack<T> targets = a.target.strip(a.shape, at.strip).load(at.index, at.count);
        Pack<T> slopes;
        T sum = 0;
        UNROLL for (u32 i = 0; i < PACK; i++) {
            const T x = xs.at[i], target = targets.at[i];
            T term;
            if (a.is_bce) {
                // A logit that is infinite on the side of its target costs nothing.
                const T e = decay(x), miss = x < 0 ? -target : 1 - target;
                slopes.at[i] = (sigmoid_from(x, e) - target) * slope_scale;
                term = ((miss == 0 ? T(0) : miss * x) + log1p_of(e)) * scale;
            } else {
                slopes.at[i] = (x - target) * slope_scale;
                term = (x - target) * scale * ((x - target) * T(0.5));
            }
            sum += i < at.count ? term : T(0);
        }
        total += sum;
        if (a.gradient) a.gradient.strip(a.shape, at.strip).store(at.index, at.count, slopes);
    });
    total = Group{0, true, BLOCK, threadIdx.x}.sum(total);
    if (threadIdx.x == 0) a.partials[blockIdx.x] = total;
}

// With `row_gradients` this is the backward pass, which has no sums.
struct CrossEntropy {
    Shape shape;
    Operand logits, targets, row_losses, probabilities, gradient, row_gradients;
    i64 ignore_index;
    LossScale gradient_scale;
    u64 accumulates;
    u64 tallies;
    u64 width;
    f64 *counted;
    f64 *partials; // Each row's share of the loss, and then whether each row was right.
    Fault *fault;

    DEVICE u64 target(u64 row) const { return targets.strip(shape, row).get<u64>(); }
    DEVICE bool ignores(u64 target) const {
        return target == u64(ignore_index) && (targets.dtype != U64 || ignore_index >= 0);
    }
};

// One block.
KERNEL(count_targets, CrossEntropy) {
    u64 counted = 0;
    for (u64 row = threadIdx.x; row < a.shape.strips; row += BLOCK)
        counted += !a.ignores(a.target(row));
    counted = Group{0, true, BLOCK, threadIdx.x}.sum(counted);
    if (threadIdx.x == 0) *a.counted = f64(counted);
}

KERNEL(cross_entropy, CrossEntropy) {
    for_groups(a.shape.strips, u32(a.width), [&](Group group) {
        const u64 row = group.task, target = a.target(row), classes = a.shape.length();
        const bool counts = group.active && !a.ignores(target) && target < classes;
        if (!a.ignores(target) && target >= classes)
            a.fault->raise(Fault::CLASS, target, classes, a.targets.dtype == U64);
        const Strip logits = a.logits.strip(a.shape, row);
        // Read before the folds, after which another thread may overwrite it in place.
        const T chosen = counts ? logits.get(target) : T(0);
        const Exponentials exponentials(group, a.shape, logits);

        u32 earlier_ties = 0;
        const f64 weight = a.row_gradients ? a.row_gradients.strip(a.shape, row).get<f64>()
                                           : 1 / greater(*a.counted, 1.0);
        const T slope_scale = T(weight * a.gradient_scale.value());
        const T factor = exponentials.reciprocal();
        group.for_packs(a.shape, [&](u64 index, u32 count) {
            const Pack<T> x = logits.load(index, count), p = exponentials.scaled(x, factor);
            // The target's position in this pack, or a number beyond the pack on the target's side.
            const i32 position = target < index ? -1 : i32(lesser(target - index, u64(PACK)));
            UNROLL for (i32 i = 0; i < PACK; i++) earlier_ties |=
                u32(a.tallies && i < position && x.at[i] == chosen);
            if (a.probabilities) a.probabilities.strip(a.shape, row).store(index, count, p);
            PACK_OF(slopes, counts ? (p.at[i] - T(i32(i) == position)) * slope_scale : T(0));
            if (a.gradient)
                a.gradient.strip(a.shape, row).write(a.accumulates, index, count, slopes);
        });
        if (a.tallies) earlier_ties = group.sum(earlier_ties);
        if (!group.active || group.lane != 0 || a.row_gradients) return;

        const f64 spread = exponentials.sum == 0 ? f64(infinity()) : f64(log_of(exponentials.sum));
        // Halved, because a row's loss may overflow where the mean does not.
        const f64 half_loss = counts ? 0.5 * exponentials.largest - 0.5 * chosen + 0.5 * spread : 0;
        if (a.row_losses) a.row_losses.strip(a.shape, row).set(0, 2 * half_loss);
        a.partials[row] = half_loss * (2 * weight);
        a.partials[a.shape.strips + row] =
            counts && chosen == exponentials.largest && earlier_ties == 0;
    });
}
