//! The arguments of a generated kernel. A [`Call`] collects buffers and sizes, and gives a name for each.

use super::Schedule;
use super::generated::{Generated, Kernel, Program, grid};
use crate::backend::cube::capabilities::Units;
use crate::backend::cube::code::record::record_view;
use crate::backend::cube::code::{Binding, Code, Header, PLANE, Slot, Val, Word};
use crate::backend::cube::view::{Space, View};
use crate::dtype::DType;
use crate::error::{Result, ensure};

/// Up to this much work, a launch takes its most general kernel, so that few are compiled.
const SMALL_WORK: usize = 1 << 14;
/// The axes that the general kernels walk.
const GENERAL_RANK: usize = 3;

/// A [`Space`] as arguments.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Walk {
    /// For all but the outermost axis.
    lens: Vec<Word>,
    /// By array and axis.
    strides: Vec<Vec<Word>>,
}

/// A position in a [`Walk`].
pub struct Point<'c> {
    code: &'c Code<'c>,
    walk: &'c Walk,
    coordinates: Vec<Val<'c>>,
}

impl Walk {
    pub fn at<'c>(&'c self, code: &'c Code, mut position: Val<'c>) -> Point<'c> {
        let mut coordinates = Vec::new();
        for &len in self.lens.iter().rev() {
            let outer = position / code.word(len);
            coordinates.push(position - outer * code.word(len));
            position = outer;
        }
        coordinates.push(position);
        coordinates.reverse();
        Point { code, walk: self, coordinates }
    }
}

impl<'c> Point<'c> {
    pub fn offset(&self, array: usize) -> Val<'c> {
        let term = |axis: usize| self.coordinates[axis] * self.code.word(self.walk.strides[array][axis]);
        (1..self.coordinates.len()).fold(term(0), |sum, axis| sum + term(axis))
    }
}

/// A launch that is being put together.
pub struct Call<'s, 'd> {
    schedule: &'s mut Schedule<'d>,
    header: Header,
    buffers: Vec<usize>,
    words: Vec<u64>,
    is_small: bool,
}

impl<'s, 'd> Call<'s, 'd> {
    /// `work` is about how many elements the kernel reads.
    pub fn new(schedule: &'s mut Schedule<'d>, work: usize) -> Self {
        let (device, is_small) = (schedule.device, Self::is_small(work));
        let (units, is_threaded) = match device.units {
            Units::Threads(threads) => (if is_small { 1 } else { threads }, true),
            Units::Cubes(units) => (units, false),
        };
        let (has_longs, has_doubles) = (device.has(DType::I64), device.stored(DType::F64).is_ok());
        let header = Header {
            bindings: Vec::new(),
            words: 0,
            units,
            is_threaded,
            is_wide: schedule.step.is_wide,
            has_longs,
            has_doubles,
            #[cfg(test)]
            emulates_matrix_instructions: false,
            record: None,
        };
        let mut call = Self { schedule, header, buffers: Vec::new(), words: vec![0, 0], is_small };
        if call.schedule.step.can_fail {
            call.bind_record(true);
        }
        call
    }

    /// For a kernel of matrix instructions, whose cubes have so many planes.
    pub fn of_planes(schedule: &'s mut Schedule<'d>, planes: u32) -> Self {
        let mut call = Self::new(schedule, usize::MAX);
        call.header.units = planes * PLANE;
        #[cfg(test)]
        (call.header.emulates_matrix_instructions = call.schedule.device.emulates_matrix_instructions);
        call
    }

    /// Whether buffers hold this type in two bytes.
    pub fn packs(&self, dtype: DType) -> bool {
        self.schedule.device.stored(dtype).is_ok_and(|stored| stored.size() == 2)
    }

    pub fn is_small(work: usize) -> bool {
        work <= SMALL_WORK
    }

