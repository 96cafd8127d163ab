//! Saving and loading weights: 16 matrices of 2 MB for each unit of scale.
//!
//! A save starts with the weights in memory, and so does `reload`. The other loads start without them.

use crate::cost::{Case, Cost, Outcome, measure};
use sporecast::io::{Options, Weights};
use sporecast::prelude::*;

const WIDTH: usize = 724;

pub const CASES: &[Case] = &[
    ("save_safetensors", |scale| save(scale, "net.safetensors", Options::new())),
    ("load_safetensors", |scale| load(scale, "net.safetensors", Options::new())),
    ("reload_safetensors", reload),
    ("save_sporecast", |scale| export(scale, "net.sporecast")),
    ("load_sporecast", |scale| import(scale, "net.sporecast")),
    #[cfg(feature = "onnx")]
    ("save_onnx", |scale| export(scale, "net.onnx")),
    #[cfg(feature = "onnx")]
    ("load_onnx", |scale| import(scale, "net.onnx")),
    #[cfg(feature = "encryption")]
    ("save_encrypted", |scale| save(scale, "net.safetensors", keyed())),
    #[cfg(feature = "encryption")]
    ("load_encrypted", |scale| load(scale, "net.safetensors", keyed())),
    #[cfg(feature = "mindspore")]
    ("save_ckpt", |scale| save(scale, "net.ckpt", Options::new())),
    #[cfg(feature = "mindspore")]
    ("load_ckpt", |scale| load(scale, "net.ckpt", Options::new())),
    #[cfg(feature = "mindspore")]
    ("save_encrypted_ckpt", |scale| save(scale, "net.ckpt", keyed())),
    #[cfg(feature = "mindspore")]
    ("load_encrypted_ckpt", |scale| load(scale, "net.ckpt", keyed())),
];

#[cfg(feature = "encryption")]
fn keyed() -> Options {
    Options::new().key("0123456789abcdef")
}

#[derive(Cell)]
struct Stack(Vec<nn::Dense>);

impl Construct for Stack {
    fn construct(&self, x: &Tensor) -> Tensor {
        self.0.iter().fold(x.clone(), |x, layer| layer.call(&x))
    }
}

impl Stack {
    /// Its weights take no memory until they are used.
    fn new(scale: usize) -> Self {
        Self((0..16 * scale).map(|_| nn::Dense::new(WIDTH, WIDTH).has_bias(false)).collect())
    }

    fn in_memory(scale: usize) -> Result<Self> {
        let stack = Self::new(scale);
        stack.0.iter().try_for_each(|layer| layer.weight.assign(&Tensor::ones([WIDTH, WIDTH]))).map(|()| stack)
    }

    fn bytes(&self) -> usize {
        self.0.len() * WIDTH * WIDTH * size_of::<f32>()
    }
}

fn save(scale: usize, name: &str, options: Options) -> Outcome<Cost> {
    let (folder, net) = (tempfile::tempdir()?, Stack::in_memory(scale)?);
    measure(net.bytes(), || Weights::of(&net).save_with(folder.path().join(name), &options))
}

// The loads keep the net that they saved, because its freed memory would be used again and hide their peak.
fn load(scale: usize, name: &str, options: Options) -> Outcome<Cost> {
    let (folder, saved, net) = (tempfile::tempdir()?, Stack::in_memory(scale)?, Stack::new(scale));
    Weights::of(&saved).save_with(folder.path().join(name), &options)?;
    measure(net.bytes(), || Weights::open_with(folder.path().join(name), &options)?.load_into(&net))
}

fn reload(scale: usize) -> Outcome<Cost> {
    let (folder, net) = (tempfile::tempdir()?, Stack::in_memory(scale)?);
    let path = folder.path().join("net.safetensors");
    io::save_checkpoint(&net, &path)?;
    measure(net.bytes(), || io::restore(&net, &path))
}

fn export(scale: usize, name: &str) -> Outcome<Cost> {
    let (folder, net) = (tempfile::tempdir()?, Stack::in_memory(scale)?);
    measure(net.bytes(), || io::export(&net, &Tensor::ones([2, WIDTH]), folder.path().join(name)))
}

fn import(scale: usize, name: &str) -> Outcome<Cost> {
    let (folder, saved) = (tempfile::tempdir()?, Stack::in_memory(scale)?);
    let path = folder.path().join(name);
    io::export(&saved, &Tensor::ones([2, WIDTH]), &path)?;
    measure(saved.bytes(), || io::load(&path))
}
