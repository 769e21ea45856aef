// Threads that work together on a row.

template <class V> DEVICE V shuffle_xor(V value, u32 mask) {
    i32 words[sizeof(V) / 4];
    memcpy(words, &value, sizeof(V));
    UNROLL for (u32 i = 0; i < sizeof(V) / 4; i++) {
#if PX_HIP
        words[i] = __shfl_xor(words[i], i32(mask));
#else
        words[i] = __shfl_xor_sync(0xFFFFFFFFu, words[i], i32(mask));
#endif
    }
    memcpy(&value, words, sizeof(V));
    return value;
}

// A power of two of neighbouring threads, and the task that they share.
struct Group {
    u64 task;
    bool active;
    u32 width;
    u32 lane;

    // In a fixed order, with the result for every thread. `merge` must commute, and the whole block
    // must call this, idle groups included.
    template <class V, class Merge> DEVICE V fold(V value, Merge merge) const {
        for (u32 mask = lesser(width, u32(PX_WARP)) / 2; mask > 0; mask /= 2) {
            value = merge(value, shuffle_xor(value, mask));
        }
        if (width <= PX_WARP) return value;
        __shared__ V warps[BLOCK / PX_WARP];
        __syncthreads();
        if (threadIdx.x % PX_WARP == 0) warps[threadIdx.x / PX_WARP] = value;
        __syncthreads();
        const u32 first = (threadIdx.x - lane) / PX_WARP;
        value = warps[first];
        for (u32 warp = 1; warp < width / PX_WARP; warp++)
            value = merge(value, warps[first + warp]);
        return value;
    }

    template <class V> DEVICE V sum(V value) const {
        return fold(value, [](V a, V b) { return a + b; });
    }

    // This thread's share of a strip, as (index, count).
    template <class Visit> DEVICE void for_packs(const Shape &shape, Visit visit) const {
        if (!active) return;
        u64 index = lane * PACK;
#ifdef PX_FIXED_WORDS
        // Only the last pack can be partial, so the loop need not look for it.
        ROLLED for (; index + PACK <= shape.length(); index += width * PACK)
            visit(index, u32(PACK));
        if (!shape.has_whole_packs && index < shape.length()) visit(index, shape.count_from(index));
#else
        for (; index < shape.length(); index += width * PACK) visit(index, shape.count_from(index));
#endif
    }

    // Over a strip, of the pack that `terms` gives for each (index, count).
    template <class Terms> DEVICE T sum_packs(const Shape &shape, Terms terms) const {
        Total total;
        for_packs(shape, [&](u64 index, u32 count) { total.add(terms(index, count), count); });
        return sum(total.value());
    }
};

// An idle group still runs, on task 0, so that it can take part in the block's barriers.
template <class Visit> DEVICE void for_groups(u64 tasks, u32 width, Visit visit) {
    const u32 per_block = BLOCK / width;
    ROLLED for (u64 first = u64(blockIdx.x) * per_block; first < tasks;
                first += u64(gridDim.x) * per_block) {
        const u64 task = first + threadIdx.x / width;
        visit(Group{task < tasks ? task : 0, task < tasks, width, threadIdx.x % width});
    }
}
