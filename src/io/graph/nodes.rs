//! Walks a graph for a format whose elementwise operators broadcast by themselves, so that nothing is repeated needlessly.

use crate::dtype::{DType, Number};
use crate::error::Result;
use crate::ir::{Graph, Node, Op, Type};

/// A file that is being written. Its values have names.
pub(in crate::io) trait Broadcasting {
    fn number_of(&mut self, value: Number, dtype: DType) -> String;

    fn repeat(&mut self, x: &str, ty: &Type) -> Result<String>;
}

#[derive(Clone)]
struct Value {
    name: String,
    repeated_to: Option<Type>,
}

impl From<String> for Value {
    fn from(name: String) -> Self {
        Self { name, repeated_to: None }
    }
}

fn whole(file: &mut impl Broadcasting, value: &Value) -> Result<String> {
    value.repeated_to.as_ref().map_or_else(|| Ok(value.name.clone()), |ty| file.repeat(&value.name, ty))
}

/// Writes a node, from the names and the types of its operands, and gives the names of its results.
type Writer<'a, F> = &'a dyn Fn(&mut F, &Node, Vec<String>, &[&Type]) -> Result<Vec<String>>;

/// Gives the first `count` outputs.
pub(in crate::io) fn write_nodes<F: Broadcasting>(
    file: &mut F,
    graph: &Graph,
    inputs: &[String],
    count: usize,
    write: Writer<F>,
) -> Result<Vec<String>> {
    let inputs = Vec::from_iter(inputs.iter().cloned().map(Value::from));
    let outputs = graph.interpret(&inputs, |node, operands| {
        let repeated = |name| Value { name, repeated_to: Some(node.types[0].clone()).filter(|ty| ty.rank() > 0) };
        let results = match &node.op {
            Op::Broadcast(_) => vec![repeated(operands[0].name.clone())],
            Op::Fill(number, ty) => vec![repeated(file.number_of(*number, ty.dtype))],
            Op::StopGradient | Op::Barrier | Op::Copy | Op::Print(_) | Op::Observe(_) | Op::Custom(..) => {
                operands.iter().take(node.types.len()).copied().cloned().collect()
            }
            op => {
                let types = Vec::from_iter(node.operands.iter().map(|&operand| graph.ty(operand)));
                let name = |value: &&Value| if op.is_pointwise() { Ok(value.name.clone()) } else { whole(file, value) };
                let names = operands.iter().map(name).collect::<Result<Vec<_>>>()?;
                let is_repeated = op.is_pointwise() && operands.iter().all(|operand| operand.repeated_to.is_some());
                let results = write(file, node, names, &types)?;
                results.into_iter().map(|name| if is_repeated { repeated(name) } else { name.into() }).collect()
            }
        };
        Ok(results.into_iter().collect())
    })?;
    outputs[..count].iter().map(|value| whole(file, value)).collect()
}
