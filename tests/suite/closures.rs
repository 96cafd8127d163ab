//! Compiled closures.

use crate::support::*;
use sporecast::prelude::*;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

#[derive(Default)]
struct Runs(AtomicUsize);

impl Runs {
    fn add(&self) {
        self.0.fetch_add(1, Relaxed);
    }

    fn take(&self) -> usize {
        self.0.swap(0, Relaxed)
    }
}

#[test]
fn captured_parameters_modes_and_tensors_stay_live() {
    for is_checked in [true, false] {
        let (weight, drop, shift, runs) =
            (Parameter::new(floats(&[2.0])), nn::Dropout::new(1.0), floats(&[10.0]), Runs::default());
        let compiled = jit::closure(|x: &Tensor| {
            runs.add();
            drop.call(&(x * &weight)) + &shift
        });
        let compiled = if is_checked { compiled } else { compiled.compile_once() };
        assert_values(&compiled.call(&floats(&[1.0])), &[12.0]);
        weight.assign(&floats(&[3.0])).unwrap();
        assert_values(&compiled.call(&floats(&[2.0])), &[16.0]);
        assert_eq!(runs.take(), 1 + usize::from(is_checked));
        for x in [4.0, 5.0] {
            let (_, grads) = value_and_grad(&weight, || compiled.call(&floats(&[x]))).unwrap();
            assert_values(grads.get(&weight).unwrap(), &[x.into()]);
        }
        drop.set_train(true);
        assert_values(&compiled.call(&floats(&[2.0])), &[10.0]);
    }
}

#[test]
fn a_training_closure_equals_eager_code() {
    let train = |is_compiled: bool| {
        set_seed(2);
        let net = nn::SequentialCell::new().append(nn::Dense::new(2, 4)).append(nn::Dropout::new(0.5));
        let opt = optim::Adam::new(net.trainable_params(), 0.1);
        net.set_train(true);
        let step = |x: &Tensor| -> Result<Tensor> {
            let (loss, grads) = value_and_grad(&net, || net.call(x).square().mean_all())?;
            opt.step(&grads).map(|()| loss)
        };
        let compiled = jit::closure(step).config(jit::JitConfig::new().fullgraph(true));
        let call = |x: Tensor| if is_compiled { compiled.call(&x) } else { step(&x) }.unwrap();
        ops::stack(&[3, 2, 5, 3].map(|rows| call(Tensor::randn([rows, 2]))), 0)
    };
    assert_close(&train(true), &train(false), 1e-5, "the losses");
}

#[test]
fn a_captured_tensor_that_is_replaced_is_not_stale() {
    let (first, kept) = (floats(&[1.0, 2.0]), Mutex::new(None));
    let field = Mutex::new(first.clone());
    let compiled = jit::closure(|x: &Tensor| x * &*field.lock().unwrap());
    assert_values(&compiled.call(&floats(&[1.0])), &[1.0, 2.0]);
    *kept.lock().unwrap() = Some(floats(&[5.0, 6.0]));
    *field.lock().unwrap() = kept.lock().unwrap().take().unwrap();
    assert_values(&compiled.call(&floats(&[1.0])), &[5.0, 6.0]);
    assert_values(&first, &[1.0, 2.0]);
}

#[test]
fn closures_that_are_made_at_one_place_share_their_graphs() {
    const FIRST_LINE: u32 = line!() + 6;
    let (runs, x) = (Runs::default(), floats(&[1.0]));
    let weights = [2.0, 3.0].map(|value| Parameter::new(floats(&[value])));
    let function = |weight: &Parameter, scale: f64, way: u32| {
        let body = |x: &Tensor| (runs.add(), x * weight * scale).1;
        match way {
            0 => jit::closure(body).call(&x),
            1 => jit::closure(body).hash_args(weight).call(&x),
            2 => jit::closure(body).hash_args((weight, scale)).compile_once().call(&x),
            _ => jit::closure(body).compile_once().call(&x),
        }
    };
    for (way, code_runs) in [(0, 8), (1, 8), (2, 4)] {
        for (weight, scale, expected) in [(0, 2.0, 4.0), (1, 2.0, 6.0), (1, 5.0, 15.0), (0, 5.0, 10.0)].repeat(2) {
            assert_values(&function(&weights[weight], scale, way), &[expected]);
        }
        let location = format!("{}:{}", file!(), FIRST_LINE + way);
        let report = jit::report().functions.into_iter().find(|function| function.location == location).unwrap();
        assert_eq!((runs.take(), report.traces), (code_runs, 2), "{report}");
    }
    assert_values(&function(&weights[0], 1.0, 3), &[2.0]);
    weights[0].assign(&floats(&[7.0])).unwrap();
    assert_values(&function(&weights[0], 1.0, 3), &[7.0]);
    assert_eq!(runs.take(), 1);
}
