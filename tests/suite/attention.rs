//! Attention under large masks and with dropout, against the same written out, and the positions of a cache.

use crate::support::*;
use ops::AttentionOptions;
use sporecast::prelude::*;

/// Queries, keys and values.
fn operands(queries: usize, keys: usize) -> [Tensor; 3] {
    Generator::new(3).draw(|| [queries, keys, keys].map(|len| Tensor::randn([2, 3, len, 4])))
}

/// The result, and the gradients of the operands.
fn with_gradients(operands: &[Tensor; 3], attend: impl Fn(&[Tensor]) -> Tensor) -> Result<Vec<Tensor>> {
    let mut result = None;
    let (_, _, gradients) =
        value_and_grad_at(&(), &operands.each_ref(), |operands| result.insert(attend(operands)).sin().sum_all())?;
    Ok(result.into_iter().chain(gradients).collect())
}

fn written_out(operands: &[Tensor], mask: &Tensor, dropout: f64) -> Tensor {
    ops::dropout(&(operands[0].matmul(&operands[1].t()) * 0.5 + mask).softmax(-1), dropout).matmul(&operands[2])
}

#[test]
fn a_row_that_a_large_number_masks_has_the_gradient_of_even_weights() {
    let [query, key, value] = operands(3, 4);
    let mask = floats(&[0.0, -1e9, 0.0]).unsqueeze(1);
    let row_sum = |value: &Tensor| {
        ops::attention(&query, &key, value, &AttentionOptions::new().mask(&mask)).select(2, 1).sum_all()
    };
    for gradient in both_ways(&value, |value| grad(value, row_sum)) {
        assert_each(&gradient, &[0.25; 96], 1e-5);
    }
    for (queries, keys, size) in [(2, 5, -1e9), (5, 70, f32::MIN), (40, 9, 1e12), (3, 3, -1e30)] {
        let mask = Tensor::arange(queries).remainder(2).unsqueeze(1) * size;
        let (operands, options) = (operands(queries, keys), AttentionOptions::new().mask(&mask));
        let expected = with_gradients(&operands, |x| written_out(x, &mask, 0.0)).unwrap();
        let fused = |(operands, mask): &([Tensor; 3], Tensor)| {
            with_gradients(operands, |x| ops::attention(&x[0], &x[1], &x[2], &options.clone().mask(mask)))
        };
        for results in both_ways(&(operands, mask.clone()), fused) {
            results
                .iter()
                .zip(&expected)
                .for_each(|(actual, expected)| assert_close(actual, expected, 1e-4, &size.to_string()));
        }
    }
}

#[test]
fn dropout_inside_attention_is_dropout_of_the_weights() {
    for (queries, keys, is_causal, p) in
        [(1, 7, false, 0.3), (37, 131, true, 0.1), (70, 64, false, 0.5), (5, 5, true, 1.0)]
    {
        let last_seen =
            Tensor::arange(queries).unsqueeze(1) + if is_causal { keys as i64 - queries as i64 } else { 999 };
        let bias = counting([queries, keys]).cos();
        let mask = bias.masked_fill(&Tensor::arange(keys).gt(last_seen), f64::NEG_INFINITY);
        let operands = operands(queries, keys);
        let expected = Generator::new(8).draw(|| with_gradients(&operands, |x| written_out(x, &mask, p))).unwrap();
        for is_compiled in [false, true] {
            let fused =
                maybe_compiled(is_compiled, |(operands, bias, generator): &([Tensor; 3], Tensor, Generator)| {
                    let options = AttentionOptions::new().mask(bias).causal(is_causal).dropout(p);
                    generator.draw(|| with_gradients(operands, |x| ops::attention(&x[0], &x[1], &x[2], &options)))
                });
            let results = fused(&(operands.clone(), bias.clone(), Generator::new(8)));
            results
                .iter()
                .zip(&expected)
                .for_each(|(actual, expected)| assert_close(actual, expected, 1e-4, &format!("{queries} by {keys}")));
        }
    }
}

#[test]
fn attention_with_dropout_is_batched_differentiated_twice_and_exported() -> Result<()> {
    let ([x, ..], zero) = (operands(5, 5), Tensor::zeros([]));
    let fused = |x: &Tensor| ops::attention(x, x, x, &AttentionOptions::new().dropout(0.4));
    let plain = |x: &Tensor| written_out(&[x.clone(), x.clone(), x.clone()], &zero, 0.4);
    let [actual, expected] = [&fused as &dyn Fn(&Tensor) -> Tensor, &plain].map(|attend| {
        let second =
            |x: &Tensor| grad(x, |x| grad(x, |x| attend(x).square().sum_all()).map(|slope| slope.sin().sum_all()));
        Generator::new(2).draw(|| [vmap(&x, |x| attend(&x)), second(&x).into()])
    });
    actual.iter().zip(&expected).for_each(|(actual, expected)| assert_close(actual, expected, 1e-3, "transformed"));

    let (layer, folder) = (nn::MultiheadAttention::new(4, 2).dropout(0.4), tempfile::tempdir().unwrap());
    layer.set_train(true);
    let (x, path) = (x.select(0, 0), folder.path().join("layer.sporecast"));
    io::export(&layer, &x, &path)?;
    let graph = io::load(&path)?;
    assert_close(
        &Generator::new(1).draw(|| graph.call(&x)),
        &Generator::new(1).draw(|| layer.call(&x)),
        1e-5,
        "loaded",
    );
    Ok(())
}

#[test]
fn positions_go_on_after_a_cache_is_sliced() {
    const WINDOW: i64 = 3;
    let layer = nn::MultiheadAttention::new(8, 2).causal(true).rotary(nn::Rotary::new().base(10.0));
    let x = Generator::new(1).draw(|| Tensor::randn([1, 9, 8]) * 3);
    let is_near = (Tensor::arange(9).unsqueeze(1) - Tensor::arange(9)).le(WINDOW);
    let expected = layer.attend(&x, &x, &x, Some(&is_near));
    for is_compiled in [false, true] {
        let step = maybe_compiled(is_compiled, |(x, cache): &(Tensor, nn::KvCache)| {
            let (y, cache) = layer.attend_cached(x, cache);
            Ok((y, cache.slice(-WINDOW..)))
        });
        let mut cache = layer.new_cache(1);
        for position in 0..9 {
            let y;
            (y, cache) = step(&(x.narrow(1, position, 1), cache));
            assert_close(&y, &expected.narrow(1, position, 1), 1e-4, &format!("position {position}"));
        }
        let kept = cache.index_select(&integers(&[0])).cast(DType::F32);
        assert_values(&kept.next_positions(2), &[9.0, 10.0]);
        // Taking the last tokens back takes their positions back.
        assert_values(&kept.slice(..-1).next_positions(1), &[8.0]);
        assert_values(&kept.slice(1..2).next_positions(1), &[8.0]);
    }
}
