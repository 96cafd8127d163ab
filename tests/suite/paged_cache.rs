//! Sequences that join and leave a paged cache.

use crate::language_models::small;
use crate::llama::Llama;
use crate::support::*;
use sporecast::ErrorKind;
use sporecast::ops::AttentionOptions;
use sporecast::prelude::*;

pub fn tokens(seed: usize, len: usize) -> Vec<u32> {
    (0..len).map(|at| ((at * at + 7 * seed * (at + 1) + seed) % 40) as u32).collect()
}

/// The logits after these tokens, in a cache of their own.
fn alone(model: &Llama, tokens: &[u32]) -> Result<Tensor> {
    let mut cache = model.new_cache(tokens.len());
    let sequence = cache.join();
    cache.step(&[(sequence, tokens)], |batch| model.call(batch))
}

/// Only the CPU promises the same bits.
#[track_caller]
fn assert_same(actual: &Tensor, expected: &Tensor, case: &str) {
    assert_close(actual, expected, if actual.device() == Device::CPU { 0.0 } else { 0.02 }, case);
}

pub fn check_invariance() -> Result<()> {
    let models = [("qwen2", DType::Q4_0), ("llama", DType::F32), ("qwen3", DType::BF16)];
    for (family, dtype) in models.into_iter().take(cases(25) as usize) {
        let (model, texts) = (small(family, dtype)?.0, Vec::from_iter((0..5).map(|seed| tokens(seed, 150))));
        let mut cache = model.new_cache(800);
        let mut sequences = [(); 5].map(|()| cache.join());
        for round in 0..cases(100) as usize / 8 + 2 {
            cache.leave(std::mem::replace(&mut sequences[round % 5], nn::PagedCache::new(0, 1, 1, 1).join()));
            sequences[round % 5] = cache.join();
            let parts = [0, 1, 2, 3, 4].map(|at| {
                let start = cache.len(sequences[at]).unwrap();
                start..start + [1, 1, 17, 2, 70, 1, 5][(at * 3 + round) % 7]
            });
            let inputs = [0, 1, 2, 3, 4].map(|at| (sequences[at], &texts[at][parts[at].clone()]));
            let logits = cache.step(&inputs, |batch| model.call(batch))?;
            for at in 0..5 {
                assert_same(
                    &logits.narrow(0, at, 1),
                    &alone(&model, &texts[at][..parts[at].end])?,
                    &format!("{family}, round {round}"),
                );
            }
        }
    }
    Ok(())
}

#[test]
fn logits_do_not_depend_on_neighbours_or_on_the_steps() -> Result<()> {
    check_invariance()
}

#[test]
fn paged_attention_equals_plain_attention_at_odd_sizes() -> Result<()> {
    let sizes = [[6, 2, 20, 90, 33], [1, 1, 1, 40, 1], [50, 1, 8, 35, 999], [4, 4, 128, 200, 999]];
    for [heads, key_heads, features, len, window] in sizes.into_iter().take(cases(50) as usize) {
        let all = [heads, key_heads, key_heads]
            .map(|heads| Tensor::randn([len, heads, features]).cast(DType::BF16).cast(DType::F32));
        let options = AttentionOptions::new().window(window).scale(0.3);
        let [q, k, v] = all.each_ref().map(|x| x.transpose(0, 1));
        let wanted = ops::attention(&q, &k, &v, &options.clone().grouped_keys(true)).transpose(0, 1);
        for dtype in [DType::F32, DType::BF16] {
            let mut cache = nn::PagedCache::new(1, key_heads, features, len).dtype(dtype);
            let sequence = cache.join();
            for (start, count) in [(0, 18), (18, 1), (19, len - 20), (len - 1, 1)] {
                let [q, k, v] = all.each_ref().map(|x| x.narrow(0, start, count));
                let mixed =
                    cache.step(&[(sequence, &vec![0; count])], |batch| batch.layer(0).attend(&q, &k, &v, &options))?;
                assert_close(&mixed, &wanted.narrow(0, start, count), 2e-5, &format!("{heads} heads from {start} on"));
            }
        }
    }
    Ok(())
}

#[test]
fn decoding_is_one_plan_at_every_position() -> Result<()> {
    #[jit]
    fn decode_one(model: &Llama, batch: &nn::Batch) -> Tensor {
        model.construct(batch)
    }
    let (model, text) = (small("llama", DType::Q8_0)?.0, tokens(1, 50));
    let mut cache = model.new_cache(64);
    let sequence = cache.join();
    text.chunks(1)
        .try_for_each(|token| cache.step(&[(sequence, token)], |batch| decode_one(&model, batch)).map(drop))?;
    assert_traces("decode_one", 1);
    assert_eq!(report("decode_one").real.entries, 1);
    Ok(())
}

