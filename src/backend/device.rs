//! Where tensors live, and what each such place can do.

use super::{Array, Arrays, cpu};
use crate::compiler::Target;
use crate::dtype::DType;
use crate::error::{Error, Result, error};
use crate::ir::{Literal, Op, Type, Types};
use crate::shape::AxisList;
use std::fmt;
use std::str::FromStr;
use std::sync::LazyLock;

/// A place where tensors live and operations run. It parses from its name.
///
/// New tensors go to the device that the environment variable `SPORECAST_DEVICE` names, or else to the CPU.
///
/// ```
/// # use sporecast::prelude::*;
/// let device: Device = "cpu".parse()?;
/// assert!(Device::all().contains(&device));
/// # Ok::<(), sporecast::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Device(Kind);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Kind {
    Cpu,
}

impl Device {
    /// The native CPU back end.
    pub const CPU: Self = Self(Kind::Cpu);

    /// The devices that this program can use.
    pub fn all() -> Vec<Self> {
        vec![Self::CPU]
    }

    /// The device of new tensors.
    ///
    /// # Errors
    /// If `SPORECAST_DEVICE` names one that is unknown or missing.
    pub fn default_device() -> Result<Self> {
        static DEFAULT: LazyLock<Result<Device>> = LazyLock::new(|| match std::env::var("SPORECAST_DEVICE") {
            Ok(name) if !name.is_empty() => name.parse().map_err(|error| error!(Device, "SPORECAST_DEVICE: {error}")),
            _ => Ok(Device::CPU),
        });
        DEFAULT.clone()
    }

    /// Whether composites of this type have kernels here. Those that do not are decomposed.
    pub(crate) fn implements_composites(self, dtype: DType) -> bool {
        dtype == DType::F32
    }

    /// Runs one operation now. `types` are what its rule gave for these operands.
    pub(crate) fn run(self, op: &Op, operands: &[&Array], mut types: Types) -> Result<Arrays> {
        let array = match op {
            Op::Constant(literal) => Array::from_bytes(self, literal.ty.clone(), &literal.bytes)?,
            Op::Fill(value, ty) => Array::filled(self, *value, ty.clone())?,
            op if op.is_view() => operands[0].view(op, types.remove(0))?,
            op => return cpu::run(op, operands, types),
        };
        Ok(smallvec::smallvec![array])
    }
}

impl Target for Device {
    fn evaluate(&self, op: &Op, operands: &[&Literal], result: &Type) -> Option<Literal> {
        let load = |literal: &&Literal| Array::from_bytes(Self::CPU, literal.ty.clone(), &literal.bytes).ok();
        let operands: Vec<_> = operands.iter().map(load).collect::<Option<_>>()?;
        let results = Self::CPU.run(op, &operands.iter().collect::<Vec<_>>(), [result.clone()].into()).ok()?;
        results[0].to_literal().ok()
    }

    fn image_order(&self, images: &[usize], weights: &[usize], groups: usize) -> AxisList {
        cpu::image_order(images, weights, groups)
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name.split_once(':').map_or(name, |(kind, _)| kind) {
            "cpu" if name == "cpu" => Ok(Self::CPU),
            "wgpu" | "cuda" | "cubecl-cpu" => {
                Err(error!(Device, "this build of sporecast has no back end for the device `{name}`; use `cpu`"))
            }
            _ => Err(error!(Device, "`{name}` is not the name of a device; use `cpu`")),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Kind::Cpu => f.pad("cpu"),
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
