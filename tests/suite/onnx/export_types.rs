//! Exports every primitive for every element type, on the values at which runtimes and types part ways. With
//! `SPORECAST_ONNX_DIR`, `tests/onnx_runtime.py` then runs the same files.

use crate::support::*;
use sporecast::DType::*;
use sporecast::ErrorKind;
use sporecast::ops::{Conv2dOptions, Order, Pool2dOptions, where_};
use sporecast::prelude::*;
use std::path::{Path, PathBuf};

const DTYPES: [DType; 13] = [F64, F32, F16, BF16, I64, I32, I16, I8, U64, U32, U16, U8, Bool];

/// NumPy has no `bf16`, so that goes in and out as `f32`.
fn portable(x: Tensor) -> Tensor {
    if x.dtype() == BF16 { x.cast(F32) } else { x }
}

#[derive(Cell)]
struct Typed {
    #[cell(skip)]
    function: fn(&Tensor) -> Tensor,
    #[cell(skip)]
    dtype: DType,
}

impl Construct for Typed {
    fn construct(&self, x: &Tensor) -> Tensor {
        portable((self.function)(&x.cast(self.dtype)))
    }
}

/// A vector of 24 elements.
fn edges(dtype: DType) -> Tensor {
    let limits = Tensor::from([f64::NEG_INFINITY, f64::INFINITY]).cast(dtype);
    if dtype.is_float() {
        let largest = [(F64, f64::MAX), (F32, f32::MAX.into()), (F16, 65504.0), (BF16, 3.389e38)];
        let largest = largest.iter().find(|entry| entry.0 == dtype).unwrap().1;
        let small =
            [0.0, 1.0, -1.0, 0.5, -0.75, 2.5, -3.5, 3.0, 7.0, 1e-4, -1e-6, 0.1, 20.0, -20.0, 300.0, -129.0, 6e4];
        let large = [largest, f64::NAN, -largest, 2f64.powi(31), 2f64.powi(63)];
        return ops::concat(&[Tensor::from(small).cast(dtype), Tensor::from(large).cast(dtype), limits], 0);
    }
    let small = [0, 1, -1, 2, -2, 3, -3, 5, 7, -7, 21, 39, 64, 100, -100, 255];
    let large = [40_000, 3_000_000_019, -3_000_000_019, (1 << 53) + 1, i64::MAX - 2, i64::MIN + 1];
    ops::concat(&[integers(&small).cast(dtype), integers(&large).cast(dtype), limits], 0)
}

/// Every element against every other.
fn pairs(x: &Tensor, function: impl Fn(&Tensor, &Tensor) -> Tensor) -> Tensor {
    function(&x.unsqueeze(1), x)
}

/// An integer 0 would be an error.
fn divisors(x: &Tensor) -> Tensor {
    if x.dtype().is_float() { x.clone() } else { where_(&x.eq(0), x.ones_like(), x) }
}

/// Each row has an element, and the two after it.
fn triples(x: &Tensor) -> Tensor {
    ops::stack(&[x.clone(), x.roll(0, -1), x.roll(0, -2)], 1)
}

/// Floats whose sums do not depend on their order.
fn tame(x: &Tensor) -> Tensor {
    if x.dtype().is_float() { where_(&x.abs().lt(1000), x, x.ones_like()) } else { x.clone() }
}

/// Factors whose product is never 0, though it wraps.
fn small_odd(x: &Tensor) -> Tensor {
    (places(x) * 6 + 1).cast(x.dtype())
}

fn places(x: &Tensor) -> Tensor {
    Tensor::arange(x.dim(0)) * 7 % 5
}

fn image(x: &Tensor) -> Tensor {
    x.reshape([1, 1, -1, 4])
}

