//! `Model`, its metrics and callbacks, and resuming.

use crate::support::*;
use data::Dataset;
use sporecast::ErrorKind;
use sporecast::prelude::*;
use std::path::Path;
use train::*;

type Noisy = Model<nn::SequentialCell, optim::Accumulate<optim::Adam>>;

/// A run with every kind of state: moments, a schedule, sums of gradients, statistics, dropout and noisy data.
fn noisy_run() -> (Noisy, Dataset<(Tensor, Tensor)>) {
    let x = Generator::new(0).draw(|| Tensor::randn([28, 3]));
    let set =
        Dataset::from_tensors((x.clone(), x.argmax(1))).shuffle(1).batch(4).map(|(x, y)| (x.randn_like() * 0.1 + x, y));
    let net = nn::SequentialCell::new()
        .append(nn::BatchNorm::new(3))
        .append(nn::Dropout::new(0.2))
        .append(nn::Dense::new(3, 3));
    let adam = optim::Adam::new(net.trainable_params(), 0.1).schedule(optim::Schedule::cosine(12, 0.1));
    (Model::new(net, ops::cross_entropy, optim::Accumulate::new(adam, 2)).metric(Accuracy), set.prefetch(2))
}

struct AfterStep<F>(F);

impl<F: FnMut(&mut RunContext)> Callback for AfterStep<F> {
    fn on_step_end(&mut self, context: &mut RunContext) -> Result<()> {
        self.0(context);
        Ok(())
    }
}

#[test]
fn a_run_that_is_killed_and_resumed_ends_on_the_same_bits() {
    const FOLDER: &str = "SPORECAST_TEST_RUN";
    /// Goes on from the checkpoint if there is one, and else starts from a seed.
    fn run(folder: &Path, last_step: usize) {
        let checkpoint = folder.join("run.safetensors");
        set_seed(if checkpoint.exists() { 99 } else { 1 });
        let (mut model, set) = noisy_run();
        if checkpoint.exists() {
            model.restore(&checkpoint).unwrap();
        }
        let kill = &mut AfterStep(|context: &mut RunContext| {
            if context.global_step() == last_step {
                std::process::exit(9)
            }
        });
        let (save, log) =
            (&mut ModelCheckpoint::new(checkpoint).every_steps(3), &mut CsvLogger::new(folder.join("log.csv")));
        model.fit(3, &set, &set, &mut [save, log, kill]).unwrap();
    }
    if let Ok(job) = std::env::var(FOLDER) {
        let (last_step, folder) = job.split_once(' ').unwrap();
        return run(Path::new(folder), last_step.parse().unwrap());
    }
    let [whole, broken] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    run(whole.path(), 0);
    // A device compiles its kernels anew in each process.
    for last_step in if cases(1) == 1 { &[4, 8, 11, 21, 0][..] } else { &[11, 0] } {
        let mut child = own_process("");
        child.env(FOLDER, format!("{last_step} {}", broken.path().display()));
        assert_eq!(child.output().unwrap().status.code(), Some(if *last_step == 0 { 0 } else { 9 }));
    }
    let [a, b] = [&whole, &broken]
        .map(|folder| ["run.safetensors", "log.csv"].map(|name| std::fs::read(folder.path().join(name)).unwrap()));
    assert!(a == b, "the checkpoints or the logs differ");
    let log = String::from_utf8(a[1].clone()).unwrap();
    assert!(log.starts_with("epoch,eval_accuracy,eval_loss,loss\n1,") && log.lines().count() == 4, "{log}");

    let (mut model, _) = noisy_run();
    io::restore(model.net(), whole.path().join("run.safetensors")).unwrap();
    io::save_checkpoint(model.net(), whole.path().join("net")).unwrap();
    assert_error(&model.restore(whole.path().join("net")).unwrap_err(), ErrorKind::Format, "no `Model` saved it");
}

