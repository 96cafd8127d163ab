//! Dropout of attention's weights, drawn by position, so that the backward pass needs no mask.

use crate::backend::cube::code::{Code, Val, Word};
use crate::backend::cube::kernels::generate::{Draw, element};
use crate::backend::cube::launch::Call;
use crate::backend::cube::view::View;
use crate::dtype::DType;

#[derive(Clone, Copy)]
pub struct Dropout {
    pub probability: f32,
    /// Of the weights that stay.
    pub factor: f32,
    pub stream: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Dropping {
    draw: Draw,
    probability: Word,
    factor: Word,
}

impl Dropping {
    pub fn new(call: &mut Call, dropout: Dropout, state: &View) -> Self {
        Self {
            draw: Draw::new(call, state, dropout.stream),
            probability: call.word(dropout.probability.to_bits()),
            factor: call.word(dropout.factor.to_bits()),
        }
    }

    /// What multiplies the weight of a key, in a row of so many `keys` among those of all heads.
    pub fn factors<'c>(&self, code: &'c Code, keys: Val<'c>) -> impl Fn(Val<'c>, Val<'c>) -> Val<'c> + use<'c> {
        let seed = self.draw.key(code);
        let [probability, factor] = [self.probability, self.factor].map(|word| code.word(word).reinterpret(DType::F32));
        move |row, key| {
            let mut position = (row * keys + key).halves();
            if row.ty == DType::U32 {
                // The high word, on a device that may lack 64 bits. Both factors are below 2^31.
                let [(a, b), (c, d)] = [row, keys].map(|number| (number >> 16, number & 0xffff));
                position[1] = a * c + ((a * d + b * c + ((b * d) >> 16)) >> 16) + position[0].lt(key).count();
            }
            element(seed, position).ge(probability).select(factor, 0)
        }
    }
}
