// The operators that work on whole rows: norms, softmax, reductions and rotary positions.

#include "functions.h"

// Longer sums are added in parts of this length, and the parts in double, so the error does not grow with the row.
enum { FLOAT_SUM_LENGTH = 16 * LANES };

// Returns the sum of x - center, or of its squares.
INLINE double sum_of_row(const float *x, int64_t width, float center, bool squares) {
    double total = 0;
    for (int64_t start = 0; start < width; start += FLOAT_SUM_LENGTH) {
        int64_t stop = smaller(width, start + FLOAT_SUM_LENGTH);
        Floats sums = splat(0);
        for (int64_t i = start; i < stop; i += LANES) {
            Floats terms = load_some(x + i, stop - i, center) - center;
            sums += squares ? terms * terms : terms;
        }
        total += sum_of_lanes(sums);
    }
    return total;
}

// With a sign of -1, it returns the minimum.
INLINE float maximum_of_row(const float *x, int64_t width, float sign) {
    Floats largest = splat(-INFINITY);
    for (int64_t i = 0; i < width; i += LANES) {
        largest = maximum(largest, sign * load_some(x + i, width - i, sign * -INFINITY));
    }
    return sign * maximum_of_lanes(largest);
}

INLINE void set_if_present(const Task *task, Address address, int64_t row, double value) {
    if (address.region) {
        ((float *)locate(task, address))[row] = (float)value;
    }
}

void KERNEL(normalize)(const void *instruction, const Task *task) {
    const Normalize *norm = instruction;
    int64_t width = norm->width;
    const float *gamma = locate(task, norm->gamma);
    const float *beta = locate(task, norm->beta);
    Range rows = share_of(task, norm->rows);
    for (int64_t row = rows.start; row < rows.stop; row++) {
        const float *x = (const float *)locate(task, norm->x) + row * width;
        float *result = (float *)locate(task, norm->result) + row * width;
        float mean = beta ? (float)(sum_of_row(x, width, 0, false) / (double)width) : 0;
        double variance = sum_of_row(x, width, mean, true) / (double)width;
        float factor = (float)(1 / sqrt(variance + norm->epsilon));
        for (int64_t i = 0; i < width; i += LANES) {
            int64_t left = width - i;
            Floats scaled = (load_some(x + i, left, 0) - mean) * factor * load_some(gamma + i, left, 0);
            store_some(result + i, left, beta ? scaled + load_some(beta + i, left, 0) : scaled);
        }
        set_if_present(task, norm->mean, row, mean);
        set_if_present(task, norm->variance, row, variance);
        set_if_present(task, norm->inverse_deviation, row, factor);
    }
}

void KERNEL(softmax)(const void *instruction, const Task *task) {
    const Softmax *softmax = instruction;
    int64_t width = softmax->width;
    Range rows = share_of(task, softmax->rows);
    for (int64_t row = rows.start; row < rows.stop; row++) {
        const float *x = (const float *)locate(task, softmax->x) + row * width;
        float *result = (float *)locate(task, softmax->result) + row * width;
        float largest = maximum_of_row(x, width, 1);
        for (int64_t i = 0; i < width; i += LANES) {
            store_some(result + i, width - i, exponential(load_some(x + i, width - i, largest) - largest));
        }
        float factor = (float)(1 / sum_of_row(result, width, 0, false));
        for (int64_t i = 0; i < width; i += LANES) {
            store_some(result + i, width - i, load_some(result + i, width - i, 0) * factor);
        }
    }
}

void KERNEL(reduce)(const void *instruction, const Task *task) {
    const Reduce *reduce = instruction;
    float *result = locate(task, reduce->result);
    Range rows = share_of(task, reduce->rows);
    for (int64_t row = rows.start; row < rows.stop; row++) {
        const float *x = (const float *)locate(task, reduce->x) + row * reduce->width;
        if (reduce->reduction == REDUCTION_SUM) {
            result[row] = (float)(sum_of_row(x, reduce->width, 0, false) / reduce->divisor);
        } else {
            result[row] = maximum_of_row(x, reduce->width, reduce->reduction == REDUCTION_MAX ? 1 : -1);
        }
    }
}

INLINE float *row_of(const Task *task, const Loop *loop, const Tensor *tensor, int64_t row) {
    return (float *)locate(task, tensor->address) + row_offset(loop, tensor, row);
}

void KERNEL(rotate)(const void *instruction, const Task *task) {
    const Rotate *rotate = instruction;
    const Loop *loop = &rotate->loop;
    int64_t half = row_width(loop) / 2;
    Range rows = share_of(task, loop->rows);
    for (int64_t row = rows.start; row < rows.stop; row++) {
        const float *x = row_of(task, loop, &rotate->x, row);
        const float *cos = row_of(task, loop, &rotate->cos, row);
        const float *sin = row_of(task, loop, &rotate->sin, row);
        float *result = row_of(task, loop, &rotate->result, row);
        for (int64_t low = 0, high = half; low < half; low += LANES, high += LANES) {
            int64_t left = half - low;
            Floats first = load_some(x + low, left, 0);
            Floats second = load_some(x + high, left, 0);
            Floats new_first = first * load_some(cos + low, left, 0) - second * load_some(sin + low, left, 0);
            Floats new_second = second * load_some(cos + high, left, 0) + first * load_some(sin + high, left, 0);
            store_some(result + low, left, new_first);
            store_some(result + high, left, new_second);
        }
    }
}
