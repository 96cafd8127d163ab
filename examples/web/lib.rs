//! The Rust side of a page that trains a digit classifier, and runs it on what you draw:
//!
//! ```text
//! RUSTFLAGS="-C target-feature=+simd128" cargo build --release -p sporecast-web --target wasm32-unknown-unknown
//! cp target/wasm32-unknown-unknown/release/sporecast_web.wasm examples/web
//! python3 -m http.server --bind 127.0.0.1 --directory examples/web
//! ```

#[path = "../models/digits.rs"]
mod digits;

use sporecast::prelude::*;
use std::cell::RefCell;

#[jit]
struct Classifier {
    hidden: nn::Dense,
    out: nn::Dense,
}

impl Construct for Classifier {
    fn construct(&self, images: &Tensor) -> Tensor {
        self.out.call(&self.hidden.call(&images.flatten(1, -1)).relu())
    }
}

#[jit]
fn train_step(net: &Classifier, opt: &optim::Adam, (images, labels): &(Tensor, Tensor)) -> Result<()> {
    // Noise, because a mouse draws other strokes than a pen.
    let noisy = images + images.randn_like() * 0.2;
    opt.step(&value_and_grad(net, || ops::cross_entropy(&net.call(&noisy), labels))?.1)
}

struct Page {
    net: Classifier,
    opt: optim::Adam,
    pixels: [f32; 64],
}

thread_local! {
    static PAGE: RefCell<Page> = {
        set_seed(1);
        let net = Classifier { hidden: nn::Dense::new(64, 64), out: nn::Dense::new(64, 10) };
        RefCell::new(Page { opt: optim::Adam::new(net.trainable_params(), 1e-2), net, pixels: [0.0; 64] })
    };
}

/// Trains for one epoch, and gives the accuracy on the test set, or NaN after an error.
#[unsafe(no_mangle)]
pub extern "C" fn train(epoch: usize) -> f32 {
    let train = |Page { net, opt, .. }: &Page| {
        let [train, test] = digits::digits()?;
        train.shuffle(1).batch(64).prefetch(2).epoch(epoch).try_for_each(|batch| train_step(net, opt, &batch?))?;
        let (images, labels) = test.batch(1000).epoch(0).next().expect("there are digits")?;
        net.call(&images).argmax(1).eq(labels).cast(DType::F32).mean_all().item()
    };
    PAGE.with_borrow(train).unwrap_or(f32::NAN)
}

/// Sets the ink, from 0 to 1, of one of the 8 x 8 pixels.
#[unsafe(no_mangle)]
pub extern "C" fn set_pixel(position: usize, ink: f32) {
    PAGE.with_borrow_mut(|page| page.pixels[position] = ink);
}

/// The digit that the pixels show, or -1 after an error.
#[unsafe(no_mangle)]
pub extern "C" fn classify() -> i32 {
    let digit = PAGE.with_borrow(|page| page.net.call(&Tensor::from_slice(&page.pixels, [1, 8, 8])).argmax(1));
    digit.cast(DType::I32).item().unwrap_or(-1)
}