#[test]
fn early_stopping_and_the_best_checkpoint_go_by_the_history() {
    // Each step takes 1 off the weight, so the loss on the other set is least after the third.
    let net = nn::Dense::from_parameters(Parameter::new(Tensor::zeros([1, 1])), None);
    let set = |target: f64| Dataset::from_tensors((Tensor::ones([1, 1]), Tensor::full([1, 1], target))).batch(1);
    let mut model = Model::new(net.clone(), nn::L1Loss::new(), optim::SGD::new(net.trainable_params(), 1.0));
    let (folder, goal) = (tempfile::tempdir().unwrap(), Goal::lowest("eval_loss"));
    let (best, board) = (folder.path().join("new/best"), &mut TensorBoard::new(folder.path().join("board")));
    let callbacks: &mut [&mut dyn Callback] =
        &mut [&mut ModelCheckpoint::new(&best).best(goal.clone()), &mut EarlyStopping::new(goal, 2), board];
    model.fit(50, &set(-100.0), &set(-3.0), callbacks).unwrap();
    assert_eq!(model.history().get("eval_loss").unwrap(), [2.0, 1.0, 0.0, 1.0, 2.0]);
    model.train(2, &set(-100.0), &mut []).unwrap();
    assert_values(&model.predict(&Tensor::ones([1, 1])), &[-7.0]);
    io::restore(&net, best).unwrap();
    assert_values(&net.weight.value(), &[-3.0]);

    // The length of the first record and its checksum, as TensorBoard's own writer has them, and a scalar.
    let events =
        std::fs::read(std::fs::read_dir(folder.path().join("board")).unwrap().next().unwrap().unwrap().path()).unwrap();
    assert_eq!(events[..12], [26, 0, 0, 0, 0, 0, 0, 0, 18, 155, 216, 45]);
    let scalar = [&b"\n\x04loss\x15"[..], &96f32.to_le_bytes()].concat();
    assert!(events.windows(scalar.len()).any(|bytes| bytes == scalar));

    let unknown = model.train(1, &set(0.0), &mut [&mut EarlyStopping::new(Goal::highest("accuracy"), 1)]);
    assert_error(&unknown.unwrap_err(), ErrorKind::Value, "there is no figure `accuracy`");
    assert_error(&model.train(9, &set(0.0).slice(0..0), &mut []).unwrap_err(), ErrorKind::Value, "no items");
}

#[test]
fn metrics_count_over_uneven_batches() {
    let scores = floats(&[3.0, 2.0, 1.0, 3.0, 2.0, 1.0, 1.0, 3.0, 2.0, 1.0, 2.0, 3.0, 3.0, 1.0, 2.0]).reshape([5, 3]);
    let set = Dataset::from_tensors((scores, integers(&[0, 1, 1, 0, -100]))).batch(3);
    let opt = || optim::SGD::new(Parameter::new(Tensor::ones([])), 0.0);
    let model = Model::new(nn::ReLU, |x: &Tensor, _: &Tensor| x.mean_all(), opt());
    let figures =
        model.metric(Accuracy).metric(TopKAccuracy(2)).metric(Precision).metric(Recall).metric(F1).eval(&set).unwrap();
    let found = ["loss", "accuracy", "top2_accuracy", "precision", "recall", "f1"].map(|name| figures[name]);
    assert_near(&found, &[2.0, 0.5, 0.75, 0.5, 1.0 / 3.0, (0.5 + 2.0 / 3.0) / 3.0], 1e-6, "classes");

    let set = Dataset::from_tensors((floats(&[2.0, -1.0, 0.5]), floats(&[1.0, 1.0, 1.0]))).batch(2);
    let figures = Model::new(nn::Identity::new(), nn::L1Loss::new(), opt())
        .metric(MAE)
        .metric(MSE)
        .metric(Accuracy)
        .eval(&set)
        .unwrap();
    assert_near(
        &["loss", "mae", "mse", "accuracy"].map(|name| figures[name]),
        &[3.5 / 3.0, 3.5 / 3.0, 1.75, 2.0 / 3.0],
        1e-6,
        "numbers",
    );
}

#[test]
fn closures_that_capture_other_settings_share_no_graph() {
    let set = Dataset::from_tensors((floats(&[1.0]), floats(&[0.0]))).batch(1);
    let loss = |factor: f64| {
        let opt = optim::SGD::new(Parameter::new(Tensor::ones([])), 0.0);
        Model::new(nn::ReLU, move |x: &Tensor, _: &Tensor| x.sum_all() * factor, opt).eval(&set).unwrap()["loss"]
    };
    assert_eq!([2.0, 3.0].map(loss), [2.0, 3.0]);
}

#[test]
fn a_cell_prints_as_a_table() {
    let dense = nn::Dense::new(3, 3);
    let net =
        nn::SequentialCell::new().append(dense.clone()).append(nn::BatchNorm::new(3)).append(nn::ReLU).append(dense);
    let rows = [
        "cell  type              parameters",
        "      SequentialCell            24",
        "0     Dense                     12",
        "1     BatchNorm                 12",
        "2     ReLU                       0",
        "3     Dense                      0",
        "24 parameters: 18 trainable, 6 frozen",
    ];
    assert_eq!(net.summary().to_string(), rows.join("\n"));
}
