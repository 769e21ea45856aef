// Loads a classifier of ten classes from an ONNX file, fine-tunes its last layer on Fashion-MNIST,
// and draws which pixels made it decide as it did:
//
//     onnx --model FILE --data DIR --layer NAME

#include <pulsatrix.h>
#include <stdio.h>

#include "support/check.h"
#include "support/dataset.h"
#include "support/flags.h"

enum { SHOWN = 8, NAME_BYTES = 256 };

// Views the images in the shape that the model takes, which may be flat or have a channel.
static px_tensor as_input(px_model *model, const px_tensor *images) {
    px_tensor like, input;
    CHECK(px_model_input_shape(model, 0, &like));
    const int64_t *all = images->shape;
    if (like.rank == 4) {
        CHECK(px_view_reshape(images, 4, (int64_t[]){all[0], 1, all[1], all[2]}, &input));
    } else {
        CHECK(px_view_reshape(images, 2, (int64_t[]){all[0], all[1] * all[2]}, &input));
    }
    return input;
}

static double accuracy(px_model *model, const dataset *set) {
    const px_tensor input = as_input(model, &set->images);
    px_evaluation score = {.struct_size = sizeof score};
    CHECK(px_model_evaluate(model, PX_LOSS_CROSS_ENTROPY, &input, 1, &set->labels, 1, &score));
    return score.accuracy;
}

static void fine_tune(px_device *device, px_model *model, const char *layer, const dataset *set) {
    CHECK(px_model_freeze(model, NULL, 1));
    CHECK(px_model_freeze(model, layer, 0));
    px_optimizer *adam;
    CHECK(px_optimizer_create(device, NULL, &adam));
    px_fit_options fitting;
    CHECK(px_fit_options_init(&fitting, sizeof fitting));
    fitting.epochs = 10;
    const px_tensor input = as_input(model, &set->images);
    CHECK(px_model_fit(model, adam, PX_LOSS_CROSS_ENTROPY, &input, 1, &set->labels, 1, &fitting,
                       NULL));
    CHECK(px_optimizer_free(adam));
}

static void draw_maps(px_device *device, px_model *model, const dataset *set, const char *path) {
    px_tensor images, relevance;
    CHECK(px_view_slice(&set->images, 0, 0, SHOWN, &images));
    const px_tensor input = as_input(model, &images);
    CHECK(px_tensor_alloc(device, PX_DTYPE_F32, input.rank, input.shape, &relevance));
    CHECK(px_model_explain(model, &input, 1, NULL, &relevance, 1, NULL, 0));

    const int64_t shape[] = {SHOWN, 1, images.shape[1], images.shape[2]};
    CHECK(px_view_reshape(&images, 4, shape, &images));
    CHECK(px_view_reshape(&relevance, 4, shape, &relevance));
    CHECK(px_heatmap_write(&relevance, &images, NULL, path));
    CHECK(px_buffer_free(relevance.buffer));
}

int main(int argc, char **argv) {
    const char *path = NULL, *data = NULL, *layer = NULL, *out = "explanation.png",
               *device_name = "cpu";
    const flag flags[] = {
        {"--model", "FILE", FLAG_TEXT, (void *)&path, "an ONNX file whose output is logits"},
        {"--data", "DIR", FLAG_TEXT, (void *)&data, "Fashion-MNIST"},
        {"--layer", "NAME", FLAG_TEXT, (void *)&layer, "the layer to train, such as fc"},
        {"--out", "FILE", FLAG_TEXT, (void *)&out, "[explanation.png]"},
        {"--device", "NAME", FLAG_TEXT, (void *)&device_name, "cpu, cuda:N, hip:N or auto [cpu]"},
    };
    parse_flags(argc, argv, flags, COUNT(flags));
    if (!path || !data || !layer) fail("--model, --data and --layer are needed");

    px_device *device;
    px_model *model;
    CHECK(px_device_open(device_name, NULL, &device));
    CHECK(px_model_load_onnx(device, path, &model));
    char input[NAME_BYTES], output[NAME_BYTES];
    size_t bytes;
    CHECK(px_model_input_name(model, 0, input, sizeof input, &bytes));
    CHECK(px_model_output_name(model, 0, output, sizeof output, &bytes));
    printf("the model computes %s from %s\n", output, input);

    const dataset train = load_dataset(device, data, "train"),
                  test = load_dataset(device, data, "t10k");
    printf("as loaded: accuracy %.3f\n", accuracy(model, &test));
    fine_tune(device, model, layer, &train);
    printf("fine-tuned: accuracy %.3f\n", accuracy(model, &test));
    draw_maps(device, model, &test, out);
    printf("wrote %s: red speaks for the class, and blue against it\n", out);

    free_dataset(&train);
    free_dataset(&test);
    CHECK(px_model_free(model));
    CHECK(px_device_free(device));
    return 0;
}
