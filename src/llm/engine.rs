//! Continuous batching: requests join a running batch as they arrive, and leave it as they finish.

use super::Sampler;
use crate::error::{Error, Result, ensure};
use crate::nn::{Batch, PagedCache, Sequence, Swap};
use crate::tensor::{Tensor, operation_with};
use crate::{Construct, DType, Device};

/// A prompt, and how to continue it.
#[derive(Clone, Debug)]
#[must_use]
pub struct Request {
    /// The prompt, and then what has been generated.
    tokens: Vec<u32>,
    /// How many more may be.
    max_tokens: usize,
    stop_tokens: Vec<u32>,
    sampler: Sampler,
}

impl Request {
    /// For at most `max_tokens` tokens after the prompt, each the likeliest.
    pub fn new(prompt: impl Into<Vec<u32>>, max_tokens: usize) -> Self {
        Self { tokens: prompt.into(), max_tokens, stop_tokens: Vec::new(), sampler: Sampler::greedy() }
    }

    /// How its tokens are chosen. The history is the prompt and what has followed.
    pub fn sampler(self, sampler: Sampler) -> Self {
        Self { sampler, ..self }
    }

    /// Ends it after any of these.
    pub fn stop_tokens(self, stop_tokens: impl Into<Vec<u32>>) -> Self {
        Self { stop_tokens: stop_tokens.into(), ..self }
    }
}

/// Names a request that has been [submitted](Engine::submit).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RequestId(Sequence);

/// Why a request has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// Its last token is one of its stop tokens.
    Stop,
    /// It has all the tokens that it asked for, or that the cache can hold.
    Length,
    /// In place of a token there is an error.
    Failed,
}

/// What one request has got in a step.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Progress {
    /// The request.
    pub request: RequestId,
    /// Its next token.
    pub token: Result<u32>,
    /// Set if that is its last.
    pub finish: Option<Finish>,
}

/// Serves many requests with one model, whose `construct` gives the logits of each sequence's
/// [last position](Batch::last_positions).
///
/// Each [`step`](Self::step) is one call of the model, with the next token of every running request and as much of the waiting prompts as fits.
/// Requests go in the order of their arrival. When the cache is full, the latest are swapped out until earlier ones have finished. On the CPU
/// a request gets the tokens that it would get alone.
///
/// ```
/// # use sporecast::prelude::*;
/// # #[jit]
/// # struct Model(nn::Embedding, nn::GroupedQueryAttention);
/// # impl Construct<nn::Batch> for Model {
/// #     fn construct(&self, batch: &nn::Batch) -> Tensor {
/// #         batch.last_positions(&self.1.call(&(self.0.call(batch.tokens()), batch.layer(0))))
/// #     }
/// # }
/// # let model = Model(nn::Embedding::new(32, 32), nn::GroupedQueryAttention::new(32, 4, 2, 8));
/// let mut engine = llm::Engine::new(model, nn::PagedCache::new(1, 2, 8, 1024));
/// engine.submit(llm::Request::new([1, 2, 3], 10))?;
/// engine.submit(llm::Request::new([4], 5).sampler(llm::Sampler::new().top_p(0.9).seed(1)))?;
/// while !engine.is_idle() {
///     for progress in engine.step() {
///         println!("{:?}: {}", progress.request, progress.token?);
///     }
/// }
/// # Ok::<(), sporecast::Error>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct Engine<M> {
    model: M,
    cache: PagedCache,
    /// In the order of their arrival.
    requests: Vec<(Sequence, Request)>,
    step_tokens: usize,
    swap: Swap,
    infer_boost: bool,
}

impl<M: Construct<Batch>> Engine<M> {
    /// One with no requests yet.
    pub fn new(model: M, cache: PagedCache) -> Self {
        Self { model, cache, requests: Vec::new(), step_tokens: 128, swap: Swap::Host, infer_boost: true }
    }

    /// The most tokens in one step, at least 1. The default is 128. Fewer take less memory, and keep a long prompt from holding up the other requests.
    pub fn step_tokens(self, step_tokens: usize) -> Self {
        Self { step_tokens: step_tokens.max(1), ..self }
    }

    /// Where requests are swapped to. The default is the host's memory.
    pub fn swap(self, swap: Swap) -> Self {
        Self { swap, ..self }
    }

    /// Whether it takes the paged path, which is the default. Otherwise the model gets each whole sequence alone for every token, as
    /// in training. That is slow, and shows whether a model of your own computes the same with the cache as without.
    pub fn infer_boost(self, infer_boost: bool) -> Self {
        Self { infer_boost, ..self }
    }

    /// The model.
    pub fn model(&self) -> &M {
        &self.model
    }

    /// Whether no request is waiting or running.
    pub fn is_idle(&self) -> bool {
        self.requests.is_empty()
    }

    /// Adds a request, which the next step may start.
    ///
    /// # Errors
    /// If its prompt is empty or longer than the cache, it asks for no token, or a setting of its sampler is out of range.
    #[track_caller]
    pub fn submit(&mut self, mut request: Request) -> Result<RequestId> {
        operation_with("Engine::submit", &[], || {
            let (len, capacity) = (request.tokens.len(), self.cache.capacity());
            ensure!(len > 0 && request.max_tokens > 0, Value, "a request needs a prompt, and must ask for a token");
            ensure!(len <= capacity, Value, "the prompt has {len} tokens, and the cache holds {capacity}");
            request.sampler.check()?;
            request.sampler.settle_seed();
            let sequence = self.cache.join();
            self.requests.push((sequence, request));
            Ok(RequestId(sequence))
        })
    }

