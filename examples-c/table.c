// Learns one column of a CSV or TSV file from the others. Try --help after a command.
//
//     table train FILE --target COLUMN --save MODEL
//     table predict MODEL FILE      prints CSV: the prediction for each row
//     table explain MODEL FILE      prints CSV: what each column adds to it
//
// The checkpoint holds the columns' names, classes and scaling, so it is all that the last two
// need.

#include <pulsatrix.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "support/check.h"
#include "support/flags.h"
#include "tables/answers.h"
#include "tables/training.h"

static const char USAGE[] = "usage: table train FILE --target COLUMN --save MODEL [flags]\n"
                            "       table predict MODEL FILE [flags]\n"
                            "       table explain MODEL FILE [flags]";

// In the order of their flags' words.
static const uint32_t SEPARATORS[] = {0, ',', ';', '\t', '|', ' '};
static const uint32_t DECIMAL_MARKS[] = {0, '.', ','};
static const px_explain_method METHODS[] = {PX_EXPLAIN_INTEGRATED_GRADIENTS, PX_EXPLAIN_EPSILON};

enum { MAX_FLAGS = 16 };

// Takes a command's own flags, and those that say how to read a file. Opens the device.
static px_device *start(int argc, char **argv, int operands, const flag *own, size_t own_count,
                        px_table_options *reading) {
    CHECK(px_table_options_init(reading, sizeof *reading));
    const char *device_name = "cpu";
    uint32_t separator = 0, decimal_mark = 0, header_line = UINT32_MAX;
    const flag common[] = {
        {"--separator", "auto|,|;|tab|bar|space", FLAG_CHOICE, &separator, "[auto]"},
        {"--encoding", "NAME", FLAG_TEXT, (void *)&reading->encoding,
         "such as windows-1251 [detected]"},
        {"--decimal-mark", "auto|.|,", FLAG_CHOICE, &decimal_mark, "[auto]"},
        {"--header-line", "N", FLAG_U32, &header_line, "from 1, or 0 for none [found]"},
        {"--similar-labels", "refuse|merge|keep", FLAG_CHOICE, &reading->similar_labels,
         "such as Red and red [refuse]"},
        {"--missing", "refuse|drop|mean", FLAG_CHOICE, &reading->missing,
         "drop is for training only [refuse]"},
        {"--device", "NAME", FLAG_TEXT, (void *)&device_name, "cpu, cuda:N, hip:N or auto [cpu]"},
    };
    flag flags[MAX_FLAGS];
    memcpy(flags, own, own_count * sizeof *own);
    memcpy(flags + own_count, common, sizeof common);

    // The program's name and the command come before the operands.
    int first_flag = 2;
    while (first_flag < argc && strncmp(argv[first_flag], "--", 2) != 0) first_flag++;
    for (int i = first_flag; i < argc; i++) {
        if (strcmp(argv[i], "--help") == 0) puts(USAGE);
    }
    char *const before_flags = argv[first_flag - 1];
    argv[first_flag - 1] = argv[0];
    parse_flags(argc - first_flag + 1, argv + first_flag - 1, flags, own_count + COUNT(common));
    argv[first_flag - 1] = before_flags;
    if (first_flag != 2 + operands) fail("%s takes %d files\n%s", argv[1], operands, USAGE);

    reading->separator = SEPARATORS[separator];
    reading->decimal_mark = DECIMAL_MARKS[decimal_mark];
    if (header_line != UINT32_MAX) {
        reading->header_line = header_line ? (int64_t)header_line : PX_TABLE_NO_HEADER;
    }
    px_device *device;
    CHECK(px_device_open(device_name, NULL, &device));
    return device;
}

static void train(int argc, char **argv) {
    training_plan plan = {.epochs = 500};
    flag_list ignored = {0}, classes = {0};
    const char *target = NULL;
    const flag flags[] = {
        {"--target", "COLUMN", FLAG_TEXT, (void *)&target, "what to predict"},
        {"--save", "MODEL", FLAG_TEXT, (void *)&plan.checkpoint_path, "the checkpoint to write"},
        {"--task", "auto|classify|regress", FLAG_CHOICE, &plan.task,
         "[auto: classes are words, or up to 10 whole numbers]"},
        {"--ignore", "COLUMN", FLAG_LIST, &ignored, "leave it out; may be repeated"},
        {"--classes", "COLUMN", FLAG_LIST, &classes, "its cells are labels; may be repeated"},
        {"--epochs", "N", FLAG_U64, &plan.epochs, "at most [500]"},
        {"--seed", "N", FLAG_U64, &plan.seed, "of the weights and the held-out rows [0]"},
        {"--json", "", FLAG_SWITCH, &plan.json, "end with the results as a line of JSON"},
    };
    px_table_options reading;
    px_device *device = start(argc, argv, 1, flags, COUNT(flags), &reading);
    if (!target || !plan.checkpoint_path) fail("--target and --save are needed");
    reading.target = target;
    reading.ignored = ignored.texts;
    reading.ignored_count = ignored.count;
    reading.class_columns = classes.texts;
    reading.class_column_count = classes.count;
    train_on_table(device, argv[2], reading, &plan);
    CHECK(px_device_free(device));
}

static void answer(int argc, char **argv, bool explains) {
    bool marks_encoding = false;
    uint32_t method = 0;
    const flag flags[] = {
        {"--bom", "", FLAG_SWITCH, &marks_encoding,
         "begin with the mark by which Excel knows UTF-8"},
        {"--method", "integrated-gradients|epsilon", FLAG_CHOICE, &method, "[the first]"},
    };
    px_table_options reading;
    px_device *device = start(argc, argv, 2, flags, explains ? 2 : 1, &reading);
    if (reading.missing == PX_MISSING_DROP) fail("every row gets an answer, so none is dropped");
    question asked = load_question(device, argv[2], argv[3], reading);
    if (marks_encoding) fputs("\xEF\xBB\xBF", stdout);
    if (explains) {
        print_explanations(&asked, METHODS[method]);
    } else {
        print_predictions(&asked);
    }
    free_question(&asked);
    CHECK(px_device_free(device));
}

int main(int argc, char **argv) {
    const char *command = argc > 1 ? argv[1] : "";
    if (strcmp(command, "train") == 0) {
        train(argc, argv);
    } else if (strcmp(command, "predict") == 0 || strcmp(command, "explain") == 0) {
        answer(argc, argv, *command == 'e');
    } else if (strcmp(command, "--help") == 0) {
        puts(USAGE);
    } else {
        fail("there is no command \"%s\"\n%s", command, USAGE);
    }
    if (fflush(stdout) != 0 || ferror(stdout)) fail("cannot write the output");
    return EXIT_SUCCESS;
}
