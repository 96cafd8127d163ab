//! What the layers do that MindSpore's reference nets do not show.

use crate::support::*;
use sporecast::prelude::*;

#[test]
fn weights_start_as_in_mindspore() {
    set_seed(2);
    let (dense, conv) = (nn::Dense::new(100, 400), nn::Conv2d::new(8, 400, 5).groups(2).has_bias(true));
    assert_eq!(conv.weight.value().shape().to_vec(), [400, 4, 5, 5]);
    for parameter in (dense, conv).get_parameters() {
        assert_near(
            &values(&ops::stack(&[parameter.value().min_all(), parameter.value().max_all()], 0)),
            &[-0.1, 0.1],
            0.03,
            "bounds",
        );
    }
    assert_near(&values(&nn::Embedding::new(200, 200).embedding_table.value().std_all(0)), &[0.01], 0.02, "deviation");
}

#[test]
fn batch_norm_uses_the_batch_and_moves_its_statistics_only_while_training() {
    #[jit]
    fn normalized(norm: &nn::BatchNorm, x: &Tensor) -> Tensor {
        norm.call(x)
    }
    for call in [normalized, nn::BatchNorm::call] {
        let (norm, x) = (nn::BatchNorm::new(1).epsilon(0.0), floats(&[1.0, 5.0]).reshape([2, 1]));
        let statistics = || ops::concat(&[norm.moving_mean.value(), norm.moving_variance.value()], 0);
        assert_values(&call(&norm, &x), &[1.0, 5.0]);
        norm.set_train(true);
        assert_values(&grad(&x, |x| call(&norm, x).sum_all()).unwrap(), &[0.0, 0.0]);
        assert_values(&statistics(), &[0.3, 1.7]);
        assert_values(&call(&norm, &x), &[-1.0, 1.0]);
        (0..2).for_each(|rows| call(&norm, &x.slice(0, ..rows)).check().unwrap());
        assert_values(&statistics(), &[0.57, 2.33]);
    }
}

#[test]
fn multihead_attention_follows_its_definition() {
    set_seed(6);
    let layer = nn::MultiheadAttention::new(6, 2).dropout(0.5);
    layer.trainable_params().iter().for_each(|p| p.assign(&(p.value().randn_like() * 0.5)).unwrap());
    let (x, memory, visible) = (Tensor::randn([2, 3, 6]), Tensor::randn([2, 4, 6]), Tensor::arange(4).ne(1));
    let by_hand = |memory: &Tensor, visible: &Tensor| {
        let head = |head: usize| {
            let project = |x: &Tensor, part: usize| {
                let rows = |p: &Parameter| p.value().narrow(0, 6 * part + 3 * head, 3);
                x.matmul(&rows(&layer.in_proj_weight).t()) + rows(layer.in_proj_bias.as_ref().unwrap())
            };
            let weights = (project(&x, 0).matmul(&project(memory, 1).t()) / 3f64.sqrt()).exp() * visible;
            (&weights / weights.sum_keepdim(-1)).matmul(&project(memory, 2))
        };
        layer.out_proj.call(&ops::concat(&[head(0), head(1)], -1))
    };
    assert_close(&layer.attend(&x, &memory, &memory, Some(&visible)), &by_hand(&memory, &visible), 1e-5, "masked");
    let (causal, earlier) = (layer.clone().causal(true), Tensor::arange(3).unsqueeze(1).ge(Tensor::arange(3)));
    assert_close(&causal.call(&x), &by_hand(&x, &earlier), 1e-5, "causal");
    assert_close(&causal.call(&x.select(0, 1)), &by_hand(&x, &earlier).select(0, 1), 1e-5, "without a batch");
    let evaluated = causal.call(&x);
    causal.set_train(true);
    assert!(values(&(causal.call(&x) - evaluated).abs().max_all())[0] > 0.1, "dropout acts while training");
}

#[test]
fn a_transformer_takes_any_batch_and_length_with_one_trace() {
    #[jit]
    fn language_loss(
        net: &(nn::Embedding, nn::MultiheadAttention, nn::LayerNorm, nn::Dense),
        ids: &Tensor,
    ) -> Result<(Tensor, Gradients)> {
        value_and_grad(net, || {
            let x = net.0.call(ids) * 100 + net.0.call(&Tensor::arange(ids.dim(1)));
            ops::cross_entropy_per_item(&net.3.call(&net.2.call(&(net.1.call(&x) + x))), ids).sum_all()
        })
    }
    let net = (
        nn::Embedding::new(9, 8),
        nn::MultiheadAttention::new(8, 2).causal(true),
        nn::LayerNorm::new(8),
        nn::Dense::new(8, 9),
    );
    for shape in [[1, 1], [1, 5], [3, 1], [0, 4], [2, 0], [8, 8], [2, 9]] {
        let (loss, _) = language_loss(&net, &Tensor::randint(0, 9, shape)).unwrap();
        assert_eq!(loss.item::<f32>().unwrap() > 0.0, !shape.contains(&0));
    }
    assert_eq!(report("language_loss").traces, 1);
}

