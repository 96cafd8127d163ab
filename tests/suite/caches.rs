//! A compiled graph is never stale, and the caches are bounded and can be seen into.

use crate::support::*;
use sporecast::prelude::*;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

#[test]
fn a_changed_field_gives_another_graph_and_two_instances_share_one() {
    #[jit]
    struct Doubler {
        skip: bool,
        shift: Tensor,
    }
    impl Construct for Doubler {
        fn construct(&self, x: &Tensor) -> Tensor {
            if self.skip { x * 2 } else { x * 2 + &self.shift }
        }
    }
    let (mut layer, x) = (Doubler { skip: false, shift: floats(&[1.0]) }, floats(&[3.0]));
    for (skip, expected) in [(false, 7.0), (true, 6.0), (false, 7.0)] {
        layer.skip = skip;
        assert_values(&layer.call(&x), &[expected]);
    }
    layer.shift = floats(&[5.0]);
    assert_values(&layer.call(&x), &[11.0]);
    assert_values(&Doubler { skip: false, shift: floats(&[-6.0]) }.call(&x), &[0.0]);
    let reasons: Vec<_> = report("Doubler").reasons.into_iter().map(|trace| trace.reason).collect();
    assert!(
        matches!(&reasons[..], [first, second] if first == "first call" && second.contains("another path")),
        "{reasons:?}"
    );
}

#[test]
fn the_training_mode_is_part_of_the_key() {
    #[jit]
    struct Noisy(nn::Dropout);
    impl Construct for Noisy {
        fn construct(&self, x: &Tensor) -> Tensor {
            self.0.call(x)
        }
    }
    let net = Noisy(nn::Dropout::new(0.5));
    for training in [true, false, true] {
        net.set_train(training);
        let mut distinct = values(&net.call(&Tensor::ones([1000])));
        distinct.sort_by(f64::total_cmp);
        distinct.dedup();
        assert_eq!(distinct, if training { vec![0.0, 2.0] } else { vec![1.0] });
    }
}

#[test]
fn floats_are_keyed_by_their_bits_and_generic_instances_by_their_types() {
    #[jit(compile_once)]
    fn over(x: &Tensor, divisor: f64) -> Tensor {
        x / divisor
    }
    #[jit]
    fn times_size<T>(x: &Tensor) -> Tensor {
        x * size_of::<T>()
    }
    let x = floats(&[1.0]);
    for divisor in [0.0, -0.0, f64::NAN, f64::NAN] {
        assert_values(&over(&x, divisor), &[1.0 / divisor]);
    }
    assert_eq!(report("over").traces, 3);
    assert_values(&ops::concat(&[times_size::<u8>(&x), times_size::<u64>(&x)], 0), &[1.0, 8.0]);
}

#[test]
fn cells_of_different_types_behind_one_pointer_get_their_own_graphs() {
    #[jit]
    fn through(cell: &dyn Construct, x: &Tensor) -> Tensor {
        cell.call(x)
    }
    assert_values(&through(&nn::ReLU, &floats(&[0.0])), &[0.0]);
    assert_values(&through(&nn::Sigmoid, &floats(&[0.0])), &[0.5]);
}

#[test]
fn one_parameter_or_tensor_passed_twice_is_not_two() {
    #[jit]
    fn double_then_add(p: &Parameter, q: &Parameter) -> Result<Tensor> {
        p.assign(&(p.value() * 2))?;
        Ok(p.value() + q)
    }
    #[jit]
    fn difference(a: &Tensor, b: &Tensor) -> Tensor {
        a - b
    }
    let fresh = || Parameter::new(floats(&[1.0, 2.0]));
    for _ in 0..2 {
        let p = fresh();
        assert_values(&double_then_add(&fresh(), &fresh()).unwrap(), &[3.0, 6.0]);
        assert_values(&double_then_add(&p, &p).unwrap(), &[4.0, 8.0]);
        assert_values(&difference(&p.value(), &p.value()), &[0.0, 0.0]);
        assert_values(&difference(&p.value(), &fresh().value()), &[1.0, 2.0]);
    }
}

