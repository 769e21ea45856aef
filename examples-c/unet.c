// Builds a small U-Net, trains it to tell discs from squares pixel by pixel, and then asks why it
// gave one pixel its class. Try --help.

#include <math.h>
#include <pulsatrix.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#include "support/check.h"
#include "support/flags.h"

enum { SIDE = 24, TRAINING_IMAGES = 512, TEST_IMAGES = 64, WIDTH = 8, LEVELS = 2 };
enum { BACKGROUND, DISC, SQUARE, CLASSES };

typedef struct shape {
    int row, column, radius;
} shape;

typedef struct examples {
    float pixels[TRAINING_IMAGES][SIDE][SIDE];
    int32_t classes[TRAINING_IMAGES][SIDE][SIDE];
    // Each image's disc.
    shape discs[TRAINING_IMAGES];
    px_tensor images, masks;
} examples;

static int draw(int choices) {
    static uint64_t state;
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (int)(state >> 33u) % choices;
}

// Somewhere in the left or the right half, so that the two shapes of an image never touch.
static shape draw_shape(int half) {
    const int radius = 3 + draw(3), room = SIDE / 2 - 2 * radius - 1;
    const int row = radius + draw(SIDE - 2 * radius);
    return (shape){row, half * SIDE / 2 + radius + draw(room), radius};
}

static int32_t class_at(int row, int column, shape disc, shape square) {
    if (hypot(row - disc.row, column - disc.column) < disc.radius + 0.5) return DISC;
    const bool is_inside =
        abs(row - square.row) <= square.radius && abs(column - square.column) <= square.radius;
    return is_inside ? SQUARE : BACKGROUND;
}

// Both shapes are equally bright, so only their outlines tell them apart.
static void make_examples(px_device *device, int64_t count, examples *set) {
    for (int image = 0; image < count; image++) {
        const int half = draw(2);
        const shape disc = set->discs[image] = draw_shape(half), square = draw_shape(1 - half);
        for (int row = 0; row < SIDE; row++) {
            for (int column = 0; column < SIDE; column++) {
                const int32_t own = class_at(row, column, disc, square);
                set->classes[image][row][column] = own;
                set->pixels[image][row][column] = (own ? 0.8f : 0) + (float)draw(100) / 500;
            }
        }
    }
    CHECK(
        px_tensor_alloc(device, PX_DTYPE_F32, 4, (int64_t[]){count, 1, SIDE, SIDE}, &set->images));
    CHECK(px_tensor_alloc(device, PX_DTYPE_I32, 3, (int64_t[]){count, SIDE, SIDE}, &set->masks));
    CHECK(px_tensor_write(&set->images, set->pixels, (size_t)count * sizeof *set->pixels));
    CHECK(px_tensor_write(&set->masks, set->classes, (size_t)count * sizeof *set->classes));
}

static px_window_options window_of(int64_t kernel, int64_t stride, int64_t padding) {
    px_window_options window;
    CHECK(px_window_options_init(&window, sizeof window));
    window.kernel[0] = window.kernel[1] = kernel;
    window.stride[0] = window.stride[1] = stride;
    window.padding[0] = window.padding[1] = padding;
    return window;
}

static px_node convolve_twice(px_model *model, px_node x, int64_t channels) {
    const px_window_options window = window_of(3, 1, 1);
    for (int time = 0; time < 2; time++)
        CHECK(px_model_conv2d(model, NULL, x, channels, &window, 1, PX_UNARY_RELU, 0, &x));
    return x;
}

// The way down halves the images and doubles their channels. The way up undoes that, and at each
// size joins what the way down had there, which still knows exactly where the edges are.
static void build(px_model *model) {
    const px_window_options halving = window_of(2, 2, 0), pixel = window_of(1, 1, 0);
    px_node x, skipped[LEVELS];
    int64_t channels = WIDTH;
    CHECK(px_model_images(model, 1, SIDE, SIDE, &x));
    for (int level = 0; level < LEVELS; level++, channels *= 2) {
        skipped[level] = convolve_twice(model, x, channels);
        CHECK(px_model_pool2d(model, skipped[level], PX_POOL_MAX, &halving, 0, &x));
    }
    x = convolve_twice(model, x, channels);
    for (int level = LEVELS - 1; level >= 0; level--) {
        channels /= 2;
        CHECK(px_model_conv_transpose2d(model, NULL, x, channels, &halving, 0, 1, PX_UNARY_IDENTITY,
                                        0, &x));
        CHECK(px_model_concat(model, (px_node[]){skipped[level], x}, 2, 1, &x));
        x = convolve_twice(model, x, channels);
    }
    CHECK(px_model_conv2d(model, "classes", x, CLASSES, &pixel, 1, PX_UNARY_IDENTITY, 0, &x));
    CHECK(px_model_set_outputs(model, &x, 1));
}

