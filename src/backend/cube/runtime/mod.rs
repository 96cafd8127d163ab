//! An open device, and the queue through which all its work goes.

mod buffer;
mod fault;
mod graphs;
mod trial;
mod tuning;

pub(super) use buffer::{Buffer, encode};
pub(super) use fault::{Fault, Sites};
pub(super) use graphs::{Graphs, Heat, Replay};

use super::capabilities::Capabilities;
use super::code::record::RECORD_BYTES;
use super::kernels::transfer::{self, Move};
use super::launch::{self, Schedule};
use crate::backend::Device;
use crate::dtype::DType;
use crate::error::{Error, Result, error};
use cubecl::bytes::Bytes;
use cubecl::device::{MetalDevice, WgpuDeviceKind};
use cubecl::future::block_on;
use cubecl::prelude::{Client, LaunchError};
use cubecl::server::{Handle, IoError, ServerError};
use cubecl_environment::stream::StreamId;
use parking_lot::{Mutex, MutexGuard};
use rustc_hash::FxHashMap;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

/// From this size on, an allocation is confirmed at once. A smaller one that fails shows when its result is read.
pub(super) const LARGE_BYTES: u64 = 16 << 20;
/// The most scalars that stay on the device for the next plan that needs them.
const MAX_CONSTANTS: usize = 1024;

pub(super) struct Runtime {
    pub name: String,
    pub(super) capabilities: Capabilities,
    client: Client,
    #[cfg(all(feature = "cuda", feature = "mpi"))]
    pub(super) stream: StreamId,
    /// A record in which no fault is ever written.
    pub(super) no_fault: Handle,
    state: Mutex<State>,
    /// It is locked before the queue.
    pub(super) verdicts: Mutex<tuning::Verdicts>,
    device: OnceLock<Device>,
}

#[derive(Default)]
pub(super) struct State {
    pub replays: Graphs,
    constants: FxHashMap<Vec<u8>, Handle>,
}

/// The right to queue work. All threads share one stream, so work runs in the order in which it was queued, and
/// while one thread captures a graph no other can add to it.
pub(super) struct Queue {
    pub runtime: &'static Runtime,
    pub client: &'static Client,
    pub state: MutexGuard<'static, State>,
}

