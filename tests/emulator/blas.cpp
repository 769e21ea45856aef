// cuBLASLt, and hipBLAS with its rocBLAS, over one plain column-major product.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>

#include "machine.h"

size_t Matrix::element_bytes() const {
    return type == f64 ? 8 : type == f32 ? 4 : type == f8 ? 1 : 2;
}

namespace {

constexpr int BLAS_ALLOC_FAILED = 3;
constexpr int BLAS_INVALID_VALUE = 7;
constexpr int BLAS_EXECUTION_FAILED = 13;
constexpr int BLAS_NOT_SUPPORTED = 15;
constexpr int HIPBLAS_ALLOC_FAILED = 2;
constexpr int ROCBLAS_MEMORY_ERROR = 5;
constexpr int ROCBLAS_INTERNAL_ERROR = 6;

template <class To, class From> To reinterpret(From from) {
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}

double from_f8(uint8_t bits) {
    const int exponent = bits >> 3 & 15, fraction = bits & 7;
    if (exponent == 15 && fraction == 7) return NAN;
    const double magnitude =
        exponent == 0 ? std::ldexp(fraction, -9) : std::ldexp(8 + fraction, exponent - 10);
    return bits >> 7 ? -magnitude : magnitude;
}

// Beside f8 factors, that of an f32 result is bf16.
Matrix::Type bias_type(const Product &p) {
    return p.a.type == Matrix::f8 && p.d.type == Matrix::f32 ? Matrix::bf16 : p.d.type;
}

int64_t index_of(const Matrix &matrix, int64_t product, int64_t row, int64_t col) {
    return product * matrix.batch_stride +
           (matrix.transposed ? col + row * matrix.leading : row + col * matrix.leading);
}

double scale_or_one(const float *scale) { return scale ? *scale : 1; }

// The tanh form, as the manual gives it. `index` is that of the element in GELU's input.
double with_gelu(const Product &p, int64_t index, double sum) {
    if (p.gelu == Product::Gelu::none) return sum;
    const bool is_forward = p.gelu == Product::Gelu::forward;
    if (is_forward && p.gelu_input) write_element(p.d.type, p.gelu_input, index, sum);
    const double x = is_forward ? sum : read_element(p.d.type, p.gelu_input, index);
    const double root = std::sqrt(2 / M_PI), wave = std::tanh(root * (x + 0.044715 * x * x * x));
    if (is_forward) return 0.5 * x * (1 + wave);
    return sum * 0.5 * (1 + wave + x * (1 - wave * wave) * root * (1 + 3 * 0.044715 * x * x));
}

void compute(const Product &p) {
    const int64_t depth = p.a.transposed ? p.a.rows : p.a.cols;
    const double alpha = p.alpha * scale_or_one(p.scales[0]) * scale_or_one(p.scales[1]);
    for (int64_t product = 0; product < p.batch; product++) {
        const auto at = [&](const Matrix &matrix, int64_t row, int64_t col) {
            return read_element(matrix.type, matrix.first, index_of(matrix, product, row, col));
        };
        for (int64_t col = 0; col < p.d.cols; col++) {
            for (int64_t row = 0; row < p.d.rows; row++) {
                double sum = 0;
                for (int64_t step = 0; step < depth; step++)
                    sum += at(p.a, row, step) * at(p.b, step, col);
                sum = alpha * sum + (p.beta == 0 ? 0 : p.beta * at(p.c, row, col)) +
                      (p.bias ? read_element(bias_type(p), p.bias, row) : 0);
                write_element(p.d.type, p.d.first, index_of(p.d, product, row, col),
                              with_gelu(p, row + col * p.gelu_leading, sum));
            }
        }
    }
}

// A cuBLASLt object is its attributes, each of the size that the header gives it.
struct Attributes {
    std::map<int, size_t> sizes;
    std::map<int, uint64_t> values;

