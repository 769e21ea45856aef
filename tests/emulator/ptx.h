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

inline void ptx_cp_async_commit() { emulator_cp_async_commit(); }

template <int pending> void ptx_cp_async_wait() { emulator_cp_async_wait(pending); }

inline int ptx_uniform(int value) { return emulator_uniform(value); }

inline unsigned long long ptx_mad_wide(unsigned a, unsigned b, unsigned long long base) {
    return base + static_cast<unsigned long long>(a) * b;
}

// Only a hint, but its address must be readable.
inline void ptx_prefetch_l2(unsigned long long address) {
    (void)*reinterpret_cast<const volatile char *>(address);
}

inline void ptx_sync_warp() { emulator_ballot(true); }

inline void ptx_barrier() { emulator_barrier(); }

template <class Variable> unsigned ptx_shared_address(const Variable &variable) {
    return emulator_shared_address(&variable, sizeof variable);
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

inline void ptx_fence_proxy_async() { emulator_fence_proxy_async(); }

inline void ptx_wgmma_fence() { emulator_wgmma_fence(); }

inline void ptx_wgmma_commit() { emulator_wgmma_commit(); }

template <int pending> void ptx_wgmma_wait() { emulator_wgmma_wait(pending); }

template <class Register> void ptx_pin(Register &) {}

template <bool transposed, unsigned blocks>
void ptx_wgmma(float (&sums)[blocks][4], const unsigned (&left)[4], unsigned long long right,
               bool adds) {
    emulator_wgmma({PX_BF16, transposed, adds, 8 * blocks, sums[0], left, 0, right});
}

template <bool transposed, unsigned blocks>
void ptx_wgmma(float (&sums)[blocks][4], unsigned long long left, unsigned long long right,
               bool adds) {
    emulator_wgmma({PX_BF16, transposed, adds, 8 * blocks, sums[0], nullptr, left, right});
}

#endif

inline unsigned ptx_cvt_pair(float high, float low) {
    return emulator_cvt_pair(PX_BF16, high, low);
}

inline float ptx_ex2(float x) { return emulator_ex2(x); }

#endif
