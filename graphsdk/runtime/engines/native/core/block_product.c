// Matrix products with weights in a block format. The activations are rounded to int8 first, as llama.cpp does.
//
// Each output adds its blocks in order, whatever the tile. So a row gets the same bits alone and in a batch.

#include "blocks.h"
#include "functions.h"
#include "tile.h"

enum {
    TILE_ROWS = LANES == 16 ? 8 : 4,
    WIDE_VECTORS = LANES == 16 ? 2 : PANEL_VECTORS, // tile.h says when a strip is wide.
    WIDE_PANELS = WIDE_VECTORS / PANEL_VECTORS,
    // Rows are taken in bands, which stay in the second-level cache while the weights pass by.
    BAND_BYTES = 384 << 10,
};

typedef struct {
    int32_t groups[GROUPS]; // four codes in each
    float scale;
    float sum; // of the rounded values
    int32_t corrections[2]; // for the weights' zero code. One is added to the dot product of each part of the block.
} Activations;

_Static_assert(sizeof(Activations) == QUANTIZED_BLOCK_BYTES, "Python allocates by this size");

_Static_assert(QUANTIZED_ROWS % TILE_ROWS == 0, "a tile's rows must be next to each other");

// Returns the number of parts of a block that have scales of their own.
INLINE int part_count(int64_t format) { return format == FORMAT_Q6_K ? 2 : 1; }

INLINE Activations *first_block_of(void *activations, int64_t row, int64_t depth) {
    return (Activations *)activations + (row - row % QUANTIZED_ROWS) * (depth / BLOCK_SIZE) + row % QUANTIZED_ROWS;
}

// Rounds up to LANES blocks. What belongs to a whole block is computed for all of them at once, one in each lane.
static void quantize_blocks(int64_t format, const float *x, int64_t count, Activations *blocks) {
    Floats partial[2][LANES] = {0};
    for (int64_t block = 0; block < count; block++) {
        UNROLLED for (int i = 0; i < BLOCK_SIZE; i += LANES) {
            partial[0][block] = maximum(partial[0][block], absolute(load(x + block * BLOCK_SIZE + i)));
        }
    }
    Floats largest = maximums_of_each(partial[0]);
    // If an element is not finite, neither is its block's scale. That makes the products NaN, whatever the codes are.
    Floats factors = choose(largest > 1e-35F, 127.F / largest, splat(0));

    for (int64_t block = 0; block < count; block++) {
        Floats halves[2] = {0};
        UNROLLED for (int i = 0; i < BLOCK_SIZE; i += LANES) {
            Floats shifted = load(x + block * BLOCK_SIZE + i) * factors[block] + ROUNDING_SHIFT;
            store_bytes((char *)blocks[block * QUANTIZED_ROWS].groups + i, (Ints)shifted);
            halves[i / (BLOCK_SIZE / 2)] += shifted - ROUNDING_SHIFT;
        }
        partial[0][block] = part_count(format) == 2 ? halves[0] : halves[0] + halves[1];
        partial[1][block] = halves[1];
    }
    Floats code_sums[2] = {sums_of_each(partial[0]), part_count(format) == 2 ? sums_of_each(partial[1]) : splat(0)};

    int zero_code = format == FORMAT_Q8_0 ? SIGNED_CODE_BIAS : block_format(format).zero_code;
    Floats scales = largest / 127.F;
    Floats sums = (code_sums[0] + code_sums[1]) * scales;
    Ints corrections[2];
    for (int part = 0; part < 2; part++) {
        Floats finite_sums = choose(largest < INFINITY, code_sums[part], splat(0));
        corrections[part] = -zero_code * __builtin_convertvector(finite_sums, Ints);
    }
    for (int64_t block = 0; block < count; block++) {
        Activations *own = &blocks[block * QUANTIZED_ROWS];
        own->scale = scales[block];
        own->sum = sums[block];
        own->corrections[0] = corrections[0][block];
        own->corrections[1] = corrections[1][block];
    }
}

