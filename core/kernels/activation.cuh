// The unary ops and their derivatives, for elementwise kernels and epilogues alike.

enum UnaryOp {
    IDENTITY,
    NEG,
    ABS,
    SQUARE,
    SQRT,
    EXP,
    LN,
    RELU,
    SIGMOID,
    TANH,
    SILU,
    SOFTPLUS,
    GELU,
    GELU_TANH,
    ERF,
    LEAKY_RELU,
    ELU,
    HARD_SIGMOID,
    HARD_SWISH,
    SIN,
    COS
};

#if PX_FLOAT

#define MATH(name)                                                                                 \
    DEVICE f32 name##_of(f32 x) { return name##f(x); }                                             \
    DEVICE f64 name##_of(f64 x) { return name(x); }
MATH(fabs)
MATH(sqrt)
MATH(exp)
MATH(log)
MATH(log1p)
MATH(expm1)
MATH(tanh)
MATH(erf)
MATH(erfc)
#undef MATH
DEVICE f32 fmin_of(f32 x, f32 y) { return fminf(x, y); }
DEVICE f64 fmin_of(f64 x, f64 y) { return fmin(x, y); }
DEVICE f32 fmax_of(f32 x, f32 y) { return fmaxf(x, y); }
DEVICE f64 fmax_of(f64 x, f64 y) { return fmax(x, y); }

// The vendors' code for these is long, and every epilogue would otherwise hold copies of it.
OUTLINED T sine(T x) { return sizeof(T) == 4 ? T(sinf(f32(x))) : T(sin(f64(x))); }
OUTLINED T cosine(T x) { return sizeof(T) == 4 ? T(cosf(f32(x))) : T(cos(f64(x))); }

DEVICE T infinity() { return T(bit_cast<f32>(0x7F800000u)); }

// For a divisor from 1 to 32. These are the steps of CUDA's own reciprocal and division, without
// their branch for extreme exponents, which would also keep a pack's elements from overlapping.
DEVICE T moderate_reciprocal(T divisor) {
#ifdef __CUDA_ARCH__
    if (sizeof(T) == 4) {
        f32 estimate;
        asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(estimate) : "f"(f32(divisor)));
        return fmaf(estimate, fmaf(-f32(divisor), estimate, 1), estimate);
    }
#endif
    return 1 / divisor;
}

DEVICE T moderate_quotient(T dividend, T divisor) {
    const T reciprocal = moderate_reciprocal(divisor), estimate = dividend * reciprocal;
    return mul_add(mul_add(-divisor, estimate, dividend), reciprocal, estimate);
}

// e^-|x|, from which the logistic functions follow without overflow.
DEVICE T decay(T x) { return exp_of(-fabs_of(x)); }
DEVICE T sigmoid_from(T x, T decay) { return moderate_quotient(x < 0 ? decay : T(1), 1 + decay); }
DEVICE T sigmoid(T x) { return sigmoid_from(x, decay(x)); }
DEVICE T sigmoid_slope(T decay) { return moderate_quotient(decay, (1 + decay) * (1 + decay)); }

// The standard normal distribution function, and its density. In f32 both come from one exponential
// and the CPU's polynomial `scaled_erfc`, which takes fewer instructions than the vendor's erfc.
struct Normal {
    T cdf, density;

    DEVICE explicit Normal(T x) {
        const T gaussian = exp_of(T(-0.5) * x * x);
        density = T(0.39894228040143268) * gaussian;
        if (sizeof(T) == 8) {
            cdf = T(0.5) * erfc_of(x * T(-0.70710678118654752));
            return;
        }
        const T coefficients[] = {
            8.680990158028161e-05,  7.454094401171238e-05, -0.0006042638294620203,
            -0.0008639443195442246, 0.0030625387463456438, 0.006488571346162852,
            -0.021504567462966147,  -0.03644372853547721,  0.2794716091403221,
            -0.6871606132742668,    1.0215827114014735};
        const T a = fmin_of(fabs_of(x) * T(0.70710678118654752), T(28)),
                inverse = moderate_reciprocal(a + 2);
        const T position = (a - 2) * inverse;
        T scaled = coefficients[0];
        UNROLL for (int i = 1; i < 11; i++) scaled = mul_add(scaled, position, coefficients[i]);
        const T tail = gaussian * (T(0.5) * scaled * inverse);
        cdf = x < 0 ? tail : 1 - tail;
    }
};

// Every gate has saturated by here, and a finite factor keeps infinity * 0 out of the result.
#define SATURATED T(1e4)
DEVICE T bounded(T x) { return lesser(greater(x, -SATURATED), SATURATED); }
DEVICE T gated(T x, T gate) { return greater(x, -SATURATED) * gate; }

#define LEAK T(0.01)
DEVICE T hard_sigmoid(T x) { return moderate_quotient(lesser(greater(x + 3, T(0)), T(6)), T(6)); }

