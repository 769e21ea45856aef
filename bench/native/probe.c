// Measures the machine's ceilings, and prints them as "FLOP/s bytes/s". Build it for this
// processor (-march=native) with contraction on. Usage: probe THREADS
#define _POSIX_C_SOURCE 200809L

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

// Enough independent chains to hide the latency of every FMA unit, and few enough for registers.
#if defined(__AVX512F__)
enum { VECTOR_BYTES = 64, CHAINS = 24 };
#elif defined(__AVX__)
enum { VECTOR_BYTES = 32, CHAINS = 12 };
#elif defined(__aarch64__)
enum { VECTOR_BYTES = 16, CHAINS = 24 };
#else
enum { VECTOR_BYTES = 16, CHAINS = 12 };
#endif

enum {
    LANES = VECTOR_BYTES / sizeof(float),
    FMA_STEPS = 20 * 1000 * 1000,
    MEMORY_BYTES = 1 << 30, // Far more than any cache holds.
    STREAMS = 4,
    MAX_THREADS = 1024,
    ATTEMPTS = 7,
};

typedef float vector __attribute__((vector_size(VECTOR_BYTES)));

typedef struct worker {
    pthread_t thread;
    const vector *memory;
    size_t vectors;
    volatile float sink; // Keeps the compiler from dropping the work.
} worker;

static void keep(worker *self, const vector *sums, int count) {
    vector total = {0};
    for (int i = 0; i < count; i++) total += sums[i];
    for (int lane = 0; lane < LANES; lane++) self->sink += total[lane];
}

static void *multiply_add(void *argument) {
    worker *self = argument;
    const vector zero = {0};
    const vector half = zero + self->sink * 0.0F + 0.5F; // Unknown to the compiler.
    vector chains[CHAINS];
    for (int i = 0; i < CHAINS; i++) chains[i] = zero + (float)i;
    for (int step = 0; step < FMA_STEPS; step++) {
#pragma GCC unroll 24
        for (int i = 0; i < CHAINS; i++) chains[i] = chains[i] * half + half;
    }
    keep(self, chains, CHAINS);
    return NULL;
}

static void *read_memory(void *argument) {
    worker *self = argument;
    const size_t length = self->vectors / STREAMS;
    vector sums[STREAMS] = {{0}};
    for (size_t at = 0; at < length; at++) {
#pragma GCC unroll 4
        for (size_t i = 0; i < STREAMS; i++) sums[i] += self->memory[i * length + at];
    }
    keep(self, sums, STREAMS);
    return NULL;
}

static void require(int holds, const char *complaint) {
    if (holds) return;
    fprintf(stderr, "probe: %s\n", complaint);
    exit(EXIT_FAILURE);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

// A ceiling is the best that the machine ever did, so this takes the fastest attempt.
static double best_seconds(void *(*work)(void *), worker *workers, size_t threads) {
    double best = 0;
    for (int attempt = 0; attempt < ATTEMPTS; attempt++) {
        const double start = now();
        for (size_t i = 0; i < threads; i++) {
            require(pthread_create(&workers[i].thread, NULL, work, &workers[i]) == 0,
                    "cannot start a thread");
        }
        for (size_t i = 0; i < threads; i++) pthread_join(workers[i].thread, NULL);
        const double seconds = now() - start;
        if (attempt == 0 || seconds < best) best = seconds;
    }
    return best;
}

int main(int argc, char **argv) {
    const size_t threads = argc == 2 ? strtoul(argv[1], NULL, 10) : 0;
    require(threads >= 1 && threads <= MAX_THREADS, "expected a thread count from 1 to 1024");

    void *memory = NULL;
    require(posix_memalign(&memory, VECTOR_BYTES, MEMORY_BYTES) == 0, "out of memory");
    memset(memory, 1, MEMORY_BYTES); // Untouched pages would all be one page of zeros.

    static worker workers[MAX_THREADS];
    const size_t share = MEMORY_BYTES / sizeof(vector) / threads;
    for (size_t i = 0; i < threads; i++) {
        workers[i].memory = (const vector *)memory + i * share;
        workers[i].vectors = share;
    }
    const double flops = 2.0 * LANES * CHAINS * FMA_STEPS * (double)threads;
    const double peak = flops / best_seconds(multiply_add, workers, threads);
    const double bandwidth = MEMORY_BYTES / best_seconds(read_memory, workers, threads);
    printf("%g %g\n", peak, bandwidth);
    free(memory);
    return EXIT_SUCCESS;
}
