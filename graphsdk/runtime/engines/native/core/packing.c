// Rearranging matrices into panels, and looking up their rows there.

#include "blocks.h"

// One block of one row, taken out of the layout that it has in a GGUF file.
typedef struct {
    uint32_t groups[GROUPS]; // a code in each byte
    uint8_t header[4];
    uint8_t factors[4];
} Block;

INLINE uint32_t word_at(const uint8_t *bytes, int64_t index) {
    uint32_t word;
    memcpy(&word, bytes + 4 * index, sizeof word);
    return word;
}

// The formats without factors have a header, then bit 5 of all codes if there is one, and then the other bits.
INLINE Block read_plain_block(BlockFormat traits, const uint8_t *stored) {
    Block block = {0};
    int64_t header_bytes = traits.has_minimum ? 4 : 2;
    memcpy(block.header, stored, header_bytes);
    const uint8_t *codes = stored + header_bytes + (traits.bits == 5 ? 4 : 0);
    UNROLLED for (int group = 0; group < GROUPS; group++) {
        if (traits.bits == 8) {
            block.groups[group] = word_at(codes, group);
        } else {
            block.groups[group] = word_at(codes, group % 4) >> (group / 4 * 4) & 0x0f0f0f0fU;
        }
        if (traits.bits == 5) {
            uint32_t fifth_bits = word_at(stored + header_bytes, 0) >> (4 * group) & 0xfU;
            block.groups[group] |= (fifth_bits * 0x00204081U & 0x01010101U) << 4; // This moves bit i to byte i.
        }
    }
    return block;
}

// Q4_K has two factors, 12 bytes with eight scales and minimums of 6 bits, and 32 bytes for each two blocks.
INLINE Block read_q4_k_block(const uint8_t *stored, int64_t index) {
    Block block = {0};
    memcpy(block.factors, stored, 4);
    const uint8_t *small_numbers = stored + 4;
    for (int64_t item = 0; item < 2; item++) {
        uint8_t own = small_numbers[4 * item + index % 4];
        uint8_t low_bits = small_numbers[8 + index % 4] >> (4 * item) & 0xf;
        block.header[item] = index < 4 ? own & 0x3f : low_bits | own >> 6 << 4;
    }
    UNROLLED for (int group = 0; group < GROUPS; group++) {
        block.groups[group] = word_at(stored + 16 + index / 2 * 32, group) >> (index % 2 * 4) & 0x0f0f0f0fU;
    }
    return block;
}

// Q6_K has 128 bytes of low bits, 64 of high bits, 16 scales and a factor. Each four blocks share their bytes.
INLINE Block read_q6_k_block(const uint8_t *stored, int64_t index) {
    Block block = {0};
    memcpy(block.header, stored + 192 + 2 * index, 2);
    memcpy(block.factors, stored + 208, 2);
    int64_t place = index % 4;
    const uint8_t *low_bits = stored + index / 4 * 64 + place % 2 * 32;
    const uint8_t *high_bits = stored + 128 + index / 4 * 32;
    UNROLLED for (int group = 0; group < GROUPS; group++) {
        uint32_t low = word_at(low_bits, group) >> (place / 2 * 4) & 0x0f0f0f0fU;
        block.groups[group] = low | (word_at(high_bits, group) >> (place * 2) & 0x03030303U) << 4;
    }
    return block;
}

INLINE Block read_block(int64_t format, const uint8_t *stored_row, int64_t index) {
    BlockFormat traits = block_format(format);
    if (!traits.factor_bytes) {
        return read_plain_block(traits, stored_row + index * traits.stored_bytes);
    }
    const uint8_t *stored = stored_row + index / SUPER_BLOCKS * traits.stored_bytes;
    int64_t place = index % SUPER_BLOCKS;
    return format == FORMAT_Q4_K ? read_q4_k_block(stored, place) : read_q6_k_block(stored, place);
}

// Writes one row's items of `size` bytes, as many as a part of `part_bytes` has for each row.
INLINE void interleave(const char *target, const void *items, int64_t size, int64_t part_bytes) {
    UNROLLED for (int64_t item = 0; item * size * PANEL_ROWS < part_bytes; item++) {
        memcpy((char *)target + item * size * PANEL_ROWS, (const char *)items + item * size, size);
    }
}

INLINE void write_block(int64_t format, const Block *block, Lanes row, int64_t index) {
    BlockFormat traits = block_format(format);
    uint32_t planes[GROUPS] = {0};
    UNROLLED for (int group = 0; group < GROUPS; group++) {
        uint32_t codes = block->groups[group];
        if (traits.bits == 8) {
            planes[group] = codes;
            continue;
        }
        planes[group % 4] |= (codes & 0x0f0f0f0fU) << (group / 4 * 4);
        uint32_t high_bits = codes >> 4 & 0x03030303U;
        if (traits.bits == 5) {
            planes[4] |= high_bits << group;
        } else if (traits.bits == 6) {
            planes[4 + group / 4] |= high_bits << (group % 4 * 2);
        }
    }
    int64_t plane_bytes = (int64_t)traits.bits * PLANE_BYTES;
    interleave(row.planes + index * plane_bytes, planes, 4, plane_bytes);
    int64_t header_item_bytes = traits.factor_bytes ? 1 : 2;
    interleave(row.headers + index * traits.header_bytes, block->header, header_item_bytes, traits.header_bytes);
    interleave(row.factors + index / SUPER_BLOCKS * traits.factor_bytes, block->factors, 2, traits.factor_bytes);
}

