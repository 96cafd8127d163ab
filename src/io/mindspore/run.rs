//! Runs a MindIR model: its tuples, its calls, branches and loops, and the order of its reads and writes.

use super::call::Call;
use super::model::{Graph, Literal, Model, Node, Primitive, Work};
use crate::cell::Parameter;
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::io::graph::Program;
use crate::io::protobuf::{MAX_DEPTH, MAX_ENTRIES};
use crate::shape::Dim;
use crate::tensor::Tensor;
use crate::transform::cond;
use rustc_hash::FxHashMap;
use std::cell::{Cell, RefCell};
use std::rc::Rc;

/// The primitives that are run here.
pub(super) const STRUCTURE: &[&str] = &[
    "Assign",
    "AssignAdd",
    "AssignSub",
    "Depend",
    "ListGetItem",
    "Load",
    "MakeList",
    "MakeTuple",
    "Partial",
    "RealMakeTuple",
    "RealTupleGetItem",
    "Switch",
    "TupleGetItem",
    "UpdateState",
    "list_getitem",
    "make_list",
];

#[derive(Clone)]
pub(super) enum Value {
    Tensor(Tensor),
    /// Bools too.
    Integer(Dim),
    Float(f64),
    Text(Rc<str>),
    Nothing,
    Weight(usize, Parameter),
    /// With how deep it nests.
    Tuple(Rc<[Value]>, usize),
    /// The values of the weights when it was made, if the model assigns any.
    Token(Rc<[Tensor]>),
    /// A graph with its first arguments, or a choice between two such by a condition.
    Function(Rc<str>, Rc<Value>),
    Switch(Rc<Value>),
    /// The call of a graph that is still running, which is the next step of a loop: the graphs in between end first.
    Again(Rc<str>, Rc<[Value]>),
}

impl Value {
    pub fn tuple(items: impl IntoIterator<Item = Value>) -> Result<Self> {
        let items: Rc<[Value]> = items.into_iter().collect();
        let depth = 1 + items.iter().map(Self::depth).max().unwrap_or(0);
        ensure!(depth <= MAX_DEPTH, Format, "its tuples nest more than {MAX_DEPTH} deep");
        Ok(Self::Tuple(items, depth))
    }

    fn depth(&self) -> usize {
        match self {
            Self::Tuple(_, depth) => *depth,
            Self::Function(_, inner) | Self::Switch(inner) => inner.depth(),
            _ => 0,
        }
    }

    pub fn of(literal: &Literal, first_token: &Self) -> Result<Self> {
        Ok(match literal {
            Literal::Integer(integer) => Self::Integer((*integer).into()),
            Literal::Float(float) => Self::Float(*float),
            Literal::Text(text) => Self::Text(text.as_str().into()),
            Literal::Tensor(stored) => Self::Tensor(stored.tensor()?),
            Literal::Tuple(items) => {
                Self::tuple(items.iter().map(|item| Self::of(item, first_token)).collect::<Result<Vec<_>>>()?)?
            }
            Literal::Token => first_token.clone(),
            Literal::Nothing => Self::Nothing,
        })
    }

    pub fn tensor(&self) -> Result<Tensor> {
        match self {
            Self::Tensor(tensor) => Ok(tensor.clone()),
            Self::Weight(_, weight) => Ok(weight.value()),
            Self::Integer(integer) => Ok(Tensor::from(*integer)),
            Self::Float(float) => Ok(Tensor::scalar(*float as f32)),
            _ => Err(error!(Format, "an operand is not a tensor")),
        }
    }

    pub fn items(&self) -> &[Self] {
        match self {
            Self::Tuple(items, _) => items,
            Self::Nothing => &[],
            one => std::slice::from_ref(one),
        }
    }
}

struct Run<'a> {
    model: &'a Model,
    parameters: &'a [Parameter],
    first_token: Value,
    /// The latest, unless a weight may have changed since.
    token: Cell<Option<Value>>,
    /// Each is copied once, however often it is used.
    constants: RefCell<FxHashMap<&'a str, Value>>,
    /// Calls within calls could otherwise take time and memory without end.
    work: Cell<usize>,
}

/// The work of a node, where that of handing on a value is 1.
const STEP: usize = 16;

/// The values of a graph, and of those that have called it.
struct Frame<'a> {
    name: &'a str,
    values: FxHashMap<&'a str, Value>,
    outer: Option<&'a Frame<'a>>,
    depth: usize,
}

