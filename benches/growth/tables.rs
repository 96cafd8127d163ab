//! Reading CSV files.

use crate::cost::Case;

pub const CASES: &[Case] = &[];
