//! Every way to train on several ranks, against one process with the whole batch.

use crate::launch::{folder, on_ranks};
use crate::support::*;
use sporecast::ErrorKind;
use sporecast::data::Dataset;
use sporecast::distributed::{DataParallel, all_gather};
use sporecast::nn::Init;
use sporecast::prelude::*;
use sporecast::train::{Callback, Model, ModelCheckpoint, RunContext};

const TOLERANCE: f64 = 1e-5;
const VOCABULARY: usize = 11;
/// In batches of 12, the last has one item: only rank 0 gets it.
const ITEMS: usize = 49;
const BATCH: usize = 12;
/// Of 5 steps each.
const EPOCHS: usize = 4;

/// No size here can be shared equally by 2 ranks or by 3.
#[derive(Cell)]
pub struct Net {
    words: nn::Embedding,
    places: nn::Embedding,
    up: nn::Dense,
    down: nn::Dense,
    mix: nn::Dense,
    head: nn::Dense,
}

impl Net {
    pub fn new(is_split: bool) -> Self {
        set_seed(5);
        let [words, places] = [VOCABULARY, 4].map(|len| nn::Embedding::new(len, 7).weight_init(Init::Normal(0.5)));
        let (mut words, mut places, mut up, mut down, mut mix) =
            (words, places, nn::Dense::new(7, 13), nn::Dense::new(13, 7), nn::Dense::new(7, 7));
        if is_split {
            (words, places, mix) = (words.shard(0), places.shard(1), mix.shard_inputs());
            (up, down) = (up.shard_outputs().gather_output(false), down.shard_inputs());
        }
        let head = nn::Dense::from_parameters(
            words.embedding_table.clone(),
            Some(Parameter::new(Tensor::zeros([VOCABULARY]))),
        );
        Self { words, places, up, down, mix, head }
    }
}

impl Construct for Net {
    fn construct(&self, ids: &Tensor) -> Tensor {
        let x = self.words.call(ids) + self.places.call(&Tensor::arange(ids.dim(1)));
        let x = &x + self.down.call(&self.up.call(&x).gelu());
        self.head.call(&self.mix.call(&x).tanh().mean(1))
    }
}

pub fn dataset() -> Dataset<(Tensor, Tensor)> {
    let ids = Generator::new(9).draw(|| Tensor::randint(0, VOCABULARY as i64, [ITEMS, 4]));
    Dataset::from_tensors((ids.clone(), ids.max(1))).shuffle(3)
}

fn shard() -> Dataset<(Tensor, Tensor)> {
    dataset().shard(distributed::rank(), distributed::size()).batch(BATCH / distributed::size())
}

fn adam(net: &Net) -> optim::AdamW {
    optim::AdamW::new(net.trainable_params(), 1e-2).epsilon(1e-4)
}

#[jit]
fn step(
    all: Option<(&DataParallel, &Tensor)>,
    net: &Net,
    opt: &impl Optimizer,
    batch: &(Tensor, Tensor),
) -> Result<Tensor> {
    let forward = || ops::cross_entropy(&net.call(&batch.0), &batch.1);
    let (loss, grads) = match all {
        Some((all, items)) => all.value_and_grad(net, items, forward)?,
        None => value_and_grad(net, forward)?,
    };
    opt.step(&grads.clip_by_global_norm(0.5)).map(|()| loss)
}

/// Gives the loss of each step.
fn train(
    all: Option<&DataParallel>,
    net: &Net,
    opt: &impl Optimizer,
    epochs: std::ops::Range<usize>,
) -> Result<Tensor> {
    let mut losses = Vec::new();
    for epoch in epochs {
        if let Some(all) = all {
            for next in all.batches(shard().epoch(epoch)) {
                let (batch, items) = next?;
                losses.push(step(Some((all, &items)), net, opt, &batch)?);
            }
        } else {
            for batch in dataset().batch(BATCH).epoch(epoch) {
                losses.push(step(None, net, opt, &batch?)?);
            }
        }
    }
    Ok(ops::stack(&losses, 0))
}

