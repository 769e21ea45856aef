//! Dates and times in cells, as days since 1970.

use chrono::{Datelike, NaiveDate, NaiveTime, Timelike};

use super::sample::Record;
use super::words::is_no_number;
use crate::base::named_enum;

named_enum! {
    pub enum Dates { Refuse = "refuse", Detect = "detect", DayFirst = "day_first", MonthFirst = "month_first" }
}

/// Those that have one reading. Where the year comes last, it is tried with four digits and then with two.
const PLAIN: [&str; 7] =
    ["%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d %B %Y", "%d-%B-%Y", "%B %d, %Y"];
const DAY_FIRST: [&str; 2] = ["%d/%m/%Y", "%d-%m-%Y"];
const MONTH_FIRST: [&str; 2] = ["%m/%d/%Y", "%m-%d-%Y"];
const TIMES: [&str; 4] = ["%I:%M:%S%.f %p", "%I:%M %p", "%H:%M:%S%.f", "%H:%M"];
const SECONDS_IN_DAY: f64 = 86_400.0;

/// What a cell means with the day first, and with the month first.
pub fn readings(cell: &[u8]) -> [Option<f64>; 2] {
    let text = str::from_utf8(cell).unwrap_or_default();
    let read = |formats: &[&str]| formats.iter().find_map(|format| parse(text, format));
    read(&PLAIN).map_or_else(|| [read(&DAY_FIRST), read(&MONTH_FIRST)], |days| [Some(days); 2])
}

/// Where the order is not known, both readings must agree.
pub fn read(cell: &[u8], order: Dates) -> Option<f64> {
    let [day_first, month_first] = readings(cell);
    match order {
        Dates::DayFirst => day_first,
        Dates::MonthFirst => month_first,
        _ => day_first.filter(|_| day_first == month_first),
    }
}

fn parse(text: &str, format: &str) -> Option<f64> {
    let (mut date, mut rest) = NaiveDate::parse_and_remainder(text, format).ok()?;
    if date.year() < 1000 {
        // "1.2.3" is a version, so a short year needs both of its digits.
        let digits =
            text[..text.len() - rest.len()].bytes().rev().take_while(u8::is_ascii_digit).count();
        let short = format.strip_suffix("%Y").filter(|_| digits == 2)?.to_owned() + "%y";
        (date, rest) = NaiveDate::parse_and_remainder(text, &short).ok()?;
    }
    let days = f64::from(date.to_epoch_days());
    if rest.is_empty() {
        return Some(days);
    }
    let clock = rest.strip_prefix(['T', ' ', ','])?.trim_start();
    let (time, zone) =
        TIMES.iter().find_map(|own| NaiveTime::parse_and_remainder(clock, own).ok())?;
    let is_offset = |digits: &str| digits.bytes().all(|byte| byte.is_ascii_digit() || byte == b':');
    let zone = zone.trim_start();
    (matches!(zone, "" | "Z" | "UTC") || zone.strip_prefix(['+', '-']).is_some_and(is_offset))
        .then(|| days + f64::from(time.num_seconds_from_midnight()) / SECONDS_IN_DAY)
}

pub fn holds_dates(rows: &[Record], field: usize) -> bool {
    let cells = || rows.iter().map(|row| row.field(field)).filter(|cell| !is_no_number(cell));
    2 * cells().filter(|cell| readings(cell) != [None; 2]).count() > cells().count()
}

/// By the first cell that can be read in one way only.
pub fn shown_order(rows: &[Record], field: usize) -> Option<Dates> {
    rows.iter().find_map(|row| match readings(row.field(field)) {
        [Some(_), None] => Some(Dates::DayFirst),
        [None, Some(_)] => Some(Dates::MonthFirst),
        _ => None,
    })
}
