#include "check.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

void check_status(px_status status) {
    if (status != PX_OK) fail("%s (%s)", px_last_error(), px_status_name(status));
}

void fail(const char *format, ...) {
    fflush(stdout); // So that the error comes last where both streams go to one file.
    va_list arguments;
    va_start(arguments, format);
    fputs("error: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    exit(EXIT_FAILURE);
}
