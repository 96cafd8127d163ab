//! Users' kernels, written with CubeCL.

use super::region;
use crate::backend::Kernels;
use crate::backend::cube::launch::{Launch, Schedule};
use crate::backend::cube::view::View;
use crate::dtype::DType;
use crate::error::Result;
use cubecl::prelude::{Client, TensorBinding};
use cubecl::server::Handle;
use std::sync::Arc;

type Function = dyn Fn(&Client, &[TensorBinding], &[TensorBinding]) + Send + Sync;

pub(super) struct CubeKernel(Box<Function>);

impl Kernels {
    /// Adds a function that launches CubeCL kernels on `wgpu`, `cuda` and `cubecl-cpu`. It gets the client, the operands and
    /// the results, all row-major; their buffers may be longer than their shapes say. It must write every element of the
    /// results and none of the operands, and is not called if the results are empty.
    ///
    /// It should only launch: the device is locked meanwhile, and its launches may be recorded and replayed. It is not used
    /// for a type that the device stores wider than it is, as WGPU does `bf16`.
    pub fn cube(
        self,
        types: &[DType],
        launch: impl Fn(&Client, &[TensorBinding], &[TensorBinding]) + Send + Sync + 'static,
    ) -> Self {
        self.with(types, CubeKernel(Box::new(launch)))
    }
}

impl CubeKernel {
    pub fn add(self: Arc<Self>, schedule: &mut Schedule, operands: &[View], results: &[View]) -> Result<()> {
        let mut arrays = Vec::new();
        for view in operands {
            arrays.push(if view.is_dense() { view.clone() } else { schedule.scratch(view.dtype, &view.shape)? });
            if !view.is_dense() {
                region::copy(schedule, view, &arrays[arrays.len() - 1])?;
            }
        }
        if results.iter().any(|view| view.len() > 0) {
            schedule.push(Call { kernel: self, operands: arrays, results: results.into() });
        }
        Ok(())
    }
}

struct Call {
    kernel: Arc<CubeKernel>,
    operands: Vec<View>,
    results: Vec<View>,
}

impl Launch for Call {
    unsafe fn submit(&self, client: &Client, table: &[Handle]) {
        // SAFETY: the caller's promise, and the views are dense.
        let bind = |views: &[View]| Vec::from_iter(views.iter().map(|view| unsafe { view.binding(table) }));
        crate::thread::isolated(|| (self.kernel.0)(client, &bind(&self.operands), &bind(&self.results)));
    }
}
