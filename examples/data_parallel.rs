//! Trains one network on several processes:
//!
//! ```text
//! cargo build --release --features mpi --example data_parallel
//! mpirun -n 2 target/release/examples/data_parallel
//! ```

#[path = "models/digits.rs"]
mod digits;

use sporecast::prelude::*;

const EPOCHS: usize = 30;
/// Of all ranks together.
const BATCH: usize = 64;

fn main() -> Result<()> {
    distributed::init()?;
    let (rank, size) = (distributed::rank(), distributed::size());
    set_seed(1);
    let net = nn::SequentialCell::new()
        .append(nn::Flatten)
        .append(nn::Dense::new(64, 128))
        .append(nn::ReLU)
        .append(nn::Dropout::new(0.1))
        .append(nn::Dense::new(128, 10));
    let opt = optim::Adam::new(net.trainable_params(), 5e-3).sharded();
    let mut model = train::Model::new(net, ops::cross_entropy, opt).metric(train::Accuracy).data_parallel();

    let [train, test] = digits::digits()?;
    let train = train.shuffle(1).shard(rank, size).batch(BATCH.div_ceil(size));
    model.train(EPOCHS, &train, &mut [&mut train::ProgressBar::new()])?;
    let accuracy = model.eval(&test.shard(rank, size).batch(256))?["accuracy"];
    if rank == 0 {
        println!("ranks: {size}\ntest accuracy: {accuracy:.3}");
    }
    Ok(())
}
