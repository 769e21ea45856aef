// Each thread takes a pack of neighbours, so a warp reads and writes whole cache lines.

struct Map {
    Shape shape;
    Operand out, x, y;
    u64 relations;
    u64 scalar; // The bits of an f64 for floats, or else of an integer.

    DEVICE Pack<T> load(const Operand &operand, Place at) const {
        return operand.strip(shape, at.strip).load(at.index, at.count);
    }

    template <class V> DEVICE void store(Place at, Pack<V> pack) const {
        out.strip(shape, at.strip).store(at.index, at.count, pack);
    }

    DEVICE T number() const { return PX_FLOAT ? T(bit_cast<f64>(scalar)) : T(scalar); }
};

KERNEL(cast, Map) {
    for_packs(a.shape, [&](Place at) { a.store(at, a.load(a.x, at)); });
}

// A cast whose source runs along axis 1: a tile is read along that axis and written along axis 0.
KERNEL(transpose, Map) {
    enum { SIDE = 32 };
    __shared__ T tile[SIDE][SIDE + 1];
    const u64 width = a.shape.extents[0], height = a.shape.extents[1];
    const u64 across = divide_up(width, SIDE), down = divide_up(height, SIDE);
    const u32 fast = threadIdx.x % SIDE;
    for (u64 task = blockIdx.x; task < across * down * (a.shape.strips / height);
         task += gridDim.x) {
        const u64 left = task % across * SIDE, top = task / across % down * SIDE;
        const u64 strip = task / across / down * height + top;
        const Strip source = a.x.strip(a.shape, strip + fast);
        for (u32 slow = threadIdx.x / SIDE; slow < SIDE; slow += BLOCK / SIDE) {
            if (top + fast < height && left + slow < width)
                tile[fast][slow] = source.get(left + slow);
        }
        __syncthreads();
        for (u32 slow = threadIdx.x / SIDE; slow < SIDE; slow += BLOCK / SIDE) {
            if (top + slow < height && left + fast < width)
                a.out.strip(a.shape, strip + slow).set(left + fast, tile[slow][fast]);
        }
        __syncthreads();
    }
}

KERNEL(fill, Map) {
    PACK_OF(repeated, a.number());
    for_packs(a.shape, [&](Place at) { a.store(at, repeated); });
}

// `relations` has a bit for each relation that makes the result true: less, equal, greater,
// unordered.
KERNEL(compare, Map) {
    for_packs(a.shape, [&](Place at) {
        const Pack<T> x = a.load(a.x, at), y = a.load(a.y, at);
        Pack<i32> flags;
        UNROLL for (int i = 0; i < PACK; i++) {
            flags.at[i] = i32(a.relations) >> (x.at[i] < y.at[i]    ? 0
                                               : x.at[i] == y.at[i] ? 1
                                               : x.at[i] > y.at[i]  ? 2
                                                                    : 3) &
                          1;
        }
        a.store(at, flags);
    });
}

struct Choice {
    Shape shape;
    Operand out, condition, x, y;
};

KERNEL(choose, Choice) {
    for_packs(a.shape, [&](Place at) {
        const Pack<i32> flags = a.condition.strip(a.shape, at.strip).load<i32>(at.index, at.count);
        const Pack<T> x = a.x.strip(a.shape, at.strip).load(at.index, at.count);
        const Pack<T> y = a.y.strip(a.shape, at.strip).load(at.index, at.count);
        PACK_OF(chosen, flags.at[i] != 0 ? x.at[i] : y.at[i]);
        a.out.strip(a.shape, at.strip).store(at.index, at.count, chosen);
    });
}
