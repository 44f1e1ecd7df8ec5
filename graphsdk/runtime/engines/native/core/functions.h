// Elementary functions of vectors. Each has a relative error of a few 1e-7, and gives NaN for NaN.
#pragma once

#include "simd.h"

// Adding this to a small float rounds it to an integer, which then stands in the low bits.
#define ROUNDING_SHIFT 0x1.8p23F

// The coefficients start with that of the highest power.
INLINE Floats polynomial(Floats x, const float *coefficients, int count) {
    Floats sum = splat(coefficients[0]);
    UNROLLED for (int index = 1; index < count; index++) { sum = multiply_add(sum, x, splat(coefficients[index])); }
    return sum;
}

// Results near the subnormal range are 0, because some processors are a hundred times slower on those.
INLINE Floats exponential(Floats x) {
    static const float taylor[] = {1.F / 5040, 1.F / 720, 1.F / 120, 1.F / 24, 1.F / 6, 1.F / 2, 1, 1};
    const float log_2_high = 0x1.62e4p-1F; // It has so few bits that its multiples are exact.
    const float log_2_low = 0x1.7f7d1cp-20F;
    Ints underflows = x < -86.F;
    x = choose(underflows, splat(0), choose(x > 89.F, splat(89), x));

    // exp(x) = 2^n exp(rest). The factor is applied as 2^(n - 1) and 2, since 2^128 is no float.
    Floats shifted = multiply_add(x, splat(1.44269504F), splat(ROUNDING_SHIFT));
    Floats n = shifted - ROUNDING_SHIFT;
    Floats rest = multiply_add(n, splat(-log_2_low), multiply_add(n, splat(-log_2_high), x));
    Floats half_factor = (Floats)(((Words)shifted + 126U) << 23);
    return choose(underflows, splat(0), polynomial(rest, taylor, 8) * half_factor * 2.F);
}

INLINE Floats sigmoid(Floats x) { return 1.F / (1.F + exponential(-x)); }

INLINE Floats swish(Floats x) { return x / (1.F + exponential(-x)); }

INLINE Floats hyperbolic_tangent(Floats x) {
    static const float taylor[] = {62.F / 2835, -17.F / 315, 2.F / 15, -1.F / 3, 1};
    Floats decay = exponential(-2.F * absolute(x));
    Floats size = (1.F - decay) / (1.F + decay);
    return choose(absolute(x) < 0.25F, x * polynomial(x * x, taylor, 5), choose(x < 0.F, -size, size));
}

// For z >= 0, erfc(z) = exp(-z^2) t p(t), with t = 1 / (1 + 0.375 z). The coefficients of p are a least-squares fit
// of the relative error for z up to 9.4, where it stays below 5e-8. Rounding z^2 adds up to 5e-6 in the far tail.
INLINE Floats complementary_error(Floats x) {
    static const float fit[] = {
        0.0622917488F, -0.290933162F, 0.439739257F, -0.23771511F, 0.279413104F,
        0.119091637F,  0.20593138F,   0.210562497F, 0.211618662F,
    };
    Floats t = 1.F / multiply_add(absolute(x), splat(0.375F), splat(1));
    Floats tail = exponential(-x * x) * (t * polynomial(t, fit, 9));
    return choose(x < 0.F, 2.F - tail, tail);
}

typedef double Doubles __attribute__((vector_size(8 * LANES)));

// x is a number of quarter turns plus a rest of about pi / 4 at most. A cosine is the sine of one quarter turn more.
INLINE Floats sine(Floats x, bool is_cosine) {
    static const float sine_taylor[] = {1.F / 362880, -1.F / 5040, 1.F / 120, -1.F / 6, 1};
    static const float cosine_taylor[] = {-1.F / 3628800, 1.F / 40320, -1.F / 720, 1.F / 24, -1.F / 2, 1};
    const double half_pi_high = 0x1.921fb544p0; // It has so few bits that its multiples are exact.
    const double half_pi_low = 0x1.0b4611a626331p-34;
    Floats shifted = multiply_add(x, splat(0.636619772F), splat(ROUNDING_SHIFT));
    Doubles turns = __builtin_convertvector(shifted - ROUNDING_SHIFT, Doubles);
    Doubles wide_rest = __builtin_convertvector(x, Doubles) - turns * half_pi_high - turns * half_pi_low;
    Floats rest = __builtin_convertvector(wide_rest, Floats);

    Words quarter = (Words)shifted + (uint32_t)is_cosine;
    Floats of_odd_quarter = polynomial(rest * rest, cosine_taylor, 6);
    Floats size = choose((quarter & 1U) != 0U, of_odd_quarter, rest * polynomial(rest * rest, sine_taylor, 5));
    Floats result = choose((quarter & 2U) != 0U, -size, size);
    for (int lane = 0; lane < LANES; lane++) {
        if (fabsf(x[lane]) > 0x1p17F) { // A float cannot count so many turns exactly enough.
            result[lane] = is_cosine ? cosf(x[lane]) : sinf(x[lane]);
        }
    }
    return result;
}