#[test]
fn generating_with_a_cache_equals_the_whole_sequence_in_one_trace() {
    #[jit]
    fn next_positions(layer: &nn::TransformerEncoderLayer, x: &Tensor, cache: &nn::KvCache) -> (Tensor, nn::KvCache) {
        layer.encode_cached(x, cache)
    }
    let layer = nn::TransformerEncoderLayer::new(8, 2, 8).causal(true).rotary(nn::Rotary::new());
    let x = Tensor::randn([2, 24, 8]);
    for step in [next_positions, nn::TransformerEncoderLayer::encode_cached] {
        let (mut caches, mut outputs) = (vec![layer.self_attn.new_cache(2)], Vec::new());
        for part in x.split(1, [[3].as_slice(), &[1; 19], &[2]].concat()) {
            let (output, cache) = step(&layer, &part, &caches[outputs.len()]);
            // Another continuation of the same past must not disturb this one.
            step(&layer, &-part, &caches[outputs.len()]).0.check().unwrap();
            outputs.push(output);
            caches.push(cache);
        }
        assert_close(&ops::concat(&outputs, 1), &layer.call(&x), 1e-5, "the outputs");
        assert_close(&caches[21].slice(..4).keys(), &caches[2].keys(), 0.0, "an earlier cache");
    }
    assert!(report("next_positions").traces <= 2, "{}", report("next_positions"));
    assert_fails(
        &layer.encode_cached(&x, &layer.self_attn.new_cache(3)).0,
        sporecast::ErrorKind::Shape,
        "the cache takes [3, 2,",
    );
}

#[test]
fn initialisers_have_their_deviations() {
    use nn::{Fan, Init::*};
    set_seed(3);
    // The fans are 100 and 400.
    for (init, deviation) in [
        (TruncatedNormal(1.0), 0.8796),
        (XavierUniform(2.0), 2.0 / 250f64.sqrt()),
        (XavierNormal(1.0), 1.0 / 250f64.sqrt()),
        (HeUniform(Fan::In), 0.02f64.sqrt()),
        (HeNormal(Fan::Out), 0.005f64.sqrt()),
        (VarianceScaling(4.0, Fan::In), 0.2),
    ] {
        assert_near(
            &values(&(nn::initializer(init, [100, 25, 4]).std_all(0) / deviation)),
            &[1.0],
            0.03,
            &format!("{init:?}"),
        );
    }
    let tall = nn::initializer(Orthogonal(2.0), [9, 2, 2]).flatten(1, 2);
    assert_close(&tall.t().matmul(&tall), &(Tensor::eye(4) * 4), 1e-5, "orthogonal");
    let (copying, x) = (nn::Conv1d::new(2, 2, 3).weight_init(Identity), Tensor::randn([1, 2, 5]));
    assert_close(&copying.call(&x), &x, 1e-6, "identity");
    assert_values(&nn::initializer(Sparse { sparsity: 0.25, sigma: 1.0 }, [10, 3]).eq(0).sum(0), &[3.0; 3]);
}

#[test]
fn weights_cost_nothing_until_used_and_do_not_depend_on_when_that_is() {
    let huge = nn::Dense::new(1 << 18, 1 << 17);
    assert_eq!(huge.summary().trainable, (1 << 35) + (1 << 17));
    let drawn = |is_early: bool| {
        set_seed(8);
        let dense = nn::Dense::new(3, 2);
        is_early.then(|| dense.weight.value().check());
        let later = values(&Tensor::rand([2]));
        (std::thread::spawn(move || values(&dense.weight.value())).join().unwrap(), later)
    };
    assert_eq!(drawn(true), drawn(false));
}

#[test]
fn an_lstm_whose_steps_are_one_operation_agrees_with_one_that_scans() -> Result<()> {
    #[jit]
    fn lstm_gradients(lstm: &nn::LSTM, x: &Tensor, lengths: Option<&Tensor>) -> Result<Vec<Tensor>> {
        let loss = |x: &Tensor| {
            let (outputs, (hidden, cell)) = lstm.run(x, None, lengths);
            outputs.sin().sum_all() + hidden.square().sum_all() + cell.cos().sum_all()
        };
        let (value, gradients, of_inputs) = value_and_grad_at(lstm, &[x], |x| loss(&x[0]))?;
        let slope = |x: &Tensor| {
            value_and_grad_at(&(), &[x], |x| loss(&x[0])).map(|(_, _, gradients)| gradients[0].square().sum_all())
        };
        let (_, _, second) = value_and_grad_at(&(), &[x], |x| slope(&x[0]))?;
        Ok(gradients
            .iter()
            .map(|(_, gradient)| gradient.clone())
            .chain([value])
            .chain(of_inputs)
            .chain(second)
            .collect())
    }
    if Tensor::zeros([]).device() != Device::CPU {
        return Ok(()); // Only the CPU has that operation.
    }
    set_seed(2);
    let lstm = nn::LSTM::new(5, 19).num_layers(2).bidirectional(true);
    for size in [1, 4] {
        // With lengths it scans.
        let (x, lengths) = (Tensor::randn([size, size, 5]), integers(&vec![size as i64; size]));
        for (fused, scanned) in lstm_gradients(&lstm, &x, None)?.iter().zip(lstm_gradients(&lstm, &x, Some(&lengths))?)
        {
            assert_close(fused, &scanned, 2e-5, "an LSTM");
        }
    }
    Ok(())
}
