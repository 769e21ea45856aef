#include "text.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "check.h"

// Encoding takes much more memory than the text, so a file goes in pieces.
enum { PIECE_BYTES = 1024 * 1024 };

static void *resize(void *memory, size_t bytes) {
    void *resized = realloc(memory, bytes + 1);
    if (!resized) fail("cannot allocate %zu bytes", bytes);
    return resized;
}

void append_text(token_list *list, px_tokenizer *tokenizer, const char *text, size_t bytes,
                 uint64_t flags) {
    if (list->count) flags |= (uint64_t)PX_TOKENIZER_NO_SPECIAL;
    size_t count = bytes;
    px_status status = PX_ERROR_BOUNDS;
    // The first guess is nearly always enough; if not, the call says how many there are.
    while (status == PX_ERROR_BOUNDS) {
        list->ids = resize(list->ids, (list->count + count) * sizeof *list->ids);
        status = px_tokenizer_encode(tokenizer, text, bytes, flags, list->ids + list->count, count,
                                     &count);
    }
    CHECK(status);
    list->count += count;
}

void append_token(token_list *list, int32_t id) {
    list->ids = resize(list->ids, (list->count + 1) * sizeof id);
    list->ids[list->count++] = id;
}

// Before the last space or line break, or else before the last character.
static size_t last_boundary(const char *text, size_t bytes) {
    for (size_t end = bytes - 1; end > 0; end--) {
        if (text[end] == ' ' || text[end] == '\n') return end;
    }
    size_t end = bytes - 1;
    while (end > bytes - 4 && ((unsigned char)text[end] & 0xC0U) == 0x80) end--;
    return end;
}

char *read_text(const char *path, const char *encoding, size_t *bytes) {
    CHECK(px_text_load(path, encoding, NULL, 0, bytes));
    char *text = resize(NULL, *bytes);
    CHECK(px_text_load(path, encoding, text, *bytes + 1, bytes));
    return text;
}

token_list read_tokens(px_tokenizer *tokenizer, const char *path, const char *encoding,
                       uint64_t flags) {
    size_t bytes, start = 0;
    char *text = read_text(path, encoding, &bytes);
    token_list list = {NULL, 0};
    do {
        const size_t left = bytes - start;
        const size_t piece = left > PIECE_BYTES ? last_boundary(text + start, PIECE_BYTES) : left;
        append_text(&list, tokenizer, text + start, piece, flags);
        start += piece;
    } while (start < bytes);
    free(text);
    return list;
}

static char *take_text(px_decoder *decoder, const int32_t *ids, size_t count, bool is_last) {
    const uint64_t flags = is_last ? PX_DECODER_END : 0;
    size_t bytes;
    CHECK(px_decoder_push(decoder, ids, count, flags, NULL, 0, &bytes));
    char *text = resize(NULL, bytes);
    CHECK(px_decoder_push(decoder, ids, count, flags, text, bytes + 1, &bytes));
    return text;
}

char **split_into_tokens(px_tokenizer *tokenizer, const token_list *list) {
    px_decoder *decoder;
    CHECK(px_decoder_create(tokenizer, NULL, 0, 0, &decoder));
    char **texts = (char **)resize(NULL, list->count * sizeof *texts);
    for (size_t i = 0; i < list->count; i++) {
        texts[i] = take_text(decoder, list->ids + i, 1, i + 1 == list->count);
    }
    CHECK(px_decoder_free(decoder));
    return texts;
}

void print_escaped(const char *text, size_t bytes) {
    for (size_t i = 0; i < bytes; i++) {
        const unsigned char byte = (unsigned char)text[i];
        if (byte < ' ') {
            printf("\\u%04x", byte);
        } else {
            if (byte == '"' || byte == '\\') putchar('\\');
            putchar(byte);
        }
    }
}
