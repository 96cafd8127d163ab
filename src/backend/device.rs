//! Where tensors live, and what each such place can do.

use super::contract::Backend;
use super::cpu::Host;
use super::{Array, Arrays, BACKENDS};
use crate::compiler::{ElementTypes, Layout, Support, Target};
use crate::dtype::DType;
use crate::error::{Error, Result, ensure, error};
use crate::ir::{Fusion, Heavy, Literal, Op, Type, Types};
use crate::shape::AxisList;
use indexmap::IndexMap;
use parking_lot::Mutex;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::str::FromStr;
use std::sync::LazyLock;

/// The kinds of device that a feature of the same name adds.
const KINDS: [&str; 3] = ["cuda", "wgpu", "cubecl-cpu"];

/// The devices that have been started, by kind and number.
static OPEN: LazyLock<Mutex<IndexMap<(&str, usize), Device>>> = LazyLock::new(Mutex::default);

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
pub struct Device(Option<Other>);

/// A device other than the host. The second reference makes it one word, whose address tells it from the others.
#[derive(Clone, Copy)]
struct Other(&'static &'static dyn Backend);

impl PartialEq for Other {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.0, other.0)
    }
}

impl Eq for Other {}

impl Hash for Other {
    fn hash<H: Hasher>(&self, state: &mut H) {
        std::ptr::from_ref(self.0).addr().hash(state);
    }
}

// It is only a name.
impl UnwindSafe for Device {}
impl RefUnwindSafe for Device {}

impl Device {
    /// The native CPU back end.
    pub const CPU: Self = Self(None);

    /// The devices that this program can use, the CPU first. Listing them starts their drivers.
    pub fn all() -> Vec<Self> {
        let gpus = (0..).map_while(|index| format!("cuda:{index}").parse().ok());
        let others = ["wgpu", "cubecl-cpu"].into_iter().filter_map(|name| name.parse().ok());
        std::iter::once(Self::CPU).chain(gpus).chain(others).collect()
    }

    /// A new device, which is equal to no other.
    #[allow(dead_code, reason = "a build may have no other back end")]
    pub(super) fn new(backend: &'static dyn Backend) -> Self {
        Self(Some(Other(Box::leak(Box::new(backend)))))
    }

    #[inline]
    pub(super) fn backend(self) -> &'static dyn Backend {
        self.0.map_or(&Host, |other| *other.0)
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

    /// All that compiling for it depends on. The host folds the constants.
    #[cfg(feature = "compile-cache")]
    pub(crate) fn describe(self) -> String {
        format!("{self} {} {}", self.backend().describe(), Host.describe())
    }

    /// Checks one operation by its type rule, and runs it now.
    #[inline]
    pub(crate) fn apply(self, op: &Op, operands: &[&Array]) -> Result<Arrays> {
        let types: smallvec::SmallVec<[_; 4]> = operands.iter().map(|array| array.ty()).collect();
        self.run(op, operands, op.infer(&types)?)
    }

