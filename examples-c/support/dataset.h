// Fashion-MNIST, or any set of ten classes in the same files.
#ifndef DATASET_H
#define DATASET_H

#include <pulsatrix.h>

enum { CLASSES = 10 };

extern const char *const CLASS_NAMES[CLASSES];

typedef struct dataset {
    px_tensor images;  // (rows, height, width) in f32: pixels / 255
    px_tensor labels;  // (rows) in u8
    px_tensor one_hot; // (rows, CLASSES) in f32
} dataset;

// `split` is "train" or "t10k". The files may be gzipped or not.
dataset load_dataset(px_device *device, const char *folder, const char *split);

void free_dataset(const dataset *set);

#endif
