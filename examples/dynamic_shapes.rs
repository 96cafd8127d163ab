//! Walks one model through the real, partial and full caches, and says why each call goes where it does.

use sporecast::prelude::*;

#[jit]
struct Pooler {
    embedding: nn::Embedding,
    out: nn::Dense,
}

impl Construct for Pooler {
    /// From tokens `[batch, length]` to scores `[batch, 2]`.
    fn construct(&self, tokens: &Tensor) -> Tensor {
        let mean = self.embedding.call(tokens).sum(1) / tokens.dim(1); // a `Dim` follows each call
        // A comparison gives a Rust `bool`, so the graph holds only while it comes out the same.
        self.out.call(&if tokens.dim(1) > 100 { mean.tanh() } else { mean })
    }
}

const CALLS: [([usize; 2], &str); 10] = [
    ([8, 20], "the first call is traced, and compiled for its exact sizes"),
    ([8, 20], "the same shape finds that graph"),
    ([8, 35], "the length has changed, so it becomes a symbol; the batch stays a constant"),
    ([8, 1], "any length fits that graph, 1 included"),
    ([3, 12], "now the batch changes too, so every axis becomes a symbol"),
    ([5, 64], "that graph takes any shape"),
    ([5, 64], "the shape comes back"),
    ([5, 64], "and again"),
    ([5, 64], "at its fourth call, a shape gets a graph of its own"),
    ([5, 101], "only a guard that fails makes the code run again"),
];

fn main() -> Result<()> {
    let net = Pooler { embedding: nn::Embedding::new(100, 16), out: nn::Dense::new(16, 2) };
    let (mut hits, mut entries, mut traces) = ([0; 3], [0; 3], 0);
    for (shape, why) in CALLS {
        net.call(&Tensor::randint(0, 100, shape)).check()?;
        let report = jit::report().functions.remove(0);
        let caches = [report.real, report.partial, report.full];
        for cache in (0..3).filter(|&cache| caches[cache].hits > hits[cache]) {
            let how = if caches[cache].entries > entries[cache] { "new" } else { "hit" };
            println!("{:9} {:8}{how}  {why}", format!("{shape:?}"), ["real", "partial", "full"][cache]);
        }
        if let Some(trace) = report.reasons.last().filter(|_| report.traces > traces) {
            println!("{:23}traced: {}, at {}", "", trace.reason, trace.line);
        }
        (hits, entries, traces) = (caches.map(|cache| cache.hits), caches.map(|cache| cache.entries), report.traces);
    }
    println!("\n{}", jit::report());
    Ok(())
}
