//! Bad input gives an error that names the cause, the operation, the cell and the line.

use crate::support::*;
use sporecast::ErrorKind::{self, *};
use sporecast::ops::{AttentionOptions, Conv2dOptions, Pool2dOptions};
use sporecast::prelude::{Cell, Construct, Optimizer, Parameter, Result, Tensor, jit, nn, ops, optim, value_and_grad};

#[jit]
fn compiled_mistake(function: fn(&Tensor) -> Tensor, x: &Tensor) -> Tensor {
    function(x)
}

#[test]
fn each_mistake_is_named_eager_and_compiled() {
    fn image(x: &Tensor) -> Tensor {
        x.reshape([1, 1, 2, 3])
    }
    /// A function of an `f32` tensor `[2, 3]`.
    type Row = (fn(&Tensor) -> Tensor, ErrorKind, &'static str);
    let rows: &[Row] = &[
        (|x| x + x.t(), Shape, "add: the shapes [2, 3] and [3, 2] do not broadcast"),
        (|x| x.matmul(x), Shape, "3 columns but the right one has 2 rows"),
        (|x| x.matmul(&x.sum_all()), Shape, "scale with `*`"),
        (|x| x.reshape([4, -1]), Shape, "cannot arrange 6 elements as [4, -1]"),
        (|x| x.reshape([-1, -1]), Shape, "more than one -1"),
        (|x| x.reshape([-2, -3]), Shape, "negative size"),
        (|x| x.slice(0, ..0).reshape([0, -1]), Shape, "spell it out"),
        (|x| x.sum(2), Shape, "axis 2 does not exist in a tensor of rank 2"),
        (|x| x.sum([0, -2]), Shape, "twice"),
        (|x| x.permute([0]), Shape, "must name each"),
        (|x| x.squeeze(0), Shape, "has size 2, not 1"),
        (|x| x.broadcast_to([4, 3]), Shape, "cannot broadcast [2, 3] to [4, 3]"),
        (|x| x.narrow(1, 2, 2), Shape, "2 elements from position 2 do not fit"),
        (|x| x.narrow(1, i64::MIN, i64::MAX), Shape, "do not fit"),
        (|x| x.select(0, -3), Index, "index -3 is out of range"),
        (|x| x.slice_step(0, .., 0), Value, "step must not be 0"),
        (|x| x.split(1, [1, 1]).remove(1), Shape, "do not add up to 3"),
        (|x| x.chunk(0, usize::MAX).remove(0), Value, "number of parts"),
        (|x| x.slice(1, ..0).max(1), Shape, "no element"),
        (|x| x.reshape((x.dim(0) / 0, -1)), Value, "divided by zero"),
        (|x| x.reshape([x.dim(5)]), Shape, "dim: axis 5"),
        (|x| x.pad(&[(-1, 0)], 0), Value, "use `slice`"),
        (|x| x.pad(&[(i64::MAX, i64::MAX)], 0), Memory, "too large"),
        (|x| ops::concat(&[x, &x.t()], 0), Shape, "equal on every axis but 0"),
        (|_| ops::stack(&[] as &[Tensor], 0), Value, "at least one"),
        (|x| x.index_select(0, &integers(&[2])), Index, "index 2 is out of range for axis 0 of size 2"),
        (|x| x.index_select(1, &integers(&[-1])), Index, "index -1 is out of range"),
        (|x| x.gather(1, &integers(&[0, 3]).unsqueeze(1)), Index, "index 3 is out of range"),
        (|x| x.index_select(0, x), DType, "indices must be integers"),
        (|x| ops::where_(x, 1, 0), DType, "condition must be bool"),
        (|x| !x, DType, "not defined for f32"),
        (|x| ops::cross_entropy(x, &integers(&[0, -1])), Index, "-1"),
        (|x| ops::mse_loss(&x.narrow(1, 0, 1), &x.select(1, 0)), Shape, "cannot broadcast"),
        (|x| ops::dropout(x, 1.5), Value, "from 0 to 1"),
        (|x| ops::attention(x, &x.t(), &x.t(), &AttentionOptions::new()), Shape, "3 features but keys have 2"),
        (
            |x| ops::conv2d(&image(x), &Tensor::ones([1, 1, 3, 3]), None, &Conv2dOptions::new()),
            Shape,
            "smaller kernel or more padding",
        ),
        (
            |x| ops::conv2d(&image(x), &Tensor::ones([1, 2, 1, 1]), None, &Conv2dOptions::new()),
            Shape,
            "weights expect 2",
        ),
        (|x| ops::conv2d(&image(x), &image(x), None, &Conv2dOptions::new().stride(0)), Value, "stride must be"),
        (|x| ops::max_pool2d(x, &Pool2dOptions::new(2)), Shape, "[batch, channels, height, width]"),
        (|x| ops::max_pool2d(&image(x), &Pool2dOptions::new(2).padding(2)), Value, "smaller than the window"),
        (|_| Tensor::from_vec(vec![1, 2, 3], [2, 2]), Shape, "got 3 elements, but the shape [2, 2] holds 4"),
        (|_| Tensor::zeros([usize::MAX]), Memory, "too large"),
        (|_| Tensor::randn([1 << 30, 1 << 30]), Memory, "too large to allocate"),
        (|x| ops::attention(x, &x.t(), &x.t(), &AttentionOptions::new().dropout(0.1)), Shape, "3 features"),
        (|x| Tensor::zeros([x.sum(5).shape()[1]]), Shape, "axis 5"),
        (|_| Tensor::arange(-1), Shape, "negative"),
        (|_| Tensor::randint(3, 3, [1]), Value, "3..3"),
        (|_| Tensor::zeros(vec![1; 33]), Shape, "at most 32 axes"),
    ];
    let x = counting([2, 3]);
    for &(function, kind, words) in rows {
        assert_fails(&function(&x), kind, words);
        assert_fails(&compiled_mistake(function, &x), kind, words);
        assert_error(
            &sporecast::grad(&x, |x| compiled_mistake(function, x).sum_all())
                .and_then(|result| result.check().and(compiled_mistake(function, &x).check()))
                .unwrap_err(),
            kind,
            words,
        );
    }
}

#[test]
fn layers_of_impossible_sizes_fail_when_they_are_used() {
    let x = Tensor::zeros([1, 4, 4, 4]);
    assert_fails(&nn::Dense::new(usize::MAX, 2).call(&x), Memory, "too large");
    assert_fails(&nn::Conv2d::new(4, 6, 3).groups(4).call(&x), Value, "do not divide into 4 groups");
    assert_fails(&nn::MultiheadAttention::new(4, 3).call(&x), Value, "do not divide into 3 heads");
    assert_fails(&nn::Dropout::new(f64::NAN).call(&x), Value, "from 0 to 1");
    assert_fails(&nn::BatchNorm::new(3).call(&x), Shape, "4 channels");
    assert_fails(&nn::LayerNorm::new(3).call(&x), Shape, "must end in");
}

#[test]
fn a_tensor_too_large_for_the_memory_is_an_error_and_small_ones_still_work() {
    assert_fails(&Tensor::zeros([1i64 << 36]), Memory, "bytes");
    assert_values(&Tensor::ones([1]), &[1.0]);
}

#[test]
fn the_first_error_travels_to_wherever_data_leaves_or_state_changes() {
    let p = Parameter::new(floats(&[1.0]));
    let bad = (floats(&[1.0, 2.0]).reshape([3]) + &p).sum(7).matmul(&Tensor::ones([9, 9]));
    let opt = optim::SGD::new(p.clone(), 0.1);
    let errors = [
        bad.to_vec::<f32>().unwrap_err(),
        bad.item::<f32>().unwrap_err(),
        bad.dim(0).try_get().unwrap_err(),
        Tensor::zeros(bad.shape()).check().unwrap_err(),
        p.assign(&bad).unwrap_err(),
        value_and_grad(&p, || bad.clone()).unwrap_err(),
        opt.step(&[(p.clone(), bad.clone())].into_iter().collect()).unwrap_err(),
        compiled_mistake(Tensor::relu, &bad).check().unwrap_err(),
    ];
    errors.iter().for_each(|error| assert_error(error, Shape, "reshape: cannot arrange 2 elements as [3]"));
    assert_values(&p.value(), &[1.0]);
    assert_error(&p.value().to_vec::<f64>().unwrap_err(), DType, "the elements are f32, not f64");
    assert_error(&floats(&[]).item::<f32>().unwrap_err(), Shape, "0 elements, not 1");
}

#[derive(Cell)]
struct Block {
    table: nn::Embedding,
    mix: nn::Dense,
}

const LOOKUP_LINE: u32 = line!() + 4;

impl Construct for Block {
    fn construct(&self, ids: &Tensor) -> Tensor {
        let vectors = self.table.call(ids);
        self.mix.call(&vectors)
    }
}

#[jit]
struct Outer {
    blocks: Vec<Block>,
}

impl Construct for Outer {
    fn construct(&self, ids: &Tensor) -> Tensor {
        self.blocks.iter().fold(Tensor::zeros([]), |sum, block| sum + block.call(ids))
    }
}

#[test]
fn an_error_names_the_operands_the_path_of_the_cell_and_the_users_line() {
    let net = |rows, width| Outer {
        blocks: [(9, 4), (rows, width)]
            .map(|(rows, width)| Block { table: nn::Embedding::new(rows, 4), mix: nn::Dense::new(width, 2) })
            .into(),
    };
    let message = |net: Outer| net.call(&integers(&[5])).check().unwrap_err().to_string();
    let (early, late) = (message(net(9, 3)), message(net(5, 4)));
    let start =
        "Dense: the input [1, 4] must have the layer's 3 channels on its last axis\n  operands: f32 [1, 4], f32 [2, 3]";
    assert!(early.starts_with(start), "{early}");
    assert!(late.starts_with("Embedding: index 5 is out of range"), "{late}");
    for (message, field, line) in [(early, "mix", LOOKUP_LINE + 1), (late, "table", LOOKUP_LINE)] {
        assert!(message.contains(&format!("Outer.blocks.1.{field}\n  at {}:{line}:", file!())), "{message}");
    }
}

#[test]
fn an_unknown_device_is_an_error_from_every_constructor() {
    #[jit]
    fn fresh() -> Result<Tensor> {
        Ok(Tensor::ones([1]))
    }
    in_own_process(&[("SPORECAST_DEVICE", "tpu")], || {
        for x in [Tensor::zeros([1]), Tensor::rand([1]), floats(&[1.0]), fresh().into()] {
            assert_fails(&x, Device, "SPORECAST_DEVICE: `tpu` is not the name of a device");
        }
    });
}

#[test]
fn the_cause_of_an_error_can_be_had_as_its_source() {
    use std::error::Error as _;
    let missing = sporecast::io::Weights::open("missing.safetensors").unwrap_err();
    let kind = missing.source().and_then(|source| source.downcast_ref()).map(std::io::Error::kind);
    assert_eq!(kind, Some(std::io::ErrorKind::NotFound));
    let error = Tensor::from(Err(sporecast::Error::other(std::fmt::Error))).exp().check().unwrap_err();
    assert!(error.source().is_some_and(|source| source.is::<std::fmt::Error>()));
}
