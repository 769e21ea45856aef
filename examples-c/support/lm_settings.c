#include "lm_settings.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "check.h"
#include "flags.h"

static const char USAGE[] =
    "lm generate|explain --model DIR --prompt TEXT, or lm train --model DIR "
    "--text FILE; --help after a command lists its flags";

// In the order of the flag's words.
static const px_precision PRECISIONS[] = {PX_PRECISION_FULL, PX_PRECISION_TF32, PX_PRECISION_BF16,
                                          PX_PRECISION_F16};

enum { MAX_FLAGS = 32 };

// Parses the flags that both commands take, and a command's own.
static void parse_with_common(int argc, char **argv, lm_settings *out, const flag *own,
                              size_t count) {
    uint32_t precision = 0;
    bool parses_special = false;
    const flag common[] = {
        {"--model", "DIR", FLAG_TEXT, (void *)&out->folder,
         "a Hugging Face folder of GPT-2, Llama, Mamba or RWKV"},
        {"--device", "NAME", FLAG_TEXT, (void *)&out->device, "cpu, cuda:N, hip:N or auto [cpu]"},
        {"--precision", "f32|tf32|bf16|f16", FLAG_CHOICE, &precision, "[f32]"},
        {"--threads", "N", FLAG_U32, &out->threads, "[PULSATRIX_NUM_THREADS, or all cores]"},
        {"--seed", "N", FLAG_U64, &out->loading.seed, "of all that is random [0]"},
        {"--parse-special", "", FLAG_SWITCH, &parses_special,
         "read text such as <|endoftext|> as that control token"},
        {"--json", "", FLAG_SWITCH, &out->json, "end with the results as a line of JSON"},
    };
    flag flags[MAX_FLAGS];
    memcpy(flags, common, sizeof common);
    memcpy(flags + COUNT(common), own, count * sizeof *own);
    parse_flags(argc, argv, flags, COUNT(common) + count);
    if (!out->folder) fail("--model is needed");
    out->loading.precision = PRECISIONS[precision];
    out->text_flags = parses_special ? PX_TOKENIZER_PARSE_SPECIAL : 0;
}

// Only training needs the weights in f32 as well.
static void keep_one_copy(px_pretrained_options *loading) {
    const px_precision precision = loading->precision;
    if (precision == PX_PRECISION_BF16 || precision == PX_PRECISION_F16) {
        loading->dtype = precision == PX_PRECISION_BF16 ? PX_DTYPE_BF16 : PX_DTYPE_F16;
        loading->precision = PX_PRECISION_FULL;
    }
}

static void parse_generate(int argc, char **argv, lm_settings *out) {
    px_generate_options *options = &out->generating;
    CHECK(px_generate_options_init(options, sizeof *options));
    uint32_t top_k = 0;
    const flag flags[] = {
        {"--prompt", "TEXT", FLAG_TEXT, (void *)&out->prompt, "to continue"},
        {"--tokens", "N", FLAG_U64, &out->max_tokens, "at most so many new ones [64]"},
        {"--temperature", "X", FLAG_NUMBER, &options->temperature,
         "0 takes the most likely token [0]"},
        {"--top-k", "N", FLAG_U32, &top_k, "draw among so many; 0 is all [0]"},
        {"--top-p", "X", FLAG_NUMBER, &options->top_p, "draw within this much probability [1]"},
    };
    parse_with_common(argc, argv, out, flags, COUNT(flags));
    if (!out->prompt) fail("--prompt is needed");
    options->top_k = top_k;
    options->seed = out->loading.seed;
    keep_one_copy(&out->loading);
}

static void parse_explain(int argc, char **argv, lm_settings *out) {
    uint32_t rule = 0;
    const flag flags[] = {
        {"--prompt", "TEXT", FLAG_TEXT, (void *)&out->prompt, "whose next token is explained"},
        {"--rule", "attnlrp|cp-lrp", FLAG_CHOICE, &rule, "[attnlrp]"},
        {"--html", "FILE", FLAG_TEXT, (void *)&out->page_path, "write the prompt as a heat map"},
    };
    parse_with_common(argc, argv, out, flags, COUNT(flags));
    if (!out->prompt) fail("--prompt is needed");
    out->method = rule == 0 ? PX_EXPLAIN_ATTN_LRP : PX_EXPLAIN_CP_LRP;
    keep_one_copy(&out->loading);
}

static void parse_train(int argc, char **argv, lm_settings *out) {
    px_optimizer_options *adamw = &out->optimizer;
    CHECK(px_optimizer_options_init(adamw, sizeof *adamw, PX_OPTIMIZER_ADAMW));
    adamw->learning_rate = 1e-4;
    bool from_scratch = false;
    bool no_dropout = false;
    const flag flags[] = {
        {"--text", "FILE", FLAG_TEXT, (void *)&out->text_path, "taken in order and then again"},
        {"--encoding", "NAME", FLAG_TEXT, (void *)&out->encoding, "of that file [detected]"},
        {"--steps", "N", FLAG_U32, &out->steps, "of AdamW [20]"},
        {"--batch-size", "N", FLAG_U32, &out->batch_size, "[4, or as many as the text fills]"},
        {"--length", "N", FLAG_U32, &out->length, "tokens in a row [64, or the context]"},
        {"--lr", "X", FLAG_NUMBER, &adamw->learning_rate, "[0.0001]"},
        {"--weight-decay", "X", FLAG_NUMBER, &adamw->weight_decay, "[0.01]"},
        {"--clip", "X", FLAG_NUMBER, &adamw->max_gradient_norm,
         "the gradient's norm; 0 is no limit [0]"},
        {"--no-dropout", "", FLAG_SWITCH, &no_dropout, "whatever config.json says"},
        {"--from-scratch", "", FLAG_SWITCH, &from_scratch, "start from random weights"},
        {"--save", "DIR", FLAG_TEXT, (void *)&out->save_folder,
         "write a folder that transformers loads"},
    };
    parse_with_common(argc, argv, out, flags, COUNT(flags));
    if (!out->text_path) fail("--text is needed");
    if (out->steps == 0) fail("--steps takes at least 1");
    if (from_scratch) out->loading.flags += PX_PRETRAINED_FROM_SCRATCH;
    if (no_dropout) out->loading.flags += PX_PRETRAINED_NO_DROPOUT;
}

lm_settings parse_lm_settings(int argc, char **argv) {
    lm_settings out = {.device = "cpu", .max_tokens = 64, .steps = 20};
    CHECK(px_pretrained_options_init(&out.loading, sizeof out.loading));
    const char *command = argc > 1 ? argv[1] : "";
    if (strcmp(command, "train") == 0) {
        out.command = LM_TRAIN;
        parse_train(argc - 1, argv + 1, &out);
    } else if (strcmp(command, "explain") == 0) {
        out.command = LM_EXPLAIN;
        parse_explain(argc - 1, argv + 1, &out);
    } else if (strcmp(command, "generate") == 0) {
        parse_generate(argc - 1, argv + 1, &out);
    } else if (strcmp(command, "--help") == 0) {
        printf("usage: %s\n", USAGE);
        exit(EXIT_SUCCESS);
    } else {
        fail("there is no command \"%s\"; use %s", command, USAGE);
    }
    return out;
}
