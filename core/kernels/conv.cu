// A convolution and its input's gradient are the same correlation: each pixel of the output sums
// taps of a source times a weight. The gradient of a strided one falls into phases, the pixels with
// one remainder by the stride, each of which meets only some taps. No zeros are multiplied for it.

// Those of one phase.
struct Taps {
    // The kernel's size if there is none.
    u32 first;
    // In the source, for the phase's first output.
    i64 origin;
};

// Along one axis, output `step * phases + phase` meets tap `t` where
// `step * stride + (phase + offset + t * dilation) / phases` is whole.
struct Sweep {
    Divisor phases, tap_step;
    i64 offset, dilation, position_step;
    u64 stride, kernel, source_size, out_size;

    DEVICE Taps taps(u64 phase) const {
        ROLLED for (u32 tap = 0; tap < lesser(tap_step.value, kernel); tap++) {
            const i64 shift = i64(phase) + offset + tap * dilation;
            u64 distance = shift < 0 ? -shift : shift;
            if (phases.take(distance) == 0)
                return {tap, shift < 0 ? -i64(distance) : i64(distance)};
        }
        return {u32(kernel), 0};
    }

    DEVICE u32 count(Taps taps) const {
        return u32(tap_step.quotient(kernel - taps.first + tap_step.value - 1));
    }
    DEVICE u64 tap(Taps taps, u32 index) const { return taps.first + index * tap_step.value; }
    DEVICE u64 start(Taps taps, u64 step) const { return step * stride + taps.origin; }
};

OUTLINED Pack<T> activate_outlined(u32 op, Pack<T> pack) { return activate(op, pack); }

struct Correlation {
    // The weight's axes are a group's columns, its channels, and the taps.
    Images source, weight, scale, bias, residual, out;
    Sweep down, across;
    // The output's, for the direct kernel.
    Cells cells;
    // Of one phase, for the tiled kernels, and what their tasks are numbered by.
    Pixels steps;
    Divisor col_tiles, row_tiles, phases_across, phases_down, parts;
    u64 samples, tasks;
    // A few tiles share out their depth in whole slabs. Each part's sums are then a batch of `out`.
    u64 part_depth;
    // A group has `channels` of the source and `columns` of the output.
    Divisor columns;
    u64 channels, groups, weight_group_stride;
    // The weight as [taps][packed_channels][pitch], with the groups `group_pitch` apart in a row.
    T *packed;
    Divisor pitch, group_pitch;
    u64 packed_channels;
    u64 activation;

    DEVICE const T *packed_row(u64 tap_down, u64 tap_across, u64 channel) const {
        return packed +
               ((tap_down * across.kernel + tap_across) * packed_channels + channel) * pitch.value;
    }

    DEVICE void finish(Pixel pixel, u64 channel, u32 count, Pack<T> values) const {
        if (scale) {
            const Pack<T> factors = scale.load({}, channel, count);
            UNROLL for (int i = 0; i < PACK; i++) values.at[i] *= factors.at[i];
        }
        if (bias) {
            const Pack<T> terms = bias.load({}, channel, count);
            UNROLL for (int i = 0; i < PACK; i++) values.at[i] += terms.at[i];
        }
        if (residual) {
            const Pack<T> terms = residual.load(pixel, channel, count);
            UNROLL for (int i = 0; i < PACK; i++) values.at[i] += terms.at[i];
        }
        if (activation == RELU)
            values = activate(RELU, values);
        else if (activation != IDENTITY)
            values = activate_outlined(u32(activation), values);
        out.store(pixel, channel, count, values);
    }
};

// A thread takes all taps of one channel and column. What pads the packed weight is 0.
KERNEL(pack_weight, Correlation) {
    const u64 plane = a.packed_channels * a.pitch.value;
    for (u64 index = thread_number(); index < plane; index += thread_count()) {
        u64 channel = index, group = a.pitch.take(channel);
        const u64 column = a.group_pitch.take(group);
        const bool exists = channel < a.channels && group < a.groups && column < a.columns.value;
        T *packed = a.packed + index;
        ROLLED for (u64 row = 0; row < a.down.kernel; row++) {
            ROLLED for (u64 col = 0; col < a.across.kernel; col++, packed += plane) {
                const u64 offset =
                    group * a.weight_group_stride + a.weight.offset({column, row, col}, channel);
                *packed = exists ? a.weight.get(offset) : T(0);
            }
        }
    }
}

// For groups that would leave a tile nearly empty. A pack may span several.
KERNEL(correlate_directly, Correlation) {
    a.cells.for_each([&](Pixel pixel, u64 column, u32 count) {
        u64 step_down = pixel.row, step_across = pixel.col;
        const Taps down = a.down.taps(a.down.phases.take(step_down)),
                   across = a.across.taps(a.across.phases.take(step_across));
        const u32 rows = a.down.count(down), cols = a.across.count(across);
        const GroupReader reader(a.columns, a.channels, column, count);
        Pack<T> sums = {};
        ROLLED for (u32 r = 0; r < rows; r++) {
            ROLLED for (u32 c = 0; c < cols; c++) {
                const Pixel tap{pixel.sample,
                                a.down.start(down, step_down) + r * a.down.position_step,
                                a.across.start(across, step_across) + c * a.across.position_step};
                const bool is_within =
                    tap.row < a.down.source_size && tap.col < a.across.source_size;
                const T *weights =
                    a.packed_row(a.down.tap(down, r), a.across.tap(across, c), 0) + column;
                ROLLED for (u64 channel = 0; channel < a.channels; channel++) {
                    const Pack<T> x = is_within ? reader.load(a.source, tap, channel) : Pack<T>{},
                                  w = load_aligned(weights + channel * a.pitch.value);
                    UNROLL for (int i = 0; i < PACK; i++) sums.at[i] += x.at[i] * w.at[i];
                }
            }
        }
        a.finish(pixel, column, count, sums);
    });
}

