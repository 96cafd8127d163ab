//! Linear systems and factorisations of the matrices in the last two axes. `faer` computes them on the host, in `f64`.

use super::host::in_doubles;
use super::operand::{broadcast, expand, promote};
use super::{Kernels, Operation, TensorType, concat, custom, where_};
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::shape::{Dim, Sizes};
use crate::tensor::{Tensor, operation, operation_with};
use faer::linalg::solvers::Solve;
use faer::{Mat, MatRef, Side};

#[derive(Clone, Copy, PartialEq)]
enum Linalg {
    Solve,
    Cholesky,
    Qr,
    /// Its singular values are a row.
    Svd,
}

impl Linalg {
    /// The results for one matrix of each operand.
    fn compute(self, operands: &[MatRef<f64>]) -> Result<Vec<Mat<f64>>> {
        let a = operands[0];
        Ok(match self {
            Self::Solve => {
                let factors = a.partial_piv_lu();
                let is_singular = (0..a.nrows()).any(|at| factors.U()[(at, at)] == 0.0);
                ensure!(!is_singular, Value, "the matrix is singular");
                vec![factors.solve(operands[1])]
            }
            Self::Cholesky => {
                let factors = a.llt(Side::Lower).map_err(|_| error!(Value, "the matrix is not positive definite"))?;
                vec![factors.L().to_owned()]
            }
            Self::Qr => {
                let factors = a.qr();
                vec![factors.compute_thin_Q(), factors.thin_R().to_owned()]
            }
            Self::Svd => {
                ensure!(a.is_all_finite(), Value, "the matrix has elements that are not finite");
                let factors = a.thin_svd().map_err(|_| error!(Value, "the singular values do not converge"))?;
                let values = factors.S().column_vector().transpose().as_mat();
                vec![factors.U().to_owned(), values.to_owned(), factors.V().transpose().to_owned()]
            }
        })
    }

    /// The operands get one float type, and the same axes before their matrices.
    fn apply<const N: usize>(self, operands: &[&Tensor]) -> Result<[Tensor; N]> {
        let (mut batch, mut dtype) = (Sizes::new(), DType::Bool);
        for operand in operands {
            let (front, ty) = (operand.axis(-2)?.0, operand.ty()?);
            (batch, dtype) = (broadcast(&batch, &ty.shape[..front])?, promote(dtype, ty.dtype)?);
        }
        let dtype = if dtype.is_float() { dtype } else { DType::F32 };
        let aligned = |x: &&Tensor| expand(&x.cast(dtype), &[&batch[..], &x.ty()?.shape[x.rank() - 2..]].concat());
        let operands = operands.iter().map(aligned).collect::<Result<Vec<_>>>()?;
        let mut results = custom(self, &Vec::from_iter(&operands))?.into_iter();
        Ok(std::array::from_fn(|_| results.next().expect("`infer` gives so many")))
    }
}

impl Operation for Linalg {
    fn name(&self) -> &'static str {
        ["solve", "cholesky", "qr", "svd"][*self as usize]
    }

    fn infer(&self, operands: &[TensorType]) -> Result<Vec<TensorType>> {
        let TensorType { dtype, shape } = &operands[0];
        let (batch, &[rows, columns]) = shape.split_last_chunk().expect("`apply` has checked the rank");
        let (side, matrices) = (rows.min(columns), |sizes: [Dim; 2]| TensorType::new(*dtype, [batch, &sizes].concat()));
        ensure!(matches!(self, Self::Qr | Self::Svd) || rows == columns, Shape, "the matrices {shape} must be square");
        Ok(match self {
            Self::Solve => {
                let given = operands[1].shape[batch.len()];
                ensure!(given == rows, Shape, "the system has {rows} equations, but the right side {given} rows");
                vec![operands[1].clone()]
            }
            Self::Cholesky => operands.to_vec(),
            Self::Qr => [[rows, side], [side, columns]].map(matrices).into(),
            Self::Svd => [[rows, side], [1.into(), side], [side, columns]].map(matrices).into(),
        })
    }

    fn kernels(&self) -> Kernels {
        let kind = *self;
        in_doubles(move |shapes, operands| {
            let (front, mut results) = (shapes[0].len() - 2, vec![Vec::new(); 3]);
            let count = if operands[0].is_empty() { 0 } else { shapes[0][..front].iter().product() };
            for index in 0..count {
                let matrices = Vec::from_iter(shapes.iter().zip(&operands).map(|(shape, elements)| {
                    let (rows, columns) = (shape[front], shape[front + 1]);
                    MatRef::from_row_major_slice(&elements[index * rows * columns..][..rows * columns], rows, columns)
                }));
                for (elements, matrix) in results.iter_mut().zip(kind.compute(&matrices)?) {
                    elements.extend(matrix.row_iter().flat_map(|row| row.iter().copied()));
                }
            }
            Ok(results)
        })
    }

    fn gradient(&self, operands: &[Tensor], results: &[Tensor], gradients: &[Tensor]) -> Option<Vec<Tensor>> {
        let widened = |tensors: &[Tensor]| Vec::from_iter(tensors.iter().map(Tensor::widened));
        let (a, results, g) = (&operands[0].widened(), widened(results), widened(gradients));
        Some(match self {
            Self::Solve => {
                let of_right = a.t().solve(&g[0]);
                vec![-of_right.matmul(&results[0].t()), of_right]
            }
            Self::Cholesky => {
                let upper = results[0].t();
                let inner = mirrored(&upper.matmul(&g[0].tril(0))) / 2;
                vec![upper.solve(&upper.solve(&inner).t())]
            }
            Self::Qr => vec![qr_gradient(a, &results, &g)],
            Self::Svd => vec![svd_gradient(&results, &g)],
        })
    }

    fn batch(&self, operands: &[Tensor]) -> Option<Vec<Tensor>> {
        custom(*self, &Vec::from_iter(operands)).ok()
    }
}

