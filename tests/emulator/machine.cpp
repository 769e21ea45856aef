// Cards, settings, streams and graphs.
#include "machine.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <set>
#include <thread>

Counters counters;

namespace {

// The second of each pair has less arithmetic and more bandwidth, and for AMD the other warp width.
std::array<std::array<Card, CARDS>, 2> cards = {{
    {{{"Emulated NVIDIA Fast", 9, 0, 32, 132, 1024},
      {"Emulated NVIDIA Wide", 8, 0, 32, 108, 5120}}},
    {{{"Emulated AMD Fast", 9, 4, 64, 120, 512, "gfx942:sramecc+:xnack-"},
      {"Emulated AMD Wide", 11, 0, 32, 48, 4096, "gfx1100"}}},
}};

std::set<Stream *> streams;
std::map<Card *, Stream> default_streams;
thread_local bool is_capturing = false;

Stream &resolve(Card &card, Stream *stream) {
    if (!stream) return default_streams[&card];
    require(streams.count(stream) == 1, "the stream does not exist");
    require(stream->card == &card, "the stream is not of the current context");
    return *stream;
}

Status loss() {
    const std::string status = setting("EMULATOR_LOSS");
    return status.empty() ? ILLEGAL_ADDRESS : Status(std::stoi(status));
}

// Runs queued work until it is held up, or no further than to the event.
void run_queued(Stream &stream, const bool *has_happened) {
    auto next = stream.queued.begin();
    for (; next != stream.queued.end() && !(has_happened && *has_happened); ++next) {
        stream.is_held_up = false;
        (*next)();
        if (stream.is_held_up) break;
    }
    stream.queued.erase(stream.queued.begin(), next);
}

void drain(Stream &stream, const bool *has_happened = nullptr) {
    if (stream.queued.empty()) return;
    expose_device_memory(true);
    run_queued(stream, has_happened);
    expose_device_memory(false);
}

} // namespace

Card &card(Vendor vendor, int index) {
    require(index >= 0 && index < CARDS, "the device does not exist");
    return cards.at(size_t(vendor)).at(size_t(index));
}

size_t card_memory() {
    const std::string bytes = setting("EMULATOR_MEMORY");
    return bytes.empty() ? size_t(2) << 30 : std::stoul(bytes);
}

void describe_card(Vendor vendor, int index, char *name, int length) {
    require(std::snprintf(name, size_t(length), "%s", card(vendor, index).name) < length,
            "the name is cut off");
}

void identify_card(Vendor vendor, int index, unsigned char *uuid) {
    std::memset(uuid, 0xA0 + 16 * int(vendor) + index, 16);
}

std::unique_lock<std::recursive_mutex> lock_machine() {
    static std::recursive_mutex machine;
    return std::unique_lock(machine);
}

std::string setting(const char *name) {
    const char *value = std::getenv(name);
    return value ? value : "";
}

bool injects(const char *fault) { return setting("EMULATOR_FAULT") == fault; }

bool starves(const char *fault) {
    for (const auto &of_vendor : cards)
        for (const Card &card : of_vendor)
            if (card.used > card_memory() / 2) return injects(fault);
    return false;
}

void report_broken(const char *rule) {
    (void)std::fprintf(stderr, "emulator: %s\n", rule);
    std::abort();
}

const char *status_name(int status) {
    static const std::map<int, const char *> names = {{OUT_OF_MEMORY, "OUT_OF_MEMORY"},
                                                      {STUB_LIBRARY, "STUB_LIBRARY"},
                                                      {NO_DEVICE, "NO_DEVICE"},
                                                      {ILLEGAL_ADDRESS, "ILLEGAL_ADDRESS"}};
    return names.count(status) ? names.at(status) : "OTHER_ERROR";
}

extern "C" long emulator_counter(const char *name) {
    const auto held = lock_machine();
    const std::map<std::string, long> values = {
        {"launches", counters.launches},
        {"graph_launches", counters.graph_launches},
        {"synchronizations", counters.synchronizations},
        {"compilations", counters.compilations},
        {"allocations", counters.allocations},
        {"live_objects", counters.live_objects},
        {"vendor_products", counters.vendor_products},
        {"fused_products", counters.fused_products},
        {"tensor_core_products", counters.tensor_core_products},
        {"open_captures", counters.open_captures},
        {"collective_transfers", counters.collective_transfers},
        {"misaligned_products", counters.misaligned_products},
        {"gelu_products", counters.gelu_products},
        {"heuristics", counters.heuristics},
        {"vendor_convolutions", counters.vendor_convolutions},
        {"waits_beside_work", counters.waits_beside_work},
        {"overlapped_transfers", counters.overlapped_transfers},
    };
    return values.at(name);
}

