//! What `torch.save` writes: a zip archive with a pickle, or before PyTorch 1.6 a row of pickles. Nested dictionaries and lists
//! become names with dots. Numbers become tensors without axes, and strings become texts.

use super::archive::Cursor;
use super::extent::Extent;
use super::pickle::{Id, Object, Pickle};
use super::stored::{Contents, Unread};
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use bytes::Bytes;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;
use std::io::{BufReader, Seek};

/// The first pickle of the older format holds this number.
const MAGIC: i128 = 0x1950_a86a_20f9_469c_fc6c;
const MAX_DEPTH: usize = 64;
/// A pickle can name one object many times. This counts the bytes of all names and texts, and something for each visit.
const MAX_WORK: usize = 1 << 28;

/// Each type with the names of its storage class and its `dtype`.
const DTYPES: [(DType, &str, &str); 13] = [
    (DType::F64, "DoubleStorage", "float64"),
    (DType::F32, "FloatStorage", "float32"),
    (DType::F16, "HalfStorage", "float16"),
    (DType::BF16, "BFloat16Storage", "bfloat16"),
    (DType::I8, "CharStorage", "int8"),
    (DType::I16, "ShortStorage", "int16"),
    (DType::I32, "IntStorage", "int32"),
    (DType::I64, "LongStorage", "int64"),
    (DType::U8, "ByteStorage", "uint8"),
    (DType::U16, "", "uint16"),
    (DType::U32, "", "uint32"),
    (DType::U64, "", "uint64"),
    (DType::Bool, "BoolStorage", "bool"),
];

pub(super) fn read_archive(mut entries: BTreeMap<String, Extent>, pickle_name: &str) -> Result<Contents<Unread>> {
    let folder = pickle_name.strip_suffix("data.pkl").unwrap_or_default();
    let has = |name: &str| entries.get(&format!("{folder}{name}"));
    ensure!(
        has("constants.pkl").is_none(),
        Format,
        "it is a TorchScript program; save its `state_dict()`, or export it to ONNX"
    );
    ensure!(
        has("byteorder").map(|order| order.slice(0, 3).to_vec()).transpose()?.is_none_or(|order| order != b"big"),
        Format,
        "it is big-endian, which is not supported"
    );
    let pickle = entries.remove(pickle_name).map(|pickle| Pickle::read(&mut BufReader::new(Cursor(pickle, 0))));
    let prefix = format!("{folder}data/");
    let storages =
        entries.into_iter().filter_map(|(name, entry)| Some((name.strip_prefix(&prefix)?.to_owned(), entry)));
    Walk::contents(&pickle.ok_or_else(|| error!(Format, "it lacks its pickle"))??, storages.collect())
}

/// After the pickles, each storage is its number of elements and then those.
pub(super) fn read_pickles(file: Extent) -> Result<Contents<Unread>> {
    let mut input = BufReader::new(Cursor(file.clone(), 0));
    let first = Pickle::read(&mut input)?;
    ensure!(
        matches!(first.objects[first.root], Object::Int(MAGIC)),
        Format,
        "it is a pickle that `torch.save` has not written"
    );
    let [_version, _system, pickle, keys] = [(); 4].map(|()| Pickle::read(&mut input));
    let (pickle, keys) = (pickle?, keys?);
    let mut rest = file.slice(input.stream_position().unwrap_or(u64::MAX), u64::MAX);
    let described = (0..pickle.objects.len()).filter_map(|id| pickle.storage(id));
    let (types, mut storages) =
        (FxHashMap::from_iter(described.map(|(class, key)| (key, class))), FxHashMap::default());
    for key in keys.list(keys.root).unwrap_or_default().iter().filter_map(|&key| keys.text(key)) {
        let size = dtype(types.get(key).copied().unwrap_or("torch.ByteStorage"))?.size() as u64;
        let storage = rest.take_array()?.and_then(|len| rest.take(u64::from_le_bytes(len).saturating_mul(size)));
        storages.insert(key.into(), storage.ok_or_else(|| error!(Format, "it is cut short"))?);
    }
    Walk::contents(&pickle, storages)
}

