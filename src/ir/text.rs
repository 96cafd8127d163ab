//! Graphs for people to read: as numbered lines, and for Graphviz.

use super::{Action, Attribute, Graph, Node, Op, Span, Trips, Type, Value};
use crate::shape::Size;
use std::fmt::Write;

/// Gives each symbol's name.
pub(crate) type Names<'a> = &'a dyn Fn(usize) -> String;

impl Op {
    /// The name of its variant, or of the variant inside it, in snake case.
    pub fn name(&self) -> String {
        let variant = match self {
            Self::Unary(unary) => format!("{unary:?}"),
            Self::Binary(binary) => format!("{binary:?}"),
            Self::Compare(comparison) => format!("{comparison:?}"),
            Self::Reduce(reduction, ..) => format!("{reduction:?}"),
            Self::ArgReduce(extreme, _) => format!("Arg{extreme:?}"),
            Self::Heavy(heavy) => return heavy.name().into(),
            Self::Constant(_) => "Constant".into(),
            op => format!("{op:?}"),
        };
        let mut name = String::new();
        for letter in variant.chars().take_while(char::is_ascii_alphanumeric) {
            name.extend((!name.is_empty() && letter.is_uppercase()).then_some('_'));
            name.push(letter.to_ascii_lowercase());
        }
        name
    }

    /// The names of all that it does, in order: several, once the compiler has fused them.
    pub fn operations(&self) -> Vec<String> {
        match self {
            Self::Region(region) => {
                let applied = region.instructions.iter().filter_map(|instruction| match &instruction.action {
                    Action::Apply(op) => Some(op.name()),
                    Action::MultiplyAdd => Some("mul_add".into()),
                    Action::Load(_) | Action::Expand | Action::Second => None,
                });
                applied.collect()
            }
            Self::Heavy(heavy) => {
                let epilogue = heavy.epilogue;
                let extras = [
                    (epilogue.bias, "bias"),
                    (epilogue.norm, "norm"),
                    (epilogue.addend, "add"),
                    (epilogue.relu, "relu"),
                    (epilogue.ceiling.is_some(), "min"),
                ];
                let extras = extras.into_iter().filter(|extra| extra.0).map(|extra| extra.1.into());
                [self.name()].into_iter().chain(extras).collect()
            }
            op => vec![op.name()],
        }
    }

    /// What its name and its types leave unsaid.
    fn settings(&self, names: Names) -> Option<String> {
        Some(match self {
            Self::Input(input) => input.to_string(),
            Self::Fill(value, _) => value.to_string(),
            Self::SizeValue(size) => size.describe(names),
            Self::Random { stream, .. } => format!("stream {stream}"),
            Self::Permute(axes) | Self::Reduce(_, axes, _) => format!("axes {axes:?}"),
            Self::Slice(Span { axis, start, step, .. }) | Self::Unslice(Span { axis, start, step, .. }) => {
                format!("axis {axis}, from {}, step {step}", start.describe(names))
            }
            Self::Concat(axis)
            | Self::ArgReduce(_, axis)
            | Self::IndexSelect(axis)
            | Self::IndexAdd(axis)
            | Self::Gather(axis)
            | Self::ScatterAdd(axis) => format!("axis {axis}"),
            Self::Loop(iteration) => match &iteration.trips {
                Trips::Count(size) => format!("{} steps", size.describe(names)),
                Trips::While(symbol) => format!("{} steps, while the first carry is true", names(*symbol)),
            },
            Self::ArgSort(extreme, _) => format!("{extreme:?} first").to_lowercase(),
            Self::Collective(collective) => {
                format!("{:?}, for {}", collective.exchange, collective.purpose).to_lowercase()
            }
            Self::Bind(symbol) => names(*symbol),
            Self::Print(label) => format!("{:?}", &**label),
            Self::Heavy(heavy) => {
                let attributes = heavy.attributes().0.into_iter().filter_map(|(name, attribute)| match attribute {
                    Attribute::Flag(flag) => flag.then(|| name.into()),
                    Attribute::Count(count) => Some(format!("{name} {count}")),
                    Attribute::Number(number) => Some(format!("{name} {number}")),
                    Attribute::Window(window) => {
                        Some(format!("kernel {:?}, stride {:?}", window.kernel, window.stride))
                    }
                    Attribute::Shape(_) => None,
                });
                Some(Vec::from_iter(attributes).join(", ")).filter(|text| !text.is_empty())?
            }
            _ => return None,
        })
    }
}

