// The functions that library.py calls.
#pragma once

#include "kernels.h"

#define EXPORT __attribute__((visibility("default")))

typedef struct Threads Threads;

// What a run is given. All but `progress` and `finish_times` stay as they are.
typedef struct {
    Kernel *const *kernels;
    Threads *threads; // optional
    const int64_t *program;
    int64_t words;
    char *const *regions;
    int64_t *finish_times; // optional: gets the time at which each instruction was done
    Progress progress;
} Run;

// Returns the kernels of an instruction set, or NULL if this build or this processor lacks it.
EXPORT Kernel *const *gs_kernels(const char *instruction_set);

// Runs the program from where `progress` stands, and returns a Status. After DONE, `progress` is at the start again.
EXPORT int64_t gs_run(Run *run);

// Starts up to `count` threads that help the caller of gs_run. Returns NULL if there is no memory.
EXPORT Threads *gs_start_threads(int64_t count);

EXPORT void gs_stop_threads(Threads *threads);

EXPORT int64_t gs_panel_bytes(int64_t format, int64_t depth);

EXPORT int64_t gs_stored_row_bytes(int64_t format, int64_t depth);

// Runs all tasks of an instruction, on the calling thread and on those that are free to help.
void run_tasks(Threads *threads, Kernel *kernel, const void *instruction, Task task);
