// The methods of explaining, as a command line names them.
#ifndef METHODS_H
#define METHODS_H

#include <pulsatrix.h>

// For a FLAG_CHOICE, in the order of the PX_EXPLAIN_ constants.
extern const char METHOD_NAMES[];

// Prints a line with the method that made an explanation, and its settings.
void print_method(const px_explanation *explanation);

// Makes a report show that method beside Grad-CAM, integrated gradients, SmoothGrad and occlusion.
// `methods` must last as long as the options.
void compare_methods(px_explain_method first, px_explain_method methods[5],
                     px_report_options *options);

#endif
