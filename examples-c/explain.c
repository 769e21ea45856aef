// Draws which pixels made a model decide as it did, and measures how faithful the maps are:
//
//     explain --model FILE --data DIR      a checkpoint of train_mlp or train_cnn, on test images
//     explain --model DIR --image FILE     a ResNet or a ViT from its folder, on a PNG or JPEG

#include <inttypes.h>
#include <pulsatrix.h>
#include <stdbool.h>
#include <stdio.h>

#include "support/check.h"
#include "support/dataset.h"
#include "support/flags.h"
#include "support/methods.h"

enum { SHOWN = 12, COLUMNS = 4 };

typedef struct settings {
    const char *model, *data, *image, *out, *page, *device;
    px_explain_options explaining;
    bool compares, json;
} settings;

static void write_report(px_model *model, const px_tensor *inputs, const settings *given) {
    px_report_options report;
    CHECK(px_report_options_init(&report, sizeof report));
    report.title = given->image;
    px_explain_method methods[5];
    if (given->compares) compare_methods(given->explaining.method, methods, &report);
    CHECK(px_model_write_report(model, inputs, 1, &given->explaining, &report, given->page));
    printf("wrote %s\n", given->page);
}

// `images` is (batch, channels, height, width), whatever shape the model takes them in.
static void explain(px_device *device, px_model *model, const px_tensor *images,
                    const settings *given, const char *const *class_names) {
    px_tensor shape, inputs, relevance, maps;
    CHECK(px_model_input_shape(model, 0, &shape));
    const int64_t count = shape.shape[0] = images->shape[0];
    CHECK(px_view_reshape(images, shape.rank, shape.shape, &inputs));
    CHECK(px_tensor_alloc(device, PX_DTYPE_F32, shape.rank, shape.shape, &relevance));

    px_explanation samples[SHOWN] = {{.struct_size = sizeof *samples}};
    CHECK(px_model_explain(model, &inputs, 1, &given->explaining, &relevance, 1, samples,
                           (size_t)count));
    px_faithfulness scores[SHOWN] = {{.struct_size = sizeof *scores}};
    CHECK(px_model_score_explanation(model, &inputs, 1, &given->explaining, &relevance, scores,
                                     (size_t)count));

    px_heatmap_options drawing;
    CHECK(px_heatmap_options_init(&drawing, sizeof drawing));
    drawing.columns = COLUMNS;
    drawing.flags = PX_HEATMAP_SHOW_IMAGES;
    CHECK(px_view_reshape(&relevance, 4, images->shape, &maps));
    CHECK(px_heatmap_write(&maps, images, &drawing, given->out));
    CHECK(px_buffer_free(relevance.buffer));

    print_method(samples);
    for (int i = 0; i < count; i++) {
        const int64_t target = samples[i].target;
        printf("image %2d: class %" PRId64 " %-11s score %6.2f, gain %6.2f\n", i, target,
               class_names && target < CLASSES ? class_names[target] : "", scores[i].score,
               scores[i].gain);
    }
    printf("wrote %s: red speaks for the class, and blue against it\n", given->out);
    if (given->page) write_report(model, &inputs, given);
    if (!given->json) return;
    printf("{\"explanations\": [");
    for (int i = 0; i < count; i++) {
        printf("%s{\"class\": %" PRId64 ", \"score\": %.9g, \"relevance\": %.9g, \"gain\": %.9g}",
               i ? ", " : "", samples[i].target, samples[i].score, samples[i].relevance,
               scores[i].gain);
    }
    printf("]}\n");
}

