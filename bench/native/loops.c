#include "loops.h"

px_status repeat_gemm(gemm_function gemm, px_blas *blas, const px_tensor *a, const px_tensor *b,
                      const px_tensor *c, size_t repeats) {
    px_status status = PX_OK;
    for (size_t i = 0; i < repeats && status == PX_OK; i++) status = gemm(blas, 1, a, b, 0, c);
    return status;
}

px_status repeat_predict(predict_function predict, px_model *model, const px_tensor *input,
                         const px_tensor *output, size_t repeats) {
    px_status status = PX_OK;
    for (size_t i = 0; i < repeats && status == PX_OK; i++) {
        status = predict(model, input, 1, output, 1);
    }
    return status;
}
