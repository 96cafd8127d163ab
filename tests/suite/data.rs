//! Datasets, and the files that they come from.

use crate::support::*;
use data::{Dataset, Usage};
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
