//! The integration tests. They run on the default device, so `SPORECAST_DEVICE` makes this the suite of any device.

mod abuse;
mod arguments;
mod bad_files;
mod caches;
mod cells;
mod changed_files;
mod checkpoints;
mod closures;
mod control;
mod conversion;
mod data;
mod errors;
mod exports;
mod gradients;
mod graphs;
mod hooks;
mod inspection;
mod jit;
mod late_sizes;
mod layering;
mod layers;
mod loading;
mod mindspore;
#[cfg(feature = "mindspore")]
mod mindspore_files;
mod numerics;
#[cfg(feature = "onnx")]
mod onnx;
mod operations;
mod optimizers;
mod precision;
mod programs;
mod pytorch;
mod random;
mod recompute;
mod resources;
mod saving;
mod shapes;
mod signatures;
mod sparse;
mod support;
mod tables;
mod trainer;
mod transforms;
mod versions;
mod world_of_one;