#[track_caller]
pub fn assert_same(cell: &impl Cell, expected: &impl Cell) {
    let (weights, expected) = (io::Weights::of(cell).tensors, io::Weights::of(expected).tensors);
    assert!(weights.keys().eq(expected.keys()));
    weights.iter().for_each(|(name, tensor)| assert_close(tensor, &expected[name], TOLERANCE, name));
}

fn assert_trains_as_one<O: Optimizer>(is_split: bool, bucket: usize, optimizer: impl Fn(&Net, bool) -> O) -> Result<O> {
    let (whole, net) = (Net::new(false), Net::new(is_split));
    let (plain, opt) = (optimizer(&whole, false), optimizer(&net, true));
    if distributed::rank() > 0 {
        net.down.bias.iter().try_for_each(|bias| bias.assign(&Tensor::ones([7])))?;
    }
    let all = DataParallel::new(&(&net, &opt))?.bucket_bytes(bucket);
    let train = |all, net, opt| train(all, net, opt, 0..EPOCHS);
    let run = || train((!is_split).then_some(&all), &net, &opt);
    // With small buckets, one rank does without the compiler.
    let losses = if bucket < 1000 && distributed::rank() == 1 { jit::find_nan(run) } else { run() }?;
    assert_eq!(losses.shape(), [20]);
    assert_close(&losses, &train(None, &whole, &plain)?, TOLERANCE, "the losses");
    assert_same(&opt, &plain);
    assert_eq!(report("step").eager_calls, 0);
    Ok(opt)
}

#[test]
fn data_parallel_training_matches_one_process() {
    on_ranks(&[2, 3], |_, _| {
        [100, usize::MAX]
            .into_iter()
            .try_for_each(|bucket| assert_trains_as_one(false, bucket, |net, _| adam(net)).map(drop))
    });
}

#[test]
fn a_sharded_optimizer_matches_one_process() {
    on_ranks(&[2, 3], |rank, size| {
        let opt = assert_trains_as_one(
            false,
            300,
            |net, is_sharded| if is_sharded { adam(net).sharded() } else { adam(net) },
        )?;
        let moment = opt.get_parameters().named("exp_avg.up.weight").unwrap().value();
        assert_eq!(moment.shape(), [13 / size + usize::from(rank == 0), 7]);
        assert_eq!(distributed::layouts(&opt).len(), 2 * opt.parameters().len());
        let accumulating = |net: &Net, is_sharded: bool| {
            let opt = optim::SGD::new(net.trainable_params(), 0.1);
            optim::Accumulate::new(if is_sharded { opt.sharded() } else { opt }.momentum(0.9), 2)
        };
        assert_trains_as_one(false, usize::MAX, accumulating).map(drop)
    });
}

#[test]
fn split_layers_match_one_process() {
    on_ranks(&[2, 3], |rank, size| {
        assert_trains_as_one(true, 0, |net, _| adam(net)).map(drop)?;
        assert_trains_as_one(
            true,
            usize::MAX,
            |net, is_sharded| if is_sharded { adam(net).sharded() } else { adam(net) },
        )
        .map(drop)?;
        let net = Net::new(true);
        let (name, layout) = &distributed::layouts(&net)[2];
        let rows = [[0..7, 7..13, 0..0], [0..5, 5..9, 9..13]][size - 2][rank].clone();
        assert_eq!(format!("{name}: {layout}"), format!("up.weight: {rows:?} of axis 0 of [13, 7]"));
        for id in [-1, VOCABULARY as i64] {
            assert_fails(&net.words.call(&integers(&[id])), ErrorKind::Index, &id.to_string());
        }
        assert_fails(&nn::Dense::new(4, 1).shard_outputs().call(&Tensor::ones([4])), ErrorKind::Shape, "too short");
        let refusal = DataParallel::new(&net)?.value_and_grad(&net, 1, || Tensor::ones([]));
        assert_error(&refusal.unwrap_err(), ErrorKind::Value, "split layers");
        net.freeze();
        let (head, ids) = (nn::Dense::new(VOCABULARY, 1), integers(&[1, 2]).unsqueeze(0));
        let refusal = DataParallel::new(&head)?.value_and_grad(&head, 1, || head.call(&net.call(&ids)).sum_all());
        assert_error(&refusal.unwrap_err(), ErrorKind::Value, "split layers");
        let opt = optim::SGD::new(head.trainable_params(), 0.1);
        let refusal = Model::new(net, ops::cross_entropy, opt).data_parallel().eval(&shard());
        assert_error(&refusal.unwrap_err(), ErrorKind::Value, "split layers");

        let words = nn::Embedding::new(VOCABULARY, 7);
        let [head, other] = [(); 2].map(|()| nn::Dense::from_parameters(words.embedding_table.clone(), None));
        let (words, head) = (words.shard(0), head.shard_outputs());
        assert!(words.embedding_table == head.weight && head.weight.shard(0) == head.weight);
        assert_fails(&head.weight.shard(1).value(), ErrorKind::Value, "along axis 0 already");
        let refusal = value_and_grad(&(&words, other.shard_inputs()), || Tensor::ones([]));
        assert_error(&refusal.unwrap_err(), ErrorKind::Value, "along axis 0 in one layer and along axis 1 in another");
        Ok(())
    });
}

