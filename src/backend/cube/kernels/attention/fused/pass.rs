//! The arithmetic of the fused kernel, for either way of multiplying.

use super::cores::Cores;
use super::cube::{Block, Cube, Multiplier};
use super::units::Units;
use super::{Array, Engine, FusedAttention};
use crate::backend::cube::code::{Code, Slot, Val};
use crate::backend::cube::kernels::stage::Sink;
use crate::backend::cube::launch::Program;
use crate::dtype::DType::{F32, I32, U32};

impl Program for FusedAttention {
    fn write(&self, code: &Code) {
        code.each_cube(|index| {
            let cube = Cube::new(self, code, index);
            let multiplier: &dyn Multiplier = match self.shape.engine {
                Engine::Cores => &Cores::new(cube),
                Engine::Units => &Units::new(cube),
            };
            let pass = Pass { cube, multiplier, rows: multiplier.rows() };
            if let Some(projections) = &self.projections { pass.backward(projections) } else { pass.forward() }
        });
    }
}

struct Pass<'a, 'c> {
    cube: Cube<'c>,
    multiplier: &'a dyn Multiplier<'c>,
    rows: Vec<Val<'c>>,
}

impl<'c> Pass<'_, 'c> {
    fn load(&self, array: &Array<Slot>, place: [Val<'c>; 2]) -> Val<'c> {
        let (exists, offset) = self.cube.spot(array, place);
        self.cube.code.load_if(exists, array.memory, offset)
    }

    /// The query and the key of each score in a block.
    fn pairs(&self, block: Block<'c>) -> Vec<[Val<'c>; 2]> {
        let pair = |(row, column): (usize, Val<'c>)| {
            let (held, swept) = (self.rows[row], block.first + column);
            if self.cube.kernel.holds_keys { [swept, held] } else { [held, swept] }
        };
        self.multiplier.places(self.cube.kernel.shape.block).into_iter().map(pair).collect()
    }

    fn scale(&self) -> Val<'c> {
        self.cube.code.word(self.cube.kernel.scale).reinterpret(F32)
    }

    fn score(&self, product: Val<'c>, [query, key]: [Val<'c>; 2]) -> Val<'c> {
        let (Cube { kernel, code, .. }, score) = (self.cube, product * self.scale());
        let score = kernel.mask.map_or(score, |mask| score + self.load(&mask, [query, key]));
        let last = if kernel.is_causal { query + code.word(kernel.lead) } else { code.word(kernel.lead) };
        // A key after the last is at a distance that has wrapped around.
        (last - key).lt(code.word(kernel.window)).select(score, f64::NEG_INFINITY)
    }

    fn exp(&self, x: Val<'c>) -> Val<'c> {
        // Tensor cores round the weights to half precision anyway.
        if self.cube.kernel.shape.engine == Engine::Cores { x.quick_exp() } else { x.exp() }
    }

    /// What dropout multiplies each weight by.
    fn dropout(&self) -> impl Fn(&[[Val<'c>; 2]]) -> Option<Vec<Val<'c>>> {
        let Cube { kernel, code, matrix, .. } = self.cube;
        let [queries, keys] = kernel.lens.map(|len| code.word(len));
        let (factors, first) = (kernel.dropout.map(|dropout| dropout.factors(code, keys)), matrix * queries);
        move |pairs| {
            factors.as_ref().map(|factor| pairs.iter().map(|&[query, key]| factor(first + query, key)).collect())
        }
    }

    /// The swept rows that a held one sees, or is seen by.
    fn range(&self) -> [Val<'c>; 2] {
        let Cube { kernel, code, first, .. } = self.cube;
        let len = code.word(kernel.lens[usize::from(!kernel.holds_keys)]);
        if !kernel.is_causal {
            return [code.index(0), len];
        }
        let [first, lead, window] =
            [first, code.word(kernel.lead), code.word(kernel.window)].map(|word| word.reinterpret(I32));
        let start = if kernel.holds_keys { first - lead } else { first + lead - window + 1 };
        [start, start + window + (kernel.shape.rows - 1)].map(|end| end.larger(0).reinterpret(U32).smaller(len))
    }

    /// Stores sums, each times the factor of its row.
    fn store(&self, array: &Array<Sink>, sums: &[Val<'c>], factor: impl Fn(usize) -> Val<'c>) {
        for (places, sums) in self.multiplier.places(self.cube.kernel.features).chunks(2).zip(sums.chunks(2)) {
            let spots = [0, 1].map(|at| self.cube.spot(array, [self.rows[places[at].0], places[at].1]));
            array.memory.store(self.cube.code, spots, |at| sums[at] * factor(places[at].0));
        }
    }

    /// Keeps each row's largest score so far, and scales its sums down whenever that grows.
    fn forward(&self) {
        let (Cube { kernel, code, .. }, multiplier, rows) = (self.cube, self.multiplier, self.rows.len());
        let (Some(mixed), dropout) = (&kernel.results[1], self.dropout()) else { return };
        let [score_rows, sum_rows] = [kernel.shape.block, kernel.features]
            .map(|columns| Vec::from_iter(multiplier.places(columns).iter().map(|place| place.0)));
        // A query that sees no key has weights of zero.
        let statistics = [f64::from(f32::MIN), 0.0].map(|number| vec![code.float(F32, number); rows]);
        let start = [statistics.concat(), self.cube.zeros(kernel.features)].concat();
        let state = multiplier.sweep(self.range(), &start, &|block, mut state| {
            let (peaks, rest) = state.split_at_mut(rows);
            let ((totals, sums), pairs) = (rest.split_at_mut(rows), self.pairs(block));
            let products = multiplier.pair_products(0, block).into_iter().zip(&pairs);
            let mut weights = Vec::from_iter(products.map(|(product, &pair)| self.score(product, pair)));
            let mut higher = peaks.to_vec();
            score_rows.iter().zip(&weights).for_each(|(&row, &score)| higher[row] = higher[row].larger(score));
            let (higher, mut decays) = (multiplier.across(&higher, |a, b| a.larger(b)), Vec::new());
            for ((peak, total), higher) in peaks.iter_mut().zip(&mut *totals).zip(higher) {
                let decay = self.exp(std::mem::replace(peak, higher) - higher);
                *total = *total * decay;
                decays.push(decay);
            }
            for (weight, &row) in weights.iter_mut().zip(&score_rows) {
                *weight = self.exp(*weight - peaks[row]);
                totals[row] = totals[row] + *weight;
            }
            sums.iter_mut().zip(&sum_rows).for_each(|(sum, &row)| *sum = *sum * decays[row]);
            multiplier.add_product(&times(weights, &dropout(&pairs)), 1, block, sums);
            state
        });
        let totals = multiplier.across(&state[rows..][..rows], |a, b| a + b);
        let factors = Vec::from_iter(totals.into_iter().map(|total| total.eq(0).select(total, total.recip())));
        self.store(mixed, &state[2 * rows..], |row| factors[row]);
        for (at, &row) in self.rows.iter().enumerate() {
            // The first two units of a row store one statistic each.
            let column = multiplier.place_in_row();
            let (exists, offset) = self.cube.spot(&kernel.statistics, [row, column]);
            code.when(exists, || {
                code.store(kernel.statistics.memory, offset, column.eq(0).select(state[at], factors[at]))
            });
        }
    }

    /// Computes the weights again from the statistics.
    fn backward(&self, projections: &Array<Slot>) {
        let (Cube { kernel, code, .. }, multiplier, dropout) = (self.cube, self.multiplier, self.dropout());
        let (zeros, results) = (self.cube.zeros(kernel.features), Vec::from_iter(kernel.results.iter().flatten()));
        let of_query = |array, [query, _]: [Val<'c>; 2], column| self.load(array, [query, code.index(column)]);
        let sums = multiplier.sweep(self.range(), &zeros.repeat(results.len()), &|block, mut state| {
            let (pairs, mut sums) = (self.pairs(block), state.chunks_mut(zeros.len()));
            let weight = |(product, &pair): (Val<'c>, _)| {
                let [peak, factor] = [0, 1].map(|column| of_query(&kernel.statistics, pair, column));
                self.exp(self.score(product, pair) - peak) * factor
            };
            let weights = Vec::from_iter(multiplier.pair_products(0, block).into_iter().zip(&pairs).map(weight));
            let kept = dropout(&pairs);
            if let Some(sums) = kernel.results[0].and_then(|_| sums.next()) {
                let slopes = times(multiplier.pair_products(1, block), &kept).into_iter().zip(&weights).zip(&pairs);
                let slopes = slopes.map(|((slope, &weight), &pair)| weight * (slope - of_query(projections, pair, 0)));
                multiplier.add_product(&Vec::from_iter(slopes), 0, block, sums);
            }
            if let Some(sums) = sums.next() {
                multiplier.add_product(&times(weights, &kept), 1, block, sums);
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
