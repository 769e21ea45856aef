/*
 * Pulsatrix trains, runs and explains neural networks. cbindgen generates this header, and
 * `make header` renews it. Types come first, then their constants, then the functions.
 *
 * Unless a declaration says otherwise:
 * - A call returns PX_OK or an error status, which px_last_error() describes. A function that is said
 *   to return anything else stores it through an output pointer, usually `out`. A call whose
 *   arguments are rejected writes nothing.
 * - Pointers must not be NULL, and the library does not keep them after the call. A NULL pointer to
 *   options selects the defaults.
 * - An op's tensors must belong to its device, and may have any strides. Its outputs have the dtype
 *   and shape of its inputs, and must not overlap any other operand. If an op supports in-place
 *   operation, or an output may overwrite an input, the output may be exactly the same view as the input.
 * - "Float" means f32, f64, f16 or bf16. "Half precision" means f16 or bf16, which are computed in f32.
 * - A negative axis counts from the end.
 * - An array comes with its count, and may be NULL if the count is 0. Text is UTF-8.
 * - Initialize a struct of options with its _init function. In a struct that receives results, set
 *   struct_size before the call.
 * - Later versions may add constants, flags and fields. Do not set a flag that this header does not name.
 */

#ifndef PULSATRIX_H
#define PULSATRIX_H

#include <stddef.h>
#include <stdint.h>

// Defined by dlpack.h, which may be included before or after this header.
struct DLManagedTensorVersioned;

// The version of this header. A library is compatible with programs that were built for the same
// major version and for the same or an earlier minor version.
#define PX_VERSION_MAJOR 0

#define PX_VERSION_MINOR 2

#define PX_VERSION_PATCH 0

// A flag of px_device_options: a GPU device runs on the caller's `stream`, and in that stream's
// context.
#define PX_OPEN_ADOPT_STREAM 1

// A flag of px_device_options: a GPU device uses the built-in kernels instead of cuBLASLt, cuDNN or
// hipBLAS, which is slower.
#define PX_OPEN_OWN_GEMM 2

// The safety margin of px_device_has_free_memory: 256 MiB.
#define PX_DEVICE_MEMORY_MARGIN 268435456

// A flag of px_buffer_wrap: the buffer cannot be used as an output.
#define PX_BUFFER_READ_ONLY 1

// The maximum number of axes of a tensor.
#define PX_MAX_RANK 8

// A flag of px_tensor: the field `strides` is valid. Without this flag the elements are contiguous,
// in row-major order.
#define PX_TENSOR_STRIDED 1

// An `axis` of px_reduce that reduces all axes, as if the tensor were flattened in row-major order.
#define PX_ALL_AXES 2147483647

// A flag of px_rope: rotates in the opposite direction, which also computes the backward pass.
#define PX_ROPE_INVERSE 1

// A pooling flag: the output size is rounded up, as with PyTorch's ceil_mode.
#define PX_POOLING_ROUND_UP 1

// A pooling flag: the padding does not count toward an average.
#define PX_POOLING_SKIP_PADDING 2

// A flag of px_decoder_push: these are the last tokens, so no text is held back. Later tokens begin
// a new text.
#define PX_DECODER_END 1

// The target class that a model's cross entropy ignores, as in PyTorch.
#define PX_IGNORE_INDEX -100

// A flag of px_lrp_bilinear: the product is a matrix product. `a` has shape (..., m, k), and `b`
// has shape (..., k, n) with the same leading axes.
#define PX_LRP_MATRIX_PRODUCT 1

// The cost of a cell that cannot reach any target at a lower cost. It equals INT32_MAX / 4.
#define PX_FIELD_INF 536870911

// A flag of px_model_options: turns off the fusion of several layers into one kernel. The model
// runs more slowly, but a profile then shows the ops of each layer. Clones keep the flag, but
// checkpoints do not.
#define PX_MODEL_NO_FUSION 1

// A flag of layers that have a bias by default: the layer is created without the bias.
#define PX_LAYER_NO_BIAS 1

// A flag of passes that compute gradients: layers behave as in a prediction, so dropout is off and
// batch norm uses its running statistics.
#define PX_PASS_INFERENCE 1

// A flag of px_generate_options: generation does not stop at end-of-text tokens.
#define PX_GENERATE_IGNORE_END 1

// A flag of px_generate_options: the prompt is appended to the tokens in the state, and may be
// empty.
#define PX_GENERATE_APPEND 2

// A `target` of px_explain_options that selects the class with the largest output. As a `contrast`,
// it selects the class with the largest output other than the target.
#define PX_CLASS_TOP -1

// A `contrast` of px_explain_options that means no contrast class.
#define PX_CLASS_NONE -2

// A flag of px_heatmap_options: each original image is also shown, to the left of its heat map.
#define PX_HEATMAP_SHOW_IMAGES 1

// A `header_line` of px_table_options for a file without a header. The columns are then named
// "column1", "column2" and so on.
#define PX_TABLE_NO_HEADER -1

// A flag of px_weights_options: a parameter that is missing from the file keeps its values.
#define PX_WEIGHTS_ALLOW_MISSING 1

// A flag of px_weights_options: an entry of the file that matches no parameter is skipped.
#define PX_WEIGHTS_ALLOW_UNEXPECTED 2

// A flag of px_pretrained_options: no weights are read, and the model is initialized randomly.
#define PX_PRETRAINED_FROM_SCRATCH 1

// A flag of px_pretrained_options: all dropout rates are 0.
#define PX_PRETRAINED_NO_DROPOUT 2

// A flag of px_pretrained_options: a setting in config.json that transformers or timm would apply,
// but that this library does not implement, is ignored instead of being an error. The results may
// then differ from those of transformers or timm.
#define PX_PRETRAINED_IGNORE_UNKNOWN 4

// A flag of px_pretrained_options: the weight files are memory-mapped instead of read, which saves
// a copy. If a file is truncated during the call, the operating system terminates the process.
#define PX_PRETRAINED_MAP_WEIGHTS 8

// A flag of px_pretrained_options: on the CPU, a weight that is stored in the model's dtype and
// layout stays in its memory-mapped file. Loading then copies nothing, and processes share the
// memory. Training never changes the file. Nothing else may rewrite the file in place while the
// model exists, because the operating system terminates a process whose mapped file is truncated.
// Replacing the file, as saving does, or deleting it is safe.
#define PX_PRETRAINED_KEEP_MAPPED 16

// A flag of px_pretrained_options: the new head from `classes` classifies each token instead of the
// whole text, as in named entity recognition.
#define PX_PRETRAINED_CLASSIFY_TOKENS 32

// A flag of px_tokenizer_encode and px_tokenizer_decode. Encoding then adds no special tokens, such
// as a beginning-of-text token, and decoding skips special tokens.
#define PX_TOKENIZER_NO_SPECIAL 1

// A flag of px_tokenizer_encode: text that spells a control token, such as "<|im_end|>", is encoded
// as that token. Use it only for text that you wrote yourself, such as the markup around chat
// messages.
#define PX_TOKENIZER_PARSE_SPECIAL 2

// A handle for matrix and vector products on one device, with a fixed math mode.
typedef struct px_blas px_blas;

// A block of memory that belongs to one device.
typedef struct px_buffer px_buffer;

// The connection between the ranks of a data-parallel job. pulsatrix_mpi.h creates one from an MPI
// communicator. After one transfer has failed, every later transfer fails with PX_ERROR_STATE.
typedef struct px_collective px_collective;

// A streaming decoder, which converts tokens to text as they arrive, in whole UTF-8 characters.
typedef struct px_decoder px_decoder;

// A compute device: one ordered queue of work, with its own thread pool or GPU stream. Any thread
// may use a device, and concurrent calls run one at a time.
typedef struct px_device px_device;

// A graph of layers and its parameters, on one device. Each parameter is initialized by the first
// call that needs it. You can add layers and change the outputs even after a model has been used or
// loaded, and it keeps its existing parameters. Any thread may use a model, and concurrent calls
// run one at a time.
typedef struct px_model px_model;

// An optimization method and its state. An optimizer is bound to the set of parameters that it is
// first used with.
typedef struct px_optimizer px_optimizer;

// An immutable record of the ops that a device ran between px_profile_start and px_profile_stop.
typedef struct px_profile px_profile;

// A model's cache for a batch of sequences that it processes in chunks: the states of its recurrent
// layers, and the keys and values of its attention. One model can be used with any number of
// states.
typedef struct px_state px_state;

// An immutable description of a file that px_table_load has read, with the names and classes of its
// columns.
typedef struct px_table px_table;

// A tokenizer, which converts text to token ids and back. It is immutable, so threads can use it
// concurrently without locking.
typedef struct px_tokenizer px_tokenizer;

// The result of a call: PX_OK or a PX_ERROR_ constant.
typedef int32_t px_status;

// The severity of a log message: a PX_LOG_ constant.
typedef uint32_t px_log_level;

// Receives a log message. The callback may run on any thread, and must not call the library.
// `message` is valid until the callback returns.
typedef void (*px_log_callback)(void *user, px_log_level level, const char *message);

// The CPU's vector instruction set: a PX_SIMD_ constant. Results may differ in the last bits
// between levels.
typedef uint32_t px_simd_level;

// Where a buffer's memory is: a PX_MEMORY_ constant. On a CPU device, all kinds are ordinary
// memory.
typedef uint32_t px_memory_kind;

// Allocates `bytes` bytes with the given `alignment`, and stores their address in `*out`. `bytes`
// is never 0.
typedef px_status (*px_allocate_callback)(void *user,
                                          px_memory_kind kind,
                                          size_t bytes,
                                          size_t alignment,
                                          void **out);

// Frees memory that the allocate callback returned. The callback may run on any thread, and after
// the device's handle has been freed.
typedef void (*px_deallocate_callback)(void *user, px_memory_kind kind, void *data, size_t bytes);

// The options for opening a device.
typedef struct px_device_options {
    size_t struct_size;
    // The number of CPU threads, including the calling thread, up to 1024. A value of 0 uses
    // PULSATRIX_NUM_THREADS if that is set, and otherwise the number of cores available to the
    // process. Default: 0.
    uint32_t threads;
    // The CPU's vector instruction set. Opening the device fails with PX_ERROR_UNSUPPORTED if the
    // processor lacks it. Default: PX_SIMD_AUTO.
    px_simd_level simd;
    // A custom allocator for buffers, parameters, optimizer state and arenas. The kernels'
    // workspace always comes from the system. Set both `allocate` and `deallocate`, or neither.
    // Default: NULL.
    px_allocate_callback allocate;
    // Frees the memory from `allocate`. Default: NULL.
    px_deallocate_callback deallocate;
    // The `user` argument of `allocate` and `deallocate`. Default: NULL.
    void *allocator_user;
    // A combination of PX_OPEN_ flags. Default: 0.
    uint64_t flags;
    // The CUstream or hipStream_t to use with PX_OPEN_ADOPT_STREAM, where NULL means the default
    // stream. The stream must outlive the device and all objects created on it. The library never
    // destroys it. Default: NULL.
    void *stream;
} px_device_options;

// Statistics on all memory that a device has allocated, including workspace. Wrapped memory is not
// counted.
typedef struct px_memory_stats {
    // The caller sets this to the size of the struct.
    size_t struct_size;
    uint64_t bytes_in_use;
    uint64_t peak_bytes;
    uint64_t allocations;
    uint64_t releases;
} px_memory_stats;

// The back end of a device: a PX_DEVICE_ constant.
typedef uint32_t px_device_kind;

// A boolean, which is 0 or 1. Any other value is an error.
typedef uint32_t px_bool;

// The state of a back end on this machine.
typedef struct px_backend_properties {
    // The caller sets this to the size of the struct.
    size_t struct_size;
    // Whether this build of the library includes the back end.
    px_bool compiled;
    // Whether the back end's driver, compiler and BLAS library can be loaded.
    px_bool loads;
    // The driver's version in the vendor's encoding, such as 12040 for CUDA 12.4. It is 0 for back
    // ends other than CUDA and HIP, and for a back end that does not load.
    uint32_t driver_version;
    // The runtime's version, encoded like `driver_version`.
    uint32_t runtime_version;
    // If the back end does not load, the reason and what to install.
    char reason[512];
} px_backend_properties;

// The description of a device.
typedef struct px_device_properties {
    // The caller sets this to the size of the struct.
    size_t struct_size;
    px_device_kind kind;
    uint32_t index;
    // The name to pass to px_device_open, such as "cuda:0".
    char id[24];
    char name[256];
    // The device's UUID: "GPU-" and 32 hexadecimal digits in five groups. It is empty except on
    // CUDA and HIP.
    char uuid[48];
    // The total memory in bytes, or 0 if the system does not report it.
    uint64_t total_memory;
    // The free memory in bytes, or 0 if the system does not report it.
    uint64_t free_memory;
    // A bit mask with the bit `1 << dtype` set for each dtype that the device can store.
    // px_op_supported tells which dtypes an op can compute on.
    uint64_t dtypes;
    // The maximum number of threads in a GPU block, or 0 for the CPU.
    uint32_t threads_per_block;
    // The major number of a CUDA or HIP GPU's compute capability, or 0 for other devices.
    uint32_t compute_major;
    // The minor number of a CUDA or HIP GPU's compute capability, or 0 for other devices.
    uint32_t compute_minor;
    // The number of CPU threads, or 0 for a GPU.
    uint32_t threads;
    // The CPU's vector instruction set. For a GPU it is PX_SIMD_AUTO.
    px_simd_level simd;
    uint32_t reserved;
} px_device_properties;

// How px_device_best ranks devices: a PX_BEST_ constant.
typedef uint32_t px_device_criterion;

// Tells the caller that the library no longer needs a resource that it was given. The callback runs
// once, on any thread.
typedef void (*px_release_callback)(void *user);

// The element type of a tensor: a PX_DTYPE_ constant.
typedef uint32_t px_dtype;

// A view of a buffer. The caller owns the struct and may fill or change it freely, because each
// call copies and validates it.
typedef struct px_tensor {
    struct px_buffer *buffer;
    // The position of the first element in the buffer, in bytes. The element must be aligned to its
    // size.
    uint64_t offset;
    px_dtype dtype;
    // The number of axes, from 0 to PX_MAX_RANK.
    uint32_t rank;
    // Either 0 or PX_TENSOR_STRIDED.
    uint64_t flags;
    int64_t shape[8];
    // The stride of each axis, in elements. Strides must not be negative.
    int64_t strides[8];
} px_tensor;

// A number, created by px_scalar_f64, px_scalar_i64 or px_scalar_u64. With a float tensor, the
// number is rounded to the tensor's dtype. With an integer or bool tensor, that dtype must
// represent it exactly.
typedef struct px_scalar {
    // The type of the value in `bits`: f64, i64 or u64.
    px_dtype dtype;
    // Reserved. Must be 0.
    uint32_t reserved;
    uint64_t bits;
} px_scalar;

// An elementwise function of one tensor: a PX_UNARY_ constant. All of them accept floats, and those
// that accept other dtypes say so.
typedef uint32_t px_unary_op;

// How a backward op writes its outputs: PX_OVERWRITE or PX_ACCUMULATE.
typedef uint32_t px_write_mode;

// An elementwise function of two tensors: a PX_BINARY_ constant. All of them accept floats. All
// except the power also accept integers, which wrap around on overflow.
typedef uint32_t px_binary_op;

// An elementwise comparison: a PX_COMPARE_ constant.
typedef uint32_t px_compare_op;

// A reduction: a PX_REDUCE_ constant.
typedef uint32_t px_reduce_op;

// The precision of matrix products: a PX_MATH_ constant.
typedef uint32_t px_math_mode;

// The options of a new BLAS handle.
typedef struct px_blas_options {
    size_t struct_size;
    // The precision of matrix products. Default: PX_MATH_EXACT.
    px_math_mode math_mode;
    // Reserved. Must be 0.
    uint32_t reserved;
} px_blas_options;

// Which two of the `n` rotated channels form pair `i` of a rotary embedding: a PX_PAIRING_
// constant.
typedef uint32_t px_pairing;

// The options of a rotary position embedding.
typedef struct px_rope_options {
    size_t struct_size;
    // Which channels are rotated together. Default: PX_PAIRING_HALVES.
    px_pairing pairing;
    // Reserved. Must be 0.
    uint32_t reserved;
    // The number `n` of leading channels that are rotated in each head. It must be even, and 0
    // means all channels. Default: 0.
    int64_t channels;
    // The base of the frequencies: pair `i` rotates by `theta^(-2 i / n)` radians per position.
    // Default: 10000.
    double theta;
    // A factor by which the frequencies are divided, to extend the context. Default: 1.
    double stretch;
    // Llama 3's frequency scaling, which is off if both wavelengths are 0. Pairs whose wavelength,
    // in positions, is below `short_wavelength` are not stretched. Default: 0.
    double short_wavelength;
    // Pairs whose wavelength is above `long_wavelength` are fully stretched. Between the two
    // wavelengths, the stretched and the original frequency are blended, with a weight that is
    // linear in the original frequency. Default: 0.
    double long_wavelength;
    // YaRN's frequency scaling, which is off if both ends of the ramp are 0. Pairs with an index up
    // to `ramp_start` are not stretched. Default: 0.
    double ramp_start;
    // Pairs with an index from `ramp_end` on are fully stretched. Between the two ends, the
    // stretched and the original frequency are blended, with a weight that is linear in the pair's
    // index. Default: 0.
    double ramp_end;
} px_rope_options;

// The options of scaled dot-product attention.
typedef struct px_attention_options {
    size_t struct_size;
    // The factor on the attention scores, where 0 means `1 / sqrt(channels)`. Default: 0.
    double scale;
    // The dropout rate of the attention weights. Default: 0.
    double dropout;
    // The seed of the dropout's random stream (seed, stage, item). The mask is the one that
    // px_dropout draws for the tensor of attention weights with a `first` of 0. An attention layer
    // uses its model's stream instead. Default: 0.
    uint64_t seed;
    // The item of the dropout's random stream. Default: 0.
    uint64_t item;
    // The stage of the dropout's random stream. Default: 0.
    uint32_t stage;
    // Whether to apply a causal mask. Query `t` then attends to the keys up to
    // `t + keys - queries`, so the last query attends to all keys. Default: 0.
    px_bool causal;
    // The size of a sliding window: a causal query attends only to the last `window` of the keys
    // that the causal mask allows. A value of 0 means no window. Default: 0.
    int64_t window;
} px_attention_options;

// A window that slides over images of shape (batch, channels, height, width). Each field has an
// entry for the height and then one for the width. Along each axis, the output has `(size + 2 *
// padding - dilation * (kernel - 1) - 1) / stride + 1` positions.
typedef struct px_window_options {
    size_t struct_size;
    // The size of the window. In a call that takes a weight, 0 means the weight's kernel size.
    // Default: 0.
    int64_t kernel[2];
    // The step between windows. A value of 0 means 1, or in pooling the kernel size. Default: 0.
    int64_t stride[2];
    // The padding on each of the two sides. Default: 0.
    int64_t padding[2];
    // The spacing between the kernel's elements. Default: 1.
    int64_t dilation[2];
} px_window_options;

// A kind of pooling: a PX_POOL_ constant.
typedef uint32_t px_pool_op;

// The options of px_tokenizer_encode_chat.
typedef struct px_chat_options {
    size_t struct_size;
    // Whether to end the tokens with the start of the model's reply. Set it to 0 for a finished
    // conversation, as in training. Default: 1.
    px_bool add_generation_prompt;
    // Whether to leave the last message open, so that the model continues it. This overrides
    // `add_generation_prompt`. Default: 0.
    px_bool continue_final_message;
    // A Jinja template to use in place of the tokenizer's own. Default: NULL.
    const char *chat_template;
    // A JSON object with more variables for the template, such as "tools" or "enable_thinking".
    // Default: NULL.
    const char *variables;
} px_chat_options;

// A kind of recurrent cell: a PX_CELL_ constant.
typedef uint32_t px_cell;

// A rule of layer-wise relevance propagation (LRP): a PX_LRP_RULE_ constant. It decides how a dense
// layer or a convolution distributes an output's relevance among its inputs. Each input has a term,
// and its share is that term divided by the stabilized sum of all terms and a part of the bias.
typedef uint32_t px_lrp_rule;

// An LRP rule and its settings.
typedef struct px_lrp_options {
    size_t struct_size;
    // The rule to apply. Default: PX_LRP_RULE_EPSILON.
    px_lrp_rule rule;
    // Whether to leave the bias out of the sums, so that it absorbs no relevance. Default: 0.
    px_bool ignore_bias;
    // The stabilizer of the divisions. Default: 1e-6.
    double eps;
    // The gamma of the gamma rule, which must be at least 0. Default: 0.25.
    double gamma;
    // The alpha of the alpha-beta rule. `alpha - beta` must be 1. Default: 2.
    double alpha;
    // The beta of the alpha-beta rule, which must be at least 0. Default: 1.
    double beta;
    // The lower bound of the input. The box rule rejects NaN, so it requires both bounds to be set.
    // Default: NaN.
    double low;
    // The upper bound of the input. Default: NaN.
    double high;
    // A float tensor of lower bounds that broadcasts to the input, and replaces `low`.
    // Default: NULL.
    const struct px_tensor *lows;
    // A float tensor of upper bounds that broadcasts to the input, and replaces `high`.
    // Default: NULL.
    const struct px_tensor *highs;
} px_lrp_options;

// The sign that a gating element must have for relevance to pass: a PX_LRP_GATE_ constant.
typedef uint32_t px_lrp_gate;

// One of the formats in which GGUF files store weights: a PX_QUANTIZATION_ constant. A format
// stores blocks of consecutive weights of a row. Blocks have 256 weights in the formats that end in
// K, and 32 in the others.
typedef uint32_t px_quantization;

// The options of px_dqn_loss, px_policy_gradient_loss and px_ppo_loss. Each function validates all
// fields, and uses only those that apply to it.
typedef struct px_rl_loss_options {
    size_t struct_size;
    // The threshold of DQN's Huber loss. If it is 0, an error `e` costs `e^2`. Otherwise the error
    // costs `e^2 / 2` up to this magnitude, and `huber_delta * (|e| - huber_delta / 2)` beyond it.
    // Default: 0.
    double huber_delta;
    // The lower bound to which PPO clips the probability ratio, from 0 to 1. Default: 0.8.
    double clip_lower;
    // The upper bound to which PPO clips the probability ratio. It must be finite and at least 1.
    // Default: 1.2.
    double clip_upper;
    // The weight of the entropy bonus. This value times the entropy of a row's distribution is
    // subtracted from that row's policy loss. Default: 0.
    double entropy_bonus;
    // Whether to normalize a policy's returns or advantages to `(x - mean) / (deviation + 1e-8)`
    // over the rows of the call. The deviation comes from the unbiased variance. A single row is
    // left unchanged. Default: 0.
    px_bool normalize;
    // Reserved. Must be 0.
    uint32_t reserved;
} px_rl_loss_options;

// A fuzzy logic operation on truth values from 0 to 1: a PX_LOGIC_ constant.
typedef uint32_t px_logic_op;

// The t-norm that defines "and" and "or" for values between 0 and 1: a PX_T_NORM_ constant.
typedef uint32_t px_t_norm;

// The totals over all calls of one op with the same operand dtypes and shapes. The strings are
// meant for display, may differ between versions, and are valid as long as the profile is.
typedef struct px_profile_row {
    // The caller sets this to the size of the struct.
    size_t struct_size;
    const char *op;
    const char *operands;
    uint64_t calls;
    double seconds;
    // The nominal number of multiplications and additions of a matrix product, convolution,
    // attention or recurrent layer. It is 0 for other ops.
    double flops;
    // The size of the operands in bytes, with each operand counted once per call.
    double bytes;
} px_profile_row;

// Sets `rank` and `shape` of each of `outputs` from those of `inputs`, or returns an error to
// reject the inputs. The tensors have no buffers. Each output starts as a copy of the first input.
typedef px_status (*px_op_shape_callback)(void *user,
                                          const struct px_tensor *inputs,
                                          struct px_tensor *outputs);

// The operands of a custom op's callback. The handles are borrowed for the duration of the
// callback: you may use them with any op, but must not free them. In a model, the tensors are
// contiguous, and the layer's parameters come after its inputs. Later versions may add fields at
// the end.
typedef struct px_op_operands {
    size_t struct_size;
    struct px_device *device;
    size_t input_count;
    size_t output_count;
    const struct px_tensor *inputs;
    // The op's outputs. The forward pass writes all of them, and the other passes read them.
    const struct px_tensor *outputs;
    // The gradients of the outputs, or their relevance in a relevance pass. NULL in the forward
    // pass.
    const struct px_tensor *output_gradients;
    // The gradients of the inputs, or their relevance in a relevance pass. The callback must
    // overwrite each one whose `buffer` is not NULL. NULL in the forward pass.
    const struct px_tensor *input_gradients;
} px_op_operands;

// Runs the forward, backward or relevance pass of a custom op.
typedef px_status (*px_op_callback)(void *user, const struct px_op_operands *operands);

// The definition of a custom op. Zero the struct and set `struct_size` before you fill it in. The
// callbacks run on the thread that calls the op or the model, so they may run concurrently if
// several threads do that.
typedef struct px_op_definition {
    size_t struct_size;
    // The number of inputs, from 1 to 8, including a layer's parameters.
    size_t input_count;
    // The number of outputs, from 1 to 8. An op that is used as a layer has one output.
    size_t output_count;
    // Infers the shapes of the outputs. May be NULL if every output has the shape of the first
    // input.
    px_op_shape_callback shape;
    // Computes the outputs.
    px_op_callback forward;
    // Computes the gradients of the inputs. May be NULL if no gradient has to pass through the op.
    px_op_callback backward;
    // Distributes the output's relevance among the inputs. May be NULL if no relevance has to pass
    // through the op.
    px_op_callback relevance;
    // Runs once the op has been unregistered and no model uses it. It never runs if registration
    // fails. May be NULL.
    px_release_callback release;
    // The `user` argument of all callbacks.
    void *user;
} px_op_definition;

// The precision in which a model computes: a PX_PRECISION_ constant. All but full precision require
// f32 parameters. The parameters and their gradient then stay in f32.
typedef uint32_t px_precision;

// The options of a new model.
typedef struct px_model_options {
    size_t struct_size;
    // The seed for the initial weights, the shuffling and the dropout masks. Default: 0.
    uint64_t seed;
    // The float dtype of the parameters. The activations have this dtype too, unless `precision`
    // says otherwise. Default: PX_DTYPE_F32.
    px_dtype dtype;
    // The precision in which the model computes. Default: PX_PRECISION_FULL.
    px_precision precision;
    // Either 0 or PX_MODEL_NO_FUSION. Default: 0.
    uint64_t flags;
} px_model_options;

// The sizes and counters of a model.
typedef struct px_model_summary {
    // The caller sets this to the size of the struct.
    size_t struct_size;
    px_dtype dtype;
    px_precision precision;
    size_t input_count;
    size_t output_count;
    // The number of named parameter tensors, which px_model_parameter_name lists.
    size_t parameter_count;
    // The total number of elements in all parameters, which is the length of the flat parameter
    // vector.
    size_t weight_count;
    // The number of execution plans compiled so far. A plan is compiled for each new combination of
    // pass and shapes, and again if it was evicted from the cache.
    uint64_t plans_compiled;
    // The current loss scale with PX_PRECISION_F16, and 1 otherwise.
    double loss_scale;
    // The number of updates that loss scaling has skipped.
    uint64_t skipped_steps;
} px_model_summary;

// A value in a model's graph. Each function that adds a layer stores the layer's result node in
// `out`, which may be NULL. Any number of later layers may use a node as an input.
typedef uint32_t px_node;

// How px_model_pad fills the padding: a PX_PAD_ constant. Each constant shows the result for
// `a b c`.
typedef uint32_t px_pad_mode;

// The options of px_model_resize. Set at most one of `size`, `scale` and `like`. If none is set,
// the size is doubled.
typedef struct px_resize_options {
    size_t struct_size;
    // The new height and width. For a 1D input, the first entry is the new length. Default: 0.
    int64_t size[2];
    // A factor by which the size is multiplied. The product is rounded down. Default: 0.
    double scale;
    // A node whose height and width the result gets, such as a U-Net's skip connection.
    // Default: PX_NO_NODE.
    px_node like;
    // Whether to align the centres of the corner pixels, instead of their outer corners. It cannot
    // be used with PX_RESIZE_NEAREST. Default: 0.
    px_bool align_corners;
} px_resize_options;

// How px_model_resize interpolates: a PX_RESIZE_ constant.
typedef uint32_t px_resize_mode;

// The options of px_model_recurrent.
typedef struct px_recurrent_options {
    size_t struct_size;
    // The number of stacked layers. Default: 1.
    int64_t layers;
    // Whether each layer also runs in reverse, and concatenates the results of both directions.
    // Default: 0.
    px_bool bidirectional;
    // A node from px_model_lengths, or PX_NO_NODE if every sample has the full length.
    // Default: PX_NO_NODE.
    px_node lengths;
    // The dropout rate between the layers, in training. Default: 0.
    double dropout;
    // Either 0 or PX_LAYER_NO_BIAS. Default: 0.
    uint64_t flags;
} px_recurrent_options;

// The options of px_model_mamba_block.
typedef struct px_mamba_options {
    size_t struct_size;
    // The number of channels in the scan, where 0 means twice the input's channels. Default: 0.
    int64_t inner_channels;
    // The number of states for each channel of the scan, up to 256. Default: 16.
    int64_t states;
    // The kernel size of the convolution, up to 256. Default: 4.
    int64_t kernel;
    // The rank of the projection that computes the step sizes, where 0 means a sixteenth of the
    // input's channels, rounded up. Default: 0.
    int64_t step_rank;
    // The smallest initial step size. The channels' initial step sizes are spaced evenly on a log
    // scale from `min_step` to `max_step`. A channel remembers about `1 / step` positions.
    // Default: 0.001.
    double min_step;
    // The largest initial step size. Default: 0.1.
    double max_step;
    // The epsilon of the RMS norm. Default: 1e-5.
    double eps;
} px_mamba_options;

