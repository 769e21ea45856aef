struct TopK {
    Shape shape;
    Operand x, values, indices;
    u64 k;
    const Entry *sorted;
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
