// Records which instructions a process is running. A timer interrupts whichever thread is using
// the processor, and the handler copies the first bytes at that thread's program counter. This
// sees what a library really chose at run time, code that it generated included.
#define _GNU_SOURCE // NOLINT(bugprone-reserved-identifier)

#include <signal.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <sys/time.h>
#include <ucontext.h>

enum { MAX_SAMPLES = 65536, PAGE_BYTES = 4096, INTERVAL_MICROSECONDS = 1000 };

static uint64_t samples[MAX_SAMPLES];
static atomic_size_t sample_count;

static void take_sample(int signal_number, siginfo_t *info, void *context) {
    (void)signal_number, (void)info, (void)context;
#ifdef __x86_64__
    const uintptr_t address = (uintptr_t)((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP];
    // The next page may not be mapped.
    if (address % PAGE_BYTES > PAGE_BYTES - sizeof *samples) return;
    const size_t index = atomic_fetch_add(&sample_count, 1);
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the register holds an address.
    if (index < MAX_SAMPLES) memcpy(&samples[index], (const void *)address, sizeof *samples);
#endif
}

static int set_timer(long microseconds) {
    const struct timeval interval = {.tv_usec = microseconds};
    return setitimer(ITIMER_PROF, &(struct itimerval){interval, interval}, NULL);
}

// Forgets the earlier samples and starts to take new ones. Returns 0 on success.
int sampler_start(void) {
    const struct sigaction action = {.sa_sigaction = take_sample,
                                     .sa_flags = SA_SIGINFO | SA_RESTART};
    sample_count = 0;
    return sigaction(SIGPROF, &action, NULL) || set_timer(INTERVAL_MICROSECONDS);
}

// Stops sampling, and returns the samples: the first eight bytes of each instruction.
const uint64_t *sampler_stop(size_t *count) {
    set_timer(0);
    const size_t taken = sample_count;
    *count = taken < MAX_SAMPLES ? taken : MAX_SAMPLES;
    return samples;
}
