//! A plan bound to a device and to exact sizes.

#[cfg(feature = "__cube")]
use super::cube;
use super::device::Kind;
use super::{Array, Device, cpu};
use crate::compiler::Plan;
use crate::error::Result;
use std::sync::Arc;

pub(crate) struct Executable(Bound);

enum Bound {
    Host(cpu::Executable),
    #[cfg(feature = "__cube")]
    Device(cube::Executable, Arc<Plan>),
}

impl Executable {
    /// `symbols` meet the guards under which the plan's graph was traced.
    pub fn bind(device: Device, plan: &Arc<Plan>, symbols: &[i64]) -> Result<Self> {
        Ok(Self(match device.0 {
            Kind::Cpu => Bound::Host(cpu::Executable::bind(plan, symbols)?),
            #[cfg(feature = "__cube")]
            Kind::Cube(runtime) => Bound::Device(cube::Executable::bind(runtime, plan, symbols)?, plan.clone()),
        }))
    }

    /// Runs the graph and gives each output to `emit`, or fails having changed nothing. On a device that works
    /// through a queue, a failure can also come later, from the outputs; it leaves the parameters as they were.
    ///
    /// The inputs are row-major, with the types that the graph was traced for at the `symbols` that it was bound to.
    /// One may be overwritten if `expendable` says that the caller alone holds it and wants it replaced.
    #[inline]
    pub fn run<'a>(
        &self,
        symbols: &[i64],
        input: &dyn Fn(usize) -> &'a Array,
        expendable: &dyn Fn(usize) -> bool,
        emit: &mut dyn FnMut(Array),
    ) -> Result<()> {
        match &self.0 {
            Bound::Host(bound) => bound.run(symbols, input, expendable, emit),
            #[cfg(feature = "__cube")]
            Bound::Device(bound, plan) => {
                bound.run(super::timeline::Stopwatch::new(plan, symbols), input, expendable, emit)
            }
        }
    }
}
