//! A stand-in for `libcuda.so` that runs no kernel. With it, the device `cuda` opens, compiles, allocates, launches and
//! captures as on a card of 80 GB, and whatever is read back is zero. So every candidate seems right, and is compiled.
//!
//! It writes each module's PTX into the folder `DRIVER_PTX_DIR`, plays the compute capability `DRIVER_ARCH`, and prints
//! what it has counted when the program ends. With `DRIVER_KEEPS_DATA`, what is copied to the device can be read back.

#![allow(non_snake_case)]

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_void};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Mutex, MutexGuard};

const MEMORY: usize = 80 << 30;
const OUT_OF_MEMORY: i32 = 2;

struct Device {
    buffers: BTreeMap<usize, usize>,
    next_address: usize,
    peak: usize,
    modules: usize,
    /// Since the last copy to the host or wait, and in the last such stretch that had any. A graph counts as its kernels.
    launches: [usize; 2],
    /// The kernels of each graph. The last may be under capture.
    graphs: Vec<usize>,
    is_capturing: bool,
    replays: usize,
    streams: usize,
    /// That of the latest copy to the device.
    last_stream: usize,
}

fn device() -> MutexGuard<'static, Device> {
    static DEVICE: Mutex<Device> = Mutex::new(Device {
        buffers: BTreeMap::new(),
        next_address: 1 << 40,
        peak: 0,
        modules: 0,
        launches: [0; 2],
        graphs: Vec::new(),
        is_capturing: false,
        replays: 0,
        streams: 0,
        last_stream: 0,
    });
    DEVICE.lock().unwrap()
}

extern "C" fn report() {
    let Device { peak, modules, launches, graphs, replays, .. } = &*device();
    let (graphs, megabytes) = (graphs.len(), peak / 1_000_000);
    println!(
        "driver: {megabytes} MB at most, {} launches before the last wait, {modules} kernels, {graphs} graphs, {replays} replays",
        launches[1]
    );
    println!("NCCL: {:?} calls", nccl::CALLS);
}

unsafe extern "C" {
    fn atexit(function: extern "C" fn()) -> i32;
    fn calloc(count: usize, size: usize) -> *mut c_void;
    fn free(memory: *mut c_void);
}

fn keeps_data() -> bool {
    std::env::var_os("DRIVER_KEEPS_DATA").is_some()
}

fn allocate(bytes: usize) -> Option<usize> {
    let mut device = device();
    let (address, held) = (device.next_address, device.buffers.values().sum::<usize>() + bytes);
    (held <= MEMORY).then(|| {
        let address = if keeps_data() { unsafe { calloc(bytes + 512, 1) }.addr().next_multiple_of(512) } else { address };
        device.buffers.insert(address, bytes);
        (device.next_address, device.peak) = (address + bytes.next_multiple_of(512) + 512, device.peak.max(held));
        address
    })
}

fn wait() {
    let launches = &mut device().launches;
    if launches[0] > 0 {
        *launches = [0, launches[0]];
    }
}

fn attribute(number: i32) -> i32 {
    let arch = || std::env::var("DRIVER_ARCH").map_or(90, |arch| arch.parse().unwrap());
    match number {
        // The limits of a block and of a grid.
        1..=3 => 1024,
        4 => 64,
        5 => i32::MAX,
        6 | 7 => 65535,
        // The size of a warp, the multiprocessors, and a block's shared memory.
        10 => 32,
        16 => 132,
        97 => 163 << 10,
        75 => arch() / 10,
        76 => arch() % 10,
        _ => 0,
    }
}

/// Functions that succeed unless they return early. The arguments after the last that they use are left out.
macro_rules! functions {
    ($([$($name:ident),+] $arguments:tt $body:block)*) => {$($(
        #[unsafe(no_mangle)]
        #[allow(unsafe_op_in_unsafe_fn)]
        unsafe extern "C" fn $name $arguments -> i32 {
            $body;
            0
        }
    )+)*};
}

