// Images of (batch, channels, height, width). A thread takes a pack of neighbouring channels, so
// accesses coalesce where the channels lie together.

OUTLINED u64 divide_large(u64 number, u64 divisor) { return number / divisor; }

// Divides by multiplying with floor((2^64 - 1) / value), which is exact below 2^32.
struct Divisor {
    u64 value, reciprocal;

    DEVICE u64 quotient(u64 number) const {
        if ((number + 1) >> 32) return divide_large(number, value);
        const u64 next = u32(number + 1);
        return ((reciprocal >> 32) * next + (u32(reciprocal) * next >> 32)) >> 32;
    }

    // Returns the remainder, and leaves the quotient.
    DEVICE u64 take(u64 &number) const {
        const u64 whole = number;
        number = quotient(whole);
        return whole - number * value;
    }
};

DEVICE Pack<T> load_aligned(const T *address) {
    return bit_cast<Pack<T>>(*(const Run<T, PACK> *)address);
}

struct Pixel {
    u64 sample, row, col;
    // Its position in the batch, which only streaming kernels use.
    u64 number = 0;
};

// Numbers a batch's pixels in row-major order.
struct Pixels {
    Divisor rows, cols;

    DEVICE Pixel at(u64 number) const {
        u64 sample = number;
        const u64 col = cols.take(sample), row = rows.take(sample);
        return {sample, row, col, number};
    }
};

// A pack as it is stored. Decoding it later lets other work hide the load's latency.
struct Fetched {
    u32 words[PACK * sizeof(T) / 4];
};

// Of T, or of a half type beside f32: far less code than a Strip. An absent one has the address 0.
struct Images {
    u64 address;
    u64 strides[4];
    u32 dtype;
    // ALIGNED also says that the pixels of the whole batch are evenly spaced, and the packs whole.
    u32 access;

    DEVICE explicit operator bool() const { return access != ABSENT; }
    DEVICE bool is_aligned() const { return PX_STREAMING && access == ALIGNED; }
    DEVICE bool is_half() const { return sizeof(T) == 4 && dtype != F32; }
    DEVICE T widened(u16 bits) const { return dtype == F16 ? from_f16(bits) : from_bf16(bits); }
    DEVICE u16 rounded(T value) const {
        return dtype == F16 ? to_f16(f32(value)) : to_bf16(f32(value));
    }

    DEVICE u64 offset(Pixel pixel, u64 channel) const {
        if (is_aligned()) return pixel.number * strides[3] + channel;
        return pixel.sample * strides[0] + channel * strides[1] + pixel.row * strides[2] +
               pixel.col * strides[3];
    }

    DEVICE T get(u64 offset) const {
        return is_half() ? widened(global<u16>(address)[offset]) : global<T>(address)[offset];
    }

    DEVICE void set(u64 offset, T value) const {
        if (is_half())
            global<u16>(address)[offset] = rounded(value);
        else
            global<T>(address)[offset] = value;
    }

    template <class S> DEVICE bool is_run(const S *first, u32 count) const {
        if (is_aligned()) return true;
        return strides[1] == 1 && count == PACK && u64(first) % alignof(Run<S, PACK>) == 0;
    }

    template <class S> DEVICE Run<S, PACK> read(u64 offset, u32 count) const {
        const S *first = global<S>(address) + offset;
        if (is_run(first, count)) return *(const Run<S, PACK> *)first;
        Run<S, PACK> run;
        UNROLL for (u32 i = 0; i < PACK; i++) run.at[i] = i < count ? first[i * strides[1]] : S(0);
        return run;
    }

    template <class S> DEVICE void write(u64 offset, u32 count, Run<S, PACK> run) const {
        S *first = global<S>(address) + offset;
        if (is_run(first, count)) {
            *(Run<S, PACK> *)first = run;
        } else {
            UNROLL for (u32 i = 0; i < PACK; i++) if (i < count) first[i * strides[1]] = run.at[i];
        }
    }

    // `count` channels; the rest of the pack is 0.
    DEVICE Fetched fetch(u64 offset, u32 count) const {
        if (!is_half()) return bit_cast<Fetched>(read<T>(offset, count));
        const Run<u16, PACK> halves = read<u16>(offset, count);
        Fetched fetched = {};
        memcpy(fetched.words, &halves, sizeof halves);
        return fetched;
    }

    DEVICE Pack<T> decode(Fetched fetched) const {
        if (!is_half()) return bit_cast<Pack<T>>(fetched);
        PACK_OF(pack, from_halves(dtype, fetched.words[i / 2], i % 2 != 0));
        return pack;
    }

    DEVICE Pack<T> load(Pixel pixel, u64 channel, u32 count) const {
        return decode(fetch(offset(pixel, channel), count));
    }

    DEVICE void store(Pixel pixel, u64 channel, u32 count, Pack<T> pack) const {
        if (!is_half()) return write(offset(pixel, channel), count, bit_cast<Run<T, PACK>>(pack));
        Run<u32, PACK / 2> pairs;
        UNROLL for (u32 i = 0; i < PACK; i += 2) pairs.at[i / 2] =
            to_halves(dtype, f32(pack.at[i]), f32(pack.at[i + 1]));
        write(offset(pixel, channel), count, bit_cast<Run<u16, PACK>>(pairs));
    }

    DEVICE void store_gradient(bool accumulates, Pixel pixel, u64 channel, u32 count,
                               Pack<T> pack) const {
        if (accumulates) {
            const Pack<T> present = load(pixel, channel, count);
            UNROLL for (int i = 0; i < PACK; i++) pack.at[i] += present.at[i];
        }
        store(pixel, channel, count, pack);
    }

    // For the few values of each channel that may have any float dtype.
    DEVICE Strip channels_of(u64 sample) const {
        return {address + sample * strides[0] * size_of(dtype), strides[1], dtype};
    }
};

// A thread for each pack of each pixel.
struct Cells {
    Pixels pixels;
    Divisor packs;
    u64 channels, count;

    // As (pixel, channel, count).
    template <class Visit> DEVICE void for_each(Visit visit) const {
        ROLLED for (u64 cell = thread_number(); cell < count; cell += thread_count()) {
            u64 pixel = cell;
            const u64 channel = packs.take(pixel) * PACK;
            visit(pixels.at(pixel), channel, count_within(channel, channels));
        }
    }
};