#[test]
fn each_rank_starts_only_its_part() {
    on_ranks(&[3], |_, _| {
        let sparse = Init::Sparse { sparsity: 0.5, sigma: 1.0 };
        for init in [
            Init::Constant(2.0),
            Init::XavierUniform(1.0),
            Init::Normal(1.0),
            Init::TruncatedNormal(1.0),
            Init::Orthogonal(1.0),
            sparse,
        ] {
            let new = || Generator::new(1).draw(|| nn::initializer(init, [5, 7]));
            for axis in [0, 1] {
                assert_close(&Parameter::new(new()).shard(axis).gather(), &new(), 1e-6, &format!("{init:?}"));
            }
        }
        // No seed has been set, and the ranks still agree.
        let drawn = values(&all_gather(&Tensor::rand([])));
        assert_eq!(drawn, [drawn[0]; 3]);

        let peak = || memory("VmHWM");
        let (before, layer) = (peak(), nn::Dense::new(4096, 6144).weight_init(Init::Constant(1.0)).shard_inputs());
        layer.weight.value().check()?;
        assert!(peak() - before < 4096 * 6144 * 4 * 3 / 4 || Device::default_device()? != Device::CPU);
        Ok(())
    });
}

#[test]
fn ranks_draw_apart_and_share_their_statistics() {
    on_ranks(&[3], |rank, _| {
        let norm = nn::BatchNorm1d::new(2).momentum(0.0);
        let (all, whole, mut drawn) = (DataParallel::new(&norm)?, counting([7, 2]).square(), None);
        let x = whole.split(0, [5, 0, 2]).remove(rank);
        norm.set_train(true);
        let (loss, grads) = all.value_and_grad(&norm, x.dim(0), || {
            drawn = Some(Tensor::rand([]));
            // A batch norm refuses to train on no items.
            _ = norm.call(&if rank == 1 { Tensor::ones([2, 2]) } else { x.clone() });
            x.mean_all()
        })?;
        assert_close(&loss, &whole.mean_all(), 1e-6, "the loss");
        assert!(grads.all_finite().item::<bool>()?);
        assert_close(&norm.moving_mean.value(), &whole.mean(0), 1e-6, "the running mean");
        let (inside, after) = (values(&all_gather(&drawn.unwrap())), values(&all_gather(&Tensor::rand([]))));
        assert!(inside[0] != inside[1] && inside[1] != inside[2] && after == [after[0]; 3]);
        Ok(())
    });
}

#[test]
fn statistics_are_matched_by_their_place_in_the_model() {
    on_ranks(&[2], |rank, _| {
        let norms = [(); 2].map(|()| nn::BatchNorm1d::new(2).momentum(0.0));
        let all = DataParallel::new(&norms)?;
        norms.set_train(true);
        let run = |which: usize| norms[which].call(&(counting([3, 2]) + 100 * which as i64)).sum_all();
        all.value_and_grad(&norms, 3, || run(rank) + run(1 - rank)).map(drop)?;
        assert_close(&norms[1].moving_mean.value(), &(counting([3, 2]).mean(0) + 100), 1e-6, "the running mean");
        let refusal = all.value_and_grad(&norms, 3, || run(rank)).and_then(|(loss, _)| loss.check());
        assert_error(&refusal.unwrap_err(), ErrorKind::Value, "the same running statistics");
        Ok(())
    });
}

