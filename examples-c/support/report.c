#include "report.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

#include "check.h"

void report_results(const training_results *results, const training_settings *settings) {
    if (!isfinite(results->loss)) fail("the last step diverged: the loss is %g", results->loss);
    printf("loss %.4f, test accuracy %.2f%%, %" PRIu64 " evaluations in %.2f s\n", results->loss,
           100 * results->test_accuracy, results->evaluations, results->train_seconds);
    if (settings->json) {
        printf("{\"loss\": %.17g, \"test_accuracy\": %.6g, \"train_seconds\": %.6g, "
               "\"evaluations\": %" PRIu64 "}\n",
               results->loss, results->test_accuracy, results->train_seconds, results->evaluations);
    }
    if (results->test_accuracy < settings->min_accuracy) {
        fail("the test accuracy %g is below %g", results->test_accuracy, settings->min_accuracy);
    }
}
