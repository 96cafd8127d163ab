//! Control flow: primitives that hold graphs of their own. After the outputs that its primitive names, such a graph
//! may have more, which are computed only for their errors and effects.

use super::{Graph, Op, Type, Types};
use crate::error::Result;
use crate::shape::Size;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

/// A part of a primitive that equals only itself, so that no pass takes two such primitives for one.
pub(crate) struct Unique<T: ?Sized>(pub Arc<T>);

/// The operands are a `bool` without axes and then the inputs of both branches. The first branch is for `true`.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "compile-cache", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Cond {
    pub branches: [Graph; 2],
    pub results: usize,
}

/// The operands are the first carries, the scanned values, and what every step shares. The body takes the number of
/// its step and then those operands, the scanned ones without their first axis. It gives the next carries and the
/// values to stack. The results are the last carries and the stacks.
///
/// As traced, the last stacks are those of the carries that each step took, which the gradient needs.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "compile-cache", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Loop {
    pub body: Graph,
    pub trips: Trips,
    pub carries: usize,
    pub scanned: usize,
    pub stacked: usize,
}

#[derive(Clone, Debug)]
#[cfg_attr(feature = "compile-cache", derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum Trips {
    Count(Size),
    /// As long as the first carry, a `bool` without axes, is true. This symbol is then bound to the number of steps.
    While(usize),
}

impl Trips {
    pub fn size(&self) -> Size {
        match self {
            Self::Count(size) => size.clone(),
            Self::While(symbol) => Size::symbol(*symbol),
        }
    }
}

impl Cond {
    pub(super) fn infer(&self) -> Types {
        self.branches[0].output_types().take(self.results).cloned().collect()
    }
}

impl Loop {
    pub(super) fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let stacks = self.body.output_types().skip(self.carries).take(self.stacked);
        let carries = operands[..self.carries].iter().copied().cloned();
        let types: Types = carries.chain(stacks.map(|ty| ty.stacked(self.trips.size()))).collect();
        types.iter().try_for_each(Type::check_limits).map(|()| types)
    }
}

impl Op {
    /// The graphs inside.
    pub fn bodies(&self) -> &[Graph] {
        match self {
            Self::Cond(cond) => &cond.branches,
            Self::Loop(iteration) => std::slice::from_ref(&iteration.body),
            _ => &[],
        }
    }

    pub fn map_bodies(&self, map: &dyn Fn(&Graph) -> Graph) -> Self {
        match self {
            Self::Cond(cond) => Self::Cond(Cond { branches: cond.branches.each_ref().map(map), ..**cond }.into()),
            Self::Loop(iteration) => {
                Self::Loop(Loop { body: map(&iteration.body), trips: iteration.trips.clone(), ..**iteration }.into())
            }
            op => op.clone(),
        }
    }

    /// The symbol that gets its value when this runs. Nodes that mention it come later, but need not read this one.
    pub fn binds(&self) -> Option<usize> {
        match self {
            Self::Bind(symbol) => Some(*symbol),
            Self::Loop(iteration) => match iteration.trips {
                Trips::While(symbol) => Some(symbol),
                Trips::Count(_) => None,
            },
            _ => None,
        }
    }

    /// Whether the host runs it, between plans.
    pub fn needs_host(&self) -> bool {
        matches!(self, Self::Cond(_) | Self::Loop(_) | Self::Bind(_)) || self.shows()
    }

    /// Whether it shows its operands to the user.
    pub fn shows(&self) -> bool {
        matches!(self, Self::Print(_) | Self::Observe(_))
    }

    /// The graph of a section that is computed again for its gradient.
    pub fn section(&self) -> Option<&Graph> {
        if let Self::Custom(_, rule) = self { rule.downcast_ref() } else { None }
    }

    /// The same without showing anything, for work that is done a second time.
    pub fn silenced(&self) -> Self {
        match self {
            Self::Print(_) => Self::StopGradient,
            Self::Observe(_) => Self::Observe(Unique(Arc::new(()))),
            op => op.map_bodies(&|body| body.map_ops(&Self::silenced)),
        }
    }
}

impl<T> From<T> for Unique<T> {
    fn from(value: T) -> Self {
        Self(Arc::new(value))
    }
}

impl<T: ?Sized> Clone for Unique<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: ?Sized> std::ops::Deref for Unique<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: ?Sized> PartialEq for Unique<T> {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl<T: ?Sized> Eq for Unique<T> {}

impl<T: ?Sized> Hash for Unique<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).addr().hash(state);
    }
}

impl<T: ?Sized> fmt::Debug for Unique<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}
