//! A graph, a branch, a loop's body or a function, as nodes in the order in which they run.

use super::call::{Call, Operator, Setting, Value};
use super::known;
use crate::backend::Device;
use crate::cell::Parameter;
use crate::error::{Result, ensure, error};
use crate::io::stored::Stored;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeSet;

pub(super) struct Node {
    pub name: String,
    pub op_type: String,
    pub operator: Operator,
    /// That of the default domain.
    pub opset: i64,
    pub settings: FxHashMap<String, Setting>,
    /// An empty name leaves one out.
    pub inputs: Vec<String>,
    pub outputs: Vec<String>,
}

impl Node {
    pub fn bodies(&self) -> impl Iterator<Item = &Body> {
        self.settings.values().filter_map(|setting| if let Setting::Body(body) = setting { Some(body) } else { None })
    }

    /// Its inputs, and what its bodies take from outside.
    fn reads(&self) -> impl Iterator<Item = &String> {
        self.inputs.iter().filter(|name| !name.is_empty()).chain(self.bodies().flat_map(|body| &body.captured))
    }
}

pub(super) enum Initializer {
    Constant(Stored),
    /// Its position among the model's, and the bits of its integers if those are fewer than 8.
    Parameter(usize, Option<usize>),
}

#[derive(Default)]
pub(super) struct Body {
    pub inputs: Vec<String>,
    pub initializers: Vec<(String, Initializer)>,
    pub nodes: Vec<Node>,
    pub outputs: Vec<String>,
    /// The names that it reads and does not give.
    captured: BTreeSet<String>,
    /// For each node, the values that nothing needs after it.
    last_uses: Vec<Vec<String>>,
}

/// The values that a body's nodes can read.
pub(super) struct Scope<'a> {
    values: FxHashMap<&'a str, Value>,
    outer: Option<&'a Scope<'a>>,
    pub parameters: &'a [Parameter],
    pub device: Device,
}

impl<'a> Scope<'a> {
    pub fn new(parameters: &'a [Parameter], device: Device) -> Self {
        Self { values: FxHashMap::default(), outer: None, parameters, device }
    }

    fn get(&self, name: &str) -> Option<&Value> {
        self.values.get(name).or_else(|| self.outer?.get(name))
    }
}

impl Body {
    /// Puts each node after those that it reads, and otherwise keeps the order of the file.
    pub fn new(
        inputs: Vec<String>,
        initializers: Vec<(String, Initializer)>,
        nodes: Vec<Node>,
        outputs: Vec<String>,
    ) -> Result<Self> {
        let mut makers = FxHashMap::<&String, Option<usize>>::default();
        let given = inputs.iter().chain(initializers.iter().map(|(name, _)| name)).map(|name| (name, None));
        let made =
            nodes.iter().enumerate().flat_map(|(at, node)| node.outputs.iter().map(move |name| (name, Some(at))));
        for (name, maker) in given.chain(made) {
            ensure!(makers.insert(name, maker).is_none() || name.is_empty(), Format, "two values are named `{name}`");
        }
        let read = nodes.iter().flat_map(Node::reads).chain(&outputs);
        let captured = read.filter(|name| !makers.contains_key(name)).cloned().collect();
        let (mut readers, mut waits) = (vec![Vec::new(); nodes.len()], vec![0; nodes.len()]);
        for (at, node) in nodes.iter().enumerate() {
            for maker in node.reads().filter_map(|name| *makers.get(name)?) {
                readers[maker].push(at);
                waits[at] += 1;
            }
        }
        let mut ready = BTreeSet::from_iter((0..nodes.len()).filter(|&at| waits[at] == 0));
        let (mut waiting, mut nodes) = (Vec::from_iter(nodes.into_iter().map(Some)), Vec::new());
        while let Some(at) = ready.pop_first() {
            nodes.extend(waiting[at].take());
            for &reader in &readers[at] {
                waits[reader] -= 1;
                ready.extend((waits[reader] == 0).then_some(reader));
            }
        }
        if let Some(node) = waiting.iter().flatten().next() {
            return Err(error!(Format, "it has a cycle, at or before the node `{}`", node.name));
        }
        let (mut needed, mut last_uses) = (FxHashSet::from_iter(&outputs), vec![Vec::new(); nodes.len()]);
        for (node, uses) in nodes.iter().zip(&mut last_uses).rev() {
            uses.extend(node.reads().chain(&node.outputs).filter(|name| needed.insert(name)).cloned());
        }
        Ok(Self { inputs, initializers, nodes, outputs, captured, last_uses })
    }

    /// For one that has nothing around it.
    pub fn closed(self) -> Result<Self> {
        let unknown = |name| Err(error!(Format, "nothing gives `{name}`: the file is cut short or damaged"));
        self.captured.first().cloned().map_or(Ok(self), unknown)
    }

    /// Its nodes, and those of the bodies inside that can see its values.
    pub fn all_nodes(&self) -> Vec<&Node> {
        let inner = self.nodes.iter().flat_map(Node::bodies).filter(|body| !body.captured.is_empty());
        self.nodes.iter().chain(inner.flat_map(Self::all_nodes)).collect()
    }

    /// A function's caller may leave inputs out.
    pub fn run(&self, outer: &Scope, inputs: Vec<Option<Value>>) -> Result<Vec<Value>> {
        let (given, wanted) = (inputs.len(), self.inputs.len());
        ensure!(given <= wanted, Format, "its graph takes {wanted} inputs, not {given}");
        let mut scope = Scope { outer: Some(outer), ..Scope::new(outer.parameters, outer.device) };
        scope.values.extend(self.inputs.iter().zip(inputs).filter_map(|(name, value)| Some((name.as_str(), value?))));
        for (name, initializer) in &self.initializers {
            let value = match initializer {
                Initializer::Constant(stored) => Value::of(stored, outer.device)?,
                Initializer::Parameter(at, None) => outer.parameters[*at].value().into(),
                Initializer::Parameter(at, Some(bits)) => Value::Narrow(outer.parameters[*at].value(), *bits),
            };
            scope.values.insert(name, value);
        }
        for (node, last_uses) in self.nodes.iter().zip(&self.last_uses) {
            let call = Call::new(node, &scope, node.inputs.iter().map(|name| scope.get(name)).collect());
            let results = || {
                let results = known::compute(&call).map_or_else(|| (node.operator)(&call), Ok)?;
                let wanted = node.outputs.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
                ensure!(wanted <= results.len(), Format, "it names {wanted} outputs, and has {}", results.len());
                results.into_iter().take(wanted).map(Value::checked).collect::<Result<Vec<_>>>()
            };
            let results =
                results().map_err(|error| error.prefixed(&format_args!("node `{}` ({})", node.name, node.op_type)))?;
            scope
                .values
                .extend(node.outputs.iter().map(String::as_str).zip(results).filter(|(name, _)| !name.is_empty()));
            last_uses.iter().for_each(|name| _ = scope.values.remove(name.as_str()));
        }
        let output =
            |name: &String| scope.get(name).cloned().ok_or_else(|| error!(Format, "its output `{name}` has no value"));
        self.outputs.iter().map(output).collect()
    }
}