// The options of px_model_rwkv_block.
typedef struct px_rwkv_options {
    size_t struct_size;
    // The number of channels in the time mixing, where 0 means the input's channels. Default: 0.
    int64_t attention_channels;
    // The number of channels in the channel mixing, where 0 means four times the input's channels.
    // Default: 0.
    int64_t hidden_channels;
    // The epsilon of the layer norms. Default: 1e-5.
    double eps;
    // The index of this block in its stack, which determines the initial decays and mixes.
    // Default: 0.
    int64_t block;
    // The number of blocks in the stack. Default: 1.
    int64_t blocks;
} px_rwkv_options;

// An optimization method: a PX_OPTIMIZER_ constant.
typedef uint32_t px_optimizer_method;

// The line search of L-BFGS: a PX_LINE_SEARCH_ constant.
typedef uint32_t px_line_search;

// The options of a new optimizer.
typedef struct px_optimizer_options {
    size_t struct_size;
    // The optimization method, which px_optimizer_options_init sets.
    px_optimizer_method method;
    // The line search of L-BFGS. Default: PX_LINE_SEARCH_ARMIJO.
    px_line_search line_search;
    // The learning rate, before any schedule. Default: 0.001 for Adam and AdamW, and 0.01
    // otherwise.
    double learning_rate;
    // The momentum of GD and SGD. Default: 0.9.
    double momentum;
    // The decay rate of the first moment in Adam and AdamW. Default: 0.9.
    double beta1;
    // The decay rate of the second moment in Adam and AdamW. Default: 0.999.
    double beta2;
    // The term that Adam and AdamW add to the denominator. Default: 1e-8.
    double eps;
    // The weight decay. AdamW shrinks the weights by the fraction `rate * weight_decay`, and the
    // other methods add `weight_decay * w` to the gradient. Default: 0.01 for AdamW, and 0
    // otherwise.
    double weight_decay;
    // A gradient with a larger norm is scaled down to this norm. A value of 0 turns clipping off.
    // Default: 0.
    double max_gradient_norm;
    // The number of gradients that are averaged for each update. A model's gradients are weighted
    // by their number of rows, or of targets that are not ignored, so the update equals that of one
    // large batch. Default: 1.
    uint64_t accumulation_steps;
    // The number of updates in the linear warm-up. Update `t`, counted from 1, uses the fraction
    // `t / warmup_steps` of the learning rate, until that fraction reaches 1. Default: 0.
    uint64_t warmup_steps;
    // The number of updates, after the warm-up, over which the learning rate falls along a cosine
    // to `min_learning_rate`, where it then stays. A value of 0 turns this schedule off. Once a
    // schedule has brought the rate to 0, any further fit, minimization or training step of a model
    // fails with PX_ERROR_STATE. Default: 0.
    uint64_t cosine_steps;
    // The learning rate at the end of the cosine schedule. Default: 0.
    double min_learning_rate;
    // The number of epochs between multiplications of the learning rate by `decay_factor`. A value
    // of 0 turns this schedule off. Default: 0.
    uint64_t decay_epochs;
    // The factor by which the learning rate is multiplied every `decay_epochs` epochs.
    // Default: 0.1.
    double decay_factor;
    // The number of correction pairs that L-BFGS keeps, from 1 to 1024. Default: 16.
    uint64_t history_size;
} px_optimizer_options;

// The progress of an optimizer.
typedef struct px_optimizer_summary {
    // The caller sets this to the size of the struct.
    size_t struct_size;
    // The number of updates applied.
    uint64_t steps;
    // The number of epochs finished.
    uint64_t epochs;
    // The learning rate of the next update, with the schedules applied.
    double learning_rate;
} px_optimizer_summary;

// One entry in the history of a minimization.
typedef struct px_iteration {
    // The caller sets this to the size of the struct in the first entry of an array, and it applies
    // to all.
    size_t struct_size;
    double loss;
    double gradient_norm;
    // The time since the call began.
    double seconds;
} px_iteration;

// The options of px_optimizer_minimize.
typedef struct px_minimize_options {
    size_t struct_size;
    // The maximum number of iterations. Default: 1000.
    uint64_t max_iterations;
    // The maximum number of evaluations of the objective, where 0 means no limit. Default: 0.
    uint64_t max_evaluations;
    // The minimization stops when the gradient's norm is at most this value. Default: 1e-7.
    double gradient_tolerance;
    // The minimization stops when an iteration changes the loss by less than this fraction of the
    // loss. Default: 0.
    double loss_tolerance;
    // An array of `history_capacity` entries that receives the starting point and then each
    // iteration. Default: NULL.
    struct px_iteration *history;
    size_t history_capacity;
} px_minimize_options;

// Evaluates an objective at `parameters`: it stores the loss in `*loss`, and overwrites `gradient`.
// Both tensors are borrowed for the duration of the callback. Outside its domain, an objective may
// store a loss that is not finite, and L-BFGS then backtracks.
typedef px_status (*px_objective_callback)(void *user,
                                           const struct px_tensor *parameters,
                                           double *loss,
                                           const struct px_tensor *gradient);

// Why a fit, a minimization or a generation ended: a PX_STOPPED_ constant.
typedef uint32_t px_stop_reason;

// The result of px_optimizer_minimize.
typedef struct px_minimize_result {
    // The caller sets this to the size of the struct.
    size_t struct_size;
    px_stop_reason stop_reason;
    uint32_t reserved;
    uint64_t iterations;
    uint64_t evaluations;
    // The number of history entries that were written.
    size_t history_count;
    // The loss at the final parameters.
    double loss;
    // The norm of the gradient at the final parameters.
    double gradient_norm;
    double seconds;
} px_minimize_result;

// A loss function: a PX_LOSS_ constant. The loss applies to the model's first output that holds
// floats, and takes one target tensor unless its description says otherwise.
// px_model_set_loss_options sets its options.
typedef uint32_t px_loss;

// The result of px_model_evaluate.
typedef struct px_evaluation {
    // The caller sets this to the size of the struct.
    size_t struct_size;
    double loss;
    // For the cross entropy, the fraction of rows whose largest logit is the target class, not
    // counting ignored rows. It is NaN for other losses.
    double accuracy;
} px_evaluation;

// How the terms of a loss are reduced to one number: a PX_REDUCTION_ constant.
typedef uint32_t px_reduction;

// The options of a loss. Setting an option that does not apply to the loss is an error when the
// loss is used.
typedef struct px_loss_options {
    size_t struct_size;
    // How the terms of the loss are reduced to one number. Default: PX_REDUCTION_DEFAULT.
    px_reduction reduction;
    // Reserved. Must be 0.
    uint32_t reserved;
    // A weight for each class, like PyTorch's `weight`. The mean of a cross entropy with integer
    // targets is then divided by the sum of the targets' weights. For PX_LOSS_BCE_WITH_LOGITS,
    // there is a weight for each label. Default: none.
    const double *class_weights;
    size_t class_weight_count;
    // The fraction of each cross entropy target that is spread evenly over all classes. Default: 0.
    double label_smoothing;
    // The weight of the positive examples in PX_LOSS_BCE_WITH_LOGITS, like PyTorch's `pos_weight`.
    // Default: 1.
    double positive_weight;
    // A weight of the positive examples for each label, which is multiplied by `positive_weight`.
    // Default: none.
    const double *positive_weights;
    size_t positive_weight_count;
    // The error at which PX_LOSS_HUBER changes from quadratic to linear. Default: 1.
    double huber_delta;
} px_loss_options;

// The progress of a fit. Counts and times cover only the current call.
typedef struct px_fit_progress {
    // When the struct receives a result, the caller sets this to its size.
    size_t struct_size;
    px_stop_reason stop_reason;
    uint32_t reserved;
    // The number of epochs finished.
    uint64_t epochs;
    // The number of rows processed in the current epoch, which ends when this reaches `rows`.
    uint64_t rows_done;
    uint64_t rows;
    // The number of evaluations of the loss and gradient: one for each batch, and one for each
    // trial point of L-BFGS.
    uint64_t evaluations;
    // The mean loss over the epoch's rows so far, or over their targets that are not ignored. Each
    // batch contributes its loss from before the update. For L-BFGS, this is the current loss.
    double loss;
    // The loss from px_model_evaluate after the last finished epoch. It is NaN until then.
    double validation_loss;
    // The accuracy from px_model_evaluate after the last finished epoch. It is NaN until then.
    double validation_accuracy;
    // The learning rate of the last batch.
    double learning_rate;
    double seconds;
    // With `patience`, the lowest validation loss so far. Without it, infinity.
    double best_validation_loss;
    // With `patience`, the number of epochs that the optimizer had finished at the lowest
    // validation loss, including the epochs of earlier fits. Without it, 0.
    uint64_t best_epoch;
} px_fit_progress;

// Receives the progress of a fit. The callback returns PX_OK to continue, or PX_STOP to end the
// fit. Any other status makes the fit fail. The callback may predict with the model, and evaluate,
// clone or save it. Changing the model fails with PX_ERROR_BUSY.
typedef px_status (*px_fit_callback)(void *user, const struct px_fit_progress *progress);

// The options of px_model_fit and px_model_fit_batches.
typedef struct px_fit_options {
    size_t struct_size;
    // The number of epochs to finish. If an earlier fit on the same data left an epoch unfinished,
    // that epoch is resumed and counts as one. Default: 1.
    uint64_t epochs;
    // The number of rows in a batch, where 0 means all rows. GD and L-BFGS always use all rows. The
    // last batch may be smaller. If it would have one row while batch norm needs two, it takes over
    // half of the previous batch. Default: 128.
    uint64_t batch_size;
    // Whether to shuffle the rows before each epoch. Default: 1.
    px_bool shuffle;
    // Whether to skip an incomplete last batch, in an epoch that has several batches. Default: 0.
    px_bool drop_last;
    // The inputs of the data to evaluate after each epoch, with as many tensors as the fit has
    // inputs. Set both this and `validation_targets`, or neither. Default: NULL.
    const struct px_tensor *validation_inputs;
    // The targets of the validation data, with as many tensors as the fit has targets.
    // Default: NULL.
    const struct px_tensor *validation_targets;
    // A callback that runs after each epoch. Default: NULL.
    px_fit_callback progress;
    // The `user` argument of `progress`. Default: NULL.
    void *progress_user;
    // If nonzero, `progress` also runs after every `progress_batches` batches. Default: 0.
    uint64_t progress_batches;
    // If nonzero, `progress` also runs after a batch once this many seconds have passed since it
    // last ran. Default: 0.
    double progress_seconds;
    // Early stopping: if nonzero, the fit stops once the validation loss has not improved for this
    // many epochs. When it stops early, and also after its last epoch, the fit restores the weights
    // that had the lowest validation loss. The optimizer keeps the count and a copy of the latest
    // weights. A further fit with patience on the same validation data therefore continues from the
    // latest weights, as if the first fit had not ended. Default: 0.
    uint64_t patience;
    // The amount by which the validation loss must fall to count as an improvement. Default: 0.
    double min_improvement;
    // Whether to shuffle rows of similar length into the same batch, and to trim the trailing
    // padding that all rows of a batch share. A row ends at the last token of its attention mask
    // or, in a causal model without a mask, at its last target that is not ignored.
    // px_model_fit_batches does not support this option. Default: 0.
    px_bool group_by_length;
    // Whether this fit recomputes activations to save memory, as px_model_set_recompute
    // describes. Default: 0.
    px_bool recompute;
} px_fit_options;

// A request to a batch callback. The struct and its pointers are valid until the callback returns.
typedef struct px_batch {
    size_t struct_size;
    // The number of epochs that the optimizer has finished before this one.
    uint64_t epoch;
    // The number of rows in this epoch that come before this batch.
    uint64_t position;
    // The indices of the requested rows in the data.
    const int64_t *rows;
    size_t row_count;
    // For each input, contiguous host memory to fill with the requested rows, in the order of
    // `rows`.
    void *const *inputs;
    // For each target, contiguous host memory to fill with the requested rows, in the order of
    // `rows`.
    void *const *targets;
} px_batch;

// Fills a batch with data. The callback returns PX_OK to continue, or PX_STOP to end the fit before
// this batch. Any other status makes the fit fail at this batch. It may use the model in the same
// ways as a px_fit_callback.
typedef px_status (*px_batch_callback)(void *user, const struct px_batch *batch);

// The options of a new collective.
typedef struct px_collective_options {
    size_t struct_size;
    // The rank of this process, which must be less than `rank_count`. Default: 0.
    uint32_t rank;
    // The number of processes in the job. Default: 1.
    uint32_t rank_count;
    // The maximum number of gradient bytes in one transfer, from 8 to 2^30. It must be the same on
    // all ranks. Default: 16 MiB.
    size_t bucket_bytes;
    // How long an NCCL transfer waits for the other ranks. Default: 600.
    double timeout_seconds;
} px_collective_options;

// Replaces the `count` f32 or f64 elements in the host memory `data` with their sums over all
// ranks. The result must be bit-identical on every rank.
typedef px_status (*px_all_reduce_callback)(void *user, void *data, size_t count, px_dtype dtype);

// Replaces the `bytes` bytes in the host memory `data` with those of rank 0.
typedef px_status (*px_broadcast_callback)(void *user, void *data, size_t bytes);

// NCCL's `ncclUniqueId`.
typedef struct px_nccl_id {
    uint8_t bytes[128];
} px_nccl_id;

// Receives each new token. The callback returns PX_OK to continue, or PX_STOP to end the
// generation. Any other status makes the generation fail. The callback may use the model.
typedef px_status (*px_token_callback)(void *user, int32_t token);

// A new token of a reply, or the end of that reply. The pointers are valid until the callback
// returns.
typedef struct px_generation_event {
    size_t struct_size;
    // The index of the prompt.
    size_t sequence;
    // The new token, or -1 in the last event of a reply.
    int32_t token;
    // PX_STOPPED_NOT_YET, except in the last event of a reply.
    px_stop_reason stop_reason;
    // The text that this event adds to the reply, as whole UTF-8 characters with a terminating 0.
    // It excludes special tokens and stop strings, and is empty if the options have no tokenizer.
    const char *text;
    size_t text_bytes;
    // The token's log-probability, if the options ask for it.
    double log_probability;
    // The `top_count` most likely tokens, in descending order of probability.
    const int32_t *top_tokens;
    // The log-probabilities of `top_tokens`.
    const double *top_log_probabilities;
    size_t top_count;
} px_generation_event;

// Receives each new token of each reply, and then one final event for that reply. The callback
// returns PX_OK to continue, or PX_STOP to end that reply. Any other status makes the generation
// fail. The callback may use the model, but not the state.
typedef px_status (*px_event_callback)(void *user, const struct px_generation_event *event);

// Can modify `logits` before the next token of a reply is chosen. A logit of minus infinity
// excludes its token. `sequence` is the index of the prompt, and `tokens` holds the prompt and the
// reply so far. The return value has the same meaning as that of a px_event_callback.
typedef px_status (*px_logits_callback)(void *user,
                                        size_t sequence,
                                        const int32_t *tokens,
                                        size_t token_count,
                                        float *logits,
                                        size_t logit_count);

// The options of text generation.
typedef struct px_generate_options {
    size_t struct_size;
    // The logits are divided by this value before a token is sampled. A value of 0 always picks the
    // most likely token. Default: 0.
    double temperature;
    // Limits sampling to this many of the most likely tokens, where 0 means no limit. Default: 0.
    int64_t top_k;
    // After `top_k`, limits sampling to the smallest set of most likely tokens that holds this
    // fraction of the remaining probability. Default: 1.
    double top_p;
    // The seed for sampling. The seed and a token's position together determine its random draw.
    // Default: 0.
    uint64_t seed;
    // A combination of PX_GENERATE_ flags. Default: 0.
    uint64_t flags;
    // The tokens after which generation stops. If there are none, the eos_token_id from the model's
    // folder is used. Default: none.
    const int32_t *end_tokens;
    size_t end_token_count;
    // A callback that receives each new token. Default: NULL.
    px_token_callback on_token;
    // The `user` argument of `on_token`. Default: NULL.
    void *on_token_user;
    // A penalty on the tokens that occur in the prompt or the reply. Their positive logits are
    // divided by this value, and their negative logits are multiplied by it. It is applied before
    // all other options. Default: 1.
    double repetition_penalty;
    // After `top_p`, drops the tokens whose probability is less than this fraction of the most
    // likely token's. Default: 0.
    double min_p;
    // Whether to compute log-probabilities. They refer to the distribution that the token is
    // sampled from, after all options are applied. For greedy decoding, they use a temperature of 1
    // and no filtering. Default: 0.
    px_bool log_probabilities;
    // Reserved. Must be 0.
    uint32_t reserved;
    // The number of most likely tokens that each event reports with their log-probabilities. A
    // value above 0 implies `log_probabilities`. Default: 0.
    int64_t top_log_probabilities;
    // The tokenizer that decodes the text of the events. Stop strings require it. Default: NULL.
    struct px_tokenizer *tokenizer;
    // A reply ends as soon as its text contains one of these strings. The reply's text then ends
    // before that string, but its tokens include the string. Default: none.
    const char *const *stop_strings;
    size_t stop_string_count;
    // A callback that receives each new token with its text, and the end of each reply.
    // Default: NULL.
    px_event_callback on_event;
    // The `user` argument of `on_event`. Default: NULL.
    void *on_event_user;
    // A callback that can modify the logits, after the repetition penalty and before the
    // temperature. Default: NULL.
    px_logits_callback on_logits;
    // The `user` argument of `on_logits`. Default: NULL.
    void *on_logits_user;
    // A flag that another thread or a signal handler may set to 1 with an atomic store. All replies
    // then end with PX_STOPPED_REQUEST, even while a prompt is being processed. Default: NULL.
    const px_bool *stop;
    // One seed for each prompt, used instead of `seed`, so that equal prompts get different
    // replies. Default: none.
    const uint64_t *seeds;
    size_t seed_count;
    // The maximum number of sequences that px_model_generate_batch runs at once, if it is called
    // without a state. Default: 32.
    int64_t batch_size;
} px_generate_options;

// The result of generating one reply.
typedef struct px_generation {
    // The caller sets this to the size of the struct.
    size_t struct_size;
    px_stop_reason stop_reason;
    uint32_t reserved;
    // The number of new tokens, including an end token.
    size_t token_count;
    // The time until the first token.
    double prompt_seconds;
    // The total time.
    double seconds;
    // The number of prompt tokens that were found in the cache, and did not have to be computed.
    size_t reused_token_count;
    // The sum of the new tokens' log-probabilities, if the options ask for log-probabilities.
    double log_probability;
} px_generation;

// An explanation method: a PX_EXPLAIN_ constant. The five whose names begin with EPSILON are
// composites of LRP rules. In all five, dense layers use the epsilon rule, activations pass
// relevance through unchanged, and a batch norm is folded into the layer before it.
typedef uint32_t px_explain_method;

// The options of an explanation. The score that is explained is the target class's output minus the
// contrast class's. If `output_seed` is given, the score is instead the sum of the output times
// `output_seed`. If `similar_to` is given, it is the cosine similarity between the output and
// `similar_to`.
typedef struct px_explain_options {
    size_t struct_size;
    // The explanation method. Default: PX_EXPLAIN_AUTO.
    px_explain_method method;
    // The node to explain, or PX_NO_NODE for the first output that holds floats. To explain a
    // class, the node must have shape (batch, classes) or (batch, length, classes), or consist of
    // images if `pixel` is set. Default: PX_NO_NODE.
    px_node output;
    // The class to explain. Default: PX_CLASS_TOP.
    int64_t target;
    // The class whose output is subtracted from the target's. Default: PX_CLASS_NONE.
    int64_t contrast;
    // An integer tensor with a class for each sample, which replaces `target`. Default: NULL.
    const struct px_tensor *targets;
    // An integer tensor with a class for each sample, which replaces `contrast`. Default: NULL.
    const struct px_tensor *contrasts;
    // The position to explain in a sequence of outputs, where -1 means the last. Default: -1.
    int64_t position;
    // A float tensor of the output's shape, which weights the output in the score. Default: NULL.
    const struct px_tensor *output_seed;
    // For each relevance tensor, the node whose relevance it receives. NULL means the model's
    // inputs. Default: NULL.
    const px_node *nodes;
    // The stabilizer of a composite's epsilon rule. Default: 1e-6.
    double eps;
    // The stabilizer of every other division. Default: 1e-6.
    double stabilizer;
    // The gamma of a composite's gamma rule, as in px_lrp_options. Default: 0.25.
    double gamma;
    // The input's lower bound for a composite's box rule, as in px_lrp_options. Default: NaN.
    double low;
    // The input's upper bound for a composite's box rule. Default: NaN.
    double high;
    // A tensor of lower bounds that replaces `low`, as in px_lrp_options. Default: NULL.
    const struct px_tensor *lows;
    // A tensor of upper bounds that replaces `high`. Default: NULL.
    const struct px_tensor *highs;
    // Whether a composite leaves the bias out of its sums, as in px_lrp_options. Default: 0.
    px_bool ignore_bias;
    // The number of intervals for integrated gradients, and of noisy copies for SmoothGrad.
    // Default: 32.
    uint32_t steps;
    // The starting point of integrated gradients, and the values that replace a removed part of an
    // input. It holds one tensor like each input, or is NULL for zeros. A token's embedding becomes
    // zeros, unless the token is removed and a baseline gives another token, such as the mask
    // token. Default: NULL.
    const struct px_tensor *baselines;
    // `rules[i]` replaces the method's rule in the dense layers and convolutions that the name
    // `layers[i]` selects, as in px_model_freeze. Later entries take precedence. Gradient methods
    // accept no rules, and AttnLRP and CP-LRP accept neither the box rule nor the flat rule.
    // Default: none.
    const char *const *layers;
    const struct px_lrp_options *const *rules;
    size_t rule_count;
    // The gamma of convolutions under PX_EXPLAIN_CP_LRP_GAMMA. Default: 1.
    double conv_gamma;
    // The gamma of dense layers under PX_EXPLAIN_CP_LRP_GAMMA. Default: 0.05.
    double dense_gamma;
    // Whether PX_EXPLAIN_AUTO and PX_EXPLAIN_MOST_FAITHFUL use only methods other than layer-wise
    // relevance propagation. Requesting an LRP method is then an error. Default: 0.
    px_bool avoid_lrp;
    // The node that Grad-CAM uses as its feature map. PX_NO_NODE selects the last images that a
    // layer with weights reads, or the sequence that the last attention reads, whichever comes
    // later. Default: PX_NO_NODE.
    px_node feature_map;
    // The row and the column whose classes are explained, in an output of images. A value of -1 for
    // both means no pixel. Default: -1.
    int64_t pixel[2];
    // The embeddings to compare the output with: a float tensor of the output's shape, or with one
    // row for all samples. Default: NULL.
    const struct px_tensor *similar_to;
    // The standard deviation of SmoothGrad's noise, as a fraction of the range of a sample's
    // values. Default: 0.15.
    double noise;
    // The seed of SmoothGrad's noise. Copy `i` uses the Philox stream (seed, 0x80000010, i), whose
    // draws go to the inputs in order. Default: 0.
    uint64_t seed;
    // The side, in positions, of the windows that occlusion and px_model_score_explanation remove.
    // A window includes all channels. If it is 0, an image has up to 14 windows along each side,
    // and a row or a sequence has up to 1024. Default: 0.
    int64_t patch;
    // The step between the windows of occlusion, which is at most their side. A value of 0 means
    // their side. Default: 0.
    int64_t stride;
    // The number of steps in which px_model_score_explanation removes all windows. Default: 16.
    uint64_t removal_steps;
    // The conditions of concept relevance propagation. Entry `i` lets relevance pass through
    // channel `condition_channels[i]` of the node `condition_nodes[i]`. Only relevance that passes
    // through such a channel of every listed node reaches the earlier layers, so the listed nodes
    // must follow each other. The channels are axis 1 of images, and the last axis of sequences.
    // Occlusion accepts no conditions. Default: none.
    const px_node *condition_nodes;
    const int64_t *condition_channels;
    size_t condition_count;
} px_explain_options;

// The summary of one sample's explanation.
typedef struct px_explanation {
    // The caller sets this to the size of the struct in the first entry of an array, and it applies
    // to all.
    size_t struct_size;
    // The class that was explained, or PX_CLASS_NONE.
    int64_t target;
    // The contrast class, or PX_CLASS_NONE.
    int64_t contrast;
    // The score that was explained. For integrated gradients, the baseline's score is subtracted.
    double score;
    // The total relevance, summed over all relevance tensors.
    double relevance;
    // `relevance / score`, or 0 if the score is 0.
    double conserved;
    // The method that was used, which is never PX_EXPLAIN_AUTO or PX_EXPLAIN_MOST_FAITHFUL.
    px_explain_method method;
    // The node that Grad-CAM used as its feature map, or PX_NO_NODE.
    px_node feature_map;
    // The gamma of convolutions under PX_EXPLAIN_CP_LRP_GAMMA, and 0 for other methods. Passing the
    // method and both gammas as options reproduces the map.
    double conv_gamma;
    // The gamma of dense layers under PX_EXPLAIN_CP_LRP_GAMMA, and 0 for other methods.
    double dense_gamma;
    // After PX_EXPLAIN_MOST_FAITHFUL, this sample's symmetric relevance gain; otherwise 0.
    double gain;
} px_explanation;

// How faithful one sample's map is. All values are in the units of the score that is explained.
typedef struct px_faithfulness {
    // The caller sets this to the size of the struct in the first entry of an array, and it applies
    // to all.
    size_t struct_size;
    // The score with nothing removed.
    double score;
    // The score with the whole input removed.
    double baseline_score;
    // The area under the curve of the score against the fraction removed, when the most relevant
    // parts are removed first. It is low for a faithful map.
    double most_relevant_first;
    // The area under that curve when the least relevant parts are removed first. It is high for a
    // faithful map.
    double least_relevant_first;
    // The symmetric relevance gain: `least_relevant_first - most_relevant_first`. A random map has
    // a gain of 0 on average.
    double gain;
} px_faithfulness;

// The options of px_model_write_report.
typedef struct px_report_options {
    size_t struct_size;
    // The page's heading in UTF-8. Default: NULL.
    const char *title;
    // Up to 16 methods whose maps are shown side by side. If there are none, the method from the
    // explanation's options is used. Default: none.
    const px_explain_method *methods;
    size_t method_count;
    // The tokenizer that gives the text of tokens, and the names of a language model's classes.
    // Default: NULL.
    struct px_tokenizer *tokenizer;
    // A UTF-8 name for each position of the input, such as a table's columns or a text's tokens.
    // Default: none.
    const char *const *names;
    size_t name_count;
    // If above 0, each token after the first `prompt_length` is explained, as in
    // px_model_explain_reply. Default: 0.
    int64_t prompt_length;
} px_report_options;

// The options of a heat map. Positive relevance is red, negative relevance is blue, and 0 has no
// colour.
typedef struct px_heatmap_options {
    size_t struct_size;
    // The magnitude of relevance that gets the full colour. If it is 0, each map uses its own
    // limit: the largest magnitude for tokens, and for images the magnitude that 1 pixel in 200
    // exceeds. Default: 0.
    double limit;
    // The opacity of the grey image under a map, from 0 to 1. Default: 0.3.
    double opacity;
    // The side, in pixels, of the square that is drawn for each element. A value of 0 enlarges
    // small maps automatically. Default: 0.
    uint32_t zoom;
    // The number of maps in each row. A value of 0 gives about as many columns as rows. Default: 0.
    uint32_t columns;
    // Either 0 or PX_HEATMAP_SHOW_IMAGES. Default: 0.
    uint64_t flags;
    // The title of the page of a token heat map. Default: NULL.
    const char *title;
} px_heatmap_options;

// How to handle a missing value: a PX_MISSING_ constant. A cell is missing if it is empty, or says
// NA, NaN, null, ?, #N/A or similar. A missing target is never filled in.
typedef uint32_t px_missing;

// How to handle labels in one column that differ only in letter case, in character width or by a
// final period: a PX_SIMILAR_ constant.
typedef uint32_t px_similar_labels;

// How to handle a column of dates, which may include times of day: a PX_DATES_ constant. A date
// becomes the number of days since 1970 in its local time, so any UTC offset is ignored. Load dates
// as f64.
typedef uint32_t px_dates;

// The options of px_table_load. A column name in these options matches the column with exactly that
// name, or else the column whose name differs only in letter case, spaces, brackets or the
// characters _ - . #.
typedef struct px_table_options {
    size_t struct_size;
    // The dtype of the numbers, which is f32 or f64. Default: PX_DTYPE_F32.
    px_dtype dtype;
    // How to handle missing values. Default: PX_MISSING_REFUSE.
    px_missing missing;
    // The value that PX_MISSING_FILL puts in a missing cell. Default: NaN.
    double fill;
    // The name of the column to load into `targets`. Default: NULL.
    const char *target;
    // The names of the columns to load into `features`, in this order. If there are none, all
    // columns are loaded except the target and an unnamed first column. Default: none.
    const char *const *columns;
    size_t column_count;
    // The names of the columns to skip. Default: none.
    const char *const *ignored;
    size_t ignored_count;
    // The names of columns whose cells are always read as class labels, even numbers and "NA". Any
    // other column is read as labels if its first rows contain words and no number. Default: none.
    const char *const *class_columns;
    size_t class_column_count;
    // The schema of an earlier table, used instead of the column names above. It gives the same
    // columns, classes and typical values as that table had. The schema's target column is looked
    // up only if `targets` is requested. Default: NULL.
    const char *schema;
    // The separator between cells: ',', ';', '\t', '|', or ' ' for any number of spaces. A value of
    // 0 detects it. Default: 0.
    uint32_t separator;
    // The decimal mark: '.' or ','. The other of the two may appear as a thousands separator. A
    // value of 0 detects it. Default: 0.
    uint32_t decimal_mark;
    // The line number of the header, counted from 1, or PX_TABLE_NO_HEADER. A value of 0 detects
    // it. Default: 0.
    int64_t header_line;
    // How to handle labels that are nearly equal. Default: PX_SIMILAR_REFUSE.
    px_similar_labels similar_labels;
    // Reserved. Must be 0.
    uint32_t reserved;
    // The file's encoding, as a label of the WHATWG Encoding Standard such as "windows-1251" or
    // "utf-16le". If it is NULL, a byte-order mark decides, and without one the encoding is
    // detected. Default: NULL.
    const char *encoding;
    // How to handle columns of dates. Default: PX_DATES_REFUSE.
    px_dates dates;
    // Whether a feature's label that is not in the schema becomes -1, instead of being an error.
    // Default: 0.
    px_bool allow_unknown_labels;
} px_table_options;

