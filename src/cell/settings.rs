//! Settings of one cell, such as its declared inputs. A cell is a plain struct that can move, so they are kept with the
//! first parameter or mode inside it.

use super::{Argument, Holder, Item, Parameter, walk};
use crate::error::{Result, error};
use parking_lot::{Mutex, RwLock};
use std::any::{Any, TypeId};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Counts the changes of settings. Until the first, calls look for none.
static CHANGES: AtomicU64 = AtomicU64::new(0);
/// The types of the cells that have had any.
static TYPES: RwLock<Vec<TypeId>> = RwLock::new(Vec::new());

/// Tells a cell from others that start with the same state: its type, the number of its parameters and modes, and the
/// identity of the second of those, in which layers with a tied weight differ.
type Kind = (TypeId, usize, usize);

#[derive(Debug, Default)]
pub(super) struct Settings(Mutex<Vec<Entry>>);

#[derive(Debug)]
struct Entry {
    kind: Kind,
    value: Arc<dyn Any + Send + Sync>,
    is_watcher: bool,
}

/// Where a cell's settings are.
pub(crate) struct Place {
    holder: Holder,
    kind: Kind,
}

impl Place {
    pub fn of(cell: &dyn Argument) -> Result<Self> {
        let (mut ty, mut holder, mut count, mut second) = (None, None, 0, 0);
        walk(cell, &mut |item| {
            count += usize::from(matches!(item, Item::Parameter(_) | Item::Mode(_)));
            match item {
                Item::Cell((_, own), _) => ty = ty.or(Some(own)),
                Item::Parameter(own) if count == 1 => holder = Some(Holder::Parameter(own.clone())),
                Item::Mode(own) if count == 1 => holder = Some(Holder::Mode(own.clone())),
                Item::Parameter(own) if count == 2 => second = own.flag().identity(),
                Item::Mode(own) if count == 2 => second = own.0.identity(),
                _ => {}
            }
        });
        let place = holder.zip(ty).map(|(holder, ty)| Self { holder, kind: (ty, count, second) });
        place.ok_or_else(|| {
            error!(Value, "the cell has no parameter or `Mode` to keep a setting; give it a `Mode` field, or use an `nn::Identity` beside it")
        })
    }

    /// That of a parameter's own settings.
    pub(super) fn of_parameter(parameter: &Parameter) -> Self {
        Self { holder: Holder::Parameter(parameter.clone()), kind: (TypeId::of::<Parameter>(), 1, 0) }
    }

    /// A way to it that keeps no parameter alive.
    pub(super) fn downgrade(&self) -> impl Fn() -> Option<Self> + Send + Sync + use<> {
        let (holder, kind) = (self.holder.downgrade(), self.kind);
        move || holder.upgrade().map(|holder| Self { holder, kind })
    }

    /// That of a cell of this type, if it may have settings.
    #[inline]
    pub fn find(ty: TypeId, cell: &dyn Argument) -> Option<Self> {
        (CHANGES.load(Relaxed) > 0 && TYPES.read().contains(&ty)).then(|| Self::of(cell).ok())?
    }

    pub fn get<T: Any + Send + Sync>(&self) -> Option<Arc<T>> {
        let entries = self.holder.flag().settings.0.lock();
        entries.iter().filter(|entry| entry.kind == self.kind).find_map(|entry| entry.value.clone().downcast().ok())
    }

    /// Replaces the setting of this type. Compiled code that is given a cell with a watcher runs eagerly.
    pub fn set<T: Any + Send + Sync>(&self, value: Option<T>, is_watcher: bool) {
        let (flag, mut types) = (self.holder.flag(), TYPES.write());
        if !types.contains(&self.kind.0) {
            types.push(self.kind.0);
        }
        let mut entries = flag.settings.0.lock();
        entries.retain(|entry| entry.kind != self.kind || !entry.value.is::<T>());
        entries.extend(value.map(|value| Entry { kind: self.kind, value: Arc::new(value), is_watcher }));
        let version = CHANGES.fetch_add(1, Relaxed) + 1;
        flag.announce(if entries.is_empty() { 0 } else { version }, entries.iter().any(|entry| entry.is_watcher));
    }
}
