//! The settings of a struct that has no [`CellSettings`] field.
//!
//! Such a struct moves, so its address does not identify it. Its *members* do: the parameters, modes and settings of layers
//! inside it. Its first setting makes a [`Record`], which every member keeps. The handles that the struct owns get a
//! [`Stamp`], which moves with a handle and is not cloned. So a cell has the record if it holds a stamped handle, whatever
//! else has been replaced, or if it has just the members of the recorded cell. One that shares some has neither.
//!
//! Cells of one type may be nested, and then the outer one holds all the stamps of the inner. So a cell is also told by the
//! number of cells of its own type inside it.

use super::flag::{Flag, Holder};
use super::walk::{Skip, walk_without};
use super::{Argument, Cell, CellSettings, Item, Walk, state};
use crate::error::{Result, ensure, warn};
use crate::shape::guards::current_trace;
use parking_lot::{Mutex, RwLock};
use std::any::TypeId;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

/// Until there is a record, calls look for none.
static HAS_RECORDS: AtomicBool = AtomicBool::new(false);
/// The types that have had one.
static TYPES: RwLock<Vec<TypeId>> = RwLock::new(Vec::new());

/// Tells a handle from its clones, once a record needs that. Until then it is 0.
#[derive(Default)]
pub(crate) struct Stamp(AtomicU64);

impl Clone for Stamp {
    fn clone(&self) -> Self {
        Self::default()
    }
}

impl Stamp {
    fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    fn get_or_assign(&self) -> u64 {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        _ = self.0.compare_exchange(0, NEXT.fetch_add(1, Relaxed), Relaxed, Relaxed);
        self.get()
    }
}

struct Record {
    ty: TypeId,
    nested: usize,
    settings: CellSettings,
    /// Those of the members that the cell owned, sorted.
    stamps: Vec<u64>,
    /// The identities of all its members.
    members: Vec<usize>,
    has_warned: AtomicBool,
}

/// The records of the cells that a member is in.
#[derive(Default)]
pub(super) struct Records {
    is_used: AtomicBool,
    list: RwLock<Vec<Arc<Record>>>,
}

impl Records {
    /// Shows a cache key all that decides which settings the cells around this member have.
    #[inline]
    pub fn walk(&self, stamp: &Stamp, walk: &mut Walk<'_>) {
        if self.is_used.load(Relaxed) && !walk.skips(Skip::RECORDS) {
            self.walk_list(stamp, walk);
        }
    }

    #[cold]
    fn walk_list(&self, stamp: &Stamp, walk: &mut Walk<'_>) {
        let list = self.list.read_recursive();
        if list.iter().any(|record| record.settings.0.load().has_settings()) {
            walk.key(&(std::ptr::from_ref(self).addr(), stamp.get(), list.len()));
            list.iter().for_each(|record| record.settings.walk(walk));
        }
    }
}

/// Optional state is no member, because it comes and goes with a cast.
fn member<'a>(item: &Item<'a>) -> Option<(&'a Flag, &'a Stamp)> {
    match *item {
        Item::Parameter(parameter) if !parameter.is_optional() => Some((parameter.flag(), &parameter.1)),
        Item::Mode(mode) => Some((&mode.0, &mode.1)),
        Item::Settings(settings) => Some((&settings.0, &settings.1)),
        _ => None,
    }
}

/// What one walk finds in a cell.
#[derive(Default)]
struct Contents {
    /// By identity.
    members: Vec<usize>,
    /// The cells of its type, with itself.
    nested: usize,
    candidates: Vec<Candidate>,
}

/// A record of the cell's type that one of its members keeps.
struct Candidate {
    record: Arc<Record>,
    /// How many members keep it, and how many of those have one of its stamps.
    members: usize,
    stamps: usize,
}

impl Contents {
    fn of(ty: TypeId, cell: &dyn Argument) -> Self {
        let mut contents = Self::default();
        walk_without(Skip::RECORDS, cell, &mut |item| match (member(&item), item) {
            (Some((flag, stamp)), _) => contents.add(ty, flag, stamp),
            (_, Item::Cell((_, inner), _)) => contents.nested += usize::from(inner == ty),
            _ => {}
        });
        contents
    }

    fn add(&mut self, ty: TypeId, flag: &Flag, stamp: &Stamp) {
        self.members.push(flag.identity());
        for record in flag.records.list.read_recursive().iter().filter(|record| record.ty == ty) {
            let known = self.candidates.iter().position(|candidate| Arc::ptr_eq(&candidate.record, record));
            let index = known.unwrap_or_else(|| {
                self.candidates.push(Candidate { record: record.clone(), members: 0, stamps: 0 });
                self.candidates.len() - 1
            });
            self.candidates[index].members += 1;
            self.candidates[index].stamps += usize::from(record.stamps.binary_search(&stamp.get()).is_ok());
        }
    }

