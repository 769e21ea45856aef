use std::ffi::{CString, c_char};
use std::mem::MaybeUninit;
use std::ptr::null;

use super::arguments::*;
use super::device::open_device;
use super::guard::guard;
use super::handles::{self, Handle};
use super::tensor::give;
use super::{PX_DTYPE_F32, px_bool, px_device, px_dtype, px_status, px_tensor};
use crate::base::{Result, check_free_memory, ensure, error};
use crate::io::table::{self, Column, Header, Mark, Options, Table};
use crate::io::text::encoding_named;

const MAX_NAMES: usize = 1 << 24;

/// What px_table_load found: the columns' names and classes. It never changes.
pub struct px_table;

impl Handle for px_table {
    type Object = OpenTable;
    const KIND: usize = 7;
}

/// A table, and the strings that it lends.
pub(super) struct OpenTable {
    table: Table,
    schema: CString,
    encoding: CString,
    /// For each column, its name and then those of its classes.
    names: Vec<Vec<CString>>,
}

/// A PX_MISSING_ constant: what to do about an empty cell, or one that says NA, NaN, null, ?, #N/A
/// or the like. A target is never filled.
pub type px_missing = u32;

/// It is PX_ERROR_DATA.
pub const PX_MISSING_REFUSE: px_missing = 0;
/// Its row is left out.
pub const PX_MISSING_DROP: px_missing = 1;
/// It gets its column's `typical` value.
pub const PX_MISSING_MEAN: px_missing = 2;
/// It gets `fill`, or among classes -1.
pub const PX_MISSING_FILL: px_missing = 3;

/// A PX_SIMILAR_ constant: what to do about labels of one column that differ only in case, in
/// the width of their letters or by a final period.
pub type px_similar_labels = u32;

/// They are PX_ERROR_DATA. A label still finds the one class of a schema that is like it.
pub const PX_SIMILAR_REFUSE: px_similar_labels = 0;
/// They are one class, spelled as it first was.
pub const PX_SIMILAR_MERGE: px_similar_labels = 1;
/// They are different classes.
pub const PX_SIMILAR_KEEP: px_similar_labels = 2;

/// A PX_DATES_ constant: what to do about a column of dates, which may have times of day. A date becomes
/// the days since 1970 on its own clock, so an offset from UTC is ignored. Read them in f64.
pub type px_dates = u32;

/// They are PX_ERROR_DATA, unless a schema has the column as dates.
pub const PX_DATES_REFUSE: px_dates = 0;
/// They are read. The first rows, or else the schema, must show whether 03/04/2025 has the day or the month first.
pub const PX_DATES_DETECT: px_dates = 1;
/// They are read, and 03/04/2025 is in April.
pub const PX_DATES_DAY_FIRST: px_dates = 2;
/// They are read, and 03/04/2025 is in March.
pub const PX_DATES_MONTH_FIRST: px_dates = 3;

/// A `header_line` of px_table_options. The columns are then "column1", "column2" and so on.
pub const PX_TABLE_NO_HEADER: i64 = -1;