#[test]
fn losses_that_are_not_means_of_items_match_one_process() {
    on_ranks(&[3], |_, _| {
        let plain = nn::CrossEntropyLoss::new;
        let weighted = plain().ignore_index(10).weight(&(counting([VOCABULARY]) + 1));
        for loss in [weighted, plain().reduction(nn::Reduction::Sum)] {
            let [mut one, all] = [(); 2].map(|()| {
                let net = Net::new(false);
                let opt = optim::SGD::new(net.trainable_params(), 0.02);
                Model::new(net, loss.clone(), opt)
            });
            let mut all = all.data_parallel();
            all.fit(1, &shard(), &shard(), &mut [])?;
            one.fit(1, &dataset().batch(BATCH), &dataset().batch(ITEMS), &mut [])?;
            assert_same(all.optimizer(), one.optimizer());
            for name in ["loss", "eval_loss"] {
                let [actual, expected] = [&all, &one].map(|model| floats(model.history().get(name).unwrap()));
                assert_close(&actual, &expected, TOLERANCE, name);
            }
        }
        Ok(())
    });
}

/// Each job trains for one more epoch, from the checkpoint of the last.
#[test]
fn checkpoints_load_on_any_number_of_ranks() {
    on_ranks(&[3, 2, 1, 3], |_, _| {
        for is_split in [false, true] {
            let path = folder().unwrap().join(format!("{is_split}.safetensors"));
            let (whole, net) = (Net::new(false), Net::new(is_split));
            let (plain, opt) = (adam(&whole), adam(&net).sharded());
            if path.exists() {
                io::restore(&opt, &path)?;
            }
            let done = opt.get_parameters().named("global_step").unwrap().value().item::<i64>()? as usize / 5;
            train((!is_split).then_some(&DataParallel::new(&opt)?), &net, &opt, done..done + 1)?;
            io::save_checkpoint(&opt, &path)?;
            train(None, &whole, &plain, 0..done + 1)?;
            let loaded = adam(&Net::new(false));
            io::restore(&loaded, &path)?;
            assert_same(&loaded, &plain);
            distributed::barrier()?;
        }
        Ok(())
    });
}

struct StopAt(usize);

impl Callback for StopAt {
    fn on_step_end(&mut self, context: &mut RunContext) -> Result<()> {
        if context.global_step() == self.0 && distributed::rank() == 1 {
            context.request_stop();
        }
        Ok(())
    }
}

/// Three ranks stop in the middle of an epoch, and two go on.
#[test]
fn a_model_trains_evaluates_stops_and_resumes_as_one() {
    on_ranks(&[3, 2], |_, size| {
        let model = |is_sharded: bool| {
            let net = Net::new(false);
            let opt = if is_sharded { adam(&net).sharded() } else { adam(&net) };
            let scaler = amp::LossScaler::new().initial_scale(1024.0).window(6);
            Model::new(net, ops::cross_entropy, opt).metric(train::Accuracy).loss_scaler(scaler).max_norm(0.5)
        };
        let (mut one, mut all, path) =
            (model(false), model(true).data_parallel(), folder().unwrap().join("model.safetensors"));
        if size == 3 {
            all.fit(
                EPOCHS,
                &shard(),
                &shard(),
                &mut [&mut ModelCheckpoint::new(&path).every_steps(7), &mut StopAt(7)],
            )?;
            assert_eq!(all.history().epochs(), 1);
            return Ok(());
        }
        all.restore(&path)?;
        all.fit(EPOCHS, &shard(), &shard(), &mut [])?;
        one.fit(EPOCHS, &dataset().batch(BATCH), &dataset().batch(BATCH), &mut [])?;
        assert_same(all.optimizer(), one.optimizer());
        for name in ["loss", "eval_loss", "eval_accuracy"] {
            let [actual, expected] = [&all, &one].map(|model| floats(model.history().get(name).unwrap()));
            assert_close(&actual, &expected, TOLERANCE, name);
        }
        Ok(())
    });
}

