// Runs programs for sitecustomize.py, which says what a request holds.

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "core.h"

enum { PATH_BYTES = 64 };

static void receive(void *target, int64_t bytes) {
    if (fread(target, 1, bytes, stdin) != (size_t)bytes) {
        _exit(0);
    }
}

// Each block has exactly its size, so that the sanitizer sees every access past it.
static void *receive_new(int64_t bytes) {
    void *block = malloc(bytes ? bytes : 1);
    receive(block, bytes);
    return block;
}

static void *map_file(const char *path, int64_t bytes) {
    int descriptor = open(path, O_RDWR);
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    close(descriptor);
    return memory;
}

static void serve(Kernel *const *kernels, Threads *threads) {
    struct {
        int64_t words, region_count, shared_region, time_count, has_threads;
        char shared_path[PATH_BYTES];
    } request;
    receive(&request, sizeof request);
    Run run = {.kernels = kernels, .threads = request.has_threads ? threads : NULL, .words = request.words};
    receive(&run.progress, sizeof run.progress);
    run.program = receive_new(request.words * 8);
    run.finish_times = receive_new(request.time_count * 8);
    int64_t *sizes = receive_new(request.region_count * 8);
    char **regions = calloc(request.region_count, sizeof *regions);
    for (int64_t i = 0; i < request.region_count; i++) {
        regions[i] = i == request.shared_region ? map_file(request.shared_path, sizes[i]) : receive_new(sizes[i]);
    }
    run.regions = regions;
    int64_t *times = run.finish_times;
    run.finish_times = request.time_count ? times : NULL;

    int64_t status = gs_run(&run);

    fwrite(&status, sizeof status, 1, stdout);
    fwrite(&run.progress, sizeof run.progress, 1, stdout);
    fwrite(times, 8, request.time_count, stdout);
    for (int64_t i = 0; i < request.region_count; i++) {
        if (i == request.shared_region) {
            munmap(regions[i], sizes[i]);
        } else {
            fwrite(regions[i], 1, sizes[i], stdout);
            free(regions[i]);
        }
    }
    fflush(stdout);
    free(regions);
    free(sizes);
    free(times);
    free((void *)run.program);
}

int main(int count, char **arguments) {
    Kernel *const *kernels = count == 2 ? gs_kernels(arguments[1]) : NULL;
    if (!kernels) {
        fprintf(stderr, "the runner lacks this instruction set\n");
        return 1;
    }
    Threads *threads = gs_start_threads(1);
    for (;;) {
        serve(kernels, threads);
    }
}
