//! Mixes of parallelism on a mesh, against one process with the whole batch.

use crate::decoder::{self, WithLoss, loss};
use crate::launch::on_ranks;
use crate::support::*;
use sporecast::ErrorKind;
use sporecast::distributed::{DataParallel, Mesh, Pipeline, ProcessGroup};
use sporecast::prelude::*;

pub const STEPS: u64 = 20;
pub const VOCABULARY: usize = 12;

pub fn model() -> WithLoss {
    set_seed(2);
    WithLoss { net: decoder::decoder(VOCABULARY, 8, 4, 2) }
}

pub fn batch(step: u64) -> (Tensor, Tensor) {
    decoder::batch(step, VOCABULARY, [12, 3])
}

/// The ranks of the group get different numbers of rows.
pub fn share(step: u64, group: ProcessGroup) -> [Tensor; 2] {
    let edge = |rank: usize| if rank == group.size() { 12 } else { rank * (12 / group.size() - 1) };
    <[Tensor; 2]>::from(batch(step)).map(|all| all.slice(0, edge(group.rank())..edge(group.rank() + 1)))
}

pub fn adam(parameters: ParameterTuple) -> optim::Adam {
    optim::Adam::new(parameters, 1e-2).epsilon(1e-4)
}

#[jit]
pub fn plain_step(
    model: &impl Construct<(Tensor, Tensor)>,
    opt: &optim::Adam,
    batch: &(Tensor, Tensor),
) -> Result<Tensor> {
    let (loss, gradients) = value_and_grad(model, || model.call(batch))?;
    opt.step(&gradients.clip_by_global_norm(1)).map(|()| loss)
}

#[track_caller]
pub fn assert_losses(whole: &impl Construct<(Tensor, Tensor)>, step: impl FnMut(u64) -> Result<Tensor>) -> Result<()> {
    let opt = adam(whole.trainable_params());
    let losses = (0..STEPS).map(step).collect::<Result<Vec<_>>>()?;
    let expected = (0..STEPS).map(|step| plain_step(whole, &opt, &batch(step))).collect::<Result<Vec<_>>>()?;
    assert!(values(&expected[19])[0] < 0.9 * values(&expected[0])[0]);
    assert_close(&ops::stack(&losses, 0), &ops::stack(&expected, 0), 1e-5, "the losses");
    Ok(())
}

pub fn elements(cell: &impl Cell) -> usize {
    cell.get_parameters().iter().map(|parameter| parameter.value().numel().get()).sum()
}

#[test]
fn a_group_exchanges_only_among_its_ranks() {
    on_ranks(&[4], |rank, _| {
        let (mesh, mine) = (Mesh::new([("rows", 2), ("columns", 2)])?, floats(&[rank as f32]));
        let (row, column) = ((rank / 2 * 2) as f64, (rank % 2) as f64);
        assert_values(&mesh.group("columns")?.all_gather(&mine), &[row, row + 1.0]);
        assert_values(&mesh.group("rows")?.all_reduce(&mine, distributed::ReduceOp::Sum), &[2.0 * column + 2.0]);
        assert_values(&mesh.group("rows")?.broadcast(&mine, 1), &[column + 2.0]);
        assert_error(&Mesh::new([("rows", 3)])?.group("rows").unwrap_err(), ErrorKind::Distributed, "the job has 4");
        Ok(())
    });
}

#[test]
fn data_tensor_and_optimizer_parallelism_combine() {
    on_ranks(&[4], |_, _| {
        let mesh = Mesh::new([("data", 2), ("model", 2)])?;
        let (data, parts) = (mesh.group("data")?, mesh.group("model")?);
        let build = |group: Option<ProcessGroup>| {
            set_seed(2);
            let (mut words, mut up, mut down) =
                (nn::Embedding::new(VOCABULARY, 8), nn::Dense::new(8, 64), nn::Dense::new(64, VOCABULARY));
            if let Some(group) = group {
                (words, down) = (words.shard_among(group, 0), down.shard_among(group, 1));
                up = up.shard_among(group, 0).gather_output(false);
            }
            WithLoss { net: nn::SequentialCell::new().append(words).append(up).append(nn::GELU).append(down) }
        };
        let (whole, split) = (build(None), build(Some(parts)));
        let opt = adam(split.trainable_params()).sharded_among(data);
        let all = DataParallel::among(data, &(&split, &opt))?;
        assert_losses(&whole, |step| {
            let batch = share(step, data).into();
            let (loss, gradients) = all.value_and_grad(&split, share(step, data)[0].dim(0), || split.call(&batch))?;
            opt.step(&gradients.clip_by_global_norm(1)).map(|()| loss)
        })?;
        // Half of the weights, and a quarter of both moments.
        assert!(elements(&split) <= elements(&whole) / 2 + VOCABULARY);
        assert!(elements(&(&split, &opt)) <= elements(&whole) + 100, "{}", elements(&(&split, &opt)));
        Ok(())
    });
}

#[test]
fn a_pipeline_trains_as_one_process_alone_and_in_copies() {
    on_ranks(&[2, 4], |rank, size| {
        for (stages, micro_batches) in [(size, 5), (2, 2), (size, 1)] {
            let mesh = Mesh::new([("data", size / stages), ("stage", stages)])?;
            let (data, whole) = (mesh.group("data")?, model());
            let pipeline = Pipeline::new(mesh.group("stage")?, micro_batches).data_parallel(data);
            let stage = pipeline.stage_of(model().net, |layer| layer.min(3) * stages / 4)?;
            let counts =
                mesh.group("stage")?.all_reduce(&Tensor::full([], elements(&stage)), distributed::ReduceOp::Sum);
            assert_values(&counts, &[elements(&whole) as f64]);
            let opt = adam(stage.trainable_params()).sharded_among(data);
            assert_losses(&whole, |step| {
                let [ids, next] = share(step, data);
                let (loss, gradients) = pipeline.value_and_grad(&stage, &ids, &next, &loss)?;
                opt.step(&gradients.clip_by_global_norm(1)).map(|()| loss)
            })?;
            assert_close(&pipeline.call(&stage, &batch(0).0), &whole.net.call(&batch(0).0), 1e-4, "the logits");
        }
        let pipeline = Pipeline::new(Mesh::new([("stage", size)])?.group("stage")?, 2 + rank % 2);
        let (stage, (ids, next)) = (pipeline.stage_of(model().net, |layer| layer.min(size - 1))?, batch(0));
        assert_error(
            &pipeline.value_and_grad(&stage, &ids, &next, &loss).unwrap_err(),
            ErrorKind::Distributed,
            "micro-batches",
        );
        Ok(())
    });
}

#[test]
fn a_stage_of_a_pipeline_can_be_split() {
    on_ranks(&[4], |_, _| {
        let mesh = Mesh::new([("stage", 2), ("model", 2)])?;
        let (pipeline, strategy) = (Pipeline::new(mesh.group("stage")?, 3), distributed::Strategy::new(&mesh));
        let stage = pipeline.stage_of(model().net, |layer| usize::from(layer > 1))?;
        let example =
            if mesh.group("stage")?.rank() == 0 { batch(0).0.narrow(0, 0, 4) } else { Tensor::zeros([4, 3, 8]) };
        let stage = distributed::Sharded::new(stage, &example, &strategy.shard("*.up.weight", 0, "model"))?;
        let opt = adam(stage.trainable_params());
        assert_losses(&model(), |step| {
            let (ids, next) = batch(step);
            let (loss, gradients) = pipeline.value_and_grad(&stage, &ids, &next, &loss)?;
            opt.step(&gradients.clip_by_global_norm(1)).map(|()| loss)
        })
    });
}
