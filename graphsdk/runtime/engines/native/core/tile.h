// Tiles: the few rows and columns of a product whose sums stay in registers. The products and attention share this.
#pragma once

#include "simd.h"

enum {
    MAX_TILE_ROWS = 8,
    MAX_TILE_VECTORS = 4,
    PANEL_VECTORS = PANEL_ROWS / LANES,
    // A matrix product goes through its weights in strips. Few rows wait for memory, which is fastest as one stream, so
    // their strips are one panel wide. With AVX-512 that leaves registers unused, so many rows take wider strips.
    MIN_WIDE_ROWS = 24,
};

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
    Prefetcher upcoming; // Its step is at most a cache line.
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

// Adds the product of the operands to the sums. Those stay in registers only if `rows` and `vectors` are constants.
INLINE void multiply_tile(int rows, int vectors, Scalars left, Vectors right, int64_t depth, TileSums sums) {
    for (int64_t k = 0; k < depth; k++) {
        Floats columns[MAX_TILE_VECTORS];
        UNROLLED for (int vector = 0; vector < vectors; vector++) {
            columns[vector] = load_as(right.format, right.starts[vector] + k * right.depth_bytes);
        }
        if (right.upcoming.next) {
            prefetch_line(&right.upcoming, k * right.upcoming.step);
        }
        EACH_IN_TILE (rows, vectors) {
            Floats factor = splat(left.elements[row * left.row_stride + k * left.depth_stride]);
            sums[row][vector] = multiply_add(factor, columns[vector], sums[row][vector]);
        }
    }
}

// Returns how many bytes ahead a single pass over the weights prefetches. These are the best on AMD's Zen 5, which has
// AVX-512, and on its Zen 3. There, a format that takes less arithmetic for each byte needs a shorter distance.
INLINE int64_t prefetch_distance(int64_t format) {
    if (LANES == 16) {
        return 4096;
    }
    if (format == FORMAT_FLOAT32) {
        return 1024;
    }
    return format == FORMAT_FLOAT16 || format == FORMAT_BFLOAT16 || format == FORMAT_Q8_0 ? 2048 : 4096;
}

// Returns what to prefetch while `passes` tiles, of `turns` turns each, go over a strip of weights that has `bytes`.
// After a matrix's last strip comes the next matrix, because weights lie in the order of their use.
INLINE Prefetcher prefetcher_for(int64_t format, const char *strip, int64_t bytes, int64_t passes, int64_t turns,
                                 bool is_streamed) {
    int64_t distance = passes == 1 ? prefetch_distance(format) : bytes;
    Prefetcher prefetcher = {ahead_of(strip, distance), divide_up(bytes, passes * turns), false};
#if defined(__x86_64__)
    // This gains a few percent on Zen 5, and costs nothing on Zen 3. It has not been measured on other makes.
    prefetcher.is_read_once = passes == 1 && is_streamed && __builtin_cpu_is("amd");
#else
    (void)is_streamed;
#endif
    return prefetcher;
}

// Where a tile of a matrix product goes. Its sums are added to `bias`, or with `accumulates` to what is there.
typedef struct {
    float *result; // the tile's first element
    const float *bias; // optional, at the tile's first column
    int64_t stride;
    int64_t columns_left; // from the tile's first one on
    bool accumulates;
} TileTarget;

// This is called once for many multiply-adds, and inlining it would triple the time that the core takes to compile.
__attribute__((noinline, unused)) static void store_sums(int rows, int vectors, TileSums sums,
                                                         const TileTarget *target) {
    int64_t columns = smaller(target->columns_left, (int64_t)vectors * LANES);
    for (int64_t row = 0; row < rows; row++) {
        float *result = target->result + row * target->stride;
        const float *addends = target->accumulates ? result : target->bias;
        for (int64_t i = 0; i < columns; i += LANES) {
            Floats sum = sums[row][i / LANES];
            store_some(result + i, columns - i, addends ? sum + load_some(addends + i, columns - i, 0) : sum);
        }
    }
}

INLINE void store_tile(int rows, int vectors, TileSums sums, TileTarget target) {
    TileSums copy; // Passing the sums themselves would keep them out of the registers.
    EACH_IN_TILE (rows, vectors) {
        copy[row][vector] = sums[row][vector];
    }
    store_sums(rows, vectors, copy, &target);
}
