use sporecast::prelude::*;

#[jit]
fn mutates(x: &mut Tensor) -> Tensor {
    x.relu()
}

#[jit]
async fn waits(x: &Tensor) -> Tensor {
    x.relu()
}

#[jit]
fn returns_nothing(_: &Tensor) {}

#[jit]
fn hides_its_result(x: &Tensor) -> impl Sized {
    x.relu()
}

fn main() {}
