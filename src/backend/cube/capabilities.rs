//! What a device can do, in the terms that choose kernels. Scheduling sees nothing else of a device.

use crate::dtype::DType;
use crate::error::{Result, error};
use cubecl::features::{Plane, TypeUsage};
use cubecl::ir::{ElemType, FloatKind, IntKind, UIntKind};
use cubecl::prelude::{DeviceProperties, Scalar};

#[derive(Clone, Debug)]
pub(super) struct Capabilities {
    /// The types that buffers can hold.
    pub types: Vec<DType>,
    pub most_bindings: usize,
    pub most_bytes: u64,
    /// The loop iterations that one unit may run. Mesa's software driver ends its loops there, and says nothing.
    pub most_iterations: usize,
    pub units: Units,
    /// False where a CPU stands in for a GPU.
    pub has_quick_barriers: bool,
    /// About how many units keep the device busy.
    pub parallelism: usize,
    /// The size of a plane, if it is fixed and the units in it can exchange values.
    pub plane: Option<u32>,
    pub library: Library,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Units {
    /// So many threads of the host, to which a barrier is ruinous.
    Threads(u32),
    /// Cubes of so many, which share memory.
    Cubes(u32),
}

/// Which of `cubek`'s kernels suit the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Library {
    None,
    Plain,
    TensorCores,
}

pub(super) fn element_type(dtype: DType) -> ElemType {
    match dtype {
        DType::F64 => ElemType::Float(FloatKind::F64),
        DType::F32 => ElemType::Float(FloatKind::F32),
        DType::F16 => ElemType::Float(FloatKind::F16),
        DType::BF16 => ElemType::Float(FloatKind::BF16),
        DType::I8 => ElemType::Int(IntKind::I8),
        DType::I16 => ElemType::Int(IntKind::I16),
        DType::I32 => ElemType::Int(IntKind::I32),
        DType::I64 => ElemType::Int(IntKind::I64),
        DType::U8 => ElemType::UInt(UIntKind::U8),
        DType::U16 => ElemType::UInt(UIntKind::U16),
        DType::U32 => ElemType::UInt(UIntKind::U32),
        DType::U64 => ElemType::UInt(UIntKind::U64),
        DType::Bool => ElemType::Bool,
        _ => unreachable!("a buffer holds the blocks of {dtype} as words"),
    }
}

impl Capabilities {
    pub fn of(properties: &DeviceProperties, is_software: bool) -> Self {
        let (hardware, features) = (&properties.hardware, &properties.features);
        let holds = |dtype: &DType| {
            let usage = properties.type_usage(element_type(*dtype));
            usage.contains(TypeUsage::Buffer) && usage.contains(TypeUsage::Conversion)
        };
        let has_planes = features.plane.contains(Plane::Ops) && !is_software;
        let wants_tensor_cores = std::env::var_os("SPORECAST_TENSOR_CORES").is_none_or(|value| value != "0");
        let has_tensor_cores = features.matmul.cmma.iter().any(|own| own.a_type == cubecl::tf32::elem_type_native());
        Self {
            types: DType::ALL.iter().copied().filter(holds).collect(),
            most_bindings: hardware.max_bindings.min(64) as usize,
            most_bytes: properties.memory.max_page_size,
            most_iterations: if is_software && hardware.num_cpu_cores.is_none() { 65_000 } else { usize::MAX },
            units: match hardware.num_cpu_cores {
                Some(cores) => Units::Threads(cores),
                None => Units::Cubes(1 << hardware.max_units_per_cube.min(hardware.max_cube_dim.0).min(256).ilog2()),
            },
            has_quick_barriers: !is_software,
            parallelism: if is_software { 64 } else { 1 << 16 },
            plane: Some(hardware.plane_size_min).filter(|&size| has_planes && size == hardware.plane_size_max),
            library: match (has_planes, has_tensor_cores && wants_tensor_cores) {
                (false, _) => Library::None,
                (true, false) => Library::Plain,
                (true, true) => Library::TensorCores,
            },
        }
    }

    pub fn has(&self, dtype: DType) -> bool {
        self.types.contains(&dtype)
    }

    /// The type in which buffers hold elements of `dtype`. One of the same size holds their bits, and any other
    /// their values. Quantised blocks lie in words as a file has them.
    pub fn stored(&self, dtype: DType) -> Result<DType> {
        use DType::*;
        let choices: &[DType] = match dtype {
            F64 if !self.has(U64) => &[],
            F16 => &[F16, F32],
            BF16 => &[U16, F32],
            I8 | I16 | I64 => &[dtype, I32],
            U8 | U16 => &[dtype, U32],
            Bool => &[U8, U32],
            F64 | F32 | I32 | U32 | U64 => &[dtype],
            Q8_0 | Q4_0 | Q4_1 | Q5_0 | Q5_1 | Q4_K | Q5_K | Q6_K => &[U32],
        };
        let found = choices.iter().copied().find(|&choice| self.has(choice));
        found.ok_or_else(|| error!(DType, "this device has no {dtype} elements; cast them to 32 bits or use `cpu`"))
    }

    /// The size of a buffer for `len` elements, or quantised blocks: never zero, and whole vectors of four words.
    pub fn bytes(&self, dtype: DType, len: usize) -> Result<u64> {
        // Kernels count the bytes of blocks in 32 bits.
        let size = if dtype.is_quantized() { dtype.size() } else { self.stored(dtype)?.size() } as u64;
        let reach = if dtype.is_quantized() { 1 << 32 } else { size << 31 };
        let (bytes, most) = ((len as u64).saturating_mul(size), self.most_bytes.min(reach) - 16);
        if bytes > most {
            return Err(error!(
                Memory,
                "cannot allocate {bytes} bytes: the limit for one buffer on this device is {most}; \
                 use a smaller tensor or batch"
            ));
        }
        Ok(bytes.max(1).next_multiple_of(16))
    }
}
