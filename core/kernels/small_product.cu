// A product so small that only its latency counts. A block takes 16 x 16 results, and each sixteen
// of its threads take every sixteenth stretch of the depth, so that every thread has few loads to
// wait for.

enum { TILE = 16, SPAN = TILE / PACK, SLICES = BLOCK / (SPAN * SPAN) };

struct SmallProduct {
    // Each is (rows or columns, depth), or its transpose where that is the contiguous one.
    Matrix left, right;
    Matrix out, companion, bias;
    Epilogue epilogue;
    u32 rows, cols, depth, tiles_across;
    u32 is_left_transposed, is_right_transposed;
};

// A square of a factor, by the place in the result and then by the depth. It is 0 outside the
// factor.
struct Square {
    T at[PACK][PACK];

    DEVICE Square(const Matrix &factor, bool is_transposed, u32 first, u32 extent, u32 start,
                  u32 depth) {
        const u32 row = is_transposed ? start : first, rows = is_transposed ? depth : extent,
                  col = is_transposed ? first : start, cols = is_transposed ? extent : depth;
        Pack<T> packs[PACK];
        if (row + PACK <= rows && col + PACK <= cols) {
            UNROLL for (u32 i = 0; i < PACK; i++) packs[i] = factor.row(row + i).load(col, PACK);
        } else {
            UNROLL for (u32 i = 0; i < PACK * PACK; i++) packs[i / PACK].at[i % PACK] =
                row + i / PACK < rows && col + i % PACK < cols
                    ? factor.row(row + i / PACK).get(col + i % PACK)
                    : T(0);
        }
        UNROLL for (u32 i = 0; i < PACK * PACK; i++) at[i / PACK][i % PACK] =
            is_transposed ? packs[i % PACK].at[i / PACK] : packs[i / PACK].at[i % PACK];
    }
};

KERNEL(small_product, SmallProduct) {
    __shared__ Run<T, PACK> partials[SLICES][TILE][SPAN];
    const u32 top = blockIdx.x / a.tiles_across * TILE, left = blockIdx.x % a.tiles_across * TILE;
    const u32 across = threadIdx.x % SPAN, down = threadIdx.x / SPAN % SPAN * PACK,
              slice = threadIdx.x / (SPAN * SPAN), col = left + across * PACK;
    Run<T, PACK> sums[PACK] = {};
    ROLLED for (u32 start = slice * PACK; start < a.depth; start += SLICES * PACK) {
        const Square x(a.left, a.is_left_transposed, top + down, a.rows, start, a.depth),
            y(a.right, a.is_right_transposed, col, a.cols, start, a.depth);
        UNROLL for (u32 i = 0; i < PACK * PACK * PACK; i++) {
            const u32 k = i / (PACK * PACK), r = i / PACK % PACK, c = i % PACK;
            sums[r].at[c] = mul_add(x.at[r][k], y.at[c][k], sums[r].at[c]);
        }
    }
    UNROLL for (u32 r = 0; r < PACK; r++) partials[slice][down + r][across] = sums[r];
    __syncthreads();
    const u32 own = threadIdx.x / SPAN, row = top + own;
    if (own >= TILE || row >= a.rows || col >= a.cols) return;
    Pack<T> totals = {};
    UNROLL for (u32 other = 0; other < SLICES; other++) {
        const Run<T, PACK> part = partials[other][own][across];
        UNROLL for (u32 i = 0; i < PACK; i++) totals.at[i] += part.at[i];
    }
    a.epilogue.finish(a.out.row(row), a.companion.row(row), a.bias.row(0), col,
                      count_within(col, a.cols), totals);
}
