//! What the fused kernels share: loading half precision, staging it in shared memory, and storing pairs.

use crate::backend::cube::code::{Code, Shared, Side, Slot, Square, Val};
use crate::backend::cube::launch::Call;
use crate::backend::cube::view::{VECTOR, View};
use crate::dtype::DType::{self, U32};

const VECTOR_LEN: u32 = VECTOR as u32;

/// Whether an element exists, and its offset.
pub type Spot<'c> = (Val<'c>, Val<'c>);

/// An operand. Half precision is read a vector of words at a time, or a word at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Reader {
    slot: Slot,
    dtype: DType,
    /// If not, each element is loaded by itself.
    pub is_vectorised: bool,
}

impl Reader {
    /// `are_neighbours` says whether the kernel's runs of eight lie side by side.
    pub fn new(call: &mut Call, view: &View, are_neighbours: bool) -> Self {
        Self::of_words(call, view, are_neighbours, 4)
    }

    /// The same for [`Self::load_pair`].
    pub fn of_pairs(call: &mut Call, view: &View, are_neighbours: bool) -> Self {
        Self::of_words(call, view, are_neighbours, 1)
    }

    fn of_words(call: &mut Call, view: &View, are_neighbours: bool, width: usize) -> Self {
        let is_vectorised = are_neighbours && view.vector_axis().is_some() && call.packs(view.dtype);
        let slot = if is_vectorised { call.bind(&words(view), width, false) } else { call.input(view) };
        Self { slot, dtype: view.dtype, is_vectorised }
    }

    /// For one that is not vectorised.
    pub fn load_one<'c>(&self, code: &'c Code<'c>, (exists, offset): Spot<'c>) -> Val<'c> {
        code.load_if(exists, self.slot, offset)
    }

    /// Two elements as a word.
    pub fn load_pair<'c>(&self, code: &'c Code<'c>, spots: [Spot<'c>; 2]) -> Val<'c> {
        if self.is_vectorised {
            return code.load_if(spots[0].0, self.slot, spots[0].1 / 2);
        }
        code.pack(self.dtype, spots.map(|spot| self.load_one(code, spot)))
    }

    /// Eight elements as a vector of words. Those that do not exist are zero.
    pub fn load<'c>(&self, code: &'c Code<'c>, spot: impl Fn(u32) -> Spot<'c>) -> Val<'c> {
        if self.is_vectorised {
            let (exists, offset) = spot(0);
            return code.load_if(exists, self.slot, offset / VECTOR_LEN);
        }
        code.vector(&[0, 2, 4, 6].map(|at| self.load_pair(code, [spot(at), spot(at + 1)])))
    }
}

fn words(view: &View) -> View {
    View { offset: view.offset / 2, ..View::dense(view.buffer, U32, &[]) }
}

/// A result that is written two elements at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Sink {
    slot: Slot,
    dtype: DType,
    is_vectorised: bool,
}

impl Sink {
    /// `are_neighbours` says whether the kernel's pairs lie side by side.
    pub fn new(call: &mut Call, view: &View, are_neighbours: bool) -> Self {
        let is_half = view.dtype.is_half();
        let is_vectorised = are_neighbours && view.vector_axis().is_some() && (!is_half || call.packs(view.dtype));
        let slot = match (is_vectorised, is_half) {
            (false, _) => call.output(view),
            (true, false) => call.bind(view, 2, true),
            (true, true) => call.output(&words(view)),
        };
        Self { slot, dtype: view.dtype, is_vectorised }
    }

    /// Rounds and stores the elements that exist. `value` is asked only for those.
    pub fn store<'c>(&self, code: &'c Code<'c>, spots: [Spot<'c>; 2], value: impl Fn(usize) -> Val<'c>) {
        if self.is_vectorised {
            return code.when(spots[0].0, || {
                let pair = [0, 1].map(value);
                let pair = if self.dtype.is_half() { code.pack(self.dtype, pair) } else { code.vector(&pair) };
                code.store(self.slot, spots[0].1 / 2, pair);
            });
        }
        for (at, (exists, offset)) in spots.into_iter().enumerate() {
            code.when(exists, || code.store(self.slot, offset, value(at).settled(self.dtype)));
        }
    }
}

