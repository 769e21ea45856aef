// The last lines of an example that trains.
#ifndef REPORT_H
#define REPORT_H

#include "settings.h"

typedef struct training_results {
    double loss;          // Over the whole training set, at the end.
    double test_accuracy; // 0 to 1.
    double train_seconds; // Without loading and scoring.
    uint64_t evaluations;
} training_results;

// Prints them, as JSON too if the settings ask for it, and fails if they miss `min_accuracy`.
void report_results(const training_results *results, const training_settings *settings);

#endif
