//! A region's instructions as calls of loops, with a register for each value that lives only within a tile.

use super::super::heavy;
use super::super::loops::{self, Loop, LoopInput};
use super::super::rows::{self, RowLoop};
use super::super::simd::Level;
use super::accumulator::{self, MicroOp};
use super::stream::Tile;
use crate::dtype::DType;
use crate::ir::{Action, Binary, Instruction, Op, Region, Unary};
use smallvec::SmallVec;

pub(super) struct Program {
    calls: SmallVec<[Call; 2]>,
    /// For each value. Operands and results have one only once they are given it.
    pub register_of: SmallVec<[usize; 8]>,
    pub registers: usize,
    pub has_rows: bool,
    /// The time for one element, in additions.
    pub cost: usize,
}

struct Call {
    function: Function,
    /// The value that it writes. A second result is the next value.
    result: usize,
    /// Unused ones repeat the first.
    operands: [usize; 3],
}

enum Function {
    Pointwise {
        run: Loop,
        per_row: bool,
    },
    Rows {
        run: RowLoop,
        parameter: f32,
    },
    /// Several pointwise instructions at once. The steps name their own operands and results.
    Stretch {
        steps: Vec<MicroOp>,
        per_row: bool,
    },
}

/// The loop for a pointwise operation whose last operand has this type.
pub(in super::super) fn pointwise_loop(op: &Op, dtype: DType) -> Loop {
    match op {
        Op::Unary(unary) => loops::unary(*unary, dtype),
        Op::Binary(binary) => loops::binary(*binary, dtype),
        Op::Compare(compare) => loops::compare(*compare, dtype),
        Op::Cast(to) => loops::cast(dtype, *to),
        _ => loops::select(dtype),
    }
}

fn function(region: &Region, instruction: &Instruction) -> Option<Function> {
    let dtype = region.instructions[*instruction.operands.last()?].dtype;
    let (per_row, rows) = (instruction.per_row, |run| Function::Rows { run, parameter: 0.0 });
    Some(match &instruction.action {
        Action::Load(_) | Action::Second => return None,
        Action::MultiplyAdd => Function::Pointwise { run: loops::multiply_add(), per_row },
        Action::Expand => rows(rows::expand(dtype)),
        Action::Apply(Op::Reduce(reduction, _, result)) => rows(rows::reduce(*reduction, dtype, *result)),
        Action::Apply(Op::Heavy(heavy)) => {
            let (run, parameter) = heavy::row_loop(heavy);
            Function::Rows { run, parameter }
        }
        Action::Apply(op) => Function::Pointwise { run: pointwise_loop(op, dtype), per_row },
    })
}

fn cost(instruction: &Instruction) -> usize {
    let cost = match &instruction.action {
        Action::Load(_) | Action::Second => 0,
        Action::Apply(Op::Unary(Unary::Neg | Unary::Abs | Unary::Relu | Unary::Not)) => 1,
        Action::Apply(Op::Unary(_) | Op::Binary(Binary::Div | Binary::Pow) | Op::Heavy(_)) => 8,
        _ => 1,
    };
    cost * match instruction.dtype {
        DType::F32 => 1,
        DType::F16 | DType::BF16 => 2,
        _ => 4,
    }
}

