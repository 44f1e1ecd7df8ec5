// What all kernels share. The files that include simd.h are compiled once for each instruction set.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "instructions.h"

#define INLINE static inline __attribute__((always_inline))

// Appends the instruction set to a function's name, as in map_avx2.
#define KERNEL(name) JOIN(name, INSTRUCTION_SET)
#define JOIN(name, suffix) JOIN_EXPANDED(name, suffix)
#define JOIN_EXPANDED(name, suffix) name##_##suffix

enum { CACHE_LINE = 64 };

// One of the `count` parts of an instruction.
typedef struct {
    char *const *regions;
    Progress *progress;
    int64_t index;
    int64_t count;
} Task;

typedef void Kernel(const void *instruction, const Task *task);

#define DECLARE_KERNEL(type, name) Kernel KERNEL(name);
INSTRUCTIONS(DECLARE_KERNEL)

typedef struct {
    int64_t start;
    int64_t stop;
} Range;

INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

INLINE int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }

INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

INLINE Range share_of(const Task *task, int64_t items) {
    if (task->count == 1) {
        return (Range){0, items};
    }
    return (Range){items * task->index / task->count, items * (task->index + 1) / task->count};
}

// Returns NULL for an absent operand.
INLINE void *locate(const Task *task, Address address) {
    return address.region ? task->regions[address.region] + address.offset : NULL;
}

// Returns how many elements into the tensor one of the loop's rows starts.
INLINE int64_t row_offset(const Loop *loop, const Tensor *tensor, int64_t row) {
    int64_t offset = 0;
    for (int64_t dim = loop->rank - 2; dim > 0; dim--) {
        offset += row % loop->sizes[dim] * tensor->strides[dim];
        row /= loop->sizes[dim];
    }
    return offset + row * tensor->strides[0];
}

INLINE int64_t row_width(const Loop *loop) { return loop->sizes[loop->rank - 1]; }

INLINE int64_t float_bytes(int64_t format) { return format == FORMAT_FLOAT32 ? 4 : 2; }

// A prefetch cannot fault, so the place may lie outside any buffer. That is why it is computed as an integer.
INLINE const char *ahead_of(const void *base, int64_t bytes) {
    return (const char *)((uintptr_t)base + (uintptr_t)bytes); // NOLINT(performance-no-int-to-ptr)
}

// Memory to fetch while a loop computes: `step` bytes in each of its turns.
typedef struct {
    const char *next;
    int64_t step;
    bool is_read_once; // so that it need not push anything out of the outer caches
} Prefetcher;

INLINE void prefetch_line(const Prefetcher *prefetcher, int64_t offset) {
    if (prefetcher->is_read_once) {
        __builtin_prefetch(ahead_of(prefetcher->next, offset), 0, 0);
    } else {
        __builtin_prefetch(ahead_of(prefetcher->next, offset), 0, 3);
    }
}

INLINE void prefetch_step(Prefetcher *prefetcher) {
    for (int64_t offset = 0; offset < prefetcher->step; offset += CACHE_LINE) {
        prefetch_line(prefetcher, offset);
    }
    prefetcher->next = ahead_of(prefetcher->next, prefetcher->step);
}
