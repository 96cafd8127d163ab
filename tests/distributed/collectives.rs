//! Each collective's values and gradients, and their order under every way of running a function.

use crate::launch::on_ranks;
use crate::support::*;
use sporecast::ErrorKind;
use sporecast::distributed::{ReduceOp, all_gather, all_gather_uneven, all_reduce, barrier, broadcast, reduce_scatter};
use sporecast::prelude::*;

/// What a rank brings, which any rank can work out.
fn input(rank: usize) -> Tensor {
    (counting([6, 2]) * (rank + 1) + rank).sin() * 3
}

type Case = (&'static str, fn(&Tensor) -> Tensor, fn(&[Tensor], usize) -> Tensor);

fn share(x: Tensor, all: &[Tensor], rank: usize) -> Tensor {
    x.chunk(0, all.len()).remove(rank)
}

/// Each with its definition: what a rank gets from the inputs of all.
const CASES: [Case; 11] = [
    ("sum", |x| all_reduce(x, ReduceOp::Sum), |all, _| ops::stack(all, 0).sum(0)),
    ("mean", |x| all_reduce(x, ReduceOp::Mean), |all, _| ops::stack(all, 0).mean(0)),
    ("max", |x| all_reduce(x, ReduceOp::Max), |all, _| ops::stack(all, 0).max(0)),
    ("min", |x| all_reduce(&x.t(), ReduceOp::Min), |all, _| ops::stack(all, 0).min(0).t()),
    ("prod", |x| all_reduce(x, ReduceOp::Prod), |all, _| ops::stack(all, 0).prod(0)),
    ("scatter", |x| reduce_scatter(x, ReduceOp::Sum), |all, rank| share(ops::stack(all, 0).sum(0), all, rank)),
    ("scatter max", |x| reduce_scatter(x, ReduceOp::Max), |all, rank| share(ops::stack(all, 0).max(0), all, rank)),
    ("gather", all_gather, |all, _| ops::concat(all, 0)),
    ("gather numbers", |x| all_gather(&x.sum_all()), |all, _| ops::stack(all, 0).sum([1, 2])),
    ("broadcast", |x| broadcast(x, 1), |all, _| all[1].clone()),
    (
        "uneven",
        |x| all_gather_uneven(&x.narrow(0, 0, 2 * distributed::rank())),
        |all, _| ops::concat(&Vec::from_iter(all.iter().enumerate().map(|(rank, x)| x.narrow(0, 0, 2 * rank))), 0),
    ),
];

#[jit]
fn compiled(case: usize, x: &Tensor) -> Tensor {
    CASES[case].1(x)
}

#[test]
fn values_and_gradients_are_those_of_the_definitions() {
    on_ranks(&[2, 3], |rank, size| {
        let all = Vec::from_iter((0..size).map(input));
        let loss = |y: Tensor, rank: usize| (y * 0.1 + rank).sin().sum_all();
        for (case, (name, collective, definition)) in CASES.into_iter().enumerate() {
            let sum_of_losses = |x: &Tensor| {
                let mut all = all.clone();
                all[rank] = x.clone();
                ops::stack(&Vec::from_iter((0..size).map(|rank| loss(definition(&all, rank), rank))), 0).sum_all()
            };
            let slope = grad(&all[rank], sum_of_losses)?;
            // The ranks need not run it in the same way.
            for round in 0..3 {
                let run = |x: &Tensor| match (round + rank) % 3 {
                    0 => collective(x),
                    1 => compiled(case, x),
                    _ => jit::compare_with_eager(1e-5, || compiled(case, x)),
                };
                assert_close(&run(&all[rank]), &definition(&all, rank), 1e-6, name);
                assert_close(&grad(&all[rank], |x| loss(run(x), rank))?, &slope, 1e-5, name);
            }
        }
        assert_eq!(report("compiled").eager_calls, 0);
        Ok(())
    });
}

#[test]
fn every_type_and_empty_tensors_travel() {
    on_ranks(&[3], |rank, _| {
        use DType::*;
        for dtype in
            [F64, F32, F16, BF16, I8, I16, I32, I64, U8, U16, U32, U64].into_iter().filter(|&dtype| supports(dtype))
        {
            let x = integers(&[100, rank as i64]).cast(dtype);
            let (sum, wraps) = (all_reduce(&x, ReduceOp::Sum), dtype.size() == 1);
            assert_eq!((sum.dtype(), values(&sum)), (dtype, vec![if wraps { 44.0 } else { 300.0 }, 3.0]));
            assert_eq!(values(&all_gather(&x)), [100.0, 0.0, 100.0, 1.0, 100.0, 2.0]);
            assert_eq!(values(&broadcast(&x, 2)), [100.0, 2.0]);
            assert_eq!(values(&all_reduce(&x, ReduceOp::Mean)), [100.0, 1.0]);
        }
        assert_eq!(all_gather(&Tensor::scalar(rank == 1)).to_vec::<bool>()?, [false, true, false]);
        assert!(all_reduce(&floats(&[if rank == 1 { f32::NAN } else { 0.0 }]), ReduceOp::Max).item::<f32>()?.is_nan());
        assert_eq!(all_gather(&Tensor::zeros([0, 2])).shape(), [0, 2]);
        assert_eq!(reduce_scatter(&Tensor::zeros([3, 0]), ReduceOp::Sum).shape(), [1, 0]);
        assert_fails(&reduce_scatter(&Tensor::zeros([4]), ReduceOp::Sum), ErrorKind::Shape, "3 ranks cannot share");
        assert_fails(&broadcast(&Tensor::zeros([4]), 3), ErrorKind::Value, "no rank 3");
        barrier()
    });
}

/// `len` bytes that differ from rank to rank, with a period that no piece's length is a multiple of.
fn pattern(rank: usize, len: usize) -> Vec<u8> {
    let mut bytes = Vec::from_iter((0..251).map(|at| ((at + 7 * rank) % 251) as u8)).repeat(len.div_ceil(251));
    bytes.truncate(len);
    bytes
}

/// Under `SPORECAST_TEST_STRESS` the gather has more than 2^31 elements, and takes 6 GB on each rank.
#[test]
fn long_collectives_arrive_whole() {
    on_ranks(&[2], |rank, size| {
        let len = if stress() { 1 << 30 } else { 1 << 24 } + 6;
        let gathered = all_gather(&Tensor::from_vec(pattern(rank, len), [len]));
        for other in 0..size {
            assert!(gathered.narrow(0, other * len, len).to_vec::<u8>()? == pattern(other, len), "from rank {other}");
        }
        let len = (1 << 24) + 6;
        let floats = |rank| Vec::from_iter(pattern(rank, len).into_iter().map(f32::from));
        let (x, second) = (Tensor::from_vec(floats(rank), [len]), floats(1));
        let sums = Vec::from_iter(floats(0).iter().zip(&second).map(|(a, b)| a + b));
        assert!(broadcast(&x, 1).to_vec::<f32>()? == second);
        assert!(all_reduce(&x, ReduceOp::Sum).to_vec::<f32>()? == sums);
        assert!(reduce_scatter(&x, ReduceOp::Sum).to_vec::<f32>()? == sums[rank * len / 2..][..len / 2]);
        barrier()
    });
}

fn total(x: &Tensor) -> Tensor {
    all_reduce(&x.sum_all(), ReduceOp::Sum)
}

/// Its guards, early and late, come out differently from rank to rank and from call to call.
#[jit]
fn guarded(x: &Tensor) -> Tensor {
    let first = total(x);
    _ = total(x);
    let found = x.gt(first.cos()).nonzero().dim(0);
    let second = total(&(if x.dim(0) > 3 { x * 2 } else { x - 1 } + found.get() % 3));
    let step = |sum: Tensor, _: Tensor| (total(&(sum * 0.25)), ());
    let third = scan(second, &Tensor::zeros([2]), step).0;
    cond(&first.gt(0), || total(&x.square()), || first.clone()) + third
}

/// One rank breaks its graph, and differentiation of the loop breaks that of all.
#[jit]
fn broken(x: &Tensor, loops: bool) -> Result<Tensor> {
    grad(x, |x| {
        let first = recompute(|| total(&x.sin()).cos());
        let shift = if distributed::rank() == 0 { first.item::<f32>().unwrap() } else { 1.0 };
        let step = |sum: Tensor, _: Tensor| (total(&sum.sin()), ());
        if loops { scan(first, &Tensor::zeros([2]), step).0 } else { total(&(first * shift)) }
    })
}

#[test]
fn ranks_keep_in_step_whatever_their_shapes_and_caches() {
    on_ranks(&[2, 3], |rank, _| {
        let scale = Parameter::new(Tensor::ones([]));
        let closure =
            jit::closure(|x: &Tensor| total(&(x.narrow(0, 0, total(x).gt(0).cast(DType::I64).to_dim()) * &scale)));
        if rank == 1 {
            jit::compile(|| guarded(&Tensor::ones([2])))?;
        }
        for call in 0..24 {
            let x = (counting([1 + (call * (rank + 1) + rank) % 6]) * 1.3 + call).sin();
            let all = || {
                let slopes = [false, true].map(|loops| Tensor::from(broken(&x, loops)).sum_all());
                ops::stack(&[guarded(&x), closure.call(&x), slopes[0].clone(), slopes[1].clone()], 0)
            };
            assert_close(&all(), &jit::find_nan(all), 1e-5, &format!("call {call}"));
            if call % 7 == rank && call < 21 {
                memory_recycle();
            }
        }
        assert_eq!(report("guarded").eager_calls, 0);
        barrier()
    });
}
