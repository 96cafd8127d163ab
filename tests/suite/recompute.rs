//! Computing activations again in the backward pass.

use crate::support::*;
use sporecast::ErrorKind;
use sporecast::prelude::*;

fn block() -> nn::SequentialCell {
    set_seed(4);
    nn::SequentialCell::new()
        .append(nn::Dense::new(3, 3))
        .append(nn::BatchNorm::new(3))
        .append(nn::Dropout::new(0.5))
        .append(nn::Tanh)
}

fn twice(net: &nn::SequentialCell, x: &Tensor) -> Tensor {
    (net.call(&net.call(x)) + Tensor::rand([3])).square().sum_all()
}

#[test]
fn gradients_statistics_and_random_numbers_are_those_without_it() {
    #[jit]
    fn recomputing_step(net: &nn::SequentialCell, x: &Tensor) -> Result<(Tensor, Gradients)> {
        value_and_grad(net, || twice(net, x))
    }
    #[jit]
    fn recomputing_forward(net: &nn::SequentialCell, x: &Tensor) -> Tensor {
        twice(net, x)
    }
    type Step = fn(&nn::SequentialCell, &Tensor) -> Result<(Tensor, Gradients)>;
    let outcome = |step: Step, is_recomputed| {
        let net = block();
        net.set_train(true);
        net.set_recompute(is_recomputed).unwrap();
        let mut all = Vec::new();
        for rows in [4, 6] {
            let (loss, gradients) = step(&net, &Tensor::randn([rows, 3])).unwrap();
            all.extend(
                gradients.iter().map(|(_, tensor)| tensor.clone()).chain([loss]).flat_map(|tensor| values(&tensor)),
            );
        }
        all.into_iter()
            .chain(net.get_parameters().iter().flat_map(|parameter| values(&parameter.value())))
            .collect::<Vec<_>>()
    };
    let steps: [Step; 4] = [
        |net, x| value_and_grad(net, || twice(net, x)),
        recomputing_step,
        |net, x| value_and_grad(net, || recomputing_forward(net, x)),
        |net, x| value_and_grad(net, || recompute(|| twice(net, x))),
    ];
    let expected = outcome(steps[0], false);
    steps
        .iter()
        .enumerate()
        .for_each(|(case, &step)| assert_near(&outcome(step, true), &expected, 1e-5, &format!("case {case}")));
    assert_traces("recomputing_step", 1);
    assert_traces("recomputing_forward", 1);
}

#[test]
fn it_composes_with_the_other_transformations() {
    fn tangle(x: &Tensor, wrap: bool) -> Result<Tensor> {
        let inner = |x: &Tensor| {
            let sums = scan(Tensor::zeros([]), x, |sum, x| (sum.sin() + &x, x)).0;
            x.masked_select(&x.gt(0)).pow(3).sum_all() * sums
        };
        let part = |x: &Tensor| if wrap { recompute(|| inner(x)) } else { inner(x) };
        let rows = |x: &Tensor| vmap(x, |x| if wrap { recompute(|| x.sin()) } else { x.sin() }).sum_all();
        grad(x, |x| grad(x, |x| part(x) + rows(x)).map(|slope| slope.square().sum_all()))
    }
    #[jit]
    fn compiled_tangle(x: &Tensor) -> Result<Tensor> {
        tangle(x, true)
    }
    let x = floats(&[0.5, -1.0, 0.8]);
    for result in [tangle(&x, true), compiled_tangle(&x)] {
        assert_close(&result.unwrap(), &tangle(&x, false).unwrap(), 1e-5, "second derivatives");
    }
}

#[test]
fn a_tensor_that_leaks_out_is_an_error() {
    fn leaking(x: &Tensor) -> Result<Tensor> {
        let mut hidden = None;
        grad(x, |x| recompute(|| hidden.insert(x.exp()).sin()) + hidden.unwrap())
    }
    #[jit]
    fn compiled_leak(x: &Tensor) -> Result<Tensor> {
        leaking(x)
    }
    for run in [leaking, compiled_leak] {
        assert_error(&run(&Tensor::ones([])).unwrap_err(), ErrorKind::Compile, "return it from");
    }
}

#[test]
fn it_more_than_halves_the_planned_memory_of_twelve_blocks() {
    #[jit]
    fn deep_step(blocks: &Vec<nn::TransformerEncoderLayer>, opt: &optim::Adam, x: &Tensor) -> Result<()> {
        opt.step(
            &value_and_grad(blocks, || blocks.iter().fold(x.clone(), |x, block| block.call(&x)).square().mean_all())?.1,
        )
    }
    let blocks =
        Vec::from_iter((0..12).map(|_| nn::TransformerEncoderLayer::new(64, 4, 256).causal(true).norm_first(true)));
    let (opt, x) = (optim::Adam::new(blocks.trainable_params(), 1e-3), Tensor::zeros([8, 128, 64]));
    let [whole, recomputed] = [false, true].map(|is_recomputed| {
        blocks.iter().for_each(|block| block.set_recompute(is_recomputed).unwrap());
        jit::inspect(|| deep_step(&blocks, &opt, &x)).unwrap()
    });
    println!(
        "{} bytes and {} FLOP; recomputed, {} and {}",
        whole.arena_bytes, whole.flops, recomputed.arena_bytes, recomputed.flops
    );
    assert!(2 * recomputed.arena_bytes < whole.arena_bytes && 5 * recomputed.flops < 7 * whole.flops);
}

#[test]
fn mixed_precision_is_the_same_the_second_time() -> Result<()> {
    #[jit]
    fn mixed_step(net: &nn::SequentialCell, x: &Tensor) -> Result<(Tensor, Gradients)> {
        value_and_grad(net, || mixed(net, x))
    }
    fn mixed(net: &nn::SequentialCell, x: &Tensor) -> Tensor {
        amp::autocast(amp::Policy::new(amp::Level::O1, DType::BF16), || twice(net, x)).cast(DType::F32)
    }
    let gradients = |is_recomputed, is_compiled| {
        let (net, x) = (block(), counting([4, 3]).sin());
        net.set_recompute(is_recomputed)?;
        let (_, gradients) = if is_compiled { mixed_step(&net, &x) } else { value_and_grad(&net, || mixed(&net, &x)) }?;
        Ok::<_, sporecast::Error>(Vec::from_iter(gradients.iter().flat_map(|(_, gradient)| values(gradient))))
    };
    // In `f32` the second pass would differ by a thousandth.
    for is_compiled in [false, true] {
        assert_near(&gradients(true, is_compiled)?, &gradients(false, is_compiled)?, 1e-6, "the gradients");
    }
    Ok(())
}
