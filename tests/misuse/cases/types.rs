use sporecast::prelude::*;

struct Settings;

#[jit]
struct Net {
    calls: std::sync::Mutex<usize>,
}

#[jit]
fn takes_unknown(x: &Tensor, _settings: &Settings) -> Tensor {
    x.relu()
}

#[jit]
fn returns_unknown(_x: &Tensor) -> Settings {
    Settings
}

fn main() {}
