//! The code of the fused kernel.

use super::{Array, FusedAttention};
use crate::backend::cube::code::{Code, PLANE, SQUARE, Side, Slot, Square, Val};
use crate::backend::cube::kernels::stage::{Sink, Spot, Stage, sweep};
use crate::backend::cube::launch::Program;
use crate::dtype::DType::{F32, I32, U32};

impl Program for FusedAttention {
    fn write(&self, code: &Code) {
        code.each_cube(|cube| {
            let [heads, tiles] = self.counts.map(|count| code.word(count));
            // Under a causal mask the last queries have the most work, so they start first.
            let tile = if self.holds_keys { cube % tiles } else { tiles - 1 - cube % tiles };
            let (matrix, first) = (cube / tiles, tile * self.shape.rows());
            let corner = first + code.unit() / PLANE * (self.shape.squares * SQUARE);
            let stages = [(); 2].map(|()| Stage::new(code, self.shape.block, self.features));
            let pass =
                Pass { kernel: self, code, matrix, head: [matrix / heads, matrix % heads], first, corner, stages };
            if let Some(projections) = &self.projections { pass.backward(projections) } else { pass.forward() }
        });
    }
}

/// One cube's work. Its lists of numbers are eight for each square of a plane's rows and of some columns.
struct Pass<'c> {
    kernel: &'c FusedAttention,
    code: &'c Code<'c>,
    /// The number of its head among all, and that head's batch item and number there.
    matrix: Val<'c>,
    head: [Val<'c>; 2],
    /// The first row that the cube holds, and that the plane does.
    first: Val<'c>,
    corner: Val<'c>,
    stages: [Stage<'c>; 2],
}

impl<'c> Pass<'c> {
    fn spot<T>(&self, array: &Array<T>, [row, column]: [Val<'c>; 2]) -> Spot<'c> {
        let (strides, lens) =
            (array.strides.map(|word| self.code.word(word)), array.lens.map(|word| self.code.word(word)));
        let offset = self.head[0] * strides[0] + self.head[1] * strides[1] + row * strides[2] + column * strides[3];
        (row.lt(lens[0]) & column.lt(lens[1]), offset)
    }

    fn load(&self, array: &Array<Slot>, place: [Val<'c>; 2]) -> Val<'c> {
        let (exists, offset) = self.spot(array, place);
        self.code.load_if(exists, array.memory, offset)
    }

    /// The rows that this lane has a part of: two in each square.
    fn rows(&self) -> Vec<Val<'c>> {
        let row = |at: u32| self.corner + at / 2 * SQUARE + self.code.pair_place(at as usize % 2)[0];
        (0..2 * self.kernel.shape.squares).map(row).collect()
    }

    /// For each number in a list of so many columns, which of those rows it is in, and its column.
    fn places(&self, columns: u32) -> Vec<(usize, Val<'c>)> {
        let (squares, starts) = (self.kernel.shape.squares as usize, [0, 2].map(|pair| self.code.pair_place(pair)[1]));
        let corners = (0..squares).flat_map(|down| (0..columns).step_by(SQUARE as usize).map(move |left| (down, left)));
        let place =
            |down: usize, left: u32, at: usize| (2 * down + at / 2 % 2, starts[at / 4] + (left + at as u32 % 2));
        corners.flat_map(|(down, left)| (0..8).map(move |at| place(down, left, at))).collect()
    }

    fn zeros(&self, columns: u32) -> Vec<Val<'c>> {
        vec![self.code.float(F32, 0.0); (self.kernel.shape.squares * columns / 2) as usize]
    }

    /// Rounds a list to squares.
    fn squares(&self, numbers: &[Val<'c>]) -> Vec<Square<'c>> {
        let pack =
            |eight: &[Val<'c>]| [0, 2, 4, 6].map(|at| self.code.pack(self.kernel.dtype, [eight[at], eight[at + 1]]));
        numbers.chunks(8).map(pack).collect()
    }

    fn hold(&self, array: &Array<Slot>) -> Vec<Square<'c>> {
        let (rows, places) = (self.rows(), self.places(self.kernel.features));
        self.squares(&Vec::from_iter(places.into_iter().map(|(row, column)| self.load(array, [rows[row], column]))))
    }

    /// Adds to `sums` the product of `left` with a swept block, or with its transpose.
    fn multiply(
        &self,
        left: &[Square<'c>],
        (stage, copy): (usize, Val<'c>),
        is_transposed: bool,
        sums: &mut [Val<'c>],
    ) {
        let (FusedAttention { dtype, shape, .. }, code) = (self.kernel, self.code);
        let (deep, wide) = (left.len() as u32 / shape.squares, sums.len() as u32 / 8 / shape.squares);
        for depth in 0..deep {
            let square = |column: u32| {
                let corner = if is_transposed { [column, depth] } else { [depth, column] };
                self.stages[stage].square(copy, corner.map(|at| code.index(at * SQUARE)), Side::Right, !is_transposed)
            };
            let left = Vec::from_iter(left.iter().skip(depth as usize).step_by(deep as usize).copied());
            code.multiply(*dtype, &left, &Vec::from_iter((0..wide).map(square)), sums);
        }
    }

    /// The product of each held row with each row of a swept block.
    fn pair_products(&self, held: &[Square<'c>], stage: usize, copy: Val<'c>) -> Vec<Val<'c>> {
        let mut sums = self.zeros(self.kernel.shape.block);
        self.multiply(held, (stage, copy), true, &mut sums);
        sums
    }

    /// The query and the key of each score in the block that starts at `first`.
    fn pairs(&self, first: Val<'c>) -> Vec<[Val<'c>; 2]> {
        let rows = self.rows();
        let pair = |(row, column): (usize, Val<'c>)| {
            if self.kernel.holds_keys { [first + column, rows[row]] } else { [rows[row], first + column] }
        };
        self.places(self.kernel.shape.block).into_iter().map(pair).collect()
    }

    fn scale(&self) -> Val<'c> {
        self.code.word(self.kernel.scale).reinterpret(F32)
    }

    fn score(&self, product: Val<'c>, [query, key]: [Val<'c>; 2]) -> Val<'c> {
        let (Self { kernel, code, .. }, score) = (self, product * self.scale());
        let score = kernel.mask.map_or(score, |mask| score + self.load(&mask, [query, key]));
        let last = if kernel.is_causal { query + code.word(kernel.lead) } else { code.word(kernel.lead) };
        // A key after the last is at a distance that has wrapped around.
        (last - key).lt(code.word(kernel.window)).select(score, f64::NEG_INFINITY)
    }

    /// What dropout multiplies each weight by.
    fn dropout(&self) -> impl Fn(&[[Val<'c>; 2]]) -> Option<Vec<Val<'c>>> {
        let [queries, keys] = self.kernel.lens.map(|len| self.code.word(len));
        let (factors, first) =
            (self.kernel.dropout.map(|dropout| dropout.factors(self.code, keys)), self.matrix * queries);
        move |pairs| {
            factors.as_ref().map(|factor| pairs.iter().map(|&[query, key]| factor(first + query, key)).collect())
        }
    }

    /// Runs `next` on each block in which a held row sees something or is seen.
    fn sweep(
        &self,
        state: &[Val<'c>],
        next: impl FnOnce(Val<'c>, Val<'c>, Vec<Val<'c>>) -> Vec<Val<'c>>,
    ) -> Vec<Val<'c>> {
        let Self { kernel, code, .. } = *self;
        let len = code.word(kernel.lens[usize::from(!kernel.holds_keys)]);
        let mut range = [code.index(0), len];
        if kernel.is_causal {
            let [first, lead, window] =
                [self.first, code.word(kernel.lead), code.word(kernel.window)].map(|word| word.reinterpret(I32));
            let start = if kernel.holds_keys { first - lead } else { first + lead - window + 1 };
            let ends = [start, start + window + (kernel.shape.rows() - 1)];
            range = ends.map(|end| end.larger(0).reinterpret(U32).smaller(len));
        }
        let load = |stage: usize, first: Val<'c>| {
            let array = &kernel.swept[stage];
            let vector = |[row, column]: [Val<'c>; 2]| {
                array.memory.load(code, |at| self.spot(array, [first + row, column + at]))
            };
            self.stages[stage].places().into_iter().map(vector).collect()
        };
        sweep(&self.stages, (range, kernel.shape.block), load, state, next)
    }

    /// Stores sums, each times the factor of its row.
    fn store(&self, array: &Array<Sink>, sums: &[Val<'c>], factor: impl Fn(usize) -> Val<'c>) {
        let rows = self.rows();
        for (places, sums) in self.places(self.kernel.features).chunks(2).zip(sums.chunks(2)) {
            let spots = [0, 1].map(|at| self.spot(array, [rows[places[at].0], places[at].1]));
            array.memory.store(self.code, spots, |at| sums[at] * factor(places[at].0));
        }
    }

    /// Keeps each row's largest score so far, and scales its sums down whenever that grows.
    fn forward(&self) {
        let Self { kernel, code, .. } = *self;
        let (Some(queries), Some(mixed)) = (&kernel.held[0], &kernel.results[1]) else { return };
        let (queries, dropout, rows) = (self.hold(queries), self.dropout(), self.rows());
        let [score_rows, sum_rows] = [kernel.shape.block, kernel.features]
            .map(|columns| Vec::from_iter(self.places(columns).iter().map(|place| place.0)));
        // The four lanes that share a row are neighbours.
        let across = |value: Val<'c>, combine: fn(Val<'c>, Val<'c>) -> Val<'c>| {
            [1, 2].into_iter().fold(value, |value, bits| combine(value, value.shuffle(bits)))
        };
        // A query that sees no key has weights of zero.
        let statistics = [f64::from(f32::MIN), 0.0].map(|number| vec![code.float(F32, number); rows.len()]);
        let state =
            self.sweep(&[statistics.concat(), self.zeros(kernel.features)].concat(), |first, copy, mut state| {
                let (peaks, rest) = state.split_at_mut(rows.len());
                let ((totals, sums), pairs) = (rest.split_at_mut(rows.len()), self.pairs(first));
                let products = self.pair_products(&queries, 0, copy);
                let mut weights =
                    Vec::from_iter(products.into_iter().zip(&pairs).map(|(product, &pair)| self.score(product, pair)));
                let mut higher = peaks.to_vec();
                score_rows.iter().zip(&weights).for_each(|(&row, &score)| higher[row] = higher[row].larger(score));
                let mut decays = Vec::new();
                for ((peak, total), higher) in peaks.iter_mut().zip(&mut *totals).zip(higher) {
                    let higher = across(higher, |a, b| a.larger(b));
                    let decay = (std::mem::replace(peak, higher) - higher).quick_exp();
                    *total = *total * decay;
                    decays.push(decay);
                }
                for (weight, &row) in weights.iter_mut().zip(&score_rows) {
                    *weight = (*weight - peaks[row]).quick_exp();
                    totals[row] = totals[row] + *weight;
                }
                sums.iter_mut().zip(&sum_rows).for_each(|(sum, &row)| *sum = *sum * decays[row]);
                self.multiply(&self.squares(&times(weights, &dropout(&pairs))), (1, copy), false, sums);
                state
            });
        let totals = state[rows.len()..][..rows.len()].iter().map(|&total| across(total, |a, b| a + b));
        let factors = Vec::from_iter(totals.map(|total| total.eq(0).select(total, total.recip())));
        self.store(mixed, &state[2 * rows.len()..], |row| factors[row]);
        for (at, &row) in rows.iter().enumerate() {
            // The first two lanes of a row store one statistic each.
            let column = code.lane() % 4;
            let (exists, offset) = self.spot(&kernel.statistics, [row, column]);
            code.when(exists, || {
                code.store(kernel.statistics.memory, offset, column.eq(0).select(state[at], factors[at]))
            });
        }
    }

    /// Computes the weights again from the statistics.
    fn backward(&self, projections: &Array<Slot>) {
        let Self { kernel, code, .. } = *self;
        let (held, dropout) =
            (kernel.held.map(|array| array.map(|array| self.hold(&array)).unwrap_or_default()), self.dropout());
        let (zeros, results) = (self.zeros(kernel.features), Vec::from_iter(kernel.results.iter().flatten()));
        let of_query = |array, [query, _]: [Val<'c>; 2], column| self.load(array, [query, code.index(column)]);
        let sums = self.sweep(&zeros.repeat(results.len()), |first, copy, mut state| {
            let (pairs, mut sums) = (self.pairs(first), state.chunks_mut(zeros.len()));
            let weight = |(product, &pair): (Val<'c>, _)| {
                let [peak, factor] = [0, 1].map(|column| of_query(&kernel.statistics, pair, column));
                (self.score(product, pair) - peak).quick_exp() * factor
            };
            let weights = Vec::from_iter(self.pair_products(&held[0], 0, copy).into_iter().zip(&pairs).map(weight));
            let kept = dropout(&pairs);
            if let Some(sums) = kernel.results[0].and_then(|_| sums.next()) {
                let slopes = times(self.pair_products(&held[1], 1, copy), &kept).into_iter().zip(&weights).zip(&pairs);
                let slopes = slopes.map(|((slope, &weight), &pair)| weight * (slope - of_query(projections, pair, 0)));
                self.multiply(&self.squares(&Vec::from_iter(slopes)), (0, copy), false, sums);
            }
            if let Some(sums) = sums.next() {
                self.multiply(&self.squares(&times(weights, &kept)), (1, copy), false, sums);
            }
            state
        });
        let factors =
            kernel.results.iter().zip([self.scale(), code.float(F32, 1.0)]).filter(|(result, _)| result.is_some());
        for ((result, sums), (_, factor)) in results.into_iter().zip(sums.chunks(zeros.len())).zip(factors) {
            self.store(result, sums, |_| factor);
        }
    }
}

fn times<'c>(numbers: Vec<Val<'c>>, factors: &Option<Vec<Val<'c>>>) -> Vec<Val<'c>> {
    let Some(factors) = factors else { return numbers };
    numbers.into_iter().zip(factors).map(|(number, &factor)| number * factor).collect()
}
