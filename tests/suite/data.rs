//! Datasets, and the files that they come from.

use crate::support::*;
use data::{CsvOptions, Dataset, Table, Usage};
use sporecast::prelude::*;
use sporecast::{Error, ErrorKind};
use std::io::Write;

fn read(set: &Dataset<Tensor>, epoch: usize) -> Vec<Vec<f64>> {
    set.epoch(epoch).map(|item| values(&item.unwrap())).collect()
}

/// The numbers below `len`, from each kind of source.
fn sources(len: usize) -> [Dataset<Tensor>; 3] {
    let item = |index: usize| Ok(Tensor::scalar(index as i64));
    [
        Dataset::from_tensors(Tensor::arange(len)),
        Dataset::from_fn(len, item),
        Dataset::from_stream(move |_| (0..len).map(item)),
    ]
}

#[test]
fn an_epoch_follows_from_its_number_on_any_thread() {
    for source in sources(11) {
        assert_eq!(
            read(&source.clone().batch(8), 0),
            [vec![0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0], vec![8.0, 9.0, 10.0]]
        );
        assert_eq!(read(&source.clone().filter(|x| values(x)[0] > 5.0).batch_exact(2), 0), [[6.0, 7.0], [8.0, 9.0]]);
        let set = source.clone().shuffle(5).map(|x| x.rand_like() + x).batch(4);
        let (first, second) = (read(&set, 0), read(&set, 1));
        assert!(first == read(&set.clone().prefetch(2), 0) && second == read(&set, 1) && first != second);
        let mut whole = Vec::from_iter(second.concat().into_iter().map(|x| x as usize));
        assert!(!whole.is_sorted());
        whole.sort_unstable();
        assert_eq!(whole, Vec::from_iter(0..11));

        let [front, back] = [0..4, 4..99].map(|range| source.clone().shuffle(5).slice(range));
        assert_eq!([read(&front, 3), read(&back, 7)].concat(), read(&source.shuffle(5), 0));
    }
}

#[test]
fn batches_are_padded_and_bucketed() {
    let set = Dataset::from_vec(vec![1, 3, 2, 4, 1]).map(|len: usize| (Tensor::ones(len), Tensor::arange(len)));
    let (ones, counts) = set.clone().padded_batch(2, &[0.0, -100.0]).epoch(0).next().unwrap().unwrap();
    assert_values(&ones, &[1.0, 0.0, 0.0, 1.0, 1.0, 1.0]);
    assert_values(&counts, &[0.0, -100.0, -100.0, 0.0, 1.0, 2.0]);
    let shapes = set.clone().bucket_by_length(&[3], 2, &[0.0]).epoch(0).map(|batch| batch.unwrap().0.shape().to_vec());
    assert_eq!(Vec::from_iter(shapes), [[2, 2], [2, 4], [1, 1]]);
    assert_error(
        &set.clone().batch(2).epoch(0).next().unwrap().unwrap_err(),
        ErrorKind::Shape,
        "[1] and [3] must be equal",
    );
    assert_error(&set.batch(0).epoch(0).next().unwrap().unwrap_err(), ErrorKind::Value, "at least one item");
    let uneven = Dataset::from_tensors((Tensor::arange(2), Tensor::arange(3)));
    assert_error(&uneven.epoch(0).next().unwrap().unwrap_err(), ErrorKind::Shape, "one is 2 and another 3");
}

#[test]
fn a_worker_s_error_or_panic_reaches_the_caller() {
    let failing = |panics: bool| {
        let read = move |index: usize| match index {
            0 => Ok(Tensor::ones([])),
            _ if panics => panic!("item {index} is cursed"),
            _ => Err(Error::other("item 1 is missing")),
        };
        Vec::from_iter(Dataset::from_fn(2, read).batch(1).prefetch(1).epoch(0))
    };
    for (items, words) in [(failing(false), "item 1 is missing"), (failing(true), "panicked: item 1 is cursed")] {
        assert!(items.len() == 2 && items[0].is_ok());
        assert_error(items[1].as_ref().unwrap_err(), ErrorKind::Other, words);
    }
}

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

#[test]
fn idx_files_are_read_plain_or_gzipped_and_checked() {
    let folder = tempfile::tempdir().unwrap();
    let images = [&[0, 0, 8, 3, 0, 0, 0, 2, 0, 0, 0, 1, 0, 0, 0, 2][..], &[0, 51, 102, 255]].concat();
    let file = std::fs::File::create(folder.path().join("train-labels-idx1-ubyte.gz")).unwrap();
    flate2::write::GzEncoder::new(file, Default::default()).write_all(&[0, 0, 8, 1, 0, 0, 0, 2, 7, 3]).unwrap();
    let with = |images: &[u8]| {
        std::fs::write(folder.path().join("train-images.idx3-ubyte"), images).unwrap();
        data::mnist(folder.path(), Usage::Train)
    };
    let (pixels, labels) = with(&images).unwrap().batch(2).epoch(0).next().unwrap().unwrap();
    assert_close(&pixels, &floats(&[0.0, 0.2, 0.4, 1.0]).reshape([2, 1, 1, 2]), 1e-6, "the pixels");
    assert_values(&labels, &[7.0, 3.0]);
    assert_error(&with(&images[..19]).unwrap_err(), ErrorKind::Format, "promises 4 bytes, but 3 follow");
    assert_error(&with(&images[1..]).unwrap_err(), ErrorKind::Format, "not an IDX file");
    assert_error(&with(&[&images[..4], &[255; 12]].concat()).unwrap_err(), ErrorKind::Memory, "over 8 GiB");
    assert_error(
        &data::mnist(folder.path(), Usage::Test).unwrap_err(),
        ErrorKind::Io,
        "neither t10k-images-idx3-ubyte nor",
    );
}
