// Converts between the stored dtypes and the type that a kernel computes in.

// Half types

#ifdef __CUDA_ARCH__
DEVICE f32 from_f16(u16 bits) {
    f32 value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}
DEVICE u16 to_f16(f32 value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
#else
DEVICE f32 from_f16(u16 bits) { return f32(bit_cast<_Float16>(bits)); }
DEVICE u16 to_f16(f32 value) { return bit_cast<u16>(_Float16(value)); }
#endif

DEVICE f32 from_bf16(u16 bits) { return bit_cast<f32>(u32(bits) << 16); }

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
DEVICE u32 to_halves(u32 dtype, f32 low, f32 high) {
    u32 pair;
    if (dtype == F16)
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}
DEVICE u16 to_bf16(f32 value) { return u16(to_halves(BF16, value, value)); }
#else
DEVICE u16 to_bf16(f32 value) {
    const u32 bits = bit_cast<u32>(value);
    return value != value ? u16(bits >> 16 | 0x40) : u16((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}
DEVICE u32 to_halves(u32 dtype, f32 low, f32 high) {
    return dtype == F16 ? to_f16(low) | u32(to_f16(high)) << 16
                        : to_bf16(low) | u32(to_bf16(high)) << 16;
}
#endif

// The low or the high half of a word.
DEVICE f32 from_halves(u32 dtype, u32 pair, bool is_high) {
    if (dtype == F16) return from_f16(u16(is_high ? pair >> 16 : pair));
    return bit_cast<f32>(is_high ? pair & 0xFFFF0000u : pair << 16);
}

// f8e4m3 has no infinity and one NaN of each sign. Below 2^-6 it counts in steps of 2^-9.
DEVICE f32 from_f8(u8 bits) {
    const u32 magnitude = bits & 0x7F;
    const f32 value =
        magnitude < 8 ? f32(magnitude) * 0x1p-9f
                      : bit_cast<f32>(magnitude == 0x7F ? 0x7FC00000u : (magnitude + 960) << 20);
    return bits & 0x80 ? -value : value;
}

// To the nearest, ties to even, and at most 448.
DEVICE u8 to_f8(f32 value) {
    const u32 sign = bit_cast<u32>(value) >> 24 & 0x80;
    const f32 magnitude = lesser(fabsf(value), 448.0f);
    const u32 bits = bit_cast<u32>(magnitude);
    // The last place of 2^14 is that step, so the addition rounds.
    const u32 small = bit_cast<u32>(magnitude + 0x1p14f) & 0xF;
    const u32 normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - 960;
    return u8(sign | (value != value ? 0x7F : magnitude < 0x1p-6f ? small : normal));
}

// An f32 that rounds to a half type as the value would: truncated, with its last bit set if
// inexact.
DEVICE f32 narrowed(f32 value) { return value; }
DEVICE f32 narrowed(f64 value) {
    const f64 back = f64(f32(value));
    const u32 truncated = bit_cast<u32>(f32(value)) - u32(fabs(back) > fabs(value));
    return bit_cast<f32>(truncated | u32(back != value));
}

template <class I> DEVICE f32 narrowed(I integer) {
    const bool negative = I(-1) < I(0) && i64(integer) < 0;
    const u64 magnitude = negative ? 0 - u64(integer) : u64(integer);
    const u64 excess = magnitude >> 53 ? magnitude & 0x7FF : 0;
    const f64 odd = f64((magnitude - excess) | u64(excess != 0) << 11);
    return narrowed(negative ? -odd : odd);
}

// An integer wraps into another; a float truncates and saturates, and NaN becomes 0.
template <class I, class V> DEVICE I to_integer(V value) {
    if (V(0.5) == V(0)) return I(value);
    const bool is_signed = I(-1) < I(0);
    const I most = I(~u64(0) >> (64 - 8 * sizeof(I) + is_signed));
    const I least = is_signed ? I(-most - 1) : I(0);
    return value != value ? I(0) : value <= V(least) ? least : value >= V(most) ? most : I(value);
}

// Elements of any dtype. The dtype is the same for a whole launch, so its branches never diverge.

DEVICE u32 size_of(u32 dtype) { return 0x211884112284ull >> (4 * dtype) & 0xF; }

template <class V> struct Pack {
    V at[PACK];
};
template <class S, int count> struct alignas(sizeof(S) * count < 16 ? sizeof(S) * count : 16) Run {
    S at[count];
};

// Half types move and convert in pairs.
template <int count, class V> DEVICE void load_halves(u64 address, u32 dtype, V *values) {
    if constexpr (count == 1) {
        values[0] = V(from_halves(dtype, *global<u16>(address), false));
    } else {
        const Run<u32, count / 2> run = *global<Run<u32, count / 2>>(address);
        UNROLL for (int i = 0; i < count; i++) values[i] =
            V(from_halves(dtype, run.at[i / 2], i % 2 != 0));
    }
}

template <int count, class V> DEVICE void store_halves(u64 address, u32 dtype, const V *values) {
    if constexpr (count == 1) {
        const f32 value = narrowed(values[0]);
        *global<u16>(address) = dtype == F16 ? to_f16(value) : to_bf16(value);
    } else {
        Run<u32, count / 2> run;
        UNROLL for (int i = 0; i < count; i += 2) run.at[i / 2] =
            to_halves(dtype, narrowed(values[i]), narrowed(values[i + 1]));
        *global<Run<u32, count / 2>>(address) = run;
    }
}

#define DTYPE_CASE(dtype, ...)                                                                     \
    case dtype:                                                                                    \
        if (OCCURS(PX_FIXED_DTYPES, dtype)) {                                                      \
            __VA_ARGS__;                                                                           \
        }                                                                                          \
        break;

// Reads `count` neighbours in accesses of up to 16 bytes.
template <int count, class V> DEVICE void load_run(u64 address, u32 dtype, V *values) {
#define LOAD(dtype, S, decode)                                                                     \
    DTYPE_CASE(dtype, const Run<S, count> run = *global<Run<S, count>>(address);                   \
               UNROLL for (int i = 0; i < count; i++) values[i] = V(decode(run.at[i])))
    switch (dtype) {
        LOAD(F32, f32, )
        LOAD(F64, f64, )
        DTYPE_CASE(F16, load_halves<count>(address, F16, values))
        DTYPE_CASE(BF16, load_halves<count>(address, BF16, values))
        LOAD(I8, i8, )
        LOAD(U8, u8, )
        LOAD(I32, i32, )
        LOAD(I64, i64, )
        LOAD(U64, u64, )
        LOAD(U16, u16, )
#if PX_F8 && PX_FLOAT
        LOAD(F8E4M3, u8, from_f8)
#endif
    default: LOAD(BOOL, u8, 0 !=)
    }
#undef LOAD
}

template <int count, class V> DEVICE void store_run(u64 address, u32 dtype, const V *values) {
#define STORE(dtype, S, encoded)                                                                   \
    DTYPE_CASE(                                                                                    \
        dtype, Run<S, count> run; UNROLL for (int i = 0; i < count; i++) {                         \
            const V value = values[i];                                                             \
            run.at[i] = encoded;                                                                   \
        } * global<Run<S, count>>(address) = run)
    switch (dtype) {
        STORE(F32, f32, f32(value))
        STORE(F64, f64, f64(value))
        DTYPE_CASE(F16, store_halves<count>(address, F16, values))
        DTYPE_CASE(BF16, store_halves<count>(address, BF16, values))
        STORE(I8, i8, to_integer<i8>(value))
        STORE(U8, u8, to_integer<u8>(value))
        STORE(I32, i32, to_integer<i32>(value))
        STORE(I64, i64, to_integer<i64>(value))
        STORE(U64, u64, to_integer<u64>(value))
        STORE(U16, u16, u16(value))
#if PX_F8
        STORE(F8E4M3, u8, to_f8(narrowed(value)))
#endif
        STORE(BOOL, u8, value != V(0))
    }
#undef STORE
}
#undef DTYPE_CASE

// The values that storing and loading would give.
DEVICE Pack<T> rounded_to(u32 dtype, Pack<T> pack) {
    if (dtype != F16 && dtype != BF16) return pack;
    UNROLL for (int i = 0; i < PACK; i += 2) {
        const u32 pair = to_halves(dtype, f32(pack.at[i]), f32(pack.at[i + 1]));
        pack.at[i] = T(from_halves(dtype, pair, false));
        pack.at[i + 1] = T(from_halves(dtype, pair, true));
    }
    return pack;
}

template <class V> INLINED_IF_FIXED V load_converted(u64 address, u32 dtype) {
    V value;
    load_run<1>(address, dtype, &value);
    return value;
}

template <class V> INLINED_IF_FIXED void store_converted(u64 address, u32 dtype, V value) {
    store_run<1>(address, dtype, &value);
}

template <class V> DEVICE bool is_native(u32 dtype) {
    const bool is_float = V(0.5) != V(0), is_signed = V(-1) < V(0);
    return dtype == (is_float         ? (sizeof(V) == 4 ? F32 : F64)
                     : sizeof(V) == 4 ? I32
                     : is_signed      ? I64
                                      : U64);
}
