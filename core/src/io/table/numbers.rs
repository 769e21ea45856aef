//! Numbers as programs and as spreadsheets write them. The host's locale plays no part.

use smallvec::SmallVec;

/// One for each number of decimals that [`read_short`] can meet.
const POWERS_OF_TEN: [u32; 9] =
    [1, 10, 100, 1000, 10_000, 100_000, 1_000_000, 10_000_000, 100_000_000];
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
    match read_short(text, mark) {
        None if mark == b'.' => read_with_point(text),
        None => read_respelled(text, mark),
        short => short,
    }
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

/// Up to seven digits and eight decimals without an exponent, as spreadsheets write them. Both operands
/// of the division are exact, so it rounds correctly (Clinger 1990).
#[inline(always)]
fn read_short(text: &[u8], mark: u8) -> Option<(f64, usize)> {
    let text: &[u8; 32] = text.first_chunk()?;
    let sign = usize::from(text[0] == b'-');
    let (whole, digits) = leading_digits(&text[sign..])?;
    let (mut len, mut fraction, mut decimals) = (sign + digits, 0, 0);
    if text[len] == mark {
        (fraction, decimals) = leading_digits(&text[len + 1..])?;
        len += 1 + decimals;
    }
    if !(1..8).contains(&digits) || matches!(text[len], b'0'..=b'9' | b'e' | b'E') {
        return None;
    }
    let scale = POWERS_OF_TEN[decimals];
    let size =
        (i64::from(whole) * i64::from(scale) + i64::from(fraction)) as f64 / f64::from(scale);
    Some((f64::from_bits(size.to_bits() | (sign as u64) << 63), len))
}

/// The value of up to eight digits, and their number. It has no branch that depends on that number, whose
/// mispredictions take most of the time of `fast_float2` on short cells.
#[inline(always)]
fn leading_digits(text: &[u8]) -> Option<(u32, usize)> {
    const EACH_BYTE: u64 = u64::MAX / 255;
    let bytes = u64::from_le_bytes(*text.first_chunk()?) ^ (EACH_BYTE * u64::from(b'0'));
    let above_nine = (bytes.wrapping_add(EACH_BYTE * (128 - 10)) | bytes) & (EACH_BYTE * 128);
    let count = above_nine.trailing_zeros() / 8;
    // Neighbours are joined three times: into pairs, into fours, and into all eight.
    let ones = bytes.unbounded_shl(64 - 8 * count);
    let pairs = (ones * 10 + (ones >> 8)) & 0x00FF_00FF_00FF_00FF;
    let fours = (pairs * 100 + (pairs >> 16)) & 0x0000_FFFF_0000_FFFF;
    Some(((fours as u32) * 10_000 + (fours >> 32) as u32, count as usize))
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
