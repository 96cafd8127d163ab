//! The one walk over a value's fields. It finds parameters and their names, and it spells out a call's cache key.

use super::{CellSettings, Mode, Parameter};
use crate::error::CellIdentity;
use crate::ir::Literal;
use crate::tensor::Tensor;
use std::fmt::{Display, Write};
use std::hash::{Hash, Hasher};
use std::sync::Arc;

/// A value that compiled code can see all of: an argument of a `#[jit]` function, or a field of a [`Cell`](super::Cell).
///
/// Its tensors and parameters are inputs of the graph. All else is part of the cache key, so a call with another
/// value traces again. It is implemented for numbers, strings, tuples, arrays, `Vec`, `Option`, `Box`, `Arc` and
/// maps, and `#[derive(Argument)]` implements it for structs and enums. A type that can change behind a shared
/// reference, such as a `Mutex`, has no implementation: a cached call would not repeat the change.
#[diagnostic::on_unimplemented(
    message = "compiled code cannot see inside `{Self}`",
    label = "this cannot be part of a cache key",
    note = "for a type of your own, add `#[derive(Argument)]` or `#[derive(Cell)]`; for a type parameter, the bound `Argument`",
    note = "mark a field `#[cell(skip)]` if it never affects what is computed"
)]
pub trait Argument {
    /// Shows `walk` everything that code could read from this value.
    fn walk(&self, walk: &mut Walk<'_>);
}

pub(crate) enum Item<'a> {
    /// Eight bytes of plain data.
    Word(u64),
    Tensor(&'a Tensor),
    Parameter(&'a Parameter),
    Mode(&'a Mode),
    Settings(&'a CellSettings),
    /// A tensor whose elements have just come as words.
    Constant(&'a Tensor, &'a Arc<Literal>),
    /// A value of a derived type, with that type's name if it is a cell.
    Cell(CellIdentity, Option<&'static str>),
}

/// What [`Argument::walk`] reports to.
pub struct Walk<'a> {
    visit: &'a mut dyn FnMut(Item, &str),
    /// The fields that lead here, if the visitor wants them.
    path: Option<String>,
    skip: Skip,
}

bitflags::bitflags! {
    /// What a visitor does not want to see.
    #[derive(Clone, Copy)]
    pub(super) struct Skip: u8 {
        /// What is [local](Walk::local) to this process.
        const LOCAL = 1;
        /// What is behind a reference or an `Arc`, which other values may hold too.
        const SHARED = 1 << 1;
        /// The [records](super::records) that parameters, modes and layers keep for the structs around them.
        const RECORDS = 1 << 2;
    }
}

#[inline]
pub(crate) fn walk(value: &dyn Argument, visit: &mut impl FnMut(Item)) {
    walk_without(Skip::empty(), value, visit);
}

#[inline]
pub(super) fn walk_without(skip: Skip, value: &dyn Argument, visit: &mut impl FnMut(Item)) {
    value.walk(&mut Walk { visit: &mut |item, _| visit(item), path: None, skip });
}

pub(crate) fn walk_with_paths(value: &dyn Argument, visit: &mut dyn FnMut(Item, &str)) {
    value.walk(&mut Walk { visit, path: Some(String::new()), skip: Skip::empty() });
}

/// As [`walk_with_paths`], without what is [local](Walk::local).
pub(crate) fn walk_portably(value: &dyn Argument, visit: &mut dyn FnMut(Item, &str)) {
    value.walk(&mut Walk { visit, path: Some(String::new()), skip: Skip::LOCAL | Skip::RECORDS });
}

impl Walk<'_> {
    #[inline]
    pub(crate) fn item(&mut self, item: Item) {
        (self.visit)(item, self.path.as_deref().unwrap_or(""));
    }

    #[inline]
    pub(super) fn skips(&self, skip: Skip) -> bool {
        self.skip.intersects(skip)
    }

    /// Walks plain data that differs between the ranks of one job, such as an address or a device.
    #[inline]
    pub(crate) fn local(&mut self, part: impl FnOnce(&mut Self)) {
        if !self.skips(Skip::LOCAL) {
            part(self);
        }
    }

    /// Walks a value as though it had other parameters in the places of some of its own.
    pub(crate) fn substituting<'p>(
        &mut self,
        value: &dyn Argument,
        other: impl Fn(&Parameter) -> Option<&'p Parameter>,
    ) {
        let (path, skip) = (self.path.clone(), self.skip);
        let mut visit = |item: Item, path: &str| match item {
            Item::Parameter(parameter) => (self.visit)(Item::Parameter(other(parameter).unwrap_or(parameter)), path),
            item => (self.visit)(item, path),
        };
        value.walk(&mut Walk { visit: &mut visit, path, skip });
    }

    /// Walks a part of the value. Its name becomes part of the names of the parameters inside.
    #[inline]
    pub fn field(&mut self, name: impl Display, value: &(impl Argument + ?Sized)) {
        let outer = self.path.is_some().then(|| self.enter(&name));
        value.walk(self);
        if let (Some(path), Some(outer)) = (&mut self.path, outer) {
            path.truncate(outer);
        }
    }

    #[inline(never)]
    fn enter(&mut self, name: &dyn Display) -> usize {
        let path = self.path.get_or_insert_default();
        let outer = path.len();
        _ = write!(path, "{}{name}", if outer == 0 { "" } else { "." });
        outer
    }

    /// Adds plain data to the cache key: all that its `Hash` writes, so two values never collide by chance.
    #[inline]
    pub fn key(&mut self, value: &(impl Hash + ?Sized)) {
        value.hash(&mut Words(self));
    }

    /// Announces a value of a derived type, whose fields follow.
    #[doc(hidden)]
    #[inline]
    pub fn own_type<T>(&mut self, value: &T) {
        self.announce(identity(value), None);
    }

    /// As [`own_type`](Self::own_type), for a cell.
    #[doc(hidden)]
    #[inline]
    pub fn own_cell<T>(&mut self, value: &T) {
        self.announce(identity(value), Some(std::any::type_name::<T>()));
    }

    #[inline]
    fn announce(&mut self, identity: CellIdentity, name: Option<&'static str>) {
        self.local(|walk| walk.key(&identity.1));
        self.item(Item::Cell(identity, name));
    }
}

pub(crate) fn identity<T: ?Sized>(value: &T) -> CellIdentity {
    (std::ptr::from_ref(value).addr(), typeid::of::<T>())
}

struct Words<'a, 'b>(&'a mut Walk<'b>);

impl Hasher for Words<'_, '_> {
    fn finish(&self) -> u64 {
        0
    }

    fn write(&mut self, bytes: &[u8]) {
        self.write_usize(bytes.len());
        for chunk in bytes.chunks(8) {
            self.write_u64(chunk.iter().fold(0, |word, &byte| word << 8 | u64::from(byte)));
        }
    }

    #[inline]
    fn write_u8(&mut self, byte: u8) {
        self.write_u64(byte.into());
    }

    #[inline]
    fn write_usize(&mut self, word: usize) {
        self.write_u64(word as u64);
    }

    #[inline]
    fn write_u64(&mut self, word: u64) {
        self.0.item(Item::Word(word));
    }
}