/// A name finds the column that has just that name, or else the one that differs from it only in
/// case, spaces, brackets or the signs _ - . #.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_table_options {
    pub struct_size: usize,
    /// f32, the default, or f64.
    pub dtype: px_dtype,
    /// PX_MISSING_REFUSE.
    pub missing: px_missing,
    /// NaN.
    pub fill: f64,
    /// The column for `targets`, or NULL.
    pub target: *const c_char,
    /// Those for `features`, in this order. Without any, all but the target, and but a first
    /// column that has no name.
    pub columns: *const *const c_char,
    pub column_count: usize,
    /// Columns that are not read.
    pub ignored: *const *const c_char,
    pub ignored_count: usize,
    /// Columns whose cells are labels whatever they hold, numbers and "NA" too. Any other holds
    /// labels if its first rows have words and no number.
    pub class_columns: *const *const c_char,
    pub class_column_count: usize,
    /// NULL, or that of an earlier table in place of all those names. It gives the same columns,
    /// classes and typical values, and its target is only looked for if `targets` is wanted.
    pub schema: *const c_char,
    /// 0 to find out; or ',', ';', '\t', '|', or ' ' for any number of spaces.
    pub separator: u32,
    /// 0 to find out; or '.' or ','. The other may stand between thousands.
    pub decimal_mark: u32,
    /// 0 to find out; or a line from 1, or PX_TABLE_NO_HEADER.
    pub header_line: i64,
    /// PX_SIMILAR_REFUSE.
    pub similar_labels: px_similar_labels,
    /// 0.
    pub reserved: u32,
    /// The file's encoding, as a label of the WHATWG Encoding Standard such as "windows-1251" or
    /// "utf-16le". With NULL, the default, a byte-order mark decides, or else it is detected.
    pub encoding: *const c_char,
    /// Default: PX_DATES_REFUSE.
    pub dates: px_dates,
    /// Whether a feature's label that the schema lacks becomes -1, and is no error. Default: 0.
    pub allow_unknown_labels: px_bool,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct px_table_summary {
    /// Set by the caller.
    pub struct_size: usize,
    pub rows: u64,
    /// By PX_MISSING_DROP.
    pub dropped_rows: u64,
    /// Of the features.
    pub column_count: usize,
    pub has_target: px_bool,
    /// These two are as in the options, but never 0.
    pub separator: u32,
    pub header_line: i64,
    /// JSON for px_table_options, to keep with a model. It lasts as long as the table.
    pub schema: *const c_char,
    /// The name of the encoding in which the file was read, such as "UTF-8". It lasts as long as the table.
    pub encoding: *const c_char,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_column {
    /// Set by the caller.
    pub struct_size: usize,
    /// UTF-8, which lasts as long as the table.
    pub name: *const c_char,
    /// 0 for numbers.
    pub class_count: usize,
    /// The mean of its values or its most frequent class; NaN if it has neither.
    pub typical: f64,
    /// How many of its cells were missing and have been filled.
    pub filled: u64,
    /// How many of its cells had a label that the schema lacks.
    pub unknown: u64,
    /// Whether its numbers are dates.
    pub is_date: px_bool,
    pub reserved: u32,
}

growable!(px_table_options: 128, px_table_summary: 64, px_column: 56);

const DEFAULTS: px_table_options = px_table_options {
    struct_size: 0,
    dtype: PX_DTYPE_F32,
    missing: PX_MISSING_REFUSE,
    fill: f64::NAN,
    target: null(),
    columns: null(),
    column_count: 0,
    ignored: null(),
    ignored_count: 0,
    class_columns: null(),
    class_column_count: 0,
    schema: null(),
    separator: 0,
    decimal_mark: 0,
    header_line: 0,
    similar_labels: PX_SIMILAR_REFUSE,
    reserved: 0,
    encoding: null(),
    dates: PX_DATES_REFUSE,
    allow_unknown_labels: 0,
};

/// Sets the defaults. `size` is `sizeof *options`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_table_options_init(
    options: *mut px_table_options,
    size: usize,
) -> px_status {
    guard("px_table_options_init", || {
        // SAFETY: the struct has `size` bytes.
        unsafe { initialize(options, size, DEFAULTS) }
    })
}

/// Loads a CSV or TSV file, gzipped or not. It finds the encoding, the
/// separator, the decimal mark and the header, and passes over a title and empty rows. A value that is
/// missing, unreadable or ambiguous is PX_ERROR_DATA, with its line and column.
///
/// `features` is (rows, columns), where a label is the number of its class among the sorted ones.
/// `targets` is (rows), in i32 if they are classes. Free their buffers with px_buffer_free, and the
/// table with px_table_free. `targets` and `table` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_table_load(
    device: *mut px_device,
    path: *const c_char,
    options: *const px_table_options,
    features: Option<&mut MaybeUninit<px_tensor>>,
    targets: Option<&mut MaybeUninit<px_tensor>>,
    table: Option<&mut MaybeUninit<*mut px_table>>,
) -> px_status {
    guard("px_table_load", || {
        let (device, features) = (open_device(device)?, required("features", features)?);
        // SAFETY: a string, and a struct whose pointers are as documented.
        let (path, options) = unsafe {
            (file_path(path)?, read_struct("options", options, DEFAULTS)?.read(targets.is_some())?)
        };
        let loaded = table::load(&device, path, &options)?;
        let described = table
            .is_some()
            .then(|| OpenTable::new(loaded.table, loaded.encoding.name()))
            .transpose()?;
        let own_features = give(&device, &loaded.features)?;
        let undo = |tensor: &px_tensor| drop(handles::free("buffer", tensor.buffer));
        let own_targets = (loaded.targets.as_ref())
            .map_or(Ok(px_tensor::ABSENT), |targets| give(&device, targets))
            .inspect_err(|_| undo(&own_features))?;
        let handle = described
            .map_or(Ok(std::ptr::null_mut()), handles::insert)
            .inspect_err(|_| [own_features, own_targets].iter().for_each(undo))?;
        features.write(own_features);
        provide(targets, own_targets);
        provide(table, handle);
        Ok(())
    })
}

/// Frees the table and its strings, but not its tensors.
#[unsafe(no_mangle)]
pub extern "C" fn px_table_free(table: *mut px_table) -> px_status {
    guard("px_table_free", || handles::free("table", table))
}

/// Says how the file was read.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_table_summarize(
    table: *mut px_table,
    out: *mut px_table_summary,
) -> px_status {
    guard("px_table_summarize", || {
        // SAFETY: a struct with its size set, as documented.
        let (open, out) = (handles::get("table", table)?, unsafe { StructOut::new("out", out) }?);
        let table = &open.table;
        out.write(px_table_summary {
            struct_size: 0,
            rows: table.rows as u64,
            dropped_rows: table.dropped,
            column_count: table.schema.columns.len(),
            has_target: table.schema.target.is_some().into(),
            separator: table.separator.into(),
            header_line: table.header_line.map_or(PX_TABLE_NO_HEADER, |line| line as i64),
            schema: open.schema.as_ptr(),
            encoding: open.encoding.as_ptr(),
        });
        Ok(())
    })
}

