// The inner loop of products of floats, which the matrix products and attention share.
#pragma once

#include "simd.h"

enum { MAX_TILE_ROWS = 8, MAX_TILE_VECTORS = 4 };

typedef Floats TileSums[MAX_TILE_ROWS][MAX_TILE_VECTORS];

// The left operand, whose elements are broadcast. The strides count elements.
typedef struct {
    const float *elements;
    int64_t row_stride;
    int64_t depth_stride;
} Scalars;

// The right operand. Each of the tile's vectors has its own start, and they all go on by `depth_bytes`.
typedef struct {
    int64_t format;
    const char *starts[MAX_TILE_VECTORS];
    int64_t depth_bytes;
    int64_t prefetch_bytes; // how far ahead to prefetch, or 0
} Vectors;

// Returns the vectors of a matrix of floats whose rows are `stride` apart.
INLINE Vectors vectors_of(const float *matrix, int64_t stride, int count) {
    Vectors vectors = {.format = FORMAT_FLOAT32, .depth_bytes = stride * (int64_t)sizeof(float)};
    UNROLLED for (int64_t index = 0; index < count; index++) {
        vectors.starts[index] = (const char *)(matrix + index * LANES);
    }
    return vectors;
}

#define EACH_IN_TILE(rows, vectors) \
    UNROLLED for (int64_t row = 0; row < (rows); row++) UNROLLED for (int64_t vector = 0; vector < (vectors); vector++)

// Adds the product of the operands to the sums. `rows` and `vectors` must be constants, so that those stay in registers.
INLINE void multiply_tile(int rows, int vectors, Scalars left, Vectors right, int64_t depth, TileSums sums) {
    for (int64_t k = 0; k < depth; k++) {
        Floats columns[MAX_TILE_VECTORS];
        UNROLLED for (int vector = 0; vector < vectors; vector++) {
            const char *place = right.starts[vector] + k * right.depth_bytes;
            columns[vector] = load_as(right.format, place);
            if (right.prefetch_bytes && vector * LANES % PANEL_ROWS == 0) {
                prefetch(place, right.prefetch_bytes);
            }
        }
        EACH_IN_TILE(rows, vectors) {
            Floats factor = splat(left.elements[row * left.row_stride + k * left.depth_stride]);
            sums[row][vector] = multiply_add(factor, columns[vector], sums[row][vector]);
        }
    }
}
