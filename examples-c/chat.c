// Holds a conversation with a model that was tuned for it, from a Hugging Face folder or GGUF file:
//
//     chat --model DIR --system "Answer in one sentence."
//
// Each line of the input is a message. Ctrl-C ends a reply, and Ctrl-D the conversation.

// NOLINTNEXTLINE(bugprone-reserved-identifier): POSIX has the program define this name.
#define _POSIX_C_SOURCE 200809L

#include <pulsatrix.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "support/check.h"
#include "support/flags.h"

enum { MAX_MESSAGES = 4096 };

typedef struct conversation {
    const char *roles[MAX_MESSAGES];
    char *contents[MAX_MESSAGES];
    size_t count;
} conversation;

static px_bool interrupted;

static void interrupt(int number) {
    (void)number;
    __atomic_store_n(&interrupted, 1, __ATOMIC_RELAXED);
}

// The conversation takes the content over.
static void add_message(conversation *talk, const char *role, char *content) {
    if (talk->count == MAX_MESSAGES) fail("the conversation has %d messages", MAX_MESSAGES);
    EXPECT(content);
    talk->roles[talk->count] = role;
    talk->contents[talk->count++] = content;
}

// Shows each piece of the reply, and keeps it for the next turn.
static px_status on_event(void *kept, const px_generation_event *event) {
    fputs(event->text, kept);
    fputs(event->text, stdout);
    fflush(stdout);
    return PX_OK;
}

// The prompt is the whole conversation, of which the state has already computed all but the end.
static void reply(px_model *model, px_state *state, conversation *talk, size_t max_tokens,
                  px_generate_options options) {
    const char *const *contents = (const char *const *)talk->contents;
    size_t count, bytes;
    CHECK(px_tokenizer_encode_chat(options.tokenizer, talk->roles, contents, talk->count, NULL,
                                   NULL, 0, &count));
    int32_t *prompt = calloc(count + 1, sizeof *prompt);
    EXPECT(prompt);
    CHECK(px_tokenizer_encode_chat(options.tokenizer, talk->roles, contents, talk->count, NULL,
                                   prompt, count, &count));

    char *text;
    options.on_event = on_event;
    options.on_event_user = open_memstream(&text, &bytes);
    EXPECT(options.on_event_user);
    px_generation result = {.struct_size = sizeof result};
    __atomic_store_n(&interrupted, 0, __ATOMIC_RELAXED);
    CHECK(px_model_continue(model, state, prompt, count, max_tokens, &options, NULL, &result));
    EXPECT(fclose(options.on_event_user) == 0);
    add_message(talk, "assistant", text);
    free(prompt);

    printf("\n");
    fflush(stdout);
    fprintf(stderr, "[reused %zu tokens, read %zu and made %zu in %.2f s%s]\n",
            result.reused_token_count, count - result.reused_token_count, result.token_count,
            result.seconds,
            result.stop_reason == PX_STOPPED_CONTEXT ? "; the context is full" : "");
}

int main(int argc, char **argv) {
    const char *path = NULL, *instructions = NULL, *device_name = "cpu";
    uint32_t max_tokens = 512;
    px_generate_options options;
    CHECK(px_generate_options_init(&options, sizeof options));
    const flag flags[] = {
        {"--model", "PATH", FLAG_TEXT, (void *)&path, "a folder or a GGUF file"},
        {"--system", "TEXT", FLAG_TEXT, (void *)&instructions, "a system message"},
        {"--tokens", "N", FLAG_U32, &max_tokens, "the most tokens of a reply (512)"},
        {"--temperature", "X", FLAG_NUMBER, &options.temperature, "0 takes the likeliest token"},
        {"--min-p", "X", FLAG_NUMBER, &options.min_p, "drops unlikely tokens (0)"},
        {"--repetition-penalty", "X", FLAG_NUMBER, &options.repetition_penalty, "1 for none"},
        {"--seed", "N", FLAG_U64, &options.seed, "decides the draws (0)"},
        {"--device", "NAME", FLAG_TEXT, (void *)&device_name, "where to run (cpu)"},
    };
    parse_flags(argc, argv, flags, COUNT(flags));
    if (!path) fail("--model is needed");

    px_device *device;
    px_model *model;
    px_state *state;
    CHECK(px_device_open(device_name, NULL, &device));
    CHECK(px_model_load_pretrained(device, path, NULL, &model));
    CHECK(px_tokenizer_load(path, &options.tokenizer));
    CHECK(px_state_create(device, 0, &state));
    options.stop = &interrupted;

    static conversation talk;
    if (instructions) add_message(&talk, "system", strdup(instructions));
    char *line = NULL;
    size_t capacity = 0;
    for (;;) {
        if (isatty(STDIN_FILENO)) fputs("> ", stderr);
        if (getline(&line, &capacity, stdin) < 0) break;
        add_message(&talk, "user", strndup(line, strcspn(line, "\r\n")));
        signal(SIGINT, interrupt);
        reply(model, state, &talk, max_tokens, options);
        signal(SIGINT, SIG_DFL);
    }

    free(line);
    for (size_t i = 0; i < talk.count; i++) free(talk.contents[i]);
    CHECK(px_state_free(state));
    CHECK(px_tokenizer_free(options.tokenizer));
    CHECK(px_model_free(model));
    CHECK(px_device_free(device));
    return 0;
}
