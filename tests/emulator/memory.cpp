// Device memory lies in one range, which is accessible only while queued work runs.
#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <map>

#include "machine.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, bytes)
#define ASAN_UNPOISON_MEMORY_REGION(address, bytes)
#endif

namespace {

constexpr size_t RANGE_BYTES = size_t(32) << 30;
constexpr size_t ALIGNMENT = 256;
// A NaN in every float type, so that reading memory before writing it shows.
constexpr int GARBAGE = 0xFF;

struct Block {
    Card *card;
    Memory kind;
    size_t bytes;
};

std::map<const char *, Block> blocks;
size_t range_used = 0;

char *range() {
    static void *const start = mmap(nullptr, RANGE_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    require(start != MAP_FAILED, "no room for device memory");
    return static_cast<char *>(start);
}

size_t padded(size_t bytes) { return (bytes + 2 * ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT; }

// The first gap that fits.
char *place(size_t bytes) {
    const char *start = range();
    for (auto next = blocks.lower_bound(start); next != blocks.end() && next->second.kind == Memory::device; ++next) {
        if (start + padded(bytes) <= next->first) break;
        start = next->first + padded(next->second.bytes);
    }
    const size_t offset = size_t(start - range());
    range_used = std::max(range_used, offset + padded(bytes));
    return range() + offset;
}

const Block *find(const void *address, size_t bytes) {
    const char *first = static_cast<const char *>(address);
    auto after = blocks.upper_bound(first);
    if (after == blocks.begin()) return nullptr;
    const auto &[start, block] = *--after;
    if (first >= start + block.bytes) return nullptr;
    require(first + bytes <= start + block.bytes, "an access runs past the end of its allocation");
    return &block;
}

}  // namespace

void expose_device_memory(bool exposed) {
    require(mprotect(range(), range_used, exposed ? PROT_READ | PROT_WRITE : PROT_NONE) == 0, "mprotect failed");
}

Status allocate(Card &card, Memory kind, size_t bytes, void **out) {
    require_no_capture();
    if (bytes == 0) return INVALID_VALUE;
    if (bytes > card_memory() || (kind == Memory::device && card.used + bytes > card_memory())) return OUT_OF_MEMORY;
    char *start = kind == Memory::device ? place(bytes) : static_cast<char *>(std::aligned_alloc(ALIGNMENT, padded(bytes)));
    expose_device_memory(true);
    ASAN_POISON_MEMORY_REGION(start, padded(bytes));
    ASAN_UNPOISON_MEMORY_REGION(start, bytes);
    std::memset(start, GARBAGE, bytes);
    expose_device_memory(false);
    blocks[start] = {&card, kind, bytes};
    card.used += kind == Memory::device ? bytes : 0;
    counters.allocations++;
    counters.live_objects++;
    *out = start;
    return SUCCESS;
}

// Hardware may wait for the card here, but need not, so this does not.
Status release(Memory kind, void *address) {
    require_no_capture();
    const auto found = blocks.find(static_cast<char *>(address));
    require(found != blocks.end() && (found->second.kind == Memory::pinned) == (kind == Memory::pinned), "this function did not allocate that address");
    const Block block = found->second;
    blocks.erase(found);
    if (block.kind == Memory::device) {
        ASAN_POISON_MEMORY_REGION(address, block.bytes);
        block.card->used -= block.bytes;
    } else {
        std::free(address);
    }
    counters.live_objects--;
    return SUCCESS;
}

void require_reachable(const void *address, size_t bytes) { require(find(address, bytes), "the GPU cannot reach that memory"); }

// Pageable memory may be read or written at any time up to the next synchronization.
Status copy(Card &card, void *dst, const void *src, size_t bytes, Stream *stream) {
    require(find(dst, bytes) || find(src, bytes), "neither side of a copy is memory that the driver knows");
    return enqueue(card, stream, [=] {
        require(find(dst, bytes) || find(src, bytes), "memory was freed before a queued copy");
        std::memcpy(dst, src, bytes);
    });
}

Status clear(Card &card, void *address, int value, size_t bytes, Stream *stream) {
    return enqueue(card, stream, [=] {
        require_reachable(address, bytes);
        std::memset(address, value, bytes);
    });
}
