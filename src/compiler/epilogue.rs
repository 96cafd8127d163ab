//! Moves the bias, the batch norm, the residual and the ReLU that follow a product or a convolution into its kernel, which
//! applies them while the results are still in registers.

use super::Target;
use super::rewrite::{keep, rewrite};
use crate::dtype::{DType, Number};
use crate::ir::{Binary, Epilogue, Fusion, Graph, Node, Op, Type, Unary, Value, Values};
use crate::shape::Size;
use smallvec::smallvec;

pub(super) fn absorb(graph: &Graph, target: &dyn Target) -> Graph {
    let (uses, has_norms) = (graph.use_counts(), target.fuses_convolutions());
    rewrite(graph, |new, index, node| {
        let is_unshared = |value: &Value| uses[value.node][value.port] == 1;
        let absorbed = |position: usize| {
            // How many values, each the first operand of the one before, nothing else reads.
            let first = |value: &Value| graph.node(*value).operands.first().copied();
            let chain = std::iter::successors(Some(graph.nodes[index].operands[position]), first);
            let unshared = chain.take(3).take_while(is_unshared).count();
            let mut absorber = Absorber { graph: new, node: &node, has_norms };
            let other = node.operands.get(position ^ 1).copied();
            match (&node.op, node.operands[position]) {
                _ if unshared == 0 || node.types[0].dtype != DType::F32 => None,
                (Op::Unary(Unary::Relu), x) => absorber.relu(x),
                (Op::Binary(Binary::Min), x) => absorber.ceiling(x, other?),
                (Op::Binary(Binary::Add), x) => absorber.sum(x, other?).or_else(|| absorber.norm(x, other?, unshared)),
                _ => None,
            }
        };
        // The last operand first: it is the one that was computed last, and is least likely to wait long.
        let absorbed = (0..node.operands.len()).rev().filter(|_| node.op.is_pointwise()).find_map(absorbed);
        keep(new, absorbed.unwrap_or(node))
    })
}

/// Each of its rules gives the producer of `x`, grown to do the work of `node` too.
struct Absorber<'a> {
    graph: &'a mut Graph,
    node: &'a Node,
    has_norms: bool,
}

/// A product or a convolution.
struct Producer {
    node: Node,
    epilogue: Epilogue,
    channel_axis: usize,
    /// Whether it can take a norm and a ceiling.
    has_norms: bool,
}

impl Producer {
    fn with(mut self, epilogue: Epilogue, operands: impl IntoIterator<Item = Value>) -> Node {
        if let Op::Heavy(heavy) = &mut self.node.op {
            heavy.epilogue = epilogue;
        }
        self.node.operands.extend(operands);
        self.node
    }
}

impl Absorber<'_> {
    fn producer(&self, x: Value) -> Option<Producer> {
        let node = self.graph.node(x);
        let Op::Heavy(heavy) = &node.op else { return None };
        let (channel_axis, has_norms) = match heavy.signature.fusion() {
            Fusion::Product if self.graph.ty(node.operands[1]).rank() == 2 => (node.types[0].rank() - 1, false),
            Fusion::Channels => (1, self.has_norms),
            Fusion::Product | Fusion::Rows | Fusion::None => return None,
        };
        let epilogue = heavy.epilogue;
        (node.types == self.node.types).then(|| Producer { node: node.clone(), epilogue, channel_axis, has_norms })
    }

    fn relu(&self, x: Value) -> Option<Node> {
        let producer @ Producer { epilogue, .. } = self.producer(x)?;
        Some(producer.with(Epilogue { relu: true, ..epilogue }, []))
    }

    fn ceiling(&self, x: Value, bound: Value) -> Option<Node> {
        let producer @ Producer { epilogue, .. } = self.producer(x)?;
        let Op::Fill(Number::Float(bound), _) = self.graph.node(bound).op else { return None };
        let (fits, ceiling) = (epilogue.relu && epilogue.ceiling.is_none(), Some((bound as f32).to_bits()));
        (producer.has_norms && fits && bound > 0.0).then(|| producer.with(Epilogue { ceiling, ..epilogue }, []))
    }

    fn sum(&mut self, x: Value, other: Value) -> Option<Node> {
        let producer @ Producer { epilogue, .. } = self.producer(x)?;
        if epilogue.relu || epilogue.addend {
            return None;
        }
        if let Some(bias) = (epilogue.vectors() == 0).then(|| self.vector(other, producer.channel_axis)).flatten() {
            return Some(producer.with(Epilogue { bias: true, ..epilogue }, [bias]));
        }
        // The kernel needs an addend in full, which a fused region would read without repeating it.
        let is_repeated = matches!(self.graph.node(other).op, Op::Broadcast(_) | Op::Fill(..));
        (!is_repeated).then(|| producer.with(Epilogue { addend: true, ..epilogue }, [other]))
    }

    /// For an `x` of `(sums - mean) * scale`, or of `sums * scale`.
    fn norm(&mut self, x: Value, shift: Value, unshared: usize) -> Option<Node> {
        let operands = |value, binary| {
            let node = self.graph.node(value);
            (node.op == Op::Binary(binary)).then(|| (node.operands[0], node.operands[1]))
        };
        let (centred, scale) = operands(x, Binary::Mul)?;
        let (sums, mean) = operands(centred, Binary::Sub).map_or((centred, None), |(sums, mean)| (sums, Some(mean)));
        let producer @ Producer { epilogue, channel_axis, .. } = self.producer(sums)?;
        let is_bare = Epilogue { bias: false, ..epilogue } == Epilogue::NONE;
        if !producer.has_norms || !is_bare || unshared < 2 + mean.iter().len() {
            return None;
        }
        let (scale, shift) = (self.vector(scale, channel_axis)?, self.vector(shift, channel_axis)?);
        let mean = match mean {
            Some(mean) => self.vector(mean, channel_axis)?,
            None => {
                let ty = self.graph.ty(scale).clone();
                self.push(Op::Fill(Number::Float(0.0), ty.clone()), Values::new(), ty)
            }
        };
        Some(producer.with(Epilogue { norm: true, ..epilogue }, [mean, scale, shift]))
    }

    /// The vector along an axis that `value` is, or repeats.
    fn vector(&mut self, value: Value, axis: usize) -> Option<Value> {
        let (len, source) = (&self.node.types[0].shape[axis], self.graph.node(value));
        let vector = if matches!(source.op, Op::Broadcast(_)) { source.operands[0] } else { value };
        let mut sizes = self.graph.ty(vector).shape.iter().enumerate();
        let ty = Type::new(DType::F32, std::slice::from_ref(len));
        let fits = sizes.all(|(at, size)| size == if at == axis { len } else { &Size::ONE });
        fits.then(|| self.push(Op::Reshape(ty.shape.clone()), smallvec![vector], ty))
    }

    fn push(&mut self, op: Op, operands: Values, ty: Type) -> Value {
        self.graph.push(Node { op, operands, types: smallvec![ty], origin: self.node.origin.clone() })
    }
}
