// Attention, over one block of keys at a time, so that its memory does not grow with the length.
//
// The softmax is kept as a running maximum and a running sum. When a later block raises the maximum, what has been
// summed so far is scaled down. The usual kernel has queries in its lanes. That for a single query has keys.

#include "functions.h"
#include "tile.h"

enum {
    KEY_BLOCK = 64,
    QUERY_VECTORS = LANES == 4 ? 4 : 2,
    QUERIES = QUERY_VECTORS * LANES, // in one tile
    TILE_ROWS = LANES == 16 ? 8 : 4,
    HEADS_AT_ONCE = 8, // of those that share their keys, for a single query
};

_Static_assert(QUERY_TILE % QUERIES == 0, "a tile must not read past the padding of a bias");

// One sequence's keys or values of one head, as floats.
typedef struct {
    const float *first;
    int64_t stride;
} Rows;

// Returns the place of a batch, a head and a position in a tensor.
INLINE void *element_at(const Task *task, const Tensor *tensor, int64_t batch, int64_t head, int64_t position) {
    int64_t offset = batch * tensor->strides[0] + head * tensor->strides[1] + position * tensor->strides[2];
    return (char *)locate(task, tensor->address) + offset * float_bytes(tensor->format);
}

// What a task works on.
typedef struct {
    const Attend *attend;
    const Task *task;
    int64_t batch;
    int64_t head;
    int64_t kv_head;
    int64_t first_query;
    int64_t query_count;
    int64_t own_key; // the place among the keys that the first query's window is measured from
    Range keys; // those that some query's window covers
} Work;

static Work work_for(const Attend *attend, const Task *task, int64_t batch, int64_t head, Range queries) {
    const int64_t *key_counts = locate(task, attend->key_counts.address);
    int64_t key_count = key_counts ? key_counts[batch * attend->key_counts.strides[0]] : attend->keys;
    int64_t shift = attend->aligns_ends ? key_count - attend->queries : 0;
    return (Work){
        .attend = attend,
        .task = task,
        .batch = batch,
        .head = head,
        .kv_head = head / (attend->heads / attend->kv_heads),
        .first_query = queries.start,
        .query_count = queries.stop - queries.start,
        .own_key = queries.start + shift,
        .keys.start = larger(0, queries.start + shift - attend->before),
        .keys.stop = smaller(key_count, queries.stop + shift + attend->after),
    };
}

INLINE Range block_from(const Work *work, int64_t start) {
    return (Range){start, smaller(start + KEY_BLOCK, work->keys.stop)};
}

// Returns a block of keys or values. Those in a half format are converted into `scratch`.
static Rows rows_of(const Work *work, const Tensor *tensor, Range block, int64_t size, float *scratch) {
    const char *first = element_at(work->task, tensor, work->batch, work->kv_head, block.start);
    if (tensor->format == FORMAT_FLOAT32) {
        return (Rows){(const float *)first, tensor->strides[2]};
    }
    for (int64_t row = 0; row < block.stop - block.start; row++) {
        convert(tensor->format, first + row * tensor->strides[2] * 2, FORMAT_FLOAT32, scratch + row * size, size);
    }
    return (Rows){scratch, size};
}

INLINE Ints lane_numbers(void) { return (Ints){EVEN_LANES} >> 1; }

// What the scores are measured from. Where all are -inf, that is 0, so that their weights are 0 and not NaN.
INLINE Floats reference_for(Floats largest) { return choose(largest == -INFINITY, splat(0), largest); }

// Several queries. Every array here has a row of QUERIES floats for each key, or for each element of a head.

typedef float QueryRow[QUERIES];

typedef struct {
    Floats largest[QUERY_VECTORS];
    Floats total[QUERY_VECTORS];
    Floats shrinkage[QUERY_VECTORS]; // the factor on all that came before the latest block
    Ints sees_a_key[QUERY_VECTORS]; // A query that sees none gives 0.
} RunningSoftmax;

// Sets some rows of `result` to the product, after adding their old values times `kept` if that is given.
INLINE void multiply_rows(int rows, Scalars left, QueryRow *right, int64_t depth, const Floats *kept,
                          QueryRow *result) {
    TileSums sums;
    EACH_IN_TILE (rows, QUERY_VECTORS) {
        sums[row][vector] = splat(0);
    }
    multiply_tile(rows, QUERY_VECTORS, left, vectors_of(right[0], QUERIES, QUERY_VECTORS), depth, sums);
    EACH_IN_TILE (rows, QUERY_VECTORS) {
        float *target = &result[row][vector * LANES];
        store(target, kept ? multiply_add(load(target), kept[vector], sums[row][vector]) : sums[row][vector]);
    }
}