// A summary of how px_table_load read a file.
typedef struct px_table_summary {
    // The caller sets this to the size of the struct.
    size_t struct_size;
    uint64_t rows;
    // The number of rows that PX_MISSING_DROP has dropped.
    uint64_t dropped_rows;
    // The number of feature columns.
    size_t column_count;
    px_bool has_target;
    // The separator that was used, as in px_table_options, but never 0.
    uint32_t separator;
    // The header line that was used, as in px_table_options, but never 0.
    int64_t header_line;
    // The table's schema as JSON, to store with a model and pass to px_table_options later. The
    // string is valid as long as the table is.
    const char *schema;
    // The name of the encoding in which the file was read, such as "UTF-8". The string is valid as
    // long as the table is.
    const char *encoding;
} px_table_summary;

// The description of one column of a table.
typedef struct px_column {
    // The caller sets this to the size of the struct.
    size_t struct_size;
    // The column's name in UTF-8. The string is valid as long as the table is.
    const char *name;
    // The number of classes, or 0 for a numeric column.
    size_t class_count;
    // The mean of the column's values, or its most frequent class. It is NaN if the column has
    // neither.
    double typical;
    // The number of missing cells that were filled in.
    uint64_t filled;
    // The number of cells whose label is not in the schema.
    uint64_t unknown;
    // Whether the column holds dates.
    px_bool is_date;
    uint32_t reserved;
} px_column;

// How a name differs between a model and a file of weights: PX_NAME_MISSING or PX_NAME_UNEXPECTED.
typedef uint32_t px_name_mismatch;

// Receives a missing or unexpected name. `name` is spelled as in the file, and is valid until the
// callback returns. Any status other than PX_OK aborts the loading.
typedef px_status (*px_name_callback)(void *user, const char *name, px_name_mismatch mismatch);

// The options of px_model_load_weights.
typedef struct px_weights_options {
    size_t struct_size;
    // A combination of PX_WEIGHTS_ flags. Default: 0.
    uint64_t flags;
    // A prefix that every name in the file has, such as "module.". Default: NULL.
    const char *prefix;
    // A callback that receives each missing and each unexpected name, whether or not the flags
    // allow it. Default: NULL.
    px_name_callback report;
    // The `user` argument of `report`. Default: NULL.
    void *report_user;
} px_weights_options;

// The options of px_model_load_pretrained.
typedef struct px_pretrained_options {
    size_t struct_size;
    // The model's seed, as in px_model_options. Default: 0.
    uint64_t seed;
    // The dtype to which the weights are cast, as in px_model_options. A half-precision dtype
    // halves the memory of a model that only generates. Default: PX_DTYPE_F32.
    px_dtype dtype;
    // The precision in which the model computes, as in px_model_options. For training, prefer mixed
    // precision to a half-precision dtype. Default: PX_PRECISION_FULL.
    px_precision precision;
    // A combination of PX_PRETRAINED_ flags. Default: 0.
    uint64_t flags;
    // If nonzero, a text encoder or an image model gets a new, randomly initialized head with this
    // many outputs, for fine-tuning. The head is named "classifier", or "fc" in a model from timm.
    // Default: 0.
    int64_t classes;
    // The format to which float matrices are quantized as they are read, with the same result as
    // px_model_quantize. A new head stays in floats, so that it can be trained.
    // Default: PX_QUANTIZATION_NONE.
    px_quantization quantization;
    // Reserved. Must be 0.
    uint32_t reserved;
} px_pretrained_options;

// The options of px_model_add_lora.
typedef struct px_lora_options {
    size_t struct_size;
    // The rank of each adapter. Default: 8.
    int64_t rank;
    // The adapter's output is scaled by `alpha / rank`. Default: 8, as in peft.
    double alpha;
    // The dropout rate on the adapter's input, in training. Default: 0.
    double dropout;
} px_lora_options;

// The options of px_tokenizer_encode_batch.
typedef struct px_encode_options {
    size_t struct_size;
    // A combination of PX_TOKENIZER_ flags, as for px_tokenizer_encode. Default: 0.
    uint64_t flags;
    // The maximum number of tokens in a row, including special tokens. A value of 0 means the
    // model's context length from the tokenizer's folder or, with `truncate`, the length to which
    // sentence-transformers truncates. Default: 0.
    int64_t max_length;
    // Whether to cut off the end of a text that is too long, or its start if the folder sets
    // `truncation_side` to "left". In a pair, the longer text is truncated first. Without
    // truncation, encoding such a text fails with PX_ERROR_DATA. Default: 0.
    px_bool truncate;
    // Whether to pad to `max_length` instead of to the longest row. Default: 0.
    px_bool pad_to_max_length;
    // Whether the padding comes before the tokens. Default: 0.
    px_bool pad_left;
    // Reserved. Must be 0.
    uint32_t reserved;
} px_encode_options;

// The call succeeded.
#define PX_OK 0

// An argument is NULL, an unknown constant or flag, or a number outside its range.
#define PX_ERROR_ARGUMENT 1

// A handle has been freed, is of the wrong type, or was never valid.
#define PX_ERROR_HANDLE 2

// A tensor has a shape that the call does not accept.
#define PX_ERROR_SHAPE 3

// A tensor has a dtype that the call does not accept.
#define PX_ERROR_DTYPE 4

// An operand belongs to another device.
#define PX_ERROR_WRONG_DEVICE 5

// A view reaches outside its buffer.
#define PX_ERROR_BOUNDS 6

// An output overlaps itself or another operand.
#define PX_ERROR_OVERLAP 7

// The host or the device has too little free memory.
#define PX_ERROR_OUT_OF_MEMORY 8

// The request is valid, but this device, processor or library version does not support it.
#define PX_ERROR_UNSUPPORTED 9

// The device or its back end is not available.
#define PX_ERROR_UNAVAILABLE 10

// The data is invalid: for example, an index is out of range, an integer is divided by zero, or a
// loss or gradient is not finite. The outputs are unspecified, no update is applied, and the device
// remains usable.
#define PX_ERROR_DATA 11

// The operating system could not read or write a file.
#define PX_ERROR_IO 12

// A file is damaged or has the wrong format.
#define PX_ERROR_FORMAT 13

// No op, parameter or entry has the given name.
#define PX_ERROR_NOT_FOUND 14

// The call is not valid in the state that earlier calls have left.
#define PX_ERROR_STATE 15

// The object is in use by a fit, or by the call that invoked the current callback. This error also
// occurs if waiting for the object could deadlock, for example when the call that has locked it has
// been in a callback for 10 seconds.
#define PX_ERROR_BUSY 16

// A callback failed. The error message includes the status that it returned.
#define PX_ERROR_CALLBACK 17

// A vendor's driver or library failed. The error message includes the vendor's error code.
#define PX_ERROR_BACKEND 18

// The device has stopped working. Every later call on the device reports this error.
#define PX_ERROR_DEVICE_LOST 19

// The library has an internal bug.
#define PX_ERROR_INTERNAL 20

// A callback returns this status to end a fit or a generation early. It is not an error, and the
// library never returns it.
#define PX_STOP -1

#define PX_LOG_WARNING 0

#define PX_LOG_INFO 1

#define PX_DEVICE_CPU 0

#define PX_DEVICE_CUDA 1

#define PX_DEVICE_HIP 2

// Available on Apple systems, in a build with the cargo feature `metal`. It supports only copies
// without a change of dtype, px_fill, px_philox_fill and px_field_solve. Its buffers have no
// address, and are in device or host memory.
#define PX_DEVICE_METAL 3

// The Metal back end as it runs on systems other than Apple's, with the same cargo feature and
// limits.
#define PX_DEVICE_VULKAN 4

// The best level that the processor supports.
#define PX_SIMD_AUTO 0

#define PX_SIMD_PORTABLE 1

// AVX2 with FMA.
#define PX_SIMD_AVX2 2

#define PX_SIMD_AVX512 3

#define PX_SIMD_NEON 4

// AVX-512, and Intel's AMX for matrix products and convolutions. It needs Linux.
#define PX_SIMD_AMX 5

// Device memory. The host cannot access a GPU's device memory directly.
#define PX_MEMORY_DEVICE 0

// Pageable host memory. GPU ops reject it, but px_copy, px_tensor_write and px_tensor_read accept
// it.
#define PX_MEMORY_HOST 1

// Pinned host memory, which the GPU can also access. px_copy is asynchronous for it, so synchronize
// before you access it from the host.
#define PX_MEMORY_PINNED 2

// Managed memory, which migrates between host and GPU on demand. Synchronize before you access it
// from the host.
#define PX_MEMORY_MANAGED 3

#define PX_BEST_COMPUTE 0

#define PX_BEST_BANDWIDTH 1

#define PX_DTYPE_F32 0

#define PX_DTYPE_F64 1

#define PX_DTYPE_F16 2

#define PX_DTYPE_BF16 3

#define PX_DTYPE_I8 4

#define PX_DTYPE_U8 5

#define PX_DTYPE_I32 6

#define PX_DTYPE_I64 7

#define PX_DTYPE_U64 8

// One byte, where any nonzero value is true.
#define PX_DTYPE_BOOL 9

// An 8-bit float with 4 exponent bits and 3 significand bits. Its largest value is 448, and it has
// NaN but no infinity. It is a storage type, which can be copied, filled, gathered and passed to
// px_linear. A cast to it rounds to nearest and saturates, also for infinity.
#define PX_DTYPE_F8E4M3 10

// The results replace the old values, which are never read.
#define PX_OVERWRITE 0

// The results are added to the old values.
#define PX_ACCUMULATE 1

// Accepts any dtype. As an activation, it means no activation.
#define PX_UNARY_IDENTITY 0

// Also accepts integers.
#define PX_UNARY_NEG 1

// Also accepts integers.
#define PX_UNARY_ABS 2

// Also accepts integers.
#define PX_UNARY_SQUARE 3

#define PX_UNARY_SQRT 4

#define PX_UNARY_EXP 5

#define PX_UNARY_LN 6

// Also accepts integers.
#define PX_UNARY_RELU 7

#define PX_UNARY_SIGMOID 8

#define PX_UNARY_TANH 9

#define PX_UNARY_SILU 10

#define PX_UNARY_SOFTPLUS 11

#define PX_UNARY_GELU 12

#define PX_UNARY_GELU_TANH 13

#define PX_UNARY_ERF 14

// Leaky ReLU with a negative slope of 0.01. px_model_leaky_relu accepts any slope.
#define PX_UNARY_LEAKY_RELU 15

// ELU with an alpha of 1. px_model_elu accepts any alpha.
#define PX_UNARY_ELU 16

// `x / 6 + 1 / 2`, clipped to the range from 0 to 1.
#define PX_UNARY_HARD_SIGMOID 17

// `x` times its hard sigmoid.
#define PX_UNARY_HARD_SWISH 18

#define PX_UNARY_SIN 19

#define PX_UNARY_COS 20

#define PX_BINARY_ADD 0

#define PX_BINARY_SUB 1

#define PX_BINARY_MUL 2

// Integer division rounds toward zero, and fails with PX_ERROR_DATA for a zero divisor.
#define PX_BINARY_DIV 3

// The minimum, which propagates NaN. For bool it is the logical "and".
#define PX_BINARY_MIN 4

// The maximum, which propagates NaN. For bool it is the logical "or".
#define PX_BINARY_MAX 5

// `a` to the power of `b`, with the special cases of C's `pow`.
#define PX_BINARY_POW 6

#define PX_COMPARE_EQ 0

#define PX_COMPARE_NE 1

#define PX_COMPARE_LT 2

#define PX_COMPARE_LE 3

#define PX_COMPARE_GT 4

#define PX_COMPARE_GE 5

#define PX_REDUCE_SUM 0

#define PX_REDUCE_PROD 1

#define PX_REDUCE_MIN 2

#define PX_REDUCE_MAX 3

// With an integer output, the result is the exact mean rounded toward zero.
#define PX_REDUCE_MEAN 4

#define PX_REDUCE_ARGMIN 5

#define PX_REDUCE_ARGMAX 6

#define PX_MATH_EXACT 0

// Allows a device with tensor cores to round f32 inputs to TF32. The CPU keeps the precision of
// f32, but then multiplies as a model does, which rounds differently with AMX, and on AMD's Zen 3
// and Zen 5.
#define PX_MATH_TF32 1

// Channels `i` and `i + n / 2`, as in the Llama of transformers.
#define PX_PAIRING_HALVES 0

// Channels `2 i` and `2 i + 1`, as in RoFormer and GPT-J.
#define PX_PAIRING_NEIGHBOURS 1

// Max pooling, which ignores the padding. NaN counts as the largest value, and ties go to the first
// element in row-major order.
#define PX_POOL_MAX 0

// Average pooling, in which the padding counts as zeros.
#define PX_POOL_AVERAGE 1

// The average over each whole image, which gives a height and width of 1. `window` must be NULL.
#define PX_POOL_GLOBAL_AVERAGE 2

// An RNN cell with tanh, which has one gate. See px_rnn_cell.
#define PX_CELL_RNN_TANH 0

// An RNN cell with ReLU, which has one gate. See px_rnn_cell.
#define PX_CELL_RNN_RELU 1

// An LSTM cell, which has four gates. See px_lstm_cell.
#define PX_CELL_LSTM 2

// A GRU cell, which has three gates. See px_gru_cell.
#define PX_CELL_GRU 3

#define PX_LRP_GATE_NONE 0

#define PX_LRP_GATE_POSITIVE 1

#define PX_LRP_GATE_NEGATIVE 2

// Each term is the input times its weight, `x w`.
#define PX_LRP_RULE_EPSILON 0

// Terms that have the sign of the output are weighted by `1 + gamma`.
#define PX_LRP_RULE_GAMMA 1

// The positive terms share `alpha` times the relevance, and the negative terms share `-beta` times
// the relevance.
#define PX_LRP_RULE_ALPHA_BETA 2

// The positive terms share all of the relevance.
#define PX_LRP_RULE_Z_PLUS 3

// The rule for bounded inputs, such as pixels. Each term is
// `(x - low) max(w, 0) + (x - high) min(w, 0)`, and the bias is ignored.
#define PX_LRP_RULE_Z_BOX 4

// Every term is 1, and the bias is ignored.
#define PX_LRP_RULE_FLAT 5

#define PX_QUANTIZATION_NONE 0

// 8.5 bits per weight, with almost no loss of accuracy.
#define PX_QUANTIZATION_Q8_0 1

// 4.5 bits per weight. This is the fastest and least accurate format.
#define PX_QUANTIZATION_Q4_0 2

// 5 bits per weight.
#define PX_QUANTIZATION_Q4_1 3

// 5.5 bits per weight.
#define PX_QUANTIZATION_Q5_0 4

// 6 bits per weight.
#define PX_QUANTIZATION_Q5_1 5

// 4.5 bits per weight, and more accurate than Q4_0.
#define PX_QUANTIZATION_Q4_K 6

// 5.5 bits per weight.
#define PX_QUANTIZATION_Q5_K 7

// 6.56 bits per weight.
#define PX_QUANTIZATION_Q6_K 8

#define PX_LOGIC_AND 0

#define PX_LOGIC_OR 1

// `1 - a` under every t-norm. It has no second operand, and passes relevance through unchanged.
#define PX_LOGIC_NOT 2

// "And" is `a b`, and distributes relevance by the bilinear rule. "Or" is `a + b - a b`, and its
// operands get the shares `a (2 - b) / 2` and `b (2 - a) / 2`, divided by the stabilized result.
#define PX_T_NORM_PRODUCT 0

// "And" is `max(0, a + b - 1)`, and "or" is `min(1, a + b)`. Their gradients are 0 where `a + b`
// is 1. The operands get the shares `a` and `b` of the relevance, divided by their stabilized sum.
// An "and" that is 0 passes on no relevance.
#define PX_T_NORM_LUKASIEWICZ 1

// "And" is `min(a, b)`, and "or" is `max(a, b)`. In a tie, each operand gets half of the gradient.
// The selected operand gets all relevance, and in a tie that is `a`.
#define PX_T_NORM_GODEL 2

// Computes in the model's dtype.
#define PX_PRECISION_FULL 0

// Dense layers and convolutions multiply as with PX_MATH_TF32.
#define PX_PRECISION_TF32 1

// Mixed precision with bf16. The activations are bf16, and so is a working copy of the parameters,
// which is refreshed whenever they may have changed. Sums are accumulated in f32, and custom ops
// receive f32.
#define PX_PRECISION_BF16 2

// Mixed precision as for bf16, but with f16 and dynamic loss scaling. The loss is multiplied by a
// scale, and the gradients are divided by it. If a gradient overflows, the update is skipped and
// the scale is halved. The scale starts at 65536, and doubles after 2000 successful updates.
#define PX_PRECISION_F16 3

// Marks an optional node as absent.
#define PX_NO_NODE 4294967295

// Pads with a constant: `value a b c value`.
#define PX_PAD_CONSTANT 0

// Mirrors the input: `b a b c b`. The padding must be less than the size of the axis.
#define PX_PAD_REFLECT 1

// Repeats the edge: `a a b c c`.
#define PX_PAD_REPLICATE 2

// Wraps around: `c a b c a`.
#define PX_PAD_CIRCULAR 3

#define PX_RESIZE_NEAREST 0

// For an input of shape (batch, channels, length), this is linear interpolation.
#define PX_RESIZE_BILINEAR 1

#define PX_RESIZE_BICUBIC 2

// Full-batch gradient descent: `v = momentum * v - rate * g; w += v`. A fit uses all rows in each
// step.
#define PX_OPTIMIZER_GD 0

// Stochastic gradient descent as in PyTorch: `v = momentum * v + g; w -= rate * v`.
#define PX_OPTIMIZER_SGD 1

// Adam. The bias correction counts the updates of each parameter separately, so a layer can be
// unfrozen at any time.
#define PX_OPTIMIZER_ADAM 2

#define PX_OPTIMIZER_ADAMW 3

// L-BFGS. A line search finds the step size, so the learning rate is ignored, and schedules,
// clipping, weight decay and accumulation are errors. A fit uses all rows in each step.
#define PX_OPTIMIZER_LBFGS 4

#define PX_LINE_SEARCH_ARMIJO 0

#define PX_LINE_SEARCH_STRONG_WOLFE 1

// The call is still running.
#define PX_STOPPED_NOT_YET 0

// The call reached its limit of iterations, epochs or tokens.
#define PX_STOPPED_ITERATIONS 1

#define PX_STOPPED_EVALUATIONS 2

#define PX_STOPPED_GRADIENT_TOLERANCE 3

#define PX_STOPPED_LOSS_TOLERANCE 4

// L-BFGS found no better point, even along the gradient: usually a minimum, to within rounding.
#define PX_STOPPED_NO_PROGRESS 5

#define PX_STOPPED_CALLBACK 6

// The model generated an end-of-text token.
#define PX_STOPPED_END_TOKEN 7

// The model's context is full.
#define PX_STOPPED_CONTEXT 8

// The validation loss did not improve for `patience` epochs.
#define PX_STOPPED_PATIENCE 9

// The generated text reached one of the stop strings.
#define PX_STOPPED_STRING 10

// The `stop` flag in the generation's options was set.
#define PX_STOPPED_REQUEST 11

// The loss of px_mse_loss: half the sum of each sample's squared errors, averaged over the batch.
// PyTorch's mse_loss averages over all elements instead. The targets may have any dtype. They have
// the output's shape, but may omit a last axis of size 1.
#define PX_LOSS_MSE 0

// The loss of px_cross_entropy, on logits. The targets are integer classes or PX_IGNORE_INDEX. The
// classes lie along the output's last axis, unless the output consists of images, as a
// convolution's does. In that case the classes are the channels, and the targets have shape
// (batch, height, width). Float targets with the output's shape are class probabilities.
#define PX_LOSS_CROSS_ENTROPY 1

// The loss of px_bce_with_logits, with targets as for PX_LOSS_MSE.
#define PX_LOSS_BCE_WITH_LOGITS 2

// The loss of px_dqn_loss. It takes two target tensors: the actions, and the targets for their
// Q-values. For this loss, PX_LOSS_POLICY_GRADIENT and PX_LOSS_PPO, each target tensor has one
// element per row of the output, and px_model_set_rl_loss_options sets the options.
#define PX_LOSS_DQN 3

// The loss of px_policy_gradient_loss. It takes two target tensors: the actions and the returns.
#define PX_LOSS_POLICY_GRADIENT 4

// The loss of px_ppo_loss. It takes three target tensors: the actions, the advantages and the old
// log-probabilities.
#define PX_LOSS_PPO 5

// The mean absolute error over all elements, with targets as for PX_LOSS_MSE.
#define PX_LOSS_L1 6

// PyTorch's huber_loss, averaged over all elements, with targets as for PX_LOSS_MSE.
#define PX_LOSS_HUBER 7

// The weighted sum of the losses set with px_model_set_output_loss. It takes one target tensor for
// each output that has a loss, in the order of the outputs. The reported accuracy is that of the
// first such output.
#define PX_LOSS_PER_OUTPUT 8

// The mean, except that PX_LOSS_MSE is half the sum of each sample's squared errors, averaged over
// the batch.
#define PX_REDUCTION_DEFAULT 0

// The mean as PyTorch computes it, also for PX_LOSS_MSE.
#define PX_REDUCTION_MEAN 1

// The sum over the batch, as in PyTorch. An evaluation returns the sum over all its rows. A fit
// reports the mean of its batches' sums. Gradients are still averaged across accumulation steps and
// across ranks.
#define PX_REDUCTION_SUM 2

// Chooses a method from the layers that lead to the output: CP-LRP with gamma if there is a
// convolution, or else AttnLRP if there is an embedding, attention or SwiGLU, or else epsilon. If
// `avoid_lrp` or a custom op rules out LRP, it chooses Grad-CAM for images, integrated gradients
// for other inputs, and occlusion if a custom op has no gradient. If `rules` contains a box or flat
// rule, it chooses a composite.
#define PX_EXPLAIN_AUTO 0

// A composite in which convolutions also use the epsilon rule.
#define PX_EXPLAIN_EPSILON 1

// A composite in which convolutions use the z-plus rule.
#define PX_EXPLAIN_EPSILON_PLUS 2

// A composite in which convolutions use the z-plus rule, and the first dense layer or convolution
// uses the flat rule.
#define PX_EXPLAIN_EPSILON_PLUS_FLAT 3

// A composite in which the first convolution uses the box rule, and the other convolutions use the
// gamma rule.
#define PX_EXPLAIN_EPSILON_GAMMA_BOX 4

// A composite in which convolutions use the alpha-beta rule, with an alpha of 2 and a beta of 1.
#define PX_EXPLAIN_EPSILON_ALPHA2_BETA1 5

// AttnLRP: the input times a modified gradient. An activation's derivative is replaced by
// `f(x) / x`, a norm's divisor is treated as a constant, and a product of two activations gives
// half of the relevance to each. Attention gives a quarter each to the queries and the keys, and
// half to the values.
#define PX_EXPLAIN_ATTN_LRP 6

// CP-LRP, which works like AttnLRP, except that attention gives all relevance to the values, and a
// product gives all relevance to the factor that is gated. The gate is the factor that comes from a
// sigmoid, or else the one that is broadcast, or else the one that comes from an activation, or
// else the first.
#define PX_EXPLAIN_CP_LRP 7

#define PX_EXPLAIN_GRADIENT 8

#define PX_EXPLAIN_INPUT_TIMES_GRADIENT 9

// Integrates the gradient along the straight line from the baselines to the inputs, by the
// trapezoid rule.
#define PX_EXPLAIN_INTEGRATED_GRADIENTS 10

// CP-LRP in which convolutions use the gamma rule with `conv_gamma`, and dense layers use it with
// `dense_gamma`. The gamma rule is not applied to attention's input and output projections, or to
// the layers that work on one vector after images or sequences have been pooled.
#define PX_EXPLAIN_CP_LRP_GAMMA 11

// Grad-CAM: the positive part of the sum of a feature map's channels, each weighted by its mean
// gradient. The map is upsampled bilinearly to the input's shape, and split equally among the
// input's channels. Only the first input that leads to the feature map receives the map, and the
// other inputs receive zeros.
#define PX_EXPLAIN_GRAD_CAM 12

// SmoothGrad: the mean gradient over `steps` copies of the inputs with Gaussian noise. For tokens,
// the noise is added to the embeddings, and the result is the mean gradient times the embedding.
#define PX_EXPLAIN_SMOOTH_GRAD 13

// Occlusion: each window of the input is replaced by the baseline, and each element gets the mean
// drop in the score over the windows that cover it. The method needs no gradient, and costs one
// prediction per window.
#define PX_EXPLAIN_OCCLUSION 14

// Explains the batch with each of up to ten methods and gammas that suit the model, scores their maps
// as px_model_score_explanation does, and returns the one with the largest mean gain.
#define PX_EXPLAIN_MOST_FAITHFUL 15

// Loading fails with PX_ERROR_DATA.
#define PX_MISSING_REFUSE 0

// The row is dropped.
#define PX_MISSING_DROP 1

// The cell gets its column's `typical` value: the mean, or the most frequent class.
#define PX_MISSING_MEAN 2

// The cell gets the value of the option `fill`, or -1 in a column of classes.
#define PX_MISSING_FILL 3

// Loading fails with PX_ERROR_DATA. With a schema, a label still matches the one class that is
// similar to it.
#define PX_SIMILAR_REFUSE 0

// The labels become one class, with the spelling that occurs first.
#define PX_SIMILAR_MERGE 1

// The labels are different classes.
#define PX_SIMILAR_KEEP 2

// Loading fails with PX_ERROR_DATA, unless a schema defines the column as dates.
#define PX_DATES_REFUSE 0

// Dates are read. The first rows, or else the schema, must show whether the day or the month comes
// first in a date such as 03/04/2025.
#define PX_DATES_DETECT 1

// Dates are read with the day first, so 03/04/2025 is in April.
#define PX_DATES_DAY_FIRST 2

// Dates are read with the month first, so 03/04/2025 is in March.
#define PX_DATES_MONTH_FIRST 3

// The model has the parameter, but the file does not.
#define PX_NAME_MISSING 0

// The file has the entry, but the model does not.
#define PX_NAME_UNEXPECTED 1

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Returns the UTF-8 message of the last failed call on this thread, or an empty string if no call
// has failed. The string is valid until the next failure on this thread.
const char *px_last_error(void);

// Returns the name of the constant for `status`, or "unknown status". The string is static.
const char *px_status_name(px_status status);

// Sends the library's log messages to `callback`. If `callback` is NULL, messages are discarded,
// which is the initial setting. A message that another thread is already logging may still reach
// the previous callback.
px_status px_set_log_callback(px_log_callback callback, void *user);

// Returns the library's version as "major.minor.patch". The string is static.
const char *px_version(void);

// Checks that this library is compatible with a program that was built for the version given by
// `major` and `minor`. Fails with PX_ERROR_UNSUPPORTED if it is not, and the message names both
// versions. Language bindings should call this function first, with PX_VERSION_MAJOR and
// PX_VERSION_MINOR.
px_status px_version_check(uint32_t major, uint32_t minor);

// Checks the version with px_version_check, and then opens a device with px_device_open. In C and
// C++, a macro turns each call of px_device_open into a call of this function with the header's
// version.
px_status px_device_open_versioned(uint32_t major,
                                   uint32_t minor,
                                   const char *name,
                                   const struct px_device_options *options,
                                   struct px_device **out);

// Fills `options` with the default values. `size` is `sizeof *options`.
px_status px_device_options_init(struct px_device_options *options, size_t size);

// Opens a device. `name` is "cpu", "cuda:N", "hip:N", "metal:N", "vulkan:N" or "auto", and is
// case-insensitive. Fails with PX_ERROR_UNAVAILABLE if there is no such device. Each call returns
// an independent device. Free it with px_device_free.
px_status px_device_open(const char *name,
                         const struct px_device_options *options,
                         struct px_device **out);

// Frees a device handle. The device itself stays alive while a buffer, a model or another object
// needs it, so handles can be freed in any order. Like every function that frees a handle, this one
// accepts NULL.
px_status px_device_free(struct px_device *device);

// Waits for all queued work on the device, and reports any data error that the work ran into. On
// the CPU, every call is already complete when it returns.
px_status px_device_synchronize(struct px_device *device);

// Returns the CUstream or hipStream_t of a GPU device, or NULL for other devices. You may queue
// your own work on the stream, where it runs in order with the library's work. The stream is valid
// as long as the device is.
px_status px_device_stream(struct px_device *device, void **out);

// Returns statistics on the device's memory use since it was opened.
px_status px_device_memory_stats(struct px_device *device, struct px_memory_stats *out);

// Adds the folder `path` to the search path for the GPU vendors' libraries, such as NVRTC,
// cuBLASLt, cuDNN and NCCL. The folders are tried in order, after the system loader's search. A
// library that has already been found stays in use, so call this function before opening a GPU.
px_status px_backend_add_library_folder(const char *path);

// Describes the back end `kind`. The call succeeds even if the back end does not load.
px_status px_backend_info(px_device_kind kind, struct px_backend_properties *out);

// Returns the number of devices of the back end `kind`, which is 0 if its driver does not load.
px_status px_device_count(px_device_kind kind, uint32_t *out);

// Describes device `index` of the back end `kind`, whether or not it is open. Querying a GPU's free
// memory needs a context, which takes a moment to create.
px_status px_device_info(px_device_kind kind, uint32_t index, struct px_device_properties *out);

