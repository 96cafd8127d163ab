//! What the tests share.

use sporecast::jit::FunctionReport;
use sporecast::prelude::*;
use sporecast::{Error, ErrorKind, IntoShape};
use std::ffi::OsString;
use std::process::Command;

/// An `f32` vector.
pub fn floats(values: &[f32]) -> Tensor {
    Tensor::from_slice(values, [values.len()])
}

/// An `i64` vector.
pub fn integers(values: &[i64]) -> Tensor {
    Tensor::from_slice(values, [values.len()])
}

/// The `f32`s 0, 1, 2 and so on.
pub fn counting(shape: impl IntoShape) -> Tensor {
    let zeros = Tensor::zeros(shape);
    Tensor::arange(zeros.numel()).cast(DType::F32).reshape(zeros.shape())
}

#[track_caller]
pub fn values(x: &Tensor) -> Vec<f64> {
    x.to(Device::CPU).cast(DType::F64).to_vec().unwrap()
}

/// Each element is within `tolerance`, relative to the largest finite one expected. NaN equals NaN.
#[track_caller]
pub fn assert_near(actual: &[f64], expected: &[f64], tolerance: f64, case: &str) {
    let scale = expected.iter().filter(|x| x.is_finite()).fold(0.0, |scale, x| x.abs().max(scale));
    assert_within(actual, expected, tolerance * scale, case);
}

/// Each element is within `bound`: for results that cancel, whose error follows from the size of their terms.
#[track_caller]
pub fn assert_within(actual: &[f64], expected: &[f64], bound: f64, case: &str) {
    assert_eq!(actual.len(), expected.len(), "{case}: the number of elements");
    for (index, (a, e)) in actual.iter().zip(expected).enumerate() {
        let near = a == e || a.is_nan() && e.is_nan() || (a - e).abs() <= bound;
        assert!(near, "{case}: element {index} is {a}, not {e}");
    }
}

/// Each element is within `tolerance` of its own size.
#[track_caller]
pub fn assert_each(actual: &Tensor, expected: &[f64], tolerance: f64) {
    let (actual, case) = (values(actual), actual.to_string());
    assert_eq!(actual.len(), expected.len(), "{case}: the number of elements");
    for (actual, expected) in actual.into_iter().zip(expected) {
        assert_near(&[actual], &[*expected], tolerance, &case);
    }
}

/// The function itself, or the function compiled as one graph.
pub fn maybe_compiled<'a, In: Argument + 'static, R: Output>(
    is_compiled: bool,
    function: impl Fn(&In) -> Result<R> + Send + Sync + 'a,
) -> Box<dyn Fn(&In) -> R + 'a> {
    if !is_compiled {
        return Box::new(move |input| function(input).unwrap());
    }
    let closure = jit::closure(function).config(jit::JitConfig::new().fullgraph(true));
    Box::new(move |input| closure.call(input).unwrap())
}

/// What a function makes of an input, eagerly and compiled.
pub fn both_ways<In: Argument + 'static, R: Output>(
    input: &In,
    function: impl Fn(&In) -> Result<R> + Send + Sync,
) -> [R; 2] {
    [false, true].map(|is_compiled| maybe_compiled(is_compiled, &function)(input))
}

#[track_caller]
pub fn assert_values(actual: &Tensor, expected: &[f64]) {
    assert_near(&values(actual), expected, 2e-6, &format!("{actual}"));
}

#[track_caller]
pub fn assert_close(actual: &Tensor, expected: &Tensor, tolerance: f64, case: &str) {
    let (given, other) = (values(actual), values(expected));
    assert_eq!(actual.shape().to_vec(), expected.shape().to_vec(), "{case}: the shape");
    assert_near(&given, &other, tolerance, case);
}

#[track_caller]
pub fn assert_error(error: &Error, kind: ErrorKind, words: &str) {
    assert!(
        error.kind() == kind && error.to_string().contains(words),
        "wanted {kind:?} and `{words}`, got {:?}: {error}",
        error.kind()
    );
}

