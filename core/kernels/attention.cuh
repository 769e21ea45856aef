// What all attention kernels share: their operands, the masks and the dropout.
//
// What a mask hides may be NaN, so a weight of 0 is not enough. Hidden scores are replaced, keys
// that no query sees are never loaded, and tiles on the causal diagonal skip the hidden terms.

// Registers are scarce on tensor cores, so the host sends there only what can be counted in 32
// bits.
#if PX_TENSOR
typedef i32 Count;
#else
typedef i64 Count;
#endif

// One head of one sample. Strides are in bytes.
struct Rows {
    u64 address;
    Count pitch, step;

    DEVICE u64 locate(Count row, Count channel = 0) const {
        return address + i64(row) * pitch + i64(channel) * step;
    }
};

// (batch, length, heads, channels). An absent operand has the address 0.
struct Heads {
    u64 address, batch_stride, pitch, head_stride, step;

    DEVICE explicit operator bool() const { return address != 0; }
    DEVICE Rows of(Count sample, Count head) const {
        return {address + sample * batch_stride + head * head_stride, Count(pitch), Count(step)};
    }
};

// The neighbouring channels of one access.
enum { SPAN = 16 / sizeof(T) };
typedef Run<T, SPAN> Channels;

DEVICE bool is_half(u32 dtype) { return sizeof(T) == 4 && dtype != F32; }
DEVICE T from_half(u16 bits, u32 dtype) { return dtype == F16 ? from_f16(bits) : from_bf16(bits); }

DEVICE T load_float(u64 address, u32 dtype) {
    return is_half(dtype) ? from_half(*global<u16>(address), dtype) : *global<T>(address);
}

DEVICE void store_float(u64 address, u32 dtype, T value) {
    if (is_half(dtype))
        *global<u16>(address) = dtype == F16 ? to_f16(f32(value)) : to_bf16(f32(value));
    else
        *global<T>(address) = value;
}

OUTLINED Channels load_strided(u64 address, u64 step, u32 dtype, i32 count) {
    Channels run;
    UNROLL for (i32 i = 0; i < SPAN; i++) run.at[i] =
        i < count ? load_float(address + i * step, dtype) : T(0);
    return run;
}

OUTLINED void store_strided(u64 address, u64 step, u32 dtype, i32 count, bool accumulates,
                            Channels run) {
    UNROLL for (i32 i = 0; i < SPAN; i++, address += step) {
        if (i >= count) return;
        store_float(address, dtype,
                    accumulates ? load_float(address, dtype) + run.at[i] : run.at[i]);
    }
}

struct Attention {
    // The forward pass writes `y`.
    Heads q, k, v, y, dy, dq, dk, dv;
    // A key is a row of `key_mask`, and a channel of `weights`.
    Heads key_mask, lse, weights;
    i64 batch, queries, keys, heads, key_heads;
    // The heads that share a key head.
    i64 group;
    // Unless 0, a query sees only so many keys. The kernels for tensor cores never get one.
    i64 window;
    i32 channels;
    u32 dtype, mask_bytes, weights_dtype;
    u32 causal, accumulates;
    // Whether the inputs' rows consist of whole, aligned runs of `SPAN`.
    u32 in_runs;
    // Of the groups of threads that share a key in decoding.
    u32 width;
    f64 scale, keep_scale;
    u64 keep_threshold;
    Stream stream;
    const i64 *used_keys;
    u64 workspace;

    DEVICE i64 row_number(i64 sample, i64 head, i64 query) const {
        return (sample * heads + head) * queries + query;
    }

    // Loading is split in two, so that several loads can be under way before the first is needed.
    DEVICE Channels fetch_run(u64 address) const {
        if (!is_half(dtype)) return *global<Channels>(address);
        const Run<T, SPAN / 2> bits = *global<Run<T, SPAN / 2>>(address);
        Channels raw = {};
        UNROLL for (i32 i = 0; i < SPAN / 2; i++) raw.at[i] = bits.at[i];
        return raw;
    }

    DEVICE Channels fetch(Rows rows, i64 row, i32 channel, bool wanted) const {
        if (!wanted || channel >= channels) return {};
        const u64 address = rows.locate(row, channel);
        return in_runs ? fetch_run(address)
                       : load_strided(address, rows.step, dtype, channels - channel);
    }

    DEVICE Channels widen(Channels raw) const {
        if (!in_runs || !is_half(dtype)) return raw;
        Channels run;
        UNROLL for (i32 i = 0; i < SPAN; i++) run.at[i] =
            from_half(u16(bit_cast<u32>(raw.at[i / 2]) >> 16 * (i % 2)), dtype);
        return run;
    }

    DEVICE bool drops() const { return keep_threshold != 0; }

