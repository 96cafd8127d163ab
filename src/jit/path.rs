//! Makes a path of a trace that has followed none: its segments, and the graph that ends the call.

use super::JitConfig;
use super::cache::{Caches, Usage};
use super::capture::{Captured, Ending, FIRST_SEED, Gradient};
use super::key::{Input, Key};
use super::segments::{self, Plan};
use super::shortcut::Shortcut;
use super::split::split_off;
use super::trace::{Backward, Trace};
use crate::compiler::Role;
use crate::compiler::handover::likely_orders;
use crate::ir::Op;
use crate::shape::guards::Symbols;
use crate::tensor::trace::{Path, Recorded, without_rules};
use parking_lot::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};

/// What [`Path::compiled`] holds.
pub(super) struct Compiled {
    pub ending: Ending,
    pub gradient: Option<Gradient>,
    /// Those of the key's symbols.
    pub symbol_names: Arc<[String]>,
    /// All that follows the last cut.
    pub last: Mutex<Caches>,
    /// The call as one graph, if it has cuts but its code reads no elements.
    pub whole: Option<Mutex<Caches>>,
    pub shortcut: OnceLock<Shortcut>,
    /// The number of the function's call that took it last.
    pub last_call: AtomicU64,
}

impl Compiled {
    #[inline]
    pub fn of(path: &Path) -> &Self {
        path.compiled.downcast_ref().expect("`assemble` has made it")
    }

    /// Those of the graph that needs no trace, if there is one.
    #[inline]
    pub fn uncut(&self) -> &Mutex<Caches> {
        self.whole.as_ref().unwrap_or(&self.last)
    }
}

/// `names` are those of the key's symbols.
pub(super) fn assemble(
    captured: &Captured,
    symbols: &Symbols,
    key: &Key,
    names: Arc<[String]>,
    config: JitConfig,
    usage: &Arc<Usage>,
) -> Path {
    let Captured { recorder, ending, gradient, .. } = captured;
    let Recorded { graph, notes, events, device, paths, path, .. } = &recorder.recorded;
    let graph = graph.map_ops(&without_rules);
    let late_names = (1..=symbols.examples.len() - names.len()).map(|number| format!("found{number}"));
    let role = |input: &Input| if input.parameter.is_some() { Role::Weight } else { Role::Argument };
    let mut whole = Trace {
        forward: graph.map_sizes(&|size| symbols.resolve(size)),
        roles: key.inputs.iter().map(role).collect(),
        kept: Vec::new(),
        orders: Vec::new(),
        backward: None,
        is_read: Vec::new(),
        guards: symbols.guards.clone(),
        symbol_names: names.iter().cloned().chain(late_names).collect(),
        results: ending.results.len(),
        updated: ending.writes.iter().map(|&(input, _, device)| (input, device)).collect(),
        device: *device,
        config,
        usage: usage.clone(),
    };
    let (mut notes, blank) = (notes.clone(), Trace { updated: Vec::new(), ..whole.clone_without_graph() });
    add_outputs(&mut whole, ending, gradient.as_ref());
    let caches = |trace: Trace| Mutex::new(Caches::new(trace.with_reads(), &key.sizes));
    let (last, whole) = if recorder.recorded.cuts == 0 {
        (caches(whole), None)
    } else {
        let plan = Plan {
            graph: &graph,
            events,
            checked: &ending.checked,
            examples: &symbols.examples,
            orders: likely_orders(&graph, &symbols.examples, device),
            blank,
            sizes: &key.sizes,
        };
        (caches(segments::cut(&plan, &mut notes, &whole)), (recorder.recorded.reads == 0).then(|| caches(whole)))
    };
    let (late_guards, guards) = symbols.guards.iter().cloned().partition(|guard| guard.waits_for.is_some());
    let parent = paths.as_ref().filter(|_| recorder.recorded.departure.is_some()).map(|paths| &paths.list[*path]);
    let declared = parent.map_or(&captured.declared, |parent| &parent.declared).clone();
    let (ending, gradient, shortcut, last_call) =
        (ending.clone(), gradient.clone(), OnceLock::new(), AtomicU64::new(0));
    let compiled = Box::new(Compiled { ending, gradient, symbol_names: names, last, whole, shortcut, last_call });
    Path {
        graph,
        notes,
        events: events.clone(),
        declared,
        guards,
        late_guards,
        examples: symbols.examples.clone(),
        plain_data: key.plain_data,
        compiled,
    }
}

/// Gives the forward graph its outputs, and takes the backward one out of it.
fn add_outputs(trace: &mut Trace, ending: &Ending, gradient: Option<&Gradient>) {
    let Trace { forward, roles, backward, .. } = trace;
    forward.outputs = ending.results.to_vec();
    for &(input, value, _) in &ending.writes {
        roles[input] = Role::Updated(forward.outputs.len());
        forward.outputs.push(value);
    }
    let needed = forward.needed_for(&forward.outputs);
    forward.outputs.extend(ending.checked.iter().filter(|value| !needed[value.node]));
    *backward = gradient.map(|Gradient { first_node, seeded, means, outputs }| {
        for node in &mut forward.nodes[*first_node..] {
            if let Op::Input(input @ FIRST_SEED..) = &mut node.op {
                *input = *input - FIRST_SEED + roles.len();
            }
        }
        let (means, divisors): (_, Vec<_>) = means.iter().copied().unzip();
        forward.outputs.extend(divisors);
        let before = forward.outputs.len();
        let graph = split_off(forward, *first_node, outputs, roles.len() + seeded.len());
        Backward { graph, seeded: seeded.clone(), means, saved: forward.outputs.len() - before }
    });
}
