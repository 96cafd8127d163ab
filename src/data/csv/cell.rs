//! What one cell says: a number in the file's notation, or that its value is missing.

use smallvec::SmallVec;
use std::str::FromStr;

/// Between thousands, whatever the decimal mark is.
const SPACERS: [char; 5] = [' ', '\u{a0}', '\u{202f}', '\'', '’'];

pub(in crate::data) fn is_missing(cell: &str) -> bool {
    ["", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "null", "none", "?"]
        .iter()
        .any(|word| cell.eq_ignore_ascii_case(word))
}

/// How a file writes its numbers.
#[derive(Clone, Copy)]
pub(in crate::data) struct Notation {
    pub decimal_comma: bool,
    /// Whether the other mark is known to separate thousands even where it could be decimal, as in `1,234`.
    has_groups: bool,
}

impl Notation {
    const POINT: Self = Self { decimal_comma: false, has_groups: true };
    const COMMA: Self = Self { decimal_comma: true, has_groups: true };

    /// From the cells that only one decimal mark explains.
    pub(super) fn detect<'a>(cells: impl Iterator<Item = &'a str>, delimiter: u8, decimal_comma: Option<bool>) -> Self {
        let (mut needs_point, mut allows_point, mut needs_comma, mut has_point_groups) = (false, false, false, false);
        for cell in cells.filter(|cell| cell.contains(['.', ','])) {
            match [Self::POINT, Self::COMMA].map(|notation| notation.parse::<f64>(cell).is_some()) {
                [true, false] => needs_point = true,
                [true, true] => allows_point |= cell.contains('.'),
                // Points alone may be those of an address or a version.
                [false, true] if cell.contains(',') => {
                    needs_comma = true;
                    has_point_groups |= cell.contains('.');
                }
                _ => {}
            }
        }
        // Where commas separate the cells, one inside a cell is more often that of a list.
        let suggests_point = needs_point || allows_point && delimiter == b',' && !has_point_groups;
        let decimal_comma = decimal_comma.unwrap_or(needs_comma && !suggests_point);
        let has_groups = if decimal_comma { has_point_groups && !needs_point } else { needs_point && !needs_comma };
        Self { decimal_comma, has_groups }
    }

    /// The finite number that the cell is with either decimal mark.
    pub(super) fn parse_any(cell: &str) -> Option<f64> {
        Self::POINT.parse(cell).or_else(|| Self::COMMA.parse(cell)).filter(|number: &f64| number.is_finite())
    }

    #[inline]
    pub fn parse<T: FromStr>(self, cell: &str) -> Option<T> {
        if !self.decimal_comma
            && let Ok(number) = cell.parse()
        {
            return Some(number);
        }
        str::from_utf8(&self.respelled(cell.trim())?).ok()?.parse().ok()
    }

    /// As Rust would spell it, if it is a number.
    fn respelled(self, cell: &str) -> Option<SmallVec<[u8; 32]>> {
        let (decimal_mark, group_mark) = if self.decimal_comma { (',', '.') } else { ('.', ',') };
        let unsigned = cell.strip_prefix(['-', '−']);
        let mut spelling = SmallVec::from_iter(unsigned.map(|_| b'-'));
        let unsigned = unsigned.unwrap_or(cell);
        let (whole, fraction) = unsigned.split_once(decimal_mark).map_or((unsigned, None), |(a, b)| (a, Some(b)));
        if let Some(mark) = whole.chars().find(|mark| *mark == group_mark || SPACERS.contains(mark)) {
            let (first, rest) = whole.split_once(mark)?;
            let could_be_decimal = mark == group_mark && fraction.is_none() && !rest.contains(mark);
            let is_grouped = (1..=3).contains(&first.len())
                && !first.starts_with('0')
                && rest.split(mark).all(|group| group.len() == 3)
                && whole.chars().all(|digit| digit == mark || digit.is_ascii_digit());
            if !is_grouped || could_be_decimal && !self.has_groups {
                return None;
            }
            spelling.extend(whole.bytes().filter(u8::is_ascii_digit));
        } else {
            spelling.extend_from_slice(whole.as_bytes());
        }
        if let Some(fraction) = fraction {
            spelling.push(b'.');
            spelling.extend_from_slice(fraction.as_bytes());
        }
        Some(spelling)
    }
}