#[track_caller]
pub fn assert_fails(x: &Tensor, kind: ErrorKind, words: &str) {
    assert_error(&x.check().expect_err(words), kind, words);
}

/// Whether the device computes with this type. If it does not, it must say so.
pub fn supports(dtype: DType) -> bool {
    let x = Tensor::ones([2]).cast(dtype);
    x.maximum(&x)
        .check()
        .inspect_err(|error| {
            assert!(x.device() != Device::CPU && error.to_string().contains(&dtype.to_string()), "{error}")
        })
        .is_ok()
}

#[track_caller]
pub fn report(function: &str) -> FunctionReport {
    jit::report().function(function).expect(function).clone()
}

/// The number of random cases. Devices that a CPU stands in for compile slowly.
pub fn cases(on_cpu: u32) -> u32 {
    if Device::default_device().unwrap() == Device::CPU { on_cpu } else { on_cpu / 25 }
}

/// Whether to run at the sizes of docs/reliability.md.
pub fn stress() -> bool {
    std::env::var_os("SPORECAST_TEST_STRESS").is_some()
}

/// A figure of Linux's for this process, in bytes.
pub fn memory(name: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    status.split(name).nth(1).unwrap().split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() << 10
}

/// The function has been traced so often, and has never run eagerly.
#[track_caller]
pub fn assert_traces(function: &str, traces: u64) {
    let report = report(function);
    assert_eq!((report.traces, report.eager_calls), (traces, 0), "{report}");
    assert!(report.notes.iter().all(|note| !note.contains("eagerly")), "{report}");
}

/// The gradient of a function that gives one number, by central differences.
pub fn finite_differences(x: &Tensor, function: impl Fn(&Tensor) -> Tensor) -> Vec<f64> {
    const STEP: f32 = 4e-3;
    let elements = x.to_vec::<f32>().unwrap();
    let moved = |index: usize, step: f32| {
        let mut elements = elements.clone();
        elements[index] += step;
        values(&function(&Tensor::from_vec(elements, x.shape())))[0]
    };
    (0..elements.len()).map(|index| (moved(index, STEP) - moved(index, -STEP)) / f64::from(2.0 * STEP)).collect()
}

/// Runs the calling test again, alone in a process with these variables, where `body` runs. Gives what that process
/// wrote, standard error first, or `None` inside it.
pub fn in_own_process(variables: &[(&str, &str)], body: impl FnOnce()) -> Option<String> {
    in_limited_process("", variables, body)
}

const CHILD: &str = "SPORECAST_TEST_CHILD";

pub fn is_own_process() -> bool {
    std::env::var_os(CHILD).is_some()
}

/// The words that start this program. One that is emulated has to start the emulator.
fn this_program() -> Vec<OsString> {
    let runner = std::env::var("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER").unwrap_or_default();
    let emulator = runner.split_whitespace().filter(|_| cfg!(target_arch = "aarch64")).map(OsString::from);
    emulator.chain([std::env::current_exe().unwrap().into()]).collect()
}

/// What runs the calling test again, after `ulimit` with these options if there are any.
pub fn own_process(limits: &str) -> Command {
    let mut words = this_program();
    if !limits.is_empty() {
        // A write past a limit then fails, as on a full disk.
        let script = format!(r#"trap "" XFSZ && ulimit {limits} && exec "$0" "$@""#);
        words.splice(..0, ["sh", "-c", &script].map(OsString::from));
    }
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]);
    command.args([std::thread::current().name().unwrap(), "--exact", "--nocapture"]).env(CHILD, "1");
    command
}

/// As [`in_own_process`], with limits for [`own_process`].
pub fn in_limited_process(limits: &str, variables: &[(&str, &str)], body: impl FnOnce()) -> Option<String> {
    if is_own_process() {
        body();
        return None;
    }
    let output = own_process(limits).envs(variables.iter().copied()).output().unwrap();
    let [out, errors] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(output.status.success() && out.contains("1 passed"), "{out}{errors}");
    Some(errors + &out)
}
