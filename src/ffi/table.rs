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

/// An immutable description of a file that px_table_load has read, with the names and classes of its
/// columns.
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

/// How to handle a missing value: a PX_MISSING_ constant. A cell is missing if it is empty, or says
/// NA, NaN, null, ?, #N/A or similar. A missing target is never filled in.
pub type px_missing = u32;

/// Loading fails with PX_ERROR_DATA.
pub const PX_MISSING_REFUSE: px_missing = 0;
/// The row is dropped.
pub const PX_MISSING_DROP: px_missing = 1;
/// The cell gets its column's `typical` value: the mean, or the most frequent class.
pub const PX_MISSING_MEAN: px_missing = 2;
/// The cell gets the value of the option `fill`, or -1 in a column of classes.
pub const PX_MISSING_FILL: px_missing = 3;

/// How to handle labels in one column that differ only in letter case, in character width or by a
/// final period: a PX_SIMILAR_ constant.
pub type px_similar_labels = u32;

/// Loading fails with PX_ERROR_DATA. With a schema, a label still matches the one class that is
/// similar to it.
pub const PX_SIMILAR_REFUSE: px_similar_labels = 0;
/// The labels become one class, with the spelling that occurs first.
pub const PX_SIMILAR_MERGE: px_similar_labels = 1;
/// The labels are different classes.
pub const PX_SIMILAR_KEEP: px_similar_labels = 2;

/// How to handle a column of dates, which may include times of day: a PX_DATES_ constant. A date
/// becomes the number of days since 1970 in its local time, so any UTC offset is ignored. Load dates
/// as f64.
pub type px_dates = u32;

/// Loading fails with PX_ERROR_DATA, unless a schema defines the column as dates.
pub const PX_DATES_REFUSE: px_dates = 0;
/// Dates are read. The first rows, or else the schema, must show whether the day or the month comes
/// first in a date such as 03/04/2025.
pub const PX_DATES_DETECT: px_dates = 1;
/// Dates are read with the day first, so 03/04/2025 is in April.
pub const PX_DATES_DAY_FIRST: px_dates = 2;
/// Dates are read with the month first, so 03/04/2025 is in March.
pub const PX_DATES_MONTH_FIRST: px_dates = 3;

/// A `header_line` of px_table_options for a file without a header. The columns are then named
/// "column1", "column2" and so on.
pub const PX_TABLE_NO_HEADER: i64 = -1;

/// The options of px_table_load. A column name in these options matches the column with exactly that
/// name, or else the column whose name differs only in letter case, spaces, brackets or the
/// characters _ - . #.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_table_options {
    pub struct_size: usize,
    /// The dtype of the numbers, which is f32 or f64. Default: PX_DTYPE_F32.
    pub dtype: px_dtype,
    /// How to handle missing values. Default: PX_MISSING_REFUSE.
    pub missing: px_missing,
    /// The value that PX_MISSING_FILL puts in a missing cell. Default: NaN.
    pub fill: f64,
    /// The name of the column to load into `targets`. Default: NULL.
    pub target: *const c_char,
    /// The names of the columns to load into `features`, in this order. If there are none, all
    /// columns are loaded except the target and an unnamed first column. Default: none.
    pub columns: *const *const c_char,
    pub column_count: usize,
    /// The names of the columns to skip. Default: none.
    pub ignored: *const *const c_char,
    pub ignored_count: usize,
    /// The names of columns whose cells are always read as class labels, even numbers and "NA". Any
    /// other column is read as labels if its first rows contain words and no number. Default: none.
    pub class_columns: *const *const c_char,
    pub class_column_count: usize,
    /// The schema of an earlier table, used instead of the column names above. It gives the same
    /// columns, classes and typical values as that table had. The schema's target column is looked
    /// up only if `targets` is requested. Default: NULL.
    pub schema: *const c_char,
    /// The separator between cells: ',', ';', '\t', '|', or ' ' for any number of spaces. A value of
    /// 0 detects it. Default: 0.
    pub separator: u32,
    /// The decimal mark: '.' or ','. The other of the two may appear as a thousands separator. A
    /// value of 0 detects it. Default: 0.
    pub decimal_mark: u32,
    /// The line number of the header, counted from 1, or PX_TABLE_NO_HEADER. A value of 0 detects
    /// it. Default: 0.
    pub header_line: i64,
    /// How to handle labels that are nearly equal. Default: PX_SIMILAR_REFUSE.
    pub similar_labels: px_similar_labels,
    /// Reserved. Must be 0.
    pub reserved: u32,
    /// The file's encoding, as a label of the WHATWG Encoding Standard such as "windows-1251" or
    /// "utf-16le". If it is NULL, a byte-order mark decides, and without one the encoding is
    /// detected. Default: NULL.
    pub encoding: *const c_char,
    /// How to handle columns of dates. Default: PX_DATES_REFUSE.
    pub dates: px_dates,
    /// Whether a feature's label that is not in the schema becomes -1, instead of being an error.
    /// Default: 0.
    pub allow_unknown_labels: px_bool,
}