static void multiply(int64_t rows, Scalars left, QueryRow *right, int64_t depth, const Floats *kept, QueryRow *result) {
    const float *first = left.elements;
    for (int64_t row = 0; row < rows;) {
        left.elements = first + row * left.row_stride;
        if (row + TILE_ROWS <= rows) {
            multiply_rows(TILE_ROWS, left, right, depth, kept, result + row);
            row += TILE_ROWS;
        } else {
            multiply_rows(1, left, right, depth, kept, result + row);
            row++;
        }
    }
}

INLINE Floats bias_at(const Work *work, const Tensor *bias, int64_t key, int64_t vector) {
    const float *row = element_at(work->task, bias, work->batch, work->head, key);
    return load(row + work->first_query + vector * LANES);
}

// Applies the biases and the window to the scores of one key.
INLINE Floats masked(const Work *work, Floats scores, int64_t key, int64_t vector, RunningSoftmax *softmax) {
    const Attend *attend = work->attend;
    int64_t aligned_lane = key - work->own_key - vector * LANES;
    int32_t first_lane = (int32_t)larger(0, smaller(aligned_lane - attend->after, LANES));
    int32_t last_lane = (int32_t)larger(-1, smaller(aligned_lane + attend->before, LANES));
    Ints is_in_window = (lane_numbers() >= first_lane) & (lane_numbers() <= last_lane);
    Ints is_visible = is_in_window;
    if (attend->bias.address.region) {
        Floats bias = bias_at(work, &attend->bias, key, vector);
        scores += bias;
        is_visible &= bias != -INFINITY;
    }
    if (attend->soft_mask.address.region) {
        Floats mask = bias_at(work, &attend->soft_mask, key, vector);
        scores += mask * (float)attend->soft_mask_weight;
        is_visible &= ~(mask >= 1.F);
    }
    softmax->sees_a_key[vector] |= is_visible;
    return choose(is_in_window, scores, splat(-INFINITY));
}

// Turns a block's scores into weights, and adds them to the running softmax.
static void weigh(const Work *work, Range block, QueryRow *scores, RunningSoftmax *softmax) {
    for (int64_t vector = 0; vector < QUERY_VECTORS; vector++) {
        Floats largest = softmax->largest[vector];
        for (int64_t key = block.start; key < block.stop; key++) {
            float *place = &scores[key - block.start][vector * LANES];
            Floats own = masked(work, load(place), key, vector, softmax);
            store(place, own);
            largest = choose(own > largest, own, largest); // A NaN shows in its weight.
        }
        Floats reference = reference_for(largest);
        Floats total = splat(0);
        for (int64_t row = 0; row < block.stop - block.start; row++) {
            Floats weights = exponential(load(&scores[row][vector * LANES]) - reference);
            store(&scores[row][vector * LANES], weights);
            total += weights;
        }
        softmax->shrinkage[vector] = exponential(softmax->largest[vector] - reference);
        softmax->total[vector] = multiply_add(softmax->total[vector], softmax->shrinkage[vector], total);
        softmax->largest[vector] = largest;
    }
}

static void attend_queries(const Work *work, float *scratch) {
    const Attend *attend = work->attend;
    _Alignas(64) QueryRow queries[MAX_HEAD_SIZE];
    _Alignas(64) QueryRow sums[MAX_HEAD_SIZE];
    _Alignas(64) QueryRow scores[KEY_BLOCK];
    memset(queries, 0, attend->head_size * sizeof(QueryRow));
    memset(sums, 0, attend->value_size * sizeof(QueryRow));
    for (int64_t lane = 0; lane < work->query_count; lane++) {
        const float *query = element_at(work->task, &attend->query, work->batch, work->head, work->first_query + lane);
        for (int64_t i = 0; i < attend->head_size; i++) {
            queries[i][lane] = query[i] * (float)attend->scale;
        }
    }
    RunningSoftmax softmax = {0};
    for (int vector = 0; vector < QUERY_VECTORS; vector++) {
        softmax.largest[vector] = splat(-INFINITY);
    }

    for (int64_t start = work->keys.start; start < work->keys.stop; start += KEY_BLOCK) {
        Range block = block_from(work, start);
        int64_t count = block.stop - block.start;
        Rows keys = rows_of(work, &attend->key, block, attend->head_size, scratch);
        multiply(count, (Scalars){keys.first, keys.stride, 1}, queries, attend->head_size, NULL, scores);
        weigh(work, block, scores, &softmax);
        Rows values = rows_of(work, &attend->value, block, attend->value_size, scratch);
        multiply(attend->value_size, (Scalars){values.first, 1, values.stride}, scores, count, softmax.shrinkage, sums);
    }

    for (int64_t lane = 0; lane < work->query_count; lane++) {
        float *result = element_at(work->task, &attend->result, work->batch, work->head, work->first_query + lane);
        if (!softmax.sees_a_key[lane / LANES][lane % LANES]) {
            memset(result, 0, attend->value_size * sizeof(float));
            continue;
        }
        float factor = 1 / softmax.total[lane / LANES][lane % LANES];
        for (int64_t i = 0; i < attend->value_size; i++) {
            result[i] = sums[i][lane] * factor;
        }
    }
}

