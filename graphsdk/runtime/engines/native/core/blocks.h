// Reading the blocks of a panel, for as many rows as a vector has lanes.
#pragma once

#include "panels.h"
#include "simd.h"

// The rows of a panel that one vector takes. The pointers lead to the first of them in each part of the panel.
typedef struct {
    const char *headers;
    const char *factors;
    const char *planes;
} Lanes;

INLINE Lanes lanes_at(int64_t format, const char *panel, PanelLayout layout, int64_t first_row) {
    int64_t header_item_bytes = block_format(format).factor_bytes ? 1 : 2;
    return (Lanes){
        .headers = panel + first_row * header_item_bytes,
        .factors = panel + layout.factors + first_row * 2,
        .planes = panel + layout.planes + first_row * 4,
    };
}

INLINE Words plane_at(const char *planes, int64_t plane) { return (Words)load(planes + plane * PLANE_BYTES); }

// Returns the four codes of a group, each in a byte.
INLINE Words codes_of(int64_t format, Lanes lanes, int64_t block, int group) {
    int bits = block_format(format).bits;
    const char *planes = lanes.planes + block * bits * PLANE_BYTES;
    if (bits == 8) {
        return plane_at(planes, group);
    }
    Words low = plane_at(planes, group % 4) >> (group / 4 * 4) & 0x0f0f0f0fU;
    if (bits == 4) {
        return low;
    }
    Words high = plane_at(planes, bits == 5 ? 4 : 4 + group / 4);
    int shift = 4 - (bits == 5 ? group : group % 4 * 2);
    return low | ((shift >= 0 ? high << shift : high >> -shift) & (bits == 5 ? 0x10101010U : 0x30303030U));
}

INLINE Floats factor_of(int64_t format, Lanes lanes, int64_t block, int64_t item) {
    int64_t offset = block / SUPER_BLOCKS * block_format(format).factor_bytes + item * HALVES_BYTES;
    return load_as(FORMAT_FLOAT16, lanes.factors + offset);
}

// A weight is (code - zero_code) * scale + minimum. Only in Q6_K do the halves of a block have different scales.
INLINE Floats scale_of(int64_t format, Lanes lanes, int64_t block, int64_t half) {
    const char *header = lanes.headers + block * block_format(format).header_bytes;
    if (!block_format(format).factor_bytes) {
        return load_as(FORMAT_FLOAT16, header);
    }
    int64_t item = format == FORMAT_Q6_K ? half : 0;
    return to_floats(widen_bytes(header + item * PANEL_ROWS)) * factor_of(format, lanes, block, 0);
}

INLINE Floats minimum_of(int64_t format, Lanes lanes, int64_t block) {
    const char *header = lanes.headers + block * block_format(format).header_bytes;
    if (!block_format(format).factor_bytes) {
        return load_as(FORMAT_FLOAT16, header + HALVES_BYTES);
    }
    return -to_floats(widen_bytes(header + PANEL_ROWS)) * factor_of(format, lanes, block, 1);
}
