//! The workloads for a GPU. They run in `bf16`, or in `f32` if the name ends in `_f32`.

use crate::gpt::Gpt;
use crate::resnet::ResNet18;
use crate::units::{self, Unit, Way};
use sporecast::prelude::*;

pub const NAMES: [&str; 9] = [
    "matmul",
    "attention",
    "attention_train",
    "norm_gelu",
    "gpt2_train",
    "gpt2_ragged",
    "resnet18_train",
    "gpt2_decode",
    "eager_ops",
];

const VOCABULARY: usize = 50304;
const WIDTH: usize = 768;

pub fn unit(name: &str) -> Option<Result<Unit>> {
    let (name, dtype) = name.strip_suffix("_f32").map_or((name, DType::BF16), |name| (name, DType::F32));
    let normal = |shape: &[usize]| Tensor::randn(shape).cast(dtype);
    let heads = || normal(&[8, 16, 2048, 64]);
    let tokens = |length: usize| [(); 2].map(|()| Tensor::randint(0, VOCABULARY as i64, [8, length])).into();
    let gpt2 = || Gpt::new(VOCABULARY, 1024, WIDTH, 12, 12);
    Some(Ok(match name {
        "matmul" => {
            let [a, b] = [(); 2].map(|()| normal(&[8192, 8192]));
            Box::new(move || a.matmul(&b).check())
        }
        "attention" => {
            let [q, k, v] = [(); 3].map(|()| heads());
            Box::new(move || attend(&q, &k, &v).check())
        }
        "attention_train" => {
            let (inputs, gradient) = ((0..3).map(|_| Parameter::new(heads())).collect(), heads());
            Box::new(move || attend_backward(&inputs, &gradient)?.iter().try_for_each(Tensor::check))
        }
        "norm_gelu" => {
            let ([x, residual], [gamma, beta]) =
                ([(); 2].map(|()| normal(&[65536, 1024])), [(); 2].map(|()| normal(&[1024])));
            Box::new(move || units::norm_gelu(&x, &residual, &gamma, &beta).check())
        }
        "gpt2_train" => training(dtype, gpt2(), vec![tokens(1024)]),
        "gpt2_ragged" => training(dtype, gpt2(), (0..40).map(|step| tokens(128 + 353 * step % 897)).collect()),
        "resnet18_train" => {
            training(dtype, ResNet18::new(), vec![(Tensor::randn([128, 3, 224, 224]), Tensor::randint(0, 1000, [128]))])
        }
        "gpt2_decode" => return Some(decoding(dtype)),
        "eager_ops" => {
            let x = normal(&[1024]);
            Box::new(move || (0..1000).fold(x.clone(), |sum, _| sum + &x).check())
        }
        _ => return None,
    }))
}

fn training(dtype: DType, net: impl Construct + 'static, batches: Vec<(Tensor, Tensor)>) -> Unit {
    match dtype {
        DType::F32 => units::training(Way::Checked, net, batches),
        _ => units::training(
            Way::Checked,
            amp::auto_mixed_precision(net, amp::Policy::new(amp::Level::Auto, dtype)),
            batches,
        ),
    }
}

#[jit]
fn attend(q: &Tensor, k: &Tensor, v: &Tensor) -> Tensor {
    ops::attention(q, k, v, &ops::AttentionOptions::new().causal(true))
}

#[jit]
fn attend_backward(inputs: &Vec<Parameter>, gradient: &Tensor) -> Result<Vec<Tensor>> {
    let loss = || (attend(&inputs[0].value(), &inputs[1].value(), &inputs[2].value()) * gradient).sum_all();
    let (_, grads) = value_and_grad(inputs, loss)?;
    Ok(inputs.iter().filter_map(|input| grads.get(input).cloned()).collect())
}

#[derive(Cell)]
struct Decoder {
    token: nn::Embedding,
    place: nn::Embedding,
    layers: Vec<nn::TransformerEncoderLayer>,
    norm: nn::LayerNorm,
}

#[jit]
fn next_token(net: &Decoder, tokens: &Tensor, caches: &[nn::KvCache]) -> (Tensor, Vec<nn::KvCache>) {
    let mut x = net.token.call(tokens) + net.place.call(&(Tensor::arange(tokens.dim(1)) + caches[0].len()));
    let through = |(layer, cache): (&nn::TransformerEncoderLayer, _)| {
        let longer;
        (x, longer) = layer.encode_cached(&x, cache);
        longer
    };
    let caches = net.layers.iter().zip(caches).map(through).collect();
    let logits = net.norm.call(&x.select(1, -1)).matmul(&net.token.embedding_table.value().t());
    (logits.argmax(-1).unsqueeze(0), caches)
}

fn decoding(dtype: DType) -> Result<Unit> {
    let layer = |_| {
        let layer = nn::TransformerEncoderLayer::new(WIDTH, 12, 4 * WIDTH).activation(Tensor::gelu);
        layer.dropout(0.0).norm_first(true).causal(true)
    };
    let net = Decoder {
        token: nn::Embedding::new(VOCABULARY, WIDTH),
        place: nn::Embedding::new(1024, WIDTH),
        layers: (0..12).map(layer).collect(),
        norm: nn::LayerNorm::new(WIDTH),
    };
    net.cast(dtype)?;
    let prompt = Tensor::randint(0, VOCABULARY as i64, [1, 16]);
    Ok(Box::new(move || {
        let mut state = (prompt.clone(), Vec::from_iter(net.layers.iter().map(|layer| layer.self_attn.new_cache(1))));
        for _ in 0..128 {
            state = next_token(&net, &state.0, &state.1);
            state.0.item::<i64>()?;
        }
        Ok(())
    }))
}
