// A thread takes a pack of one pixel of its output. The backward pass gathers from the windows that
// cover the pixel, after the forward kernel has noted the winners of a maximum.

enum { SMALL_SIDE = 3 };

struct Pooling {
    Cells cells;
    // In the backward pass, the gradients.
    Images x, pooled;
    Slide down, across;
    // For each channel of each window, its winner. That is a byte with the number of the tap if the
    // window is small, or else a u64 with the number of the pixel within its image.
    u64 winners;
    u8 is_maximum, counts_padding, accumulates, notes_winners, is_small, pack;

    DEVICE u64 counted_taps(const Slide &slide, u64 output) const {
        const u64 margin = counts_padding ? slide.padding : 0;
        return greater(slide.taps_before(output, slide.padding + slide.size + margin) -
                           slide.taps_before(output, slide.padding - margin),
                       u64(1));
    }

    DEVICE T divisor(Pixel window) const {
        return T(counted_taps(down, window.row) * counted_taps(across, window.col));
    }

    template <class S> DEVICE Run<S, PACK> &winners_of(Pixel window, u64 channel) const {
        return global<Run<S, PACK>>(winners)[window.number * cells.packs.value + channel / PACK];
    }

    DEVICE u64 name_of(u64 tap_down, u64 tap_across, u64 row, u64 col) const {
        return is_small ? tap_down * SMALL_SIDE + tap_across : row * across.size + col;
    }

    DEVICE Pixel pixel_at(u64 sample, u64 row, u64 col) const {
        return {sample, row, col, (sample * down.size + row) * across.size + col};
    }
    DEVICE Pixel window_at(u64 sample, u64 row, u64 col) const {
        return {sample, row, col, (sample * down.outputs + row) * across.outputs + col};
    }
};

// Each (tap, position) of an output's window that lies within the image. A small window is a
// constant, so its loop unrolls and its loads overlap.
template <class Visit>
DEVICE void for_taps(const Pooling &a, const Slide &slide, u64 output, Visit visit) {
    if (a.is_small) {
        UNROLL_IF_FIXED for (u32 tap = 0; tap < SMALL_SIDE; tap++) {
            const u64 position = slide.position(output, tap);
            if (tap < slide.kernel && position < slide.size) visit(tap, position);
        }
        return;
    }
    const u64 first = slide.taps_before(output, slide.padding),
              end = slide.taps_before(output, slide.padding + slide.size);
    ROLLED for (u64 tap = first; tap < end; tap++) visit(tap, slide.position(output, tap));
}

KERNEL(pool_maximum, Pooling) {
    a.cells.for_each([&](Pixel window, u64 channel, u32 count) {
        const u64 nobody = a.is_small ? 0xFF : ~u64(0);
        Run<u64, PACK> winners;
        UNROLL for (int i = 0; i < PACK; i++) winners.at[i] = nobody;
        PACK_OF(largest, -infinity());
        for_taps(a, a.down, window.row, [&](u64 down, u64 row) {
            for_taps(a, a.across, window.col, [&](u64 across, u64 col) {
                const Pack<T> values =
                    a.x.load(a.pixel_at(window.sample, row, col), channel, count);
                UNROLL for (int i = 0; i < PACK; i++) {
                    const T value = values.at[i], best = largest.at[i];
                    if (winners.at[i] == nobody || (best == best && !(value <= best))) {
                        largest.at[i] = value;
                        winners.at[i] = a.name_of(down, across, row, col);
                    }
                }
            });
        });
        if (!a.notes_winners) return a.pooled.store(window, channel, count, largest);
        if (!a.is_small) return void(a.winners_of<u64>(window, channel) = winners);
        Run<u8, PACK> bytes;
        UNROLL for (int i = 0; i < PACK; i++) bytes.at[i] = u8(winners.at[i]);
        a.winners_of<u8>(window, channel) = bytes;
    });
}

KERNEL(pool_average, Pooling) {
    a.cells.for_each([&](Pixel window, u64 channel, u32 count) {
        // Row by row, which keeps a large window accurate.
        Pack<T> totals = {};
        for_taps(a, a.down, window.row, [&](u64, u64 row) {
            Pack<T> sums = {};
            for_taps(a, a.across, window.col, [&](u64, u64 col) {
                const Pack<T> values =
                    a.x.load(a.pixel_at(window.sample, row, col), channel, count);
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
        Pack<T> sums = {};
        a.down.for_readers(pixel.row, [&](u64 row, u64 down) {
            a.across.for_readers(pixel.col, [&](u64 col, u64 across) {
                const Pixel window = a.window_at(pixel.sample, row, col);
                const Pack<T> dy = a.pooled.load(window, channel, count);
                const auto add_if_won = [&](auto own, auto winners) {
                    UNROLL for (int i = 0; i < PACK; i++) sums.at[i] +=
                        winners.at[i] == own ? dy.at[i] : T(0);
                };
                const u64 own = a.name_of(down, across, pixel.row, pixel.col);
                if (a.is_maximum && a.is_small) {
                    add_if_won(u8(own), a.winners_of<u8>(window, channel));
                } else if (a.is_maximum) {
                    add_if_won(own, a.winners_of<u64>(window, channel));
                } else {
                    const T divisor = a.divisor(window);
                    UNROLL for (int i = 0; i < PACK; i++) sums.at[i] += dy.at[i] / divisor;
                }
            });
        });
        a.x.store_gradient(a.accumulates, pixel, channel, count, sums);
    });
}