// GELU's tanh form is x sigmoid(u). `cubic` is 1 for u, and 3 for x du/dx.
DEVICE T gelu_argument(T x, T cubic = 1) {
    return x * T(1.5957691216057307) * mul_add(cubic * T(0.044715) * x, x, T(1));
}

// The derivative of x sigmoid(u), given u and x du/dx.
DEVICE T gated_slope(T argument, T growth) {
    const T e = decay(argument);
    const T reciprocal = moderate_reciprocal(1 + e);
    return mul_add(growth * e, reciprocal, argument < 0 ? e : T(1)) * reciprocal;
}

DEVICE T gelu_slope(T x) {
    const Normal normal(x);
    return mul_add(bounded(x), normal.density, normal.cdf);
}

DEVICE Pack<T> derive(u32 op, bool from_output, Pack<T> saved, Pack<T> dy) {
#define DERIVE(op, formula)                                                                        \
    case op:                                                                                       \
        if (!OCCURS(PX_FIXED_OPS, op)) break;                                                      \
        UNROLL for (int i = 0; i < PACK; i++) {                                                    \
            const T x = saved.at[i], g = dy.at[i];                                                 \
            (void)x;                                                                               \
            dy.at[i] = formula;                                                                    \
        }                                                                                          \
        break;
    switch (op) {
        DERIVE(NEG, -g)
        DERIVE(ABS, g * (x > 0 ? T(1) : x < 0 ? T(-1) : x))
        DERIVE(SQUARE, g * (x + x))
        DERIVE(SQRT, g / (2 * (from_output ? x : sqrt_of(x))))
        DERIVE(EXP, g * (from_output ? x : exp_of(x)))
        DERIVE(LN, g / x)
        DERIVE(RELU, x <= 0 ? T(0) : g)
        DERIVE(SIGMOID, g * (from_output ? x * (1 - x) : sigmoid_slope(decay(x))))
        DERIVE(TANH, g * (from_output ? (1 - x) * (1 + x) : 4 * sigmoid_slope(decay(x + x))))
        DERIVE(SILU, g * gated_slope(x, bounded(x)))
        DERIVE(SOFTPLUS, g * sigmoid(x))
        DERIVE(GELU, g * gelu_slope(x))
        DERIVE(GELU_TANH, g * gated_slope(gelu_argument(bounded(x)), gelu_argument(bounded(x), 3)))
        DERIVE(ERF, g * (T(1.1283791670955126) * decay(x * x)))
        DERIVE(LEAKY_RELU, x > 0 ? g : g * LEAK)
        DERIVE(ELU, g * exp_of(lesser(x, T(0))))
        DERIVE(HARD_SIGMOID, fabs_of(x) < 3 ? g * T(1.0 / 6) : T(0))
        DERIVE(HARD_SWISH, x <= -3 ? T(0) : x >= 3 ? g : g * mul_add(x, T(1.0 / 3), T(0.5)))
        DERIVE(SIN, g * cosine(x))
        DERIVE(COS, g * -sine(x))
    }
#undef DERIVE
    return dy;
}

#endif

DEVICE Pack<T> activate(u32 op, Pack<T> pack) {
#define ACTIVATE(op, formula)                                                                      \
    case op:                                                                                       \
        if (!OCCURS(PX_FIXED_OPS, op)) break;                                                      \
        UNROLL for (int i = 0; i < PACK; i++) {                                                    \
            const T x = pack.at[i];                                                                \
            pack.at[i] = formula;                                                                  \
        }                                                                                          \
        break;
    switch (op) {
        ACTIVATE(SQUARE, times(x, x))
        ACTIVATE(RELU, greater(x, T(0)))
#if PX_FLOAT
        ACTIVATE(NEG, -x)
        ACTIVATE(ABS, fabs_of(x))
        ACTIVATE(SQRT, sqrt_of(x))
        ACTIVATE(EXP, exp_of(x))
        ACTIVATE(LN, log_of(x))
        ACTIVATE(SIGMOID, sigmoid(x))
        ACTIVATE(TANH, tanh_of(x))
        ACTIVATE(SILU, gated(x, sigmoid(x)))
        ACTIVATE(SOFTPLUS, greater(x, T(0)) + log1p_of(decay(x)))
        ACTIVATE(GELU, gated(x, Normal(x).cdf))
        ACTIVATE(GELU_TANH, gated(x, sigmoid(gelu_argument(x))))
        ACTIVATE(ERF, erf_of(x))
        ACTIVATE(LEAKY_RELU, x > 0 ? x : x * LEAK)
        ACTIVATE(ELU, x < 0 ? expm1_of(x) : x)
        ACTIVATE(HARD_SIGMOID, hard_sigmoid(x))
        ACTIVATE(HARD_SWISH, gated(x, hard_sigmoid(x)))
        ACTIVATE(SIN, sine(x))
        ACTIVATE(COS, cosine(x))
#else
        ACTIVATE(NEG, minus(0, x))
        ACTIVATE(ABS, x > 0 || T(-1) > 0 ? x : minus(0, x))
#endif
    }
#undef ACTIVATE
    return pack;
}
