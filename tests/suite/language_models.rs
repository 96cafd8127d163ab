//! The layers of language models, against Transformers and against attention written out.

use crate::llama::Llama;
use crate::support::*;
use sporecast::ErrorKind;
use sporecast::ops::AttentionOptions;
use sporecast::prelude::*;
use std::collections::BTreeMap;

/// A small model in `dtype`, and the tensors that Transformers has computed with it.
pub fn small(family: &str, dtype: DType) -> Result<(Llama, BTreeMap<String, Tensor>)> {
    let mut weights = io::Weights::open(format!("tests/data/llm/{family}.safetensors"))?;
    let results =
        ["tokens", "logits", "positions", "moved_logits"].map(|name| weights.tensors.remove_entry(name).unwrap());
    let model = Llama::from_hugging_face(&serde_json::from_str(&weights.texts["config"]).unwrap(), weights)?;
    if dtype.is_quantized() { model.quantize(dtype).map(drop) } else { model.cast(dtype) }?;
    Ok((model, results.into()))
}

fn check_logits(model: &Llama, results: &BTreeMap<String, Tensor>, case: &str) -> Result<()> {
    // The model rounds its activations to the 8 bits of `bf16` weights, and Transformers has computed in `f32`.
    let rounds = model.get_parameters().iter().any(|parameter| parameter.value().dtype() == DType::BF16);
    let [tolerance, with_cache] = if rounds { [3e-2; 2] } else { [2e-5, 3e-5] };
    let (whole, wanted) = (nn::Batch::new(&results["tokens"]), &results["logits"]);
    for logits in both_ways(&whole, |batch| Ok(model.logits(&model.features(batch)))) {
        assert_close(&logits, wanted, tolerance, case);
    }
    assert_close(&model.call(&whole.with_positions(&results["positions"])), &results["moved_logits"], tolerance, case);

    let (mut cache, tokens) =
        (model.new_cache(64).dtype(DType::F32), results["tokens"].cast(DType::U32).to_vec::<u32>()?);
    let sequence = cache.join();
    for part in [0..7, 7..8, 8..9, 9..31, 31..32, 32..33, 33..37] {
        let logits = cache.step(&[(sequence, &tokens[part.clone()])], |batch| model.call(batch))?;
        assert_close(&logits, &wanted.select(1, part.end - 1), with_cache, &format!("{case}, {part:?}"));
    }
    Ok(())
}

pub fn check_families() -> Result<()> {
    for (family, dtype) in [
        ("llama", DType::F32),
        ("mistral", DType::F32),
        ("mistral", DType::BF16),
        ("qwen2", DType::F16),
        ("qwen3", DType::F32),
    ] {
        let (model, results) = small(family, dtype)?;
        check_logits(&model, &results, family)?;
    }
    Ok(())
}

#[test]
fn four_families_give_transformers_logits_with_and_without_a_cache() -> Result<()> {
    check_families()
}

#[test]
fn a_gguf_file_gives_the_same_logits() -> Result<()> {
    let model = Llama::from_gguf(io::Weights::open("tests/data/llm/llama.gguf")?)?;
    model.cast(DType::F32)?;
    check_logits(&model, &small("llama", DType::F32)?.1, "GGUF")
}

#[test]
fn the_kernels_of_narrower_instruction_sets_agree() {
    for level in ["portable", "avx2"] {
        in_own_process(&[("SPORECAST_SIMD", level), ("SPORECAST_DEVICE", "cpu")], || {
            crate::quantized::check_kernels()
                .and_then(|()| check_families())
                .and_then(|()| crate::paged_cache::check_invariance())
                .unwrap();
        });
        if is_own_process() {
            break;
        }
    }
}

#[test]
fn windows_and_grouped_keys_equal_a_mask_and_copied_heads_with_their_gradients() {
    let sizes = [[6, 2, 9, 9, 4], [4, 1, 3, 20, 7], [2, 2, 150, 150, 1], [3, 1, 100, 230, 70], [2, 1, 5, 5, 99]];
    for [heads, key_heads, queries, keys, window] in sizes.into_iter().take(cases(50) as usize) {
        let inputs = [[heads, queries], [key_heads, keys], [key_heads, keys]]
            .map(|[heads, len]| Tensor::randn([2, heads, len, 8]));
        let (lead, factors) = ((keys - queries) as i64, Tensor::randn([2, heads, queries, 8]));
        let seen = Tensor::ones([queries, keys]).tril(lead).triu(lead + 1 - window as i64);
        let written_out = |[q, k, v]: &[Tensor; 3]| {
            let [k, v] = [k, v].map(|x| x.repeat_interleave(1, heads / key_heads));
            (q.matmul(&k.t()) / 8f64.sqrt() + seen.log()).softmax(-1).matmul(&v)
        };
        let fused = |[q, k, v]: &[Tensor; 3]| {
            ops::attention(q, k, v, &AttentionOptions::new().window(window).grouped_keys(true))
        };
        let results = |inputs: &[Tensor; 3], attend: &dyn Fn(&[Tensor; 3]) -> Tensor| {
            Ok((attend(inputs), vjp(inputs, attend)?.1.call(&factors)?))
        };
        let (wanted, gradients) = results(&inputs, &written_out).unwrap();
        for (mixed, actual) in both_ways(&inputs, |inputs| results(inputs, &fused)) {
            assert_close(&mixed, &wanted, 1e-5, "the result");
            actual
                .iter()
                .zip(&gradients)
                .for_each(|(gradient, wanted)| assert_within(&values(gradient), &values(wanted), 1e-4, "a gradient"));
        }
    }
}

#[test]
fn a_whole_model_has_the_gradient_of_its_finite_differences() -> Result<()> {
    let (model, results) = small("qwen2", DType::F32)?;
    let (batch, bias) =
        (nn::Batch::new(&results["tokens"].narrow(1, 0, 6)), model.layers[0].self_attn.k_proj.bias.clone().unwrap());
    let loss = || ops::cross_entropy(&model.call(&batch), &integers(&[3]));
    let gradient = values(value_and_grad(&bias, loss)?.1.get(&bias).unwrap());
    assert_within(
        &gradient,
        &finite_differences(&bias.value(), |moved| bias.assign(moved).map(|()| loss()).into()),
        1e-3,
        "the bias",
    );
    Ok(())
}

#[test]
fn wrong_settings_are_named() {
    let (x, keys) = (Tensor::ones([3, 2, 4]), Tensor::ones([2, 2, 4]));
    assert_fails(
        &ops::attention(&x, &keys, &keys, &AttentionOptions::new().grouped_keys(true)),
        ErrorKind::Shape,
        "do not divide",
    );
    assert_fails(&ops::attention(&x, &x, &x, &AttentionOptions::new().window(0)), ErrorKind::Value, "at least one key");
    assert_fails(
        &nn::Rotary::new().scaling(nn::RotaryScaling::Linear { factor: 0.0 }).apply(&x, 0),
        ErrorKind::Value,
        "above 0",
    );
    assert_fails(&nn::GroupedQueryAttention::new(8, 3, 2, 4).q_proj.weight.value(), ErrorKind::Value, "2 groups");
}
