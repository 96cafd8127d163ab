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
fn each_seed_and_epoch_has_an_order_and_numbers_of_its_own() {
    let distinct = |set: &dyn Fn(u64) -> Dataset<Tensor>| {
        let epochs = (0..64).map(|pair| format!("{:?}", read(&set(pair / 8), pair as usize % 8)));
        std::collections::BTreeSet::from_iter(epochs).len()
    };
    let numbers = Dataset::from_vec(Vec::from_iter(0..20i64));
    let joined = |set: Dataset<i64>| set.group(20).map(Tensor::from);
    assert_eq!(distinct(&|seed| joined(numbers.clone().shuffle(seed))), 64);
    assert_eq!(distinct(&|seed| joined(numbers.clone().shuffle_buffer(seed, 10))), 64);
    let noise = |set: Dataset<i64>| set.group(20).map(|_| Tensor::rand([2]));
    assert_eq!(distinct(&|seed| noise(numbers.clone().shuffle(seed))), 64);
    assert_eq!(distinct(&|rank| noise(numbers.clone().shard(rank as usize, 8))), 64);
}

#[test]
fn a_slice_keeps_its_items_and_draws_anew() {
    let wholes = |items: &[Vec<f64>]| Vec::from_iter(items.concat().into_iter().map(f64::floor));
    for source in sources(12) {
        let noisy = source.shuffle(2).map(|x| x.rand_like() + x);
        let set = noisy.clone().filter(|x| values(x)[0] >= 2.0).slice(1..7);
        let (first, second) = (read(&set, 0), read(&set, 1));
        assert_eq!(wholes(&first), wholes(&second));
        assert!(first.iter().zip(&second).all(|(a, b)| a != b) && second == read(&set.prefetch(1), 1));

        // Which items pass depends on the noise. Slices must still not trade them.
        let chosen = noisy.filter(|x| values(x)[0].fract() < 0.6);
        for set in [0..3, 3..99].map(|range| chosen.clone().slice(range)) {
            let epochs = [0, 1, 2].map(|epoch| read(&set, epoch));
            assert!(epochs.iter().all(|items| wholes(items) == wholes(&epochs[0])));
            assert!(epochs.concat().concat().iter().all(|x| x.fract() < 0.6));
            assert!(epochs[0] != epochs[1] || epochs[0] != epochs[2]);
        }
    }
}

#[test]
fn sets_for_training_and_validation_have_noise_of_their_own() {
    let [small, large] = [2, 5].map(|len| read(&Dataset::from_fn(len, |_| Ok(Tensor::rand([1]))), 0));
    assert!(small.iter().all(|item| !large.contains(item)));
    for source in sources(6) {
        let [first, second] = [0..3, 3..6].map(|range| read(&source.clone().slice(range).map(|x| x.rand_like()), 0));
        assert!(first.iter().all(|item| !second.contains(item)));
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
