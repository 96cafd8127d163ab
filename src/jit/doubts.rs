//! What one run of the user's code cannot settle about a trace. A later call runs it again to see.

use super::key::Key;
use crate::tensor::Remembered;

#[derive(Default)]
pub(super) struct Doubts {
    /// It has constants from the host's data, which may differ from call to call.
    pub host_data: bool,
    /// The tensor arguments that had other handles. The code may have reached one by a way that the key does not
    /// show, which looks the same until a call brings another tensor.
    shared: Vec<(usize, Remembered)>,
}

impl Doubts {
    /// For a call that is about to be traced.
    pub fn about(key: &Key) -> Self {
        // The caller holds one handle and the key another. So does a gradient call, for what it tracks.
        let is_shared = |&index: &usize| {
            key.inputs[index].parameter.is_none()
                && key.inputs[index].tensor.handles() > 2
                && !key.tracked.contains(&index)
        };
        let shared = (0..key.inputs.len()).filter(is_shared).map(|index| (index, key.inputs[index].tensor.remember()));
        Self { shared: shared.collect(), ..Self::default() }
    }

    /// What tracing this call would check, if anything.
    #[inline]
    pub fn open_for(&self, key: &Key) -> Option<&'static str> {
        if self.host_data {
            return Some("to check that the data given to `from_vec` stays the same");
        }
        let differs = self.shared.iter().any(|(index, tensor)| !tensor.is(&key.inputs[*index].tensor));
        differs.then_some("to check that a tensor with other holders is used only as an argument")
    }

    /// The call has been traced, and nothing was amiss.
    pub fn settle(&mut self, key: &Key) {
        self.host_data = false;
        self.shared.retain(|(index, tensor)| tensor.is(&key.inputs[*index].tensor));
    }
}
