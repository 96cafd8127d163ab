//! Convolution and its two gradients as sums of products, whose right operand is an image seen through the window.
//! The groups are the batch.

use super::contraction::{BIAS, COLUMN, LEFT, OUT, RIGHT, ROW};
use super::library::{Pass, Routine};
use super::method::Method;
use super::strategy::Strategy;
use super::{Product, axis};
use crate::backend::cube::capabilities::Capabilities;
use crate::backend::cube::kernels::image::Sight;
use crate::backend::cube::kernels::region;
use crate::backend::cube::launch::{Case, Contest, Schedule};
use crate::backend::cube::view::{Axis, VECTOR, View};
use crate::error::Result;
use crate::ir::{Epilogue, Window};

/// With fewer channels or filters, the library's tiles stay empty.
const MIN_CHANNELS: usize = 32;
/// With fewer multiplications for each unit of the device, a convolution takes the plain kernel.
const MIN_WORK: usize = 64;
const CHANNELS_LAST: [usize; 4] = [0, 2, 3, 1];

pub struct Convolution {
    pub pass: Pass,
    pub window: Window,
    pub groups: usize,
    pub epilogue: Epilogue,
}

/// An array of a product, and the view that it is.
type Role<'a> = (usize, &'a View);

/// Whether the faster kernels read the images of these weights best with channels last.
pub fn wants_channels_last(device: &Capabilities, weights: &[usize], groups: usize) -> bool {
    let suits = |channels: usize| channels >= MIN_CHANNELS && channels.is_multiple_of(4);
    (device.suits_library || device.has_matrix_instructions) && groups == 1 && suits(weights[0])
}

impl Convolution {
    /// The operands are two of the images, the weights and the outputs' gradient, and then the terms of the epilogue.
    pub fn add(&self, schedule: &mut Schedule, operands: &[View], out: &View) -> Result<()> {
        let method = self.choose(schedule, operands, out);
        self.add_with(schedule, method, operands, out)
    }

    /// The images, the weights and the outputs, from the two factors and the result.
    fn arrays<T>(&self, [a, b, out]: [T; 3]) -> [T; 3] {
        match self.pass {
            Pass::Forward => [a, b, out],
            Pass::InputGradient => [out, b, a],
            Pass::WeightGradient => [b, out, a],
        }
    }

    fn choose(&self, schedule: &Schedule, operands: &[View], out: &View) -> Option<Method> {
        let (Self { pass, window, groups, epilogue }, device) = (self, schedule.device);
        let [_, weights, outputs] = self.arrays([&operands[0], &operands[1], out]);
        let (filters, channels) = (weights.shape[0], weights.shape[1]);
        let pixels = outputs.len() / filters.max(1);
        let reach = [0, 1].map(|axis| (window.kernel[axis] - 1) * window.dilation[axis] + 1);
        // The cases' images must come out of a moderate size.
        let is_usual = (0..2).all(|at| {
            window.before[at].max(window.after[at]) <= reach[at] / 2 && reach[at].max(window.stride[at]) <= 64
        });
        if *groups > 1 || !is_usual || pixels.saturating_mul(weights.len()) < MIN_WORK * device.parallelism {
            return None;
        }
        let suits_library = [filters, channels].iter().all(|&len| len >= MIN_CHANNELS && len.is_multiple_of(4))
            && window.before == window.after
            && (*pass != Pass::InputGradient || window.stride == [1, 1]);
        let strategies = if suits_library { Strategy::CONVOLUTIONS } else { &[] };
        let methods = Method::all(device, [operands[0].dtype, operands[1].dtype], strategies);
        if methods.is_empty() {
            return None;
        }

        let forms = Vec::from_iter(operands.iter().chain([out]).map(View::form));
        let case = |batch: usize, [filters, channels]: [usize; 2], sides: [usize; 2]| {
            let [height, width] =
                [0, 1].map(|at| (sides[at] - 1) * window.stride[at] + reach[at] - window.before[at] - window.after[at]);
            let [images, outputs] = [[batch, channels, height, width], [batch, filters, sides[0], sides[1]]];
            let arrays = [images, [filters, channels, window.kernel[0], window.kernel[1]], outputs];
            let roles = self.arrays([0, 1, 2]);
            let shape = |role| &arrays[roles.iter().position(|&at| at == role).unwrap_or_default()][..];
            let terms =
                epilogue.bias.then_some(&outputs[1..2]).into_iter().chain(epilogue.addend.then_some(&outputs[..]));
            Case::new(&forms, &Vec::from_iter([shape(0), shape(1)].into_iter().chain(terms).chain([shape(2)])), 1)
        };
        // The classes: few pixels and many, in images of 8 x 8.
        let batches = [1 << 12, 1 << 8].map(|share| device.parallelism.div_ceil(share));
        let ragged = [filters, channels].map(|len| len.min(5 * VECTOR + len % VECTOR));
        let contest = Contest {
            kind: format!("convolution {pass:?} {filters} {channels} {window:?} {epilogue:?}"),
            forms: &forms,
            candidates: methods.iter().map(Method::candidate).collect(),
            cases: &|| {
                [case(5, ragged, [7, 8])]
                    .into_iter()
                    .chain(batches.map(|batch| case(batch, [filters, channels], [8; 2])))
                    .collect()
            },
            add: &|schedule, at, case| {
                self.add_with(schedule, at.map(|at| methods[at]), &case.operands, &case.results[0])
            },
            prepare: None,
        };
        schedule.choose(&contest, usize::from(pixels >= device.parallelism / 16)).map(|at| methods[at])
    }

