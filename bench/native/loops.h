// Repeats calls that are too short to time from Python. Each loop is handed the library's function,
// so that it serves whichever library file the benchmark has loaded.
#ifndef LOOPS_H
#define LOOPS_H

#include <pulsatrix.h>

typedef px_status (*binary_function)(px_device *, px_binary_op, const px_tensor *,
                                     const px_tensor *, const px_tensor *);
typedef px_status (*gemm_function)(px_blas *, double, const px_tensor *, const px_tensor *, double,
                                   const px_tensor *);

px_status repeat_binary(binary_function binary, px_device *device, px_binary_op op,
                        const px_tensor *a, const px_tensor *b, const px_tensor *out,
                        size_t repeats);

px_status repeat_gemm(gemm_function gemm, px_blas *blas, const px_tensor *a, const px_tensor *b,
                      const px_tensor *c, size_t repeats);

#endif
