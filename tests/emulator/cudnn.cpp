// The graph API of cuDNN 9, for one convolution. Its heuristic offers the engines that the library
// must pass over before the one that it may take.
#include <algorithm>
#include <array>
#include <cstring>
#include <set>

#include "machine.h"

namespace {

enum Result : std::uint16_t {
    OK = 0,
    BAD_PARAM = 2000,
    NOT_SUPPORTED = 3000,
    EXECUTION_FAILED = 5000
};

enum Kind : std::uint8_t {
    CONVOLUTION = 1,
    ENGINE,
    CONFIG,
    HEURISTIC,
    PLAN,
    FORWARD = 10,
    BACKWARD_FILTER,
    BACKWARD_DATA,
    GRAPH = 15,
    PACK,
    TENSOR
};

enum Type : std::uint8_t {
    HANDLE = 0,
    DATA_TYPE = 1,
    INT64 = 3,
    FLOAT = 4,
    POINTER = 6,
    CONVOLUTION_MODE = 7,
    HEURISTIC_MODE = 8,
    NUMERICAL_NOTE = 11,
    DESCRIPTOR = 15,
    BEHAVIOUR_NOTE = 19
};

enum Attribute : std::uint16_t {
    SUM_TYPE = 100,
    MODE,
    DILATIONS,
    FILTER_STRIDES,
    POST_PADDINGS,
    PRE_PADDINGS,
    SPATIAL_DIMS,
    HEURISTIC_KIND = 200,
    HEURISTIC_GRAPH,
    HEURISTIC_RESULTS,
    CONFIG_ENGINE = 300,
    PLAN_HANDLE = 400,
    PLAN_CONFIG,
    PLAN_WORKSPACE,
    GRAPH_HANDLE = 800,
    GRAPH_OPS,
    ALIGNMENT = 900,
    TENSOR_TYPE,
    DIMENSIONS,
    STRIDES,
    UNIQUE_ID = 906,
    PACK_IDS = 1000,
    PACK_POINTERS,
    PACK_WORKSPACE = 1003,
    NUMERICAL_NOTES = 1303,
    BEHAVIOUR_NOTES = 1305
};

// The positions among an operation's attributes, which start at `first_attribute`.
enum Part : std::uint8_t { ALPHA, BETA, GEOMETRY, WEIGHT, X, Y };

int first_attribute(int kind) { return kind == FORWARD ? 700 : kind == BACKWARD_DATA ? 706 : 712; }

// The type of each attribute that a descriptor needs before it is finalized.
std::map<int, Type> required_by(int kind) {
    const int first = first_attribute(kind);
    switch (kind) {
    case CONVOLUTION:
        return {{SUM_TYPE, DATA_TYPE},   {MODE, CONVOLUTION_MODE}, {DILATIONS, INT64},
                {FILTER_STRIDES, INT64}, {POST_PADDINGS, INT64},   {PRE_PADDINGS, INT64},
                {SPATIAL_DIMS, INT64}};
    case HEURISTIC: return {{HEURISTIC_KIND, HEURISTIC_MODE}, {HEURISTIC_GRAPH, DESCRIPTOR}};
    case PLAN: return {{PLAN_HANDLE, HANDLE}, {PLAN_CONFIG, DESCRIPTOR}};
    case GRAPH: return {{GRAPH_HANDLE, HANDLE}, {GRAPH_OPS, DESCRIPTOR}};
    case PACK: return {{PACK_IDS, INT64}, {PACK_POINTERS, POINTER}, {PACK_WORKSPACE, POINTER}};
    case TENSOR:
        return {{ALIGNMENT, INT64},
                {TENSOR_TYPE, DATA_TYPE},
                {DIMENSIONS, INT64},
                {STRIDES, INT64},
                {UNIQUE_ID, INT64}};
    case FORWARD:
    case BACKWARD_FILTER:
    case BACKWARD_DATA:
        return {{first + ALPHA, FLOAT},         {first + BETA, FLOAT},
                {first + GEOMETRY, DESCRIPTOR}, {first + WEIGHT, DESCRIPTOR},
                {first + X, DESCRIPTOR},        {first + Y, DESCRIPTOR}};
    default: return {};
    }
}

struct Engine {
    std::vector<int> numerics, behaviour;
    bool is_supported;
    int64_t workspace_bytes;
};

// Nondeterministic, with sums in a half type, Winograd, compiled at run time, unsupported, and too
// hungry. The last is the only one that may run.
const std::vector<Engine> &engines() {
    static const std::vector<Engine> all = {
        {{0, 4}, {}, true, 0},    {{0, 2}, {}, true, 0}, {{0, 5}, {}, true, 0},
        {{0}, {0}, true, 0},      {{0}, {}, false, 0},   {{0}, {}, true, int64_t(3) << 30},
        {{0, 9}, {3}, true, 4096}};
    return all;
}

struct Handle {
    Card *card;
    Stream *stream = nullptr;
};

struct Descriptor;
std::set<const Descriptor *> live;

struct Descriptor {
    int kind = 0;
    bool is_final = false;
    std::map<int, std::vector<int64_t>> values;
    // Of an engine or its configuration.
    const Descriptor *graph = nullptr;
    size_t engine = 0;

