//! The text of cells: names, labels, and the words that stand for no value.

use unicode_normalization_alignments::UnicodeNormalization;

/// So much of a cell is looked at, unless it is a label.
const MAX_BYTES: usize = 4096;

const NO_VALUE: &[&str] = &[
    "na", "n/a", "n.a.", "nan", "-nan", "null", "<na>", "\\n", "?", "#n/a", "#nv", "#div/0!",
    "#value!", "#num!", "#ref!", "#name?", "#null!",
];
/// These may well be labels.
const NO_NUMBER: &[&str] = &["none", "nil", "missing", "-", "--", "–", "—", "."];
const TOTALS: &[&str] =
    &["total", "totals", "subtotal", "grandtotal", "sum", "summe", "gesamt", "totale", "totaal"];

#[inline(always)]
fn is_among(words: &[&str], cell: &[u8]) -> bool {
    words.iter().any(|word| word.as_bytes().eq_ignore_ascii_case(cell))
}

pub fn is_no_label(cell: &[u8]) -> bool {
    cell.is_empty() || is_among(NO_VALUE, cell)
}

pub fn is_no_number(cell: &[u8]) -> bool {
    is_no_label(cell) || is_among(NO_NUMBER, cell)
}

pub fn announces_totals(cell: &[u8]) -> bool {
    is_among(TOTALS, name_key(&clean(cell)).trim_end_matches(':').as_bytes())
}

/// Like "12 kg", "$5" or a date.
pub fn begins_like_a_number(cell: &[u8]) -> bool {
    let text = decode_start(cell);
    text.chars().find(|character| character.is_alphanumeric()).is_some_and(char::is_numeric)
}

/// The whole characters among a cell's first bytes.
fn decode_start(cell: &[u8]) -> &str {
    cell[..cell.len().min(MAX_BYTES)].utf8_chunks().next().map_or("", |chunk| chunk.valid())
}

pub fn clean(cell: &[u8]) -> String {
    clean_whole(&cell[..cell.len().min(MAX_BYTES)])
}

/// Composed, and with single spaces between its words.
pub fn clean_whole(cell: &[u8]) -> String {
    let text = cell.utf8_chunks().next().map_or("", |chunk| chunk.valid()).replace("\"\"", "\"");
    let is_gap = |own: char| own.is_whitespace() || own.is_control() || own == '\u{feff}';
    let text = text.split(is_gap).filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ");
    if text.is_ascii() { text } else { text.nfc().map(|(own, _)| own).collect() }
}

fn fold(text: &str) -> String {
    match text.is_ascii() {
        true => text.to_ascii_lowercase(),
        false => {
            let lowercase = text.nfkc().flat_map(|(own, _)| own.to_lowercase());
            lowercase.map(|own| if own == '’' { '\'' } else { own }).collect()
        }
    }
}

/// The same for "Sepal Length", "sepal_length" and "SepalLength".
pub fn name_key(name: &str) -> String {
    let key: String = fold(name).chars().filter(|&own| !" _-.#()[]".contains(own)).collect();
    if key.is_empty() { name.to_owned() } else { key }
}

/// The same for labels that differ in case, in width or by a final period.
pub fn label_key(label: &str) -> String {
    fold(label.strip_suffix('.').unwrap_or(label))
}

/// For a message.
pub fn quote(cell: &[u8]) -> String {
    let text = decode_start(cell);
    let shown = &text[..text.floor_char_boundary(40)];
    format!("{shown:?}{}", if shown.len() < text.len() { "..." } else { "" })
}
