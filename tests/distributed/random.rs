//! Ranks that do different work draw different numbers, and ranks that do the same work draw the same.

use crate::launch::on_ranks;
use crate::support::*;
use sporecast::distributed::{DataParallel, all_gather};
use sporecast::prelude::*;

/// Among the ranks.
fn distinct(x: &Tensor) -> usize {
    let all = all_gather(&x.unsqueeze(0)).unbind(0);
    std::collections::BTreeSet::from_iter(all.iter().map(|one| format!("{:?}", values(one)))).len()
}

#[test]
fn a_generator_in_a_data_parallel_model_draws_for_its_rank() {
    on_ranks(&[3], |_, ranks| {
        let (inside, outside, w) = (Generator::new(1), Generator::new(1), Parameter::new(Tensor::ones([])));
        let draws = [false, true].map(|is_compiled| {
            maybe_compiled(is_compiled, |generator: &Generator| Ok(generator.draw(|| Tensor::rand([4]))))
        });
        assert_eq!(distinct(&draws[1](&inside)), 1);
        let _all = DataParallel::new(&(&w, &inside))?;
        let state = inside.get_state();
        let [eager, compiled] = draws.each_ref().map(|draw| inside.set_state(&state).map(|()| draw(&inside)).unwrap());
        assert_eq!(values(&eager), values(&compiled));
        assert_eq!([&eager, &draws[1](&outside), &inside.get_state()].map(distinct), [ranks, 1, 1]);
        Ok(())
    });
}

#[test]
fn dropout_differs_on_split_outputs_and_agrees_on_whole_ones() {
    #[jit]
    fn passed(x: &Tensor) -> Tensor {
        x + 0
    }
    on_ranks(&[2, 3], |_, ranks| {
        let up = nn::Dense::new(6, 48 * ranks).shard_outputs().gather_output(false);
        let down = nn::Dense::new(48 * ranks, 48).shard_inputs();
        distributed::synchronize(&(&up, &down))?;
        let mask = |x: &Tensor| ops::dropout(&(x.abs() + 1), 0.5).eq(0).cast(DType::F32);
        let masks = |x: &Tensor| {
            let part = up.call(x).relu();
            let heads = part.reshape([2, 12, 4]) * 0.0;
            let attended = ops::attention(&heads, &heads, &(&heads + 1), &ops::AttentionOptions::new().dropout(0.5));
            let is_positive = x.sum_all().gt(0);
            let (chosen, whole) =
                cond(&is_positive, || (part.tanh(), down.call(&part)), || (part.sin(), down.call(&part)));
            let stepped = scan((), &part, |(), row| ((), mask(&row))).1;
            Ok((
                [mask(&part), mask(&passed(&part)), attended, mask(&chosen), stepped],
                [mask(&down.call(&part)), mask(&whole)],
            ))
        };
        let [eager, compiled] = [false, true].map(|is_compiled| {
            set_seed(4);
            maybe_compiled(is_compiled, masks)(&Tensor::ones([2, 6]))
        });
        assert_eq!((eager.0.each_ref().map(distinct), eager.1.each_ref().map(distinct)), ([ranks; 5], [1; 2]));
        for (eager, compiled) in eager.0.iter().chain(&eager.1).zip(compiled.0.iter().chain(&compiled.1)) {
            assert_close(compiled, eager, 1e-5, "compiled");
        }
        Ok(())
    });
}
