//! `#[jit(capture = ast)]`.

use crate::support::*;
use sporecast::ErrorKind;
use sporecast::prelude::*;

#[test]
fn if_and_while_on_tensors_stay_in_the_graph() {
    #[jit(capture = ast, fullgraph)]
    fn collatz(start: Tensor) -> (Tensor, Tensor) {
        let (mut steps, mut peak, mut n) = (start.zeros_like(), start.clone(), start);
        while n.ne(1) {
            n = if (&n % 2).eq(0) { n.floor_divide(2) } else { n * 3 + 1 };
            if n.gt(&peak) {
                peak = n.clone();
            }
            steps += 1;
        }
        (steps, peak)
    }
    for (start, expected) in [(6i64, (8, 16)), (1, (0, 1)), (7, (16, 52))] {
        let (steps, peak) = collatz(Tensor::scalar(start));
        assert_eq!((steps.item::<i64>().unwrap(), peak.item::<i64>().unwrap()), expected);
    }
    assert_traces("collatz", 1);
}

#[test]
fn chains_of_branches_give_values_assign_and_have_gradients() {
    #[jit(capture = ast, fullgraph)]
    fn piecewise(x: &Tensor, calls: &Parameter) -> Result<Tensor> {
        let y;
        if x.lt(0) {
            y = -x;
        } else if x.lt(1) {
            calls.assign(&(calls.value() + 1))?;
            y = x.square();
        } else {
            let mut x = x * 3;
            x -= 2;
            y = x;
        }
        Ok(y)
    }
    let calls = Parameter::frozen(Tensor::zeros([]));
    for (x, slope) in [(-2.0, -1.0), (0.25, 0.5), (4.0, 3.0), (0.5, 1.0)] {
        assert_values(&grad(&Tensor::full([], x), |x| piecewise(x, &calls)).unwrap(), &[slope]);
    }
    assert_values(&calls.value(), &[2.0]);
    assert_traces("piecewise", 1);
    assert_error(
        &piecewise(&Tensor::ones([2]), &calls).unwrap_err(),
        ErrorKind::Shape,
        "if: the condition has 2 elements",
    );
}

#[test]
fn plain_conditions_keep_their_meaning() {
    fn is_even(number: usize) -> bool {
        number.is_multiple_of(2)
    }
    #[jit(capture = ast)]
    fn plain_flow(x: &Tensor, flag: bool, extra: Option<Tensor>) -> Tensor {
        let (mut parts, mut count, mut more) = (vec![x.clone()], 0, true);
        while more {
            if is_even(count) {
                parts.push(x * 2);
            } else {
                parts.push(x * 3);
            }
            count += 1;
            more = count < 3;
        }
        for number in 0.. {
            if is_even(number) {
                continue;
            }
            if flag {
                break;
            }
            return x.clone();
        }
        if let Some(extra) = extra {
            parts.push(extra);
        }
        let first = if flag { &parts[0] } else { x };
        ops::concat(&parts, 0) + first
    }
    assert_values(&plain_flow(&floats(&[1.0]), true, Some(floats(&[9.0]))), &[2.0, 3.0, 4.0, 3.0, 10.0]);
    assert_values(&plain_flow(&floats(&[1.0]), false, None), &[1.0]);
}

#[test]
fn a_cell_converts_its_construct() {
    #[jit(fullgraph)]
    struct Shrink {
        limit: f32,
    }
    impl Construct for Shrink {
        #[jit(capture = ast)]
        fn construct(&self, x: &Tensor) -> Tensor {
            let mut x = x.clone();
            while x.max_all().gt(self.limit) {
                x /= 2;
            }
            x
        }
    }
    let cell = Shrink { limit: 1.5 };
    assert_values(&cell.call(&floats(&[8.0, 2.0])), &[1.0, 0.25]);
    assert_values(&cell.call(&floats(&[3.0])), &[1.5]);
    assert_traces("Shrink", 1);
}

#[test]
fn an_early_return_on_a_tensor_stays_in_the_graph() {
    #[jit(capture = ast, fullgraph)]
    fn early(mut x: Tensor, calls: &Parameter) -> Result<Tensor> {
        if x.lt(0) {
            return Ok(x);
        }
        x *= 2;
        if x.gt(2) {
            calls.assign(&(calls.value() + 1))?;
            if x.gt(10) {
                return Ok(x.square());
            }
            x *= 3;
        }
        Ok(x + 1)
    }
    let calls = Parameter::frozen(Tensor::zeros([]));
    for (x, y, slope) in [(-1.0, -1.0, 1.0), (0.5, 2.0, 2.0), (2.0, 13.0, 6.0), (6.0, 144.0, 48.0)] {
        assert_values(&early(Tensor::full([], x), &calls).unwrap(), &[y]);
        assert_values(&grad(&Tensor::full([], x), |x| early(x.clone(), &calls)).unwrap(), &[slope]);
    }
    assert_values(&calls.value(), &[4.0]);
    assert_traces("early", 2);
}

