//! Runs a chain of convolutions a band of lines at a time, so that the images between them never leave the second cache.

use super::channels::Classes;
use super::{Arrays, Convolution, Method, Placed};
use crate::backend::cpu::gemm::{Scratch, blocks};
use crate::backend::cpu::kernel::Address;
use crate::backend::cpu::packing::{Chained, Link};
use crate::backend::cpu::threads;
use crate::error::Result;
use std::ops::Range;
use std::sync::Arc;

/// Images of up to so many elements for each thread stay in the cache without bands.
const CACHED: usize = 48 << 10;
/// The elements of a band's images, and of the chain's weights, which each band reads again.
const MAX_BAND: usize = 80 << 10;
const MAX_WEIGHTS: usize = 64 << 10;

pub(super) struct Bands {
    /// Each but the last writes the next one's source, which nothing else reads.
    chain: Vec<Arc<Convolution>>,
    /// The lines of the last target in a band, and the most that each earlier one needs for that.
    lines: usize,
    capacities: Vec<usize>,
    tasks: usize,
}

impl Convolution {
    fn height(&self) -> usize {
        self.gather.sweeps[0].reaches.len()
    }

    /// The elements in a line of the target.
    fn line_len(&self) -> usize {
        self.gather.sweeps[1].reaches.len() * self.gather.filters.groups * self.gather.filters.targets
    }

    /// The lines of an image of the source that some of the target reach.
    fn reached(&self, lines: Range<usize>) -> Range<usize> {
        let down = &self.gather.sweeps[0];
        let reaches = || down.reaches[lines.clone()].iter().filter(|reach| reach.taps > 0);
        let end = reaches().map(|reach| reach.source + (reach.taps - 1) * down.source_step as usize + 1).max();
        reaches().map(|reach| reach.source).min().unwrap_or(0)..end.unwrap_or(0)
    }
}

impl Bands {
    /// There are none unless they gain.
    pub fn new(chain: Vec<Arc<Convolution>>) -> Option<Self> {
        let (last, earlier) = chain.split_last()?;
        let can_pass = |(writer, reader): (&Arc<Convolution>, &Arc<Convolution>)| {
            let (target, source) = (&writer.gather.target, &reader.gather.source);
            target.is_in_place() && source.is_in_place() && target.strides[2] == writer.line_len() as isize
        };
        let suits = chain.iter().all(|conv| conv.panels().is_some() && conv.gather.pixels() > 0)
            && earlier.iter().zip(&chain[1..]).all(can_pass)
            && chain.iter().map(|conv| conv.weights_len()).sum::<usize>() <= MAX_WEIGHTS;
        let tasks = chain.iter().map(|conv| conv.gather.filters.tasks(conv.gather.pixels())).max()?;
        let passed: usize = earlier.iter().map(|conv| conv.gather.batch * conv.height() * conv.line_len()).sum();
        // Each task computes the lines at its edges for itself.
        if !suits || passed / tasks <= CACHED || last.gather.batch * last.height() < 4 * tasks {
            return None;
        }
        let lines = (MAX_BAND * last.gather.batch * last.height() / passed).clamp(1, last.height());
        let mut bands = Self { lines, capacities: vec![0; earlier.len()], tasks, chain: chain.clone() };
        for first in 0..=last.height() - lines {
            let needs = bands.needs(first..first + lines);
            bands.capacities.iter_mut().zip(needs).for_each(|(most, lines)| *most = lines.len().max(*most));
        }
        Some(bands)
    }

    /// The lines of each target that these of the last need.
    fn needs(&self, lines: Range<usize>) -> Vec<Range<usize>> {
        let mut needs = vec![lines; self.chain.len()];
        (1..needs.len()).rev().for_each(|at| needs[at - 1] = self.chain[at].reached(needs[at].clone()));
        needs
    }

    unsafe fn run_share(&self, mut arrays: Vec<Arrays>, task: usize) -> Result<()> {
        let last = &self.chain[self.chain.len() - 1];
        let (height, share) = (last.height(), threads::share(last.gather.batch * last.height(), task, self.tasks));
        let lens = Vec::from_iter(self.chain.iter().zip(&self.capacities).map(|(conv, lines)| lines * conv.line_len()));
        let (scratch, mut classes) = (
            Scratch::new(lens.iter().sum())?,
            Vec::from_iter(self.chain.iter().map(|conv| Classes::new(&conv.gather))),
        );
        for image in share.start / height..share.end.div_ceil(height) {
            let [start, end] = [share.start, share.end].map(|edge| edge.saturating_sub(image * height).min(height));
            let mut held = vec![0..0; lens.len()];
            for band in blocks(end - start, self.lines) {
                let mut window = scratch.start();
                for (at, mut lines) in self.needs(start + band.start..start + band.end).into_iter().enumerate() {
                    let conv = &self.chain[at];
                    if let Some(held) = held.get_mut(at) {
                        let (old, len) = (std::mem::replace(held, lines.clone()), conv.line_len());
                        // The kernels find the window's lines where a whole image would have them.
                        let before = image as isize * conv.gather.target.strides[0] + (lines.start * len) as isize;
                        arrays[at].target = Address::of(window.wrapping_offset(-before));
                        arrays[at + 1].source = arrays[at].target;
                        if old.contains(&lines.start) {
                            let kept = old.end.min(lines.end) - lines.start;
                            // SAFETY: the window has held these lines.
                            unsafe { window.copy_from(window.add((lines.start - old.start) * len), kept * len) };
                            lines.start += kept;
                        }
                        window = window.wrapping_add(lens[at]);
                    }
                    let lines = image * conv.height() + lines.start..image * conv.height() + lines.end;
                    // SAFETY: the promise of `run`, and the windows hold the lines that these reach.
                    unsafe {
                        match &conv.method {
                            Method::Depthwise(depthwise) => depthwise.run_lines(&conv.gather, arrays[at], lines),
                            Method::OverChannels(panels) => {
                                panels.run_lines(&conv.gather, arrays[at], lines, &mut classes[at])
                            }
                            Method::OverBatch | Method::Winograd(_) => unreachable!("a chain has panels"),
                        }
                    }
                }
            }
        }
        Ok(())
    }
}

impl Chained for Bands {
    unsafe fn run(&self, links: &[Link]) -> Result<()> {
        // SAFETY: the caller's promise. The images in between are in place, so they are not touched.
        let place = |(conv, (inputs, outputs, packed)): (&Arc<Convolution>, &Link)| unsafe {
            conv.place(inputs, outputs, *packed)
        };
        let mut placed = self.chain.iter().zip(links).map(place).collect::<Result<Vec<_>>>()?;
        let arrays = Vec::from_iter(placed.iter().map(|placed: &Placed| placed.arrays));
        // SAFETY: as above, and tasks take different lines.
        threads::try_run(self.tasks, &|task| unsafe { self.run_share(arrays.clone(), task) })?;
        let last = self.chain.len() - 1;
        // SAFETY: the tasks have filled the target.
        unsafe { self.chain[last].gather.target.write_back(placed.swap_remove(last).target, links[last].1[0]) };
        Ok(())
    }
}
