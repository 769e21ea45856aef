// The command line of `lm`.
#ifndef LM_SETTINGS_H
#define LM_SETTINGS_H

#include <pulsatrix.h>
#include <stdbool.h>

// NOLINTNEXTLINE(performance-enum-size): C99 has no say in it.
typedef enum lm_command { LM_GENERATE, LM_TRAIN, LM_EXPLAIN } lm_command;

typedef struct lm_settings {
    lm_command command;
    const char *folder;
    const char *device;
    uint32_t threads;
    px_pretrained_options loading;
    bool json;

    const char *prompt;
    uint64_t max_tokens;
    px_generate_options generating;

    px_explain_method method;
    const char *page_path;

    const char *text_path;
    const char *encoding;
    uint64_t text_flags;
    uint32_t steps;
    uint32_t batch_size;
    uint32_t length;
    px_optimizer_options optimizer;
    const char *save_folder;
} lm_settings;

lm_settings parse_lm_settings(int argc, char **argv);

#endif
