// Texts as the inputs of a text encoder.
#ifndef ENCODED_H
#define ENCODED_H

#include <pulsatrix.h>

typedef struct encoded_texts {
    px_tensor inputs[3]; // The ids, the attention mask and the token types.
    size_t input_count;  // How many of them the model takes.
} encoded_texts;

// Cuts texts to `max_length` tokens, or with 0 to the length that the model's folder gives.
encoded_texts encode_texts(px_device *device, px_tokenizer *tokenizer, px_model *model,
                           const char *const *texts, size_t count, int64_t max_length);

void free_encoded(const encoded_texts *encoded);

#endif
