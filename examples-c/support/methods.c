#include "methods.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "check.h"

const char METHOD_NAMES[] =
    "auto|epsilon|epsilon-plus|epsilon-plus-flat|epsilon-gamma-box|epsilon-alpha2-beta1|attnlrp|"
    "cp-lrp|gradient|input-times-gradient|integrated-gradients|cp-lrp-gamma|grad-cam|smooth-grad|"
    "occlusion|most-faithful";

void print_method(const px_explanation *explanation) {
    const char *name = METHOD_NAMES;
    for (px_explain_method i = 0; i < explanation->method && strchr(name, '|'); i++) {
        name = strchr(name, '|') + 1;
    }
    printf("method: %.*s", (int)strcspn(name, "|"), name);
    if (explanation->method == PX_EXPLAIN_CP_LRP_GAMMA) {
        printf(", with %g in convolutions and %g in dense layers", explanation->conv_gamma,
               explanation->dense_gamma);
    }
    if (explanation->feature_map != PX_NO_NODE) {
        printf(", at node %" PRIu32, explanation->feature_map);
    }
    printf("\n");
}

void compare_methods(px_explain_method first, px_explain_method methods[5],
                     px_report_options *options) {
    const px_explain_method others[] = {PX_EXPLAIN_GRAD_CAM, PX_EXPLAIN_INTEGRATED_GRADIENTS,
                                        PX_EXPLAIN_SMOOTH_GRAD, PX_EXPLAIN_OCCLUSION};
    size_t count = 0;
    methods[count++] = first;
    for (size_t i = 0; i < COUNT(others); i++) {
        if (others[i] != first) methods[count++] = others[i];
    }
    options->methods = methods;
    options->method_count = count;
}
