// Pulsatrix for C++17, with handles that free themselves, exceptions, and lambdas as callbacks.
//
// Each class converts implicitly to the type that the C functions take, so you can call a function
// that has no method here directly:
//     check(px_softmax(device, x, -1, x));
// The constants, options and results are those of pulsatrix.h, which also documents what the
// methods do.

#ifndef PULSATRIX_HPP
#define PULSATRIX_HPP

#include "pulsatrix.h"

#include <algorithm>
#include <exception>
#include <functional>
#include <initializer_list>
#include <iterator>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

namespace pulsatrix {

// The exception for a failed call. what() returns the message of px_last_error.
class Error : public std::runtime_error {
  public:
    Error(px_status status, const std::string &message) : runtime_error(message), status_(status) {}
    px_status status() const noexcept { return status_; }

  private:
    px_status status_;
};

// Not part of the API.
namespace detail {

// Holds the exception that a callback threw, until the call that ran the callback returns on this
// thread.
inline std::exception_ptr &thrown() noexcept {
    static thread_local std::exception_ptr exception;
    return exception;
}

template <class Function, class... Arguments>
px_status call_back(Function &&function, Arguments &&...arguments) noexcept {
    using Result = std::invoke_result_t<Function &, Arguments...>;
    static_assert(std::is_void_v<Result> || std::is_same_v<Result, px_status>,
                  "a callback returns nothing, or a status such as PX_OK or PX_STOP");
    try {
        if constexpr (std::is_void_v<Result>) {
            function(std::forward<Arguments>(arguments)...);
            return PX_OK;
        } else {
            return function(std::forward<Arguments>(arguments)...);
        }
    } catch (...) {
        thrown() = std::current_exception();
        return PX_ERROR_CALLBACK;
    }
}

template <class Struct> Struct sized() noexcept {
    Struct result{};
    result.struct_size = sizeof result;
    return result;
}

inline bool is_float(px_dtype dtype) noexcept {
    return dtype == PX_DTYPE_F32 || dtype == PX_DTYPE_F64 || dtype == PX_DTYPE_F16 ||
           dtype == PX_DTYPE_BF16;
}

inline uint32_t rank_of(const std::vector<int64_t> &shape) noexcept {
    return shape.size() < UINT32_MAX ? static_cast<uint32_t>(shape.size()) : UINT32_MAX;
}

inline std::vector<const char *> c_strings(const std::vector<std::string> &texts) {
    std::vector<const char *> pointers;
    pointers.reserve(texts.size());
    for (const std::string &text : texts) {
        if (text.find('\0') != std::string::npos)
            throw Error(PX_ERROR_ARGUMENT, "a string contains a NUL character");
        pointers.push_back(text.c_str());
    }
    return pointers;
}

} // namespace detail

// Throws an Error unless `status` is PX_OK. An exception from a callback never unwinds through the
// library: it makes the call fail, and this function rethrows it.
inline void check(px_status status) {
    if (status == PX_OK) return;
    if (status == PX_ERROR_CALLBACK && detail::thrown()) {
        std::rethrow_exception(std::exchange(detail::thrown(), nullptr));
    }
    throw Error(status, px_last_error());
}

namespace detail {

// Returns the text from a C function whose last parameters are an array, its capacity and the
// text's length.
template <class Function, class... Arguments>
std::string fetch_text(Function function, Arguments... arguments) {
    size_t bytes = 0;
    check(function(arguments..., nullptr, 0, &bytes));
    std::string text;
    px_status status = PX_OK;
    // Another thread may change the text between the two calls.
    do {
        text.resize(bytes);
        status = function(arguments..., text.data(), bytes + 1, &bytes);
    } while (status == PX_ERROR_BOUNDS && bytes > text.size());
    check(status);
    text.resize(bytes);
    return text;
}

} // namespace detail

// Returns the default options from an _init function, as in defaults(px_optimizer_options_init,
// PX_OPTIMIZER_SGD).
template <class Options, class... Parameters>
Options defaults(px_status (*init)(Options *, size_t, Parameters...),
                 std::common_type_t<Parameters>... arguments) {
    Options options;
    check(init(&options, sizeof options, arguments...));
    return options;
}

// Owns a handle. It cannot be copied, but can be moved, which leaves NULL in the source.
template <class Object, px_status (*Free)(Object *)> class Handle {
  public:
    Handle() noexcept = default;
    explicit Handle(Object *handle) noexcept : handle_(handle) {}
    Handle(Handle &&other) noexcept : handle_(other.release()) {}
    Handle &operator=(Handle &&other) noexcept {
        reset(other.release());
        return *this;
    }
    ~Handle() { reset(); }

    Object *get() const noexcept { return handle_; }
    operator Object *() const noexcept { return handle_; }
    Object *release() noexcept { return std::exchange(handle_, nullptr); }
    void reset(Object *handle = nullptr) noexcept {
        if (Object *old = std::exchange(handle_, handle)) Free(old);
    }

  protected:
    // Calls a function whose last parameter receives the handle.
    template <class Function, class... Arguments>
    void create(Function function, Arguments... arguments) {
        Object *handle = nullptr;
        check(function(arguments..., &handle));
        reset(handle);
    }

  private:
    Object *handle_ = nullptr;
};

using Buffer = Handle<px_buffer, px_buffer_free>;

class Device : public Handle<px_device, px_device_free> {
  public:
    // Opens a device by a name such as "cpu", "cuda:N", "hip:N" or "auto". Throws if the library is
    // not compatible with this header's version.
    explicit Device(const std::string &name = "auto",
                    const px_device_options &options = defaults(px_device_options_init)) {
        check(px_version_check(PX_VERSION_MAJOR, PX_VERSION_MINOR));
        create(px_device_open, name.c_str(), &options);
    }

    void synchronize() const { check(px_device_synchronize(get())); }

    px_device_properties describe() const {
        auto properties = detail::sized<px_device_properties>();
        check(px_device_describe(get(), &properties));
        return properties;
    }

