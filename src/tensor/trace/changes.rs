//! Finds the numbers, data and sizes that differ from those of an earlier path, so that they all become inputs in one trace.
//! A place is known by the user's line and the number of its turn there.

use super::path::{InputKind, Kind, Path};
use crate::error::Line;
use crate::ir::{Op, Type};
use rustc_hash::FxHashMap;

#[derive(Default)]
pub(super) struct Changes(FxHashMap<(Line, Place), Turns>);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Place {
    Number,
    Data,
    Slice,
    /// An input whose shape the key does not have.
    Input,
}

#[derive(Default)]
struct Turns {
    /// What the earlier path had at each.
    earlier: Vec<(Op, Type)>,
    taken: usize,
    /// Which parts are known to vary, as bits: the value, the start and the length of a slice, or the axes of an input.
    varying: u64,
}

impl Changes {
    /// For a trace that goes on from this node of the path.
    pub fn after(path: &Path, first: usize) -> Self {
        let mut changes = Self::default();
        for (index, (node, note)) in path.graph.nodes.iter().zip(&path.notes).enumerate() {
            let (ty, mut places) = (&node.types[0], Vec::new());
            let axes = bits(ty.shape.iter().map(|size| size.constant().is_none()));
            match (&node.op, &note.kind) {
                (Op::Fill(..), _) => places.push((Place::Number, 0)),
                (Op::Constant(_), _) => places.extend([(Place::Data, 0), (Place::Input, 0)]),
                (Op::Slice(_), Kind::Slice(parts)) => places.push((Place::Slice, bits(*parts))),
                (Op::Slice(_), _) => places.push((Place::Slice, 0)),
                (_, Kind::Input(InputKind::Number, _)) => places.push((Place::Number, 1)),
                (_, Kind::Input(InputKind::Data, _)) => places.extend([(Place::Data, 1), (Place::Input, axes)]),
                (_, Kind::Input(InputKind::Tensor, _)) => places.push((Place::Input, axes)),
                _ => {}
            }
            for (place, varying) in places {
                let turns = changes.0.entry((node.origin.location, place)).or_default();
                turns.earlier.extend((index >= first).then(|| (node.op.clone(), ty.clone())));
                turns.varying |= varying;
            }
        }
        changes
    }

    /// Which parts of what comes next at a place vary. `differences` compares it with what the earlier path had.
    pub fn next(&mut self, line: Line, place: Place, differences: impl FnOnce(&Op, &Type) -> u64) -> u64 {
        let Some(turns) = self.0.get_mut(&(line, place)) else { return 0 };
        turns.varying |= turns.earlier.get(turns.taken).map_or(0, |(op, ty)| differences(op, ty));
        turns.taken += 1;
        turns.varying
    }
}

pub(super) fn bits(flags: impl IntoIterator<Item = bool>) -> u64 {
    flags.into_iter().zip(0..u64::BITS).fold(0, |bits, (flag, place)| bits | u64::from(flag) << place)
}