static void print_layers(px_model *model) {
    char text[4096];
    size_t length;
    CHECK(px_model_describe(model, text, sizeof text, &length));
    puts(text);
}

static void train(px_device *device, px_model *model, const examples *set, uint64_t epochs) {
    px_optimizer_options adam;
    CHECK(px_optimizer_options_init(&adam, sizeof adam, PX_OPTIMIZER_ADAM));
    adam.learning_rate = 0.005;
    adam.max_gradient_norm = 1;
    px_optimizer *optimizer;
    CHECK(px_optimizer_create(device, &adam, &optimizer));

    px_fit_options options;
    CHECK(px_fit_options_init(&options, sizeof options));
    options.epochs = epochs;
    options.batch_size = 8;
    CHECK(px_model_fit(model, optimizer, PX_LOSS_CROSS_ENTROPY, &set->images, 1, &set->masks, 1,
                       &options, NULL));
    CHECK(px_optimizer_free(optimizer));
}

// Explains why the centre of the first image's disc is a disc and not a square. Returns the share
// of the relevance that lies on the disc or next to it.
static double explain(px_device *device, px_model *model, const examples *set, const char *png) {
    const shape disc = set->discs[0];
    px_explain_options options;
    CHECK(px_explain_options_init(&options, sizeof options));
    options.pixel[0] = disc.row;
    options.pixel[1] = disc.column;
    options.target = DISC;
    options.contrast = SQUARE;
    options.method = PX_EXPLAIN_EPSILON_PLUS;
    px_tensor image = set->images, map;
    image.shape[0] = 1;
    CHECK(px_tensor_alloc(device, PX_DTYPE_F32, 4, image.shape, &map));
    CHECK(px_model_explain(model, &image, 1, &options, &map, 1, NULL, 0));
    float relevance[SIDE][SIDE];
    CHECK(px_tensor_read(&map, relevance, sizeof relevance));
    if (png) CHECK(px_heatmap_write(&map, &image, NULL, png));
    CHECK(px_buffer_free(map.buffer));

    double near = 0, all = 0;
    for (int row = 0; row < SIDE; row++) {
        for (int column = 0; column < SIDE; column++) {
            const double size = fabsf(relevance[row][column]);
            near += hypot(row - disc.row, column - disc.column) < disc.radius + 2.5 ? size : 0;
            all += size;
        }
    }
    return near / all;
}

int main(int argc, char **argv) {
    const char *device_name = "cpu", *png = NULL;
    uint64_t epochs = 6, seed = 0;
    double min_accuracy = 0, min_share = 0;
    const flag flags[] = {
        {"--epochs", "N", FLAG_U64, &epochs, "default 6"},
        {"--seed", "N", FLAG_U64, &seed, "of the weights and the order of the images"},
        {"--heatmap", "FILE", FLAG_TEXT, (void *)&png,
         "a PNG with the explained pixel's relevance"},
        {"--min-accuracy", "X", FLAG_NUMBER, &min_accuracy, "fail if fewer test pixels are right"},
        {"--min-share", "X", FLAG_NUMBER, &min_share, "fail if less relevance is at the disc"},
        {"--device", "NAME", FLAG_TEXT, (void *)&device_name,
         "cpu (default), cuda:0, hip:0 or auto"},
    };
    parse_flags(argc, argv, flags, COUNT(flags));

    px_device *device;
    CHECK(px_device_open(device_name, NULL, &device));
    static examples training, test;
    make_examples(device, TRAINING_IMAGES, &training);
    make_examples(device, TEST_IMAGES, &test);

    px_model_options options;
    CHECK(px_model_options_init(&options, sizeof options));
    options.seed = seed;
    px_model *model;
    CHECK(px_model_create(device, &options, &model));
    build(model);
    print_layers(model);
    train(device, model, &training, epochs);

    px_evaluation score = {.struct_size = sizeof score};
    CHECK(px_model_evaluate(model, PX_LOSS_CROSS_ENTROPY, &test.images, 1, &test.masks, 1, &score));
    const double share = explain(device, model, &test, png);
    printf("%.1f%% of the test pixels get their class.\n", 100 * score.accuracy);
    printf("%.0f%% of the relevance of a disc's centre lies at that disc.\n", 100 * share);
    if (score.accuracy < min_accuracy) fail("the accuracy is below %g", min_accuracy);
    if (!(share >= min_share)) fail("the share of the relevance is below %g", min_share);

    CHECK(px_model_free(model));
    const px_tensor *tensors[] = {&training.images, &training.masks, &test.images, &test.masks};
    for (size_t index = 0; index < COUNT(tensors); index++)
        CHECK(px_buffer_free(tensors[index]->buffer));
    CHECK(px_device_free(device));
}
