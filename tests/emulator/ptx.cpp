// PTX instructions as the manual describes them. Its `groupID` is `group` here, and its
// `threadID_in_group` is `member`.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <map>

#include "machine.h"

namespace {

constexpr unsigned WARP = 32;
constexpr size_t COPY_BYTES = 16;

template <class To, class From> To reinterpret(From from) {
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}

// Elements fill registers from the low half up.
uint16_t element(const unsigned *registers, unsigned index) {
    return uint16_t(registers[index / 2] >> 16 * (index % 2));
}

float widen(bool is_bf16, uint16_t bits) {
    return is_bf16 ? reinterpret<float>(uint32_t(bits) << 16) : float(reinterpret<_Float16>(bits));
}

uint16_t narrow(bool is_bf16, float value) {
    if (std::isnan(value)) return 0x7FFF;
    const auto bits = reinterpret<uint32_t>(value);
    return is_bf16 ? uint16_t((bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
                   : reinterpret<uint16_t>(_Float16(value));
}

bool is_aligned(const void *address) { return reinterpret_cast<uintptr_t>(address) % 16 == 0; }

struct Multiplication {
    bool is_bf16;
    float *c;
    const unsigned *a, *b;
};

// mma.m16n8k16.row.col with f32 accumulators. The manual leaves the order and rounding of the sum
// open.
void multiply_fragments(void *const *operands, unsigned width) {
    require(width == WARP, "mma needs a warp of 32");
    counters.tensor_core_products++;
    float a[16][16], b[16][8];
    for (unsigned lane = 0; lane < WARP; lane++) {
        const auto &own = *static_cast<const Multiplication *>(operands[lane]);
        const unsigned group = lane >> 2, member = lane % 4;
        for (unsigned i = 0; i < 8; i++) {
            const unsigned row = i < 2 || (4 <= i && i < 6) ? group : group + 8;
            a[row][member * 2 + (i & 1) + (i < 4 ? 0 : 8)] = widen(own.is_bf16, element(own.a, i));
        }
        for (unsigned i = 0; i < 4; i++)
            b[member * 2 + (i & 1) + (i < 2 ? 0 : 8)][group] =
                widen(own.is_bf16, element(own.b, i));
    }
    for (unsigned lane = 0; lane < WARP; lane++) {
        float *c = static_cast<const Multiplication *>(operands[lane])->c;
        for (unsigned i = 0; i < 4; i++) {
            const unsigned row = (lane >> 2) + (i < 2 ? 0 : 8), col = lane % 4 * 2 + (i & 1);
            double sum = c[i];
            for (unsigned k = 0; k < 16; k++) sum += double(a[row][k]) * b[k][col];
            c[i] = float(sum);
        }
    }
}

struct MatrixLoad {
    unsigned *registers;
    const void *row;
};

// ldmatrix.m8n8.x4: threads 8 n to 8 n + 7 name the rows of matrix n, and four threads get each
// row.
template <bool transposed> void load_matrices(void *const *operands, unsigned width) {
    require(width == WARP, "ldmatrix needs a warp of 32");
    uint16_t matrices[4][8][8];
    for (unsigned lane = 0; lane < WARP; lane++) {
        const void *row = static_cast<const MatrixLoad *>(operands[lane])->row;
        require(is_aligned(row), "a row of ldmatrix is not aligned to 16 bytes");
        std::memcpy(matrices[lane / 8][lane % 8], row, sizeof matrices[0][0]);
    }
    for (unsigned lane = 0; lane < WARP; lane++) {
        for (unsigned matrix = 0; matrix < 4; matrix++) {
            const auto at = [&](unsigned index) -> unsigned {
                return transposed ? matrices[matrix][index][lane / 4]
                                  : matrices[matrix][lane / 4][index];
            };
            static_cast<const MatrixLoad *>(operands[lane])->registers[matrix] =
                at(lane % 4 * 2) | at(lane % 4 * 2 + 1) << 16;
        }
    }
}

// A thread's or a warp's asynchronous operations, which are committed and awaited in groups.
template <class Operation> struct Groups {
    // Oldest first, each with the number of its group.
    std::vector<std::pair<size_t, Operation>> under_way;
    size_t committed = 0;

    void start(Operation operation) { under_way.emplace_back(committed, std::move(operation)); }

    template <class Complete> void wait(unsigned pending, Complete complete) {
        auto next = under_way.begin();
        for (; next != under_way.end() && next->first + pending < committed; ++next)
            complete(next->second);
        under_way.erase(under_way.begin(), next);
    }
};

struct Copy {
    void *shared;
    std::array<char, COPY_BYTES> bytes;
};

std::array<Groups<Copy>, MAX_THREADS> copies;

Groups<Copy> &own_copies() { return copies.at(emulator_position->thread.x); }

void require_agreement(void *const *operands, unsigned width) {
    for (unsigned lane = 0; lane < width; lane++)
        require(*static_cast<int *>(operands[lane]) == *static_cast<int *>(operands[0]),
                "a warp disagrees on a value that should be uniform");
}

// The variable that descriptors refer to. As on the card, it comes after 1 KiB for the system.
constexpr size_t WINDOW_START = 1024, MAX_SHARED_BYTES = 164 << 10;
const char *window;
size_t window_bytes;

// The bits of a factor of wgmma, for each of its rows (left) or columns (right).
using Vectors = std::vector<std::array<uint16_t, 16>>;

// A matrix descriptor has the start, the leading byte offset and the stride byte offset in bits 0,
// 16 and 32, all in units of 16 bytes. The 128-byte swizzle combines bits 7 to 9 of an address into
// bits 4 to 6.
Vectors read_matrix(uint64_t descriptor, bool is_transposed, unsigned first, unsigned count) {
    require((descriptor & 0xFFFFC000C000C000) == uint64_t(1) << 62,
            "only descriptors with the 128-byte swizzle and no base offset are emulated");
    const auto field = [&](unsigned bit) { return size_t(descriptor >> bit & 0x3FFF) * 16; };
    require(field(0) % 1024 < 128, "a matrix does not start where the swizzle's pattern does");
    Vectors vectors(count);
    for (size_t i = first; i < first + count; i++) {
        for (size_t k = 0; k < 16; k++) {
            const size_t plain =
                field(0) + (is_transposed
                                ? i % 64 * 2 + i / 64 * field(16) + k % 8 * 128 + k / 8 * field(32)
                                : i % 8 * 128 + i / 8 * field(32) + k * 2);
            const size_t offset = (plain ^ (plain >> 3 & 0x70)) - WINDOW_START;
            require(offset < window_bytes, "wgmma reads outside shared memory");
            std::memcpy(&vectors[i - first][k], window + offset, 2);
        }
    }
    return vectors;
}

// A warp's quarter of a wgmma. It may read its factors and write its sums at any time before the
// wait. So the factors must be the same at both ends, and the sums are NaN in between.
struct Product {
    std::array<EmulatedWgmma, WARP> lanes;
    unsigned first_row;
    Vectors left, right;

    [[nodiscard]] Vectors read_left() const {
        if (!lanes[0].left) return read_matrix(lanes[0].left_descriptor, false, first_row, 16);
        Vectors rows(16);
        for (unsigned lane = 0; lane < WARP; lane++) {
            for (unsigned i = 0; i < 8; i++)
                rows[lane / 4 + i / 2 % 2 * 8][lane % 4 * 2 + i % 2 + i / 4 * 8] =
                    element(lanes[lane].left, i);
        }
        return rows;
    }
    [[nodiscard]] Vectors read_right() const {
        return read_matrix(lanes[0].right_descriptor, lanes[0].is_transposed, 0, lanes[0].columns);
    }
};

struct WarpProducts : Groups<Product> {
    struct Sums {
        unsigned writers = 0;
        // Lane by lane.
        std::vector<float> values;
    };
    // By the first lane's registers.
    std::map<const float *, Sums> sums;
    bool is_fenced = false;
};

std::array<WarpProducts, MAX_THREADS / WARP> products;
// Whether a copy has landed since the thread's last fence.proxy.async.
std::array<bool, MAX_THREADS> has_unfenced_copy;

WarpProducts &own_products() { return products.at(emulator_position->thread.x / WARP); }

void start_product(void *const *operands, unsigned width) {
    require(width == WARP, "wgmma needs warps of 32");
    WarpProducts &warp = own_products();
    require(warp.is_fenced, "wgmma does not follow a wgmma.fence");
    Product product{{}, emulator_position->thread.x / WARP % 4 * 16, {}, {}};
    const EmulatedWgmma &first = product.lanes[0];
    for (unsigned lane = 0; lane < WARP; lane++) {
        const EmulatedWgmma &own = product.lanes[lane] =
            *static_cast<const EmulatedWgmma *>(operands[lane]);
        require(own.left_descriptor == first.left_descriptor &&
                    own.right_descriptor == first.right_descriptor,
                "a warp disagrees on a descriptor");
    }
    counters.tensor_core_products += first.columns / 8;
    product.left = product.read_left();
    product.right = product.read_right();

    WarpProducts::Sums &sums = warp.sums[first.sums];
    const unsigned count = first.columns / 2;
    if (sums.writers++ == 0) {
        for (const EmulatedWgmma &own : product.lanes) {
            sums.values.insert(sums.values.end(), own.sums, own.sums + count);
            std::fill_n(own.sums, count, std::numeric_limits<float>::quiet_NaN());
        }
    }
    const auto widened = [&](const Vectors &vectors) {
        std::vector<double> values;
        for (const auto &vector : vectors)
            for (const uint16_t bits : vector) values.push_back(widen(first.is_bf16, bits));
        return values;
    };
    const std::vector<double> left = widened(product.left), right = widened(product.right);
    for (size_t lane = 0; lane < WARP; lane++) {
        for (size_t i = 0; i < count; i++) {
            const size_t row = lane / 4 + i / 2 % 2 * 8, col = lane % 4 * 2 + i % 2 + i / 4 * 8;
            float &total = sums.values[lane * count + i];
            double sum = first.adds ? total : 0;
            for (size_t k = 0; k < 16; k++) sum += left[16 * row + k] * right[16 * col + k];
            total = float(sum);
        }
    }
    warp.start(std::move(product));
}

void wait_for_products(void *const *operands, unsigned) {
    WarpProducts &warp = own_products();
    warp.is_fenced = false;
    warp.wait(*static_cast<const unsigned *>(operands[0]), [&](const Product &product) {
        require(product.left == product.read_left() && product.right == product.read_right(),
                "a factor of wgmma changes before the wait");
        const auto found = warp.sums.find(product.lanes[0].sums);
        if (--found->second.writers > 0) return;
        const size_t count = product.lanes[0].columns / 2;
        for (size_t lane = 0; lane < WARP; lane++)
            std::copy_n(&found->second.values[lane * count], count, product.lanes[lane].sums);
        warp.sums.erase(found);
    });
}

} // namespace

// NOLINTBEGIN(readability-non-const-parameter): the warp writes through these.
void emulator_mma(bool is_bf16, float *sums, const unsigned *left, const unsigned *right) {
    Multiplication own{is_bf16, sums, left, right};
    run_with_warp(multiply_fragments, &own);
}

void emulator_ldmatrix(bool transposed, unsigned *registers, const void *row) {
    MatrixLoad own{registers, row};
    run_with_warp(transposed ? load_matrices<true> : load_matrices<false>, &own);
}
// NOLINTEND(readability-non-const-parameter)

// The copy may land at any time before the wait. So the old contents go at once, as NaN in every
// float type, and the new ones come as late as they can.
void emulator_cp_async(void *shared, const void *global, unsigned bytes) {
    require(is_aligned(shared) && is_aligned(global), "cp.async is not aligned to its size");
    require(bytes <= COPY_BYTES, "the source of cp.async is larger than the copy");
    Copy copy{shared, {}};
    if (bytes > 0) std::memcpy(copy.bytes.data(), global, bytes);
    std::memset(shared, 0xFF, COPY_BYTES);
    own_copies().start(copy);
}

void emulator_cp_async_commit() { own_copies().committed++; }

void emulator_cp_async_wait(unsigned pending) {
    own_copies().wait(pending, [](const Copy &copy) {
        std::memcpy(copy.shared, copy.bytes.data(), COPY_BYTES);
        has_unfenced_copy.at(emulator_position->thread.x) = true;
    });
}

void emulator_cp_async_wait_all() {
    emulator_cp_async_commit();
    emulator_cp_async_wait(0);
}

void require_no_copy_under_way() {
    require(own_copies().under_way.empty(), "a thread ends before its cp.async has");
    require(own_products().under_way.empty(), "a thread ends before its wgmma has");
    has_unfenced_copy.at(emulator_position->thread.x) = false;
}

int emulator_uniform(int value) {
    run_with_warp(require_agreement, &value);
    return value;
}

unsigned emulator_shared_address(const void *variable, unsigned long bytes) {
    require(bytes <= MAX_SHARED_BYTES, "NVRTC 12.4 allows only 164 KiB of static shared memory");
    window = static_cast<const char *>(variable);
    window_bytes = bytes;
    return WINDOW_START;
}

void emulator_fence_proxy_async() { has_unfenced_copy.at(emulator_position->thread.x) = false; }

void emulator_wgmma_fence() {
    run_with_warp([](void *const *, unsigned) { own_products().is_fenced = true; }, nullptr);
}

void emulator_wgmma(EmulatedWgmma operands) {
    require(!has_unfenced_copy.at(emulator_position->thread.x),
            "wgmma follows a cp.async without a fence.proxy.async");
    run_with_warp(start_product, &operands);
}

void emulator_wgmma_commit() {
    run_with_warp([](void *const *, unsigned) { own_products().committed++; }, nullptr);
}

void emulator_wgmma_wait(unsigned pending) { run_with_warp(wait_for_products, &pending); }

// cvt.rn.f16x2.f32 and cvt.rn.bf16x2.f32 put their first operand in the upper half.
unsigned emulator_cvt_pair(bool is_bf16, float high, float low) {
    return unsigned(narrow(is_bf16, high)) << 16 | narrow(is_bf16, low);
}

// ex2.approx.ftz.f32
float emulator_ex2(float x) {
    const float power = std::exp2(x);
    return power < std::numeric_limits<float>::min() ? 0 : power;
}
