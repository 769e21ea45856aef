// Training from C++: tells two spirals apart, stops when it has, and explains a prediction.

#include <pulsatrix.hpp>

#include <cmath>
#include <cstdio>

#include "support/check.h"
#include "support/flags.h"

namespace px = pulsatrix;

constexpr int64_t POINTS = 128;

int main(int argc, char **argv) try {
    const px::Device device(parse_device_flag(argc, argv));

    std::vector<float> coordinates;
    std::vector<int64_t> spirals;
    for (int64_t point = 0; point < POINTS; point++) {
        const float angle = 0.5F + 5 * static_cast<float>(point) / POINTS;
        const float radius = (point % 2 == 0 ? angle : -angle) / 3;
        coordinates.insert(coordinates.end(), {radius * std::cos(angle), radius * std::sin(angle)});
        spirals.push_back(point % 2);
    }
    const auto points = px::Tensor::from(device, {POINTS, 2}, coordinates);
    const auto labels = px::Tensor::from(device, {POINTS}, spirals);

    px::Model model(device);
    px_node node = model.dense("first", model.input({2}), 32, PX_UNARY_TANH);
    node = model.layer(px_model_layer_norm, "norm", node, 1e-5, 0);
    node = model.dense("second", node, 32, PX_UNARY_RELU);
    model.dense("output", node, 2);

    auto adam = px::defaults(px_optimizer_options_init, PX_OPTIMIZER_ADAM);
    adam.learning_rate = 0.01;
    auto options = px::defaults(px_fit_options_init);
    options.epochs = 1000;
    options.batch_size = 32;
    const px_fit_progress fit =
        model.fit(px::Optimizer(device, adam), PX_LOSS_CROSS_ENTROPY, points, labels, options,
                  [](const px_fit_progress &now) { return now.loss < 0.02 ? PX_STOP : PX_OK; });

    const double accuracy = model.evaluate(PX_LOSS_CROSS_ENTROPY, points, labels).accuracy;
    std::printf("accuracy %.2f after %d epochs\n", accuracy, static_cast<int>(fit.epochs));
    EXPECT(fit.stop_reason == PX_STOPPED_CALLBACK && accuracy > 0.95);

    const px::Model::Explained why = model.explain(points.slice(0, POINTS - 1, 1));
    const std::vector<float> relevance = why.maps[0].read<float>();
    std::printf("the last point is on spiral %d: x adds %.2f to that, and y %.2f\n",
                static_cast<int>(why.samples[0].target), relevance[0], relevance[1]);
    EXPECT(why.samples[0].target == spirals.back());
} catch (const std::exception &error) {
    fail("%s", error.what());
}