// Describes an open device, including the number of threads and the SIMD level that it uses. The
// free memory includes memory that the device has cached for reuse.
px_status px_device_describe(struct px_device *device, struct px_device_properties *out);

// Returns whether px_device_open is expected to succeed for `name` with the default options.
px_status px_device_is_available(const char *name, px_bool *out);

// Finds the device whose UUID equals `uuid_or_name`, or else the first device whose name contains
// that text. The search is case-sensitive. Fails with PX_ERROR_NOT_FOUND if no device matches.
px_status px_device_find(const char *uuid_or_name, struct px_device_properties *out);

// Finds the available CUDA or HIP GPU with the highest peak f32 throughput or memory bandwidth,
// according to `criterion`. Without such a GPU, the result is the CPU. The device name "auto" opens
// the best device by compute.
px_status px_device_best(px_device_criterion criterion, struct px_device_properties *out);

// Returns whether the device currently has at least `bytes` plus PX_DEVICE_MEMORY_MARGIN bytes
// free. The result is false if the system does not report its free memory.
px_status px_device_has_free_memory(struct px_device *device, size_t bytes, px_bool *out);

// Returns the name of a back end: "cpu", "cuda", "hip", "metal", "vulkan" or "unknown". The string
// is static.
const char *px_device_kind_name(px_device_kind kind);

// Returns the back end for a `name` as px_device_kind_name spells it. The name is case-insensitive.
px_status px_device_kind_parse(const char *name, px_device_kind *out);

// Allocates a buffer of `bytes` zeroed bytes, aligned to 64 bytes. Free it with px_buffer_free.
px_status px_buffer_alloc(struct px_device *device,
                          px_memory_kind kind,
                          size_t bytes,
                          struct px_buffer **out);

// Wraps the caller's memory at `data` in a buffer, without copying it. The memory must stay valid
// until `release` runs, which happens after px_buffer_free and the buffer's last use. `release` may
// be NULL, and never runs if this call fails. `flags` is 0 or PX_BUFFER_READ_ONLY. `data` may be
// NULL if `bytes` is 0.
px_status px_buffer_wrap(struct px_device *device,
                         px_memory_kind kind,
                         const void *data,
                         size_t bytes,
                         uint64_t flags,
                         px_release_callback release,
                         void *user,
                         struct px_buffer **out);

// Returns a buffer's address in `data` and its size in `bytes`. Either output may be NULL. The
// address is valid as long as the buffer is.
px_status px_buffer_data(struct px_buffer *buffer, void **data, size_t *bytes);

// Frees a buffer handle, which invalidates all views of the buffer. The memory is released after
// its last use. Freeing a buffer that is borrowed from a model, or that was passed to a callback,
// is an error.
px_status px_buffer_free(struct px_buffer *buffer);

// Allocates a contiguous tensor of zeros. `shape` has `rank` entries, and may be NULL if `rank`
// is 0. Free `out->buffer` with px_buffer_free.
px_status px_tensor_alloc(struct px_device *device,
                          px_dtype dtype,
                          uint32_t rank,
                          const int64_t *shape,
                          struct px_tensor *out);

// Copies host memory into `tensor`. `src` holds exactly the tensor's elements in row-major order,
// and needs no alignment. It may be reused as soon as the call returns.
px_status px_tensor_write(const struct px_tensor *tensor, const void *src, size_t bytes);

// Synchronizes the device and copies the elements of `tensor` to the host memory `dst`, in
// row-major order. `bytes` must be exactly the size of those elements.
px_status px_tensor_read(const struct px_tensor *tensor, void *dst, size_t bytes);

// Returns a view of `count` positions along `axis`, beginning at `start`. Like the other view
// functions, it copies nothing: the result shares `tensor->buffer`, and `out` may point to
// `tensor`.
px_status px_view_slice(const struct px_tensor *tensor,
                        int32_t axis,
                        int64_t start,
                        int64_t count,
                        struct px_tensor *out);

// Returns a view of `tensor` with `first_axis` and `second_axis` swapped.
px_status px_view_transpose(const struct px_tensor *tensor,
                            int32_t first_axis,
                            int32_t second_axis,
                            struct px_tensor *out);

// Returns a view of a contiguous `tensor` with a new `shape`, which must have the same number of
// elements.
px_status px_view_reshape(const struct px_tensor *tensor,
                          uint32_t rank,
                          const int64_t *shape,
                          struct px_tensor *out);

// Exports `tensor` to another library as a DLPack 1.1 struct, which dlpack.h defines. No data is
// copied. The memory stays valid, even after its buffer is freed, until the consumer calls the
// struct's deleter, which it does once and on any thread. The struct records whether the buffer is
// read-only. The call does not wait for queued work, so on a GPU synchronize first, or use the
// stream from px_device_stream.
px_status px_tensor_to_dlpack(const struct px_tensor *tensor,
                              struct DLManagedTensorVersioned **out);

// Imports another library's DLPack 1.x tensor without copying it. On success the library owns
// `source`, and calls its deleter when px_buffer_wrap would call `release`. On failure the caller
// still owns `source`. Free `out->buffer` with px_buffer_free.
//
// GPU memory must belong to `device`, and the work that writes it must be complete or queued on the
// stream from px_device_stream. Host memory becomes PX_MEMORY_HOST, unless it is pinned or managed
// memory of the device's vendor. A read-only tensor gives a read-only buffer. Negative strides are
// an error.
px_status px_tensor_from_dlpack(struct px_device *device,
                                struct DLManagedTensorVersioned *source,
                                struct px_tensor *out);

// Creates a scalar from a double.
struct px_scalar px_scalar_f64(double value);

// Creates a scalar from a signed integer.
struct px_scalar px_scalar_i64(int64_t value);

// Creates a scalar from an unsigned integer.
struct px_scalar px_scalar_u64(uint64_t value);

// Copies `src` to `dst`, casting between any two dtypes. The tensors have the same shape and may be
// on different devices, in which case the copy is ordered with the work on both. A cast from float
// to integer truncates and saturates, and turns NaN into 0. A cast to a narrower integer wraps
// around, and a cast to bool turns any nonzero value into true. Supports in-place operation between
// dtypes of the same size.
px_status px_copy(const struct px_tensor *src, const struct px_tensor *dst);

// Sets every element of `out` to `value`. `out` may have any dtype.
px_status px_fill(struct px_device *device, struct px_scalar value, const struct px_tensor *out);

// Copies `x` to `out` with `first_axis` and `second_axis` swapped. `x` may have any dtype.
// px_view_transpose swaps axes without a copy.
px_status px_transpose(struct px_device *device,
                       const struct px_tensor *x,
                       int32_t first_axis,
                       int32_t second_axis,
                       const struct px_tensor *out);

// Computes `out = op(x)` elementwise. Supports in-place operation.
px_status px_unary(struct px_device *device,
                   px_unary_op op,
                   const struct px_tensor *x,
                   const struct px_tensor *out);

// Computes the gradient of px_unary, `dx = dy * op'(x)`, for floats. For sqrt, exp, relu, sigmoid
// and tanh, `x` may be NULL if the forward output `y` is given instead. Identity and neg need
// neither `x` nor `y`. Supports in-place operation.
px_status px_unary_backward(struct px_device *device,
                            px_unary_op op,
                            const struct px_tensor *x,
                            const struct px_tensor *y,
                            const struct px_tensor *dy,
                            px_write_mode mode,
                            const struct px_tensor *dx);

// Computes `out = a op b` elementwise. `a` and `b` broadcast to the shape of `out`, as in NumPy.
// Supports in-place operation.
px_status px_binary(struct px_device *device,
                    px_binary_op op,
                    const struct px_tensor *a,
                    const struct px_tensor *b,
                    const struct px_tensor *out);

// Computes `out = a op b` elementwise for a scalar `b`. If `a` is half precision, `b` is used as an
// f32. Supports in-place operation.
px_status px_binary_scalar(struct px_device *device,
                           px_binary_op op,
                           const struct px_tensor *a,
                           struct px_scalar b,
                           const struct px_tensor *out);

// Compares `a` and `b` elementwise, and writes the results to the bool tensor `out`. The inputs
// broadcast, and may have any dtype as long as it is the same for both.
px_status px_compare(struct px_device *device,
                     px_compare_op op,
                     const struct px_tensor *a,
                     const struct px_tensor *b,
                     const struct px_tensor *out);

// Selects each element from `a` where the bool tensor `condition` is true, and from `b` elsewhere.
// `a`, `b` and `out` have the same dtype, and the three inputs broadcast to the shape of `out`.
// Supports in-place operation.
px_status px_where(struct px_device *device,
                   const struct px_tensor *condition,
                   const struct px_tensor *a,
                   const struct px_tensor *b,
                   const struct px_tensor *out);

// Reduces `x`, which may have any dtype, along `axis`. `out` either omits the axis or keeps it with
// size 1. With PX_ALL_AXES, `out` is any tensor with a single element.
//
// Argmin and argmax write i64 indices. They pick the first NaN if there is one, and otherwise the
// first of equal values. Sum, prod and mean are computed in the dtype of `out`, which may be an
// i32, i64, f32 or f64 that is wider than the dtype of `x`. For a bool `x` it must be one of those
// four. Over an empty axis the sum is 0, the product is 1, and the other reductions are an error.
px_status px_reduce(struct px_device *device,
                    px_reduce_op op,
                    const struct px_tensor *x,
                    int32_t axis,
                    const struct px_tensor *out);

// Finds the `k` largest elements of the float tensor `x` along `axis`, in descending order. NaN
// counts as the largest value, and ties go to the lowest index. `values` has the dtype of `x`, and
// `indices` is i64. Both have the shape of `x` with size `k` along the axis, and either may be
// NULL.
px_status px_top_k(struct px_device *device,
                   const struct px_tensor *x,
                   int64_t k,
                   int32_t axis,
                   const struct px_tensor *values,
                   const struct px_tensor *indices);

// Selects rows along the first axis of `table`: `out[i...] = table[indices[i...]]`. `table` may
// have any dtype, and `indices` is an integer tensor. The shape of `out` is that of `indices`,
// followed by the remaining axes of `table`. Fails with PX_ERROR_DATA if an index is negative or
// too large.
px_status px_gather_rows(struct px_device *device,
                         const struct px_tensor *table,
                         const struct px_tensor *indices,
                         const struct px_tensor *out);

// Adds float rows into a table: `table[indices[i...]] += rows[i...]`. This is the gradient of
// px_gather_rows, and has the same shapes and errors. Rows with the same index are summed in a
// fixed order. `table` may be f32 if `rows` is half precision.
px_status px_scatter_add_rows(struct px_device *device,
                              const struct px_tensor *rows,
                              const struct px_tensor *indices,
                              const struct px_tensor *table);

// Looks up token and position embeddings and adds them: `out[b, t] = token_table[tokens[b, t]] +
// position_table[positions[b, t]]`.
//
// `tokens` is an integer tensor of shape (batch, length) or (length), and `out` has an additional
// last axis of channels. Both tables have shape (rows, channels) and the float dtype of `out`, or
// are both f32 if `out` is half precision. `positions` is an integer tensor that broadcasts to
// `tokens`, or NULL for 0, 1, 2 and so on. `position_table` may be NULL. Fails with PX_ERROR_DATA
// if a token id or a position is out of range.
px_status px_encoder(struct px_device *device,
                     const struct px_tensor *tokens,
                     const struct px_tensor *positions,
                     const struct px_tensor *token_table,
                     const struct px_tensor *position_table,
                     const struct px_tensor *out);

// Computes the gradients of the two tables of px_encoder, summing in a fixed order. Each of
// `dtoken_table` and `dposition_table` may be NULL, and may be f32 if `dy` is half precision. With
// PX_OVERWRITE, unused rows are set to 0.
px_status px_encoder_backward(struct px_device *device,
                              const struct px_tensor *tokens,
                              const struct px_tensor *positions,
                              const struct px_tensor *dy,
                              px_write_mode mode,
                              const struct px_tensor *dtoken_table,
                              const struct px_tensor *dposition_table);

// Resizes or filters the float tensor `x` along `axis`. Position `o` of `out` is the sum over `t`
// of `weights[o, t]` times position `indices[o, t]` of `x`.
//
// `indices` and `weights` have shape (positions, taps). `indices` is i64, and an index that is out
// of range, such as -1, ends the taps of its position. `weights` is f64 if `x` is f64, and f32
// otherwise. `out` has the dtype of `x` or of `weights`. To compute the gradient, call this
// function with the tables of the transposed map. px_model_resize builds such tables automatically.
px_status px_resample(struct px_device *device,
                      const struct px_tensor *x,
                      int32_t axis,
                      const struct px_tensor *indices,
                      const struct px_tensor *weights,
                      const struct px_tensor *out);

// Fills `options` with the default values. `size` is `sizeof *options`.
px_status px_blas_options_init(struct px_blas_options *options, size_t size);

// Creates a BLAS handle, whose calls run on the queue of `device`. Free it with px_blas_free.
px_status px_blas_create(struct px_device *device,
                         const struct px_blas_options *options,
                         struct px_blas **out);

// Frees a BLAS handle.
px_status px_blas_free(struct px_blas *blas);

// Computes the matrix product `c = alpha * a b + beta * c`. `a` has shape (..., m, k), `b` has
// shape (..., k, n), and `c` has shape (..., m, n). The leading axes are batch axes, and broadcast.
// To transpose a matrix, pass a transposed view. If `beta` is 0, `c` is not read. If `alpha` is 0,
// `a` and `b` are not read.
//
// The tensors hold floats or integers. For integers, the dtype of `c` must represent `alpha` and
// `beta` exactly. `c` may be f32 if `a` and `b` are half precision, and i32 if they are 8-bit
// integers.
px_status px_blas_gemm(struct px_blas *blas,
                       double alpha,
                       const struct px_tensor *a,
                       const struct px_tensor *b,
                       double beta,
                       const struct px_tensor *c);

// Computes the dot product of `x` and `y`, which are float or integer tensors of the same shape.
// `out` is a single element of their dtype, or of a wider dtype of the same category. Floats are
// multiplied and summed in the precision in which the inputs' dtype is computed, whatever the dtype
// of `out`. The same holds for px_blas_nrm2.
px_status px_blas_dot(struct px_blas *blas,
                      const struct px_tensor *x,
                      const struct px_tensor *y,
                      const struct px_tensor *out);

// Computes the Euclidean norm of all elements of the float tensor `x`. The result is correct even
// if the squares overflow or underflow. `out` is a single element of the dtype of `x`, or of f32 or
// f64 if that is wider.
px_status px_blas_nrm2(struct px_blas *blas,
                       const struct px_tensor *x,
                       const struct px_tensor *out);

// Computes `y += alpha * x`, for the dtypes that px_blas_gemm accepts. Supports in-place operation.
px_status px_blas_axpy(struct px_blas *blas,
                       double alpha,
                       const struct px_tensor *x,
                       const struct px_tensor *y);

// Computes `x *= alpha`. `x` holds floats, or integers whose dtype represents `alpha` exactly.
px_status px_blas_scal(struct px_blas *blas, double alpha, const struct px_tensor *x);

// Computes a dense layer in one pass: `out = activation(x weight^T + bias)`. All tensors hold
// floats. `x` has shape (..., inputs), `weight` (outputs, inputs), `bias` (outputs) and `out` (...,
// outputs). `bias` may be NULL, and may be f32 if `x` is half precision. `preactivation` receives
// the activation's input, and may be NULL.
//
// `weight` may be f8e4m3 if `x` is f32, f16, bf16 or f8e4m3. If `x` is f8e4m3, `out` is f32, f16 or
// bf16. The values of an f8e4m3 `x` or `weight` are multiplied by `x_scale` or `weight_scale`, each
// a single f32. A scale of NULL means 1, and the scale must be NULL for every other dtype.
px_status px_linear(struct px_device *device,
                    const struct px_tensor *x,
                    const struct px_tensor *weight,
                    const struct px_tensor *bias,
                    const struct px_tensor *x_scale,
                    const struct px_tensor *weight_scale,
                    px_unary_op activation,
                    const struct px_tensor *out,
                    const struct px_tensor *preactivation);

// Computes the gradients of px_linear. `preactivation` and `y` are the two outputs of the forward
// pass, and are required in the same cases as `x` and `y` in px_unary_backward. Each of `dx`,
// `dweight` and `dbias` may be NULL. `dweight` and `dbias` may be f32 if `x` is half precision.
// With an activation, the call needs a temporary of the size of `dy`.
px_status px_linear_backward(struct px_device *device,
                             const struct px_tensor *x,
                             const struct px_tensor *weight,
                             px_unary_op activation,
                             const struct px_tensor *preactivation,
                             const struct px_tensor *y,
                             const struct px_tensor *dy,
                             px_write_mode mode,
                             const struct px_tensor *dx,
                             const struct px_tensor *dweight,
                             const struct px_tensor *dbias);

// Computes the softmax of the float tensor `x` along `axis`. A row that contains only -inf gives
// zeros. Supports in-place operation.
px_status px_softmax(struct px_device *device,
                     const struct px_tensor *x,
                     int32_t axis,
                     const struct px_tensor *out);

// Computes the gradient of px_softmax from its output `y`: `dx = y * (dy - sum(y * dy))`, with the
// sum along `axis`. Supports in-place operation.
px_status px_softmax_backward(struct px_device *device,
                              const struct px_tensor *y,
                              int32_t axis,
                              const struct px_tensor *dy,
                              px_write_mode mode,
                              const struct px_tensor *dx);

// Computes `ln(sum(exp(x)))` along `axis` of a float tensor, without overflow. An empty axis gives
// -inf. `out` either omits the axis or keeps it with size 1, and may be f32 if `x` is half
// precision. The gradient is px_softmax of `x`.
px_status px_logsumexp(struct px_device *device,
                       const struct px_tensor *x,
                       int32_t axis,
                       const struct px_tensor *out);

// Applies layer normalization over the last axis of the float tensor `x`:
// `out = (x - mean) * rstd * weight + bias`, where `rstd = 1 / sqrt(variance + eps)`. Supports
// in-place operation.
//
// `weight` and `bias` are vectors with the length of that axis, and may be f32 if `x` is half
// precision. `mean` and `rstd` receive one value per row, in any float dtype. Each of these four
// may be NULL.
px_status px_layer_norm(struct px_device *device,
                        const struct px_tensor *x,
                        const struct px_tensor *weight,
                        const struct px_tensor *bias,
                        double eps,
                        const struct px_tensor *out,
                        const struct px_tensor *mean,
                        const struct px_tensor *rstd);

// Computes the gradients of px_layer_norm from the `mean` and `rstd` that it wrote. `weight` and
// each output may be NULL. `dweight` and `dbias` may be f32 if `x` is half precision. `dx` supports
// in-place operation.
px_status px_layer_norm_backward(struct px_device *device,
                                 const struct px_tensor *x,
                                 const struct px_tensor *weight,
                                 const struct px_tensor *mean,
                                 const struct px_tensor *rstd,
                                 const struct px_tensor *dy,
                                 px_write_mode mode,
                                 const struct px_tensor *dx,
                                 const struct px_tensor *dweight,
                                 const struct px_tensor *dbias);

// Applies RMS normalization over the last axis of `x`: `out = x * rstd * weight`, where
// `rstd = 1 / sqrt(mean(x^2) + eps)`. The operands follow the rules of px_layer_norm.
px_status px_rms_norm(struct px_device *device,
                      const struct px_tensor *x,
                      const struct px_tensor *weight,
                      double eps,
                      const struct px_tensor *out,
                      const struct px_tensor *rstd);

// Computes the gradients of px_rms_norm. The operands follow the rules of px_layer_norm_backward.
px_status px_rms_norm_backward(struct px_device *device,
                               const struct px_tensor *x,
                               const struct px_tensor *weight,
                               const struct px_tensor *rstd,
                               const struct px_tensor *dy,
                               px_write_mode mode,
                               const struct px_tensor *dx,
                               const struct px_tensor *dweight);

// Computes `sum = x + residual` and applies px_layer_norm to `sum`, in one pass. The results are
// bit-identical to those of two separate calls. `sum` and `out` may each overwrite either input.
// For the backward pass, call px_layer_norm_backward on `sum` and accumulate into the gradient of
// `sum`, which is then the gradient of both inputs.
px_status px_add_layer_norm(struct px_device *device,
                            const struct px_tensor *x,
                            const struct px_tensor *residual,
                            const struct px_tensor *weight,
                            const struct px_tensor *bias,
                            double eps,
                            const struct px_tensor *sum,
                            const struct px_tensor *out,
                            const struct px_tensor *mean,
                            const struct px_tensor *rstd);

// Computes `sum = x + residual` and applies px_rms_norm to `sum`, in one pass. The results are
// bit-identical to those of two separate calls. `sum` and `out` may each overwrite either input.
// For the backward pass, call px_rms_norm_backward on `sum` and accumulate into the gradient of
// `sum`, which is then the gradient of both inputs.
px_status px_add_rms_norm(struct px_device *device,
                          const struct px_tensor *x,
                          const struct px_tensor *residual,
                          const struct px_tensor *weight,
                          double eps,
                          const struct px_tensor *sum,
                          const struct px_tensor *out,
                          const struct px_tensor *rstd);

// Computes `out = silu(gate) * up`. `gate` and `up` are float tensors of the same shape, such as
// the two halves of a projection. Supports in-place operation.
px_status px_swiglu(struct px_device *device,
                    const struct px_tensor *gate,
                    const struct px_tensor *up,
                    const struct px_tensor *out);

// Computes the gradients of px_swiglu. Each of `dgate` and `dup` may be NULL, and supports in-place
// operation.
px_status px_swiglu_backward(struct px_device *device,
                             const struct px_tensor *gate,
                             const struct px_tensor *up,
                             const struct px_tensor *dy,
                             px_write_mode mode,
                             const struct px_tensor *dgate,
                             const struct px_tensor *dup);

// Fills `options` with the default values. `size` is `sizeof *options`.
px_status px_rope_options_init(struct px_rope_options *options, size_t size);

// Applies a rotary position embedding. Each pair of channels `(a, b)` becomes
// `(a cos - b sin, a sin + b cos)`, where the angle is the position times the pair's frequency.
//
// `x` and `out` are float tensors of shape (batch, length, heads, channels), with up to 256
// channels. `positions` is an integer tensor that broadcasts to (batch, length), or NULL for 0, 1,
// 2 and so on. `flags` is 0 or PX_ROPE_INVERSE. Supports in-place operation.
px_status px_rope(struct px_device *device,
                  const struct px_tensor *x,
                  const struct px_tensor *positions,
                  const struct px_rope_options *options,
                  uint64_t flags,
                  const struct px_tensor *out);

// Fills `options` with the default values. `size` is `sizeof *options`.
px_status px_attention_options_init(struct px_attention_options *options, size_t size);

// Computes scaled dot-product attention, `out = softmax(scale * q k^T) v`, for each head. Its
// memory use is linear in the sequence length.
//
// `q` and `out` are float tensors of shape (batch, queries, heads, channels), with up to 256
// channels. `k` and `v` have shape (batch, keys, key heads, channels). The number of heads is a
// multiple of the number of key heads, and adjacent heads share a key head. Use views for other
// layouts: for a packed projection, reshape it to (batch, length, heads + 2 * key heads, channels)
// and slice the head axis.
//
// `key_mask` is NULL, or a bool or integer tensor of shape (batch, keys) in which 0 masks a key.
// Masked values have no effect, even if they are NaN. A query whose keys are all masked gives 0.
//
// `lse` receives the log-sum-exp of each query's scores, which the backward pass needs. It has
// shape (batch, heads, queries), and is f32, or f64 for f64 inputs. `weights` receives the softmax
// after dropout. It has shape (batch, heads, queries, keys) and the dtype of `q`, or f32 if `q` is
// half precision. Each of the two may be NULL.
px_status px_attention(struct px_device *device,
                       const struct px_tensor *q,
                       const struct px_tensor *k,
                       const struct px_tensor *v,
                       const struct px_tensor *key_mask,
                       const struct px_attention_options *options,
                       const struct px_tensor *out,
                       const struct px_tensor *lse,
                       const struct px_tensor *weights);

// Computes the gradients of px_attention. Pass the inputs and options of the forward pass, its
// output `y` and its `lse`. Each of `dq`, `dk` and `dv` may be NULL, and they may be slices of one
// packed tensor.
px_status px_attention_backward(struct px_device *device,
                                const struct px_tensor *q,
                                const struct px_tensor *k,
                                const struct px_tensor *v,
                                const struct px_tensor *key_mask,
                                const struct px_attention_options *options,
                                const struct px_tensor *y,
                                const struct px_tensor *lse,
                                const struct px_tensor *dy,
                                px_write_mode mode,
                                const struct px_tensor *dq,
                                const struct px_tensor *dk,
                                const struct px_tensor *dv);

// Fills `options` with the default values. `size` is `sizeof *options`.
px_status px_window_options_init(struct px_window_options *options, size_t size);

// Computes a 2D convolution with zero padding, as PyTorch's conv2d does.
//
// `x` is a float tensor of shape (batch, channels, height, width). `weight` has shape
// (outputs, channels / groups, kernel height, kernel width), and `out` has shape
// (batch, outputs, output height, output width). `bias` has shape (outputs). It may be NULL, and
// may be f32 if `x` is half precision. Any strides work, but channels-last images, passed as
// transposed views, are the fastest.
px_status px_conv2d(struct px_device *device,
                    const struct px_tensor *x,
                    const struct px_tensor *weight,
                    const struct px_tensor *bias,
                    const struct px_window_options *window,
                    int64_t groups,
                    const struct px_tensor *out);

// Computes px_conv2d and the steps that follow it in one pass:
// `out = activation(scale * convolution + bias + residual)`. `scale` follows the rules of `bias`.
// `residual` has the shape and dtype of `out`, and `out` may overwrite it. Each of `scale`, `bias`
// and `residual` may be NULL.
px_status px_conv2d_fused(struct px_device *device,
                          const struct px_tensor *x,
                          const struct px_tensor *weight,
                          const struct px_tensor *bias,
                          const struct px_window_options *window,
                          int64_t groups,
                          const struct px_tensor *scale,
                          const struct px_tensor *residual,
                          px_unary_op activation,
                          const struct px_tensor *out);

// Computes the gradients of px_conv2d. Each of `dx`, `dweight` and `dbias` may be NULL. `dweight`
// and `dbias` may be f32 if `x` is half precision.
px_status px_conv2d_backward(struct px_device *device,
                             const struct px_tensor *x,
                             const struct px_tensor *weight,
                             const struct px_window_options *window,
                             int64_t groups,
                             const struct px_tensor *dy,
                             px_write_mode mode,
                             const struct px_tensor *dx,
                             const struct px_tensor *dweight,
                             const struct px_tensor *dbias);

// Copies the patches of the float images `x` into `columns`, as PyTorch's unfold does. `columns`
// has shape (batch, channels * kernel height * kernel width, output height * output width).
// px_conv2d does not need this step.
px_status px_im2col(struct px_device *device,
                    const struct px_tensor *x,
                    const struct px_window_options *window,
                    const struct px_tensor *columns);

// Adds each element of `columns` to the element of `x` that px_im2col would copy it from. This is
// the adjoint of px_im2col.
px_status px_col2im_add(struct px_device *device,
                        const struct px_tensor *columns,
                        const struct px_window_options *window,
                        const struct px_tensor *x);

// Applies 2D pooling to each channel of `x`, a float tensor of shape
// (batch, channels, height, width). Windows may overlap, and the padding must be less than the
// kernel size. `flags` is a combination of PX_POOLING_ flags.
px_status px_pool2d(struct px_device *device,
                    px_pool_op op,
                    const struct px_tensor *x,
                    const struct px_window_options *window,
                    uint64_t flags,
                    const struct px_tensor *out);

// Computes the gradient of px_pool2d. Only PX_POOL_MAX needs the input `x`, in which it finds the
// maxima again.
px_status px_pool2d_backward(struct px_device *device,
                             px_pool_op op,
                             const struct px_tensor *x,
                             const struct px_window_options *window,
                             uint64_t flags,
                             const struct px_tensor *dy,
                             px_write_mode mode,
                             const struct px_tensor *dx);

// Applies batch normalization to each channel of `x`: `out = (x - mean) * rstd * weight + bias`,
// where `rstd = 1 / sqrt(variance + eps)`. `x` is a float tensor of shape (batch, channels), with
// up to two further axes. Supports in-place operation.
//
// If `training` is 0, the running statistics are used. If `training` is 1, the batch's statistics
// are used, and `running_mean` and `running_variance`, unless they are NULL, move toward the
// batch's mean and unbiased variance by the fraction `momentum`. A channel whose batch statistics
// are not finite keeps its running statistics.
//
// All operands except `x` and `out` have shape (channels), and may be f32 if `x` is half precision.
// `weight` and `bias` may be NULL. The outputs `mean` and `rstd`, which the backward pass needs,
// may also be NULL.
px_status px_batch_norm(struct px_device *device,
                        const struct px_tensor *x,
                        const struct px_tensor *weight,
                        const struct px_tensor *bias,
                        double eps,
                        px_bool training,
                        double momentum,
                        const struct px_tensor *running_mean,
                        const struct px_tensor *running_variance,
                        const struct px_tensor *out,
                        const struct px_tensor *mean,
                        const struct px_tensor *rstd);

// Computes the gradients of px_batch_norm from the `mean` and `rstd` that it wrote. `training` must
// be the same as in the forward pass. `weight` and each output may be NULL. `dx` supports in-place
// operation.
px_status px_batch_norm_backward(struct px_device *device,
                                 const struct px_tensor *x,
                                 const struct px_tensor *weight,
                                 px_bool training,
                                 const struct px_tensor *mean,
                                 const struct px_tensor *rstd,
                                 const struct px_tensor *dy,
                                 px_write_mode mode,
                                 const struct px_tensor *dx,
                                 const struct px_tensor *dweight,
                                 const struct px_tensor *dbias);

