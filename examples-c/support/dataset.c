#include "dataset.h"

#include <stdio.h>
#include <unistd.h>

#include "check.h"

const char *const CLASS_NAMES[CLASSES] = {"T-shirt/top", "trouser",   "pullover", "dress",
                                          "coat",        "sandal",    "shirt",    "sneaker",
                                          "bag",         "ankle boot"};

static px_tensor load_idx(px_device *device, const char *folder, const char *split,
                          const char *name, uint32_t rank) {
    char path[FILENAME_MAX];
    const int length = snprintf(path, sizeof path, "%s/%s-%s.gz", folder, split, name);
    if (length < 0 || length >= FILENAME_MAX) fail("the name of the data folder is too long");
    if (access(path, F_OK) != 0) path[length - 3] = '\0';
    if (access(path, F_OK) != 0) fail("found no %s(.gz); --data names the folder", path);

    px_tensor tensor;
    CHECK(px_tensor_load(device, path, NULL, &tensor));
    if (tensor.dtype != PX_DTYPE_U8 || tensor.rank != rank) {
        fail("%s should hold bytes on %u axes", path, (unsigned)rank);
    }
    return tensor;
}

static px_tensor scale_pixels(px_device *device, const px_tensor *pixels) {
    px_tensor images;
    CHECK(px_tensor_alloc(device, PX_DTYPE_F32, pixels->rank, pixels->shape, &images));
    CHECK(px_copy(pixels, &images));
    CHECK(px_binary_scalar(device, PX_BINARY_DIV, &images, px_scalar_f64(255), &images));
    return images;
}

// A label's one-hot row is that row of the identity matrix.
static px_tensor one_hot(px_device *device, const px_tensor *labels) {
    float values[CLASSES][CLASSES] = {{0}};
    for (int i = 0; i < CLASSES; i++) values[i][i] = 1;
    px_tensor identity, rows;
    CHECK(px_tensor_alloc(device, PX_DTYPE_F32, 2, (int64_t[]){CLASSES, CLASSES}, &identity));
    CHECK(px_tensor_write(&identity, values, sizeof values));
    CHECK(px_tensor_alloc(device, PX_DTYPE_F32, 2, (int64_t[]){labels->shape[0], CLASSES}, &rows));
    CHECK(px_gather_rows(device, &identity, labels, &rows));
    CHECK(px_buffer_free(identity.buffer));
    return rows;
}

dataset load_dataset(px_device *device, const char *folder, const char *split) {
    const px_tensor pixels = load_idx(device, folder, split, "images-idx3-ubyte", 3);
    const px_tensor labels = load_idx(device, folder, split, "labels-idx1-ubyte", 1);
    if (pixels.shape[0] != labels.shape[0] || labels.shape[0] == 0) {
        fail("%s/%s-* has %lld images and %lld labels", folder, split, (long long)pixels.shape[0],
             (long long)labels.shape[0]);
    }
    const dataset set = {scale_pixels(device, &pixels), labels, one_hot(device, &labels)};
    CHECK(px_buffer_free(pixels.buffer));
    return set;
}

void free_dataset(const dataset *set) {
    CHECK(px_buffer_free(set->images.buffer));
    CHECK(px_buffer_free(set->labels.buffer));
    CHECK(px_buffer_free(set->one_hot.buffer));
}
