//! A cell's settings belong to that cell. Each test marks cells with a hook that multiplies the output by ten.

use crate::support::*;
use sporecast::ErrorKind;
use sporecast::prelude::*;
use std::sync::Arc;

fn weight(factor: f64) -> Parameter {
    Parameter::new(Tensor::full([1, 1], factor))
}

/// `factor * x`.
fn times(factor: f64) -> nn::Dense {
    nn::Dense::from_parameters(weight(factor), None)
}

fn mark(cell: &impl Construct) -> sporecast::HookHandle {
    cell.register_forward_hook(|_, y| y * 10).unwrap()
}

#[jit(fullgraph)]
fn compiled_call(cell: &dyn Construct, x: &Tensor) -> Tensor {
    cell.call(x)
}

/// What the cell makes of 1, eagerly and compiled. All cells share one function, and so its cache.
#[track_caller]
fn assert_gives(cell: &dyn Construct, expected: f64) {
    let x = Tensor::ones([1, 1]);
    assert_eq!([cell.call(&x), compiled_call(cell, &x)].map(|y| values(&y)[0]), [expected; 2]);
}

/// It has no field for its settings.
#[derive(Cell, Clone)]
struct Block {
    first: nn::Dense,
    second: nn::Dense,
    scale: Parameter,
    factor: f64,
}

impl Construct for Block {
    fn construct(&self, x: &Tensor) -> Tensor {
        self.second.call(&self.first.call(x)) * &self.scale * self.factor
    }
}

fn block() -> Block {
    Block { first: times(2.0), second: times(3.0), scale: weight(1.0), factor: 1.0 }
}

#[test]
fn layers_over_the_same_parameters_keep_their_own_settings() {
    let first = times(2.0);
    let [before, after] = [(); 2].map(|()| nn::Dense::from_parameters(first.weight.clone(), None));
    assert_gives(&before, 2.0);
    mark(&first);
    [(&first, 20.0), (&before, 2.0), (&after, 2.0)].into_iter().for_each(|(cell, y)| assert_gives(cell, y));
}

#[test]
fn a_parent_and_its_only_child_of_the_same_type_keep_their_own_settings() {
    let inner = nn::SequentialCell::new().append(times(2.0));
    mark(&inner);
    assert_gives(&nn::SequentialCell::new().append(inner), 20.0);

    #[derive(Cell)]
    enum Chain {
        Link(Box<Chain>),
        End(Parameter),
    }
    impl Construct for Chain {
        fn construct(&self, x: &Tensor) -> Tensor {
            match self {
                Self::Link(next) => next.call(x) + 1,
                Self::End(weight) => x * weight,
            }
        }
    }
    let child = Chain::End(weight(2.0));
    mark(&child);
    assert_gives(&Chain::Link(Box::new(child)), 21.0);

    let parent = Chain::Link(Box::new(Chain::End(weight(2.0))));
    mark(&parent);
    assert_gives(&parent, 30.0);
}

#[test]
fn settings_stay_when_fields_are_replaced_or_the_cell_moves() {
    let mut layer = times(2.0);
    mark(&layer);
    (layer.weight, layer.bias) = (weight(3.0), Some(Parameter::new(floats(&[1.0]))));
    assert_gives(&layer, 40.0);

    let net = nn::SequentialCell::new().append(times(2.0));
    mark(&net);
    assert_gives(&net.append(times(3.0)), 60.0);

    let mut cell = block();
    mark(&cell);
    cell.factor = 2.0;
    assert_gives(&cell, 120.0);
    cell.first = times(5.0);
    assert_gives(&cell, 300.0);
    let moved = Box::new(Block { second: times(1.0), ..cell });
    assert_gives(&*moved, 100.0);
}

#[test]
fn a_clone_is_the_same_cell() {
    fn check(cell: impl Construct + Clone, plain: f64) {
        let earlier = cell.clone();
        assert_gives(&earlier, plain);
        let handle = mark(&cell);
        let later = cell.clone();
        drop(cell);
        assert_gives(&earlier, 10.0 * plain);
        mark(&earlier);
        assert_gives(&later, 100.0 * plain);
        handle.remove();
        assert_gives(&later, 10.0 * plain);
    }
    check(times(2.0), 2.0);
    check(block(), 6.0);
}

#[test]
fn a_builder_gives_another_layer_that_starts_with_the_same_settings() {
    let old = nn::Dense::from_parameters(weight(2.0), Some(Parameter::new(floats(&[1.0]))));
    let inherited = mark(&old);
    let new = old.clone().has_bias(true).has_bias(false);
    assert_gives(&new, 20.0);
    mark(&new);
    assert_gives(&old, 30.0);
    inherited.remove();
    assert_gives(&old, 3.0);
    assert_gives(&new, 20.0);
}

#[test]
fn structs_that_share_fields_keep_their_own_settings() {
    let marked = block();
    mark(&marked);
    assert_gives(&Block { scale: weight(2.0), ..marked.clone() }, 12.0);
    let scaled = Block { factor: 3.0, ..marked.clone() };
    assert_gives(&scaled, 180.0);
    let other = Block { scale: weight(2.0), ..scaled };
    mark(&other);
    mark(&other);
    assert_gives(&other, 3600.0);
    assert_gives(&marked, 60.0);
    assert_gives(&marked.first, 2.0);

    #[derive(Cell)]
    struct Head(Arc<nn::Dense>, nn::Dense);
    impl Construct for Head {
        fn construct(&self, x: &Tensor) -> Tensor {
            self.1.call(&self.0.call(x))
        }
    }
    let body = Arc::new(times(2.0));
    let [first, second] = [3.0, 4.0].map(|factor| Head(body.clone(), times(factor)));
    mark(&first);
    assert_gives(&first, 60.0);
    assert_gives(&second, 8.0);

    #[derive(Cell)]
    struct Tempered(Arc<nn::Dense>, f64);
    impl Construct for Tempered {
        fn construct(&self, x: &Tensor) -> Tensor {
            self.0.call(x) / self.1
        }
    }
    let mut tempered = Tempered(body, 1.0);
    mark(&tempered);
    tempered.1 = 0.5;
    assert_gives(&tempered, 40.0);
}

