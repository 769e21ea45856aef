#include "encoded.h"

#include "check.h"

encoded_texts encode_texts(px_device *device, px_tokenizer *tokenizer, px_model *model,
                           const char *const *texts, size_t count, int64_t max_length) {
    px_model_summary summary = {.struct_size = sizeof summary};
    CHECK(px_model_summarize(model, &summary));
    encoded_texts encoded = {.input_count = summary.input_count};
    if (encoded.input_count < 2 || encoded.input_count > COUNT(encoded.inputs)) {
        fail("the model is not a text encoder such as BERT, which takes ids and a mask");
    }
    px_encode_options options;
    CHECK(px_encode_options_init(&options, sizeof options));
    options.truncate = 1;
    options.max_length = max_length;
    CHECK(px_tokenizer_encode_batch(tokenizer, device, texts, count, NULL, 0, &options,
                                    &encoded.inputs[0], &encoded.inputs[1], &encoded.inputs[2]));
    return encoded;
}

void free_encoded(const encoded_texts *encoded) {
    for (size_t i = 0; i < COUNT(encoded->inputs); i++) {
        CHECK(px_buffer_free(encoded->inputs[i].buffer));
    }
}