    /// Ends a request, if it has not ended, and frees its pages.
    pub fn cancel(&mut self, RequestId(sequence): RequestId) {
        self.requests.retain(|(other, _)| *other != sequence);
        self.cache.leave(sequence);
    }

    /// Calls the model once, and gives the new tokens. There are none while only a part of a prompt has been read. An error ends only the
    /// requests that cause it.
    #[track_caller]
    pub fn step(&mut self) -> Vec<Progress> {
        let mut progress = Vec::new();
        let shares = self.schedule();
        match self.logits(&shares) {
            Ok(logits) => self.choose(&shares, logits, &mut progress),
            Err(error) if shares.len() == 1 => progress.push(self.failure(shares[0].0, error)),
            Err(_) => {
                for share in shares.chunks(1) {
                    match self.logits(share) {
                        Ok(logits) => self.choose(share, logits, &mut progress),
                        Err(error) => progress.push(self.failure(share[0].0, error)),
                    }
                }
            }
        }
        progress.iter().filter(|progress| progress.finish.is_some()).for_each(|progress| self.cancel(progress.request));
        progress
    }

    fn failure(&self, index: usize, error: Error) -> Progress {
        Progress { request: RequestId(self.requests[index].0), token: Err(error), finish: Some(Finish::Failed) }
    }

    /// The tokens of a request that the cache does not have.
    fn pending(&self, index: usize) -> &[u32] {
        let (sequence, request) = &self.requests[index];
        &request.tokens[self.cache.len(*sequence).unwrap_or(0)..]
    }

    /// The position of each request of the next step, with its number of tokens. The first request always fits the cache.
    #[track_caller]
    fn schedule(&mut self) -> Vec<(usize, usize)> {
        if !self.infer_boost {
            return (0..self.requests.len()).map(|index| (index, self.pending(index).len())).collect();
        }
        let (mut shares, mut budget, mut taken, mut resident) = (Vec::new(), self.step_tokens, 0, self.requests.len());
        while shares.len() < resident && budget > 0 {
            let (index, sequence) = (shares.len(), self.requests[shares.len()].0);
            let count = self.pending(index).len().min(budget);
            let needed = self.cache.needed(sequence, count);
            if taken + needed <= self.cache.free() {
                shares.push((index, count));
                (budget, taken) = (budget - count, taken + needed);
                continue;
            }
            resident -= 1;
            let latest = self.requests[resident].0;
            // Without room to swap, its keys are computed again when its turn comes.
            if resident > index
                && self
                    .cache
                    .swap_out(latest, &self.swap)
                    .inspect_err(|error| crate::error::warn(&error.to_string()))
                    .is_err()
            {
                self.cache.truncate(latest, 0);
            }
        }
        // Sequences that are not the engine's may have filled the cache, and the step then says so.
        shares.extend((shares.is_empty() && !self.is_idle()).then(|| (0, self.pending(0).len().min(budget))));
        shares
    }

    /// A row for each share.
    fn logits(&mut self, shares: &[(usize, usize)]) -> Result<Vec<f32>> {
        let rows = |logits: Tensor, count: usize| {
            let fits = logits.clone().into_checked()?.rank() == 2 && logits.dim(0) == count && logits.dim(1) > 0;
            ensure!(
                fits,
                Shape,
                "the model must give logits [{count}, tokens], a row for each sequence, not {}",
                logits.shape()
            );
            logits.to(Device::CPU).cast(DType::F32).to_vec::<f32>()
        };
        if !self.infer_boost || shares.is_empty() {
            let whole = |&(index, _): &(usize, usize)| {
                let tokens = &self.requests[index].1.tokens;
                let tokens = Tensor::from_slice(tokens, [1, tokens.len()]).cast(DType::I64).to(self.cache.device());
                rows(self.model.call(&Batch::new(&tokens)), 1)
            };
            return Ok(shares.iter().map(whole).collect::<Result<Vec<_>>>()?.concat());
        }
        let input = |&(index, count): &(usize, usize)| (self.requests[index].0, self.pending(index)[..count].to_vec());
        let inputs = Vec::from_iter(shares.iter().map(input));
        let (inputs, mut logits) =
            (Vec::from_iter(inputs.iter().map(|(sequence, tokens)| (*sequence, &tokens[..]))), Vec::new());
        self.cache.step(&inputs, |batch| rows(self.model.call(batch), shares.len()).map(|rows| logits = rows))?;
        Ok(logits)
    }

    fn choose(&mut self, shares: &[(usize, usize)], mut logits: Vec<f32>, progress: &mut Vec<Progress>) {
        let vocabulary = logits.len() / shares.len().max(1);
        for (&(index, _), logits) in shares.iter().zip(logits.chunks_mut(vocabulary.max(1))) {
            if self.infer_boost && !self.pending(index).is_empty() {
                continue;
            }
            let (sequence, request) = &mut self.requests[index];
            let token = request.sampler.choose(logits, &request.tokens);
            request.tokens.extend(&token);
            request.max_tokens -= 1;
            let finish = match &token {
                Err(_) => Some(Finish::Failed),
                Ok(token) if request.stop_tokens.contains(token) => Some(Finish::Stop),
                Ok(_) => {
                    (request.max_tokens == 0 || request.tokens.len() > self.cache.capacity()).then_some(Finish::Length)
                }
            };
            progress.push(Progress { request: RequestId(*sequence), token, finish });
        }
    }
}
