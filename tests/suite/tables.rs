//! CSV files.

use crate::support::*;
use sporecast::ErrorKind;
use sporecast::data::{CsvOptions, Table};
use sporecast::prelude::*;

#[test]
fn tables_read_alike_however_they_were_saved() {
    let plain = CsvOptions::new;
    for (text, options) in [
        ("x,y\n1.5,2\n-3,4\n", plain()),
        ("\u{feff}\"X\";\"y \";\r\n\r\n1.5;2.0;\r\n  \r\n-3e0; 4;\r\n;;\r\n", plain()),
        ("y\tnote\tx\r2\t\"a,\nb;\"\t1.5\r4\t\t-3", plain()),
        ("x;y\n1,500;2\n-3;4\n", plain().decimal_comma(true)),
        ("x;y\n1,5;2\n−3;4\n", plain()),
        ("x,y\n\"1,5\",2\n-3,4\n", plain()),
        ("x,y\r\r\n1.5,2\r\r\n-3,4\r\r\n", plain()),
        ("sep=;\nx;y\n1.5;2\n-3;4\n", plain()),
        ("Sales, by month\n\nx;y\n1.5;2\n-3;4\n", plain()),
        ("A title,\n,\nx,y\n1.5,2\n-3,4\n", plain()),
        ("x,y\n1.5,2\n#N/A,4\n", plain().missing(-3.0)),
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
        ("x,y\r\r1,2\r\"3\r\",4\r5,oops", "line 6, column 2"),
        ("x;y\n1,500;2\n", "line 2, column 1 (`x`): \"1,500\" is not a number; set `decimal_comma`"),
        ("x;y\n1,5;2.5\n", "line 2, column 1 (`x`): \"1,5\" is not a number; set `decimal_comma`"),
        ("x;y\n1,5;2.500\n", "column 2 (`y`): \"2.500\" has a point that could be decimal"),
        ("Kapitel;Preis\n1.1;1,659\n1.2;1,729\n", "\"1,659\" is not a number; set `decimal_comma`"),
        ("Tag\tDichte\n30.01\t1,234\n", "\"1,234\" is not a number; set `decimal_comma`"),
        ("price,tags\n\"1,234\",\"1,2\"\n", "\"1,234\" is not a number; set `decimal_comma`"),
        ("id;Einwohner\n1;12.500\n2;980\n3;1.234\n", "could be decimal; set `decimal_comma`"),
        ("12 345\n13 346\n", "cells or thousands; set `delimiter`"),
        ("x y\n12 345\n13 346\n", "cells or thousands; set `delimiter`"),
        ("x,y,note\n1,2,fine\n3,4,\"open", "line 3, column 3: a quote opens here"),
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

fn parse(text: &str) -> Result<Table> {
    Table::parse(text, &CsvOptions::new())
}

#[test]
fn a_first_row_that_could_be_either_is_an_error_that_says_why() {
    for (text, reason) in [
        ("country,2019,2020\nFrance,67.2,67.4\nPeru,32.5,33\n", "look like years"),
        ("country,2020\nFrance,67\nPeru,33\n", "look like years"),
        ("2020,2010\n67,65\n33,29\n", "look like years"),
        ("country,2019,2020\nMalta,2100,1950\nPeru,1900,2000\n", "evenly spaced"),
        ("sample,0.1,0.2,0.3\na,5,1,4\nb,2,7,3\n", "evenly spaced"),
        ("400,410,420,430\n0.2,0.5,0.1,0.3\n", "evenly spaced"),
        ("size,10,50\na,1.5,2.5\nb,0.5,4.5\n", "whole numbers above fractions"),
        ("dose,1,5,20\na,9,3,4\nb,8,7,1\n", "its numbers rise"),
        ("id,2019,2020\n1,5,6\n", "both numbers and a word"),
        ("setosa,NA\nvirginica,1.5\n", "may be a missing value"),
        ("setosa,\nvirginica,1.5\n", "may be a missing value"),
        ("setosa,#DIV/0!,-,<0.1,inf\nvirginica,1,2,3,4\n", "may be a missing value"),
        ("setosa,unknown\nsetosa,1.5\n", "also in a row below"),
        ("setosa,unknown\nvirginica,2\nsetosa,1.5\n", "also in a row below"),
        (",0\nalice,1.5\nbob,2.5\n", "an empty first cell"),
        (",setosa\n1.5,virginica\n2.5,setosa\n", "an empty first cell"),
        (",0,1,2\na,0.5,0.2,0.9\n", "an empty first cell"),
        (",2019\nFrance,5.5\n", "an empty first cell"),
        ("model,128,256,512\na,10,21,45\n", "a constant factor"),
        ("country,2019\nFrance,5.5\n", "look like years"),
        ("country,2019\nFrance,67000000\n", "look like years"),
        ("a.jpg,,\nb.jpg,unknown,n/a\nc.jpg,1,2\n", "may be a missing value"),
        ("a,b\nc,d\n", "nor the row below has a number"),
    ] {
        let error = parse(text).expect_err(text);
        assert_error(&error, ErrorKind::Format, "could be names or data; set `header`");
        assert_error(&error, ErrorKind::Format, reason);
        let heights =
            [true, false].map(|header| Table::parse(text, &CsvOptions::new().header(header)).unwrap().height());
        assert_eq!(heights, [text.lines().count() - 1, text.lines().count()]);
    }
}

#[test]
fn a_first_row_that_the_others_explain_needs_no_option() -> Result<()> {
    for (text, has_names) in [
        ("setosa,NA\nvirginica,2\nsetosa,1.5\n", false),
        ("alice,1984\nbob,1990\n", false),
        ("alice,30,170,65\nbob,25,180,80\n", false),
        ("1,2,3\n4,6,5\n", false),
        ("5.1,setosa\nNA,virginica\n4.9,setosa\n", false),
        ("x,y\nNA,\n1,2\n", true),
        (",x\n0,1.5\n1,2.5\n", true),
        (",word\n0,the\n1,word\n", true),
        (",text,label\n0,good film,pos\n1,bad,neg\n", true),
        (",text,label\n7,good film,pos\n2,bad,neg\n", true),
        ("#,Name,Type\n1,Bulbasaur,Grass\n", true),
        ("_1,_2\n1,2\n", true),
        ("word,count\nthe,100\nword,7\n", true),
        ("Alice,2000\nBob,3500\nCy,4200\n", false),
        ("NA,EU\n1,2\n", true),
        ("country,2019-01,2019-02\nPeru,1,2\n", true),
    ] {
        let table = parse(text)?;
        let height = text.lines().count() - usize::from(has_names);
        assert_eq!((!table.names().is_empty(), table.height()), (has_names, height), "{text}");
    }
    Ok(())
}

#[test]
fn thousands_separators_are_read_where_they_cannot_be_decimal() -> Result<()> {
    for text in
        ["x,y\n\"1,234.5\",\"2,000\"\n", "x;y\n1.234,5;2.000\n", "x;y\n1\u{a0}234,5;2 000\n", "x;y\n1'234.5;2'000\n"]
    {
        let table = parse(text)?;
        assert_eq!(values(&table.floats(0..2)?), [1234.5, 2000.0], "{text}");
        assert_eq!(values(&table.integers(1)?), [2000.0], "{text}");
    }
    // Neither a list nor an address says anything about decimal marks.
    assert_eq!(values(&parse("x,tags,host\n1.125,\"1,2\",192.168.100.200\n")?.floats([0])?), [1.125]);
    Ok(())
}

#[test]
fn each_column_has_the_number_that_its_cells_and_the_options_show() -> Result<()> {
    let plain = CsvOptions::new;
    let late = |row: &str, last: &str| row.repeat(150) + last;
    for (text, options, last) in [
        ("x\tlabels\n1.234\t1,2\n".into(), plain(), 1.234),
        ("x;labels\n0.5;1,2\n1.234;3,4\n".into(), plain(), 1.234),
        (late("7,\"1,2\"\n", "0.5,3\n"), plain(), 0.5),
        (late("7\t1,2\n", "1.234\t3\n"), plain(), 1.234),
        (late("7;1,2\n", "0.5;3\n"), plain(), 0.5),
        (late("7;1,2\n", "0,5;3\n"), plain(), 0.5),
        (late("1.234;2\n", "0.5;3\n"), plain(), 0.5),
        ("x;y\n2.5;1\n1,659;2\n".into(), plain(), 1659.0),
        ("x,y\n\"1,659\",2.5\n".into(), plain(), 1659.0),
        ("x;y\n1,659;1.1\n".into(), plain().decimal_comma(true), 1.659),
        ("x;y\n1,659;1.1\n".into(), plain().decimal_comma(false), 1659.0),
        ("x;y\n12.500;1\n".into(), plain().decimal_comma(true), 12500.0),
        ("x;y\n12.500;1\n".into(), plain().decimal_comma(false), 12.5),
        ("x\n12 345\n".into(), plain(), 12345.0),
        ("12 345\n13 346\n".into(), plain().delimiter(b','), 13346.0),
        ("12 345\n13 346\n".into(), plain().delimiter(b' '), 13.0),
    ] {
        let column = Table::parse(&text, &options)?.floats([0])?.to_vec::<f32>()?;
        assert_eq!(column.last(), Some(&last), "{text}");
    }
    assert_error(&parse("x;y\n12.500;1\n")?.integers(0).unwrap_err(), ErrorKind::Format, "set `decimal_comma`");
    Ok(())
}

#[test]
fn a_title_or_a_declared_delimiter_is_no_row() -> Result<()> {
    for text in ["sep=;\n1;2\n3;4\n", "\u{feff}sep=|\r\n1|2\r\n3|4", "Sales by town,,\nx,y,town\n1,2,a\n3,4,b\n"] {
        assert_eq!(values(&parse(text)?.floats(0..2)?), [1.0, 2.0, 3.0, 4.0], "{text}");
    }
    assert_eq!(parse("Sales by town,,\ntown,x,y\na,1,2\n")?.names(), ["town", "x", "y"]);
    Ok(())
}

#[test]
fn a_git_lfs_pointer_is_no_table() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("table.csv");
    std::fs::write(&path, "version https://git-lfs.github.com/spec/v1\noid sha256:abc\nsize 123\n").unwrap();
    assert_error(&Table::read(&path, &CsvOptions::new()).unwrap_err(), ErrorKind::Format, "table.csv: it is a Git LFS");
}

#[test]
fn a_gap_in_a_single_column_is_a_missing_value() -> Result<()> {
    for text in ["x\n1\n\n3\n\n", "\r\nx\r\n1\r\n\r\n3", "x\r\r\n1\r\r\n\r\r\n3\r\r\n", "x\n1\n\"\"\n3\n"] {
        assert_eq!(values(&Table::parse(text, &CsvOptions::new().missing(2.0))?.floats(["x"])?), [1.0, 2.0, 3.0]);
        assert_error(&parse(text)?.floats([0]).unwrap_err(), ErrorKind::Format, "set `missing`, or remove the blank");
    }
    Ok(())
}

#[test]
fn integers_and_texts_keep_what_a_float_would_lose() -> Result<()> {
    let table = parse("id,code,near,tiny,big\n9007199254740993,007,1,0,1e3\n16777217,1.50,2.00000001,1e-60,2\n")?;
    assert_eq!(table.integers("id")?.to_vec::<i64>()?, [9007199254740993, 16777217]);
    assert_eq!(table.integers("big")?.to_vec::<i64>()?, [1000, 2]);
    assert_eq!(table.texts("code")?, ["007", "1.50"]);
    assert_error(&table.integers("near").unwrap_err(), ErrorKind::Format, "line 3, column 3 (`near`): \"2.00000001\"");
    assert_error(&table.integers("tiny").unwrap_err(), ErrorKind::Format, "\"1e-60\" is not a whole number");
    Ok(())
}

#[test]
fn any_choice_of_many_columns_is_found_by_name() -> Result<()> {
    let row = |cell: fn(usize) -> String| Vec::from_iter((0..3000).map(cell)).join(",");
    let table = parse(&[row(|at| format!("C{at}")), row(|at| format!("{at}")), row(|at| format!("-{at}"))].join("\n"))?;
    for columns in [Vec::from_iter(0..3000), Vec::from_iter(1..2999), vec![7, 5, 7], vec![]] {
        let floats = table.floats(columns.iter().map(|at| format!("c{at}")))?;
        let expected = [1.0, -1.0].map(|sign| Vec::from_iter(columns.iter().map(|&at| sign * at as f64))).concat();
        assert_eq!((floats.shape().to_vec(), values(&floats)), (vec![2, columns.len()], expected));
    }
    (0..3000).for_each(|at| assert_eq!(table.texts(at).unwrap(), [format!("{at}"), format!("-{at}")]));
    assert_error(&table.floats(["d"]).unwrap_err(), ErrorKind::Format, "\"C49\"] and 2950 more");
    assert_error(&parse("a,A,a\n1,2,3")?.floats(["a"]).unwrap_err(), ErrorKind::Format, "columns 1 and 3");
    Ok(())
}

#[test]
fn a_last_column_counts_though_it_is_empty_far_down() -> Result<()> {
    let table = Table::parse(&("5,,\n".repeat(500) + "6,7,\n"), &CsvOptions::new().missing(0.0))?;
    assert_eq!((table.width(), values(&table.floats(0..2)?.sum(0))), (2, vec![2506.0, 7.0]));
    Ok(())
}

#[test]
fn a_compiled_function_gets_the_same_floats() -> Result<()> {
    let table = parse("x,y\n1,2\n3,4\n")?;
    let scaled = jit::closure(|x: &Tensor| table.floats(0..2).map(|floats| floats * x));
    for scale in [1.0, 2.0, 3.0] {
        assert_eq!(values(&scaled.call(&Tensor::scalar(scale as f32))?), [1.0, 2.0, 3.0, 4.0].map(|x| x * scale));
    }
    Ok(())
}

#[test]
fn a_large_file_never_gives_the_cells_of_another() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let text = |kind: &str| format!("x,kind,note\n1,{kind},{}\n2,b,short\n", "long".repeat(1_100_000));
    let path = folder.path().join("large.csv");
    std::fs::write(&path, text("a")).unwrap();
    let [first, second] = [(); 2].map(|()| Table::read(&path, &CsvOptions::new()).unwrap());
    assert_eq!(first.texts("kind")?, ["a", "b"]);
    std::fs::write(&path, text("c")).unwrap();
    assert_eq!((first.texts("kind")?, values(&second.floats(["x"])?)), (vec!["a", "b"], vec![1.0, 2.0]));
    assert_error(&second.texts("kind").unwrap_err(), ErrorKind::Io, "has been written over");
    std::fs::write(&path, b"x,kind\n1,a\n2,caf\xe9\n").unwrap();
    assert_error(
        &Table::read(&path, &CsvOptions::new()).unwrap_err(),
        ErrorKind::Format,
        "line 3: the text is not UTF-8",
    );
    Ok(())
}

#[test]
fn a_spreadsheet_s_unicode_text_is_read() {
    let folder = tempfile::tempdir().unwrap();
    let (path, text) = (folder.path().join("table.txt"), "\u{feff}größe\tart\r\n1.5\tKäfer\r\n2\t蝶\r\n");
    for bytes in [u16::to_le_bytes, u16::to_be_bytes] {
        std::fs::write(&path, Vec::from_iter(text.encode_utf16().flat_map(bytes))).unwrap();
        let table = data::Table::read(&path, &data::CsvOptions::new()).unwrap();
        assert_values(&table.floats(["größe"]).unwrap(), &[1.5, 2.0]);
        assert_eq!(table.texts("art").unwrap(), ["Käfer", "蝶"]);
    }
}
