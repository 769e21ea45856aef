// For a pack of a convolution's outputs, reads one channel of the group that each belongs to.
struct GroupReader {
    u64 first_channels[PACK];
    u32 count;
    bool is_depthwise;

    // A group has `outputs` and `channels`.
    DEVICE GroupReader(const Divisor &outputs, u64 channels, u64 first_output, u32 count)
        : count(count), is_depthwise(outputs.value == 1 && channels == 1) {
        UNROLL for (int i = 0; i < PACK; i++) first_channels[i] =
            outputs.quotient(first_output + i) * channels;
    }

    DEVICE Pack<T> load(const Images &x, Pixel pixel, u64 channel) const {
        if (is_depthwise) return x.load(pixel, first_channels[0], count);
        PACK_OF(pack, i < count ? x.get(x.offset(pixel, first_channels[i] + channel)) : T(0));
        return pack;
    }
};
