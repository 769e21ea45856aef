//! Numbers as programs and as spreadsheets write them. The host's locale plays no part.

use smallvec::SmallVec;

/// Each is exact.
const POWERS_OF_TEN: [f64; 23] = [
    1e0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14, 1e15, 1e16,
    1e17, 1e18, 1e19, 1e20, 1e21, 1e22,
];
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

/// A number of digits, `mark` and an exponent that begins at `start`, and where it ends.
#[inline(always)]
pub fn read_plain(text: &[u8], start: usize, mark: u8) -> Option<(f64, usize)> {
    let is_negative = text.get(start) == Some(&b'-');
    let (mut at, mut mantissa, mut exponent) = (start + usize::from(is_negative), 0, 0);
    let mut digits = take_digits(text, &mut at, &mut mantissa);
    if text.get(at) == Some(&mark) {
        at += 1;
        let decimals = take_digits(text, &mut at, &mut mantissa);
        (digits, exponent) = (digits + decimals, -(decimals as i64));
    }
    if let Some(b'e' | b'E') = text.get(at) {
        let (sign, mut power) = (text.get(at + 1), 0);
        at += 1 + usize::from(matches!(sign, Some(b'-' | b'+')));
        if !(1..=4).contains(&take_digits(text, &mut at, &mut power)) {
            return None;
        }
        exponent += if sign == Some(&b'-') { -(power as i64) } else { power as i64 };
    }
    // With two exact operands, one operation rounds correctly (Clinger 1990).
    match POWERS_OF_TEN.get(exponent.unsigned_abs() as usize) {
        Some(power) if (1..=19).contains(&digits) && mantissa <= 1 << 53 => {
            let whole = mantissa as i64 as f64;
            let size = if exponent > 0 { whole * power } else { whole / power };
            Some((f64::from_bits(size.to_bits() | u64::from(is_negative) << 63), at))
        }
        _ if digits == 0 => None,
        _ => Some((parse(&text[start..at])?, at)),
    }
}

#[inline(always)]
fn take_digits(text: &[u8], at: &mut usize, value: &mut u64) -> usize {
    let start = *at;
    while let Some(&digit @ b'0'..=b'9') = text.get(*at) {
        *value = value.wrapping_mul(10).wrapping_add((digit - b'0').into());
        *at += 1;
    }
    *at - start
}

fn parse(ascii: &[u8]) -> Option<f64> {
    str::from_utf8(ascii).ok()?.parse().ok()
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
    parse(&plain)
}
