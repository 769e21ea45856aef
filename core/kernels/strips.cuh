// Where operands' elements lie, and how the threads share them out in packs.

// What the host knows of the way to an operand's elements. With ALIGNED, they are contiguous and
// every pack is aligned. With REPEATED, a strip is one element over and over.
enum Access { ABSENT, STRIDED, ALIGNED, REPEATED };

// Evenly spaced elements. An absent operand has the address 0.
struct Strip {
    u64 address;
    u64 stride;
    u32 dtype;
    u32 access = STRIDED;

    DEVICE explicit operator bool() const { return PX_STREAMING ? access != ABSENT : address != 0; }
    DEVICE u64 locate(u64 index) const { return address + index * stride * size_of(dtype); }

    template <class V = T> DEVICE V get(u64 index = 0) const {
        return is_native<V>(dtype) ? *global<V>(locate(index))
                                   : load_converted<V>(locate(index), dtype);
    }

    template <class V> DEVICE void set(u64 index, V value) const {
        if (is_native<V>(dtype))
            *global<V>(locate(index)) = value;
        else
            store_converted(locate(index), dtype, value);
    }

    DEVICE bool is_run(u64 index, u32 count) const {
        if (PX_STREAMING && access == ALIGNED) return count == PACK;
        return stride == 1 && count == PACK &&
               (locate(index) & (lesser(PACK * size_of(dtype), 16u) - 1)) == 0;
    }

    // `count` elements from `index`; the rest of the pack is 0.
    template <class V = T> DEVICE Pack<V> load(u64 index, u32 count) const {
        Pack<V> pack;
        if (PX_STREAMING && access == REPEATED) {
            const V value = get<V>();
            UNROLL for (u32 i = 0; i < PACK; i++) pack.at[i] = i < count ? value : V(0);
        } else if (is_run(index, count)) {
            load_run<PACK>(locate(index), dtype, pack.at);
        } else {
            UNROLL for (u32 i = 0; i < PACK; i++) pack.at[i] = i < count ? get<V>(index + i) : V(0);
        }
        return pack;
    }

    DEVICE Pack<T> load_or(T absent, u64 index, u32 count) const {
        if (*this) return load(index, count);
        Pack<T> pack;
        UNROLL for (u32 i = 0; i < PACK; i++) pack.at[i] = absent;
        return pack;
    }

    template <class V> DEVICE void store(u64 index, u32 count, Pack<V> pack) const {
        if (is_run(index, count)) {
            store_run<PACK>(locate(index), dtype, pack.at);
        } else {
            UNROLL for (u32 i = 0; i < PACK; i++) if (i < count) set(index + i, pack.at[i]);
        }
    }

    DEVICE void write(bool accumulates, u64 index, u32 count, Pack<T> pack) const {
        if (accumulates) {
            const Pack<T> present = load(index, count);
            UNROLL for (int i = 0; i < PACK; i++) pack.at[i] = plus(present.at[i], pack.at[i]);
        }
        store(index, count, pack);
    }
};

// Declares a pack whose element `i` is the expression.
#define PACK_OF(name, ...)                                                                         \
    Pack<T> name;                                                                                  \
    UNROLL for (u32 i = 0; i < PACK; i++) name.at[i] = (__VA_ARGS__)

// Axes from the innermost outward. Axis 0 runs along a strip, and the others number the strips.
struct Shape {
    u64 extents[MAX_AXES];
    u64 strips;
    u32 rank;
    u16 pack;
    // Whether the length is known to be a multiple of the pack.
    u16 has_whole_packs;

    DEVICE u64 length() const { return extents[0]; }
    DEVICE u64 packs_per_strip() const { return divide_up(length(), PACK); }
    DEVICE u32 count_from(u64 index) const {
        return PX_STREAMING && has_whole_packs ? u32(PACK)
                                               : u32(lesser(length() - index, u64(PACK)));
    }
};

struct Operand {
    u64 address;
    u64 strides[MAX_AXES];
    u32 dtype;
    u32 access;

    DEVICE explicit operator bool() const { return access != ABSENT; }

    DEVICE Strip strip(const Shape &shape, u64 number) const {
        u64 offset = 0;
        UNROLL_IF_FIXED for (u32 axis = 1; axis < MAX_AXES; axis++) {
            if (axis >= shape.rank) break;
            const u64 rest = axis + 1 < shape.rank ? number / shape.extents[axis] : 0;
            offset += (number - rest * shape.extents[axis]) * strides[axis];
            number = rest;
        }
        const u64 stride = PX_STREAMING && access == ALIGNED ? 1 : strides[0];
        return {address + offset * size_of(dtype), stride, dtype, access};
    }
};

// Where a pack lies in a shape.
struct Place {
    u64 strip;
    u64 index;
    u32 count;

    DEVICE Place(const Shape &shape, u64 pack) {
        strip = shape.rank > 1 ? pack / shape.packs_per_strip() : 0;
        index = (pack - strip * shape.packs_per_strip()) * PACK;
        count = shape.count_from(index);
    }
};

DEVICE u64 thread_number() { return u64(blockIdx.x) * BLOCK + threadIdx.x; }
DEVICE u64 thread_count() { return u64(gridDim.x) * BLOCK; }

template <class Visit> DEVICE void for_packs(const Shape &shape, Visit visit) {
    const u64 packs = shape.strips * shape.packs_per_strip();
    ROLLED for (u64 pack = thread_number(); pack < packs; pack += thread_count()) {
        Place at(shape, pack);
#ifdef PX_FIXED_WORDS
        // A copy of the code for whole packs, in which their count is a constant.
        if (at.count == PACK) {
            at.count = PACK;
            visit(at);
            continue;
        }
#endif
        visit(at);
    }
}

// A sum that carries its rounding errors along, so a long strip is as accurate as a short one.
struct Total {
    T sum = 0, lost = 0;

    DEVICE void add(Pack<T> terms, u32 count) {
        T part = terms.at[0];
        UNROLL for (u32 i = 1; i < PACK; i++) part += i < count ? terms.at[i] : T(0);
        const T next = sum + part;
        lost += (sum - next) + part;
        sum = next;
    }

    DEVICE T value() const { return sum - sum == 0 ? sum + lost : sum; }
};
