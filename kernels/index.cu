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
