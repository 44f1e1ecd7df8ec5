// The instructions that Python writes and the core runs.
//
// A program is an array of 64-bit words. Each instruction is a Header, followed by one of the structs that
// INSTRUCTIONS lists. encoding.py reads this file, so the layout is stated only here: keep to one field on each line,
// and to the types int64_t, double and the structs of this file.
//
// Python has checked every size and stride against its buffer. What depends on data is checked by CheckIndices.
#pragma once

#include <stdint.h>

// Each instruction's struct, and the function that runs it.
#define INSTRUCTIONS(X) \
    X(Map, map) \
    X(Copy, copy) \
    X(CheckIndices, check_indices) \
    X(Normalize, normalize) \
    X(Softmax, softmax) \
    X(Reduce, reduce) \
    X(Rotate, rotate) \
    X(Pack, pack) \
    X(LookUp, look_up) \
    X(FloatProduct, float_product) \
    X(Quantize, quantize) \
    X(BlockProduct, block_product) \
    X(Attend, attend) \
    X(Exchange, exchange)

enum Limits {
    MAX_DIMS = 6,
    MAX_STACK_DEPTH = 8, // of a Map
    MAX_HEAD_SIZE = 512,
    MAX_MEMBERS = 256, // of an Exchange
    PANEL_ROWS = 16, // A packed matrix interleaves this many rows.
    BLOCK_SIZE = 32, // the weights, or activations, that share a scale
    QUANTIZED_BLOCK_BYTES = 48, // of one block of activations
    QUANTIZED_ROWS = 8, // This many rows of activations are interleaved, block by block.
    QUERY_TILE = 32, // The rows of attention's biases are padded to a multiple of this.
};

// The types of elements, and the block formats of GGUF.
enum Format {
    FORMAT_FLOAT32,
    FORMAT_FLOAT16,
    FORMAT_BFLOAT16,
    FORMAT_INT64,
    FORMAT_INT32,
    FORMAT_BOOL,
    FORMAT_Q4_0,
    FORMAT_Q4_1,
    FORMAT_Q5_0,
    FORMAT_Q5_1,
    FORMAT_Q8_0,
    FORMAT_Q4_K,
    FORMAT_Q6_K,
};

enum Reduction {
    REDUCTION_NONE,
    REDUCTION_SUM,
    REDUCTION_PROD,
    REDUCTION_MAX,
    REDUCTION_MIN,
};

// The steps of a Map, which work on a stack. An entry holds either floats or int64s. A bool is the float 0 or 1.
enum Operation {
    // These push an entry.
    STEP_LOAD,
    STEP_CONSTANT,
    // These replace the top entry.
    STEP_NEGATE,
    STEP_ABS,
    STEP_SQRT,
    STEP_EXP,
    STEP_SIGMOID,
    STEP_SWISH,
    STEP_TANH,
    STEP_ERFC,
    STEP_SIN,
    STEP_COS,
    STEP_ROUND_TO_FLOAT16,
    STEP_ROUND_TO_BFLOAT16,
    STEP_WRAP_TO_INT32,
    STEP_INT_TO_FLOAT,
    STEP_BOOL_TO_INT,
    // These replace the top two.
    STEP_ADD,
    STEP_SUBTRACT,
    STEP_MULTIPLY,
    STEP_DIVIDE,
    STEP_MAX,
    STEP_MIN,
    STEP_EQUAL,
    STEP_LESS,
    STEP_LESS_EQUAL,
    STEP_INT_ADD,
    STEP_INT_SUBTRACT,
    STEP_INT_MULTIPLY,
    STEP_INT_MAX,
    STEP_INT_MIN,
    STEP_INT_EQUAL,
    STEP_INT_LESS,
    STEP_INT_LESS_EQUAL,
    // These replace a condition and the two entries above it.
    STEP_SELECT,
    STEP_INT_SELECT,
};

// Why gs_run has returned. After PAUSED and WAITING, the next call goes on where this one stopped.
enum Status {
    STATUS_DONE,
    STATUS_PAUSED, // It has run for a while, and Python should handle its signals.
    STATUS_WAITING, // A peer is late, and Python should wait for it, with the watchdog.
    STATUS_BAD_INDEX,
};

// The state of one run of a program.
typedef struct {
    int64_t status;
    int64_t position; // the word at which the current instruction starts
    int64_t instructions_done;
    int64_t exchange_step; // how far the current Exchange has come
    int64_t may_spin; // whether a wait may keep its core busy
    int64_t awaited_semaphore; // With WAITING: its offset in the shared memory,
    int64_t awaited_count; // and the number of chunks that the peer must finish.
    int64_t smallest_index; // With BAD_INDEX: the range of the indices.
    int64_t largest_index;
} Progress;

typedef struct {
    int64_t opcode;
    int64_t words; // of the whole instruction
    int64_t tasks; // the number of parts that threads can run at the same time
} Header;

// A place in one of the run's regions of memory. Region 0 stands for an absent operand.
typedef struct {
    int64_t region;
    int64_t offset; // in bytes
} Address;

typedef struct {
    Address address;
    int64_t format;
    int64_t strides[MAX_DIMS]; // in elements
} Tensor;

