//! CSV files.

use crate::support::*;
use sporecast::ErrorKind;
use sporecast::data::{CsvOptions, Table};

#[test]
fn tables_read_alike_however_they_were_saved() {
    let plain = CsvOptions::new;
    for (text, options) in [
        ("x,y\n1.5,2\n-3,4\n", plain()),
        ("\u{feff}\"X\";\"y \";\r\n\r\n1.5;2.0;\r\n  \r\n-3e0; 4;\r\n;;\r\n", plain()),
        ("y\tnote\tx\r2\t\"a,\nb;\"\t1.5\r4\t\t-3", plain()),
        ("x;y\n1,5;2\n-3;4\n", plain().decimal_comma(true)),
        ("A title\n\nx|y\n1.5|2\nn/a|4\n", plain().skip_lines(1).delimiter(b'|').missing(-3.0)),
    ] {
        let table = Table::parse(text, &options).unwrap();
        assert_values(&table.floats(["x", "y"]).unwrap(), &[1.5, 2.0, -3.0, 4.0]);
        assert_eq!(table.integers("y").unwrap().to_vec::<i64>().unwrap(), [2, 4]);
    }
    let bare = Table::parse("5,b\n6,a\n7,b", &plain()).unwrap();
    let (labels, names) = bare.classes(1).unwrap();
    assert_eq!((values(&labels), names), (vec![1.0, 0.0, 1.0], vec!["a".to_owned(), "b".to_owned()]));
    assert_eq!(Table::parse("0,1\n5,6", &plain().header(false)).unwrap().height(), 2);
}

#[test]
fn a_table_s_errors_name_the_line_the_column_and_the_cause() {
    for (text, words) in [
        ("x,y\r\n\r\n1,2\r\n\r\n3,oops\r\n", "line 5, column 2 (`y`): \"oops\" is not a number"),
        ("x;y\n1,5;2\n", "line 2, column 1 (`x`): \"1,5\" is not a number; set `decimal_comma`"),
        ("x,y\n1,2\n,3\n", "line 3, column 1 (`x`): \"\" marks a missing value"),
        ("x,y\n1,1e99\n", "too large"),
        ("x,y\n1,2\n1,234.5,2\n", "line 3, column 3: the row has 3 cells, but line 1 has 2"),
        ("x,y\n1,2\n3\n", "line 3, column 2: the row has 1 cells"),
        ("x,y,note\n1,2,\"open\n3,4,fine\n", "line 2, column 3: a quote opens here"),
        ("0,1\n5,6\n", "could be names or data; set `header`"),
        ("NA,1\n5,6\n", "line 1, column 1: this row could be"),
        ("x,y\n", "a header and no rows"),
        ("\n\n", "has no rows"),
    ] {
        let outcome = Table::parse(text, &CsvOptions::new()).and_then(|table| table.floats(0..2));
        assert_error(&outcome.unwrap_err(), ErrorKind::Format, words);
    }
}
