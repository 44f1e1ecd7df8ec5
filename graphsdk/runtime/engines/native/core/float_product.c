// Matrix products with weights that are stored as float32, float16 or bfloat16. The arithmetic is float32.

#include "panels.h"
#include "tile.h"

enum {
    TILE_VECTORS = LANES == 8 ? 2 : 4, // AVX2 has half as many registers as AVX-512 and NEON.
    TILE_COLUMNS = TILE_VECTORS * LANES,
    TILE_ROWS = 6,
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

INLINE void compute_tile(int rows, const FloatProduct *product, const Part *part, Vectors weights, int64_t first_row) {
    const int64_t *strides = product->x.strides;
    Scalars x = {part->x + first_row * strides[1] + part->depth.start * strides[2], strides[1], strides[2]};
    TileSums sums;
    EACH_IN_TILE(rows, TILE_VECTORS) { sums[row][vector] = splat(0); }
    multiply_tile(rows, TILE_VECTORS, x, weights, part->depth.stop - part->depth.start, sums);
    EACH_IN_TILE(rows, TILE_VECTORS) {
        int64_t column = part->first_column + vector * LANES;
        int64_t left = product->columns - column;
        if (left > 0) {
            float *target = part->result + (first_row + row) * product->columns + column;
            const float *earlier = part->depth.start ? target : part->bias ? part->bias + column : NULL;
            store_some(target, left, earlier ? sums[row][vector] + load_some(earlier, left, 0) : sums[row][vector]);
        }
    }
}

INLINE void compute_part(int64_t format, const FloatProduct *product, const Part *part, Range rows) {
    int64_t panel_bytes = panel_layout(format, product->depth).end;
    Vectors weights = {.format = format, .depth_bytes = PANEL_ROWS * float_bytes(format)};
    UNROLLED for (int64_t vector = 0; vector < TILE_VECTORS; vector++) {
        int64_t column = part->first_column + vector * LANES;
        column = column < product->columns ? column : part->first_column; // Its results are dropped.
        int64_t within_panel = (part->depth.start * PANEL_ROWS + column % PANEL_ROWS) * float_bytes(format);
        weights.starts[vector] = part->panels + column / PANEL_ROWS * panel_bytes + within_panel;
    }
    int64_t row = rows.start;
    weights.prefetch_bytes = TILE_COLUMNS / PANEL_ROWS * panel_bytes;
    for (; row + TILE_ROWS <= rows.stop; row += TILE_ROWS) {
        compute_tile(TILE_ROWS, product, part, weights, row);
    }
    for (; row + 2 <= rows.stop; row += 2) {
        compute_tile(2, product, part, weights, row);
    }
    if (row < rows.stop) {
        compute_tile(1, product, part, weights, row);
    }
}

static void compute_part_of_any_format(const FloatProduct *product, const Part *part, Range rows) {
    if (product->format == FORMAT_FLOAT32) {
        compute_part(FORMAT_FLOAT32, product, part, rows);
    } else if (product->format == FORMAT_FLOAT16) {
        compute_part(FORMAT_FLOAT16, product, part, rows);
    } else {
        compute_part(FORMAT_BFLOAT16, product, part, rows);
    }
}

void KERNEL(float_product)(const void *instruction, const Task *task) {
    const FloatProduct *product = instruction;
    int64_t matrix_bytes = divide_up(product->columns, PANEL_ROWS) * panel_layout(product->format, product->depth).end;
    int64_t band_rows = BAND_ELEMENTS / smaller(product->depth, PART_DEPTH) / TILE_ROWS * TILE_ROWS;
    int64_t bands = divide_up(product->rows, band_rows);
    band_rows = divide_up(divide_up(product->rows, bands), TILE_ROWS) * TILE_ROWS;
    int64_t strips = divide_up(product->columns, TILE_COLUMNS);

    Range own = share_of(task, product->batch * bands * strips);
    for (int64_t index = own.start; index < own.stop; index++) {
        int64_t matrix = index / strips / bands;
        int64_t first_row = index / strips % bands * band_rows;
        Part part = {
            .x = (const float *)locate(task, product->x.address) + matrix * product->x.strides[0],
            .panels = (const char *)locate(task, product->panels) + matrix * matrix_bytes,
            .result = (float *)locate(task, product->result) + matrix * product->rows * product->columns,
            .bias = locate(task, product->bias),
            .first_column = index % strips * TILE_COLUMNS,
        };
        for (int64_t k = 0; k < product->depth; k += PART_DEPTH) {
            part.depth = (Range){k, smaller(k + PART_DEPTH, product->depth)};
            compute_part_of_any_format(product, &part, (Range){first_row, smaller(first_row + band_rows, product->rows)});
        }
    }
}
