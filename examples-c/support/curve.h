// A loss curve as SVG.
#ifndef CURVE_H
#define CURVE_H

#include <stddef.h>

// `losses` has one for each epoch; none is negative.
void write_loss_curve(const char *path, const double *losses, size_t count);

#endif
