//! Runs an ONNX file in a web page, for `compare.py`.

use sporecast::prelude::*;
use std::cell::RefCell;

thread_local! {
    static FILE: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
    static GRAPH: RefCell<Option<io::GraphCell>> = const { RefCell::new(None) };
}

/// Where the page puts a file of so many bytes.
#[unsafe(no_mangle)]
pub extern "C" fn reserve(len: usize) -> *mut u8 {
    FILE.set(vec![0; len]);
    FILE.with_borrow_mut(Vec::as_mut_ptr)
}

#[unsafe(no_mangle)]
pub extern "C" fn load() {
    GRAPH.set(Some(io::load_with("model.onnx", &io::Options::new().contents(FILE.take())).unwrap()));
}

/// Gives every input a row of so many ones, and gives the first number of the result.
#[unsafe(no_mangle)]
pub extern "C" fn run(len: usize) -> f32 {
    GRAPH.with_borrow(|graph| {
        let graph = graph.as_ref().unwrap();
        let ones = |input: &io::GraphInput| match input.dtype {
            DType::I64 => Tensor::from_vec(vec![1i64; len], [1, len]),
            _ => Tensor::from_vec(vec![1f32; len], [1, len]),
        };
        graph.run(&Vec::from_iter(graph.inputs().iter().map(ones))).unwrap()[0].to_vec::<f32>().unwrap()[0]
    })
}
