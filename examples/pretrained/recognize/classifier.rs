//! ResNet-18 with the weights that timm has trained on ImageNet.

use crate::{hub, resnet::ResNet18};
use sporecast::prelude::*;

pub const MODEL: &str = "timm/resnet18.a1_in1k";

pub fn pretrained(model: &str) -> Result<ResNet18> {
    let mut weights = io::Weights::open(hub::file(model, "model.safetensors")?)?;
    for block in 0..8 {
        weights =
            weights.rename(&[(&format!("layer{}.{}.", block / 2 + 1, block % 2), &format!("blocks.{block}."))])?;
    }
    let weights = weights.rename(&[
        (".conv1.", ".first.conv."),
        (".bn1.", ".first.bn."),
        (".conv2.", ".second.conv."),
        (".bn2.", ".second.bn."),
        ("downsample.0.", "downsample.conv."),
        ("downsample.1.", "downsample.bn."),
        ("conv1.", "stem.conv."),
        ("bn1.", "stem.bn."),
        ("bn.weight", "bn.gamma"),
        ("bn.bias", "bn.beta"),
        ("running_mean", "moving_mean"),
        ("running_var", "moving_variance"),
    ])?;
    let net = ResNet18::new();
    weights.load_into(&net)?;
    Ok(net)
}