#[test]
fn a_parameters_value_passed_beside_it_is_not_mistaken_for_other_tensors() {
    #[jit]
    fn add_to(p: &Parameter, x: &Tensor) -> Result<Tensor> {
        p.assign(&(p.value() + x))?;
        Ok(x * 1.5)
    }
    let p = Parameter::new(floats(&[2.0]));
    assert_values(&add_to(&p, &p.value()).unwrap(), &[3.0]);
    assert_values(&add_to(&p, &floats(&[10.0])).unwrap(), &[15.0]);
    assert_values(&add_to(&p, &p.value()).unwrap(), &[21.0]);
    assert_values(&p.value(), &[28.0]);
}

#[test]
fn nothing_that_someone_holds_is_overwritten() {
    #[jit]
    fn bump(p: &Parameter, x: &Tensor) -> Result<(Tensor, Tensor)> {
        p.assign(&(p.value() + 1))?;
        Ok((x + 10, p.value()))
    }
    let p = Parameter::new(floats(&[0.0, 0.0]));
    let mut held = Vec::new();
    for step in 0..8 {
        let (before, (sum, after)) =
            ((step % 3 == 0).then(|| p.value().narrow(0, 1, 1)), bump(&p, &floats(&[step as f32])).unwrap());
        held.extend(before.map(|view| (view, step)).into_iter().chain([(sum, step + 10)]));
        held.extend((step % 4 == 0).then(|| (after.select(0, 0), step + 1)));
    }
    held.iter().for_each(|(tensor, expected)| assert_values(tensor, &[f64::from(*expected)]));
    assert_values(&p.value(), &[8.0, 8.0]);
}

#[test]
fn packed_weights_follow_every_kind_of_update() {
    #[jit]
    fn infer(net: &nn::SequentialCell, x: &Tensor) -> Tensor {
        net.call(x)
    }
    #[jit]
    fn shrink(net: &nn::SequentialCell) -> Result<()> {
        net.trainable_params().iter().try_for_each(|p| p.assign(&(p.value() * 0.9)))
    }
    set_seed(1);
    let net = nn::SequentialCell::new()
        .append(nn::Conv2d::new(32, 32, 3))
        .append(nn::BatchNorm::new(32))
        .append(nn::Flatten)
        .append(nn::Dense::new(32 * 256, 40));
    let x = Tensor::randn([2, 32, 16, 16]);
    for round in 0..4 {
        (0..3).for_each(|_| assert_close(&infer(&net, &x), &net.call(&x), 1e-4, "inference"));
        match round % 2 {
            0 => shrink(&net).unwrap(),
            _ => net.get_parameters().iter().for_each(|p| p.assign(&(p.value() + 0.01)).unwrap()),
        }
    }
}

#[test]
fn two_families_of_shapes_keep_their_own_graphs() {
    #[jit]
    fn two_families(x: &Tensor) -> Tensor {
        x.sum(2)
    }
    let shapes = [[2, 5], [3, 5], [8, 7], [8, 9], [4, 5], [8, 11], [6, 5], [8, 12]];
    for [rows, columns] in shapes {
        assert_values(&two_families(&Tensor::ones([rows, columns, 3])), &vec![3.0; rows * columns]);
    }
    for (shape, sizes) in [([7, 5, 3], "f32[x.dim(0), 5, 3]"), ([8, 2, 3], "f32[8, x.dim(1), 3]")] {
        let graph = jit::inspect(|| two_families(&Tensor::ones(shape))).unwrap().compiled().text();
        assert!(graph.contains(sizes), "{graph}");
    }
    assert_eq!(report("two_families").full.entries, 0);
}

