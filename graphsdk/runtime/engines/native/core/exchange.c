// Collectives, through the pipes that transport/pipes.py lays out. A peer may be using that file's Python instead.
//
// An exchange is a fixed sequence of steps, each of which starts by taking at most one semaphore. If that takes long,
// the run returns to Python, and later comes back to the same step.

#define _GNU_SOURCE // NOLINT(bugprone-reserved-identifier): the C library asks for this name

#include "simd.h"
#include "waiting.h"

#ifdef __linux__

#include <semaphore.h>

enum { SLOTS = 2, YIELDS = 20 };
static const int64_t SPIN_NANOSECONDS = 2000000; // It covers the usual skew between ranks.
static const int64_t SLEEP_NANOSECONDS = 20000000;

typedef struct {
    _Alignas(64) sem_t filled;
    _Alignas(64) sem_t free;
    _Alignas(64) int64_t written; // the number of chunks so far
    _Alignas(64) int64_t read;
    _Alignas(64) char slots[];
} Pipe;

static bool take_when_late(sem_t *semaphore, bool may_spin) {
    for (int64_t start = now(); may_spin && now() - start < SPIN_NANOSECONDS;) {
        for (int attempt = 0; attempt < SPINS_PER_CLOCK; attempt++) {
            if (sem_trywait(semaphore) == 0) {
                return true;
            }
            relax();
        }
    }
    for (int attempt = 0; attempt < YIELDS; attempt++) {
        sched_yield();
        if (sem_trywait(semaphore) == 0) {
            return true;
        }
    }
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += (deadline.tv_nsec + SLEEP_NANOSECONDS) / NANOSECONDS;
    deadline.tv_nsec = (deadline.tv_nsec + SLEEP_NANOSECONDS) % NANOSECONDS;
    return sem_timedwait(semaphore, &deadline) == 0; // A signal ends it too.
}

// Takes the semaphore, which is posted once the peer has finished `count` chunks. If it is late, returns false.
static bool take(const Task *task, Address pipe, sem_t *semaphore, int64_t count) {
    Progress *progress = task->progress;
    if (sem_trywait(semaphore) == 0 || take_when_late(semaphore, progress->may_spin)) {
        return true;
    }
    progress->status = STATUS_WAITING;
    progress->awaited_semaphore = (char *)semaphore - task->regions[pipe.region];
    progress->awaited_count = count;
    return false;
}

INLINE int64_t bytes_in_round(const Exchange *exchange, int64_t total_bytes, int64_t round) {
    return smaller(exchange->chunk_bytes, total_bytes - round * exchange->chunk_bytes);
}

INLINE char *chunk_of(const Exchange *exchange, const Task *task, Address address, int64_t round) {
    return (char *)locate(task, address) + round * exchange->chunk_bytes;
}

INLINE char *slot_to_read(const Exchange *exchange, Pipe *pipe) {
    return pipe->slots + pipe->read % SLOTS * exchange->chunk_bytes;
}

INLINE void release_slot(Pipe *pipe) {
    pipe->read++;
    sem_post(&pipe->free);
}

static bool send_chunk(const Exchange *exchange, const Task *task, const Member *member, int64_t round) {
    Pipe *pipe = locate(task, member->outgoing);
    int64_t bytes = bytes_in_round(exchange, member->sent_bytes, round);
    if (!pipe || bytes <= 0) {
        return true;
    }
    if (!take(task, member->outgoing, &pipe->free, pipe->written + 1 - SLOTS)) {
        return false;
    }
    char *slot = pipe->slots + pipe->written % SLOTS * exchange->chunk_bytes;
    memcpy(slot, chunk_of(exchange, task, member->sent, round), bytes);
    pipe->written++;
    sem_post(&pipe->filled);
    return true;
}

// For a reduction, the chunk stays in its slot until all have arrived.
static bool receive_chunk(const Exchange *exchange, const Task *task, const Member *member, int64_t round) {
    Pipe *pipe = locate(task, member->incoming);
    int64_t bytes = bytes_in_round(exchange, member->received_bytes, round);
    if (!pipe || bytes <= 0) {
        return true;
    }
    if (!take(task, member->incoming, &pipe->filled, pipe->read + 1)) {
        return false;
    }
    if (exchange->reduction == REDUCTION_NONE) {
        memcpy(chunk_of(exchange, task, member->received, round), slot_to_read(exchange, pipe), bytes);
        release_slot(pipe);
    }
    return true;
}

