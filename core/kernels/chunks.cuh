// Sums over pixels. A block takes a chunk of them for a band of channels: `width` threads lie
// across the band, and the others share out the pixels.

struct Chunk {
    u64 owner, number, repeat;
    u64 first, end;
    u64 channel;
    // Of channels, and 0 for a thread past the last.
    u32 count;
    u32 width;

    DEVICE bool leads() const { return threadIdx.x < width && count > 0; }

    // Over the block, in a fixed tree, with the result for every thread. All must call this.
    DEVICE Pack<T> fold(Pack<T> own) const {
        __shared__ Pack<T> sums[BLOCK];
        __syncthreads();
        sums[threadIdx.x] = own;
        __syncthreads();
        ROLLED for (u32 half = BLOCK / 2; half >= width; half /= 2) {
            if (threadIdx.x < half) {
                UNROLL for (int i = 0; i < PACK; i++) own.at[i] += sums[threadIdx.x + half].at[i];
                sums[threadIdx.x] = own;
            }
            __syncthreads();
        }
        return sums[threadIdx.x % width];
    }
};

struct Chunks {
    Pixels pixels;
    // An owner is a sample, or the whole batch. Each chunk is visited `repeats` times.
    Divisor per_owner, bands, repeats;
    u64 owners, owner_pixels, length, channels, width, tasks;

    DEVICE u64 length_of(u64 number) const {
        return lesser(length, owner_pixels - number * length);
    }

    template <class Visit> DEVICE void for_each(Visit visit) const {
        for (u64 task = blockIdx.x; task < tasks; task += gridDim.x) {
            u64 owner = task;
            const u64 repeat = repeats.take(owner), band = bands.take(owner),
                      number = per_owner.take(owner);
            const u64 first = owner * owner_pixels + number * length,
                      channel = (band * width + threadIdx.x % u32(width)) * PACK;
            visit(Chunk{owner, number, repeat, first, first + length_of(number), channel,
                        count_within(channel, channels), u32(width)});
        }
    }

    // This thread's share.
    template <class Visit> DEVICE void for_pixels(const Chunk &chunk, Visit visit) const {
        if (chunk.count == 0) return;
        FOUR_AT_ONCE_IF_FIXED for (u64 pixel = chunk.first + threadIdx.x / chunk.width;
                                   pixel < chunk.end; pixel += BLOCK / chunk.width)
            visit(pixels.at(pixel));
    }

    template <class Terms> DEVICE Pack<T> sum(const Chunk &chunk, Terms terms) const {
        Pack<T> sums = {};
        for_pixels(chunk, [&](Pixel pixel) {
            const Pack<T> pack = terms(pixel);
            UNROLL for (int i = 0; i < PACK; i++) sums.at[i] += pack.at[i];
        });
        return chunk.fold(sums);
    }
};
