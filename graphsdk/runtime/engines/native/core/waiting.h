// What threads and ranks need in order to wait for each other.
#pragma once

#include <sched.h>
#include <time.h>

#include "kernels.h"

enum { SPINS_PER_CLOCK = 64 };
static const int64_t NANOSECONDS = 1000000000;

// Returns nanoseconds on the clock of Python's time.monotonic.
INLINE int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * NANOSECONDS + time.tv_nsec;
}

// Tells the processor that this is a spin loop.
INLINE void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}
