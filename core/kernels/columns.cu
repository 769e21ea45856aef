// Between images and their patches. A thread gathers one element, and neighbours lie along a row,
// as the columns do.
struct Columns {
    // `columns` is (batch, channels * taps, positions).
    Images x, columns;
    Slide down, across;
    // The output's, with the planes of all samples in the place of the batch.
    Pixels pixels;
    Divisor channels, taps_down, taps_across;
    u64 count;

    DEVICE u64 column_offset(u64 sample, u64 channel, u64 tap_down, u64 tap_across, u64 row,
                             u64 col) const {
        return columns.offset({sample, row * across.outputs + col, 0},
                              (channel * down.kernel + tap_down) * across.kernel + tap_across);
    }
};

KERNEL(im2col, Columns) {
    for (u64 index = thread_number(); index < a.count; index += thread_count()) {
        const Pixel out = a.pixels.at(index);
        u64 sample = out.sample;
        const u64 tap_across = a.taps_across.take(sample), tap_down = a.taps_down.take(sample),
                  channel = a.channels.take(sample);
        const Pixel in{sample, a.down.position(out.row, tap_down),
                       a.across.position(out.col, tap_across)};
        const bool is_within = in.row < a.down.size && in.col < a.across.size;
        a.columns.set(a.column_offset(sample, channel, tap_down, tap_across, out.row, out.col),
                      is_within ? a.x.get(a.x.offset(in, channel)) : T(0));
    }
}

KERNEL(col2im, Columns) {
    for (u64 index = thread_number(); index < a.count; index += thread_count()) {
        Pixel pixel = a.pixels.at(index);
        const u64 channel = a.channels.take(pixel.sample), offset = a.x.offset(pixel, channel);
        T sum = 0;
        a.down.for_readers(pixel.row, [&](u64 row, u64 tap_down) {
            a.across.for_readers(pixel.col, [&](u64 col, u64 tap_across) {
                sum += a.columns.get(
                    a.column_offset(pixel.sample, channel, tap_down, tap_across, row, col));
            });
        });
        a.x.set(offset, a.x.get(offset) + sum);
    }
}
