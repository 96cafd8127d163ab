//! The start of a job: the ranks compare their models, and take the values of rank 0.

use crate::cell::state::Transaction;
use crate::cell::{Cell, Item, walk_portably};
use crate::error::{Result, error};
use crate::ir::Exchange;
use crate::ops::{get_rng_state, set_rng_state};
use crate::shape::ProcessGroup;
use crate::tensor::{Tensor, operation_with};

const PURPOSE: &str = "synchronize";

/// Checks that every rank has the same model, and gives each parameter that is not split the value of rank 0.
///
/// The ranks compare the types of the cells, and the names, shapes, types and layouts of the parameters, and which are
/// trained. If any are split, they also take the random state of rank 0, because they share one computation.
///
/// # Errors
/// On every rank, if they differ. It names the first difference, and nothing changes.
#[track_caller]
pub fn synchronize(cell: &(impl Cell + ?Sized)) -> Result<()> {
    start(&cell, None, false)
}

/// As [`synchronize`], in a group or else among all. Ranks that are data-parallel compare their settings too, keep their random states, and each get
/// numbers of their own from the generators in the cell.
#[track_caller]
pub(crate) fn start(cell: &dyn Cell, group: Option<ProcessGroup>, is_data_parallel: bool) -> Result<()> {
    operation_with(PURPOSE, &[], || {
        let group = group.map_or_else(ProcessGroup::all, Ok)?;
        if group.size() == 1 {
            return Ok(());
        }
        compare(group, "models", &description(cell)?)?;
        if is_data_parallel {
            compare_settings(group, cell)?;
            cell.get_parameters().iter().for_each(|parameter| parameter.draw_as_rank(group.rank()));
        }
        let (parameters, transaction) = (cell.get_parameters(), Transaction::open());
        let from_first = |x| group.exchange(Exchange::Broadcast(0), PURPOSE, &x);
        parameters
            .iter()
            .filter(|parameter| parameter.layout().is_none_or(|layout| !layout.overlaps(group)))
            .try_for_each(|parameter| parameter.assign(&from_first(parameter.value())?))?;
        if parameters.has_shards() && !is_data_parallel {
            set_rng_state(&from_first(get_rng_state())?)?;
        }
        transaction.commit()
    })
}

/// A line for each cell and each parameter.
fn description(cell: &dyn Cell) -> Result<Vec<String>> {
    let (mut lines, mut first_names) = (Vec::new(), rustc_hash::FxHashMap::default());
    walk_portably(cell, &mut |item, path| match item {
        Item::Cell(_, Some(kind)) => lines.push(Ok(format!("the cell `{path}`, a {kind}"))),
        Item::Parameter(parameter) => lines.push(parameter.whole_shape().map(|shape| {
            let first = first_names.entry(parameter.identity()).or_insert_with(|| path.to_owned());
            let notes = [
                parameter.layout().map(|layout| format!(", split along axis {}", layout.axis)),
                (!parameter.requires_grad()).then(|| ", frozen".into()),
                parameter.has_sparse_grad().then(|| ", sparse".into()),
                (first != path).then(|| format!(", tied to `{first}`")),
            ];
            format!(
                "`{path}`, {} {shape:?}{}",
                parameter.value().dtype(),
                String::from_iter(notes.into_iter().flatten())
            )
        })),
        _ => {}
    });
    lines.into_iter().collect()
}

/// The first rank whose lines are not those of rank 0, and the line of each at which they part.
fn first_difference(group: ProcessGroup, texts: &Vec<String>) -> Result<Option<(usize, [String; 2])>> {
    let checksums = group.gather_number(PURPOSE, crc32fast::hash(texts.join("\n").as_bytes()).into())?;
    let Some(rank) = checksums.iter().position(|&other| other != checksums[0]) else { return Ok(None) };
    let all = group.gather_value(PURPOSE, texts)?;
    let line = all[0].iter().zip(&all[rank]).take_while(|(a, b)| a == b).count();
    Ok(Some((rank, [0, rank].map(|rank| all[rank].get(line).map_or("nothing more", String::as_str).into()))))
}

/// Fails on every rank unless all have the same lines about their `subjects`.
pub(super) fn compare(group: ProcessGroup, subjects: &str, local: &Vec<String>) -> Result<()> {
    let Some((rank, [first, other])) = first_difference(group, local)? else { return Ok(()) };
    Err(error!(Distributed, "the ranks have different {subjects}: rank 0 has {first}, where rank {rank} has {other}"))
}

/// Compares plain data, and tensors that are no parameters. With different ones the ranks' parameters would drift apart.
fn compare_settings(group: ProcessGroup, cell: &dyn Cell) -> Result<()> {
    let checksum = |tensor: &Tensor| tensor.elements()?.read(|bytes| Ok(crc32fast::hash(bytes)));
    let mut lines = Vec::new();
    walk_portably(cell, &mut |item, path| match item {
        Item::Word(word) => lines.push(Ok(format!("{word} {path}"))),
        Item::Tensor(tensor) => lines.push(checksum(tensor).map(|sum| format!("{sum} {path}"))),
        _ => {}
    });
    let Some((rank, [first, _])) = first_difference(group, &lines.into_iter().collect::<Result<_>>()?)? else {
        return Ok(());
    };
    let place = match first.split_once(' ').map_or("", |(_, path)| path) {
        "" => String::new(),
        path => format!(" in `{path}`"),
    };
    Err(error!(
        Distributed,
        "ranks 0 and {rank} have different settings{place}; compute them from the whole dataset and not from a shard, or \
         mark a field `#[cell(skip)]` if it is meant to differ"
    ))
}
