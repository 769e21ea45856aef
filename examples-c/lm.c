// Continues a prompt with a language model from a Hugging Face folder or a GGUF file, says which
// of its tokens decide the next one, or trains the model on a text:
//
//     lm generate --model DIR --prompt "Once upon a time" --tokens 40
//     lm explain --model DIR --prompt "Once upon a" --html FILE
//     lm train --model DIR --text FILE --save NEW_DIR

#include <inttypes.h>
#include <pulsatrix.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "support/check.h"
#include "support/clock.h"
#include "support/lm_settings.h"
#include "support/text.h"

enum { DEFAULT_LENGTH = 64, DEFAULT_BATCH_SIZE = 4 };

typedef struct story {
    px_tokenizer *tokenizer;
    token_list tokens;
    char *text;
    size_t bytes;
} story;

static const char REPLACEMENT[] = "\xEF\xBF\xBD"; // U+FFFD

static void tell(story *reply, const char *text, size_t bytes) {
    char *longer = realloc(reply->text, reply->bytes + bytes + 1);
    EXPECT(longer);
    memcpy(longer + reply->bytes, text, bytes);
    reply->text = longer;
    reply->bytes += bytes;
    fwrite(text, 1, bytes, stdout);
    fflush(stdout);
}

// When a reply is cut off within a character, some tokenizers give U+FFFD for every token of the
// last run of bytes. This tells the whole characters among so many tokens.
static void tell_whole_characters(story *reply, size_t count) {
    const int32_t *run = reply->tokens.ids + reply->tokens.count - count;
    char *text = malloc(3 * count + 1);
    EXPECT(text);
    for (size_t dropped = 1, bytes; dropped < count && dropped <= 3; dropped++) {
        const px_status status = px_tokenizer_decode(reply->tokenizer, run, count - dropped, 0,
                                                     text, 3 * count + 1, &bytes);
        if (status != PX_OK || strstr(text, REPLACEMENT)) continue;
        tell(reply, text, bytes);
        break;
    }
    free(text);
}

static px_status on_event(void *user, const px_generation_event *event) {
    story *reply = user;
    if (event->token >= 0) append_token(&reply->tokens, event->token);
    size_t bytes = event->text_bytes, broken = 0;
    while (event->token < 0 && bytes >= 3 && !memcmp(event->text + bytes - 3, REPLACEMENT, 3)) {
        bytes -= 3;
        broken++;
    }
    tell(reply, event->text, bytes);
    if (broken > 1 && broken <= reply->tokens.count) tell_whole_characters(reply, broken);
    return PX_OK;
}

static void print_generation(const story *reply, const px_generation *result) {
    printf("{\"tokens\": [");
    for (size_t i = 0; i < reply->tokens.count; i++) {
        printf("%s%" PRId32, i ? ", " : "", reply->tokens.ids[i]);
    }
    printf("], \"text\": \"");
    print_escaped(reply->text, reply->bytes);
    printf("\", \"seconds\": %.6g}\n", result->seconds);
}

static void generate(px_model *model, px_tokenizer *tokenizer, const lm_settings *settings) {
    token_list prompt = {NULL, 0};
    append_text(&prompt, tokenizer, settings->prompt, strlen(settings->prompt),
                settings->text_flags);

    story reply = {.tokenizer = tokenizer};
    px_generate_options options = settings->generating;
    options.tokenizer = tokenizer;
    options.on_event = on_event;
    options.on_event_user = &reply;
    px_generation result = {.struct_size = sizeof result};
    fputs(settings->prompt, stdout);
    fflush(stdout);
    CHECK(px_model_generate(model, prompt.ids, prompt.count, settings->max_tokens, &options, NULL,
                            &result));
    printf("\n");
    fflush(stdout);

    if (result.stop_reason == PX_STOPPED_CONTEXT) fprintf(stderr, "the model's context is full\n");
    if (settings->json) print_generation(&reply, &result);
    free(reply.text);
    free(reply.tokens.ids);
    free(prompt.ids);
}

static void print_explanation(const token_list *prompt, const float *relevance,
                              const px_explanation *result) {
    printf("{\"tokens\": [");
    for (size_t i = 0; i < prompt->count; i++) printf("%s%" PRId32, i ? ", " : "", prompt->ids[i]);
    printf("], \"relevance\": [");
    for (size_t i = 0; i < prompt->count; i++) printf("%s%.9g", i ? ", " : "", relevance[i]);
    printf("], \"next\": %" PRId64 ", \"logit\": %.9g}\n", result->target, result->score);
}