impl Runtime {
    /// The default adapter of `wgpu` without WGSL, if that gains: through SPIR-V where it has matrix instructions, and through Metal's
    /// own API, because `wgpu` leaves Metal's fast math on.
    pub fn open_native() -> Option<&'static Self> {
        #[cfg(feature = "compile-cache")]
        std::sync::LazyLock::force(&launch::cache::CACHE);
        let is_chosen = std::env::var_os("CUBECL_WGPU_DEFAULT_DEVICE").is_some();
        let metal = cubecl::Device::metal(MetalDevice::DefaultDevice).ok().filter(|_| !is_chosen);
        let is_metal = metal.is_some();
        let device = metal.or_else(|| cubecl::Device::wgpu(WgpuDeviceKind::DefaultDevice).ok())?;
        let client = std::panic::catch_unwind(|| device.client()).ok()?;
        let capabilities =
            Capabilities::of(client.properties(), !is_metal && client.properties().identity.physical.is_none());
        let gains = is_metal || client.name() == "wgpu<spirv>" && !client.properties().features.matmul.cmma.is_empty();
        gains.then(|| Self::new("wgpu".into(), capabilities, client))
    }

    /// `kind` is a feature that this build has. `wgpu` compiles to WGSL.
    pub fn open(kind: &str, index: usize) -> Result<&'static Self> {
        let name = if index == 0 { kind.to_string() } else { format!("{kind}:{index}") };
        #[cfg(feature = "compile-cache")]
        std::sync::LazyLock::force(&launch::cache::CACHE);
        let (device, advice) = match kind {
            "wgpu" => (
                cubecl::Device::wgpu(WgpuDeviceKind::DefaultDevice),
                "install a Vulkan, Metal or DirectX 12 driver (Mesa's runs without a GPU)",
            ),
            "cuda" => (cubecl::Device::cuda(index.min(u16::MAX.into())), "check the NVIDIA driver with `nvidia-smi`"),
            _ => (cubecl::Device::cpu(), "check that LLVM was linked"),
        };
        let device =
            device.map_err(|_| error!(Device, "this machine has no device `{name}`; {advice}, or use `cpu`"))?;
        let client = std::panic::catch_unwind(|| connect(&device))
            .map_err(|_| error!(Device, "the device `{name}` failed to start; {advice}, or use `cpu`"))?;
        let is_software = kind != "cuda" && client.properties().identity.physical.is_none();
        let mut capabilities = Capabilities::of(client.properties(), is_software);
        if kind == "wgpu" {
            // The properties describe SPIR-V. WGSL has no narrow integers, no tensor cores,
            // and indices of 32 bits.
            capabilities.wide_from = None;
            capabilities.types.retain(|dtype| dtype.size() >= 4 || *dtype == DType::F16);
            (capabilities.tensor_cores, capabilities.has_matrix_instructions) = (Vec::new(), false);
            capabilities.takes_wgsl = true;
        }
        Ok(Self::new(name, capabilities, client))
    }

    pub(super) fn new(name: String, capabilities: Capabilities, mut client: Client) -> &'static Self {
        // CubeCL numbers the streams of threads from 0 up.
        static STREAM: AtomicU64 = AtomicU64::new(u64::MAX);
        let stream = StreamId { value: STREAM.fetch_sub(1, Ordering::Relaxed) };
        // SAFETY: every use of this client's memory is on this one stream, and so in order.
        unsafe { client.set_stream(stream) };
        let no_fault = client.create_from_slice(&[0; RECORD_BYTES as usize]);
        Box::leak(Box::new(Self {
            name,
            capabilities,
            client,
            #[cfg(all(feature = "cuda", feature = "mpi"))]
            stream,
            no_fault,
            state: Mutex::default(),
            verdicts: Mutex::default(),
            device: OnceLock::new(),
        }))
    }

    pub fn device(&'static self) -> Device {
        *self.device.get_or_init(|| Device::new(self))
    }

    pub(super) fn queue(&'static self) -> Queue {
        Queue { runtime: self, client: &self.client, state: self.state.lock() }
    }

    /// Waits for the contents of buffers. Other threads can queue work meanwhile.
    pub(super) fn download(&'static self, handles: Vec<Handle>) -> Result<Vec<Bytes>> {
        let contents = self.queue().client.read_async(handles);
        block_on(contents).map_err(|error| self.failure(&error))
    }

    pub(super) fn finish(&'static self, handle: &Handle) -> Result<()> {
        let done = self.queue().client.sync_buffers([handle]);
        block_on(done).map_err(|error| self.failure(&error))
    }

    pub(super) fn failure(&self, error: &ServerError) -> Error {
        let name = &self.name;
        match error {
            ServerError::Unwritten { root, .. } => self.failure(root),
            ServerError::Several { errors, .. } if !errors.is_empty() => self.failure(&errors[0]),
            ServerError::Io(
                IoError::OutOfMemory { size, .. }
                | IoError::BufferTooBig { size, .. }
                | IoError::PageSizesExhausted { size, .. }
                | IoError::StorageMappingFailed { size, .. },
            ) => error!(Memory, "cannot allocate {size} bytes on `{name}`; use a smaller tensor or batch"),
            ServerError::Launch(LaunchError::OutOfMemory { reason, .. }) => {
                error!(Memory, "`{name}` has run out of memory ({reason}); use a smaller tensor or batch")
            }
            other => {
                let text = other.to_string();
                error!(Device, "`{name}` failed: {}", text.split("\nBacktrace").next().unwrap_or_default())
            }
        }
    }
}

fn connect(device: &cubecl::Device) -> Client {
    match device {
        // The shared memory of CubeCL's SPIR-V crashes some old drivers.
        #[cfg(feature = "wgpu")]
        cubecl::Device::Wgpu(_) => {
            use cubecl::wgpu::{WgpuServer, WgslCompiler};
            Client::load::<WgpuServer<WgslCompiler>>(cubecl::RuntimeId::strip(device.to_id()))
        }
        _ => device.client(),
    }
}