    px_memory_stats memory_stats() const {
        auto stats = detail::sized<px_memory_stats>();
        check(px_device_memory_stats(get(), &stats));
        return stats;
    }
};

// Maps a C++ type to its dtype. Specialize it for your own half-precision types.
template <class T> struct DtypeOf;
template <> struct DtypeOf<float> : std::integral_constant<px_dtype, PX_DTYPE_F32> {};
template <> struct DtypeOf<double> : std::integral_constant<px_dtype, PX_DTYPE_F64> {};
template <> struct DtypeOf<int8_t> : std::integral_constant<px_dtype, PX_DTYPE_I8> {};
template <> struct DtypeOf<uint8_t> : std::integral_constant<px_dtype, PX_DTYPE_U8> {};
template <> struct DtypeOf<int32_t> : std::integral_constant<px_dtype, PX_DTYPE_I32> {};
template <> struct DtypeOf<int64_t> : std::integral_constant<px_dtype, PX_DTYPE_I64> {};
template <> struct DtypeOf<uint64_t> : std::integral_constant<px_dtype, PX_DTYPE_U64> {};
template <> struct DtypeOf<bool> : std::integral_constant<px_dtype, PX_DTYPE_BOOL> {};

using Shape = std::vector<int64_t>;

// A px_tensor that does not own its buffer. Using a view after its buffer has been freed throws.
class View {
  public:
    View() noexcept = default;
    View(const px_tensor &tensor) noexcept : tensor_(tensor) {}

    // Returns a view that has a shape and a dtype but no buffer, as Model::fit_batches takes.
    static View spec(const Shape &extents, px_dtype type = PX_DTYPE_F32) {
        px_tensor tensor{};
        tensor.dtype = type;
        for (const int64_t extent : extents) {
            if (extent < 0 || tensor.rank == PX_MAX_RANK) {
                throw Error(PX_ERROR_SHAPE, "a shape has up to 8 extents, none of them negative");
            }
            tensor.shape[tensor.rank++] = extent;
        }
        return tensor;
    }

    const px_tensor &get() const noexcept { return tensor_; }
    operator const px_tensor *() const noexcept { return &tensor_; }
    px_dtype dtype() const noexcept { return tensor_.dtype; }
    uint32_t rank() const noexcept { return std::min<uint32_t>(tensor_.rank, PX_MAX_RANK); }
    Shape shape() const { return {tensor_.shape, tensor_.shape + rank()}; }

    // Returns the number of elements.
    size_t size() const noexcept {
        size_t elements = 1;
        for (uint32_t axis = 0; axis < rank(); axis++) {
            elements *= static_cast<size_t>(tensor_.shape[axis]);
        }
        return elements;
    }

    View slice(int32_t axis, int64_t start, int64_t count) const {
        return derive(px_view_slice, axis, start, count);
    }
    View transpose(int32_t first_axis = -2, int32_t second_axis = -1) const {
        return derive(px_view_transpose, first_axis, second_axis);
    }
    View reshape(const Shape &extents) const {
        return derive(px_view_reshape, detail::rank_of(extents), extents.data());
    }

    // Copies `values` into the tensor. `values` is an array or vector that holds exactly the
    // tensor's elements, in row-major order and in the tensor's dtype.
    template <class Values> void write(const Values &values) const {
        expect<std::remove_cv_t<std::remove_reference_t<decltype(*std::data(values))>>>();
        const size_t bytes = std::size(values) * sizeof *std::data(values);
        check(px_tensor_write(*this, std::data(values), bytes));
    }

    // Returns a copy of the elements. T must match the tensor's dtype, and is uint8_t for bool.
    template <class T> std::vector<T> read() const {
        if (!std::is_same_v<T, uint8_t> || dtype() != PX_DTYPE_BOOL) expect<T>();
        std::vector<T> values(size());
        check(px_tensor_read(*this, values.data(), values.size() * sizeof(T)));
        return values;
    }

    // Writes the tensor to an NPY file.
    void save(const std::string &path) const { check(px_tensor_save(*this, path.c_str())); }

    // Exports the tensor through DLPack. The consumer must call the result's deleter.
    DLManagedTensorVersioned *to_dlpack() const {
        DLManagedTensorVersioned *managed = nullptr;
        check(px_tensor_to_dlpack(*this, &managed));
        return managed;
    }

  private:
    template <class Function, class... Arguments>
    View derive(Function function, Arguments... arguments) const {
        px_tensor view;
        check(function(&tensor_, arguments..., &view));
        return view;
    }

    template <class T> void expect() const {
        if (dtype() == DtypeOf<T>::value) return;
        throw Error(PX_ERROR_DTYPE, "the tensor's PX_DTYPE_ is " + std::to_string(dtype()) +
                                        ", but the values' is " +
                                        std::to_string(DtypeOf<T>::value) + "; px_copy casts");
    }

    px_tensor tensor_{};
};

// A view that owns its buffer.
class Tensor : public View {
  public:
    Tensor() noexcept = default;

    // Takes ownership of the buffer of a tensor that a C function returned.
    explicit Tensor(const px_tensor &tensor) noexcept : View(tensor), buffer_(tensor.buffer) {}

    static Tensor zeros(px_device *device, const Shape &extents, px_dtype type = PX_DTYPE_F32) {
        return make(px_tensor_alloc, device, type, detail::rank_of(extents), extents.data());
    }

    // Creates a tensor with a copy of an array or a vector.
    template <class Values>
    static Tensor from(px_device *device, const Shape &extents, const Values &values) {
        using Element = std::remove_cv_t<std::remove_reference_t<decltype(*std::data(values))>>;
        Tensor tensor = zeros(device, extents, DtypeOf<Element>::value);
        tensor.write(values);
        return tensor;
    }

    // Wraps the caller's memory, which is in row-major order, without copying it. The tensor is
    // read-only if T is const. `release` runs as in px_buffer_wrap, and must not throw.
    template <class T>
    static Tensor wrap(px_device *device, const Shape &extents, T *data,
                       std::function<void()> release = {}, px_memory_kind kind = PX_MEMORY_HOST) {
        px_tensor tensor = spec(extents, DtypeOf<std::remove_const_t<T>>::value).get();
        size_t bytes = sizeof(T);
        for (const int64_t extent : extents) {
            const auto factor = static_cast<size_t>(extent);
            bytes = factor == 0 || bytes <= SIZE_MAX / factor ? bytes * factor : SIZE_MAX;
        }
        using Release = std::function<void()>;
        auto kept = std::make_unique<Release>(std::move(release));
        const px_release_callback run = [](void *user) noexcept {
            const std::unique_ptr<Release> own(static_cast<Release *>(user));
            if (*own) (*own)();
        };
        check(px_buffer_wrap(device, kind, data, bytes,
                             std::is_const_v<T> ? PX_BUFFER_READ_ONLY : 0, run, kept.get(),
                             &tensor.buffer));
        std::ignore = kept.release();
        return Tensor(tensor);
    }

