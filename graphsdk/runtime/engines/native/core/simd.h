// Vectors, and the few operations on them that each instruction set spells differently.
//
// The kernels use the vector extensions of GCC and Clang, so they are written once. Contraction is off in the build,
// and every multiply-add is explicit. An element therefore gets the same bits whichever loop or tile computes it.
#pragma once

#include <math.h>
#include <string.h>

#include "kernels.h"

#if defined(WITH_AVX512)
#include <immintrin.h>
#define LANES 16
#define EVEN_LANES 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30
#define ODD_LANES 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31
#elif defined(WITH_AVX2)
#include <immintrin.h>
#define LANES 8
#define EVEN_LANES 0, 2, 4, 6, 8, 10, 12, 14
#define ODD_LANES 1, 3, 5, 7, 9, 11, 13, 15
#else
#if defined(WITH_NEON)
#include <arm_neon.h>
#endif
#define LANES 4
#define EVEN_LANES 0, 2, 4, 6
#define ODD_LANES 1, 3, 5, 7
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES))); // A comparison gives -1 where it holds, and otherwise 0.
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
typedef int8_t Bytes __attribute__((vector_size(LANES)));

#if defined(__clang__)
#define SHUFFLE(a, b, lanes) __builtin_shufflevector(a, b, lanes)
#else
#define SHUFFLE(a, b, lanes) __builtin_shuffle(a, b, (Ints){lanes})
#endif

#define UNROLLED _Pragma("GCC unroll 16")

INLINE Floats splat(float x) { return x - (Floats){0}; } // Adding would lose the sign of a zero.

INLINE Ints splat_int(int32_t x) { return x + (Ints){0}; }

INLINE Floats load(const void *source) {
    Floats vector;
    memcpy(&vector, source, sizeof vector);
    return vector;
}

INLINE void store(void *target, Floats vector) { memcpy(target, &vector, sizeof vector); }

// Loads at most `count` floats. The other lanes get `fill`.
INLINE Floats load_some(const float *source, int64_t count, float fill) {
    if (count >= LANES) {
        return load(source);
    }
    Floats vector = splat(fill);
    memcpy(&vector, source, count * sizeof(float));
    return vector;
}

INLINE void store_some(float *target, int64_t count, Floats vector) {
    if (count >= LANES) {
        store(target, vector);
    } else {
        Floats copy = vector; // Otherwise the compiler keeps the vector in memory on the usual path too.
        memcpy(target, &copy, count * sizeof(float));
    }
}

INLINE Floats choose(Ints condition, Floats then, Floats otherwise) {
    return (Floats)((condition & (Ints)then) | (~condition & (Ints)otherwise));
}

INLINE Floats absolute(Floats x) { return (Floats)((Ints)x & INT32_MAX); }

INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

// These two give NaN if either operand is NaN.
INLINE Floats maximum(Floats a, Floats b) { return choose((a > b) | (a != a), a, b); }

INLINE Floats minimum(Floats a, Floats b) { return choose((a < b) | (a != a), a, b); }

// Returns the sums of neighbouring lanes: first those of a, and then those of b.
INLINE Floats add_pairs(Floats a, Floats b) { return SHUFFLE(a, b, EVEN_LANES) + SHUFFLE(a, b, ODD_LANES); }

INLINE Floats maximum_of_pairs(Floats a, Floats b) {
    return maximum(SHUFFLE(a, b, EVEN_LANES), SHUFFLE(a, b, ODD_LANES));
}

INLINE float sum_of_lanes(Floats x) {
    UNROLLED for (int count = LANES; count > 1; count /= 2) { x = add_pairs(x, x); }
    return x[0];
}

INLINE float maximum_of_lanes(Floats x) {
    UNROLLED for (int count = LANES; count > 1; count /= 2) { x = maximum_of_pairs(x, x); }
    return x[0];
}

// These two reduce each of LANES vectors to one lane of the result. They overwrite the vectors.
INLINE Floats sums_of_each(Floats vectors[LANES]) {
    UNROLLED for (int64_t count = LANES / 2; count > 0; count /= 2) {
        UNROLLED for (int64_t i = 0; i < count; i++) { vectors[i] = add_pairs(vectors[2 * i], vectors[2 * i + 1]); }
    }
    return vectors[0];
}

INLINE Floats maximums_of_each(Floats vectors[LANES]) {
    UNROLLED for (int64_t count = LANES / 2; count > 0; count /= 2) {
        UNROLLED for (int64_t i = 0; i < count; i++) {
            vectors[i] = maximum_of_pairs(vectors[2 * i], vectors[2 * i + 1]);
        }
    }
    return vectors[0];
}

