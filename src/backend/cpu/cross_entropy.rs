//! The cross-entropy of rows of `f32` logits against `i64` labels, and its gradient, with no array in between.

use super::chain::Chain;
use super::kernel::{Address, Kernel, Operand};
use super::rows::softmax::{each_log_sum, scaled_softmax};
use super::simd::{Level, vectorize};
use super::threads;
use crate::dtype::DType;
use crate::error::{Result, ensure};
use std::ops::Range;

/// Inputs: logits `[N, C]` and labels `[N]`. The output is the loss of each row.
pub(crate) fn forward(level: Level, inputs: &[Operand], _: Operand) -> impl Kernel + use<> {
    Forward(Examples::new(level, inputs[0], inputs[1]))
}

/// Inputs: the gradient of the losses `[N]`, logits `[N, C]` and labels `[N]`. The output is the logits' gradient.
pub(crate) fn backward(level: Level, inputs: &[Operand], _: Operand) -> impl Kernel + use<> {
    Backward { examples: Examples::new(level, inputs[1], inputs[2]), gradient_stride: inputs[0].strides[0] }
}

struct Examples {
    level: Level,
    dense: Chain,
    rows: usize,
    classes: usize,
    label_stride: isize,
}

impl Examples {
    fn new(level: Level, logits: Operand, labels: Operand) -> Self {
        let dense = Chain::dense(level, logits, DType::F32);
        Self { level, dense, rows: logits.shape[0], classes: logits.shape[1], label_stride: labels.strides[0] }
    }

    #[inline(always)]
    unsafe fn label(&self, labels: Address, row: usize) -> i64 {
        // SAFETY: the caller passes the labels and one of their rows.
        unsafe { *labels.cast::<i64>().offset(row as isize * self.label_stride) }
    }

    /// Checks the labels, and then gives each task some rows and the first of their logits, which are contiguous.
    unsafe fn share(
        &self,
        logits: Address,
        labels: Address,
        task: &(dyn Fn(Range<usize>, *const f32) + Sync),
    ) -> Result<()> {
        let classes = self.classes;
        for row in 0..self.rows {
            // SAFETY: the caller passes the labels.
            let label = unsafe { self.label(labels, row) };
            ensure!((0..classes as i64).contains(&label), Index, "label {label} is out of range for {classes} classes");
        }
        // SAFETY: the caller passes the logits.
        let (logits, _memory) = unsafe { self.dense.apply(logits)? };
        let tasks = threads::tasks_for(self.rows * (classes + 32), 1 << 13).min(self.rows);
        threads::run(tasks, &|index| {
            let rows = threads::share(self.rows, index, tasks);
            task(rows.clone(), logits.cast::<f32>().wrapping_add(rows.start * classes));
        });
        Ok(())
    }
}

struct Forward(Examples);

impl Kernel for Forward {
    unsafe fn run(&self, inputs: &[Address], outputs: &[Address]) -> Result<()> {
        let (examples, labels) = (&self.0, inputs[1]);
        // SAFETY: the contract of `Kernel`; the labels are in range, and tasks have different rows.
        unsafe {
            examples.share(inputs[0], labels, &|rows, logits| {
                let store = |offset: usize, peak: f32, log_sum: f32| {
                    let row = rows.start + offset;
                    let chosen = *logits.add(offset * examples.classes + examples.label(labels, row) as usize);
                    outputs[0].cast::<f32>().add(row).write(peak - chosen + log_sum);
                };
                vectorize!(examples.level, |simd| each_log_sum(simd, logits, rows.len(), examples.classes, store));
            })
        }
    }
}

struct Backward {
    examples: Examples,
    gradient_stride: isize,
}

impl Kernel for Backward {
    unsafe fn run(&self, inputs: &[Address], outputs: &[Address]) -> Result<()> {
        let (Self { examples, gradient_stride }, labels) = (self, inputs[2]);
        // SAFETY: the contract of `Kernel`; the labels are in range, and tasks have different rows.
        unsafe {
            examples.share(inputs[1], labels, &|rows, logits| {
                let gradient = |row: usize| inputs[0].cast::<f32>().offset(row as isize * gradient_stride).cast_const();
                let out = |row: usize| outputs[0].cast::<f32>().add(row * examples.classes);
                let scales = (gradient(rows.start), *gradient_stride);
                scaled_softmax(examples.level, out(rows.start), logits, rows.len(), examples.classes, scales);
                for row in rows {
                    *out(row).add(examples.label(labels, row) as usize) -= *gradient(row);
                }
            })
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::cpu::samples::{Sample, noise};
    use crate::error::ErrorKind;

    #[test]
    fn loss_and_gradient_match_f64_for_small_and_huge_logits() {
        let cases =
            [([0, 3], [3, 1], 0.0), ([5, 1], [1, 1], 0.0), ([64, 10], [1, 64], 0.0), ([99, 257], [257, 1], 1e6)];
        for (shape @ [rows, classes], strides, shift) in cases.into_iter().chain([([2, 5001], [5003, 1], -30.0)]) {
            let logits = Sample::with_strides(DType::F32, &shape, &strides).filled(|index| shift + 6.0 * noise(index));
            let labels = Sample::with_strides(DType::I64, &[rows], &[-1]).filled(|row| (row * 7 % classes) as f64);
            let weights = Sample::with_strides(DType::F32, &[rows], &[2]).filled(noise);
            let (mut losses, mut gradients) = (Vec::new(), Vec::new());
            for (row, x) in logits.values().chunks(classes).enumerate() {
                let (label, total) = (labels.get(&[row]) as usize, x.iter().map(|x| (x - shift).exp()).sum::<f64>());
                let chance = |class: usize| (x[class] - shift).exp() / total;
                losses.push(-chance(label).ln());
                gradients.extend((0..classes).map(|c| weights.get(&[row]) * (chance(c) - f64::from(c == label))));
            }
            for level in Level::available() {
                let (loss, gradient) = (Sample::blank(DType::F32, &[rows]), Sample::blank(DType::F32, &shape));
                loss.compute(&[&logits, &labels], |inputs, out| forward(level, inputs, out)).unwrap();
                loss.assert_close(&losses, 1e-6, &format!("loss of {shape:?}"));
                gradient.compute(&[&weights, &logits, &labels], |inputs, out| backward(level, inputs, out)).unwrap();
                gradient.assert_close(&gradients, 5e-7, &format!("gradient of {shape:?}"));
            }
        }
    }

    #[test]
    fn a_label_out_of_range_is_an_error() {
        for (label, classes) in [(3, 3), (-1, 3), (0, 0)] {
            let [logits, gradient] = [(); 2].map(|_| Sample::blank(DType::F32, &[1, classes]));
            let (labels, loss) =
                (Sample::blank(DType::I64, &[1]).filled(|_| label.into()), Sample::blank(DType::F32, &[1]));
            let results = [
                loss.compute(&[&logits, &labels], |inputs, out| forward(Level::chosen(), inputs, out)),
                gradient.compute(&[&loss, &logits, &labels], |inputs, out| backward(Level::chosen(), inputs, out)),
            ];
            for error in results.map(Result::unwrap_err) {
                assert_eq!(error.kind(), ErrorKind::Index);
                assert_eq!(error.to_string(), format!("label {label} is out of range for {classes} classes"));
            }
        }
    }
}
