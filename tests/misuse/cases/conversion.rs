use sporecast::prelude::*;

#[jit(capture = ast)]
fn early(x: &Tensor) -> Tensor {
    if x.sum_all().gt(0) {
        return x.clone();
    }
    -x
}

#[jit(capture = ast)]
fn broken_off(mut x: Tensor) -> Tensor {
    while x.sum_all().gt(0) {
        x -= 1;
        break;
    }
    x
}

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
