//! `c = a b'` for row-major `a` of (m, k), `b` of (n, k) and `c` of (m, n), `repeats` times.

/// Takes its thread count from `RAYON_NUM_THREADS`.
///
/// # Safety
/// The pointers must be valid for those shapes, and `c` must overlap neither factor.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn repeat_gemm(
    m: usize,
    n: usize,
    k: usize,
    a: *const f32,
    b: *const f32,
    c: *mut f32,
    repeats: usize,
) {
    let (factor_pitch, c_pitch) = (k as isize, n as isize);
    for _ in 0..repeats {
        // SAFETY: the strides stay inside the shapes that the caller vouches for.
        #[rustfmt::skip]
        unsafe {
            gemm::gemm(
                m, n, k,
                c, 1, c_pitch, false,
                a, 1, factor_pitch,
                b, factor_pitch, 1,
                0.0, 1.0, false, false, false,
                gemm::Parallelism::Rayon(0),
            )
        };
    }
}

/// Takes its thread count from `MATMUL_NUM_THREADS`.
///
/// # Safety
/// As for [`repeat_gemm`].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn repeat_matrixmultiply(
    m: usize,
    n: usize,
    k: usize,
    a: *const f32,
    b: *const f32,
    c: *mut f32,
    repeats: usize,
) {
    let (pitch, c_pitch) = (k as isize, n as isize);
    for _ in 0..repeats {
        // SAFETY: the strides stay inside the shapes that the caller vouches for.
        unsafe {
            matrixmultiply::sgemm(m, k, n, 1.0, a, pitch, 1, b, 1, pitch, 0.0, c, c_pitch, 1)
        };
    }
}
