//! The user's leave to multiply `f32` in TF32.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

static IS_ALLOWED: AtomicBool = AtomicBool::new(false);

/// Lets large `f32` products and convolutions run on a GPU's TF32 tensor cores, which keep 10 bits of each factor's
/// mantissa and add in `f32`. It holds for the whole process from the next operation on, compiled code included, and
/// changes nothing on other devices. It is off by default.
///
/// ```
/// sporecast::set_tf32(true);
/// ```
#[doc(alias = "allow_tf32")]
pub fn set_tf32(is_allowed: bool) {
    IS_ALLOWED.store(is_allowed, Relaxed);
}

#[inline]
pub(crate) fn allows_tf32() -> bool {
    IS_ALLOWED.load(Relaxed)
}
