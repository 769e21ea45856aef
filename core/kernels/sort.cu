// Finds the first `kept` entries of each list, in order. Blocks sort runs in shared memory, and
// each further pass merges FAN_IN of them. A list of floats is a strip; indices are one list, each
// a strip of one.

enum { CAPACITY = 1024, FAN_IN = 16 };

struct Sort {
    Shape shape;
    Operand x;
    u64 lists, length, kept;
    // The elements that each sorted run stands for.
    u64 span;
    // Between the lists' entries.
    u64 pitch;
    const Entry *from;
    Entry *to;

    DEVICE u64 runs() const { return divide_up(length, span); }
    DEVICE u64 covered(u64 run) const { return lesser(span, length - run * span); }
    DEVICE u64 run_pitch() const { return lesser(kept, span); }
};

// Batcher's bitonic network, between barriers of its own.
DEVICE void sort_shared(Entry *entries, u32 count) {
    u32 padded = 1;
    while (padded < count) padded *= 2;
    for (u32 i = count + threadIdx.x; i < padded; i += BLOCK) entries[i] = last_entry();
    __syncthreads();
    for (u32 size = 2; size <= padded; size *= 2) {
        for (u32 distance = size / 2; distance > 0; distance /= 2) {
            ROLLED for (u32 pair = threadIdx.x; pair < padded / 2; pair += BLOCK) {
                const u32 low = 2 * pair - (pair & (distance - 1)), high = low + distance;
                const Entry x = entries[low], y = entries[high];
                if (y.precedes(x) != ((low & size) == 0)) continue;
                entries[low] = y;
                entries[high] = x;
            }
            __syncthreads();
        }
    }
}

KERNEL(sort_runs, Sort) {
    __shared__ Entry entries[CAPACITY];
    __shared__ u32 candidates;
    for (u64 task = blockIdx.x; task < a.lists * a.runs(); task += gridDim.x) {
        const u64 list = task / a.runs(), run = task % a.runs();
        const Strip strip = a.x.strip(a.shape, list);
        const auto entry_at = [&](u32 index) {
            const u64 position = run * a.span + index;
            return Entry{
                key_of(PX_FLOAT ? strip.get(position) : a.x.strip(a.shape, position).get()),
                position};
        };
        u32 count = u32(a.covered(run));
        if (a.span > CAPACITY && count > BLOCK) {
            // Only the `kept` threads with the best elements can hold any of the result. The host
            // chose the span so that all of theirs would fit.
            Entry best = last_entry();
            for (u32 index = threadIdx.x; index < count; index += BLOCK) {
                const Entry entry = entry_at(index);
                if (entry.precedes(best)) best = entry;
            }
            entries[threadIdx.x] = best;
            if (threadIdx.x == 0) candidates = 0;
            sort_shared(entries, BLOCK);
            const Entry bound = entries[a.kept - 1];
            __syncthreads();
            for (u32 index = threadIdx.x; index < count && !bound.precedes(best); index += BLOCK) {
                const Entry entry = entry_at(index);
                if (!bound.precedes(entry)) entries[atomicAdd(&candidates, 1u)] = entry;
            }
            __syncthreads();
            count = candidates;
        } else {
            for (u32 index = threadIdx.x; index < count; index += BLOCK)
                entries[index] = entry_at(index);
        }
        sort_shared(entries, count);
        for (u32 rank = threadIdx.x; rank < lesser(u64(count), a.kept); rank += BLOCK)
            a.to[list * a.pitch + run * a.run_pitch() + rank] = entries[rank];
        __syncthreads();
    }
}

// An entry's place is the number of those that precede it in the merged runs.
KERNEL(merge_runs, Sort) {
    const u64 runs = a.runs(), slots = runs * a.run_pitch();
    for (u64 task = thread_number(); task < a.lists * slots; task += thread_count()) {
        const u64 list = task / slots, own = task % slots / a.run_pitch(), merged = own / FAN_IN;
        const Entry *entries = a.from + list * a.pitch;
        u64 rank = task % a.run_pitch();
        if (rank >= a.covered(own)) continue;
        const Entry entry = entries[task % slots];
        for (u64 run = merged * FAN_IN; run < lesser(runs, (merged + 1) * FAN_IN) && rank < a.kept;
             run++) {
            if (run == own) continue;
            rank += first_failing(0, lesser(a.covered(run), a.kept - rank), [&](u64 index) {
                return entries[run * a.run_pitch() + index].precedes(entry);
            });
        }
        if (rank < a.kept)
            a.to[list * a.pitch + merged * lesser(a.kept, a.span * FAN_IN) + rank] = entry;
    }
}
