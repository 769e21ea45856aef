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
    // The masks of a streaming kernel that was compiled once for all its constants.
    unsigned kernels, dtypes, ops;
};

// One thread's operands of wgmma. The left factor is in registers unless `left` is null.
struct EmulatedWgmma {
    bool is_bf16, is_transposed, adds;
    unsigned columns;
    float *sums;
    const unsigned *left;
    unsigned long long left_descriptor, right_descriptor;
};

extern "C" {
extern EmulatedPosition *const emulator_position;
void emulator_barrier();
int emulator_shuffle_xor(int value, int mask);
unsigned emulator_ballot(bool vote);

void emulator_mma(bool is_bf16, float *sums, const unsigned *left, const unsigned *right);
void emulator_ldmatrix(bool transposed, unsigned *registers, const void *row);
void emulator_cp_async(void *shared, const void *global, unsigned bytes);
void emulator_cp_async_wait_all();
void emulator_cp_async_commit();
void emulator_cp_async_wait(unsigned pending);
int emulator_uniform(int value);
unsigned emulator_shared_address(const void *variable, unsigned long bytes);
void emulator_fence_proxy_async();
void emulator_wgmma_fence();
void emulator_wgmma(EmulatedWgmma operands);
void emulator_wgmma_commit();
void emulator_wgmma_wait(unsigned pending);
unsigned emulator_cvt_pair(bool is_bf16, float high, float low);
float emulator_ex2(float x);
}
