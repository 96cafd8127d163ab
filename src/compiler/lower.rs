//! Turns a graph into steps: views become layouts, and a copy is added only where a layout cannot serve.

use super::plan::{Buffer, Home, Place, Plan, Role, Step};
use super::{Layout, Target, result_order};
use crate::error::Origin;
use crate::ir::{Epilogue, Fusion, Graph, Literal, Node, Op, Region, Type};
use crate::shape::{AxisList, Size};
use smallvec::{SmallVec, smallvec};
use std::sync::Arc;

type Places = SmallVec<[Place; 1]>;

pub(super) fn lower(graph: &Graph, roles: &[Role], target: &dyn Target, estimate: &dyn Fn(&Size) -> i64) -> Plan {
    let mut plan = Plan { roles: roles.to_vec(), ..Plan::default() };
    let mut returned = vec![false; graph.nodes.len()];
    graph.outputs.iter().for_each(|output| returned[output.node] = true);
    let mut places: Vec<Places> = Vec::with_capacity(graph.nodes.len());
    for (node, returned) in graph.nodes.iter().zip(returned) {
        let operands: SmallVec<[Place; 2]> =
            node.operands.iter().map(|operand| places[operand.node][operand.port].clone()).collect();
        let ty = &node.types[0];
        places.push(match &node.op {
            Op::Input(index) => smallvec![plan.buffer(Home::Input(*index), ty, None)],
            Op::Constant(literal) => smallvec![plan.buffer(Home::Constant(literal.clone()), ty, None)],
            Op::Fill(value, _) => {
                let literal = Arc::new(Literal::scalar(*value, ty.dtype));
                let element = plan.buffer(Home::Constant(literal.clone()), &literal.ty, None);
                smallvec![Place { ty: ty.clone(), layout: Layout::uniform(&ty.shape), ..element }]
            }
            Op::Custom(results, _) => operands[..*results].into(),
            Op::Append => smallvec![plan.append(node, &operands[0], &operands[1])],
            op if op.is_view() => smallvec![plan.view(node, &operands[0])],
            op => {
                let layouts: SmallVec<[_; 3]> = operands.iter().map(|place| (&place.ty, &place.layout)).collect();
                let free = op.is_pointwise() || matches!(op, Op::Region(_));
                let order = result_order(op, &layouts, target, estimate).filter(|_| !(returned && free));
                drop(layouts);
                plan.kernel(node, operands, order.as_ref())
            }
        });
    }
    for output in &graph.outputs {
        plan.output(places[output.node][output.port].clone(), &graph.node(*output).origin);
    }
    plan
}

impl Plan {
    fn buffer(&mut self, home: Home, ty: &Type, order: Option<&AxisList>) -> Place {
        self.buffers.push(Buffer { home, ty: ty.clone() });
        Place { buffer: self.buffers.len() - 1, ty: ty.clone(), layout: Layout::dense(&ty.shape, order) }
    }

    fn copy(&mut self, from: &Place, order: Option<&AxisList>, origin: &Origin) -> Place {
        let to = self.buffer(Home::Slot(0), &from.ty, order);
        let (operands, results) = (smallvec![from.clone()], smallvec![to.clone()]);
        self.steps.push(Step { op: Op::Copy, operands, results, origin: origin.clone() });
        to
    }

    fn view(&mut self, node: &Node, of: &Place) -> Place {
        let ty = node.types[0].clone();
        match of.layout.view(&node.op, &of.ty.shape, &ty.shape) {
            Some(layout) => Place { buffer: of.buffer, ty, layout },
            None => Place { ty, ..self.copy(of, None, &node.origin) },
        }
    }

