#include "sheet.h"

#include <stdlib.h>
#include <string.h>

#include "../support/check.h"

// The library's messages name its options, which here are flags.
static const char *const HINTS[][2] = {
    {"missing", "--missing drop or --missing mean"},
    {"ignored", "--ignore COLUMN or --classes COLUMN"},
    {"decimal_mark", "--decimal-mark . or --decimal-mark ,"},
    {"header_line", "--header-line N, where 0 means none"},
    {"similar_labels", "--similar-labels merge or keep"},
};

static void check_loading(px_status status) {
    const char *advice = strrchr(px_last_error(), ';');
    for (size_t i = 0; status != PX_OK && advice && i < COUNT(HINTS); i++) {
        if (strstr(advice, HINTS[i][0])) fail("%s (%s)", px_last_error(), HINTS[i][1]);
    }
    if (status != PX_OK && strstr(px_last_error(), "`encoding`")) {
        fail("%s (--encoding NAME)", px_last_error());
    }
    CHECK(status);
}

void *allocate(size_t count, size_t size) {
    void *memory = calloc(count ? count : 1, size);
    if (!memory) fail("cannot allocate %zu times %zu bytes", count, size);
    return memory;
}

// Frees the tensor.
static double *take_values(px_device *device, px_tensor tensor, size_t count) {
    px_tensor wide = tensor;
    if (tensor.dtype != PX_DTYPE_F64) {
        CHECK(px_tensor_alloc(device, PX_DTYPE_F64, tensor.rank, tensor.shape, &wide));
        CHECK(px_copy(&tensor, &wide));
        CHECK(px_buffer_free(tensor.buffer));
    }
    double *values = allocate(count, sizeof *values);
    CHECK(px_tensor_read(&wide, values, count * sizeof *values));
    CHECK(px_buffer_free(wide.buffer));
    return values;
}

sheet load_sheet(px_device *device, const char *path, px_table_options options, bool with_targets) {
    sheet own = {.summary = {.struct_size = sizeof own.summary}};
    px_tensor features, targets;
    options.dtype = PX_DTYPE_F64; // Before it is centred, a timestamp has too many digits for f32.
    check_loading(px_table_load(device, path, &options, &features, with_targets ? &targets : NULL,
                                &own.table));
    CHECK(px_table_summarize(own.table, &own.summary));
    own.rows = own.summary.rows;
    own.width = own.summary.column_count;
    const size_t with_target = own.width + 1;
    own.columns = allocate(with_target, sizeof *own.columns);
    for (size_t column = 0; column < with_target; column++) {
        own.columns[column].struct_size = sizeof *own.columns;
        CHECK(px_table_column(own.table, column, &own.columns[column]));
    }
    own.values = take_values(device, features, own.rows * own.width);
    if (with_targets) own.targets = take_values(device, targets, own.rows);
    return own;
}

void free_sheet(const sheet *own) {
    free(own->targets);
    free(own->values);
    free(own->columns);
    CHECK(px_table_free(own->table));
}

const char *class_name(const sheet *own, size_t column, size_t class_index) {
    const char *name;
    CHECK(px_table_class_name(own->table, column, class_index, &name));
    return name;
}