    static Tensor load(px_device *device, const std::string &path, const char *name = nullptr) {
        return make(px_tensor_load, device, path.c_str(), name);
    }

    static Tensor map(px_device *device, const std::string &path, const char *name = nullptr) {
        return make(px_tensor_map, device, path.c_str(), name);
    }

    // Imports a DLPack tensor. If this function throws, the caller still owns `source`.
    static Tensor from_dlpack(px_device *device, DLManagedTensorVersioned *source) {
        return make(px_tensor_from_dlpack, device, source);
    }

  private:
    template <class Function, class... Arguments>
    static Tensor make(Function function, Arguments... arguments) {
        px_tensor tensor;
        check(function(arguments..., &tensor));
        return Tensor(tensor);
    }

    Buffer buffer_;
};

// The inputs, targets or outputs of a model: one tensor, or several in braces or a vector.
class Views {
  public:
    Views(const View &view) : Views(&view, &view + 1) {}
    Views(std::initializer_list<View> views) : Views(views.begin(), views.end()) {}
    Views(const std::vector<View> &views) : Views(views.begin(), views.end()) {}
    Views(const std::vector<Tensor> &tensors) : Views(tensors.begin(), tensors.end()) {}

    const px_tensor *data() const noexcept { return tensors_.data(); }
    size_t size() const noexcept { return tensors_.size(); }

  private:
    template <class Iterator, class = decltype(std::declval<Iterator>()->dtype())>
    Views(Iterator first, Iterator last) {
        for (; first != last; ++first) tensors_.push_back(first->get());
    }

    std::vector<px_tensor> tensors_;
};

class Blas : public Handle<px_blas, px_blas_free> {
  public:
    explicit Blas(px_device *device,
                  const px_blas_options &options = defaults(px_blas_options_init)) {
        create(px_blas_create, device, &options);
    }
};

class State : public Handle<px_state, px_state_free> {
  public:
    explicit State(px_device *device, int64_t max_length = 0) {
        create(px_state_create, device, max_length);
    }

    State clone() const {
        State copy;
        copy.create(px_state_clone, get());
        return copy;
    }

    int64_t length() const {
        int64_t length = 0;
        check(px_state_length(get(), &length));
        return length;
    }
    void rewind(int64_t length) { check(px_state_rewind(get(), length)); }

  private:
    State() noexcept = default;
};

class Optimizer : public Handle<px_optimizer, px_optimizer_free> {
  public:
    // Creates an empty optimizer, for Model::load to fill.
    Optimizer() noexcept = default;

    Optimizer(px_device *device, const px_optimizer_options &options) {
        create(px_optimizer_create, device, &options);
    }
    explicit Optimizer(px_device *device, px_optimizer_method method = PX_OPTIMIZER_ADAM)
        : Optimizer(device, defaults(px_optimizer_options_init, method)) {}

    static Optimizer load(px_device *device, const std::string &path) {
        Optimizer optimizer;
        optimizer.create(px_optimizer_load, device, path.c_str());
        return optimizer;
    }
    void save(const std::string &path) const { check(px_optimizer_save(get(), path.c_str())); }

    void set_group(const std::string &pattern, double rate_factor, double weight_decay) {
        check(px_optimizer_set_group(get(), pattern.c_str(), rate_factor, weight_decay));
    }

    // Minimizes `double objective(View parameters, View gradient)`, which overwrites the gradient
    // and returns the loss.
    template <class Objective>
    px_minimize_result
    minimize(Objective objective, const View &parameters,
             const px_minimize_options &options = defaults(px_minimize_options_init)) {
        const px_objective_callback run = [](void *user, const px_tensor *point, double *loss,
                                             const px_tensor *gradient) noexcept {
            auto &own = *static_cast<Objective *>(user);
            return detail::call_back([&] { *loss = own(View(*point), View(*gradient)); });
        };
        auto result = detail::sized<px_minimize_result>();
        check(px_optimizer_minimize(get(), run, &objective, &options, parameters, &result));
        return result;
    }
};

// The inputs of a text encoder. Some encoders do not take the token types.
struct TextBatch {
    Tensor ids, mask, token_types;
};

class Tokenizer : public Handle<px_tokenizer, px_tokenizer_free> {
  public:
    explicit Tokenizer(const std::string &path) { create(px_tokenizer_load, path.c_str()); }

    std::vector<int32_t> encode(std::string_view text, uint64_t flags = 0) const {
        return fetch_tokens(text.size() + 16, px_tokenizer_encode, text.data(), text.size(), flags);
    }

    struct Message {
        std::string role, content;
    };

    std::vector<int32_t>
    encode_chat(const std::vector<Message> &messages,
                const px_chat_options &options = defaults(px_chat_options_init)) const {
        std::vector<const char *> roles, contents;
        size_t guess = 1024;
        for (const Message &message : messages) {
            roles.push_back(message.role.c_str());
            contents.push_back(message.content.c_str());
            guess += message.content.size() + 16;
        }
        return fetch_tokens(guess, px_tokenizer_encode_chat, roles.data(), contents.data(),
                            messages.size(), &options);
    }

    TextBatch
    encode_batch(px_device *device, const std::vector<std::string> &texts,
                 const std::vector<std::string> &pairs = {},
                 const px_encode_options &options = defaults(px_encode_options_init)) const {
        const auto first = detail::c_strings(texts), second = detail::c_strings(pairs);
        px_tensor ids, mask, types;
        check(px_tokenizer_encode_batch(get(), device, first.data(), first.size(), second.data(),
                                        second.size(), &options, &ids, &mask, &types));
        return {Tensor(ids), Tensor(mask), Tensor(types)};
    }

    std::string decode(const std::vector<int32_t> &tokens, uint64_t flags = 0) const {
        return detail::fetch_text(px_tokenizer_decode, get(), tokens.data(), tokens.size(), flags);
    }

