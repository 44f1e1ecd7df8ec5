// Matrix products with weights in a block format. The activations are rounded to int8 first, as llama.cpp does.
//
// Each output adds its blocks in order, whatever the tile. So a row gets the same bits alone and in a batch.

#include "blocks.h"
#include "functions.h"
#include "tile.h"

enum {
    TILE_VECTORS = PANEL_ROWS / LANES, // A tile is one panel wide, so the weights are read as one stream.
    TILE_ROWS = LANES == 16 ? 8 : 4,
    // Rows are taken in bands, which stay in the second-level cache while the weights pass by.
    BAND_BYTES = 384 << 10,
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

// Returns the sums of some rows with one panel.
INLINE void multiply_blocks(int64_t format, int rows, Tile tile, Prefetcher *upcoming, TileSums sums) {
    EACH_IN_TILE(rows, TILE_VECTORS) { sums[row][vector] = splat(0); }
    for (int64_t block = 0; block < tile.blocks; block++) {
        prefetch_step(upcoming);
        add_groups(format, rows, &tile, block, 0, sums);
        if (format == FORMAT_Q6_K) {
            add_groups(format, rows, &tile, block, 1, sums);
        }
    }
}

// Computes some rows of the columns that one panel gives.
INLINE void compute_strip(int64_t format, const BlockProduct *product, const Task *task, int64_t index, Range rows) {
    PanelLayout layout = panel_layout(format, product->depth);
    const char *panel = (const char *)locate(task, product->panels) + index * layout.end;
    Tile tile = {.blocks = product->depth / BLOCK_SIZE};
    UNROLLED for (int64_t vector = 0; vector < TILE_VECTORS; vector++) {
        tile.weights[vector] = lanes_at(format, panel, layout, vector * LANES);
    }
    int64_t passes = divide_up(rows.stop - rows.start, TILE_ROWS);
    Prefetcher upcoming = prefetcher_for(panel, layout.end, passes, tile.blocks, product->is_streamed);
    const float *bias = locate(task, product->bias);
    int64_t first_column = index * PANEL_ROWS;

    for (int64_t row = rows.start; row < rows.stop;) {
        tile.x = (const Activations *)locate(task, product->x) + row * tile.blocks;
        TileTarget target = {
            .result = (float *)locate(task, product->result) + row * product->columns + first_column,
            .bias = bias ? bias + first_column : NULL,
            .stride = product->columns,
            .columns_left = product->columns - first_column,
        };
        TileSums sums;
        if (row + TILE_ROWS <= rows.stop) {
            multiply_blocks(format, TILE_ROWS, tile, &upcoming, sums);
            store_tile(TILE_ROWS, TILE_VECTORS, sums, target);
            row += TILE_ROWS;
        } else if (TILE_ROWS > 4 && row + 3 <= rows.stop) {
            multiply_blocks(format, 3, tile, &upcoming, sums);
            store_tile(3, TILE_VECTORS, sums, target);
            row += 3;
        } else {
            multiply_blocks(format, 1, tile, &upcoming, sums);
            store_tile(1, TILE_VECTORS, sums, target);
            row++;
        }
        upcoming.step = passes == 1 ? 0 : upcoming.step;
    }
}

// Each format gets a function of its own, which keeps the compiler's time and its use of registers in bounds.
typedef void StripKernel(const BlockProduct *product, const Task *task, int64_t index, Range rows);
#define DEFINE_STRIP_KERNEL(format) \
    static void compute_##format(const BlockProduct *product, const Task *task, int64_t index, Range rows) { \
        compute_strip(format, product, task, index, rows); \
    }
#define STRIP_KERNEL_ENTRY(format) [format] = compute_##format,
BLOCK_FORMATS(DEFINE_STRIP_KERNEL)
static StripKernel *const STRIP_KERNELS[] = {BLOCK_FORMATS(STRIP_KERNEL_ENTRY)};

void KERNEL(block_product)(const void *instruction, const Task *task) {
    const BlockProduct *product = instruction;
    int64_t row_bytes = product->depth / BLOCK_SIZE * QUANTIZED_BLOCK_BYTES;
    int64_t band_rows = larger(BAND_BYTES / row_bytes / TILE_ROWS, 4) * TILE_ROWS;
    Range strips = share_of(task, divide_up(product->columns, PANEL_ROWS));
    for (int64_t first_row = 0; first_row < product->rows; first_row += band_rows) {
        Range rows = {first_row, smaller(first_row + band_rows, product->rows)};
        for (int64_t index = strips.start; index < strips.stop; index++) {
            STRIP_KERNELS[product->format](product, task, index, rows);
        }
    }
}
