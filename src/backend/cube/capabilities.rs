//! What a device can do, in the terms that choose kernels. Scheduling sees nothing else of a device.

use crate::dtype::DType;
use crate::error::{Result, error};
use cubecl::features::{MmaConfig, Plane, TypeUsage};
use cubecl::ir::{ElemType, FloatKind, IntKind, UIntKind};
use cubecl::prelude::{AddressType, DeviceProperties, Scalar};

#[derive(Clone, Debug)]
pub(super) struct Capabilities {
    /// The types that buffers can hold.
    pub types: Vec<DType>,
    pub max_bindings: usize,
    pub max_bytes: u64,
    /// The loop iterations that one unit may run. Mesa's software driver ends its loops there, and says nothing.
    pub max_iterations: usize,
    /// If kernels can count in 64 bits, the number of elements from which they must.
    pub wide_from: Option<usize>,
    pub units: Units,
    /// False where a CPU stands in for a GPU.
    pub has_quick_barriers: bool,
    /// About how many units keep the device busy.
    pub parallelism: usize,
    /// The size of a plane, if it is fixed and the units in it can exchange values.
    pub plane: Option<u32>,
    pub max_shared_bytes: usize,
    /// Whether `cubek`'s kernels suit it.
    pub suits_library: bool,
    /// The types that `cubek` can multiply on tensor cores. `f32` stands for TF32.
    pub tensor_cores: Vec<DType>,
    /// Whether it has NVIDIA's `ldmatrix`, and `mma` of shape `m16n8k16` for both half types.
    pub has_matrix_instructions: bool,
    pub takes_wgsl: bool,
    #[cfg(test)]
    pub emulates_matrix_instructions: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Units {
    /// So many threads of the host, to which a barrier is ruinous.
    Threads(u32),
    /// Cubes of so many, which share memory.
    Cubes(u32),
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
        let adds_in_f32 = |config: &MmaConfig, dtype| {
            let factor = if dtype == DType::F32 { cubecl::tf32::elem_type_native() } else { element_type(dtype) };
            [config.a_type, config.b_type, config.cd_type] == [factor, factor, element_type(DType::F32)]
        };
        let has_cores = |dtype: &DType| features.matmul.cmma.iter().any(|config| adds_in_f32(config, *dtype));
        let has_instructions = |dtype| {
            let fits = |config: &MmaConfig| adds_in_f32(config, dtype) && [config.m, config.n, config.k] == [16, 8, 16];
            features.matmul.mma.iter().any(fits) && features.matmul.ldmatrix.contains(&element_type(dtype))
        };
        Self {
            types: DType::ALL.iter().copied().filter(holds).collect(),
            max_bindings: hardware.max_bindings.min(64) as usize,
            max_bytes: properties.memory.max_page_size,
            max_iterations: if is_software && hardware.num_cpu_cores.is_none() { 65_000 } else { usize::MAX },
            wide_from: properties.supports_address(AddressType::U64).then_some(1 << 31),
            units: match hardware.num_cpu_cores {
                Some(cores) => Units::Threads(cores),
                None => Units::Cubes(1 << hardware.max_units_per_cube.min(hardware.max_cube_dim.0).min(256).ilog2()),
            },
            has_quick_barriers: !is_software,
            parallelism: if is_software { 64 } else { 1 << 16 },
            plane: Some(hardware.plane_size_min).filter(|&size| has_planes && size == hardware.plane_size_max),
            max_shared_bytes: hardware.max_shared_memory_size,
            suits_library: has_planes,
            tensor_cores: [DType::F32, DType::F16, DType::BF16].into_iter().filter(has_cores).collect(),
            has_matrix_instructions: [DType::F16, DType::BF16].into_iter().all(has_instructions),
            takes_wgsl: false,
            #[cfg(test)]
            emulates_matrix_instructions: false,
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
        let size = if dtype.is_quantized() { dtype.size() } else { self.stored(dtype)?.size() } as u64;
        // In 32 bits, kernels count the bytes of blocks and the elements of all else.
        let narrow = if dtype.is_quantized() { 1 << 32 } else { size << 31 };
        let reach = self.wide_from.map_or(narrow, |_| u64::MAX);
        let (bytes, most) = ((len as u64).saturating_mul(size), self.max_bytes.min(reach) - 16);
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
