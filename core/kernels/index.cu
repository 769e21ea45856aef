#if !PX_FLOAT

struct Gather {
    // Of one row, in the table and in the output.
    Shape row;
    Operand table, out;
    // Of the indices, each a strip of one, and of where their rows start in the output.
    Shape places;
    Operand indices, starts;
    u64 table_rows;
    u64 table_pitch; // In bytes.
    u64 width;
    Fault *fault;
};

KERNEL(gather_rows, Gather) {
    const u64 packs = a.row.strips * a.row.packs_per_strip();
    for_groups(a.places.strips, u32(a.width), [&](Group group) {
        if (!group.active) return;
        const u64 index = a.indices.strip(a.places, group.task).get<u64>();
        if (index >= a.table_rows)
            return a.fault->raise(Fault::ROW_INDEX, index, a.table_rows, a.indices.dtype == U64);
        const u64 start = a.starts.strip(a.places, group.task).address - a.starts.address;
        for (u64 pack = group.lane; pack < packs; pack += group.width) {
            const Place at(a.row, pack);
            Strip from = a.table.strip(a.row, at.strip), to = a.out.strip(a.row, at.strip);
            from.address += index * a.table_pitch;
            to.address += start;
            to.store(at.index, at.count, from.load(at.index, at.count));
        }
    });
}

#else

struct Encoder {
    // Of the tokens, each a strip of one, and of where their rows start in the output.
    Shape places;
    Operand tokens, positions, starts;
    struct Table {
        u64 address, dtype, rows, pitch, stride; // The pitch is in bytes.

        DEVICE Strip row(u64 index) const { return {address + index * pitch, stride, u32(dtype)}; }
    } token_table, position_table;
    u64 has_position_table;
    u64 length, channels, out_stride;
    u64 width;
    Fault *fault;
};

KERNEL(encoder, Encoder) {
    for_groups(a.places.strips, u32(a.width), [&](Group group) {
        if (!group.active) return;
        const u64 token = a.tokens.strip(a.places, group.task).get<u64>();
        if (token >= a.token_table.rows)
            return a.fault->raise(Fault::TOKEN, token, a.token_table.rows, a.tokens.dtype == U64);
        const u64 position = a.positions.address
                                 ? a.positions.strip(a.places, group.task).get<u64>()
                                 : group.task % a.length;
        if (a.has_position_table && position >= a.position_table.rows)
            return a.fault->raise(Fault::POSITION, position, a.position_table.rows,
                                  a.positions.dtype == U64);
        Strip out = a.starts.strip(a.places, group.task);
        out.stride = a.out_stride;
        for (u64 index = group.lane * PACK; index < a.channels; index += group.width * PACK) {
            const u32 count = u32(lesser(a.channels - index, u64(PACK)));
            Pack<T> sum = a.token_table.row(token).load(index, count);
            if (a.has_position_table) {
                const Pack<T> addend = a.position_table.row(position).load(index, count);
                UNROLL for (int i = 0; i < PACK; i++) sum.at[i] += addend.at[i];
            }
            out.store(index, count, sum);
        }
    });
}

#endif
