//! Whether the first row of a table is names or data, judged by the rows after it.

use super::cell::{Notation, is_missing};
use csv::StringRecord;
use rustc_hash::FxHashSet;

/// Words that may name a column, but also stand in for a number.
const PLACEHOLDERS: [&str; 5] = ["unknown", "missing", "undefined", "error", "tbd"];

pub(super) enum FirstRow {
    Names,
    Data,
    /// With a column that shows it, and why.
    Ambiguous(usize, &'static str),
}

/// Whether it could name a column, and is not what a column of numbers may have in place of one: `NA`, `-`, `inf`,
/// `<0.1`, `5%` or `#DIV/0!`.
fn is_word(cell: &str) -> bool {
    let core = cell.trim_matches(|symbol: char| !symbol.is_alphanumeric() && symbol != '_');
    let is_formula_error = cell.starts_with('#') && cell.ends_with(['!', '?']);
    let is_number = core.parse::<f64>().is_ok() || Notation::parse_any(core).is_some();
    ["#", "№", "%"].contains(&cell) || !is_missing(core) && !is_formula_error && !is_number
}

pub(super) fn classify(rows: &[StringRecord]) -> FirstRow {
    let (first, below) = (&rows[0], &rows[1..]);
    let values = |column: usize| below.iter().filter_map(move |row| row.get(column)).filter(|cell| !is_missing(cell));
    let is_numeric = |column: usize| values(column).next().and_then(Notation::parse_any).is_some();
    let (numbers, texts): (Vec<_>, Vec<_>) =
        (0..first.len()).partition(|&column| Notation::parse_any(&first[column]).is_some());
    if below.is_empty() {
        return if numbers.is_empty() { FirstRow::Names } else { FirstRow::Data };
    }
    let recurs = |column: &usize| values(*column).any(|cell| *cell == first[*column]);
    let over_numbers = Vec::from_iter(texts.iter().copied().filter(|&column| is_numeric(column)));
    let word = over_numbers.iter().copied().find(|&column| is_word(&first[column]));
    // A class that the rows below have too.
    let class = texts.iter().copied().filter(|&column| !is_numeric(column)).find(recurs);
    // A data frame leaves the column of its row labels without a name.
    let has_row_labels = first[0].is_empty() && below.iter().all(|row| !row[0].is_empty());
    if has_row_labels && first.iter().skip(1).all(is_word) {
        let labels = below.iter().map(|row| row[0].parse().ok()).collect::<Option<Vec<usize>>>();
        let count_rows = |labels: &[usize]| labels[0] <= 1 && labels.iter().zip(labels[0]..).all(|(&a, b)| a == b);
        if labels.is_some_and(|labels| class.is_none() || count_rows(&labels)) {
            return FirstRow::Names;
        }
    }
    // Unlike classes, the entries of a vocabulary all differ, and one of them may be the column's name.
    let is_vocabulary = |column: usize| below.len() > 1 && FxHashSet::from_iter(values(column)).len() == below.len();
    let is_name = |&column: &usize| {
        is_word(&first[column]) && !PLACEHOLDERS.iter().any(|word| first[column].eq_ignore_ascii_case(word))
    };
    let verdict = match (word, class) {
        (Some(_), Some(column)) if numbers.is_empty() && is_vocabulary(column) && over_numbers.iter().any(is_name) => {
            FirstRow::Names
        }
        (Some(_), None) if numbers.is_empty() => FirstRow::Names,
        (Some(column), None) => FirstRow::Ambiguous(column, "it has both numbers and a word above numbers"),
        (Some(_), Some(column)) => FirstRow::Ambiguous(column, "this text is also in a row below"),
        (None, Some(_)) if !numbers.is_empty() || !over_numbers.is_empty() => FirstRow::Data,
        (None, _) if !over_numbers.is_empty() => FirstRow::Ambiguous(over_numbers[0], "this may be a missing value"),
        (None, _) if numbers.is_empty() => FirstRow::Ambiguous(0, "neither it nor the row below has a number"),
        (None, _) => match label_pattern(rows, &numbers, texts.iter().any(|&column| !first[column].is_empty())) {
            Some(pattern) => FirstRow::Ambiguous(numbers[0], pattern),
            None => FirstRow::Data,
        },
    };
    match verdict {
        FirstRow::Data if has_row_labels => {
            FirstRow::Ambiguous(0, "an empty first cell may head the labels of the rows")
        }
        verdict => verdict,
    }
}

/// What makes the first row's numbers, which are in these columns, look like labels beside those of the other rows.
fn label_pattern(rows: &[StringRecord], columns: &[usize], has_text: bool) -> Option<&'static str> {
    let numbers =
        |row: &StringRecord| Vec::from_iter(columns.iter().filter_map(|&column| Notation::parse_any(row.get(column)?)));
    let first = numbers(&rows[0]);
    let stands_out = |pattern: &dyn Fn(&[f64]) -> bool| {
        pattern(&first) && 2 * rows[1..].iter().filter(|row| pattern(&numbers(row))).count() < rows.len() - 1
    };
    let are_whole = |row: &[f64]| row.iter().all(|number| number.fract() == 0.0);
    let are_years = |row: &[f64]| are_whole(row) && row.iter().all(|number| (1800.0..=2200.0).contains(number));
    // One number says little: 2000 above 3500 is a price.
    let is_near_year = |row: &[f64]| are_whole(row) && row.iter().all(|number| (200.0..20_000.0).contains(number));
    let rise = |row: &[f64]| row.windows(2).all(|pair| pair[0] < pair[1]);
    let count_up = |row: &[f64]| are_whole(row) && row.windows(2).all(|pair| pair[1] - pair[0] == 1.0);
    let are_evenly_spaced = |row: &[f64]| {
        let is_even = |three: &[f64]| {
            let (step, next) = (three[1] - three[0], three[2] - three[1]);
            (next - step).abs() < 1e-6 * step.abs()
        };
        row.windows(3).all(is_even)
    };
    let are_geometric = |row: &[f64]| {
        rise(row) && row.windows(3).all(|three| (three[0] * three[2] / three[1].powi(2) - 1.0).abs() < 1e-6)
    };
    // Rows of numbers alone are data far more often, so they need a longer pattern.
    let is_longer = |len: usize| first.len() > len + usize::from(!has_text);
    if first.len() > 1 && first.len() == rows[0].len() && first[0] == 0.0 && count_up(&first) {
        Some("it counts from 0, as the header of a data frame without names does")
    } else if stands_out(&are_years) && (first.len() > 1 || has_text && stands_out(&is_near_year)) {
        Some("its numbers look like years")
    } else if has_text && is_longer(1) && stands_out(&count_up) || is_longer(2) && stands_out(&are_evenly_spaced) {
        Some("its numbers are evenly spaced")
    } else if has_text && is_longer(2) && stands_out(&are_geometric) {
        Some("its numbers grow by a constant factor")
    } else if has_text && is_longer(1) && rise(&first) && stands_out(&are_whole) {
        Some("it has rising whole numbers above fractions")
    } else if (has_text && is_longer(2) || is_longer(6)) && stands_out(&rise) {
        Some("its numbers rise, unlike those below")
    } else {
        None
    }
}
