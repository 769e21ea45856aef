#include "progress.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static const int BAR_WIDTH = 30;
static const double SECONDS_PER_REDRAW = 0.1;

static void draw_bar(const fit_monitor *monitor, const px_fit_progress *progress) {
    double epochs = (double)progress->epochs;
    if (progress->rows_done < progress->rows) {
        epochs += (double)progress->rows_done / (double)progress->rows;
    }
    const double filled = BAR_WIDTH * epochs / (double)monitor->planned_epochs;
    fputs("\r[", stdout);
    for (int cell = 1; cell <= BAR_WIDTH; cell++) putchar(cell <= filled ? '#' : '.');
    fputs("] ", stdout);
}

static px_status on_progress(void *user, const px_fit_progress *progress) {
    fit_monitor *monitor = user;
    if (progress->epochs > monitor->loss_count) {
        double *losses = realloc(monitor->losses, (monitor->loss_count + 1) * sizeof *losses);
        if (!losses) return PX_ERROR_OUT_OF_MEMORY;
        losses[monitor->loss_count++] = progress->loss;
        monitor->losses = losses;
    }
    if (monitor->on_terminal) draw_bar(monitor, progress);
    printf("epoch %" PRIu64 "/%" PRIu64 "  loss %.4f", progress->epochs, monitor->planned_epochs,
           progress->loss);
    if (!isnan(progress->validation_loss)) printf("  validation %.4f", progress->validation_loss);
    printf("  %.2f s%s", progress->seconds,
           monitor->on_terminal ? "\033[K" : "\n"); // The escape clears the rest of the line.
    fflush(stdout);
    return PX_OK;
}

void monitor_attach(fit_monitor *monitor, px_fit_options *options) {
    *monitor =
        (fit_monitor){.planned_epochs = options->epochs, .on_terminal = isatty(STDOUT_FILENO) != 0};
    options->progress = on_progress;
    options->progress_user = monitor;
    options->progress_seconds = monitor->on_terminal ? SECONDS_PER_REDRAW : 0;
}

void monitor_finish(const fit_monitor *monitor) {
    if (monitor->on_terminal) putchar('\n');
}

void monitor_free(const fit_monitor *monitor) { free(monitor->losses); }