void KERNEL(quantize)(const void *instruction, const Task *task) {
    const Quantize *quantize = instruction;
    int64_t block_count = quantize->depth / BLOCK_SIZE;
    Range rows = share_of(task, quantize->rows);
    for (int64_t row = rows.start; row < rows.stop; row++) {
        const float *x = (const float *)locate(task, quantize->x) + row * quantize->width;
        Activations *blocks = first_block_of(locate(task, quantize->result), row, quantize->depth);
        for (int64_t block = 0; block < block_count; block += LANES) {
            int64_t count = smaller(LANES, block_count - block);
            Range wanted = {block * BLOCK_SIZE - quantize->first, (block + count) * BLOCK_SIZE - quantize->first};
            Range present = {larger(wanted.start, 0), smaller(wanted.stop, quantize->width)};
            if (present.start == wanted.start && present.stop == wanted.stop) {
                quantize_blocks(quantize->format, x + wanted.start, count, blocks + block * QUANTIZED_ROWS);
                continue;
            }
            float padded[LANES * BLOCK_SIZE] = {0};
            for (int64_t i = present.start; i < present.stop; i++) {
                padded[i - wanted.start] = x[i];
            }
            quantize_blocks(quantize->format, padded, count, blocks + block * QUANTIZED_ROWS);
        }
    }
}

// The operands of one tile.
typedef struct {
    const Activations *x;
    int64_t blocks; // in each row
    Lanes weights[MAX_TILE_VECTORS];
} Tile;

// Adds the products of one part of one block.
INLINE void add_part(int64_t format, int rows, int vectors, const Tile *tile, int64_t block, int part, TileSums sums) {
    BlockFormat traits = block_format(format);
    int group_count = GROUPS / part_count(format);
    const Activations *x = tile->x + block * QUANTIZED_ROWS;

    Ints dots[MAX_TILE_ROWS][MAX_TILE_VECTORS];
    EACH_IN_TILE (rows, vectors) {
        dots[row][vector] = splat_int(0);
    }
    UNROLLED for (int group = part * group_count; group < (part + 1) * group_count; group++) {
        Words codes[MAX_TILE_VECTORS];
        EACH_IN_TILE (1, vectors) {
            codes[vector] = codes_of(format, tile->weights[vector], block, group);
        }
        EACH_IN_TILE (rows, vectors) {
            dots[row][vector] = add_dots(dots[row][vector], codes[vector], &x[row].groups[group], traits.bits);
        }
    }
    Floats scales[MAX_TILE_VECTORS];
    EACH_IN_TILE (1, vectors) {
        scales[vector] = scale_of(format, tile->weights[vector], block, part);
    }
    EACH_IN_TILE (rows, vectors) {
        Ints dot = finish_dots(dots[row][vector], traits.bits) + x[row].corrections[part];
        sums[row][vector] = multiply_add(to_floats(dot), scales[vector] * x[row].scale, sums[row][vector]);
        if (traits.has_minimum) {
            Floats minimum = minimum_of(format, tile->weights[vector], block);
            sums[row][vector] = multiply_add(minimum, splat(x[row].sum), sums[row][vector]);
        }
    }
}

// The columns that are computed together, for one band of rows.
typedef struct {
    const BlockProduct *product;
    const Task *task;
    int64_t first_column;
    Range rows;
} Strip;

INLINE void compute_tile(int64_t format, int rows, int vectors, const Strip *strip, Tile tile, Prefetcher *upcoming,
                         int64_t first_row) {
    const BlockProduct *product = strip->product;
    tile.x = first_block_of(locate(strip->task, product->x), first_row, product->depth);
    TileSums sums;
    EACH_IN_TILE (rows, vectors) {
        sums[row][vector] = splat(0);
    }
    for (int64_t block = 0; block < tile.blocks; block++) {
        prefetch_step(upcoming);
        UNROLLED for (int part = 0; part < part_count(format); part++) {
            add_part(format, rows, vectors, &tile, block, part, sums);
        }
    }
    const float *bias = locate(strip->task, product->bias);
    TileTarget target = {
        .result = (float *)locate(strip->task, product->result) + first_row * product->columns + strip->first_column,
        .bias = bias ? bias + strip->first_column : NULL,
        .stride = product->columns,
        .columns_left = product->columns - strip->first_column,
    };
    store_tile(rows, vectors, sums, target);
}

