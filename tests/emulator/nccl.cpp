// NCCL for ranks that are threads of one process. A transfer holds up its stream until every rank's
// stream has come to it.
#include <array>
#include <chrono>
#include <cstring>
#include <map>
#include <memory>
#include <thread>

#include "machine.h"

namespace {

enum Result : std::uint8_t { OK = 0, INVALID_ARGUMENT = 4, INVALID_USAGE = 5, REMOTE_ERROR = 6 };
enum Type : std::uint8_t { UINT8 = 1, FLOAT32 = 7, FLOAT64 = 8 };

using Bytes = std::vector<char>;

struct Rank {
    Card *card = nullptr;
    long issued = 0;
    bool has_left = false, was_aborted = false;
};

struct Transfer {
    int type = 0;
    size_t bytes = 0;
    std::map<size_t, Bytes> parts;
};

struct Job {
    std::map<size_t, Rank> ranks;
    size_t size = 0;
    bool shares_a_card = false;
    std::map<long, Transfer> transfers;
};

// By the number in their id.
std::map<int, Job> jobs;

template <class Number> void add_to(Bytes &sum, const Bytes &part) {
    for (size_t at = 0; at < sum.size(); at += sizeof(Number)) {
        Number a, b;
        std::memcpy(&a, &sum[at], sizeof a);
        std::memcpy(&b, &part[at], sizeof b);
        a += b;
        std::memcpy(&sum[at], &a, sizeof a);
    }
}

template <class Number> void scale(Bytes &part, double factor) {
    for (size_t at = 0; at < part.size(); at += sizeof(Number)) {
        Number number;
        std::memcpy(&number, &part[at], sizeof number);
        number *= Number(factor);
        std::memcpy(&part[at], &number, sizeof number);
    }
}

// Bytes are broadcast from rank 0, and floats are summed.
Bytes combine(const Transfer &transfer) {
    Bytes result = transfer.parts.at(0);
    for (size_t rank = 1; rank < transfer.parts.size(); rank++) {
        if (transfer.type == FLOAT32) add_to<float>(result, transfer.parts.at(rank));
        if (transfer.type == FLOAT64) add_to<double>(result, transfer.parts.at(rank));
    }
    return result;
}

} // namespace

struct UniqueId {
    std::array<char, 128> bytes;
};

struct Communicator {
    Job *job;
    size_t rank;
    // The type and the factor of each reduction that scales, by its number.
    std::map<int, std::pair<int, double>> scalings;

    Rank &own() const { return job->ranks.at(rank); }
};

namespace {

int transfer(const void *source, void *result, size_t bytes, int type, double factor,
             const Communicator *given, Stream *stream) {
    const auto held = lock_machine();
    const Communicator communicator = *given;
    require(&cuda_card() == communicator.own().card, "the communicator is another card's");
    require(stream && !stream->capture, "only a stream that runs is emulated");
    counters.collective_transfers++;
    const long number = communicator.own().issued++;
    const Status status = enqueue(cuda_card(), stream, [=] {
        if (communicator.own().was_aborted) return;
        require_reachable(source, bytes);
        require_reachable(result, bytes);
        Transfer &own = communicator.job->transfers[number];
        require(own.parts.empty() || (own.type == type && own.bytes == bytes),
                "the ranks make different transfers");
        own.type = type;
        own.bytes = bytes;
        const char *first = static_cast<const char *>(source);
        const auto [part, is_new] = own.parts.try_emplace(communicator.rank, first, first + bytes);
        if (is_new && type == FLOAT32) scale<float>(part->second, factor);
        if (is_new && type == FLOAT64) scale<double>(part->second, factor);
        counters.overlapped_transfers += long(is_new && has_other_work(*stream));
        stream->is_held_up = own.parts.size() < communicator.job->size;
        if (!stream->is_held_up) std::memcpy(result, combine(own).data(), bytes);
    });
    return status == SUCCESS ? OK : INVALID_USAGE;
}

int leave(Communicator *communicator, bool aborts) {
    const auto held = lock_machine();
    require_no_capture_on_any_thread();
    communicator->own().has_left = true;
    communicator->own().was_aborted = aborts;
    require(communicator->scalings.empty(), "a reduction was not destroyed");
    counters.live_objects--;
    delete communicator;
    return OK;
}

} // namespace

extern "C" {

const char *ncclGetErrorString(int result) {
    return result == REMOTE_ERROR ? "a rank has gone" : "invalid usage";
}

int ncclGetUniqueId(UniqueId *out) {
    const auto held = lock_machine();
    const int number = int(jobs.size()) + 1;
    jobs[number] = {};
    out->bytes.fill(char(number));
    return OK;
}

int ncclCommInitRank(Communicator **out, int size, UniqueId id, int rank) {
    auto held = lock_machine();
    const auto found = jobs.find(id.bytes.back());
    if (found == jobs.end() || id.bytes.front() != id.bytes.back()) return INVALID_ARGUMENT;
    Job &job = found->second;
    require(rank >= 0 && rank < size && !job.ranks.count(size_t(rank)), "the rank is not free");
    for (const auto &other : job.ranks) job.shares_a_card |= other.second.card == &cuda_card();
    job.size = size_t(size);
    job.ranks[size_t(rank)].card = &cuda_card();
    while (job.ranks.size() < job.size) {
        held.unlock();
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
        held.lock();
    }
    if (job.shares_a_card) return INVALID_USAGE;
    counters.live_objects++;
    return give(out, new Communicator{&job, size_t(rank), {}});
}

int ncclAllReduce(const void *source, void *result, size_t count, int type, int op,
                  Communicator *communicator, Stream *stream) {
    require(type == FLOAT32 || type == FLOAT64, "only sums of floats are emulated");
    require(op == 0 ||
                (communicator->scalings.count(op) == 1 && communicator->scalings[op].first == type),
            "the reduction is not one of this communicator for this type");
    const double factor = op == 0 ? 1 : communicator->scalings[op].second;
    return transfer(source, result, count * (type == FLOAT32 ? 4 : 8), type, factor, communicator,
                    stream);
}

int ncclRedOpCreatePreMulSum(int *out, const void *scalar, int type, int residence,
                             Communicator *communicator) {
    require(residence == 1, "only a scalar in the host's memory is emulated");
    // The numbers below are those of the built-in reductions.
    int op = 5;
    while (communicator->scalings.count(op) == 1) op++;
    communicator->scalings[op] = {
        type, read_element(type == FLOAT32 ? Matrix::f32 : Matrix::f64, scalar, 0)};
    return give(out, op);
}

int ncclRedOpDestroy(int op, Communicator *communicator) {
    return communicator->scalings.erase(op) == 1 ? OK : INVALID_ARGUMENT;
}

int ncclBroadcast(const void *source, void *result, size_t count, int type, int root,
                  Communicator *communicator, Stream *stream) {
    require(type == UINT8 && root == 0, "only bytes from rank 0 are emulated");
    return transfer(source, result, count, type, 1, communicator, stream);
}

int ncclCommGetAsyncError(Communicator *communicator, int *out) {
    const auto held = lock_machine();
    *out = OK;
    for (const auto &[rank, other] : communicator->job->ranks) {
        if (other.has_left && other.issued < communicator->own().issued) *out = REMOTE_ERROR;
    }
    return OK;
}

int ncclCommAbort(Communicator *communicator) { return leave(communicator, true); }
int ncclCommDestroy(Communicator *communicator) { return leave(communicator, false); }
}
