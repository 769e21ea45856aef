// Quantized weights in panels of sixteen rows, as `src/ops/quantized/format.rs` describes them.
// Neighbouring threads take the rows of a panel, whose words lie side by side.

enum Format { Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q4_K, Q5_K, Q6_K };
enum { PANEL_ROWS = 16, GROUP = 32, QUADS = GROUP / 4, SLICES = BLOCK / PANEL_ROWS };
// The rows of `x` that share one reading of the weights.
enum { ROWS = 4 };

// One group of one row. A weight is `scale * (code - zero) + offset`, and no code has a sign.
struct Unpacked {
    u32 codes[QUADS];
    f32 scales[2], zero, offset;

    // The last place of 2^23 is 1, so this converts without the slow instruction.
    DEVICE f32 level(u32 index) const {
        const u32 code = codes[index / 4] >> 8 * (index % 4) & 0xFF;
        return bit_cast<f32>(0x4B000000u | code) - (0x1p23f + zero);
    }
};

struct Quantized {
    u64 address, rows, groups, panel_bytes;
    u32 format, block_bytes, halves, zero;

    DEVICE Unpacked unpack(u64 row, u64 number) const {
        const u32 nibbles = 0x0F0F0F0F, low_bits = 0x01010101;
        const u32 lane = row % PANEL_ROWS, group = format >= Q4_K ? number % 8 : 0;
        const u64 block = address + row / PANEL_ROWS * panel_bytes +
                          (format >= Q4_K ? number / 8 : number) * PANEL_ROWS * block_bytes;
        const u32 *words = global<u32>(block + 2 * PANEL_ROWS * halves) + lane;
        const auto bits = [&](u32 word, u32 shift, u32 mask) {
            return words[word * PANEL_ROWS] >> shift & mask;
        };
        const f32 scale = from_f16(global<u16>(block)[lane]),
                  second = halves > 1 ? from_f16(global<u16>(block)[PANEL_ROWS + lane]) : 0;
        Unpacked out{{}, {scale, scale}, f32(zero), second};
#define EACH_QUAD(...) UNROLL for (u32 quad = 0; quad < QUADS; quad++) out.codes[quad] = __VA_ARGS__
        switch (format) {
        case Q8_0:
            EACH_QUAD(bits(quad, 0, ~0u) ^ 0x80808080u);
            out.zero = 128;
            break;
        case Q4_0:
        case Q4_1: EACH_QUAD(bits(quad % 4, quad / 4 * 4, nibbles)); break;
        case Q5_0:
        case Q5_1:
            EACH_QUAD(bits(1 + quad % 4, quad / 4 * 4, nibbles) | bits(0, quad, low_bits) << 4);
            break;
        case Q4_K: EACH_QUAD(bits(3 + group / 2 * QUADS + quad, group % 2 * 4, nibbles)); break;
        case Q5_K:
            EACH_QUAD(bits(11 + group / 2 * QUADS + quad, group % 2 * 4, nibbles) |
                      bits(3 + quad, group, low_bits) << 4);
            break;
        default:
            EACH_QUAD(bits(group / 4 * 16 + group % 2 * QUADS + quad, group % 4 / 2 * 4, nibbles) |
                      bits(32 + group / 4 * QUADS + quad, group % 4 * 2, 3 * low_bits) << 4);
            UNROLL for (u32 half = 0; half < 2; half++) out.scales[half] =
                scale * f32(i8(bits(48 + group / 2, group % 2 * 16 + 8 * half, 0xFF)));
        }
#undef EACH_QUAD
        if (format == Q4_K || format == Q5_K) {
            const u32 byte = group % 4 * 8;
            const auto six_bits = [&](u32 field) {
                return f32(group < 4
                               ? bits(field, byte, 0x3F)
                               : bits(2, byte + 4 * field, 0xF) | bits(field, byte + 2, 0x30));
            };
            out.scales[0] = out.scales[1] = scale * six_bits(0);
            out.offset = -second * six_bits(1);
        }
        return out;
    }
};

