//! The options: columns, classes, missing values and schemas.

use super::*;

const GAPS: &str = "x,colour,y\n1,red,a\n,blue,b\n5,NA,a\nn/a,red,b\n6\n";

#[test]
fn columns_by_name() {
    let text = "id,Bill Length (mm),zip,mass,MASS\nx1,1,10115,2,3\nx2,4,1067.0,5,6\n";
    let (columns, zip) =
        ([c"MASS", c"bill_length_mm", c"zip"].map(CStr::as_ptr), [c"ZIP".as_ptr()]);
    let chosen = px_table_options {
        columns: columns.as_ptr(),
        column_count: 3,
        class_columns: zip.as_ptr(),
        class_column_count: 1,
        dtype: PX_DTYPE_F32,
        ..targeting(c"mass")
    };
    let Loaded { table, dtypes, .. } = load(text, chosen);
    assert_eq!(table.names, ["MASS", "Bill Length (mm)", "zip", "mass"]);
    assert_eq!(table.classes[2], ["1067", "10115"]);
    assert_eq!(
        (table.features, table.targets),
        (vec![3.0, 1.0, 1.0, 6.0, 4.0, 0.0], vec![2.0, 5.0])
    );
    assert_eq!(dtypes, [PX_DTYPE_F32; 2]);

    let without_zip =
        px_table_options { ignored: zip.as_ptr(), ignored_count: 1, ..targeting(c"id") };
    let Loaded { table, dtypes, .. } = load(text, without_zip);
    assert_eq!(table.names, ["Bill Length (mm)", "mass", "MASS", "id"]);
    assert_eq!(dtypes, [PX_DTYPE_F64, PX_DTYPE_I32]);

    expect_fault(text, targeting(c"Mass"), PX_ERROR_FORMAT, &["columns 4 and 5", "both"]);
    expect_fault(text, targeting(c"wing"), PX_ERROR_NOT_FOUND, &["\"wing\"", "line 1", "\"zip\""]);
    let twice = px_table_options { target: zip[0], ..chosen };
    expect_fault(text, twice, PX_ERROR_ARGUMENT, &["\"zip\" is asked for twice"]);
    assert_eq!(load("land,2019,2020\nChad,1,2\n", targeting(c"land")).table.features, [1.0, 2.0]);
    assert_eq!(load("y\n1\n2\n", targeting(c"y")).table.targets, [1.0, 2.0]);
}

#[test]
fn missing_values_are_filled_or_dropped_on_request() {
    let with = |missing, options| px_table_options { missing, fill: -9.0, ..options };
    let Loaded { table, filled, .. } = load(GAPS, with(PX_MISSING_MEAN, options()));
    let rows = [[1, 1, 0], [4, 0, 1], [5, 1, 0], [4, 1, 1], [6, 1, 0]];
    assert_eq!(
        (table.features, filled),
        (rows.concat().into_iter().map(f64::from).collect(), vec![2, 2, 1])
    );
    let rows = [[1, 1, 0], [-9, 0, 1], [5, -1, 0], [-9, 1, 1], [6, -1, -1]];
    let filled = load(GAPS, with(PX_MISSING_FILL, options())).table.features;
    assert!(filled.into_iter().eq(rows.concat().into_iter().map(f64::from)));

    let Loaded { table, summary, .. } = load(GAPS, with(PX_MISSING_DROP, targeting(c"y")));
    assert_eq!((summary.rows, summary.dropped_rows, table.features), (1, 4, vec![1.0, 0.0]));
    assert_eq!(table.classes, [vec![], vec!["red"], vec!["a"]]);

    let words = ["line 6, column 3", "a target is never filled"];
    expect_fault(GAPS, with(PX_MISSING_MEAN, targeting(c"y")), PX_ERROR_DATA, &words);
    expect_fault(
        "a,b\n1,\n",
        with(PX_MISSING_MEAN, options()),
        PX_ERROR_DATA,
        &["\"b\"", "no mean"],
    );
    expect_fault(
        "a,b\n1,\n",
        with(PX_MISSING_DROP, options()),
        PX_ERROR_DATA,
        &["all 1 rows were dropped"],
    );
    expect_fault("a\n1\nmuch\n", with(PX_MISSING_FILL, options()), PX_ERROR_DATA, &["\"much\""]);
}

#[test]
fn labels_that_are_nearly_the_same() {
    let text = "n,c\n1,Red\n2,red\n3,RED.\n4,Ｒｅｄ\n5,None\n";
    let words =
        ["line 3, column 2", "\"red\" is nearly the same as \"Red\" on line 2", "similar_labels"];
    expect_fault(text, options(), PX_ERROR_DATA, &words);
    let classes = |similar_labels| {
        load(text, px_table_options { similar_labels, ..options() }).table.classes.remove(1)
    };
    assert_eq!(classes(PX_SIMILAR_MERGE), ["None", "Red"]);
    assert_eq!(classes(PX_SIMILAR_KEEP), ["None", "RED.", "Red", "red", "Ｒｅｄ"]);

    let land = [c"land".as_ptr()];
    let literal =
        px_table_options { class_columns: land.as_ptr(), class_column_count: 1, ..options() };
    assert_eq!(load("land\nNA\nDE\n", literal).table.classes, [["DE", "NA"]]);
}

