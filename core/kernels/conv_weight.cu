// The gradient of a convolution's weight: a product whose depth is the output's pixels. The depth
// is cut into parts, which the host then adds.
struct WeightGradient {
    // The parts are (parts, outputs, taps, a group's channels).
    Images x, dy, parts;
    Slide down, across;
    // For the tiled kernels only its pixels and their parts count.
    Chunks chunks;
    // A group has `channels` and `outputs`. In a tile the former are padded to whole packs.
    Divisor channels, padded_channels, outputs, taps_across;
    Divisor col_tiles, row_tiles, groups;
    u64 tasks;

    DEVICE Pixel tap_of(Pixel output, u64 tap_down, u64 tap_across) const {
        return {output.sample, down.position(output.row, tap_down),
                across.position(output.col, tap_across)};
    }
    DEVICE bool is_within(Pixel tap) const { return tap.row < down.size && tap.col < across.size; }
};

// For groups that would leave a tile nearly empty. A chunk is repeated for each tap and channel.
KERNEL(weight_gradient_directly, WeightGradient) {
    a.chunks.for_each([&](const Chunk &chunk) {
        u64 tap = chunk.repeat;
        const u64 channel = a.channels.take(tap);
        u64 tap_down = tap;
        const u64 tap_across = a.taps_across.take(tap_down);
        const GroupReader reader(a.outputs, a.channels.value, chunk.channel, chunk.count);
        const Pack<T> sums = a.chunks.sum(chunk, [&](Pixel output) {
            const Pixel pixel = a.tap_of(output, tap_down, tap_across);
            const Pack<T> x = a.is_within(pixel) ? reader.load(a.x, pixel, channel) : Pack<T>{},
                          dy = a.dy.load(output, chunk.channel, chunk.count);
            PACK_OF(products, x.at[i] * dy.at[i]);
            return products;
        });
        if (chunk.leads())
            a.parts.store({chunk.number, tap, channel}, chunk.channel, chunk.count, sums);
    });
}

// The rows of the product are a group's channels for each tap, and its columns the group's outputs.
template <int high, int wide> DEVICE void weight_gradient(const WeightGradient &a) {
    for (u64 task = blockIdx.x; task < a.tasks; task += gridDim.x) {
        u64 part = task;
        const u64 left = a.col_tiles.take(part) * (wide * SECTION),
                  top = a.row_tiles.take(part) * (high * SECTION), group = a.groups.take(part);
        const u64 first = part * a.chunks.length, depth = a.chunks.length_of(part);

        u64 channels[high];
        u32 taps_down[high], taps_across[high], counts[high];
        UNROLL for (int s = 0; s < high; s++) {
            u64 tap = top + Slab<high>::own_col(s);
            const u64 channel = a.padded_channels.take(tap);
            channels[s] = group * a.channels.value + channel;
            taps_across[s] = u32(a.taps_across.take(tap));
            taps_down[s] = u32(tap);
            counts[s] = tap < a.down.kernel ? count_within(channel, a.channels.value) : 0;
        }

        u64 index = Slab<high>::own_depth();
        Fetched x[high] = {}, dy[wide] = {};
        const auto fetch = [&] {
            const Pixel output = a.chunks.pixels.at(first + index);
            UNROLL for (int s = 0; s < high; s++) {
                const Pixel tap = a.tap_of(output, taps_down[s], taps_across[s]);
                x[s] = a.x.fetch(a.x.offset(tap, channels[s]),
                                 index < depth && a.is_within(tap) ? counts[s] : 0);
            }
            UNROLL for (int s = 0; s < wide; s++) {
                const u64 col = left + Slab<wide>::own_col(s);
                dy[s] = a.dy.fetch(a.dy.offset(output, group * a.outputs.value + col),
                                   index < depth ? count_within(col, a.outputs.value) : 0);
            }
            index += SLAB;
        };
        const auto place = [&](Slab<high> &x_slab, Slab<wide> &dy_slab) {
            UNROLL for (int s = 0; s < high; s++) x_slab.place_across(s, a.x.decode(x[s]));
            UNROLL for (int s = 0; s < wide; s++) dy_slab.place_across(s, a.dy.decode(dy[s]));
        };

        Tile<high, wide> tile;
        tile.multiply(depth, fetch, place);
        tile.drain([&](u32 row, u32 col, Pack<T> sums) {
            u64 tap = top + row;
            const u64 channel = a.padded_channels.take(tap);
            if (tap >= a.down.kernel * a.across.kernel || channel >= a.channels.value) return;
            a.parts.write(
                a.parts.offset({part, tap, channel}, group * a.outputs.value + left + col),
                count_within(left + col, a.outputs.value), bit_cast<Run<T, PACK>>(sums));
        });
    }
}

TILED_KERNEL(weight_gradient_64_64, WeightGradient, weight_gradient, 1, 1)
TILED_KERNEL(weight_gradient_128_64, WeightGradient, weight_gradient, 2, 1)
TILED_KERNEL(weight_gradient_128_128, WeightGradient, weight_gradient, 2, 2)
