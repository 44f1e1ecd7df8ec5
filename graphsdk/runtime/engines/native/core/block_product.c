// Matrix products with weights in a block format. The activations are rounded to int8 first, as llama.cpp does.
//
// Each output adds its blocks in order, whatever the tile. So a row gets the same bits alone and in a batch.

#include "blocks.h"
#include "functions.h"
#include "tile.h"

enum {
    TILE_VECTORS = LANES == 4 ? 4 : 2,
    TILE_COLUMNS = TILE_VECTORS * LANES,
    TILE_ROWS = 4,
    // Rows are taken in bands, which stay in the second-level cache while the weights pass by.
    BAND_BYTES = 384 << 10,
    CACHE_LINE = 64,
};

typedef struct {
    int32_t groups[GROUPS]; // four codes in each
    float scale;
    float sum; // of the rounded values
    int32_t negated_code_sums[2]; // of the whole block, and of its second half
} Activations;

_Static_assert(sizeof(Activations) == QUANTIZED_BLOCK_BYTES, "Python allocates by this size");

INLINE void quantize_block(const float *x, Activations *block) {
    Floats sizes = splat(0);
    UNROLLED for (int i = 0; i < BLOCK_SIZE; i += LANES) { sizes = maximum(sizes, absolute(load(x + i))); }
    float largest = maximum_of_lanes(sizes);
    // If an element is not finite, the codes are 0 and the scale is not finite. The products are then NaN.
    bool is_usable = largest > 1e-35F && largest < INFINITY;
    float factor = is_usable ? 127 / largest : 0;

    Floats half_sums[2] = {0};
    UNROLLED for (int i = 0; i < BLOCK_SIZE; i += LANES) {
        Floats shifted = is_usable ? load(x + i) * factor + ROUNDING_SHIFT : splat(ROUNDING_SHIFT);
        Bytes codes = __builtin_convertvector((Ints)shifted, Bytes);
        memcpy((char *)block->groups + i, &codes, sizeof codes);
        half_sums[i / (BLOCK_SIZE / 2)] += shifted - ROUNDING_SHIFT;
    }
    float code_sum = sum_of_lanes(half_sums[0] + half_sums[1]);
    block->scale = largest / 127;
    block->sum = code_sum * block->scale;
    block->negated_code_sums[0] = -(int32_t)code_sum;
    block->negated_code_sums[1] = -(int32_t)sum_of_lanes(half_sums[1]);
}

void KERNEL(quantize)(const void *instruction, const Task *task) {
    const Quantize *quantize = instruction;
    Range rows = share_of(task, quantize->rows);
    Activations *block = (Activations *)locate(task, quantize->result) + rows.start * (quantize->depth / BLOCK_SIZE);
    for (int64_t row = rows.start; row < rows.stop; row++) {
        const float *x = (const float *)locate(task, quantize->x) + row * quantize->width;
        for (int64_t start = -quantize->first; start < quantize->depth - quantize->first; start += BLOCK_SIZE) {
            if (start >= 0 && start + BLOCK_SIZE <= quantize->width) {
                quantize_block(x + start, block++);
                continue;
            }
            float padded[BLOCK_SIZE] = {0};
            for (int64_t i = larger(start, 0); i < smaller(start + BLOCK_SIZE, quantize->width); i++) {
                padded[i - start] = x[i];
            }
            quantize_block(padded, block++);
        }
    }
}

// The operands of one tile.
typedef struct {
    const Activations *x;
    int64_t blocks; // in each row
    Lanes weights[TILE_VECTORS];
} Tile;

// Adds the products of some groups of one block: of all of them, or in Q6_K of one half.
INLINE void add_groups(int64_t format, int rows, const Tile *tile, int64_t block, int half, TileSums sums) {
    BlockFormat traits = block_format(format);
    int group_count = format == FORMAT_Q6_K ? GROUPS / 2 : GROUPS;
    int zero_code = traits.bits == 8 ? SIGNED_CODE_BIAS : traits.zero_code;
    const Activations *x = tile->x + block;

    Ints dots[TILE_ROWS][TILE_VECTORS];
    EACH_IN_TILE(rows, TILE_VECTORS) {
        const int32_t *code_sums = x[row * tile->blocks].negated_code_sums;
        bool is_first_half = format == FORMAT_Q6_K && half == 0;
        dots[row][vector] = splat_int(is_first_half ? code_sums[0] - code_sums[1] : code_sums[half]) * zero_code;
    }
    UNROLLED for (int group = half * group_count; group < (half + 1) * group_count; group++) {
        EACH_IN_TILE(rows, TILE_VECTORS) {
            Words codes = codes_of(format, tile->weights[vector], block, group);
            dots[row][vector] = add_dots(dots[row][vector], codes, x[row * tile->blocks].groups[group], traits.bits);
        }
    }
    EACH_IN_TILE(rows, TILE_VECTORS) {
        const Activations *own = &x[row * tile->blocks];
        Floats scale = scale_of(format, tile->weights[vector], block, half) * own->scale;
        sums[row][vector] = multiply_add(to_floats(dots[row][vector]), scale, sums[row][vector]);
        if (traits.has_minimum) {
            Floats minimum = minimum_of(format, tile->weights[vector], block);
            sums[row][vector] = multiply_add(minimum, splat(own->sum), sums[row][vector]);
        }
    }
}

