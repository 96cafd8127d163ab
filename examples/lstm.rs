//! An LSTM learns whether a sequence of digits ends on a larger one than it starts with. Lengths run from 2 to 20, and
//! one graph serves them all.

use sporecast::prelude::*;

#[derive(Cell)]
struct Reader {
    digit: nn::Embedding,
    lstm: nn::LSTM,
    head: nn::Dense,
}

impl Construct<(Tensor, Tensor)> for Reader {
    fn construct(&self, (digits, lengths): &(Tensor, Tensor)) -> Tensor {
        let (_, (last, _)) = self.lstm.run(&self.digit.call(digits), None, Some(lengths));
        self.head.call(&last.select(0, 0))
    }
}

fn main() -> Result<()> {
    set_seed(1);
    // Each epoch draws new sequences, and evaluation uses those of another seed.
    let sequences = |count, seed| {
        let draw = |len: usize| {
            let digits = Tensor::randint(0, 10, len);
            let rises = digits.i(-1).gt(digits.i(0)).cast(DType::I64);
            ((digits, Tensor::scalar(len as i64)), rises)
        };
        data::Dataset::from_vec((2..=20).cycle().take(count).collect()).shuffle(seed).map(draw).bucket_by_length(
            &[6, 12],
            32,
            &[0.0],
        )
    };
    let net = Reader {
        digit: nn::Embedding::new(10, 8).weight_init(nn::Init::Normal(1.0)),
        lstm: nn::LSTM::new(8, 32),
        head: nn::Dense::new(32, 2),
    };
    let opt = optim::AdamW::new(net.trainable_params(), 2e-2).schedule(optim::Schedule::cosine(1000, 0.0).warmup(30));
    let mut model = train::Model::new(net, ops::cross_entropy, opt).metric(train::Accuracy).max_norm(1.0);
    model.train(16, &sequences(2000, 1).prefetch(4), &mut [&mut train::ProgressBar::new()])?;
    let accuracy = model.eval(&sequences(500, 2))?["accuracy"];
    println!("\n{}\n\ntest accuracy: {accuracy:.3}", jit::report());
    Ok(())
}
