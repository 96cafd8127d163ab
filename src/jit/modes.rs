//! Other ways for a thread to make its compiled calls: not at all, beside eager code, or looking for NaN.

use crate::cell::Return;
use crate::error::{Error, Result, error, warn};
use crate::tensor::watch::{FINDS_NAN, Watch};
use crate::thread::{Name, Part};
use std::cell::{Cell, RefCell};
use std::sync::LazyLock;

/// What `SPORECAST_CHECK=eager` allows. Adam turns the rounding of a gradient near zero into a step of its rate.
const DEFAULT_TOLERANCE: f64 = 3e-3;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mode {
    Normal,
    Eager,
    /// Calls are compiled and do not run.
    Ahead,
    /// With this tolerance.
    Compare(f64),
}

static OF_PROCESS: LazyLock<Mode> = LazyLock::new(|| match std::env::var("SPORECAST_CHECK").as_deref() {
    _ if std::env::var_os("SPORECAST_JIT").is_some_and(|value| value == "0") => Mode::Eager,
    Ok("eager") => Mode::Compare(DEFAULT_TOLERANCE),
    Ok(other) if !other.is_empty() => {
        warn(&format!("SPORECAST_CHECK is `{other}`, but the only check is `eager`"));
        Mode::Normal
    }
    _ => Mode::Normal,
});

const OF_THREAD: Part<Cell<Option<Mode>>> = Part::new(Name::JitMode);
/// How the latest call that was compiled ahead came out.
const AHEAD: Part<RefCell<Option<Result<()>>>> = Part::new(Name::CompiledAhead);

impl Mode {
    #[inline]
    pub fn current() -> Self {
        OF_THREAD.get().unwrap_or_else(|| *OF_PROCESS)
    }

    fn during<R>(self, work: impl FnOnce() -> R) -> R {
        OF_THREAD.during(Some(self), work)
    }
}

/// Notes how compiling ahead went, and gives the error for the result that the call does not have.
pub(super) fn conclude_ahead(outcome: Result<()>) -> Error {
    AHEAD.set(Some(outcome));
    error!(Compile, "this call has only been compiled, and has no result")
}

/// Traces and compiles the `#[jit]` call that the closure makes, and does not run it: no parameter changes, and no
/// random number is used up. The first real call then finds its graph.
///
/// ```
/// # use sporecast::prelude::*;
/// #[jit]
/// fn predict(net: &nn::Dense, x: &Tensor) -> Tensor {
///     net.call(x).softmax(-1)
/// }
///
/// let (net, inputs) = (nn::Dense::new(4, 2), jit::Signature::new().shape("x", DType::F32, (.., 4)));
/// jit::compile(|| predict(&net, &inputs.example("x")))?;
/// predict(&net, &Tensor::ones([3, 4])).check()?;
/// assert_eq!(jit::report().function("predict").unwrap().traces, 1);
/// # Ok::<(), sporecast::Error>(())
/// ```
///
/// # Errors
/// If the call fails when it is traced, or cannot be one graph, or the closure makes no compiled call.
#[track_caller]
pub fn compile<R: Return>(call: impl FnOnce() -> R) -> Result<(), R::Error> {
    AHEAD.set(None);
    let result = Mode::Ahead.during(call);
    match AHEAD.take() {
        Some(outcome) => Ok(outcome?),
        None => {
            result.into_result()?;
            Err(error!(Compile, "the closure calls nothing that has #[jit]").during("jit::compile").into())
        }
    }
}

/// Runs `work`, and in it every compiled call also as eager code. A call whose results or updates differ fails, and
/// changes nothing; the error names the first operation that differs. That also finds host values that `compile_once`
/// has frozen.
///
/// `tolerance` is relative to the largest element of a tensor, or to 1. `SPORECAST_CHECK=eager` does the same for a whole
/// program. A gradient call around a compiled one is not compared; put it inside.
///
/// ```
/// # use sporecast::prelude::*;
/// # use std::sync::atomic::{AtomicU32, Ordering};
/// static STEP: AtomicU32 = AtomicU32::new(1);
///
/// #[jit(compile_once)]
/// fn warm_up(x: &Tensor) -> Tensor {
///     x * STEP.fetch_add(1, Ordering::Relaxed) // frozen by the first call
/// }
///
/// warm_up(&Tensor::ones([2])).check()?;
/// let error = jit::compare_with_eager(1e-4, || warm_up(&Tensor::ones([2]))).check().unwrap_err();
/// assert!(error.to_string().contains("differs from eager code"));
/// # Ok::<(), sporecast::Error>(())
/// ```
pub fn compare_with_eager<R>(tolerance: f64, work: impl FnOnce() -> R) -> R {
    Mode::Compare(tolerance).during(work)
}

/// Runs `work` eagerly, and makes the first operation on this thread that gives NaN fail, forward or backward. The error
/// names it, its cell and its line. A NaN that a later `where_` would have dropped counts too.
///
/// ```
/// # use sporecast::prelude::*;
/// let error = jit::find_nan(|| (Tensor::ones([2]) - 2).sqrt().exp()).check().unwrap_err();
/// assert!(error.to_string().starts_with("sqrt: it is the first to produce NaN"));
/// ```
pub fn find_nan<R>(work: impl FnOnce() -> R) -> R {
    let _watch = Watch::start();
    Mode::Eager.during(|| FINDS_NAN.during(true, work))
}
