// What a backward pass needs to know of each query, which its first kernel leaves in the workspace.
struct alignas(2 * sizeof(T)) Statistics {
    // Infinite where the query has no weights, which makes them 0.
    T lse;
    // The weighted mean of the weights' gradients, which is y . dy.
    T expected;
};

// A head's queries are padded to a multiple of this, so that whole tiles may be read.
enum { STATISTICS_TILE = 64 };

DEVICE Statistics *statistics_of(const Attention &a, i64 sample, i64 head) {
    return global<Statistics>(a.workspace) +
           (sample * a.heads + head) * divide_up(a.queries, STATISTICS_TILE) * STATISTICS_TILE;
}

// On Hopper the kernel for dq does this on the way.
#ifdef PX_BYTES_attention_statistics
KERNEL(attention_statistics, Attention) {
    enum { WIDTH = 16 };
    for_groups(a.batch * a.heads * a.queries, WIDTH, [&](Group group) {
        const i64 query = group.task % a.queries, head = group.task / a.queries % a.heads,
                  sample = group.task / a.queries / a.heads;
        T expected = 0;
        ROLLED for (i32 channel = group.lane * SPAN; channel < a.channels;
                    channel += WIDTH * SPAN) {
            const Channels raw_y = a.fetch(a.y.of(sample, head), query, channel, true),
                           raw_dy = a.fetch(a.dy.of(sample, head), query, channel, true),
                           y = a.widen(raw_y), dy = a.widen(raw_dy);
            UNROLL for (i32 i = 0; i < SPAN; i++) expected += y.at[i] * dy.at[i];
        }
        expected = sum_lanes<WIDTH>(expected);
        const T lse = *global<T>(a.lse.of(sample, head).locate(query));
        if (group.active && group.lane == 0)
            statistics_of(a, sample, head)[query] = {lse == -infinity() ? infinity() : lse,
                                                     expected};
    });
}
#endif