/// A summary of how px_table_load read a file.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct px_table_summary {
    /// The caller sets this to the size of the struct.
    pub struct_size: usize,
    pub rows: u64,
    /// The number of rows that PX_MISSING_DROP has dropped.
    pub dropped_rows: u64,
    /// The number of feature columns.
    pub column_count: usize,
    pub has_target: px_bool,
    /// The separator that was used, as in px_table_options, but never 0.
    pub separator: u32,
    /// The header line that was used, as in px_table_options, but never 0.
    pub header_line: i64,
    /// The table's schema as JSON, to store with a model and pass to px_table_options later. The
    /// string is valid as long as the table is.
    pub schema: *const c_char,
    /// The name of the encoding in which the file was read, such as "UTF-8". The string is valid as
    /// long as the table is.
    pub encoding: *const c_char,
}

/// The description of one column of a table.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_column {
    /// The caller sets this to the size of the struct.
    pub struct_size: usize,
    /// The column's name in UTF-8. The string is valid as long as the table is.
    pub name: *const c_char,
    /// The number of classes, or 0 for a numeric column.
    pub class_count: usize,
    /// The mean of the column's values, or its most frequent class. It is NaN if the column has
    /// neither.
    pub typical: f64,
    /// The number of missing cells that were filled in.
    pub filled: u64,
    /// The number of cells whose label is not in the schema.
    pub unknown: u64,
    /// Whether the column holds dates.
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

/// Fills `options` with the default values. `size` is `sizeof *options`.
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

/// Loads a CSV or TSV file, which may be gzipped, into new tensors. It detects the encoding, the
/// separator, the decimal mark and the header, and skips a title and empty rows. Fails with
/// PX_ERROR_DATA if a value is missing, unreadable or ambiguous, and the message gives its line and
/// column.
///
/// `features` receives a tensor of shape (rows, columns), in which each label is replaced by the
/// index of its class in sorted order. `targets` receives a tensor of shape (rows), which is i32 if
/// the targets are classes. Free both buffers with px_buffer_free, and `table` with px_table_free.
/// `targets` and `table` may be NULL.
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

/// Frees a table and its strings, but not the tensors that were loaded with it.
#[unsafe(no_mangle)]
pub extern "C" fn px_table_free(table: *mut px_table) -> px_status {
    guard("px_table_free", || handles::free("table", table))
}

/// Returns a summary of how the table's file was read.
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

/// Describes the feature column at `index`. An `index` equal to the number of feature columns
/// selects the target column.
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

/// Returns the UTF-8 label of class `class_index` in the column at `index`, which is counted as in
/// px_table_column. The string is valid as long as the table is.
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
                line => {
                    return Err(error!(
                        Argument,
                        "header_line is {line}, expected a line number, 0 or PX_TABLE_NO_HEADER"
                    ));
                }
            },
        })
    }
}