/// Describes a column of the features, or with their count as `index` the target.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_table_column(
    table: *mut px_table,
    index: usize,
    out: *mut px_column,
) -> px_status {
    guard("px_table_column", || {
        // SAFETY: a struct with its size set, as documented.
        let (open, out) = (handles::get("table", table)?, unsafe { StructOut::new("out", out) }?);
        let (column, names) = open.column(index)?;
        out.write(px_column {
            struct_size: 0,
            name: names[0].as_ptr(),
            class_count: names.len() - 1,
            typical: column.typical.unwrap_or(f64::NAN),
            filled: column.filled,
            unknown: column.unknown,
            is_date: column.dates.is_some().into(),
            reserved: 0,
        });
        Ok(())
    })
}

/// The label of a class of that column, in UTF-8. It lasts as long as the table.
#[unsafe(no_mangle)]
pub extern "C" fn px_table_class_name(
    table: *mut px_table,
    index: usize,
    class_index: usize,
    out: Option<&mut MaybeUninit<*const c_char>>,
) -> px_status {
    guard("px_table_class_name", || {
        let open = handles::get("table", table)?;
        let classes = &open.column(index)?.1[1..];
        produce("out", out, || {
            classes.get(class_index).map(|name| name.as_ptr()).ok_or_else(|| {
                let count = classes.len();
                error!(Argument, "class_index is {class_index}, but the column has {count} classes")
            })
        })
    })
}

impl OpenTable {
    fn new(table: Table, encoding: &str) -> Result<Self> {
        let texts = table
            .schema
            .all()
            .flat_map(|column| column.classes.iter().flatten().chain([&column.name]));
        // Escaped in JSON a byte may become six, in a string that grows by doubling and is copied.
        check_free_memory(texts.map(|text| 128 + 20 * text.len()).sum())?;
        let terminated = |text: &String| CString::new(&**text).unwrap_or_default();
        let schema =
            serde_json::to_string(&table.schema).map_err(|cause| error!(Internal, "{cause}"))?;
        let names = table.schema.all().map(|column| {
            let classes = column.classes.iter().flatten();
            [&column.name].into_iter().chain(classes).map(terminated).collect()
        });
        let encoding = terminated(&encoding.to_owned());
        Ok(Self { schema: terminated(&schema), encoding, names: names.collect(), table })
    }

    fn column(&self, index: usize) -> Result<(&Column, &[CString])> {
        let count = self.names.len();
        ensure!(index < count, Argument, "index is {index}, but the table has {count} columns");
        let schema = &self.table.schema;
        let column = schema.columns.get(index).or(schema.target.as_ref());
        Ok((column.expect("it has a name"), &self.names[index]))
    }
}

impl px_table_options {
    unsafe fn read<'a>(self, wants_targets: bool) -> Result<Options<'a>> {
        known_flags("reserved", self.reserved.into(), 0)?;
        let names = |list: &str, first: *const *const c_char, count: usize| -> Result<Vec<_>> {
            // SAFETY: the caller passes so many strings.
            unsafe { array(list, first, count, MAX_NAMES)?.iter().map(|&own| text(list, own)) }
                .collect()
        };
        let character = |name: &str, value: u32, known: &str| {
            let found = known.bytes().find(|&byte| u32::from(byte) == value);
            ensure!(
                value == 0 || found.is_some(),
                Argument,
                "{name} is {value}, expected 0 or a character of {known:?}"
            );
            Ok(found)
        };

        let columns = names("columns", self.columns, self.column_count)?;
        Ok(Options {
            dtype: decode("dtype", self.dtype)?,
            // SAFETY: a string or NULL.
            target: unsafe { optional_text("target", self.target) }?,
            wants_targets,
            columns: (!columns.is_empty()).then_some(columns),
            ignored: names("ignored", self.ignored, self.ignored_count)?,
            class_columns: names("class_columns", self.class_columns, self.class_column_count)?,
            // SAFETY: a string or NULL.
            schema: unsafe { optional_text("schema", self.schema) }?,
            missing: decode("missing", self.missing)?,
            fill: self.fill,
            dates: decode("dates", self.dates)?,
            allows_unknown_labels: boolean("allow_unknown_labels", self.allow_unknown_labels)?,
            similar_labels: decode("similar_labels", self.similar_labels)?,
            separator: character("separator", self.separator, ",;\t| ")?,
            decimal_mark: character("decimal_mark", self.decimal_mark, ".,")?
                .map(|mark| if mark == b'.' { Mark::Point } else { Mark::Comma }),
            // SAFETY: a string or NULL.
            encoding: unsafe { optional_text("encoding", self.encoding) }?
                .map(encoding_named)
                .transpose()?,
            header: match self.header_line {
                0 => Header::Found,
                PX_TABLE_NO_HEADER => Header::Absent,
                line @ 1.. => Header::Line(line as u64),
                line => return Err(error!(Argument, "header_line is {line}, which is no line")),
            },
        })
    }
}