// Applies group normalization. It works like px_batch_norm, but splits each sample into `groups`
// groups of adjacent channels, and normalizes each group with its own statistics. `mean` and `rstd`
// have shape (batch, groups).
px_status px_group_norm(struct px_device *device,
                        const struct px_tensor *x,
                        int64_t groups,
                        const struct px_tensor *weight,
                        const struct px_tensor *bias,
                        double eps,
                        const struct px_tensor *out,
                        const struct px_tensor *mean,
                        const struct px_tensor *rstd);

// Computes the gradients of px_group_norm. The operands follow the rules of px_batch_norm_backward.
px_status px_group_norm_backward(struct px_device *device,
                                 const struct px_tensor *x,
                                 int64_t groups,
                                 const struct px_tensor *weight,
                                 const struct px_tensor *mean,
                                 const struct px_tensor *rstd,
                                 const struct px_tensor *dy,
                                 px_write_mode mode,
                                 const struct px_tensor *dx,
                                 const struct px_tensor *dweight,
                                 const struct px_tensor *dbias);

// Fills `options` with the default values. `size` is `sizeof *options`.
px_status px_chat_options_init(struct px_chat_options *options, size_t size);

// Encodes a conversation with the model's chat template. Each message has an entry in `roles`, such
// as "system", "user" or "assistant", and an entry in `contents`. To pass messages with more
// fields, such as tool calls, put them in the option `variables` as "messages", and set
// `message_count` to 0. `tokens`, `capacity` and `token_count` work as in px_tokenizer_encode.
//
// Only the template's text produces control tokens. Messages and variables are encoded as plain
// text, even if they spell a control token. Fails with PX_ERROR_NOT_FOUND if the tokenizer has no
// template, with PX_ERROR_DATA if the template rejects the conversation, and with PX_ERROR_FORMAT
// if the template fails or takes too much time or memory.
px_status px_tokenizer_encode_chat(struct px_tokenizer *tokenizer,
                                   const char *const *roles,
                                   const char *const *contents,
                                   size_t message_count,
                                   const struct px_chat_options *options,
                                   int32_t *tokens,
                                   size_t capacity,
                                   size_t *token_count);

// Creates a streaming decoder for the tokens of `tokenizer`. The decoded text ends before the first
// occurrence of any of `stop_strings`, which may be an empty array. `flags` is 0, or
// PX_TOKENIZER_NO_SPECIAL to skip special tokens. Free the decoder with px_decoder_free.
px_status px_decoder_create(struct px_tokenizer *tokenizer,
                            const char *const *stop_strings,
                            size_t stop_string_count,
                            uint64_t flags,
                            struct px_decoder **out);

// Frees a decoder.
px_status px_decoder_free(struct px_decoder *decoder);

// Adds `tokens` to the decoder, and returns the new text that is now final, which may be empty. The
// decoder holds back an incomplete character, and any text that could be the beginning of a stop
// string. The concatenated pieces equal the result of px_tokenizer_decode for all tokens, up to the
// first stop string. `flags` is 0 or PX_DECODER_END.
//
// `text`, `capacity` and `text_bytes` work as in px_tokenizer_decode. The tokens are consumed only
// when their text has been written. After a call that only queries the length, or that fails with
// PX_ERROR_BOUNDS, push the same tokens again.
px_status px_decoder_push(struct px_decoder *decoder,
                          const int32_t *tokens,
                          size_t token_count,
                          uint64_t flags,
                          char *text,
                          size_t capacity,
                          size_t *text_bytes);

// Returns whether the decoded text has reached a stop string. After that, the decoder produces no
// more text.
px_status px_decoder_stopped(struct px_decoder *decoder, px_bool *out);

// Computes one step of an RNN: `next_h = activation(input_gates + hidden_gates)`. `activation` is
// PX_UNARY_TANH or PX_UNARY_RELU.
//
// In all cells, `input_gates` is `x weight_ih^T + bias_ih`, and `hidden_gates` is
// `h weight_hh^T + bias_hh`. Both are float tensors of shape (batch, gates * hidden). States have
// shape (batch, hidden). States, gradients and relevance have the dtype of the gates, or f32 if the
// gates are half precision.
px_status px_rnn_cell(struct px_device *device,
                      px_unary_op activation,
                      const struct px_tensor *input_gates,
                      const struct px_tensor *hidden_gates,
                      const struct px_tensor *next_h);

// Computes the gradient of px_rnn_cell. `dgates` is the gradient of both `input_gates` and
// `hidden_gates`.
px_status px_rnn_cell_backward(struct px_device *device,
                               px_unary_op activation,
                               const struct px_tensor *input_gates,
                               const struct px_tensor *hidden_gates,
                               const struct px_tensor *dnext_h,
                               px_write_mode mode,
                               const struct px_tensor *dgates);

// Computes one step of an LSTM: `next_c = sigmoid(f) c + sigmoid(i) tanh(g)` and
// `next_h = sigmoid(o) tanh(next_c)`. The sum of `input_gates` and `hidden_gates` holds the gates
// i, f, g and o, in that order. `next_c` may overwrite `c`. See px_rnn_cell for shapes and dtypes.
px_status px_lstm_cell(struct px_device *device,
                       const struct px_tensor *input_gates,
                       const struct px_tensor *hidden_gates,
                       const struct px_tensor *c,
                       const struct px_tensor *next_h,
                       const struct px_tensor *next_c);

// Computes the gradients of px_lstm_cell. `dgates` is the gradient of both `input_gates` and
// `hidden_gates`. `dnext_h` and `dnext_c` may be NULL, which means zeros. Each output may be NULL.
px_status px_lstm_cell_backward(struct px_device *device,
                                const struct px_tensor *input_gates,
                                const struct px_tensor *hidden_gates,
                                const struct px_tensor *c,
                                const struct px_tensor *dnext_h,
                                const struct px_tensor *dnext_c,
                                px_write_mode mode,
                                const struct px_tensor *dgates,
                                const struct px_tensor *dc);

// Propagates relevance backward through px_lstm_cell. The gates i, f and o are treated as
// constants, tanh passes relevance through unchanged, and each sum is split by the epsilon rule.
// `r_input` and `r_hidden` have shape (batch, hidden), and receive the relevance of the two terms
// of gate g. `r_next_h` and `r_next_c` may be NULL, which means zeros. Each output may be NULL.
px_status px_lstm_cell_lrp(struct px_device *device,
                           const struct px_tensor *input_gates,
                           const struct px_tensor *hidden_gates,
                           const struct px_tensor *c,
                           const struct px_tensor *r_next_h,
                           const struct px_tensor *r_next_c,
                           double eps,
                           const struct px_tensor *r_input,
                           const struct px_tensor *r_hidden,
                           const struct px_tensor *r_c);

// Computes one step of a GRU: `next_h = (1 - z) n + z h`. `input_gates` and `hidden_gates` each
// hold one term of the gates r, z and n, in that order. The gates r and z are the sigmoids of the
// sums of their two terms, and `n = tanh(input n + r * hidden n)`. `next_h` may overwrite `h`. See
// px_rnn_cell for shapes and dtypes.
px_status px_gru_cell(struct px_device *device,
                      const struct px_tensor *input_gates,
                      const struct px_tensor *hidden_gates,
                      const struct px_tensor *h,
                      const struct px_tensor *next_h);

// Computes the gradients of px_gru_cell. `dh` excludes the gradient that reaches `h` through
// `hidden_gates`. Each output may be NULL.
px_status px_gru_cell_backward(struct px_device *device,
                               const struct px_tensor *input_gates,
                               const struct px_tensor *hidden_gates,
                               const struct px_tensor *h,
                               const struct px_tensor *dnext_h,
                               px_write_mode mode,
                               const struct px_tensor *dinput_gates,
                               const struct px_tensor *dhidden_gates,
                               const struct px_tensor *dh);

// Propagates relevance backward through px_gru_cell, by the rule of px_lstm_cell_lrp. The gates r
// and z are treated as constants, and `r_input` and `r_hidden` receive the relevance of the two
// terms of gate n. Each output may be NULL.
px_status px_gru_cell_lrp(struct px_device *device,
                          const struct px_tensor *input_gates,
                          const struct px_tensor *hidden_gates,
                          const struct px_tensor *h,
                          const struct px_tensor *r_next_h,
                          double eps,
                          const struct px_tensor *r_input,
                          const struct px_tensor *r_hidden,
                          const struct px_tensor *r_h);

// Runs a recurrent cell over a batch of sequences, like one layer and one direction of PyTorch's
// RNN, LSTM or GRU.
//
// `x` is a float tensor of shape (batch, length, inputs). `y` has shape (batch, length, hidden),
// and receives the hidden state of each step. `weight_ih` has shape (gates * hidden, inputs),
// `weight_hh` has shape (gates * hidden, hidden), and the biases have shape (gates * hidden). `h0`
// and `c0` are the initial state. `hn` and `cn` receive the final state, and may overwrite the
// initial one. All four have shape (batch, hidden), and only an LSTM has `c0` and `cn`. Biases and
// states have the dtype of `x`, or f32 if `x` is half precision. For a half-precision `x`, the
// state is always carried between steps in f32. Every tensor except `x` and the weights may be
// NULL, which for an input means zeros.
//
// `lengths` is NULL or an integer tensor of shape (batch). Steps past a sample's length leave its
// state unchanged, and their `y` is 0. Fails with PX_ERROR_DATA if a length is negative or exceeds
// the length of `x`. If `reverse` is 1, each sample runs from its own last step to its first.
//
// `saved` receives the values that the backward and relevance passes need. It is f32, or f64 for
// f64 inputs, and has shape (batch, length, n * hidden), where n is 2 for an RNN, 6 for an LSTM and
// 5 for a GRU.
px_status px_recurrent_forward(struct px_device *device,
                               px_cell cell,
                               px_bool reverse,
                               const struct px_tensor *x,
                               const struct px_tensor *lengths,
                               const struct px_tensor *weight_ih,
                               const struct px_tensor *weight_hh,
                               const struct px_tensor *bias_ih,
                               const struct px_tensor *bias_hh,
                               const struct px_tensor *h0,
                               const struct px_tensor *c0,
                               const struct px_tensor *y,
                               const struct px_tensor *hn,
                               const struct px_tensor *cn,
                               const struct px_tensor *saved);

// Computes the gradients of px_recurrent_forward from the inputs of the forward pass and its output
// `saved`. `dy`, `dhn` and `dcn` may be NULL, which means zeros. Each output may be NULL. Each
// gradient has the dtype of `x`, or f32 if `x` is half precision. Past a sample's length, `dy` is
// not read and `dx` is 0, but `x` must be finite there if `dweight_ih` is requested.
px_status px_recurrent_backward(struct px_device *device,
                                px_cell cell,
                                px_bool reverse,
                                const struct px_tensor *x,
                                const struct px_tensor *lengths,
                                const struct px_tensor *weight_ih,
                                const struct px_tensor *weight_hh,
                                const struct px_tensor *saved,
                                const struct px_tensor *dy,
                                const struct px_tensor *dhn,
                                const struct px_tensor *dcn,
                                px_write_mode mode,
                                const struct px_tensor *dx,
                                const struct px_tensor *dweight_ih,
                                const struct px_tensor *dweight_hh,
                                const struct px_tensor *dbias_ih,
                                const struct px_tensor *dbias_hh,
                                const struct px_tensor *dh0,
                                const struct px_tensor *dc0);

// Propagates relevance backward through px_recurrent_forward (Arras et al. 2017). Gates are treated
// as constants, activations pass relevance through unchanged, and each sum is split by the epsilon
// rule, in which the biases absorb their share. The operands follow the rules of
// px_recurrent_backward.
px_status px_recurrent_lrp(struct px_device *device,
                           px_cell cell,
                           px_bool reverse,
                           const struct px_tensor *x,
                           const struct px_tensor *lengths,
                           const struct px_tensor *weight_ih,
                           const struct px_tensor *weight_hh,
                           const struct px_tensor *saved,
                           const struct px_tensor *r_y,
                           const struct px_tensor *r_hn,
                           const struct px_tensor *r_cn,
                           double eps,
                           const struct px_tensor *r_x,
                           const struct px_tensor *r_h0,
                           const struct px_tensor *r_c0);

// Computes RetNet's retention for each head: `S[t] = decay S[t-1] + k[t]^T v[t]` and
// `y[t] = q[t] S[t]`. Time and memory are linear in the sequence length. A step never affects
// earlier steps, even if it is NaN.
//
// `q` and `k` are float tensors of shape (batch, length, heads, key channels), with up to 64 heads.
// `v` and `y` have shape (batch, length, heads, value channels). `decays` is a host array with a
// value from 0 to 1 for each head. If it is empty, the decays are `1 - 2^(-5 - head)`.
// `initial_state` may be NULL, which means zeros. `final_state` may be NULL, and may overwrite
// `initial_state`. Both states have shape (batch, heads, key channels, value channels) and the
// dtype of `q`, or f32 if `q` is half precision.
px_status px_retnet_forward(struct px_device *device,
                            const struct px_tensor *q,
                            const struct px_tensor *k,
                            const struct px_tensor *v,
                            const double *decays,
                            size_t decay_count,
                            const struct px_tensor *initial_state,
                            const struct px_tensor *y,
                            const struct px_tensor *final_state);

// Computes the gradients of px_retnet_forward from the inputs of the forward pass. `dfinal_state`
// may be NULL, which means zeros. Each output may be NULL. All gradients have the dtype of `q`, or
// f32 if `q` is half precision.
px_status px_retnet_backward(struct px_device *device,
                             const struct px_tensor *q,
                             const struct px_tensor *k,
                             const struct px_tensor *v,
                             const double *decays,
                             size_t decay_count,
                             const struct px_tensor *initial_state,
                             const struct px_tensor *dy,
                             const struct px_tensor *dfinal_state,
                             px_write_mode mode,
                             const struct px_tensor *dq,
                             const struct px_tensor *dk,
                             const struct px_tensor *dv,
                             const struct px_tensor *dinitial_state);

// Propagates relevance backward through px_retnet_forward, given the inputs of the forward pass and
// its output `y`. The readout uses the bilinear rule, `r_y / stab(2 y)`, and each score's relevance
// is split equally between its query and its key. The initial state is treated as a constant. Each
// output may be NULL. Relevance has the dtype of `q`, or f32 if `q` is half precision.
px_status px_retnet_lrp(struct px_device *device,
                        const struct px_tensor *q,
                        const struct px_tensor *k,
                        const struct px_tensor *v,
                        const double *decays,
                        size_t decay_count,
                        const struct px_tensor *initial_state,
                        const struct px_tensor *y,
                        const struct px_tensor *r_y,
                        double eps,
                        const struct px_tensor *r_q,
                        const struct px_tensor *r_k,
                        const struct px_tensor *r_v);

// Computes the retention scores for inspection. This is the first half of the parallel form of
// px_retnet_forward. `scores` has shape (batch, heads, length, length) and the dtype of `q`, or f32
// if `q` is half precision. The entry in row t and column s is `decay^(t - s) q[t].k[s]` for s up
// to t, and 0 otherwise.
px_status px_retnet_scores(struct px_device *device,
                           const struct px_tensor *q,
                           const struct px_tensor *k,
                           const double *decays,
                           size_t decay_count,
                           const struct px_tensor *scores);

// Computes `y = scores v` for each head, which is the second half of the parallel form of
// retention. All three tensors have the same dtype.
px_status px_retnet_readout(struct px_device *device,
                            const struct px_tensor *scores,
                            const struct px_tensor *v,
                            const struct px_tensor *y);

// Computes Mamba's selective scan. For each channel, with `delta = softplus(z)`, it computes
// `h[t] = exp(delta[t] a) h[t-1] + delta[t] b[t] x[t]` and `y[t] = c[t].h[t] + d x[t]`.
//
// `x`, `z` and `y` have shape (batch, length, channels). `b` and `c` have shape
// (batch, length, states), with 1 to 256 states. All five are f32, f16 or bf16. `a` has shape
// (channels, states), and `d` has shape (channels) or is NULL. `a` and `d` may be f32 if `x` is
// half precision. Fails with PX_ERROR_DATA if an element of `a` is positive.
//
// `initial_state` and `final_state` are f32 tensors of shape (batch, channels, states). As in every
// scan, `initial_state` may be NULL, which means zeros and starts a new sequence. `final_state` may
// be NULL, and may overwrite `initial_state`. Processing a sequence in chunks gives bit-identical
// results to processing it whole.
px_status px_mamba_forward(struct px_device *device,
                           const struct px_tensor *x,
                           const struct px_tensor *z,
                           const struct px_tensor *a,
                           const struct px_tensor *b,
                           const struct px_tensor *c,
                           const struct px_tensor *d,
                           const struct px_tensor *initial_state,
                           const struct px_tensor *y,
                           const struct px_tensor *final_state);

// Computes the gradients of px_mamba_forward. Each gradient has the shape and dtype of its operand,
// but `da` and `dd` may be f32 if `x` is half precision. Each output may be NULL. `dfinal_state` is
// NULL, or the `dinitial_state` of the following chunk. The states are recomputed, so the forward
// pass need not have run.
px_status px_mamba_backward(struct px_device *device,
                            const struct px_tensor *x,
                            const struct px_tensor *z,
                            const struct px_tensor *a,
                            const struct px_tensor *b,
                            const struct px_tensor *c,
                            const struct px_tensor *d,
                            const struct px_tensor *initial_state,
                            const struct px_tensor *dy,
                            const struct px_tensor *dfinal_state,
                            px_write_mode mode,
                            const struct px_tensor *dx,
                            const struct px_tensor *dz,
                            const struct px_tensor *da,
                            const struct px_tensor *db,
                            const struct px_tensor *dc,
                            const struct px_tensor *dd,
                            const struct px_tensor *dinitial_state);

// Computes the relevance of `x` from the relevance of `y`, the output of px_mamba_forward. `delta`,
// `a`, `b` and `c` are treated as constants (MambaLRP, Jafari et al. 2024). `y` is then a sum of
// terms that are linear in `x`, and each term receives its value times `relevance / stab(y)`. The
// contribution of an initial state to `y` absorbs its share. `relevance` and `out` have the shape
// and dtype of `x`, but may be f32 if `x` is half precision. `eps` must be at least 0.
px_status px_mamba_lrp(struct px_device *device,
                       const struct px_tensor *x,
                       const struct px_tensor *z,
                       const struct px_tensor *a,
                       const struct px_tensor *b,
                       const struct px_tensor *c,
                       const struct px_tensor *d,
                       const struct px_tensor *y,
                       const struct px_tensor *relevance,
                       double eps,
                       const struct px_tensor *out);

// Computes a causal depthwise convolution, which filters each channel separately:
// `y[t] = bias + sum(weight[j] x[t - (kernel - 1) + j])`.
//
// `x` and `y` have shape (batch, length, channels), and are f32, f16 or bf16. `weight` has shape
// (channels, kernel), with a kernel size from 1 to 256, and `bias` has shape (channels) or is NULL.
// Both may be f32 if `x` is half precision. The states hold the latest steps of the input. They are
// f32 tensors of shape (batch, kernel - 1, channels), and work as in px_mamba_forward.
px_status px_causal_conv1d(struct px_device *device,
                           const struct px_tensor *x,
                           const struct px_tensor *weight,
                           const struct px_tensor *bias,
                           const struct px_tensor *initial_state,
                           const struct px_tensor *y,
                           const struct px_tensor *final_state);

// Computes the gradients of px_causal_conv1d. The operands follow the rules of px_mamba_backward.
px_status px_causal_conv1d_backward(struct px_device *device,
                                    const struct px_tensor *x,
                                    const struct px_tensor *weight,
                                    const struct px_tensor *initial_state,
                                    const struct px_tensor *dy,
                                    const struct px_tensor *dfinal_state,
                                    px_write_mode mode,
                                    const struct px_tensor *dx,
                                    const struct px_tensor *dweight,
                                    const struct px_tensor *dbias,
                                    const struct px_tensor *dinitial_state);

// Computes RWKV's token shift, `y[m, :, t] = mu[m] x[t] + (1 - mu[m]) x[t-1]`, for each mix `m`,
// such as the mixes for r, k and v.
//
// `x` has shape (batch, length, channels), and `y` has shape (mixes, batch, length, channels). Both
// are f32, f16 or bf16. `mu` has shape (mixes, channels), with at least one mix, and may be f32 if
// `x` is half precision. The states hold the latest step of the input. They are f32 tensors of
// shape (batch, 1, channels), and work as in px_mamba_forward.
px_status px_rwkv_token_shift(struct px_device *device,
                              const struct px_tensor *x,
                              const struct px_tensor *mu,
                              const struct px_tensor *initial_state,
                              const struct px_tensor *y,
                              const struct px_tensor *final_state);

// Computes the gradients of px_rwkv_token_shift. `dx` is summed over the mixes. The operands follow
// the rules of px_mamba_backward.
px_status px_rwkv_token_shift_backward(struct px_device *device,
                                       const struct px_tensor *x,
                                       const struct px_tensor *mu,
                                       const struct px_tensor *initial_state,
                                       const struct px_tensor *dy,
                                       const struct px_tensor *dfinal_state,
                                       px_write_mode mode,
                                       const struct px_tensor *dx,
                                       const struct px_tensor *dmu,
                                       const struct px_tensor *dinitial_state);

// Computes the relevance of `x` from the relevance of `y`, the output of px_rwkv_token_shift. It
// uses the epsilon rule, and sums over the mixes. The other rules are those of px_mamba_lrp.
px_status px_rwkv_token_shift_lrp(struct px_device *device,
                                  const struct px_tensor *x,
                                  const struct px_tensor *mu,
                                  const struct px_tensor *y,
                                  const struct px_tensor *relevance,
                                  double eps,
                                  const struct px_tensor *out);

// Computes the time mixing of RWKV-4. Each step outputs `y[t] = sigmoid(r[t]) (a + e^(u + k[t])
// v[t]) / (b + e^(u + k[t]))`, and then updates `a = e^-w a + e^k[t] v[t]` and
// `b = e^-w b + e^k[t]`. The exponentials never overflow.
//
// `r`, `k`, `v` and `y` have shape (batch, length, channels), and are f32, f16 or bf16. If `r` is
// NULL, the output is not gated. `w` and `u` have shape (channels), and may be f32 if `k` is half
// precision. Fails with PX_ERROR_DATA if an element of `w` is negative.
//
// The states are f32 tensors of shape (batch, 3, channels), and work as in px_mamba_forward. Their
// three rows are `a e^-p`, `b e^-p` and a running maximum `p`. A `b` of 0 means that no step has
// been processed.
px_status px_rwkv_forward(struct px_device *device,
                          const struct px_tensor *r,
                          const struct px_tensor *k,
                          const struct px_tensor *v,
                          const struct px_tensor *w,
                          const struct px_tensor *u,
                          const struct px_tensor *initial_state,
                          const struct px_tensor *y,
                          const struct px_tensor *final_state);

// Computes the gradients of px_rwkv_forward. The operands follow the rules of px_mamba_backward,
// and `dr` requires `r`. The gradient of a state has shape (batch, 2, channels). It covers the
// state's first two rows, with `p` held constant.
px_status px_rwkv_backward(struct px_device *device,
                           const struct px_tensor *r,
                           const struct px_tensor *k,
                           const struct px_tensor *v,
                           const struct px_tensor *w,
                           const struct px_tensor *u,
                           const struct px_tensor *initial_state,
                           const struct px_tensor *dy,
                           const struct px_tensor *dfinal_state,
                           px_write_mode mode,
                           const struct px_tensor *dr,
                           const struct px_tensor *dk,
                           const struct px_tensor *dv,
                           const struct px_tensor *dw,
                           const struct px_tensor *du,
                           const struct px_tensor *dinitial_state);

// Computes the relevance of `v` from the relevance of `y`, the output of px_rwkv_forward for the
// same operands. `v` is the only input that receives relevance. The other rules are those of
// px_mamba_lrp.
px_status px_rwkv_lrp(struct px_device *device,
                      const struct px_tensor *r,
                      const struct px_tensor *k,
                      const struct px_tensor *v,
                      const struct px_tensor *w,
                      const struct px_tensor *u,
                      const struct px_tensor *initial_state,
                      const struct px_tensor *y,
                      const struct px_tensor *relevance,
                      double eps,
                      const struct px_tensor *out);

// Computes half the sum of `(prediction - target)^2`, divided by the size of the first axis. The
// loss is 0 if that axis is empty. This differs from PyTorch's default, the mean over all elements:
// it equals that mean times half the number of elements in a sample.
//
// `loss` is a single element of any float dtype. `gradient` receives the gradient with respect to
// `prediction`, and may overwrite `prediction`. Either output may be NULL.
px_status px_mse_loss(struct px_device *device,
                      const struct px_tensor *prediction,
                      const struct px_tensor *target,
                      const struct px_tensor *loss,
                      const struct px_tensor *gradient);

// Computes the binary cross entropy between `sigmoid(prediction)` and the probabilities in
// `target`, averaged over all elements. `loss` and `gradient` work as in px_mse_loss.
px_status px_bce_with_logits(struct px_device *device,
                             const struct px_tensor *prediction,
                             const struct px_tensor *target,
                             const struct px_tensor *loss,
                             const struct px_tensor *gradient);

// Computes the softmax over the last axis of `logits` and the negative log-likelihood, in one pass.
// `targets` holds an integer class for each row. A row whose class is `ignore_index` has a loss and
// a gradient of 0. Fails with PX_ERROR_DATA if any other class is out of range.
//
// Each output may be NULL. `loss` is a single element, which receives the mean over the rows that
// are not ignored, or 0 if all are ignored. `row_losses` has one element per row. Both may have any
// float dtype. `gradient` receives the gradient of `loss`. Either `probabilities` or `gradient` may
// overwrite `logits`.
px_status px_cross_entropy(struct px_device *device,
                           const struct px_tensor *logits,
                           const struct px_tensor *targets,
                           int64_t ignore_index,
                           const struct px_tensor *loss,
                           const struct px_tensor *row_losses,
                           const struct px_tensor *probabilities,
                           const struct px_tensor *gradient);

// Computes the gradient of `sum(row_gradients * row_losses)` with respect to `logits`, where the
// row losses are those of px_cross_entropy. `row_gradients` has one value per row, in any float
// dtype. Supports in-place operation.
px_status px_cross_entropy_backward(struct px_device *device,
                                    const struct px_tensor *logits,
                                    const struct px_tensor *targets,
                                    int64_t ignore_index,
                                    const struct px_tensor *row_gradients,
                                    px_write_mode mode,
                                    const struct px_tensor *dlogits);

// Fills `options` with the default values. `size` is `sizeof *options`.
px_status px_lrp_options_init(struct px_lrp_options *options, size_t size);

// Computes `out = relevance / stab(z)` for float tensors of the same shape. `stab(z)` is `z + eps`
// for `z >= 0`, and `z - eps` otherwise. Where `stab(z)` is 0, the result is 0. If `gate` selects a
// sign, the result is exactly 0 wherever `gating` does not have that sign. `gating` has the shape
// and dtype of `z`, and must be NULL without a gate. Supports in-place operation.
//
// In all px_lrp_ functions, both input and output relevance may be f32 if the activations are half
// precision.
px_status px_lrp_stabilized_divide(struct px_device *device,
                                   const struct px_tensor *relevance,
                                   const struct px_tensor *z,
                                   double eps,
                                   px_lrp_gate gate,
                                   const struct px_tensor *gating,
                                   const struct px_tensor *out);

// Propagates relevance backward through px_linear. `relevance` belongs to the layer's outputs
// before any activation, and `out` receives the relevance of `x`. `bias` may be NULL.
px_status px_lrp_linear(struct px_device *device,
                        const struct px_tensor *x,
                        const struct px_tensor *weight,
                        const struct px_tensor *bias,
                        const struct px_lrp_options *options,
                        const struct px_tensor *relevance,
                        const struct px_tensor *out);

// Propagates relevance backward through px_conv2d. `relevance` belongs to the convolution's
// outputs, and `out` receives the relevance of `x`. `bias` may be NULL. The padding receives no
// relevance, and is left out of all sums.
px_status px_lrp_conv2d(struct px_device *device,
                        const struct px_tensor *x,
                        const struct px_tensor *weight,
                        const struct px_tensor *bias,
                        const struct px_window_options *window,
                        int64_t groups,
                        const struct px_lrp_options *options,
                        const struct px_tensor *relevance,
                        const struct px_tensor *out);

// Computes the relevance of one term of a sum: `out = summand * relevance / stab(sum)`. Supports
// in-place operation.
px_status px_lrp_residual(struct px_device *device,
                          const struct px_tensor *summand,
                          const struct px_tensor *sum,
                          const struct px_tensor *relevance,
                          double eps,
                          const struct px_tensor *out);

// Propagates relevance backward through the product of two activations `a` and `b`, which is
// elementwise by default. Each factor receives its terms times `relevance / stab(2 * product)`.
// Either of `out_a` and `out_b` may be NULL.
px_status px_lrp_bilinear(struct px_device *device,
                          const struct px_tensor *a,
                          const struct px_tensor *b,
                          uint64_t flags,
                          const struct px_tensor *relevance,
                          double eps,
                          const struct px_tensor *out_a,
                          const struct px_tensor *out_b);

// Propagates relevance backward through px_softmax: `out = x * (relevance - y * sum(relevance))`,
// with the sum along `axis`. `y` is the softmax of `x`. The result is 0 wherever `y` is 0. Supports
// in-place operation.
px_status px_lrp_softmax(struct px_device *device,
                         const struct px_tensor *x,
                         const struct px_tensor *y,
                         int32_t axis,
                         const struct px_tensor *relevance,
                         const struct px_tensor *out);

// Propagates relevance backward through px_pool2d, from its outputs to `x`. Max pooling gives all
// relevance to the largest element, and average pooling uses the epsilon rule.
px_status px_lrp_pool2d(struct px_device *device,
                        px_pool_op op,
                        const struct px_tensor *x,
                        const struct px_window_options *window,
                        uint64_t flags,
                        const struct px_tensor *relevance,
                        double eps,
                        const struct px_tensor *out);

