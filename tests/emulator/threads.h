// What emulated kernels and the emulator know of each other.
#pragma once

struct EmulatedKernel {
    unsigned long argument_bytes;
    unsigned warp;
    void (*run)(const void *arguments);
};

struct EmulatedPosition {
    struct {
        unsigned x;
    } thread, block, grid;
};

extern "C" {
extern EmulatedPosition *const emulator_position;
void emulator_barrier();
int emulator_shuffle_xor(int value, int mask);
}

void run_grid(const EmulatedKernel &kernel, unsigned blocks, unsigned threads,
              const void *arguments);
