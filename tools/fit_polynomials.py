"""Prints the coefficient tables of the vector math, highest power first. Needs mpmath."""

from collections.abc import Callable

from mpmath import chebyfit, erf, erfc, exp, log, mp, mpf, pi, sin, sqrt

mp.dps = 60
Function = Callable[[mpf], mpf]


def exp_tail(r: mpf) -> mpf:
    return (exp(r) - 1 - r) / r**2 if abs(r) > mpf(10) ** -20 else mpf(1) / 2


def ln_tail(z: mpf) -> mpf:
    s = sqrt(z)
    return (log((1 + s) / (1 - s)) / s - 2) / z


def erf_over_x(z: mpf) -> mpf:
    return erf(sqrt(z)) / sqrt(z)


def scaled_erfc(u: mpf) -> mpf:
    a = 2 * (1 + u) / (1 - u)
    return erfc(a) * exp(a * a) * (a + 2)


def sine_over_turns(z: mpf) -> mpf:
    return sin(2 * pi * sqrt(z)) / sqrt(z)


def sine_tail(z: mpf) -> mpf:
    return (sin(sqrt(z)) / sqrt(z) - 1) / z


# Name, function, interval, and the number of terms for f32 and for f64.
TABLES: list[tuple[str, Function, tuple[float, float], tuple[int, int]]] = [
    ("EXP_TAIL", exp_tail, (-0.3467, 0.3467), (5, 11)),
    ("LN_TAIL", ln_tail, (0, 0.02944), (3, 7)),
    ("ERF_OVER_X", erf_over_x, (0, 1), (7, 13)),
    ("SCALED_ERFC", scaled_erfc, (-1, 0.87), (11, 25)),
    ("SINE_OVER_TURNS", sine_over_turns, (0, 0.0625), (5, 9)),
    ("SINE_TAIL", sine_tail, (0, 2.48), (5, 9)),
]

for column, dtype in enumerate(("f32", "f64")):
    print(f"// {dtype}")
    for name, function, interval, terms in TABLES:
        coefficients, error = chebyfit(function, interval, terms[column], error=True)
        listed = ", ".join(repr(float(c)) for c in coefficients)
        print(f"const {name}: &[f64] = &[{listed}]; // error {float(error):.1e}")