type Case = (&'static str, fn(&Tensor) -> Tensor);

macro_rules! unary {
    ($($name:ident)*) => { [$((stringify!($name), Tensor::$name as fn(&Tensor) -> Tensor)),*] };
}

macro_rules! casts {
    ($($dtype:ident)*) => { [$((concat!("to_", stringify!($dtype)), (|x| x.cast($dtype)) as fn(&Tensor) -> Tensor)),*] };
}

fn cases() -> Vec<Case> {
    let unary = unary!(abs sign relu recip sqrt rsqrt exp expm1 log log1p sin cos tan asin acos atan sinh asinh cosh tanh
        sigmoid erf floor ceil round trunc gelu gelu_erf nonzero);
    let others: &[Case] = &[
        ("neg", |x| -x),
        ("not", |x| !x),
        ("add", |x| pairs(x, |a, b| a + b)),
        ("sub", |x| pairs(x, |a, b| a - b)),
        ("mul", |x| pairs(x, |a, b| a * b)),
        ("div", |x| pairs(x, |a, b| a / b)),
        ("pow", |x| pairs(x, |a, b| a.pow(b))),
        ("pow_of_numbers", |x| ops::stack(&[0, 1, 2, 5, 40].map(|exponent| x.pow(exponent)), 0)),
        ("maximum", |x| pairs(x, |a, b| a.maximum(b))),
        ("minimum", |x| pairs(x, |a, b| a.minimum(b))),
        ("floor_divide", |x| pairs(x, |a, b| a.floor_divide(divisors(b)))),
        ("floor_divide_by_number", |x| x.floor_divide(3)),
        ("remainder", |x| pairs(x, |a, b| a.remainder(divisors(b)))),
        ("bits", |x| pairs(x, |a, b| ops::stack(&[a & b, a | b, a ^ b], 0))),
        ("compare", |x| pairs(x, |a, b| ops::stack(&[a.eq(b), a.ne(b), a.lt(b), a.le(b)], 0))),
        ("where", |x| pairs(x, |a, b| where_(&places(x).gt(1), a, b))),
        ("gradient", |x| grad(&tame(x), |x| (x.relu() * x.tanh()).sum_all()).into()),
        ("views", |x| ops::concat(&[triples(x).t().flatten(0, 1), x.flip(0), x.slice_step(0, 1.., 3)], 0)),
        ("broadcast", |x| ops::concat(&[x.broadcast_to([2, -1]), x.ones_like().unsqueeze(0)], 0)),
        ("pad", |x| x.pad(&[(1, 2)], false)),
        ("strided_gradient", |x| grad(&tame(x), |x| x.slice_step(0, .., 2).square().sum_all()).into()),
        ("sum", |x| triples(&tame(x)).sum(1)),
        ("prod", |x| triples(&tame(x)).prod(1)),
        ("prod_of_any_length", |x| {
            ops::stack(&[x.slice(0, ..0), x.slice(0, 1..), x.slice(0, 2..)].map(|x| small_odd(&x).prod(0)), 0)
        }),
        ("sum_of_none", |x| triples(x).slice(0, ..0).sum([0, 1])),
        ("cumsum", |x| triples(&tame(x)).cumsum(1)),
        ("max", |x| ops::concat(&[triples(x).max(1), triples(x).t().max(0), triples(x).max(0)], 0)),
        ("min", |x| ops::concat(&[triples(x).min(1), triples(x).t().min(0), triples(x).min(0)], 0)),
        ("argmax", |x| triples(x).argmax(1)),
        ("argmin", |x| triples(x).argmin(1)),
        ("argsort", |x| {
            ops::stack(&[Order::Ascending, Order::Descending].map(|order| x.tile([2]).argsort(0, order)), 0)
        }),
        ("topk", |x| x.flip(0).tile([2]).topk(0, 3).1),
        ("matmul", |x| triples(&tame(x)).matmul(&triples(&tame(x)).t())),
        ("index_select", |x| x.index_select(0, &(places(x) + 17))),
        ("gather", |x| x.gather(0, &(places(x) + 17))),
        ("index_add", |x| tame(x).index_add(0, &places(x), &tame(x))),
        ("scatter_add", |x| tame(x).scatter_add(0, &places(x), &tame(x))),
        ("scatter", |x| x.scatter(0, &places(x), x)),
        ("softmax", |x| triples(&tame(x)).softmax(1)),
        ("log_softmax", |x| triples(&tame(x)).log_softmax(1)),
        ("layer_norm", |x| ops::layer_norm(&tame(x), &x.ones_like(), &x.ones_like(), 1e-5)),
        ("large_layer_norm", |x| {
            ops::layer_norm(&triples(x), &triples(x).ones_like().select(0, 0), &x.select(0, 0), 1e-5)
        }),
        ("large_rms_norm", |x| ops::rms_norm(&triples(x), &triples(x).ones_like().select(0, 0), 1e-5)),
        ("large_mean", |x| ops::stack(&[x, x], 1).mean(1)),
        ("large_norm", |x| triples(x).norm(1)),
        ("large_prod", |x| ops::stack(&[x, x, &x.recip()], 1).prod(1)),
        ("conv", |x| ops::conv2d(&image(&tame(x)), &image(&tame(x)).narrow(2, 0, 2), None, &Conv2dOptions::new())),
        ("max_pool", |x| ops::max_pool2d(&image(x), &Pool2dOptions::new(2))),
        ("avg_pool", |x| ops::avg_pool2d(&image(&tame(x)).narrow(2, 0, 4), &Pool2dOptions::new(2))),
        ("cond", |x| cond(&x.select(0, 1).ne(0), || x.flip(0), || x.clone())),
        ("scan", |x| scan(x.select(0, 0), x, |state, element| (element, state)).1),
    ];
    [&unary[..], &casts!(F64 F32 F16 BF16 I64 I32 I16 I8 U64 U32 U16 U8 Bool), others].concat()
}

/// Those whose files have an operator that is not imported.
const NOT_IMPORTED: [&str; 12] =
    ["tan", "asin", "acos", "atan", "sinh", "asinh", "cosh", "nonzero", "not", "bits", "cond", "scan"];

/// Integers must be exact, and each float within a few roundings of `dtype`.
fn first_difference(actual: &Tensor, expected: &Tensor, dtype: DType) -> Option<String> {
    assert_eq!((actual.dtype(), actual.shape().to_vec()), (expected.dtype(), expected.shape().to_vec()));
    let is_same = if expected.dtype().is_float() {
        let [a, e] = [actual, expected].map(|x| x.cast(F64));
        let tolerance = e.abs() * if matches!(dtype, F16 | BF16) { 1e-2 } else { 1e-5 } + 1e-6;
        a.eq(&e) | a.is_nan() & e.is_nan() | e.is_finite() & (a - &e).abs().le(tolerance)
    } else {
        actual.eq(expected)
    };
    let at = is_same.to_vec::<bool>().unwrap().iter().position(|is_same| !is_same)?;
    Some(format!("element {at} is {}, not {}", values(actual)[at], values(expected)[at]))
}

fn export_all(folder: &Path) -> Result<()> {
    let mut faults = Vec::new();
    for (name, function) in cases() {
        // Most functions are not defined for some type.
        let is_defined = |dtype: &DType| function(&edges(*dtype)).check().is_ok();
        let dtypes = Vec::from_iter(DTYPES.into_iter().filter(is_defined));
        assert!(dtypes.len() >= 4, "{name} takes only {dtypes:?}");
        for dtype in dtypes {
            let (cell, x, case) = (Typed { function, dtype }, portable(edges(dtype)), format!("{name}-{dtype}"));
            let (path, expected) = (folder.join(format!("{case}.onnx")), cell.construct(&x));
            io::export(&cell, &x, &path)?;
            io::save_tensors([("input0", &x), ("output0", &expected)], path.with_extension("safetensors"))?;
            if !NOT_IMPORTED.contains(&name) {
                let difference = first_difference(&io::load(&path)?.run(&[&x])?[0], &expected, dtype);
                faults.extend(difference.map(|difference| format!("{case}: {difference}")));
            }
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
    Ok(())
}

#[test]
fn every_primitive_is_exported_for_every_type() {
    // A file does not depend on the device, and only the CPU has every type.
    in_own_process(&[("SPORECAST_DEVICE", "cpu")], || {
        let scratch = tempfile::tempdir().unwrap();
        let folder = std::env::var_os("SPORECAST_ONNX_DIR").map_or(scratch.path().into(), PathBuf::from).join("types");
        std::fs::create_dir_all(&folder).unwrap();
        export_all(&folder).unwrap();
    });
}

#[test]
fn what_fails_in_the_cell_fails_in_its_file() -> Result<()> {
    let scratch = tempfile::tempdir().unwrap();
    let folder = std::env::var_os("SPORECAST_ONNX_DIR").map_or(scratch.path().into(), PathBuf::from).join("failures");
    std::fs::create_dir_all(&folder).unwrap();
    let cases: [(Case, ErrorKind); 7] = [
        (("index_select", |x| x.index_select(0, x)), ErrorKind::Index),
        (("gather", |x| x.gather(0, x)), ErrorKind::Index),
        (("index_add", |x| x.index_add(0, x, x)), ErrorKind::Index),
        (("scatter_add", |x| x.scatter_add(0, x, x)), ErrorKind::Index),
        (("cross_entropy", |x| ops::cross_entropy_per_item(&Tensor::ones([2, 2]), x)), ErrorKind::Index),
        (("floor_divide", |x| x.floor_divide(x + 1)), ErrorKind::Value),
        (("remainder", |x| x.remainder(x + 1)), ErrorKind::Value),
    ];
    for ((name, function), kind) in cases {
        let (cell, path) = (Typed { function, dtype: I64 }, folder.join(format!("{name}.onnx")));
        let (good, bad) = (integers(&[1, 0]), integers(&[0, -1]));
        io::export(&cell, &good, &path)?;
        io::save_tensors([("good", &good), ("bad", &bad)], path.with_extension("safetensors"))?;
        let graph = io::load(&path)?;
        assert_close(&graph.call(&good), &cell.construct(&good), 1e-6, name);
        assert_eq!(
            [cell.construct(&bad), graph.call(&bad)].map(|y| y.check().unwrap_err().kind()),
            [kind; 2],
            "{name}"
        );
    }
    Ok(())
}
