//! The graph, its primitives, and the rule that gives each primitive's result types from its operands'.

mod attributes;
mod collective;
mod control;
mod elementwise;
mod graph;
mod heavy;
mod infer;
mod op;
mod region;
mod text;
mod types;
mod window;

pub(crate) use attributes::{Attribute, Attributes};
pub(crate) use collective::{Collective, Exchange};
pub(crate) use control::{Cond, Loop, Trips, Unique};
pub(crate) use elementwise::{Binary, Compare, Extreme, Reduction, Unary};
pub(crate) use graph::{Graph, Node, Value, Values};
pub(crate) use heavy::{Epilogue, Fusion, Heavy, Order, Precision, Signature};
pub(crate) use infer::{alike, sized};
pub(crate) use op::{Op, Span};
pub(crate) use region::{Action, Instruction, Region};
pub(crate) use types::{Literal, Type, Types};
pub(crate) use window::Window;