mod nccl;

functions! {
    [cuInit, cuCtxSetCurrent, cuFuncSetAttribute, cuModuleUnload, cuStreamWaitEvent, cuStreamDestroy_v2, cuEventRecord,
        cuEventDestroy_v2, cuMemcpyDtoDAsync_v2, cuGraphUpload, cuGraphDestroy, cuGraphExecDestroy] () {}
    [cuStreamSynchronize, cuEventSynchronize] () { wait() }
    [cuStreamCreate, cuStreamCreateWithPriority] (out: *mut usize) {
        let streams = &mut device().streams;
        *streams += 1;
        *out = 8 * *streams
    }
    [cuEventCreate, cuModuleGetFunction] (out: *mut usize) { *out = 8 }
    [cuDevicePrimaryCtxRetain] (out: *mut usize) {
        *out = 8;
        atexit(report)
    }
    [cuDeviceGetCount] (out: *mut i32) { *out = 1 }
    [cuDeviceGet] (out: *mut i32) { *out = 0 }
    [cuDriverGetVersion] (out: *mut i32) { *out = 12080 }
    [cuDeviceTotalMem_v2] (out: *mut usize) { *out = MEMORY }
    [cuDeviceGetAttribute] (out: *mut i32, number: i32) { *out = attribute(number) }
    [cuDeviceGetName, cuDeviceGetPCIBusId] (out: *mut c_char) { out.copy_from(c"stand-in".as_ptr(), 9) }
    [cuGetErrorName, cuGetErrorString] (_: i32, out: *mut *const c_char) { *out = c"out of memory".as_ptr() }
    [cuMemAllocAsync, cuMemAlloc_v2] (out: *mut usize, bytes: usize) {
        let Some(address) = allocate(bytes) else { return OUT_OF_MEMORY };
        *out = address
    }
    [cuMemFreeAsync, cuMemFree_v2] (address: usize) { device().buffers.remove(&address) }
    [cuMemAllocHost_v2] (out: *mut *mut c_void, bytes: usize) { *out = calloc(bytes, 1) }
    [cuMemFreeHost] (memory: *mut c_void) { free(memory) }
    [cuMemcpyHtoDAsync_v2] (to: *mut u8, from: *const u8, bytes: usize, stream: usize) {
        device().last_stream = stream;
        keeps_data().then(|| to.copy_from(from, bytes))
    }
    [cuMemcpyDtoHAsync_v2] (to: *mut u8, from: *const u8, bytes: usize) {
        if keeps_data() { to.copy_from(from, bytes) } else { to.write_bytes(0, bytes) }
    }
    [cuModuleLoadData] (out: *mut usize, ptx: *const c_char) {
        let (ptx, mut hasher) = (CStr::from_ptr(ptx).to_bytes(), DefaultHasher::new());
        ptx.hash(&mut hasher);
        if let Ok(folder) = std::env::var("DRIVER_PTX_DIR") {
            std::fs::write(format!("{folder}/{:x}.ptx", hasher.finish()), ptx).unwrap();
        }
        device().modules += 1;
        *out = 8
    }
    [cuLaunchKernel] () {
        let device = &mut *device();
        *device.graphs.last_mut().filter(|_| device.is_capturing).unwrap_or(&mut device.launches[0]) += 1
    }
    [cuStreamBeginCapture_v2] () {
        let mut device = device();
        device.is_capturing = true;
        device.graphs.push(0)
    }
    [cuStreamEndCapture] (_: usize, out: *mut usize) {
        let mut device = device();
        (device.is_capturing, *out) = (false, device.graphs.len())
    }
    [cuGraphGetNodes] (_: usize, _: usize, count: *mut usize) { *count = 0 }
    [cuGraphInstantiateWithFlags] (out: *mut usize, graph: usize) { *out = graph }
    [cuGraphLaunch] (graph: usize) {
        let device = &mut *device();
        device.launches[0] += device.graphs[graph - 1];
        device.replays += 1
    }
}