    int64_t operator[](int attribute) const { return values.at(attribute).at(0); }

    const Descriptor &part(int attribute) const {
        return alive(pointer_in<Descriptor>(uint64_t((*this)[attribute])));
    }

    static const Descriptor &alive(const Descriptor *descriptor) {
        require(live.count(descriptor) == 1 && descriptor->is_final,
                "a descriptor is destroyed or not finalized");
        return *descriptor;
    }
};

struct Images {
    Matrix::Type type;
    const void *first;
    std::vector<int64_t> sizes, strides;

    int64_t at(int64_t sample, int64_t channel, int64_t row, int64_t col) const {
        return sample * strides[0] + channel * strides[1] + row * strides[2] + col * strides[3];
    }
    int64_t span() const { return at(sizes[0] - 1, sizes[1] - 1, sizes[2] - 1, sizes[3] - 1) + 1; }
};

bool is_consistent(const Descriptor &operation) {
    const auto part = [&](Part which) {
        return operation.part(first_attribute(operation.kind) + which).values;
    };
    const auto geometry = part(GEOMETRY);
    const auto x = part(X).at(DIMENSIONS), weight = part(WEIGHT).at(DIMENSIONS),
               y = part(Y).at(DIMENSIONS);
    bool fits = x[0] == y[0] && weight[0] == y[1] && x[1] % weight[1] == 0 &&
                y[1] % (x[1] / weight[1]) == 0 &&
                part(X).at(TENSOR_TYPE) == part(WEIGHT).at(TENSOR_TYPE) &&
                part(X).at(TENSOR_TYPE) == part(Y).at(TENSOR_TYPE);
    for (size_t axis = 0; axis < 2; axis++) {
        const int64_t padded =
            x[2 + axis] + geometry.at(PRE_PADDINGS).at(axis) + geometry.at(POST_PADDINGS).at(axis);
        const int64_t reach = (weight[2 + axis] - 1) * geometry.at(DILATIONS).at(axis) + 1;
        fits &= y[2 + axis] == (padded - reach) / geometry.at(FILTER_STRIDES).at(axis) + 1;
    }
    return fits;
}

// The tensors are the weight, x and y. Every term adds to the one that is computed.
void convolve(const std::array<Images, 3> &tensors, size_t result, const Descriptor &geometry) {
    const auto &[weight, x, y] = tensors;
    const auto position = [&](size_t axis, int64_t output, int64_t tap) {
        return output * geometry.values.at(FILTER_STRIDES)[axis] +
               tap * geometry.values.at(DILATIONS)[axis] - geometry.values.at(PRE_PADDINGS)[axis];
    };
    const int64_t channels = weight.sizes[1], group_outputs = y.sizes[1] / (x.sizes[1] / channels);
    const size_t left = (result + 1) % 3, right = (result + 2) % 3;
    std::vector<double> sums(size_t(tensors.at(result).span()));
    for (int64_t pixel = 0; pixel < y.sizes[0] * y.sizes[2] * y.sizes[3]; pixel++) {
        const int64_t col = pixel % y.sizes[3], row = pixel / y.sizes[3] % y.sizes[2],
                      sample = pixel / y.sizes[3] / y.sizes[2];
        for (int64_t tap = 0; tap < weight.sizes[2] * weight.sizes[3]; tap++) {
            const int64_t down = tap / weight.sizes[3], across = tap % weight.sizes[3];
            const int64_t x_row = position(0, row, down), x_col = position(1, col, across);
            if (x_row < 0 || x_row >= x.sizes[2] || x_col < 0 || x_col >= x.sizes[3]) continue;
            for (int64_t pair = 0; pair < y.sizes[1] * channels; pair++) {
                const int64_t output = pair / channels, channel = pair % channels;
                const std::array<int64_t, 3> at = {
                    weight.at(output, channel, down, across),
                    x.at(sample, output / group_outputs * channels + channel, x_row, x_col),
                    y.at(sample, output, row, col)};
                sums[size_t(at[result])] += read_element(x.type, tensors[left].first, at[left]) *
                                            read_element(x.type, tensors[right].first, at[right]);
            }
        }
    }
    for (size_t index = 0; index < sums.size(); index++)
        write_element(x.type, tensors.at(result).first, int64_t(index), sums[index]);
}

Images images_of(const Descriptor &tensor, const Descriptor &pack) {
    const std::vector<int64_t> &ids = pack.values.at(PACK_IDS);
    require(std::count(ids.begin(), ids.end(), tensor[UNIQUE_ID]) == 1,
            "a tensor has no one place in the variant pack");
    const int64_t address =
        pack.values.at(PACK_POINTERS)
            .at(size_t(std::find(ids.begin(), ids.end(), tensor[UNIQUE_ID]) - ids.begin()));
    require(address % tensor[ALIGNMENT] == 0, "a tensor is less aligned than its descriptor says");
    const std::map<int64_t, Matrix::Type> types = {
        {0, Matrix::f32}, {2, Matrix::f16}, {9, Matrix::bf16}};
    Images images{types.at(tensor[TENSOR_TYPE]), pointer_in<void>(uint64_t(address)),
                  tensor.values.at(DIMENSIONS), tensor.values.at(STRIDES)};
    const std::vector<int64_t> &sizes = images.sizes;
    require(images.strides[1] == 1 && images.span() == sizes[0] * sizes[1] * sizes[2] * sizes[3],
            "tensor cores need packed tensors with their channels last");
    require_reachable(images.first, size_t(images.span()) * (images.type == Matrix::f32 ? 4 : 2));
    return images;
}

} // namespace

