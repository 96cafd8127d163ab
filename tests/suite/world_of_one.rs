//! A program for several ranks, started without a launcher. `tests/distributed` has the rest.

use crate::support::*;
use sporecast::ErrorKind;
use sporecast::data::Dataset;
use sporecast::distributed::{self, DataParallel, ReduceOp};
use sporecast::prelude::*;

#[test]
fn collectives_and_split_layers_change_nothing() -> Result<()> {
    distributed::init()?;
    assert_eq!((distributed::rank(), distributed::size(), distributed::local_rank()), (0, 1, 0));
    let x = counting([3, 4]) - 5;
    for op in [ReduceOp::Sum, ReduceOp::Mean, ReduceOp::Max, ReduceOp::Min, ReduceOp::Prod] {
        assert_close(&distributed::reduce_scatter(&distributed::all_reduce(&x, op), op), &x, 0.0, "reduced");
    }
    assert_close(
        &distributed::all_gather_uneven(&distributed::all_gather(&distributed::broadcast(&x, 0))),
        &x,
        0.0,
        "moved",
    );

    let net = nn::Dense::new(4, 2);
    for split in [nn::Dense::shard_outputs, nn::Dense::shard_inputs] {
        assert_close(&split(net.clone()).call(&x), &net.call(&x), 1e-6, "split");
    }
    let forward = || net.call(&x).square().mean_all();
    let (parallel, plain) =
        (DataParallel::new(&net)?.value_and_grad(&net, 3, forward)?, value_and_grad(&net, forward)?);
    assert_close(&parallel.0, &plain.0, 0.0, "the loss");
    assert_close(parallel.1.get(&net.weight).unwrap(), plain.1.get(&net.weight).unwrap(), 0.0, "the gradient");
    assert_error(&DataParallel::new(&net)?.value_and_grad(&net, -1, forward).unwrap_err(), ErrorKind::Value, "weight");
    distributed::barrier()
}

#[test]
fn the_shards_of_a_dataset_interleave() -> Result<()> {
    for set in [Dataset::from_vec(Vec::from_iter(0..8)), Dataset::from_stream(|_| (0..8).map(Ok))] {
        let (set, items) = (set.shuffle(2), |set: Dataset<i32>| set.epoch(1).collect::<Result<Vec<_>>>());
        let whole = items(set.clone())?;
        assert_eq!(items(set.clone().shard(1, 3))?, [whole[1], whole[4], whole[7]]);
        assert_eq!(set.clone().shard(2, 3).size(), set.size().map(|_| 2));
        let drawn = |rank| set.clone().shard(rank, 2).shuffle(1).map(|_| Tensor::rand([])).epoch(0).next().unwrap();
        assert_ne!(values(&drawn(0)?), values(&drawn(1)?), "the ranks augment differently");
        assert_error(&items(set.shard(3, 3)).unwrap_err(), ErrorKind::Value, "no shard 3");
    }
    Ok(())
}

#[test]
fn tensors_on_several_devices_are_combined_on_each() -> Result<()> {
    let devices = [Device::default_device()?, Device::CPU].into_iter().chain("cuda:1".parse());
    // Without the CPU among them, two GPUs use NCCL.
    for devices in [Vec::from_iter(devices.clone()), devices.filter(|&device| device != Device::CPU).collect()] {
        let parts =
            |x: &Tensor| Vec::from_iter(devices.iter().zip(1..).map(|(&device, factor)| (x * factor).to(device)));
        let (x, total) = (counting([5]), (1..=devices.len()).sum::<usize>());
        for (index, &device) in devices.iter().enumerate() {
            let sum = |x: &Tensor| {
                distributed::all_reduce_devices(&parts(x), ReduceOp::Sum).map(|mut sums| sums.remove(index))
            };
            assert_eq!((sum(&x)?.device(), values(&sum(&x)?)), (device, values(&(&x * total))));
            assert_values(&grad(&x, |x| sum(x).map(|sum| sum.sum_all()))?, &[total as f64; 5]);
        }
    }
    Ok(())
}

#[test]
fn a_launcher_that_the_program_cannot_work_with_is_an_error() {
    in_own_process(&[("PMI_SIZE", "4"), ("SPORECAST_TIMEOUT", "soon")], || {
        let words = if cfg!(feature = "mpi") { "SPORECAST_TIMEOUT is `soon`" } else { "feature `mpi`" };
        assert!(distributed::init().unwrap_err().to_string().contains(words));
        assert!(distributed::all_gather(&Tensor::ones([1])).check().unwrap_err().to_string().contains(words));
    });
}

#[test]
fn a_tied_weight_cannot_be_split_in_only_one_of_its_layers() {
    let table = nn::Embedding::new(5, 3);
    let head = nn::Dense::from_parameters(table.embedding_table.clone(), None);
    let table = table.shard(0);
    let gradients =
        |head: &nn::Dense| value_and_grad(&(&table, head), || head.call(&table.call(&integers(&[1]))).sum_all());
    assert_error(
        &gradients(&head).unwrap_err(),
        sporecast::ErrorKind::Value,
        "split in one layer and whole in another",
    );
    assert_eq!(gradients(&head.shard_outputs()).unwrap().1.len(), 1);
}

#[test]
fn a_part_does_not_depend_on_whether_earlier_ones_are_kept() -> Result<()> {
    for is_kept in [false, true] {
        let whole = Parameter::new(Tensor::ones([2, 2]));
        let trained = whole.shard(0);
        trained.assign(&Tensor::zeros([2, 2]))?;
        let _kept = is_kept.then_some(trained);
        for axis in [0, 1] {
            assert_values(&whole.shard(axis).value(), &[1.0; 4]);
        }
    }
    Ok(())
}
