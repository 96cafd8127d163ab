//! A service that batches requests as they arrive. A client sends one line, and reads the reply as it comes.
//!
//! `cargo run --release --example serve -- --dtype q8_0`, and then `echo "What is a spore?" | nc 127.0.0.1 7878`

mod source;

use clap::Parser;
use source::Text;
use sporecast::prelude::*;
use std::collections::HashMap;
use std::error::Error;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::time::Duration;

const MAX_LINE: u64 = 1 << 20;
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    source: source::Source,
    #[arg(long, default_value = "127.0.0.1:7878")]
    address: String,
    /// The most tokens in a reply.
    #[arg(long, default_value_t = 256)]
    tokens: usize,
    /// The positions that the cache holds, for all requests together.
    #[arg(long, default_value_t = 8192)]
    cache: usize,
}

/// A request, and where its tokens go.
type Job = (llm::Request, Sender<Result<u32>>);

/// Each client has a thread, so a slow one holds nobody up.
fn answer(
    mut client: &TcpStream,
    text: &Text,
    tokens: usize,
    jobs: &Sender<Job>,
) -> Result<(), Box<dyn Error + Send + Sync>> {
    let (mut line, (sender, replies)) = (String::new(), channel());
    client.set_read_timeout(Some(PATIENCE))?;
    if BufReader::new(client.take(MAX_LINE)).read_line(&mut line)? as u64 == MAX_LINE {
        return Err("the line is longer than the limit of 1 MiB".into());
    }
    jobs.send((
        llm::Request::new(text.prompt(&[line.trim().into()])?, tokens).stop_tokens(&text.stop_tokens[..]),
        sender,
    ))?;
    let mut pieces = text.tokenizer.decode_stream(true);
    for token in replies {
        client.write_all(pieces.step(token?)?.unwrap_or_default().as_bytes())?;
    }
    Ok(writeln!(client)?)
}

fn main() -> Result<(), Box<dyn Error>> {
    let Arguments { source, address, tokens, cache } = Arguments::parse();
    let ((model, text), listener, (jobs, arrivals)) = (source.open()?, TcpListener::bind(address)?, channel::<Job>());
    println!("listening on {}", listener.local_addr()?);
    let (text, cache) = (Arc::new(text), model.new_cache(cache));
    std::thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let (text, jobs) = (text.clone(), jobs.clone());
            std::thread::spawn(move || {
                answer(&client, &text, tokens, &jobs).or_else(|error| writeln!(&client, "error: {error}"))
            });
        }
    });

    let (mut engine, mut clients) = (llm::Engine::new(model, cache), HashMap::new());
    loop {
        let awaited = if engine.is_idle() { Some(arrivals.recv()?) } else { None };
        for (request, client) in awaited.into_iter().chain(arrivals.try_iter()) {
            match engine.submit(request) {
                Ok(id) => drop(clients.insert(id, client)),
                Err(error) => drop(client.send(Err(error))),
            }
        }
        for progress in engine.step() {
            let has_left = clients[&progress.request].send(progress.token).is_err();
            if has_left || progress.finish.is_some() {
                engine.cancel(progress.request);
                clients.remove(&progress.request);
            }
        }
    }
}