static void explain_test_images(px_device *device, settings given) {
    px_model *model;
    CHECK(px_model_load(device, given.model, &model, NULL));
    px_tensor output;
    CHECK(px_model_output_shape(model, 0, &output));
    if (output.shape[1] == CLASSES) CHECK(px_model_set_labels(model, CLASS_NAMES, CLASSES));
    const dataset set = load_dataset(device, given.data, "t10k");
    const int64_t *all = set.images.shape, count = all[0] < SHOWN ? all[0] : SHOWN;
    px_tensor images;
    CHECK(px_view_slice(&set.images, 0, 0, count, &images));
    CHECK(px_view_reshape(&images, 4, (int64_t[]){count, 1, all[1], all[2]}, &images));

    given.explaining.low = 0;
    given.explaining.high = 1;
    explain(device, model, &images, &given, CLASS_NAMES);
    free_dataset(&set);
    CHECK(px_model_free(model));
}

static px_tensor prepared(px_device *device, px_model *model, const px_tensor *picture) {
    px_tensor input;
    CHECK(px_model_input_shape(model, 0, &input));
    const px_tensor like = input;
    CHECK(px_tensor_alloc(device, PX_DTYPE_F32, like.rank, like.shape, &input));
    CHECK(px_model_prepare_picture(model, picture, &input));
    return input;
}

static void explain_picture(px_device *device, settings given) {
    px_model *model;
    px_tensor picture;
    CHECK(px_model_load_pretrained(device, given.model, NULL, &model));
    CHECK(px_picture_load(device, given.image, &picture));
    const px_tensor image = prepared(device, model, &picture);

    // The box rule's bounds are what the model's normalization makes of black and of white.
    CHECK(px_fill(device, px_scalar_i64(0), &picture));
    const px_tensor black = prepared(device, model, &picture);
    CHECK(px_fill(device, px_scalar_i64(255), &picture));
    const px_tensor white = prepared(device, model, &picture);
    given.explaining.lows = &black;
    given.explaining.highs = &white;
    explain(device, model, &image, &given, NULL);

    px_buffer *const buffers[] = {picture.buffer, image.buffer, black.buffer, white.buffer};
    for (size_t i = 0; i < COUNT(buffers); i++) CHECK(px_buffer_free(buffers[i]));
    CHECK(px_model_free(model));
}

int main(int argc, char **argv) {
    settings given = {.out = "explanation.png", .device = "cpu"};
    CHECK(px_explain_options_init(&given.explaining, sizeof given.explaining));
    uint32_t target = UINT32_MAX;
    bool avoids_lrp = false;
    const flag flags[] = {
        {"--model", "PATH", FLAG_TEXT, (void *)&given.model, "a checkpoint, or a model's folder"},
        {"--data", "DIR", FLAG_TEXT, (void *)&given.data, "Fashion-MNIST, for a checkpoint"},
        {"--image", "FILE", FLAG_TEXT, (void *)&given.image, "a PNG or JPEG, for a folder"},
        {"--method", METHOD_NAMES, FLAG_CHOICE, &given.explaining.method, "[auto]"},
        {"--avoid-lrp", "", FLAG_SWITCH, &avoids_lrp, "choose among the other methods"},
        {"--class", "N", FLAG_U32, &target, "to explain [the most likely one]"},
        {"--out", "FILE", FLAG_TEXT, (void *)&given.out, "[explanation.png]"},
        {"--html", "FILE", FLAG_TEXT, (void *)&given.page, "also write a report"},
        {"--compare", "", FLAG_SWITCH, &given.compares, "show four more methods in the report"},
        {"--device", "NAME", FLAG_TEXT, (void *)&given.device, "cpu, cuda:N, hip:N or auto [cpu]"},
        {"--json", "", FLAG_SWITCH, &given.json, "end with the results as a line of JSON"},
    };
    parse_flags(argc, argv, flags, COUNT(flags));
    if (!given.model || !given.data == !given.image) {
        fail("--model is needed, and one of --data and --image");
    }
    if (target != UINT32_MAX) given.explaining.target = target;
    if (given.compares && !given.page) fail("--compare needs --html");
    given.explaining.avoid_lrp = avoids_lrp;

    px_device *device;
    CHECK(px_device_open(given.device, NULL, &device));
    if (given.data) {
        explain_test_images(device, given);
    } else {
        explain_picture(device, given);
    }
    CHECK(px_device_free(device));
    return 0;
}
