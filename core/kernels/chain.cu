// One or more elementwise ops, which hand their results on in registers. The steps are constants,
// so what the compiler leaves of this interpreter is the straight code of one chain.

enum { MAX_OPERANDS = 8, MAX_STEPS = 8, NO_OPERAND = 0xFF };

struct Step {
    enum Kind { UNARY, DERIVE_FROM_INPUT, DERIVE_FROM_OUTPUT, BINARY };
    // The bytes of `code`. OUT, X and Y are positions among the operands, and without Y the second
    // operand is the scalar.
    enum Field { KIND, OP, ACCUMULATES, OUT, X, Y, HAS_FACTOR };
    u64 code;
    u64 scalar; // The bits of an f64 for floats, or else of an integer.
    const f64 *factor;

    DEVICE T number(bool has_factor) const {
        if (!PX_FLOAT) return T(scalar);
        return T(has_factor ? bit_cast<f64>(scalar) * *factor : bit_cast<f64>(scalar));
    }
};

struct Chain {
    Shape shape;
    Operand operands[MAX_OPERANDS];
    Step steps[MAX_STEPS];
    // The bytes of `outline`: the number of steps, a bit for each operand that is read from memory,
    // and a bit for each that is written to it.
    enum Field { LENGTH, LOADED, STORED };
    u64 outline;
    Fault *fault;
};

DEVICE T divide(T x, T y, Fault *fault) {
    if (PX_FLOAT) return x / y;
    if (y == 0) fault->raise(Fault::ZERO_DIVISOR);
    return y == 0 ? T(0) : T(-1) < 0 && y == T(-1) ? minus(0, x) : x / y;
}

#if PX_FLOAT
OUTLINED T power(T x, T y) {
    return sizeof(T) == 4 ? T(powf(f32(x), f32(y))) : T(pow(f64(x), f64(y)));
}
#endif

DEVICE Pack<T> combine(u32 op, Pack<T> x, Pack<T> y, u32 count, Fault *fault) {
    enum { ADD, SUB, MUL, DIV, MIN, MAX, POW };
#define COMBINE(op, formula)                                                                       \
    case op: UNROLL for (u32 i = 0; i < PACK; i++) x.at[i] = formula; break;
    switch (op) {
        COMBINE(ADD, plus(x.at[i], y.at[i]))
        COMBINE(SUB, minus(x.at[i], y.at[i]))
        COMBINE(MUL, times(x.at[i], y.at[i]))
        COMBINE(DIV, divide(x.at[i], i < count ? y.at[i] : T(1), fault))
        COMBINE(MIN, lesser(x.at[i], y.at[i]))
        COMBINE(MAX, greater(x.at[i], y.at[i]))
#if PX_FLOAT
        COMBINE(POW, power(x.at[i], y.at[i]))
#endif
    }
#undef COMBINE
    return x;
}

// The optimizer would find the constants here too, but only after it had spent many seconds on
// eight copies of every op. So the compiler's front end is given them.
#ifdef PX_FIXED_WORDS
DEVICE constexpr u64 fixed_word(u32 wanted) {
#define FIX(index, value)                                                                          \
    if (wanted == (index)) return value;
    PX_FIXED_WORDS
#undef FIX
    return 0;
}

template <u32 value> struct Number {
    DEVICE constexpr operator u32() const { return value; }
};

template <u32 count, class Visit> DEVICE void for_numbers(Visit visit) {
    if constexpr (count > 0) {
        for_numbers<count - 1>(visit);
        visit(Number<count - 1>());
    }
}

enum {
    FIRST_STEP = (sizeof(Shape) + MAX_OPERANDS * sizeof(Operand)) / 8,
    STEP_WORDS = sizeof(Step) / 8
};
#define CODE_OF(position) fixed_word(FIRST_STEP + STEP_WORDS * u32(position))
#define OUTLINE fixed_word(FIRST_STEP + STEP_WORDS * MAX_STEPS)
#define KNOWN constexpr
#define IF_KNOWN if constexpr
#else
template <u32 count, class Visit> DEVICE void for_numbers(Visit visit) {
    ROLLED for (u32 number = 0; number < count; number++) visit(number);
}

#define CODE_OF(position) a.steps[position].code
#define OUTLINE a.outline
#define KNOWN const
#define IF_KNOWN if
#endif

DEVICE constexpr u32 byte_of(u64 word, u32 position) { return word >> 8 * position & 0xFF; }

KERNEL(chain, Chain) {
    for_packs(a.shape, [&](Place at) {
        Pack<T> values[MAX_OPERANDS];
        for_numbers<MAX_OPERANDS>([&](auto number) {
            IF_KNOWN(OCCURS(byte_of(OUTLINE, Chain::LOADED), u32(number)))
            values[number] = a.operands[number].strip(a.shape, at.strip).load(at.index, at.count);
        });
        // A result is rounded as if it had gone through memory, so fusing changes no bit.
        u32 written = 0;
        const auto value_of = [&](u32 number) {
            return OCCURS(written, number) ? rounded_to(a.operands[number].dtype, values[number])
                                           : values[number];
        };
        for_numbers<MAX_STEPS>([&](auto position) {
            IF_KNOWN(u32(position) < byte_of(OUTLINE, Chain::LENGTH)) {
                KNOWN u64 code = CODE_OF(position);
                KNOWN u32 kind = byte_of(code, Step::KIND), op = byte_of(code, Step::OP),
                          out = byte_of(code, Step::OUT);
                PACK_OF(y, a.steps[position].number(byte_of(code, Step::HAS_FACTOR)));
                IF_KNOWN(byte_of(code, Step::Y) != NO_OPERAND) y = value_of(byte_of(code, Step::Y));
                Pack<T> result = value_of(byte_of(code, Step::X));
                IF_KNOWN(kind == Step::UNARY) result = activate(op, result);
                IF_KNOWN(kind == Step::BINARY) result = combine(op, result, y, at.count, a.fault);
#if PX_FLOAT
                IF_KNOWN(kind == Step::DERIVE_FROM_INPUT || kind == Step::DERIVE_FROM_OUTPUT)
                result = derive(op, kind == Step::DERIVE_FROM_OUTPUT, result, y);
#endif
                IF_KNOWN(byte_of(code, Step::ACCUMULATES) != 0) {
                    const Pack<T> present = value_of(out);
                    UNROLL for (u32 i = 0; i < PACK; i++) result.at[i] =
                        plus(present.at[i], result.at[i]);
                }
                values[out] = result;
                written |= 1u << out;
            }
        });
        for_numbers<MAX_OPERANDS>([&](auto number) {
            IF_KNOWN(OCCURS(byte_of(OUTLINE, Chain::STORED), u32(number)))
            a.operands[number].strip(a.shape, at.strip).store(at.index, at.count, values[number]);
        });
    });
}
