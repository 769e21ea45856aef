// Turns a text encoder such as DistilBERT into a classifier of the texts in a CSV file. It trains a
// new head and a low-rank adapter, and stops once the loss on held-out rows no longer falls:
//
//     finetune --model DIR --data FILE [--text COLUMN] [--label COLUMN] [--save DIR]

#include <inttypes.h>
#include <pulsatrix.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#include "support/check.h"
#include "support/encoded.h"
#include "support/flags.h"
#include "support/progress.h"

// Of each class, every fifth row is held out.
enum { HELD_OUT_EVERY = 5, MOST_CLASSES = 4096, MOST_SHOWN_COLUMNS = 12 };

typedef struct settings {
    const char *folder, *data, *text_column, *label_column, *encoding, *device, *save,
        *save_adapter;
    uint64_t epochs, batch_size, patience, seed;
    uint32_t rank, max_length;
    double learning_rate;
    bool balances, recomputes, json;
} settings;

// The strings belong to the table.
typedef struct labelled_texts {
    px_table *table;
    size_t rows, class_count;
    const char **texts, **labels;
    int32_t *classes;
} labelled_texts;

typedef struct examples {
    encoded_texts texts;
    px_tensor targets;
} examples;

static void *allocate(size_t count, size_t size) {
    void *memory = calloc(count ? count : 1, size);
    if (!memory) fail("cannot allocate %zu times %zu bytes", count, size);
    return memory;
}

static settings read_settings(int argc, char **argv) {
    settings own = {.text_column = "text",
                    .label_column = "label",
                    .device = "cpu",
                    .epochs = 20,
                    .batch_size = 16,
                    .patience = 3,
                    .rank = 8};
    const flag flags[] = {
        {"--model", "DIR", FLAG_TEXT, (void *)&own.folder, "a folder of the BERT family"},
        {"--data", "FILE", FLAG_TEXT, (void *)&own.data, "a CSV file with a header"},
        {"--text", "COLUMN", FLAG_TEXT, (void *)&own.text_column, "the texts [text]"},
        {"--label", "COLUMN", FLAG_TEXT, (void *)&own.label_column, "their classes [label]"},
        {"--encoding", "NAME", FLAG_TEXT, (void *)&own.encoding, "of the file [detected]"},
        {"--rank", "N", FLAG_U32, &own.rank, "of the adapter; 0 trains all weights [8]"},
        {"--lr", "RATE", FLAG_NUMBER, &own.learning_rate, "[0.001, or 0.00003 for all weights]"},
        {"--epochs", "N", FLAG_U64, &own.epochs, "at most [20]"},
        {"--patience", "N", FLAG_U64, &own.patience,
         "epochs without improvement; 0 never stops [3]"},
        {"--batch-size", "N", FLAG_U64, &own.batch_size, "[16]"},
        {"--max-length", "N", FLAG_U32, &own.max_length, "tokens of a text [the model's]"},
        {"--balance", "", FLAG_SWITCH, &own.balances, "give rare classes more weight"},
        {"--recompute", "", FLAG_SWITCH, &own.recomputes, "take more time and less memory"},
        {"--seed", "N", FLAG_U64, &own.seed, "[0]"},
        {"--save", "DIR", FLAG_TEXT, (void *)&own.save, "write the whole model for transformers"},
        {"--save-adapter", "DIR", FLAG_TEXT, (void *)&own.save_adapter,
         "write the adapter for peft"},
        {"--device", "NAME", FLAG_TEXT, (void *)&own.device, "cpu, cuda:N, hip:N or auto [cpu]"},
        {"--json", "", FLAG_SWITCH, &own.json, "end with the results as a line of JSON"},
    };
    parse_flags(argc, argv, flags, COUNT(flags));
    if (!own.folder || !own.data) fail("--model and --data are needed");
    if (own.save_adapter && !own.rank) fail("--save-adapter needs a --rank above 0");
    if (own.learning_rate == 0) own.learning_rate = own.rank ? 1e-3 : 3e-5;
    return own;
}

