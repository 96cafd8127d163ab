//! ONNX's `TfIdfVectorizer`, for integers.

use super::call::{Call, operators};
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::ops::{self, Kernels, Operation, TensorType};
use crate::tensor::Tensor;
use rustc_hash::FxHashMap;
use std::sync::Arc;

/// A length, and the n-grams of that length with their positions in the result.
type Pool = (usize, FxHashMap<Vec<i64>, usize>);

/// Counts, in each row, how often each of some n-grams occurs with its items up to so far apart.
#[derive(PartialEq)]
struct Counts {
    pools: Arc<Vec<Pool>>,
    count: usize,
    max_step: usize,
}

impl Operation for Counts {
    fn name(&self) -> &'static str {
        "count_ngrams"
    }

    fn infer(&self, operands: &[TensorType]) -> Result<Vec<TensorType>> {
        Ok(vec![TensorType::new(DType::I64, (operands[0].shape[0], self.count))])
    }

    fn kernels(&self) -> Kernels {
        let (pools, count, max_step) = (self.pools.clone(), self.count, self.max_step);
        Kernels::new().host(&[DType::I64], move |operands, results| {
            let rows = operands[0].elements::<i64>()?.chunks(operands[0].shape()[1].max(1));
            for (row, counts) in rows.zip(results[0].elements_mut::<i64>()?.chunks_mut(count.max(1))) {
                for (len, pool) in pools.iter() {
                    for step in 1..=if *len == 1 { 1 } else { max_step.min(row.len()) } {
                        let grams = row
                            .windows((len - 1) * step + 1)
                            .map(|span| Vec::from_iter(span.iter().copied().step_by(step)));
                        grams.filter_map(|gram| pool.get(&gram)).for_each(|&at| counts[at] += 1);
                    }
                }
            }
            Ok(())
        })
    }
}

fn vectorize(call: &Call) -> Result<Tensor> {
    let (x, [items, starts, places]) =
        (call.x(0)?, ["pool_int64s", "ngram_counts", "ngram_indexes"].map(|name| call.list(name).unwrap_or_default()));
    ensure!(matches!(x.rank(), 1 | 2), Shape, "it takes a vector or a matrix, not {}", x.shape());
    let (lengths, mut pools, mut count) =
        (call.count("min_gram_length")?..=call.count("max_gram_length")?, Vec::new(), 0);
    for (len, &start) in (1..).zip(starts) {
        let pool = items.get(start as usize..starts.get(len).map_or(items.len(), |&end| end as usize));
        let grams = pool.ok_or_else(|| error!(Format, "its `ngram_counts` do not fit its pool"))?.chunks_exact(len);
        pools.extend(lengths.contains(&len).then(|| (len, grams.clone().map(<[_]>::to_vec).zip(count..).collect())));
        count += grams.len();
    }
    let counts = Counts {
        pools: pools.into(),
        count,
        max_step: (call.int("max_skip_count", 0).max(0) as usize).saturating_add(1),
    };
    let counts = ops::custom(counts, &[&ops::positions(&x)?.unsqueeze(0).flatten(0, -2)])?.remove(0).cast(DType::F32);
    let width = places.iter().max().map_or(0, |last| last.saturating_add(1));
    let counts =
        counts.zeros_shaped((counts.dim(0), width)).index_add(1, &Tensor::from(places).to(call.device), &counts);
    let (mode, weights) = (call.choice("mode", &["TF", "IDF", "TFIDF"])?, call.floats(usize::MAX, "weights")?);
    let counts = if mode == "IDF" { counts.minimum(1) } else { counts };
    let weighted =
        if mode == "TF" || weights.is_empty() { counts } else { counts * Tensor::from(weights).to(call.device) };
    Ok(if x.rank() == 1 { weighted.squeeze(0) } else { weighted })
}

operators! {
    |c| one {
        "TfIdfVectorizer" => vectorize(c)?,
    }
    many {}
}
