#include "text.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "check.h"

// Encoding takes much more memory than the text, so a file goes in pieces.
enum { PIECE_BYTES = 1024 * 1024 };

static const char REPLACEMENT[] = "\xEF\xBF\xBD";
enum { MARK_BYTES = 3 };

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

static char *decode(px_tokenizer *tokenizer, const int32_t *ids, size_t count, size_t *bytes) {
    CHECK(px_tokenizer_decode(tokenizer, ids, count, 0, NULL, 0, bytes));
    char *text = resize(NULL, *bytes);
    CHECK(px_tokenizer_decode(tokenizer, ids, count, 0, text, *bytes + 1, bytes));
    return text;
}

size_t settled_length(const char *text, size_t bytes) {
    while (bytes >= MARK_BYTES && memcmp(text + bytes - MARK_BYTES, REPLACEMENT, MARK_BYTES) == 0) {
        bytes -= MARK_BYTES;
    }
    return bytes;
}

// A token's spacing may depend on the tokens before it, so those that were settled last are decoded
// along with the new ones.
char *take_new_text(text_stream *stream, const token_list *list, bool is_last, size_t *bytes) {
    const int32_t *context = list->ids + stream->context;
    size_t known;
    char *before = decode(stream->tokenizer, context, stream->settled - stream->context, &known);
    char *text = decode(stream->tokenizer, context, list->count - stream->context, bytes);
    if (*bytes >= known && memcmp(text, before, known) == 0) {
        *bytes -= known;
        memmove(text, text + known, *bytes + 1);
    } else {
        // One stray byte token spoils the whole run of byte tokens that it is in.
        free(text);
        text = decode(stream->tokenizer, list->ids + stream->settled, list->count - stream->settled,
                      bytes);
    }
    free(before);
    if (!is_last && settled_length(text, *bytes) < *bytes) *bytes = 0;
    text[*bytes] = '\0';
    if (*bytes > 0) {
        stream->context = stream->settled;
        stream->settled = list->count;
    }
    return text;
}

char **split_into_tokens(px_tokenizer *tokenizer, const token_list *list) {
    text_stream stream = {.tokenizer = tokenizer};
    char **texts = (char **)resize(NULL, list->count * sizeof *texts);
    for (size_t i = 0; i < list->count; i++) {
        size_t bytes;
        texts[i] =
            take_new_text(&stream, &(token_list){list->ids, i + 1}, i + 1 == list->count, &bytes);
    }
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