extern "C" {

size_t cudnnGetCudartVersion() { return injects("other-cudnn") ? 13000 : 12040; }

int cudnnCreate(Handle **out) {
    const auto held = lock_machine();
    require_no_capture_on_any_thread();
    require(!injects("other-cudnn"), "cuDNN aborts if it does not find its own cuBLASLt");
    counters.live_objects++;
    return give(out, new Handle{&cuda_card()});
}

int cudnnDestroy(Handle *handle) {
    const auto held = lock_machine();
    require_no_capture_on_any_thread();
    require(handle->card == &cuda_card(), "the handle is of another context");
    counters.live_objects--;
    delete handle;
    return OK;
}

int cudnnSetStream(Handle *handle, Stream *stream) { return give(&handle->stream, stream); }

int cudnnBackendCreateDescriptor(int kind, Descriptor **out) {
    const auto held = lock_machine();
    require(kind == ENGINE || kind == CONFIG || !required_by(kind).empty(),
            "the descriptor is not emulated");
    *out = new Descriptor{kind, false, {}};
    live.insert(*out);
    counters.live_objects++;
    return OK;
}

int cudnnBackendDestroyDescriptor(Descriptor *descriptor) {
    const auto held = lock_machine();
    require(live.erase(descriptor) == 1, "the descriptor does not exist");
    counters.live_objects--;
    delete descriptor;
    return OK;
}

int cudnnBackendSetAttribute(Descriptor *descriptor, int attribute, int type, int64_t count,
                             const char *elements) {
    const auto held = lock_machine();
    const std::map<int, Type> types = required_by(descriptor->kind);
    require(!descriptor->is_final && types.count(attribute) == 1 && types.at(attribute) == type,
            "the descriptor is finalized, or has no such attribute of that type");
    const bool is_wide = type == HANDLE || type == INT64 || type == POINTER || type == DESCRIPTOR;
    const size_t bytes = is_wide ? 8 : 4;
    std::vector<int64_t> &values = descriptor->values[attribute];
    values.assign(size_t(count), 0);
    for (size_t index = 0; index < values.size(); index++)
        std::memcpy(&values[index], elements + index * bytes, bytes);
    if (type == DESCRIPTOR) (void)descriptor->part(attribute);
    return OK;
}

int cudnnBackendFinalize(Descriptor *descriptor) {
    const auto held = lock_machine();
    const int kind = descriptor->kind;
    require(!descriptor->is_final && descriptor->values.size() == required_by(kind).size(),
            "an attribute is missing");
    if (kind == CONVOLUTION) {
        require((*descriptor)[MODE] == 1 && (*descriptor)[SUM_TYPE] == 0 &&
                    (*descriptor)[SPATIAL_DIMS] == 2,
                "only cross-correlation of images with sums in f32 is emulated");
    }
    if (kind >= FORWARD && kind <= BACKWARD_DATA) {
        const int first = first_attribute(kind);
        require(is_consistent(*descriptor), "the tensors do not fit the convolution");
        require((*descriptor)[first + ALPHA] == 0x3F800000 && (*descriptor)[first + BETA] == 0,
                "only alpha 1 and beta 0 are emulated");
    }
    if (kind == PLAN) {
        require_no_capture();
        if (!engines().at(descriptor->part(PLAN_CONFIG).engine).is_supported) return NOT_SUPPORTED;
    }
    descriptor->is_final = true;
    return OK;
}

int cudnnBackendGetAttribute(const Descriptor *given, int attribute, int type, int64_t room,
                             int64_t *count, void *elements) {
    const auto held = lock_machine();
    const Descriptor &descriptor = Descriptor::alive(given);
    const auto is = [&](Kind kind, Attribute name, Type wanted) {
        return descriptor.kind == kind && attribute == name && type == wanted;
    };
    const auto fill = [&](int64_t index, Kind kind, const Descriptor *graph, size_t engine) {
        Descriptor *out = static_cast<Descriptor **>(elements)[index];
        require(live.count(out) == 1 && out->kind == kind,
                "the caller must create the descriptors to be filled");
        *out = {kind, true, {}, graph, engine};
    };
    if (is(HEURISTIC, HEURISTIC_RESULTS, DESCRIPTOR)) {
        // Mode A lacks the last engine, so that the fallbacks are needed.
        const int64_t offered = int64_t(engines().size()) -
                                int64_t(descriptor[HEURISTIC_KIND] != 2 || injects("no-engine"));
        *count = std::min(room, offered);
        for (int64_t index = 0; index < *count; index++)
            fill(index, CONFIG, &descriptor.part(HEURISTIC_GRAPH), size_t(index));
    } else if (is(CONFIG, CONFIG_ENGINE, DESCRIPTOR)) {
        fill(0, ENGINE, descriptor.graph, descriptor.engine);
        *count = 1;
    } else if (is(ENGINE, NUMERICAL_NOTES, NUMERICAL_NOTE) ||
               is(ENGINE, BEHAVIOUR_NOTES, BEHAVIOUR_NOTE)) {
        const Engine &engine = engines().at(descriptor.engine);
        const std::vector<int> &notes =
            attribute == NUMERICAL_NOTES ? engine.numerics : engine.behaviour;
        *count = int64_t(notes.size());
        std::copy_n(notes.begin(), std::min(room, *count), static_cast<int *>(elements));
    } else if (is(PLAN, PLAN_WORKSPACE, INT64)) {
        *static_cast<int64_t *>(elements) =
            engines().at(descriptor.part(PLAN_CONFIG).engine).workspace_bytes;
        *count = 1;
    } else {
        return BAD_PARAM;
    }
    return OK;
}

int cudnnBackendExecute(Handle *handle, const Descriptor *plan, const Descriptor *variants) {
    const auto held = lock_machine();
    require(handle->card == &cuda_card(), "the handle is of another context");
    const Descriptor &config = Descriptor::alive(plan).part(PLAN_CONFIG),
                     &pack = Descriptor::alive(variants);
    require(config.engine + 1 == engines().size(), "this engine should have been passed over");
    require(pack[PACK_WORKSPACE] % 16 == 0, "the workspace is not aligned");
    require_reachable(pointer_in<void>(uint64_t(pack[PACK_WORKSPACE])),
                      size_t(engines().back().workspace_bytes));
    const Descriptor &operation = Descriptor::alive(config.graph).part(GRAPH_OPS);
    const auto part = [&](Part which) {
        return operation.part(first_attribute(operation.kind) + which);
    };
    const std::array<Images, 3> tensors = {images_of(part(WEIGHT), pack), images_of(part(X), pack),
                                           images_of(part(Y), pack)};
    const size_t result = operation.kind == BACKWARD_FILTER ? 0
                          : operation.kind == BACKWARD_DATA ? 1
                                                            : 2;
    counters.vendor_convolutions++;
    const Status status = enqueue(cuda_card(), handle->stream, [=, geometry = part(GEOMETRY)] {
        convolve(tensors, result, geometry);
    });
    return status == SUCCESS ? OK : EXECUTION_FAILED;
}
}
