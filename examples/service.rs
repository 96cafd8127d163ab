//! A model inside a program: threads answer requests of any size, while new weights arrive in a file.
//!
//! The threads share the model with no lock. A compiled call reads all its parameters at one moment, and a load changes
//! all of them or none, so every answer comes from one version.

use sporecast::prelude::*;
use std::path::Path;
use std::sync::Mutex;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

const VOCABULARY: usize = 1000;
const WORKERS: usize = 4;
const CLIENTS: usize = 8;
const REQUESTS: usize = 500;
const VERSIONS: usize = 5;

#[jit]
struct Scorer {
    words: nn::Embedding,
    encoder: nn::TransformerEncoderLayer,
    head: nn::Dense,
    version: Parameter,
}

impl Scorer {
    fn new(version: usize) -> Self {
        Self {
            words: nn::Embedding::new(VOCABULARY, 64),
            encoder: nn::TransformerEncoderLayer::new(64, 4, 256),
            head: nn::Dense::new(64, 3),
            version: Parameter::frozen(Tensor::scalar(version as i64)),
        }
    }
}

impl Construct<Tensor, (Tensor, Tensor)> for Scorer {
    fn construct(&self, tokens: &Tensor) -> (Tensor, Tensor) {
        let features = self.encoder.call(&self.words.call(&tokens.unsqueeze(0))).mean([0, 1]);
        (self.head.call(&features).softmax(0), self.version.value())
    }
}

/// The scores, and the version that gave them.
type Answer = (Vec<f32>, usize);
type Request = (Vec<i64>, Sender<Result<Answer>>);

fn answer(model: &Scorer, tokens: Vec<i64>) -> Result<Answer> {
    let (scores, version) = model.call(&Tensor::from(tokens));
    Ok((scores.to_vec()?, version.item::<i64>()? as usize))
}

fn work(model: &Scorer, requests: &Mutex<Receiver<Request>>) {
    while let Some((tokens, reply)) = requests.lock().ok().and_then(|requests| requests.recv().ok()) {
        _ = reply.send(answer(model, tokens));
    }
}

/// Stands for the trainer, and for the part of a service that watches its file.
fn update(model: &Scorer, versions: &[Scorer], path: &Path) -> Result<()> {
    for version in versions {
        std::thread::sleep(Duration::from_millis(20));
        io::save_checkpoint(version, path)?;
        io::restore(model, path)?;
    }
    Ok(())
}

/// Gives each request that has been answered, with its answer and the time that it took.
fn ask(client: usize, requests: &Sender<Request>) -> Vec<(Vec<i64>, Answer, Duration)> {
    let request = |number: usize| {
        let tokens = (0..1 + (number * 37 + client * 11) % 128).map(|place| (place * 7 + number) % VOCABULARY);
        // One request is bad. It gets an error, and the service goes on.
        let unknown = ((client, number) == (0, 10)).then_some(VOCABULARY);
        let tokens = Vec::from_iter(tokens.chain(unknown).map(|token| token as i64));
        let ((reply, answer), start) = (channel(), Instant::now());
        requests.send((tokens.clone(), reply)).ok()?;
        let answer = answer.recv().ok()?.inspect_err(|error| println!("refused: {error}\n")).ok()?;
        Some((tokens, answer, start.elapsed()))
    };
    (0..REQUESTS).filter_map(request).collect()
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (folder, versions) = (tempfile::tempdir()?, Vec::from_iter((0..VERSIONS).map(Scorer::new)));
    let (model, path) = (Scorer::new(0), folder.path().join("scorer.safetensors"));
    update(&model, &versions[..1], &path)?;

    let ((sender, receiver), start) = (channel(), Instant::now());
    let receiver = Mutex::new(receiver);
    let mut answered = std::thread::scope(|scope| {
        (0..WORKERS).for_each(|_| drop(scope.spawn(|| work(&model, &receiver))));
        let clients = vec![sender; CLIENTS].into_iter().enumerate();
        let clients = Vec::from_iter(clients.map(|(client, sender)| scope.spawn(move || ask(client, &sender))));
        update(&model, &versions[1..], &path)?;
        Ok::<_, sporecast::Error>(Vec::from_iter(
            clients.into_iter().flat_map(|client| client.join().unwrap_or_default()),
        ))
    })?;
    let rate = answered.len() as f64 / start.elapsed().as_secs_f64();

    let (mut counts, mut wrong) = ([0; VERSIONS], 0);
    for (tokens, (scores, version), _) in &answered {
        let (expected, _) = answer(&versions[*version], tokens.clone())?;
        wrong += usize::from(scores.iter().zip(expected).any(|(score, expected)| (score - expected).abs() > 1e-5));
        counts[*version] += 1;
    }
    answered.sort_by_key(|(.., time)| *time);
    let [median, slow] = [50, 99].map(|share| answered[answered.len() * share / 100].2);
    println!("{}\n\n{rate:.0} answers a second; half within {median:.1?}, 99% within {slow:.1?}", jit::report());
    println!("answers by version: {counts:?}\nanswered: {}, wrong: {wrong}", answered.len());
    Ok(())
}
