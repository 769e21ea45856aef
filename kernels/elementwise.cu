// Each thread takes a pack of neighbours, so a warp reads and writes whole cache lines.

struct Map {
    Shape shape;
    Operand out, x, y;
    u64 op;
    u64 from_output;
    u64 accumulates;
    u64 scalar; // The bits of an f64 for floats, or else of an integer.
    const f64 *factor;
    Fault *fault;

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

KERNEL(unary, Map) {
    for_packs(a.shape, [&](Place at) { a.store(at, activate(u32(a.op), a.load(a.x, at))); });
}

#if PX_FLOAT
KERNEL(unary_backward, Map) {
    for_packs(a.shape, [&](Place at) {
        const Pack<T> dx = derive(u32(a.op), a.from_output, a.load(a.x, at), a.load(a.y, at));
        a.out.strip(a.shape, at.strip).write(a.accumulates, at.index, at.count, dx);
    });
}
#endif

DEVICE T divide(T x, T y, Fault *fault) {
    if (PX_FLOAT) return x / y;
    if (y == 0) fault->raise(Fault::ZERO_DIVISOR);
    return y == 0 ? T(0) : T(-1) < 0 && y == T(-1) ? minus(0, x) : x / y;
}

// Without `y`, the second operand is the scalar.
KERNEL(binary, Map) {
    enum { ADD, SUB, MUL, DIV, MIN, MAX };
    for_packs(a.shape, [&](Place at) {
        Pack<T> x = a.load(a.x, at);
        PACK_OF(y, a.number());
        if (a.y.address) y = a.load(a.y, at);
#define COMBINE(op, formula)                                                                       \
    case op: UNROLL for (u32 i = 0; i < PACK; i++) x.at[i] = formula; break;
        switch (a.op) {
            COMBINE(ADD, plus(x.at[i], y.at[i]))
            COMBINE(SUB, minus(x.at[i], y.at[i]))
            COMBINE(MUL, times(x.at[i], y.at[i]))
            COMBINE(DIV, divide(x.at[i], i < at.count ? y.at[i] : T(1), a.fault))
            COMBINE(MIN, lesser(x.at[i], y.at[i]))
            COMBINE(MAX, greater(x.at[i], y.at[i]))
        }
#undef COMBINE
        a.store(at, x);
    });
}

// `op` has a bit for each relation that makes the result true: less, equal, greater, unordered.
KERNEL(compare, Map) {
    for_packs(a.shape, [&](Place at) {
        const Pack<T> x = a.load(a.x, at), y = a.load(a.y, at);
        Pack<i32> flags;
        UNROLL for (int i = 0; i < PACK; i++) {
            flags.at[i] = i32(a.op) >> (x.at[i] < y.at[i]    ? 0
                                        : x.at[i] == y.at[i] ? 1
                                        : x.at[i] > y.at[i]  ? 2
                                                             : 3) &
                          1;
        }
        a.store(at, flags);
    });
}

KERNEL(axpy, Map) {
    const T alpha = a.factor ? T(bit_cast<f64>(a.scalar) * *a.factor) : a.number();
    for_packs(a.shape, [&](Place at) {
        const Pack<T> x = a.load(a.x, at), y = a.load(a.out, at);
        PACK_OF(sum, plus(y.at[i], times(alpha, x.at[i])));
        a.store(at, sum);
    });
}

// A few bytes from the host, which travel with the launch and so wait for nothing.
struct Put {
    u8 *destination;
    u64 count;
    u8 bytes[BLOCK];
};

KERNEL(put, Put) {
    if (threadIdx.x < a.count) a.destination[threadIdx.x] = a.bytes[threadIdx.x];
}