// Returns the length of the u8 vector that holds a quantized matrix of `rows` by `cols` weights.
// `cols` must be a multiple of the format's block size.
px_status px_quantized_bytes(px_quantization quantization, int64_t rows, int64_t cols, size_t *out);

// Quantizes the float matrix `x` into `blocks`, a contiguous u8 vector with the length that
// px_quantized_bytes returns. The layout of `blocks` is internal to the library, so do not store
// it. Quantization runs on the CPU, and gives the same blocks on every device. Fails with
// PX_ERROR_DATA if a value is not finite, or if its scale is too large for an f16.
px_status px_quantize(struct px_device *device,
                      px_quantization quantization,
                      const struct px_tensor *x,
                      const struct px_tensor *blocks);

// Converts the `blocks` from px_quantize back to floats. `out` is an f32, f16 or bf16 matrix with
// the shape of the original matrix.
px_status px_dequantize(struct px_device *device,
                        px_quantization quantization,
                        const struct px_tensor *blocks,
                        const struct px_tensor *out);

// Computes `out = x weight^T + bias` with a quantized weight. `blocks` comes from px_quantize, and
// holds a weight of shape (outputs, inputs). `x` has shape (rows, inputs), and is f32, f16 or bf16.
// `out` has shape (rows, outputs), and `bias` has shape (outputs) or is NULL. Each of those two is
// f32 or has the dtype of `x`.
//
// The CPU rounds each group of 32 inputs, or of 16 for Q8_0 and Q6_K, to 8 bits relative to the
// group's largest magnitude. A GPU may round both factors to TF32, or to the half-precision dtype
// of `x`.
px_status px_quantized_linear(struct px_device *device,
                              px_quantization quantization,
                              const struct px_tensor *x,
                              const struct px_tensor *blocks,
                              const struct px_tensor *bias,
                              const struct px_tensor *out);

// Computes the gradient of px_quantized_linear with respect to its input: `dx = dy weight`. `dx`
// and `dy` have the same dtype, and the weight is rounded to that dtype.
px_status px_quantized_linear_backward(struct px_device *device,
                                       px_quantization quantization,
                                       const struct px_tensor *blocks,
                                       const struct px_tensor *dy,
                                       px_write_mode mode,
                                       const struct px_tensor *dx);

// Quantizes the weights of the model's dense layers and token embeddings. A language model gets the
// mix of formats that llama.cpp would choose, with more bits where they matter most. A matrix is
// left unchanged if its row length is not a multiple of 32, or if it is already quantized.
//
// Quantized weights are frozen, and px_model_read_parameter returns their values. Gradients and
// relevance pass through them. The call clears the model's gradient, and detaches earlier views
// from px_model_parameters from the model. If the call fails, the model is unchanged.
px_status px_model_quantize(struct px_model *model, px_quantization quantization);

// Writes the model to a GGUF file that llama.cpp can run. The model must be a llama, mistral, qwen2
// or qwen3 from px_model_load_pretrained. Its matrices are written in their current format or
// dtype. The file includes `tokenizer` and its chat template, and has no vocabulary if `tokenizer`
// is NULL. llama.cpp has no sliding window for these models, so the file's context length is
// limited to the model's window.
px_status px_model_save_gguf(struct px_model *model,
                             struct px_tokenizer *tokenizer,
                             const char *path);

// Fills the u64 tensor `out` with random bits from the Philox stream (seed, stage, item). The
// elements, in row-major order, are the draws `first`, `first + 1` and so on. The bits are the same
// on every device. The library uses the stages from 2^31 up for its own random numbers.
px_status px_philox_fill(struct px_device *device,
                         uint64_t seed,
                         uint32_t stage,
                         uint64_t item,
                         uint64_t first,
                         const struct px_tensor *out);

// Fills the float tensor `out` with uniform random numbers in [0, 1). Each element uses one draw of
// px_philox_fill, and reads as many of its top bits as the dtype's significand holds (53, 24, 11 or
// 8) as a binary fraction.
px_status px_random_uniform(struct px_device *device,
                            uint64_t seed,
                            uint32_t stage,
                            uint64_t item,
                            uint64_t first,
                            const struct px_tensor *out);

// Fills the float tensor `out` with normally distributed random numbers:
// `mean + deviation * sqrt(-2 ln u) * cos(2 pi v)`. Each element uses one Philox draw, and `u` and
// `v` are `(word + 0.5) / 2^32` for the draw's high and low 32-bit word.
px_status px_random_normal(struct px_device *device,
                           uint64_t seed,
                           uint32_t stage,
                           uint64_t item,
                           uint64_t first,
                           double mean,
                           double deviation,
                           const struct px_tensor *out);

// Applies dropout to the float tensor `x`. An element is multiplied by 0 if the high 32-bit word of
// its Philox draw is below `rate * 2^32`, and by `1 / (1 - rate)` otherwise. For the backward pass,
// make the same call on the gradient. Supports in-place operation.
px_status px_dropout(struct px_device *device,
                     uint64_t seed,
                     uint32_t stage,
                     uint64_t item,
                     uint64_t first,
                     const struct px_tensor *x,
                     double rate,
                     const struct px_tensor *out);

// Computes the exact cost of the cheapest path from each cell of a layered grid to any target.
// `pass` marks the passable cells, and `target` marks the targets. Both are u8 tensors of shape
// (layers, height, width), in which any nonzero value marks a cell. `via_pass` is a u8 tensor of
// shape (height, width), or NULL if there are no vias. `out` is an i32 tensor with the shape of
// `pass`.
//
// Within a layer, a move between two passable cells costs `step` to the four direct neighbours, and
// `diag` to the four diagonal neighbours, even past blocked corners. Where `via_pass` is set, a
// move from a passable cell to the same position on any other layer costs `via`. A target has a
// cost of 0 even if it is blocked, but can then be reached only through a via. No cost may be
// negative.
//
// `rounds`, which may be NULL, receives the number of the solver's passes. That number depends on
// the device, and on a GPU may vary between runs, but the computed costs do not. The call waits for
// the device.
px_status px_field_solve(struct px_device *device,
                         const struct px_tensor *pass,
                         const struct px_tensor *via_pass,
                         const struct px_tensor *target,
                         int32_t step,
                         int32_t diag,
                         int32_t via,
                         const struct px_tensor *out,
                         uint32_t *rounds);

// Fills `options` with the default values. `size` is `sizeof *options`.
px_status px_rl_loss_options_init(struct px_rl_loss_options *options, size_t size);

// Computes the DQN loss: the squared or Huber error between each row's target and its Q-value for
// the action taken, times the row's weight. `weights` may be NULL, which means ones.
//
// The following holds for all reinforcement learning losses. `q` or `logits` is f32, f16 or bf16,
// with the actions along its last axis. `actions` has an integer for each row, and the call fails
// with PX_ERROR_DATA if one is out of range. Other operands with one number per row may have any
// float dtype. Each output may be NULL. `loss` is a single element, which receives the mean of
// `row_losses`, or 0 if there are no rows. `gradient` receives the gradient of `loss`, and may
// overwrite `q` or `logits`.
px_status px_dqn_loss(struct px_device *device,
                      const struct px_tensor *q,
                      const struct px_tensor *actions,
                      const struct px_tensor *targets,
                      const struct px_tensor *weights,
                      const struct px_rl_loss_options *options,
                      const struct px_tensor *loss,
                      const struct px_tensor *row_losses,
                      const struct px_tensor *gradient);

// Computes DQN's target for each row of the next states' Q-values:
// `out = rewards + gamma * q_eval[argmax q_select]`, or just the reward where `done` is nonzero.
// For double DQN, pass the online network's values as `q_select`, and the target network's as
// `q_eval`.
//
// `q_select` has the shape and dtype of `q_eval`, or is NULL to use `q_eval` for both. `done` has
// any dtype, or is NULL. Set it where an episode terminated, but not where a time limit truncated
// it. `gamma` is from 0 to 1. Shapes and dtypes follow the rules of px_dqn_loss, and `out` may
// overwrite `rewards`.
px_status px_dqn_target(struct px_device *device,
                        const struct px_tensor *rewards,
                        const struct px_tensor *done,
                        const struct px_tensor *q_select,
                        const struct px_tensor *q_eval,
                        double gamma,
                        const struct px_tensor *out);

// Computes the policy gradient loss, `-log p(action) * return`, for each row, where `p` is the
// softmax of the row's logits. A logit of -inf masks an action that was not taken. `entropies`
// receives the entropy of each row. See px_dqn_loss for the other operands.
px_status px_policy_gradient_loss(struct px_device *device,
                                  const struct px_tensor *logits,
                                  const struct px_tensor *actions,
                                  const struct px_tensor *returns,
                                  const struct px_rl_loss_options *options,
                                  const struct px_tensor *loss,
                                  const struct px_tensor *row_losses,
                                  const struct px_tensor *entropies,
                                  const struct px_tensor *gradient);

// Computes PPO's clipped loss, `-min(ratio * advantage, clip(ratio) * advantage)`, for each row,
// where the ratio is `exp(log p(action) - old_log_probability)`. `clipped` is a bool tensor that is
// set to true where the second term is smaller, so that only the entropy has a gradient. A ratio
// that lies exactly on a bound gets half of its gradient, as in PyTorch 2.16. See
// px_policy_gradient_loss for the other operands.
px_status px_ppo_loss(struct px_device *device,
                      const struct px_tensor *logits,
                      const struct px_tensor *actions,
                      const struct px_tensor *advantages,
                      const struct px_tensor *old_log_probabilities,
                      const struct px_rl_loss_options *options,
                      const struct px_tensor *loss,
                      const struct px_tensor *row_losses,
                      const struct px_tensor *entropies,
                      const struct px_tensor *ratios,
                      const struct px_tensor *clipped,
                      const struct px_tensor *gradient);

// Computes generalized advantage estimates (GAE). All tensors have the same shape, and time runs
// along `axis`:
//
//     error[t] = rewards[t] + gamma * next_values[t] - values[t]
//     advantages[t] = error[t] + gamma * lambda * advantages[t + 1]
//     returns[t] = advantages[t] + values[t]
//
// `next_values[t]` is the value of the state that step `t` led to, before any reset. Where
// `terminated` is nonzero, the terms with `next_values[t]` and `advantages[t + 1]` are both
// dropped. Where `truncated` is nonzero, and at the last step, only the term with
// `advantages[t + 1]` is dropped. `gamma` and `lambda` are from 0 to 1.
//
// `rewards` is f32, f16 or bf16. `terminated` and `truncated` may have any dtype, and the other
// tensors any float dtype. Every tensor except `rewards` may be NULL, which for an input means
// zeros. Without values, a `lambda` of 1 gives the discounted returns.
px_status px_gae(struct px_device *device,
                 const struct px_tensor *rewards,
                 const struct px_tensor *values,
                 const struct px_tensor *next_values,
                 const struct px_tensor *terminated,
                 const struct px_tensor *truncated,
                 int32_t axis,
                 double gamma,
                 double lambda,
                 const struct px_tensor *advantages,
                 const struct px_tensor *returns);

// Computes the soft update `destination = tau * source + (1 - tau) * destination`. The tensors hold
// floats and have the same shape, and `tau` is from 0 to 1. Elements that are equal in both tensors
// stay exactly equal. If `tau` is 1, `destination` is not read. A half-precision destination loses
// small updates to rounding, so keep it in f32, or use px_model_polyak_blend.
px_status px_polyak_blend(struct px_device *device,
                          const struct px_tensor *source,
                          double tau,
                          const struct px_tensor *destination);

// Samples an action from the softmax of each row of `logits`, which is f32, f16 or bf16. Row `i`
// uses the f32 that px_random_uniform produces for draw `first + i`, and picks the first action
// whose cumulative probability exceeds that number. An action whose logit is -inf is never sampled.
// Fails with PX_ERROR_DATA if a row contains only -inf, or contains NaN or +inf. `actions` receives
// an integer for each row. `log_probabilities` receives the log-probabilities of those actions in
// any float dtype, and may be NULL.
px_status px_sample_categorical(struct px_device *device,
                                uint64_t seed,
                                uint32_t stage,
                                uint64_t item,
                                uint64_t first,
                                const struct px_tensor *logits,
                                const struct px_tensor *actions,
                                const struct px_tensor *log_probabilities);

// Samples from a tanh-squashed Gaussian policy: `actions = tanh(mean + exp(log_std) * noise)`.
// These tensors have the same shape, and are f32, f16 or bf16. Fill `noise` with px_random_normal,
// or pass NULL for zeros. `log_probabilities` receives the log-density of each row of the last
// axis, in any float dtype. The density includes the correction for the slope of tanh, and stays
// finite where an action rounds to 1. Either output may be NULL.
px_status px_tanh_gaussian(struct px_device *device,
                           const struct px_tensor *mean,
                           const struct px_tensor *log_std,
                           const struct px_tensor *noise,
                           const struct px_tensor *actions,
                           const struct px_tensor *log_probabilities);

// Computes the gradients of px_tanh_gaussian for the same `noise`. `dactions` and
// `dlog_probabilities` are the gradients of its outputs, and either may be NULL, which means zeros.
// Each of `dmean` and `dlog_std` may be NULL.
px_status px_tanh_gaussian_backward(struct px_device *device,
                                    const struct px_tensor *mean,
                                    const struct px_tensor *log_std,
                                    const struct px_tensor *noise,
                                    const struct px_tensor *dactions,
                                    const struct px_tensor *dlog_probabilities,
                                    px_write_mode mode,
                                    const struct px_tensor *dmean,
                                    const struct px_tensor *dlog_std);

// Applies the fuzzy logic operation `op` elementwise, under the t-norm `norm`. The tensors have the
// same shape, and are f32, f16 or bf16. `b` is NULL for PX_LOGIC_NOT. Values outside the range from
// 0 to 1 go through the formulas unchecked. Supports in-place operation.
px_status px_logic(struct px_device *device,
                   px_logic_op op,
                   px_t_norm norm,
                   const struct px_tensor *a,
                   const struct px_tensor *b,
                   const struct px_tensor *out);

// Computes the gradients of px_logic. Each of `da` and `db` may be NULL, and supports in-place
// operation.
px_status px_logic_backward(struct px_device *device,
                            px_logic_op op,
                            px_t_norm norm,
                            const struct px_tensor *a,
                            const struct px_tensor *b,
                            const struct px_tensor *dy,
                            px_write_mode mode,
                            const struct px_tensor *da,
                            const struct px_tensor *db);

// Propagates relevance backward through px_logic, using the rule of the t-norm and the stabilizer
// of px_lrp_stabilized_divide. Relevance may be f32 if the operands are half precision. Each of
// `out_a` and `out_b` may be NULL, and supports in-place operation.
px_status px_logic_lrp(struct px_device *device,
                       px_logic_op op,
                       px_t_norm norm,
                       const struct px_tensor *a,
                       const struct px_tensor *b,
                       const struct px_tensor *relevance,
                       double eps,
                       const struct px_tensor *out_a,
                       const struct px_tensor *out_b);

// Computes the power mean `mean(x^p)^(1/p)` along `axis`, which serves as a fuzzy quantifier. `x`
// is f32, f16 or bf16, and the axis must not be empty. `p` is any nonzero number. A large `p`
// approaches the maximum ("there exists"), and a very negative `p` approaches the minimum ("for
// all"). The intermediate powers never overflow or underflow. A negative element makes its mean
// NaN. `out` either omits the axis or keeps it with size 1.
px_status px_power_mean(struct px_device *device,
                        const struct px_tensor *x,
                        int32_t axis,
                        double p,
                        const struct px_tensor *out);

// Computes the gradient of px_power_mean. Where a mean is 0, the gradient is the limit as all zeros
// in that mean grow at the same rate. In any other mean, an element of 0 has an infinite gradient
// if `p` is between 0 and 1.
px_status px_power_mean_backward(struct px_device *device,
                                 const struct px_tensor *x,
                                 int32_t axis,
                                 double p,
                                 const struct px_tensor *dy,
                                 px_write_mode mode,
                                 const struct px_tensor *dx);

// Distributes the relevance of each power mean among its elements, in proportion to `x^p`. The
// relevance of a mean of 0 is split evenly among its zero elements. The total relevance is
// conserved. Relevance may be f32 if `x` is half precision.
px_status px_power_mean_lrp(struct px_device *device,
                            const struct px_tensor *x,
                            int32_t axis,
                            double p,
                            const struct px_tensor *relevance,
                            const struct px_tensor *out);

// Starts timing every op on the device, including the ops of a model's passes and of an optimizer's
// steps. Profiling does not change any result. The call synchronizes the device. While it is
// profiled, a GPU waits for each op and does not replay captured graphs. Fails with PX_ERROR_STATE
// if the device is already being profiled.
px_status px_profile_start(struct px_device *device);

// Stops profiling the device, and returns the profile. Free it with px_profile_free. Fails with
// PX_ERROR_STATE if the device is not being profiled.
px_status px_profile_stop(struct px_device *device, struct px_profile **out);

// Frees a profile and its strings.
px_status px_profile_free(struct px_profile *profile);

// Returns the number of rows in a profile. Once there are 4,096 rows, all further shapes of an op
// share one row.
px_status px_profile_row_count(struct px_profile *profile, size_t *out);

// Returns row `index` of a profile. The rows are sorted by time, longest first.
px_status px_profile_describe_row(struct px_profile *profile,
                                  size_t index,
                                  struct px_profile_row *out);

// Returns a profile as a printable table, with each row's share of the time, arithmetic rate and
// bandwidth. The text is valid as long as the profile is.
px_status px_profile_text(struct px_profile *profile, const char **out);

// Writes the first 1,048,576 calls of a profile to `path` in the Trace Event format, a JSON format
// that Perfetto opens. The file is replaced atomically.
px_status px_profile_write_trace(struct px_profile *profile, const char *path);

// Returns the number of op names in the registry. The number never decreases, and the built-in ops
// come first.
px_status px_op_count(size_t *out);

// Returns the name of the op at `index` in the registry. The string is static. A built-in op's name
// is the name of its function without the prefix, followed by its constant if it has one, as in
// "softmax" and "unary.gelu_tanh".
px_status px_op_name(size_t index, const char **out);

// Returns whether `device` can run the op `name` on `dtype`. Fails with PX_ERROR_NOT_FOUND if no op
// has that name.
px_status px_op_supported(struct px_device *device, const char *name, px_dtype dtype, px_bool *out);

// Registers a custom op under `name` for the whole process. The registration covers one `kind` of
// device and one `dtype`, which is the dtype of the op's first input and of its outputs. Register
// the same name again for other kinds and dtypes. `definition` is copied.
px_status px_op_register(const char *name,
                         px_device_kind kind,
                         px_dtype dtype,
                         const struct px_op_definition *definition);

// Removes one registration made by px_op_register. Models that already use the op keep it.
px_status px_op_unregister(const char *name, px_device_kind kind, px_dtype dtype);

// Runs the forward pass of the custom op `name`, after validating the operands as for any other op.
px_status px_op_call(struct px_device *device,
                     const char *name,
                     const struct px_tensor *inputs,
                     size_t input_count,
                     const struct px_tensor *outputs,
                     size_t output_count);

// Fills `options` with the default values. `size` is `sizeof *options`.
px_status px_model_options_init(struct px_model_options *options, size_t size);

// Creates an empty model on `device`. Free it with px_model_free.
px_status px_model_create(struct px_device *device,
                          const struct px_model_options *options,
                          struct px_model **out);

// Sets the precision in which the model computes from now on. A forward pass that is waiting for
// its backward pass is discarded.
px_status px_model_set_precision(struct px_model *model, px_precision precision);

// Frees a model, which invalidates the views and the names of its parameters.
px_status px_model_free(struct px_model *model);

// Creates an independent copy of a model on `device`, which may be any device. The copy has the
// same parameters and random state.
px_status px_model_clone(struct px_model *model, struct px_device *device, struct px_model **out);

// Copies the parameters of `source` into the model. `source` must have the same parameter shapes,
// but may be on any device, have any dtype, and be in the middle of a fit. The copy is atomic with
// respect to the predictions and training steps of both models.
px_status px_model_copy_parameters(struct px_model *model, struct px_model *source);

// Moves the parameters of the model, typically a target network, toward those of `source` by
// applying px_polyak_blend with `tau`. Running statistics and frozen parameters are included.
// `source` must have the same parameter shapes, and be on the same device. The update is atomic
// with respect to the predictions and training steps of both models.
px_status px_model_polyak_blend(struct px_model *model, struct px_model *source, double tau);

// Sets the options of PX_LOSS_DQN, PX_LOSS_POLICY_GRADIENT and PX_LOSS_PPO. Passing NULL restores
// the defaults. Clones and checkpoints keep the options, and changing them between steps does not
// compile a new plan.
px_status px_model_set_rl_loss_options(struct px_model *model,
                                       const struct px_rl_loss_options *options);

// Returns the model's current sizes and counters.
px_status px_model_summarize(struct px_model *model, struct px_model_summary *out);

// Returns views of one parameter and of its gradient, in `values` and `gradient`. Either output may
// be NULL. `name` is a parameter's name, such as "hidden.weight", whose shape is (units, inputs).
// If `name` is NULL, the views are flat vectors of all parameters, concatenated in the order of
// their layers. You may read and write the views between other calls on the model. Their buffers
// belong to the model, so do not free them.
//
// If you only need to read a parameter, prefer px_model_read_parameter. Before every call, the
// model must assume that a viewed parameter has changed. Also, once any gradient is viewed,
// gradient memory is allocated for frozen parameters too.
//
// Two events invalidate earlier views, and using such a view fails with PX_ERROR_HANDLE. Adding
// parameters invalidates the views of the gradient. Viewing the flat values invalidates earlier
// views of the values if the parameters were stored in several blocks, as they are after parameters
// are added to a model that has been used, and with PX_PRETRAINED_KEEP_MAPPED.
px_status px_model_parameters(struct px_model *model,
                              const char *name,
                              struct px_tensor *values,
                              struct px_tensor *gradient);

// Copies the parameter `name` into `out`. If `name` is NULL, it copies the flat vector of all
// parameters. `out` has the parameter's shape, and may have any float dtype and be on any device.
// px_model_find_node and px_model_node_shape give that shape. Unlike a view, a copy does not slow
// down later calls.
px_status px_model_read_parameter(struct px_model *model,
                                  const char *name,
                                  const struct px_tensor *out);

// Returns the name of the parameter at `index`, in the order of the flat parameter vector. The
// string is valid as long as the model is.
px_status px_model_parameter_name(struct px_model *model, size_t index, const char **out);

// Freezes or unfreezes parameters. If `frozen` is 1, training steps leave them unchanged, and if
// `frozen` is 0, they are trained again. `name` is the name of a parameter or of a layer, or NULL
// for all parameters. A frozen parameter's gradient is 0, and takes no time or memory. An optimizer
// keeps state only for the parameters that it has trained.
px_status px_model_freeze(struct px_model *model, const char *name, px_bool frozen);

// Adds an input to the model. `shape` is the shape of one sample. Calls pass the inputs in the
// order in which they were added, each with the batch as an additional first axis. The data may
// have any dtype, and is cast.
px_status px_model_input(struct px_model *model, uint32_t rank, const int64_t *shape, px_node *out);

// Adds an input of any `dtype` to the model. `shape` is the full shape, including the batch axis if
// there is one. `name` is the input's name for px_model_find_node and for error messages, and may
// be NULL.
//
// `axis_names` is NULL or has `rank` entries, each of which is NULL or the name of a variable axis.
// Axes with the same name must have the same size in a call. The other functions that add inputs
// name their first axis "batch", and a fit requires the first axes of all inputs to have the same
// name. For a named axis, `shape` gives its typical size, or 0 or -1 if it has none. A layer whose
// parameters depend on an axis requires a typical size.
//
// Calls may pass a float input in any dtype. They must pass any other input as integers or bool.
px_status px_model_typed_input(struct px_model *model,
                               const char *name,
                               px_dtype dtype,
                               uint32_t rank,
                               const int64_t *shape,
                               const char *const *axis_names,
                               px_node *out);

// Adds a dense layer, which applies px_linear over the last axis of `input` and has `units`
// outputs. Its parameters are "name.weight" and "name.bias". If `name` is NULL, the layer is named
// with a number. The weights are initialized from a normal distribution with standard deviation
// `1 / sqrt(inputs)`, times `sqrt(2)` for relu, and the biases to 0. `flags` is 0 or
// PX_LAYER_NO_BIAS.
px_status px_model_dense(struct px_model *model,
                         const char *name,
                         px_node input,
                         int64_t units,
                         px_unary_op activation,
                         uint64_t flags,
                         px_node *out);

// Adds a layer that applies px_layer_norm over the last axis of `input`. "name.weight" is
// initialized to 1, and "name.bias" to 0. `name` and `flags` work as in px_model_dense.
px_status px_model_layer_norm(struct px_model *model,
                              const char *name,
                              px_node input,
                              double eps,
                              uint64_t flags,
                              px_node *out);

// Adds a layer like px_model_layer_norm that normalizes along any one `axis`, such as axis 1 for
// the channels of images.
px_status px_model_layer_norm_along(struct px_model *model,
                                    const char *name,
                                    px_node input,
                                    int32_t axis,
                                    double eps,
                                    uint64_t flags,
                                    px_node *out);

// Adds a layer that applies px_rms_norm over the last axis of `input`. "name.weight" is initialized
// to 1.
px_status px_model_rms_norm(struct px_model *model,
                            const char *name,
                            px_node input,
                            double eps,
                            px_node *out);

// Adds a layer that applies the px_unary function `op` to `input`. The result has the shape of
// `input`.
px_status px_model_activation(struct px_model *model, px_node input, px_unary_op op, px_node *out);

// Adds a leaky ReLU layer, which multiplies the negative elements of `input` by `slope`.
px_status px_model_leaky_relu(struct px_model *model, px_node input, double slope, px_node *out);

// Adds an ELU layer, which replaces each negative element `x` of `input` with
// `alpha * (exp(x) - 1)`.
px_status px_model_elu(struct px_model *model, px_node input, double alpha, px_node *out);

// Adds a layer that clamps the floats of `input` to the range from `low` to `high`, either of which
// may be infinite. The gradient passes through inside the range and on its bounds.
px_status px_model_clip(struct px_model *model,
                        px_node input,
                        double low,
                        double high,
                        px_node *out);

// Adds a layer that sums the nodes `a` and `b`, as in a residual connection or where branches
// merge. The nodes must have the same shape. Use px_model_binary for broadcasting.
px_status px_model_add(struct px_model *model, px_node a, px_node b, px_node *out);

// Adds a layer that multiplies the nodes `a` and `b` elementwise, as in a gate. The nodes must have
// the same shape.
px_status px_model_multiply(struct px_model *model, px_node a, px_node b, px_node *out);

// Adds a layer that applies px_softmax over the last axis of `input`. PX_LOSS_CROSS_ENTROPY takes
// logits and includes the softmax, so it does not need this layer.
px_status px_model_softmax(struct px_model *model, px_node input, px_node *out);

// Adds a layer that applies px_softmax along any one `axis`, such as axis 1 for the channels of
// images.
px_status px_model_softmax_along(struct px_model *model, px_node input, int32_t axis, px_node *out);

// Adds a layer that applies px_logsumexp over the last axis of `input`. The result keeps that axis
// with size 1.
px_status px_model_logsumexp(struct px_model *model, px_node input, px_node *out);

// Adds a layer that applies px_dropout with `rate`, with a new mask in each training pass. In
// predictions, in evaluations and under L-BFGS, the layer passes its input through unchanged.
px_status px_model_dropout(struct px_model *model, px_node input, double rate, px_node *out);

// Adds a trainable parameter of the given `shape`, initialized from a normal distribution with
// `mean` and the standard deviation `deviation`. The parameter has no batch axis. Its node can be
// an operand of any layer, such as px_model_binary, px_model_matmul or px_model_custom, and layers
// that use the same node share the parameter. If `name` is NULL, the node's number is the name.
px_status px_model_custom_parameter(struct px_model *model,
                                    const char *name,
                                    uint32_t rank,
                                    const int64_t *shape,
                                    double mean,
                                    double deviation,
                                    px_node *out);

// Adds a layer that runs the registered custom op `op`. `inputs` may be any nodes, and include the
// layer's parameters. The op must also be registered in every process that loads the model.
px_status px_model_custom(struct px_model *model,
                          const char *op,
                          const px_node *inputs,
                          size_t input_count,
                          px_node *out);

// Sets the model's outputs to the nodes in `outputs`, of which there may be up to 64. By default,
// the only output is the node that was added last. A loss applies to the first output that holds
// floats, except for PX_LOSS_PER_OUTPUT.
px_status px_model_set_outputs(struct px_model *model, const px_node *outputs, size_t output_count);

// Adds a layer that gives the elements of `input` a new `shape`, in row-major order. The shape
// includes the batch axis. A size of 0 copies the size of the input's axis at the same position,
// and one size may be -1, which is inferred from the others. `axis_names` is NULL or has `rank`
// entries, each of which is NULL or the name of a variable axis of the model's inputs. The size of
// a named axis replaces the corresponding entry of `shape`.
//
// This layer and the others that rearrange elements accept any dtype. They make no copy if their
// result can be expressed with strides.
px_status px_model_reshape(struct px_model *model,
                           px_node input,
                           uint32_t rank,
                           const int64_t *shape,
                           const char *const *axis_names,
                           px_node *out);

// Adds a layer that broadcasts `input` to `shape`, by repeating axes of size 1 and adding leading
// axes. A size of 0 or -1 keeps the input's size. `axis_names` works as in px_model_reshape, so the
// name "batch" repeats a parameter for every sample.
px_status px_model_expand(struct px_model *model,
                          px_node input,
                          uint32_t rank,
                          const int64_t *shape,
                          const char *const *axis_names,
                          px_node *out);

// Adds a layer that inserts an axis of size 1 into `input`. `axis` is the new axis's position in
// the result.
px_status px_model_unsqueeze(struct px_model *model, px_node input, int32_t axis, px_node *out);

