// A tour of buffers, views and ops.

#include <math.h>
#include <pulsatrix.h>
#include <stdio.h>

#include "support/check.h"
#include "support/flags.h"

enum { MAX_SHOWN = 6 };

static px_tensor matrix(px_device *device, px_dtype dtype, int64_t rows, int64_t columns) {
    px_tensor tensor;
    CHECK(px_tensor_alloc(device, dtype, 2, (int64_t[]){rows, columns}, &tensor));
    return tensor;
}

// Prints an f32 matrix, and fails unless it holds what it should.
static void show(const char *title, const px_tensor *tensor, const float expected[MAX_SHOWN]) {
    float values[MAX_SHOWN];
    const size_t count = (size_t)(tensor->shape[0] * tensor->shape[1]);
    CHECK(px_tensor_read(tensor, values, count * sizeof *values));
    printf("%-22s", title);
    for (size_t i = 0; i < count; i++) {
        printf(" %8.4f", values[i]);
        EXPECT(fabsf(values[i] - expected[i]) < 1e-4F);
    }
    putchar('\n');
}

int main(int argc, char **argv) {
    px_device *device;
    CHECK(px_device_open(parse_device_flag(argc, argv), NULL, &device));

    // A tensor is a plain struct that views a buffer on a device.
    const float values[MAX_SHOWN] = {1, 2, 3, 4, 5, 6};
    const px_tensor x = matrix(device, PX_DTYPE_F32, 2, 3);
    CHECK(px_tensor_write(&x, values, sizeof values));
    show("x", &x, values);

    // Slices and transposes are other views of the same buffer, and every op takes them.
    px_tensor first_row, transposed;
    CHECK(px_view_slice(&x, 0, 0, 1, &first_row));
    CHECK(px_view_transpose(&x, 0, 1, &transposed));
    show("x transposed", &transposed, (float[MAX_SHOWN]){1, 4, 2, 5, 3, 6});

    // The caller provides each output. Inputs broadcast, and an elementwise op may work in place.
    const px_tensor y = matrix(device, PX_DTYPE_F32, 2, 3);
    CHECK(px_binary(device, PX_BINARY_MUL, &x, &first_row, &y));
    show("y = x * first row", &y, (float[MAX_SHOWN]){1, 4, 9, 4, 10, 18});
    CHECK(px_binary_scalar(device, PX_BINARY_SUB, &y, px_scalar_f64(5), &y));
    CHECK(px_unary(device, PX_UNARY_RELU, &y, &y));
    show("relu(y - 5)", &y, (float[MAX_SHOWN]){0, 0, 4, 0, 5, 13});

    // Ops on rows.
    const px_tensor per_row = matrix(device, PX_DTYPE_F32, 2, 1);
    CHECK(px_reduce(device, PX_REDUCE_SUM, &x, -1, &per_row));
    show("sums of x's rows", &per_row, (float[MAX_SHOWN]){6, 15});
    CHECK(px_softmax(device, &x, -1, &y));
    show("softmax(x)", &y,
         (float[MAX_SHOWN]){.09003F, .24473F, .66524F, .09003F, .24473F, .66524F});
    CHECK(px_layer_norm(device, &x, NULL, NULL, 1e-5, &y, NULL, NULL));
    show("layer_norm(x)", &y, (float[MAX_SHOWN]){-1.22474F, 0, 1.22474F, -1.22474F, 0, 1.22474F});

    // A comparison writes bool, and a copy casts between any dtypes.
    const px_tensor mask = matrix(device, PX_DTYPE_BOOL, 2, 3);
    CHECK(px_compare(device, PX_COMPARE_GT, &x, &first_row, &mask));
    CHECK(px_copy(&mask, &y));
    show("x > first row", &y, (float[MAX_SHOWN]){0, 0, 0, 1, 1, 1});

    // Products go through a BLAS handle.
    px_blas *blas;
    CHECK(px_blas_create(device, NULL, &blas));
    const px_tensor product = matrix(device, PX_DTYPE_F32, 2, 2);
    CHECK(px_blas_gemm(blas, 1, &x, &transposed, 0, &product));
    show("x times x transposed", &product, (float[MAX_SHOWN]){14, 32, 32, 77});

    // A bad call returns a status, leaves a message and writes nothing.
    EXPECT(px_blas_gemm(blas, 1, &x, &x, 0, &product) == PX_ERROR_SHAPE);
    printf("refused: %s\n", px_last_error());
    show("the product, as before", &product, (float[MAX_SHOWN]){14, 32, 32, 77});

    // So does a handle that has been freed.
    CHECK(px_buffer_free(x.buffer));
    EXPECT(px_unary(device, PX_UNARY_EXP, &x, &y) == PX_ERROR_HANDLE);
    printf("refused: %s\n", px_last_error());

    // Handles can be freed in any order: the device lasts as long as its children need it.
    CHECK(px_device_free(device));
    CHECK(px_blas_free(blas));
    CHECK(px_buffer_free(product.buffer));
    CHECK(px_buffer_free(mask.buffer));
    CHECK(px_buffer_free(per_row.buffer));
    CHECK(px_buffer_free(y.buffer));
    return 0;
}
