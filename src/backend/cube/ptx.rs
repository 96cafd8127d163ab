//! Writes out the PTX that CUDA would get for whatever another CubeCL device runs, so that the kernels of a real
//! program can be read, and checked with `ptxas`, on a machine without a GPU. `SPORECAST_PTX_DIR` names the folder.

use super::binding::Binding;
use super::capabilities::{Capabilities, Units};
use super::kernels::{self, inherit};
use super::launch::{Contest, Generated, Judge, Launches, Schedule};
use super::view::View;
use crate::compiler::Plan;
use crate::dtype::DType;
use crate::error::{Error, Result, error};
use crate::ir::Op;
use cubecl::ir::nvidia::SmArch;
use cubecl::prelude::KernelMetadata;
use cubecl::{Compiler, define_kernel};
use cubecl_llvm::nvptx::ptx_version::PtxVersion;
use cubecl_llvm::{LlvmTarget, PlironArtifact, PlironCompiler, PlironOptions};
use std::any::Any;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

static FOLDER: LazyLock<Option<PathBuf>> =
    LazyLock::new(|| std::env::var_os("SPORECAST_PTX_DIR").filter(|text| !text.is_empty()).map(PathBuf::from));

/// An H100 under the driver of CUDA 12.8, with generated kernels in place of the library's.
fn gpu() -> Capabilities {
    Capabilities {
        types: DType::ALL.to_vec(),
        max_bindings: 64,
        max_bytes: 20 << 30,
        max_iterations: usize::MAX,
        wide_from: Some(1 << 31),
        units: Units::Cubes(256),
        has_quick_barriers: true,
        parallelism: 1 << 16,
        plane: Some(32),
        max_shared_bytes: 227 << 10,
        suits_library: false,
        tensor_cores: Vec::new(),
        has_matrix_instructions: true,
        takes_wgsl: false,
        #[cfg(test)]
        emulates_matrix_instructions: false,
    }
}

/// Takes the first candidate on trust.
struct First;

impl Judge for First {
    fn choose(&self, _: &Contest, _: usize) -> Option<usize> {
        Some(0)
    }
}

pub(super) fn export_plan(plan: &Plan, symbols: &[i64]) -> Result<()> {
    FOLDER.as_ref().map_or(Ok(()), |folder| export(folder, &Binding::new(&gpu(), &First, plan, symbols)?.batched))
}

pub(super) fn export_operation(op: &Op, operands: &[View], results: &[View]) -> Result<()> {
    let Some(folder) = &*FOLDER else { return Ok(()) };
    let gpu = gpu();
    let mut schedule = Schedule::new(&gpu, 1 + operands.len() + results.len());
    schedule.judge = Some(&First);
    schedule.step.can_fail = kernels::can_fail(&gpu, op, results);
    kernels::add(&mut schedule, op, [operands, results], &|size| size.constant().unwrap_or(0))?;
    if schedule.step.can_fail {
        schedule.step.can_fail = false;
        (1..=5).try_for_each(|records| inherit::add(&mut schedule, records))?;
    }
    export(folder, &schedule.launches)
}

fn export(folder: &Path, launches: &Launches) -> Result<()> {
    for launch in launches {
        let Some(generated) = (&**launch as &dyn Any).downcast_ref::<Generated>() else { continue };
        let path = folder.join(generated.kernel.entrypoint()).with_extension("ptx");
        if !path.exists() {
            let ptx = compile(generated)?;
            let written = std::fs::create_dir_all(folder).and_then(|()| std::fs::write(&path, ptx));
            written.map_err(|cause| Error::io(format_args!("cannot write {}", path.display()), cause))?;
        }
    }
    Ok(())
}

fn compile(Generated { kernel, .. }: &Generated) -> Result<Vec<u8>> {
    let options = PlironOptions {
        sm_arch: Some(SmArch::new(90, true)),
        ptx_version: PtxVersion::for_driver(12080),
        grid_constants: true,
        ..Default::default()
    };
    let compiled = define_kernel(kernel).and_then(|kernel_definition| {
        PlironCompiler { target: LlvmTarget::Nvptx }.compile(kernel_definition, &options)
    });
    match compiled {
        Ok(PlironArtifact::NvptxCode(module)) => {
            Ok(module.ptx.iter().map(|&byte| byte as u8).take_while(|&byte| byte != 0).collect())
        }
        Ok(_) => Err(error!(Compile, "CubeCL made no PTX of {}", kernel.name())),
        Err(cause) => Err(error!(Compile, "cannot compile {} to PTX: {cause}", kernel.name())),
    }
}
