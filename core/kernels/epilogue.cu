// Whatever the vendor's library left undone of a product, in one pass. `sums` may be `out`.
struct Finish {
    Shape shape;
    Operand out, sums, companion, bias;
    Epilogue epilogue;
};

KERNEL(finish_product, Finish) {
    for_packs(a.shape, [&](Place at) {
        a.epilogue.finish(a.out.strip(a.shape, at.strip), a.companion.strip(a.shape, at.strip),
                          a.bias.strip(a.shape, at.strip), at.index, at.count,
                          a.sums.strip(a.shape, at.strip).load(at.index, at.count));
    });
}

// The same for a convolution. Absent operands take no part.
struct FinishConvolution {
    Shape shape;
    Operand out, sums, scale, bias, residual;
    u64 op;
};

KERNEL(finish_convolution, FinishConvolution) {
    for_packs(a.shape, [&](Place at) {
        const auto load_or = [&](const Operand &operand, T absent) {
            PACK_OF(repeated, absent);
            return operand ? operand.strip(a.shape, at.strip).load(at.index, at.count) : repeated;
        };
        const Pack<T> sums = load_or(a.sums, 0), scale = load_or(a.scale, 1),
                      bias = load_or(a.bias, T(-0.0)), residual = load_or(a.residual, T(-0.0));
        PACK_OF(values, mul_add(sums.at[i], scale.at[i], bias.at[i]) + residual.at[i]);
        a.out.strip(a.shape, at.strip).store(at.index, at.count, activate(u32(a.op), values));
    });
}