#[test]
fn loops_break_continue_and_return_on_tensors() {
    #[jit(capture = ast, fullgraph)]
    fn sum_of_odd(limit: &Tensor) -> (Tensor, Tensor) {
        let (mut n, mut sum) = (limit.zeros_like(), limit.zeros_like());
        while n.lt(limit) {
            n += 1;
            if (&n % 2).eq(0) {
                continue;
            }
            sum += &n;
            if sum.gt(20) {
                break;
            }
        }
        (n, sum)
    }
    #[jit(capture = ast, fullgraph)]
    fn halved(mut x: Tensor) -> Tensor {
        loop {
            if x.lt(1) {
                return x * 10;
            }
            x /= 2;
        }
    }
    #[jit(capture = ast, fullgraph)]
    fn first_above(rows: &Tensor, bound: &Tensor) -> Result<Tensor> {
        let mut sum = bound.zeros_like();
        'rows: for row in rows {
            for factor in [1, 2] {
                if (&row * factor).gt(bound) {
                    return Ok(&row * factor + sum);
                }
                if row.lt(0) {
                    continue 'rows;
                }
            }
            sum += row;
        }
        Ok(-sum)
    }
    let check = || {
        for (limit, expected) in [(4, [4.0, 4.0]), (0, [0.0, 0.0]), (100, [9.0, 25.0])] {
            let (n, sum) = sum_of_odd(&Tensor::full([], limit));
            assert_values(&ops::stack(&[n, sum], 0), &expected);
        }
        for (x, slope) in [(5.0, 1.25), (0.5, 10.0)] {
            assert_values(&grad(&Tensor::full([], x), |x| halved(x.clone())).unwrap(), &[slope]);
        }
        for (rows, expected) in [(&[1.0, -4.0, 3.0, 9.0][..], 7.0), (&[1.0, 2.0], -3.0), (&[], 0.0), (&[6.0], 6.0)] {
            assert_values(&first_above(&floats(rows), &Tensor::full([], 5)).unwrap(), &[expected]);
        }
    };
    if in_own_process(&[("SPORECAST_JIT", "0")], check).is_some() {
        check();
        ["sum_of_odd", "halved", "first_above"].into_iter().for_each(|name| assert_traces(name, 1));
    }
}

#[test]
fn for_goes_over_a_tensor_or_a_size_in_one_graph_and_over_anything_else_as_ever() {
    #[jit(capture = ast, fullgraph)]
    fn horner(coefficients: &Tensor, x: &Tensor, layers: &[nn::ReLU], repeats: usize) -> Tensor {
        let (mut y, mut steps) = (x.zeros_like(), Vec::new());
        for coefficient in coefficients {
            y = y * x + coefficient;
        }
        for index in 1..coefficients.dim(0) {
            y += index * 100;
        }
        for layer in layers {
            for step in 0..repeats {
                steps.push(step);
                y = layer.call(&y);
            }
        }
        y + steps.len()
    }
    for (coefficients, y) in [(&[1.0, 2.0, 3.0][..], 313.0), (&[4.0], 6.0), (&[], 2.0), (&[1.0, 0.0], 104.0)] {
        assert_values(&horner(&floats(coefficients), &Tensor::full([], 2), &[nn::ReLU], 2), &[y]);
    }
    assert_traces("horner", 1);
}

#[test]
fn what_a_block_declares_ends_with_it() {
    static SCALE: std::sync::Mutex<f32> = std::sync::Mutex::new(1.0);
    #[jit(capture = ast)]
    fn locking(x: &Tensor, skips: bool) -> Tensor {
        {
            let scale = SCALE.lock().unwrap();
            if skips {
                return x * *scale;
            }
        }
        x + *SCALE.try_lock().unwrap()
    }
    #[jit(capture = ast)]
    fn hiding(x: &Tensor, skips: bool) -> Tensor {
        const K: i32 = 1;
        {
            const K: i32 = 1000;
            if skips {
                return x * K;
            }
        }
        x + K
    }
    #[jit(capture = ast)]
    fn late_item(x: &Tensor) -> Tensor {
        if x.sum_all().gt(K) {
            return x.clone();
        }
        const K: i32 = 7;
        x + K
    }
    let x = floats(&[5.0]);
    assert_values(&ops::concat(&[locking(&x, false), hiding(&x, false), late_item(&x)], 0), &[6.0, 6.0, 12.0]);
}

#[test]
fn a_break_leaves_the_rest_of_an_iterator() {
    #[jit(capture = ast)]
    fn summed(x: &Tensor, end: i32) -> Tensor {
        let (mut numbers, mut sum) = (1..end, x.clone());
        for number in numbers.by_ref() {
            sum += number;
            if sum.gt(2) {
                break;
            }
        }
        sum * 100 + numbers.next().unwrap_or(0)
    }
    [6, 1000, 6].into_iter().for_each(|end| assert_values(&summed(&floats(&[0.0]), end), &[303.0]));
}

#[test]
fn only_the_branch_that_is_taken_changes_the_mode() {
    #[jit(capture = ast)]
    fn freezing(net: &nn::Dropout, x: &Tensor) -> Tensor {
        if x.sum_all().gt(0) {
            net.set_train(false);
        }
        x + 1
    }
    let net = nn::Dropout::new(0.5);
    for x in [-1.0, 1.0, -1.0, 1.0] {
        net.set_train(true);
        assert_values(&freezing(&net, &floats(&[x])), &[f64::from(x) + 1.0]);
        assert_eq!(net.call(&Tensor::ones([1])).item::<f32>().unwrap() == 1.0, x > 0.0);
    }
}