#[cfg(feature = "compile-cache")]
#[test]
fn a_new_process_finds_its_graphs_on_disk_unless_they_are_stale_or_damaged() {
    #[jit]
    fn kept_on_disk(net: &nn::SequentialCell, opt: &optim::Adam, x: &Tensor, labels: &Tensor) -> Result<Tensor> {
        let scores = || net.call(&cond(&x.sum_all().gt(0), || x.clone(), || -x));
        let (loss, grads) = value_and_grad(net, || ops::cross_entropy(&scores(), labels))?;
        opt.step(&grads).map(|()| loss)
    }
    let work = || {
        set_seed(1);
        let net = nn::SequentialCell::new().append(nn::Conv2d::new(1, 2, 3)).append(nn::MaxPool2d::new(2));
        let net = net.append(nn::Flatten).append(nn::Dense::new(8, 3));
        let opt = optim::Adam::new(net.trainable_params(), 0.1);
        let step = |rows: usize, label: i64| {
            kept_on_disk(&net, &opt, &Tensor::randn([rows, 1, 4, 4]), &integers(&vec![label; rows]))
        };
        let losses = [2, 3, 2].map(|rows| step(rows, 1).unwrap().item::<f32>().unwrap());
        let error = step(2, 7).and_then(|loss| loss.check()).unwrap_err();
        println!("<{losses:?} {error}|{}>", report("kept_on_disk").loaded);
    };
    let folder = tempfile::tempdir().unwrap();
    let run = || {
        let output = in_own_process(&[("SPORECAST_CACHE_DIR", folder.path().to_str().unwrap())], work)?;
        let (results, loaded) = output.rsplit_once('<')?.1.split_once('>')?.0.split_once('|')?;
        Some((results.to_owned(), loaded.parse::<usize>().unwrap()))
    };
    let Some((results, 0)) = run() else { return assert!(is_own_process()) };
    assert!(results.contains(file!()), "{results}");
    assert_eq!(run(), Some((results.clone(), 2)));
    let entries =
        Vec::from_iter(std::fs::read_dir(folder.path().join("graphs")).unwrap().map(|entry| entry.unwrap().path()));
    let [mut damaged, mut stale] = [0, 1].map(|entry| std::fs::read(&entries[entry]).unwrap());
    *damaged.last_mut().unwrap() ^= 1;
    // After the checksum comes what tells the program's build.
    stale[4] ^= 1;
    let checksum = crc32fast::hash(&stale[4..]).to_le_bytes();
    stale[..4].copy_from_slice(&checksum);
    entries.iter().zip([damaged, stale]).for_each(|(path, bytes)| std::fs::write(path, bytes).unwrap());
    assert_eq!([run(), run()], [0, 2].map(|loaded| Some((results.clone(), loaded))));
}

#[test]
fn data_from_the_host_that_changes_is_not_frozen() {
    static CALLS: AtomicUsize = AtomicUsize::new(0);
    #[jit]
    fn rotated(x: &Tensor) -> Tensor {
        let start = CALLS.fetch_add(1, Relaxed) as i64;
        x.index_select(0, &integers(&[start % 3, (start + 1) % 3]))
    }
    #[jit]
    fn shifted(x: &Tensor) -> Tensor {
        x + floats(&[1.0, 2.0, 3.0])
    }
    for call in 0..5 {
        assert_values(&rotated(&counting([3])), &[call % 3, (call + 1) % 3].map(f64::from));
        assert_values(&shifted(&counting([3])), &[1.0, 3.0, 5.0]);
    }
    assert_traces("rotated", 2);
    assert_traces("shifted", 1);
}

#[test]
fn a_guard_is_reported_with_its_line_and_traces_once_for_each_outcome() {
    const LINE: u32 = line!() + 3;
    #[jit]
    fn long_or_short(x: &Tensor) -> Tensor {
        if x.dim(0) > 4 { x + 1 } else { x - 1 }
    }
    for len in [5, 9, 2, 0, 4, 100] {
        assert_values(&long_or_short(&Tensor::zeros([len])), &vec![if len > 4 { 1.0 } else { -1.0 }; len]);
    }
    let reasons = report("long_or_short").reasons;
    assert_eq!((reasons.len(), &*reasons[1].reason), (2, "`x.dim(0) >= 5` does not hold"));
    assert!(reasons[1].line.starts_with(&format!("{}:{LINE}:", file!())), "{}", reasons[1].line);
}