// A place in the product's depth, which runs over a phase's taps and within each over the channels.
struct Cursor {
    u64 channel;
    u32 across, down;

    DEVICE void advance(u64 distance, u64 channels, u32 taps_across) {
        channel += distance;
        ROLLED while (channel >= channels) {
            channel -= channels;
            if (++across == taps_across) across = 0, down++;
        }
    }
};

// The rows of the product are the pixels of one phase, and its columns those of one group.
template <int high, int wide> DEVICE void correlate(const Correlation &a) {
    for (u64 task = blockIdx.x; task < a.tasks; task += gridDim.x) {
        u64 group = task;
        const u64 left = a.col_tiles.take(group) * (wide * SECTION),
                  phase_across = a.phases_across.take(group),
                  phase_down = a.phases_down.take(group),
                  top = a.row_tiles.take(group) * (high * SECTION), part = a.parts.take(group);
        const Taps down = a.down.taps(phase_down), across = a.across.taps(phase_across);
        const u32 taps_down = a.down.count(down), taps_across = a.across.count(across);
        const u64 depth = a.packed_channels * taps_down * taps_across,
                  start = lesser(part * a.part_depth, depth);

        // Of the source, a thread fetches one pack of the depth for a pixel of each section.
        const u32 own_pixel = threadIdx.x / (SLAB / PACK),
                  own_depth = threadIdx.x % (SLAB / PACK) * PACK;
        Pixel corners[high];
        UNROLL for (int s = 0; s < high; s++) {
            const Pixel step = a.steps.at(top + s * SECTION + own_pixel);
            corners[s] = {lesser(step.sample, a.samples - 1), a.down.start(down, step.row),
                          a.across.start(across, step.col)};
        }
        Cursor in_source = {}, in_weight = {};
        in_source.advance(start + own_depth, a.packed_channels, taps_across);
        in_weight.advance(start + Slab<wide>::own_depth(), a.packed_channels, taps_across);

        Fetched sources[high] = {};
        Pack<T> weights[wide] = {};
        const auto fetch = [&] {
            const u32 count =
                in_source.down < taps_down ? count_within(in_source.channel, a.channels) : 0;
            UNROLL for (int s = 0; s < high; s++) {
                const Pixel tap{corners[s].sample,
                                corners[s].row + in_source.down * a.down.position_step,
                                corners[s].col + in_source.across * a.across.position_step};
                const bool is_within =
                    tap.row < a.down.source_size && tap.col < a.across.source_size;
                sources[s] =
                    a.source.fetch(a.source.offset(tap, group * a.channels + in_source.channel),
                                   is_within ? count : 0);
            }
            const T *row = a.packed_row(a.down.tap(down, in_weight.down),
                                        a.across.tap(across, in_weight.across), in_weight.channel) +
                           group * a.group_pitch.value;
            UNROLL for (int s = 0; s < wide; s++) {
                const u64 column = left + Slab<wide>::own_col(s);
                weights[s] = in_weight.down < taps_down && column < a.columns.value
                                 ? load_aligned(row + column)
                                 : Pack<T>{};
            }
            in_source.advance(SLAB, a.packed_channels, taps_across);
            in_weight.advance(SLAB, a.packed_channels, taps_across);
        };
        const auto place = [&](Slab<high> &source_slab, Slab<wide> &weight_slab) {
            UNROLL for (int s = 0; s < high; s++) {
                const Pack<T> pack = a.source.decode(sources[s]);
                UNROLL for (int i = 0; i < PACK; i++)
                    source_slab.at[own_depth + i][s * SECTION + own_pixel] = pack.at[i];
            }
            UNROLL for (int s = 0; s < wide; s++) weight_slab.place_across(s, weights[s]);
        };

        Tile<high, wide> tile;
        tile.multiply(lesser(a.part_depth, depth - start), fetch, place);
        tile.drain([&](u32 row, u32 col, Pack<T> sums) {
            const Pixel step = a.steps.at(top + row);
            const Pixel pixel{part * a.samples + step.sample,
                              step.row * a.down.phases.value + phase_down,
                              step.col * a.across.phases.value + phase_across};
            const u32 count = count_within(left + col, a.columns.value);
            if (count > 0 && step.sample < a.samples && pixel.row < a.down.out_size &&
                pixel.col < a.across.out_size)
                a.finish(pixel, group * a.columns.value + left + col, count, sums);
        });
    }
}

TILED_KERNEL(correlate_64_64, Correlation, correlate, 1, 1)
TILED_KERNEL(correlate_128_64, Correlation, correlate, 2, 1)
TILED_KERNEL(correlate_128_128, Correlation, correlate, 2, 2)

// Here the source holds the parts' sums.
KERNEL(finish_parts, Correlation) {
    a.cells.for_each([&](Pixel pixel, u64 column, u32 count) {
        Pack<T> sums = {};
        ROLLED for (u64 part = 0; part < a.parts.value; part++) {
            const Pack<T> terms = a.source.load(
                {part * a.samples + pixel.sample, pixel.row, pixel.col}, column, count);
            UNROLL for (int i = 0; i < PACK; i++) sums.at[i] += terms.at[i];
        }
        a.finish(pixel, column, count, sums);
    });
}
