// A block's tile of a product whose factors are gathered as they are needed. The tile has `down` x
// `across` sections of 64 x 64, and each thread keeps 4 x 4 of every section in registers.

enum { SECTION = 64, SLAB = 16, SPAN = SECTION / PACK };

// Rows are padded so that writing down a column spreads over the banks.
template <int sections> struct alignas(16) Slab {
    T at[SLAB][sections * SECTION + PACK];

    // The threads lie across the slab, each with a pack of every section.
    static DEVICE u32 own_depth() { return threadIdx.x / SPAN; }
    static DEVICE u32 own_col(int section) { return section * SECTION + threadIdx.x % SPAN * PACK; }

    DEVICE void place_across(int section, Pack<T> pack) {
        *(Run<T, PACK> *)&at[own_depth()][own_col(section)] = bit_cast<Run<T, PACK>>(pack);
    }
};

template <int down, int across> struct Tile {
    Pack<T> sums[down * PACK][across] = {};

    static DEVICE u32 own_row(u32 index) {
        return index / PACK * SECTION + threadIdx.x / SPAN * PACK + index % PACK;
    }

    DEVICE void add(const Slab<down> &left, const Slab<across> &right) {
        _Pragma("unroll 4") for (int k = 0; k < SLAB; k++) {
            Pack<T> y[across];
            UNROLL for (int s = 0; s < across; s++) y[s] =
                load_aligned(&right.at[k][right.own_col(s)]);
            UNROLL for (int top = 0; top < down * PACK; top += PACK) {
                const Pack<T> x = load_aligned(&left.at[k][own_row(top)]);
                UNROLL for (int r = 0; r < PACK; r++) {
                    UNROLL for (int s = 0; s < across; s++) {
                        UNROLL for (int c = 0; c < PACK; c++) sums[top + r][s].at[c] +=
                            x.at[r] * y[s].at[c];
                    }
                }
            }
        }
    }

    // `fetch()` starts the loads of the next slabs, which arrive while the ones before are
    // multiplied, and `place(left, right)` stores them.
    template <class Fetch, class Place> DEVICE void multiply(u64 depth, Fetch fetch, Place place) {
        __shared__ Slab<down> lefts[2];
        __shared__ Slab<across> rights[2];
        const u64 slabs = divide_up(depth, SLAB);
        ROLLED for (u64 step = 0; step <= slabs; step++) {
            const u32 next = step % 2;
            if (step < slabs) fetch();
            if (step > 0) add(lefts[1 - next], rights[1 - next]);
            if (step < slabs) place(lefts[next], rights[next]);
            __syncthreads();
        }
    }

    // As (row, col, pack). The packs rotate through the first place, so that one copy of `visit`
    // serves them all.
    template <class Visit> DEVICE void drain(Visit visit) {
        ROLLED for (u32 index = 0; index < down * PACK * across; index++) {
            visit(own_row(index / across), Slab<across>::own_col(index % across), sums[0][0]);
            UNROLL for (int i = 1; i < down * PACK * across; i++)
                sums[(i - 1) / across][(i - 1) % across] = sums[i / across][i % across];
        }
    }
};

// f64 has the registers and the shared memory for one section only, and the host asks for no more.
#define TILED_KERNEL(name, Arguments, body, down, across)                                          \
    KERNEL(name, Arguments) {                                                                      \
        if constexpr (sizeof(T) == 4 || down * across == 1) body<down, across>(a);                 \
    }