#[test]
fn two_thousand_lengths_leave_the_caches_bounded() {
    #[jit]
    fn general(x: &Tensor) -> Tensor {
        x.sum_all() + x.dim(0)
    }
    #[jit]
    fn pinned(x: &Tensor, shift: usize) -> Tensor {
        x.sum_all() + x.dim(0).get() + shift
    }
    let warnings = in_own_process(&[], || {
        for len in 1..=2000 {
            let x = Tensor::ones([len]);
            (0..if len < 50 { 5 } else { 1 }).for_each(|_| assert_values(&general(&x), &[2.0 * len as f64]));
            if len <= 200 {
                assert_values(&(pinned(&x, 0) + pinned(&Tensor::ones([0]), len)), &[3.0 * len as f64]);
            }
        }
        let (general, pinned) = (report("general"), report("pinned"));
        assert_eq!((general.traces, general.real.entries, general.full.entries), (1, 16, 1));
        // Sizes that are pinned fill the paths for one `shift`. The other shifts share a path.
        assert_eq!((pinned.traces, pinned.real.entries, pinned.eager_calls), (34, 34, 168), "{pinned}");
    });
    assert!(warnings.as_ref().is_none_or(|text| text.matches("sporecast: warning").count() == 2), "{warnings:?}");
}

#[test]
fn recycling_empties_the_caches_and_functions_go_on_working() {
    #[jit]
    fn triple(x: &Tensor) -> Tensor {
        x * 3
    }
    in_own_process(&[], || {
        let before = triple(&floats(&[1.0]));
        memory_recycle();
        assert!(jit::report().functions.is_empty());
        assert_values(&(triple(&before) + before), &[12.0]);
        assert_eq!(report("triple").traces, 1);
    });
}

#[test]
fn the_switch_runs_everything_eagerly() {
    static RUNS: AtomicUsize = AtomicUsize::new(0);
    #[jit]
    fn noted(x: &Tensor) -> Tensor {
        x + RUNS.fetch_add(1, Relaxed)
    }
    in_own_process(&[("SPORECAST_JIT", "0")], || {
        (0..3).for_each(|run| assert_values(&noted(&floats(&[0.0])), &[f64::from(run)]));
        assert!(jit::report().functions.is_empty());
    });
}

#[test]
fn changing_data_from_the_host_is_noticed_under_every_guard() {
    static CALLS: AtomicUsize = AtomicUsize::new(0);
    #[jit]
    fn by_length(x: &Tensor, call: &Tensor) -> Tensor {
        floats(&[if x.dim(0) > 1 { CALLS.load(Relaxed) as f32 } else { -1.0 }]) - call
    }
    for (call, len) in [1, 1, 2, 2, 2].into_iter().enumerate() {
        CALLS.store(call, Relaxed);
        assert_values(&by_length(&Tensor::zeros([len]), &floats(&[if len > 1 { call as f32 } else { -1.0 }])), &[0.0]);
    }
}

#[test]
fn a_hidden_tensor_that_is_also_the_first_argument_is_not_taken_for_it() {
    #[jit]
    struct Anchored(#[cell(skip)] Tensor);
    impl Construct for Anchored {
        fn construct(&self, x: &Tensor) -> Tensor {
            x - &self.0
        }
    }
    let anchor = floats(&[1.0, 2.0]);
    let cell = Anchored(anchor.clone());
    (0..2).for_each(|_| assert_values(&cell.call(&anchor), &[0.0, 0.0]));
    assert_values(&cell.call(&floats(&[10.0, 20.0])), &[9.0, 18.0]);
}