// A single query, as in decoding. The heads that share their keys are computed together, so each key is read once.

// Returns the dot products of the query with LANES keys from `first` on. Past `count`, the last key is repeated.
INLINE Floats scores_of(const float *query, Rows keys, int64_t first, int64_t count, int64_t size) {
    Floats sums[LANES]; // With an initializer, GCC would clear them in memory.
    UNROLLED for (int64_t lane = 0; lane < LANES; lane++) { sums[lane] = splat(0); }
    for (int64_t i = 0; i < size; i += LANES) {
        Floats part = load(query + i);
        UNROLLED for (int64_t lane = 0; lane < LANES; lane++) {
            const float *key = keys.first + smaller(first + lane, count - 1) * keys.stride;
            sums[lane] = multiply_add(part, load(key + i), sums[lane]);
        }
    }
    return sums_of_each(sums);
}

typedef struct {
    _Alignas(64) float weights[KEY_BLOCK]; // of the latest block
    float sums[MAX_HEAD_SIZE];
    Floats total; // over the lanes
    float largest;
    float shrinkage;
} HeadState;

// The next block's keys and values are prefetched meanwhile.
INLINE void weigh_for_head(const Attend *attend, const float *query, Rows keys, int64_t count, HeadState *head,
                           Prefetcher upcoming[2]) {
    Floats largest = splat(head->largest);
    for (int64_t first = 0; first < count; first += LANES) {
        prefetch_step(&upcoming[0]);
        prefetch_step(&upcoming[1]);
        Floats scores = scores_of(query, keys, first, count, attend->head_size);
        scores = choose(lane_numbers() < (int32_t)(count - first), scores * (float)attend->scale, splat(-INFINITY));
        store(head->weights + first, scores);
        largest = maximum(largest, scores);
    }
    largest = splat(maximum_of_lanes(largest));
    Floats reference = reference_for(largest);
    head->shrinkage = exponential(head->largest - reference)[0];
    head->largest = largest[0];
    head->total *= head->shrinkage;
    for (int64_t first = 0; first < count; first += LANES) {
        Floats weights = exponential(load(head->weights + first) - reference);
        store(head->weights + first, weights);
        head->total += weights;
    }
}

// Adds the weighted values to the sums of some heads, in the columns from `first` on.
INLINE void add_values(int rows, int vectors, HeadState *heads, Rows values, int64_t count, int64_t first) {
    TileSums sums;
    EACH_IN_TILE (rows, vectors) {
        sums[row][vector] = splat(0);
    }
    Scalars weights = {(const float *)heads, sizeof(HeadState) / sizeof(float), 1};
    multiply_tile(rows, vectors, weights, vectors_of(values.first + first, values.stride, vectors), count, sums);
    EACH_IN_TILE (rows, vectors) {
        float *target = heads[row].sums + first + vector * LANES;
        store(target, multiply_add(load(target), splat(heads[row].shrinkage), sums[row][vector]));
    }
}

INLINE void add_whole_values(int rows, HeadState *heads, Rows values, int64_t count, int64_t size) {
    int64_t first = 0;
    for (; first + (int64_t)MAX_TILE_VECTORS * LANES <= size; first += (int64_t)MAX_TILE_VECTORS * LANES) {
        add_values(rows, MAX_TILE_VECTORS, heads, values, count, first);
    }
    for (; first < size; first += LANES) {
        add_values(rows, 1, heads, values, count, first);
    }
}

// Only a cache has its keys next to each other. Others have just been computed, and need no prefetching.
INLINE Prefetcher prefetcher_of(const Work *work, const Tensor *tensor, Range keys, int64_t turns) {
    int64_t row_bytes = tensor->strides[2] * float_bytes(tensor->format);
    bool is_cache = tensor->strides[2] <= larger(work->attend->head_size, work->attend->value_size);
    return (Prefetcher){
        .next = ahead_of(element_at(work->task, tensor, work->batch, work->kv_head, 0), keys.start * row_bytes),
        .step = is_cache ? divide_up((keys.stop - keys.start) * row_bytes, turns) : 0,
    };
}

