// The loop that runs a program, and the choice of an instruction set.

#define _GNU_SOURCE // NOLINT(bugprone-reserved-identifier): the C library asks for this name

#include <string.h>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "core.h"
#include "panels.h"
#include "waiting.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ && sizeof(void *) == 8,
               "the core needs little-endian 64 bits");

static const int64_t PAUSE_NANOSECONDS = 100000000;
enum { INSTRUCTIONS_PER_CLOCK = 4 };

// The build leaves out an instruction set that the compiler lacks.
#ifdef HAS_AVX512
extern Kernel *const kernels_avx512[];
#endif
#ifdef HAS_AVX2
extern Kernel *const kernels_avx2[];

static bool has_avx2(void) {
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0; // NOLINT(readability-isolate-declaration)
    bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
    return has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}
#endif
#ifdef HAS_NEON
extern Kernel *const kernels_neon[];

static bool has_dot_products(void) {
#if defined(__linux__)
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__APPLE__)
    return true; // Every Arm Mac has them.
#else
    return false;
#endif
}
#endif
extern Kernel *const kernels_portable[];

Kernel *const *gs_kernels(const char *instruction_set) {
#ifdef HAS_AVX512
    bool has_avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
    if (strcmp(instruction_set, "avx512") == 0 && has_avx512) {
        return kernels_avx512;
    }
#endif
#ifdef HAS_AVX2
    if (strcmp(instruction_set, "avx2") == 0 && has_avx2()) {
        return kernels_avx2;
    }
#endif
#ifdef HAS_NEON
    if (strcmp(instruction_set, "neon") == 0 && has_dot_products()) {
        return kernels_neon;
    }
#endif
    return strcmp(instruction_set, "portable") == 0 ? kernels_portable : NULL;
}

int64_t gs_run(Run *run) {
    Progress *progress = &run->progress;
    progress->status = STATUS_DONE;
    int64_t start = 0;
    while (progress->position < run->words) {
        const Header *header = (const Header *)(run->program + progress->position);
        // The weights of a large model have pushed the program out of the caches since its last run.
        prefetch_step(&(Prefetcher){.next = ahead_of(header, 2048), .step = header->words * 8});
        Task task = {.regions = run->regions, .progress = progress, .count = 1};
        if (header->tasks > 1 && run->threads) {
            task.count = header->tasks;
            run_tasks(run->threads, run->kernels[header->opcode], header + 1, task);
        } else {
            run->kernels[header->opcode](header + 1, &task);
        }
        if (progress->status != STATUS_DONE) {
            return progress->status;
        }
        if (run->finish_times) {
            run->finish_times[progress->instructions_done] = now();
        }
        progress->position += header->words;
        progress->instructions_done++;
        if (progress->instructions_done % INSTRUCTIONS_PER_CLOCK == 0) {
            int64_t time = now();
            start = start ? start : time;
            if (time - start > PAUSE_NANOSECONDS) {
                return STATUS_PAUSED;
            }
        }
    }
    progress->position = 0;
    progress->instructions_done = 0;
    return STATUS_DONE;
}

int64_t gs_panel_bytes(int64_t format, int64_t depth) { return panel_layout(format, depth).end; }

int64_t gs_stored_row_bytes(int64_t format, int64_t depth) { return stored_row_bytes(format, depth); }
