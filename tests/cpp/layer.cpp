// The promises of pulsatrix.hpp. Usage: cpp_layer TESTS_DATA_FOLDER

#include <pulsatrix.hpp>

#include <array>
#include <cmath>
#include <cstdio>
#include <fstream>

#include "../../examples-c/support/check.h"

namespace px = pulsatrix;
using Floats = std::vector<float>;

namespace {

template <class... Owners>
constexpr bool move_only =
    ((std::is_nothrow_move_constructible_v<Owners> && std::is_nothrow_move_assignable_v<Owners> &&
      !std::is_copy_constructible_v<Owners>) &&
     ...);
static_assert(move_only<px::Device, px::Buffer, px::Tensor, px::Blas, px::State, px::Optimizer,
                        px::Tokenizer, px::Model, px::Table, px::Profile>);

struct Own : std::exception {
    explicit Own(int number) : value(number) {}
    int value;
};

template <class Work> int own_thrown_by(Work work) {
    try {
        work();
    } catch (const Own &own) {
        return own.value;
    }
    return 0;
}

template <class Work> bool is_refused(px_status status, const char *words, Work work) {
    try {
        work();
    } catch (const px::Error &error) {
        return error.status() == status &&
               std::string(error.what()).find(words) != std::string::npos;
    }
    return false;
}

void handles_are_freed_once(const px::Device &device) {
    auto first = px::Tensor::zeros(device, {100});
    const px::View view = first;
    px::Tensor second = std::move(first);
    first = {};
    EXPECT(view.read<float>().size() == 100 && device.memory_stats().bytes_in_use == 400);
    second = px::Tensor::zeros(device, {});
    EXPECT(device.memory_stats().bytes_in_use == 4);
    EXPECT(is_refused(PX_ERROR_HANDLE, "freed", [&] { view.read<float>(); }));
    EXPECT(is_refused(PX_ERROR_DTYPE, "px_copy", [&] { second.read<int32_t>(); }));
    EXPECT(is_refused(PX_ERROR_SHAPE, "bytes", [&] { second.write(Floats(2)); }));
    EXPECT(is_refused(PX_ERROR_ARGUMENT, "nothing", [] { px::Device("nothing"); }));
}

void memory_is_shared_until_its_last_user_goes(const px::Device &device) {
    std::array<float, 4> values{1, 2, 3, 4};
    int releases = 0;
    auto own = px::Tensor::wrap(device, {2, 2}, values.data(), [&] { releases++; });
    auto shared = px::Tensor::from_dlpack(device, own.reshape({2, 2}).transpose().to_dlpack());
    own = {};
    values[1] = 9;
    EXPECT(releases == 0 && (shared.read<float>() == Floats{1, 3, 9, 4}));
    shared = {};
    EXPECT(releases == 1);

    const auto fixed = px::Tensor::wrap(device, {4}, std::as_const(values).data());
    EXPECT(is_refused(PX_ERROR_ARGUMENT, "read-only", [&] { fixed.write(Floats(4)); }));
    EXPECT(is_refused(PX_ERROR_BOUNDS, "overflow", [&] {
        px::Tensor::wrap(device, {2147483648, 2147483648}, values.data(), [&] { releases++; });
    }));
    EXPECT(is_refused(PX_ERROR_SHAPE, "extents", [&] {
        px::Tensor::wrap(device, px::Shape(9, 1), values.data(), [&] { releases++; });
    }));
    EXPECT(releases == 1);
}

void a_fit_survives_its_callbacks_exception(const px::Device &device) {
    px::Model model(device);
    const px_node left = model.input({1});
    const px_node sum = model.layer(px_model_add, left, model.input({1}));
    model.dense("line", sum, 1);
    px::Optimizer sgd(device, PX_OPTIMIZER_SGD);
    const auto x = px::Tensor::from(device, {2, 1}, Floats{0, 1});
    const auto y = px::Tensor::from(device, {2, 1}, Floats{1, 5});
    auto options = px::defaults(px_fit_options_init);
    options.epochs = 500;

    EXPECT(own_thrown_by([&] {
               model.fit(sgd, PX_LOSS_MSE, {x, x}, y, options, [](const px_fit_progress &now) {
                   if (now.epochs == 3) throw Own{7};
               });
           }) == 7);
    EXPECT(is_refused(PX_ERROR_BUSY, "px_model_train_step", [&] {
        model.fit(sgd, PX_LOSS_MSE, {x, x}, y, options,
                  [&](const px_fit_progress &) { model.train_step(sgd, PX_LOSS_MSE, {x, x}, y); });
    }));
    EXPECT(is_refused(PX_ERROR_ARGUMENT, "target_count",
                      [&] { model.evaluate(PX_LOSS_PPO, {x, x}, y); }));
    EXPECT(model.fit(sgd, PX_LOSS_MSE, {x, x}, y, options).loss < 1e-6);
    EXPECT(std::abs(model.parameters("line.weight").read<float>()[0] - 2) < 1e-2);
    EXPECT(model.gradient().size() == 2);

    model.save("cpp_layer.safetensors", sgd);
    px::Optimizer stored;
    const auto loaded = px::Model::load(device, "cpp_layer.safetensors", &stored).clone(device);
    EXPECT(stored.get() &&
           loaded.predict({x, x}).read<float>() == model.predict({x, x}).read<float>());

    const auto why = model.explain({x, x}, px::defaults(px_explain_options_init), {sum});
    EXPECT(why.maps.size() == 1 && std::abs(why.maps[0].read<float>()[1] - 4) < 2e-2);
    const auto scores = model.score_explanation({x, x}, model.explain({x, x}).maps[0]);
    EXPECT(scores.size() == 2 && std::abs(scores[1].score - 5) < 2e-2);
    model.write_report({x, x}, "cpp_layer.html");
    EXPECT(std::remove("cpp_layer.html") == 0);
    auto with_nodes = px::defaults(px_explain_options_init);
    with_nodes.nodes = &sum;
    EXPECT(is_refused(PX_ERROR_ARGUMENT, "third", [&] { model.explain({x, x}, with_nodes); }));
}

px::Model line(const px::Device &device, const char *name) {
    px::Model model(device);
    model.dense(name, model.input({1}), 1);
    return model;
}

void nodes_take_operators_and_indices(const px::Device &device) {
    px::Model model(device);
    const px::Node x = model.typed_input("x", PX_DTYPE_F32, {0, 2, 3});
    const px::Node order = model.typed_input("order", PX_DTYPE_I32, {2}, {});
    EXPECT((x.shape() == px::Shape{-1, 2, 3}) && (order + 1).dtype() == PX_DTYPE_I64);
    const px::Node row = x[{px::Slice(), 0}], odd = x[{px::Slice(), -1, px::Slice(0, 3, 2)}];
    const auto given = px::Tensor::from(device, {1, 2, 3}, Floats{1, 2, 3, 4, 5, 6});
    const auto positions = px::Tensor::from(device, {2}, std::vector<int32_t>{2, 0});
    const auto value_of = [&](px_node node) {
        model.set_outputs({node});
        return model.predict({given, positions});
    };
    EXPECT((value_of(1 - pow(row, 2) * 2 / 4.0 + -row).read<float>() == Floats{-0.5, -3, -6.5}));
    EXPECT((value_of(model.concat({odd, x[0][{px::Slice(1), order}]}, 1)).read<float>() ==
            Floats{4, 6, 6, 4}));
    EXPECT((value_of(matmul(x, model.transpose(row, {1, 0}))).read<float>() == Floats{14, 32}));
    EXPECT((
        value_of(model.reduce(model.reshape(x > 2, {0, -1}), PX_REDUCE_SUM, {1})).read<int64_t>() ==
        std::vector<int64_t>{4}));

    const px::Node head = model.dense("head", row, 5);
    EXPECT(model.find_node("head") == head &&
           model.describe().find("[batch, 5]") != std::string::npos);
    EXPECT(model.read_parameter("head.weight").read<float>() ==
           model.parameters("head.weight").read<float>());
    EXPECT(is_refused(PX_ERROR_SHAPE, "[batch, 3] and b has shape [batch, 2]", [&] { row + odd; }));
    px::Model other(device);
    EXPECT(is_refused(PX_ERROR_ARGUMENT, "same model", [&] { row + other.input({3}); }));
}

void batches_come_from_a_lambda(const px::Device &device) {
    const Floats xs{0, 1, 2, 3, 4}, ys{1, 3, 5, 7, 9};
    const auto read = [&](const px_batch &batch) {
        for (size_t at = 0; at < batch.row_count; at++) {
            static_cast<float *>(batch.inputs[0])[at] = xs.at(static_cast<size_t>(batch.rows[at]));
            static_cast<float *>(batch.targets[0])[at] = ys.at(static_cast<size_t>(batch.rows[at]));
        }
    };
    auto options = px::defaults(px_fit_options_init);
    options.epochs = 3;
    options.batch_size = 2;
    auto whole = line(device, "line"), pieces = line(device, "line");
    whole.fit(px::Optimizer(device), PX_LOSS_MSE, px::Tensor::from(device, {5, 1}, xs),
              px::Tensor::from(device, {5, 1}, ys), options);
    const auto spec = px::View::spec({5, 1});
    int reports = 0;
    pieces.fit_batches(px::Optimizer(device), PX_LOSS_MSE, spec, spec, read, options,
                       [&](const px_fit_progress &) { reports++; });
    EXPECT(reports == 3 && pieces.parameters().read<float>() == whole.parameters().read<float>());
    EXPECT(own_thrown_by([&] {
               pieces.fit_batches(px::Optimizer(device), PX_LOSS_MSE, spec, spec,
                                  [](const px_batch &) { throw Own{6}; });
           }) == 6);
}

void files_keep_weights_texts_and_tensors(const px::Device &device) {
    auto source = line(device, "net.line"), model = line(device, "line");
    source.dense("net.extra", source.input({1}), 1);
    source.parameters("net.line.bias").write(Floats{7});
    source.set_metadata("unit", "µm");
    source.save("cpp_weights.safetensors");
    EXPECT(px::Model::load(device, "cpp_weights.safetensors").get_metadata("unit") == "µm");
    EXPECT(is_refused(PX_ERROR_NOT_FOUND, "unit", [&] { model.get_metadata("unit"); }));

    const auto names =
        model.load_weights("cpp_weights.safetensors", PX_WEIGHTS_ALLOW_UNEXPECTED, "net.");
    EXPECT(names.missing.empty() && names.unexpected.size() == 2);
    model.parameters("line.bias").save("cpp_bias.npy");
    EXPECT(px::Tensor::map(device, "cpp_bias.npy").read<float>() == Floats{7});
}

void a_table_names_its_columns(const px::Device &device) {
    std::ofstream("cpp_table.csv") << "span,bird\n1.5,heron\n0.5,crow\n";
    auto options = px::defaults(px_table_options_init);
    options.target = "bird";
    const px::Table table(device, "cpp_table.csv", options);
    EXPECT((table.features().read<float>() == Floats{1.5, 0.5}));
    EXPECT((table.targets().read<int32_t>() == std::vector{1, 0}));
    EXPECT(table.column(0).name == "span" && table.column(0).typical == 1);
    EXPECT((table.target().classes == std::vector<std::string>{"crow", "heron"}));

    options.target = nullptr;
    options.schema = table.summarize().schema;
    EXPECT(!px::Table(device, "cpp_table.csv", options).targets().get().buffer);
    EXPECT(px::Table(device, "cpp_table.csv", options, true).targets().size() == 2);
}

void a_profile_ends_with_its_work(const px::Device &device) {
    EXPECT(own_thrown_by([&] { px::Profile(device, [] { throw Own{5}; }); }) == 5);
    const auto x = px::Tensor::zeros(device, {4});
    const px::Profile profile(device, [&] { px::check(px_softmax(device, x, -1, x)); });
    const auto rows = profile.rows();
    EXPECT(rows.size() == 1 && rows[0].calls == 1);
    EXPECT(profile.text().find(rows[0].op) != std::string::npos);
    profile.write_trace("cpp_trace.json");
    EXPECT(std::ifstream("cpp_trace.json").peek() == '{');
}

void objectives_are_lambdas(const px::Device &device) {
    const auto point = px::Tensor::from(device, {1}, std::array<double, 1>{10});
    px::Optimizer lbfgs(device, PX_OPTIMIZER_LBFGS);
    EXPECT(own_thrown_by([&] {
               lbfgs.minimize([](const px::View &, const px::View &) -> double { throw Own{8}; },
                              point);
           }) == 8);
    const auto parabola = [](const px::View &at, const px::View &gradient) {
        const double offset = at.read<double>()[0] - 3;
        gradient.write(std::array{2 * offset});
        return offset * offset;
    };
    EXPECT(lbfgs.minimize(parabola, point).loss < 1e-12);
    EXPECT(std::abs(point.read<double>()[0] - 3) < 1e-6);
}

void custom_ops_are_lambdas(const px::Device &device) {
    const auto failure = std::make_shared<int>(0);
    px::CustomOp total;
    total.shape = [](const px_tensor *, px_tensor *outputs) { outputs->rank = 0; };
    total.forward = [failure](const px_op_operands &op) {
        if (*failure != 0) throw Own{*failure};
        px::check(px_reduce(op.device, PX_REDUCE_SUM, op.inputs, 0, op.outputs));
    };
    px::register_op("total", PX_DEVICE_CPU, PX_DTYPE_F32, std::move(total));

    const auto x = px::Tensor::from(device, {2}, Floats{1, 2});
    const auto y = px::Tensor::zeros(device, {});
    const auto call = [&] { px::check(px_op_call(device, "total", x, 1, y, 1)); };
    call();
    EXPECT(y.read<float>() == Floats{3});
    *failure = 9;
    EXPECT(own_thrown_by(call) == 9);
    px::check(px_op_unregister("total", PX_DEVICE_CPU, PX_DTYPE_F32));
    EXPECT(failure.use_count() == 1);
    EXPECT(is_refused(PX_ERROR_ARGUMENT, "forward",
                      [] { px::register_op("empty", PX_DEVICE_CPU, PX_DTYPE_F32, {}); }));
}

void tokens_reach_a_lambda(const px::Device &device, const std::string &folder) {
    const px::Tokenizer tokenizer(folder);
    const auto model = px::Model::load_pretrained(device, folder);
    const std::vector<int32_t> prompt = tokenizer.encode("The heron");
    EXPECT(tokenizer.decode(prompt) == "The heron" &&
           tokenizer.decode(tokenizer.encode({})).empty());

    const auto options = px::defaults(px_generate_options_init);
    const auto whole = model.generate(prompt, 4);
    const auto cut = model.generate(prompt, 4, options, [](int32_t) { return PX_STOP; });
    EXPECT(whole.tokens.size() == 4 && cut.tokens == std::vector{whole.tokens[0]});
    EXPECT(cut.stop_reason == PX_STOPPED_CALLBACK);
    EXPECT(own_thrown_by([&] {
               model.generate(prompt, 4, options, [](int32_t token) { throw Own{token}; });
           }) == whole.tokens[0]);

    auto chatting = px::defaults(px_chat_options_init);
    chatting.chat_template = "{{ messages[0].content }}";
    EXPECT(tokenizer.encode_chat({{"user", "The heron"}}, chatting) == prompt);
    auto with_text = options;
    with_text.tokenizer = tokenizer;
    px::State state(device);
    const auto reply = model.generate(state, prompt, 4, with_text);
    EXPECT(reply.tokens == whole.tokens && reply.text == tokenizer.decode(whole.tokens));
    EXPECT(px::Decoder(tokenizer).push(whole.tokens, PX_DECODER_END) == reply.text);
    const px::State copy = state.clone();
    state.rewind(1);
    EXPECT(state.length() == 1 && copy.length() == static_cast<int64_t>(prompt.size()) + 4);
    EXPECT(model.generate_batch(nullptr, {{1}, prompt}, 4)[1].tokens == whole.tokens);
}

void a_reply_is_explained(const px::Device &device, const std::string &folder) {
    const auto tokens = px::Tensor::from(device, {1, 4}, std::vector<int32_t>{5, 9, 2, 7});
    const auto why = px::Model::load_pretrained(device, folder).explain_reply(tokens, 2);
    const auto map = why.maps[0].read<float>();
    EXPECT(why.samples.size() == 2 && why.samples[1].target == 7);
    EXPECT(map.size() == 8 && map[2] == 0 && map[6] != 0);
}

void an_adapter_learns_to_classify_texts(const px::Device &device, const std::string &folder) {
    auto model = px::Model::load_pretrained(device, folder);
    const px::TextBatch batch =
        px::Tokenizer(folder).encode_batch(device, {"A heron", "The river", "A"});
    const auto classes = px::Tensor::from(device, {3}, std::vector<int32_t>{0, 1, 0});
    model.set_labels({"bird", "water", "other"});
    model.add_lora({"all-linear", "classifier"});

    px::Optimizer fresh(device);
    fresh.set_group("lora_B", 30, 0);
    fresh.save("optimizer.safetensors");
    const auto optimizer = px::Optimizer::load(device, "optimizer.safetensors");
    for (int step = 0; step < 40; step++)
        model.train_step(optimizer, PX_LOSS_CROSS_ENTROPY, {batch.ids, batch.mask}, classes);
    model.save_adapter("adapter");
    EXPECT(model.label(1) == "water");

    auto other = px::Model::load_pretrained(device, folder);
    other.load_adapter("adapter");
    other.merge_adapter();
    const px::ClassScores scores = other.evaluate_classes({batch.ids, batch.mask}, classes);
    EXPECT((scores.confusion == std::vector<int64_t>{2, 0, 0, 0, 1, 0, 0, 0, 0}));
    EXPECT((scores.recall == std::vector<double>{1, 1, 0}));
}

} // namespace

int main(int argc, char **argv) try {
    EXPECT(argc == 2);
    const px::Device device("cpu");
    handles_are_freed_once(device);
    memory_is_shared_until_its_last_user_goes(device);
    a_fit_survives_its_callbacks_exception(device);
    nodes_take_operators_and_indices(device);
    batches_come_from_a_lambda(device);
    files_keep_weights_texts_and_tensors(device);
    a_table_names_its_columns(device);
    a_profile_ends_with_its_work(device);
    objectives_are_lambdas(device);
    custom_ops_are_lambdas(device);
    tokens_reach_a_lambda(device, std::string(argv[1]) + "/gpt2");
    a_reply_is_explained(device, std::string(argv[1]) + "/gpt2");
    an_adapter_learns_to_classify_texts(device, std::string(argv[1]) + "/encoders/distilbert");
} catch (const std::exception &error) {
    fail("%s", error.what());
} catch (...) {
    fail("an exception of ours came out at the wrong place");
}