/// The symmetric matrices that have these lower triangles.
fn mirrored(x: &Tensor) -> Tensor {
    x.tril(0) + x.tril(-1).t()
}

/// The columns beyond the first square are `q` times those of `r`.
fn qr_gradient(a: &Tensor, factors: &[Tensor], gradients: &[Tensor]) -> Tensor {
    let (q, side) = (&factors[0], factors[0].dim(-1));
    let [a, r, of_r] =
        [a, &factors[1], &gradients[1]].map(|x| [x.narrow(-1, 0, side), x.narrow(-1, side, x.dim(-1) - side)]);
    let of_q = &gradients[0] + a[1].matmul(&of_r[1].t());
    let inner = mirrored(&(r[0].matmul(&of_r[0].t()) - of_q.t().matmul(q)));
    concat(&[r[0].solve(&(of_q + q.matmul(&inner)).t()).t(), q.matmul(&of_r[1])], -1)
}

/// Where the vectors get no gradient, singular values that are equal or 0 do no harm.
fn svd_gradient(factors: &[Tensor], gradients: &[Tensor]) -> Tensor {
    let ([u, s, v], [of_u, of_s, of_v]) = ([0, 1, 2].map(|at| &factors[at]), [0, 1, 2].map(|at| &gradients[at]));
    let over = |above: Tensor, below: &Tensor| &above / where_(&above.eq(0), where_(&below.eq(0), 1, below), below);
    let (left, right) = (u.t().matmul(of_u), v.matmul(&of_v.t()));
    let turns = (&left - left.t()) * s + s.t() * (&right - right.t());
    let inner = over(turns, &(s.square() - s.t().square())) + of_s.squeeze(-2).diag_embed();
    let (outside_u, outside_v) = (over(of_u - u.matmul(&left), s), over(of_v - right.t().matmul(v), &s.t()));
    (u.matmul(&inner) + outside_u).matmul(v) + u.matmul(&outside_v)
}

#[track_caller]
fn factors<const N: usize>(kind: Linalg, x: &Tensor) -> [Tensor; N] {
    let results = operation_with(kind.name(), &[x], || kind.apply(&[x]));
    results.unwrap_or_else(|error| std::array::from_fn(|_| Tensor::failed(error.clone())))
}

impl Tensor {
    /// The `x` for which `self.matmul(x)` is `right`, which is a vector or matrices. The axes before the matrices broadcast. A
    /// singular matrix is an error.
    ///
    /// ```
    /// # use sporecast::prelude::*;
    /// let x = Tensor::from([[2.0f32, 0.0], [1.0, 1.0]]).solve(&Tensor::from([4.0f32, 5.0]));
    /// assert_eq!(x.to_vec::<f32>()?, [2.0, 3.0]);
    /// # Ok::<(), sporecast::Error>(())
    /// ```
    #[track_caller]
    pub fn solve(&self, right: &Tensor) -> Tensor {
        operation("solve", &[self, right], || {
            let solved = |right: &Tensor| Linalg::Solve.apply(&[self, right]).map(|[x]| x);
            if right.rank() == 1 { Ok(solved(&right.unsqueeze(1))?.squeeze(-1)) } else { solved(right) }
        })
    }

    /// The inverse of each matrix. A singular one is an error.
    #[doc(alias = "inv")]
    #[track_caller]
    pub fn inverse(&self) -> Tensor {
        operation("inverse", &[self], || Ok(self.solve(&(self.zeros_shaped(self.dim(-2)) + 1).diag_embed())))
    }

    /// The lower triangular `l` for which `l · lᵀ` is this symmetric matrix, of which only the lower triangle is read. One that
    /// is not positive definite is an error.
    #[track_caller]
    pub fn cholesky(&self) -> Tensor {
        let [lower] = factors(Linalg::Cholesky, self);
        lower
    }

    /// `q`, with orthonormal columns, and the upper triangular `r`, whose product is this matrix. Their common side is its
    /// shorter one.
    #[track_caller]
    pub fn qr(&self) -> (Tensor, Tensor) {
        factors(Linalg::Qr, self).into()
    }

    /// `u`, the singular values `s` in descending order, and `vᵀ`, for which `u · diag(s) · vᵀ` is this matrix. There are as many
    /// values as its shorter side has elements.
    #[track_caller]
    pub fn svd(&self) -> (Tensor, Tensor, Tensor) {
        let [u, s, v] = factors(Linalg::Svd, self);
        (u, s.squeeze(-2), v)
    }
}