// The pitch is in bytes. An absent operand has the address 0.
struct Matrix {
    u64 address, pitch, stride, dtype;

    DEVICE Strip row(u64 index) const { return {address + index * pitch, stride, u32(dtype)}; }
};

struct Arguments {
    Quantized weight;
    // The last two have one row.
    Matrix x, out, bias, indices;
    // Of `out`.
    u64 rows;
    Fault *fault;
};

// A thread for each group of each row of the output.
KERNEL(dequantize, Arguments) {
    const u64 groups = a.weight.groups, tasks = divide_up(a.rows, PANEL_ROWS) * PANEL_ROWS * groups;
    for (u64 task = thread_number(); task < tasks; task += thread_count()) {
        const u64 group = task / PANEL_ROWS % groups,
                  row = task / PANEL_ROWS / groups * PANEL_ROWS + task % PANEL_ROWS;
        if (row >= a.rows) continue;
        const u64 index = a.indices.address ? a.indices.row(0).get<u64>(row) : row;
        if (index >= a.weight.rows)
            return a.fault->raise(Fault::TOKEN, index, a.weight.rows, a.indices.dtype == U64);
        const Unpacked weights = a.weight.unpack(index, group);
        UNROLL for (u32 first = 0; first < GROUP; first += PACK) {
            Pack<T> values;
            UNROLL for (u32 i = 0; i < PACK; i++) {
                const f32 scaled = weights.scales[2 * first / GROUP] * weights.level(first + i);
                values.at[i] = a.weight.halves > 1 ? scaled + weights.offset : scaled;
            }
            a.out.row(row).store(group * GROUP + first, PACK, values);
        }
    }
}

// For decoding, which is bound by reading the weights. A block takes a panel for a few rows of `x`.
// Each sixteen of its threads take every sixteenth group, and their sums are added in order.
KERNEL(quantized_linear, Arguments) {
    __shared__ T partials[ROWS][SLICES][PANEL_ROWS];
    const u32 lane = threadIdx.x % PANEL_ROWS, slice = threadIdx.x / PANEL_ROWS;
    const u64 bands = divide_up(a.rows, ROWS);
    for (u64 task = blockIdx.x; task < divide_up(a.weight.rows, PANEL_ROWS) * bands;
         task += gridDim.x) {
        const u64 output = task / bands * PANEL_ROWS + lane, first_row = task % bands * ROWS;
        const u32 rows = u32(lesser(a.rows - first_row, u64(ROWS)));
        T sums[ROWS] = {};
        ROLLED for (u64 group = slice; group < a.weight.groups; group += SLICES) {
            const Unpacked weights = a.weight.unpack(output, group);
            UNROLL for (u32 first = 0; first < GROUP; first += PACK) {
                T values[PACK];
                UNROLL for (u32 i = 0; i < PACK; i++) values[i] = mul_add(
                    weights.scales[2 * first / GROUP], weights.level(first + i), weights.offset);
                UNROLL for (u32 row = 0; row < ROWS; row++) {
                    if (row >= rows) break;
                    const Pack<T> x = a.x.row(first_row + row).load(group * GROUP + first, PACK);
                    UNROLL for (u32 i = 0; i < PACK; i++) sums[row] =
                        mul_add(values[i], x.at[i], sums[row]);
                }
            }
        }
        __syncthreads();
        UNROLL for (u32 row = 0; row < ROWS; row++) partials[row][slice][lane] = sums[row];
        __syncthreads();
        if (slice >= rows || output >= a.weight.rows) continue;
        T total = 0;
        for (u32 other = 0; other < SLICES; other++) total += partials[slice][other][lane];
        if (a.bias.address) total += a.bias.row(0).get(output);
        a.out.row(first_row + slice).set(output, total);
    }
}
