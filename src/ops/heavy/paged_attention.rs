//! Causal attention over a pool of pages, for serving.

use super::{elements, sizeless};
use crate::backend::host_kernels;
use crate::dtype::{DType, Number};
use crate::error::{Result, ensure, error};
use crate::ir::{Attribute, Attributes, Precision, Signature, Type, Types};
use crate::shape::guards::{all_equal, example};
use crate::shape::{AxisList, Size};
use crate::tensor::Tensor;
use crate::tensor::heavy::{Batch, Definition, GradientStep, Gradients};

/// It gives the mixed values, in the shape of the queries. Its operands are:
///
/// 1. The queries, `f32 [tokens, heads, features]`. The tokens of a sequence follow one another.
/// 2. Their keys and then their values, `[tokens, 2 * key_heads, features]`, in the pool's type.
/// 3. The pool, `[pages * 2 * key_heads * page_len, features]`: for each page and each of those heads, a row for each position.
/// 4. An `i64` list of pages.
/// 5. For each token, three `i64`s: where the pages of its sequence start in the list, its position, and how many of the sequence's
///    positions are in the pool. The others are among the tokens.
#[derive(Clone, Copy)]
pub(crate) struct PagedAttention {
    pub scale: f64,
    /// The most keys that a query sees.
    pub window: u64,
    pub page_len: usize,
}

impl Signature for PagedAttention {
    host_kernels!(&PAGED_ATTENTION);
    sizeless!();

    fn name(&self) -> &'static str {
        "paged_attention"
    }

    fn attributes(&self) -> Attributes {
        let (scale, page_len) = (Attribute::Number(Number::Float(self.scale)), Attribute::Count(self.page_len as u64));
        [("scale", scale), ("window", Attribute::Count(self.window)), ("page_len", page_len)].into()
    }

    fn infer(&self, operands: &[&Type], _: Precision) -> Result<Types> {
        let [queries, new, pool, list, places] = operands[..] else { unreachable!("it has five operands") };
        let misfit = || error!(Shape, "the queries {queries} and the keys and values {new} do not fit the cache");
        let ([tokens, heads, features], [rows, both, width]) = (&queries.shape[..], &new.shape[..]) else {
            return Err(misfit());
        };
        let key_heads = both.constant().zip(heads.constant()).filter(|(both, _)| *both >= 2 && both % 2 == 0);
        let fits = key_heads.is_some_and(|(both, heads)| heads % (both / 2) == 0)
            && all_equal(&[rows.clone(), width.clone()], &[tokens.clone(), features.clone()])
            && all_equal(&pool.shape[1..], std::slice::from_ref(features))
            && example(&pool.shape[0]) % (example(both) * self.page_len as i64) == 0
            && all_equal(&places.shape, &[tokens.clone(), Size::Const(3)]);
        fits.then_some(()).ok_or_else(misfit)?;
        let types = [queries.dtype, new.dtype, list.dtype, places.dtype];
        ensure!(
            types == [DType::F32, pool.dtype, DType::I64, DType::I64] && list.rank() == 1,
            DType,
            "it is not defined for {types:?}"
        );
        Ok([queries.clone()].into())
    }

    /// The lengths of the sequences are data, so this counts one key for each query.
    fn flops(&self, _: &[AxisList], results: &[AxisList]) -> u64 {
        4 * elements(&results[0])
    }

    fn has_fixed_types(&self) -> bool {
        true
    }

    fn needs_row_major(&self, position: usize) -> bool {
        position > 0
    }
}

/// Every back end has a kernel for it.
impl Definition for PagedAttention {
    fn decompose(&self, _: &[Tensor]) -> Result<Option<Vec<Tensor>>> {
        Ok(None)
    }

    fn gradient(&self, _: &GradientStep) -> Result<Option<Gradients>> {
        Err(error!(Gradient, "no gradient passes through a paged cache; train on `Batch::new`"))
    }

    fn batch(&self, _: &Batch) -> Result<Option<Vec<Tensor>>> {
        Ok(None)
    }
}
