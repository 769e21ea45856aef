// A thread takes a pack of pairs of one token through several heads, which share its angles.

enum { HEADS_PER_THREAD = 4 };

struct Rope {
    // (batch, length, heads, channels).
    struct Heads {
        u64 address, strides[4];

        DEVICE Strip of(u64 sample, u64 token, u64 head, u32 dtype) const {
            const u64 offset = sample * strides[0] + token * strides[1] + head * strides[2];
            return {address + offset * size_of(dtype), strides[3], dtype};
        }
    } x, out, positions;
    u32 dtype, positions_dtype;
    u64 batch, length, heads;
    // This launch's pairs, and the distance between the halves, which is 0 for neighbours.
    u32 first_pair, pairs;
    u64 half;
    // Whole turns per position, negative for the inverse.
    f64 turns[MAX_PAIRS];
};

KERNEL(rope, Rope) {
    // Arguments serve a warp one address at a time.
    __shared__ f64 turns[MAX_PAIRS];
    if (threadIdx.x < MAX_PAIRS) turns[threadIdx.x] = a.turns[threadIdx.x];
    __syncthreads();
    const u64 packs = divide_up(a.pairs, PACK), parts = divide_up(a.heads, HEADS_PER_THREAD);
    for (u64 task = thread_number(); task < a.batch * a.length * parts * packs;
         task += thread_count()) {
        const u64 part = task / packs, row = part / parts, sample = row / a.length,
                  token = row % a.length, first_head = part % parts * HEADS_PER_THREAD;
        const u32 own = u32(task % packs) * PACK, count = lesser(a.pairs - own, u32(PACK));
        const f64 position = a.positions.address
                                 ? a.positions.of(sample, token, 0, a.positions_dtype).get<f64>()
                                 : f64(token);
        Turn angles[PACK];
        UNROLL for (u32 i = 0; i < PACK; i++) angles[i] = Turn(position, turns[own + i]);

        const u64 pair = a.first_pair + own, front = a.half ? pair : 2 * pair,
                  back = front + (a.half ? a.half : u64(PACK));
        const u32 front_count = a.half ? count : lesser(2 * count, u32(PACK)),
                  back_count = 2 * count - front_count;
        ROLLED for (u64 head = first_head; head < lesser(first_head + HEADS_PER_THREAD, a.heads);
                    head++) {
            const Strip x = a.x.of(sample, token, head, a.dtype),
                        out = a.out.of(sample, token, head, a.dtype);
            Pack<T> fronts = x.load(front, front_count), backs = x.load(back, back_count);
            UNROLL for (u32 i = 0; i < PACK; i++) {
                Pack<T> &holder = i < PACK / 2 ? fronts : backs;
                if (a.half)
                    angles[i].apply(fronts.at[i], backs.at[i]);
                else
                    angles[i].apply(holder.at[2 * i % PACK], holder.at[2 * i % PACK + 1]);
            }
            out.store(front, front_count, fronts);
            out.store(back, back_count, backs);
        }
    }
}
