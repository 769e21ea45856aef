// A window along one axis. Tap `t` of output `o` lies at `o * stride + t * dilation - padding`.
struct Slide {
    Divisor stride, dilation;
    u64 kernel, padding, size, outputs;

    // Not below `size` if it lies in the padding, on either side.
    DEVICE u64 position(u64 output, u64 tap) const {
        return output * stride.value + tap * dilation.value - padding;
    }

    // `end` counts from the start of the padding.
    DEVICE u64 taps_before(u64 output, u64 end) const {
        const u64 start = output * stride.value;
        return end > start ? lesser(dilation.quotient(end - start - 1) + 1, kernel) : 0;
    }

    // Each (output, tap) that lies at a position.
    template <class Visit> DEVICE void for_readers(u64 position, Visit visit) const {
        const u64 padded = position + padding, reach = (kernel - 1) * dilation.value + 1;
        const u64 end = lesser(stride.quotient(padded) + 1, outputs);
        ROLLED for (u64 output = padded < reach ? 0 : stride.quotient(padded - reach) + 1;
                    output < end; output++) {
            u64 tap = padded - output * stride.value;
            if (dilation.take(tap) == 0) visit(output, tap);
        }
    }
};