// Each instruction set now gives:
// - multiply_add(a, b, c), which is a * b + c, and square_root;
// - from_float16 and to_float16, which rounds to the nearest;
// - widen_halves and widen_bytes, which give each element a lane of its own, and store_bytes, which keeps the low byte;
// - add_dots(sums, codes, activations, bits), which adds to each lane the dot product of its four codes with four
//   activations. Codes of 8 bits are signed, and SIGNED_CODE_BIAS is added to each. Narrower ones are unsigned;
// - finish_dots, which ends a block. With codes of 4 bits, a lane may hold two sums of 16 bits until then.

#if defined(WITH_AVX512)

#define SIGNED_CODE_BIAS 128 // VNNI takes one unsigned operand.

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

INLINE Floats square_root(Floats x) { return _mm512_sqrt_ps(x); }

INLINE Floats from_float16(Halves x) { return _mm512_cvtph_ps((__m256i)x); }

INLINE Halves to_float16(Floats x) { return (Halves)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }

INLINE Words widen_halves(Halves x) { return (Words)_mm512_cvtepu16_epi32((__m256i)x); }

INLINE Ints widen_bytes(const void *source) { return (Ints)_mm512_cvtepi8_epi32(_mm_loadu_si128(source)); }

INLINE void store_bytes(void *target, Ints x) { _mm_storeu_si128(target, _mm512_cvtepi32_epi8((__m512i)x)); }

INLINE Ints add_dots(Ints sums, Words codes, const int32_t *activations, int bits) {
    Words unsigned_codes = bits == 8 ? codes ^ 0x80808080U : codes;
    return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)unsigned_codes, _mm512_set1_epi32(*activations));
}

INLINE Ints finish_dots(Ints sums, int bits) {
    (void)bits;
    return sums;
}

#elif defined(WITH_AVX2)

#define SIGNED_CODE_BIAS 0

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

INLINE Floats square_root(Floats x) { return _mm256_sqrt_ps(x); }

INLINE Floats from_float16(Halves x) { return _mm256_cvtph_ps((__m128i)x); }

INLINE Halves to_float16(Floats x) { return (Halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }

INLINE Words widen_halves(Halves x) { return (Words)_mm256_cvtepu16_epi32((__m128i)x); }

INLINE Ints widen_bytes(const void *source) { return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(source)); }

INLINE void store_bytes(void *target, Ints x) {
    __m256i gathered = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0c080400)); // within each half
    _mm_storel_epi64(target,
                     _mm_unpacklo_epi32(_mm256_castsi256_si128(gathered), _mm256_extracti128_si256(gathered, 1)));
}

INLINE Ints add_dots(Ints sums, Words codes, const int32_t *activations, int bits) {
    __m256i weights = (__m256i)codes;
    __m256i inputs = _mm256_set1_epi32(*activations);
    if (bits == 8) { // A bias would overflow the sums of pairs, so the code's sign moves to the activation.
        inputs = _mm256_sign_epi8(inputs, weights);
        weights = _mm256_abs_epi8(weights);
    }
    __m256i pairs = _mm256_maddubs_epi16(weights, inputs);
    if (bits == 4) {
        sums = (Ints)_mm256_add_epi16((__m256i)sums, pairs);
    } else {
        sums += (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
    }
    __asm__("" : "+x"(sums)); // Otherwise GCC computes all products of a block first, and runs out of registers.
    return sums;
}

INLINE Ints finish_dots(Ints sums, int bits) {
    return bits == 4 ? (Ints)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1)) : sums;
}

#else

#define SIGNED_CODE_BIAS 0

INLINE Words widen_halves(Halves x) { return __builtin_convertvector(x, Words); }

INLINE Ints widen_bytes(const void *source) {
    Bytes bytes;
    memcpy(&bytes, source, sizeof bytes);
    return __builtin_convertvector(bytes, Ints);
}

INLINE void store_bytes(void *target, Ints x) {
    Bytes bytes = __builtin_convertvector(x, Bytes);
    memcpy(target, &bytes, sizeof bytes);
}

#if defined(WITH_NEON)

INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
    return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}

INLINE Floats square_root(Floats x) { return (Floats)vsqrtq_f32((float32x4_t)x); }

INLINE Floats from_float16(Halves x) { return (Floats)vcvt_f32_f16((float16x4_t)x); }

INLINE Halves to_float16(Floats x) { return (Halves)vcvt_f16_f32((float32x4_t)x); }

