//! Adam and its forms with decoupled weight decay.

use super::{Core, NOT_NEGATIVE, Update, check_range, optimizer};
use crate::error::Result;
use crate::{Argument, ParameterTuple, Tensor};

#[derive(Argument, Clone, Copy, Debug)]
struct Moments {
    beta1: f64,
    beta2: f64,
    epsilon: f64,
}

impl Moments {
    fn check(self) -> Result<()> {
        check_range("first beta", self.beta1, 0.0..1.0)?;
        check_range("second beta", self.beta2, 0.0..1.0)?;
        check_range("epsilon", self.epsilon, NOT_NEGATIVE)
    }

    /// Advances both moments, and gives `m` and `sqrt(v)`.
    fn advance(self, update: &mut Update, gradient: &Tensor) -> [Tensor; 2] {
        let mean = update.advance(0, |mean| mean * self.beta1 + gradient * (1.0 - self.beta1));
        let power = update.advance(1, |power| power * self.beta2 + gradient * (1.0 - self.beta2) * gradient);
        [mean, power.sqrt()]
    }

    /// `1 - beta1^t` and `sqrt(1 - beta2^t)`, which written so in `f32` would lose half their digits in the first steps.
    fn corrections(self, step: &Tensor) -> [Tensor; 2] {
        let unbiased = |beta: f64| -(step * beta.ln()).expm1();
        [unbiased(self.beta1), unbiased(self.beta2).sqrt()]
    }
}

macro_rules! adam {
    ($(#[$doc:meta])* $name:ident, $moments:expr, $epsilon:literal, $decay:literal, corrects: $corrects:literal) => {
        $(#[$doc])*
        #[derive(Debug)]
        #[must_use]
        pub struct $name {
            core: Core,
            moments: Moments,
        }

        optimizer!($name: moments);

        impl $name {
            #[doc = concat!("With betas of 0.9 and 0.999, an epsilon of ", stringify!($epsilon), " and a weight decay of ", $decay, ".")]
            #[track_caller]
            pub fn new(parameters: impl Into<ParameterTuple>, learning_rate: impl Into<f64>) -> Self {
                let mut core = Core::new(parameters.into(), learning_rate.into(), &$moments.map(|name| (name, 0.0)));
                if $corrects {
                    core.count_steps();
                }
                Self { core, moments: Moments { beta1: 0.9, beta2: 0.999, epsilon: $epsilon } }.weight_decay($decay)
            }

            /// The weights of the past in the mean `m` of the gradients and the mean `v` of their squares.
            pub fn betas(self, beta1: f64, beta2: f64) -> Self {
                Self { moments: Moments { beta1, beta2, ..self.moments }, ..self }
            }

            /// What is added to `sqrt(v)`.
            pub fn epsilon(self, epsilon: f64) -> Self {
                Self { moments: Moments { epsilon, ..self.moments }, ..self }
            }
        }
    };
}

adam! {
    /// `p -= lr * sqrt(1 - beta2^t) / (1 - beta1^t) * m / (sqrt(v) + epsilon)`. Weight decay is added to the gradient.
    /// `t` counts the parameter's own steps, not those for which it was frozen or had no entry in the gradients.
    ///
    /// ```
    /// # use sporecast::prelude::*;
    /// let net = nn::Dense::new(3, 1);
    /// let opt = optim::Adam::new(net.trainable_params(), 1e-3).weight_decay(1e-4);
    /// let (_, grads) = value_and_grad(&net, || net.call(&Tensor::randn([8, 3])).square().mean_all())?;
    /// opt.step(&grads)?;
    /// # Ok::<(), sporecast::Error>(())
    /// ```
    Adam, ["moment1", "moment2"], 1e-8, 0.0, corrects: true
}

adam! {
    /// `p -= lr * (m / (sqrt(v) + epsilon) + weight_decay * p)`. As in MindSpore, there is no bias correction.
    AdamWeightDecay, ["adam_m", "adam_v"], 1e-6, 0.0, corrects: false
}

adam! {
    /// PyTorch's: `p -= lr * (m / (1 - beta1^t) / (sqrt(v / (1 - beta2^t)) + epsilon) + weight_decay * p)`.
    AdamW, ["exp_avg", "exp_avg_sq"], 1e-8, 0.01, corrects: true
}

impl Adam {
    fn rule(&self, learning_rate: Tensor) -> Result<impl Fn(&mut Update) -> Tensor> {
        self.moments.check()?;
        let [first, second] = self.moments.corrections(&self.core.steps());
        let rate = learning_rate * second / first;
        Ok(move |update: &mut Update| {
            let [mean, spread] = self.moments.advance(update, &update.decayed(&update.gradient));
            mean / (spread + self.moments.epsilon) * update.element(&rate)
        })
    }
}

impl AdamWeightDecay {
    fn rule(&self, learning_rate: Tensor) -> Result<impl Fn(&mut Update) -> Tensor> {
        self.moments.check()?;
        Ok(move |update: &mut Update| {
            let [mean, spread] = self.moments.advance(update, &update.gradient.clone());
            update.decayed(&(mean / (spread + self.moments.epsilon))) * &learning_rate
        })
    }
}

impl AdamW {
    fn rule(&self, learning_rate: Tensor) -> Result<impl Fn(&mut Update) -> Tensor> {
        self.moments.check()?;
        let [first, second] = self.moments.corrections(&self.core.steps());
        let (correction, epsilon) = (&second / first, second * self.moments.epsilon);
        Ok(move |update: &mut Update| {
            let [mean, spread] = self.moments.advance(update, &update.gradient.clone());
            update.decayed(&(mean / (spread + update.element(&epsilon)) * update.element(&correction))) * &learning_rate
        })
    }
}