impl Queue {
    /// Gives the error of an allocation or a launch that was to fill one of these buffers. It waits for CubeCL's
    /// thread to have queued them, and not for the device.
    pub fn confirm<'h>(&self, handles: impl IntoIterator<Item = &'h Handle>) -> Result<()> {
        self.client.check(handles).map_err(|error| self.runtime.failure(&error))
    }

    /// Waits until the device has done all that is queued. A launch that failed is reported by its buffers.
    pub fn drain(&self) {
        _ = block_on(self.client.sync());
    }

    fn obtain(&mut self, bytes: u64, make: impl Fn(&Client) -> Handle) -> Result<Handle> {
        let handle = make(self.client);
        if bytes < LARGE_BYTES || self.confirm([&handle]).is_ok() {
            return Ok(handle);
        }
        self.release();
        let handle = make(self.client);
        self.confirm([&handle]).map(|()| handle)
    }

    pub fn allocate(&mut self, bytes: u64) -> Result<Handle> {
        self.obtain(bytes, |client| client.empty(bytes as usize))
    }

    /// A buffer of so many bytes that starts with `contents`.
    pub fn upload(&mut self, bytes: u64, contents: &[u8]) -> Result<Handle> {
        self.obtain(bytes, |client| {
            let mut padded = Vec::with_capacity(bytes as usize);
            padded.extend_from_slice(contents);
            padded.resize(bytes as usize, 0);
            client.create(Bytes::from_bytes_vec(padded))
        })
    }

    /// As [`Self::upload`], for contents that nothing will overwrite.
    pub fn constant(&mut self, bytes: u64, contents: &[u8]) -> Result<Handle> {
        if let Some(handle) = self.state.constants.get(contents) {
            return Ok(handle.clone());
        }
        let handle = self.upload(bytes, contents)?;
        if contents.len() <= size_of::<u64>() {
            self.confirm([&handle])?;
            if self.state.constants.len() == MAX_CONSTANTS {
                self.state.constants.clear();
            }
            self.state.constants.insert(contents.to_vec(), handle.clone());
        }
        Ok(handle)
    }

    /// Gives a schedule its scratch memory, and queues it.
    ///
    /// # Safety
    /// As for [`launch::submit`].
    pub unsafe fn submit(&mut self, schedule: &Schedule, mut table: Vec<Handle>) -> Result<()> {
        for &bytes in &schedule.scratch {
            table.push(self.allocate(bytes)?);
        }
        // SAFETY: the caller's promise.
        unsafe { launch::submit(&schedule.launches, self.client, &table) };
        Ok(())
    }

    /// Copies each first buffer into the second, as far as the shorter reaches.
    ///
    /// # Safety
    /// The second ones are distinct, and nobody else's.
    pub unsafe fn transfer<'h>(&mut self, pairs: impl Iterator<Item = [&'h Handle; 2]>) -> Result<()> {
        let table: Vec<_> = pairs.flatten().cloned().collect();
        let pair = |from: usize| Move {
            from,
            to: from + 1,
            bytes: table[from].size_in_used().min(table[from + 1].size_in_used()),
        };
        let mut schedule = Schedule::new(&self.runtime.capabilities, table.len());
        transfer::add(&mut schedule, &(0..table.len()).step_by(2).map(pair).collect::<Vec<_>>())?;
        // SAFETY: the caller's promise, and no move goes past the end of a buffer.
        unsafe { self.submit(&schedule, table) }
    }

    pub(super) fn release(&mut self) {
        self.state.replays.clear();
        self.state.constants.clear();
        self.free_unused();
    }

    pub(super) fn free_unused(&self) {
        if let Err(error) = self.client.flush().and_then(|()| self.client.memory_cleanup()) {
            log::warn!("cannot release memory: {}", self.runtime.failure(&error));
        }
    }
}
