//! Gathers with vectors over the batch. A product computes one pixel: its rows are the target's channels and its
//! scalars are the weights, read where they lie. Every lane is in use however few the channels are.

use super::product::{Loop, Product, Row, SCALAR, Start, block_width};
use super::{Arrays, Gather, at, offset};
use crate::backend::cpu::threads;

/// # Safety
/// `arrays` are valid for `gather`, whose images have the batch innermost, in whole vectors for the source.
pub(super) unsafe fn run(gather: &Gather, arrays: Arrays) {
    let row = |channel| Row { left: channel * gather.weight_strides[1], output: channel * gather.target.strides[1] };
    let rows: Vec<Row> = (0..gather.filters.targets as isize).map(row).collect();
    let [height, width] = gather.sweeps.each_ref().map(|sweep| sweep.reaches.len());
    let (block, tasks) = (block_width(gather.level, gather.batch), gather.filters.tasks(gather.pixels()));
    threads::run(tasks, &|task| {
        let share = threads::share(gather.filters.groups * height * width, task, tasks);
        for line in share.start / width..share.end.div_ceil(width) {
            let (group, y) = (line / height, line % height);
            for x in share.start.saturating_sub(line * width)..width.min(share.end - line * width) {
                // SAFETY: the caller's promise, and tasks take different pixels.
                unsafe { run_pixel(gather, arrays, &rows, block, [group, y, x]) }
            }
        }
    });
}

/// # Safety
/// As for [`run`].
unsafe fn run_pixel(gather: &Gather, arrays: Arrays, rows: &[Row], block: usize, [group, y, x]: [usize; 3]) {
    let (filters, weight_strides) = (gather.filters, gather.weight_strides);
    let reaches = [gather.sweeps[0].reaches[y], gather.sweeps[1].reaches[x]];
    let [down, across] = [0, 1].map(|axis| {
        let taps = gather.tap_loop(axis, reaches[axis], weight_strides[3 + axis]);
        Loop { left: taps.right, right: taps.left, ..taps }
    });
    let channels = Loop { count: filters.sources, left: weight_strides[2], right: gather.source.strides[1] };
    let loops = if channels.count > across.count { [down, across, channels] } else { [channels, down, across] };
    let weights = at(arrays.weights, offset([group, 0, 0, reaches[0].tap, reaches[1].tap], weight_strides));
    let source = offset([0, group * filters.sources, reaches[0].source, reaches[1].source], gather.source.strides);
    let target = offset([0, group * filters.targets, y, x], gather.target.strides);
    let mut first = 0;
    while first < gather.batch {
        let (source, target, width) =
            (source + first as isize, target + first as isize, block.min(gather.batch - first));
        let mut product = Product::new(weights, at(arrays.source, source), loops, width, at(arrays.target, target));
        let channel = group * filters.targets;
        product.start = arrays.bias.map_or(Start::Zero, |bias| Start::Bias(at(bias, channel as isize)));
        (product.finish, product.rows_are_channels) = (arrays.finish.skip(channel, target), true);
        // SAFETY: the reaches keep the loops within the source and the weights.
        unsafe { product.run::<SCALAR>(gather.level, rows) };
        first += block;
    }
}