    // Bit `i` says whether dropout keeps the weight that has the number `number_of(i)`.
    template <class Number> DEVICE u32 kept_bits(u32 count, Number number_of) const {
        if (!drops()) return ~0u;
        u32 bits = 0;
        ROLLED for (u32 i = 0; i < count; i++) bits |=
            u32(stream.draw(number_of(i)) >> 32 >= keep_threshold) << i;
        return bits;
    }
};

// The causal mask within a tile: a row sees the columns that lie `least` to `most` after it.
struct Band {
    // More than the side of any tile.
    enum { WIDE = 256 };
    i32 least, most;

    static DEVICE i32 clamped(Count lead) {
        return i32(greater(lesser(lead, Count(WIDE)), -Count(WIDE)));
    }
    DEVICE bool sees(i32 row, i32 column) const {
        return (least == -WIDE || column - row >= least) && (most == WIDE || column - row <= most);
    }
};

// Those of one sample.
struct Masks {
    const Attention &a;
    Count sample, keys;
    // Query `t` sees the keys up to `t + lead`.
    Count lead;

    DEVICE Masks(const Attention &a, Count sample) : a(a), sample(sample) {
        keys = Count(a.used_keys ? greater(lesser(a.used_keys[sample], a.keys), i64(0)) : a.keys);
        lead = a.causal ? keys - Count(a.queries) : keys + Band::WIDE;
    }

    DEVICE bool has_key(Count key) const {
        if (key >= keys || a.mask_bytes == 0) return key < keys;
        const u64 address = a.key_mask.of(sample, 0).locate(key);
        return a.mask_bytes == 1   ? *global<u8>(address) != 0
               : a.mask_bytes == 4 ? *global<u32>(address) != 0
                                   : *global<u64>(address) != 0;
    }

    // The end of the keys that the queries before this one see.
    DEVICE Count key_end(Count query_end) const {
        return lesser(keys, lesser(query_end, Count(a.queries)) + lead);
    }
    DEVICE Count first_query(Count key) const { return greater(key - lead, Count(0)); }

    DEVICE bool has_window() const { return !PX_TENSOR && a.window != 0; }
    // How far a query's first key lies after it.
    DEVICE Count tail() const { return lead + 1 - Count(a.window); }
    DEVICE Count first_key(Count query) const {
        return has_window() ? greater(query + tail(), Count(0)) : 0;
    }
    // The end of the queries that see any key before this one.
    DEVICE Count query_end(Count key_end) const {
        return has_window() ? lesser(key_end - tail(), Count(a.queries)) : Count(a.queries);
    }

    // For a tile whose rows are queries, and for one whose rows are keys.
    DEVICE Band by_queries(Count query, Count key) const {
        return {has_window() ? Band::clamped(query + tail() - key) : -Band::WIDE,
                Band::clamped(query + lead - key)};
    }
    DEVICE Band by_keys(Count key, Count query) const {
        return {Band::clamped(key - lead - query),
                has_window() ? Band::clamped(key - tail() - query) : i32(Band::WIDE)};
    }
};

// A block's share: some rows of one head, and of their channels those from `channel` on.
struct Task {
    Count sample, head, key_head, first;
    i32 channel;
};

// Under a causal mask late queries and early keys have the most work, so they start first. On
// tensor cores each task has a block of its own.
template <bool of_keys, class Visit>
DEVICE void for_tasks(const Attention &a, u32 rows, u32 channels, Visit visit) {
    const Count tiles = Count(divide_up(of_keys ? a.keys : a.queries, rows)),
                parts = PX_TENSOR ? 1 : Count(divide_up(a.channels, channels)),
                heads = Count(of_keys ? a.key_heads : a.heads);
    Count task = blockIdx.x;
    do {
        const Count tile = task % tiles, part = task / tiles, head = part / parts % heads;
        visit(Task{part / parts / heads, head, of_keys ? head : head / Count(a.group),
                   (of_keys ? tile : tiles - 1 - tile) * Count(rows),
                   i32(part % parts * channels)});
    } while (!PX_TENSOR && (task += gridDim.x) < a.batch * heads * parts * tiles);
}

// What is taken from a row's scores before the exponential. A row of only -inf gets weights of 0.
DEVICE T shift_for(T largest) { return largest == -infinity() ? T(0) : largest; }
// Passes NaN over, which reaches the sum anyway.
DEVICE T larger(T a, T b) { return fmax_of(a, b); }
DEVICE T reciprocal_or_zero(T sum) { return sum == 0 ? T(0) : 1 / sum; }

template <u32 width, class Merge> DEVICE T fold_lanes(T value, Merge merge) {
    UNROLL for (u32 mask = width / 2; mask > 0; mask /= 2) value =
        merge(value, shuffle_xor(value, mask));
    return value;
}
template <u32 width> DEVICE T sum_lanes(T value) {
    return fold_lanes<width>(value, [](T a, T b) { return a + b; });
}
template <u32 width> DEVICE T largest_of_lanes(T value) {
    return fold_lanes<width>(value, [](T a, T b) { return larger(a, b); });
}