impl Program for Model {
    fn run(&self, parameters: &[Parameter], inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let (token, constants, work) = Default::default();
        let mut run = Run { model: self, parameters, first_token: Value::Nothing, token, constants, work };
        run.first_token = run.token()?;
        let mut outputs = Vec::new();
        run.flatten(
            &run.graph("", &self.entry, inputs.iter().cloned().map(Value::Tensor).collect(), None)?,
            &mut outputs,
        )?;
        ensure!(
            outputs.len() == self.outputs,
            Format,
            "the graph gives {} tensors, and declares {}",
            outputs.len(),
            self.outputs
        );
        Ok(outputs)
    }
}

fn misfit() -> crate::Error {
    error!(Format, "it does not have the operands that it needs")
}

impl Run<'_> {
    fn count(&self, work: usize) -> Result<()> {
        self.work.set(self.work.get() + work);
        ensure!(self.work.get() <= 4 * MAX_ENTRIES * STEP, Format, "it takes more than 2^22 steps");
        Ok(())
    }

    fn token(&self) -> Result<Value> {
        let weights = if self.model.assigns { self.parameters } else { &[] };
        let new = || self.count(weights.len()).map(|()| Value::Token(weights.iter().map(Parameter::value).collect()));
        self.token.take().map_or_else(new, Ok).inspect(|token| self.token.set(Some(token.clone())))
    }

    fn constant(&self, name: &str) -> Option<Result<Value>> {
        let ((name, literal), mut made) = (self.model.constants.get_key_value(name)?, self.constants.borrow_mut());
        let value = made.get(&**name).cloned().map_or_else(|| Value::of(literal, &self.first_token), Ok);
        Some(value.inspect(|value| _ = made.insert(name, value.clone())))
    }

    /// Adds the tensors of a result.
    fn flatten(&self, value: &Value, tensors: &mut Vec<Tensor>) -> Result<()> {
        self.count(STEP)?;
        match value {
            Value::Tuple(items, _) => items.iter().try_for_each(|item| self.flatten(item, tensors)),
            Value::Token(_) | Value::Nothing => Ok(()),
            leaf => leaf.tensor().map(|tensor| tensors.push(tensor)),
        }
    }

    /// A result like `form`, with other tensors.
    fn refill(&self, form: &Value, tensors: &mut impl Iterator<Item = Tensor>) -> Result<Value> {
        match form {
            Value::Tuple(items, _) => {
                Value::tuple(items.iter().map(|item| self.refill(item, tensors)).collect::<Result<Vec<_>>>()?)
            }
            Value::Token(_) => self.token(),
            Value::Nothing => Ok(Value::Nothing),
            _ => tensors.next().map(Value::Tensor).ok_or_else(misfit),
        }
    }

    fn find(&self, name: &str, frame: &Frame) -> Result<Value> {
        let value =
            std::iter::successors(Some(frame), |frame| frame.outer).find_map(|frame| frame.values.get(name).cloned());
        let weight = || self.model.weights.get(name).map(|&at| Value::Weight(at, self.parameters[at].clone()));
        let function =
            || self.model.functions.contains_key(name).then(|| Value::Function(name.into(), Value::Nothing.into()));
        let found = value.or_else(weight).or_else(function).map(Ok).or_else(|| self.constant(name));
        found.ok_or_else(|| error!(Format, "nothing gives `{name}` before it is used"))?
    }

    fn graph(&self, name: &str, graph: &Graph, arguments: Vec<Value>, outer: Option<&Frame>) -> Result<Value> {
        let depth = outer.map_or(0, |outer| outer.depth + 1);
        ensure!(depth <= MAX_DEPTH, Format, "its calls nest more than {MAX_DEPTH} deep");
        ensure!(
            arguments.len() == graph.inputs.len(),
            Format,
            "a graph of {} inputs gets {}",
            graph.inputs.len(),
            arguments.len()
        );
        let mut frame =
            Frame { name, values: graph.inputs.iter().map(String::as_str).zip(arguments).collect(), outer, depth };
        let mut goes_again = false;
        let recursion =
            || error!(Format, "the graph `{name}` is recursive in another way than a loop is, which is not supported");
        for node in &graph.nodes {
            let only_orders = matches!(&node.work, Work::Primitive(primitive) if matches!(&*primitive.name, "Depend" | "UpdateState"));
            if goes_again && !only_orders && !matches!(node.work, Work::Constant) {
                return Err(recursion());
            }
            let value = self.node(node, &frame)?;
            goes_again |= matches!(value, Value::Again(..));
            frame.values.insert(&node.name, value);
        }
        let output = self.find(&graph.output, &frame)?;
        if goes_again == matches!(output, Value::Again(..)) { Ok(output) } else { Err(recursion()) }
    }

    fn function(&self, name: &Rc<str>, mut arguments: Vec<Value>, frame: &Frame) -> Result<Value> {
        if std::iter::successors(Some(frame), |frame| frame.outer).any(|frame| frame.name == &**name) {
            return Ok(Value::Again(name.clone(), arguments.into()));
        }
        loop {
            match self.graph(name, &self.model.functions[&**name], arguments, Some(frame))? {
                Value::Again(called, next) if called == *name => arguments = next.to_vec(),
                result => return Ok(result),
            }
        }
    }

    fn node(&self, Node { name, work, operands }: &Node, frame: &Frame) -> Result<Value> {
        self.count(STEP + operands.len())?;
        let operands = operands.iter().map(|operand| self.find(operand, frame)).collect::<Result<Vec<_>>>()?;
        match work {
            Work::Constant => self.constant(name).ok_or_else(misfit)?,
            Work::Call(called) => self.call(&self.find(called, frame)?, &operands, frame),
            Work::Primitive(primitive) => self
                .primitive(primitive, &operands)
                .map_err(|error| error.prefixed(&format_args!("node `{name}` ({})", primitive.name))),
        }
    }

    fn call(&self, function: &Value, arguments: &[Value], frame: &Frame) -> Result<Value> {
        let (condition, arms) = match function {
            Value::Function(name, first) => {
                self.count(first.items().len())?;
                return self.function(name, [first.items(), arguments].concat(), frame);
            }
            Value::Switch(parts) => parts.items().split_first().ok_or_else(misfit)?,
            _ => return Err(error!(Format, "it calls what is not a graph")),
        };
        if arms.iter().any(|arm| matches!(arm, Value::Function(name, _) if self.model.looping.contains(&**name))) {
            let holds = condition.tensor()?.cast(DType::Bool).item::<bool>()?;
            return self.call(&arms[usize::from(!holds)], arguments, frame);
        }
        let form = RefCell::new(Value::Nothing);
        let arm = |arm: usize| {
            // What an arm has made belongs to it alone.
            let constants = self.constants.borrow().clone();
            self.count(constants.len())?;
            let (result, mut tensors) = (self.call(&arms[arm], arguments, frame)?, Vec::new());
            self.token.take();
            self.constants.replace(constants);
            self.flatten(&result, &mut tensors)?;
            form.replace(result);
            Ok::<_, crate::Error>(tensors)
        };
        let tensors = cond(&condition.tensor()?.cast(DType::Bool), || arm(0), || arm(1))?;
        self.refill(&form.into_inner(), &mut tensors.into_iter())
    }

    fn primitive(&self, primitive: &Primitive, operands: &[Value]) -> Result<Value> {
        if let Some(operator) = primitive.operator {
            let result = operator(&Call { attributes: &primitive.attributes, operands })?;
            let check = |value: &Value| if let Value::Tensor(tensor) = value { tensor.ty().map(drop) } else { Ok(()) };
            return result.items().iter().try_for_each(check).map(|()| result);
        }
        Ok(match (&*primitive.name, operands) {
            ("Load", [Value::Weight(at, weight), Value::Token(values)]) => {
                Value::Tensor(values.get(*at).cloned().unwrap_or_else(|| weight.value()))
            }
            ("Load" | "Depend", [value, _]) => value.clone(),
            ("UpdateState", _) => self.token()?,
            ("Assign" | "AssignAdd" | "AssignSub", [Value::Weight(_, weight), x, ..]) => {
                self.token.take();
                weight.assign(&match &*primitive.name {
                    "AssignAdd" => weight.value() + x.tensor()?,
                    "AssignSub" => weight.value() - x.tensor()?,
                    _ => x.tensor()?,
                })?;
                Value::Tensor(weight.value())
            }
            ("MakeTuple" | "RealMakeTuple" | "MakeList" | "make_list", _) => Value::tuple(operands.iter().cloned())?,
            ("Partial", [Value::Function(name, first), rest @ ..]) => {
                ensure!(first.items().len() + rest.len() <= MAX_ENTRIES, Format, "it has more than 2^20 arguments");
                self.count(first.items().len())?;
                Value::Function(name.clone(), Value::tuple([first.items(), rest].concat())?.into())
            }
            ("Switch", [Value::Integer(condition), a, b]) => if *condition != 0 { a } else { b }.clone(),
            ("Switch", [_, Value::Function(..), Value::Function(..)]) => {
                Value::Switch(Value::tuple(operands.iter().cloned())?.into())
            }
            ("Switch", [condition, a, b]) => {
                Value::Tensor(crate::ops::where_(&condition.tensor()?.cast(DType::Bool), a.tensor()?, b.tensor()?))
            }
            (name, [Value::Tuple(items, _), Value::Integer(at)]) if name.to_lowercase().ends_with("getitem") => {
                items.get(if *at < 0 { *at + items.len() } else { *at }.try_get()?).ok_or_else(misfit)?.clone()
            }
            _ => return Err(misfit()),
        })
    }
}
