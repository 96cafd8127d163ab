//! The integration tests. They run on the default device, so `SPORECAST_DEVICE` makes this the suite of any device.

mod caches;
mod cells;
mod checkpoints;
mod errors;
mod gradients;
mod jit;
mod layers;
mod mindspore;
mod numerics;
mod operations;
mod programs;
mod random;
mod resources;
mod shapes;
mod support;