    fn add_with(&self, schedule: &mut Schedule, method: Option<Method>, operands: &[View], out: &View) -> Result<()> {
        let [images, mut weights, outputs] = self.arrays([&operands[0], &operands[1], out]);
        let reordered;
        if matches!(method, Some(Method::Cores(_))) && self.pass != Pass::WeightGradient && weights.strides[1] != 1 {
            reordered =
                schedule.scratch(weights.dtype, &weights.permuted(&CHANNELS_LAST).shape)?.permuted(&[0, 3, 1, 2]);
            region::copy(schedule, weights, &reordered)?;
            weights = &reordered;
        }
        let sight = Sight { window: &self.window, is_backward: self.pass == Pass::InputGradient };
        let (left, right, axes) = match self.pass {
            Pass::Forward => {
                let [groups, filters, channels] = self.channel_axes((RIGHT, images), (LEFT, weights), (OUT, out));
                let taps = taps(sight, channels, (LEFT, weights));
                (weights, images, [vec![groups], vec![filters], pixels(sight, (OUT, out), images), taps])
            }
            Pass::InputGradient => {
                let [groups, filters, channels] = self.channel_axes((OUT, out), (LEFT, weights), (RIGHT, outputs));
                let taps = taps(sight, filters, (LEFT, weights));
                (weights, outputs, [vec![groups], vec![channels], pixels(sight, (OUT, out), outputs), taps])
            }
            Pass::WeightGradient => {
                let [groups, filters, channels] = self.channel_axes((RIGHT, images), (OUT, out), (LEFT, outputs));
                let taps = taps(sight, channels, (OUT, out));
                (outputs, images, [vec![groups], vec![filters], taps, pixels(sight, (LEFT, outputs), images)])
            }
        };
        let (epilogue, terms) = (self.epilogue, (&operands[2..], 1));
        let product = Product { left, right, out, axes, sight: Some(sight), epilogue, terms };
        product.add(schedule, method, |schedule, strategy, sums| {
            let arrays = self.arrays([&operands[0], &operands[1], sums]).map(|view| view.permuted(&CHANNELS_LAST));
            Routine::convolution(schedule, strategy, self.pass, &self.window, arrays)
        })
    }

    /// The groups, and the output and the input channels of each.
    fn channel_axes(&self, images: Role, weights: Role, outputs: Role) -> [Axis; 3] {
        let (filters, channels) = (weights.1.shape[0] / self.groups, weights.1.shape[1]);
        let stride = |(array, view): Role, axis: usize, count: usize| (array, view.strides[axis] * count as i64);
        let group = [stride(images, 1, channels), stride(weights, 0, filters), stride(outputs, 1, filters)];
        [
            axis(self.groups, &[group[0], group[1], group[2], (BIAS, filters as i64)]),
            axis(filters, &[stride(weights, 0, 1), stride(outputs, 1, 1), (BIAS, 1)]),
            axis(channels, &[stride(images, 1, 1), stride(weights, 1, 1)]),
        ]
    }
}

/// The examples and the pixels of an array, from each of which a window looks at `seen`.
fn pixels(sight: Sight, (array, view): Role, seen: &View) -> Vec<Axis> {
    vec![
        axis(view.shape[0], &[(array, view.strides[0]), (RIGHT, seen.strides[0])]),
        axis(view.shape[2], &[(array, view.strides[2]), (ROW, sight.pace(0))]),
        axis(view.shape[3], &[(array, view.strides[3]), (COLUMN, sight.pace(1))]),
    ]
}

/// Some channels and the taps of the window. The channels come last if the image has them so.
fn taps(sight: Sight, channels: Axis, (array, weights): Role) -> Vec<Axis> {
    let mut axes = vec![
        axis(weights.shape[2], &[(array, weights.strides[2]), (ROW, sight.reach(0))]),
        axis(weights.shape[3], &[(array, weights.strides[3]), (COLUMN, sight.reach(1))]),
    ];
    axes.insert(if channels.strides[RIGHT] == 1 { 2 } else { 0 }, channels);
    axes
}
