//! Runs a fused region: its instructions become calls of vector loops, made tile by tile while the tile's values
//! stay in the first-level cache. [`program`] picks loops and registers; [`stream`] brings operands to the tile.

mod accumulator;
mod program;
mod stream;

use super::axes::{Axes, Axis, sort_outermost_first};
use super::kernel::{Address, Kernel, Operand};
use super::loops::LoopInput;
use super::memory::{ALIGN, Block};
use super::simd::Level;
use super::threads;
use crate::error::{Error, Result, error};
use crate::ir::{Action, Region};
use program::Program;
pub(super) use program::pointwise_loop;
use smallvec::SmallVec;
use std::mem::MaybeUninit;
use std::ops::Range;
use stream::{Access, Stream, Tile};

/// The bytes that the values of one tile should take.
const TILE_BYTES: usize = 20 << 10;
const MAX_TILE: usize = 2048;
/// Registers of a region without rows always fit here, so that running one needs no memory and cannot fail for it.
const STACK_BYTES: usize = 32 << 10;
/// From this length, a row is worth a tile of its own if that lets an operand be read where it lies.
const LONG_ROW: usize = 256;
/// The width of a tile in which some operand runs down the columns.
const CROSSED_WIDTH: usize = 64;
/// The elements times the cost of the instructions that are worth a thread.
const GRAIN: usize = 48 << 10;

pub(super) fn zero_divisor() -> Error {
    error!(Value, "an integer is divided by zero")
}

/// The region's shape is seen as planes of rows and columns, and a tile is a rectangle of one plane.
pub(super) struct RegionKernel {
    level: Level,
    program: Program,
    /// The operands and then the results.
    streams: SmallVec<[Stream; 4]>,
    operands: usize,
    planes: Axes,
    plane: Tile,
    tile: Tile,
    register_bytes: usize,
    tasks: usize,
}

pub(super) fn prepare(level: Level, region: &Region, inputs: &[Operand], outputs: &[Operand]) -> RegionKernel {
    let loads =
        (0..region.instructions.len()).filter(|&value| matches!(region.instructions[value].action, Action::Load(_)));
    let values: SmallVec<[usize; 8]> = loads.chain(region.results.iter().copied()).collect();
    let strides: SmallVec<[&[isize]; 8]> = inputs.iter().chain(outputs).map(|operand| operand.strides).collect();
    let (shape, has_rows) = (inputs[0].shape, region.has_rows());

    let mut order: SmallVec<[usize; 8]> = (0..shape.len()).collect();
    let (mut planes, columns) = if let Some(last) = has_rows.then(|| order.pop()).flatten() {
        let columns = Axis { len: shape[last], strides: strides.iter().map(|strides| strides[last]).collect() };
        (Axes::merged_along(order, shape, &strides), columns)
    } else {
        sort_outermost_first(&mut order, outputs[0].strides);
        let mut planes = Axes::merged_along(order, shape, &strides);
        let columns = planes.pop();
        (planes, columns)
    };
    let rows = planes.pop();
    let plane = Tile { rows: rows.len, columns: columns.len };
    let stream = |(index, &value): (usize, &usize)| {
        Stream::new(value, &region.instructions[value], [rows.strides[index], columns.strides[index]], plane)
    };
    let mut streams: SmallVec<[Stream; 4]> = values.iter().enumerate().map(stream).collect();

    let widest = region.instructions.iter().map(|instruction| instruction.dtype.size()).max().unwrap_or(1);
    let mut program = Program::new(region);
    let streams_through = !has_rows && plane.rows == 1 && program.is_one_pass(region);
    let takes_room = |stream: &&Stream| has_rows || !(stream.is_uniform() || streams_through && stream.is_contiguous());
    let room = TILE_BYTES / widest / (streams.iter().filter(takes_room).count() + program.registers).max(1);
    let tile = choose_tile(plane, room.clamp(1, MAX_TILE), has_rows, &streams);
    for (index, stream) in streams.iter_mut().enumerate() {
        stream.choose_access(tile, index < inputs.len() && !program.is_read_by_rows(stream.value));
        if stream.access == Access::Staged {
            program.give_register(stream.value);
        }
    }
    program.join_stretches(region, &|value| {
        streams.iter().any(|stream| stream.value == value && stream.access == Access::Scalar)
    });
    let register_bytes = (tile.rows * tile.columns.max(1) * widest).next_multiple_of(ALIGN);
    let elements = planes.len() * plane.rows * plane.columns;
    let tasks = threads::tasks_for(elements.saturating_mul(program.cost + streams.len()), GRAIN);
    RegionKernel { level, program, streams, operands: inputs.len(), planes, plane, tile, register_bytes, tasks }
}