  private:
    // The guessed number of tokens is nearly always enough, which avoids encoding the text twice.
    template <class Function, class... Arguments>
    std::vector<int32_t> fetch_tokens(size_t count, Function function,
                                      Arguments... arguments) const {
        std::vector<int32_t> tokens;
        px_status status = PX_OK;
        do {
            tokens.resize(count);
            status = function(get(), arguments..., tokens.data(), tokens.size(), &count);
        } while (status == PX_ERROR_BOUNDS && count > tokens.size());
        check(status);
        tokens.resize(count);
        return tokens;
    }
};

class Decoder : public Handle<px_decoder, px_decoder_free> {
  public:
    explicit Decoder(px_tokenizer *tokenizer, const std::vector<std::string> &stop_strings = {},
                     uint64_t flags = 0) {
        const auto strings = detail::c_strings(stop_strings);
        create(px_decoder_create, tokenizer, strings.data(), strings.size(), flags);
    }

    std::string push(const std::vector<int32_t> &tokens, uint64_t flags = 0) {
        return detail::fetch_text(px_decoder_push, get(), tokens.data(), tokens.size(), flags);
    }

    bool stopped() const {
        px_bool stopped = 0;
        check(px_decoder_stopped(get(), &stopped));
        return stopped != 0;
    }
};

// The tensors of a CSV file, with a description of their columns.
class Table : public Handle<px_table, px_table_free> {
  public:
    struct Column {
        std::string name;
        // The label of each class index. It is empty for a numeric column.
        std::vector<std::string> classes;
        double typical;
        uint64_t filled;
    };

    // Loads a table. The column `target` of the options is always read, but the target column of a
    // `schema` is read only if `with_targets` is true.
    Table(px_device *device, const std::string &path,
          const px_table_options &options = defaults(px_table_options_init),
          bool with_targets = false) {
        px_tensor x{}, y{};
        create(px_table_load, device, path.c_str(), &options, &x,
               with_targets || options.target ? &y : nullptr);
        features_ = Tensor(x);
        targets_ = Tensor(y);
    }

    const Tensor &features() const noexcept { return features_; }
    // Returns the targets, which have no buffer if none were read.
    const Tensor &targets() const noexcept { return targets_; }

    px_table_summary summarize() const {
        auto summary = detail::sized<px_table_summary>();
        check(px_table_summarize(get(), &summary));
        return summary;
    }

    Column column(size_t index) const {
        auto found = detail::sized<px_column>();
        check(px_table_column(get(), index, &found));
        Column result{found.name, {}, found.typical, found.filled};
        for (size_t number = 0; number < found.class_count; number++) {
            const char *label = nullptr;
            check(px_table_class_name(get(), index, number, &label));
            result.classes.emplace_back(label);
        }
        return result;
    }

    Column target() const { return column(summarize().column_count); }

  private:
    Tensor features_;
    Tensor targets_;
};

// A profile of the ops that a device ran during `work()`.
class Profile : public Handle<px_profile, px_profile_free> {
  public:
    template <class Work> Profile(px_device *device, Work &&work) {
        check(px_profile_start(device));
        try {
            work();
        } catch (...) {
            px_profile *unwanted = nullptr;
            px_profile_stop(device, &unwanted);
            reset(unwanted);
            throw;
        }
        create(px_profile_stop, device);
    }

    // Returns the rows, sorted by time with the longest first. Their strings are valid as long as
    // the profile is.
    std::vector<px_profile_row> rows() const {
        size_t count = 0;
        check(px_profile_row_count(get(), &count));
        std::vector<px_profile_row> all(count, detail::sized<px_profile_row>());
        for (size_t index = 0; index < count; index++) {
            check(px_profile_describe_row(get(), index, &all[index]));
        }
        return all;
    }

    std::string text() const {
        const char *table = nullptr;
        check(px_profile_text(get(), &table));
        return table;
    }

    void write_trace(const std::string &path) const {
        check(px_profile_write_trace(get(), path.c_str()));
    }
};

// A slice like Python's start:end:step, for indexing a Node. Slice() selects the whole axis.
struct Slice {
    int64_t start, end, step;

    explicit Slice(int64_t first = 0, int64_t after_last = INT64_MAX, int64_t stride = 1) noexcept
        : start(first), end(after_last), step(stride) {}
};

// A value in a model's graph. It converts to its px_node, and must not outlive its model.
// Arithmetic, <, > and indexing add layers to the model:
//     Node first = tokens[{Slice(), 0}], scores = matmul(first, keys) / 8;
class Node {
  public:
    // The index for one axis: a position, a slice, or a node that holds positions.
    using Index = std::variant<int64_t, Slice, Node>;

    // Creates a node that is not tied to a model. It can be an argument of a layer, but does not
    // support operators.
    Node(px_node number = PX_NO_NODE) noexcept : number_(number) {}
    Node(px_model *model, px_node number) noexcept : model_(model), number_(number) {}

    operator px_node() const noexcept { return number_; }
    // The result of a comparison is a node, whose value is not known yet.
    explicit operator bool() const = delete;
    px_model *model() const noexcept { return model_; }

    // Returns the shape, including the batch axis. A variable axis has the size -1.
    Shape shape() const {
        const px_tensor own = type();
        return {own.shape, own.shape + own.rank};
    }

    px_dtype dtype() const { return type().dtype; }

    Node operator[](const Index &index) const;
    Node operator[](std::initializer_list<Index> indices) const;
    Node operator-() const { return layer(px_model_activation, number_, PX_UNARY_NEG); }

    // Adds a scalar constant to this node's model. If this node holds floats, an integer is
    // converted to a float.
    template <class Number> Node scalar(Number number) const {
        static_assert(
            !std::is_same_v<Number, px_node>,
            "a px_node is no number: make it a Node of its model, or cast it to a number");
        if (std::is_integral_v<Number> && !detail::is_float(dtype()))
            return layer(px_model_scalar, px_scalar_i64(static_cast<int64_t>(number)));
        return layer(px_model_scalar, px_scalar_f64(static_cast<double>(number)));
    }

    // Adds a layer to this node's model, as Model::layer does.
    template <class... Parameters, class... Arguments>
    Node layer(px_status (*builder)(px_model *, Parameters...),
               const Arguments &...arguments) const {
        static_assert(sizeof...(Arguments) + 1 == sizeof...(Parameters),
                      "a layer takes all its function's arguments but the first and the last");
        return build(builder, std::index_sequence_for<Arguments...>(), arguments...);
    }

