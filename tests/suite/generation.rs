//! Sampling against Transformers' probabilities, and the engine against requests served alone.

use crate::language_models::small;
use crate::llama::Llama;
use crate::paged_cache::tokens;
use crate::support::*;
use sporecast::ErrorKind;
use sporecast::llm::{Engine, Finish, Request, Sampler};
use sporecast::prelude::*;
use std::collections::BTreeMap;

#[test]
fn tokens_are_drawn_with_transformers_probabilities() -> Result<()> {
    const DRAWS: usize = 20_000;
    let (results, new) = (io::load_checkpoint("tests/data/llm/results.safetensors")?, || Sampler::new().seed(3));
    let samplers = [
        ("penalty", new().repetition_penalty(1.8)),
        ("temperature", new().temperature(1.7)),
        ("top_k", new().top_k(7)),
        ("top_p", new().top_p(0.85)),
        ("min_p", new().min_p(0.2)),
        ("all", new().repetition_penalty(1.8).temperature(1.7).top_k(7).top_p(0.85).min_p(0.2)),
    ];
    for (name, mut sampler) in samplers {
        let (mut counts, logits) = ([0.0; 12], results["logits"].to(Device::CPU));
        (0..DRAWS)
            .try_for_each(|_| sampler.sample(&logits, &[0, 3, 3, 7, 9]).map(|token| counts[token as usize] += 1.0))?;
        for (count, wanted) in counts.into_iter().zip(values(&results[name])) {
            let mean = wanted * DRAWS as f64;
            assert!((count - mean).abs() <= 4.5 * mean.sqrt(), "{name}: {count} for {mean}");
        }
    }
    Ok(())
}

#[test]
fn a_seed_decides_the_draws() {
    let draws =
        |mut sampler: Sampler| Vec::from_iter((0..20).map(|_| sampler.sample(&Tensor::zeros([50]), &[]).unwrap()));
    assert_eq!(draws(Sampler::new().seed(1)), draws(Sampler::new().seed(1)));
    assert_ne!(draws(Sampler::new().seed(1)), draws(Sampler::new().seed(2)));
    let [first, second] = [(); 2].map(|()| {
        set_seed(5);
        [draws(Sampler::new()), draws(Sampler::new())]
    });
    assert!(first == second && first[0] != first[1]);
}

#[test]
fn extreme_settings_take_the_likeliest_token_and_wrong_ones_are_named() {
    let (logits, new) = (floats(&[1.0, f32::NEG_INFINITY, 3.0, 2.9]), Sampler::new);
    for mut sampler in
        [Sampler::greedy(), new().temperature(1e-300), new().top_k(1), new().top_p(0.0), new().min_p(1.0)]
    {
        assert!((0..30).all(|_| sampler.sample(&logits, &[77]).unwrap() == 2), "{sampler:?}");
    }
    for (mut sampler, logits, words) in [
        (new().temperature(-1.0), logits.clone(), "temperature"),
        (new().top_p(1.5), logits.clone(), "top-p"),
        (new().repetition_penalty(0.0), logits, "penalty"),
        (Sampler::greedy(), floats(&[1.0, f32::NAN]), "NaN"),
        (new(), floats(&[f32::NEG_INFINITY]), "no token is possible"),
    ] {
        assert_error(&sampler.sample(&logits, &[]).unwrap_err(), ErrorKind::Value, words);
    }
}

/// Submits a request before each step, and gives the tokens and the end of each.
fn serve(mut engine: Engine<Llama>, requests: &[Request]) -> Result<Vec<(Vec<u32>, Option<Finish>)>> {
    let (mut waiting, mut replies) = (requests.iter(), BTreeMap::<_, (Vec<u32>, _)>::new());
    while waiting.len() > 0 || !engine.is_idle() {
        waiting.next().map(|request| engine.submit(request.clone())).transpose()?;
        for progress in engine.step() {
            let (tokens, finish) = replies.entry(progress.request).or_default();
            tokens.extend(progress.token);
            assert_eq!(std::mem::replace(finish, progress.finish), None);
        }
    }
    Ok(replies.into_values().collect())
}

fn engine(positions: usize) -> Result<Engine<Llama>> {
    let (model, _) = small("llama", DType::F32)?;
    let cache = model.new_cache(positions).dtype(DType::F32);
    Ok(Engine::new(model, cache))
}

#[test]
fn requests_get_what_they_would_alone_however_small_the_cache() -> Result<()> {
    let sampler = |seed| {
        if seed % 2 == 0 { Sampler::greedy() } else { Sampler::new().top_k(5).repetition_penalty(1.2).seed(seed) }
    };
    let request =
        |index: usize| Request::new(tokens(index, [3, 30, 14, 1, 25, 9][index]), 20).sampler(sampler(index as u64));
    let (requests, folder) =
        (Vec::from_iter((0..cases(75).min(6) as usize).map(request)), tempfile::tempdir().unwrap());
    let wanted = serve(engine(16 * 4)?.infer_boost(false), &requests)?;
    assert!(wanted.iter().all(|(tokens, finish)| (tokens.len(), *finish) == (20, Some(Finish::Length))));
    for (positions, step_tokens, swap) in [
        (400, 128, nn::Swap::Host),
        (64, 7, nn::Swap::Host),
        (80, 128, nn::Swap::Disk(folder.path().into())),
        (64, 128, nn::Swap::Disk("/no/such/folder".into())),
    ] {
        assert_eq!(serve(engine(positions)?.step_tokens(step_tokens).swap(swap), &requests)?, wanted, "{positions}");
    }
    Ok(())
}

#[test]
fn a_request_ends_at_a_stop_token_the_end_of_the_cache_or_its_own_error() -> Result<()> {
    let (plain, _) = serve(engine(32)?, &[Request::new([1, 2], 10)])?.remove(0);
    let stop = plain.iter().position(|token| *token == plain[4]).unwrap();
    let requests =
        [Request::new([1, 2], 10).stop_tokens([plain[4]]), Request::new([1, 40], 5), Request::new([1, 2], usize::MAX)];
    let replies = serve(engine(32)?, &requests)?;
    assert_eq!(replies[..2], [(plain[..=stop].into(), Some(Finish::Stop)), (vec![], Some(Finish::Failed))]);
    assert_eq!((&replies[2].0[..10], replies[2].0.len(), replies[2].1), (&plain[..], 31, Some(Finish::Length)));

    let mut engine = engine(32)?;
    for (request, words) in [(Request::new([], 1), "needs a prompt"), (Request::new([0; 33], 1), "the cache holds 32")]
    {
        assert_error(&engine.submit(request).unwrap_err(), ErrorKind::Value, words);
    }
    let request = engine.submit(Request::new([1], 9))?;
    engine.cancel(request);
    assert!(engine.is_idle() && engine.step().is_empty());
    Ok(())
}
