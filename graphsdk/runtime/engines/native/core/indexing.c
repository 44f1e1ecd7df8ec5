// Moving elements: plain copies, gathers, and writes into a cache. And the check of their indices.

#include "simd.h"

// The places are in elements. The caller gives a constant size, so that each memcpy becomes one move.
INLINE void copy_elements(const Copy *copy, const char *source, char *target, const int64_t *indices, int64_t count,
                          int64_t size) {
    int64_t last = copy->loop.rank - 1;
    for (int64_t column = 0; column < count; column++) {
        int64_t index = indices ? indices[column * copy->indices.strides[last]] : 0;
        int64_t from = column * copy->source.strides[last] + index * copy->source_step;
        int64_t to = column * copy->target.strides[last] + index * copy->target_step;
        memcpy(target + to * size, source + from * size, size);
    }
}

static void copy_row(const Copy *copy, const char *source, char *target, const int64_t *indices) {
    int64_t last = copy->loop.rank - 1;
    int64_t width = row_width(&copy->loop);
    int64_t size = copy->element_bytes;
    bool has_one_index = !indices || copy->indices.strides[last] == 0;
    if (has_one_index && copy->source.strides[last] == 1 && copy->target.strides[last] == 1) {
        int64_t index = indices ? *indices : 0;
        memcpy(target + index * copy->target_step * size, source + index * copy->source_step * size, width * size);
    } else if (size == 1) {
        copy_elements(copy, source, target, indices, width, 1);
    } else if (size == 2) {
        copy_elements(copy, source, target, indices, width, 2);
    } else if (size == 4) {
        copy_elements(copy, source, target, indices, width, 4);
    } else {
        copy_elements(copy, source, target, indices, width, 8);
    }
}

void KERNEL(copy)(const void *instruction, const Task *task) {
    const Copy *copy = instruction;
    const Loop *loop = &copy->loop;
    const char *source = locate(task, copy->source.address);
    char *target = locate(task, copy->target.address);
    const int64_t *indices = locate(task, copy->indices.address);
    Range rows = share_of(task, loop->rows);
    for (int64_t row = rows.start; row < rows.stop; row++) {
        copy_row(copy, source + row_offset(loop, &copy->source, row) * copy->element_bytes,
                 target + row_offset(loop, &copy->target, row) * copy->element_bytes,
                 indices ? indices + row_offset(loop, &copy->indices, row) : NULL);
    }
}

void KERNEL(check_indices)(const void *instruction, const Task *task) {
    const CheckIndices *check = instruction;
    int64_t *indices = locate(task, check->indices);
    int64_t smallest = INT64_MAX;
    int64_t largest = INT64_MIN;
    for (int64_t i = 0; i < check->count; i++) {
        smallest = smaller(smallest, indices[i]);
        largest = larger(largest, indices[i]);
    }
    if (smallest < check->lowest || largest > check->highest) {
        task->progress->status = STATUS_BAD_INDEX;
        task->progress->smallest_index = smallest;
        task->progress->largest_index = largest;
        return;
    }
    for (int64_t i = 0; i < check->count && smallest < 0; i++) {
        indices[i] += indices[i] < 0 ? check->wrap : 0;
    }
}