  private:
    px_tensor type() const {
        px_tensor own;
        check(px_model_node_shape(model_, number_, &own));
        return own;
    }

    template <class... Parameters, size_t... Position, class... Arguments>
    Node build(px_status (*builder)(px_model *, Parameters...), std::index_sequence<Position...>,
               const Arguments &...arguments) const {
        using Types = std::tuple<Parameters...>;
        px_node node = PX_NO_NODE;
        check(builder(model_, static_cast<std::tuple_element_t<Position, Types>>(arguments)...,
                      &node));
        return {model_, node};
    }

    px_model *model_ = nullptr;
    px_node number_;
};

namespace detail {

// The type Node, if one of the two types is Node and the other is Node or a number.
template <class A, class B>
using IfOperands = std::enable_if_t<(std::is_same_v<A, Node> &&
                                     (std::is_same_v<B, Node> || std::is_arithmetic_v<B>)) ||
                                        (std::is_arithmetic_v<A> && std::is_same_v<B, Node>),
                                    Node>;

inline void expect_one_model(const Node &a, const Node &b) {
    if (a.model() != b.model())
        throw Error(PX_ERROR_ARGUMENT, "the operands are not nodes of the same model");
}

template <class Builder, class A, class B>
Node combine(Builder builder, uint32_t op, const A &a, const B &b) {
    if constexpr (std::is_arithmetic_v<A>) {
        return b.layer(builder, b.scalar(a), b, op);
    } else if constexpr (std::is_arithmetic_v<B>) {
        return a.layer(builder, a, a.scalar(b), op);
    } else {
        expect_one_model(a, b);
        return a.layer(builder, a, b, op);
    }
}

} // namespace detail

inline Node Node::operator[](const Index &index) const { return (*this)[{index}]; }

inline Node Node::operator[](std::initializer_list<Index> indices) const {
    Node node = *this;
    int64_t axis = 0;
    for (const Index &index : indices) {
        if (const auto *position = std::get_if<int64_t>(&index)) {
            node = layer(px_model_select, node, axis, *position);
        } else if (const auto *slice = std::get_if<Slice>(&index)) {
            if (slice->start != 0 || slice->end != INT64_MAX || slice->step != 1)
                node = layer(px_model_slice, node, axis, slice->start, slice->end, slice->step);
            axis += 1;
        } else {
            const Node &positions = std::get<Node>(index);
            detail::expect_one_model(node, positions);
            node = layer(px_model_gather, node, positions, axis);
            axis += positions.type().rank;
        }
    }
    return node;
}

// As in C++, integers divide toward zero.
#define PULSATRIX_NODE_OPERATOR(name, builder, op)                                                 \
    template <class A, class B> detail::IfOperands<A, B> name(const A &a, const B &b) {            \
        return detail::combine(builder, op, a, b);                                                 \
    }
PULSATRIX_NODE_OPERATOR(operator+, px_model_binary, PX_BINARY_ADD)
PULSATRIX_NODE_OPERATOR(operator-, px_model_binary, PX_BINARY_SUB)
PULSATRIX_NODE_OPERATOR(operator*, px_model_binary, PX_BINARY_MUL)
PULSATRIX_NODE_OPERATOR(operator/, px_model_binary, PX_BINARY_DIV)
PULSATRIX_NODE_OPERATOR(pow, px_model_binary, PX_BINARY_POW)
PULSATRIX_NODE_OPERATOR(operator<, px_model_compare, PX_COMPARE_LT)
PULSATRIX_NODE_OPERATOR(operator<=, px_model_compare, PX_COMPARE_LE)
PULSATRIX_NODE_OPERATOR(operator>, px_model_compare, PX_COMPARE_GT)
PULSATRIX_NODE_OPERATOR(operator>=, px_model_compare, PX_COMPARE_GE)
#undef PULSATRIX_NODE_OPERATOR

inline Node matmul(const Node &a, const Node &b) {
    detail::expect_one_model(a, b);
    return a.layer(px_model_matmul, a, b);
}

struct ClassScores {
    // The confusion matrix, with a row for each true class and a column for each predicted class.
    std::vector<int64_t> confusion;
    std::vector<double> precision, recall, f1;
};

// A model. The methods that return tensors allocate them on the model's device, whose handle must
// still be open.
class Model : public Handle<px_model, px_model_free> {
  public:
    struct Continuation : px_generation {
        std::vector<int32_t> tokens;
        // The decoded text, which is empty unless the options have a tokenizer.
        std::string text;
    };

    struct Explained {
        // The relevance of each input, or of each node that was asked for.
        std::vector<Tensor> maps;
        std::vector<px_explanation> samples;
    };

    struct Mismatches {
        std::vector<std::string> missing;
        std::vector<std::string> unexpected;
    };

    explicit Model(px_device *device,
                   const px_model_options &options = defaults(px_model_options_init))
        : device_(device) {
        create(px_model_create, device, &options);
    }

    // Loads a checkpoint. `optimizer` receives the stored optimizer, or becomes empty if the
    // checkpoint has none.
    static Model load(px_device *device, const std::string &path, Optimizer *optimizer = nullptr) {
        px_model *model = nullptr;
        px_optimizer *stored = nullptr;
        check(px_model_load(device, path.c_str(), &model, optimizer ? &stored : nullptr));
        if (optimizer) optimizer->reset(stored);
        return {model, device};
    }

    static Model
    load_pretrained(px_device *device, const std::string &path,
                    const px_pretrained_options &options = defaults(px_pretrained_options_init)) {
        px_model *model = nullptr;
        check(px_model_load_pretrained(device, path.c_str(), &options, &model));
        return {model, device};
    }

    static Model load_onnx(px_device *device, const std::string &path) {
        px_model *model = nullptr;
        check(px_model_load_onnx(device, path.c_str(), &model));
        return {model, device};
    }

    static Model load_onnx(px_device *device, const void *data, size_t bytes) {
        px_model *model = nullptr;
        check(px_model_load_onnx_bytes(device, data, bytes, &model));
        return {model, device};
    }

