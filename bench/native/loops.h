// Repeats calls that are too short to time from Python. Each loop is handed the library's function,
// so that it serves whichever library file the benchmark has loaded.
#ifndef LOOPS_H
#define LOOPS_H

#include <pulsatrix.h>

typedef px_status (*gemm_function)(px_blas *, double, const px_tensor *, const px_tensor *, double,
                                   const px_tensor *);
typedef px_status (*predict_function)(px_model *, const px_tensor *, size_t, const px_tensor *,
                                      size_t);

px_status repeat_gemm(gemm_function gemm, px_blas *blas, const px_tensor *a, const px_tensor *b,
                      const px_tensor *c, size_t repeats);

px_status repeat_predict(predict_function predict, px_model *model, const px_tensor *input,
                         const px_tensor *output, size_t repeats);

#endif
