// An operand of up to four axes, for kernels that find their own way through it.
struct Indexed {
    u64 address;
    // Of the leading axes, and then of the last.
    u64 strides[4];
    u64 dtype;

    DEVICE explicit operator bool() const { return address != 0; }

    DEVICE Strip row(u64 first = 0, u64 second = 0, u64 third = 0) const {
        const u64 offset = first * strides[0] + second * strides[1] + third * strides[2];
        return {address ? address + offset * size_of(u32(dtype)) : 0, strides[3], u32(dtype)};
    }
};

// An absent operand reads as zeros, and takes no writes.
DEVICE T read(Strip row, u64 index) { return row ? row.get(index) : T(0); }

DEVICE void write(Strip row, u64 index, T value, bool accumulates = false) {
    if (row) row.set(index, accumulates ? row.get(index) + value : value);
}