    /// `types` are what the rule gave for these operands.
    fn run(self, op: &Op, operands: &[&Array], mut types: Types) -> Result<Arrays> {
        let array = match op {
            Op::Constant(literal) => Array::from_bytes(self, literal.ty.clone(), &literal.bytes)?,
            Op::Fill(value, ty) => Array::filled(self, *value, ty.clone())?,
            Op::Custom(results, _) => return Ok(operands[..*results].iter().copied().cloned().collect()),
            Op::Append => self.check_holds(operands[1]).and_then(|()| operands[0].append(operands[1]))?,
            Op::Collective(collective) => super::world::communicate(*collective, operands[0])?,
            Op::Observe(observer) => {
                super::observer::show(&**observer, operands.iter().copied().cloned().collect());
                return Ok(operands.iter().copied().cloned().collect());
            }
            Op::Print(label) => {
                super::display::print(&operands[0].labelled(label)?);
                operands[0].clone()
            }
            op if op.is_view() => operands[0].view(op, types.remove(0))?,
            op if op.fusion() == Fusion::Product && operands[0].ty.rank() != operands[1].ty.rank() => {
                let matrix = |ty: &Type| Layout::ROW_MAJOR.as_matrix(ty).map_or_else(|| ty.clone(), |(ty, _)| ty);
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
        if let Op::Heavy(heavy) = op {
            if let Some(strided) =
                (0..operands.len()).find(|&at| op.needs_row_major(at) && !operands[at].is_row_major())
            {
                let (copy, mut operands) = (operands[strided].copied()?, operands.to_vec());
                operands[strided] = &copy;
                return self.run_kernel(op, &operands, types);
            }
            let elements: ElementTypes =
                operands.iter().map(|array| &array.ty).chain(&types).map(|ty| ty.dtype).collect();
            if !self.backend().has_kernel(heavy, &elements) {
                ensure!(self != Self::CPU, Compile, "`{}` has no kernel for {elements:?}", heavy.name());
                let moved = operands.iter().map(|array| array.to(Self::CPU)).collect::<Result<Vec<_>>>()?;
                return Self::CPU
                    .run_kernel(op, &Vec::from_iter(&moved), types)?
                    .iter()
                    .map(|array| array.to(self))
                    .collect();
            }
        }
        // SAFETY: `apply` has asked the rule.
        unsafe { self.backend().run(op, operands, types) }
    }
}

impl Target for Device {
    fn support(&self, heavy: &Heavy, types: &[DType]) -> Support {
        match self.backend().has_kernel(heavy, types) {
            true => Support::Kernel,
            false if *self != Self::CPU && Host.has_kernel(heavy, types) => Support::Host,
            false => Support::None,
        }
    }

    fn has_widening_reductions(&self) -> bool {
        true
    }

    fn fuses_convolutions(&self) -> bool {
        self.backend().fuses_convolutions()
    }

    fn evaluate(&self, op: &Op, operands: &[&Literal]) -> Option<Literal> {
        let load = |literal: &&Literal| Array::from_bytes(Self::CPU, literal.ty.clone(), &literal.bytes).ok();
        let operands: Vec<_> = operands.iter().map(load).collect::<Option<_>>()?;
        Self::CPU.apply(op, &Vec::from_iter(&operands)).ok()?[0].to_literal().ok()
    }

    fn image_order(&self, images: &[usize], weights: &[usize], groups: usize) -> AxisList {
        self.backend().image_order(images, weights, groups)
    }

    fn max_region_buffers(&self) -> Option<usize> {
        self.backend().max_region_buffers()
    }
}

/// Frees the memory that every device keeps for reuse.
pub(crate) fn release_memory() {
    let open = Vec::from_iter(OPEN.lock().values().copied());
    [Device::CPU].into_iter().chain(open).for_each(|device| device.backend().release_memory());
}

/// The sum of float arrays of one type on each of their devices, if those can exchange them directly.
pub(crate) fn sum_on_devices(arrays: &[&Array]) -> Result<Option<Vec<Array>>> {
    arrays.first().map_or(Ok(None), |first| first.device().backend().sum_across(arrays))
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let (kind, index) = match name.strip_prefix("cuda:").map(str::parse::<usize>) {
            Some(Ok(index)) => ("cuda", index),
            _ if name == "cpu" => return Ok(Self::CPU),
            _ => (name, 0),
        };
        let Some(kind) = KINDS.into_iter().find(|known| *known == kind) else {
            return Err(error!(
                Device,
                "`{name}` is not the name of a device; use `cpu`, `wgpu`, `cuda`, `cuda:1` and so on, or `cubecl-cpu`"
            ));
        };
        let mut open = OPEN.lock();
        if let Some(device) = open.get(&(kind, index)) {
            return Ok(*device);
        }
        let Some(device) = BACKENDS.iter().find_map(|open| open(kind, index)) else {
            return Err(error!(
                Device,
                "this build has no back end for the device `{name}`; turn on sporecast's feature `{kind}`, or use `cpu`"
            ));
        };
        Ok(*open.entry((kind, index)).or_insert(device?))
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.backend().name())
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
