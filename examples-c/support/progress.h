// Follows a fit: shows a bar on a terminal or else a line per epoch, and keeps each epoch's loss.
#ifndef PROGRESS_H
#define PROGRESS_H

#include <pulsatrix.h>
#include <stdbool.h>

typedef struct fit_monitor {
    uint64_t planned_epochs;
    bool on_terminal;
    double *losses;
    size_t loss_count;
} fit_monitor;

// Sets the callback of `options`, whose `epochs` must be set already.
void monitor_attach(fit_monitor *monitor, px_fit_options *options);

// Ends the bar's line, after the fit has returned.
void monitor_finish(const fit_monitor *monitor);

void monitor_free(const fit_monitor *monitor);

#endif