#[test]
fn a_step_copies_no_pool_and_pages_take_memory_when_they_are_used() {
    in_own_process(&[("SPORECAST_DEVICE", "cpu")], || {
        let (model, before) = (small("llama", DType::F32).unwrap().0, memory("VmHWM"));
        // Each of its two pools has 256 MiB.
        let mut cache = model.new_cache(1 << 22);
        let sequence = cache.join();
        for (step, part) in tokens(0, 40).chunks(7).enumerate() {
            cache
                .step(
                    &[(sequence, part)],
                    |batch| if step % 2 == 0 { model.call(batch) } else { model.features(batch) },
                )
                .unwrap();
            cache.swap_out(sequence, &nn::Swap::Host).unwrap();
        }
        assert!(memory("VmHWM") - before < 64 << 20, "{}", memory("VmHWM") - before);
    });
}

#[test]
fn a_sequence_comes_back_from_the_host_or_the_disk_and_from_being_cut() -> Result<()> {
    let (model, text, folder) = (small("llama", DType::F32)?.0, tokens(2, 40), tempfile::tempdir().unwrap());
    for (swap, kept) in [(nn::Swap::Host, 35), (nn::Swap::Disk(folder.path().into()), 10)] {
        let mut cache = model.new_cache(48);
        let (sequence, other) = (cache.join(), cache.join());
        cache.step(&[(sequence, &text[..35])], |batch| model.call(batch))?;
        assert_error(
            &cache.swap_out(sequence, &nn::Swap::Disk("/no/such/folder".into())).unwrap_err(),
            ErrorKind::Io,
            "cannot swap",
        );
        cache.swap_out(sequence, &swap)?;
        cache.step(&[(other, &tokens(3, 48))], |batch| model.call(batch))?;
        assert_error(
            &cache.step(&[(sequence, &[1])], |batch| model.call(batch)).unwrap_err(),
            ErrorKind::Memory,
            "only 0 of the cache's 48",
        );
        cache.leave(other);
        cache.truncate(sequence, kept);
        assert_same(
            &cache.step(&[(sequence, &text[kept..])], |batch| model.call(batch))?,
            &alone(&model, &text)?,
            "swapped",
        );
        cache.leave(sequence);
        assert_eq!((cache.free(), folder.path().read_dir().unwrap().count()), (48, 0));
    }
    Ok(())
}

#[test]
fn a_failed_step_loses_nothing() -> Result<()> {
    let (model, text) = (small("llama", DType::F32)?.0, tokens(4, 20));
    let mut cache = model.new_cache(64);
    let (sequence, gone, call) = (cache.join(), cache.join(), |batch: &nn::Batch| model.call(batch));
    cache.step(&[(sequence, &text[..16])], call)?;
    cache.leave(gone);
    let next = [(sequence, &text[16..])];
    let failures = [
        (cache.step(&[(sequence, &[1, 40])], call), ErrorKind::Index, "40 is out of range"),
        (cache.step(&[(gone, &[1])], call), ErrorKind::Value, "has left"),
        (cache.step(&[(sequence, &[1]), (sequence, &[2])], call), ErrorKind::Value, "twice"),
        (cache.step(&[(sequence, &[])], call), ErrorKind::Value, "no token"),
        (cache.step(&next, |batch| batch.tokens().clone()), ErrorKind::Value, "has not used layer 0"),
        (cache.step(&next, |batch| batch.layer(2).positions().clone()), ErrorKind::Index, "has 2 layers"),
        (cache.step(&[(sequence, &[9; 30])], |batch| call(batch).reshape([3])), ErrorKind::Shape, "reshape"),
    ];
    failures.into_iter().for_each(|(outcome, kind, words)| assert_error(&outcome.expect_err(words), kind, words));
    assert_eq!((cache.len(sequence), cache.free()), (Some(16), 48));
    assert_same(&cache.step(&next, call)?, &alone(&model, &text)?, "afterwards");
    Ok(())
}

#[test]
fn a_layer_that_is_used_twice_is_refused() {
    let (mut cache, x) = (nn::PagedCache::new(1, 1, 4, 16), Tensor::ones([1, 1, 4]));
    let (sequence, attend) =
        (cache.join(), |batch: &nn::Batch, x: &Tensor| batch.layer(0).attend(x, x, x, &AttentionOptions::new()));
    let twice = |batch: &nn::Batch| attend(batch, &attend(batch, &x));
    assert_error(&cache.step(&[(sequence, &[0])], twice).unwrap_err(), ErrorKind::Value, "twice");
    let compiled = jit::closure(|batch: &nn::Batch| twice(batch));
    assert_error(
        &cache.step(&[(sequence, &[0])], |batch| compiled.call(batch)).unwrap_err(),
        ErrorKind::Value,
        "twice",
    );
}

#[test]
fn nan_that_a_sequence_has_left_in_a_page_reaches_no_other() -> Result<()> {
    let mut cache = nn::PagedCache::new(1, 1, 4, 16);
    for (number, len) in [(f64::NAN, 16), (2.0, 3)] {
        let (sequence, x) = (cache.join(), Tensor::full([1, 1, 4], number));
        for _ in 0..len {
            assert_values(
                &cache
                    .step(&[(sequence, &[0])], |batch| batch.layer(0).attend(&x, &x, &x, &AttentionOptions::new()))?,
                &[number; 4],
            );
        }
        cache.leave(sequence);
    }
    Ok(())
}
