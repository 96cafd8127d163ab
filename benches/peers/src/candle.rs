//! The workloads on candle's CPU back end.

use crate::{BATCH, GPT, LENET, MLP, TINY, Unit};
use candle_core::{D, DType, Device, Module, Result, Tensor};
use candle_nn::{Activation, AdamW, Conv2dConfig, Optimizer, ParamsAdamW, Sequential, VarBuilder, VarMap};
use candle_nn::{conv2d, embedding, linear, loss, ops, seq};

const CPU: &Device = &Device::Cpu;

fn mlp(sizes: [usize; 4], weights: &VarBuilder) -> Result<Sequential> {
    let dense = |at: usize| linear(sizes[at], sizes[at + 1], weights.pp(at));
    Ok(seq().add(dense(0)?).add(Activation::Relu).add(dense(1)?).add(Activation::Relu).add(dense(2)?))
}

fn lenet(weights: &VarBuilder) -> Result<Sequential> {
    let conv = |inputs, outputs, padding| {
        conv2d(inputs, outputs, 5, Conv2dConfig { padding, ..Default::default() }, weights.pp("conv").pp(inputs))
    };
    let pool = |x: &Tensor| x.relu()?.max_pool2d(2);
    Ok(seq()
        .add(conv(1, 6, 2)?)
        .add_fn(pool)
        .add(conv(6, 16, 0)?)
        .add_fn(pool)
        .add_fn(|x| x.flatten_from(1))
        .add(mlp(LENET, weights)?))
}

/// Candle's fused layer norm has no gradient.
fn norm(width: usize, weights: VarBuilder) -> Result<impl Fn(&Tensor) -> Result<Tensor> + use<>> {
    let [gamma, beta] = [("gamma", 1.0), ("beta", 0.0)]
        .map(|(name, start)| weights.get_with_hints(width, name, candle_nn::Init::Const(start)));
    let (gamma, beta) = (gamma?, beta?);
    Ok(move |x: &Tensor| ops::layer_norm_slow(x, &gamma, &beta, 1e-5))
}

fn gpt(weights: &VarBuilder) -> Result<Sequential> {
    let [batch, length, vocabulary, width, heads, layers, longest] = GPT;
    let (token, place) =
        (embedding(vocabulary, width, weights.pp("token"))?, embedding(longest, width, weights.pp("place"))?);
    let mut net = seq()
        .add_fn(move |x| token.forward(x)?.broadcast_add(&place.forward(&Tensor::arange(0, length as u32, CPU)?)?));
    for weights in (0..layers).map(|layer| weights.pp(layer)) {
        let dense = |name, inputs, outputs| linear(inputs * width, outputs * width, weights.pp(name));
        let (qkv, projection, up, down) =
            (dense("qkv", 1, 3)?, dense("projection", 1, 1)?, dense("up", 1, 4)?, dense("down", 4, 1)?);
        let (first, second, mask) = (
            norm(width, weights.pp("ln1"))?,
            norm(width, weights.pp("ln2"))?,
            Tensor::tril2(length, DType::F32, CPU)?.log()?,
        );
        net = net.add_fn(move |x| {
            let joint = qkv.forward(&first(x)?)?.reshape((batch, length, 3 * heads, ()))?.transpose(1, 2)?;
            let part = |part: usize| joint.narrow(1, part * heads, heads)?.contiguous();
            let scores = (part(0)?.matmul(&part(1)?.t()?)? / ((width / heads) as f64).sqrt())?.broadcast_add(&mask)?;
            let mixed = ops::softmax(&scores, D::Minus1)?.matmul(&part(2)?)?.transpose(1, 2)?.reshape(x.shape())?;
            let x = (x + projection.forward(&mixed)?)?;
            &x + down.forward(&up.forward(&second(&x)?)?.gelu()?)?
        });
    }
    Ok(net
        .add_fn(norm(width, weights.pp("ln"))?)
        .add(linear(width, vocabulary, weights.pp("head"))?)
        .add_fn(|x| x.flatten_to(1)))
}

fn integers(shape: &[usize], end: usize) -> Result<Tensor> {
    Tensor::rand(0.0, end as f64, shape, CPU)?.to_dtype(DType::U32)
}

pub fn unit(name: &str) -> Result<Option<Unit>> {
    let (variables, normal) = (VarMap::new(), |shape: &[usize]| Tensor::randn(0f32, 1.0, shape, CPU));
    let weights = VarBuilder::from_varmap(&variables, DType::F32, CPU);
    let (net, x, labels) = match name {
        "tiny_infer" => {
            mlp(TINY, &weights)?;
            let frozen = variables
                .data()
                .lock()
                .expect("one thread")
                .iter()
                .map(|(name, variable)| (name.clone(), variable.as_detached_tensor()))
                .collect();
            let (net, x) = (mlp(TINY, &VarBuilder::from_tensors(frozen, DType::F32, CPU))?, normal(&[1, TINY[0]])?);
            return Ok(Some(Box::new(move || drop(std::hint::black_box(net.forward(&x).expect("the shapes fit"))))));
        }
        "mlp_train" => (mlp(MLP, &weights)?, normal(&[BATCH, MLP[0]])?, integers(&[BATCH], 10)?),
        "lenet_train" => (lenet(&weights)?, normal(&[BATCH, 1, 28, 28])?, integers(&[BATCH], 10)?),
        "gpt_train" => (gpt(&weights)?, integers(&GPT[..2], GPT[2])?, integers(&[GPT[0] * GPT[1]], GPT[2])?),
        _ => return Ok(None),
    };
    let mut adam = AdamW::new(variables.all_vars(), ParamsAdamW { weight_decay: 0.0, ..Default::default() })?;
    let mut step = move || adam.backward_step(&loss::cross_entropy(&net.forward(&x)?, &labels)?);
    Ok(Some(Box::new(move || step().expect("the shapes fit"))))
}
