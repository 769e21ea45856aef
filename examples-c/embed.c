// Finds the lines of a file that are closest in meaning to a query, with a model of
// sentence-transformers such as all-MiniLM-L6-v2:
//
//     embed --model DIR --lines FILE --query TEXT [--query TEXT ...]

#include <math.h>
#include <pulsatrix.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "support/check.h"
#include "support/encoded.h"
#include "support/flags.h"
#include "support/text.h"

enum { BATCH_SIZE = 32 };

typedef struct encoder {
    px_device *device;
    px_model *model;
    px_tokenizer *tokenizer;
    size_t width; // Of an embedding.
} encoder;

typedef struct line {
    const char *text;
    size_t number, bytes;
    const float *embedding;
    double score;
} line;

// Cuts the text into its lines that are not blank. Free the result.
static line *split_lines(char *text, size_t *count) {
    size_t most = 1;
    for (const char *at = text; *at; at++) most += *at == '\n';
    line *lines = calloc(most, sizeof *lines);
    EXPECT(lines);
    *count = 0;
    for (size_t number = 1; number <= most; number++) {
        const size_t bytes = strcspn(text, "\n");
        text[bytes] = '\0';
        if (strspn(text, " \t") < bytes) {
            lines[(*count)++] = (line){.text = text, .number = number, .bytes = bytes};
        }
        text += bytes + 1;
    }
    return lines;
}

static int shortest_first(const void *first, const void *second) {
    const line *a = first, *b = second;
    if (a->bytes != b->bytes) return a->bytes < b->bytes ? -1 : 1;
    return a->number < b->number ? -1 : 1;
}

static int best_first(const void *first, const void *second) {
    const line *a = first, *b = second;
    if (a->score != b->score) return a->score > b->score ? -1 : 1;
    return a->number < b->number ? -1 : 1;
}

// Writes `width` floats for each text.
static void embed(const encoder *own, const char *const *texts, size_t count, float *embeddings) {
    const encoded_texts batch =
        encode_texts(own->device, own->tokenizer, own->model, texts, count, 0);
    px_tensor output;
    const int64_t shape[] = {(int64_t)count, (int64_t)own->width};
    CHECK(px_tensor_alloc(own->device, PX_DTYPE_F32, 2, shape, &output));
    CHECK(px_model_predict(own->model, batch.inputs, batch.input_count, &output, 1));
    CHECK(px_tensor_read(&output, embeddings, count * own->width * sizeof *embeddings));
    CHECK(px_buffer_free(output.buffer));
    free_encoded(&batch);
}

// Returns the memory of the embeddings, which is to be freed.
static float *embed_lines(const encoder *own, line *lines, size_t count) {
    float *embeddings = calloc(count, own->width * sizeof *embeddings);
    EXPECT(embeddings);
    // A batch is padded to its longest text, so texts of similar length go together.
    qsort(lines, count, sizeof *lines, shortest_first);
    for (size_t start = 0; start < count; start += BATCH_SIZE) {
        const char *texts[BATCH_SIZE];
        const size_t size = count - start < BATCH_SIZE ? count - start : BATCH_SIZE;
        for (size_t i = 0; i < size; i++) {
            texts[i] = lines[start + i].text;
            lines[start + i].embedding = embeddings + ((start + i) * own->width);
        }
        embed(own, texts, size, embeddings + (start * own->width));
    }
    return embeddings;
}

static double cosine(const float *a, const float *b, size_t width) {
    double dot = 0, a_squared = 0, b_squared = 0;
    for (size_t i = 0; i < width; i++) {
        dot += (double)a[i] * b[i];
        a_squared += (double)a[i] * a[i];
        b_squared += (double)b[i] * b[i];
    }
    return a_squared * b_squared > 0 ? dot / sqrt(a_squared * b_squared) : 0;
}

// Sorts the lines by their likeness to the query.
static void rank_lines(const encoder *own, const char *query, line *lines, size_t count) {
    float *wanted = calloc(own->width, sizeof *wanted);
    EXPECT(wanted);
    embed(own, &query, 1, wanted);
    for (size_t i = 0; i < count; i++) {
        lines[i].score = cosine(wanted, lines[i].embedding, own->width);
    }
    qsort(lines, count, sizeof *lines, best_first);
    free(wanted);
}

static void print_matches(const char *query, const line *lines, size_t count, bool json) {
    printf("%s\n", query);
    for (size_t i = 0; i < count; i++) {
        printf("  %6.3f  line %zu: %s\n", lines[i].score, lines[i].number, lines[i].text);
    }
    if (!json) return;
    printf("{\"lines\": [");
    for (size_t i = 0; i < count; i++) printf("%s%zu", i ? ", " : "", lines[i].number);
    printf("], \"scores\": [");
    for (size_t i = 0; i < count; i++) printf("%s%.9g", i ? ", " : "", lines[i].score);
    printf("]}\n");
}

int main(int argc, char **argv) {
    const char *folder = NULL, *path = NULL, *encoding = NULL, *device_name = "cpu";
    flag_list queries = {0};
    uint32_t top = 5;
    bool json = false;
    const flag flags[] = {
        {"--model", "DIR", FLAG_TEXT, (void *)&folder, "a folder of sentence-transformers"},
        {"--lines", "FILE", FLAG_TEXT, (void *)&path, "the texts to search, one on each line"},
        {"--query", "TEXT", FLAG_LIST, &queries, "what to look for; it may be repeated"},
        {"--top", "N", FLAG_U32, &top, "the number of lines to show [5]"},
        {"--encoding", "NAME", FLAG_TEXT, (void *)&encoding, "of the file [detected]"},
        {"--device", "NAME", FLAG_TEXT, (void *)&device_name, "cpu, cuda:N, hip:N or auto [cpu]"},
        {"--json", "", FLAG_SWITCH, &json, "follow each query's results with a line of JSON"},
    };
    parse_flags(argc, argv, flags, COUNT(flags));
    if (!folder || !path || !queries.count) fail("--model, --lines and --query are needed");

    size_t bytes, count;
    char *text = read_text(path, encoding, &bytes);
    if (strlen(text) != bytes) fail("%s holds a NUL, so it is not a text", path);
    line *lines = split_lines(text, &count);
    if (!count) fail("%s has no lines", path);

    encoder own;
    px_tensor output;
    CHECK(px_device_open(device_name, NULL, &own.device));
    CHECK(px_model_load_pretrained(own.device, folder, NULL, &own.model));
    CHECK(px_tokenizer_load(folder, &own.tokenizer));
    CHECK(px_model_output_shape(own.model, 0, &output));
    if (output.rank != 2) {
        fail("%s gives no vector for a whole text; use a folder of sentence-transformers", folder);
    }
    own.width = (size_t)output.shape[1];

    float *embeddings = embed_lines(&own, lines, count);
    for (size_t i = 0; i < queries.count; i++) {
        rank_lines(&own, queries.texts[i], lines, count);
        print_matches(queries.texts[i], lines, top < count ? top : count, json);
    }

    free(embeddings);
    free(lines);
    free(text);
    CHECK(px_tokenizer_free(own.tokenizer));
    CHECK(px_model_free(own.model));
    CHECK(px_device_free(own.device));
    return 0;
}
