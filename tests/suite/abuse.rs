//! Wrong shapes, axes, types and indices, and absurd sizes, thrown at every public operation and layer. Each must give a
//! value or an error, and an operation the same one eager and compiled.

use crate::support::*;
use sporecast::nn::{Init, Reduction};
use sporecast::ops::{AttentionOptions, Conv2dOptions, Interpolation, Order, PadMode, Padding, Pool2dOptions};
use sporecast::prelude::*;
use sporecast::{COOTensor, CSRTensor, ErrorKind, RowTensor, set_rng_state};
use std::panic::{AssertUnwindSafe, catch_unwind};

/// Choices that follow from a seed. Most are harmless, so that a call gets as far as the one that is not.
struct Dice(std::cell::Cell<u64>, usize);

impl Dice {
    /// Most sizes of one call are the same, so that they fit together.
    fn new(seed: u64) -> Self {
        Self(seed.into(), [1, 2, 2, 3][(seed >> 62) as usize])
    }

    fn pick<T: Clone>(&self, choices: &[T]) -> T {
        self.0.set(self.0.get().wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407));
        choices[(self.0.get() >> 33) as usize % choices.len()].clone()
    }

    fn mostly<T: Clone>(&self, usual: &[T], odd: &[T]) -> T {
        self.pick(self.pick(&[usual, usual, usual, usual, odd]))
    }

    fn flag(&self) -> bool {
        self.pick(&[false, true])
    }

    fn size(&self) -> usize {
        // A smaller one is refused only under a cap on memory.
        let least = if std::env::var_os(CAPPED).is_some() { 3 << 30 } else { 1 << 40 };
        self.mostly(
            &[1, 1, 4, self.1, self.1, self.1, self.1, self.1],
            &[0, 0, 0, least, 1 << 41, 1 << 62, usize::MAX / 2, usize::MAX],
        )
    }

    fn signed(&self) -> i64 {
        self.mostly(&[-1, 0, 0, 1, 1, 2, 3], &[-2, -9, 9, 1 << 40, -(1 << 40), i64::MAX, i64::MIN])
    }

    fn axis(&self) -> i64 {
        self.mostly(&[-1, 0, 0, 1], &[-2, 2, 3, -9, 9, 1 << 40, i64::MAX, i64::MIN])
    }

    fn number(&self) -> f64 {
        self.mostly(&[0.1, 0.5, 1.0], &[0.0, -1.0, 7.0, 1e300, -1e300, f64::NAN, f64::INFINITY])
    }

    fn list<T>(&self, item: impl Fn(&Self) -> T) -> Vec<T> {
        Vec::from_iter((0..self.mostly(&[1, 2, 2, 3], &[0, 4, 40])).map(|_| item(self)))
    }

    fn shape(&self) -> Vec<usize> {
        self.list(Self::size)
    }

    fn axes(&self) -> Vec<i64> {
        self.list(Self::axis)
    }

    fn amounts(&self) -> Vec<(i64, i64)> {
        self.list(|draw| (draw.signed(), draw.signed()))
    }

    fn pair(&self) -> (usize, usize) {
        (self.size(), self.size())
    }

    fn dtype(&self) -> DType {
        use DType::*;
        self.pick(&[F64, F32, F16, BF16, I8, I16, I32, I64, U8, U16, U32, U64, Bool])
    }

    fn padding(&self) -> Padding {
        self.pick(&[Padding::Same, Padding::Valid, self.size().into()])
    }

    fn conv(&self) -> Conv2dOptions {
        let options = Conv2dOptions::new().stride(self.pair()).dilation(self.size()).padding(self.padding());
        if self.flag() { options } else { options.groups(self.size()) }
    }

    fn pool(&self) -> Pool2dOptions {
        Pool2dOptions::new(self.pair()).stride(self.size()).padding(self.padding())
    }

    fn init(&self) -> Init {
        let (gain, sigma) = (self.number(), self.number());
        let fanned = [Init::XavierNormal(gain), Init::VarianceScaling(gain, nn::Fan::Out), Init::Orthogonal(gain)];
        self.pick(
            &[&fanned[..], &[Init::Identity, Init::Uniform(gain), Init::Sparse { sparsity: gain, sigma }]].concat(),
        )
    }

    /// Three tensors whose shapes often fit together.
    fn tensors(&self) -> [Tensor; 3] {
        let size = self.1;
        let ranks =
            self.pick(&[[1, 1, 1], [2, 2, 2], [2, 1, 2], [2, 1, 1], [3, 3, 3], [3, 2, 1], [4, 4, 1], [4, 1, 1]]);
        ranks.map(|rank| {
            let mut shape = Vec::from_iter((0..self.mostly(&[rank], &[0, rank, rank + 1])).map(|_| size));
            match (self.pick(&[0, 1, 2, 3, 3, 3, 3, 3, 3, 3, 3, 3]), self.pick(&[0, 1, 2, 3]) % shape.len().max(1)) {
                (0, at) if !shape.is_empty() => shape[at] = self.pick(&[0, 1, 5]),
                (1, at) if shape.len() > 1 => (shape[at], shape[usize::from(at == 0)]) = (1usize << 40, 0),
                // As many axes as there can be.
                (2, 0) => shape.splice(..0, vec![1; 32 - shape.len()]).for_each(drop),
                _ => {}
            }
            let x = (counting(shape) * 1.7 + self.signed().clamp(-9, 9)).sin() * self.mostly(&[1.9], &[1e30, f64::NAN]);
            let x = x.cast(self.pick(&[DType::F32, DType::F32, DType::F32, DType::I64, self.dtype()]));
            self.pick(&[x.clone(), x.abs(), x.abs(), x.transpose(0, -1).transpose(0, -1)])
        })
    }
}