#[test]
fn a_schema_reads_another_file_to_the_same_numbers() {
    let first = load("x,colour,y\n1,red,no\n2,blue,yes\n6,red,no\n3,teal,no\n", targeting(c"y"));
    let like =
        px_table_options { schema: first.schema.as_ptr(), missing: PX_MISSING_MEAN, ..options() };
    let second = load("Colour;remark;X\nTEAL;fine;7,5\n;;8\nblue;;\n", like);
    let features = vec![7.5, 2.0, 8.0, 1.0, 3.0, 0.0];
    assert_eq!(second.table, Table { features, targets: vec![], ..first.table.clone() });
    assert_eq!(second.schema, first.schema);
    let scored = load_on(&Device::open(), b"y,x,colour\nyes,1,red\n", like, true);
    assert_eq!(scored.unwrap().table.targets, [1.0]);

    let words = ["line 3, column 2", "\"pink\" is not among the 3", "\"blue\", \"red\", \"teal\""];
    expect_fault("x,colour\n1,red\n2,pink\n", like, PX_ERROR_DATA, &words);
    expect_fault("x\n1\n", like, PX_ERROR_NOT_FOUND, &["\"colour\""]);
    let named = px_table_options { target: c"y".as_ptr(), ..like };
    expect_fault("x\n1\n", named, PX_ERROR_ARGUMENT, &["schema already selects the columns"]);
    let cut = px_table_options { schema: c"{\"columns\": [".as_ptr(), ..like };
    expect_fault("x\n1\n", cut, PX_ERROR_ARGUMENT, &["the schema is damaged"]);
}

#[test]
fn options_settle_what_is_ambiguous() {
    let read = |text: &str, options| load(text, options).table.features;
    let marked = |mark: u8| px_table_options { decimal_mark: mark.into(), ..options() };
    let headed = |header_line| px_table_options { header_line, ..options() };
    for text in ["a;b\n1.234;5\n", "a\tb\n1.234\t5\n"] {
        let words = ["line 2, column 1", "1.234 with a decimal point and 1234", "decimal_mark"];
        expect_fault(text, options(), PX_ERROR_DATA, &words);
        assert_eq!(
            [read(text, marked(b'.')), read(text, marked(b','))],
            [[1.234, 5.0], [1234.0, 5.0]]
        );
    }
    expect_fault("a,b\n\"1,234\",5\n", options(), PX_ERROR_DATA, &["decimal_mark"]);

    let text = "0,1,2\n7,3,5\n";
    expect_fault(text, options(), PX_ERROR_FORMAT, &["line 1", "header of numbers"]);
    assert_eq!([read(text, headed(1)).len(), read(text, headed(PX_TABLE_NO_HEADER)).len()], [3, 6]);
    let text = "left,right\na,b\n1,2\n3,4\n";
    expect_fault(text, options(), PX_ERROR_FORMAT, &["lines 1 and 2", "header_line"]);
    assert_eq!(load(text, headed(2)).table.names, ["a", "b"]);
    let text = "x\n1,5\n2,5\n";
    expect_fault(text, options(), PX_ERROR_FORMAT, &["line 1 is neither", "separator"]);
    assert_eq!(read(text, px_table_options { separator: b';'.into(), ..options() }), [1.5, 2.5]);
}

#[test]
fn bad_arguments() {
    let plain = options();
    for (options, status, cause) in [
        (px_table_options { dtype: PX_DTYPE_I32, ..plain }, PX_ERROR_DTYPE, "dtype is i32"),
        (px_table_options { missing: 4, ..plain }, PX_ERROR_ARGUMENT, "missing is 4"),
        (px_table_options { separator: 34, ..plain }, PX_ERROR_ARGUMENT, "separator is 34"),
        (px_table_options { decimal_mark: 300, ..plain }, PX_ERROR_ARGUMENT, "decimal_mark is 300"),
        (px_table_options { header_line: -2, ..plain }, PX_ERROR_ARGUMENT, "header_line is -2"),
        (px_table_options { header_line: i64::MAX, ..plain }, PX_ERROR_FORMAT, "no text from line"),
        (px_table_options { column_count: 1, ..plain }, PX_ERROR_ARGUMENT, "columns is NULL"),
        (px_table_options { reserved: 1, ..plain }, PX_ERROR_ARGUMENT, "reserved"),
    ] {
        expect_fault("a\n1\n", options, status, &[cause]);
    }
    let untargeted = load_on(&Device::open(), b"a\n1\n", plain, true);
    refused(untargeted.unwrap_err(), PX_ERROR_ARGUMENT, &["no target"]);
    let mut out = MaybeUninit::uninit();
    refused(px_table_class_name(null_mut(), 0, 0, Some(&mut out)), PX_ERROR_ARGUMENT, &["table"]);
}

#[test]
fn a_name_that_cleaning_changes_twice_is_still_found() {
    let long = format!("x{}", "ä".repeat(3000));
    for (name, expected) in [(&b"\"a\"\"\"\"\""[..], "a\"\""), (long.as_bytes(), &long[..4095])] {
        let text = [name, b",b\n1,2\n"].concat();
        let Loaded { table, schema, .. } = load(&text, options());
        assert_eq!(table.names, [expected, "b"]);
        let known = px_table_options { schema: schema.as_ptr(), ..options() };
        assert_eq!(load(&text, known).table, table);
    }
}
