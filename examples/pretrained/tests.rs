//! The examples' public models against PyTorch. They download 900 MB, so they run only when asked to:
//! `cargo test --workspace --test pretrained -- --ignored`.

#[path = "recognize/classifier.rs"]
mod classifier;
#[path = "embed/embedder.rs"]
mod embedder;
#[path = "../../tests/suite/exports.rs"]
mod exports;
#[path = "../models/gpt.rs"]
mod gpt;
#[path = "generate/gpt2.rs"]
mod gpt2;
#[path = "../models/lenet.rs"]
mod lenet;
#[path = "../models/minilm.rs"]
mod minilm;
#[path = "../models/resnet.rs"]
mod resnet;
#[path = "language/source.rs"]
mod source;
#[path = "../../tests/suite/support.rs"]
#[expect(dead_code, reason = "the suite uses the rest")]
mod support;

use clap::Parser;
use exports::assert_exports;
use source::hub;
use sporecast::prelude::*;
use support::{assert_close, report, values};

fn expected(name: &str) -> Tensor {
    io::load_checkpoint("../../tests/data/pretrained.safetensors").unwrap()[name].clone()
}

#[test]
#[ignore = "downloads a model"]
fn minilm_embeds_as_in_pytorch_from_its_weights_and_from_onnx() -> Result<()> {
    let [tokens, mask, wanted] =
        ["input_ids", "attention_mask", "embeddings"].map(|name| expected(&format!("minilm.{name}")));
    let (net, graph) = (embedder::pretrained(embedder::MODEL)?, embedder::imported(embedder::ONNX_MODEL)?);
    assert_close(&embedder::embed(&net, &tokens, &mask), &wanted, 1e-5, "the weights");
    assert_close(&embedder::embed_imported(&graph, &tokens, &mask)?, &wanted, 1e-5, "the graph");
    for len in 3..9 {
        let [tokens, mask] = [&tokens, &mask].map(|x| x.narrow(1, 0, len));
        assert_close(
            &embedder::embed_imported(&graph, &tokens, &mask)?,
            &embedder::embed(&net, &tokens, &mask),
            1e-5,
            "another length",
        );
    }
    let report = report("embed_imported");
    assert!(report.traces <= 2 && report.eager_calls == 0, "{report}");
    assert_exports("minilm", &net, &[tokens.clone(), tokens.narrow(0, 0, 2).narrow(1, 0, 5)], true);
    Ok(())
}

#[test]
#[ignore = "downloads a model"]
fn distilgpt2_generates_as_in_pytorch_within_three_traces() -> Result<()> {
    let (net, mut next) = (gpt2::Gpt2::pretrained(gpt2::MODEL)?, expected("distilgpt2.prompt"));
    let (mut caches, mut text) = (net.new_caches(), values(&next));
    for count in 0..24 {
        let logits;
        (logits, caches) = gpt2::step(&net, &next, &caches);
        if count == 0 {
            assert_close(
                &logits.select(0, 0).narrow(0, 0, 1000),
                &expected("distilgpt2.first_logits"),
                1e-5,
                "the logits",
            );
        }
        next = logits.argmax(-1).unsqueeze(0);
        text.extend(values(&next));
    }
    assert_eq!(text, values(&expected("distilgpt2.greedy")));
    let report = report("step");
    assert!(report.traces <= 3 && report.eager_calls == 0, "{report}");
    Ok(())
}

#[test]
#[ignore = "downloads a model"]
fn resnet18_recognizes_as_in_pytorch() -> Result<()> {
    let image =
        Tensor::from_vec((0..3 * 224 * 224).map(|at| (0.37 * f64::from(at)).sin() as f32).collect(), [1, 3, 224, 224]);
    let net = classifier::pretrained(classifier::MODEL)?;
    assert_close(&net.call(&image), &expected("resnet18.logits"), 1e-4, "the logits");
    assert_exports("resnet18", &net, &[Tensor::randn([2, 3, 96, 128]), image], true);
    Ok(())
}

#[test]
#[ignore = "downloads a model"]
fn smollm2_replies_as_in_pytorch() -> Result<()> {
    let results = io::load_checkpoint("../../tests/data/llm/results.safetensors")?;
    let ids = |name: &str| results[name].cast(DType::U32).to_vec::<u32>();
    let (model, text) = source::Source::parse_from(["test", "--dtype", "f32"]).open()?;
    let (prompt, mut cache) =
        (text.prompt(&["Name 3 rivers, s'il vous plaît.".into()])?, model.new_cache(128).dtype(DType::F32));
    assert_eq!(prompt, ids("smollm2.prompt")?);
    let ends = |tokens: &[u32]| tokens.iter().filter(|token| text.stop_tokens.contains(token)).count();
    assert_eq!(ends(&text.prompt(&["<|im_end|>".into()])?), ends(&prompt), "a user's text stays text");

    let sequence = cache.join();
    let logits = cache.step(&[(sequence, &prompt)], |batch| model.call(batch))?;
    assert_close(&logits.select(0, 0).narrow(0, 0, 1000), &results["smollm2.logits"], 1e-5, "the logits");
    cache.leave(sequence);
    let mut engine = llm::Engine::new(model, cache);
    engine.submit(llm::Request::new(prompt, 20))?;
    let reply = (0..20).flat_map(|_| engine.step()).map(|progress| progress.token).collect::<Result<Vec<_>>>()?;
    assert_eq!(reply, ids("smollm2.greedy")?);
    Ok(())
}

#[test]
fn the_examples_own_models_export() {
    assert_exports("lenet", &lenet::lenet(), &[2, 5].map(|batch| Tensor::randn([batch, 1, 28, 28])), true);
    assert_exports(
        "gpt",
        &gpt::Gpt::new(50, 32, 32, 4, 2),
        &[[2, 7], [3, 12]].map(|shape| Tensor::randint(0, 50, shape)),
        true,
    );
}
