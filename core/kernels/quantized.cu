struct Dequantize {
    Quantized weight;
    // The indices have one row.
    Matrix out, indices;
    u64 weight_rows, groups, rows;
    Fault *fault;
};

// A thread for each group of each row of the output. Neighbouring threads take the rows of a panel.
KERNEL(dequantize, Dequantize) {
    const u64 tasks = divide_up(a.rows, PANEL_ROWS) * PANEL_ROWS * a.groups;
    for (u64 task = thread_number(); task < tasks; task += thread_count()) {
        const u64 group = task / PANEL_ROWS % a.groups,
                  row = task / PANEL_ROWS / a.groups * PANEL_ROWS + task % PANEL_ROWS;
        if (row >= a.rows) continue;
        const u64 index = a.indices ? a.indices.row(0).get<u64>(row) : row;
        if (index >= a.weight_rows)
            return a.fault->raise(Fault::TOKEN, index, a.weight_rows, a.indices.dtype == U64);
        Unpacked weights[1];
        a.weight.unpack(index, u32(group), weights);
        UNROLL for (u32 first = 0; first < GROUP; first += PACK) {
            Pack<T> values;
            UNROLL for (u32 i = 0; i < PACK; i++) {
                const f32 scaled = weights->scales[2 * first / GROUP] * weights->level(first + i);
                values.at[i] = a.weight.halves > 1 ? scaled + weights->offset : scaled;
            }
            a.out.row(row).store(group * GROUP + first, PACK, values);
        }
    }
}