INLINE Ints add_dots(Ints sums, Words codes, const int32_t *activations, int bits) {
    (void)bits; // Narrow codes are below 128, so they can count as signed.
    return (Ints)vdotq_s32((int32x4_t)sums, (int8x16_t)codes, (int8x16_t)vdupq_n_s32(*activations));
}

INLINE Ints finish_dots(Ints sums, int bits) {
    (void)bits;
    return sums;
}

#else

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

INLINE Floats square_root(Floats x) { return (Floats){sqrtf(x[0]), sqrtf(x[1]), sqrtf(x[2]), sqrtf(x[3])}; }

INLINE Floats from_float16(Halves x) {
    Words bits = widen_halves(x);
    Words shifted = (bits & 0x7fffU) << 13;
    Floats finite = (Floats)shifted * 0x1p112F; // This moves the exponent's bias from 15 to 127.
    Floats size = choose((bits & 0x7c00U) == 0x7c00U, (Floats)(shifted | 0x7f800000U), finite);
    return (Floats)((Words)size | (bits & 0x8000U) << 16);
}

INLINE Halves to_float16(Floats x) {
    Floats size = absolute(x);
    Words bits = (Words)size;
    Words normal = (bits - (112U << 23) + 0xfffU + (bits >> 13 & 1U)) >> 13;
    Words subnormal = (Words)(size + 0.5F) - (Words)splat(0.5F); // The last bit of 0.5 is worth 2^-24.
    Floats result = choose(size < 0x1p-14F, (Floats)subnormal, (Floats)normal);
    result = choose(size >= 0x1p16F, (Floats)splat_int(0x7c00), result);
    result = choose(x != x, (Floats)splat_int(0x7e00), result);
    return __builtin_convertvector((Words)result | ((Words)x >> 16 & 0x8000U), Halves);
}

typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
typedef uint16_t UnsignedShorts __attribute__((vector_size(4 * LANES)));

INLINE Shorts low_bytes(Words x) { return (Shorts)((UnsignedShorts)x << 8) >> 8; }

INLINE Ints widen_pairs(Ints pairs) { return (pairs >> 16) + ((Ints)((Words)pairs << 16) >> 16); }

INLINE Ints add_dots(Ints sums, Words codes, const int32_t *activations, int bits) {
    Words inputs = (Words)splat_int(*activations);
    // No activation is -128, so two products fit into 16 bits.
    Shorts pairs = low_bytes(codes) * low_bytes(inputs) + ((Shorts)codes >> 8) * ((Shorts)inputs >> 8);
    return bits == 4 ? (Ints)((Shorts)sums + pairs) : sums + widen_pairs((Ints)pairs);
}

INLINE Ints finish_dots(Ints sums, int bits) { return bits == 4 ? widen_pairs(sums) : sums; }

#endif
#endif

INLINE Floats from_bfloat16(Halves x) { return (Floats)(widen_halves(x) << 16); }

INLINE Halves to_bfloat16(Floats x) {
    Words bits = (Words)x;
    Words rounded = bits + 0x7fffU + (bits >> 16 & 1U);
    return __builtin_convertvector((Words)choose(x != x, splat(NAN), (Floats)rounded) >> 16, Halves);
}

// Loads a vector of one of the three float formats.
INLINE Floats load_as(int64_t format, const void *source) {
    if (format == FORMAT_FLOAT32) {
        return load(source);
    }
    Halves halves;
    memcpy(&halves, source, sizeof halves);
    return format == FORMAT_FLOAT16 ? from_float16(halves) : from_bfloat16(halves);
}

INLINE void store_as(int64_t format, void *target, Floats vector) {
    if (format == FORMAT_FLOAT32) {
        store(target, vector);
        return;
    }
    Halves halves = format == FORMAT_FLOAT16 ? to_float16(vector) : to_bfloat16(vector);
    memcpy(target, &halves, sizeof halves);
}

// Converts `count` contiguous elements from one float format to another.
INLINE void convert(int64_t source_format, const void *source, int64_t target_format, void *target, int64_t count) {
    const char *from = source;
    char *to = target;
    for (; count >= LANES; count -= LANES) {
        store_as(target_format, to, load_as(source_format, from));
        from += LANES * float_bytes(source_format);
        to += LANES * float_bytes(target_format);
    }
    if (count) {
        Floats rest = {0};
        memcpy(&rest, from, count * float_bytes(source_format));
        store_as(target_format, &rest, load_as(source_format, &rest));
        memcpy(to, &rest, count * float_bytes(target_format));
    }
}
