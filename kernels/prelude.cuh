// What every kernel builds on, for CUDA and HIP alike. It includes no header, because a user's
// machine may have the vendor's libraries and no toolkit.
//
// The host defines PX_T (the type to compute in), PX_FLOAT (whether that is a float), PX_WARP (32
// or 64), PX_HIP, PX_F8 (whether operands may be f8e4m3), and PX_BYTES_<kernel>, the size that it
// gives the kernel's arguments. Attention also gets PX_HEAD (channels per block) and, for
// tensor cores, PX_TENSOR and PX_BF16.

typedef signed char i8;
typedef unsigned char u8;
typedef unsigned short u16;
typedef int i32;
typedef unsigned int u32;
typedef long long i64;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;
typedef PX_T T;

#define DEVICE __device__ inline __attribute__((always_inline))
#define OUTLINED __device__ inline __attribute__((noinline))
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

enum { BLOCK = 256, PACK = 4, MAX_AXES = 9 };

#ifndef PX_ENTRY
#define PX_ENTRY(name, Arguments, ...)                                                             \
    extern "C" __global__ void __launch_bounds__(__VA_ARGS__) name(const Arguments a)
#endif
#define CHECK_SIZE(name, Arguments)                                                                \
    static_assert(sizeof(Arguments) == PX_BYTES_##name, "the host's struct differs")
#define KERNEL(name, Arguments)                                                                    \
    CHECK_SIZE(name, Arguments);                                                                   \
    PX_ENTRY(name, Arguments, BLOCK)
// Leaves a multiprocessor the registers for that many blocks, of which one runs while another
// waits. On AMD's cards shared memory is the limit.
#if PX_HIP
#define RESIDENT_KERNEL(name, Arguments, blocks) KERNEL(name, Arguments)
#else
#define RESIDENT_KERNEL(name, Arguments, blocks)                                                   \
    CHECK_SIZE(name, Arguments);                                                                   \
    PX_ENTRY(name, Arguments, BLOCK, blocks)
#endif

// The ABI's dtypes, and one that only carries the bits of half types.
enum Dtype { F32, F64, F16, BF16, I8, U8, I32, I64, U64, BOOL, F8E4M3, U16 };

template <class To, class From> DEVICE To bit_cast(From from) {
    To to;
    memcpy(&to, &from, sizeof(To));
    return to;
}

// Operands come as numbers, which a compiler must take for addresses of any kind of memory. Those
// accesses are slower, and keep their order with the ones to shared memory. NVRTC 12.4 is not told:
// it aborts on assuming __isGlobal, and can loop for ever on __cvta_global_to_generic.
template <class V> DEVICE V *global(u64 address) {
#if defined(__HIP_DEVICE_COMPILE__)
    return (V *)(__attribute__((address_space(1))) V *)address;
#else
    return (V *)address;
#endif
}

template <class V> DEVICE V lesser(V a, V b) { return a <= b || a != a ? a : b; }
template <class V> DEVICE V greater(V a, V b) { return a >= b || a != a ? a : b; }
DEVICE u64 divide_up(u64 a, u64 b) { return (a + b - 1) / b; }

// The elements of a pack from `index` on that lie within the extent.
DEVICE u32 count_within(u64 index, u64 extent) {
    return index < extent ? u32(lesser(extent - index, u64(PACK))) : 0;
}

// Integers wrap, which C++ promises only for unsigned ones.
#if PX_FLOAT
typedef T Wrapping;
#else
template <int bytes> struct Unsigned {
    typedef u64 Type;
};
template <> struct Unsigned<4> {
    typedef u32 Type;
};
typedef Unsigned<sizeof(T)>::Type Wrapping;
#endif
DEVICE T plus(T a, T b) { return T(Wrapping(a) + Wrapping(b)); }
DEVICE T minus(T a, T b) { return T(Wrapping(a) - Wrapping(b)); }
DEVICE T times(T a, T b) { return T(Wrapping(a) * Wrapping(b)); }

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
DEVICE u16 to_bf16(f32 value) {
    const u32 bits = bit_cast<u32>(value);
    return value != value ? u16(bits >> 16 | 0x40) : u16((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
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

// One access of up to 16 bytes for `count` neighbours.
template <int count, class V> DEVICE void load_run(u64 address, u32 dtype, V *values) {
#define LOAD(dtype, S, decode)                                                                     \
    case dtype: {                                                                                  \
        const Run<S, count> run = *global<Run<S, count>>(address);                                 \
        UNROLL for (int i = 0; i < count; i++) values[i] = V(decode(run.at[i]));                   \
    } break;
    switch (dtype) {
        LOAD(F32, f32, )
        LOAD(F64, f64, )
        LOAD(F16, u16, from_f16)
        LOAD(BF16, u16, from_bf16)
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
    case dtype: {                                                                                  \
        Run<S, count> run;                                                                         \
        UNROLL for (int i = 0; i < count; i++) {                                                   \
            const V value = values[i];                                                             \
            run.at[i] = encoded;                                                                   \
        }                                                                                          \
        *global<Run<S, count>>(address) = run;                                                     \
    } break;
    switch (dtype) {
        STORE(F32, f32, f32(value))
        STORE(F64, f64, f64(value))
        STORE(F16, u16, to_f16(narrowed(value)))
        STORE(BF16, u16, to_bf16(narrowed(value)))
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

template <class V> OUTLINED V load_converted(u64 address, u32 dtype) {
    V value;
    load_run<1>(address, dtype, &value);
    return value;
}

template <class V> OUTLINED void store_converted(u64 address, u32 dtype, V value) {
    store_run<1>(address, dtype, &value);
}

template <class V> DEVICE bool is_native(u32 dtype) {
    const bool is_float = V(0.5) != V(0), is_signed = V(-1) < V(0);
    return dtype == (is_float         ? (sizeof(V) == 4 ? F32 : F64)
                     : sizeof(V) == 4 ? I32
                     : is_signed      ? I64
                                      : U64);
}

// Evenly spaced elements. An absent operand has the address 0.
struct Strip {
    u64 address;
    u64 stride;
    u32 dtype;

    DEVICE explicit operator bool() const { return address != 0; }
    DEVICE u64 locate(u64 index) const { return address + index * stride * size_of(dtype); }

    template <class V = T> DEVICE V get(u64 index = 0) const {
        return is_native<V>(dtype) ? *global<V>(locate(index))
                                   : load_converted<V>(locate(index), dtype);
    }

    template <class V> DEVICE void set(u64 index, V value) const {
        if (is_native<V>(dtype))
            *global<V>(locate(index)) = value;
        else
            store_converted(locate(index), dtype, value);
    }

    DEVICE bool is_run(u64 index, u32 count) const {
        return stride == 1 && count == PACK &&
               (locate(index) & (lesser(PACK * size_of(dtype), 16u) - 1)) == 0;
    }

    // `count` elements from `index`; the rest of the pack is 0.
    template <class V = T> DEVICE Pack<V> load(u64 index, u32 count) const {
        Pack<V> pack;
        if (is_run(index, count)) {
            load_run<PACK>(locate(index), dtype, pack.at);
        } else {
            UNROLL for (u32 i = 0; i < PACK; i++) pack.at[i] = i < count ? get<V>(index + i) : V(0);
        }
        return pack;
    }

    template <class V> DEVICE void store(u64 index, u32 count, Pack<V> pack) const {
        if (is_run(index, count)) {
            store_run<PACK>(locate(index), dtype, pack.at);
        } else {
            UNROLL for (u32 i = 0; i < PACK; i++) if (i < count) set(index + i, pack.at[i]);
        }
    }

    DEVICE void write(bool accumulates, u64 index, u32 count, Pack<T> pack) const {
        if (accumulates) {
            const Pack<T> present = load(index, count);
            UNROLL for (int i = 0; i < PACK; i++) pack.at[i] = plus(present.at[i], pack.at[i]);
        }
        store(index, count, pack);
    }
};

// Declares a pack whose element `i` is the expression.
#define PACK_OF(name, ...)                                                                         \
    Pack<T> name;                                                                                  \
    UNROLL for (u32 i = 0; i < PACK; i++) name.at[i] = (__VA_ARGS__)

// Axes from the innermost outward. Axis 0 runs along a strip, and the others number the strips.
struct Shape {
    u64 extents[MAX_AXES];
    u64 strips;
    u64 rank;

    DEVICE u64 length() const { return extents[0]; }
    DEVICE u64 packs_per_strip() const { return divide_up(length(), PACK); }
    DEVICE u32 count_from(u64 index) const { return u32(lesser(length() - index, u64(PACK))); }
};

struct Operand {
    u64 address;
    u64 strides[MAX_AXES];
    u64 dtype;

    DEVICE Strip strip(const Shape &shape, u64 number) const {
        u64 offset = 0;
        ROLLED for (u32 axis = 1; axis < shape.rank; axis++) {
            const u64 rest = axis + 1 < shape.rank ? number / shape.extents[axis] : 0;
            offset += (number - rest * shape.extents[axis]) * strides[axis];
            number = rest;
        }
        return {address + offset * size_of(u32(dtype)), strides[0], u32(dtype)};
    }
};

// Where a pack lies in a shape.
struct Place {
    u64 strip;
    u64 index;
    u32 count;

    DEVICE Place(const Shape &shape, u64 pack) {
        strip = shape.strips > 1 ? pack / shape.packs_per_strip() : 0;
        index = (pack - strip * shape.packs_per_strip()) * PACK;
        count = shape.count_from(index);
    }
};

DEVICE u64 thread_number() { return u64(blockIdx.x) * BLOCK + threadIdx.x; }
DEVICE u64 thread_count() { return u64(gridDim.x) * BLOCK; }

template <class Visit> DEVICE void for_packs(const Shape &shape, Visit visit) {
    const u64 packs = shape.strips * shape.packs_per_strip();
    for (u64 pack = thread_number(); pack < packs; pack += thread_count())
        visit(Place(shape, pack));
}

// Threads that work together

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
        for (u64 index = lane * PACK; index < shape.length(); index += width * PACK) {
            visit(index, shape.count_from(index));
        }
    }

    // Over a strip, of the pack that `terms` gives for each (index, count). Rounding errors are
    // carried along, so a long strip is as accurate as a short one.
    template <class Terms> DEVICE T sum_packs(const Shape &shape, Terms terms) const {
        T total = 0, lost = 0;
        for_packs(shape, [&](u64 index, u32 count) {
            const Pack<T> pack = terms(index, count);
            T part = 0;
            UNROLL for (u32 i = 0; i < PACK; i++) part += i < count ? pack.at[i] : T(0);
            const T next = total + part;
            lost += (total - next) + part;
            total = next;
        });
        return sum(total - total == 0 ? total + lost : total);
    }
};

// An idle group still runs, on task 0, so that it can take part in the block's barriers.
template <class Visit> DEVICE void for_groups(u64 tasks, u32 width, Visit visit) {
    const u32 per_block = BLOCK / width;
    for (u64 first = u64(blockIdx.x) * per_block; first < tasks;
         first += u64(gridDim.x) * per_block) {
        const u64 task = first + threadIdx.x / width;
        visit(Group{task < tasks ? task : 0, task < tasks, width, threadIdx.x % width});
    }
}

// The first fault in the data since the host last looked. While it stands, no update is applied.
struct Fault {
    enum Kind {
        NONE,
        ZERO_DIVISOR,
        ROW_INDEX,
        CLASS,
        LOSS,
        GRADIENT,
        TABLE_ROW,
        TOKEN,
        POSITION,
        LENGTH,
        GROWING_MAMBA,
        GROWING_RWKV,
        DQN_ACTION,
        POLICY_GRADIENT_ACTION,
        PPO_ACTION,
        NO_DISTRIBUTION
    };
    u32 kind;
    u32 is_unsigned;
    u64 value;
    u64 limit;

    DEVICE void raise(Kind new_kind, u64 new_value = 0, u64 new_limit = 0,
                      bool new_is_unsigned = false) {
        if (atomicCAS(&kind, 0u, u32(new_kind)) != 0) return;
        value = new_value;
        limit = new_limit;
        is_unsigned = new_is_unsigned;
    }
};
