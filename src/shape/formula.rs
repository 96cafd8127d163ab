//! A size as a plain tree, which is how files hold it.

use super::Dim;
use crate::error::error;
use serde::{Deserialize, Serialize};

/// The names and the form of this type are part of the graph format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Formula {
    Number(i64),
    Symbol(usize),
    Sum(Vec<Formula>),
    Product(Vec<Formula>),
    FloorDiv(Box<[Formula; 2]>),
    Min(Box<[Formula; 2]>),
    Max(Box<[Formula; 2]>),
}

impl Formula {
    pub fn evaluate(&self, symbol: &dyn Fn(usize) -> Option<Dim>) -> Dim {
        let of = |part: &Self| part.evaluate(symbol);
        match self {
            Self::Number(number) => (*number).into(),
            Self::Symbol(number) => {
                symbol(*number).unwrap_or_else(|| Dim::new(Err(error!(Format, "the symbol {number} has no value"))))
            }
            Self::Sum(parts) => parts.iter().fold(0.into(), |sum, part| sum + of(part)),
            Self::Product(parts) => parts.iter().fold(1.into(), |product, part| product * of(part)),
            Self::FloorDiv(pair) => of(&pair[0]) / of(&pair[1]),
            Self::Min(pair) => of(&pair[0]).min(of(&pair[1])),
            Self::Max(pair) => of(&pair[0]).max(of(&pair[1])),
        }
    }
}
