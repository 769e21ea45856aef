// The product for what the vendor's library does not take: integers, any strides, any epilogue. A
// block computes a 64 x 64 tile through shared memory, and each thread 4 x 4 of it in registers.

struct Gemm {
    // The batch, each product a strip of one.
    Shape batch;
    Operand left, right, out, companion, bias;
    // Between rows and between columns, for the first four operands.
    u64 strides[4][2];
    u64 rows, cols, depth;
    Epilogue epilogue;
};

enum { TILE = 64, SLAB = 16, SPAN = TILE / PACK };

struct Matrix {
    Strip first;
    u64 row_stride, col_stride;

    DEVICE Matrix(const Gemm &a, const Operand &operand, int which, u64 product)
        : first(operand.strip(a.batch, product)), row_stride(a.strides[which][0]),
          col_stride(a.strides[which][1]) {}

    DEVICE Strip row(u64 index) const {
        return {first.address + index * row_stride * size_of(first.dtype), col_stride, first.dtype};
    }
    DEVICE Strip column(u64 index) const {
        return {first.address + index * col_stride * size_of(first.dtype), row_stride, first.dtype};
    }
};

// Rows are padded so that writing down a column spreads over the banks.
struct alignas(16) Slab {
    T at[SLAB][TILE + PACK];
};

// Each thread fetches one pack of a (depth, extent) matrix, in the direction in which it is
// contiguous.
struct Fetch {
    Matrix matrix;
    u64 origin, extent, depth;

    DEVICE bool runs_down() const { return matrix.row_stride < matrix.col_stride; }
    DEVICE u32 row() const {
        return runs_down() ? threadIdx.x % (SLAB / PACK) * PACK : threadIdx.x / SPAN;
    }
    DEVICE u32 col() const {
        return runs_down() ? threadIdx.x / (SLAB / PACK) : threadIdx.x % SPAN * PACK;
    }

    DEVICE Pack<T> load(u64 start) const {
        const u64 k = start + row(), j = origin + col();
        const Strip line = runs_down() ? matrix.column(j) : matrix.row(k);
        const u32 count = k >= depth || j >= extent ? 0
                          : runs_down()             ? count_within(k, depth)
                                                    : count_within(j, extent);
        return line.load(runs_down() ? k : j, count);
    }

    DEVICE void place(Pack<T> pack, Slab &slab) const {
        UNROLL for (u32 i = 0; i < PACK; i++)
            slab.at[row() + (runs_down() ? i : 0)][col() + (runs_down() ? 0 : i)] = pack.at[i];
    }
};

DEVICE void finish(const Gemm &a, u64 product, u64 row, u64 col, Pack<T> sums) {
    a.epilogue.finish(Matrix(a, a.out, 2, product).row(row),
                      Matrix(a, a.companion, 3, product).row(row), a.bias.strip(a.batch, 0), col,
                      count_within(col, a.cols), sums);
}

KERNEL(gemm, Gemm) {
    __shared__ Slab left_slab, right_slab;
    const u64 across = divide_up(a.cols, TILE), down = divide_up(a.rows, TILE);
    const u32 own_row = threadIdx.x / SPAN * PACK, own_col = threadIdx.x % SPAN * PACK;
    for (u64 task = blockIdx.x; task < across * down * a.batch.strips; task += gridDim.x) {
        const u64 product = task / across / down, top = task / across % down * TILE,
                  left = task % across * TILE;
        Fetch lefts{Matrix(a, a.left, 0, product), top, a.rows, a.depth};
        lefts.matrix.row_stride = a.strides[0][1];
        lefts.matrix.col_stride = a.strides[0][0];
        const Fetch rights{Matrix(a, a.right, 1, product), left, a.cols, a.depth};

        // Sums move into the totals now and then, which keeps a long depth accurate.
        Pack<T> sums[PACK] = {}, totals[PACK] = {};
        Pack<T> next_left = lefts.load(0), next_right = rights.load(0);
        for (u64 start = 0; start < a.depth; start += SLAB) {
            lefts.place(next_left, left_slab);
            rights.place(next_right, right_slab);
            __syncthreads();
            next_left = lefts.load(start + SLAB);
            next_right = rights.load(start + SLAB);
            UNROLL for (int k = 0; k < SLAB; k++) {
                const Run<T, PACK> x = *(const Run<T, PACK> *)&left_slab.at[k][own_row];
                const Run<T, PACK> y = *(const Run<T, PACK> *)&right_slab.at[k][own_col];
                UNROLL for (int r = 0; r < PACK; r++) {
                    UNROLL for (int c = 0; c < PACK; c++) sums[r].at[c] =
                        plus(sums[r].at[c], times(x.at[r], y.at[c]));
                }
            }
            if (start % 512 == 512 - SLAB || start + SLAB >= a.depth) {
                UNROLL for (int r = 0; r < PACK; r++) {
                    UNROLL for (int c = 0; c < PACK; c++) totals[r].at[c] =
                        plus(totals[r].at[c], sums[r].at[c]);
                    sums[r] = {};
                }
            }
            __syncthreads();
        }

        // The rows rotate through the first place, so that one copy of the epilogue serves them
        // all.
        ROLLED for (u32 r = 0; r < PACK; r++) {
            if (top + own_row + r < a.rows && left + own_col < a.cols)
                finish(a, product, top + own_row + r, left + own_col, totals[0]);
            UNROLL for (int i = 1; i < PACK; i++) totals[i - 1] = totals[i];
        }
    }
}
