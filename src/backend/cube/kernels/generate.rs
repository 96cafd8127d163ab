//! Kernels that make elements from their position: zeros, consecutive integers, and random numbers.

use crate::backend::cube::code::{Code, Slot, Val, Word};
use crate::backend::cube::launch::{Call, Program, Schedule};
use crate::backend::cube::view::View;
use crate::dtype::DType;
use crate::error::{Result, ensure};

/// `out` fills its buffer. Zero bits are a zero of every type.
pub fn zeros(schedule: &mut Schedule, out: &View) -> Result<()> {
    let words = schedule.device.bytes(out.dtype, out.len())? as usize / 4;
    zero_words(schedule, out.buffer, words)
}

/// Writes a buffer's first words. Even if those are none, CubeCL takes the buffer for written.
pub fn zero_words(schedule: &mut Schedule, buffer: usize, words: usize) -> Result<()> {
    let mut call = Call::new(schedule, words);
    let zeros = Zeros { out: call.blank(&View::dense(buffer, DType::U32, &[words])), len: call.word(words) };
    call.launch(zeros, words.max(1))
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Zeros {
    out: Slot,
    len: Word,
}

impl Program for Zeros {
    fn write(&self, code: &Code) {
        code.each(|at| code.when(at.lt(code.word(self.len)), || code.store(self.out, at, code.index(0))));
    }
}

/// The `i64`s from `first` on.
pub fn count(schedule: &mut Schedule, first: i64, out: &View) -> Result<()> {
    let fits = schedule.device.has(DType::I64) || i32::try_from(first).is_ok();
    ensure!(fits, DType, "the size {first} does not fit in the 32 bits that this device has for an i64");
    let mut call = Call::new(schedule, out.len());
    let count = Count { out: call.output(out), first: [first, first >> 32].map(|half| call.word(half)) };
    call.launch(count, out.len())
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Count {
    out: Slot,
    first: [Word; 2],
}

impl Program for Count {
    fn write(&self, code: &Code) {
        let ty = code.working(DType::I64);
        let [low, high] = self.first.map(|half| code.word(half));
        code.each(|at| {
            let value = match ty {
                DType::I64 => (high.convert(DType::U64) << 32 | low.convert(DType::U64)) + at.convert(DType::U64),
                _ => low + at,
            };
            code.store(self.out, at, value.reinterpret(ty));
        });
    }
}

/// The numbers that the native CPU draws, bit for bit. `state` is a seed and an offset, each low word first.
pub fn uniform(schedule: &mut Schedule, stream: u64, state: &View, out: &View) -> Result<()> {
    let mut call = Call::new(schedule, out.len());
    let uniform =
        Uniform { out: call.output(out), draw: Draw::new(&mut call, state, stream), len: call.word(out.len()) };
    call.launch(uniform, out.len().div_ceil(2))
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Uniform {
    out: Slot,
    draw: Draw,
    len: Word,
}

impl Program for Uniform {
    fn write(&self, code: &Code) {
        let key = self.draw.key(code);
        code.each(|pair| {
            for (half, word) in threefry(key, pair.halves()).into_iter().enumerate() {
                let at = pair * 2 + half as u32;
                code.when(at.lt(code.word(self.len)), || code.store(self.out, at, unit(word)));
            }
        });
    }
}

/// One draw from a random state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Draw {
    state: Slot,
    stream: [Word; 2],
}

impl Draw {
    pub fn new(call: &mut Call, state: &View, stream: u64) -> Self {
        Self { state: call.input(state), stream: [stream as u32, (stream >> 32) as u32].map(|half| call.word(half)) }
    }

    pub fn key<'c>(&self, code: &'c Code) -> [Val<'c>; 2] {
        let [seed_low, seed_high, low, high] = [0, 1, 2, 3].map(|at| code.load(self.state, code.index(at)));
        let stream = self.stream.map(|half| code.word(half).low());
        let sum = low + stream[0];
        threefry([seed_low, seed_high], [sum, high + stream[1] + sum.lt(low).count()])
    }
}

/// The element of a draw at a position, whose low word comes first.
pub fn element<'c>(key: [Val<'c>; 2], [low, high]: [Val<'c>; 2]) -> Val<'c> {
    let [even, odd] = threefry(key, [low >> 1 | high << 31, high >> 1]);
    unit((low & 1).eq(0).select(even, odd))
}

fn unit(word: Val) -> Val {
    (word >> 8).convert(DType::F32) * 2f64.powi(-24)
}

/// Threefry-2x32-20.
fn threefry<'c>(key: [Val<'c>; 2], counter: [Val<'c>; 2]) -> [Val<'c>; 2] {
    const ROTATIONS: [[u32; 4]; 2] = [[13, 15, 26, 6], [17, 29, 16, 24]];
    const PARITY: u32 = 0x1bd1_1bda;
    let keys = [key[0], key[1], key[0] ^ key[1] ^ PARITY];
    (1..6).fold([counter[0] + keys[0], counter[1] + keys[1]], |words, injection| {
        let [a, b] = ROTATIONS[(injection - 1) % 2].into_iter().fold(words, |[a, b], rotation| {
            let sum = a + b;
            [sum, (b << rotation | b >> (32 - rotation)) ^ sum]
        });
        [a + keys[injection % 3], b + keys[(injection + 1) % 3] + injection as u32]
    })
}
