//! Convolution and its two gradients as sums of products, whose right operand is an image seen through the window.
//! The groups are the batch.

use super::image::Sight;
use super::library::{Pass, Routine};
use super::product::{Product, axis};
use super::tiles::{BIAS, COLUMN, LEFT, OUT, RIGHT, ROW};
use crate::backend::cube::launch::Schedule;
use crate::backend::cube::view::{Axis, View};
use crate::error::Result;
use crate::ir::{Epilogue, Window};

pub struct Convolution {
    pub window: Window,
    pub groups: usize,
}

/// An array of a product, and the view that it is.
type Role<'a> = (usize, &'a View);

impl Convolution {
    /// The operands are the images, the weights, and the terms of the epilogue.
    pub fn forward(&self, schedule: &mut Schedule, epilogue: Epilogue, operands: &[View], out: &View) -> Result<()> {
        let (images, weights) = (&operands[0], &operands[1]);
        let sight = Sight { window: &self.window, is_backward: false };
        let [groups, filters, channels] = self.channel_axes((RIGHT, images), (LEFT, weights), (OUT, out));
        let axes =
            [vec![groups], vec![filters], pixels(sight, (OUT, out), images), taps(sight, channels, (LEFT, weights))];
        let routine =
            Routine::convolution(schedule, Pass::Forward, (&self.window, self.groups), [images, weights, out])?;
        Product { left: weights, right: images, out, axes, sight: Some(sight), epilogue, terms: (&operands[2..], 1) }
            .add(schedule, routine)
    }

    pub fn input_gradient(&self, schedule: &mut Schedule, gradient: &View, weights: &View, out: &View) -> Result<()> {
        let sight = Sight { window: &self.window, is_backward: true };
        let [groups, filters, channels] = self.channel_axes((OUT, out), (LEFT, weights), (RIGHT, gradient));
        let axes =
            [vec![groups], vec![channels], pixels(sight, (OUT, out), gradient), taps(sight, filters, (LEFT, weights))];
        let routine =
            Routine::convolution(schedule, Pass::InputGradient, (&self.window, self.groups), [out, weights, gradient])?;
        plain(weights, gradient, out, axes, sight).add(schedule, routine)
    }

    pub fn weight_gradient(&self, schedule: &mut Schedule, gradient: &View, images: &View, out: &View) -> Result<()> {
        let sight = Sight { window: &self.window, is_backward: false };
        let [groups, filters, channels] = self.channel_axes((RIGHT, images), (OUT, out), (LEFT, gradient));
        let axes =
            [vec![groups], vec![filters], taps(sight, channels, (OUT, out)), pixels(sight, (LEFT, gradient), images)];
        let routine =
            Routine::convolution(schedule, Pass::WeightGradient, (&self.window, self.groups), [images, out, gradient])?;
        plain(gradient, images, out, axes, sight).add(schedule, routine)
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

fn plain<'a>(left: &'a View, right: &'a View, out: &'a View, axes: [Vec<Axis>; 4], sight: Sight<'a>) -> Product<'a> {
    Product { left, right, out, axes, sight: Some(sight), epilogue: Epilogue::default(), terms: (&[], 0) }
}

/// The examples and the pixels of an array, from each of which a window looks at `seen`.
fn pixels(sight: Sight, (array, view): Role, seen: &View) -> Vec<Axis> {
    vec![
        axis(view.shape[0], &[(array, view.strides[0]), (RIGHT, seen.strides[0])]),
        axis(view.shape[2], &[(array, view.strides[2]), (ROW, sight.pace(0))]),
        axis(view.shape[3], &[(array, view.strides[3]), (COLUMN, sight.pace(1))]),
    ]
}

/// Some channels, and the taps of the window.
fn taps(sight: Sight, channels: Axis, (array, weights): Role) -> Vec<Axis> {
    vec![
        channels,
        axis(weights.shape[2], &[(array, weights.strides[2]), (ROW, sight.reach(0))]),
        axis(weights.shape[3], &[(array, weights.strides[3]), (COLUMN, sight.reach(1))]),
    ]
}
