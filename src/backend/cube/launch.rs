//! A generated kernel and its arguments. A [`Call`] collects buffers and sizes, and gives a name for each; a
//! [`Program`] holds those names and nothing of the numbers, so it is both the kernel's source and its cache key.

use super::capabilities::Units;
use super::code::{Code, Val};
use super::fault;
use super::schedule::{Launch, Schedule};
use super::view::{Space, View};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use cubecl::ir::settings::Dim3;
use cubecl::prelude::*;
use cubecl::server::Handle;
use std::fmt::Debug;
use std::hash::Hash;
use std::sync::Arc;

/// The most cubes along one axis of a launch, on the devices that allow fewest.
const MOST_CUBES: usize = 65_535;
/// Up to this much work, a launch takes its most general kernel, so that few are compiled.
const SMALL_WORK: usize = 1 << 14;
/// The axes that the general kernels walk.
const GENERAL_RANK: usize = 3;

pub(super) trait Program: Clone + Debug + Eq + Hash + Send + Sync + 'static {
    fn write(&self, code: &Code);
}

/// A `u32` argument.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Word(pub usize);

impl Word {
    pub const TASKS: Self = Self(0);
    /// A zero that no compiler knows of.
    pub const ZERO: Self = Self(1);
}

/// A view's buffer, and where in it the view starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Slot {
    pub binding: usize,
    pub offset: Word,
}

/// A [`Space`] as arguments.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Walk {
    /// For all but the outermost axis.
    lens: Vec<Word>,
    /// By array and axis.
    strides: Vec<Vec<Word>>,
}

/// A position in a [`Walk`].
pub(super) struct Point<'c> {
    code: &'c Code<'c>,
    walk: &'c Walk,
    coordinates: Vec<Val<'c>>,
}

impl Walk {
    pub fn at<'c>(&'c self, code: &'c Code, mut position: Val<'c>) -> Point<'c> {
        let mut coordinates = Vec::new();
        for &len in self.lens.iter().rev() {
            let outer = position / code.word(len);
            coordinates.push(position - outer * code.word(len));
            position = outer;
        }
        coordinates.push(position);
        coordinates.reverse();
        Point { code, walk: self, coordinates }
    }
}

impl<'c> Point<'c> {
    pub fn offset(&self, array: usize) -> Val<'c> {
        let term = |axis: usize| self.coordinates[axis] * self.code.word(self.walk.strides[array][axis]);
        (1..self.coordinates.len()).fold(term(0), |sum, axis| sum + term(axis))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Binding {
    pub dtype: DType,
    pub stored: DType,
    pub width: usize,
    pub written: bool,
    pub read: bool,
    pub atomic: bool,
}

/// What a kernel is besides its program.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Header {
    pub bindings: Vec<Binding>,
    pub words: usize,
    pub units: u32,
    pub is_threaded: bool,
    pub has_longs: bool,
    pub has_doubles: bool,
    /// The record of faults, and the number of this step in it.
    pub record: Option<(Slot, Word)>,
}

/// A launch that is being put together.
pub(super) struct Call<'s, 'd> {
    schedule: &'s mut Schedule<'d>,
    header: Header,
    buffers: Vec<usize>,
    words: Vec<u32>,
    is_small: bool,
}

impl<'s, 'd> Call<'s, 'd> {
    /// `work` is about how many elements the kernel reads.
    pub fn new(schedule: &'s mut Schedule<'d>, work: usize) -> Self {
        let (device, is_small) = (schedule.device, Self::is_small(work));
        let (units, is_threaded) = match device.units {
            Units::Threads(threads) => (if is_small { 1 } else { threads }, true),
            Units::Cubes(units) => (units, false),
        };
        let (has_longs, has_doubles) = (device.has(DType::I64), device.stored(DType::F64).is_ok());
        let header =
            Header { bindings: Vec::new(), words: 0, units, is_threaded, has_longs, has_doubles, record: None };
        let mut call = Self { schedule, header, buffers: Vec::new(), words: vec![0, 0], is_small };
        if call.schedule.step.can_fail {
            call.bind_record(true);
        }
        call
    }

    pub fn is_small(work: usize) -> bool {
        work <= SMALL_WORK
    }

    /// Lets the kernel ask whether an earlier one has failed, and with `reports` say that it has itself.
    pub fn bind_record(&mut self, reports: bool) {
        if self.header.record.is_none() {
            let slot = self.bind(&fault::record_view(Schedule::RECORD), 1, reports);
            self.header.bindings[slot.binding].atomic = reports;
            self.header.record = Some((slot, self.word(self.schedule.step.site)));
        }
    }

    /// The low 32 bits of `value`. Kernels compute offsets modulo 2^32, so a negative stride is as good as any.
    pub fn word(&mut self, value: impl TryInto<i64>) -> Word {
        self.words.push(value.try_into().map_or(u32::MAX, |value| value as u32));
        Word(self.words.len() - 1)
    }