// Adds a layer that reorders the axes, as NumPy's `transpose` does: axis `i` of the result is axis
// `axes[i]` of the input. `axes` lists each of the input's axes once, the batch included.
px_status px_model_transpose(struct px_model *model,
                             px_node input,
                             const int32_t *axes,
                             size_t axis_count,
                             px_node *out);

// Adds a layer that selects the positions `start:end:step` along `axis`, as a Python slice does. A
// negative bound counts from the end, and a bound outside the axis is clamped to it. So an `end` of
// INT64_MAX includes the last position, and with a negative step an `end` of INT64_MIN includes the
// first.
px_status px_model_slice(struct px_model *model,
                         px_node input,
                         int32_t axis,
                         int64_t start,
                         int64_t end,
                         int64_t step,
                         px_node *out);

// Adds a layer that selects position `index` along `axis`, and removes that axis. A negative index
// counts from the end.
px_status px_model_select(struct px_model *model,
                          px_node input,
                          int32_t axis,
                          int64_t index,
                          px_node *out);

// Adds a layer that concatenates the 1 to 1024 nodes in `inputs` along `axis`. Their other axes
// must have equal sizes, and their dtypes are promoted as in px_model_binary.
px_status px_model_concat(struct px_model *model,
                          const px_node *inputs,
                          size_t input_count,
                          int32_t axis,
                          px_node *out);

// Adds a layer that pads the last axes of `input`. As in PyTorch, `pads` lists the amounts before
// and after the last axis, then those for the axis before it, and so on: left, right, top, bottom.
// The amounts must not be negative. `value` is the fill value of PX_PAD_CONSTANT.
px_status px_model_pad(struct px_model *model,
                       px_node input,
                       const int64_t *pads,
                       size_t pad_count,
                       px_pad_mode mode,
                       double value,
                       px_node *out);

// Adds a layer that selects positions along `axis` of `input`, as NumPy's `take` does. In the
// result, the axes of the integer node `indices` replace that axis. A negative index counts from
// the end. If an index is out of range, running the model fails with PX_ERROR_DATA.
px_status px_model_gather(struct px_model *model,
                          px_node input,
                          px_node indices,
                          int32_t axis,
                          px_node *out);

// Adds a layer that casts `input` to `dtype`, by the rules of px_copy. A node that has the model's
// dtype is computed in the model's precision. No gradient passes through a cast between floats and
// integers.
px_status px_model_cast(struct px_model *model, px_node input, px_dtype dtype, px_node *out);

// Adds a constant node that holds a copy of `value`, which may be on any device. No batch axis is
// added. Floats are cast to the model's dtype, and other dtypes are kept. The constant is never
// trained, and is stored in checkpoints.
px_status px_model_constant(struct px_model *model, const struct px_tensor *value, px_node *out);

// Adds a constant node of rank 0. A `value` from px_scalar_f64 gets the model's dtype, and an
// integer becomes i64 or u64.
px_status px_model_scalar(struct px_model *model, struct px_scalar value, px_node *out);

// Adds a layer that applies px_binary to the nodes `a` and `b`, which broadcast. Their dtypes are
// promoted as in PyTorch: floats take precedence over integers, and wider dtypes over narrower
// ones, but a scalar does not widen floats. Integer division rounds toward zero, and a power of
// integers has the model's dtype. If the operands of a minimum or maximum are equal, they share the
// gradient.
px_status px_model_binary(struct px_model *model,
                          px_node a,
                          px_node b,
                          px_binary_op op,
                          px_node *out);

// Adds a layer that applies px_compare to the nodes `a` and `b`, which broadcast and are promoted
// as in px_model_binary. The result is bool.
px_status px_model_compare(struct px_model *model,
                           px_node a,
                           px_node b,
                           px_compare_op op,
                           px_node *out);

// Adds a layer that applies px_where: it selects from `a` where `condition` is nonzero, and from
// `b` elsewhere. `condition` holds bool or integers. All three nodes broadcast, and `a` and `b` are
// promoted as in px_model_binary.
px_status px_model_where(struct px_model *model,
                         px_node condition,
                         px_node a,
                         px_node b,
                         px_node *out);

// Adds a layer that computes the matrix product of the float nodes `a` and `b`, as NumPy's `matmul`
// does. The last two axes are the matrices, and the other axes broadcast. A vector is treated as a
// row on the left, and as a column on the right.
px_status px_model_matmul(struct px_model *model, px_node a, px_node b, px_node *out);

// Adds a layer that applies px_reduce over `axes`. If `axes` is empty, it reduces all axes,
// including the batch. If `keep_axes` is 1, the reduced axes are kept with size 1. The index from
// argmin or argmax counts through the reduced axes in row-major order. Sums and products of
// integers are i64. If several elements equal the minimum or maximum, they share the gradient.
px_status px_model_reduce(struct px_model *model,
                          px_node input,
                          px_reduce_op op,
                          const int32_t *axes,
                          size_t axis_count,
                          px_bool keep_axes,
                          px_node *out);

// Adds an integer input, for token ids or a key mask. Calls pass it with shape (batch, length),
// where the length is from 1 to `max_length`. Its gradient is 0.
px_status px_model_tokens(struct px_model *model, int64_t max_length, px_node *out);

// Adds an embedding layer, which applies px_encoder to `tokens` and has a result of shape
// (batch, length, channels). The token table is "name.weight", with shape (vocabulary, channels).
// Unless `position_name` is NULL, the layer also has a position table under that name, with shape
// (max_length, channels). Both are initialized from a normal distribution with standard deviation
// 0.02.
px_status px_model_embedding(struct px_model *model,
                             const char *name,
                             const char *position_name,
                             px_node tokens,
                             int64_t vocabulary,
                             int64_t channels,
                             px_node *out);

// Adds a dense layer with tied weights, which applies px_linear without a bias. `weight` is the
// name of an existing parameter, such as an embedding table. The gradients from both uses of the
// parameter are summed.
px_status px_model_tied_dense(struct px_model *model,
                              px_node input,
                              const char *weight,
                              px_node *out);

// Adds a layer that applies px_swiglu to the nodes `gate` and `up`, which have the same shape.
px_status px_model_swiglu(struct px_model *model, px_node gate, px_node up, px_node *out);

// Adds a layer that applies px_rope to `input`, which has shape (batch, length, heads * channels).
px_status px_model_rope(struct px_model *model,
                        px_node input,
                        int64_t heads,
                        const struct px_rope_options *options,
                        px_node *out);

// Adds a layer that applies px_attention, without any projections. `q` and the result have shape
// (batch, queries, heads * channels). `k` and `v` have shape (batch, keys, key_heads * channels).
// If both are PX_NO_NODE, `q` holds the queries, keys and values, concatenated along its last axis.
// `key_mask` is PX_NO_NODE, or an integer or bool node of shape (batch, keys). Dropout is applied
// only in training.
px_status px_model_attention(struct px_model *model,
                             px_node q,
                             px_node k,
                             px_node v,
                             px_node key_mask,
                             int64_t heads,
                             int64_t key_heads,
                             const struct px_attention_options *options,
                             px_node *out);

// Adds an image input of shape (batch, channels, height, width). Unlike px_model_input, it accepts
// any height and width that the later layers can handle. `height` and `width` are the typical
// sizes, for which those layers are built.
px_status px_model_images(struct px_model *model,
                          int64_t channels,
                          int64_t height,
                          int64_t width,
                          px_node *out);

// Adds a layer that applies px_conv2d with `outputs` output channels, followed by `activation`.
// `window` must specify the kernel size. `name`, `flags` and the initialization work as in
// px_model_dense, where the number of inputs is the number of elements that one output reads.
px_status px_model_conv2d(struct px_model *model,
                          const char *name,
                          px_node input,
                          int64_t outputs,
                          const struct px_window_options *window,
                          int64_t groups,
                          px_unary_op activation,
                          uint64_t flags,
                          px_node *out);

// Adds a 1D convolution along the last axis of `input`, which has shape (batch, channels, length),
// followed by `activation`. It works like px_model_conv2d, but uses only the first entry of each of
// the window's fields. The weight has shape (outputs, channels / groups, kernel).
px_status px_model_conv1d(struct px_model *model,
                          const char *name,
                          px_node input,
                          int64_t outputs,
                          const struct px_window_options *window,
                          int64_t groups,
                          px_unary_op activation,
                          uint64_t flags,
                          px_node *out);

// Adds a transposed convolution, which upsamples images by its stride, followed by `activation`.
// The weight has shape (channels, outputs / groups, kernel height, kernel width). Along each axis,
// the result has `(size - 1) * stride - 2 * padding + dilation * (kernel - 1) + output_padding + 1`
// pixels. `output_padding` must be less than the stride. The other arguments work as in
// px_model_conv2d.
px_status px_model_conv_transpose2d(struct px_model *model,
                                    const char *name,
                                    px_node input,
                                    int64_t outputs,
                                    const struct px_window_options *window,
                                    int64_t output_padding,
                                    int64_t groups,
                                    px_unary_op activation,
                                    uint64_t flags,
                                    px_node *out);

// Fills `options` with the default values. `size` is `sizeof *options`.
px_status px_resize_options_init(struct px_resize_options *options, size_t size);

// Adds a layer that resizes the float node `input`, as PyTorch's `interpolate` does without
// antialiasing. `input` has shape (batch, channels, height, width) or (batch, channels, length).
px_status px_model_resize(struct px_model *model,
                          px_node input,
                          px_resize_mode mode,
                          const struct px_resize_options *options,
                          px_node *out);

// Adds a layer that applies px_pool2d to `input`, which has shape (batch, channels, height, width).
// `window` and `flags` have the same meaning as in that function.
px_status px_model_pool2d(struct px_model *model,
                          px_node input,
                          px_pool_op op,
                          const struct px_window_options *window,
                          uint64_t flags,
                          px_node *out);

// Adds a layer that applies px_batch_norm, with the parameters "name.weight" and "name.bias". The
// running statistics "name.running_mean" and "name.running_var" also count as parameters, and are
// always frozen.
//
// A training pass normalizes with the batch's statistics, and updates the running statistics once
// its step has succeeded. L-BFGS sets the running statistics to those of its batch. Predictions,
// passes with PX_PASS_INFERENCE, and a layer whose weight is frozen normalize with the running
// statistics. A pass does not update them if none of its results depends on the layer.
px_status px_model_batch_norm(struct px_model *model,
                              const char *name,
                              px_node input,
                              double eps,
                              double momentum,
                              px_node *out);

// Adds a layer that applies px_group_norm with `groups` groups. "name.weight" is initialized to 1,
// and "name.bias" to 0.
px_status px_model_group_norm(struct px_model *model,
                              const char *name,
                              px_node input,
                              int64_t groups,
                              double eps,
                              px_node *out);

// Adds a layer that flattens each sample of `input` into one row, in row-major order.
px_status px_model_flatten(struct px_model *model, px_node input, px_node *out);

// Fills `options` with the default values. `size` is `sizeof *options`.
px_status px_recurrent_options_init(struct px_recurrent_options *options, size_t size);

// Adds an input of float sequences. Calls pass it with shape (batch, length, channels), and may use
// any length.
px_status px_model_sequences(struct px_model *model, int64_t channels, px_node *out);

// Adds an input that holds the length of each sample. Calls pass it as an integer tensor of shape
// (batch). A call fails with PX_ERROR_DATA if a length is negative or exceeds the length of the
// sequences. The input's gradient and relevance are 0.
px_status px_model_lengths(struct px_model *model, px_node *out);

// Adds an RNN, LSTM or GRU as PyTorch defines it, with an initial state of zeros. See
// px_recurrent_forward for the computation. `input` has shape (batch, length, channels), and the
// result has shape (batch, length, directions * hidden).
//
// The parameters of the first layer are "name.weight_ih_l0", "name.weight_hh_l0", "name.bias_ih_l0"
// and "name.bias_hh_l0". Other layers have their own number in place of the 0, and the second
// direction appends "_reverse". All are initialized from a normal distribution with standard
// deviation `1 / sqrt(3 hidden)`. px_model_feed supports the layer unless it is bidirectional or
// has lengths.
px_status px_model_recurrent(struct px_model *model,
                             const char *name,
                             px_node input,
                             px_cell cell,
                             int64_t hidden,
                             const struct px_recurrent_options *options,
                             px_node *out);

// Adds a layer that selects the last step of each sample. `input` has shape
// (batch, length, channels), and the result has shape (batch, channels). A sample of length 0 gives
// zeros. `lengths` is PX_NO_NODE or a node from px_model_lengths. If `bidirectional` is 1, the
// second half of the channels comes from the first step, where the reverse direction ends.
px_status px_model_last_step(struct px_model *model,
                             px_node input,
                             px_node lengths,
                             px_bool bidirectional,
                             px_node *out);

// Adds a layer that applies px_retnet_forward, without any projections. `q` and `k` have shape
// (batch, length, heads * key channels). `v` and the result have shape
// (batch, length, heads * value channels). `decays` works as in px_retnet_forward.
px_status px_model_retention(struct px_model *model,
                             px_node q,
                             px_node k,
                             px_node v,
                             int64_t heads,
                             const double *decays,
                             size_t decay_count,
                             px_node *out);

// Adds a RetNet block, whose input and result have shape (batch, length, channels). The block
// applies gated retention with rotary positions and then an MLP, each with an RMS norm before it
// and a residual connection around it. The number of channels per head must be even and at
// most 256. `decays` works as in px_retnet_forward. The parameters are named "name.PART.weight",
// where PART is retention_norm, q_proj, k_proj, v_proj, head_norm, g_proj, out_proj, mlp_norm,
// up_proj or down_proj.
px_status px_model_retnet_block(struct px_model *model,
                                const char *name,
                                px_node input,
                                int64_t heads,
                                const double *decays,
                                size_t decay_count,
                                px_node *out);

// Fills `options` with the default values. `size` is `sizeof *options`.
px_status px_mamba_options_init(struct px_mamba_options *options, size_t size);

// Fills `options` with the default values. `size` is `sizeof *options`.
px_status px_rwkv_options_init(struct px_rwkv_options *options, size_t size);

// Adds a layer that applies px_causal_conv1d to `input`, which has shape (batch, length, channels).
// Its parameters are "name.weight", of shape (channels, 1, kernel), and "name.bias". `name` and
// `flags` work as in px_model_dense. The model's dtype must not be f64.
px_status px_model_causal_conv1d(struct px_model *model,
                                 const char *name,
                                 px_node input,
                                 int64_t kernel,
                                 uint64_t flags,
                                 px_node *out);

// Adds a Mamba block, whose input and result have shape (batch, length, channels). The block
// applies an RMS norm, a projection, the causal convolution with SiLU, the selective scan, a SiLU
// gate and an output projection, and adds the result to its input. Its parameters are
// "name.norm.weight" and "name.mixer.*", as in transformers. If `name` is NULL, the block is named
// with a number. The model's dtype must not be f64.
px_status px_model_mamba_block(struct px_model *model,
                               const char *name,
                               px_node input,
                               const struct px_mamba_options *options,
                               px_node *out);

// Adds an RWKV-4 block, whose input and result have shape (batch, length, channels). The block
// applies time mixing and then channel mixing, each with a layer norm before it and a residual
// connection around it. Its parameters are "name.ln1.*", "name.attention.*", "name.ln2.*" and
// "name.feed_forward.*", as in transformers. If `name` is NULL, the block is named with a number.
// The model's dtype must not be f64.
px_status px_model_rwkv_block(struct px_model *model,
                              const char *name,
                              px_node input,
                              const struct px_rwkv_options *options,
                              px_node *out);

// Adds a layer that applies px_logic to the nodes `a` and `b`, which have the same shape. `b` is
// PX_NO_NODE for PX_LOGIC_NOT. Explanations use px_logic_lrp for this layer, with the stabilizer
// from their options. The model's dtype must not be f64.
px_status px_model_logic(struct px_model *model,
                         px_node a,
                         px_node b,
                         px_logic_op op,
                         px_t_norm norm,
                         px_node *out);

// Adds a layer that applies px_power_mean along `axis`, which the result keeps with size 1. `axis`
// must not be 0, the batch axis. Explanations use px_power_mean_lrp for this layer. The model's
// dtype must not be f64.
px_status px_model_power_mean(struct px_model *model,
                              px_node input,
                              int32_t axis,
                              double p,
                              px_node *out);

// Fills `options` with `method` and that method's default values. `size` is `sizeof *options`.
px_status px_optimizer_options_init(struct px_optimizer_options *options,
                                    size_t size,
                                    px_optimizer_method method);

// Creates an optimizer on `device`. If `options` is NULL, the method is Adam. Free the optimizer
// with px_optimizer_free.
px_status px_optimizer_create(struct px_device *device,
                              const struct px_optimizer_options *options,
                              struct px_optimizer **out);

// Frees an optimizer.
px_status px_optimizer_free(struct px_optimizer *optimizer);

// Updates `parameters`, a float tensor of any shape, from `gradient` in one pass. With gradient
// accumulation, only one call in `accumulation_steps` applies an update. Half-precision parameters
// get an f32 master copy, so that small updates are not lost. For a model, use px_model_update,
// which also respects frozen parameters.
//
// Fails with PX_ERROR_DATA, and changes nothing, if the gradient is not finite. Fails with
// PX_ERROR_UNSUPPORTED for L-BFGS.
px_status px_optimizer_step(struct px_optimizer *optimizer,
                            const struct px_tensor *gradient,
                            const struct px_tensor *parameters);

// Counts one epoch for the `decay_epochs` schedule. Call it in your own training loop. A fit counts
// its epochs automatically, and a minimization counts each iteration as an epoch.
px_status px_optimizer_end_epoch(struct px_optimizer *optimizer);

// Sets the base learning rate to `learning_rate`. The schedules still apply on top of it. A fit's
// callback may call this function.
px_status px_optimizer_set_learning_rate(struct px_optimizer *optimizer, double learning_rate);

// Defines a parameter group: the model's parameters that match `pattern` get their own learning
// rate and `weight_decay`. Their learning rate is the optimizer's scheduled rate times
// `rate_factor`. The pattern must match whole dot-separated parts of a name, and `*` matches any
// text. Examples are "bias", "classifier", "encoder.layer.0" and "*norm*". If several patterns
// match a parameter, the one that was set last applies. An optimizer can have up to 1024 groups.
//
// If a pattern matches no parameter, the next step or fit fails with PX_ERROR_NOT_FOUND before it
// changes anything. Groups rely on a model's parameter names, so px_optimizer_step and
// px_optimizer_minimize reject them. L-BFGS rejects them too. Checkpoints keep the groups.
px_status px_optimizer_set_group(struct px_optimizer *optimizer,
                                 const char *pattern,
                                 double rate_factor,
                                 double weight_decay);

// Removes all parameter groups, so that every parameter uses the optimizer's learning rate and
// weight decay again.
px_status px_optimizer_clear_groups(struct px_optimizer *optimizer);

// Clears the optimizer's state and counters, so that it can be used with other parameters or
// objectives. Its options and parameter groups are kept.
px_status px_optimizer_reset(struct px_optimizer *optimizer);

// Returns the optimizer's progress. The counters cover all calls, including those made before the
// optimizer was saved and loaded.
px_status px_optimizer_summarize(struct px_optimizer *optimizer, struct px_optimizer_summary *out);

// Fills `options` with the default values. `size` is `sizeof *options`.
px_status px_minimize_options_init(struct px_minimize_options *options, size_t size);

// Minimizes `objective` with the optimizer, which may use any method. `parameters` is a float
// tensor of any shape that holds the starting point, and is updated in place. `result` may be NULL.
// A later call continues from the optimizer's state.
//
// Fails with PX_ERROR_DATA if a loss or gradient is not finite, except at a trial point of the
// L-BFGS line search. L-BFGS never leaves the parameters at a worse point than the starting point,
// even if the callback fails.
px_status px_optimizer_minimize(struct px_optimizer *optimizer,
                                px_objective_callback objective,
                                void *user,
                                const struct px_minimize_options *options,
                                const struct px_tensor *parameters,
                                struct px_minimize_result *result);

// Finds a node by its `name`, so that you can use it as the input of further layers or in an
// explanation. A layer's name gives the node that was returned when the layer was added, and a
// parameter's name gives the parameter's node. A model that was loaded from a folder also has the
// names of its modules, such as "model.norm", "layer4" or "global_pool". Fails with
// PX_ERROR_NOT_FOUND if no node has that name.
px_status px_model_find_node(struct px_model *model, const char *name, px_node *out);

// Gives `node` a `name` of 1 to 255 bytes, which must not have been given to another node. Error
// messages, px_model_describe and px_model_find_node then use the name, and checkpoints keep it.
px_status px_model_name_node(struct px_model *model, px_node node, const char *name);

// Returns the dtype, rank and shape of `node`, as a tensor without a buffer. A variable axis has
// the size -1. px_model_infer_shapes gives the sizes for specific inputs.
px_status px_model_node_shape(struct px_model *model, px_node node, struct px_tensor *out);

// Returns a human-readable table of the model's layers. Each row has a node's number, name, kind,
// input nodes, dtype, shape and number of weights.
//
// `text_bytes` receives the length of the text, and `text` receives the text with a terminating 0.
// To query only the length, pass NULL and a `capacity` of 0. Fails with PX_ERROR_BOUNDS if
// `capacity` is too small.
px_status px_model_describe(struct px_model *model,
                            char *text,
                            size_t capacity,
                            size_t *text_bytes);

// Returns the dtype, rank and shape of the input at `index` for a batch of one, as a tensor without
// a buffer. A token input is i32 and has its maximum length, which is the context length. Any other
// variable axis has its typical size, or 1 if it has none.
px_status px_model_input_shape(struct px_model *model, size_t index, struct px_tensor *out);

// Returns the dtype, rank and shape of the output at `index` for a batch of one, as a tensor
// without a buffer. The shape is that for inputs of the sizes that px_model_input_shape reports.
px_status px_model_output_shape(struct px_model *model, size_t index, struct px_tensor *out);

// Computes the dtype, rank and shape that each of `nodes` has for the given `inputs`. The `count`
// entries of `out` receive the results, as tensors without buffers. If `nodes` is NULL, the call
// describes the model's outputs, which tells you what to allocate for px_model_predict. The inputs
// must have buffers, but nothing is compiled. No element is read unless a shape depends on an
// input's values, as it may in a model from ONNX.
px_status px_model_infer_shapes(struct px_model *model,
                                const struct px_tensor *inputs,
                                size_t input_count,
                                const px_node *nodes,
                                size_t count,
                                struct px_tensor *out);

// Runs the model in inference mode on a batch of any size, and writes every output. `outputs` may
// have any float dtype, and px_model_infer_shapes gives their shapes. All tensors are on the
// model's device, and have the batch as their first axis. The first call with a given shape
// compiles an execution plan. Later calls with that shape allocate no tensors or workspace.
px_status px_model_predict(struct px_model *model,
                           const struct px_tensor *inputs,
                           size_t input_count,
                           const struct px_tensor *outputs,
                           size_t output_count);

// Computes the model's loss and accuracy on `inputs` and `targets`, without changing the model. The
// data may have any number of rows. They are processed in batches of limited size, unless the loss
// normalizes advantages over all rows.
px_status px_model_evaluate(struct px_model *model,
                            px_loss loss,
                            const struct px_tensor *inputs,
                            size_t input_count,
                            const struct px_tensor *targets,
                            size_t target_count,
                            struct px_evaluation *out);

// Computes the loss on a batch, and its gradient with respect to the model's parameters. The
// gradient is stored in the model according to `mode`, and px_model_parameters gives access to it.
// `flags` is 0 or PX_PASS_INFERENCE. `loss_value` receives the loss, and may be NULL to avoid a
// synchronization.
px_status px_model_loss_and_gradient(struct px_model *model,
                                     px_loss loss,
                                     const struct px_tensor *inputs,
                                     size_t input_count,
                                     const struct px_tensor *targets,
                                     size_t target_count,
                                     uint64_t flags,
                                     px_write_mode mode,
                                     double *loss_value);

// Runs a forward pass, and keeps what one call of px_model_backward needs, including copies of the
// inputs. `inputs` and `outputs` work as in px_model_predict. The pass runs in training mode unless
// `flags` is PX_PASS_INFERENCE. Any earlier forward pass is discarded.
px_status px_model_forward(struct px_model *model,
                           const struct px_tensor *inputs,
                           size_t input_count,
                           uint64_t flags,
                           const struct px_tensor *outputs,
                           size_t output_count);

// Runs the backward pass for the last call of px_model_forward. `output_gradients` holds the
// gradient of any loss with respect to each output. The gradient of the parameters is stored in the
// model according to `mode`. Unless `input_gradients` is empty, the call also overwrites its
// tensors with the gradient of each input. With f16 precision, a pass that overflows is repeated
// with a smaller loss scale, as in px_model_loss_and_gradient.
//
// Fails with PX_ERROR_STATE if no forward pass is pending, or if the model has been updated or
// frozen since that pass.
px_status px_model_backward(struct px_model *model,
                            const struct px_tensor *output_gradients,
                            size_t output_count,
                            px_write_mode mode,
                            const struct px_tensor *input_gradients,
                            size_t input_count);

// Sets whether training steps recompute most activations in the backward pass instead of keeping
// them, which is also known as gradient checkpointing. This saves memory at the cost of one more
// forward pass, and the results are bit-identical. It is off by default, and does not apply to
// px_model_forward. Clones keep the setting, but checkpoints do not.
px_status px_model_set_recompute(struct px_model *model, px_bool recompute);

// Updates the model's parameters from its stored gradient, as px_optimizer_step does with
// `optimizer`. Frozen parameters are left unchanged.
px_status px_model_update(struct px_model *model, struct px_optimizer *optimizer);

// Runs one training step: it computes the gradient on a batch, and updates the model with
// `optimizer`. With L-BFGS, the step is one iteration on that batch. `loss_value`, which may be
// NULL, receives the loss before the update.
//
// Fails with PX_ERROR_DATA if the loss or the gradient is not finite, and then changes neither the
// weights nor the running statistics. Fails with PX_ERROR_STATE if all parameters are frozen.
px_status px_model_train_step(struct px_model *model,
                              struct px_optimizer *optimizer,
                              px_loss loss,
                              const struct px_tensor *inputs,
                              size_t input_count,
                              const struct px_tensor *targets,
                              size_t target_count,
                              double *loss_value);

// Fills `options` with the default values. `size` is `sizeof *options`.
px_status px_loss_options_init(struct px_loss_options *options, size_t size);

// Sets the options of the loss on the model's first output that holds floats, for training and for
// evaluation. Passing NULL restores the defaults. The arrays in the options are copied. Clones and
// checkpoints keep the options.
px_status px_model_set_loss_options(struct px_model *model, const struct px_loss_options *options);

// Sets the `loss`, its `weight` and its options for the output at `index`. PX_LOSS_PER_OUTPUT is
// the weighted sum of these losses. A `weight` of 0 removes the output's loss, so that the output
// takes no targets. Clones and checkpoints keep the losses. Fails with PX_ERROR_UNSUPPORTED for the
// reinforcement learning losses.
px_status px_model_set_output_loss(struct px_model *model,
                                   size_t index,
                                   px_loss loss,
                                   double weight,
                                   const struct px_loss_options *options);

// Computes a classifier's confusion matrix and per-class scores on any number of rows. `targets`
// works as for PX_LOSS_CROSS_ENTROPY, and a target of PX_IGNORE_INDEX is skipped. An output with a
// single logit has two classes, and predicts class 1 where the logit is positive. `class_count`
// must equal the result of px_model_class_count, or 2 for a single logit.
//
// `confusion` receives `class_count * class_count` counts, with a row for each true class and a
// column for each predicted class. `precision`, `recall` and `f1` each receive one number per
// class, which is 0 where it would be 0 divided by 0. Each of the four may be NULL. Fails with
// PX_ERROR_DATA if a target is out of range.
px_status px_model_evaluate_classes(struct px_model *model,
                                    const struct px_tensor *inputs,
                                    size_t input_count,
                                    const struct px_tensor *targets,
                                    size_t class_count,
                                    int64_t *confusion,
                                    double *precision,
                                    double *recall,
                                    double *f1);

// Fills `options` with the default values. `size` is `sizeof *options`.
px_status px_fit_options_init(struct px_fit_options *options, size_t size);

// Trains the model on the rows of `inputs` and `targets`, by running px_model_train_step on each
// batch. Other threads can use the model between steps. `result` may be NULL. On a GPU, the data
// may also be in PX_MEMORY_HOST, and is then transferred one batch at a time. If the data is a
// mapped file, the next batch is read during each step.
//
// The optimizer remembers its position in the epoch. A fit that is stopped, saved, loaded and
// resumed on the same data therefore gives bit-identical results to an uninterrupted fit. On
// different data, the epoch restarts. To recognize the data, the fit compares the shapes, and up to
// 1 MiB of evenly spaced rows of each tensor. After an error, the model and the position are those
// of the last successful step.
px_status px_model_fit(struct px_model *model,
                       struct px_optimizer *optimizer,
                       px_loss loss,
                       const struct px_tensor *inputs,
                       size_t input_count,
                       const struct px_tensor *targets,
                       size_t target_count,
                       const struct px_fit_options *options,
                       struct px_fit_progress *result);

// Trains the model like px_model_fit, on data that the callback `read` supplies one batch at a
// time. The results are bit-identical to those of px_model_fit. `inputs` and `targets` give only
// the dtypes and shapes of the whole data set, and need no buffers. For a stream, choose how many
// rows make an epoch, and turn shuffling off.
//
// To resume an epoch, the fit may request the last batch that it read once more. If that batch has
// changed, and a second request returns the same new content, the fit treats the data as different
// and restarts the epoch.
//
// While `read` prepares the next batch, the training step runs on another thread, so the fit may
// end without using the last batch that was read. If `read` calls a function on the model or the
// optimizer, that call waits for the step. Reading and training alternate instead of overlapping if
// the step also runs callbacks, through a custom op, a custom allocator or px_collective_create.
px_status px_model_fit_batches(struct px_model *model,
                               struct px_optimizer *optimizer,
                               px_loss loss,
                               const struct px_tensor *inputs,
                               size_t input_count,
                               const struct px_tensor *targets,
                               size_t target_count,
                               px_batch_callback read,
                               void *user,
                               const struct px_fit_options *options,
                               struct px_fit_progress *result);

