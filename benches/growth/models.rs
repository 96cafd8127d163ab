//! Running and training models.

use crate::cost::Case;

pub const CASES: &[Case] = &[];