    int set(int attribute, const void *value, size_t bytes) {
        if (sizes.count(attribute) == 0 || sizes[attribute] != bytes) return BLAS_INVALID_VALUE;
        values[attribute] = 0;
        std::memcpy(&values[attribute], value, bytes);
        return SUCCESS;
    }
};

enum OperationAttribute : std::uint8_t {
    COMPUTE_TYPE = 0,
    SCALE_TYPE = 1,
    TRANSA = 3,
    TRANSB = 4,
    EPILOGUE = 7,
    BIAS_POINTER = 8,
    AUX_POINTER = 11,
    AUX_LD = 12,
    A_SCALE_POINTER = 17,
    B_SCALE_POINTER = 18
};
enum LayoutAttribute : std::uint8_t {
    TYPE = 0,
    ROWS = 2,
    COLS = 3,
    LD = 4,
    BATCH_COUNT = 5,
    BATCH_OFFSET = 6
};
enum PreferenceAttribute : std::uint8_t { WORKSPACE = 1, REDUCTION = 3, ALIGNMENT_A = 5 };
enum Epilogue : std::uint8_t { DEFAULT = 1, BIAS = 4, GELU = 32, DGELU = 64, AUX = 128 };

// The algorithm remembers the alignments that it was promised.
struct Heuristic {
    uint64_t algorithm[8];
    size_t workspace_bytes;
    int state;
    float waves;
    int reserved[4];
};

template <class Object> int create(Object **out, Object object) {
    counters.live_objects++;
    return give(out, new Object(std::move(object)));
}

template <class Object> int destroy(Object *object) {
    counters.live_objects--;
    delete object;
    return SUCCESS;
}

Matrix matrix_of(Attributes *layout, const void *first, bool transposed) {
    const std::map<uint64_t, Matrix::Type> types = {
        {0, Matrix::f32}, {1, Matrix::f64}, {2, Matrix::f16}, {14, Matrix::bf16}, {28, Matrix::f8}};
    const auto value = [&](int attribute) { return int64_t(layout->values[attribute]); };
    return {types.at(layout->values[TYPE]),
            first,
            value(ROWS),
            value(COLS),
            value(LD),
            value(BATCH_OFFSET),
            transposed};
}

// The manual's conditions for FP8 kernels, and for scales, which only those take.
void check_f8(Attributes *operation, Attributes *const (&layouts)[3], Attributes *preference) {
    if (matrix_of(layouts[0], nullptr, false).type != Matrix::f8) {
        require(operation->values[A_SCALE_POINTER] == 0 && operation->values[B_SCALE_POINTER] == 0,
                "only f8 factors have scales");
        return;
    }
    require(10 * cuda_card().major + cuda_card().minor >= 89, "f8 needs compute capability 8.9");
    require(operation->values[TRANSA] == 1 && operation->values[TRANSB] == 0,
            "f8 needs A transposed and B not");
    const Matrix::Type result = matrix_of(layouts[2], nullptr, false).type;
    require(result != Matrix::f64 && result != Matrix::f8, "C does not fit f8 factors");
    for (int which = 0; which < 3; which++) {
        const Matrix matrix = matrix_of(layouts[which], nullptr, false);
        for (const int64_t elements : {matrix.rows, matrix.leading, matrix.batch_stride})
            require(size_t(elements) * matrix.element_bytes() % 16 == 0,
                    "f8 needs columns of a multiple of 16 bytes");
        require(preference->values[ALIGNMENT_A + which] >= 16,
                "f8 needs matrices that are aligned to 16 bytes");
    }
}

struct HipblasHandle {
    Card *card;
    Stream *stream;
    bool allows_atomics;
    const void *workspace = nullptr;
    size_t workspace_bytes = 0;
};

Matrix::Type rocblas_type(int type) {
    const std::map<int, Matrix::Type> types = {
        {150, Matrix::f16}, {151, Matrix::f32}, {152, Matrix::f64}, {168, Matrix::bf16}};
    require(types.count(type) == 1, "the rocblas_datatype is not that of a float");
    return types.at(type);
}

} // namespace

double read_element(Matrix::Type type, const void *first, int64_t index) {
    switch (type) {
    case Matrix::f64: return static_cast<const double *>(first)[index];
    case Matrix::f32: return static_cast<const float *>(first)[index];
    case Matrix::f16: return double(static_cast<const _Float16 *>(first)[index]);
    case Matrix::f8: return from_f8(static_cast<const uint8_t *>(first)[index]);
    default: return reinterpret<float>(uint32_t(static_cast<const uint16_t *>(first)[index]) << 16);
    }
}

