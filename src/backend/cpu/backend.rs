//! The host as a back end.

use super::executable::Executable;
use super::simd::Level;
use super::storage::Storage;
use super::{arena, conv, eager, heavy};
use crate::backend::array::{Contents, Memory};
use crate::backend::contract::{self, Backend};
use crate::backend::{Array, Arrays};
use crate::compiler::Plan;
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::{Heavy, Op, Types};
use crate::shape::AxisList;
use std::sync::Arc;

/// How many times its rows a growing array has room for. Windows charges for memory that has not been written.
const GROWTH: i64 = if cfg!(windows) { 2 } else { 8 };

pub(in crate::backend) struct Host;

impl Backend for Host {
    fn name(&self) -> &str {
        "cpu"
    }

    #[cfg(feature = "compile-cache")]
    fn describe(&self) -> String {
        format!("{:?}", super::simd::Level::chosen())
    }

    fn upload(&self, _: DType, bytes: &[u8]) -> Result<Contents> {
        Storage::holding(bytes).map(Contents::Host)
    }

    fn download(&self, array: &Array) -> Result<Array> {
        Ok(array.clone())
    }

    fn spare_rows(&self, rows: i64, keeps_growing: bool) -> i64 {
        if keeps_growing { rows * (GROWTH - 1) } else { 0 }
    }

    fn reserve(&self, dtype: DType, len: usize, keeps_growing: bool) -> Result<Contents> {
        let allocate = if keeps_growing { Storage::reserved } else { Storage::new };
        allocate(len * dtype.size()).map(Contents::Host)
    }

    unsafe fn write_after(&self, old: &Array, new: &Array) -> Result<Arc<Memory>> {
        // SAFETY: the caller's promise.
        unsafe { eager::write_after(old, new) }.map(|()| old.storage.clone())
    }

    fn wait(&self, _: &Array) -> Result<()> {
        Ok(())
    }

    fn check_fault(&self, _: &Array) -> Result<()> {
        Ok(())
    }

    fn release_memory(&self) {
        arena::release_memory();
    }

    fn has_kernel(&self, heavy: &Heavy, types: &[DType]) -> bool {
        heavy::has_kernel(heavy, types)
    }

    fn fuses_convolutions(&self) -> bool {
        true
    }

    fn image_order(&self, images: &[usize], weights: &[usize], groups: usize) -> AxisList {
        conv::preferred_order(Level::chosen(), images, weights, groups)
    }

    fn max_region_buffers(&self) -> Option<usize> {
        None
    }

    unsafe fn run(&self, op: &Op, operands: &[&Array], types: Types) -> Result<Arrays> {
        // SAFETY: the caller's promise.
        unsafe { eager::run(op, operands, types) }
    }

    fn bind(&self, plan: &Arc<Plan>, symbols: &[i64]) -> Result<Box<dyn contract::Executable>> {
        Ok(Box::new(Executable::bind(plan, symbols)?))
    }
}
