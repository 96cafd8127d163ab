//! How a cell's hooks surround its `construct`.

use crate::cell::hooks::{Hook, Hooks};
use crate::cell::{Cell, CellSettings, Holder, HookHandle, Output, Parts};
use crate::error::{Origin, Result};
use crate::tensor::tape;
use crate::transform::intercept;
use std::any::TypeId;
use std::sync::Arc;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Moment {
    BeforeForward,
    AfterForward,
    BeforeBackward,
    AfterBackward,
}

/// A type can have several `construct`s, and a hook belongs to one. Only the hook knows how to take its input apart.
struct Occasion<In: ?Sized> {
    moment: Moment,
    output: TypeId,
    take_apart: fn(&In) -> Parts,
    put_together: fn(Parts) -> Box<In>,
}

#[track_caller]
pub(super) fn register<In: Output + 'static, Out>(
    cell: &impl Cell,
    moment: Moment,
    replaces: bool,
    function: impl Fn(Parts) -> Option<Parts> + Send + Sync + 'static,
) -> Result<HookHandle> {
    let (origin, output) = (Origin::of("hook"), typeid::of::<Out>());
    let occasion =
        Occasion::<In> { moment, output, take_apart: Parts::of, put_together: |parts| Box::new(parts.build()) };
    let holder = Holder::Settings(origin.run(|| CellSettings::of(cell))?);
    Ok(Hook {
        replaces,
        function: Box::new(function),
        occasion: Box::new(occasion),
        origin,
        holders: Default::default(),
    }
    .register(&holder))
}

pub(super) fn surround<In: ?Sized + 'static, Out: Output>(
    hooks: &Hooks,
    input: &In,
    construct: impl FnOnce(&In) -> Out,
) -> Out {
    let occasion = |hook: &'_ Arc<Hook>| {
        let occasion =
            hook.occasion.downcast_ref::<Occasion<In>>().filter(|item| item.output == typeid::of::<Out>())?;
        Some((occasion.moment, occasion.take_apart, occasion.put_together))
    };
    let Some((_, take_apart, put_together)) = hooks.0.iter().find_map(occasion) else { return construct(input) };
    let at = |moment: Moment| hooks.0.iter().filter(move |hook| occasion(hook).is_some_and(|entry| entry.0 == moment));
    let with_gradient_hooks = |parts: Parts, moment| {
        let hooks = Vec::from_iter(at(moment).cloned());
        if hooks.is_empty() || !tape::is_listening() {
            return parts;
        }
        intercept(parts, move |gradient| hooks.iter().fold(gradient, pass))
    };
    let input = with_gradient_hooks(at(Moment::BeforeForward).fold(take_apart(input), pass), Moment::AfterBackward);
    let output = Parts::of(&construct(&put_together(input.clone())));
    let output = at(Moment::AfterForward)
        .fold(output, |parts, hook| hook.run(input.clone().and(parts.clone())).unwrap_or(parts));
    with_gradient_hooks(output, Moment::BeforeBackward).build()
}

fn pass(parts: Parts, hook: &Arc<Hook>) -> Parts {
    hook.run(parts.clone()).unwrap_or(parts)
}
