// The instructions of sm_80 and later that the tensor-core kernels use, for the half type that
// PX_BF16 selects. tests/emulator/ptx.h has a twin of each.
#ifdef __CUDA_ARCH__

#if PX_BF16
#define HALF "bf16"
#else
#define HALF "f16"
#endif

// sums (16 x 8) += left (16 x 16) right (16 x 8), each spread over the warp.
DEVICE void ptx_mma(f32 (&sums)[4], const u32 (&left)[4], u32 right0, u32 right1) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." HALF "." HALF ".f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                 : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right0),
                   "r"(right1));
}

// Four matrices of 8 x 8 from shared memory. Each lane names one of their rows.
DEVICE void ptx_ldmatrix(u32 (&out)[4], const void *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(u32(__cvta_generic_to_shared(row)))
                 : "memory");
}

DEVICE void ptx_ldmatrix_trans(u32 (&out)[4], const void *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(u32(__cvta_generic_to_shared(row)))
                 : "memory");
}

// Starts to fill 16 bytes of shared memory with `bytes` of global memory, and zeros after them.
DEVICE void ptx_cp_async(void *shared, u64 address, u32 bytes) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(u32(__cvta_generic_to_shared(shared))), "l"(address), "r"(bytes)
                 : "memory");
}

// For this thread's copies.
DEVICE void ptx_cp_async_wait_all() { asm volatile("cp.async.wait_all;" : : : "memory"); }

DEVICE u32 ptx_cvt_pair(f32 high, f32 low) {
    u32 pair;
    asm("cvt.rn." HALF "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

DEVICE f32 ptx_ex2(f32 x) {
    f32 power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
    return power;
}

#undef HALF
#endif
