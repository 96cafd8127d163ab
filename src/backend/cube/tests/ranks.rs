//! Collectives of arrays on `cuda`, under `mpirun`. They launch no kernel, so `.ci/stand_in` will do for the driver and NCCL.

use super::*;
use crate::backend::world::World;
use crate::ir::{Collective, Exchange};
use crate::shape::ProcessGroup;

#[test]
#[ignore = "needs CUDA and two ranks"]
fn two_ranks_exchange_arrays_on_cuda() {
    let World { rank, size: 2, .. } = World::get().unwrap() else { panic!("it needs two ranks") };
    let device: Device = "cuda".parse().unwrap();
    let exchanged = |exchange, x: &Array| {
        let collective = Collective { exchange, group: ProcessGroup::all().unwrap(), purpose: "a test" };
        let result = run(Op::Collective(collective), &[x]);
        assert_eq!(result.device(), x.device());
        result
    };
    let numbers = |x: Array| run(Op::Cast(DType::F32), &[&x.to(Device::CPU).unwrap()]).to_vec::<f32>().unwrap();
    // The second of three matrices, so that it does not start its buffer.
    let matrix = |device, dtype| {
        array(device, dtype, &[3, 2, 2], (0..12).map(|at| Number::Int(at + 100 * rank as i128))).row(1).unwrap()
    };
    let sums = [108.0, 110.0, 112.0, 114.0];
    for dtype in [DType::F32, DType::F64, DType::I64] {
        let x = matrix(device, dtype);
        assert_eq!(numbers(exchanged(Exchange::Sum, &x)), sums);
        assert_eq!(numbers(exchanged(Exchange::Scatter, &x)), sums[2 * rank..][..2]);
        assert_eq!(numbers(exchanged(Exchange::End(3), &exchanged(Exchange::Begin(3), &x))), sums);
    }
    let x = matrix(device, DType::BF16);
    assert_eq!(numbers(exchanged(Exchange::Gather(2), &x)), [4.0, 5.0, 6.0, 7.0, 104.0, 105.0, 106.0, 107.0]);
    assert_eq!(numbers(exchanged(Exchange::Broadcast(1), &x)), [104.0, 105.0, 106.0, 107.0]);
    assert_eq!(numbers(exchanged(Exchange::Sum, &matrix([device, Device::CPU][rank], DType::F32))), sums);
}
