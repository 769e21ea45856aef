// The twins of the instructions in core/kernels/ptx.cuh, which only NVIDIA's cards have.
#pragma once

#include "threads.h"

#if !PX_HIP

inline void ptx_mma(float (&sums)[4], const unsigned (&left)[4], unsigned right0, unsigned right1) {
    const unsigned right[] = {right0, right1};
    emulator_mma(PX_BF16, sums, left, right);
}

inline void ptx_ldmatrix(unsigned (&out)[4], const void *row) {
    emulator_ldmatrix(false, out, row);
}

inline void ptx_ldmatrix_trans(unsigned (&out)[4], const void *row) {
    emulator_ldmatrix(true, out, row);
}

inline void ptx_cp_async(void *shared, unsigned long long global, unsigned bytes) {
    emulator_cp_async(shared, reinterpret_cast<const void *>(global), bytes);
}

inline void ptx_cp_async_wait_all() { emulator_cp_async_wait_all(); }

inline unsigned ptx_cvt_pair(float high, float low) {
    return emulator_cvt_pair(PX_BF16, high, low);
}

inline float ptx_ex2(float x) { return emulator_ex2(x); }

#endif
