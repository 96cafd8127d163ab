//! The throughput of data-parallel training on the `gpt_train` model, with that workload's batch on each rank.
//! docs/performance.md has the commands. The ranks take turns between the kinds of step, so noise hits all alike.

#[path = "../examples/models/gpt.rs"]
mod gpt;

use sporecast::distributed::{DataParallel, barrier};
use sporecast::prelude::*;
use std::time::Instant;

const BATCH: [usize; 2] = [8, 64];
const ROUNDS: usize = 9;
const STEPS: usize = 20;

#[jit]
fn step(all: Option<&DataParallel>, net: &gpt::Gpt, opt: &optim::Adam, x: &Tensor, y: &Tensor) -> Result<Tensor> {
    let forward = || ops::cross_entropy(&net.call(x), y);
    let (loss, grads) = match all {
        Some(all) => all.value_and_grad(net, y.numel(), forward)?,
        None => value_and_grad(net, forward)?,
    };
    opt.step(&grads).map(|()| loss)
}

fn main() -> Result<()> {
    distributed::init()?;
    let (rank, size) = (distributed::rank(), distributed::size());
    let [x, y] = [(); 2].map(|()| Tensor::randint(0, 256, BATCH));
    let kinds = ["rank 0 alone", "every rank by itself", "data-parallel", "data-parallel, sharded optimizer"];
    let nets = kinds.map(|_| gpt::Gpt::new(256, 128, 128, 4, 4));
    let optimizers = [0, 1, 2, 3].map(|kind| {
        let opt = optim::Adam::new(nets[kind].trainable_params(), 1e-3);
        if kind == 3 { opt.sharded() } else { opt }
    });
    let all = DataParallel::new(&nets)?;
    let mut rates = kinds.map(|_| Vec::new());
    for kind in (0..ROUNDS).flat_map(|_| 0..kinds.len()) {
        let (workers, start) = barrier().map(|()| (if kind == 0 { 1 } else { size }, Instant::now()))?;
        for _ in (0..STEPS).filter(|_| rank < workers) {
            step((kind > 1).then_some(&all), &nets[kind], &optimizers[kind], &x, &y)?.check()?;
        }
        barrier()?;
        rates[kind].push((workers * STEPS * BATCH[0] * BATCH[1]) as f64 / start.elapsed().as_secs_f64());
    }
    let medians = rates.map(|mut rates| *rates.select_nth_unstable_by(ROUNDS / 2, f64::total_cmp).1);
    if rank == 0 {
        println!("ranks: {size}, parameters: {}", nets[0].summary().trainable);
        for (kind, rate) in kinds.iter().zip(medians) {
            println!("{kind:34} {rate:8.0} tokens/s  {:.2}x", rate / medians[0]);
        }
    }
    Ok(())
}
