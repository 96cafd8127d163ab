//! Weights that wait on the host or on disk, and batches that are moved ahead.

use crate::support::*;
use sporecast::ErrorKind;
use sporecast::prelude::*;
use sporecast::train::Offloaded;

fn adam(parameters: ParameterTuple) -> optim::Adam {
    optim::Adam::new(parameters, 1e-2).epsilon(1e-4)
}

/// It has statistics, random numbers and a tied weight.
fn net() -> nn::SequentialCell {
    set_seed(3);
    let tied = nn::Dense::new(4, 4);
    let again = nn::Dense::from_parameters(tied.weight.clone(), None);
    let net = nn::SequentialCell::new().append(nn::BatchNorm::new(4)).append(tied).append(nn::Dropout::new(0.2));
    let net = net.append(nn::Tanh).append(again);
    net.set_train(true);
    net
}

#[test]
fn an_offloaded_model_trains_as_one_in_memory() -> Result<()> {
    let (folder, x, whole) = (tempfile::tempdir().unwrap(), counting([6, 4]).sin(), net());
    let (opt, loss) = (adam(whole.trainable_params()), |y: &Tensor| ops::mse_loss(y, &x.cos()));
    let steps = if x.device() == Device::CPU { 20 } else { 2 };
    let step = |_| {
        let (loss, gradients) = value_and_grad(&whole, || loss(&whole.call(&x)))?;
        opt.step(&gradients.clip_by_global_norm(0.5)).map(|()| loss)
    };
    let expected = ops::stack(&(0..steps).map(step).collect::<Result<Vec<_>>>()?, 0);
    for place in [nn::Swap::Host, nn::Swap::Disk(folder.path().into())] {
        let model = Offloaded::new(net(), adam, place)?.max_norm(0.5);
        let losses = (0..steps).map(|_| model.step(&x, loss)).collect::<Result<Vec<_>>>()?;
        assert_close(&ops::stack(&losses, 0), &expected, 1e-5, "the losses");
        // A step that fails changes nothing, and a checkpoint brings all back.
        assert_error(&model.step(&x, |y| y.reshape([5])).unwrap_err(), ErrorKind::Shape, "[5]");
        let path = folder.path().join("model.safetensors");
        io::Weights::of(&model).save(&path)?;
        model.step(&x, loss)?;
        model.restore(&path)?;
        let trained = io::Weights::of(&model).tensors;
        io::Weights::of(&whole)
            .tensors
            .iter()
            .for_each(|(name, expected)| assert_close(&trained[name], expected, 1e-5, name));
    }
    Ok(())
}

#[test]
fn a_model_trains_in_a_third_of_the_memory_of_its_weights() {
    in_own_process(&[("SPORECAST_DEVICE", "cpu")], || {
        const LAYERS: usize = 100;
        let (folder, x) = (tempfile::tempdir().unwrap(), Tensor::ones([1, 256]));
        let layers = |count| (0..count).fold(nn::SequentialCell::new(), |net, _| net.append(nn::Dense::new(256, 256)));
        let train = |count| {
            let model = Offloaded::new(layers(count), adam, nn::Swap::Disk(folder.path().into())).unwrap();
            [(); 2].map(|()| values(&model.step(&x, |y| y.square().mean_all()).unwrap())[0])
        };
        train(1);
        let (losses, peak) = crate::resources::peak_during(|| train(LAYERS));
        assert!(losses[1] != losses[0] && peak < LAYERS * 256 * 256 * 4 / 3, "{peak} bytes, {losses:?}");
    });
}

#[test]
fn a_sink_loads_the_next_batches_while_one_is_in_use() -> Result<()> {
    let (device, (sender, loaded)) = (Tensor::zeros([]).device(), std::sync::mpsc::channel());
    let set = data::Dataset::from_tensors(counting([6, 2]).to(Device::CPU)).batch(2).map(move |batch: Tensor| {
        sender.send(()).unwrap();
        batch
    });
    let mut batches = set.sink(device, 2).epoch(0);
    let first = batches.next().unwrap()?;
    assert_eq!(loaded.iter().take(3).count(), 3);
    let all = [Ok(first)].into_iter().chain(batches).collect::<Result<Vec<_>>>()?;
    assert!(all.iter().all(|batch| batch.device() == device));
    assert_close(&ops::concat(&all, 0), &counting([6, 2]), 0.0, "the batches");
    Ok(())
}