// A wide strip must have a multiple of TILE_ROWS rows, and all its panels must exist.
INLINE void compute_strip(int64_t format, int vectors, const Strip *strip) {
    const BlockProduct *product = strip->product;
    PanelLayout layout = panel_layout(format, product->depth);
    const char *first =
        (const char *)locate(strip->task, product->panels) + strip->first_column / PANEL_ROWS * layout.end;
    Tile tile = {.blocks = product->depth / BLOCK_SIZE};
    EACH_IN_TILE (1, vectors) {
        const char *panel = first + vector / PANEL_VECTORS * layout.end;
        tile.weights[vector] = lanes_at(format, panel, layout, vector % PANEL_VECTORS * LANES);
    }
    int64_t passes = divide_up(strip->rows.stop - strip->rows.start, TILE_ROWS);
    int64_t bytes = vectors / PANEL_VECTORS * layout.end;
    Prefetcher upcoming = prefetcher_for(format, first, bytes, passes, tile.blocks, product->is_streamed);

    for (int64_t row = strip->rows.start; row < strip->rows.stop;) {
        if (vectors > PANEL_VECTORS || row + TILE_ROWS <= strip->rows.stop) {
            compute_tile(format, TILE_ROWS, vectors, strip, tile, &upcoming, row);
            row += TILE_ROWS;
        } else if (TILE_ROWS > 4 && row + 3 <= strip->rows.stop) {
            compute_tile(format, 3, vectors, strip, tile, &upcoming, row);
            row += 3;
        } else {
            compute_tile(format, 1, vectors, strip, tile, &upcoming, row);
            row++;
        }
        upcoming.step = passes == 1 ? 0 : upcoming.step;
    }
}

// Each format and width gets a function of its own, which keeps the compiler's time and its use of registers in bounds.
typedef void StripKernel(const Strip *strip);
#define DEFINE_STRIP_KERNELS(format) \
    static void narrow_##format(const Strip *strip) { compute_strip(format, PANEL_VECTORS, strip); } \
    static void wide_##format(const Strip *strip) { compute_strip(format, WIDE_VECTORS, strip); }
#define STRIP_KERNEL_ENTRY(format) [format] = {narrow_##format, WIDE_PANELS > 1 ? wide_##format : narrow_##format},
BLOCK_FORMATS(DEFINE_STRIP_KERNELS)
static StripKernel *const STRIP_KERNELS[][2] = {BLOCK_FORMATS(STRIP_KERNEL_ENTRY)};

static void compute_band(const BlockProduct *product, const Task *task, Range panels, Range rows) {
    int64_t row_count = rows.stop - rows.start;
    bool has_wide_strips = WIDE_PANELS > 1 && row_count >= MIN_WIDE_ROWS;
    for (int64_t panel = panels.start; panel < panels.stop; panel += WIDE_PANELS) {
        Strip strip = {product, task, panel * PANEL_ROWS, rows};
        if (has_wide_strips && panel + WIDE_PANELS <= panels.stop) {
            strip.rows.stop -= row_count % TILE_ROWS;
            STRIP_KERNELS[product->format][true](&strip);
            strip.rows = (Range){strip.rows.stop, rows.stop};
        }
        for (int64_t own = panel; own < smaller(panel + WIDE_PANELS, panels.stop); own++) {
            strip.first_column = own * PANEL_ROWS;
            if (strip.rows.start < strip.rows.stop) {
                STRIP_KERNELS[product->format][false](&strip);
            }
        }
    }
}

void KERNEL(block_product)(const void *instruction, const Task *task) {
    const BlockProduct *product = instruction;
    int64_t row_bytes = product->depth / BLOCK_SIZE * QUANTIZED_BLOCK_BYTES;
    int64_t band_rows = larger(BAND_BYTES / row_bytes / QUANTIZED_ROWS, 2) * QUANTIZED_ROWS;
    int64_t panel_count = divide_up(product->columns, PANEL_ROWS);
    Range pairs = share_of(task, divide_up(panel_count, 2));
    Range panels = {2 * pairs.start, smaller(2 * pairs.stop, panel_count)};
    for (int64_t first_row = 0; first_row < product->rows; first_row += band_rows) {
        compute_band(product, task, panels, (Range){first_row, smaller(first_row + band_rows, product->rows)});
    }
}
