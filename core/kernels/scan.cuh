// What the scans share. They compute in f32.

// Three axes of f32, f16 or bf16. An absent operand has the address 0, and reads as zeros.
struct Grid {
    u64 address, strides[3], dtype;

    DEVICE explicit operator bool() const { return address != 0; }

    DEVICE Grid moved(u64 bytes) const {
        Grid grid = *this;
        grid.address += address ? bytes : 0;
        return grid;
    }

    DEVICE u64 locate(u64 i, u64 j, u64 k) const {
        return address + i * strides[0] + j * strides[1] + k * strides[2];
    }

    // Unless it is `there`, an element is 0.
    DEVICE f32 get(u64 i, u64 j, u64 k, bool there = true) const {
        if (!there || !address) return 0;
        if (dtype == F32) return *global<f32>(locate(i, j, k));
        const u16 bits = *global<u16>(locate(i, j, k));
        return dtype == F16 ? from_f16(bits) : from_bf16(bits);
    }

    DEVICE void set(u64 i, u64 j, u64 k, f32 value, bool accumulates = false) const {
        if (!address) return;
        if (accumulates) value += get(i, j, k);
        if (dtype == F32)
            *global<f32>(locate(i, j, k)) = value;
        else
            *global<u16>(locate(i, j, k)) = dtype == F16 ? to_f16(value) : to_bf16(value);
    }
};

// The gradient from which a backward pass starts. With `y`, it is relevance over the stabilized
// `y`.
struct Upstream {
    Grid dy, y;
    f64 eps;

    DEVICE f32 get(u64 sample, u64 step, u64 channel, bool there) const {
        const f32 given = dy.get(sample, step, channel, there);
        if (!y || !there) return given;
        const f32 output = y.get(sample, step, channel);
        const f32 divisor = output + f32(output >= 0 ? eps : -eps);
        return divisor == 0 ? 0 : given / divisor;
    }

    // What goes on to an input, given its gradient.
    DEVICE f32 result(f32 gradient, f32 input) const { return y ? gradient * input : gradient; }
};
