// A thread takes a pack of one pixel of its output. The backward pass gathers from the windows that
// cover the pixel, after the forward kernel has noted the winners of a maximum.
struct Pooling {
    Cells cells;
    // In the backward pass, the gradients.
    Images x, pooled;
    Slide down, across;
    // For each pack of each window, the numbers of its winners within their image.
    Run<u64, PACK> *winners;
    u64 is_maximum, counts_padding, accumulates;

    DEVICE u64 counted_taps(const Slide &slide, u64 output) const {
        const u64 margin = counts_padding ? slide.padding : 0;
        return greater(slide.taps_before(output, slide.padding + slide.size + margin) -
                           slide.taps_before(output, slide.padding - margin),
                       u64(1));
    }

    DEVICE T divisor(Pixel window) const {
        return T(counted_taps(down, window.row) * counted_taps(across, window.col));
    }

    DEVICE Run<u64, PACK> &winners_of(Pixel window, u64 channel) const {
        const u64 number =
            (window.sample * down.outputs + window.row) * across.outputs + window.col;
        return winners[number * cells.packs.value + channel / PACK];
    }
};

KERNEL(pool_maximum, Pooling) {
    a.cells.for_each([&](Pixel window, u64 channel, u32 count) {
        const u64 nobody = ~u64(0);
        Run<u64, PACK> winners = {{nobody, nobody, nobody, nobody}};
        PACK_OF(largest, -infinity());
        a.down.for_positions(window.row, [&](u64 row) {
            a.across.for_positions(window.col, [&](u64 col) {
                const Pack<T> values = a.x.load({window.sample, row, col}, channel, count);
                UNROLL for (int i = 0; i < PACK; i++) {
                    const T value = values.at[i], best = largest.at[i];
                    if (winners.at[i] == nobody || (best == best && !(value <= best))) {
                        largest.at[i] = value;
                        winners.at[i] = row * a.across.size + col;
                    }
                }
            });
        });
        if (a.winners)
            a.winners_of(window, channel) = winners;
        else
            a.pooled.store(window, channel, count, largest);
    });
}

KERNEL(pool_average, Pooling) {
    a.cells.for_each([&](Pixel window, u64 channel, u32 count) {
        // Row by row, which keeps a large window accurate.
        Pack<T> totals = {};
        a.down.for_positions(window.row, [&](u64 row) {
            Pack<T> sums = {};
            a.across.for_positions(window.col, [&](u64 col) {
                const Pack<T> values = a.x.load({window.sample, row, col}, channel, count);
                UNROLL for (int i = 0; i < PACK; i++) sums.at[i] += values.at[i];
            });
            UNROLL for (int i = 0; i < PACK; i++) totals.at[i] += sums.at[i];
        });
        const T divisor = a.divisor(window);
        PACK_OF(averages, totals.at[i] / divisor);
        a.pooled.store(window, channel, count, averages);
    });
}

KERNEL(pool_backward, Pooling) {
    a.cells.for_each([&](Pixel pixel, u64 channel, u32 count) {
        const u64 own = pixel.row * a.across.size + pixel.col;
        Pack<T> sums = {};
        a.down.for_readers(pixel.row, [&](u64 row, u64) {
            a.across.for_readers(pixel.col, [&](u64 col, u64) {
                const Pixel window{pixel.sample, row, col};
                const Pack<T> dy = a.pooled.load(window, channel, count);
                if (a.is_maximum) {
                    const Run<u64, PACK> winners = a.winners_of(window, channel);
                    UNROLL for (int i = 0; i < PACK; i++) sums.at[i] +=
                        winners.at[i] == own ? dy.at[i] : T(0);
                } else {
                    const T divisor = a.divisor(window);
                    UNROLL for (int i = 0; i < PACK; i++) sums.at[i] += dy.at[i] / divisor;
                }
            });
        });
        a.x.store_gradient(a.accumulates, pixel, channel, count, sums);
    });
}