#[test]
fn accumulation_and_half_precision_match_one_process() {
    on_ranks(&[3], |_, _| {
        // A function, whose divisor no rank can know before it has run.
        let loss = |logits: &Tensor, labels: &Tensor| nn::CrossEntropyLoss::new().ignore_index(10).loss(logits, labels);
        let (whole, net) = (Net::new(false), Net::new(false));
        let (plain, opt) = (adam(&whole), optim::Accumulate::new(adam(&net).sharded(), 2));
        let (mut one, mut all) = (Model::new(whole, loss, plain), Model::new(net, loss, opt).data_parallel());
        one.train(2, &dataset().batch(2 * BATCH), &mut [])?;
        all.train(2, &shard(), &mut [])?;
        assert_same(all.net(), one.net());

        let w = Parameter::new(Tensor::ones([5]).cast(DType::BF16));
        let opt = optim::SGD::new(w.clone(), 1e-3).sharded();
        let all = DataParallel::new(&opt)?;
        (0..32).try_for_each(|_| opt.step(&all.value_and_grad(&w, 1, || w.value().sum_all())?.1))?;
        assert_values(&w.value(), &[1.0 - 8.0 / 256.0; 5]);
        Ok(())
    });
}

#[test]
fn whole_parameters_between_split_layers_learn_from_all_the_parts() {
    on_ranks(&[2, 3], |_, _| {
        let gradients = |is_split: bool| {
            let net = Net::new(is_split);
            let whole = [0.5, 0.25, -0.5].map(|value| Parameter::new(Tensor::full([1], value)));
            let loss = |x: &Tensor| {
                let [scale, slope, shift] = whole.each_ref().map(Parameter::value);
                let hidden = net.up.call(x) * &scale + shift;
                let hidden = ops::where_(&hidden.gt(0), &hidden, &hidden * slope);
                (net.down.call(&hidden) * scale).square().sum_all()
            };
            both_ways(&counting([2, 7]).sin(), |x| {
                let gradients = value_and_grad(&whole, || loss(x))?.1;
                Ok(ops::concat(&Vec::from_iter(gradients.iter().map(|(_, gradient)| gradient)), 0))
            })
        };
        let [expected, _] = gradients(false);
        gradients(true).iter().for_each(|actual| assert_close(actual, &expected, TOLERANCE, "the gradients"));
        Ok(())
    });
}

#[test]
fn split_layers_are_cast_and_read_their_parts_in_a_named_type() {
    on_ranks(&[2], |rank, _| {
        let (whole, path) = (Net::new(false), folder().unwrap().join(format!("whole{rank}.safetensors")));
        io::save_checkpoint(&whole, &path)?;
        let rounded =
            |x: &Tensor| Vec::from_iter(values(x).into_iter().map(|x| sporecast::bf16::from_f32(x as f32).to_f64()));
        let (started, used, loaded) = (Net::new(true), Net::new(true), Net::new(true));
        used.call(&integers(&[1, 2]).unsqueeze(0)).check()?;
        loaded.get_parameters().iter().try_for_each(|part| part.assign(&part.value().zeros_like()))?;
        (&started, &used, &loaded).cast(DType::BF16)?;
        io::Weights::open_with(&path, &io::Options::new().dtype(DType::BF16))?.load_into(&loaded)?;
        for net in [started, used, loaded] {
            for (part, exact) in net.get_parameters().iter().zip(&whole.get_parameters()) {
                assert_eq!((part.value().dtype(), values(&part.gather())), (DType::BF16, rounded(&exact.value())));
            }
            assert_eq!(net.call(&integers(&[1, 2]).unsqueeze(0)).dtype(), DType::BF16);
        }

        // The optimizer is split before the cast, and each of its steps alone would round to nothing.
        let w = Parameter::new(Tensor::ones([3]));
        let opt = optim::SGD::new(w.clone(), 1e-3).sharded();
        w.cast(DType::BF16)?;
        (0..16).try_for_each(|_| opt.step(&value_and_grad(&w, || w.value().sum_all())?.1))?;
        assert_eq!(values(&w.value()), [1.0 - 4.0 / 256.0; 3]);
        Ok(())
    });
}