// The columns that are computed together, and the weights to prefetch meanwhile.
typedef struct {
    const Task *task;
    const BlockProduct *product;
    int64_t first_column;
    const char *upcoming;
} Strip;

INLINE void compute_tile(int64_t format, int rows, const Strip *strip, Tile tile, int64_t first_row) {
    const BlockProduct *product = strip->product;
    BlockFormat traits = block_format(format);
    int64_t block_bytes = traits.bits * PLANE_BYTES + traits.header_bytes + traits.factor_bytes / SUPER_BLOCKS;
    int64_t step_bytes = TILE_COLUMNS / PANEL_ROWS * block_bytes;
    tile.x += first_row * tile.blocks;

    TileSums sums;
    EACH_IN_TILE(rows, TILE_VECTORS) { sums[row][vector] = splat(0); }
    for (int64_t block = 0; block < tile.blocks; block++) {
        if (strip->upcoming) {
            UNROLLED for (int64_t line = 0; line < step_bytes; line += CACHE_LINE) {
                prefetch(strip->upcoming, block * step_bytes + line);
            }
        }
        add_groups(format, rows, &tile, block, 0, sums);
        if (format == FORMAT_Q6_K) {
            add_groups(format, rows, &tile, block, 1, sums);
        }
    }

    const float *bias = locate(strip->task, product->bias);
    float *result = (float *)locate(strip->task, product->result) + first_row * product->columns;
    EACH_IN_TILE(rows, TILE_VECTORS) {
        int64_t column = strip->first_column + vector * LANES;
        int64_t left = product->columns - column;
        if (left > 0) {
            Floats total = bias ? sums[row][vector] + load_some(bias + column, left, 0) : sums[row][vector];
            store_some(result + row * product->columns + column, left, total);
        }
    }
}

INLINE void compute_strip(int64_t format, Strip strip, Range rows) {
    const BlockProduct *product = strip.product;
    const char *panels = locate(strip.task, product->panels);
    PanelLayout layout = panel_layout(format, product->depth);
    Tile tile = {.x = locate(strip.task, product->x), .blocks = product->depth / BLOCK_SIZE};
    UNROLLED for (int64_t vector = 0; vector < TILE_VECTORS; vector++) {
        int64_t column = strip.first_column + vector * LANES;
        column = column < product->columns ? column : strip.first_column; // Its results are dropped.
        tile.weights[vector] = lanes_at(format, panels + column / PANEL_ROWS * layout.end, layout, column % PANEL_ROWS);
    }
    // After a matrix's last strip comes the next matrix, because weights lie in the order of their use.
    int64_t next_column = smaller(strip.first_column + TILE_COLUMNS, product->columns);
    strip.upcoming = panels + divide_up(next_column, PANEL_ROWS) * layout.end;

    int64_t row = rows.start;
    for (; row + TILE_ROWS <= rows.stop; row += TILE_ROWS, strip.upcoming = NULL) {
        compute_tile(format, TILE_ROWS, &strip, tile, row);
    }
    for (; row < rows.stop; row++, strip.upcoming = NULL) {
        compute_tile(format, 1, &strip, tile, row);
    }
}

void KERNEL(block_product)(const void *instruction, const Task *task) {
    const BlockProduct *product = instruction;
    int64_t row_bytes = product->depth / BLOCK_SIZE * QUANTIZED_BLOCK_BYTES;
    int64_t band_rows = larger(BAND_BYTES / row_bytes / TILE_ROWS, 4) * TILE_ROWS;
    Range strips = share_of(task, divide_up(product->columns, TILE_COLUMNS));
    for (int64_t first_row = 0; first_row < product->rows; first_row += band_rows) {
        Range rows = {first_row, smaller(first_row + band_rows, product->rows)};
        for (int64_t index = strips.start; index < strips.stop; index++) {
            Strip strip = {.task = task, .product = product, .first_column = index * TILE_COLUMNS};
            switch (product->format) {
#define COMPUTE_STRIP(format) \
    case format: \
        compute_strip(format, strip, rows); \
        break;
                BLOCK_FORMATS(COMPUTE_STRIP)
            default:
                break;
            }
        }
    }
}
