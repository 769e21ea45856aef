//! The same table as different programs and people save it.

use super::*;
use crate::files::gzipped;

const CLEAN: &str = "größe,price,kind\n1.5,1200.25,café\n-2,30,tea €\n0.125,4,café\n";

fn clean() -> Table {
    Table {
        names: ["größe", "price", "kind"].map(String::from).into(),
        classes: vec![vec![], vec![], vec!["café".into(), "tea €".into()]],
        features: vec![1.5, 1200.25, -2.0, 30.0, 0.125, 4.0],
        targets: vec![0.0, 1.0, 0.0],
    }
}

/// With the header found by a name, and by the look of the rows alone.
#[track_caller]
fn expect_clean(bytes: impl AsRef<[u8]>) {
    assert_eq!(load(&bytes, targeting(c"kind")).table, clean());
    let features = vec![1.5, 1200.25, 0.0, -2.0, 30.0, 1.0, 0.125, 4.0, 0.0];
    assert_eq!(load(&bytes, options()).table, Table { features, targets: vec![], ..clean() });
}

fn each_line(change: impl Fn(usize, &str) -> String) -> String {
    CLEAN.lines().enumerate().map(|(index, line)| change(index, line) + "\n").collect()
}

#[test]
fn separators_and_decimal_marks() {
    for separator in [",", ";", "\t", "|", ", ", " ; "] {
        expect_clean(CLEAN.replace(',', separator));
        let quoted = |line: &str| format!("\"{}\"", line.replace(',', &format!("\"{separator}\"")));
        expect_clean(each_line(|_, line| quoted(line)));
        expect_clean(each_line(|_, line| quoted(line).replace('.', ",")));
    }
    for separator in [";", "\t"] {
        let german = CLEAN.replace(',', separator).replace('.', ",");
        expect_clean(format!("sep={separator}\r\n{german}"));
        for thousands in ["1200", "1.200", "1 200", "1\u{a0}200", "1\u{202f}200", "1'200"] {
            expect_clean(german.replace("1200", thousands));
        }
    }
    expect_clean(CLEAN.replace("1200.25", "\"1,200.25\""));
    assert_eq!(values("1.0e+00  2.5e+00\n -3  4 \n"), [1.0, 2.5, -3.0, 4.0]);
    assert_eq!(load("# a b\n1 2\n3 4\n", options()).table.names, ["a", "b"]);
    assert_eq!(values("a;b\n1,5;1.234\n2;2.000\n"), [1.5, 1234.0, 2.0, 2000.0]);
    assert_eq!(values("a;b\n1,5;0.5\n2;2.000\n"), [1.5, 0.5, 2.0, 2.0]);
    assert_eq!(values("a,b\n1.234,\"12,34,567\"\n"), [1.234, 1_234_567.0]);
    assert_eq!(values("city\nNew York\nSan José\n"), [0.0, 1.0]);
}

#[test]
fn encodings_and_line_ends() {
    for end in ["\n", "\r\n", "\r", "\r\r\n"] {
        let text = CLEAN.replace('\n', end);
        let marked = format!("\u{feff}{text}");
        expect_clean(text.trim_end());
        expect_clean(&marked);
        expect_clean(gzipped(marked.as_bytes()));
        for to_bytes in [u16::to_le_bytes, u16::to_be_bytes] {
            expect_clean(utf16(&marked, to_bytes));
        }
    }
    let windows: Vec<_> = CLEAN.chars().map(|own| u8::try_from(own).unwrap_or(0x80)).collect();
    expect_clean(windows);
    expect_clean(CLEAN.replacen('é', "e\u{301}", 1).replace('ö', "o\u{308}"));
    expect_clean(CLEAN.replace("tea €", "tea\u{a0}€\0\0") + "\x1a");
}

#[test]
fn what_stands_around_the_table() {
    for above in [
        "Menu\n\n",
        "Menu,,\n,,\n",
        "Menu; as of May\nExported,2024-05-01\n",
        "# from the till, the old one, upstairs\n# 3 rows\n",
        "Measures,,Labels\n",
        "\"Menu\n",
        "2024,,\n",
        "\n  \n",
    ] {
        expect_clean(format!("{above}{CLEAN}"));
    }
    for between in ["\n", ",,\n", "   \n", "\"\",\"\"\n", "# checked\n"] {
        expect_clean(CLEAN.replace('\n', &format!("\n{between}")));
    }
    for units in ["cm,EUR,", "(cm),,", "[cm],[EUR],[-]"] {
        expect_clean(CLEAN.replacen('\n', &format!("\n{units}\n"), 1));
    }
    expect_clean(CLEAN.replace('\n', ",\n"));
    expect_clean(each_line(|_, line| format!(",{line}")));
    expect_clean(each_line(
        |row, line| if row > 0 { format!("{row},{line}") } else { format!(",{line}") },
    ));
    let summary = load(format!("Menu\n\n{}", CLEAN.replace(',', ";")), options()).summary;
    assert_eq!((summary.header_line, summary.separator, summary.rows), (3, b';'.into(), 3));
}

