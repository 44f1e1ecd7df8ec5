// Chains of element-wise operators. Each step is applied to a chunk that stays in the first-level cache.

#include "functions.h"

enum { CHUNK = 512 };

typedef union {
    Floats vectors[CHUNK / LANES];
    float floats[CHUNK];
    int64_t ints[CHUNK];
} Entry;

// The elements of a loop that are computed together. They may span several rows.
typedef struct {
    const Loop *loop;
    int64_t row;
    int64_t column;
    int64_t count;
} Chunk;

#define EACH_ELEMENT for (int64_t i = 0; i < count; i++)
#define EACH_VECTOR for (int64_t i = 0; i * LANES < count; i++)

// The operands take turns, in bursts that are too short for the processor's own prefetching. So this fetches the next.
INLINE void copy_floats(float *target, const float *source, const void *in_memory, int64_t count) {
    if (count < CHUNK) {
        memcpy(target, source, count * sizeof(float));
        return;
    }
    for (int64_t i = 0; i < CHUNK; i += LANES) {
        __builtin_prefetch(ahead_of(in_memory, (CHUNK + i) * (int64_t)sizeof(float)));
        store(target + i, load(source + i));
    }
}

static void load_floats(int64_t format, const char *source, int64_t stride, float *target, int64_t count) {
    if (format == FORMAT_FLOAT32 && stride == 1) {
        copy_floats(target, (const float *)source, source, count);
    } else if (format == FORMAT_FLOAT32 && stride == 0) {
        float value = *(const float *)source;
        EACH_ELEMENT { target[i] = value; }
    } else if (format == FORMAT_FLOAT32) {
        EACH_ELEMENT { target[i] = ((const float *)source)[i * stride]; }
    } else if (stride == 1) {
        convert(format, source, FORMAT_FLOAT32, target, count);
    } else {
        uint16_t gathered[CHUNK];
        EACH_ELEMENT { gathered[i] = ((const uint16_t *)source)[i * stride]; }
        convert(format, gathered, FORMAT_FLOAT32, target, count);
    }
}

// Loads a part of one row. It starts `offset` elements into the tensor, and goes to the place `at` in the entry.
static void load_run(const Tensor *tensor, const char *base, int64_t offset, int64_t stride, Entry *entry, int64_t at,
                     int64_t count) {
    int64_t *ints = entry->ints + at;
    float *floats = entry->floats + at;
    switch (tensor->format) {
    case FORMAT_INT64:
        EACH_ELEMENT { ints[i] = ((const int64_t *)base)[offset + i * stride]; }
        break;
    case FORMAT_INT32:
        EACH_ELEMENT { ints[i] = ((const int32_t *)base)[offset + i * stride]; }
        break;
    case FORMAT_BOOL:
        EACH_ELEMENT { floats[i] = (float)(base[offset + i * stride] != 0); }
        break;
    default:
        load_floats(tensor->format, base + offset * float_bytes(tensor->format), stride, floats, count);
    }
}

static void store_run(const Tensor *tensor, char *base, int64_t offset, const Entry *entry, int64_t at, int64_t count) {
    const int64_t *ints = entry->ints + at;
    const float *floats = entry->floats + at;
    switch (tensor->format) {
    case FORMAT_FLOAT32:
        copy_floats((float *)base + offset, floats, (float *)base + offset, count);
        break;
    case FORMAT_INT64:
        memcpy((int64_t *)base + offset, ints, count * sizeof(int64_t));
        break;
    case FORMAT_INT32:
        EACH_ELEMENT { ((int32_t *)base)[offset + i] = (int32_t)ints[i]; }
        break;
    case FORMAT_BOOL:
        EACH_ELEMENT { base[offset + i] = (char)(floats[i] != 0); }
        break;
    default:
        convert(FORMAT_FLOAT32, floats, tensor->format, (uint16_t *)base + offset, count);
    }
}

// Loads a chunk of a tensor into an entry, or stores it from there.
INLINE void transfer(const Task *task, const Tensor *tensor, Chunk chunk, Entry *entry, bool is_load) {
    char *base = locate(task, tensor->address);
    int64_t stride = tensor->strides[chunk.loop->rank - 1];
    for (int64_t at = 0; at < chunk.count; chunk.row++, chunk.column = 0) {
        int64_t count = smaller(chunk.count - at, row_width(chunk.loop) - chunk.column);
        int64_t offset = row_offset(chunk.loop, tensor, chunk.row) + chunk.column * stride;
        if (is_load) {
            load_run(tensor, base, offset, stride, entry, at, count);
        } else {
            store_run(tensor, base, offset, entry, at, count);
        }
        at += count;
    }
}

INLINE Floats truth(Ints condition) { return (Floats)(condition & (Ints)splat(1)); }

// These give the body of a case. The operands are a and b, and the result replaces a.
#define VECTORS(expression) \
    EACH_VECTOR { \
        Floats a = left->vectors[i]; \
        __attribute__((unused)) Floats b = right->vectors[i]; \
        left->vectors[i] = (expression); \
    } \
    break
#define SCALARS(source, target, expression) \
    EACH_ELEMENT { \
        __auto_type a = left->source[i]; \
        __attribute__((unused)) __auto_type b = right->source[i]; \
        left->target[i] = (expression); \
    } \
    break

