//! The integration tests. They run on the default device, so `SPORECAST_DEVICE` makes this the suite of any device.

mod arguments;
mod caches;
mod cells;
mod checkpoints;
mod closures;
mod control;
mod conversion;
mod errors;
mod gradients;
mod inspection;
mod jit;
mod late_sizes;
mod layers;
mod mindspore;
mod numerics;
mod operations;
mod programs;
mod random;
mod resources;
mod shapes;
mod signatures;
mod support;
mod transforms;
