// How a matrix of weights lies in memory. The layout is the same for every instruction set.
//
// A panel interleaves PANEL_ROWS rows, so that each lane of a vector belongs to one output of a product, and no sum
// across lanes is needed. The last panel is filled up with zeros. A panel of floats is [depth, PANEL_ROWS].
//
// A panel in a block format has three parts, each of which gives one item for all its rows before the next item:
// 1. For each block, a header. That is an fp16 scale, followed in Q4_1 and Q5_1 by an fp16 minimum. In Q4_K it is a
//    byte for the scale and one for the minimum, and in Q6_K a byte for the scale of each half of the block.
// 2. In Q4_K and Q6_K, for each 8 blocks, an fp16 factor of the scales, followed in Q4_K by one of the minimums.
// 3. For each block, planes with four bytes of each row. The codes 4g to 4g + 3 of a block form its group g.
//    With 8 bits, plane g is group g. Otherwise plane g % 4 has the low 4 bits of group g, in the nibble g / 4.
//    Bit 5 of a 5-bit code is bit g of plane 4. The top of a 6-bit code is the pair of bits g % 4 of plane 4 + g / 4.
#pragma once

#include "kernels.h"

enum {
    GROUPS = BLOCK_SIZE / 4,
    PLANE_BYTES = 4 * PANEL_ROWS,
    HALVES_BYTES = 2 * PANEL_ROWS, // of one fp16 for each row
    SUPER_BLOCKS = 8, // the blocks that share a factor
};

typedef struct {
    int bits;
    int zero_code; // what is subtracted from each code
    int header_bytes;
    int factor_bytes; // 0 if the format has no factors
    bool has_minimum;
    int stored_bytes; // In a GGUF file: of a block, or of all blocks that share a factor.
} BlockFormat;

// A kernel has a case for each of these, so that the compiler writes its loops anew for each format.
#define FLOAT_FORMATS(X) X(FORMAT_FLOAT32) X(FORMAT_FLOAT16) X(FORMAT_BFLOAT16)
#define BLOCK_FORMATS(X) \
    X(FORMAT_Q4_0) X(FORMAT_Q4_1) X(FORMAT_Q5_0) X(FORMAT_Q5_1) X(FORMAT_Q8_0) X(FORMAT_Q4_K) X(FORMAT_Q6_K)

INLINE BlockFormat block_format(int64_t format) {
    switch (format) {
    case FORMAT_Q4_0:
        return (BlockFormat){4, 8, HALVES_BYTES, 0, false, 18};
    case FORMAT_Q4_1:
        return (BlockFormat){4, 0, 2 * HALVES_BYTES, 0, true, 20};
    case FORMAT_Q5_0:
        return (BlockFormat){5, 16, HALVES_BYTES, 0, false, 22};
    case FORMAT_Q5_1:
        return (BlockFormat){5, 0, 2 * HALVES_BYTES, 0, true, 24};
    case FORMAT_Q4_K:
        return (BlockFormat){4, 0, 2 * PANEL_ROWS, 2 * HALVES_BYTES, true, 144};
    case FORMAT_Q6_K:
        return (BlockFormat){6, 32, 2 * PANEL_ROWS, HALVES_BYTES, false, 210};
    default: // FORMAT_Q8_0
        return (BlockFormat){8, 0, HALVES_BYTES, 0, false, 34};
    }
}

INLINE bool is_float_format(int64_t format) { return format <= FORMAT_BFLOAT16; }

// Where the parts of a panel start, in bytes.
typedef struct {
    int64_t factors;
    int64_t planes;
    int64_t end;
} PanelLayout;

INLINE PanelLayout panel_layout(int64_t format, int64_t depth) {
    if (is_float_format(format)) {
        return (PanelLayout){0, 0, depth * PANEL_ROWS * float_bytes(format)};
    }
    BlockFormat traits = block_format(format);
    int64_t blocks = depth / BLOCK_SIZE;
    int64_t factors = blocks * traits.header_bytes;
    int64_t planes = divide_up(factors + blocks / SUPER_BLOCKS * traits.factor_bytes, PLANE_BYTES) * PLANE_BYTES;
    return (PanelLayout){factors, planes, planes + blocks * traits.bits * PLANE_BYTES};
}

INLINE int64_t stored_row_bytes(int64_t format, int64_t depth) {
    if (is_float_format(format)) {
        return depth * float_bytes(format);
    }
    BlockFormat traits = block_format(format);
    return depth / BLOCK_SIZE / (traits.factor_bytes ? SUPER_BLOCKS : 1) * traits.stored_bytes;
}
