struct TopK {
    Shape shape;
    Operand x, values, indices;
    u64 k;
    Entry *sorted;
    u64 pitch;

    DEVICE void deliver(u64 row, u64 rank, u64 position) const {
        if (values.address) values.strip(shape, row).set(rank, x.strip(shape, row).get(position));
        if (indices.address) indices.strip(shape, row).set(rank, i64(position));
    }
};

KERNEL(top_k_of_sorted, TopK) {
    for (u64 task = thread_number(); task < a.shape.strips * a.k; task += thread_count()) {
        const u64 row = task / a.k, rank = task % a.k;
        a.deliver(row, rank, a.sorted[row * a.pitch + rank].position);
    }
}

// Greedy sampling wants only the first of a long row. Each block finds the first of its part, and
// then a block for each row finds the first of those.
DEVICE Entry first_of(Entry x, Entry y) { return y.precedes(x) ? y : x; }

KERNEL(first_of_parts, TopK) {
    for_groups(a.shape.strips * a.pitch, BLOCK, [&](Group group) {
        const Strip x = a.x.strip(a.shape, group.task / a.pitch);
        const u64 start = (group.task % a.pitch * BLOCK + group.lane) * PACK;
        Entry first = last_entry();
        const u32 count = count_within(start, a.shape.length());
        const Pack<T> values = x.load(start, count);
        UNROLL for (u32 i = 0; i < PACK; i++) if (i < count) first =
            first_of(first, {key_of(values.at[i]), start + i});
        first = group.fold(first, [](Entry x, Entry y) { return first_of(x, y); });
        if (group.lane == 0) a.sorted[group.task] = first;
    });
}

KERNEL(first_of_rows, TopK) {
    for_groups(a.shape.strips, BLOCK, [&](Group group) {
        Entry first = last_entry();
        for (u64 part = group.lane; part < a.pitch; part += BLOCK)
            first = first_of(first, a.sorted[group.task * a.pitch + part]);
        first = group.fold(first, [](Entry x, Entry y) { return first_of(x, y); });
        if (group.lane == 0) a.deliver(group.task, 0, first.position);
    });
}

// In a short row each element counts those that precede it.
KERNEL(top_k_by_counting, TopK) {
    const u64 length = a.shape.length();
    for (u64 task = thread_number(); task < a.shape.strips * length; task += thread_count()) {
        const u64 row = task / length, position = task % length;
        const Strip x = a.x.strip(a.shape, row);
        const Entry own{key_of(x.get(position)), position};
        u64 rank = 0;
        ROLLED for (u64 other = 0; other < length && rank < a.k; other++) rank +=
            Entry{key_of(x.get(other)), other}.precedes(own);
        if (rank < a.k) a.deliver(row, rank, position);
    }
}
