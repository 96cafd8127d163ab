//! Saving and loading weights.

use crate::cost::Case;

pub const CASES: &[Case] = &[];
