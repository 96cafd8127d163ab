use sporecast::prelude::*;

#[jit(capture = ast)]
fn collecting(mut x: Tensor) -> Vec<Tensor> {
    let mut all = Vec::new();
    while x.sum_all().gt(0) {
        all.push(x.clone());
        x -= 1;
    }
    all
}

#[jit(capture = ast)]
struct NoCode;

#[jit(level = O3)]
struct NoSuchLevel;

fn main() {}
