// An element in a sort. No two of a list are equal, so every method gives the same order.
struct alignas(16) Entry {
    u64 key;
    u64 position;

    DEVICE bool precedes(Entry other) const {
        return key < other.key || (key == other.key && position < other.position);
    }
};

DEVICE Entry last_entry() { return {~u64(0), ~u64(0)}; }

// Floats come largest first, after NaN and with the two zeros equal; indices come smallest first.
DEVICE u64 key_of(T value) {
#if PX_FLOAT
    const u64 sign = u64(1) << (8 * sizeof(T) - 1);
    const u64 bits = sizeof(T) == 4 ? bit_cast<u32>(f32(value)) : bit_cast<u64>(f64(value));
    return value != value ? 0 : value < 0 ? bits : (sign - 1) & ~bits;
#else
    return u64(value);
#endif
}

// The first of `start..end` for which the test fails; it holds for all before and none after.
template <class Test> DEVICE u64 first_failing(u64 start, u64 end, Test test) {
    while (start < end) {
        const u64 middle = start + (end - start) / 2;
        if (test(middle))
            start = middle + 1;
        else
            end = middle;
    }
    return start;
}