fn choose_tile(plane: Tile, room: usize, whole_rows: bool, streams: &[Stream]) -> Tile {
    let room = [128, 16, 1].into_iter().find(|&unit| room >= unit).map_or(room, |unit| room / unit * unit);
    let crossed = !whole_rows && plane.rows > 1 && streams.iter().any(Stream::runs_down);
    let widest = if crossed { CROSSED_WIDTH.min(room) } else { room };
    let columns = if whole_rows || plane.columns <= widest {
        plane.columns
    } else {
        plane.columns.div_ceil(plane.columns.div_ceil(widest)).next_multiple_of(128).min(widest)
    };
    let alone = !crossed && columns >= LONG_ROW && streams.iter().any(|stream| stream.prefers_one_row(columns));
    Tile { rows: if alone { 1 } else { (room / columns.max(1)).clamp(1, plane.rows.max(1)) }, columns }
}

impl RegionKernel {
    /// The tiles down and across a plane. A row without columns still has a sum.
    fn grid(&self) -> [usize; 2] {
        let across = if self.program.has_rows { 1 } else { self.plane.columns.div_ceil(self.tile.columns.max(1)) };
        [self.plane.rows.div_ceil(self.tile.rows), across]
    }

    /// # Safety
    /// As for [`Kernel::run`], and no other thread has these tiles.
    unsafe fn run_tiles(&self, tiles: Range<usize>, inputs: &[Address], outputs: &[Address]) -> Result<()> {
        #[repr(align(64))]
        struct Stack {
            _bytes: [u8; STACK_BYTES],
        }
        let mut stack = MaybeUninit::<Stack>::uninit();
        let bytes = self.program.registers.saturating_mul(self.register_bytes);
        let heap = (bytes > STACK_BYTES).then(|| Block::new(bytes)).transpose()?;
        let scratch = heap.as_ref().map_or(Address(stack.as_mut_ptr().cast()), Block::address);
        let register = |&register: &usize| LoopInput {
            address: scratch.offset((register * self.register_bytes) as isize),
            scalar: false,
        };
        let mut values: SmallVec<[LoopInput; 64]> = self.program.register_of.iter().map(register).collect();
        let mut staged = SmallVec::<[_; 32]>::from_elem(None, self.streams.len());

        let [down, across] = self.grid();
        let mut walk = self.planes.walk(tiles.start / (down * across));
        let (mut row, mut column) =
            (tiles.start / across % down * self.tile.rows, tiles.start % across * self.tile.columns);
        for _ in tiles {
            let (rows, columns) = (self.plane.rows - row, self.plane.columns - column);
            let tile = Tile { rows: rows.min(self.tile.rows), columns: columns.min(self.tile.columns) };
            let corners = self.streams.iter().zip(inputs.iter().chain(outputs)).zip(walk.offsets());
            let corners = corners.map(|((stream, start), &plane)| (stream, stream.corner(*start, plane, row, column)));
            // SAFETY: the tile lies inside every operand, and registers have room for it.
            unsafe {
                for (index, (stream, corner)) in corners.clone().enumerate() {
                    let value = &mut values[stream.value];
                    if stream.access != Access::Staged {
                        *value = LoopInput { address: corner, scalar: stream.access == Access::Scalar };
                    } else if index < self.operands && staged[index].replace((corner.0, tile)) != Some((corner.0, tile))
                    {
                        stream.load(self.level, corner, value.address, tile);
                    }
                }
                if !self.program.run(self.level, &values, tile) {
                    return Err(zero_divisor());
                }
                for (stream, corner) in
                    corners.skip(self.operands).filter(|(stream, _)| stream.access == Access::Staged)
                {
                    stream.store(self.level, values[stream.value].address, corner, tile);
                }
            }
            column += tile.columns;
            if column == self.plane.columns {
                (row, column) = (row + tile.rows, 0);
                if row == self.plane.rows {
                    row = 0;
                    walk.advance();
                }
            }
        }
        Ok(())
    }
}

/// Unlike other kernels, it may write a result over an operand of the same layout that it has finished reading.
impl Kernel for RegionKernel {
    unsafe fn run(&self, inputs: &[Address], outputs: &[Address]) -> Result<()> {
        let tiles = self.planes.len() * self.grid().iter().product::<usize>();
        let tasks = self.tasks.min(tiles);
        // SAFETY: the caller's promise, and tasks take different tiles.
        threads::try_run(tasks, &|task| unsafe { self.run_tiles(threads::share(tiles, task, tasks), inputs, outputs) })
    }
}
