//! The `#[jit]` attribute and the derives of sporecast.
