//! The graph of a compiled call, as it was traced and after each pass.

use super::trace::{Bound, specialised};
use crate::cell::Return;
use crate::compiler::Cost;
use crate::error::{Error, Result};
use crate::ir::Graph;
use crate::platform::Instant;
use crate::thread::{Name, Part};
use std::cell::RefCell;
use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

type Named = (&'static str, Arc<Bound>);

/// Set while [`inspect`] waits for a program.
const LATEST: Part<RefCell<Option<Option<Named>>>> = Part::new(Name::Inspected);

pub(super) fn is_waiting() -> bool {
    LATEST.with_borrow(Option::is_some)
}

/// Tells of a program that has been compiled ahead.
pub(super) fn note(name: &'static str, bound: &Arc<Bound>) {
    LATEST.with_borrow_mut(|latest| latest.as_mut().map(|latest| *latest = Some((name, bound.clone()))));
}

/// Shows what the compiler makes of the `#[jit]` call that the closure makes. As with [`compile`](super::compile),
/// the call does not run.
///
/// ```
/// # use sporecast::prelude::*;
/// #[jit]
/// fn layer(x: &Tensor, w: &Tensor) -> Tensor {
///     (x.matmul(w) * 2).tanh()
/// }
///
/// let graph = jit::inspect(|| layer(&Tensor::ones([8, 4]), &Tensor::ones([4, 3])))?;
/// println!("{graph}");
/// assert!(graph.traced.text().contains("f32[x.dim(0), w.dim(1)] = matmul("));
/// assert!(graph.compiled().text().contains("f32[8, 3] = fused[mul tanh]("));
/// assert_eq!((graph.kernels, graph.flops), (2, 2 * 8 * 4 * 3 + 2 * 8 * 3));
/// # Ok::<(), sporecast::Error>(())
/// ```
///
/// # Errors
/// As for [`compile`](super::compile).
#[track_caller]
pub fn inspect<R: Return>(call: impl FnOnce() -> R) -> Result<Inspection, R::Error> {
    LATEST.set(Some(None));
    let (outcome, latest) = (super::compile(call), LATEST.take().flatten());
    outcome.map(|()| latest.map(|(name, bound)| Inspection::new(name, &bound)).expect("the call has been compiled"))
}

/// What [`inspect`] gives. It prints as a summary, with the time of each pass, and then the compiled graph.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Inspection {
    /// The name of the function, or of the cell's type.
    pub name: String,
    /// The graph as the code recorded it, with a symbol for every size. Under a gradient call, it is the forward part.
    pub traced: GraphView,
    /// Each pass in turn, on the graph with the sizes that the call's cache fixes.
    pub passes: Vec<PassReport>,
    /// The time for layouts and the memory plan, which follow the passes.
    pub planning: Duration,
    /// The rules of the signature, as conditions on sizes.
    pub declared: Vec<String>,
    /// What else the trace has assumed of sizes, each with its line.
    pub guards: Vec<String>,
    /// The kernels in the compiled graph.
    pub kernels: usize,
    /// Their floating-point operations at this call's sizes. A `cond` counts as its dearer branch, a `while_loop` as
    /// one step, and a size that depends on data as 1.
    pub flops: u64,
    /// The planned memory for what is neither an input nor a result: activations and gradients. With control flow it
    /// is that of the largest stretch of kernels, without what passes from one to the next.
    pub arena_bytes: u64,
}

/// One pass of the compiler.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PassReport {
    /// Such as `fusion`.
    pub name: String,
    /// How long it took.
    pub time: Duration,
    /// The graph that it gave.
    pub graph: GraphView,
}

/// A graph, to be read. Its text is for people, and may change between releases.
#[derive(Clone, Debug)]
pub struct GraphView {
    graph: Arc<Graph>,
    names: Arc<[String]>,
}

impl GraphView {
    /// One line for each operation, with its types, operands, source line and cell.
    pub fn text(&self) -> String {
        self.graph.text(&|symbol| self.names[symbol].clone())
    }

    /// The same for Graphviz, as in `dot -Tsvg`.
    pub fn dot(&self) -> String {
        self.graph.dot(&|symbol| self.names[symbol].clone())
    }
}

impl Inspection {
    fn new(name: &str, bound: &Bound) -> Self {
        let trace = bound.trace();
        let names = trace.symbol_names.clone();
        let view = |graph: Graph| GraphView { graph: Arc::new(graph), names: names.clone() };
        let (mut last, mut passes) = (view(specialised(&trace.forward, &bound.sizes, bound.fixed())), Vec::new());
        for pass in trace.config.level.passes() {
            let start = Instant::now();
            last = view(pass.run(&last.graph, &trace.device));
            passes.push(PassReport { name: pass.name.into(), time: start.elapsed(), graph: last.clone() });
        }
        let start = Instant::now();
        let compiled = trace.build(&last.graph, &trace.roles, &bound.sizes);
        let (planning, Cost { kernels, flops, arena }) = (start.elapsed(), compiled.cost(&bound.sizes));
        let (mut declared, mut guards) = (Vec::new(), Vec::new());
        for guard in &trace.guards {
            let text = guard.describe(&|symbol| names[symbol].clone());
            if guard.is_declared { declared.push(text) } else { guards.push(format!("{text}, at {}", guard.line)) }
        }
        Self {
            name: name.into(),
            traced: view(trace.forward.clone()),
            passes,
            planning,
            declared,
            guards,
            kernels,
            flops,
            arena_bytes: arena,
        }
    }

    /// The graph after the last pass.
    pub fn compiled(&self) -> &GraphView {
        self.passes.last().map_or(&self.traced, |pass| &pass.graph)
    }

    /// Writes the graph as traced and after each pass into a folder, which is made if need be: `0_traced.txt`,
    /// `0_traced.dot`, `1_dead_code.txt` and so on.
    ///
    /// # Errors
    /// If a file cannot be written.
    #[doc(alias = "save_graphs")]
    #[track_caller]
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        let (folder, passes) = (folder.as_ref(), self.passes.iter().map(|pass| (&*pass.name, &pass.graph)));
        let write = |(number, (name, graph)): (usize, (&str, &GraphView))| {
            let path = folder.join(format!("{number}_{}", name.replace(' ', "_")));
            std::fs::write(path.with_extension("txt"), graph.text() + "\n")?;
            std::fs::write(path.with_extension("dot"), graph.dot())
        };
        let mut graphs = [("traced", &self.traced)].into_iter().chain(passes).enumerate();
        match std::fs::create_dir_all(folder).and_then(|()| graphs.try_for_each(write)) {
            Ok(()) => Ok(()),
            Err(cause) => {
                Err(Error::io(format_args!("cannot write to {}", folder.display()), cause).during("Inspection::save"))
            }
        }
    }
}

impl fmt::Display for Inspection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "{}: {} kernels, {} FLOP, {} bytes of arena",
            self.name, self.kernels, self.flops, self.arena_bytes
        )?;
        self.declared.iter().try_for_each(|rule| writeln!(f, "  declared: {rule}"))?;
        self.guards.iter().try_for_each(|guard| writeln!(f, "  guard: {guard}"))?;
        for PassReport { name, time, graph } in &self.passes {
            writeln!(f, "  {name:22} {time:>9.1?}, leaving {} nodes", graph.graph.live_nodes().count())?;
        }
        write!(f, "  {:22} {:>9.1?}\n{}", "planning", self.planning, self.compiled().text())
    }
}
