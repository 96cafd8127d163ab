//! Operations that users define.

use crate::support::*;
use sporecast::ops::{Kernels, Operation, TensorType};
use sporecast::prelude::*;
use sporecast::{Error, ErrorKind};

/// The squares of a matrix's elements, and the sum of each row of those times a number. It has the parts that are set.
#[derive(Clone, Copy, PartialEq)]
struct Squares {
    factor: f32,
    has_kernel: bool,
    has_decomposition: bool,
    has_gradient: bool,
}

const KERNEL: Squares = Squares { factor: 3.0, has_kernel: true, has_decomposition: false, has_gradient: true };
const DECOMPOSED: Squares = Squares { has_kernel: false, has_decomposition: true, has_gradient: false, ..KERNEL };
const WAYS: [Squares; 4] =
    [KERNEL, DECOMPOSED, Squares { has_kernel: true, ..DECOMPOSED }, Squares { has_gradient: true, ..DECOMPOSED }];

impl Operation for Squares {
    fn name(&self) -> &'static str {
        // The library's kernel of this name must not be taken for it.
        "softmax"
    }

    fn infer(&self, operands: &[TensorType]) -> Result<Vec<TensorType>> {
        let x = Some(&operands[0]).filter(|x| x.shape.len() == 2).ok_or_else(|| Error::other("it takes a matrix"))?;
        Ok(vec![x.clone(), TensorType::new(x.dtype, [x.shape[0]])])
    }

    fn kernels(&self) -> Kernels {
        let factor = self.factor;
        Kernels::new().host(if self.has_kernel { &[DType::F32] } else { &[] }, move |operands, results| {
            let ([squares, sums], x) = (results, operands[0].elements::<f32>()?) else { unreachable!() };
            let (squares, sums) = (squares.elements_mut::<f32>()?, sums.elements_mut::<f32>()?);
            for (index, x) in x.iter().enumerate() {
                squares[index] =
                    Some(x * x).filter(|square| !square.is_nan()).ok_or_else(|| Error::other("it met a NaN"))?;
                sums[index / operands[0].shape()[1]] += factor * x * x;
            }
            Ok(())
        })
    }

    fn decompose(&self, operands: &[Tensor]) -> Option<Vec<Tensor>> {
        self.has_decomposition.then(|| vec![operands[0].square(), operands[0].square().sum(1) * self.factor])
    }

    fn gradient(&self, operands: &[Tensor], _: &[Tensor], gradients: &[Tensor]) -> Option<Vec<Tensor>> {
        self.has_gradient.then(|| vec![(&gradients[0] + gradients[1].unsqueeze(1) * self.factor) * &operands[0] * 2])
    }
}

fn sums(operation: Squares, x: &Tensor) -> Tensor {
    ops::custom(operation, &[x]).map(|mut results| results.remove(1)).into()
}

#[test]
fn an_operation_runs_and_is_differentiated_by_whatever_it_has() {
    for (operation, is_compiled) in WAYS.into_iter().flat_map(|way| [(way, false), (way, true)]) {
        let function = maybe_compiled(is_compiled, |x: &Tensor| {
            let slope = |x: &Tensor| grad(x, |x| sums(operation, x).sum_all());
            let both = ops::custom(operation, &[&(x + 1).t()])?;
            Ok(vec![&both[0] * 2, both[1].clone(), slope(x)?, grad(x, |x| slope(x).map(|slope| slope.sum_all()))?])
        });
        for (dtype, rows) in [(DType::F32, 2), (DType::F32, 3), (DType::BF16, 2), (DType::F16, 0), (DType::F32, 1)] {
            let elements = Vec::from_iter((0..2 * rows).map(|index| index as f64));
            let results = function(&Tensor::arange(2 * rows).cast(dtype).reshape([rows, 2]));
            let column = |first: usize| elements.iter().skip(first).step_by(2).map(|x| (x + 1.0) * (x + 1.0));
            assert!(results.iter().all(|result| result.dtype() == dtype));
            assert_values(&results[0], &Vec::from_iter(column(0).chain(column(1)).map(|square| 2.0 * square)));
            assert_values(&results[1], &[0, 1].map(|first| 3.0 * column(first).sum::<f64>()));
            assert_values(&results[2], &Vec::from_iter(elements.iter().map(|x| 6.0 * x)));
            assert_values(&results[3], &vec![6.0; 2 * rows]);
        }
    }
}

