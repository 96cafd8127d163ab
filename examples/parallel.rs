//! Trains one model in each way that there is for a model too large for one device:
//!
//! ```text
//! cargo build --release --features mpi --example parallel
//! mpirun -n 4 target/release/examples/parallel search --checkpoints saved    # kill it, and start it again on any ranks
//! mpirun -n 4 target/release/examples/parallel pipeline
//! mpirun -n 3 target/release/examples/parallel servers
//! target/release/examples/parallel offload
//! target/release/examples/parallel plan
//! ```

#[path = "models/decoder.rs"]
mod decoder;

use clap::{Parser, ValueEnum};
use decoder::{WithLoss, batch, by_hand, decoder, loss};
use sporecast::distributed::{Checkpoints, Cluster, DataParallel, Mesh, ParameterServers, Pipeline, Sharded, Strategy};
use sporecast::prelude::*;
use std::path::PathBuf;

const VOCABULARY: usize = 64;
const BATCH: [usize; 2] = [12, 8];

#[derive(Clone, Copy, ValueEnum)]
enum Way {
    /// A searched mix of data and tensor parallelism.
    Search,
    /// Stages of a pipeline, in several copies if there are enough ranks.
    Pipeline,
    /// The embedding on a parameter server, and the rest on data-parallel workers.
    Servers,
    /// One process, with the weights and the optimizer on disk.
    Offload,
    /// Computes what 7 billion parameters would cost on 64 devices, and trains nothing.
    Plan,
}

#[derive(Parser)]
struct Arguments {
    way: Way,
    #[arg(long, default_value_t = 20)]
    steps: u64,
    /// For `search`: a folder to resume from and to save to.
    #[arg(long)]
    checkpoints: Option<PathBuf>,
}

fn main() -> Result<()> {
    let Arguments { way, steps, checkpoints } = Arguments::parse();
    distributed::init()?;
    set_seed(1);
    let (net, ranks) = (decoder(VOCABULARY, 32, 4, 2), distributed::size());
    let inner = if ranks.is_multiple_of(2) { 2 } else { 1 };
    let mesh = Mesh::new([("data", ranks / inner), ("model", inner)])?;
    match way {
        Way::Search => search(WithLoss { net }, &mesh, steps, checkpoints.map(Checkpoints::new)),
        Way::Pipeline => pipeline(net, &mesh, steps),
        Way::Servers => servers(net, steps),
        Way::Offload => {
            let model = train::Offloaded::new(net, adam, nn::Swap::Disk(std::env::temp_dir()))?;
            (0..steps).try_for_each(|step| {
                let (ids, next) = batch(step, VOCABULARY, BATCH);
                report(step, &model.step(&ids, |logits| loss(logits, &next))?)
            })
        }
        Way::Plan => plan(),
    }
}

fn adam(parameters: ParameterTuple) -> optim::Adam {
    optim::Adam::new(parameters, 1e-2)
}

fn report(step: u64, loss: &Tensor) -> Result<()> {
    if distributed::rank() == 0 {
        println!("step {} loss {:.4}", step + 1, loss.item::<f32>()?);
    }
    Ok(())
}

/// This rank's rows of the batch.
fn share(step: u64, group: distributed::ProcessGroup) -> [Tensor; 2] {
    <[Tensor; 2]>::from(batch(step, VOCABULARY, BATCH))
        .map(|all| all.slice_step(0, group.rank().., group.size() as i64))
}

#[jit]
fn train_step(model: &Sharded<WithLoss>, opt: &optim::Adam, batch: &(Tensor, Tensor)) -> Result<Tensor> {
    let (loss, gradients) = value_and_grad(model, || model.call(batch))?;
    opt.step(&gradients).map(|()| loss)
}

fn search(model: WithLoss, mesh: &Mesh, steps: u64, checkpoints: Option<Checkpoints>) -> Result<()> {
    let example = batch(0, VOCABULARY, BATCH);
    let strategy = Strategy::search(mesh, &model, &example, &Cluster::new(1e9, 1e9, 1e9))?;
    if distributed::rank() == 0 {
        println!("{strategy}");
    }
    let model = Sharded::new(model, &example, &strategy)?;
    let opt = adam(model.trainable_params());
    let done = checkpoints.as_ref().map_or(Ok(None), |saved| saved.restore(&(&model, &opt)))?;
    for step in done.unwrap_or(0)..steps {
        report(step, &train_step(&model, &opt, &batch(step, VOCABULARY, BATCH))?)?;
        checkpoints.iter().try_for_each(|saved| saved.save(&(&model, &opt), step + 1))?;
    }
    Ok(())
}

fn pipeline(net: nn::SequentialCell, mesh: &Mesh, steps: u64) -> Result<()> {
    let (stages, replicas) = (mesh.group("model")?, mesh.group("data")?);
    let pipeline = Pipeline::new(stages, 3).data_parallel(replicas);
    let stage = pipeline.stage_of(net, |layer| usize::from(layer >= 2) % stages.size())?;
    let opt = adam(stage.trainable_params()).sharded_among(replicas);
    (0..steps).try_for_each(|step| {
        let [ids, next] = share(step, replicas);
        let (loss, gradients) = pipeline.value_and_grad(&stage, &ids, &next, &loss)?;
        opt.step(&gradients).and_then(|()| report(step, &loss))
    })
}

fn servers(net: nn::SequentialCell, steps: u64) -> Result<()> {
    let (mut servers, mut layers) = (ParameterServers::new(1)?, net.into_cells());
    let words = servers.add("words", &layers.remove(0).trainable_params()[0], 16, adam)?;
    if servers.is_server() {
        return servers.serve();
    }
    let rest = nn::SequentialCell::from(layers);
    let opt = adam(rest.trainable_params());
    let workers = DataParallel::among(servers.workers(), &(&rest, &opt))?;
    for step in 0..steps {
        let [ids, next] = share(step, servers.workers());
        let rows = words.pull(&ids)?;
        let (loss, gradients, of_rows) =
            workers.value_and_grad_at(&rest, ids.dim(0), &[&rows], |rows| loss(&rest.call(&rows[0]), &next))?;
        words.push(&of_rows[0])?;
        opt.step(&gradients).and_then(|()| report(step, &loss))?;
    }
    servers.release()
}

/// Eight machines of eight devices, each with 400 TFLOP/s and 80 GB. No weight is ever computed.
fn plan() -> Result<()> {
    let (model, mesh) = (WithLoss { net: decoder(50_304, 4096, 32, 32) }, Mesh::new([("data", 8), ("model", 8)])?);
    model.cast(DType::BF16)?;
    let (example, cluster) = (batch(0, 50_304, [64, 2048]), Cluster::new(400e12, 80e9, 50e9).link("model", 300e9));
    let searched = Strategy::search(&mesh, &model, &example, &cluster)?;
    let data = Strategy::new(&mesh).shard("input.*", 0, "data").shard("input.*", 0, "model");
    println!("{searched}");
    for (name, strategy) in [("data parallel", data), ("by hand", by_hand(&mesh)), ("searched", searched)] {
        let cost = strategy.estimate(&model, &example, &cluster)?;
        let [traffic, memory] = [cost.traffic, cost.memory()].map(|bytes| bytes / 1e9);
        println!(
            "{name}: {:.3} s of compute and {:.3} s of collectives, {traffic:.1} GB sent, {memory:.1} GB held",
            cost.compute, cost.communication
        );
    }
    Ok(())
}