static void explain(px_device *device, px_model *model, px_tokenizer *tokenizer,
                    const lm_settings *settings) {
    token_list text = {NULL, 0};
    append_text(&text, tokenizer, settings->prompt, strlen(settings->prompt), settings->text_flags);
    const size_t count = text.count;
    if (count == 0) fail("the prompt is empty");
    px_tensor tokens, relevance;
    CHECK(px_tensor_alloc(device, PX_DTYPE_I32, 2, (int64_t[]){1, (int64_t)count}, &tokens));
    CHECK(px_tensor_alloc(device, PX_DTYPE_F32, 2, tokens.shape, &relevance));
    CHECK(px_tensor_write(&tokens, text.ids, count * sizeof *text.ids));

    // By default it explains the largest logit at the last position.
    px_explain_options options;
    CHECK(px_explain_options_init(&options, sizeof options));
    options.method = settings->method;
    px_explanation result = {.struct_size = sizeof result};
    CHECK(px_model_explain(model, &tokens, 1, &options, &relevance, 1, &result, 1));

    float *values = calloc(count, sizeof *values);
    EXPECT(values);
    CHECK(px_tensor_read(&relevance, values, count * sizeof *values));
    append_token(&text, (int32_t)result.target);
    char **pieces = split_into_tokens(tokenizer, &text);
    char title[256];
    snprintf(title, sizeof title, "Why the next token is \"%s\" (logit %.2f)", pieces[count],
             result.score);
    printf("%s\n", title);
    for (size_t i = 0; i < count; i++) {
        printf("%10.4f  \"", values[i]);
        print_escaped(pieces[i], strlen(pieces[i]));
        printf("\"\n");
    }
    if (settings->page_path) {
        px_heatmap_options drawing;
        CHECK(px_heatmap_options_init(&drawing, sizeof drawing));
        drawing.title = title;
        CHECK(px_token_heatmap_write((const char *const *)pieces, count, &relevance, &drawing,
                                     settings->page_path));
        printf("wrote %s\n", settings->page_path);
    }
    if (settings->json) print_explanation(&(token_list){text.ids, count}, values, &result);

    for (size_t i = 0; i <= count; i++) free(pieces[i]);
    free((void *)pieces);
    free(values);
    free(text.ids);
    CHECK(px_buffer_free(relevance.buffer));
    CHECK(px_buffer_free(tokens.buffer));
}

static int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }

// Each token's target is the next one, so a batch takes one more token than it has.
static void choose_shape(px_model *model, const lm_settings *settings, int64_t tokens,
                         int64_t shape[2]) {
    px_tensor longest;
    CHECK(px_model_input_shape(model, 0, &longest));
    if (tokens < 2)
        fail("%s has %" PRId64 " tokens, too few to learn from", settings->text_path, tokens);
    shape[1] = settings->length ? settings->length
                                : lesser(lesser(DEFAULT_LENGTH, longest.shape[1]), tokens - 1);
    const int64_t rows = (tokens - 1) / shape[1];
    shape[0] = settings->batch_size ? settings->batch_size : lesser(DEFAULT_BATCH_SIZE, rows);
    if (rows == 0 || shape[0] > rows) {
        fail("%s has %" PRId64 " tokens, too few for one batch", settings->text_path, tokens);
    }
}

static void train(px_device *device, px_model *model, px_tokenizer *tokenizer,
                  const lm_settings *settings) {
    const token_list text =
        read_tokens(tokenizer, settings->text_path, settings->encoding, settings->text_flags);
    int64_t shape[2];
    choose_shape(model, settings, (int64_t)text.count, shape);
    const size_t batch_tokens = (size_t)(shape[0] * shape[1]);
    const size_t batches = (text.count - 1) / batch_tokens;
    printf("%zu tokens, in batches of %" PRId64 " x %" PRId64 "\n", text.count, shape[0], shape[1]);

    px_tensor inputs, targets;
    px_optimizer *optimizer;
    CHECK(px_tensor_alloc(device, PX_DTYPE_I32, 2, shape, &inputs));
    CHECK(px_tensor_alloc(device, PX_DTYPE_I32, 2, shape, &targets));
    CHECK(px_optimizer_create(device, &settings->optimizer, &optimizer));
    double *losses = calloc(settings->steps, sizeof *losses);
    EXPECT(losses);

    const double start = seconds_now();
    for (uint32_t step = 0; step < settings->steps; step++) {
        const int32_t *first = text.ids + step % batches * batch_tokens;
        CHECK(px_tensor_write(&inputs, first, batch_tokens * sizeof *first));
        CHECK(px_tensor_write(&targets, first + 1, batch_tokens * sizeof *first));
        CHECK(px_model_train_step(model, optimizer, PX_LOSS_CROSS_ENTROPY, &inputs, 1, &targets, 1,
                                  &losses[step]));
        printf("step %" PRIu32 ": loss %.4f\n", step + 1, losses[step]);
        fflush(stdout);
    }
    const double seconds = seconds_now() - start;

    if (settings->save_folder) {
        CHECK(px_model_save_pretrained(model, settings->save_folder));
        CHECK(px_tokenizer_save(tokenizer, settings->save_folder));
        printf("saved %s\n", settings->save_folder);
    }
    if (settings->json) {
        printf("{\"losses\": [");
        for (uint32_t i = 0; i < settings->steps; i++) printf("%s%.9g", i ? ", " : "", losses[i]);
        printf("], \"loss\": %.9g, \"seconds\": %.6g}\n", losses[settings->steps - 1], seconds);
    }
    free(losses);
    free(text.ids);
    CHECK(px_optimizer_free(optimizer));
    CHECK(px_buffer_free(targets.buffer));
    CHECK(px_buffer_free(inputs.buffer));
}

int main(int argc, char **argv) {
    const lm_settings settings = parse_lm_settings(argc, argv);

    px_device_options device_options;
    CHECK(px_device_options_init(&device_options, sizeof device_options));
    device_options.threads = settings.threads;
    px_device *device;
    px_model *model;
    px_tokenizer *tokenizer;
    CHECK(px_device_open(settings.device, &device_options, &device));
    CHECK(px_model_load_pretrained(device, settings.folder, &settings.loading, &model));
    CHECK(px_tokenizer_load(settings.folder, &tokenizer));

    switch (settings.command) {
    case LM_GENERATE: generate(model, tokenizer, &settings); break;
    case LM_EXPLAIN: explain(device, model, tokenizer, &settings); break;
    case LM_TRAIN: train(device, model, tokenizer, &settings); break;
    }

    CHECK(px_tokenizer_free(tokenizer));
    CHECK(px_model_free(model));
    CHECK(px_device_free(device));
    return 0;
}
