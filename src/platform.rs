//! What a web page lacks: threads, a clock and mapped memory.

pub(crate) const IS_BARE: bool = cfg!(all(target_family = "wasm", target_os = "unknown"));

#[cfg(not(all(target_family = "wasm", target_os = "unknown")))]
pub(crate) use std::time::Instant;

/// A clock that stands still, where that of the standard library would panic. Only reports read it.
#[cfg(all(target_family = "wasm", target_os = "unknown"))]
#[derive(Clone, Copy, Debug)]
pub(crate) struct Instant;

#[cfg(all(target_family = "wasm", target_os = "unknown"))]
impl Instant {
    pub fn now() -> Self {
        Self
    }

    pub fn duration_since(&self, _: Self) -> std::time::Duration {
        std::time::Duration::ZERO
    }

    pub fn elapsed(&self) -> std::time::Duration {
        self.duration_since(Self)
    }
}
