// The emulated GPUs behind every stand-in library. It is stricter than hardware: work runs only
// when something waits for it, device memory is unreadable at all other times, and a call that the
// vendors' manuals forbid ends the process with a message.
//
// Settings, from the environment:
//   EMULATOR_ORDER=reversed   blocks, warps and threads run from the last to the first
//   EMULATOR_MEMORY=bytes     the size of each card
//   EMULATOR_FAULT=name       read at each call: stub, old, prohibited, no-capture, no-algorithm,
//                             no-blas-memory, slow-capture, lost, shut-down, for HIP
//                             no-rocblas-kernels, or for CUDA
//                             newer-compiler, newer-blas, older-blas, broken-heuristic,
//                             other-cudnn, no-engine and unknown-status. With hungry-module,
//                             -launch, -graph, -heuristic or -product, that call is out of memory
//                             while a card is more than half full
//   EMULATOR_SPECIALIZE=n     compiles a streaming kernel with its constants at its first use for
//                             a dtype, and for one in n of its other sets of constants. Otherwise a
//                             family is compiled once, and launches are checked against constants
//   EMULATOR_PROGRAMS=folder  keeps there the source and the options of all that is compiled
//   EMULATOR_LOSS=status      what a lost card reports, instead of an illegal address
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "threads.h"

// Both vendors number these alike.
enum Status : std::uint16_t {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    DEINITIALIZED = 4,
    STUB_LIBRARY = 34,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_IMAGE = 200,
    NOT_FOUND = 500,
    NOT_READY = 600,
    ILLEGAL_ADDRESS = 700,
    CAPTURE_UNSUPPORTED = 900,
};

enum class Vendor : std::uint8_t { nvidia, amd };
enum class Memory : std::uint8_t { device, pinned, managed };

struct Card {
    const char *name;
    int major, minor, warp, multiprocessors, bus_bits;
    const char *architecture = "";
    size_t used = 0;
};

constexpr int CARDS = 2;
Card &card(Vendor vendor, int index);
size_t card_memory();
void describe_card(Vendor vendor, int index, char *name, int length);
void identify_card(Vendor vendor, int index, unsigned char *uuid);

using Work = std::function<void()>;
using Graph = std::vector<Work>;

struct Stream {
    Card *card = nullptr;
    Graph queued;
    Graph *capture = nullptr;
    // Set by work that waits for another stream, and is to be run again.
    bool is_held_up = false;
};

struct Event {
    // Null until it is recorded.
    Stream *stream = nullptr;
    std::shared_ptr<bool> has_happened;
};

// What a streaming kernel was asked to be specialized for.
struct Constants {
    std::vector<std::pair<size_t, uint64_t>> words;
    unsigned kernels = ~0u, dtypes = ~0u, ops = ~0u;
};

struct Function {
    const EmulatedKernel *kernel;
    std::shared_ptr<const Constants> constants;
};

struct Module {
    void *library;
    std::shared_ptr<const Constants> constants;
    std::map<std::string, Function> functions;
};

// What tests read through `emulator_counter`.
struct Counters {
    long launches, graph_launches, synchronizations, compilations, allocations, live_objects,
        vendor_products, fused_products, tensor_core_products, open_captures, collective_transfers;
    // Products that have an address or a pitch off 16 bytes, and those with GELU in their epilogue.
    long misaligned_products, gelu_products;
    long heuristics, vendor_convolutions;
    // Waits for an event that has more work queued behind it. Any other counts as a
    // synchronization.
    long waits_beside_work;
    // Transfers that ran while the card's other streams still had work.
    long overlapped_transfers;
};
extern Counters counters;

// Every entry point holds this.
std::unique_lock<std::recursive_mutex> lock_machine();
// For an entry point that is one expression: the lock lasts to its end.
#define LOCKED(...) ((void)lock_machine(), __VA_ARGS__)

template <class Value> int give(Value *out, Value value) {
    *out = value;
    return SUCCESS;
}

// A pointer that an attribute holds as a number.
template <class Target> const Target *pointer_in(uint64_t bits) {
    const Target *pointer = nullptr;
    std::memcpy(static_cast<void *>(&pointer), &bits, sizeof bits);
    return pointer;
}

std::string setting(const char *name);
bool injects(const char *fault);
bool starves(const char *fault);
[[noreturn]] void report_broken(const char *rule);
// Inline, so that the static analyzer knows what holds afterwards.
inline void require(bool condition, const char *rule) {
    if (!condition) report_broken(rule);
}
const char *status_name(int status);

// The card whose context is current on this thread.
Card &cuda_card();
Card &hip_card();

Status allocate(Card &card, Memory kind, size_t bytes, void **out);
Status release(Memory kind, void *address);
void require_reachable(const void *address, size_t bytes);
Status copy(Card &card, void *dst, const void *src, size_t bytes, Stream *stream);
Status clear(Card &card, void *address, int value, size_t bytes, Stream *stream);
void expose_device_memory(bool exposed);

Status create_stream(Card &card, Stream **out);
Status destroy_stream(Stream *stream);
// A null stream is the card's default one.
Status enqueue(Card &card, Stream *stream, Work work);
Status synchronize(Card &card, Stream *stream);
Status query(Card &card, Stream *stream);
bool has_other_work(const Stream &stream);
Status create_event(Event **out);
Status destroy_event(Event *event);
Status record_event(Card &card, Event *event, Stream *stream);
Status wait_for_event(const Event *event);
Status delay_until(Card &card, Stream *stream, const Event *event);
void require_no_capture();
// For a call that may wait for the whole card.
void require_no_capture_on_any_thread();
// Called without the lock, so that other threads get their chance.
void linger_in_capture();
Status begin_capture(Stream *stream);
Status end_capture(Stream *stream, Graph **out);
Status instantiate(const Graph *graph, Graph **out);
Status destroy_graph(Graph *graph);
Status launch_graph(Card &card, const Graph *graph, Stream *stream);

Status load_module(const void *image, Module **out);
Status unload_module(Module *module);
Status find_kernel(Module *module, const char *name, const Function **out);
Status launch(Card &card, const Function *function, const unsigned (&grid)[3],
              const unsigned (&block)[3], const void *arguments, Stream *stream);

constexpr unsigned MAX_THREADS = 256;
void run_grid(const EmulatedKernel &kernel, unsigned blocks, unsigned threads,
              const void *arguments);
// It runs once, on the operands of all lanes, when the last of them has come to it.
using WarpInstruction = void (*)(void *const *operands, unsigned width);
void run_with_warp(WarpInstruction instruction, void *operands);
void require_no_copy_under_way();

// A column-major matrix in a batch.
struct Matrix {
    enum Type : std::uint8_t { f32, f64, f16, bf16, f8 } type;
    const void *first;
    int64_t rows, cols, leading, batch_stride;
    bool transposed;

    size_t element_bytes() const;
};

double read_element(Matrix::Type type, const void *first, int64_t index);
void write_element(Matrix::Type type, const void *place, int64_t index, double value);

struct Product {
    Matrix a, b, c, d;
    int batch;
    double alpha, beta;
    const void *bias;
    const float *scales[2] = {};
    enum class Gelu : std::uint8_t { none, forward, backward } gelu = Gelu::none;
    // GELU's input, which has the layout of `d` but for its leading dimension.
    const void *gelu_input = nullptr;
    int64_t gelu_leading = 0;
};

// Checks it as the BLAS manuals do, and queues it.
Status multiply(Card &card, const Product &product, Stream *stream);
