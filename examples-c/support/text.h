// Text and its tokens: from a file, to the terminal, and into JSON.
#ifndef TEXT_H
#define TEXT_H

#include <pulsatrix.h>
#include <stdbool.h>

typedef struct token_list {
    int32_t *ids;
    size_t count;
} token_list;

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

// The text that each token adds; a character that takes several goes to the last of them. Free
// each, and the array.
char **split_into_tokens(px_tokenizer *tokenizer, const token_list *list);

// Prints text as it stands between the quotes of a JSON string.
void print_escaped(const char *text, size_t bytes);

#endif