// Fills `options` with the default values. `size` is `sizeof *options`.
px_status px_collective_options_init(struct px_collective_options *options, size_t size);

// Creates a collective from the callbacks `all_reduce` and `broadcast`, for models on any device.
// The callbacks run on the thread that called the model, and must not use that model or its
// optimizer. `release` may be NULL, and never runs if this call fails. Free the collective with
// px_collective_free.
px_status px_collective_create(px_all_reduce_callback all_reduce,
                               px_broadcast_callback broadcast,
                               px_release_callback release,
                               void *user,
                               const struct px_collective_options *options,
                               struct px_collective **out);

// Generates the id of an NCCL job. One rank calls this function, and sends the id to the other
// ranks. The call loads libnccl.so.2, and fails with PX_ERROR_UNAVAILABLE if that library is
// missing.
px_status px_nccl_unique_id(struct px_nccl_id *out);

// Creates an NCCL collective for models on the CUDA device `device`, so that their gradients stay
// on the GPUs. Each rank needs its own GPU. The call returns once all ranks have made it. Free the
// collective with px_collective_free.
px_status px_nccl_create(struct px_device *device,
                         const struct px_nccl_id *id,
                         const struct px_collective_options *options,
                         struct px_collective **out);

// Frees a collective's handle. The collective itself stays alive until no model uses it.
px_status px_collective_free(struct px_collective *collective);

// Makes the model one replica in a data-parallel job, and replaces its parameters with those of
// rank 0. If `collective` is NULL, the model trains alone again. Its clones and checkpoints also
// train alone.
//
// All ranks must make this call, and must then run the same fits, training steps, and calls of
// px_model_loss_and_gradient and px_model_backward. Each rank passes its own rows, and may pass
// none. Every rank gets the loss and the gradient over the rows of all ranks. If one rank has an
// error in its data or its shapes, the other ranks fail with PX_ERROR_STATE. No update is applied
// after any error.
px_status px_model_set_collective(struct px_model *model, struct px_collective *collective);

// Fills `options` with the default values. `size` is `sizeof *options`.
px_status px_generate_options_init(struct px_generate_options *options, size_t size);

// Generates up to `max_tokens` tokens that continue `prompt`, and writes them to `tokens` unless
// that is NULL. Generation stops early after an end token, or when the context is full. `result`
// may be NULL.
//
// The model must take only tokens, and output logits of shape (batch, length, vocabulary). Its
// attention must be causal and have no key mask, and it must not contain a custom op. Keys and
// values are cached for the duration of the call, so each new token computes only one position. An
// empty prompt, a prompt longer than the context, and a token id out of range are errors. Several
// threads may generate with one model, which is locked for one token at a time.
px_status px_model_generate(struct px_model *model,
                            const int32_t *prompt,
                            size_t prompt_count,
                            size_t max_tokens,
                            const struct px_generate_options *options,
                            int32_t *tokens,
                            struct px_generation *result);

// Generates tokens like px_model_generate, and caches the prompt and the reply in `state` for the
// next call. `prompt` is the whole conversation. The prefix that it shares with the tokens in the
// state is not recomputed, unless the model has changed, and the state's other tokens are dropped.
// With PX_GENERATE_APPEND, the prompt is instead appended to all tokens in the state. If
// `max_tokens` is 0, the call only processes the prompt.
//
// Fails with PX_ERROR_SHAPE, and leaves the state unchanged, if the prompt exceeds the model's
// context or the state's `max_length`. A reply that reaches either limit ends with
// PX_STOPPED_CONTEXT.
px_status px_model_continue(struct px_model *model,
                            struct px_state *state,
                            const int32_t *prompt,
                            size_t prompt_count,
                            size_t max_tokens,
                            const struct px_generate_options *options,
                            int32_t *tokens,
                            struct px_generation *result);

// Generates replies to several prompts at once, which is faster than one at a time. Each reply ends
// independently, and equals what px_model_generate would return. `prompts` holds the
// `token_count` concatenated tokens of all prompts, and `lengths` holds the number of tokens in each
// of the `sequence_count` prompts. The reply to prompt `i` is written to `tokens + i * max_tokens`,
// and its result to `results[i]`. Either array may be NULL.
//
// `state` may be NULL. Otherwise it caches one sequence for each prompt, as in px_model_continue.
px_status px_model_generate_batch(struct px_model *model,
                                  struct px_state *state,
                                  const int32_t *prompts,
                                  size_t token_count,
                                  const int64_t *lengths,
                                  size_t sequence_count,
                                  size_t max_tokens,
                                  const struct px_generate_options *options,
                                  int32_t *tokens,
                                  struct px_generation *results);

// Creates an empty state on `device`. Its memory is allocated with the first chunk. If `max_length`
// is 0, the attention cache grows as needed. Otherwise the cache is allocated once, for
// `max_length` positions of each sequence, and cannot hold more. Free the state with px_state_free.
px_status px_state_create(struct px_device *device, int64_t max_length, struct px_state **out);

// Frees a state.
px_status px_state_free(struct px_state *state);

// Clears all sequences from the state, and keeps its memory for new sequences.
px_status px_state_reset(struct px_state *state);

// Truncates each sequence in the state to at most its first `length` positions. In the next call,
// recurrent layers then recompute the tokens since the start of an earlier reply. Recurrent layers
// cannot be rewound into input from px_model_feed, except to position 0. In that case the call
// fails with PX_ERROR_UNSUPPORTED, so use px_state_clone instead.
px_status px_state_rewind(struct px_state *state, int64_t length);

// Creates an independent copy of a state, so that its sequences can be continued in a different
// way. Free the copy with px_state_free.
px_status px_state_clone(struct px_state *state, struct px_state **out);

// Writes the length of each sequence in the state to `lengths`, and the number of sequences to
// `sequence_count`. An empty state has no sequences. To query only their number, pass NULL for
// `lengths` and a `capacity` of 0.
px_status px_state_lengths(struct px_state *state,
                           int64_t *lengths,
                           size_t capacity,
                           size_t *sequence_count);

// Returns the length of the longest sequence in the state, including generated tokens.
px_status px_state_length(struct px_state *state, int64_t *out);

// Runs px_model_predict on the next chunk of each sequence, using and updating `state`. The outputs
// equal those that the whole sequences would give at these positions. All chunks of a state must
// have the same batch size. No layer may look at later positions or use a mask, and no layer that
// receives a sequence may be a custom op.
//
// For a language model, `outputs` may instead be one tensor of (batch, vocabulary). It receives only
// the logits of each chunk's last position, which saves most of the head's time and memory.
//
// If a chunk fails partway, because a token is out of range or memory runs out, the states of
// recurrent layers are corrupted. Later chunks then fail with PX_ERROR_STATE until you call
// px_state_reset. If a GPU reported the error late, their results are unspecified instead.
px_status px_model_feed(struct px_model *model,
                        struct px_state *state,
                        const struct px_tensor *inputs,
                        size_t input_count,
                        const struct px_tensor *outputs,
                        size_t output_count);

// Fills `options` with the default values. `size` is `sizeof *options`.
px_status px_explain_options_init(struct px_explain_options *options, size_t size);

// Computes how much each element of the inputs, or of other nodes, contributes to a score. Each
// tensor in `relevance` holds floats and has the shape of its node. A token's relevance is taken at
// its embedding, excluding the position embedding, and is summed over the channels. `explanations`
// has an entry for each sample, or is NULL with a count of 0.
//
// Layers behave as in a prediction, but compute in f32 or wider whatever the model's precision. The
// model and its gradient are not changed. The call synchronizes the device. A class out of range, a
// rule that does not fit its layer, and a custom op without a relevance callback are errors, and
// the message names the layer.
px_status px_model_explain(struct px_model *model,
                           const struct px_tensor *inputs,
                           size_t input_count,
                           const struct px_explain_options *options,
                           const struct px_tensor *relevance,
                           size_t relevance_count,
                           struct px_explanation *explanations,
                           size_t explanation_count);

// Explains each token of a language model's reply in terms of the tokens before it. The first input
// has shape (1, length), and holds a prompt of `prompt_length` tokens followed by the reply. Any
// other input with that length on axis 1, such as a mask, is truncated along with it. `relevance`
// is a float tensor of shape (length - prompt_length, length), whose row `i` is 0 from the reply's
// token `i` on. `explanations` has an entry for each row, or is NULL with a count of 0.
//
// Each row is the result of one call of px_model_explain with that token as the target. The options
// may therefore set a contrast, but no target, position, pixel, `output_seed`, `similar_to` or
// nodes.
px_status px_model_explain_reply(struct px_model *model,
                                 const struct px_tensor *inputs,
                                 size_t input_count,
                                 int64_t prompt_length,
                                 const struct px_explain_options *options,
                                 const struct px_tensor *relevance,
                                 struct px_explanation *explanations,
                                 size_t explanation_count);

// Measures how faithful a relevance map is, whichever method or library produced it. The windows of
// an input are ranked by their summed relevance, and replaced by the baseline in steps: once
// starting with the most relevant window, and once in the opposite order. `results` has an entry
// for each sample.
//
// `relevance` holds finite floats, and has the shape of the first input, or of the input
// `nodes[0]`. Pass the options of the explanation, because they define the score. `patch`,
// `removal_steps` and `baselines` control what is removed. The call costs twice `removal_steps`
// predictions, and synchronizes the device.
px_status px_model_score_explanation(struct px_model *model,
                                     const struct px_tensor *inputs,
                                     size_t input_count,
                                     const struct px_explain_options *options,
                                     const struct px_tensor *relevance,
                                     struct px_faithfulness *results,
                                     size_t result_count);

// Fills `options` with the default values. `size` is `sizeof *options`.
px_status px_report_options_init(struct px_report_options *options, size_t size);

// Explains a batch of at most 1024 samples, scores the maps, and writes a self-contained HTML page
// to `path`. For each sample, the page shows the first input or the input `nodes[0]`, the top
// classes under their names from px_model_label, and each method's map with its gain and its two
// curves. Images are shown as pictures and tokens as text. For other inputs, the 20 most relevant
// positions are listed. All text is escaped, so that it is always shown as plain text. The file is
// replaced atomically. The call synchronizes the device.
px_status px_model_write_report(struct px_model *model,
                                const struct px_tensor *inputs,
                                size_t input_count,
                                const struct px_explain_options *options,
                                const struct px_report_options *report_options,
                                const char *path);

// Fills `options` with the default values. `size` is `sizeof *options`.
px_status px_heatmap_options_init(struct px_heatmap_options *options, size_t size);

// Writes a PNG file with a heat map for each sample. `relevance` holds finite floats of shape
// (batch, channels, height, width), (channels, height, width) or (height, width), and is summed
// over the channels. `images` is NULL, or has the same layout with 1 or 3 channels, in any dtype.
// Each image's values are rescaled to span black to white. The file is replaced atomically. The
// call synchronizes the device.
px_status px_heatmap_write(const struct px_tensor *relevance,
                           const struct px_tensor *images,
                           const struct px_heatmap_options *options,
                           const char *path);

// Writes a heat map of tokens as a self-contained HTML page. `tokens` holds the UTF-8 text of each
// token, which is escaped so that it is always shown as plain text. `relevance` holds finite floats
// of shape (token_count) or (1, token_count). The file is replaced atomically. The call
// synchronizes the device.
px_status px_token_heatmap_write(const char *const *tokens,
                                 size_t token_count,
                                 const struct px_tensor *relevance,
                                 const struct px_heatmap_options *options,
                                 const char *path);

// Loads a tensor from an NPY file, an IDX file that may be gzipped, or a safetensors file. The
// format is detected from the content. For safetensors, `name` selects the entry, and may be NULL
// if there is only one. For the other formats, `name` must be NULL. The tensor is contiguous and
// has the file's dtype, except that 16-bit integers become i32, and unsigned 32-bit integers become
// i64. Free `out->buffer` with px_buffer_free.
px_status px_tensor_load(struct px_device *device,
                         const char *path,
                         const char *name,
                         struct px_tensor *out);

// Maps a tensor from a file into memory instead of reading it, so the tensor may be larger than
// RAM. The tensor is read-only and in PX_MEMORY_HOST, and a fit accepts it on any device. `name`
// selects a safetensors entry as in px_tensor_load. If `name` is NULL, the file may also be a
// little-endian NPY file with one of the library's dtypes, and Fortran order gives a strided
// tensor. Nothing may write to the file until the buffer is freed, and truncating the file
// terminates the process. Free `out->buffer` with px_buffer_free.
px_status px_tensor_map(struct px_device *device,
                        const char *path,
                        const char *name,
                        struct px_tensor *out);

// Writes `tensor`, which may have any strides, to an NPY file. NPY does not support bf16 or f8e4m3.
// The file is replaced atomically: whatever happens, `path` holds either its old content or all of
// the new.
px_status px_tensor_save(const struct px_tensor *tensor, const char *path);

// Reads a text file, such as a list of labels or a corpus, and converts it to UTF-8 in which every
// line ends with a line feed. `encoding` works as in px_table_options, and may be NULL.
//
// `text_bytes` receives the length of the text, and `text` receives the text with a terminating 0.
// To query only the length, pass NULL for `text` and a `capacity` of 0. Fails with PX_ERROR_BOUNDS
// if `capacity` is too small.
px_status px_text_load(const char *path,
                       const char *encoding,
                       char *text,
                       size_t capacity,
                       size_t *text_bytes);

// Stores the UTF-8 text `value` in the model under `key`. A NULL `value` removes the entry. Clones
// and checkpoints keep the metadata. A model can hold up to 4096 entries, with 16 MiB in total. You
// may set metadata at any time, including from a fit's callback.
px_status px_model_set_metadata(struct px_model *model, const char *key, const char *value);

// Returns the model's metadata under `key`. `value_bytes` receives the length of the text, and
// `value` receives the text with a terminating 0. To query only the length, pass NULL for `value`
// and a `capacity` of 0. Fails with PX_ERROR_NOT_FOUND if there is no such key, and with
// PX_ERROR_BOUNDS if `capacity` is too small.
px_status px_model_get_metadata(struct px_model *model,
                                const char *key,
                                char *value,
                                size_t capacity,
                                size_t *value_bytes);

// Writes a checkpoint to `path`. The checkpoint is one safetensors file with the graph, the
// parameters under their names, the random state, and `optimizer` unless that is NULL. The file is
// replaced atomically: whatever happens, `path` holds either its old content or all of the new.
px_status px_model_save(struct px_model *model, struct px_optimizer *optimizer, const char *path);

// Loads a checkpoint onto `device`, which may be any device. `model` receives the model. Unless
// `optimizer` is NULL, it receives the stored optimizer, or NULL if the checkpoint has none. Free
// them with px_model_free and px_optimizer_free. Fails with PX_ERROR_FORMAT if the file is damaged.
px_status px_model_load(struct px_device *device,
                        const char *path,
                        struct px_model **model,
                        struct px_optimizer **optimizer);

// Writes an optimizer, without its model, to a safetensors file. The file holds the options,
// parameter groups, counters and moments, and is replaced atomically.
px_status px_optimizer_save(struct px_optimizer *optimizer, const char *path);

// Loads an optimizer onto `device`, which may be any device. `path` is a file from
// px_optimizer_save, or a checkpoint that contains an optimizer. The optimizer continues exactly
// where the saved one stopped. Free it with px_optimizer_free. Fails with PX_ERROR_FORMAT if the
// file is damaged.
px_status px_optimizer_load(struct px_device *device, const char *path, struct px_optimizer **out);

// Fills `options` with the default values. `size` is `sizeof *options`.
px_status px_table_options_init(struct px_table_options *options, size_t size);

// Loads a CSV or TSV file, which may be gzipped, into new tensors. It detects the encoding, the
// separator, the decimal mark and the header, and skips a title and empty rows. Fails with
// PX_ERROR_DATA if a value is missing, unreadable or ambiguous, and the message gives its line and
// column.
//
// `features` receives a tensor of shape (rows, columns), in which each label is replaced by the
// index of its class in sorted order. `targets` receives a tensor of shape (rows), which is i32 if
// the targets are classes. Free both buffers with px_buffer_free, and `table` with px_table_free.
// `targets` and `table` may be NULL.
px_status px_table_load(struct px_device *device,
                        const char *path,
                        const struct px_table_options *options,
                        struct px_tensor *features,
                        struct px_tensor *targets,
                        struct px_table **table);

// Frees a table and its strings, but not the tensors that were loaded with it.
px_status px_table_free(struct px_table *table);

// Returns a summary of how the table's file was read.
px_status px_table_summarize(struct px_table *table, struct px_table_summary *out);

// Describes the feature column at `index`. An `index` equal to the number of feature columns
// selects the target column.
px_status px_table_column(struct px_table *table, size_t index, struct px_column *out);

// Returns the UTF-8 label of class `class_index` in the column at `index`, which is counted as in
// px_table_column. The string is valid as long as the table is.
px_status px_table_class_name(struct px_table *table,
                              size_t index,
                              size_t class_index,
                              const char **out);

// Fills `options` with the default values. `size` is `sizeof *options`.
px_status px_weights_options_init(struct px_weights_options *options, size_t size);

// Loads the model's parameters, by name, from a PyTorch state dict. `path` is a safetensors file,
// or a folder of shards with their index. Shapes must match, and any float dtype is cast. Fails
// with PX_ERROR_NOT_FOUND if a name is missing or unexpected and the flags do not allow that, or if
// the file has none of the model's parameters. If the call fails, the model is unchanged. To
// guarantee that, the call holds a second copy of the parameters while it runs.
px_status px_model_load_weights(struct px_model *model,
                                const char *path,
                                const struct px_weights_options *options);

// Fills `options` with the default values. `size` is `sizeof *options`.
px_status px_pretrained_options_init(struct px_pretrained_options *options, size_t size);

// Loads a pretrained model from a Hugging Face folder, which holds a config.json and the weights in
// one or more safetensors files. `path` may also be a GGUF file, or any part of a split one, with
// the architecture llama, qwen2 or qwen3. A GGUF file's quantized weights stay quantized, the file
// is never memory-mapped, and the parameters get the names that transformers uses.
//
// The transformers model types gpt2, llama, mistral, qwen2, qwen3, mamba and rwkv take tokens, and
// output logits of shape (batch, length, vocabulary). A ResNet, ResNeXt or Wide ResNet from timm
// takes images of any size, and outputs logits of shape (batch, classes). Parameters keep their
// names, and every dense weight has shape (outputs, inputs), even in GPT-2.
//
// The text encoders bert, distilbert, roberta and xlm-roberta take token ids and a mask, as
// px_tokenizer_encode_batch returns them. They also take token types if the model has more than one
// type. The image models vit, dinov2 and resnet take images of any size. Each of these models
// outputs the logits of the classifier that its folder names, or its last hidden state if there is
// no classifier. A sentence-transformers model outputs the pooled embedding of each text. A head
// for masked language modelling is not loaded. A llama, mistral, qwen2 or qwen3 model whose folder
// or GGUF file names a pooling also takes token ids and a mask, and outputs embeddings. If the
// folder contains an adapter too, it is loaded as by px_model_load_adapter.
//
// A setting that is not implemented is an error, and so is a weight that is missing, unexpected or
// of the wrong shape. The message names the setting or the weight. A setting that the model's
// original library never reads is ignored and logged. Free the model with px_model_free.
px_status px_model_load_pretrained(struct px_device *device,
                                   const char *path,
                                   const struct px_pretrained_options *options,
                                   struct px_model **out);

// Writes the model to the folder `path`, in a form that transformers or timm can load. The model
// must come from px_model_load_pretrained, either directly or through clones and checkpoints. The
// folder receives model.safetensors, config.json, and any settings that the model has for
// generation, image preprocessing or sentence-transformers. Quantized weights are written as f32.
// The folder is created if necessary. All model files that it held are replaced in one step, and
// its other files are kept. Fails with PX_ERROR_STATE if the folder contains an adapter.
px_status px_model_save_pretrained(struct px_model *model, const char *path);

// Loads an ONNX file as an ordinary model, which you can run, train, explain and save. The model's
// inputs and outputs keep the file's order, names, dtypes and variable axes, and the file's weights
// become parameters under the same names. External data must be inside the file's folder. Free the
// model with px_model_free.
//
// Fails with PX_ERROR_UNSUPPORTED if the file uses unsupported ops, and the message lists all of
// them. Fails with PX_ERROR_FORMAT if the file is damaged.
px_status px_model_load_onnx(struct px_device *device, const char *path, struct px_model **out);

// Loads an ONNX model from the `bytes` bytes at `data`, as px_model_load_onnx does from a file. The
// memory is not used after the call. Such a model cannot have external data.
px_status px_model_load_onnx_bytes(struct px_device *device,
                                   const void *data,
                                   size_t bytes,
                                   struct px_model **out);

// Writes the model to an ONNX file of opset 20, which computes the same predictions. Variable axes
// stay variable. Half-precision and quantized weights are written as f32. The file is replaced
// atomically: whatever happens, `path` holds either its old content or all of the new. Fails with
// PX_ERROR_UNSUPPORTED if ONNX cannot express a layer, such as a custom op, and the message names
// that layer.
px_status px_model_save_onnx(struct px_model *model, const char *path);

// Returns the names of the ONNX ops that can be loaded, one per line. `text_bytes` receives the
// length of the text, and `text` receives the text with a terminating 0. To query only the length,
// pass NULL for `text` and a `capacity` of 0. Fails with PX_ERROR_BOUNDS if `capacity` is too
// small.
px_status px_onnx_supported_ops(char *text, size_t capacity, size_t *text_bytes);

// Returns the name of the input at `index`. The name comes from the ONNX file or from the call that
// added the input, and is otherwise `input_0`, `input_1` and so on. `text_bytes` receives the
// length of the name, and `text` receives the name with a terminating 0. To query only the length,
// pass NULL for `text` and a `capacity` of 0. Fails with PX_ERROR_BOUNDS if `capacity` is too
// small.
px_status px_model_input_name(struct px_model *model,
                              size_t index,
                              char *text,
                              size_t capacity,
                              size_t *text_bytes);

// Returns the name of the output at `index`, as px_model_input_name does for an input. Outputs
// whose nodes have no name are called `output_0`, `output_1` and so on.
px_status px_model_output_name(struct px_model *model,
                               size_t index,
                               char *text,
                               size_t capacity,
                               size_t *text_bytes);

// Returns the number of classes of the model's first output that holds floats. That is the size of
// its last axis, or the number of channels if the output consists of images.
px_status px_model_class_count(struct px_model *model, size_t *out);

// Returns the name of class `index` of the model's first output that holds floats. The name comes
// from px_model_set_labels, or else from the config.json of the model's folder, and is otherwise
// "LABEL_" followed by the index. `label_bytes` receives the length of the name, and `label`
// receives the name with a terminating 0. To query only the length, pass NULL for `label` and a
// `capacity` of 0. Fails with PX_ERROR_BOUNDS if `capacity` is too small.
px_status px_model_label(struct px_model *model,
                         size_t index,
                         char *label,
                         size_t capacity,
                         size_t *label_bytes);

// Sets the names of the classes of the model's first output that holds floats. `labels` has one
// UTF-8 string for each class, or is empty to remove the labels that were set before. Clones,
// checkpoints and saved folders keep the labels.
px_status px_model_set_labels(struct px_model *model,
                              const char *const *labels,
                              size_t label_count);

// Fills `options` with the default values. `size` is `sizeof *options`.
px_status px_lora_options_init(struct px_lora_options *options, size_t size);

// Adds a low-rank adapter (LoRA) to each dense layer whose name ends in one of `targets`, such as
// "q_proj" or "attention.self.query". The target "all-linear" selects every dense layer except the
// last. The layers' weights may be quantized. Fails with PX_ERROR_NOT_FOUND if a target matches no
// layer.
//
// Each selected layer gains the parameters "lora_A.weight" and "lora_B.weight" under its name. B is
// initialized to 0, so the model's outputs do not change at first. All other parameters are frozen,
// except for a new head from `classes` of px_pretrained_options, which is trained in full and gets
// no adapter. The call clears the model's gradient, and the model needs a new optimizer afterwards.
// If the call fails, the model is unchanged.
px_status px_model_add_lora(struct px_model *model,
                            const char *const *targets,
                            size_t target_count,
                            const struct px_lora_options *options);

// Writes the model's adapter to the folder `path`, as the files adapter_config.json and
// adapter_model.safetensors, which peft can load. A new head, and any other parameter that is not
// frozen, is stored in full along with the adapter. The folder is created if necessary, and both
// files are replaced in one step.
px_status px_model_save_adapter(struct px_model *model, const char *path);

// Loads a LoRA adapter from the peft folder `path`, along with the layers that the folder stores in
// full, such as a head. The adapter and those layers can then be trained further, and all other
// parameters are frozen. If the model already has an adapter with the same layers and ranks, the
// new adapter replaces it, and the layers that only the old one stored get their base values back.
//
// Fails with PX_ERROR_STATE if the model has a different adapter, and with PX_ERROR_UNSUPPORTED for
// variants such as DoRA. If the call fails, the model is unchanged.
px_status px_model_load_adapter(struct px_model *model, const char *path);

// Merges the adapter into the weights and removes it, so that the model runs at its original speed
// and can be saved as a folder. An adapted weight that was quantized is converted to floats,
// because rounding would lose most of the adapter's change. px_model_quantize can quantize it
// again. Frozen parameters stay frozen. The call clears the model's gradient, and detaches earlier
// views from px_model_parameters from the model.
px_status px_model_merge_adapter(struct px_model *model);

// Loads a tokenizer. `path` is a tokenizer.json, a folder that contains one, or a GGUF file. A
// folder may instead contain BERT's vocab.txt, or the vocab.json and merges.txt of GPT-2 or
// RoBERTa. Whatever the file specifies, only px_tokenizer_encode_batch pads and truncates. For a
// Llama folder, the tokenizer also applies `legacy` and `add_prefix_space` from
// tokenizer_config.json, as transformers does. Free the tokenizer with px_tokenizer_free.
px_status px_tokenizer_load(const char *path, struct px_tokenizer **out);

// Frees a tokenizer.
px_status px_tokenizer_free(struct px_tokenizer *tokenizer);

// Writes the tokenizer as tokenizer.json to the folder `path`, which is created if necessary. If
// the tokenizer was loaded from a folder or a GGUF file, the accompanying files that transformers
// reads are written too. All tokenizer files that the folder held are replaced in one step.
px_status px_tokenizer_save(struct px_tokenizer *tokenizer, const char *path);

// Encodes `text_bytes` bytes of UTF-8 `text` into token ids. `token_count` receives the number of
// tokens, and `tokens` receives the ids. To query only the number, pass NULL for `tokens` and a
// `capacity` of 0. Fails with PX_ERROR_BOUNDS if there are more than `capacity` tokens, and then
// sets only `token_count`.
//
// `flags` is a combination of PX_TOKENIZER_ flags. By default, text that spells a control token is
// encoded as plain text. Encoding needs up to 512 bytes of memory for each byte of text, so pass a
// long text in chunks.
px_status px_tokenizer_encode(struct px_tokenizer *tokenizer,
                              const char *text,
                              size_t text_bytes,
                              uint64_t flags,
                              int32_t *tokens,
                              size_t capacity,
                              size_t *token_count);

// Decodes `tokens` into UTF-8 text. `text_bytes` receives the length of the text. `text` and
// `capacity` work like `tokens` and `capacity` in px_tokenizer_encode, but need one more byte for
// the terminating 0. An incomplete character is decoded as U+FFFD. An id beyond the vocabulary,
// which a model with a padded embedding table can produce, gives no text. `flags` is 0 or
// PX_TOKENIZER_NO_SPECIAL. Fails with PX_ERROR_DATA if an id is negative.
px_status px_tokenizer_decode(struct px_tokenizer *tokenizer,
                              const int32_t *tokens,
                              size_t token_count,
                              uint64_t flags,
                              char *text,
                              size_t capacity,
                              size_t *text_bytes);

// Fills `options` with the default values. `size` is `sizeof *options`.
px_status px_encode_options_init(struct px_encode_options *options, size_t size);

// Encodes `texts` into the padded inputs of a text encoder. `ids` receives the token ids, `mask`
// the attention mask, which is 0 for padding, and `token_types` the token types. Each is a new i32
// tensor of shape (text_count, length) on `device`. `pairs` is empty, or holds a second text for
// each row, as a reranker needs. Rows are padded with the tokenizer's padding token, or with its
// end token if it has no padding token. `mask` and `token_types` may be NULL. Free the buffer of
// each result with px_buffer_free.
px_status px_tokenizer_encode_batch(struct px_tokenizer *tokenizer,
                                    struct px_device *device,
                                    const char *const *texts,
                                    size_t text_count,
                                    const char *const *pairs,
                                    size_t pair_count,
                                    const struct px_encode_options *options,
                                    struct px_tensor *ids,
                                    struct px_tensor *mask,
                                    struct px_tensor *token_types);

// Loads a PNG, JPEG, WebP or BMP image of up to 2^26 pixels, as an RGB tensor of u8 with shape
// (height, width, 3). A greyscale image is repeated in all three channels, and the image is rotated
// upright according to its EXIF orientation. Transparency and colour profiles are ignored. Free
// `out->buffer` with px_buffer_free.
px_status px_picture_load(struct px_device *device, const char *path, struct px_tensor *out);

// Resizes, crops and normalizes `picture` as the model's folder specifies in
// preprocessor_config.json, or for a timm model in config.json. `picture` is an image as
// px_picture_load returns it. `out` is a float tensor with the shape from px_model_input_shape,
// with or without the batch axis of size 1. Both are on the model's device. The call synchronizes
// the device.
px_status px_model_prepare_picture(struct px_model *model,
                                   const struct px_tensor *picture,
                                   const struct px_tensor *out);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* PULSATRIX_H */

// Opening a device checks that the library is compatible with this header's version.
#define px_device_open(...) px_device_open_versioned(PX_VERSION_MAJOR, PX_VERSION_MINOR, __VA_ARGS__)