// The dimensions that an instruction's tensors share. The last one is a row.
typedef struct {
    int64_t rank;
    int64_t sizes[MAX_DIMS];
    int64_t rows; // the product of the other sizes
} Loop;

typedef struct {
    int64_t operation;
    double constant;
    Tensor operand;
} Step;

// A chain of element-wise operators. The result's rows are contiguous.
typedef struct {
    Loop loop;
    Tensor result;
    int64_t step_count;
    Step steps[];
} Map;

// Copies elements of any type. An index moves the element's source by source_step, and its target by target_step.
typedef struct {
    Loop loop;
    int64_t element_bytes;
    Tensor source;
    Tensor target;
    Tensor indices; // optional, and from CheckIndices
    int64_t source_step;
    int64_t target_step;
} Copy;

// Stops the run unless all indices are within the limits. A negative one then gets `wrap` added.
typedef struct {
    Address indices; // int64, in memory that only the run can write to
    int64_t count;
    int64_t lowest;
    int64_t highest;
    int64_t wrap;
} CheckIndices;

// An RMS norm of contiguous rows, or with `beta` a layer norm. The statistics are optional.
typedef struct {
    int64_t rows;
    int64_t width;
    double epsilon;
    Address x;
    Address gamma;
    Address beta;
    Address result;
    Address mean;
    Address variance;
    Address inverse_deviation;
} Normalize;

typedef struct {
    int64_t rows;
    int64_t width;
    Address x;
    Address result;
} Softmax;

// Reduces each contiguous row to one number, and divides that.
typedef struct {
    int64_t rows;
    int64_t width;
    int64_t reduction;
    double divisor;
    Address x;
    Address result;
} Reduce;

// Rotary positions. Every tensor's rows are contiguous.
typedef struct {
    Loop loop;
    Tensor x;
    Tensor cos;
    Tensor sin;
    Tensor result;
} Rotate;

// Rearranges matrices as panels.h describes. Floats may have any strides, and blocks lie as in a GGUF file.
typedef struct {
    int64_t format;
    int64_t batch;
    int64_t rows;
    int64_t depth;
    Tensor source; // [batch, rows, depth]
    Address panels;
} Pack;

// Gives rows of a packed matrix as floats: `width` of each row's `depth` elements, from `first` on.
typedef struct {
    int64_t format;
    int64_t count;
    int64_t depth;
    int64_t first;
    int64_t width;
    Address panels;
    Address indices; // from CheckIndices
    Address result;
} LookUp;

// result[batch, rows, columns] = x[batch, rows, depth] times the transposed weights[batch, columns, depth], plus bias.
typedef struct {
    int64_t format;
    int64_t batch;
    int64_t rows;
    int64_t columns;
    int64_t depth;
    int64_t is_streamed; // whether the graph's weights are too many to stay in a cache from run to run
    Tensor x;
    Address panels;
    Address bias; // optional
    Address result;
} FloatProduct;

// Rounds contiguous rows to blocks of int8, for weights of one format. A row stands `first` elements into `depth`, and
// the rest is zeros. The result has room for a multiple of QUANTIZED_ROWS.
typedef struct {
    int64_t format;
    int64_t rows;
    int64_t width;
    int64_t first;
    int64_t depth;
    Address x;
    Address result;
} Quantize;

// As FloatProduct, for one matrix in a block format, and an x that comes from Quantize.
typedef struct {
    int64_t format;
    int64_t rows;
    int64_t columns;
    int64_t depth;
    int64_t is_streamed;
    Address x;
    Address panels;
    Address bias; // optional
    Address result;
} BlockProduct;

// Attention. Query i sees the keys from i - before to i + after, where i counts back from the last key if aligns_ends.
typedef struct {
    int64_t batch;
    int64_t heads;
    int64_t kv_heads;
    int64_t queries;
    int64_t keys;
    int64_t head_size;
    int64_t value_size;
    int64_t before;
    int64_t after;
    int64_t aligns_ends;
    double scale;
    double soft_mask_weight;
    Tensor query; // These four are [batch, heads, sequence, size], with contiguous rows.
    Tensor key;
    Tensor value;
    Tensor result;
    Tensor key_counts; // optional: [batch], from CheckIndices
    Tensor bias; // optional: [batch, heads, keys, queries], to add to the scores
    Tensor soft_mask; // optional: the same, but it is weighted first, and 1 or more counts as hidden
} Attend;

// What one member of a group sends and receives. This rank itself has no pipes, and its `sent` is its own part.
typedef struct {
    Address outgoing;
    Address incoming;
    Address sent;
    int64_t sent_bytes;
    Address received;
    int64_t received_bytes;
} Member;

// Transfers through the pipes of transport/pipes.py. With a reduction, what arrives is combined into `result`.
typedef struct {
    int64_t chunk_bytes;
    int64_t rounds; // the most chunks of any transfer
    int64_t awaits_delivery; // whether to wait until the first member has read all that it was sent
    int64_t reduction;
    int64_t format;
    Address result;
    int64_t result_bytes;
    int64_t member_count;
    Member members[];
} Exchange;
