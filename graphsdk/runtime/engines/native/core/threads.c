// The threads that share an instruction's tasks with the caller.
//
// A task goes to whichever thread claims it. So a helper that sleeps, or has lost its core, delays nothing that it has
// not begun.

#define _GNU_SOURCE // NOLINT(bugprone-reserved-identifier): the C library asks for this name

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "core.h"
#include "waiting.h"

static const int64_t SPIN_NANOSECONDS = 300000; // It covers the Python between two steps of a decoder.
static const size_t STACK_BYTES = 2 << 20;

struct Threads {
    _Alignas(64) _Atomic int64_t unclaimed;
    // These three may be read only by a thread that has claimed a task, and has not yet counted it as finished.
    Kernel *kernel;
    const void *instruction;
    Task task;
    _Alignas(64) _Atomic int64_t unfinished;
    _Alignas(64) _Atomic int64_t sleepers;
    _Atomic bool must_stop;
    pthread_mutex_t mutex;
    pthread_cond_t has_work;
    int64_t count;
    pthread_t helpers[];
};

// Runs tasks until none is left to claim.
static void claim_tasks(Threads *threads) {
    int64_t unclaimed = atomic_load(&threads->unclaimed);
    while (unclaimed > 0) {
        if (atomic_compare_exchange_weak(&threads->unclaimed, &unclaimed, unclaimed - 1)) {
            Task task = threads->task;
            task.index = task.count - unclaimed;
            threads->kernel(threads->instruction, &task);
            atomic_fetch_sub(&threads->unfinished, 1);
            unclaimed = atomic_load(&threads->unclaimed);
        }
    }
}

static bool is_called_for(Threads *threads) {
    return atomic_load(&threads->unclaimed) > 0 || atomic_load(&threads->must_stop);
}

static void await_call(Threads *threads) {
    for (int64_t start = now(); now() - start < SPIN_NANOSECONDS;) {
        for (int attempt = 0; attempt < SPINS_PER_CLOCK; attempt++) {
            if (is_called_for(threads)) {
                return;
            }
            relax();
        }
    }
    pthread_mutex_lock(&threads->mutex);
    atomic_fetch_add(&threads->sleepers, 1);
    if (!is_called_for(threads)) {
        pthread_cond_wait(&threads->has_work, &threads->mutex);
    }
    atomic_fetch_sub(&threads->sleepers, 1);
    pthread_mutex_unlock(&threads->mutex);
}

static void *help(void *argument) {
    Threads *threads = argument;
    while (!atomic_load(&threads->must_stop)) {
        claim_tasks(threads);
        await_call(threads);
    }
    return NULL;
}

static void wake_helpers(Threads *threads) {
    pthread_mutex_lock(&threads->mutex);
    pthread_cond_broadcast(&threads->has_work);
    pthread_mutex_unlock(&threads->mutex);
}

void run_tasks(Threads *threads, Kernel *kernel, const void *instruction, Task task) {
    threads->kernel = kernel;
    threads->instruction = instruction;
    threads->task = task;
    atomic_store(&threads->unfinished, task.count);
    atomic_store(&threads->unclaimed, task.count - 1); // The first task is the caller's own.
    if (atomic_load(&threads->sleepers) > 0) {
        wake_helpers(threads);
    }
    kernel(instruction, &task);
    atomic_fetch_sub(&threads->unfinished, 1);
    claim_tasks(threads);
    for (int64_t spins = 1; atomic_load(&threads->unfinished) > 0; spins++) {
        if (spins % (16L * SPINS_PER_CLOCK) == 0) {
            sched_yield(); // The helper may be waiting for this very core.
        }
        relax();
    }
}

Threads *gs_start_threads(int64_t count) {
    size_t bytes = divide_up((int64_t)(sizeof(Threads) + count * sizeof(pthread_t)), 64) * 64;
    Threads *threads = aligned_alloc(64, bytes);
    if (!threads) {
        return NULL;
    }
    memset(threads, 0, bytes);
    pthread_mutex_init(&threads->mutex, NULL);
    pthread_cond_init(&threads->has_work, NULL);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);

    // The helpers inherit a mask that blocks all signals, so that Ctrl-C reaches a thread of Python's.
    sigset_t all_signals;
    sigset_t own_mask;
    sigfillset(&all_signals);
    pthread_sigmask(SIG_SETMASK, &all_signals, &own_mask);
    while (threads->count < count && !pthread_create(&threads->helpers[threads->count], &attributes, help, threads)) {
        threads->count++;
    }
    pthread_sigmask(SIG_SETMASK, &own_mask, NULL);
    pthread_attr_destroy(&attributes);
    return threads;
}

void gs_stop_threads(Threads *threads) {
    atomic_store(&threads->must_stop, true);
    wake_helpers(threads);
    for (int64_t index = 0; index < threads->count; index++) {
        pthread_join(threads->helpers[index], NULL);
    }
    pthread_cond_destroy(&threads->has_work);
    pthread_mutex_destroy(&threads->mutex);
    free(threads);
}