    /// Lets the kernel ask whether an earlier one has failed, and with `reports` say that it has itself.
    pub fn bind_record(&mut self, reports: bool) {
        if self.header.record.is_none() {
            let slot = self.bind(&record_view(Schedule::RECORD), 1, reports);
            self.header.bindings[slot.binding].atomic = reports;
            self.header.record = Some((slot, self.word(self.schedule.step.site)));
        }
    }

    /// The low bits of `value`, as many as an index has. Offsets wrap around, so a negative stride is as good as any.
    pub fn word(&mut self, value: impl TryInto<i64>) -> Word {
        self.words.push(value.try_into().map_or(u64::MAX, i64::cast_unsigned));
        Word(self.words.len() - 1)
    }

    /// Kernels may assume that their buffers are distinct, so one that is read and written must be bound for writing
    /// first. The offsets of a view of vectors count vectors.
    pub fn bind(&mut self, view: &View, width: usize, written: bool) -> Slot {
        let bindings = &mut self.header.bindings;
        let same = (0..bindings.len()).find(|&at| bindings[at].written && self.buffers[at] == view.buffer);
        let binding = same.unwrap_or_else(|| {
            // The schedule has refused the types that have no stored form.
            let stored = self.schedule.device.stored(view.dtype).unwrap_or(view.dtype);
            bindings.push(Binding { dtype: view.dtype, stored, width, written, read: true, atomic: false });
            self.buffers.push(view.buffer);
            bindings.len() - 1
        });
        Slot { binding, offset: self.word(view.offset / width as i64) }
    }

    pub fn input(&mut self, view: &View) -> Slot {
        self.bind(view, 1, false)
    }

    pub fn output(&mut self, view: &View) -> Slot {
        self.bind(view, 1, true)
    }

    /// An output of which the kernel reads nothing, so that it may hold anything or have failed.
    pub fn blank(&mut self, view: &View) -> Slot {
        let slot = self.output(view);
        self.header.bindings[slot.binding].read = false;
        slot
    }

    pub fn walk(&mut self, space: &Space) -> Walk {
        let padding = if self.is_small { GENERAL_RANK } else { 1 }.saturating_sub(space.axes.len());
        let axes = || std::iter::repeat_n(None, padding).chain(space.axes.iter().map(Some));
        let lens = axes().skip(1).map(|axis| self.word(axis.map_or(1, |axis| axis.len.max(1)))).collect();
        let strides = |array| axes().map(|axis| self.word(axis.map_or(0, |axis| axis.strides[array]))).collect();
        Walk { lens, strides: (0..space.arrays).map(strides).collect() }
    }

    /// Adds the launch to the schedule, with a unit for each task, or a thread for each share of them.
    pub fn launch<P: Program>(mut self, program: P, tasks: usize) -> Result<()> {
        self.schedule.check_count(tasks)?;
        let (bound, most) = (self.buffers.len(), self.schedule.device.max_bindings);
        ensure!(bound <= most, Device, "a kernel needs {bound} buffers, but this device binds only {most}");
        (self.words[Word::TASKS.0], self.header.words) = (tasks as u64, self.words.len());
        let cubes = if self.header.is_threaded { tasks.min(1) } else { tasks.div_ceil(self.header.units as usize) };
        if cubes > 0 {
            let is_batchable = program.is_update() && !self.header.is_threaded && !self.header.is_wide;
            let (kernel, cubes) = (Kernel::new(self.header, program, self.schedule.device.takes_wgsl), grid(cubes));
            self.schedule.push(Generated { kernel, buffers: self.buffers, words: self.words, cubes, is_batchable });
        }
        Ok(())
    }
}

/// For what is counted in 32 bits, with room for one step past the end.
pub fn check_count(count: usize) -> Result<()> {
    ensure!(
        count < 1 << 31,
        Memory,
        "the operation covers {count} elements, but its kernel on this device covers fewer than 2^31; \
         use a smaller tensor or batch"
    );
    Ok(())
}