    void save_onnx(const std::string &path) const {
        check(px_model_save_onnx(get(), path.c_str()));
    }

    std::string input_name(size_t index = 0) const {
        return detail::fetch_text(px_model_input_name, get(), index);
    }

    std::string output_name(size_t index = 0) const {
        return detail::fetch_text(px_model_output_name, get(), index);
    }

    Model clone(px_device *device) const {
        px_model *model = nullptr;
        check(px_model_clone(get(), device, &model));
        return {model, device};
    }

    void save(const std::string &path, px_optimizer *optimizer = nullptr) const {
        check(px_model_save(get(), optimizer, path.c_str()));
    }

    void save_gguf(const std::string &path, px_tokenizer *tokenizer = nullptr) const {
        check(px_model_save_gguf(get(), tokenizer, path.c_str()));
    }

    void quantize(px_quantization quantization) { check(px_model_quantize(get(), quantization)); }

    void add_lora(const std::vector<std::string> &targets,
                  const px_lora_options &options = defaults(px_lora_options_init)) {
        check(
            px_model_add_lora(get(), detail::c_strings(targets).data(), targets.size(), &options));
    }
    void save_adapter(const std::string &path) const {
        check(px_model_save_adapter(get(), path.c_str()));
    }
    void load_adapter(const std::string &path) {
        check(px_model_load_adapter(get(), path.c_str()));
    }
    void merge_adapter() { check(px_model_merge_adapter(get())); }

    std::string label(size_t index) const {
        return detail::fetch_text(px_model_label, get(), index);
    }
    void set_labels(const std::vector<std::string> &labels) {
        check(px_model_set_labels(get(), detail::c_strings(labels).data(), labels.size()));
    }

    // Loads a state dict, and returns the missing and the unexpected names, which `flags` must
    // allow.
    Mismatches load_weights(const std::string &path, uint64_t flags = 0,
                            const std::string &prefix = {}) {
        Mismatches found;
        auto options = defaults(px_weights_options_init);
        options.flags = flags;
        options.prefix = prefix.c_str();
        options.report_user = &found;
        options.report = [](void *user, const char *name, px_name_mismatch mismatch) noexcept {
            auto &own = *static_cast<Mismatches *>(user);
            auto &names = mismatch == PX_NAME_MISSING ? own.missing : own.unexpected;
            return detail::call_back([&] { names.emplace_back(name); });
        };
        check(px_model_load_weights(get(), path.c_str(), &options));
        return found;
    }

    void set_metadata(const std::string &key, const std::string &value) {
        check(px_model_set_metadata(get(), key.c_str(), value.c_str()));
    }

    std::string get_metadata(const std::string &key) const {
        return detail::fetch_text(px_model_get_metadata, get(), key.c_str());
    }

    // Adds any layer, given its C function and the arguments between `model` and `out`:
    //     model.layer(px_model_dropout, hidden, 0.1)
    template <class... Parameters, class... Arguments>
    Node layer(px_status (*builder)(px_model *, Parameters...), const Arguments &...arguments) {
        return Node(get(), PX_NO_NODE).layer(builder, arguments...);
    }

    Node input(const Shape &sample) {
        return layer(px_model_input, detail::rank_of(sample), sample.data());
    }

    // Adds an input. `shape` includes the batch axis, and an axis that has a name in `axis_names`
    // is variable.
    Node typed_input(const std::string &name, px_dtype dtype, const Shape &shape,
                     std::vector<const char *> axis_names = {"batch"}) {
        axis_names.resize(shape.size());
        return layer(px_model_typed_input, name.empty() ? nullptr : name.c_str(), dtype,
                     detail::rank_of(shape), shape.data(), axis_names.data());
    }

    // Adds a reshape layer. A size of 0 copies the input's size, and a size of -1 is inferred.
    Node reshape(px_node from, const Shape &shape) {
        return layer(px_model_reshape, from, detail::rank_of(shape), shape.data(), nullptr);
    }

    Node transpose(px_node from, const std::vector<int32_t> &axes) {
        return layer(px_model_transpose, from, axes.data(), axes.size());
    }

    Node concat(const std::vector<px_node> &nodes, int32_t axis) {
        return layer(px_model_concat, nodes.data(), nodes.size(), axis);
    }

    Node reduce(px_node from, px_reduce_op op, const std::vector<int32_t> &axes,
                bool keep_axes = false) {
        return layer(px_model_reduce, from, op, axes.data(), axes.size(), keep_axes);
    }

    Node find_node(const std::string &name) { return layer(px_model_find_node, name.c_str()); }

    void set_outputs(const std::vector<px_node> &nodes) {
        check(px_model_set_outputs(get(), nodes.data(), nodes.size()));
    }

    std::string describe() const { return detail::fetch_text(px_model_describe, get()); }

    // Adds a dense layer. If `name` is empty, the layer is named with a number.
    Node dense(const std::string &name, px_node from, int64_t units,
               px_unary_op activation = PX_UNARY_IDENTITY, uint64_t flags = 0) {
        const char *given = name.empty() ? nullptr : name.c_str();
        return layer(px_model_dense, given, from, units, activation, flags);
    }

    px_model_summary summarize() const {
        auto summary = detail::sized<px_model_summary>();
        check(px_model_summarize(get(), &summary));
        return summary;
    }

    // Returns a view of one parameter, or of all parameters as a flat vector.
    View parameters(const char *name = nullptr) const {
        px_tensor view;
        check(px_model_parameters(get(), name, &view, nullptr));
        return view;
    }

    // Returns a copy of one parameter. Unlike a view, a copy does not slow down later calls.
    Tensor read_parameter(const std::string &name) const {
        const Node node = Node(get(), PX_NO_NODE).layer(px_model_find_node, name.c_str());
        Shape shape = node.shape();
        std::replace(shape.begin(), shape.end(), -1, 0);
        Tensor copy = Tensor::zeros(device_, shape, result_dtype());
        check(px_model_read_parameter(get(), name.c_str(), copy));
        return copy;
    }

    View gradient(const char *name = nullptr) const {
        px_tensor view;
        check(px_model_parameters(get(), name, nullptr, &view));
        return view;
    }

    void predict(const Views &inputs, const Views &outputs) const {
        check(
            px_model_predict(get(), inputs.data(), inputs.size(), outputs.data(), outputs.size()));
    }

