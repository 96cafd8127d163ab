//! Mutable numbers and sequences, constant tensors, and the warning for what keeps causing traces.

use crate::support::*;
use sporecast::ErrorKind;
use sporecast::prelude::*;

#[test]
fn a_mutable_number_acts_as_the_plain_one_and_does_not_trace_again() {
    #[jit(fullgraph)]
    fn scaled(x: &Tensor, scale: Mutable<f64>, shift: Mutable<i32>, negate: Mutable<bool>) -> [Tensor; 2] {
        let y = x * scale;
        [cond(&negate.tensor(), || -&y, || y.clone()), x + shift]
    }
    let types = [DType::F32, DType::F64, DType::F16, DType::I64].into_iter().filter(|&dtype| supports(dtype));
    let traced = types.map(|dtype| {
        for (scale, shift, negate) in [(0.1, 3, false), (1e-9, -4, true), (7.0, 0, false)] {
            let x = floats(&[1.0, 2000.0]).cast(dtype);
            let expected = [&x * if negate { -scale } else { scale }, &x + shift];
            for (actual, expected) in scaled(&x, mutable(scale), mutable(shift), mutable(negate)).iter().zip(expected) {
                assert_eq!((actual.dtype(), values(actual)), (expected.dtype(), values(&expected)));
            }
        }
    });
    assert_traces("scaled", traced.count() as u64);
}

#[test]
fn a_mutable_sequence_is_joined_and_scanned_at_any_length() {
    #[jit(fullgraph)]
    fn joined(parts: &Mutable<Vec<Tensor>>) -> [Tensor; 4] {
        let scanned = scan(Tensor::zeros([]), &parts.stack(0), |sum, part| (&sum + part.sum_all(), sum)).1;
        [parts.stack(-1), parts.concat(0), parts.concat(1) / parts.len(), scanned]
    }
    for len in [3, 1, 5] {
        let parts = Vec::from_iter((0..len).map(|part| counting([2, 3]) + 6 * part));
        let sums = floats(&Vec::from_iter((0..len).map(|part| (3 * part * (6 * part - 1)) as f32)));
        let expected = [ops::stack(&parts, -1), ops::concat(&parts, 0), ops::concat(&parts, 1) / len, sums];
        joined(&mutable(parts))
            .iter()
            .zip(expected)
            .for_each(|(actual, expected)| assert_close(actual, &expected, 1e-6, "joined"));
    }
    assert_traces("joined", 1);

    #[jit]
    fn end_to_end(parts: &Mutable<Vec<Tensor>>) -> Tensor {
        parts.concat(0).square()
    }
    for lens in [&[2usize, 2][..], &[1, 0, 3], &[2]] {
        let parts = || Vec::from_iter(lens.iter().map(|&len| counting([len])));
        assert_close(&end_to_end(&mutable(parts())), &ops::concat(&parts(), 0).square(), 0.0, "ragged");
    }
    assert_traces("end_to_end", 1);
    let slope = grad(&floats(&[1.0, 2.0]), |x| end_to_end(&mutable(vec![x.clone(), x.narrow(0, 0, 1)])).sum_all());
    assert_values(&slope.unwrap(), &[4.0, 4.0]);
    assert_fails(&mutable(vec![counting([1]), counting([2])]).stack(0), ErrorKind::Shape, "differ on axis 0");
    assert_fails(&end_to_end(&mutable(Vec::new())), ErrorKind::Value, "at least one tensor");
}

#[test]
fn a_constant_tensor_is_folded_and_keyed_by_its_elements() {
    #[jit(fullgraph)]
    fn with_table(x: &Tensor, table: &jit::Constant) -> Result<Tensor> {
        Ok(x * table.exp().sum_all() + table.to_vec::<f32>()?[0])
    }
    for first in [0.0f32, 1.0, 0.0] {
        let table = jit::constant(&floats(&[first, 0.0]));
        assert_values(&with_table(&floats(&[1.0]), &table).unwrap(), &[f64::from(first.exp() + 1.0 + first)]);
        assert!(!jit::inspect(|| with_table(&floats(&[1.0]), &table)).unwrap().compiled().text().contains("exp"));
    }
    assert_traces("with_table", 2);
}

#[test]
fn a_result_is_an_argument() {
    #[jit]
    fn or_code(x: &std::result::Result<Tensor, i32>) -> Tensor {
        x.as_ref().map_or_else(|code| Tensor::full([1], *code), |x| x * 2)
    }
    for (x, expected) in [(Ok(floats(&[1.0])), 2.0), (Err(7), 7.0), (Ok(floats(&[2.0])), 4.0), (Err(8), 8.0)] {
        assert_values(&or_code(&x), &[expected]);
    }
    assert_traces("or_code", 3);
}

#[test]
fn a_number_or_a_guard_that_keeps_causing_traces_is_reported_once_with_its_cure() {
    #[jit(compile_once)]
    fn by_number(x: &Tensor, rate: f32) -> Tensor {
        x * rate
    }
    #[jit]
    fn by_guard(x: &Tensor) -> Tensor {
        x * x.dim(0).get()
    }
    let guard_line = line!() - 2;
    for step in 0..20usize {
        let (x, is_due) = (Tensor::ones([step]), usize::from(step >= 8));
        [by_number(&x, step as f32), by_guard(&x)].iter().for_each(|y| assert_values(y, &vec![step as f64; step]));
        assert_eq!([report("by_number").notes.len(), report("by_guard").notes.len()], [is_due; 2]);
    }
    let [number, guard] = ["by_number", "by_guard"].map(|name| report(name).notes.remove(0));
    assert!(number.contains("the value of `rate`") && number.contains("`mutable`"), "{number}");
    assert!(guard.contains(&format!("{}:{guard_line}", file!())) && guard.contains("use the `Dim` itself"), "{guard}");
}
