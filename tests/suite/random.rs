//! Random numbers: their distributions, and that eager and compiled code draw the same ones.

use crate::support::*;
use sporecast::prelude::*;

#[test]
fn draws_have_the_right_moments_and_ranges() {
    set_seed(11);
    let rows = [
        (Tensor::rand([100_000]), [0.5, 1.0 / 12.0], 0.0..1.0),
        (Tensor::randn([100_000]), [0.0, 1.0], -6.0..6.0),
        (Tensor::randint(-2, 3, [100_000]), [0.0, 2.0], -2.0..2.5),
        (ops::dropout(&Tensor::ones([100_000]), 0.2), [1.0, 0.25], 0.0..1.26),
    ];
    for (x, moments, range) in rows {
        assert_near(&values(&ops::stack(&[x.mean_all(), x.var_all(0)], 0)), &moments, 0.015, "mean and variance");
        assert!(values(&x).iter().all(|value| range.contains(value)));
    }
}

#[test]
fn a_seed_repeats_its_draws_whatever_the_order_of_reading() {
    let draw = |seed| {
        set_seed(seed);
        [Tensor::rand([8]), Tensor::rand([8])]
    };
    let ([a, b], [c, d]) = (draw(1), draw(1));
    let (second, first) = (values(&b), values(&a));
    assert!(first != second && first != values(&draw(2)[0]));
    assert_eq!((first, second), (values(&c), values(&d)));
}

#[test]
fn compiled_code_draws_afresh_and_as_eager_code_does() {
    fn second_draw(x: &Tensor) -> Tensor {
        let unused = Tensor::rand([2, 3]);
        Tensor::randint(0, 100, unused.shape()) + x.randn_like().sum_all()
    }
    #[jit]
    fn compiled_draw(x: &Tensor) -> Tensor {
        second_draw(x)
    }
    let [compiled, eager] = [compiled_draw, second_draw].map(|function| {
        set_seed(4);
        (0..20).flat_map(|call| values(&function(&Tensor::rand([call % 3])))).collect::<Vec<_>>()
    });
    assert_near(&compiled, &eager, 1e-6, "twenty calls");
    assert!((1..20).all(|call| !eager.chunks(6).take(call).any(|earlier| earlier == &eager[6 * call..][..6])));
}

#[test]
fn the_gradient_of_dropout_uses_the_forward_mask() {
    #[jit]
    fn dropped(x: &Tensor) -> Tensor {
        ops::dropout(x, 0.5)
    }
    for _ in 0..2 {
        let mut output = Vec::new();
        let gradient = grad(&Tensor::ones([256]), |x| {
            let y = dropped(x);
            output = values(&y);
            y.sum_all()
        });
        assert_values(&gradient.unwrap(), &output);
    }
}

#[test]
fn threads_without_a_seed_of_their_own_draw_different_numbers() {
    let draw = || std::thread::spawn(|| values(&Tensor::rand([8]))).join().unwrap();
    in_own_process(&[], || {
        let [first, second] = [(); 2].map(|()| {
            set_seed(9);
            [values(&Tensor::rand([8])), draw(), draw()]
        });
        assert!(first == second && first[0] != first[1] && first[1] != first[2]);
    });
}

#[test]
fn a_seed_from_another_thread_does_not_split_a_trace() {
    #[jit]
    fn interrupted() -> Tensor {
        let first = Tensor::rand([4]);
        std::thread::spawn(|| set_seed(77)).join().unwrap();
        first.ne(Tensor::rand([4])).all_all()
    }
    (0..2).for_each(|_| assert_values(&interrupted(), &[1.0]));
}

