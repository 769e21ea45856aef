// The instructions that the tensor-core kernels use, for the half type that PX_BF16 selects: first
// those of sm_80 and later, then those of sm_90a. tests/emulator/ptx.h has a twin of each.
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

// Closes a group of this thread's copies, which may be empty.
DEVICE void ptx_cp_async_commit() { asm volatile("cp.async.commit_group;" : : : "memory"); }

// Waits until at most the `pending` latest groups are incomplete.
template <i32 pending> DEVICE void ptx_cp_async_wait() {
    asm volatile("cp.async.wait_group %0;" : : "n"(pending) : "memory");
}

// For a value on which the warp agrees. The compiler can then keep it in a uniform register.
DEVICE i32 ptx_uniform(i32 value) { return __shfl_sync(0xFFFFFFFFu, value, 0); }

// Computes `base + a * b` in one instruction, which the compiler would otherwise split into shifts
// and sums.
DEVICE u64 ptx_mad_wide(u32 a, u32 b, u64 base) {
    u64 sum;
    asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(sum) : "r"(a), "r"(b), "l"(base));
    return sum;
}

DEVICE void ptx_prefetch_l2(u64 address) {
    asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
}

DEVICE void ptx_sync_warp() { __syncwarp(); }

// Unlike __syncthreads, warps may reach this barrier at different places in the code.
DEVICE void ptx_barrier() { asm volatile("bar.sync 1, %0;" : : "n"(i32(BLOCK)) : "memory"); }

// The address of a variable in shared memory, for descriptors. The shuffle separates it from the
// threads' own addresses, and ptxas then computes the descriptors in uniform registers.
template <class Variable> DEVICE u32 ptx_shared_address(const Variable &variable) {
    return ptx_uniform(u32(__cvta_generic_to_shared(&variable)) % (1 << 18) + threadIdx.x % 32);
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Makes this thread's writes to shared memory visible to wgmma.
DEVICE void ptx_fence_proxy_async() {
    asm volatile("fence.proxy.async.shared::cta;" : : : "memory");
}

// Must come between other accesses to a register and a wgmma that uses it.
DEVICE void ptx_wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" : : : "memory"); }

DEVICE void ptx_wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" : : : "memory"); }

template <i32 pending> DEVICE void ptx_wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(pending) : "memory");
}

// Keeps the compiler from moving accesses to a register across a fence or a wait.
DEVICE void ptx_pin(f32 &x) { asm volatile("" : "+f"(x) : : "memory"); }
DEVICE void ptx_pin(u32 &x) { asm volatile("" : "+r"(x) : : "memory"); }

#define SUMS_8(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define SUMS_32(i) SUMS_8(i), SUMS_8(i + 1), SUMS_8(i + 2), SUMS_8(i + 3)
#define SUMS_64(i) SUMS_32(i), SUMS_32(i + 4)
#define SUMS_128(i) SUMS_64(i), SUMS_64(i + 8)
#define PLACES_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define PLACES_64                                                                                  \
    PLACES_32 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define PLACES_128                                                                                 \
    PLACES_64 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"   \
              ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define WGMMA(n, adds, operands)                                                                   \
    "{ .reg .pred adds; setp.ne.b32 adds, %" #adds ", 0; wgmma.mma_async.sync.aligned.m64n" #n     \
    "k16.f32." HALF "." HALF " {" PLACES_##n "}, " operands "; }"

// Starts sums (64 x n) = left (64 x 16) right (16 x n), or += if `adds`, in a warpgroup. `right` is
// the descriptor of a matrix in shared memory, whose rows there are its columns unless it is
// `transposed`. `left` is another descriptor, or registers as for mma. The numbers after `n` are
// those of the operands that follow the sums.
#define DEFINE_WGMMA(n, a, b, c, d, e, f, g)                                                       \
    template <bool transposed>                                                                     \
    DEVICE void ptx_wgmma(f32(&sums)[n / 8][4], const u32(&left)[4], u64 right, bool adds) {       \
        asm volatile(                                                                              \
            WGMMA(n, a, "{%" #d ", %" #e ", %" #f ", %" #g "}, %" #c ", adds, 1, 1, %" #b)         \
            : SUMS_##n(0)                                                                          \
            : "r"(u32(adds)), "n"(i32(transposed)), "l"(right), "r"(left[0]), "r"(left[1]),        \
              "r"(left[2]), "r"(left[3]));                                                         \
    }                                                                                              \
    template <bool transposed>                                                                     \
    DEVICE void ptx_wgmma(f32(&sums)[n / 8][4], u64 left, u64 right, bool adds) {                  \
        asm volatile(WGMMA(n, a, "%" #d ", %" #c ", adds, 1, 1, 0, %" #b)                          \
                     : SUMS_##n(0)                                                                 \
                     : "r"(u32(adds)), "n"(i32(transposed)), "l"(right), "l"(left));               \
    }
DEFINE_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
DEFINE_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
DEFINE_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)

#endif

#undef HALF
#endif