type Case = (&'static str, fn(&Tensor, &Tensor, &Tensor, &Dice) -> Tensor);

macro_rules! cases {
    (|$a:ident, $b:ident, $c:ident, $dice:ident| $($case:expr;)*) => {
        &[$((stringify!($case), |$a, $b, $c, $dice| {
            _ = ($a, $b, $c, $dice);
            $case.into()
        })),*]
    };
}

fn last(tensors: Vec<Tensor>) -> Tensor {
    tensors.into_iter().next_back().unwrap_or_else(|| Tensor::zeros([]))
}

fn stepped(x: &Tensor, gradient: &Tensor, optimizer: impl FnOnce(Parameter) -> Box<dyn Optimizer>) -> Result<Tensor> {
    let weight = Parameter::new(x.clone());
    optimizer(weight.clone()).step(&Gradients::from_iter([(weight.clone(), gradient.clone())])).map(|()| weight.value())
}

fn first(set: data::Dataset<Tensor>) -> Tensor {
    set.epoch(0).next().unwrap_or_else(|| Ok(Tensor::zeros([]))).into()
}

const UNARY: [fn(&Tensor) -> Tensor; 48] = {
    type T = Tensor;
    [
        T::abs,
        T::sign,
        T::relu,
        T::recip,
        T::sqrt,
        T::rsqrt,
        T::exp,
        T::expm1,
        T::log,
        T::log1p,
        T::log2,
        T::log10,
        T::sin,
        T::cos,
        T::tan,
        T::asin,
        T::acos,
        T::atan,
        T::asinh,
        T::sinh,
        T::cosh,
        T::tanh,
        T::sigmoid,
        T::erf,
        T::floor,
        T::ceil,
        T::round,
        T::trunc,
        T::gelu,
        T::gelu_erf,
        T::square,
        T::logical_not,
        T::is_nan,
        T::is_inf,
        T::is_finite,
        T::silu,
        T::softplus,
        T::log_sigmoid,
        T::softsign,
        T::mish,
        T::selu,
        T::relu6,
        T::hardsigmoid,
        T::hardswish,
        T::zeros_like,
        T::ones_like,
        T::stop_gradient,
        T::t,
    ]
};

/// Those that are also compiled.
const OPERATIONS: &[Case] = cases! { |a, b, c, d|
    d.pick(&UNARY)(a); d.pick(&UNARY)(b); -a; !a; a.cast(d.dtype()); a.leaky_relu(d.number()); a.elu(d.number()); a.glu(d.axis());
    a + b; a - d.number(); a * d.signed(); a / b; a % b; a & b; a | d.flag(); a ^ b; a.floor_divide(b); a.remainder(d.signed());
    a.maximum(b); a.minimum(d.size()); a.eq(b); a.ne(d.number()); a.lt(b); a.le(b.dim(d.axis())); a.gt(b); a.ge(d.signed());
    a.logical_and(b); a.logical_or(b); a.logical_xor(b); a.pow(b); a.pow(d.signed()); a.pow(d.number()); a.clamp(b, c);
    a.clamp_min(d.number()); a.clamp_max(d.signed()); a.masked_fill(&b.gt(0), d.number()); ops::where_(a, b, c);
    ops::where_(&a.gt(0), b, d.signed()); a.lerp(b, c); a.norm(&d.axes()[..]); a.unflatten(d.axis(), d.axes());

    Tensor::zeros(d.shape()); Tensor::ones(d.axes()); Tensor::full(d.shape(), a); a.full_like(d.number()); Tensor::arange(d.signed());
    Tensor::linspace(d.number(), d.number(), d.size()); Tensor::eye(d.size()); Tensor::from_vec(vec![1u8; 4], d.shape());
    Tensor::from_slice(&[0.5f32; 0], d.shape()); Tensor::rand(d.shape()); Tensor::randn(d.shape()); a.rand_like(); a.randn_like();
    Tensor::randint(d.signed(), d.signed(), d.shape()); ops::dropout(a, d.number()); a.abs().multinomial(d.size(), d.flag());
    Tensor::from(a.dim(d.axis()) * d.size() / d.signed() - d.signed()); Tensor::from(a.numel() % d.signed());
    Tensor::arange(a.to_dim().min(9));

    a.reshape(d.shape()); a.reshape(d.axes()); a.flatten(d.axis(), d.axis()); a.unsqueeze(d.axis()); a.squeeze(&d.axes()[..]);
    a.permute(&d.axes()[..]); a.transpose(d.axis(), d.axis()); a.broadcast_to(d.shape()); a.flip(&d.axes()[..]);
    a.roll(d.axis(), d.signed()); a.tile(d.shape()); a.repeat_interleave(d.axis(), d.size()); a.tril(d.signed()); a.triu(d.signed());
    a.one_hot(d.size()); a.pad(&d.amounts(), d.number());
    a.pad_with(&d.amounts(), d.pick(&[PadMode::Reflect, PadMode::Replicate, PadMode::Circular]));
    a.narrow(d.axis(), d.signed(), d.size()); a.select(d.axis(), d.signed()); a.slice(d.axis(), d.signed()..d.signed());
    a.slice_step(d.axis(), d.signed()..=d.signed(), d.signed()); last(a.split(d.axis(), d.shape()));
    last(a.chunk(d.axis(), d.size())); last(a.unbind(d.axis())); a.i((d.signed(), d.signed()..));
    a.slice_assign((..d.signed(), d.signed()), b); ops::concat(&[a, b, c], d.axis()); ops::stack(&[a, b][..d.size() % 3], d.axis());

    a.nonzero(); a.masked_select(&b.gt(0)); a.masked_select(b); a.index_select(d.axis(), b); a.gather(d.axis(), &b.cast(DType::I64));
    a.index_add(d.axis(), &b.cast(DType::I64), c); a.scatter(d.axis(), &b.cast(DType::I32), c);
    a.scatter_add(d.axis(), &b.cast(DType::I64), c); a.index_select(d.axis(), &integers(&d.list(Dice::signed)));

    a.sum(&d.axes()[..]); a.prod_keepdim(&d.axes()[..]); a.mean(d.axis()); a.max(&d.axes()[..]); a.min_all(); a.var(d.axis(), d.size());
    a.std_all(d.size()); a.logsumexp(d.axis()); a.any(d.axis()); a.all_keepdim(d.axis()); a.argmax(d.axis()); a.argmin(d.axis());
    a.cumsum(d.axis()); a.argsort(d.axis(), Order::Descending); a.sort(d.axis(), Order::Ascending).0; a.topk(d.axis(), d.size()).0;

    a.matmul(b); ops::einsum(d.pick(&["ij,jk->ik", "ii,i", "...i,...i->...", "a,b->ba", "ab,->", "é,->->", "", "ij,ij->k"]), &[a, b]);
    a.softmax(d.axis()); a.log_softmax(d.axis()); ops::layer_norm(a, b, c, d.number()); ops::rms_norm(a, b, d.number());
    ops::batch_norm(a, b, c, b, c, d.number()); ops::group_norm(a, d.size(), b, c, d.number()); ops::mse_loss(a, b);
    ops::cross_entropy(a, b); ops::cross_entropy_per_item(a, &b.cast(DType::I64));
    ops::attention(a, b, c, &AttentionOptions::new().causal(d.flag()).scale(d.number()).dropout(d.number()));
    ops::attention(a, a, a, &AttentionOptions::new().mask(b)); ops::conv2d(a, b, d.flag().then_some(c), &d.conv());
    ops::conv_transpose2d(a, b, d.flag().then_some(c), &d.conv(), d.size().saturating_sub(1));
    ops::max_pool2d(a, &d.pool()); ops::avg_pool2d(a, &d.pool()); ops::adaptive_avg_pool(a, d.shape()); ops::adaptive_max_pool(a, d.shape());
    ops::interpolate(a, d.shape(), d.pick(&[Interpolation::Nearest, Interpolation::Linear { align_corners: d.flag() }]));

    nn::CrossEntropyLoss::new().weight(c).ignore_index(d.signed()).label_smoothing(d.number()).loss(a, &b.cast(DType::I64));
    nn::BCEWithLogitsLoss::new().pos_weight(c).reduction(Reduction::None).loss(a, b); nn::KLDivLoss::new().loss(a, b);
    nn::SmoothL1Loss::new().beta(d.number()).loss(a, b); nn::L1Loss::new().loss(a, b);
    nn::Rotary::new().base(d.number()).interleaved(d.flag()).apply(a, d.signed()); nn::Flatten.call(a);
    nn::MaxPool1d::new(d.size()).stride(d.size()).call(a); nn::AvgPool2d::new(d.pair()).padding(d.padding()).call(a);
    // Doubling 30 axes is a fair request that takes many gigabytes.
    nn::Upsample::new(if a.rank() > 8 { 1 } else { d.size() }, Interpolation::Linear { align_corners: d.flag() }).call(a);
    nn::AdaptiveAvgPool1d::new(d.size()).call(a);
    nn::KvCache::new(d.size(), d.size(), d.size()).append(a, b).index_select(c).slice(d.signed()..).keys();
    nn::Rotary::new().scaling(nn::RotaryScaling::yarn(d.number(), d.size())).apply_at(a, b);
    ops::attention(a, b, b, &AttentionOptions::new().window(d.size()).grouped_keys(d.flag()));
    nn::Batch::new(b).with_positions(c).layer(d.size()).attend(a, a, a, &AttentionOptions::new()); nn::Batch::new(b).last_positions(a);
    optim::Schedule::cosine(d.size(), d.number()).warmup(d.size()).factor(a);

    COOTensor::new(&b.cast(DType::I64), c, d.shape()).map(|matrix| matrix.coalesce().t().matmul(a));
    COOTensor::from_dense(a).map(|matrix| matrix.with_values(b).to_csr().to_dense());
    CSRTensor::new(&integers(&[0, d.signed(), 2]), &integers(&[d.signed(), 0]), a, (2, d.size())).map(|matrix| matrix.to_coo().to_dense());
    CSRTensor::from_dense(a).map(|sparse| sparse.matmul(b)); RowTensor::new(&b.cast(DType::I64), a, d.shape()).map(|sparse| sparse.to_dense());

    cond(a, || b.clone(), || c.clone()); scan(a.clone(), b, |sum, x| (sum + &x, x)).1; vmap(&(a.clone(), b.clone()), |(x, y)| x * y);
    while_loop(a.clone(), |_| b.ne(b) & false, |x| x + c); bprop(a, Tensor::sin, |_, y, _| y.sum(0)); recompute(|| a.matmul(b));
    grad(a, |x| x * b); jacrev(a, |x| x * b); jacfwd(a, |x| x.matmul(b)); hessian(a, |x| x.sin().sum_all());
    jvp(a, b, |x| x * c).map(|pair| pair.1); vjp(a, Tensor::sin).and_then(|(_, back)| back.call(b));
    amp::autocast(amp::Policy::new(amp::Level::O2, d.dtype()), || a.matmul(b));
    distributed::reduce_scatter(a, distributed::ReduceOp::Mean); distributed::broadcast(a, d.size() % 2); distributed::all_gather(a);
    distributed::all_gather_uneven(a); distributed::all_reduce(a, distributed::ReduceOp::Prod);
};

/// Those that make parameters or leave the graph.
const OTHERS: &[Case] = cases! { |a, b, c, d|
    a.to_vec::<f32>().map(|elements| floats(&elements)); a.item::<i64>().map(Tensor::scalar); Tensor::scalar(format!("{a} {a:?}").len() as i64);
    nn::initializer(d.init(), d.shape()); nn::Dense::new(d.size(), d.size()).weight_init(d.init()).call(a);
    nn::Dense::from_parameters(Parameter::new(b.clone()).shard(d.axis()), Some(Parameter::new(c.clone()))).call(a);
    nn::Embedding::new(d.size(), d.size()).sparse(d.flag()).shard(d.axis()).call(a); nn::PReLU::new(d.size()).call(a);
    nn::Conv1d::new(d.size(), d.size(), d.size()).stride(d.size()).groups(d.size()).padding(d.padding()).call(a);
    nn::Conv2d::new(d.size(), d.size(), d.pair()).dilation(d.size()).has_bias(d.flag()).call(a);
    nn::Conv1dTranspose::new(d.size(), d.size(), d.size()).stride(d.size()).output_padding(d.size()).call(a);
    nn::Conv2dTranspose::new(d.size(), d.size(), d.size()).stride(d.pair()).groups(d.size()).call(a);
    nn::LayerNorm::new(d.size()).epsilon(d.number()).call(a); nn::RMSNorm::new(d.size()).call(a); nn::InstanceNorm::new(d.size()).call(a);
    nn::GroupNorm::new(d.size(), d.size()).call(a);
    { let norm = nn::BatchNorm1d::new(d.size()).momentum(d.number()); norm.set_train(d.flag()); norm.call(a) };
    nn::LSTM::new(d.size(), d.size()).num_layers(d.size()).bidirectional(d.flag()).run(a, None, d.flag().then_some(b)).0;
    nn::GRU::new(d.size(), d.size()).dropout(d.number()).run(a, Some(b), None).1; nn::RNN::new(d.size(), d.size()).relu(true).call(a);
    nn::MultiheadAttention::new(d.size(), d.size()).causal(d.flag()).attend(a, b, b, d.flag().then_some(c));
    { let layer = nn::MultiheadAttention::new(d.size(), d.size()); layer.attend_cached(a, &layer.new_cache(d.size())).0 };
    a.quantize(d.pick(&[DType::Q4_1, DType::Q8_0, DType::Q6_K, d.dtype()])) + b; b.matmul(&a.quantize(DType::Q5_0).t());
    a.cast(DType::I8).quantize_with(&b.narrow(-1, 0, 1), DType::Q8_0); a.quantize(DType::Q4_0).index_select(d.axis(), &b.cast(DType::I64));
    nn::GroupedQueryAttention::new(d.size(), d.size(), d.size(), d.size()).window(d.size()).call(&(a.clone(), nn::Batch::new(&a.select(-1, 0)).layer(0)));
    { let layer = nn::Dense::new(d.size(), d.size()); nn::LoRA::attach(&layer, d.size(), d.number()).map(|_| layer.call(a)) };
    { let mut cache = nn::PagedCache::new(1, d.size(), d.size(), d.size()); let one = cache.join(); cache.step(&[(one, &vec![0; d.1])], |batch| batch.layer(d.size() % 2).attend(a, b, c, &AttentionOptions::new())) };
    llm::Sampler::new().temperature(d.number()).top_k(d.size()).top_p(d.number()).min_p(d.number()).repetition_penalty(d.number()).sample(a, &[0, 9]).map(Tensor::scalar);
    nn::TransformerEncoderLayer::new(d.size(), d.size(), d.size()).encode(a, d.flag().then_some(b));
    nn::TransformerDecoderLayer::new(d.size(), d.size(), d.size()).decode(a, b, d.flag().then_some(c), None);
    { let parameter = Parameter::new(a.clone()); parameter.assign(b).map(|()| parameter.value()) };
    { let generator = Generator::new(0); generator.set_state(&a.flatten(0, -1).cast(DType::U32)).map(|()| generator.draw(|| b.rand_like())) };
    stepped(a, b, |params| Box::new(optim::Adam::new(params, d.number()).betas(d.number(), d.number()).weight_decay(d.number())));
    stepped(a, b, |params| Box::new(optim::Accumulate::new(optim::SGD::new(params, 0.1).momentum(d.number()), d.size())));
    stepped(a, b, |params| Box::new(optim::RMSProp::new(params, 0.1).schedule(optim::Schedule::milestones(&d.shape(), d.number()))));
    stepped(a, b, |params| Box::new(optim::Momentum::new(params, d.number(), d.number())));
    stepped(a, b, |params| Box::new(optim::Adagrad::new(params, d.number()))); set_rng_state(&a.flatten(0, -1).cast(DType::U32)).map(|()| b.rand_like());
    { let parameter = Parameter::new(a.clone()); amp::LossScaler::new().initial_scale(d.number()).window(d.size()).value_and_grad(&parameter, || parameter.value() * b).map(|pair| pair.0) };
    { let layer = nn::Dropout::new(d.number()); layer.set_train(true); layer.call(a) };
    first(data::Dataset::from_tensors(a.clone()).shuffle_buffer(1, d.size()).batch(d.size()));
    first(data::Dataset::from_vec(vec![a.clone(), b.clone()]).bucket_by_length(&d.shape(), d.size(), &d.list(Dice::number)));
    { let parameter = Parameter::new(a.clone()); optim::SGD::new(parameter.clone(), 0.1).step_if(c, &Gradients::from_iter([(parameter.clone(), b.clone())])).map(|()| parameter.value()) };
    Gradients::from_iter([(Parameter::new(a.clone()), b.clone())]).clip_by_global_norm(c).clip_by_value(d.number()).global_norm();
    first(data::Dataset::from_tensors(a.clone()).shuffle(1).shard(d.size() % 2, d.size()).batch(d.size()));
    first(data::Dataset::from_vec(vec![a.clone(), b.clone()]).padded_batch(d.size(), &d.list(Dice::number)).prefetch(d.size()));
    first(data::Dataset::from_fn(d.size(), |at| Ok(Tensor::scalar(at as i64))).slice(d.size()..d.size()).batch_exact(d.size()));
    train::Metric::count(&train::TopKAccuracy(d.size()), a, b); train::Metric::count(&train::Accuracy, a, b);
    distributed::all_reduce_devices(&[a.clone(), b.clone()], distributed::ReduceOp::Max).map(last);
    jit::Signature::new().shape("x", d.dtype(), (d.size(), jit::Symbol::new("n").min(d.size()).divisor(d.size()))).example("x");
};

#[jit]
fn compiled(case: usize, seed: u64, [a, b, c]: &[Tensor; 3]) -> Tensor {
    OPERATIONS[case].1(a, b, c, &Dice::new(seed))
}

/// Without its elements if there are too many to read: a view can stand for any number.
fn outcome(x: Tensor) -> Result<(DType, Vec<usize>, Vec<f64>)> {
    x.check()?;
    Ok((x.dtype(), x.shape().to_vec(), if (1..1 << 16).contains(&x.numel().get()) { values(&x) } else { Vec::new() }))
}

fn throw(case: usize, run: fn(&Tensor, &Tensor, &Tensor, &Dice) -> Tensor, seed: u64, tensors: &[Tensor; 3]) -> bool {
    let [a, b, c] = tensors;
    set_seed(seed);
    let eager = outcome(run(a, b, c, &Dice::new(seed)));
    if case < OPERATIONS.len() {
        set_seed(seed);
        match (&eager, &outcome(compiled(case, seed, tensors))) {
            (Ok(eager), Ok(actual)) => {
                assert_eq!((actual.0, &actual.1), (eager.0, &eager.1));
                assert_near(&actual.2, &eager.2, if actual.0.size() < 4 { 2e-2 } else { 1e-4 }, "compiled");
            }
            (Err(_), Err(_)) => {}
            // Only one of the two may need the memory.
            (Err(error), _) | (_, Err(error)) => assert!(error.kind() == ErrorKind::Memory, "only one fails: {error}"),
        }
    }
    if eager.as_ref().is_ok_and(|outcome| outcome.1.iter().all(|&size| size < 1 << 16)) {
        _ = grad(a, |a| run(a, b, c, &Dice::new(seed)).cast(DType::F32).sum_all()).map(outcome);
    }
    eager.is_ok()
}

const CAPPED: &str = "SPORECAST_TEST_CAPPED";

fn throw_all() {
    let (mut faults, mut passed) = (Vec::new(), 0);
    let rounds = u64::from(cases(if stress() { 3000 } else { 60 }));
    for (case, (name, run)) in OPERATIONS.iter().chain(OTHERS).enumerate() {
        for seed in (0..rounds).map(|round| (round << 16 | case as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)) {
            let tensors = Dice::new(seed ^ 1).tensors();
            let types = tensors.each_ref().map(|tensor| format!("{} {}", tensor.dtype(), tensor.shape()));
            match catch_unwind(AssertUnwindSafe(|| throw(case, *run, seed, &tensors))) {
                Ok(is_ok) => passed += u64::from(is_ok),
                Err(_) => {
                    faults.push(format!("{name}, on {types:?} with the seed {seed}"));
                    break;
                }
            }
        }
    }
    let calls = rounds * (OPERATIONS.len() + OTHERS.len()) as u64;
    println!("{} cases, {calls} calls, {passed} of which give a value", OPERATIONS.len() + OTHERS.len());
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    assert!(passed > calls / 5 && passed < calls / 5 * 4);
}

#[test]
fn no_call_panics_or_aborts() {
    throw_all();
}

#[test]
#[cfg(target_os = "linux")]
fn nor_does_one_within_two_gibibytes() {
    in_limited_process("-v 2097152", &[(CAPPED, "1"), ("SPORECAST_DEVICE", "cpu")], throw_all);
}