fn dtype(global: &str) -> Result<DType> {
    let name = global.rsplit('.').next().filter(|name| !name.is_empty()).unwrap_or(global);
    let name = if name == "UntypedStorage" { "uint8" } else { name };
    let known = DTYPES.iter().find(|(_, storage, dtype)| [*storage, *dtype].contains(&name));
    known.map(|(dtype, ..)| *dtype).ok_or_else(|| error!(Format, "tensors cannot hold the elements of `{global}`"))
}

impl Pickle {
    fn list(&self, id: Id) -> Option<&[Id]> {
        if let Object::List(items) = &self.objects[id] { Some(items) } else { None }
    }

    fn text(&self, id: Id) -> Option<&str> {
        if let Object::Text(text) | Object::Global(text) = &self.objects[id] { Some(text) } else { None }
    }

    fn size(&self, id: Id) -> Option<u64> {
        if let Object::Int(number) = self.objects[id] { number.try_into().ok() } else { None }
    }

    fn sizes(&self, id: Id) -> Option<Vec<u64>> {
        self.list(id)?.iter().map(|&size| self.size(size)).collect()
    }

    /// The class and the key of a storage that is no view of another.
    fn storage(&self, id: Id) -> Option<(&str, &str)> {
        let Object::Persistent(id) = self.objects[id] else { return None };
        let [_, class, key, _, _, view @ ..] = self.list(id)? else { return None };
        view.iter().all(|&view| matches!(self.objects[view], Object::None)).then_some(())?;
        self.text(*class).zip(self.text(*key))
    }

    /// Whether a storage can be reached from an object, other than through those that have been seen.
    fn holds_tensors(&self, id: Id, seen: &mut FxHashSet<Id>) -> bool {
        let mut waiting = vec![id];
        while let Some(id) = waiting.pop() {
            match &self.objects[id] {
                Object::Persistent(_) => return true,
                _ if !seen.insert(id) => {}
                Object::List(items) | Object::Dict(items) => waiting.extend(items),
                Object::Call { arguments, items, state, .. } => {
                    waiting.extend(items.iter().chain(state).chain([arguments]))
                }
                _ => {}
            }
        }
        false
    }
}

struct Walk<'a> {
    pickle: &'a Pickle,
    storages: FxHashMap<String, Extent>,
    contents: Contents<Unread>,
    /// The objects that are known to hold no tensors.
    passed: FxHashSet<Id>,
    work: usize,
}