#[test]
fn a_title_has_no_say_in_how_the_rows_are_read() {
    // Most lines are the title's, so they would decide which columns hold numbers.
    let text = format!("{}size,price\n[cm],[EUR]\n1,2\n", "Notes\n".repeat(9));
    let columns = [c"size".as_ptr(), c"price".as_ptr()];
    let named = px_table_options { columns: columns.as_ptr(), column_count: 2, ..options() };
    for header_line in [0, 10] {
        let loaded = load(&text, px_table_options { header_line, ..named });
        assert_eq!((loaded.summary.header_line, loaded.table.features), (10, vec![1.0, 2.0]));
    }
}

#[test]
fn spellings_of_numbers() {
    for minus_two in ["-2.0", "-2.", "-.2e1", "-20E-1", "−2", "(2)", "2-", "－２", " -2 ", "-002"]
    {
        expect_clean(CLEAN.replace("-2", minus_two));
    }
    expect_clean(CLEAN.replace(",30,", ",+3e+1,"));
}

#[test]
fn every_number_is_rounded_correctly() {
    let device = Device::open();
    let mut texts: Vec<_> = [
        "9007199254740993",
        "1e23",
        "4.9e-324",
        "1.7976931348623157e308",
        "-0",
        "18446744073709551617",
    ]
    .map(String::from)
    .into();
    for digits in (0..3000).map(|index| index % 21) {
        let value = device.random_reals(1, -1.0, 1.0)[0] * 10f64.powi(digits as i32 % 7);
        let any = f64::from_bits(device.random_word() & !(1 << 52));
        texts.extend([format!("{value:.digits$}"), format!("{any:.digits$e}")]);
    }
    let expected: Vec<f64> = texts.iter().map(|text| text.parse().unwrap()).collect();
    let text: String = texts.iter().map(|text| format!("{text};\n")).collect();
    expect_same_reals("with points", &values(&text), &expected);
    expect_same_reals("with commas", &values(text.replace('.', ",")), &expected);
}

#[test]
fn quotes_hold_anything() {
    let text = "\"a,\r\nb\",n\n\"say \"\"hi\"\"\",1\n5\" nail,2\n\"x\" y,3\n \"p;q\" ,4\n";
    let table = load(text, options()).table;
    assert_eq!(table.names, ["a, b", "n"]);
    assert_eq!(table.classes[0], ["\"x\" y", "5\" nail", "p;q", "say \"hi\""]);
    assert_eq!(table.features, [3.0, 1.0, 1.0, 2.0, 0.0, 3.0, 2.0, 4.0]);
}

fn expect_one_row() {
    for text in ["1.5,2", "\u{feff}1.5,2\n", "a,b\n1.5,2\n"] {
        assert_eq!(values(text), [1.5, 2.0]);
    }
}

#[test]
fn one_row_after_a_mark_or_a_header() {
    expect_one_row();
    let loaded = load("1.5,2", options());
    assert_eq!(loaded.summary.header_line, PX_TABLE_NO_HEADER);
    assert_eq!(loaded.table.names, ["column1", "column2"]);
}

#[test]
fn the_hosts_locale_plays_no_part() {
    // SAFETY: only this thread's locale changes, and is restored before the new one is freed.
    unsafe {
        let german = libc::newlocale(libc::LC_ALL_MASK, c"de_DE.UTF-8".as_ptr(), null_mut());
        if german.is_null() {
            assert!(std::env::var_os("CI").is_none(), "the locale de_DE.UTF-8 is missing");
            return note_skipped("reading in a German locale, which is not installed");
        }
        let previous = libc::uselocale(german);
        assert_eq!(libc::strtod(c"1,5".as_ptr(), null_mut()), 1.5);
        expect_one_row();
        libc::uselocale(previous);
        libc::freelocale(german);
    }
}