impl Program {
    pub fn new(region: &Region) -> Self {
        let instructions = &region.instructions;
        let last_uses = region.last_uses();
        let is_temporary =
            |value: usize| !matches!(instructions[value].action, Action::Load(_)) && !region.results.contains(&value);
        let (mut calls, mut register_of) = (SmallVec::new(), SmallVec::from_elem(0, instructions.len()));
        let (mut registers, mut free) = (0, SmallVec::<[(usize, usize); 8]>::new());
        let size = |value: usize| instructions[value].dtype.size();
        for (position, instruction) in instructions.iter().enumerate() {
            let Some(function) = function(region, instruction) else { continue };
            let second = instructions.get(position + 1).is_some_and(|next| next.action == Action::Second);
            let written = position..position + 1 + usize::from(second);
            for value in written.clone().filter(|&value| is_temporary(value)) {
                // A stretch writes a register before it has read all that was there, so the elements must line up.
                let alike = free.iter().rposition(|&(_, element)| element == size(value));
                register_of[value] = alike.map(|position| free.remove(position).0).unwrap_or_else(|| {
                    registers += 1;
                    registers - 1
                });
            }
            let read = instruction.operands.iter().copied().filter(|&value| last_uses[value] == position);
            for value in
                read.chain(written.filter(|&value| last_uses[value] == value)).filter(|&value| is_temporary(value))
            {
                if !free.contains(&(register_of[value], size(value))) {
                    free.push((register_of[value], size(value)));
                }
            }
            let operands =
                std::array::from_fn(|index| *instruction.operands.get(index).unwrap_or(&instruction.operands[0]));
            calls.push(Call { function, result: position, operands });
        }
        Self { calls, register_of, registers, has_rows: region.has_rows(), cost: instructions.iter().map(cost).sum() }
    }

    /// Whether a row loop reads the value, and so needs all of its elements.
    pub fn is_read_by_rows(&self, value: usize) -> bool {
        self.calls.iter().any(|call| matches!(call.function, Function::Rows { .. }) && call.operands.contains(&value))
    }

    /// Whether the accumulator can run it all, so that no value waits in the cache for a later pass.
    pub fn is_one_pass(&self, region: &Region) -> bool {
        self.calls.len() == 1 || self.calls.iter().all(|call| accumulator::takes(region, call.result))
    }

    /// Gives neighbouring calls to the accumulator, once it is known which operands are scalars.
    pub fn join_stretches(&mut self, region: &Region, is_scalar: &dyn Fn(usize) -> bool) {
        let kind =
            |call: &Call| accumulator::takes(region, call.result).then(|| region.instructions[call.result].per_row);
        // The loop of one such operation would take three passes.
        let is_half = |call: &Call| {
            [call.result, call.operands[0]].iter().all(|&value| region.instructions[value].dtype.is_half())
        };
        let (mut start, mut last_uses) = (0, None);
        while let Some(first) = self.calls.get(start) {
            let end = start + self.calls[start..].iter().take_while(|call| kind(call) == kind(first)).count();
            start = match kind(first).filter(|_| end > start + 1 || is_half(first)) {
                Some(per_row) => {
                    let positions: Vec<_> = self.calls[start..end].iter().map(|call| call.result).collect();
                    let last_uses = last_uses.get_or_insert_with(|| region.last_uses());
                    let steps = accumulator::translate(region, &positions, last_uses, is_scalar);
                    self.calls.drain(start + 1..end);
                    self.calls[start].function = Function::Stretch { steps, per_row };
                    start + 1
                }
                None => end,
            };
        }
    }

    pub fn give_register(&mut self, value: usize) {
        self.register_of[value] = self.registers;
        self.registers += 1;
    }

    /// Computes one tile, or gives `false` for a zero divisor.
    ///
    /// # Safety
    /// `values` has each value's elements for this tile: those of operands readable, the others writable.
    #[inline]
    pub unsafe fn run(&self, level: Level, values: &[LoopInput], tile: Tile) -> bool {
        let len = |per_row: bool| if per_row { tile.rows } else { tile.rows * tile.columns };
        self.calls.iter().all(|call| {
            let (result, sources) = (values[call.result].address, call.operands.map(|operand| values[operand]));
            // SAFETY: the caller's promise, and a register is not written while its value is still to be read.
            unsafe {
                match call.function {
                    Function::Pointwise { run, per_row } => {
                        len(per_row) == 0 || run(level, result, &sources, len(per_row))
                    }
                    Function::Stretch { ref steps, per_row } => {
                        accumulator::run(level, steps, values, len(per_row));
                        true
                    }
                    Function::Rows { run, parameter } => {
                        let second = values.get(call.result + 1).map_or(result, |value| value.address);
                        run(
                            level,
                            &[result, second],
                            &sources.map(|source| source.address),
                            tile.rows,
                            tile.columns,
                            parameter,
                        );
                        true
                    }
                }
            }
        })
    }
}