void write_element(Matrix::Type type, const void *place, int64_t index, double value) {
    void *first = const_cast<void *>(place);
    const auto bits = reinterpret<uint32_t>(float(value));
    switch (type) {
    case Matrix::f64: static_cast<double *>(first)[index] = value; break;
    case Matrix::f32: static_cast<float *>(first)[index] = float(value); break;
    case Matrix::f16: static_cast<_Float16 *>(first)[index] = _Float16(float(value)); break;
    default:
        static_cast<uint16_t *>(first)[index] =
            uint16_t(value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
    }
}

Status multiply(Card &card, const Product &p, Stream *stream) {
    const auto rows = [](const Matrix &matrix) {
        return matrix.transposed ? matrix.cols : matrix.rows;
    };
    const auto cols = [](const Matrix &matrix) {
        return matrix.transposed ? matrix.rows : matrix.cols;
    };
    require(rows(p.a) == p.d.rows && cols(p.b) == p.d.cols && cols(p.a) == rows(p.b),
            "the matrices' sizes do not fit");
    require(p.batch <= 65535, "both libraries are known to refuse some batches of this length");
    for (const Matrix &matrix : {p.a, p.b, p.c, p.d}) {
        require(matrix.rows > 0 && matrix.cols > 0 && p.batch > 0, "a matrix is empty");
        require(matrix.leading >= matrix.rows, "a leading dimension is less than the rows");
        const int64_t span =
            (p.batch - 1) * matrix.batch_stride + (matrix.cols - 1) * matrix.leading + matrix.rows;
        require_reachable(matrix.first, size_t(span) * matrix.element_bytes());
    }
    if (p.bias) require_reachable(p.bias, size_t(p.d.rows) * p.d.element_bytes());
    if (p.gelu_input) {
        require(p.gelu_leading % 8 == 0 && p.gelu_leading >= p.d.rows && p.batch == 1,
                "GELU's input needs a leading dimension that is a multiple of 8, and a batch its "
                "stride");
        require_reachable(p.gelu_input,
                          size_t((p.d.cols - 1) * p.gelu_leading + p.d.rows) * p.d.element_bytes());
    }
    for (const float *scale : p.scales)
        if (scale) require_reachable(scale, sizeof *scale);
    counters.vendor_products++;
    counters.fused_products += long(p.bias != nullptr);
    counters.gelu_products += long(p.gelu != Product::Gelu::none);
    uintptr_t low_bits =
        reinterpret_cast<uintptr_t>(p.bias) | reinterpret_cast<uintptr_t>(p.gelu_input);
    for (const Matrix &matrix : {p.a, p.b, p.d}) {
        low_bits |= reinterpret_cast<uintptr_t>(matrix.first) |
                    size_t(matrix.leading | matrix.batch_stride) * matrix.element_bytes();
    }
    counters.misaligned_products += long(low_bits % 16 != 0);
    return enqueue(card, stream, [p] { compute(p); });
}

extern "C" {

size_t cublasLtGetCudartVersion() {
    if (injects("older-blas")) return 11080;
    return injects("newer-blas") ? 13000 : 12040;
}

int cublasLtCreate(Card ***out) {
    const auto held = lock_machine();
    require_no_capture_on_any_thread();
    return injects("no-blas-memory") ? BLAS_ALLOC_FAILED : create(out, &cuda_card());
}
int cublasLtDestroy(Card **handle) {
    const auto held = lock_machine();
    require_no_capture_on_any_thread();
    require(*handle == &cuda_card(), "the handle is of another context");
    return destroy(handle);
}

int cublasLtMatmulDescCreate(Attributes **out, unsigned compute, unsigned scale) {
    return LOCKED(
        create(out, {{{TRANSA, 4},
                      {TRANSB, 4},
                      {EPILOGUE, 4},
                      {BIAS_POINTER, 8},
                      {AUX_POINTER, 8},
                      {AUX_LD, 8},
                      {A_SCALE_POINTER, 8},
                      {B_SCALE_POINTER, 8}},
                     {{COMPUTE_TYPE, compute}, {SCALE_TYPE, scale}, {EPILOGUE, DEFAULT}}}));
}
int cublasLtMatrixLayoutCreate(Attributes **out, unsigned type, uint64_t rows, uint64_t cols,
                               uint64_t leading) {
    return LOCKED(
        create(out, {{{BATCH_COUNT, 4}, {BATCH_OFFSET, 8}},
                     {{TYPE, type}, {ROWS, rows}, {COLS, cols}, {LD, leading}, {BATCH_COUNT, 1}}}));
}
int cublasLtMatmulPreferenceCreate(Attributes **out) {
    return LOCKED(create(out, {{{WORKSPACE, 8}, {REDUCTION, 4}, {5, 4}, {6, 4}, {7, 4}, {8, 4}},
                               {{5, 256}, {6, 256}, {7, 256}, {8, 256}}}));
}

#define OBJECT(Kind)                                                                               \
    int cublasLt##Kind##Destroy(Attributes *object) { return LOCKED(destroy(object)); }            \
    int cublasLt##Kind##SetAttribute(Attributes *object, int attribute, const void *value,         \
                                     size_t bytes) {                                               \
        return object->set(attribute, value, bytes);                                               \
    }
OBJECT(MatmulDesc)
OBJECT(MatrixLayout)
OBJECT(MatmulPreference)

int cublasLtMatmulAlgoGetHeuristic(Card **handle, Attributes *operation, Attributes *a,
                                   Attributes *b, Attributes *c, Attributes *d,
                                   Attributes *preference, int wanted, Heuristic *results,
                                   int *count) {
    const auto held = lock_machine();
    require(*handle == &cuda_card() && wanted == 1, "the handle is of another context");
    const bool is_f64 = a->values[TYPE] == 1;
    const uint64_t compute = operation->values[COMPUTE_TYPE];
    require(is_f64 ? compute == 70 : compute == 68 || (compute == 77 && a->values[TYPE] == 0),
            "the compute type does not fit the matrices");
    require(operation->values[SCALE_TYPE] == uint64_t(is_f64),
            "the scale type does not fit the compute type");
    require(a->values[TYPE] == b->values[TYPE] && c->values[TYPE] == d->values[TYPE],
            "the matrices' types do not fit");
    const Matrix factor = matrix_of(a, nullptr, false), result = matrix_of(d, nullptr, false);
    require(result.type == factor.type || factor.type == Matrix::f8 ||
                (result.type == Matrix::f32 && factor.element_bytes() == 2),
            "the result's type does not fit the factors");
    check_f8(operation, {a, b, d}, preference);
    *count = 0;
    if (starves("hungry-heuristic")) return BLAS_ALLOC_FAILED;
    if (injects("broken-heuristic")) return BLAS_EXECUTION_FAILED;
    if (injects("no-algorithm") || (is_f64 && operation->values[EPILOGUE] != DEFAULT))
        return BLAS_NOT_SUPPORTED;
    *results = {};
    for (int which = 0; which < 4; which++)
        results->algorithm[which] = preference->values[ALIGNMENT_A + which];
    counters.heuristics++;
    results->algorithm[4] = preference->values[WORKSPACE];
    // The pointer is not followed here, but tells the bias's alignment.
    const uint64_t bias = operation->values[BIAS_POINTER] | 256;
    results->algorithm[5] = bias & -bias;
    return give(count, 1);
}

int cublasLtMatmul(Card **handle, Attributes *operation, const void *alpha, const void *a,
                   Attributes *a_layout, const void *b, Attributes *b_layout, const void *beta,
                   const void *c, Attributes *c_layout, void *d, Attributes *d_layout,
                   const uint64_t *algorithm, void *workspace, size_t workspace_bytes,
                   Stream *stream) {
    const auto held = lock_machine();
    require(*handle == &cuda_card(), "the handle is of another context");
    if (starves("hungry-product")) return BLAS_ALLOC_FAILED;
    const void *matrices[] = {a, b, c, d};
    for (int which = 0; which < 4; which++) {
        require(reinterpret_cast<uintptr_t>(matrices[which]) % algorithm[which] == 0,
                "a matrix is less aligned than the heuristic was told");
    }
    require(operation->values[BIAS_POINTER] % algorithm[5] == 0,
            "the bias is less aligned than the heuristic was told");
    require(workspace_bytes >= algorithm[4] && reinterpret_cast<uintptr_t>(workspace) % 256 == 0,
            "the workspace is too small, or not aligned to 256 bytes");
    require_reachable(workspace, workspace_bytes);

    const Matrix::Type scale = operation->values[SCALE_TYPE] == 1 ? Matrix::f64 : Matrix::f32;
    const uint64_t epilogue = operation->values[EPILOGUE], gelu = epilogue & ~uint64_t(BIAS);
    require(epilogue == DEFAULT || epilogue == BIAS || gelu == GELU || gelu == (GELU | AUX) ||
                epilogue == (DGELU | AUX),
            "the epilogue is not emulated");
    require(((epilogue & AUX) != 0) == (operation->values[AUX_POINTER] != 0),
            "GELU's input is missing or unused");
    require(operation->values[AUX_POINTER] % 16 == 0, "GELU's input is not aligned");
    const Product product{
        matrix_of(a_layout, a, operation->values[TRANSA] == 1),
        matrix_of(b_layout, b, operation->values[TRANSB] == 1),
        matrix_of(c_layout, c, false),
        matrix_of(d_layout, d, false),
        int(d_layout->values[BATCH_COUNT]),
        read_element(scale, alpha, 0),
        read_element(scale, beta, 0),
        (epilogue & BIAS) != 0 ? reinterpret<const void *>(operation->values[BIAS_POINTER])
                               : nullptr,
        {reinterpret<const float *>(operation->values[A_SCALE_POINTER]),
         reinterpret<const float *>(operation->values[B_SCALE_POINTER])},
        (epilogue & DGELU) != 0  ? Product::Gelu::backward
        : (epilogue & GELU) != 0 ? Product::Gelu::forward
                                 : Product::Gelu::none,
        pointer_in<void>(operation->values[AUX_POINTER]),
        int64_t(operation->values[AUX_LD]),
    };
    return multiply(cuda_card(), product, stream) == SUCCESS ? 0 : BLAS_EXECUTION_FAILED;
}

int hipblasCreate(HipblasHandle **out) {
    const auto held = lock_machine();
    require_no_capture_on_any_thread();
    return injects("no-blas-memory") ? HIPBLAS_ALLOC_FAILED
                                     : create(out, {&hip_card(), nullptr, true});
}
int hipblasDestroy(HipblasHandle *handle) {
    const auto held = lock_machine();
    require_no_capture_on_any_thread();
    require(!injects("lost") && !injects("shut-down"),
            "rocBLAS aborts if it cannot free its memory");
    return destroy(handle);
}
int hipblasSetStream(HipblasHandle *handle, Stream *stream) {
    return give(&handle->stream, stream);
}
// It frees the workspace that the handle came with.
int rocblas_set_workspace(HipblasHandle *handle, const void *address, size_t bytes) {
    const auto held = lock_machine();
    require_no_capture_on_any_thread();
    handle->workspace = address;
    return give(&handle->workspace_bytes, bytes);
}
int hipblasSetAtomicsMode(HipblasHandle *handle, int mode) {
    return give(&handle->allows_atomics, mode != 0);
}

int rocblas_gemm_strided_batched_ex(HipblasHandle *handle, int op_a, int op_b, int m, int n, int k,
                                    const void *alpha, const void *a, int a_type, int lda,
                                    int64_t step_a, const void *b, int b_type, int ldb,
                                    int64_t step_b, const void *beta, const void *c, int c_type,
                                    int ldc, int64_t step_c, void *d, int d_type, int ldd,
                                    int64_t step_d, int batch, int compute_type, int algorithm,
                                    int solution, unsigned flags) {
    const auto held = lock_machine();
    require(handle->card == &hip_card(), "the handle is of another device");
    require(!handle->allows_atomics, "atomics would make the results differ from run to run");
    // Without the caller's workspace, any product may allocate one.
    if (handle->workspace)
        require_reachable(handle->workspace, handle->workspace_bytes);
    else
        require_no_capture();
    require(!injects("no-rocblas-kernels"), "rocBLAS aborts on a card that it has no kernels for");
    require(algorithm == 0 && solution == 0 && flags == 0,
            "only the standard algorithm is emulated");
    const Matrix::Type factors = rocblas_type(a_type), sums = rocblas_type(compute_type);
    require(a_type == b_type && c_type == d_type && (c_type == a_type || c_type == compute_type) &&
                sums == (factors == Matrix::f64 ? Matrix::f64 : Matrix::f32),
            "the manual does not list these types, or their sums are in a half type");
    if (starves("hungry-product")) return ROCBLAS_MEMORY_ERROR;
    const auto factor = [&](const void *first, int op, int rows, int cols, int leading,
                            int64_t step) {
        require(op == 111 || op == 112, "the operation is neither none nor transpose");
        return op == 112 ? Matrix{factors, first, cols, rows, leading, step, true}
                         : Matrix{factors, first, rows, cols, leading, step, false};
    };
    const Product product{factor(a, op_a, m, k, lda, step_a),
                          factor(b, op_b, k, n, ldb, step_b),
                          {rocblas_type(c_type), c, m, n, ldc, step_c, false},
                          {rocblas_type(d_type), d, m, n, ldd, step_d, false},
                          batch,
                          read_element(sums, alpha, 0),
                          read_element(sums, beta, 0),
                          nullptr};
    return multiply(hip_card(), product, handle->stream) == SUCCESS ? 0 : ROCBLAS_INTERNAL_ERROR;
}
}
