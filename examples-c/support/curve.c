#include "curve.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "check.h"

// The picture, and the plot's edges inside it.
static const int WIDTH = 640, HEIGHT = 400, LEFT = 70, RIGHT = 610, TOP = 40, BOTTOM = 345;
static const int MAX_INTERVALS = 8;
static const size_t MAX_DOTS = 50;

// It starts at 0.
typedef struct axis {
    double step;
    int intervals;
} axis;

// Covers `largest` with steps of 1, 2 or 5 times a power of ten.
static axis fit_axis(double largest, double smallest_step) {
    const double rough = fmax(largest / MAX_INTERVALS, smallest_step);
    const double power = pow(10, floor(log10(rough)));
    double step = 10 * power;
    if (rough <= 5 * power) step = 5 * power;
    if (rough <= 2 * power) step = 2 * power;
    if (rough <= power) step = power;
    return (axis){step, (int)fmax(ceil(largest / step), 1)};
}

static double x_of(axis epochs, double epoch) {
    return LEFT + (RIGHT - LEFT) * epoch / (epochs.step * epochs.intervals);
}

static double y_of(axis losses, double loss) {
    return BOTTOM - (BOTTOM - TOP) * loss / (losses.step * losses.intervals);
}

static void draw_axes(FILE *file, axis x, axis y) {
    const int middle = (LEFT + RIGHT) / 2;
    fprintf(file, "<text x='%d' y='24' font-size='16'>Training loss</text>\n", middle);
    fprintf(file, "<text x='%d' y='%d'>epoch</text>\n", middle, BOTTOM + 42);
    for (int i = 0; i <= x.intervals; i++) {
        const double at = x_of(x, i * x.step);
        fprintf(file, "<path d='M%.1f %d V%d' stroke='#ddd'/>\n", at, TOP, BOTTOM);
        fprintf(file, "<text x='%.1f' y='%d'>%g</text>\n", at, BOTTOM + 20, i * x.step);
    }
    for (int i = 0; i <= y.intervals; i++) {
        const double at = y_of(y, i * y.step);
        fprintf(file, "<path d='M%d %.1f H%d' stroke='#ddd'/>\n", LEFT, at, RIGHT);
        fprintf(file, "<text x='%d' y='%.1f' text-anchor='end'>%g</text>\n", LEFT - 8, at + 4,
                i * y.step);
    }
}

static void draw_losses(FILE *file, axis x, axis y, const double *losses, size_t count) {
    fputs("<polyline fill='none' stroke='#1f6feb' stroke-width='2' points='", file);
    for (size_t i = 0; i < count; i++) {
        fprintf(file, "%.1f,%.1f ", x_of(x, (double)i + 1), y_of(y, losses[i]));
    }
    fputs("'/>\n", file);
    if (count > MAX_DOTS) return;
    for (size_t i = 0; i < count; i++) {
        fprintf(file, "<circle cx='%.1f' cy='%.1f' r='3' fill='#1f6feb'/>\n",
                x_of(x, (double)i + 1), y_of(y, losses[i]));
    }
}

void write_loss_curve(const char *path, const double *losses, size_t count) {
    double largest = 0;
    for (size_t i = 0; i < count; i++) largest = fmax(largest, losses[i]);
    const axis x = fit_axis((double)count, 1);
    const axis y = fit_axis(largest, 1e-12);

    FILE *file = fopen(path, "w");
    if (!file) fail("cannot write %s: %s", path, strerror(errno));
    fprintf(file,
            "<svg xmlns='http://www.w3.org/2000/svg' width='%d' height='%d' "
            "font-family='sans-serif' font-size='13' text-anchor='middle'>\n"
            "<rect width='100%%' height='100%%' fill='white'/>\n",
            WIDTH, HEIGHT);
    draw_axes(file, x, y);
    draw_losses(file, x, y, losses, count);
    fputs("</svg>\n", file);
    const int failed = ferror(file);
    if (fclose(file) != 0 || failed) fail("cannot write %s: %s", path, strerror(errno));
}
