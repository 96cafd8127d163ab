//! How an operation offers kernels that may be faster than its plain one. A [`Judge`] tries them on its device.

use super::Schedule;
use crate::backend::cube::view::{Form, View};
use crate::dtype::DType;
use crate::error::Result;

#[derive(Debug)]
pub struct Candidate {
    /// One that fails is dropped from all contests by this name.
    pub name: &'static str,
    /// The relative error to which it rounds numbers on the way, if that is more than `f32` has.
    pub rounding: f64,
    /// If so, the plain kernel is not timed against it: it uses tensor cores, or needs far less memory.
    pub is_preferred: bool,
}

impl Candidate {
    /// The relative error of rounding to a type.
    pub fn rounding_of(dtype: DType) -> f64 {
        0.5f64.powi(match dtype {
            DType::BF16 => 8,
            DType::F16 => 11,
            _ => 24,
        })
    }
}

/// An operation at made-up sizes. Its views have the buffers from 1 on, in order.
pub struct Case {
    pub operands: Vec<View>,
    pub results: Vec<View>,
}

impl Case {
    /// `forms` and `shapes` are those of the operands, and then of so many results.
    pub fn new(forms: &[Form], shapes: &[&[usize]], results: usize) -> Self {
        let views = (1..).zip(forms).zip(shapes).map(|((buffer, form), shape)| form.view(buffer, shape));
        let mut operands = Vec::from_iter(views);
        Self { results: operands.split_off(operands.len() - results), operands }
    }

    /// A schedule for its table, without a judge.
    pub fn schedule<'d>(&self, device: &'d super::Capabilities) -> Schedule<'d> {
        Schedule::new(device, 1 + self.operands.len() + self.results.len())
    }
}

type Add<'a> = &'a dyn Fn(&mut Schedule, Option<usize>, &Case) -> Result<()>;
type Prepare<'a> = &'a dyn Fn(&mut Schedule, &Case) -> Result<()>;

pub struct Contest<'a> {
    /// The operation, and all but `forms` that the rest depends on. It holds no size that can grow.
    pub kind: String,
    pub forms: &'a [Form],
    pub candidates: Vec<Candidate>,
    /// A small case with ragged edges, and then one for each class of sizes.
    pub cases: &'a dyn Fn() -> Vec<Case>,
    /// Adds the launches of a candidate, or of the plain kernel.
    pub add: Add<'a>,
    /// Computes the operands that must fit the others, which hold random numbers.
    pub prepare: Option<Prepare<'a>>,
}

pub trait Judge {
    fn choose(&self, contest: &Contest, class: usize) -> Option<usize>;
}
