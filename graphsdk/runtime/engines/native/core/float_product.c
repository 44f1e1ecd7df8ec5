// Matrix products with weights that are stored as float32, float16 or bfloat16. The arithmetic is float32.

#include "panels.h"
#include "tile.h"

enum {
    TILE_ROWS = 6,
    WIDE_VECTORS = LANES == 16 ? 4 : PANEL_VECTORS, // tile.h says when a strip is wide.
    WIDE_PANELS = WIDE_VECTORS / PANEL_VECTORS,
    // Each part of this depth is summed from zero, which keeps the error of a long sum small.
    PART_DEPTH = 1024,
    // Rows are taken in bands, so that a part of them stays in the second-level cache while the weights pass by.
    BAND_ELEMENTS = 96 << 10,
};

// The part of one matrix's product that is computed at a time.
typedef struct {
    const float *x;
    const char *panels;
    float *result;
    const float *bias;
    int64_t first_column;
    Range depth;
} Part;

INLINE void compute_tile(int rows, int vectors, const FloatProduct *product, const Part *part, Vectors *weights,
                         int64_t first_row) {
    const int64_t *strides = product->x.strides;
    int64_t depth = part->depth.stop - part->depth.start;
    Scalars x = {part->x + first_row * strides[1] + part->depth.start * strides[2], strides[1], strides[2]};
    TileSums sums;
    EACH_IN_TILE (rows, vectors) {
        sums[row][vector] = splat(0);
    }
    multiply_tile(rows, vectors, x, *weights, depth, sums);
    weights->upcoming.next = ahead_of(weights->upcoming.next, depth * weights->upcoming.step);
    TileTarget target = {
        .result = part->result + first_row * product->columns + part->first_column,
        .bias = part->bias ? part->bias + part->first_column : NULL,
        .stride = product->columns,
        .columns_left = product->columns - part->first_column,
        .accumulates = part->depth.start > 0,
    };
    store_tile(rows, vectors, sums, target);
}

INLINE void compute_strip(int64_t format, int vectors, const FloatProduct *product, Part part, Range rows) {
    int64_t panel_bytes = panel_layout(format, product->depth).end;
    int64_t passes = divide_up(rows.stop - rows.start, TILE_ROWS);
    const char *strip = part.panels + part.first_column / PANEL_ROWS * panel_bytes;
    int64_t strip_bytes = vectors / PANEL_VECTORS * panel_bytes;
    Vectors weights = {
        .format = format,
        .depth_bytes = PANEL_ROWS * float_bytes(format),
        .upcoming = prefetcher_for(format, strip, strip_bytes, passes, product->depth, product->is_streamed),
    };
    for (int64_t k = 0; k < product->depth; k += PART_DEPTH) {
        part.depth = (Range){k, smaller(k + PART_DEPTH, product->depth)};
        UNROLLED for (int64_t vector = 0; vector < vectors; vector++) {
            // A vector past the last column repeats the first, and its results are dropped.
            int64_t column = part.first_column + vector * LANES < product->columns ? vector * LANES : 0;
            int64_t within_panel = (k * PANEL_ROWS + column % PANEL_ROWS) * float_bytes(format);
            weights.starts[vector] = strip + column / PANEL_ROWS * panel_bytes + within_panel;
        }
        int64_t row = rows.start;
        for (; row + TILE_ROWS <= rows.stop; row += TILE_ROWS) {
            compute_tile(TILE_ROWS, vectors, product, &part, &weights, row);
        }
        for (; row + 2 <= rows.stop; row += 2) {
            compute_tile(2, vectors, product, &part, &weights, row);
        }
        if (row < rows.stop) {
            compute_tile(1, vectors, product, &part, &weights, row);
        }
    }
}

// Each format and width gets a function of its own, which keeps the compiler's time and its use of registers in bounds.
typedef void StripKernel(const FloatProduct *product, Part part, Range rows);
#define DEFINE_STRIP_KERNELS(format) \
    static void narrow_##format(const FloatProduct *product, Part part, Range rows) { \
        compute_strip(format, PANEL_VECTORS, product, part, rows); \
    } \
    static void wide_##format(const FloatProduct *product, Part part, Range rows) { \
        compute_strip(format, WIDE_VECTORS, product, part, rows); \
    }
#define STRIP_KERNEL_ENTRY(format) [format] = {narrow_##format, WIDE_PANELS > 1 ? wide_##format : narrow_##format},
FLOAT_FORMATS(DEFINE_STRIP_KERNELS)
static StripKernel *const STRIP_KERNELS[][2] = {FLOAT_FORMATS(STRIP_KERNEL_ENTRY)};

void KERNEL(float_product)(const void *instruction, const Task *task) {
    const FloatProduct *product = instruction;
    int64_t matrix_bytes = divide_up(product->columns, PANEL_ROWS) * panel_layout(product->format, product->depth).end;
    int64_t bands = divide_up(product->rows, BAND_ELEMENTS / smaller(product->depth, PART_DEPTH));
    int64_t band_rows = divide_up(divide_up(product->rows, bands), TILE_ROWS) * TILE_ROWS;
    bands = divide_up(product->rows, band_rows);
    bool is_wide = product->rows >= MIN_WIDE_ROWS && product->columns > PANEL_ROWS;
    int64_t strip_columns = is_wide ? WIDE_VECTORS * LANES : PANEL_ROWS;
    int64_t strips = divide_up(product->columns, strip_columns);

    Range own = share_of(task, product->batch * bands * strips);
    for (int64_t index = own.start; index < own.stop; index++) {
        int64_t matrix = index / strips / bands;
        int64_t first_row = index / strips % bands * band_rows;
        Part part = {
            .x = (const float *)locate(task, product->x.address) + matrix * product->x.strides[0],
            .panels = (const char *)locate(task, product->panels) + matrix * matrix_bytes,
            .result = (float *)locate(task, product->result) + matrix * product->rows * product->columns,
            .bias = locate(task, product->bias),
            .first_column = index % strips * strip_columns,
        };
        Range rows = {first_row, smaller(first_row + band_rows, product->rows)};
        STRIP_KERNELS[product->format][is_wide](product, part, rows);
    }
}
