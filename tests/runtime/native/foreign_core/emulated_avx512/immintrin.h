// The AVX-512 functions that simd.h calls, in plain C. With these, any processor can test the tiles of 16 lanes.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

typedef float __m512 __attribute__((vector_size(64)));
typedef int32_t __m512i __attribute__((vector_size(64)));
typedef _Float16 __m256i __attribute__((vector_size(32)));
typedef int8_t __m128i __attribute__((vector_size(16)));
typedef uint16_t UnsignedHalves __attribute__((vector_size(32)));
typedef uint8_t UnsignedBytes __attribute__((vector_size(64)));
typedef int8_t SignedBytes __attribute__((vector_size(64)));

#define _MM_FROUND_TO_NEAREST_INT 0

#define LANE_BY_LANE(type, name, parameters, lane) \
    __attribute__((noinline, unused)) static type name parameters { \
        type result; \
        for (int i = 0; i < 16; i++) { \
            result[i] = lane; \
        } \
        return result; \
    }

static inline int32_t dot_of_four(__m512i unsigned_bytes, __m512i signed_bytes, int lane) {
    int32_t sum = 0;
    for (int i = 4 * lane; i < 4 * lane + 4; i++) {
        sum += ((UnsignedBytes)unsigned_bytes)[i] * ((SignedBytes)signed_bytes)[i];
    }
    return sum;
}

LANE_BY_LANE(__m512, _mm512_fmadd_ps, (__m512 a, __m512 b, __m512 c), fmaf(a[i], b[i], c[i]))
LANE_BY_LANE(__m512, _mm512_sqrt_ps, (__m512 x), sqrtf(x[i]))
LANE_BY_LANE(__m512, _mm512_cvtph_ps, (__m256i x), x[i])
LANE_BY_LANE(__m256i, _mm512_cvtps_ph, (__m512 x, int rounding), x[i])
LANE_BY_LANE(__m512i, _mm512_cvtepu16_epi32, (__m256i x), ((UnsignedHalves)x)[i])
LANE_BY_LANE(__m512i, _mm512_cvtepi8_epi32, (__m128i x), x[i])
LANE_BY_LANE(__m128i, _mm512_cvtepi32_epi8, (__m512i x), x[i])
LANE_BY_LANE(__m512i, _mm512_set1_epi32, (int32_t x), x)
LANE_BY_LANE(__m512i, _mm512_dpbusd_epi32, (__m512i sums, __m512i a, __m512i b), sums[i] + dot_of_four(a, b, i))
LANE_BY_LANE(__m128i, _mm_loadu_si128, (const void *source), ((const int8_t *)source)[i])

static inline void _mm_storeu_si128(void *target, __m128i x) { memcpy(target, &x, sizeof x); }