#[test]
fn an_operation_works_in_batches_branches_and_loops() {
    for operation in WAYS {
        let results = both_ways(&Tensor::arange(8).cast(DType::F32).reshape([2, 2, 2]), |x| {
            let batched = vmap(x, |matrix| sums(operation, &matrix));
            let branched =
                grad(x, |x| cond(&x.sum_all().gt(0), || sums(operation, &x.select(0, 1)).sum_all(), || x.sum_all()))?;
            let other = sums(Squares { factor: 1.0, ..operation }, &x.select(0, 0)) - sums(operation, &x.select(0, 0));
            Ok([batched, branched, other])
        });
        for [batched, branched, other] in results {
            assert_values(&batched, &[3.0, 39.0, 123.0, 255.0]);
            assert_values(&branched, &[0.0, 0.0, 0.0, 0.0, 24.0, 30.0, 36.0, 42.0]);
            assert_values(&other, &[-2.0, -26.0]);
        }
    }
}

#[test]
fn the_graph_keeps_the_operation_until_it_is_made_legal() -> Result<()> {
    let x = Tensor::ones([2, 2]).cast(DType::BF16);
    for (operation, stays) in [(KERNEL, true), (DECOMPOSED, false)] {
        let function = jit::closure(|x: &Tensor| sums(operation, x));
        let inspection = jit::inspect(|| function.call(&x))?;
        let has_line =
            |text: String, ty: &str| text.lines().any(|line| line.contains("= softmax(") && line.contains(ty));
        assert!(has_line(inspection.traced.text(), ": bf16["));
        assert_eq!(has_line(inspection.compiled().text(), ": f32["), stays);
    }
    Ok(())
}

#[test]
fn what_an_operation_lacks_or_refuses_is_an_error() {
    let x = Tensor::ones([2, 2]);
    let cases = [
        (KERNEL, Tensor::ones([2]), ErrorKind::Other, "it takes a matrix"),
        (KERNEL, &x * f64::NAN, ErrorKind::Other, "it met a NaN"),
        (KERNEL, x.cast(DType::I32), ErrorKind::DType, "`softmax` has no kernel for i32 elements"),
    ];
    for (operation, x, kind, words) in cases {
        assert_fails(&sums(operation, &x), kind, words);
        assert_fails(&jit::closure(|x: &Tensor| sums(operation, x)).call(&x), kind, words);
    }
    let error = grad(&x, |x| sums(Squares { has_gradient: false, ..KERNEL }, x).sum_all()).unwrap_err();
    assert_error(&error, ErrorKind::Gradient, "neither a gradient rule nor a decomposition");
    assert_error(&ops::custom(KERNEL, &[]).unwrap_err(), ErrorKind::Value, "at least one operand");
}

#[test]
fn a_kernel_that_fails_in_a_step_changes_no_parameter() {
    let weight = Parameter::new(Tensor::ones([2, 2]));
    let step = jit::closure(|(weight, x): &(Parameter, Tensor)| {
        weight.assign(&(weight.value() + 1))?;
        Ok::<_, Error>(sums(KERNEL, &(weight.value() * x)))
    });
    assert_values(&step.call(&(weight.clone(), Tensor::ones([2]))).unwrap(), &[24.0, 24.0]);
    assert!(step.call(&(weight.clone(), Tensor::full([2], f64::NAN))).and_then(|sums| sums.check()).is_err());
    assert_values(&weight.value(), &[2.0; 4]);
}

/// Its kernel makes a compiled call, and its decomposition has the wrong shape.
#[derive(PartialEq)]
struct Nested;

impl Operation for Nested {
    fn name(&self) -> &'static str {
        "nested"
    }

    fn infer(&self, operands: &[TensorType]) -> Result<Vec<TensorType>> {
        Ok(operands.into())
    }

    fn kernels(&self) -> Kernels {
        Kernels::new().host(&[DType::F32], |operands, results| {
            let x = floats(operands[0].elements()?).to(Device::CPU);
            let doubled = jit::closure(|x: &Tensor| x * 2).call(&x).to_vec::<f32>()?;
            results[0].elements_mut().map(|result| result.copy_from_slice(&doubled))
        })
    }

    fn decompose(&self, operands: &[Tensor]) -> Option<Vec<Tensor>> {
        (operands[0].dtype() == DType::I32).then(|| vec![operands[0].sum_all()])
    }
}

