// The CUDA driver API. A context is its card, and each thread has a stack of them.
#include <map>

#include "machine.h"

namespace {

bool initialized = false;
std::map<Card *, int> retained;
thread_local std::vector<Card *> contexts;

Card &device(int index) {
    require(initialized, "cuInit has not succeeded");
    return card(Vendor::nvidia, index);
}

} // namespace

Card &cuda_card() {
    require(!contexts.empty() && retained[contexts.back()] > 0, "no live context is current");
    return *contexts.back();
}

#define IN_CONTEXT(...) LOCKED((void)cuda_card(), __VA_ARGS__)

extern "C" {

int cuInit(unsigned flags) {
    const auto held = lock_machine();
    if (injects("stub")) return STUB_LIBRARY;
    // No enum of today's headers has this value.
    if (injects("unknown-status")) return 4321;
    initialized = true;
    return flags == 0 ? SUCCESS : INVALID_VALUE;
}

int cuGetErrorName(int status, const char **out) { return give(out, status_name(status)); }
int cuDriverGetVersion(int *out) { return give(out, injects("old") ? 11080 : 12040); }
int cuDeviceGetCount(int *out) { return LOCKED((void)device(0), give(out, CARDS)); }
int cuDeviceGet(int *out, int index) {
    return index >= 0 && index < CARDS ? give(out, index) : INVALID_DEVICE;
}
int cuDeviceGetName(char *out, int length, int index) {
    return LOCKED(describe_card(Vendor::nvidia, index, out, length), SUCCESS);
}
int cuDeviceGetUuid_v2(unsigned char *out, int index) {
    return LOCKED(identify_card(Vendor::nvidia, index, out), SUCCESS);
}
int cuDeviceTotalMem_v2(size_t *out, int) { return give(out, card_memory()); }

int cuDeviceGetAttribute(int *out, int attribute, int index) {
    const auto held = lock_machine();
    const Card &card = device(index);
    const std::map<int, int> values = {
        {1, 1024},
        {10, card.warp},
        {13, 1700000},
        {16, card.multiprocessors},
        {20, injects("prohibited") ? 2 : 0},
        {36, 2600000},
        {37, card.bus_bits},
        {75, card.major},
        {76, card.minor},
    };
    return values.count(attribute) ? give(out, values.at(attribute)) : INVALID_VALUE;
}

int cuDevicePrimaryCtxRetain(Card **out, int index) {
    const auto held = lock_machine();
    if (injects("prohibited")) return INVALID_DEVICE;
    retained[&device(index)]++;
    counters.live_objects++;
    return give(out, &device(index));
}

int cuDevicePrimaryCtxRelease_v2(int index) {
    const auto held = lock_machine();
    require(retained[&device(index)]-- > 0, "the context was not retained");
    counters.live_objects--;
    return SUCCESS;
}

int cuCtxPushCurrent_v2(Card *context) {
    return injects("shut-down") ? DEINITIALIZED : LOCKED(contexts.push_back(context), SUCCESS);
}
int cuCtxGetCurrent(Card **out) { return give(out, contexts.empty() ? nullptr : contexts.back()); }
int cuCtxGetDevice(int *out) { return LOCKED(give(out, int(&cuda_card() - &device(0)))); }
int cuStreamGetCtx(Stream *stream, Card **out) {
    return LOCKED(give(out, stream ? stream->card : &cuda_card()));
}

int cuCtxPopCurrent_v2(Card **out) {
    require(!contexts.empty(), "no context is current");
    *out = contexts.back();
    contexts.pop_back();
    return SUCCESS;
}

int cuMemGetInfo_v2(size_t *free, size_t *total) {
    return LOCKED(give(total, card_memory()), give(free, card_memory() - cuda_card().used));
}
int cuMemAlloc_v2(void **out, size_t bytes) {
    return LOCKED(allocate(cuda_card(), Memory::device, bytes, out));
}
int cuMemHostAlloc(void **out, size_t bytes, unsigned flags) {
    return LOCKED(flags > 7 ? INVALID_VALUE : allocate(cuda_card(), Memory::pinned, bytes, out));
}
int cuMemAllocManaged(void **out, size_t bytes, unsigned flags) {
    return LOCKED(flags != 1 ? INVALID_VALUE : allocate(cuda_card(), Memory::managed, bytes, out));
}
int cuMemFree_v2(void *address) { return IN_CONTEXT(release(Memory::device, address)); }
int cuMemFreeHost(void *address) { return IN_CONTEXT(release(Memory::pinned, address)); }
int cuMemcpyAsync(void *dst, const void *src, size_t bytes, Stream *stream) {
    return LOCKED(copy(cuda_card(), dst, src, bytes, stream));
}
int cuMemsetD8Async(void *address, unsigned char value, size_t bytes, Stream *stream) {
    return LOCKED(clear(cuda_card(), address, value, bytes, stream));
}

int cuStreamCreate(Stream **out, unsigned flags) {
    return LOCKED(flags > 1 ? INVALID_VALUE : create_stream(cuda_card(), out));
}
int cuStreamDestroy_v2(Stream *stream) { return IN_CONTEXT(destroy_stream(stream)); }
int cuStreamSynchronize(Stream *stream) { return LOCKED(synchronize(cuda_card(), stream)); }
int cuStreamQuery(Stream *stream) { return LOCKED(query(cuda_card(), stream)); }
int cuStreamWaitEvent(Stream *stream, Event *event, unsigned flags) {
    return LOCKED(flags != 0 ? INVALID_VALUE : delay_until(cuda_card(), stream, event));
}

int cuEventCreate(Event **out, unsigned flags) {
    return IN_CONTEXT(flags > 7 ? INVALID_VALUE : create_event(out));
}
int cuEventDestroy_v2(Event *event) { return IN_CONTEXT(destroy_event(event)); }
int cuEventRecord(Event *event, Stream *stream) {
    return LOCKED(record_event(cuda_card(), event, stream));
}
int cuEventSynchronize(Event *event) { return IN_CONTEXT(wait_for_event(event)); }

int cuModuleLoadData(Module **out, const void *image) {
    return IN_CONTEXT(load_module(image, out));
}
int cuModuleUnload(Module *module) { return IN_CONTEXT(unload_module(module)); }
int cuModuleGetFunction(const Function **out, Module *module, const char *name) {
    return IN_CONTEXT(find_kernel(module, name, out));
}

struct LaunchAttribute {
    int id;
    alignas(8) int value[16];
};

struct LaunchConfig {
    unsigned grid[3], block[3], shared_bytes;
    Stream *stream;
    const LaunchAttribute *attributes;
    unsigned attribute_count;
};

// A kernel that may start early still runs after the one before it, which is one of the legal
// orders.
int cuLaunchKernelEx(const LaunchConfig *config, const Function *kernel, void **parameters,
                     void **extra) {
    constexpr int PROGRAMMATIC_STREAM_SERIALIZATION = 6;
    const auto held = lock_machine();
    require(parameters && !extra && config->shared_bytes == 0,
            "only a list of parameters is emulated");
    for (unsigned index = 0; index < config->attribute_count; index++) {
        require(config->attributes[index].id == PROGRAMMATIC_STREAM_SERIALIZATION &&
                    cuda_card().major >= 9,
                "the only emulated attribute is an early start, which needs compute capability 9");
    }
    return launch(cuda_card(), kernel, config->grid, config->block, parameters[0], config->stream);
}

// Any mode but the thread-local one would make other threads' allocations illegal.
int cuStreamBeginCapture_v2(Stream *stream, int mode) {
    return IN_CONTEXT(mode == 1 ? begin_capture(stream) : INVALID_VALUE);
}
int cuStreamEndCapture(Stream *stream, Graph **out) {
    linger_in_capture();
    return IN_CONTEXT(end_capture(stream, out));
}
int cuGraphInstantiateWithFlags(Graph **out, Graph *graph, unsigned long long) {
    return IN_CONTEXT(instantiate(graph, out));
}
int cuGraphDestroy(Graph *graph) { return LOCKED(destroy_graph(graph)); }
int cuGraphExecDestroy(Graph *graph) { return LOCKED(destroy_graph(graph)); }
int cuGraphLaunch(Graph *graph, Stream *stream) {
    return LOCKED(launch_graph(cuda_card(), graph, stream));
}
}