impl Node {
    fn title(&self) -> String {
        let operations = self.op.operations().join(" ");
        if self.op.operations().len() > 1 { format!("fused[{operations}]") } else { operations }
    }

    fn signature(&self, names: Names) -> String {
        let size = |size: &Size| size.describe(names);
        let ty = |ty: &Type| format!("{}[{}]", ty.dtype, Vec::from_iter(ty.shape.iter().map(size)).join(", "));
        Vec::from_iter(self.types.iter().map(ty)).join(", ")
    }

    /// The user's line and cell. An input has none of its own.
    fn source(&self) -> Option<String> {
        let cell = self.origin.cell.as_ref().map(|cell| format!(" in {cell}")).unwrap_or_default();
        (!matches!(self.op, Op::Input(_))).then(|| format!("{}{cell}", self.origin.location))
    }
}

impl Graph {
    fn label(&self, value: Value) -> String {
        match self.node(value).types.len() {
            1 => format!("%{}", value.node),
            _ => format!("%{}.{}", value.node, value.port),
        }
    }

    /// One line for each node that counts, with the graphs inside it indented below.
    pub fn text(&self, names: Names) -> String {
        let mut text = String::new();
        for (index, node) in self.live_nodes() {
            let operands = node.operands.iter().map(|&operand| self.label(operand)).chain(node.op.settings(names));
            let operands = Vec::from_iter(operands).join(", ");
            let line = format!("%{index}: {} = {}({operands})", node.signature(names), node.title());
            _ = match node.source() {
                Some(source) => writeln!(text, "{line:72} # {source}"),
                None => writeln!(text, "{line}"),
            };
            for body in node.op.bodies() {
                let lines = Vec::from_iter(body.text(names).lines().map(|line| format!("    {line}\n")));
                _ = write!(text, "{{\n{}}}\n", lines.concat());
            }
        }
        text + "return " + &Vec::from_iter(self.outputs.iter().map(|&output| self.label(output))).join(", ")
    }

    /// In the DOT language. The graphs inside a node are clusters.
    pub fn dot(&self, names: Names) -> String {
        let mut text = String::from("digraph {\nnode [shape=box];\n");
        self.write_dot(&mut text, "n", names);
        text + "}\n"
    }

    fn write_dot(&self, text: &mut String, prefix: &str, names: Names) {
        for (index, node) in self.live_nodes() {
            let settings = node.op.settings(names).unwrap_or_default();
            let lines = [format!("%{index} {} {settings}", node.title()), node.signature(names)];
            let label = Vec::from_iter(lines.into_iter().chain(node.source())).join("\n");
            let label = label.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
            _ = writeln!(text, "{prefix}{index} [label=\"{label}\"];");
            node.operands.iter().for_each(|operand| _ = writeln!(text, "{prefix}{} -> {prefix}{index};", operand.node));
            for (number, body) in node.op.bodies().iter().enumerate() {
                let inner = format!("{prefix}{index}_{number}_");
                _ = writeln!(text, "subgraph cluster_{inner} {{");
                body.write_dot(text, &inner, names);
                _ = writeln!(text, "}}\n{inner}return -> {prefix}{index} [style=dashed];");
            }
        }
        _ = writeln!(text, "{prefix}return [label=return, shape=oval];");
        self.outputs.iter().for_each(|output| _ = writeln!(text, "{prefix}{} -> {prefix}return;", output.node));
    }
}