/// Two copies of a matrix in shared memory: one is multiplied while the other is filled. The units share its vectors evenly.
pub struct Stage<'c> {
    code: &'c Code<'c>,
    shared: Shared,
    rows: u32,
    /// In a row: a power of two from 4 on.
    vectors: u32,
    /// The vectors from one row to the next.
    pitch: u32,
}

impl<'c> Stage<'c> {
    pub fn new(code: &'c Code<'c>, rows: u32, columns: u32) -> Self {
        Self::with_gaps(code, rows, columns, 0)
    }

    /// With a `gap` of one vector after each row, the addresses of all squares differ by constants, and take no registers.
    pub fn with_gaps(code: &'c Code<'c>, rows: u32, columns: u32, gap: u32) -> Self {
        let [vectors, pitch] = [columns, columns + gap].map(|len| len / VECTOR_LEN);
        Self { code, shared: code.shared(U32, 4, 2 * rows * pitch), rows, vectors, pitch }
    }

    /// For a matrix of so many elements.
    pub fn bytes(elements: u32) -> usize {
        4 * elements as usize
    }

    /// The row and the first column of each vector that this unit fills.
    pub fn places(&self) -> Vec<[Val<'c>; 2]> {
        let (unit, step) = (self.code.unit(), self.code.units() / self.vectors);
        let place = |row| [unit / self.vectors + row, unit % self.vectors * VECTOR_LEN];
        (0..self.rows).step_by(step as usize).map(place).collect()
    }

    /// The vectors of eight rows in one column lie in different banks. Without gaps, those of a row are shuffled for that.
    fn index(&self, copy: Val<'c>, row: Val<'c>, vector: Val<'c>) -> Val<'c> {
        let shuffle = if self.vectors == 4 { row / 2 % 4 } else { row % 8 };
        (copy * self.rows + row) * self.pitch + if self.pitch == self.vectors { vector ^ shuffle } else { vector }
    }

    fn fill(&self, copy: Val<'c>, vectors: Vec<Val<'c>>) {
        for ([row, column], vector) in self.places().into_iter().zip(vectors) {
            self.code.write(self.shared, self.index(copy, row, column / VECTOR_LEN), vector);
        }
    }

    /// The square from this row and column on, or its transpose.
    pub fn square(&self, copy: Val<'c>, [row, column]: [Val<'c>; 2], side: Side, is_transposed: bool) -> Square<'c> {
        let place = |down, across| self.index(copy, row + down, column / VECTOR_LEN + across);
        self.code.load_square(self.shared, (side, is_transposed), place)
    }
}

/// Passes blocks through two stages. `load` gives a stage's vectors for the block at a position, even past the end.
/// `next` gets the position, the copy that holds its block, and the state. The next block's loads are under way meanwhile.
pub fn sweep<'c>(
    stages: &[Stage<'c>; 2],
    ([start, end], step): ([Val<'c>; 2], u32),
    load: impl Fn(usize, Val<'c>) -> Vec<Val<'c>>,
    state: &[Val<'c>],
    next: impl FnOnce(Val<'c>, Val<'c>, Vec<Val<'c>>) -> Vec<Val<'c>>,
) -> Vec<Val<'c>> {
    let code = stages[0].code;
    let fill = |copy, blocks: [Vec<Val<'c>>; 2]| {
        stages.iter().zip(blocks).for_each(|(stage, vectors)| stage.fill(copy, vectors));
        code.barrier();
    };
    fill(code.index(0), [0, 1].map(|stage| load(stage, start)));
    code.fold_all([start, end, code.index(step)], state, |position, state| {
        let (copy, blocks) = ((position - start) / step % 2, [0, 1].map(|stage| load(stage, position + step)));
        let state = next(position, copy, state);
        fill(copy ^ 1, blocks);
        state
    })
}