    /// Writes the new rows where the old ones end, in memory that has room for them.
    fn append(&mut self, node: &Node, old: &Place, new: &Place) -> Place {
        let (ty, origin) = (&node.types[0], &node.origin);
        // No kernel may read the memory that it writes, and these could be the same.
        let may_alias = matches!(self.buffers[new.buffer].home, Home::Input(_) | Home::Appended { .. });
        let new = if may_alias { self.copy(new, None, origin) } else { new.clone() };
        let write = |plan: &mut Self, buffer: usize, rows: &Place, offset: Size| {
            let to = Place { buffer, ty: rows.ty.clone(), layout: Layout::row_major_from(offset) };
            let (operands, results) = (smallvec![rows.clone()], smallvec![to]);
            plan.steps.push(Step { op: Op::Append, operands, results, origin: origin.clone() });
        };
        let (is_whole, old_len) = (self.is_whole(old), old.ty.len());
        let buffer = match self.buffers[old.buffer].home {
            Home::Appended { .. } if is_whole => old.buffer,
            Home::Input(input) if is_whole => {
                self.buffer(Home::Appended { input: Some(input), old_len }, ty, None).buffer
            }
            _ => {
                let buffer = self.buffer(Home::Appended { input: None, old_len }, ty, None).buffer;
                write(self, buffer, old, Size::ZERO);
                buffer
            }
        };
        self.buffers[buffer].ty = ty.clone();
        write(self, buffer, &new, old.ty.len());
        Place { buffer, ty: ty.clone(), layout: Layout::ROW_MAJOR }
    }

    fn is_whole(&self, place: &Place) -> bool {
        place.layout == Layout::ROW_MAJOR && place.ty.len() == self.buffers[place.buffer].ty.len()
    }

    fn kernel(&mut self, node: &Node, mut operands: SmallVec<[Place; 2]>, order: Option<&AxisList>) -> Places {
        let results: Places = node.types.iter().map(|ty| self.buffer(Home::Slot(0), ty, order)).collect();
        let mut written = results.clone();
        let epilogue @ Epilogue { addend, .. } =
            if let Op::Heavy(heavy) = &node.op { heavy.epilogue } else { Epilogue::NONE };
        let last = operands.len().saturating_sub(1);
        for (position, operand) in operands.iter_mut().enumerate() {
            let is_vector = (2..2 + epilogue.vectors()).contains(&position);
            if (is_vector || node.op.needs_row_major(position)) && !operand.layout.is_row_major() {
                *operand = self.copy(operand, None, &node.origin);
            }
        }
        if addend && !operands[last].layout.has_strides_of(&results[0].layout, &results[0].ty.shape) {
            operands[last] = self.copy(&operands[last], order, &node.origin);
        }
        if node.op.fusion() == Fusion::Product && operands[1].ty.rank() == 2 {
            for index in std::iter::once(0).chain(addend.then_some(last)) {
                operands[index] = self.matrix(&operands[index], &node.origin);
            }
            written[0] = self.matrix(&results[0], &node.origin);
        }
        let op = match &node.op {
            op if op.is_pointwise() || op.is_rowwise() => {
                let types: Vec<_> = operands.iter().map(|place| &place.ty).collect();
                Op::Region(Arc::new(Region::of(op, &types, &node.types)))
            }
            op => op.clone(),
        };
        self.steps.push(Step { op, operands, results: written, origin: node.origin.clone() });
        results
    }

    fn matrix(&mut self, place: &Place, origin: &Origin) -> Place {
        match place.layout.as_matrix(&place.ty) {
            Some((ty, layout)) => Place { buffer: place.buffer, ty, layout },
            None => {
                let dense = self.copy(place, None, origin);
                self.matrix(&dense, origin)
            }
        }
    }

    fn output(&mut self, place: Place, origin: &Origin) {
        let can_stay = match self.buffers[place.buffer].home {
            Home::Constant(_) => false,
            Home::Appended { .. } => place.layout == Layout::ROW_MAJOR,
            Home::Input(_) | Home::Slot(_) | Home::Result { .. } => self.is_whole(&place),
        };
        let place = if can_stay { place } else { self.copy(&place, None, origin) };
        if let home @ Home::Slot(_) = &mut self.buffers[place.buffer].home {
            *home = Home::Result { over: None };
        }
        self.outputs.push(place);
    }
}
