// The HIP runtime. Each thread has a current device, at first 0.
#include <cstring>
#include <map>
#include <utility>

#include "machine.h"

namespace {

thread_local int current = 0;
thread_local Status last_error = SUCCESS;

// As in ROCm 7, a later success does not clear an error.
Status noted(Status status) {
    if (status != SUCCESS) last_error = status;
    return status;
}

} // namespace

Card &hip_card() { return card(Vendor::amd, current); }

extern "C" {

int hipInit(unsigned flags) {
    return injects("stub") ? NO_DEVICE : flags == 0 ? SUCCESS : INVALID_VALUE;
}
const char *hipGetErrorName(int status) { return status_name(status); }
int hipGetLastError() { return std::exchange(last_error, SUCCESS); }
int hipDriverGetVersion(int *out) { return give(out, 60342134); }
int hipRuntimeGetVersion(int *out) { return give(out, injects("old") ? 50221153 : 60342134); }
int hipGetDeviceCount(int *out) { return give(out, CARDS); }
int hipDeviceGetName(char *out, int length, int index) {
    return LOCKED(describe_card(Vendor::amd, index, out, length), SUCCESS);
}
int hipDeviceGetUuid(unsigned char *out, int index) {
    return LOCKED(identify_card(Vendor::amd, index, out), SUCCESS);
}
int hipDeviceTotalMem(size_t *out, int) { return give(out, card_memory()); }

int hipDeviceGetAttribute(int *out, int attribute, int index) {
    const auto held = lock_machine();
    const Card &chosen = card(Vendor::amd, index);
    const std::map<int, int> values = {
        {5, 1700000},          {6, injects("prohibited") ? 2 : 0},
        {23, chosen.major},    {56, 1024},
        {59, chosen.bus_bits}, {60, 2600000},
        {61, chosen.minor},    {63, chosen.multiprocessors},
        {87, chosen.warp},
    };
    return values.count(attribute) ? give(out, values.at(attribute)) : INVALID_VALUE;
}

// Of all the properties only gcnArchName is filled in.
int hipGetDevicePropertiesR0600(char *out, int index) {
    constexpr size_t BYTES = 1472, NAME_OFFSET = 1160;
    const char *name = card(Vendor::amd, index).architecture;
    std::memset(out, '?', BYTES);
    std::memcpy(out + NAME_OFFSET, name, std::strlen(name) + 1);
    return SUCCESS;
}

int hipGetDevice(int *out) { return give(out, current); }
int hipSetDevice(int index) {
    if (injects("shut-down")) return noted(DEINITIALIZED);
    return index >= 0 && index < CARDS ? give(&current, index) : INVALID_DEVICE;
}
int hipGetStreamDeviceId(Stream *stream) {
    return LOCKED(stream ? int(stream->card - &card(Vendor::amd, 0)) : current);
}

int hipMemGetInfo(size_t *free, size_t *total) {
    return LOCKED(give(total, card_memory()), give(free, card_memory() - hip_card().used));
}
int hipMalloc(void **out, size_t bytes) {
    return LOCKED(noted(allocate(hip_card(), Memory::device, bytes, out)));
}
int hipHostMalloc(void **out, size_t bytes, unsigned flags) {
    return LOCKED(flags > 7 ? INVALID_VALUE
                            : noted(allocate(hip_card(), Memory::pinned, bytes, out)));
}
int hipMallocManaged(void **out, size_t bytes, unsigned flags) {
    return LOCKED(flags != 1 ? INVALID_VALUE
                             : noted(allocate(hip_card(), Memory::managed, bytes, out)));
}
int hipFree(void *address) { return LOCKED(release(Memory::device, address)); }
int hipHostFree(void *address) { return LOCKED(release(Memory::pinned, address)); }
int hipMemcpyAsync(void *dst, const void *src, size_t bytes, int kind, Stream *stream) {
    return LOCKED(kind == 4 ? copy(hip_card(), dst, src, bytes, stream) : INVALID_VALUE);
}
int hipMemsetAsync(void *address, int value, size_t bytes, Stream *stream) {
    return LOCKED(clear(hip_card(), address, value, bytes, stream));
}

int hipStreamCreateWithFlags(Stream **out, unsigned flags) {
    return LOCKED(flags > 1 ? INVALID_VALUE : create_stream(hip_card(), out));
}
int hipStreamDestroy(Stream *stream) { return LOCKED(destroy_stream(stream)); }
int hipStreamSynchronize(Stream *stream) { return LOCKED(synchronize(hip_card(), stream)); }

int hipEventCreateWithFlags(Event **out, unsigned flags) {
    return LOCKED(flags > 7 ? INVALID_VALUE : create_event(out));
}
int hipEventDestroy(Event *event) { return LOCKED(destroy_event(event)); }
int hipEventRecord(Event *event, Stream *stream) {
    return LOCKED(record_event(hip_card(), event, stream));
}
int hipEventSynchronize(Event *event) { return LOCKED(wait_for_event(event)); }

int hipModuleLoadData(Module **out, const void *image) { return LOCKED(load_module(image, out)); }
int hipModuleUnload(Module *module) { return LOCKED(unload_module(module)); }
int hipModuleGetFunction(const Function **out, Module *module, const char *name) {
    return LOCKED(find_kernel(module, name, out));
}

int hipModuleLaunchKernel(const Function *kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                          unsigned block_x, unsigned block_y, unsigned block_z,
                          unsigned shared_bytes, Stream *stream, void **parameters, void **extra) {
    const auto held = lock_machine();
    require(!parameters && extra && shared_bytes == 0,
            "ROCm 5's header says that a list of parameters is not implemented");
    const auto marker = [&](int index) { return reinterpret_cast<uintptr_t>(extra[index]); };
    require(marker(0) == 1 && marker(2) == 2 && marker(4) == 3,
            "the extras are not a buffer, its size and the end");
    require(*static_cast<size_t *>(extra[3]) == kernel->kernel->argument_bytes,
            "the buffer is not the size of the arguments");
    return launch(hip_card(), kernel, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z},
                  extra[1], stream);
}

int hipStreamBeginCapture(Stream *stream, int mode) {
    return LOCKED(mode == 1 ? noted(begin_capture(stream)) : INVALID_VALUE);
}
int hipStreamEndCapture(Stream *stream, Graph **out) {
    linger_in_capture();
    return LOCKED(end_capture(stream, out));
}
int hipGraphInstantiate(Graph **out, Graph *graph, void **, char *, size_t) {
    return LOCKED(instantiate(graph, out));
}
int hipGraphDestroy(Graph *graph) { return LOCKED(destroy_graph(graph)); }
int hipGraphExecDestroy(Graph *graph) { return LOCKED(destroy_graph(graph)); }
int hipGraphLaunch(Graph *graph, Stream *stream) {
    return LOCKED(launch_graph(hip_card(), graph, stream));
}
}