// Nothing is computed before a task's first block, so that is fetched all at once.
static void prefetch_first_block(const Work *work) {
    Range block = block_from(work, work->keys.start);
    Prefetcher keys = prefetcher_of(work, &work->attend->key, block, 1);
    Prefetcher values = prefetcher_of(work, &work->attend->value, block, 1);
    prefetch_step(&keys);
    prefetch_step(&values);
}

// `following` is the task's next work, if it has any.
static void attend_single_query(const Work *work, int64_t head_count, const Work *following, float *scratch) {
    const Attend *attend = work->attend;
    HeadState heads[HEADS_AT_ONCE];
    for (int64_t index = 0; index < head_count; index++) {
        heads[index].largest = -INFINITY;
        heads[index].total = splat(0);
        memset(heads[index].sums, 0, attend->value_size * sizeof(float));
    }
    for (int64_t start = work->keys.start; start < work->keys.stop; start += KEY_BLOCK) {
        Range block = block_from(work, start);
        int64_t count = block.stop - block.start;
        Rows keys = rows_of(work, &attend->key, block, attend->head_size, scratch);
        bool is_followed = block.stop == work->keys.stop && following;
        const Work *owner = is_followed ? following : work;
        Range next = block_from(owner, is_followed ? following->keys.start : block.stop);
        int64_t turns = head_count * divide_up(count, LANES);
        Prefetcher upcoming[2] = {
            prefetcher_of(owner, &attend->key, next, turns),
            prefetcher_of(owner, &attend->value, next, turns),
        };
        for (int64_t index = 0; index < head_count; index++) {
            const float *query = element_at(work->task, &attend->query, work->batch, work->head + index, 0);
            weigh_for_head(attend, query, keys, count, &heads[index], upcoming);
        }
        Rows values = rows_of(work, &attend->value, block, attend->value_size, scratch);
        int64_t index = 0;
        for (; index + 3 <= head_count; index += 3) {
            add_whole_values(3, heads + index, values, count, attend->value_size);
        }
        for (; index < head_count; index++) {
            add_whole_values(1, heads + index, values, count, attend->value_size);
        }
    }
    for (int64_t index = 0; index < head_count; index++) {
        float *result = element_at(work->task, &attend->result, work->batch, work->head + index, 0);
        float factor = work->keys.start < work->keys.stop ? 1 / sum_of_lanes(heads[index].total) : 0;
        for (int64_t i = 0; i < attend->value_size; i += LANES) {
            store(result + i, load(heads[index].sums + i) * factor);
        }
    }
}

void KERNEL(attend)(const void *instruction, const Task *task) {
    const Attend *attend = instruction;
    _Alignas(64) float scratch[KEY_BLOCK * MAX_HEAD_SIZE];
    bool has_bias = attend->bias.address.region || attend->soft_mask.address.region;
    bool has_whole_vectors = attend->head_size % LANES == 0 && attend->value_size % LANES == 0;
    if (attend->queries == 1 && !has_bias && has_whole_vectors) {
        int64_t group = attend->heads / attend->kv_heads;
        Range own = share_of(task, attend->batch * attend->heads);
        for (int64_t index = own.start; index < own.stop;) {
            int64_t head_count = smaller(smaller(own.stop - index, group - index % group), HEADS_AT_ONCE);
            Work work = work_for(attend, task, index / attend->heads, index % attend->heads, (Range){0, 1});
            if (index == own.start) {
                prefetch_first_block(&work);
            }
            index += head_count;
            int64_t next = smaller(index, own.stop - 1);
            Work following = work_for(attend, task, next / attend->heads, next % attend->heads, (Range){0, 1});
            attend_single_query(&work, head_count, index < own.stop ? &following : NULL, scratch);
        }
        return;
    }
    int64_t tiles = divide_up(attend->queries, QUERIES);
    Range own = share_of(task, attend->batch * attend->heads * tiles);
    for (int64_t index = own.start; index < own.stop; index++) {
        int64_t first_query = index % tiles * QUERIES;
        Range queries = {first_query, smaller(first_query + QUERIES, attend->queries)};
        Work work = work_for(attend, task, index / tiles / attend->heads, index / tiles % attend->heads, queries);
        attend_queries(&work, scratch);
    }
}
