//! A generated kernel, as CubeCL compiles and launches it.

use super::Launch;
use crate::backend::cube::code::{Code, Header};
use cubecl::ir::settings::Dim3;
use cubecl::prelude::*;
use cubecl::server::Handle;
use std::fmt::Debug;
use std::hash::Hash;
use std::sync::Arc;

/// It holds the names of its arguments and nothing of the numbers, so it is both the kernel's source and its cache key.
pub trait Program: Clone + Debug + Eq + Hash + Send + Sync + 'static {
    fn write(&self, code: &Code);

    /// Whether it updates a parameter element by element, so that it can share a launch with its like.
    fn is_update(&self) -> bool {
        false
    }
}

/// So many cubes or a few more, across and down. No axis is longer than every device allows.
pub(super) fn grid(cubes: usize) -> [u32; 2] {
    let rows = cubes.div_ceil(65_535);
    [cubes.div_ceil(rows) as u32, rows as u32]
}

trait AnyProgram: Send + Sync {
    fn header(&self) -> &Header;
    fn write(&self, code: &Code);
}

impl<P: Program> AnyProgram for (Header, P) {
    fn header(&self) -> &Header {
        &self.0
    }

    fn write(&self, code: &Code) {
        self.1.write(code);
    }
}

#[derive(Clone)]
pub struct Kernel {
    id: KernelId,
    source: Arc<dyn AnyProgram>,
    properties: Option<Arc<DeviceProperties>>,
    pub(super) is_wgsl: bool,
}

impl Kernel {
    pub(super) fn new<P: Program>(header: Header, program: P, is_wgsl: bool) -> Self {
        let id = KernelId::new::<P>().cube_dim(Dim3::new_1d(header.units)).mode(ExecutionMode::Unchecked);
        let id = id.address_type(if header.is_wide { AddressType::U64 } else { AddressType::U32 });
        let source = Arc::new((header, program));
        Self { id: id.info(source.clone()), source, properties: None, is_wgsl }
    }

    pub(super) fn header(&self) -> &Header {
        self.source.header()
    }

    pub(super) fn write(&self, code: &Code) {
        self.source.write(code);
    }

    pub fn entrypoint(&self) -> String {
        self.id.entrypoint_name(self.id.short_name())
    }

    fn settings(&self) -> KernelSettings {
        KernelSettings::new(self.id.cube_dim, self.id.mode, self.id.address_type)
    }
}

impl KernelMetadata for Kernel {
    fn name(&self) -> &'static str {
        self.id.type_name()
    }

    fn id(&self) -> KernelId {
        self.id.clone()
    }

    fn address_type(&self) -> ElemType {
        self.id.address_type.unsigned_type()
    }
}

impl CubeKernel for Kernel {
    fn define(&self) -> KernelDefinition {
        let mut builder = KernelBuilder::new(self.settings().kernel_name(self.entrypoint()));
        if let Some(properties) = &self.properties {
            builder.device_properties(properties);
        }
        self.source.write(&Code::new(&mut builder, self.source.header()));
        builder.build()
    }

    #[cfg(all(feature = "compile-cache", feature = "wgpu"))]
    fn source(&self) -> Option<PrecompiledSource> {
        use cubecl::{Compiler, WgpuCompilationOptions, wgpu::WgslCompiler};
        let compile = || {
            let options = WgpuCompilationOptions { supports_u64: self.source.header().has_longs, ..Default::default() };
            let text = WgslCompiler.compile(self.define(), &options).ok()?.to_string();
            // Given only text, `wgpu` binds just the buffers that it mentions, but CubeCL passes them all.
            let buffers = text.lines().filter_map(|line| line.split_once("read_write> ")?.1.split_once(':'));
            let mentions: String = buffers.map(|(name, _)| format!("_ = arrayLength(&{name});\n")).collect();
            let start = text.find(&format!("fn {}(", self.entrypoint()))?;
            let (head, body) = text.split_at(start + text[start..].find('\n')? + 1);
            Some([head, &mentions, body].concat())
        };
        let source = super::cache::CACHE.as_ref().filter(|_| self.is_wgsl)?.text(self.id.stable_hash(), compile)?;
        Some(PrecompiledSource { source, entrypoint_name: self.entrypoint(), lang: "wgsl" })
    }
}

#[derive(Clone)]
pub struct Generated {
    pub kernel: Kernel,
    pub(super) buffers: Vec<usize>,
    pub(super) words: Vec<u64>,
    pub(super) cubes: [u32; 2],
    pub(super) is_batchable: bool,
}

impl Launch for Generated {
    unsafe fn submit(&self, client: &Client, table: &[Handle]) {
        let mut launcher = KernelLauncher::new(self.kernel.settings());
        for &word in &self.words {
            if self.kernel.header().is_wide {
                launcher.register_scalar(word)
            } else {
                launcher.register_scalar(word as u32)
            }
        }
        for (binding, &buffer) in self.kernel.header().bindings.iter().zip(&self.buffers) {
            let (handle, size) = (table[buffer].clone(), binding.stored.size() * binding.width);
            let len = handle.size_in_used() as usize / size;
            launcher.declare_io(match (binding.read, binding.written) {
                (true, true) => BufferIOAttr::ReadWrite,
                (true, false) => BufferIOAttr::ReadOnly,
                (false, _) => BufferIOAttr::WriteOnly,
            });
            // SAFETY: the length is the buffer's own.
            launcher.register_buffer(unsafe { BufferArg::from_raw_parts(handle, len) }, size);
        }
        let kernel = Kernel { properties: Some(client.properties_shared()), ..self.kernel.clone() };
        launcher.launch(CubeCount::Static(self.cubes[0], self.cubes[1], 1), kernel, client);
    }
}