Status create_stream(Card &card, Stream **out) {
    *out = new Stream{&card, {}, nullptr};
    streams.insert(*out);
    counters.live_objects++;
    return SUCCESS;
}

Status destroy_stream(Stream *stream) {
    require(streams.erase(stream) == 1, "the stream does not exist");
    drain(*stream);
    delete stream;
    counters.live_objects--;
    return SUCCESS;
}

Status enqueue(Card &card, Stream *stream, Work work) {
    Stream &target = resolve(card, stream);
    if (injects("lost")) return loss();
    (target.capture ? *target.capture : target.queued).push_back(std::move(work));
    return SUCCESS;
}

void require_no_capture() { require(!is_capturing, "this call is illegal during a capture"); }

void require_no_capture_on_any_thread() {
    require(counters.open_captures == 0, "waiting for the whole card is illegal during a capture");
}

void linger_in_capture() {
    if (injects("slow-capture")) std::this_thread::sleep_for(std::chrono::milliseconds(200));
}

Status synchronize(Card &card, Stream *stream) {
    require_no_capture();
    counters.synchronizations++;
    const Status status = query(card, stream);
    require(status != NOT_READY, "a synchronization may wait forever for another rank");
    return status;
}

Status query(Card &card, Stream *stream) {
    Stream &target = resolve(card, stream);
    drain(target);
    if (injects("lost")) return loss();
    return target.queued.empty() ? SUCCESS : NOT_READY;
}

bool has_other_work(const Stream &stream) {
    return std::any_of(streams.begin(), streams.end(), [&](const Stream *other) {
        // One piece of work may be only an event.
        return other != &stream && other->card == stream.card && other->queued.size() > 1;
    });
}

Status create_event(Event **out) {
    *out = new Event;
    counters.live_objects++;
    return SUCCESS;
}

Status destroy_event(Event *event) {
    delete event;
    counters.live_objects--;
    return SUCCESS;
}

Status record_event(Card &card, Event *event, Stream *stream) {
    *event = {&resolve(card, stream), std::make_shared<bool>(false)};
    require(!event->stream->capture, "events within a capture are not emulated");
    return enqueue(card, stream, [flag = event->has_happened] { *flag = true; });
}

Status wait_for_event(const Event *event) {
    require_no_capture();
    require(event->stream, "the event was never recorded");
    if (!*event->has_happened) {
        drain(*event->stream, event->has_happened.get());
        require(*event->has_happened, "a wait may last forever for another rank");
        (event->stream->queued.empty() ? counters.synchronizations : counters.waits_beside_work)++;
    }
    return injects("lost") ? loss() : SUCCESS;
}

Status delay_until(Card &card, Stream *stream, const Event *event) {
    Stream *waiting = &resolve(card, stream);
    require(event->stream && event->stream != waiting, "the event is not of another stream");
    return enqueue(card, stream, [waiting, awaited = *event] {
        if (!*awaited.has_happened) run_queued(*awaited.stream, awaited.has_happened.get());
        waiting->is_held_up = !*awaited.has_happened;
    });
}

Status begin_capture(Stream *stream) {
    require(streams.count(stream) == 1 && !stream->capture,
            "a capture needs an idle stream that is not the default one");
    if (injects("no-capture")) return CAPTURE_UNSUPPORTED;
    stream->capture = new Graph;
    is_capturing = true;
    counters.open_captures++;
    counters.live_objects++;
    return SUCCESS;
}

Status end_capture(Stream *stream, Graph **out) {
    require(is_capturing && stream->capture, "a capture must end on the thread that began it");
    *out = stream->capture;
    stream->capture = nullptr;
    is_capturing = false;
    counters.open_captures--;
    return SUCCESS;
}

Status instantiate(const Graph *graph, Graph **out) {
    if (starves("hungry-graph")) return OUT_OF_MEMORY;
    *out = new Graph(*graph);
    counters.live_objects++;
    return SUCCESS;
}

Status destroy_graph(Graph *graph) {
    delete graph;
    counters.live_objects--;
    return SUCCESS;
}

Status launch_graph(Card &card, const Graph *graph, Stream *stream) {
    counters.graph_launches++;
    return enqueue(card, stream, [copy = *graph] {
        for (const Work &work : copy) work();
    });
}