INLINE void pack_blocks(int64_t format, const uint8_t *source, int64_t rows, int64_t depth, const char *panel) {
    for (int64_t row = 0; row < rows; row++) {
        Lanes target = lanes_at(format, panel, panel_layout(format, depth), row);
        for (int64_t index = 0; index < depth / BLOCK_SIZE; index++) {
            Block block = read_block(format, source + row * stored_row_bytes(format, depth), index);
            write_block(format, &block, target, index);
        }
    }
}

INLINE void pack_floats(const Pack *pack, const char *source, int64_t rows, char *panel, int64_t size) {
    int64_t row_bytes = pack->source.strides[1] * size;
    int64_t step_bytes = pack->source.strides[2] * size;
    for (int64_t k = pack->depth; k > 0; k--, source += step_bytes, panel += PANEL_ROWS * size) {
        if (rows < PANEL_ROWS) {
            for (int64_t row = 0; row < rows; row++) {
                memcpy(panel + row * size, source + row * row_bytes, size);
            }
        } else if (row_bytes == size) {
            memcpy(panel, source, PANEL_ROWS * size);
        } else {
            UNROLLED for (int64_t row = 0; row < PANEL_ROWS; row++) {
                memcpy(panel + row * size, source + row * row_bytes, size);
            }
        }
    }
}

static void pack_panel(const Pack *pack, const char *source, int64_t batch, int64_t first_row, char *panel) {
    int64_t rows = smaller(PANEL_ROWS, pack->rows - first_row);
    if (rows < PANEL_ROWS) {
        memset(panel, 0, panel_layout(pack->format, pack->depth).end);
    }
    int64_t offset = batch * pack->source.strides[0] + first_row * pack->source.strides[1];
    switch (pack->format) {
#define PACK_BLOCKS(format) \
    case format: \
        pack_blocks(format, (const uint8_t *)source + offset, rows, pack->depth, panel); \
        break;
        BLOCK_FORMATS(PACK_BLOCKS)
    case FORMAT_FLOAT32:
        pack_floats(pack, source + offset * 4, rows, panel, 4);
        break;
    default:
        pack_floats(pack, source + offset * 2, rows, panel, 2);
    }
}

void KERNEL(pack)(const void *instruction, const Task *task) {
    const Pack *pack = instruction;
    int64_t panels_per_matrix = divide_up(pack->rows, PANEL_ROWS);
    int64_t panel_bytes = panel_layout(pack->format, pack->depth).end;
    Range panels = share_of(task, pack->batch * panels_per_matrix);
    for (int64_t index = panels.start; index < panels.stop; index++) {
        char *panel = (char *)locate(task, pack->panels) + index * panel_bytes;
        int64_t first_row = index % panels_per_matrix * PANEL_ROWS;
        pack_panel(pack, locate(task, pack->source.address), index / panels_per_matrix, first_row, panel);
    }
}

static void look_up_floats(const LookUp *look_up, const char *panel, int64_t row, float *result) {
    int64_t size = float_bytes(look_up->format);
    const char *first_lane = panel + (row - row % LANES) * size;
    for (int64_t k = 0; k < look_up->width; k++) {
        result[k] = load_as(look_up->format, first_lane + (look_up->first + k) * PANEL_ROWS * size)[row % LANES];
    }
}

static void look_up_blocks(const LookUp *look_up, const char *panel, int64_t row, float *result) {
    int64_t format = look_up->format;
    BlockFormat traits = block_format(format);
    int64_t lane = row % LANES;
    Lanes lanes = lanes_at(format, panel, panel_layout(format, look_up->depth), row - lane);
    int64_t stop = look_up->first + look_up->width;
    for (int64_t block = look_up->first / BLOCK_SIZE; block * BLOCK_SIZE < stop; block++) {
        float values[BLOCK_SIZE];
        float minimum = traits.has_minimum ? minimum_of(format, lanes, block)[lane] : -0.F;
        for (int group = 0; group < GROUPS; group++) {
            float scale = scale_of(format, lanes, block, group / 4)[lane];
            uint32_t codes = codes_of(format, lanes, block, group)[lane];
            for (int place = 0; place < 4; place++) {
                values[4 * group + place] = (float)((int8_t)(codes >> 8 * place) - traits.zero_code) * scale + minimum;
            }
        }
        int64_t start = larger(look_up->first, block * BLOCK_SIZE);
        int64_t count = smaller(stop, (block + 1) * BLOCK_SIZE) - start;
        memcpy(result + start - look_up->first, values + start % BLOCK_SIZE, count * sizeof(float));
    }
}

void KERNEL(look_up)(const void *instruction, const Task *task) {
    const LookUp *look_up = instruction;
    const int64_t *indices = locate(task, look_up->indices);
    int64_t panel_bytes = panel_layout(look_up->format, look_up->depth).end;
    Range own = share_of(task, look_up->count);
    for (int64_t i = own.start; i < own.stop; i++) {
        const char *panel = (const char *)locate(task, look_up->panels) + indices[i] / PANEL_ROWS * panel_bytes;
        float *result = (float *)locate(task, look_up->result) + i * look_up->width;
        if (is_float_format(look_up->format)) {
            look_up_floats(look_up, panel, indices[i] % PANEL_ROWS, result);
        } else {
            look_up_blocks(look_up, panel, indices[i] % PANEL_ROWS, result);
        }
    }
}