// An operation with one operand gets the same entry twice.
static void apply(int64_t operation, Entry *left, const Entry *right, int64_t count) {
    // clang-format off
    switch (operation) {
    case STEP_NEGATE: VECTORS(-a);
    case STEP_ABS: VECTORS(absolute(a));
    case STEP_SQRT: VECTORS(square_root(a));
    case STEP_EXP: VECTORS(exponential(a));
    case STEP_SIGMOID: VECTORS(sigmoid(a));
    case STEP_SWISH: VECTORS(swish(a));
    case STEP_TANH: VECTORS(hyperbolic_tangent(a));
    case STEP_ERFC: VECTORS(complementary_error(a));
    case STEP_SIN: VECTORS(sine(a, false));
    case STEP_COS: VECTORS(sine(a, true));
    case STEP_ROUND_TO_FLOAT16: VECTORS(from_float16(to_float16(a)));
    case STEP_ROUND_TO_BFLOAT16: VECTORS(from_bfloat16(to_bfloat16(a)));
    case STEP_WRAP_TO_INT32: SCALARS(ints, ints, (int32_t)a);
    case STEP_INT_TO_FLOAT: SCALARS(ints, floats, (float)a);
    case STEP_ADD: VECTORS(a + b);
    case STEP_SUBTRACT: VECTORS(a - b);
    case STEP_MULTIPLY: VECTORS(a * b);
    case STEP_DIVIDE: VECTORS(a / b);
    case STEP_MAX: VECTORS(maximum(a, b));
    case STEP_MIN: VECTORS(minimum(a, b));
    case STEP_EQUAL: VECTORS(truth(a == b));
    case STEP_LESS: VECTORS(truth(a < b));
    case STEP_LESS_EQUAL: VECTORS(truth(a <= b));
    case STEP_INT_ADD: SCALARS(ints, ints, (int64_t)((uint64_t)a + (uint64_t)b)); // Unsigned, so that it may wrap.
    case STEP_INT_SUBTRACT: SCALARS(ints, ints, (int64_t)((uint64_t)a - (uint64_t)b));
    case STEP_INT_MULTIPLY: SCALARS(ints, ints, (int64_t)((uint64_t)a * (uint64_t)b));
    case STEP_INT_MAX: SCALARS(ints, ints, larger(a, b));
    case STEP_INT_MIN: SCALARS(ints, ints, smaller(a, b));
    case STEP_INT_EQUAL: SCALARS(ints, floats, (float)(a == b));
    case STEP_INT_LESS: SCALARS(ints, floats, (float)(a < b));
    case STEP_INT_LESS_EQUAL: SCALARS(ints, floats, (float)(a <= b));
    // clang-format on
    default: // STEP_BOOL_TO_INT. It goes backwards, because an int is wider than the float that it overwrites.
        for (int64_t i = count - 1; i >= 0; i--) {
            left->ints[i] = left->floats[i] != 0;
        }
    }
}

// The three operands are a condition, and the values for where it holds and where it does not.
static void apply_select(int64_t operation, Entry *operands, int64_t count) {
    Entry *condition = &operands[0];
    if (operation == STEP_SELECT) {
        EACH_VECTOR {
            Ints holds = condition->vectors[i] != 0.F;
            condition->vectors[i] = choose(holds, operands[1].vectors[i], operands[2].vectors[i]);
        }
        return;
    }
    for (int64_t i = count - 1; i >= 0; i--) { // backwards, as for STEP_BOOL_TO_INT
        condition->ints[i] = condition->floats[i] != 0 ? operands[1].ints[i] : operands[2].ints[i];
    }
}

static void compute_chunk(const Map *map, const Task *task, Chunk chunk) {
    Entry stack[MAX_STACK_DEPTH];
    Entry *free_entry = stack;
    int64_t count = chunk.count;
    for (const Step *step = map->steps; step < map->steps + map->step_count; step++) {
        if (step->operation == STEP_LOAD) {
            free_entry->vectors[(count - 1) / LANES] = splat(0); // Stale lanes might be subnormal, and so slow.
            transfer(task, &step->operand, chunk, free_entry++, true);
        } else if (step->operation == STEP_CONSTANT) {
            EACH_VECTOR { free_entry->vectors[i] = splat((float)step->constant); }
            free_entry++;
        } else if (step->operation < STEP_ADD) {
            apply(step->operation, free_entry - 1, free_entry - 1, count);
        } else if (step->operation < STEP_SELECT) {
            free_entry--;
            apply(step->operation, free_entry - 1, free_entry, count);
        } else {
            free_entry -= 2;
            apply_select(step->operation, free_entry - 1, count);
        }
    }
    transfer(task, &map->result, chunk, stack, false);
}

void KERNEL(map)(const void *instruction, const Task *task) {
    const Map *map = instruction;
    int64_t width = row_width(&map->loop);
    Range elements = share_of(task, map->loop.rows * width);
    for (int64_t start = elements.start; start < elements.stop; start += CHUNK) {
        Chunk chunk = {&map->loop, start / width, start % width, smaller(CHUNK, elements.stop - start)};
        compute_chunk(map, task, chunk);
    }
}
