// Says which tokens of a text decide its class, its likeness to another text, or each token of a
// language model's reply, and writes a report:
//
//     explain_text --model DIR --text TEXT                       a classifier
//     explain_text --model DIR --text TEXT --similar-to TEXT     a model of sentence-transformers
//     explain_text --model DIR --text TEXT --reply 8             a language model

#include <inttypes.h>
#include <pulsatrix.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "support/check.h"
#include "support/encoded.h"
#include "support/flags.h"
#include "support/methods.h"

typedef struct explainer {
    px_device *device;
    px_model *model;
    px_explain_options options;
    px_report_options report;
    const char *page;
} explainer;

static px_tensor embedding_of(const explainer *own, const char *text) {
    const encoded_texts encoded =
        encode_texts(own->device, own->report.tokenizer, own->model, &text, 1, 0);
    px_tensor like, embedding;
    CHECK(px_model_output_shape(own->model, 0, &like));
    if (like.rank != 2) fail("the model gives no vector for a whole text");
    CHECK(px_tensor_alloc(own->device, PX_DTYPE_F32, like.rank, like.shape, &embedding));
    CHECK(px_model_predict(own->model, encoded.inputs, encoded.input_count, &embedding, 1));
    free_encoded(&encoded);
    return embedding;
}

static void explain_text(const explainer *own, const char *text) {
    const encoded_texts encoded =
        encode_texts(own->device, own->report.tokenizer, own->model, &text, 1, 0);
    const px_tensor *inputs = encoded.inputs;
    const size_t count = encoded.input_count;

    // Only the tokens get a map, and not the mask.
    px_node tokens;
    CHECK(px_model_find_node(own->model, "input_ids", &tokens));
    px_explain_options options = own->options;
    options.nodes = &tokens;
    px_tensor relevance;
    CHECK(px_tensor_alloc(own->device, PX_DTYPE_F32, 2, inputs[0].shape, &relevance));
    px_explanation result = {.struct_size = sizeof result};
    px_faithfulness faithfulness = {.struct_size = sizeof faithfulness};
    CHECK(px_model_explain(own->model, inputs, count, &options, &relevance, 1, &result, 1));
    CHECK(px_model_score_explanation(own->model, inputs, count, &options, &relevance, &faithfulness,
                                     1));

    print_method(&result);
    if (!options.similar_to) printf("class %" PRId64 ", ", result.target);
    printf("score %.3f, gain %.3f\n", faithfulness.score, faithfulness.gain);
    CHECK(px_model_write_report(own->model, inputs, count, &options, &own->report, own->page));
    CHECK(px_buffer_free(relevance.buffer));
    free_encoded(&encoded);
}

static void explain_reply(const explainer *own, const char *prompt, uint32_t most) {
    size_t start;
    CHECK(px_tokenizer_encode(own->report.tokenizer, prompt, strlen(prompt), 0, NULL, 0, &start));
    if (start == 0) fail("the text is empty");
    int32_t *ids = calloc(start + most, sizeof *ids);
    EXPECT(ids);
    CHECK(
        px_tokenizer_encode(own->report.tokenizer, prompt, strlen(prompt), 0, ids, start, &start));
    px_generation reply = {.struct_size = sizeof reply};
    CHECK(px_model_generate(own->model, ids, start, most, NULL, ids + start, &reply));

    // The map has a row for each token of the reply, and a column for every token.
    const size_t rows = reply.token_count, length = start + rows;
    px_tensor tokens, relevance;
    CHECK(px_tensor_alloc(own->device, PX_DTYPE_I32, 2, (int64_t[]){1, (int64_t)length}, &tokens));
    CHECK(px_tensor_write(&tokens, ids, length * sizeof *ids));
    const int64_t shape[] = {(int64_t)rows, (int64_t)length};
    CHECK(px_tensor_alloc(own->device, PX_DTYPE_F32, 2, shape, &relevance));
    CHECK(px_model_explain_reply(own->model, &tokens, 1, (int64_t)start, &own->options, &relevance,
                                 NULL, 0));
    float *values = calloc(rows * length, sizeof *values);
    EXPECT(values);
    CHECK(px_tensor_read(&relevance, values, rows * length * sizeof *values));
    for (size_t row = 0; row < rows; row++) {
        const float *map = values + (row * length);
        size_t best = 0;
        for (size_t i = 1; i < start + row; i++) best = map[i] > map[best] ? i : best;
        printf("token %zu owes most to token %zu\n", start + row, best);
    }

    px_report_options report = own->report;
    report.prompt_length = (int64_t)start;
    CHECK(px_model_write_report(own->model, &tokens, 1, &own->options, &report, own->page));
    CHECK(px_buffer_free(relevance.buffer));
    CHECK(px_buffer_free(tokens.buffer));
    free(values);
    free(ids);
}

int main(int argc, char **argv) {
    const char *folder = NULL, *text = NULL, *other = NULL, *device_name = "cpu";
    uint32_t reply = 0;
    bool compares = false, avoids_lrp = false;
    explainer own = {.page = "explanation.html"};
    CHECK(px_explain_options_init(&own.options, sizeof own.options));
    CHECK(px_report_options_init(&own.report, sizeof own.report));
    const flag flags[] = {
        {"--model", "DIR", FLAG_TEXT, (void *)&folder, "a Hugging Face folder"},
        {"--text", "TEXT", FLAG_TEXT, (void *)&text, "to explain, or to continue"},
        {"--similar-to", "TEXT", FLAG_TEXT, (void *)&other, "explain the likeness to this text"},
        {"--reply", "N", FLAG_U32, &reply, "generate so many tokens, and explain each"},
        {"--method", METHOD_NAMES, FLAG_CHOICE, &own.options.method, "[auto]"},
        {"--avoid-lrp", "", FLAG_SWITCH, &avoids_lrp, "choose among the other methods"},
        {"--compare", "", FLAG_SWITCH, &compares, "show four more methods in the report"},
        {"--html", "FILE", FLAG_TEXT, (void *)&own.page, "[explanation.html]"},
        {"--device", "NAME", FLAG_TEXT, (void *)&device_name, "cpu, cuda:N, hip:N or auto [cpu]"},
    };
    parse_flags(argc, argv, flags, COUNT(flags));
    if (!folder || !text) fail("--model and --text are needed");
    if (other && reply) fail("give either --similar-to or --reply");
    px_explain_method methods[5];
    if (compares) compare_methods(own.options.method, methods, &own.report);
    own.options.avoid_lrp = avoids_lrp;
    own.report.title = other ? other : text;

    CHECK(px_device_open(device_name, NULL, &own.device));
    CHECK(px_model_load_pretrained(own.device, folder, NULL, &own.model));
    CHECK(px_tokenizer_load(folder, &own.report.tokenizer));
    px_tensor embedding = {0};
    if (other) {
        embedding = embedding_of(&own, other);
        own.options.similar_to = &embedding;
    }
    if (reply) {
        explain_reply(&own, text, reply);
    } else {
        explain_text(&own, text);
    }
    printf("wrote %s\n", own.page);

    CHECK(px_buffer_free(embedding.buffer));
    CHECK(px_tokenizer_free(own.report.tokenizer));
    CHECK(px_model_free(own.model));
    CHECK(px_device_free(own.device));
    return 0;
}
