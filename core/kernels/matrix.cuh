// A matrix, or a vector as one row. The pitch is in bytes.
struct Matrix {
    u64 address, pitch, stride;
    u32 dtype, access;

    DEVICE explicit operator bool() const { return access != ABSENT; }
    DEVICE Strip row(u64 index) const {
        return {address + index * pitch, access == ALIGNED ? 1 : stride, dtype, access};
    }
};
