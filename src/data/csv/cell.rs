//! What one cell says: a number in its column's notation, or that its value is missing.

use smallvec::SmallVec;
use std::str::FromStr;

/// Between thousands, whatever the decimal mark is.
const SPACERS: [char; 5] = [' ', '\u{a0}', '\u{202f}', '\'', '’'];

pub(in crate::data) fn is_missing(cell: &str) -> bool {
    ["", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "null", "none", "?"]
        .iter()
        .any(|word| cell.eq_ignore_ascii_case(word))
}

/// What the cells of a column, or of a whole file, show about the decimal mark.
#[derive(Clone, Copy, Default)]
pub(super) struct Marks {
    /// `1.5`
    point: bool,
    /// `1,5`, which may also be a list.
    comma: bool,
    /// `1.234`
    point_or_group: bool,
    /// `1,234.5` or `1,234,567`
    comma_groups: bool,
    /// `1.234,5`. Points alone may be those of an address or a version.
    point_groups: bool,
}

impl Marks {
    pub fn note(&mut self, cell: &str) {
        if !cell.contains(['.', ',']) {
            return;
        }
        let (has_point, has_comma) = (cell.contains('.'), cell.contains(','));
        match [Notation::POINT, Notation::COMMA].map(|notation| notation.parse::<f64>(cell).is_some()) {
            [true, false] => (self.point, self.comma_groups) = (true, self.comma_groups || has_comma),
            [true, true] => self.point_or_group |= has_point,
            [false, true] if has_comma => (self.comma, self.point_groups) = (true, self.point_groups || has_point),
            _ => {}
        }
    }

    pub fn is_conclusive(&self) -> bool {
        self.point || self.comma
    }

    fn union(self, other: &Self) -> Self {
        Self {
            point: self.point || other.point,
            comma: self.comma || other.comma,
            point_or_group: self.point_or_group || other.point_or_group,
            comma_groups: self.comma_groups || other.comma_groups,
            point_groups: self.point_groups || other.point_groups,
        }
    }
}

/// How a column writes its numbers.
#[derive(Clone, Copy)]
pub(in crate::data) struct Notation {
    pub decimal_comma: bool,
    /// Whether the other mark is known to separate thousands even where it could be decimal, as in `1,234`.
    has_groups: bool,
    /// Whether `0.5` is a number despite the decimal comma, which only other columns suggest.
    allows_point: bool,
    /// Whether `1.234` could be either number.
    is_point_ambiguous: bool,
}

impl Notation {
    const POINT: Self = Self { decimal_comma: false, has_groups: true, allows_point: false, is_point_ambiguous: false };
    const COMMA: Self = Self { decimal_comma: true, ..Self::POINT };

    /// One for each column. Its own cells count for more than those of others, which may be lists, dates or versions.
    pub(super) fn detect(columns: &[Marks], delimiter: u8, decimal_comma: Option<bool>) -> Vec<Self> {
        let file = columns.iter().fold(Marks::default(), Marks::union);
        let suggests_point = file.point || file.point_or_group && delimiter != b';' && !file.point_groups;
        let notation = |column: &Marks| match decimal_comma {
            Some(true) => Self { has_groups: !column.point, ..Self::COMMA },
            Some(false) => Self { has_groups: !column.comma, ..Self::POINT },
            // Where commas separate the cells, one inside a cell is more often that of a list.
            None if file.comma && !suggests_point && (delimiter != b',' || column.comma || file.point_groups) => Self {
                has_groups: file.point_groups,
                allows_point: !column.comma,
                is_point_ambiguous: delimiter == b';' && !file.point_groups,
                ..Self::COMMA
            },
            None => {
                let others_show_groups = !file.comma && (file.comma_groups || file.point && delimiter == b',');
                Self {
                    has_groups: column.point && !column.comma || others_show_groups,
                    is_point_ambiguous: delimiter == b';' && !column.point && (file.comma || !file.point),
                    ..Self::POINT
                }
            }
        };
        columns.iter().map(notation).collect()
    }

    /// Whether the cell is refused because its point could be decimal or separate thousands.
    #[inline]
    pub fn is_ambiguous(self, cell: &str) -> bool {
        self.is_point_ambiguous && cell.contains('.') && !cell.contains(',') && Self::COMMA.parse::<f64>(cell).is_some()
    }

    /// The finite number that the cell is with either decimal mark.
    pub(super) fn parse_any(cell: &str) -> Option<f64> {
        Self::POINT.parse(cell).or_else(|| Self::COMMA.parse(cell)).filter(|number: &f64| number.is_finite())
    }

    #[inline]
    pub fn parse<T: FromStr>(self, cell: &str) -> Option<T> {
        if self.is_ambiguous(cell) {
            return None;
        }
        if !self.decimal_comma
            && let Ok(number) = cell.parse()
        {
            return Some(number);
        }
        match self.respelled(cell.trim()) {
            Some(spelling) => str::from_utf8(&spelling).ok()?.parse().ok(),
            None if self.allows_point => cell.trim().parse().ok(),
            None => None,
        }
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