    /// Kernels may assume that their buffers are distinct, so one that is read and written must be bound for writing
    /// first. The offsets of a view of vectors count vectors.
    pub fn bind(&mut self, view: &View, width: usize, written: bool) -> Slot {
        let bindings = &mut self.header.bindings;
        let same = (0..bindings.len()).find(|&at| bindings[at].written && self.buffers[at] == view.buffer);
        let binding = same.unwrap_or_else(|| {
            // The schedule has refused the types that have no stored form.
            let stored = self.schedule.device.stored(view.dtype).unwrap_or(view.dtype);
            bindings.push(Binding { dtype: view.dtype, stored, width, written, read: true, atomic: false });
            self.buffers.push(view.buffer);
            bindings.len() - 1
        });
        Slot { binding, offset: self.word(view.offset / width as i64) }
    }

    pub fn input(&mut self, view: &View) -> Slot {
        self.bind(view, 1, false)
    }

    pub fn output(&mut self, view: &View) -> Slot {
        self.bind(view, 1, true)
    }

    /// An output of which the kernel reads nothing, so that it may hold anything or have failed.
    pub fn blank(&mut self, view: &View) -> Slot {
        let slot = self.output(view);
        self.header.bindings[slot.binding].read = false;
        slot
    }

    pub fn walk(&mut self, space: &Space) -> Walk {
        let padding = if self.is_small { GENERAL_RANK } else { 1 }.saturating_sub(space.axes.len());
        let axes = || std::iter::repeat_n(None, padding).chain(space.axes.iter().map(Some));
        let lens = axes().skip(1).map(|axis| self.word(axis.map_or(1, |axis| axis.len.max(1)))).collect();
        let strides = |array| axes().map(|axis| self.word(axis.map_or(0, |axis| axis.strides[array]))).collect();
        Walk { lens, strides: (0..space.arrays).map(strides).collect() }
    }

    /// Adds the launch to the schedule, with a unit for each task, or a thread for each share of them.
    pub fn launch<P: Program>(mut self, program: P, tasks: usize) -> Result<()> {
        check_count(tasks)?;
        let (bound, most) = (self.buffers.len(), self.schedule.device.most_bindings);
        ensure!(bound <= most, Device, "a kernel needs {bound} buffers, but this device binds only {most}");
        (self.words[Word::TASKS.0], self.header.words) = (tasks as u32, self.words.len());
        let cubes = if self.header.is_threaded { tasks.min(1) } else { tasks.div_ceil(self.header.units as usize) };
        let rows = cubes.div_ceil(MOST_CUBES);
        if rows > 0 {
            let source = Arc::new((self.header, program));
            let id = KernelId::new::<P>().cube_dim(Dim3::new_1d(source.0.units)).mode(ExecutionMode::Unchecked);
            let kernel = Kernel { id: id.info(source.clone()), source, properties: None, is_wgsl: false };
            let cubes = [cubes.div_ceil(rows) as u32, rows as u32];
            self.schedule.push(Launch::Generated(Generated {
                kernel,
                buffers: self.buffers,
                words: self.words,
                cubes,
            }));
        }
        Ok(())
    }
}

/// Kernels count in 32 bits, with room for one step past the end.
pub(super) fn check_count(count: usize) -> Result<()> {
    ensure!(
        count < 1 << 31,
        Memory,
        "the operation covers {count} elements, but a kernel on this device covers fewer than 2^31; \
         use a smaller tensor or batch"
    );
    Ok(())
}

trait Source: Send + Sync {
    fn header(&self) -> &Header;
    fn write(&self, code: &Code);
}

impl<P: Program> Source for (Header, P) {
    fn header(&self) -> &Header {
        &self.0
    }

    fn write(&self, code: &Code) {
        self.1.write(code);
    }
}

#[derive(Clone)]
pub(super) struct Kernel {
    id: KernelId,
    source: Arc<dyn Source>,
    properties: Option<Arc<DeviceProperties>>,
    #[cfg_attr(not(all(feature = "compile-cache", feature = "wgpu")), expect(dead_code))]
    is_wgsl: bool,
}

impl Kernel {
    pub fn entrypoint(&self) -> String {
        self.id.entrypoint_name(self.id.short_name())
    }

    fn settings(&self) -> KernelSettings {
        KernelSettings::new(self.id.cube_dim, self.id.mode, AddressType::U32)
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
        AddressType::U32.unsigned_type()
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

pub(super) struct Generated {
    pub kernel: Kernel,
    buffers: Vec<usize>,
    words: Vec<u32>,
    cubes: [u32; 2],
}

impl Generated {
    /// # Safety
    /// Each buffer of `table` is as large as the schedule was told.
    pub unsafe fn submit(&self, client: &Client, table: &[Handle]) {
        let mut launcher = KernelLauncher::new(self.kernel.settings());
        self.words.iter().for_each(|&word| launcher.register_scalar(word));
        for (binding, &buffer) in self.kernel.source.header().bindings.iter().zip(&self.buffers) {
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
        let (properties, is_wgsl) = (Some(client.properties_shared()), client.name().starts_with("wgpu"));
        let kernel = Kernel { properties, is_wgsl, ..self.kernel.clone() };
        launcher.launch(CubeCount::Static(self.cubes[0], self.cubes[1], 1), kernel, client);
    }
}
