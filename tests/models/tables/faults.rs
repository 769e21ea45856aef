//! What cannot be read is named, with its line and column.

use super::*;

#[test]
fn a_bad_cell_in_any_row() {
    for (cell, cause) in [
        ("", "the value is missing"),
        ("NaN", "\"NaN\" stands for a missing value"),
        ("#DIV/0!", "stands for a missing value"),
        ("-", "stands for a missing value"),
        ("inf", "\"inf\" is not a finite number"),
        ("about 3", "is not a finite number"),
        ("3 kg", "is not a finite number"),
        ("12%", "is not a finite number"),
        ("1e", "is not a finite number"),
        ("1.2.3", "is not a finite number"),
        ("10²", "is not a finite number"),
        ("1e39", "too large for f32"),
        ("\"2,5\"", "has a decimal comma, but the column has decimal points"),
    ] {
        for bad in 0..4 {
            let row = |row| format!("{row},{}\r\n", if row == bad { cell } else { "0.5" });
            let text = format!("Title\r\n\r\na,b\r\n{}", (0..4).map(row).collect::<String>());
            let place = format!("line {}, column 2 (\"b\")", 4 + bad);
            expect_fault(text, defaults(px_table_options_init), PX_ERROR_DATA, &[&place, cause]);
        }
    }
}

#[test]
fn a_first_row_with_missing_numbers_is_not_lost_as_a_header() {
    for text in ["red,NA\nblue,2\nred,4\n", "red,big,\nblue,big,2\nred,small,4\n"] {
        expect_fault(text, options(), PX_ERROR_FORMAT, &["line 1 could be the header"]);
    }
    assert_eq!(values(",colour\n0,red\n1,blue\n"), [1.0, 0.0]);
}

#[test]
fn what_is_nearly_numbers_does_not_become_classes() {
    for cells in [["3 kg", "4 kg"], ["$3", "$4"], ["2024-01-31", "2024-02-01"], ["unknown", "4"]] {
        let text = format!("n,m\n1,{0}\n2,{0}\n3,{1}\n", cells[0], cells[1]);
        expect_fault(text, options(), PX_ERROR_DATA, &["line 2, column 2", "read as classes"]);
    }
    expect_fault("about 1,2,3\n4,5,6\n7,8,9\n", options(), PX_ERROR_FORMAT, &["line 1 is neither"]);
}

#[test]
fn rows_that_are_no_samples() {
    let faults = |text: &str, status, words: &[&str]| expect_fault(text, options(), status, words);
    faults("a,b\n1,2\n3,4,5\n6,7\n", PX_ERROR_FORMAT, &["line 3", "3 fields, expected 2"]);
    faults("a,b\n1,2\n3,4\n5", PX_ERROR_DATA, &["line 4, column 2", "ends after 1 of 2"]);
    faults("a,b\n1,2\na,b\n3,4\n5,6\n", PX_ERROR_DATA, &["line 3, column 1", "\"a\""]);
    faults("a,b\n1,x\n2,\"y\n3,z\n", PX_ERROR_FORMAT, &["line 3, column 2", "quote"]);
    faults("a,b\n1,x\n2,\"y\n3,\"z\"\n", PX_ERROR_FORMAT, &["line 3, column 2", "quote"]);
    faults("a,b\n1,\"x\ny\r\nz\"\n,w\n", PX_ERROR_DATA, &["line 5, column 1"]);
    faults("a,b\n1,2\n3,4\nTotal,6\n", PX_ERROR_DATA, &["line 4", "totals"]);
    faults("a,b\nx,2\ny,4\nGrand total:,6\n", PX_ERROR_DATA, &["line 4", "totals"]);
    assert_eq!(values("a,b\nx,2\ny,4\nTotal,3\n").len(), 6);
}

#[test]
fn files_that_are_no_tables() {
    let faults = |bytes: &[u8], status, cause| expect_fault(bytes, options(), status, &[cause]);
    faults(b"", PX_ERROR_FORMAT, "empty");
    faults(b"\n,,\n", PX_ERROR_FORMAT, "no text");
    faults(b"a,b\n", PX_ERROR_DATA, "no rows");
    faults(b"a,a\n1,2\n", PX_ERROR_FORMAT, "both named \"a\"");
    faults(b"PK\x03\x04....", PX_ERROR_FORMAT, "expected a table saved as CSV");
    faults(b"\xFF\xFE\0\0a\0\0\0", PX_ERROR_FORMAT, "UTF-32");
    faults(b"\xFF\xFEa\0\n", PX_ERROR_FORMAT, "not valid UTF-16LE at byte 4");
    faults(b"\xFF\xFEa\0\0\xD8a\0", PX_ERROR_FORMAT, "not valid UTF-16LE at byte 4");
    let packed = crate::files::gzipped(b"a,b\n1,2\n");
    faults(&packed[..packed.len() - 3], PX_ERROR_FORMAT, "truncated");
}

#[test]
fn any_text_is_a_table_or_a_clear_error() {
    let device = Device::open();
    let parts: Vec<_> =
        "1~23~,~,~;~.~\n~\n~\r~\"~ ~\t~a~-~e~#~é~NA~(~)~\0~sep=".split('~').collect();
    let mut tables = 0;
    for round in 0..3000 {
        let part = |_| parts[device.random_word() as usize % parts.len()];
        let text: String = (0..round % 40).map(part).collect();
        let options = px_table_options { missing: round % 4, ..options() };
        match load_on(&device, text.as_bytes(), options, false) {
            Ok(_) => tables += 1,
            Err(status) => assert_ne!(status, PX_ERROR_INTERNAL, "{text:?}: {}", last_error()),
        }
    }
    assert!(tables > 300, "only {tables} were tables");
}