impl Walk<'_> {
    fn contents(pickle: &Pickle, storages: FxHashMap<String, Extent>) -> Result<Contents<Unread>> {
        let mut walk = Walk { pickle, storages, contents: Contents::default(), passed: FxHashSet::default(), work: 0 };
        walk.visit(pickle.root, "", 0).map(|()| walk.contents)
    }

    fn visit(&mut self, id: Id, name: &str, depth: usize) -> Result<()> {
        let (pickle, label) = (self.pickle, if name.is_empty() { super::numpy::ONLY } else { name });
        self.work += name.len() + pickle.text(id).map_or(0, str::len) + 128;
        ensure!(depth <= MAX_DEPTH, Format, "its objects nest more than {MAX_DEPTH} deep");
        ensure!(self.work <= MAX_WORK, Format, "it has more entries than the limit of about a million");
        let is_free = !self.contents.tensors.contains_key(label) && !self.contents.texts.contains_key(label);
        ensure!(is_free, Format, "two of its entries are named `{label}`");
        let inner = |key: &str| if name.is_empty() { key.into() } else { format!("{name}.{key}") };
        let number = |dtype, bytes: &[u8]| Unread::new::<u64>(label, dtype, &[], Bytes::copy_from_slice(bytes).into());
        let tensor = match &pickle.objects[id] {
            Object::Bool(flag) => number(DType::Bool, &[u8::from(*flag)])?,
            Object::Int(integer) if i64::try_from(*integer).is_ok() => {
                number(DType::I64, &(*integer as i64).to_le_bytes())?
            }
            Object::Float(float) => number(DType::F64, &float.to_le_bytes())?,
            Object::Text(text) => {
                self.contents.texts.insert(label.into(), text.clone());
                return Ok(());
            }
            Object::List(items) => {
                return items
                    .iter()
                    .enumerate()
                    .try_for_each(|(index, &item)| self.visit(item, &inner(&index.to_string()), depth + 1));
            }
            Object::Dict(items) => return self.entries(items, &inner, depth),
            Object::Call { function, arguments, items, .. } => {
                match (pickle.text(*function).unwrap_or("an object"), pickle.list(*arguments).unwrap_or_default()) {
                    ("collections.OrderedDict", [pairs]) => {
                        let pairs =
                            pickle.list(*pairs).unwrap_or_default().iter().filter_map(|&pair| pickle.list(pair));
                        return pairs.chain([&items[..]]).try_for_each(|items| self.entries(items, &inner, depth));
                    }
                    ("collections.OrderedDict" | "collections.defaultdict", _) => {
                        return self.entries(items, &inner, depth);
                    }
                    ("torch._utils._rebuild_parameter" | "torch._utils._rebuild_parameter_with_state", [data, ..]) => {
                        return self.visit(*data, name, depth + 1);
                    }
                    ("torch._utils._rebuild_tensor" | "torch._utils._rebuild_tensor_v2", arguments) => {
                        self.tensor(label, arguments, None)?
                    }
                    ("torch._utils._rebuild_tensor_v3", arguments) => {
                        self.tensor(label, arguments, arguments.get(6))?
                    }
                    (class, _) => {
                        let advice = "which only Python can build; save a `state_dict()` of dense tensors";
                        ensure!(!name.is_empty(), Format, "it is made by `{class}`, {advice}");
                        ensure!(
                            !pickle.holds_tensors(id, &mut self.passed),
                            Format,
                            "`{name}` is made by `{class}`, {advice}"
                        );
                        return Ok(());
                    }
                }
            }
            _ => return Ok(()),
        };
        self.contents.tensors.insert(label.into(), tensor);
        Ok(())
    }

    fn entries(&mut self, items: &[Id], inner: &dyn Fn(&str) -> String, depth: usize) -> Result<()> {
        for (index, &[key, value]) in items.as_chunks().0.iter().enumerate() {
            let key = match &self.pickle.objects[key] {
                Object::Text(text) => text.clone(),
                Object::Int(number) => number.to_string(),
                _ => format!("#{index}"),
            };
            self.visit(value, &inner(&key), depth + 1)?;
        }
        Ok(())
    }

    /// The arguments begin with the storage, the offset, the shape and the strides.
    fn tensor(&self, name: &str, arguments: &[Id], given_type: Option<&Id>) -> Result<Unread> {
        let pickle = self.pickle;
        let parts = || {
            let &[storage, offset, shape, strides, ..] = arguments else { return None };
            let (class, key) = pickle.storage(storage)?;
            let class = given_type.map_or(Some(class), |&dtype| pickle.text(dtype))?;
            Some((class, self.storages.get(key)?, pickle.size(offset)?, pickle.sizes(shape)?, pickle.sizes(strides)?))
        };
        let (class, storage, offset, shape, strides) =
            parts().ok_or_else(|| error!(Format, "the tensor `{name}` is damaged"))?;
        let is_flagged = |&flags: &Id| matches!(&pickle.objects[flags], Object::Dict(flags) if !flags.is_empty());
        ensure!(
            !arguments.iter().skip(6).any(is_flagged),
            Format,
            "`{name}` is a negated or conjugated view; save its `clone()`"
        );
        let dtype = dtype(class).map_err(|error| error.prefixed(&format_args!("`{name}`")))?;
        Unread::strided(
            name,
            dtype,
            &shape,
            &strides,
            storage.slice(offset.saturating_mul(dtype.size() as u64), u64::MAX),
        )
    }
}