#[test]
fn a_struct_without_the_field_warns_once_where_its_fields_leave_a_doubt() {
    let warnings = in_own_process(&[], || {
        let (mut certain, mut changed, shared) = (block(), block(), block());
        [&certain, &changed, &shared].into_iter().for_each(|cell| _ = mark(cell));
        (certain.factor, changed.first) = (2.0, times(1.0));
        let sibling = Block { first: times(1.0), ..shared.clone() };
        for _ in 0..2 {
            [(&certain, 120.0), (&changed, 30.0), (&sibling, 3.0), (&shared.clone(), 60.0)]
                .into_iter()
                .for_each(|(cell, y)| assert_gives(cell, y));
        }
    });
    let Some(warnings) = warnings else { return };
    let counts = ["Block` holds some of the fields", "Block` shares fields", "a `CellSettings` field"];
    assert_eq!(counts.map(|words| warnings.matches(words).count()), [1, 1, 2], "{warnings}");
}

#[test]
fn a_field_keeps_the_settings_of_any_struct_or_enum() {
    type Alias = CellSettings;
    #[jit]
    struct Generic<T: Construct>(T, Alias);
    impl<T: Construct> Construct for Generic<T> {
        fn construct(&self, x: &Tensor) -> Tensor {
            self.0.call(x)
        }
    }
    let mut cell = Generic(times(2.0), CellSettings::new());
    mark(&cell);
    assert_gives(&Generic(cell.0.clone(), CellSettings::new()), 2.0);
    cell.0 = times(3.0);
    assert_gives(&cell, 30.0);
    assert_eq!(cell.get_parameters().names(), ["0.weight"]);

    #[derive(Cell)]
    enum Stateless {
        Shift { by: f64, settings: CellSettings },
    }
    impl Construct for Stateless {
        fn construct(&self, x: &Tensor) -> Tensor {
            let Self::Shift { by, .. } = self;
            x + *by
        }
    }
    let cell = Stateless::Shift { by: 1.0, settings: CellSettings::new() };
    mark(&cell);
    assert_gives(&cell, 20.0);
}

#[test]
fn a_layer_without_state_takes_settings_inside_a_sequential_cell() {
    assert_error(&nn::ReLU.set_recompute(true).unwrap_err(), ErrorKind::Value, "put it in an `nn::SequentialCell`");
    let wrapped = nn::SequentialCell::new().append(nn::ReLU);
    mark(&wrapped);
    assert_gives(&wrapped, 10.0);
}

#[test]
fn a_compiled_closure_follows_the_settings_of_what_it_captures() {
    #[derive(Cell)]
    struct Plain(Mode);
    impl Construct for Plain {
        fn construct(&self, x: &Tensor) -> Tensor {
            x + 1
        }
    }
    let (layer, identity, cell, plain) = (times(2.0), nn::Identity::new(), block(), Plain(Mode::default()));
    let run = maybe_compiled(true, |x: &Tensor| {
        // A layer that the code makes for itself is no capture.
        let tied = nn::Dense::from_parameters(layer.weight.clone(), None).has_bias(false);
        Ok(ops::concat(&[layer.call(x), identity.call(x), cell.call(x), plain.call(x), tied.call(x)], 0))
    });
    let mut expected = [2.0, 1.0, 6.0, 2.0, 2.0];
    let marks: [&dyn Fn() -> _; 4] = [&|| mark(&layer), &|| mark(&identity), &|| mark(&cell), &|| mark(&plain)];
    for (index, mark) in marks.into_iter().enumerate() {
        assert_values(&run(&Tensor::ones([1, 1])), &expected);
        let handle = mark();
        expected[index] *= 10.0;
        assert_values(&run(&Tensor::ones([1, 1])), &expected);
        handle.remove();
        expected[index] /= 10.0;
    }
}

#[test]
fn a_backward_hook_runs_although_its_cell_has_gone() {
    let slope = grad(&Tensor::ones([1, 1]), |x| {
        let layer = times(2.0);
        layer.register_backward_hook(|gradient| gradient * 10).unwrap();
        layer.call(x).sum_all()
    });
    assert_values(&slope.unwrap(), &[20.0]);
}

#[test]
fn the_end_of_one_dump_does_not_end_a_later_one() -> Result<()> {
    let (layer, folder) = (times(2.0), tempfile::tempdir().unwrap());
    let first = io::set_dump(&layer, folder.path().join("first"))?;
    let _second = io::set_dump(&layer as &dyn Construct, folder.path().join("second"))?;
    drop(first);
    assert_gives(&nn::Dense::from_parameters(layer.weight.clone(), None), 2.0);
    layer.call(&Tensor::ones([1, 1])).check()?;
    let index = std::fs::read_to_string(folder.path().join("second/index.tsv")).unwrap();
    assert_eq!(index.matches("forward_matmul").count(), 1, "{index}");
    Ok(())
}