    /// A new member may have the address of one that has gone, but it does not keep the record.
    fn equals(&self, Candidate { record, members, .. }: &Candidate) -> bool {
        *members == record.members.len() && self.members == record.members
    }

    /// The cell's own record.
    fn best(&self) -> Option<&Candidate> {
        let alike = self.candidates.iter().filter(|candidate| candidate.record.nested == self.nested);
        let fitting = alike.filter(|candidate| candidate.stamps > 0 || self.equals(candidate));
        fitting.max_by_key(|candidate| (candidate.stamps, self.equals(candidate)))
    }

    /// Warns, once for each record, where the fields leave it open which cell was meant.
    fn warn_if_unsure(&self, cell: &dyn Argument) {
        let (mut doubtful, outcome) = match self.best() {
            Some(best) if best.stamps >= best.record.stamps.len() || self.equals(best) => return,
            Some(best) => {
                (std::slice::from_ref(best).iter(), "holds some of the fields of one that has settings, and gets them")
            }
            None => (self.candidates.iter(), "shares fields with one that has settings, and does not get them"),
        };
        let is_news = |Candidate { record, .. }: &Candidate| {
            record.settings.0.load().has_settings() && !record.has_warned.swap(true, Relaxed)
        };
        if doubtful.any(is_news) {
            let name = type_name(cell);
            warn(&format!("a `{name}` {outcome}; a `CellSettings` field in the struct would settle whose they are"));
        }
    }
}

fn type_name(cell: &dyn Argument) -> &'static str {
    let mut first = None;
    super::walk(cell, &mut |item| {
        if let Item::Cell(_, name) = item {
            first = first.or(name);
        }
    });
    first.unwrap_or("cell")
}

/// The settings of a cell of this type that is being called.
#[inline]
pub(super) fn find(ty: TypeId, cell: &dyn Argument) -> Option<CellSettings> {
    if current_trace().is_some() && state::wants_flags() {
        show_to_trace(cell);
    }
    if !HAS_RECORDS.load(Relaxed) || !TYPES.read().contains(&ty) {
        return None;
    }
    let contents = Contents::of(ty, cell);
    contents.warn_if_unsure(cell);
    contents.best().map(|best| best.record.settings.clone())
}

/// A call that skips its check knows only the flags that its code has used, and must have a member to notice a later record. A parameter is
/// not taken for that, because it would be computed.
fn show_to_trace(cell: &dyn Argument) {
    let mut first = None;
    walk_without(Skip::RECORDS, cell, &mut |item| match item {
        Item::Mode(mode) if first.is_none() => first = Some(Holder::Mode(mode.clone())),
        Item::Settings(settings) if first.is_none() => first = Some(Holder::Settings(settings.clone())),
        _ => {}
    });
    if let Some(holder) = first.filter(|holder| holder.flag().predates_trace()) {
        state::is_in_key(holder.flag(), || holder.clone());
    }
}

/// The cell itself, where a reference to it would count as shared.
struct Owned<'a, C: ?Sized>(&'a C);

impl<C: Argument + ?Sized> Argument for Owned<'_, C> {
    fn walk(&self, walk: &mut Walk<'_>) {
        C::walk(self.0, walk);
    }
}

/// The settings of a cell, which gets a record if it has none.
pub(super) fn find_or_add(cell: &(impl Cell + ?Sized)) -> Result<CellSettings> {
    add_record(cell.cell_type(), &Owned(cell))
}

fn add_record(ty: TypeId, cell: &dyn Argument) -> Result<CellSettings> {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    let contents = Contents::of(ty, cell);
    if let Some(best) = contents.best() {
        return Ok(best.record.settings.clone());
    }
    let Contents { members, nested, .. } = contents;
    ensure!(
        !members.is_empty(),
        Value,
        "the cell has nowhere to keep a setting; give it a `CellSettings` field, or put it in an `nn::SequentialCell`"
    );
    let mut stamps = Vec::new();
    walk_without(Skip::RECORDS | Skip::SHARED, cell, &mut |item| {
        stamps.extend(member(&item).map(|(_, stamp)| stamp.get_or_assign()));
    });
    stamps.sort_unstable();
    let (settings, has_warned) = (CellSettings::new(), AtomicBool::new(false));
    let record = Arc::new(Record { ty, nested, settings, stamps, members, has_warned });
    walk_without(Skip::RECORDS, cell, &mut |item| {
        let Some((Flag { records, .. }, _)) = member(&item) else { return };
        let mut list = records.list.write();
        // A tied member comes more than once.
        if !list.last().is_some_and(|last| Arc::ptr_eq(last, &record)) {
            list.push(record.clone());
        }
        records.is_used.store(true, Relaxed);
    });
    let mut types = TYPES.write();
    if !types.contains(&ty) {
        types.push(ty);
    }
    HAS_RECORDS.store(true, Relaxed);
    Ok(record.settings.clone())
}
