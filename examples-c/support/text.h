// Text and its tokens: from a file, to the terminal, and into JSON.
#ifndef TEXT_H
#define TEXT_H

#include <pulsatrix.h>
#include <stdbool.h>

typedef struct token_list {
    int32_t *ids;
    size_t count;
} token_list;

// Turns a growing list of tokens into text. Start it with only the tokenizer set.
typedef struct text_stream {
    px_tokenizer *tokenizer;
    // The tokens up to `settled` have been turned into text, last those from `context` on.
    size_t context, settled;
} text_stream;

// Appends the tokens of a text; only the first text of a list gets special tokens added. `flags`
// are those of px_tokenizer_encode.
void append_text(token_list *list, px_tokenizer *tokenizer, const char *text, size_t bytes,
                 uint64_t flags);

void append_token(token_list *list, int32_t id);

// Reads a file as UTF-8. `encoding` may be NULL. Free the result.
char *read_text(const char *path, const char *encoding, size_t *bytes);

// Free `ids`.
token_list read_tokens(px_tokenizer *tokenizer, const char *path, const char *encoding,
                       uint64_t flags);

// Returns the text of the tokens that the list has gained. While they end within a character it is
// empty, unless they are the last. Free the result.
char *take_new_text(text_stream *stream, const token_list *list, bool is_last, size_t *bytes);

// The bytes without an unfinished character at their end, which later tokens may complete.
size_t settled_length(const char *text, size_t bytes);

// The text that each token adds; a character that takes several goes to the last of them. Free
// each, and the array.
char **split_into_tokens(px_tokenizer *tokenizer, const token_list *list);

// Prints text as it stands between the quotes of a JSON string.
void print_escaped(const char *text, size_t bytes);

#endif
