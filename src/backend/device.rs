//! Where tensors live, and what each such place can do.

#[cfg(feature = "__cube")]
use super::cube::{self, Runtime};
use super::{Array, Arrays, cpu};
use crate::compiler::Layout;
use crate::compiler::Target;
use crate::dtype::DType;
use crate::error::{Error, Result, ensure, error};
use crate::ir::{Literal, Op, Type, Types};
use crate::shape::AxisList;
use std::fmt;
use std::str::FromStr;
use std::sync::LazyLock;

/// A place where tensors live and operations run. It parses from its name: `cpu`, or with the Cargo
/// feature of the same name `wgpu`, `cuda` (`cuda:1` for the second GPU) or `cubecl-cpu`.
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
pub struct Device(pub(super) Kind);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Kind {
    Cpu,
    #[cfg(feature = "__cube")]
    Cube(&'static Runtime),
}

/// The kinds of device that a feature adds, and whether this build has it.
const FEATURES: [(&str, bool); 3] =
    [("cuda", cfg!(feature = "cuda")), ("wgpu", cfg!(feature = "wgpu")), ("cubecl-cpu", cfg!(feature = "cubecl-cpu"))];

impl Device {
    /// The native CPU back end.
    pub const CPU: Self = Self(Kind::Cpu);

    /// The devices that this program can use, the CPU first. Listing them starts their drivers.
    pub fn all() -> Vec<Self> {
        let gpus = (0..).map_while(|index| format!("cuda:{index}").parse().ok());
        let others = ["wgpu", "cubecl-cpu"].into_iter().filter_map(|name| name.parse().ok());
        std::iter::once(Self::CPU).chain(gpus).chain(others).collect()
    }

    #[cfg(feature = "__cube")]
    pub(super) fn on(runtime: &'static Runtime) -> Self {
        Self(Kind::Cube(runtime))
    }

    #[inline]
    pub(super) fn check_holds(self, array: &Array) -> Result<()> {
        let other = array.device();
        ensure!(other == self, Device, "one tensor is on `{self}` and another on `{other}`; move one with `to`");
        Ok(())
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

    /// Checks one operation by its type rule, and runs it now.
    #[inline]
    pub(crate) fn apply(self, op: &Op, operands: &[&Array]) -> Result<Arrays> {
        let types: smallvec::SmallVec<[_; 4]> = operands.iter().map(|array| array.ty()).collect();
        self.run(op, operands, op.infer(&types)?)
    }

    /// Runs one operation now. `types` are what its rule gave for these operands.
    pub(crate) fn run(self, op: &Op, operands: &[&Array], mut types: Types) -> Result<Arrays> {
        let array = match op {
            Op::Constant(literal) => Array::from_bytes(self, literal.ty.clone(), &literal.bytes)?,
            Op::Fill(value, ty) => Array::filled(self, *value, ty.clone())?,
            Op::Custom(results, _) => return Ok(operands[..*results].iter().copied().cloned().collect()),
            Op::Append => operands[0].append(operands[1])?,
            Op::Collective(own) => super::world::communicate(*own, operands[0])?,
            Op::Observe(observer) => {
                super::observer::show(&**observer, operands.iter().copied().cloned().collect());
                return Ok(operands.iter().copied().cloned().collect());
            }
            Op::Print(label) => {
                super::display::print(&operands[0].labelled(label)?);
                operands[0].clone()
            }
            op if op.is_view() => operands[0].view(op, types.remove(0))?,
            Op::MatMul(_) if operands[0].ty.rank() != operands[1].ty.rank() => {
                let matrix = |ty: &Type| Layout::ROW_MAJOR.as_matrix(ty).map_or_else(|| ty.clone(), |(own, _)| own);
                let rows = operands[0].view(&Op::Reshape(Default::default()), matrix(&operands[0].ty))?;
                let product = self.run_kernel(op, &[&rows, operands[1]], [matrix(&types[0])].into())?.remove(0);
                Array { ty: types.remove(0), ..product }
            }
            op => return self.run_kernel(op, operands, types),
        };
        Ok(smallvec::smallvec![array])
    }

    #[inline]
    fn run_kernel(self, op: &Op, operands: &[&Array], types: Types) -> Result<Arrays> {
        operands.iter().try_for_each(|array| self.check_holds(array))?;
        match self.0 {
            Kind::Cpu => cpu::run(op, operands, types),
            #[cfg(feature = "__cube")]
            Kind::Cube(runtime) => cube::run(runtime, op, operands, types),
        }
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
        match self.0 {
            Kind::Cpu => cpu::image_order(images, weights, groups),
            #[cfg(feature = "__cube")]
            Kind::Cube(runtime) => {
                if runtime.wants_channels_last(weights, groups) { [0, 2, 3, 1] } else { [0, 1, 2, 3] }.into()
            }
        }
    }

    fn most_region_buffers(&self) -> Option<usize> {
        match self.0 {
            Kind::Cpu => None,
            #[cfg(feature = "__cube")]
            Kind::Cube(runtime) => Some(runtime.most_region_buffers()),
        }
    }
}

impl FromStr for Device {
    type Err = Error;

    #[cfg_attr(not(feature = "__cube"), expect(unused_variables))]
    fn from_str(name: &str) -> Result<Self> {
        let (kind, index) = match name.strip_prefix("cuda:").map(str::parse::<usize>) {
            Some(Ok(index)) => ("cuda", index),
            _ => (name, 0),
        };
        match FEATURES.iter().find(|(feature, _)| *feature == kind) {
            None if name == "cpu" => Ok(Self::CPU),
            None => Err(error!(
                Device,
                "`{name}` is not the name of a device; use `cpu`, `wgpu`, `cuda`, `cuda:1` and so on, or `cubecl-cpu`"
            )),
            #[cfg(feature = "__cube")]
            Some((_, true)) => Runtime::open(kind, index).map(Self::on),
            Some(_) => Err(error!(
                Device,
                "this build has no back end for the device `{name}`; turn on sporecast's feature `{kind}`, or use `cpu`"
            )),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Kind::Cpu => f.pad("cpu"),
            #[cfg(feature = "__cube")]
            Kind::Cube(runtime) => f.pad(runtime.name()),
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
