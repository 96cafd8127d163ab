use sporecast::prelude::*;

#[jit]
const SIZE: usize = 3;

#[jit(fast)]
struct WithOption;

#[jit]
#[derive(Cell)]
struct Twice;

#[jit]
impl Twice {}

#[derive(Cell)]
struct Typo {
    #[cell(skipped)]
    name: String,
}

fn main() {}
