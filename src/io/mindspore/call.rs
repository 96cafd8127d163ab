//! What one of MindSpore's operators is given. Each has its settings as attributes, or else as its last operands.

use super::model::Literal;
use super::run::Value;
use crate::dtype::DType;
use crate::error::{Result, ensure, error};
use crate::io::protobuf::MAX_ENTRIES;
use crate::ops::{Operand, Padding, Pool2dOptions, Side};
use crate::shape::Dim;
use crate::tensor::Tensor;
use rustc_hash::FxHashMap;

/// The position of a setting that is never an operand.
pub(super) const ATTRIBUTE: usize = usize::MAX;

/// How an operand names a type.
const TYPE_CODES: [(i64, DType); 13] = {
    use DType::*;
    [
        (30, Bool),
        (32, I8),
        (33, I16),
        (34, I32),
        (35, I64),
        (37, U8),
        (38, U16),
        (39, U32),
        (40, U64),
        (42, F16),
        (43, F32),
        (44, F64),
        (45, BF16),
    ]
};

pub(super) fn type_code(dtype: DType) -> i64 {
    TYPE_CODES.iter().find(|(_, element_type)| *element_type == dtype).map_or(0, |(code, _)| *code)
}

pub(super) struct Call<'a> {
    pub attributes: &'a FxHashMap<String, Literal>,
    pub operands: &'a [Value],
}

/// An operand of arithmetic. A scalar takes the type of the tensor that it meets.
pub(super) enum Term {
    Tensor(Tensor),
    Integer(Dim),
    Float(f64),
}

impl Operand for Term {
    fn side(&self) -> Side<'_> {
        match self {
            Self::Tensor(tensor) => tensor.side(),
            Self::Integer(dim) => dim.side(),
            Self::Float(number) => number.side(),
        }
    }
}