// Reduces one vector of each part, in the order of the ranks. Half types are rounded only at the end.
INLINE Floats combined(int64_t format, int64_t reduction, const char **parts, int64_t count, int64_t offset) {
    Floats total = load_as(format, parts[0] + offset);
    for (int64_t index = 1; index < count; index++) {
        Floats part = load_as(format, parts[index] + offset);
        if (reduction == REDUCTION_SUM) {
            total += part;
        } else if (reduction == REDUCTION_PROD) {
            total *= part;
        } else {
            total = reduction == REDUCTION_MAX ? maximum(total, part) : minimum(total, part);
        }
    }
    return total;
}

INLINE void combine(int64_t format, int64_t reduction, const char **parts, int64_t count, char *result, int64_t bytes) {
    int64_t vector_bytes = LANES * float_bytes(format);
    int64_t offset = 0;
    for (; offset + vector_bytes <= bytes; offset += vector_bytes) {
        store_as(format, result + offset, combined(format, reduction, parts, count, offset));
    }
    if (offset < bytes) {
        Floats rests[MAX_MEMBERS];
        for (int64_t index = 0; index < count; index++) {
            rests[index] = splat(0);
            memcpy(&rests[index], parts[index] + offset, bytes - offset);
            parts[index] = (const char *)&rests[index];
        }
        store_as(format, rests, combined(format, reduction, parts, count, 0));
        memcpy(result + offset, rests, bytes - offset);
    }
}

static void reduce_chunks(const Exchange *exchange, const Task *task, int64_t round) {
    int64_t bytes = bytes_in_round(exchange, exchange->result_bytes, round);
    int64_t count = exchange->member_count;
    if (exchange->reduction == REDUCTION_NONE || bytes <= 0 || count < 1) {
        return;
    }
    const char *parts[MAX_MEMBERS];
    for (int64_t index = 0; index < count; index++) {
        const Member *member = &exchange->members[index];
        Pipe *pipe = locate(task, member->incoming);
        parts[index] = pipe ? slot_to_read(exchange, pipe) : chunk_of(exchange, task, member->sent, round);
    }
    char *result = chunk_of(exchange, task, exchange->result, round);
    if (exchange->format == FORMAT_FLOAT32 && exchange->reduction == REDUCTION_SUM && count == 2) {
        combine(FORMAT_FLOAT32, REDUCTION_SUM, parts, 2, result, bytes); // With constants, the loop has no branches.
    } else {
        combine(exchange->format, exchange->reduction, parts, count, result, bytes);
    }
    for (int64_t index = 0; index < count; index++) {
        Pipe *pipe = locate(task, exchange->members[index].incoming);
        if (pipe) {
            release_slot(pipe);
        }
    }
}

// All slots are free only when the peer has read everything. So they are taken one by one, and then given back.
static bool await_delivery(const Task *task, const Member *member, int64_t slot) {
    Pipe *pipe = locate(task, member->outgoing);
    if (!take(task, member->outgoing, &pipe->free, pipe->written + 1 + slot - SLOTS)) {
        return false;
    }
    for (int index = 0; index < SLOTS && slot == SLOTS - 1; index++) {
        sem_post(&pipe->free);
    }
    return true;
}

// A round sends a chunk to each member, receives one from each, and reduces those. If the ranks sent all their chunks
// first, they would block each other on full pipes.
static bool do_step(const Exchange *exchange, const Task *task, int64_t round, int64_t step) {
    int64_t count = exchange->member_count;
    if (round == exchange->rounds) {
        return await_delivery(task, &exchange->members[0], step);
    }
    if (step < count) {
        return send_chunk(exchange, task, &exchange->members[step], round);
    }
    if (step < 2 * count) {
        return receive_chunk(exchange, task, &exchange->members[step - count], round);
    }
    reduce_chunks(exchange, task, round);
    return true;
}

void KERNEL(exchange)(const void *instruction, const Task *task) {
    const Exchange *exchange = instruction;
    int64_t steps_per_round = 2 * exchange->member_count + 1;
    int64_t steps = exchange->rounds * steps_per_round + (exchange->awaits_delivery ? SLOTS : 0);
    for (int64_t *step = &task->progress->exchange_step; *step < steps; ++*step) {
        if (!do_step(exchange, task, *step / steps_per_round, *step % steps_per_round)) {
            return;
        }
    }
    task->progress->exchange_step = 0;
}

#else

// Only Linux has the shm transport, so no program elsewhere has this instruction.
void KERNEL(exchange)(const void *instruction, const Task *task) {
    (void)instruction;
    (void)task;
}

#endif
