//! Teaches a quantised model some answers, by training low-rank adapters on its attention.
//!
//! `cargo run --release --example finetune -- --save adapters.safetensors`

mod source;

use clap::Parser;
use source::Llama;
use sporecast::Error;
use sporecast::prelude::*;
use std::path::PathBuf;

const LESSONS: [(&str, &str); 3] = [
    ("Who are you?", "I am Morel, a model that lives in a Rust program."),
    ("Where do you live?", "I live in a Rust program, under the name Morel."),
    ("What do you eat?", "Morel eats tokens, four bits at a time."),
];

#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    source: source::Source,
    #[arg(long, default_value_t = 30)]
    steps: usize,
    #[arg(long, default_value_t = 8)]
    rank: usize,
    /// Where to save the adapters.
    #[arg(long)]
    save: Option<PathBuf>,
}

/// `tokens` are `[1, length]`, and the `answer` is what should follow the last of them.
#[jit]
fn train_step(
    model: &Llama,
    adapters: &[nn::LoRA],
    opt: &optim::Adam,
    tokens: &Tensor,
    answer: &Tensor,
) -> Result<Tensor> {
    let (loss, grads) = value_and_grad(adapters, || {
        let features = model.features(&nn::Batch::new(tokens)).select(0, 0);
        ops::cross_entropy(&model.logits(&features.narrow(0, tokens.dim(1) - answer.dim(0), answer.dim(0))), answer)
    })?;
    opt.step(&grads)?;
    Ok(loss)
}

fn main() -> Result<()> {
    let Arguments { mut source, steps, rank, save } = Arguments::parse();
    source.dtype = source.dtype.or(Some(DType::Q4_0));
    let (model, text) = source.open()?;
    model.freeze();
    set_seed(0);
    let adapted = model.layers.iter().flat_map(|layer| [&layer.self_attn.q_proj, &layer.self_attn.v_proj]);
    let adapters = adapted.map(|layer| nn::LoRA::attach(layer, rank, 2.0 * rank as f64)).collect::<Result<Vec<_>>>()?;
    let opt = optim::Adam::new(adapters.trainable_params(), 2e-3);

    for (step, (question, answer)) in (1..=steps).zip(LESSONS.iter().cycle()) {
        let (prompt, mut answer) = (text.prompt(&[question.to_string()])?, text.encode(answer)?);
        let tokens = [&prompt[..], &answer].concat();
        answer.extend(text.stop_tokens.first());
        let [tokens, answer] = [tokens, answer].map(|ids| Tensor::from_slice(&ids, [ids.len()]).cast(DType::I64));
        let loss = train_step(&model, &adapters, &opt, &tokens.unsqueeze(0), &answer)?;
        println!("step {step}: loss {:.3}", loss.item::<f32>()?);
    }
    save.map(|path| io::save_checkpoint(&adapters, path)).transpose()?;

    let (cache, mut reply) = (model.new_cache(256), Vec::new());
    let mut engine = llm::Engine::new(model, cache);
    engine.submit(llm::Request::new(text.prompt(&[LESSONS[0].0.into()])?, 40).stop_tokens(&text.stop_tokens[..]))?;
    while !engine.is_idle() {
        reply.extend(engine.step().pop().map(|progress| progress.token).transpose()?);
    }
    println!("{} {}", LESSONS[0].0, text.tokenizer.decode(&reply, true).map_err(Error::other)?);
    Ok(())
}