#[test]
fn a_kernel_may_use_tensors_itself_and_a_decomposition_is_checked() {
    let nested = |x: &Tensor| Tensor::from(ops::custom(Nested, &[x]).map(|mut results| results.remove(0)));
    both_ways(&floats(&[1.0, 2.0]), |x| Ok(nested(&(x + 1)) + 1)).iter().for_each(|y| assert_values(y, &[5.0, 7.0]));
    // A read makes the trace compute it.
    let reading = jit::closure(|x: &Tensor| x * nested(x).sum_all().item::<f32>().unwrap());
    assert_values(&reading.call(&floats(&[1.0, 2.0])), &[6.0, 12.0]);
    assert_fails(
        &nested(&Tensor::ones([2]).cast(DType::I32)),
        ErrorKind::Shape,
        "`decompose` of `nested` gives i64 []",
    );
}

#[derive(Cell)]
struct Layer(#[cell(skip)] Squares);

impl Construct for Layer {
    fn construct(&self, x: &Tensor) -> Tensor {
        sums(self.0, x)
    }
}

#[test]
fn an_export_writes_the_decomposition() -> Result<()> {
    let (folder, x) = (tempfile::tempdir().unwrap(), Tensor::ones([2, 2]));
    let path = folder.path().join("layer.sporecast");
    io::export(&Layer(Squares { has_kernel: true, ..DECOMPOSED }), &x, &path)?;
    assert_values(&io::load(&path)?.run(&[Tensor::ones([3, 4])])?[0], &[12.0; 3]);
    assert_error(&io::export(&Layer(KERNEL), &x, &path).unwrap_err(), ErrorKind::Format, "which has no decomposition");
    Ok(())
}

/// The `bf16` elements at some indices, as `f16`.
#[derive(PartialEq)]
struct Pick {
    has_kernel: bool,
}

impl Operation for Pick {
    fn name(&self) -> &'static str {
        "pick"
    }

    fn infer(&self, operands: &[TensorType]) -> Result<Vec<TensorType>> {
        (operands[0].dtype == DType::BF16).then_some(()).ok_or_else(|| Error::other("it takes bf16"))?;
        Ok(vec![TensorType::new(DType::F16, operands[1].shape.clone())])
    }

    fn kernels(&self) -> Kernels {
        Kernels::new().host(if self.has_kernel { &[DType::F32, DType::I64] } else { &[] }, |operands, results| {
            let (x, indices) = (operands[0].elements::<f32>()?, operands[1].elements::<i64>()?);
            results[0].elements_mut::<f32>()?.iter_mut().zip(indices).for_each(|(y, &at)| *y = x[at as usize]);
            Ok(())
        })
    }

    fn decompose(&self, operands: &[Tensor]) -> Option<Vec<Tensor>> {
        (!self.has_kernel).then(|| vec![operands[0].index_select(0, &operands[1])])
    }

    fn gradient(&self, operands: &[Tensor], _: &[Tensor], gradients: &[Tensor]) -> Option<Vec<Tensor>> {
        let places = operands[1].unsqueeze(1).eq(Tensor::arange(operands[0].dim(0))).cast(DType::F32);
        Some(vec![gradients[0].cast(DType::F32).matmul(&places), Tensor::zeros([])])
    }
}

#[test]
fn an_operation_chooses_its_own_half_types_and_gives_no_gradient_for_integers() {
    let inputs = (floats(&[1.0, 2.0, 3.0]).cast(DType::BF16), integers(&[2, 0, 2]));
    for has_kernel in [true, false] {
        let results = both_ways(&inputs, |(x, indices)| {
            let pick = |x: &Tensor| Ok(ops::custom(Pick { has_kernel }, &[x, indices])?.remove(0));
            Ok((pick(x)?, grad(x, |x| pick(x).map(|y| y.sum_all()))?))
        });
        for (y, gradient) in results {
            assert_eq!(
                (y.dtype(), values(&y), values(&gradient)),
                (DType::F16, vec![3.0, 1.0, 3.0], vec![1.0, 0.0, 2.0])
            );
        }
    }
}
