//! The nodes of a trace so far. While they are those of an earlier [`Path`], the trace only *follows* that: it compares each,
//! and builds nothing. Where they first differ from every path it *departs*, and records from there on.

use super::Break;
use super::changes::Changes;
use super::event::Event;
use super::path::{InputKind, Kind, Note, Path, Paths};
use crate::backend::Device;
use crate::error::{Line, Origin};
use crate::ir::{Graph, Node, Type, Value};
use crate::shape::guards::{self, TraceId};
use crate::tensor::Tensor;
use rustc_hash::FxHashMap;
use std::sync::Arc;

pub(crate) struct Recorded {
    pub(super) id: TraceId,
    /// The nodes, or while it follows a path perhaps only the first of them.
    pub graph: Graph,
    /// As in a [`Path`]. They are empty while it follows one.
    pub notes: Vec<Note>,
    pub events: Vec<(usize, Arc<Event>)>,
    /// The number of nodes.
    pub len: usize,
    /// Those that it could follow, and the position of the one that it does, or did.
    pub paths: Option<Arc<Paths>>,
    pub path: usize,
    pub(super) is_following: bool,
    /// Whether `graph` gets the nodes that are followed too.
    pub(super) is_copying: bool,
    pub departure: Option<Departure>,
    pub(super) changes: Changes,

    /// Where the graph runs.
    pub device: Device,
    /// This call's tensor for each input, and where those after the key's come from.
    pub inputs: Vec<Tensor>,
    pub sources: Vec<InputKind>,
    /// The value of each symbol, or -1 for a late one that is not bound.
    pub found: Vec<i64>,
    /// How many of those are not late.
    pub sizes: usize,
    /// What has been computed.
    pub(super) values: FxHashMap<Value, Tensor>,
    /// The nodes before this one have had their effects.
    pub(super) shown: usize,
    /// Values that must be computed even if nothing reads them, because their errors or effects count.
    pub checked: Vec<Value>,
    pub draws: u64,
    /// The first reason why the graph alone cannot stand for the code.
    pub broken: Option<Break>,
    /// The first place at which the code depended on elements, and the number of such places.
    pub read: Option<Break>,
    pub reads: usize,
    pub cuts: usize,
    /// Whether its gradient has come to a rule of the user's, and stopped there.
    pub has_deferred_rule: bool,
    /// The branches and loops that it has failed to record. Such a trace becomes no path.
    pub unrolled: Vec<(Line, &'static str)>,
}

/// Why and where a trace has left the paths.
pub(crate) struct Departure {
    pub cause: Cause,
    pub origin: Origin,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Cause {
    Operation,
    Number,
    Data,
    /// That of a tensor from outside the arguments.
    Shape,
    Read,
    /// One on a late symbol, of the path that it followed.
    Guard,
    /// The nodes are the same, but not what the call does with them.
    Ending,
}

impl Recorded {
    pub(super) fn new(id: TraceId, device: Device, sizes: Vec<i64>) -> Self {
        Self {
            id,
            graph: Graph::default(),
            notes: Vec::new(),
            events: Vec::new(),
            len: 0,
            paths: None,
            path: 0,
            is_following: false,
            is_copying: false,
            departure: None,
            changes: Changes::default(),
            device,
            inputs: Vec::new(),
            sources: Vec::new(),
            sizes: sizes.len(),
            found: sizes,
            values: FxHashMap::default(),
            shown: 0,
            checked: Vec::new(),
            draws: 0,
            broken: None,
            read: None,
            reads: 0,
            has_deferred_rule: false,
            cuts: 0,
            unrolled: Vec::new(),
        }
    }

    /// The path that it follows.
    #[inline]
    pub fn followed(&self) -> Option<&Path> {
        self.paths.as_ref().filter(|_| self.is_following).map(|paths| &*paths.list[self.path])
    }

    #[inline]
    pub fn node(&self, node: usize) -> &Node {
        self.graph
            .nodes
            .get(node)
            .unwrap_or_else(|| &self.followed().expect("the path has the others").graph.nodes[node])
    }

    #[inline]
    pub fn ty(&self, value: Value) -> &Type {
        &self.node(value.node).types[value.port]
    }

    /// Goes over to a path that has the nodes so far and `fits`, unless it is on one. Tells whether there is any.
    #[inline]
    pub fn choose(&mut self, fits: impl Fn(&Path) -> bool) -> bool {
        self.followed().is_some_and(&fits) || self.is_following && self.switch(&fits)
    }

    fn switch(&mut self, fits: &dyn Fn(&Path) -> bool) -> bool {
        let Some(paths) = &self.paths else { return false };
        let history = |path: &Path| self.len.checked_sub(1).map(|last| path.notes.get(last).map(|note| note.trace));
        let trace_id = history(&paths.list[self.path]);
        let other =
            paths.list.iter().position(|path| history(path) == trace_id && fits(path) && path.admits(&self.found));
        other.map(|other| self.path = other).is_some()
    }

    /// As [`choose`](Self::choose), by the next node.
    #[inline]
    pub(super) fn expects(&mut self, fits: impl Fn(&Node, &Kind) -> bool) -> bool {
        let next = self.len;
        self.choose(|path| path.graph.nodes.get(next).is_some_and(|node| fits(node, &path.notes[next].kind)))
    }

    /// Takes the next node from the path, which [expects](Self::expects) it.
    #[inline]
    pub(super) fn advance(&mut self) -> Value {
        if let Some(facts) = self.followed().and_then(|path| path.notes[self.len].facts.as_ref()) {
            guards::assume(facts);
        }
        self.len += 1;
        if self.is_copying {
            self.copy();
        }
        Value::first(self.len - 1)
    }

    /// Makes `graph` whole, and keeps it so.
    pub fn copy(&mut self) {
        if let Some(paths) = self.paths.as_ref().filter(|_| self.is_following) {
            self.graph.nodes.extend_from_slice(&paths.list[self.path].graph.nodes[self.graph.nodes.len()..self.len]);
            self.is_copying = true;
        }
    }

    /// Stops following, if it does.
    pub fn depart(&mut self, cause: Cause) {
        self.copy();
        let Some(paths) = self.paths.as_ref().filter(|_| self.is_following) else { return };
        let path = &paths.list[self.path];
        self.notes = path.notes[..self.len].into();
        self.events = path.events.iter().filter(|(_, event)| event.end <= self.len).cloned().collect();
        self.changes = Changes::after(path, self.len);
        (self.is_following, self.departure) = (false, Some(Departure { cause, origin: Origin::current() }));
    }

    /// Adds a node, when it does not follow.
    pub(super) fn push(&mut self, node: Node, kind: Kind) -> Value {
        self.notes.push(Note { trace: Some(self.id), kind, facts: guards::take_facts() });
        self.len += 1;
        self.graph.push(node)
    }

    /// Gives a late symbol the value that the host has for it.
    pub(super) fn bind(&mut self, symbol: usize, value: i64) {
        self.found.resize(self.found.len().max(symbol + 1), -1);
        self.found[symbol] = value;
    }

    /// Leaves a path whose guards fail for the symbols that have just been bound.
    pub(super) fn check_guards(&mut self) {
        let holds = self.followed().is_none_or(|path| path.late_guards.iter().all(|guard| guard.may_hold(&self.found)));
        if !holds && !self.switch(&|_| true) {
            self.depart(Cause::Guard);
        }
    }
}
