//! Collectives among the GPUs of several processes. CubeCL's own are for one process, so these call NCCL themselves, on the
//! stream of the device's queue.

use crate::backend::cube::runtime::{Buffer, Runtime};
use crate::backend::world::{Communicator, Network};
use crate::backend::{Array, Device};
use crate::compiler::Layout;
use crate::dtype::DType;
use crate::error::{Result, error};
use crate::ir::Exchange;
use cubecl::device_handle::DeviceHandle;
use cubecl::server::Handle;
use cubecl_server::stream::WriteScoped;
use cudarc::nccl::result::{self as nccl, NcclError};
use cudarc::nccl::sys::{self, ncclDataType_t as Element, ncclRedOp_t::ncclSum};
use std::any::Any;

type Server = <cubecl::cuda::CudaRuntime as cubecl_server::runtime::Runtime>::Server;

pub(in crate::backend) struct Nccl;

struct Group {
    runtime: &'static Runtime,
    /// The address of NCCL's communicator, which lives as long as the process.
    communicator: usize,
}

/// Runs `work` on the thread of the device's context, after all that has been queued, and gives it the stream.
fn on_stream<R: Send>(
    runtime: &'static Runtime,
    handles: [&Handle; 2],
    work: impl FnOnce([u64; 2], sys::cudaStream_t) -> Result<R, NcclError> + Send,
) -> Result<R> {
    let queue = runtime.queue();
    // Asking for an address also makes the context current and starts the stream.
    let find =
        |handle: &Handle| queue.client.get_resource::<Server>(handle.clone()).map_err(|error| runtime.failure(&error));
    let (sent, received) = (find(handles[0])?, find(handles[1])?);
    let (addresses, stream) = ([&sent, &received].map(|memory| memory.resource().ptr), runtime.stream);
    let outcome = DeviceHandle::<Server>::new(queue.client.service_id().device).submit_blocking(|server| {
        server.write_streams().try_stream_mut(&stream).map(|stream| work(addresses, stream.sys.cast()))
    });
    let outcome = outcome.ok().flatten().ok_or_else(|| error!(Device, "`{}` has lost its stream", runtime.name))?;
    outcome.map_err(|NcclError(cause)| error!(Distributed, "NCCL failed with {cause:?}; NCCL_DEBUG=WARN shows why"))
}

fn runtime_of(device: Device) -> Option<&'static Runtime> {
    (device.backend() as &dyn Any).downcast_ref::<Runtime>().filter(|runtime| runtime.name.starts_with("cuda"))
}

impl Network for Nccl {
    fn is_installed(&self) -> bool {
        // SAFETY: loading NCCL runs nothing but its constructors.
        std::env::var_os("SPORECAST_NCCL").is_none_or(|choice| choice != "0") && unsafe { sys::is_culib_present() }
    }

    fn serves(&self, device: Device) -> bool {
        runtime_of(device).is_some()
    }

    fn new_name(&self) -> Result<Vec<u8>> {
        let id = nccl::get_uniqueid().map_err(|NcclError(cause)| error!(Distributed, "NCCL failed with {cause:?}"))?;
        Ok(bytemuck::cast_slice(&id.internal).to_vec())
    }

    fn join(&self, device: Device, name: &[u8], [position, size]: [usize; 2]) -> Result<Box<dyn Communicator>> {
        let runtime = runtime_of(device).ok_or_else(|| error!(Device, "NCCL does not serve `{device}`"))?;
        let id = sys::ncclUniqueId { internal: bytemuck::pod_read_unaligned(name) };
        let communicator = on_stream(runtime, [&runtime.no_fault; 2], |_, _| {
            let mut communicator = std::ptr::null_mut();
            // SAFETY: the pointer is valid, and NCCL checks the rest.
            unsafe { nccl::comm_init_rank(&mut communicator, size as i32, id, position as i32) }?;
            Ok(communicator.expose_provenance())
        })?;
        Ok(Box::new(Group { runtime, communicator }))
    }
}

impl Communicator for Group {
    fn device(&self) -> Device {
        self.runtime.device()
    }

    fn queue(&self, exchange: Exchange, x: &Array) -> Result<Array> {
        let (&Self { runtime, communicator }, ty) = (self, exchange.infer(x.ty())?);
        let (size, len) = (runtime.capabilities.stored(ty.dtype)?.size(), ty.len().constant().unwrap_or(0) as usize);
        let handle = runtime.queue().allocate(runtime.capabilities.bytes(ty.dtype, len)?)?;
        let (skipped, bytes) = (x.layout.offset.constant().unwrap_or(0) as u64 * size as u64, x.len() * size);
        let element = match ty.dtype {
            DType::F32 => Element::ncclFloat32,
            DType::F64 => Element::ncclFloat64,
            _ => Element::ncclUint64,
        };
        on_stream(runtime, [&Buffer::of(x).handle, &handle], |[sent, received], stream| {
            let (sent, received) = ((sent + skipped) as *const _, received as *mut _);
            let all = std::ptr::with_exposed_provenance_mut(communicator);
            // SAFETY: the buffers hold the operand and the result, and CubeCL reuses their memory only later on this stream.
            unsafe {
                match exchange {
                    Exchange::Sum | Exchange::Begin(_) | Exchange::End(_) => {
                        nccl::all_reduce(sent, received, len, element, ncclSum, all, stream)
                    }
                    Exchange::Scatter => nccl::reduce_scatter(sent, received, len, element, ncclSum, all, stream),
                    Exchange::Gather(_) => nccl::all_gather(sent, received, bytes, Element::ncclUint8, all, stream),
                    Exchange::Broadcast(root) => {
                        nccl::broadcast(sent, received, bytes, Element::ncclUint8, root as i32, all, stream)
                    }
                }
            }
        })?;
        let storage = Buffer { runtime, handle, fault: None }.into_contents().into();
        Ok(Array { storage, layout: Layout::ROW_MAJOR, ty })
    }
}
