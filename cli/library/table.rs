//! Tables in the host's memory.

use std::path::Path;

use super::*;

handle!(Handle, px_table, px_table_free);

/// The options of a table that are texts.
#[derive(Clone, Default)]
pub struct Selection {
    pub target: Option<String>,
    pub columns: Vec<String>,
    pub ignored: Vec<String>,
    pub class_columns: Vec<String>,
    /// With it, the target is not read.
    pub schema: Option<String>,
    pub encoding: Option<String>,
}

pub struct Column {
    pub name: String,
    /// There are none in a column of numbers.
    pub labels: Vec<String>,
    pub is_date: bool,
    pub filled: u64,
    pub unknown: u64,
}

pub struct Table {
    pub rows: usize,
    pub dropped_rows: u64,
    pub columns: Vec<Column>,
    pub target: Column,
    /// A label is the number of its class.
    values: Vec<f64>,
    pub targets: Vec<f64>,
    pub schema: String,
}

impl Table {
    pub fn load(
        device: &Device,
        path: &Path,
        options: px_table_options,
        names: &Selection,
    ) -> Result<Self> {
        let [target, schema, encoding] =
            [&names.target, &names.schema, &names.encoding].map(Strings::new);
        let [columns, ignored, classes] =
            [&names.columns, &names.ignored, &names.class_columns].map(Strings::new);
        let (target, schema, encoding) = (target?, schema?, encoding?);
        let (columns, ignored, classes) = (columns?, ignored?, classes?);
        let options = px_table_options {
            // Before it is centred, a timestamp has too many digits for f32.
            dtype: PX_DTYPE_F64,
            target: target.first_or_null(),
            schema: schema.first_or_null(),
            encoding: encoding.first_or_null(),
            columns: columns.as_ptr(),
            column_count: names.columns.len(),
            ignored: ignored.as_ptr(),
            ignored_count: names.ignored.len(),
            class_columns: classes.as_ptr(),
            class_column_count: names.class_columns.len(),
            ..options
        };
        let [mut values, mut targets] = [MaybeUninit::uninit(); 2];
        let (has_targets, path) = (names.target.is_some(), c_string(path)?);
        let wanted = has_targets.then_some(&mut targets);
        let table = Handle(produce!(px_table_load(
            device.0,
            path.as_ptr(),
            &options,
            Some(&mut values),
            wanted
        ))?);
        // SAFETY: the call has written the tensors that it was asked for.
        let (values, targets) = unsafe {
            (Tensor(values.assume_init()), has_targets.then(|| Tensor(targets.assume_init())))
        };
        let mut summary = blank!(px_table_summary);
        call!(px_table_summarize(table.0, &mut summary))?;
        Ok(Self {
            rows: summary.rows as usize,
            dropped_rows: summary.dropped_rows,
            columns: (0..summary.column_count)
                .map(|index| table.column(index))
                .collect::<Result<_>>()?,
            target: table.column(summary.column_count)?,
            values: device.read(&values)?,
            targets: targets.map_or(Ok(Vec::new()), |own| device.read(&own))?,
            // SAFETY: the text lasts as long as the table.
            schema: unsafe { string(summary.schema) },
        })
    }

    pub fn cell(&self, row: usize, column: usize) -> f64 {
        self.values[row * self.columns.len() + column]
    }
}

impl Handle {
    fn column(&self, index: usize) -> Result<Column> {
        let mut own = blank!(px_column);
        call!(px_table_column(self.0, index, &mut own))?;
        // SAFETY: the texts of a table last as long as it does.
        let text = |pointer| unsafe { string(pointer) };
        let label = |class| produce!(px_table_class_name(self.0, index, class)).map(text);
        Ok(Column {
            name: text(own.name),
            labels: (0..own.class_count).map(label).collect::<Result<_>>()?,
            is_date: own.is_date == 1,
            filled: own.filled,
            unknown: own.unknown,
        })
    }
}
