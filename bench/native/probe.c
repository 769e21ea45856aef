// Measures the machine's limits, and prints five numbers: the operations a second in f32, bf16,
// int8 and int4, and the bytes a second from memory. A type that has no instructions of its own
// gets 0. Build it for this processor (-march=native) with contraction on. Usage: probe THREADS
#define _GNU_SOURCE // NOLINT(bugprone-reserved-identifier)

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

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
    STREAMS = 4,
    MAX_THREADS = 1024,
    ATTEMPTS = 7,
};

static const int STEPS = 3750000;
static const size_t MEMORY_BYTES = 1UL << 30U; // Far more than any cache holds.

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

// Defines a thread's work: STEPS times, a statement advances each chain's `sum` by `half`.
#define DEFINE_CHAINS(name, statement)                                                             \
    static void *name(void *argument) {                                                            \
        worker *self = argument;                                                                   \
        const vector zero = {0};                                                                   \
        const vector half = zero + self->sink * 0.0F + 0.5F; /* Unknown to the compiler. */        \
        vector chains[CHAINS];                                                                     \
        for (int i = 0; i < CHAINS; i++) chains[i] = zero + (float)i;                              \
        for (int step = 0; step < STEPS; step++) {                                                 \
            _Pragma("GCC unroll 24") for (int i = 0; i < CHAINS; i++) {                            \
                vector sum = chains[i];                                                            \
                statement;                                                                         \
                chains[i] = sum;                                                                   \
            }                                                                                      \
        }                                                                                          \
        keep(self, chains, CHAINS);                                                                \
        return NULL;                                                                               \
    }

// With intrinsics, GCC stores these chains to memory in every step.
// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument must stay a string literal.
#define ADVANCE(instructions) __asm__(instructions : "+v"(sum) : "v"(half))

DEFINE_CHAINS(multiply_f32, sum = sum * half + half)

#ifdef __AVX512BF16__
DEFINE_CHAINS(multiply_bf16, ADVANCE("vdpbf16ps %1, %1, %0"))
#else
static void *(*const multiply_bf16)(void *) = NULL;
#endif

#if defined(__AVX512VNNI__)
DEFINE_CHAINS(multiply_int8, ADVANCE("vpdpbusd %1, %1, %0"))
#elif defined(__AVXVNNI__) && !defined(__AVX512F__)
DEFINE_CHAINS(multiply_int8, ADVANCE("%{vex%} vpdpbusd %1, %1, %0"))
#elif defined(__ARM_FEATURE_DOTPROD)
DEFINE_CHAINS(multiply_int8, __asm__("sdot %0.4s, %1.16b, %1.16b" : "+w"(sum) : "w"(half)))
#elif defined(__AVX2__)
// Without VNNI, four products in each lane take two multiplications.
DEFINE_CHAINS(multiply_int8, ADVANCE("vpmaddubsw %1, %0, %0; vpmaddwd %1, %0, %0"))
#else
static void *(*const multiply_int8)(void *) = NULL;
#endif

#if defined(__AVX2__) && !defined(__AVX512VNNI__) && !defined(__AVXVNNI__)
// Products with weights of four bits can be summed in 16 bits, so the second multiplication is
// rare.
DEFINE_CHAINS(multiply_int4, ADVANCE("vpmaddubsw %1, %0, %0"))
#else
static void *(*const multiply_int4)(void *) = NULL;
#endif

#ifdef __AMX_BF16__
// Each of the four instructions of a step multiplies two tiles of 16 x 32 bf16.
static const double TILE_OPERATIONS = 2.0 * 4 * 16 * 16 * 32;

// NOLINTBEGIN(portability-no-assembler): the intrinsics of GCC 12 lose the configuration.
// The factors are zeros. Real numbers draw more power, and the processor may then slow down.
static void *multiply_tiles(void *argument) {
    unsigned char configuration[64] = {1};
    for (int tile = 0; tile < 8; tile++) {
        configuration[16 + 2 * tile] = 64; // The bytes of a row.
        configuration[48 + tile] = 16;     // The rows.
    }
    __asm__ volatile("ldtilecfg %0" : : "m"(configuration));
    for (int step = 0; step < STEPS; step++) {
        __asm__ volatile("tdpbf16ps %tmm6, %tmm4, %tmm0; tdpbf16ps %tmm7, %tmm4, %tmm1;"
                         "tdpbf16ps %tmm6, %tmm5, %tmm2; tdpbf16ps %tmm7, %tmm5, %tmm3");
    }
    __asm__ volatile("tilerelease");
    return argument;
}
// NOLINTEND(portability-no-assembler)
#endif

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

// A limit is the best that the machine ever did, so this takes the fastest attempt.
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

static double peak(void *(*work)(void *), int products_per_lane, worker *workers, size_t threads) {
    const double products = (double)(threads * LANES * CHAINS) * products_per_lane * STEPS;
    return work ? 2 * products / best_seconds(work, workers, threads) : 0;
}

static double bf16_peak(worker *workers, size_t threads) {
#ifdef __AMX_BF16__
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    if (syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0) {
        const double seconds = best_seconds(multiply_tiles, workers, threads);
        return (double)threads * STEPS * TILE_OPERATIONS / seconds;
    }
#endif
    return peak(multiply_bf16, 2, workers, threads);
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
    printf("%g ", peak(multiply_f32, 1, workers, threads));
    printf("%g ", bf16_peak(workers, threads));
    printf("%g ", peak(multiply_int8, 4, workers, threads));
    printf("%g ", peak(multiply_int4, 4, workers, threads));
    printf("%g\n", (double)MEMORY_BYTES / best_seconds(read_memory, workers, threads));
    free(memory);
    return EXIT_SUCCESS;
}