impl Call<'_> {
    /// The operand at this position, or else the attribute of this name.
    pub fn get(&self, at: usize, name: &str) -> Result<Value> {
        let attribute = || self.attributes.get(name).map(|literal| Value::of(literal, &Value::Nothing));
        let operand = self.operands.get(at).filter(|value| !matches!(value, Value::Token(_))).cloned();
        operand.map(Ok).or_else(attribute).unwrap_or(Ok(Value::Nothing))
    }

    pub fn x(&self, at: usize) -> Result<Tensor> {
        self.get(at, "")?.tensor()
    }

    pub fn term(&self, at: usize) -> Result<Term> {
        Ok(match self.get(at, "")? {
            Value::Integer(dim) => Term::Integer(dim),
            Value::Float(number) => Term::Float(number),
            other => Term::Tensor(other.tensor()?),
        })
    }

    pub fn dims(&self, at: usize, name: &str) -> Result<Vec<Dim>> {
        let mut dims = Vec::new();
        for item in self.get(at, name)?.items() {
            if let Value::Integer(dim) = item {
                dims.push(*dim);
                continue;
            }
            if let Value::Tuple(pair, 1) = item {
                dims.extend(
                    pair.iter().filter_map(|value| if let Value::Integer(dim) = value { Some(*dim) } else { None }),
                );
                continue;
            }
            let tensor = item.tensor()?;
            ensure!(tensor.numel() + dims.len() <= MAX_ENTRIES, Format, "its `{name}` has more than 2^20 entries");
            dims.extend(tensor.cast(DType::I64).to_vec::<i64>()?.into_iter().map(Dim::from));
        }
        Ok(dims)
    }

    pub fn integers(&self, at: usize, name: &str) -> Result<Vec<i64>> {
        self.dims(at, name)?.into_iter().map(|dim| dim.size().map(|size| crate::shape::guards::pin(&size))).collect()
    }

    pub fn integer(&self, at: usize, name: &str) -> Result<i64> {
        self.integers(at, name)?.first().copied().ok_or_else(|| error!(Format, "it lacks the setting `{name}`"))
    }

    pub fn only_axis(&self) -> Result<i64> {
        ensure!(self.integers(1, "axis")?.len() <= 1, Format, "it has several axes, which is not supported");
        self.integer(1, "axis")
    }

    pub fn flag(&self, at: usize, name: &str) -> Result<bool> {
        Ok(self.integers(at, name)?.first().is_some_and(|number| *number != 0))
    }

    pub fn float(&self, at: usize, name: &str) -> Result<f64> {
        if let Value::Float(number) = self.get(at, name)? {
            Ok(number)
        } else {
            self.integer(at, name).map(|number| number as f64)
        }
    }

    /// The position of a setting among these words, which is also its code.
    pub fn choice(&self, at: usize, name: &str, words: &[&str]) -> Result<usize> {
        let position = match self.get(at, name)? {
            Value::Text(text) => words.iter().position(|word| word.eq_ignore_ascii_case(&text)),
            Value::Nothing => Some(0),
            _ => usize::try_from(self.integer(at, name)?).ok().filter(|code| *code < words.len()),
        };
        position.ok_or_else(|| error!(Format, "its `{name}` is none of {words:?}"))
    }

    /// A height and a width, which may follow two ones.
    pub fn pair(&self, at: usize, name: &str) -> Result<[usize; 2]> {
        match self.dims(at, name)?[..] {
            [height, width] | [_, _, height, width] => Ok([height.try_get()?, width.try_get()?]),
            [both] => Ok([both.try_get()?; 2]),
            _ => Err(error!(Format, "its `{name}` is not a height and a width")),
        }
    }

    pub fn padding(&self, at: usize) -> Result<Padding> {
        Ok(match self.choice(at, "pad_mode", &["pad", "same", "valid"])? {
            0 => {
                ensure!(self.dims(ATTRIBUTE, "pad")?.len() == 4, Format, "its `pad` does not have four sides");
                Padding::Pad(self.last("pad")?)
            }
            1 => Padding::Same,
            _ => Padding::Valid,
        })
    }

    pub fn has_channels_last(&self, at: usize) -> Result<bool> {
        Ok(self.choice(
            at,
            if self.attributes.contains_key("format") { "format" } else { "data_format" },
            &["NCHW", "NHWC"],
        )? == 1)
    }

    /// Runs `work` with the channels on axis 1.
    pub fn by_channels(&self, format: usize, work: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
        let x = self.x(0)?;
        if x.rank() == 4 && self.has_channels_last(format)? {
            Ok(work(&x.permute([0, 3, 1, 2]))?.permute([0, 2, 3, 1]))
        } else {
            work(&x)
        }
    }

    pub fn pool(&self, pool: fn(&Tensor, &Pool2dOptions) -> Tensor) -> Result<Tensor> {
        let options =
            Pool2dOptions::new(self.pair(1, "kernel_size")?).stride(self.pair(2, "strides")?).padding(self.padding(3)?);
        self.by_channels(4, |x| Ok(pool(x, &options)))
    }

    /// No axes are all of them.
    pub fn reduce(&self, x: &Tensor, reduce: fn(&Tensor, Vec<i64>) -> Tensor) -> Result<Tensor> {
        let axes = self.integers(1, "axis")?;
        let axes = if axes.is_empty() { (0..x.rank() as i64).collect() } else { axes };
        let kept = reduce(x, axes.clone());
        Ok(if self.flag(2, "keep_dims")? { kept } else { kept.squeeze(axes) })
    }

    pub fn dtype(&self, at: usize, name: &str) -> Result<Option<DType>> {
        let known = |&code: &i64| {
            let found = TYPE_CODES.iter().find(|(number, _)| *number == code).map(|(_, dtype)| *dtype);
            found.ok_or_else(|| error!(Format, "tensors cannot hold the type with the code {code}"))
        };
        self.integers(at, name)?.first().map(known).transpose()
    }

    /// One whose elements are first cast to the type of its result, if it names that.
    pub fn reduce_as(&self, reduce: fn(&Tensor, Vec<i64>) -> Tensor) -> Result<Tensor> {
        let Some(dtype) = self.dtype(3, "dtype")? else { return self.reduce(&self.x(0)?, reduce) };
        Ok(self.reduce(&self.x(0)?.cast(dtype), reduce)?.cast(dtype))
    }

    pub fn optional(&self, at: usize) -> Result<Option<Tensor>> {
        let given = self.get(at, "")?;
        (!matches!(given, Value::Nothing)).then(|| given.tensor()).transpose()
    }

    pub fn count(&self, at: usize, name: &str) -> Result<usize> {
        Dim::from(self.integer(at, name)?).try_get()
    }

    /// The last `N` numbers of an attribute.
    pub fn last<const N: usize>(&self, name: &str) -> Result<[usize; N]> {
        let all = self.dims(ATTRIBUTE, name)?.into_iter().map(Dim::try_get).collect::<Result<Vec<_>>>()?;
        all.last_chunk().copied().ok_or_else(|| error!(Format, "its `{name}` has fewer than {N} numbers"))
    }

    pub fn tensors(&self) -> Result<Vec<Tensor>> {
        self.get(0, "")?.items().iter().map(Value::tensor).collect()
    }

    /// Scalars that are not tensors.
    pub fn sizes(&self, combine: fn(Dim, Dim) -> Dim) -> Result<Value> {
        let [Value::Integer(a), Value::Integer(b)] = self.operands else {
            return Err(error!(Format, "its scalars are not integers"));
        };
        let size = combine(*a, *b);
        size.size().map(|_| Value::Integer(size))
    }
}
