//! Printing, and progress bars.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Prints one line of results, and returns from the function if that fails.
macro_rules! say {
    ($($text:tt)*) => {{
        use std::io::Write;
        writeln!(std::io::stdout(), "{}", $crate::terminal::one_line(&format!($($text)*)))?
    }};
}

/// Prints one line to the standard error.
macro_rules! note {
    ($($text:tt)*) => {{
        use std::io::Write;
        let _ = writeln!(std::io::stderr(), "{}", $crate::terminal::one_line(&format!($($text)*)));
    }};
}

pub(crate) use {note, say};

/// Escapes control characters, with which a text from a file could command the terminal. The escapes
/// are those of JSON, so a line of JSON keeps its meaning.
pub fn escaped(text: &str, kept: &[char]) -> String {
    let mut out = String::with_capacity(text.len());
    for own in text.chars() {
        match own {
            _ if !own.is_control() || kept.contains(&own) => out.push(own),
            '\n' => out += "\\n",
            _ => out += &format!("\\u{:04x}", u32::from(own)),
        }
    }
    out
}

pub fn one_line(text: &str) -> String {
    escaped(text, &['\t'])
}

/// Rounds to so many significant digits, and writes no trailing zeros.
pub fn significant(value: f64, digits: usize) -> String {
    let rounded: f64 = format!("{value:.*e}", digits - 1).parse().unwrap_or(value);
    format!("{:?}", rounded + 0.0).trim_end_matches(".0").to_owned()
}

/// A number with its noun, whose plural ends in "s".
pub fn counted(count: impl std::fmt::Display, noun: &str) -> String {
    let count = count.to_string();
    format!("{count} {noun}{}", if count == "1" { "" } else { "s" })
}

pub fn megabytes(bytes: u64) -> String {
    format!("{:.0} MB", bytes as f64 / 1e6)
}

/// A bar that only a terminal shows, and that is erased when it is dropped.
pub fn progress_bar(label: &str, length: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{prefix} {wide_bar} {pos}/{len}, {eta} left {msg}");
    let bar = ProgressBar::new(length as u64).with_finish(ProgressFinish::AndClear);
    bar.with_style(style.expect("the template is valid")).with_prefix(label.to_owned())
}

/// The same for work of unknown length.
pub fn spinner(label: &str) -> ProgressBar {
    let bar = ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear);
    bar.enable_steady_tick(Duration::from_millis(100));
    bar.with_message(label.to_owned())
}
