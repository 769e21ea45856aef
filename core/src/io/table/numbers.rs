//! Numbers as programs and as spreadsheets write them. The host's locale plays no part.

use smallvec::SmallVec;

/// One for each number of decimals that [`read_short`] can meet.
const POWERS_OF_TEN: [f64; 11] = [1e0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10];
/// No number is longer, not even the largest without an exponent.
const MAX_BYTES: usize = 1024;

type Ascii = SmallVec<[u8; 64]>;

/// What is known of a column's decimal mark.
#[derive(Clone, Copy, PartialEq)]
pub enum Mark {
    Point,
    Comma,
    /// Each value must show its own.
    Unknown,
    /// The same, but a point is taken for one: the separator is not that of a European spreadsheet.
    LikelyPoint,
}

impl Mark {
    /// For [`read_plain`]. A digit is never taken for a mark.
    pub fn byte(self) -> u8 {
        match self {
            Self::Point | Self::LikelyPoint => b'.',
            Self::Comma => b',',
            Self::Unknown => b'0',
        }
    }
}

/// The finite number without groups that `text` begins with, and its length. It only counts if the
/// cell ends there.
#[inline(always)]
pub fn read_plain(text: &[u8], mark: u8) -> Option<(f64, usize)> {
    let long = || if mark == b'.' { read_with_point(text) } else { read_respelled(text, mark) };
    read_short(text, mark).or_else(long)
}

#[inline(always)]
fn read_with_point(text: &[u8]) -> Option<(f64, usize)> {
    fast_float2::parse_partial(text).ok().filter(|&(value, _)| f64::is_finite(value))
}

/// `fast_float2` knows only the decimal point, so it gets a copy in which that is the only mark.
fn read_respelled(text: &[u8], mark: u8) -> Option<(f64, usize)> {
    let mut copy = [0; 32];
    for (own, &byte) in copy.iter_mut().zip(text) {
        *own = match byte {
            b',' if mark == b',' => b'.',
            b'.' => 0,
            _ => byte,
        };
    }
    read_with_point(&copy)
}

/// A few digits without an exponent, as spreadsheets write them. For those, this is 1.6 times as fast
/// as `fast_float2`. Both operands of the division are exact, so it rounds correctly (Clinger 1990).
#[inline(always)]
fn read_short(text: &[u8], mark: u8) -> Option<(f64, usize)> {
    let is_negative = text.first() == Some(&b'-');
    let unsigned = &text[usize::from(is_negative)..];
    let short = &unsigned[..unsigned.len().min(POWERS_OF_TEN.len())];
    let (mut len, mut mantissa, mut decimals) = (0, 0, 0);
    let whole = take_digits(short, &mut len, &mut mantissa);
    if short.get(len) == Some(&mark) {
        len += 1;
        decimals = take_digits(short, &mut len, &mut mantissa);
    }
    if whole == 0 || len == POWERS_OF_TEN.len() || matches!(short.get(len), Some(b'e' | b'E')) {
        return None;
    }
    let size = mantissa as f64 / POWERS_OF_TEN[decimals];
    let value = f64::from_bits(size.to_bits() | u64::from(is_negative) << 63);
    Some((value, usize::from(is_negative) + len))
}

#[inline(always)]
fn take_digits(text: &[u8], at: &mut usize, value: &mut i64) -> usize {
    let start = *at;
    while let Some(&digit @ b'0'..=b'9') = text.get(*at) {
        *value = *value * 10 + i64::from(digit - b'0');
        *at += 1;
    }
    *at - start
}

/// What a cell means with a decimal point, and with a decimal comma.
#[derive(Clone, Copy)]
pub struct Readings {
    pub point: Option<f64>,
    pub comma: Option<f64>,
}

impl Readings {
    pub fn of(cell: &[u8]) -> Self {
        let ascii = to_ascii(cell).unwrap_or_default();
        let (sign, rest) = match ascii.trim_ascii() {
            [b'-', rest @ ..] | [b'(', rest @ .., b')'] | [rest @ .., b'-'] => (-1.0, rest),
            [b'+', rest @ ..] | rest => (1.0, rest),
        };
        let read = |mark, grouper| read_unsigned(rest, mark, grouper).map(|size| sign * size);
        Self { point: read(b'.', b','), comma: read(b',', b'.') }
    }

    pub fn is_number(self) -> bool {
        self.point.or(self.comma).is_some()
    }

    pub fn under(self, mark: Mark, cell: &[u8]) -> Option<f64> {
        match (mark, self.point, self.comma) {
            (Mark::Point, point, _) => point,
            (Mark::Comma, _, comma) => comma,
            (Mark::LikelyPoint, Some(point), _) if !cell.contains(&b',') => Some(point),
            (_, Some(point), Some(comma)) => (point == comma).then_some(point),
            (_, point, comma) => point.or(comma),
        }
    }
}

/// Every kind of space or apostrophe between thousands becomes a space.
fn to_ascii(cell: &[u8]) -> Option<Ascii> {
    if cell.len() > MAX_BYTES {
        return None;
    }
    let narrow = |character: char| match character {
        '\'' | '’' => Some(b' '),
        '−' | '–' => Some(b'-'),
        '！'..='～' => Some((u32::from(character) - 0xFEE0) as u8),
        _ if character.is_whitespace() => Some(b' '),
        _ => u8::try_from(character).ok(),
    };
    str::from_utf8(cell).ok()?.chars().map(narrow).collect()
}

fn read_unsigned(text: &[u8], mark: u8, grouper: u8) -> Option<f64> {
    let end = text.iter().position(|&byte| byte == mark || byte.eq_ignore_ascii_case(&b'e'));
    let (whole, rest) = text.split_at(end.unwrap_or(text.len()));
    let between = whole.iter().copied().find(|byte| !byte.is_ascii_digit());
    if let Some(between) = between {
        let groups = || whole.split(|&byte| byte == between);
        // Lakhs and crores have groups of two, but the last always has three.
        let is_grouped = (between == grouper || between == b' ')
            && matches!(groups().next()?, [b'1'..=b'9', rest @ ..] if rest.len() < 3)
            && groups().skip(1).all(|group| matches!(group.len(), 2 | 3))
            && groups().next_back()?.len() == 3;
        is_grouped.then_some(())?;
    }
    let mut plain: Ascii = whole.iter().copied().filter(|&byte| Some(byte) != between).collect();
    if rest.contains(&grouper) || !plain.iter().all(u8::is_ascii_digit) {
        return None;
    }
    plain.extend(rest.iter().map(|&byte| if byte == mark { b'.' } else { byte }));
    fast_float2::parse(&plain).ok()
}