// Both columns are read as labels, so a cell becomes the number of its text in the table.
static labelled_texts read_rows(px_device *device, const settings *given) {
    const char *const columns[] = {given->text_column, given->label_column};
    px_table_options options;
    CHECK(px_table_options_init(&options, sizeof options));
    options.columns = options.class_columns = columns;
    options.column_count = 1;
    options.class_column_count = 2;
    options.target = given->label_column;
    options.similar_labels = PX_SIMILAR_KEEP;
    options.encoding = given->encoding;
    labelled_texts own;
    px_tensor numbers, classes;
    px_column labels = {.struct_size = sizeof labels};
    CHECK(px_table_load(device, given->data, &options, &numbers, &classes, &own.table));
    CHECK(px_table_column(own.table, 1, &labels));
    own.rows = (size_t)numbers.shape[0];
    own.class_count = labels.class_count;
    if (own.class_count < 2 || own.class_count > MOST_CLASSES) {
        fail("the column \"%s\" has %zu classes, expected 2 to %d", labels.name, own.class_count,
             MOST_CLASSES);
    }

    float *text_numbers = allocate(own.rows, sizeof *text_numbers);
    own.texts = (const char **)allocate(own.rows, sizeof *own.texts);
    own.labels = (const char **)allocate(own.class_count, sizeof *own.labels);
    own.classes = allocate(own.rows, sizeof *own.classes);
    CHECK(px_tensor_read(&numbers, text_numbers, own.rows * sizeof *text_numbers));
    CHECK(px_tensor_read(&classes, own.classes, own.rows * sizeof *own.classes));
    for (size_t row = 0; row < own.rows; row++) {
        CHECK(px_table_class_name(own.table, 0, (size_t)text_numbers[row], &own.texts[row]));
    }
    for (size_t i = 0; i < own.class_count; i++) {
        CHECK(px_table_class_name(own.table, 1, i, &own.labels[i]));
    }
    free(text_numbers);
    CHECK(px_buffer_free(numbers.buffer));
    CHECK(px_buffer_free(classes.buffer));
    return own;
}

// Encodes the rows that are held out, or the others.
static examples take_part(px_device *device, px_tokenizer *tokenizer, px_model *model,
                          const labelled_texts *all, bool held_out, int64_t max_length) {
    const char **texts = (const char **)allocate(all->rows, sizeof *texts);
    int32_t *classes = allocate(all->rows, sizeof *classes);
    size_t *seen = allocate(all->class_count, sizeof *seen), count = 0;
    for (size_t row = 0; row < all->rows; row++) {
        if ((++seen[all->classes[row]] % HELD_OUT_EVERY == 0) != held_out) continue;
        texts[count] = all->texts[row];
        classes[count++] = all->classes[row];
    }
    if (!count) fail("no class has the %d rows of which one is held out", HELD_OUT_EVERY);
    examples part = {.texts = encode_texts(device, tokenizer, model, texts, count, max_length)};
    CHECK(px_tensor_alloc(device, PX_DTYPE_I32, 1, (int64_t[]){(int64_t)count}, &part.targets));
    CHECK(px_tensor_write(&part.targets, classes, count * sizeof *classes));
    free(seen);
    free(classes);
    free((void *)texts);
    return part;
}

// Each class then counts as much as any other.
static void balance_classes(px_model *model, const labelled_texts *all) {
    double *weights = allocate(all->class_count, sizeof *weights);
    for (size_t row = 0; row < all->rows; row++) weights[all->classes[row]]++;
    for (size_t i = 0; i < all->class_count; i++) weights[i] = 1 / weights[i];
    px_loss_options options;
    CHECK(px_loss_options_init(&options, sizeof options));
    options.class_weights = weights;
    options.class_weight_count = all->class_count;
    CHECK(px_model_set_loss_options(model, &options));
    free(weights);
}

static px_model *load_model(px_device *device, const settings *given, const labelled_texts *all) {
    px_model *model;
    px_tensor output;
    px_pretrained_options loading;
    CHECK(px_pretrained_options_init(&loading, sizeof loading));
    loading.classes = (int64_t)all->class_count;
    loading.seed = given->seed;
    CHECK(px_model_load_pretrained(device, given->folder, &loading, &model));
    CHECK(px_model_output_shape(model, 0, &output));
    if (output.rank != 2) fail("%s classifies tokens, and not whole texts", given->folder);
    CHECK(px_model_set_labels(model, all->labels, all->class_count));
    if (given->balances) balance_classes(model, all);
    if (given->rank) {
        px_lora_options lora;
        CHECK(px_lora_options_init(&lora, sizeof lora));
        lora.rank = given->rank;
        lora.alpha = 2.0 * given->rank;
        CHECK(px_model_add_lora(model, (const char *[]){"all-linear"}, 1, &lora));
    }
    return model;
}

