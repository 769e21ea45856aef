// Sums rows in the order of their sorted indices, which are cut into pieces. The first kernel sums
// the rows with which a piece continues the one before. In the second, the first row of each index
// adds the rest of its piece and those sums, so that no thread reads many rows.

enum { PIECE = 64 };

struct Scatter {
    // Of one row, in the table and in the rows.
    Shape row;
    Operand table, rows;
    // Of the indices, each a strip of one, and of where their rows start.
    Shape places;
    Operand indices, starts;
    u64 table_rows;
    u64 table_pitch; // In bytes.
    u64 accumulates;
    u64 width;
    // Without it, no index occurs twice.
    const Entry *sorted;
    Pack<T> *partials; // A row of packs for each piece.
    Fault *fault;

    DEVICE u64 packs() const { return row.strips * row.packs_per_strip(); }
    DEVICE Entry entry(u64 slot) const {
        return sorted ? sorted[slot] : Entry{indices.strip(places, slot).get<u64>(), slot};
    }
    DEVICE bool continues(u64 slot) const {
        return sorted && slot > 0 && slot < places.strips &&
               sorted[slot - 1].key == sorted[slot].key;
    }

    // The end of the slots that have the same index.
    DEVICE u64 end_of(u64 slot) const {
        if (!continues(slot + 1)) return slot + 1;
        return first_failing(slot, places.strips,
                             [&](u64 other) { return sorted[other].key == sorted[slot].key; });
    }

    // Stops at the end of the piece.
    DEVICE Pack<T> sum(u64 slot, u64 end, Place at) const {
        const Strip first = rows.strip(row, at.strip);
        Pack<T> total = {};
        end = lesser(end, (slot / PIECE + 1) * PIECE);
        ROLLED for (; slot < end; slot++) {
            Strip strip = first;
            strip.address += starts.strip(places, entry(slot).position).address - starts.address;
            const Pack<T> pack = strip.load(at.index, at.count);
            UNROLL for (int i = 0; i < PACK; i++) total.at[i] += pack.at[i];
        }
        return total;
    }
};

KERNEL(scatter_pieces, Scatter) {
    for_groups((a.places.strips - 1) / PIECE, u32(a.width), [&](Group group) {
        const u64 piece = group.task + 1;
        if (!group.active || !a.continues(piece * PIECE)) return;
        const u64 end = a.end_of(piece * PIECE);
        for (u64 pack = group.lane; pack < a.packs(); pack += group.width)
            a.partials[piece * a.packs() + pack] = a.sum(piece * PIECE, end, Place(a.row, pack));
    });
}

KERNEL(scatter_rows, Scatter) {
    for_groups(a.places.strips, u32(a.width), [&](Group group) {
        const u64 slot = group.task, index = a.entry(slot).key;
        if (!group.active || a.continues(slot)) return;
        if (index >= a.table_rows)
            return a.fault->raise(Fault::TABLE_ROW, index, a.table_rows, a.indices.dtype == U64);
        const u64 end = a.end_of(slot);
        for (u64 pack = group.lane; pack < a.packs(); pack += group.width) {
            const Place at(a.row, pack);
            Pack<T> total = a.sum(slot, end, at);
            if ((slot / PIECE + 1) * PIECE < end) {
                // In f64, so that any number of pieces is as accurate as one.
                Pack<f64> rest = {};
                for (u64 piece = slot / PIECE + 1; piece * PIECE < end; piece++) {
                    const Pack<T> partial = a.partials[piece * a.packs() + pack];
                    UNROLL for (int i = 0; i < PACK; i++) rest.at[i] += partial.at[i];
                }
                UNROLL for (int i = 0; i < PACK; i++) total.at[i] = T(total.at[i] + rest.at[i]);
            }
            Strip out = a.table.strip(a.row, at.strip);
            out.address += index * a.table_pitch;
            out.write(a.accumulates, at.index, at.count, total);
        }
    });
}
