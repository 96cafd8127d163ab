//! The language-model workloads. They read `KIND.gguf` from the folder that `GGUF_DIR` names.

use crate::llama::Llama;
use sporecast::Error;
use sporecast::prelude::*;
use std::path::PathBuf;

pub const KINDS: [&str; 4] = ["bf16", "q8_0", "q4_0", "q4_k_m"];
/// The steps of a unit, and the tokens of each.
pub const DECODE: [usize; 2] = [128, 1];
pub const PREFILL: [usize; 2] = [1, 256];

pub fn path(kind: &str) -> Result<PathBuf> {
    let folder =
        std::env::var_os("GGUF_DIR").ok_or_else(|| Error::other("GGUF_DIR must name the folder of the GGUF files"))?;
    Ok(PathBuf::from(folder).join(format!("{kind}.gguf")))
}

pub fn open(kind: &str) -> Result<Llama> {
    Llama::from_gguf(io::Weights::open(path(kind)?)?)
}

/// Starts so many sequences in an empty cache, and gives them random tokens. The logits of each step reach the host.
pub fn run(model: &Llama, cache: &mut nn::PagedCache, sequences: usize, [steps, len]: [usize; 2]) -> Result<()> {
    let tokens = Tensor::randint(0, model.config.vocabulary as i64, [steps * sequences * len]).cast(DType::U32);
    let joined = Vec::from_iter((0..sequences).map(|_| cache.join()));
    for step in tokens.to_vec::<u32>()?.chunks(sequences * len) {
        let inputs = Vec::from_iter(joined.iter().copied().zip(step.chunks(len)));
        std::hint::black_box(cache.step(&inputs, |batch| model.call(batch))?.to(Device::CPU)).check()?;
    }
    joined.into_iter().for_each(|sequence| cache.leave(sequence));
    Ok(())
}
