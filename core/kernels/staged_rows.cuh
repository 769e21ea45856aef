// The left factor of a product with few rows, as a block keeps it in shared memory.

// The most values that it can have as floats, and as integers.
enum { STAGED_FLOATS = 8192, STAGED_INTEGERS = 14336 };
// The neighbours in a row that a thread multiplies at a time.
enum { STEP = 8 };

typedef Run<f32, STEP> Step;

DEVICE Step load_step(Strip row, u32 column) {
    Step step;
    UNROLL for (u32 first = 0; first < STEP; first += PACK) {
        const Pack<T> pack = row.load(column + first, PACK);
        UNROLL for (u32 i = 0; i < PACK; i++) step.at[first + i] = pack.at[i];
    }
    return step;
}

// Adds two signed 16-bit integers times the low or the high two of four unsigned bytes.
DEVICE i32 add_products(i32 sum, u32 pair, u32 bytes, bool is_high) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 610
    if (is_high)
        asm("dp2a.hi.s32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(pair), "r"(bytes));
    else
        asm("dp2a.lo.s32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(pair), "r"(bytes));
    return sum;
#else
    const u32 two = is_high ? bytes >> 16 : bytes;
    return sum + short(pair) * i32(two & 0xFF) + short(pair >> 16) * i32(two >> 8 & 0xFF);
#endif
}

// Neighbours as 16-bit integers times one power of two, which is NaN if any of them is not finite.
struct Integers {
    enum { COUNT = 2 * STEP };
    Run<u32, COUNT / 2> pairs;
    struct alignas(8) Summary {
        f32 scale;
        i32 sum;
    } summary;

    static DEVICE Integers of(Step first, Step second) {
        const auto value = [&](u32 i) {
            return i < STEP ? first.at[i % STEP] : second.at[i % STEP];
        };
        u32 largest = bit_cast<u32>(0x1p-112f);
        UNROLL for (u32 i = 0; i < COUNT; i++) largest =
            greater(largest, bit_cast<u32>(value(i)) & 0x7FFFFFFF);
        // A value that would round up to 2^15 counts as the next power of two.
        const u32 exponent = (largest + 0x100) >> 23;
        const f32 inverse = bit_cast<f32>((127 + 127 + 14 - exponent) << 23), rounder = 0x1.8p23f;
        Integers all{{},
                     {bit_cast<f32>(exponent >= 0xFF ? 0x7FC00000u : (exponent - 14) << 23), 0}};
        UNROLL for (u32 i = 0; i < COUNT / 2; i++) {
            // The last place of `rounder` is 1, so its low bits become the integer.
            all.pairs.at[i] =
                __byte_perm(bit_cast<u32>(mul_add(value(2 * i), inverse, rounder)),
                            bit_cast<u32>(mul_add(value(2 * i + 1), inverse, rounder)), 0x5410);
            all.summary.sum = add_products(all.summary.sum, all.pairs.at[i], 0x0101, false);
        }
        return all;
    }
};

union alignas(16) Stage {
    // Each group is padded, so that those of a warp lie in different banks.
    f32 floats[STAGED_FLOATS + STAGED_FLOATS / 8];
    struct {
        Run<u32, Integers::COUNT / 2> pairs[STAGED_INTEGERS / Integers::COUNT];
        Integers::Summary summaries[STAGED_INTEGERS / Integers::COUNT];
    } integers;

    DEVICE f32 *at(u32 position) { return floats + position + position / GROUP * 4; }

    DEVICE void store(u32 position, const Integers &own) {
        integers.pairs[position / Integers::COUNT] = own.pairs;
        integers.summaries[position / Integers::COUNT] = own.summary;
    }
    DEVICE Integers load(u32 position) const {
        return {integers.pairs[position / Integers::COUNT],
                integers.summaries[position / Integers::COUNT]};
    }
};

DEVICE Stage &stage() {
    __shared__ Stage stage;
    return stage;
}