    // Runs the model, and returns its first output. Float outputs are f64 for an f64 model, and f32
    // otherwise.
    Tensor predict(const Views &inputs) const {
        std::vector<Tensor> outputs = allocate_outputs(inputs);
        predict(inputs, outputs);
        return std::move(outputs.at(0));
    }

    px_evaluation evaluate(px_loss loss, const Views &inputs, const Views &targets) const {
        auto score = detail::sized<px_evaluation>();
        check(px_model_evaluate(get(), loss, inputs.data(), inputs.size(), targets.data(),
                                targets.size(), &score));
        return score;
    }

    ClassScores evaluate_classes(const Views &inputs, const View &targets) const {
        size_t count = 0;
        check(px_model_class_count(get(), &count));
        count = std::max<size_t>(count, 2);
        const std::vector<double> zeros(count);
        ClassScores scores{std::vector<int64_t>(count * count), zeros, zeros, zeros};
        check(px_model_evaluate_classes(get(), inputs.data(), inputs.size(), targets, count,
                                        scores.confusion.data(), scores.precision.data(),
                                        scores.recall.data(), scores.f1.data()));
        return scores;
    }

    // Runs one training step, and returns the loss before the update.
    double train_step(px_optimizer *optimizer, px_loss loss, const Views &inputs,
                      const Views &targets) {
        double value = 0;
        check(px_model_train_step(get(), optimizer, loss, inputs.data(), inputs.size(),
                                  targets.data(), targets.size(), &value));
        return value;
    }

    px_fit_progress fit(px_optimizer *optimizer, px_loss loss, const Views &inputs,
                        const Views &targets,
                        const px_fit_options &options = defaults(px_fit_options_init)) {
        auto result = detail::sized<px_fit_progress>();
        check(px_model_fit(get(), optimizer, loss, inputs.data(), inputs.size(), targets.data(),
                           targets.size(), &options, &result));
        return result;
    }

    // Trains the model, and reports to `progress(const px_fit_progress &)`, which returns void,
    // PX_OK or PX_STOP.
    template <class Progress>
    px_fit_progress fit(px_optimizer *optimizer, px_loss loss, const Views &inputs,
                        const Views &targets, px_fit_options options, Progress progress) {
        return fit(optimizer, loss, inputs, targets, reporting(options, progress));
    }

    // Trains the model on batches from `read(const px_batch &)`, which fills a batch and returns
    // void, PX_OK or PX_STOP. `inputs` and `targets` come from View::spec.
    template <class Read>
    px_fit_progress fit_batches(px_optimizer *optimizer, px_loss loss, const Views &inputs,
                                const Views &targets, Read read,
                                const px_fit_options &options = defaults(px_fit_options_init)) {
        const px_batch_callback run = [](void *user, const px_batch *batch) noexcept {
            return detail::call_back(*static_cast<Read *>(user), *batch);
        };
        auto result = detail::sized<px_fit_progress>();
        check(px_model_fit_batches(get(), optimizer, loss, inputs.data(), inputs.size(),
                                   targets.data(), targets.size(), run, &read, &options, &result));
        return result;
    }

    template <class Read, class Progress>
    px_fit_progress fit_batches(px_optimizer *optimizer, px_loss loss, const Views &inputs,
                                const Views &targets, Read read, const px_fit_options &options,
                                Progress progress) {
        return fit_batches(optimizer, loss, inputs, targets, std::move(read),
                           reporting(options, progress));
    }

    Continuation
    generate(const std::vector<int32_t> &prompt, size_t max_tokens,
             const px_generate_options &options = defaults(px_generate_options_init)) const {
        return generate(nullptr, prompt, max_tokens, options);
    }

    // Generates tokens, and passes each to `on_token(int32_t)`, which returns void, PX_OK or
    // PX_STOP.
    template <class OnToken>
    Continuation generate(const std::vector<int32_t> &prompt, size_t max_tokens,
                          px_generate_options options, OnToken on_token) const {
        options.on_token_user = &on_token;
        options.on_token = [](void *user, int32_t token) noexcept {
            return detail::call_back(*static_cast<OnToken *>(user), token);
        };
        return generate(prompt, max_tokens, options);
    }

    // Generates tokens and caches them in `state`, as px_model_continue does.
    Continuation
    generate(px_state *state, const std::vector<int32_t> &prompt, size_t max_tokens,
             const px_generate_options &options = defaults(px_generate_options_init)) const {
        return generate_batch(state, {prompt}, max_tokens, options).front();
    }

    // Generates replies to several prompts at once. `state` may be null.
    std::vector<Continuation>
    generate_batch(px_state *state, const std::vector<std::vector<int32_t>> &prompts,
                   size_t max_tokens,
                   px_generate_options options = defaults(px_generate_options_init)) const {
        std::vector<int32_t> tokens;
        std::vector<int64_t> lengths;
        for (const auto &prompt : prompts) {
            tokens.insert(tokens.end(), prompt.begin(), prompt.end());
            lengths.push_back(static_cast<int64_t>(prompt.size()));
        }
        std::vector<px_generation> results(prompts.size(), detail::sized<px_generation>());
        std::vector<Continuation> replies(prompts.size());
        auto receive = [&replies, given = options](const px_generation_event *event) {
            if (event->token >= 0) replies[event->sequence].tokens.push_back(event->token);
            replies[event->sequence].text.append(event->text, event->text_bytes);
            return given.on_event ? given.on_event(given.on_event_user, event) : PX_OK;
        };
        options.on_event_user = &receive;
        options.on_event = [](void *user, const px_generation_event *event) noexcept {
            return detail::call_back(*static_cast<decltype(receive) *>(user), event);
        };
        check(px_model_generate_batch(get(), state, tokens.data(), tokens.size(), lengths.data(),
                                      lengths.size(), max_tokens, &options, nullptr,
                                      results.data()));
        for (size_t i = 0; i < results.size(); i++) {
            static_cast<px_generation &>(replies[i]) = results[i];
        }
        return replies;
    }

