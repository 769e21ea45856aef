// Names the five most likely classes of a PNG or JPEG, with an image model's folder:
//
//     classify --model DIR --image FILE [--labels FILE]

#include <inttypes.h>
#include <pulsatrix.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "support/check.h"
#include "support/flags.h"
#include "support/text.h"

enum { SHOWN = 5 };

// Cuts a file's text into its lines that are not blank, of which there must be one for each class.
// Free the result.
static const char **split_labels(char *text, const char *path, int64_t classes) {
    const char **labels = (const char **)calloc((size_t)classes, sizeof *labels);
    EXPECT(labels);
    int64_t count = 0;
    for (char *line = strtok(text, "\n"); line; line = strtok(NULL, "\n")) {
        line += strspn(line, " \t");
        size_t length = strlen(line);
        while (length > 0 && strchr(" \t", line[length - 1])) line[--length] = '\0';
        if (length > 0 && count++ < classes) labels[count - 1] = line;
    }
    if (count != classes) {
        fail("%s has %" PRId64 " labels, but the model has %" PRId64 " classes", path, count,
             classes);
    }
    return labels;
}

static px_tensor allocate_like(px_device *device, px_dtype dtype, const px_tensor *like) {
    px_tensor tensor;
    CHECK(px_tensor_alloc(device, dtype, like->rank, like->shape, &tensor));
    return tensor;
}

// Returns how many classes it found: five, or all.
static int64_t classify(px_device *device, px_model *model, const char *path, int64_t *classes,
                        float *probabilities) {
    px_tensor picture, like;
    CHECK(px_picture_load(device, path, &picture));
    CHECK(px_model_input_shape(model, 0, &like));
    const px_tensor input = allocate_like(device, PX_DTYPE_F32, &like);
    CHECK(px_model_output_shape(model, 0, &like));
    const px_tensor scores = allocate_like(device, PX_DTYPE_F32, &like);
    const int64_t count = like.shape[1] < SHOWN ? like.shape[1] : SHOWN;
    like.shape[1] = count;
    const px_tensor values = allocate_like(device, PX_DTYPE_F32, &like);
    const px_tensor indices = allocate_like(device, PX_DTYPE_I64, &like);

    CHECK(px_model_prepare_picture(model, &picture, &input));
    CHECK(px_model_predict(model, &input, 1, &scores, 1));
    CHECK(px_softmax(device, &scores, -1, &scores));
    CHECK(px_top_k(device, &scores, count, -1, &values, &indices));
    CHECK(px_tensor_read(&values, probabilities, (size_t)count * sizeof *probabilities));
    CHECK(px_tensor_read(&indices, classes, (size_t)count * sizeof *classes));

    px_buffer *const buffers[] = {picture.buffer, input.buffer, scores.buffer, values.buffer,
                                  indices.buffer};
    for (size_t i = 0; i < COUNT(buffers); i++) CHECK(px_buffer_free(buffers[i]));
    return count;
}

// Prints the name that the model's folder gives a class, if it has one.
static void print_label(px_model *model, size_t index) {
    size_t bytes;
    CHECK(px_model_label(model, index, NULL, 0, &bytes));
    char *label = malloc(bytes + 1);
    EXPECT(label);
    CHECK(px_model_label(model, index, label, bytes + 1, &bytes));
    if (strncmp(label, "LABEL_", strlen("LABEL_")) != 0) printf(": %s", label);
    free(label);
}

int main(int argc, char **argv) {
    const char *folder = NULL, *image = NULL, *labels_path = NULL, *encoding = NULL,
               *device_name = "cpu";
    bool json = false;
    const flag flags[] = {
        {"--model", "DIR", FLAG_TEXT, (void *)&folder,
         "a folder of a ResNet, ViT or DINOv2 classifier"},
        {"--image", "FILE", FLAG_TEXT, (void *)&image, "a PNG or JPEG"},
        {"--labels", "FILE", FLAG_TEXT, (void *)&labels_path,
         "the classes' names, one on each line"},
        {"--encoding", "NAME", FLAG_TEXT, (void *)&encoding, "of that file [detected]"},
        {"--device", "NAME", FLAG_TEXT, (void *)&device_name, "cpu, cuda:N, hip:N or auto [cpu]"},
        {"--json", "", FLAG_SWITCH, &json, "end with the results as a line of JSON"},
    };
    parse_flags(argc, argv, flags, COUNT(flags));
    if (!folder || !image) fail("--model and --image are needed");

    px_device *device;
    px_model *model;
    CHECK(px_device_open(device_name, NULL, &device));
    CHECK(px_model_load_pretrained(device, folder, NULL, &model));
    px_tensor output;
    CHECK(px_model_output_shape(model, 0, &output));
    if (output.rank != 2) fail("%s has no head that classifies pictures", folder);
    size_t bytes;
    char *text = labels_path ? read_text(labels_path, encoding, &bytes) : NULL;
    const char **labels = text ? split_labels(text, labels_path, output.shape[1]) : NULL;
    int64_t classes[SHOWN];
    float probabilities[SHOWN];
    const int64_t count = classify(device, model, image, classes, probabilities);

    for (int i = 0; i < count; i++) {
        printf("%5.1f%%  class %" PRId64, 100 * probabilities[i], classes[i]);
        if (labels) printf(": %s", labels[classes[i]]);
        if (!labels) print_label(model, (size_t)classes[i]);
        printf("\n");
    }
    if (json) {
        printf("{\"classes\": [");
        for (int i = 0; i < count; i++) printf("%s%" PRId64, i ? ", " : "", classes[i]);
        printf("], \"probabilities\": [");
        for (int i = 0; i < count; i++) printf("%s%.9g", i ? ", " : "", probabilities[i]);
        printf("]}\n");
    }
    free((void *)labels);
    free(text);
    CHECK(px_model_free(model));
    CHECK(px_device_free(device));
    return 0;
}