static px_fit_progress train(px_device *device, px_model *model, const settings *given,
                             const examples *training, const examples *validation) {
    px_optimizer *adamw;
    px_optimizer_options steps;
    CHECK(px_optimizer_options_init(&steps, sizeof steps, PX_OPTIMIZER_ADAMW));
    steps.learning_rate = given->learning_rate;
    steps.max_gradient_norm = 1;
    steps.warmup_steps = 10;
    CHECK(px_optimizer_create(device, &steps, &adamw));
    CHECK(px_optimizer_set_group(adamw, "bias", 1, 0)); // Biases do not decay.

    px_fit_options options;
    fit_monitor monitor;
    CHECK(px_fit_options_init(&options, sizeof options));
    options.epochs = given->epochs;
    options.batch_size = given->batch_size;
    options.patience = given->patience;
    options.group_by_length = 1;
    options.recompute = given->recomputes;
    options.validation_inputs = validation->texts.inputs;
    options.validation_targets = &validation->targets;
    monitor_attach(&monitor, &options);
    px_fit_progress result = {.struct_size = sizeof result};
    CHECK(px_model_fit(model, adamw, PX_LOSS_CROSS_ENTROPY, training->texts.inputs,
                       training->texts.input_count, &training->targets, 1, &options, &result));
    monitor_finish(&monitor);
    monitor_free(&monitor);
    CHECK(px_optimizer_free(adamw));
    if (result.stop_reason == PX_STOPPED_PATIENCE) printf("stopped early; ");
    if (result.best_epoch) printf("kept the weights of epoch %" PRIu64 "\n", result.best_epoch);
    return result;
}

// Prints the scores of each class, and returns the accuracy.
static double report(px_model *model, const labelled_texts *all, const examples *validation) {
    const size_t count = all->class_count;
    EXPECT(count >= 2 && count <= MOST_CLASSES);
    int64_t *confusion = allocate(count * count, sizeof *confusion), right = 0;
    double *precision = allocate(count, sizeof *precision),
           *recall = allocate(count, sizeof *recall), *f1 = allocate(count, sizeof *f1);
    CHECK(px_model_evaluate_classes(model, validation->texts.inputs, validation->texts.input_count,
                                    &validation->targets, count, confusion, precision, recall, f1));
    const size_t columns = count <= MOST_SHOWN_COLUMNS ? count : 0;
    printf("precision  recall     f1  ");
    for (size_t i = 0; i < columns; i++) printf("as %-3zu ", i);
    printf(" class\n");
    for (size_t row = 0; row < count; row++) {
        printf("%9.3f %7.3f %6.3f  ", precision[row], recall[row], f1[row]);
        for (size_t i = 0; i < columns; i++) printf("%-6" PRId64 " ", confusion[(row * count) + i]);
        printf(" %zu: %s\n", row, all->labels[row]);
        right += confusion[(row * count) + row];
    }
    free(f1);
    free(recall);
    free(precision);
    free(confusion);
    return (double)right / (double)validation->targets.shape[0];
}

int main(int argc, char **argv) {
    const settings given = read_settings(argc, argv);
    px_device *device;
    px_tokenizer *tokenizer;
    CHECK(px_device_open(given.device, NULL, &device));
    const labelled_texts all = read_rows(device, &given);
    px_model *model = load_model(device, &given, &all);
    CHECK(px_tokenizer_load(given.folder, &tokenizer));
    const examples parts[] = {take_part(device, tokenizer, model, &all, false, given.max_length),
                              take_part(device, tokenizer, model, &all, true, given.max_length)};
    printf("%zu classes, %" PRId64 " rows for training and %" PRId64 " held out\n", all.class_count,
           parts[0].targets.shape[0], parts[1].targets.shape[0]);

    const px_fit_progress result = train(device, model, &given, &parts[0], &parts[1]);
    const double accuracy = report(model, &all, &parts[1]);
    printf("accuracy on the held-out rows: %.3f\n", accuracy);

    if (given.save_adapter) {
        CHECK(px_model_save_adapter(model, given.save_adapter));
        printf("saved the adapter to %s\n", given.save_adapter);
    }
    if (given.save) {
        if (given.rank) CHECK(px_model_merge_adapter(model));
        CHECK(px_model_save_pretrained(model, given.save));
        CHECK(px_tokenizer_save(tokenizer, given.save));
        printf("saved the model to %s\n", given.save);
    }
    if (given.json) {
        printf("{\"accuracy\": %.9g, \"epochs\": %" PRIu64 ", \"best_epoch\": %" PRIu64
               ", \"seconds\": %.6g}\n",
               accuracy, result.epochs, result.best_epoch, result.seconds);
    }

    for (size_t i = 0; i < COUNT(parts); i++) {
        free_encoded(&parts[i].texts);
        CHECK(px_buffer_free(parts[i].targets.buffer));
    }
    free((void *)all.texts);
    free((void *)all.labels);
    free(all.classes);
    CHECK(px_table_free(all.table));
    CHECK(px_tokenizer_free(tokenizer));
    CHECK(px_model_free(model));
    CHECK(px_device_free(device));
    return 0;
}
