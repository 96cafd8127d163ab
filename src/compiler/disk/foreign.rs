//! What a file cannot hold: source lines, the definitions of heavy operations, and the user's functions. They are numbered as
//! the graph is written into the key. A compiled graph has only those, so its entry names them by number, and another
//! process finds its own in its own graph.

use crate::dtype::{DType, Number};
use crate::error::Origin;
use crate::ir::{Attributes, Collective, Cond, Heavy, Loop, Signature, Unique};
use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;
use serde::de::{DeserializeOwned, Error as _};
use serde::ser::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use std::any::Any;
use std::cell::RefCell;
use std::sync::Arc;

type Shared = Arc<dyn Any + Send + Sync>;
type Definition = (Arc<dyn Signature>, &'static (dyn Any + Send + Sync));
type Table<K, V> = IndexMap<K, V, FxBuildHasher>;

#[derive(Default)]
pub(super) struct Tables {
    origins: Table<(&'static str, usize, usize), Origin>,
    heavy: Table<(&'static str, Attributes), Definition>,
    shared: Table<usize, Shared>,
    purposes: Table<&'static str, &'static str>,
    /// Whether the key is written, so that nothing may be added.
    is_closed: bool,
}

thread_local! {
    /// Serde has no other way to hand them down.
    static TABLES: RefCell<Tables> = RefCell::default();
}

impl Tables {
    fn lend<R>(&mut self, work: impl FnOnce() -> R) -> R {
        TABLES.set(std::mem::take(self));
        let result = work();
        *self = TABLES.take();
        result
    }

    /// There are no bytes for a graph with an operation of the user's, whose fields and kernels a key cannot see.
    pub fn write(&mut self, value: &impl Serialize) -> Option<Vec<u8>> {
        self.lend(|| postcard::to_allocvec(value)).ok()
    }

    pub fn write_known(&mut self, value: &impl Serialize) -> Option<Vec<u8>> {
        self.is_closed = true;
        self.write(value)
    }

    pub fn read<T: DeserializeOwned>(&mut self, bytes: &[u8]) -> Option<T> {
        self.lend(|| postcard::from_bytes(bytes)).ok()
    }
}

fn number<K: std::hash::Hash + Eq, V, S: Serializer>(
    table: fn(&mut Tables) -> &mut Table<K, V>,
    key: K,
    value: V,
) -> Result<usize, S::Error> {
    TABLES.with_borrow_mut(|tables| match (tables.is_closed, table(tables)) {
        (true, table) => table.get_index_of(&key).ok_or_else(|| S::Error::custom("the compiler has made it")),
        (false, table) => {
            let entry = table.entry(key);
            let number = entry.index();
            entry.or_insert(value);
            Ok(number)
        }
    })
}

fn find<'a, K, V: Clone, D: Deserializer<'a>>(
    table: fn(&mut Tables) -> &mut Table<K, V>,
    number: usize,
) -> Result<V, D::Error> {
    TABLES
        .with_borrow_mut(|tables| table(tables).get_index(number).map(|(_, value)| value.clone()))
        .ok_or_else(|| D::Error::custom("no such number"))
}

impl Serialize for Origin {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let key = (
            self.operation,
            std::ptr::from_ref(self.location).addr(),
            self.cell.as_ref().map_or(0, |cell| Arc::as_ptr(cell).addr()),
        );
        number::<_, _, S>(|tables| &mut tables.origins, key, self.clone())?.serialize(serializer)
    }
}

impl<'a> Deserialize<'a> for Origin {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        find::<_, _, D>(|tables| &mut tables.origins, usize::deserialize(deserializer)?)
    }
}

impl Serialize for Heavy {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.is_built_in().then_some(()).ok_or_else(|| S::Error::custom("it is the user's"))?;
        let add = |signature: Arc<dyn Signature>| {
            number::<_, _, S>(
                |tables| &mut tables.heavy,
                (signature.name(), signature.attributes()),
                (signature, self.rules),
            )
        };
        let entry = (add(self.signature.clone())?, self.precision, self.epilogue);
        if TABLES.with_borrow(|tables| tables.is_closed) {
            return entry.serialize(serializer);
        }
        self.signature.first_result_only().map(add).transpose()?;
        (entry, self.name(), &self.attributes().0[..], self.decomposition.as_deref()).serialize(serializer)
    }
}

/// A decomposition is of no use once the graph is legal.
impl<'a> Deserialize<'a> for Heavy {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        let (number, precision, epilogue) = Deserialize::deserialize(deserializer)?;
        let (signature, rules) = find::<_, _, D>(|tables| &mut tables.heavy, number)?;
        Ok(Self { signature, rules, precision, epilogue, decomposition: None })
    }
}

impl Serialize for Collective {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (self.exchange, self.group, number::<_, _, S>(|tables| &mut tables.purposes, self.purpose, self.purpose)?)
            .serialize(serializer)
    }
}

impl<'a> Deserialize<'a> for Collective {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        let (exchange, group, purpose) = Deserialize::deserialize(deserializer)?;
        Ok(Self { exchange, group, purpose: find::<_, _, D>(|tables| &mut tables.purposes, purpose)? })
    }
}

/// For a field that holds an observer or a gradient rule.
pub(crate) mod shared {
    use super::*;

    pub fn serialize<S: Serializer>(shared: &Shared, serializer: S) -> Result<S::Ok, S::Error> {
        number::<_, _, S>(|tables| &mut tables.shared, Arc::as_ptr(shared).addr(), shared.clone())?
            .serialize(serializer)
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(deserializer: D) -> Result<Shared, D::Error> {
        find::<_, _, D>(|tables| &mut tables.shared, usize::deserialize(deserializer)?)
    }
}

/// Writes a type as another, which serde knows.
macro_rules! through {
    ($($ty:ty as $other:ty: |$wrapped:ident| $to:expr, $from:expr;)*) => {$(
        impl Serialize for $ty {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                let $wrapped = self;
                $to.serialize(serializer)
            }
        }

        impl<'a> Deserialize<'a> for $ty {
            fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
                <$other>::deserialize(deserializer).map($from)
            }
        }
    )*};
}

#[derive(Serialize, Deserialize)]
struct Opaque(#[serde(with = "shared")] Shared);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Number")]
enum PlainNumber {
    Float(f64),
    Int(i128),
    Bool(bool),
}

#[derive(Serialize, Deserialize)]
struct WrappedNumber(#[serde(with = "PlainNumber")] Number);

fn dtypes() -> impl Iterator<Item = DType> {
    DType::ALL.iter().chain(DType::QUANTIZED).copied()
}

through! {
    Unique<Cond> as Arc<Cond>: |wrapped| wrapped.0, Unique;
    Unique<Loop> as Arc<Loop>: |wrapped| wrapped.0, Unique;
    Unique<String> as Arc<String>: |wrapped| wrapped.0, Unique;
    Unique<dyn Any + Send + Sync> as Opaque: |wrapped| Opaque(wrapped.0.clone()), |wrapped| Unique(wrapped.0);
    Number as WrappedNumber: |wrapped| WrappedNumber(*wrapped), |wrapped| wrapped.0;
    DType as usize: |wrapped| dtypes().position(|other| other == *wrapped).unwrap_or(0), |wrapped| dtypes().nth(wrapped).unwrap_or(DType::F32);
}