    // Computes the relevance of the inputs, or of `nodes` if any are given. The field `nodes` of
    // the options must be null, because it has no count.
    Explained explain(const Views &inputs,
                      px_explain_options options = defaults(px_explain_options_init),
                      const std::vector<px_node> &nodes = {}) const {
        if (options.nodes != nullptr)
            throw Error(PX_ERROR_ARGUMENT, "explain: give the nodes as the third argument");
        Explained result;
        options.nodes = nodes.empty() ? nullptr : nodes.data();
        result.maps = nodes.empty()
                          ? allocate_maps(inputs.data(), inputs.size())
                          : allocate_maps(shapes_of(inputs, options.nodes, nodes.size()).data(),
                                          nodes.size());
        const auto rows = inputs.size() == 0 ? 0 : static_cast<size_t>(inputs.data()->shape[0]);
        result.samples.resize(rows, detail::sized<px_explanation>());
        const Views maps = result.maps;
        check(px_model_explain(get(), inputs.data(), inputs.size(), &options, maps.data(),
                               maps.size(), result.samples.data(), rows));
        return result;
    }

    // Explains a reply. The map and the samples have a row for each token after the prompt.
    Explained
    explain_reply(const Views &inputs, int64_t prompt_length,
                  const px_explain_options &options = defaults(px_explain_options_init)) const {
        px_tensor like = inputs.size() == 0 ? px_tensor{} : *inputs.data();
        const int64_t length = like.rank == 2 ? like.shape[1] : 0;
        like.shape[0] = prompt_length > 0 && prompt_length < length ? length - prompt_length : 0;
        Explained result;
        result.maps = allocate_maps(&like, 1);
        result.samples.resize(static_cast<size_t>(like.shape[0]), detail::sized<px_explanation>());
        check(px_model_explain_reply(get(), inputs.data(), inputs.size(), prompt_length, &options,
                                     Views(result.maps).data(), result.samples.data(),
                                     result.samples.size()));
        return result;
    }

    // Measures how faithful each sample's map is.
    std::vector<px_faithfulness>
    score_explanation(const Views &inputs, const View &relevance,
                      const px_explain_options &options = defaults(px_explain_options_init)) const {
        const auto rows = inputs.size() == 0 ? 0 : static_cast<size_t>(inputs.data()->shape[0]);
        std::vector<px_faithfulness> results(rows, detail::sized<px_faithfulness>());
        check(px_model_score_explanation(get(), inputs.data(), inputs.size(), &options,
                                         &relevance.get(), results.data(), rows));
        return results;
    }

    void write_report(const Views &inputs, const std::string &path,
                      const px_explain_options &options = defaults(px_explain_options_init),
                      const px_report_options &report = defaults(px_report_options_init)) const {
        check(px_model_write_report(get(), inputs.data(), inputs.size(), &options, &report,
                                    path.c_str()));
    }

  private:
    Model(px_model *model, px_device *device) noexcept : Handle(model), device_(device) {}

    template <class Progress>
    static px_fit_options reporting(px_fit_options options, Progress &progress) noexcept {
        options.progress_user = &progress;
        options.progress = [](void *user, const px_fit_progress *now) noexcept {
            return detail::call_back(*static_cast<Progress *>(user), *now);
        };
        return options;
    }

    px_dtype result_dtype() const {
        return summarize().dtype == PX_DTYPE_F64 ? PX_DTYPE_F64 : PX_DTYPE_F32;
    }

    // The result has one extra entry, so that its data pointer is never NULL.
    std::vector<px_tensor> shapes_of(const Views &inputs, const px_node *nodes,
                                     size_t count) const {
        std::vector<px_tensor> shapes(count + 1);
        check(px_model_infer_shapes(get(), inputs.data(), inputs.size(), nodes, count,
                                    shapes.data()));
        return shapes;
    }

    std::vector<Tensor> allocate_outputs(const Views &inputs) const {
        std::vector<Tensor> tensors(summarize().output_count);
        const std::vector<px_tensor> shapes = shapes_of(inputs, nullptr, tensors.size());
        for (size_t index = 0; index < tensors.size(); index++) {
            const px_dtype own = shapes[index].dtype;
            tensors[index] = Tensor::zeros(device_, View(shapes[index]).shape(),
                                           detail::is_float(own) ? result_dtype() : own);
        }
        return tensors;
    }

    std::vector<Tensor> allocate_maps(const px_tensor *likes, size_t count) const {
        std::vector<Tensor> tensors(count);
        for (size_t i = 0; i < count; i++)
            tensors[i] = Tensor::zeros(device_, View(likes[i]).shape(), result_dtype());
        return tensors;
    }

    px_device *device_;
};

// A px_op_definition made of lambdas, which report a failure by throwing. Only `forward` is
// required.
struct CustomOp {
    using Pass = std::function<void(const px_op_operands &)>;

    size_t input_count = 1;
    size_t output_count = 1;
    std::function<void(const px_tensor *inputs, px_tensor *outputs)> shape;
    Pass forward;
    Pass backward;
    Pass relevance;
};

namespace detail {

template <CustomOp::Pass CustomOp::*Member> px_op_callback pass_of(const CustomOp &op) noexcept {
    if (!(op.*Member)) return nullptr;
    return [](void *user, const px_op_operands *operands) noexcept {
        return call_back(static_cast<CustomOp *>(user)->*Member, *operands);
    };
}

} // namespace detail

// Registers a custom op. Its lambdas are destroyed once the op has been unregistered and no model
// uses it.
inline void register_op(const std::string &name, px_device_kind kind, px_dtype dtype, CustomOp op) {
    auto kept = std::make_unique<CustomOp>(std::move(op));
    auto definition = detail::sized<px_op_definition>();
    definition.input_count = kept->input_count;
    definition.output_count = kept->output_count;
    if (kept->shape) {
        definition.shape = [](void *user, const px_tensor *inputs, px_tensor *outputs) noexcept {
            return detail::call_back(static_cast<CustomOp *>(user)->shape, inputs, outputs);
        };
    }
    definition.forward = detail::pass_of<&CustomOp::forward>(*kept);
    definition.backward = detail::pass_of<&CustomOp::backward>(*kept);
    definition.relevance = detail::pass_of<&CustomOp::relevance>(*kept);
    definition.release = [](void *user) noexcept { delete static_cast<CustomOp *>(user); };
    definition.user = kept.get();
    check(px_op_register(name.c_str(), kind, dtype, &definition));
    std::ignore = kept.release();
}

} // namespace pulsatrix

#endif
