// What the stand-in compiler puts before a kernel's source, so that g++ can build it.
#pragma once

#include <math.h>
#include <string.h>

#include "ptx.h"
#include "threads.h"

#define __device__
// A block's threads are fibers of one host thread, and blocks run one at a time.
#define __shared__ static
#define threadIdx (emulator_position->thread)
#define blockIdx (emulator_position->block)
#define gridDim (emulator_position->grid)

#ifdef EMULATED_CONSTANTS
#define PX_FIXED_KERNELS (emulator_position->kernels)
#define PX_FIXED_DTYPES (emulator_position->dtypes)
#define PX_FIXED_OPS (emulator_position->ops)
#endif

#define PX_ENTRY(name, Arguments, ...)                                                             \
    static void name##_body(const Arguments &a);                                                   \
    extern "C" const EmulatedKernel name = {sizeof(Arguments), PX_WARP, [](const void *bytes) {    \
                                                name##_body(*(const Arguments *)bytes);            \
                                            }};                                                    \
    static void name##_body(const Arguments &a)

inline void __syncthreads() { emulator_barrier(); }

// Each vendor has only its own spelling.
#if PX_HIP
inline int __shfl_xor(int value, int mask) { return emulator_shuffle_xor(value, mask); }
#else
inline int __shfl_xor_sync(unsigned, int value, int mask) {
    return emulator_shuffle_xor(value, mask);
}
inline unsigned __ballot_sync(unsigned, bool vote) { return emulator_ballot(vote); }
#endif

inline unsigned atomicCAS(unsigned *place, unsigned expected, unsigned value) {
    const unsigned found = *place;
    if (found == expected) *place = value;
    return found;
}

inline unsigned atomicAdd(unsigned *place, unsigned value) { return (*place += value) - value; }

inline unsigned atomicExch(unsigned *place, unsigned value) {
    const unsigned found = *place;
    *place = value;
    return found;
}

inline int atomicMin(int *place, int value) {
    const int found = *place;
    if (value < found) *place = value;
    return found;
}

// Each of the selector's four low digits picks one of the eight bytes of the two words.
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    const unsigned long long bytes = (unsigned long long)high << 32 | low;
    const auto pick = [&](int at) {
        return unsigned(bytes >> 8 * (selector >> 4 * at & 7) & 0xFF);
    };
    return pick(0) | pick(1) << 8 | pick(2) << 16 | pick(3) << 24;
}

inline float __fmul_rn(float a, float b) { return a * b; }

inline double cospi(double x) { return double(cosl(M_PIl * x)); }

inline void sincospi(double x, double *sine, double *cosine) {
    *sine = double(sinl(M_PIl * x));
    *cosine = cospi(x);
}

inline void sincospif(float x, float *sine, float *cosine) {
    *sine = float(sin(M_PI * x));
    *cosine = float(cos(M_PI * x));
}
