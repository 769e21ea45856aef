// Quantized weights in panels of sixteen rows, as `src/ops/quantized/format.rs` describes them.

enum Format { Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q4_K, Q5_K, Q6_K, DENSE };
enum { PANEL_ROWS = 16, GROUP = 32, QUADS = GROUP / 4 };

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
    u64 address, panel_bytes;
    u8 format, block_bytes, halves, zero;
    // Whether the address is a multiple of 16.
    u32 is_aligned;

    DEVICE u64 panel_of(u64 row) const { return address + row / PANEL_ROWS * panel_bytes; }

    // The same field of `count` neighbouring rows.
    template <u32 count, class S> DEVICE Run<S, count> fields(u64 first, u32 position) const {
        const S *own = global<S>(first) + position * PANEL_ROWS;
        if (is_aligned) return *(const Run<S, count> *)own;
        Run<S, count> run;
        UNROLL for (u32 i = 0; i < count; i++) run.at[i] = own[i];
        return run;
    }

    // One group of `count` neighbouring rows, of which the first is a multiple of `count`.
    template <u32 count> DEVICE void unpack(u64 row, u32 number, Unpacked (&out)[count]) const {
        const u32 nibbles = 0x0F0F0F0F, low_bits = 0x01010101;
        const u32 lane = row % PANEL_ROWS, group = format >= Q4_K ? number % 8 : 0;
        const u64 block =
            panel_of(row) + u64(format >= Q4_K ? number / 8 : number) * (PANEL_ROWS * block_bytes);
        const auto words = [&](u32 word) {
            return fields<count, u32>(block + 2 * PANEL_ROWS * halves + 4 * lane, word);
        };
        const Run<u16, count> scales = fields<count, u16>(block + 2 * lane, 0),
                              seconds = fields<count, u16>(block + 2 * lane, halves - 1);
#define EACH_ROW(...) UNROLL for (u32 i = 0; i < count; i++) __VA_ARGS__
        EACH_ROW(out[i] = {{},
                           {from_f16(scales.at[i]), from_f16(scales.at[i])},
                           f32(zero),
                           halves > 1 ? from_f16(seconds.at[i]) : 0});
// Each quad's codes get some bits of a word, from bit `place` on.
#define TAKE(word, shift, mask, place)                                                             \
    UNROLL for (u32 quad = 0; quad < QUADS; quad++) {                                              \
        const Run<u32, count> own = words(word);                                                   \
        EACH_ROW(out[i].codes[quad] |= (own.at[i] >> (shift) & (mask)) << (place));                \
    }
        switch (format) {
        case Q8_0:
            TAKE(quad, 0, ~0u, 0)
            EACH_ROW({
                out[i].zero = 128;
                UNROLL for (u32 quad = 0; quad < QUADS; quad++) out[i].codes[quad] ^= 0x80808080u;
            })
            break;
        case Q4_0:
        case Q4_1: TAKE(quad % 4, quad / 4 * 4, nibbles, 0) break;
        case Q5_0:
        case Q5_1:
            TAKE(1 + quad % 4, quad / 4 * 4, nibbles, 0)
            TAKE(0, quad, low_bits, 4)
            break;
        case Q4_K: TAKE(3 + group / 2 * QUADS + quad, group % 2 * 4, nibbles, 0) break;
        case Q5_K:
            TAKE(11 + group / 2 * QUADS + quad, group % 2 * 4, nibbles, 0)
            TAKE(3 + quad, group, low_bits, 4)
            break;
        default:
            TAKE(group / 4 * 16 + group % 2 * QUADS + quad, group % 4 / 2 * 4, nibbles, 0)
            TAKE(32 + group / 4 * QUADS + quad, group % 4 * 2, 3 * low_bits, 4)
            const Run<u32, count> factors = words(48 + group / 2);
            UNROLL for (u32 half = 0; half < 2; half++) EACH_ROW(
                out[i].scales[half] *= f32(i8(factors.at[i] >> (group % 2 * 16 + 8 * half))));
        }
        if (format == Q4_K || format == Q5_K) {
            const Run<u32, count> factors[] = {words(0), words(1), words(2)};
            const auto six_bits = [&](u32 field, u32 i) {
                const u32 byte = group % 4 * 8, own = factors[field].at[i] >> byte,
                          rest = factors[2].at[i] >> (byte + 4 * field);
                return f32(group < 4 ? own & 0x3F : (rest & 0xF) | (own >> 2 & 0x30));
            };
            EACH_ROW(out[i].scales[1] = out[i].scales[0] *= six_bits(0, i));
            EACH_ROW(out[i].offset *= -six_bits(1, i));
        }
#undef TAKE
#undef EACH_ROW
    }
};
