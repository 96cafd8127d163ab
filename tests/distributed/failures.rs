//! Whatever goes wrong on one rank ends the job, with its cause.

use crate::launch::{Ended, folder, job, on_ranks};
use crate::support::*;
use crate::training::{Net, dataset};
use sporecast::distributed::{DataParallel, ReduceOp, all_reduce, barrier, synchronize};
use sporecast::prelude::*;
use sporecast::train::{Callback, Model, ModelCheckpoint, RunContext};
use sporecast::{Error, ErrorKind};

#[test]
fn ranks_with_different_models_all_get_an_error() {
    on_ranks(&[2, 3], |rank, size| {
        let (is_odd, dense) = (rank + 1 == size, || nn::Dense::new(3, 4));
        let frozen = dense();
        frozen.freeze();
        let cases: [(Box<dyn Cell>, &str); 5] = [
            (Box::new(nn::Dense::new(3, 5)), "`weight`, f32 [5, 3]"),
            (Box::new(dense().has_bias(false)), "nothing more"),
            (Box::new(frozen), "frozen"),
            (Box::new(dense().shard_inputs()), "split along axis 1"),
            (Box::new(nn::Embedding::new(4, 3)), "Embedding"),
        ];
        for (odd, words) in cases {
            let error = DataParallel::new(&if is_odd { odd } else { Box::new(dense()) }).unwrap_err();
            assert_error(&error, ErrorKind::Distributed, words);
            assert_error(&error, ErrorKind::Distributed, &format!("where rank {} has", size - 1));
        }
        let scheduled = |schedule| optim::SGD::new(dense().trainable_params(), 0.1).schedule(schedule);
        let error = DataParallel::new(&scheduled(optim::Schedule::cosine(9 + usize::from(is_odd), 0.0))).unwrap_err();
        assert_error(&error, ErrorKind::Distributed, "different settings in `schedule");
        let loss = nn::CrossEntropyLoss::new().weight(&Tensor::full([4], rank as f32));
        let mut model = Model::new(dense(), loss, scheduled(optim::Schedule::constant())).data_parallel();
        let error = model.train(1, &dataset().batch(2), &mut []).unwrap_err();
        assert_error(&error, ErrorKind::Distributed, "different settings in `loss_function.weight`");
        // The address of a function and the order of a map are no settings.
        let map = std::collections::HashMap::<_, _>::from_iter((0..9).map(|key| (key, dense())));
        let all = DataParallel::new(&(map, scheduled(optim::Schedule::constant())))?;
        let none = all.batches(dataset().slice(0..1).shard(rank, size).batch(2).epoch(0)).next().unwrap();
        assert_error(&none.unwrap_err(), ErrorKind::Value, "rank 1 has no batch");

        let net = Net::new(true);
        synchronize(&net)?;
        let unsaved = io::save_checkpoint(&net, folder().unwrap().join("missing/net.safetensors")).unwrap_err();
        assert_error(&unsaved, if rank == 0 { ErrorKind::Io } else { ErrorKind::Distributed }, "missing");

        let mismatch = all_reduce(&Tensor::ones([2 + usize::from(is_odd)]), ReduceOp::Sum);
        assert_fails(&mismatch, ErrorKind::Distributed, "is at all_reduce, with f32 [3]");
        assert_error(&barrier().unwrap_err(), ErrorKind::Distributed, "f32 [3]");
        Ok(())
    });
}

/// Rank 1 comes to grief after the third step.
struct Mishap(String);

impl Callback for Mishap {
    fn on_step_end(&mut self, context: &mut RunContext) -> Result<()> {
        match self.0.as_str() {
            "error, while the other is busy" if context.global_step() == 3 => match distributed::rank() {
                1 => Err(Error::other("out of luck")),
                _ => hang(),
            },
            _ if (distributed::rank(), context.global_step()) != (1, 3) => Ok(()),
            "error" => Err(Error::other("out of luck")),
            "panic" => panic!("out of luck"),
            "exit" => std::process::exit(0),
            "kill" => std::process::Command::new("kill")
                .args(["-KILL", &std::process::id().to_string()])
                .status()
                .map(drop)
                .map_err(Error::other),
            _ => hang(),
        }
    }
}

fn hang() -> ! {
    loop {
        std::thread::park();
    }
}

#[test]
fn a_rank_that_fails_ends_the_job_and_leaves_the_checkpoint_whole() {
    let model = || {
        let net = Net::new(false);
        let opt = optim::Adam::new(net.trainable_params(), 1e-2).sharded();
        Model::new(net, ops::cross_entropy, opt).data_parallel()
    };
    if let Some(folder) = folder() {
        let set = dataset().shard(distributed::rank(), distributed::size()).batch(4);
        let mut saver = ModelCheckpoint::new(folder.join("model.safetensors")).every_steps(1);
        return model().train(2, &set, &mut [&mut Mishap(std::env::var("MISHAP").unwrap()), &mut saver]).unwrap();
    }
    let cases = [
        (3, "error", "but rank 1 has ended"),
        (2, "error, while the other is busy", "out of luck"),
        (2, "panic", "out of luck"),
        (2, "exit", "but rank 1 has ended"),
        (3, "kill", "signal 9"),
        (2, "hang", "raise SPORECAST_TIMEOUT"),
    ];
    for (ranks, mishap, words) in cases {
        let (folder, timeout) = (tempfile::tempdir().unwrap(), if mishap == "hang" { "5" } else { "" });
        let Ended { succeeded, output } =
            job(ranks, folder.path(), &[("MISHAP", mishap), ("SPORECAST_TIMEOUT", timeout)]);
        assert!(!succeeded && output.contains(words), "{mishap}:\n{output}");
        let mut alone = model();
        alone.restore(folder.path().join("model.safetensors")).unwrap();
        let steps = alone.optimizer().get_parameters().named("global_step").unwrap().value();
        assert_eq!(steps.item::<i64>().unwrap(), 2, "{mishap}");
    }
}