#[test]
fn a_generator_is_a_stream_of_its_own_that_can_be_saved() {
    fn noise(generator: &Generator) -> Tensor {
        generator
            .draw(|| Tensor::randn([2]) + cond(&Tensor::rand([]).lt(2), || Tensor::rand([2]), || Tensor::zeros([2])))
            + Tensor::rand([2])
    }
    #[jit]
    fn compiled_noise(generator: &Generator) -> Tensor {
        noise(generator)
    }
    let draws = |draw: fn(&Generator) -> Tensor| {
        let generator = Generator::new(0);
        // The offset's low half is about to wrap.
        generator.set_state(&Tensor::from_vec(vec![5, 0, u32::MAX - 5, 0], 4)).unwrap();
        set_seed(1);
        ([(); 3].map(|()| values(&draw(&generator))).concat(), values(&generator.get_state()))
    };
    let ((eager, state), (compiled, same)) = (draws(noise), draws(compiled_noise));
    assert_near(&compiled, &eager, 1e-5, "compiled");
    assert_eq!((&state, &same), (&vec![5.0, 0.0, 6.0, 1.0], &state));
    assert_traces("compiled_noise", 1);

    let (generator, before) = (Generator::new(7), (set_seed(7), sporecast::get_rng_state()).1);
    let first = values(&Tensor::rand([3]));
    assert_eq!((values(&generator.draw(|| Tensor::rand([3]))), generator.initial_seed().unwrap()), (first.clone(), 7));
    sporecast::set_rng_state(&before).unwrap();
    assert_eq!(values(&Tensor::rand([3])), first);
}

#[test]
fn multinomial_draws_by_the_weights() {
    #[jit]
    fn compiled_classes(weights: &Tensor, samples: usize, replacement: bool) -> Tensor {
        weights.multinomial(samples, replacement)
    }
    let weights = floats(&[0.0, 1.0, 0.0, 3.0, 4.0, 0.0]);
    for (rows, samples, replacement) in [(4000, 1, true), (2, 2000, true), (4000, 3, false)] {
        let weights = weights.broadcast_to([rows, 6]);
        let eager = (set_seed(2), weights.multinomial(samples, replacement)).1;
        assert_close(&(set_seed(2), compiled_classes(&weights, samples, replacement)).1, &eager, 0.0, "compiled");
        let shares = if replacement { eager.flatten(0, 1) } else { eager.i((.., 0)) }.one_hot(6).mean(0);
        assert_within(&values(&shares), &[0.0, 0.125, 0.0, 0.375, 0.5, 0.0], 0.025, "the shares");
        assert_values(&shares.i(0), &[0.0]);
        assert!(replacement || values(&eager.sum(1)).iter().all(|&sum| sum == 8.0), "each class comes once");
    }
    for (weights, samples, words) in
        [(&[1.0, -1.0], 1, "not negative"), (&[0.0, 0.0], 1, "above 0"), (&[1.0, 0.0], 2, "for every sample")]
    {
        for drawn in [floats(weights).multinomial(samples, false), compiled_classes(&floats(weights), samples, false)] {
            assert!(drawn.check().unwrap_err().to_string().contains(words), "{words}");
        }
    }
}

#[test]
fn draws_inside_draws_of_one_generator_repeat_nothing() {
    let draws = [false, true].map(|is_compiled| {
        let generator = Generator::new(4);
        let nested = maybe_compiled(is_compiled, |generator: &Generator| {
            Ok(generator
                .draw(|| ops::concat(&[Tensor::rand([2]), generator.draw(|| Tensor::rand([2])), Tensor::rand([2])], 0)))
        });
        [(); 3].map(|()| values(&nested(&generator))).concat()
    });
    assert_eq!(draws[0], draws[1]);
    assert_eq!(std::collections::BTreeSet::from_iter(draws[0].iter().map(|x| x.to_bits())).len(), 18);
}

#[test]
fn threads_that_draw_from_one_generator_take_turns() {
    let (shared, alone) = (Generator::new(6), Generator::new(6));
    let draw = |generator: &Generator, count| {
        Vec::from_iter(
            (0..count).map(|_| values(&generator.draw(|| (std::thread::yield_now(), Tensor::rand([])).1))[0]),
        )
    };
    let mut together = std::thread::scope(|scope| {
        [(); 4].map(|()| scope.spawn(|| draw(&shared, 50))).map(|thread| thread.join().unwrap()).concat()
    });
    let mut in_order = draw(&alone, 200);
    [&mut together, &mut in_order].into_iter().for_each(|draws| draws.sort_by(f64::total_cmp));
    assert_eq!(together, in_order);
}
