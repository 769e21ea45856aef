// What every kernel builds on, for CUDA and HIP alike, with dtypes.cuh, strips.cuh and groups.cuh.
// None includes a header, because a user's machine may have the vendor's libraries and no toolkit.
//
// The host defines PX_T (the type to compute in), PX_FLOAT (whether that is a float), PX_WARP (32
// or 64), PX_HIP, PX_F8 (whether operands may be f8e4m3), and PX_BYTES_<kernel>, the size that it
// gives the kernel's arguments. PX_PACK is the number of neighbours that a thread takes at a time.
// Attention also gets PX_HEAD (channels per block) and, for tensor cores, PX_TENSOR and PX_BF16.
//
// A streaming kernel (PX_STREAMING) is limited by memory, and only if it spends few instructions on
// each byte. It is written for any dtype, op and strides, and is then specialized for one launch:
//   PX_FIXED_WORDS    FIX(index, value) for each word of the arguments that is a constant
//   PX_FIXED_KERNELS  a bit for each kernel that is wanted, by PX_NUMBER_<kernel>
//   PX_FIXED_DTYPES   a bit for each dtype that occurs, and PX_FIXED_OPS for each op
// The words alone would give the same code. The masks keep the other cases from the optimizer,
// which would spend seconds on them.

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

enum { BLOCK = 256, PACK = PX_PACK, MAX_AXES = 9 };

#ifndef PX_FIXED_KERNELS
#define PX_FIXED_KERNELS ~0u
#define PX_FIXED_DTYPES ~0u
#define PX_FIXED_OPS ~0u
#endif
#define OCCURS(mask, number) (((mask) >> (number) & 1) != 0)

// Constants only reach code that is inlined, and arguments that are indexed by constants.
#ifdef PX_FIXED_WORDS
#define INLINED_IF_FIXED DEVICE
#define UNROLL_IF_FIXED UNROLL
#define FOUR_AT_ONCE_IF_FIXED _Pragma("unroll 4")
#else
#define INLINED_IF_FIXED OUTLINED
#define UNROLL_IF_FIXED ROLLED
#define FOUR_AT_ONCE_IF_FIXED ROLLED
#endif

template <class Arguments> DEVICE Arguments with_constants(const Arguments &given) {
    Arguments arguments = given;
#ifdef PX_FIXED_WORDS
#define FIX(index, value)                                                                          \
    {                                                                                              \
        const u64 word = value;                                                                    \
        memcpy((u8 *)&arguments + sizeof word * (index), &word, sizeof word);                      \
    }
    PX_FIXED_WORDS
#undef FIX
#endif
    return arguments;
}

#ifndef PX_ENTRY
#define PX_ENTRY(name, Arguments, ...)                                                             \
    extern "C" __global__ void __launch_bounds__(__VA_ARGS__) name(const Arguments a)
#endif

// With PX_OVERLAPS, a kernel may start while the one before it still runs, which hides the time
// that a launch takes. It must not read or write memory before this call returns.
DEVICE void wait_for_previous_kernel() {
#if defined(__CUDA_ARCH__) && PX_OVERLAPS
    asm volatile("griddepcontrol.launch_dependents;");
    asm volatile("griddepcontrol.wait;" : : : "memory");
#endif
}

// In a kernel's body, `a` is its arguments. A streaming kernel has them with their constants, and
// must use `given` for an array whose index is not constant.
#if PX_STREAMING
#define RUN_KERNEL(name)                                                                           \
    if (OCCURS(PX_FIXED_KERNELS, PX_NUMBER_##name)) run_##name(with_constants(a), a)
#else
#define RUN_KERNEL(name) run_##name(a, a)
#endif
#define DEFINE_KERNEL(name, Arguments, waits, ...)                                                 \
    static_assert(sizeof(Arguments) == PX_BYTES_##name, "the host's struct differs");              \
    DEVICE void run_##name(const Arguments &a, const Arguments &given);                            \
    PX_ENTRY(name, Arguments, __VA_ARGS__) {                                                       \
        if (waits) wait_for_previous_kernel();                                                     \
        RUN_KERNEL(name);                                                                          \
    }                                                                                              \
    DEVICE void run_##name(const Arguments &a, const Arguments &given)

// These bounds leave a multiprocessor the registers for that many blocks, of which one runs while
// another waits. On AMD's cards shared memory is the limit.
#if PX_HIP
#define RESIDENT(blocks) BLOCK
#else
#define RESIDENT(blocks) BLOCK, blocks
#endif
#define KERNEL(name, Arguments) DEFINE_KERNEL(name, Arguments, true, BLOCK)
#define RESIDENT_KERNEL(name, Arguments, blocks)                                                   \
    DEFINE_KERNEL(name, Arguments, true, RESIDENT(blocks))
// Its body calls `wait_for_previous_kernel` itself, after it has asked the cache for some data.
#define PREFETCHING_KERNEL(name, Arguments, blocks)                                                \
    DEFINE_KERNEL(name, Arguments, false, RESIDENT(blocks))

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

// Streaming kernels are compiled without contraction, so that all forms of one give the same bits.
DEVICE f32 mul_add(f32 a, f32 b, f32 c) { return fmaf(a, b, c); }
DEVICE f64 mul_add(f64 a, f64 b, f64 c) { return fma(a, b, c); }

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
